"""Each search against a small case worked by hand, then on real models."""

import dataclasses
import json
import math
import shutil

import pytest
import torch

import coat
import decoder
import model
import sample
from experiments import search
from experiments.searching import trees
from experiments.searching.trees import Node
from support.data import overlap
from support.data.problems import Problem
from support.data.responses import Response
from support.errors import UserError
from tests.fixtures import tiny
from tests.fixtures.chats import update_json
from tests.fixtures.helpers import flags, refusal
from tests.fixtures.tiny import read_jsonl, write_jsonl

PROBLEM = Problem("?", "1/2")

# A name is a path from the root, and one that ends in a full stop is finished. `a` looks best at first,
# but the best solution is under `b`.
SCORES = {
    "a": 0.6,
    "b": 0.5,
    "c": 0.1,
    "aa.": 0.2,
    "ab.": 0.3,
    "ba": 0.8,
    "bb.": 0.1,
    "baa.": 0.9,
    "ca.": 1.0,
}


def text(node):
    return "".join(map(chr, node.ids))


def expander(calls, scores=SCORES):
    def expand(nodes):
        calls.append([text(node) for node in nodes])
        for node in nodes:
            for name, score in scores.items():
                if name.rstrip(".!")[:-1] == text(node):
                    ids, ended = list(map(ord, name)), name.endswith(".")
                    node.children.append(Node(node.problem, ids, score, ended, ended or name.endswith("!")))

    return expand


@pytest.mark.parametrize(
    ("width", "expanded", "found"),
    [
        (1, [[""], ["a"]], "ab."),
        (2, [[""], ["a", "b"], ["ba"]], "baa."),
        (3, [[""], ["a", "b", "c"], ["ba"]], "ca."),
    ],
)
def test_beam_search_by_hand(width, expanded, found):
    calls, root = [], Node(0)
    trees.beam_search([root], expander(calls), width)
    assert (calls, text(trees.best_solution(root))) == (expanded, found)


def test_mcts_by_hand():
    """With c = 0.2 and four simulations a move:

    1. The root is expanded, and has 3 visits.
    2. All have one visit, so the top score wins: a. Its mean falls to (0.6 + 0.2 + 0.3) / 3 = 0.367.
    3. a has 0.367 + 0.2 sqrt(ln 5 / 3) = 0.513, b 0.5 + 0.254 and c 0.1 + 0.254: b. Its mean is 0.467.
    4. a has 0.528, b 0.628 and c 0.379: b, then ba. So b has the most visits, and is the move.
    """
    calls, root = [], Node(0)
    trees.mcts([root], expander(calls), simulations=4, exploration=0.2)
    assert [call for call in calls if call] == [[""], ["a"], ["b"], ["ba"]]
    a, b, c = root.children
    assert (a.visits, a.total, c.visits, root.visits) == (3, pytest.approx(1.1), 1, 8)
    assert (b.visits, b.total) == (8, pytest.approx(0.5 + 0.8 + 0.1 + 5 * 0.9))  # four more, as the start
    assert text(trees.best_solution(root)) == "baa."


def test_a_larger_constant_tries_the_step_that_looked_worst():
    """At c = 2, step 4 has a 1.98, b 2.08 and c 2.89."""
    calls, root = [], Node(0)
    trees.mcts([root], expander(calls), simulations=4, exploration=2)
    assert calls[3] == ["c"] and text(trees.best_solution(root)) == "ca."


def test_a_cut_solution_is_chosen_only_if_none_finished():
    for scores, found in (({"a!": 9.0, "b.": -1.0}, "b."), ({"a!": 1.0, "b!": 2.0}, "b!")):
        root = Node(0)
        trees.beam_search([root], expander([], scores), 1)
        assert text(trees.best_solution(root)) == found


def responses(*texts):
    return [Response(PROBLEM, text, not text.endswith("cut"), False) for text in texts]


def test_the_vote_by_hand():
    halves = responses(
        "\\boxed{3}", "\\boxed{0.5}", "\\boxed{3}", "\\boxed{\\frac12}", "\\boxed{3}. No: \\boxed{1/2}"
    )
    assert search.majority(halves) is halves[1]
    spoilt = responses("none", "none", "\\boxed{1} cut", "\\boxed{1} cut", "\\boxed{2}", "\\boxed{3}")
    assert search.majority(spoilt) is spoilt[4]  # and a tie goes to the first
    assert search.majority(spoilt[:3]) is spoilt[0]
    tagged = responses("<answer>3</answer>", "<answer>2</answer>", "So <answer> 2 </answer>")
    assert search.majority(tagged) is tagged[1]


def last_line(response):
    return response.splitlines()[-1] if "\n" in response else None


def test_under_a_verifier_final_answers_vote_or_the_vote_is_refused():
    def verified(*texts):
        row = dataclasses.replace(PROBLEM, verifier="mine:check")
        return [Response(row, text, True, text.endswith("4 * 6")) for text in texts]

    bare = verified("Hm.\n3 * 9", "none", "none", "none", "One way:\n4 * 6", "Another:\n4  * 6")
    assert search.majority(bare, f"{__name__}:last_line") is bare[4]
    with pytest.raises(UserError, match="no box .* --final-answer"):
        search.majority(bare)
    with pytest.raises(UserError, match="--final-answer builtins:int raised ValueError"):
        search.majority(bare, "builtins:int")
    ordered = verified(
        "\\boxed{2, 1}", "\\boxed{1, 2}", "\\boxed{1, 2}"
    )  # the same list, to the built-in grader
    assert search.majority(ordered) is ordered[1]


def test_best_of_n_by_hand():
    three = responses("a", "b", "c cut")
    assert search.best_of(three, [-1.0, 0.5, 7.0]) is three[1]


def test_steps_end_at_actions_and_at_line_breaks(base, tuned):
    for name in (base, tuned):
        tokenizer = coat.load_tokenizer(name)
        ends = {tokenizer.decode([token]) for token in search.step_ends(tokenizer)}
        assert ends == {"\n", "\n\n", *tokenizer.actions}


@pytest.mark.parametrize("method", ["beam", "mcts"])
def test_a_scorer_steers_steps_that_have_no_action_tokens(base, method, monkeypatch):
    """A policy that writes three lines, each a random digit, and a scorer that likes a large sum."""
    tokenizer, generated = coat.load_tokenizer(base), []
    start = len(tokenizer.encode_prompt(PROBLEM.problem))

    def generate(_, prompts, keys, stops, settings):
        groups = []
        for prompt, key in zip(prompts, keys, strict=True):
            digits = torch.randint(
                10, [settings.samples], generator=torch.Generator().manual_seed(hash(key) % 999)
            )
            end = tokenizer.eos_id if len(prompt) == start + 4 else tokenizer.plain("\n")[0]
            assert end in stops.ids
            groups.append(
                [sample.Sample(prompt, (), 9, [*tokenizer.plain(str(d)), end]) for d in digits.tolist()]
            )
            generated.append(digits.tolist())
        return groups

    def score(rows):
        lines = [tokenizer.decode(row[start:]).split() for row in rows]
        return [sum(map(int, digits)) - 4.5 * len(digits) for digits in lines]

    monkeypatch.setattr(sample, "generate", generate)
    policy = decoder.from_checkpoint(base, tokenizer)
    searcher = search.Searcher(policy, tokenizer, score, search.step_ends(tokenizer))
    settings = search.Settings(method=method, samples=3, branches=4)
    found = search.search_steps(searcher, list(enumerate([PROBLEM] * 30)), settings)
    sums = [sum(map(int, response.text.split("\n"))) for response in found]
    assert all(response.finished and response.text.count("\n") == 2 for response in found)
    assert sum(sums) / 30 > 13.5 + 5 * math.sqrt(3 * 8.25 / 30)  # five standard errors above chance
    assert sum(response.tokens for response in found) == 2 * 4 * len(generated)
    searcher.judge = lambda rows: [-value for value in score(rows)]  # of the opposite taste
    judged = search.search_steps(searcher, list(enumerate([PROBLEM] * 30)), settings)
    lower = [sum(map(int, response.text.split("\n"))) for response in judged]
    assert all(low <= high for low, high in zip(lower, sums, strict=True)) and sum(lower) < sum(sums)


def test_mcts_goes_on_past_an_ending_that_only_the_value_model_likes(base, monkeypatch):
    """The policy either answers 1 at once, or writes a line and then answers 2."""
    tokenizer = coat.load_tokenizer(base)
    start, plain, end = len(tokenizer.encode_prompt(PROBLEM.problem)), tokenizer.plain, tokenizer.eos_id

    def generate(_, prompts, *__):
        first, second = [[*plain("1"), end], plain("\n")], [[*plain("2"), end]]
        return [[sample.Sample(p, (), 9, ids) for ids in (second if p[start:] else first)] for p in prompts]

    def likes(digit):
        return lambda rows: [
            1.0 if digit in tokenizer.decode(row[start:]) else -1.0 * (row[-1] == end) for row in rows
        ]

    monkeypatch.setattr(sample, "generate", generate)
    policy, settings = decoder.from_checkpoint(base, tokenizer), search.Settings(method="mcts", samples=2)
    for judge, answer in ((None, "1"), (likes("2"), "\n2")):
        searcher = search.Searcher(policy, tokenizer, likes("1"), [], judge)
        assert search.search_steps(searcher, [(0, PROBLEM)], settings)[0].text == answer


@pytest.fixture(scope="module")
def given(tuned, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("search"), coat.load_tokenizer(tuned)
    scorer = model.load(tuned, tokenizer, head="scalar", new_head=True)
    scorer.score.weight.data = torch.randn(1, 32, generator=torch.Generator().manual_seed(0))
    model.save(scorer, tokenizer, folder / "scorer")
    data = write_jsonl(
        folder / "mine.jsonl", [{"problem": f"{n}+1?", "answer": str(n + 1)} for n in range(5)]
    )
    return {"data": data, "scorer": folder / "scorer", "samples": 3, "max_new_tokens": 12, "step_tokens": 5}


@pytest.mark.parametrize("method", ["vote", "best-of-n", "beam", "mcts"])
def test_the_script_writes_what_evaluate_writes_however_it_is_batched(base, given, tmp_path, method):
    given = given | ({"scorer": ""} if method == "vote" else {})
    for slots in (2, 64):
        search.main(flags(model=base, out=tmp_path / str(slots), method=method, slots=slots, **given))
    rows = read_jsonl(tmp_path / "2" / "responses.jsonl")
    assert rows == read_jsonl(tmp_path / "64" / "responses.jsonl")
    assert [row["problem"] for row in rows] == [f"{n}+1?" for n in range(5)]
    result = json.loads((tmp_path / "2" / "results.json").read_text())["mine"]
    assert result["n"] == 5 and result["mean_tokens"] > 12  # all that was generated, not only what was kept


def test_what_the_scorer_was_trained_on_counts_as_overlap(base, given, tmp_path):
    scorer = shutil.copytree(given["scorer"], tmp_path / "scorer")
    overlap.record(scorer, "", ["0+1?", "3+1?", "Another"])
    search.main(flags(model=base, out=tmp_path / "out", method="best-of-n", **given | {"scorer": scorer}))
    assert json.loads((tmp_path / "out" / "results.json").read_text())["mine"]["overlap"] == 2


def test_mistakes_are_refused(base, given, tmp_path, capsys):
    def refused(**changes):
        return refusal(
            search, capsys, **{"model": base, "data": given["data"], "out": tmp_path / "o"} | changes
        )

    assert "missing --scorer" in refused(method="beam")
    assert "uses no --scorer" in refused(scorer=given["scorer"])
    assert "not a reward model" in refused(method="mcts", scorer=base)
    assert "--temperature must be above 0" in refused(temperature=0)
    other = tiny.write_model(tmp_path / "other")
    (other / "tokenizer.json").write_text(
        (other / "tokenizer.json").read_text().replace("<|im_start|>", "<|s|>")
    )
    assert "another vocabulary" in refused(model=other, method="best-of-n", scorer=given["scorer"])


def test_a_forgotten_verifier_is_refused_before_anything_is_written(tuned, given, tmp_path, capsys):
    folder = shutil.copytree(tuned, tmp_path / "model")
    update_json(folder / "tokenizer_config.json", nanosatori_verifier="mine:check")
    line = refusal(search, capsys, model=folder, data=given["data"], out=tmp_path / "out")
    assert "--verifier mine:check" in line and not (tmp_path / "out").exists()


def test_kept_responses_are_graded_again_as_in_evaluate(base, given, tmp_path):
    words = flags(model=base, data=given["data"], out=tmp_path, samples=2, max_new_tokens=2)
    search.main(words)
    log = tmp_path / "responses.partial"
    write_jsonl(log, [["\\boxed{1}", True, True, 2, None, 0.0]] * 5)  # as if every gold had been read as 1
    search.main(words)
    assert [row["correct"] for row in read_jsonl(tmp_path / "responses.jsonl")] == [True] + [False] * 4

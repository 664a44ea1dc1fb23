"""Restart states: where attempts are cut, how they are labelled, and what PPO makes of them."""

from collections import Counter

import numpy as np
import pytest
import tokenizers

import coat
import ppo
import rae
import sample
from support.data.problems import Problem
from support.data.responses import Response
from tests.fixtures.episodes import PROBLEMS, VERIFIER, write_babbler
from tests.fixtures.helpers import flags, refusal
from tests.fixtures.tiny import read_jsonl, write_jsonl

RIGHT = "r1<|continue|>r2<|reflect|>r3<|explore|>r4<|continue|>\\boxed{1}"
WRONG = "\\boxed{1}<|continue|>w2<|continue|>w3<|continue|>\\boxed{2}"
INSTRUCTION = (
    "<|im_start|>user\nSolve the following math problem efficiently and clearly.\n"
    "Please reason step by step, and put your final answer within \\boxed{}.\nProblem: "
)


def attempt(response, problem="q", **fields):
    return {"problem": problem, "answer": "1", "response": response, **fields}


@pytest.fixture
def restarts(tuned, tmp_path):
    def restarts(rows, name="restarts", **changes):
        write_jsonl(tmp_path / "attempts.jsonl", rows)
        out = tmp_path / f"{name}.jsonl"
        rae.main(flags(model=tuned, data=tmp_path / "attempts.jsonl", out=out, **changes))
        return read_jsonl(out)

    return restarts


def ppo_prompts(folder, data):
    """The ids and the label of each start state, as ppo.py reads them."""
    tokenizer = coat.load_tokenizer(folder)
    _, starts, _ = ppo.prepare(ppo.Settings(model=str(folder), data=(str(data),), out="unused"))
    return [(rae.start_ids(start, tokenizer), start.reflect_status) for start in starts]


@pytest.mark.parametrize(
    ("count", "most", "kept"),
    [(5, 2, {3, 4, 5}), (3, 2, {1, 2, 3}), (2, 2, {1, 2}), (1, 2, {1}), (5, 0, {5})],
)
def test_backtracking_is_uniform_up_to_the_limit_and_keeps_the_first_step(count, most, kept):
    steps, rng = [[n, n] for n in range(count)], np.random.default_rng(0)
    seen = Counter(tuple(rae.backtrack(steps, most, rng)) for _ in range(900))
    assert set(seen) == {tuple(n // 2 for n in range(2 * length)) for length in kept}
    assert list(seen.values()) == pytest.approx([900 / len(kept)] * len(kept), rel=0.2)


def test_a_problem_gives_itself_and_a_state_labelled_by_where_each_attempt_ended(restarts):
    # The stored verdicts are false, and WRONG's prefixes hold the right box: neither decides a label.
    pair = ((RIGHT, False), (WRONG, True))
    states = restarts([attempt(text, f"q{n}", correct=stored) for text, stored in pair for n in range(30)])
    assert [(s["problem"], s["answer"], s["reflect_status"]) for s in states] == [
        (f"q{n}", "1", status) for n in range(30) for status in (0, 1, -1)
    ]
    assert {s["prefix"] for s in states[0::3]} == {""}
    assert {s["prefix"] for s in states[1::3]} == {
        "r1<|continue|>r2<|reflect|>r3<|reflect|>",
        "r1<|continue|>r2<|reflect|>r3<|explore|>r4<|reflect|>",
        RIGHT + "<|reflect|>",
    }
    assert {s["prefix"] for s in states[2::3]} == {
        "\\boxed{1}<|continue|>w2<|reflect|>",
        "\\boxed{1}<|continue|>w2<|continue|>w3<|reflect|>",
        WRONG + "<|reflect|>",
    }


@pytest.mark.parametrize("step", ["{}", "think<|continue|>{}"], ids=["one step", "several"])
@pytest.mark.parametrize("ending", ["", "<|continue|>So \\boxed{1}"], ids=["a reflection", "a restatement"])
def test_after_solution_cuts_only_where_the_model_reflected_on_an_attempt(restarts, step, ending):
    retry = "<|reflect|>no<|explore|>again<|continue|>"
    a, b, c, one = (step.format(text) for text in ("a", "b", "c", "\\boxed{1}"))
    right = f"{a}{retry}{one}<|reflect|>yes{ending}"
    cut_off = [
        f"{a}{retry}{b}{retry}{c}{retry}{step.format('half a st')}",
        f"{a}{retry}{b}{retry}{c}<|reflect|>n",
    ]
    nowhere = ["no step ends", "<|reflect|>nor here", " <|reflect|> so", "x<|explore|>y<|reflect|>", a]
    rows = [attempt(text, f"q{n}") for n in range(40) for text in (right, one, b)]
    rows += [attempt(text, f"q{n}", finished=False) for n in range(40) for text in (cut_off[n % 2], *nowhere)]
    states = restarts(rows, after_solution=True)
    assert [state["reflect_status"] for state in states] == [0, 1, -1] * 40
    assert {s["prefix"] for s in states[1::3]} == {f"{a}<|reflect|>", f"{a}{retry}{one}<|reflect|>"}
    for parity in (0, 1):
        assert {s["prefix"] for s in states[2 + 3 * parity :: 6]} == {
            retry.join(attempts) + "<|reflect|>" for attempts in ([a], [a, b], [a, b, c])
        }


@pytest.mark.parametrize("after_solution", [False, True])
def test_an_attempt_whose_text_has_no_tokens_is_passed_over(tuned, after_solution):
    tokenizer, how = coat.load_tokenizer(tuned), rae.Settings(mixed_only=False, after_solution=after_solution)
    tokenizer.backend.normalizer = tokenizers.normalizers.Replace(" ", "")
    attempts = [
        Response(Problem("q", "1"), " ", True, False),
        Response(Problem("q", "1"), " <|reflect|> so", False, False),
    ]
    assert [s["prefix"] for s in rae.restart_states(attempts, tokenizer, how, np.random.default_rng(0))] == [
        ""
    ]


def test_the_seed_decides_which_attempts_are_drawn(restarts):
    rows = [attempt(text, f"q{n}") for n in range(20) for text in (RIGHT, "no", "nor this")]
    first = restarts(rows, "first")
    assert {s["prefix"] for s in first[2::3]} == {"no<|reflect|>", "nor this<|reflect|>"}
    assert restarts(rows, "again") == first != restarts(rows, "other", seed=1)


def test_only_problems_with_both_kinds_of_finished_attempt_count_unless_asked(restarts):
    rows = [attempt(RIGHT, "mixed"), attempt(WRONG, "mixed"), attempt(WRONG, "hard")]
    rows += [attempt(RIGHT, "cut"), attempt(WRONG, "cut", finished=False)]
    assert {s["problem"] for s in restarts(rows)} == {"mixed"}
    labels = [(s["problem"], s["reflect_status"]) for s in restarts(rows, "all", mixed_only=False)]
    assert labels[3:] == [("hard", 0), ("hard", -1), ("cut", 0), ("cut", 1)]


def test_having_no_mixed_problem_is_refused_and_leaves_the_output_free(tuned, tmp_path, capsys):
    write_jsonl(tmp_path / "data.jsonl", [attempt(WRONG)])
    given = {"model": tuned, "data": tmp_path / "data.jsonl", "out": tmp_path / "out.jsonl"}
    assert "--no-mixed-only" in refusal(rae, capsys, **given)
    rae.main([*flags(**given), "--no-mixed-only"])
    assert len(read_jsonl(tmp_path / "out.jsonl")) == 2


def test_ids_that_no_text_encodes_to_reach_the_prompt_of_ppo(restarts, tuned, tmp_path):
    tokenizer = coat.load_tokenizer(tuned)
    ids = [
        *tokenizer.plain("é")[:1],
        tokenizer.actions[coat.CONTINUE],
        *tokenizer.plain("x"),
    ]  # half a letter
    text = tokenizer.decode(ids)
    assert tokenizer.encode_response(text) != ids
    restarts([attempt(RIGHT), attempt(text, response_ids=ids)], max_backtrack=0)
    expected = [*tokenizer.encode_prompt("q"), *ids, tokenizer.actions[coat.REFLECT]]
    assert ppo_prompts(tuned, tmp_path / "restarts.jsonl")[2] == (expected, -1)


@pytest.mark.parametrize("end_of_turn", ["<|im_end|>\n", "\n"])
def test_the_released_layout_gives_the_same_start_states_as_ours(tuned, tmp_path, end_of_turn):
    query, prefix = (
        f"{INSTRUCTION}Two\nlines?{end_of_turn}<|im_start|>assistant\n",
        "a<|continue|>b<|reflect|>",
    )
    released = [
        {"query": query, "answer": "1"},
        {"query": query + prefix, "answer": "1", "reflect_status": -1},
    ]
    ours = {"problem": "Two\nlines?", "answer": "1"}
    write_jsonl(tmp_path / "released.jsonl", released)
    write_jsonl(tmp_path / "ours.jsonl", [ours, ours | {"prefix": prefix, "reflect_status": -1}])

    prompts = ppo_prompts(tuned, tmp_path / "released.jsonl")
    assert prompts == ppo_prompts(tuned, tmp_path / "ours.jsonl")
    whole = f"{INSTRUCTION}Two\nlines?<|im_end|>\n<|im_start|>assistant\n{prefix}"
    assert prompts[1] == (coat.load_tokenizer(tuned).markup(whole), -1)


def test_sampling_here_or_in_sample_py_gives_the_same_states_from_a_released_query(base, tmp_path):
    queries = [f"{INSTRUCTION}{row['problem']}<|im_end|>\n<|im_start|>assistant\n" for row in PROBLEMS]
    problems, responses = tmp_path / "problems.jsonl", tmp_path / "responses.jsonl"
    write_jsonl(problems, [{"query": query, "answer": "a"} for query in queries])
    given = flags(model=write_babbler(tmp_path, base), verifier=VERIFIER, samples=16, max_new_tokens=12)
    rae.main(given + flags(data=problems, out=tmp_path / "direct.jsonl"))
    sample.main(given + flags(data=problems, out=responses))
    rae.main(given + flags(data=responses, out=tmp_path / "stored.jsonl"))

    states = read_jsonl(tmp_path / "direct.jsonl")
    assert [(s["problem"], s["prefix"][:1]) for s in states] == [
        (row["problem"], letter) for row in PROBLEMS for letter in ("", "a", "b")
    ]
    assert read_jsonl(tmp_path / "stored.jsonl") == states


def test_a_rollout_from_a_restart_state_is_cut_with_its_beginning(restarts):
    rows = [attempt(text, prefix="first<|reflect|>") for text in ("\\boxed{1}", "\\boxed{2}")]
    assert [s["prefix"] for s in restarts(rows, max_backtrack=0)] == [
        "",
        "first<|reflect|>\\boxed{1}<|reflect|>",
        "first<|reflect|>\\boxed{2}<|reflect|>",
    ]


def test_an_interrupted_run_cuts_no_problem_twice(restarts, monkeypatch):
    rows = [attempt(text, f"q{n}") for n in range(6) for text in (RIGHT, WRONG)]
    whole, real, seen = restarts(rows, "whole"), rae.restart_states, []

    def stop_once(attempts, *others):
        seen.append(attempts[0].problem.problem)
        if len(seen) == 5:
            raise KeyboardInterrupt
        return real(attempts, *others)

    monkeypatch.setattr(rae, "CHUNK", 2)
    monkeypatch.setattr(rae, "restart_states", stop_once)
    with pytest.raises(SystemExit):
        restarts(rows)
    assert restarts(rows) == whole and seen == ["q0", "q1", "q2", "q3", "q4", "q4", "q5"]


def test_changed_settings_are_refused_before_the_data_is_read(restarts, monkeypatch, capsys):
    rows = [attempt(RIGHT), attempt(WRONG)]
    restarts(rows)
    monkeypatch.setattr(rae, "read_problems", lambda *_: pytest.fail("the data was read"))
    with pytest.raises(SystemExit):
        restarts(rows, max_backtrack=1)
    assert "--max-backtrack was 2, is 1" in capsys.readouterr().err

"""Evaluation, from a model or from stored responses."""

import dataclasses
import itertools
import json
import random
import statistics
import sys
import types

import pytest
import torch

import coat
import evaluate
import reward
import sample
import sft
from support import metrics
from support.data.problems import Problem
from support.data.responses import checker, ungraded
from support.outputs import estimates
from support.outputs.tables import table_row
from tests.fixtures.episodes import VERIFIER, write_babbler
from tests.fixtures.helpers import flags, refusal
from tests.fixtures.tiny import read_jsonl, shared, write_jsonl


@pytest.fixture
def grade(tmp_path):
    """Evaluate rows with no model. Returns their entry in results.json, and responses.jsonl."""

    def grade(rows, **changes):
        write_jsonl(tmp_path / "mine.jsonl", rows)
        evaluate.main(flags(responses=tmp_path / "mine.jsonl", out=tmp_path / "out", **changes))
        return results(tmp_path / "out")["mine"], read_jsonl(tmp_path / "out" / "responses.jsonl")

    return grade


def results(out):
    return json.loads((out / "results.json").read_text())


def answering(*answers):
    return "<|reflect|>Hm.<|explore|>".join(f"\\boxed{{{answer}}}" for answer in answers)


@pytest.mark.parametrize(
    ("text", "finished", "expected"),
    [
        (answering(2, 1), True, "wrong_to_right"),
        (answering(1, 2), True, "right_to_wrong"),
        (answering(2, 3), True, "wrong_to_wrong"),
        (answering(2, 3, 1), True, "wrong_to_right"),
        ("No box yet.<|reflect|>" + answering(2, 1), True, "wrong_to_right"),
        (answering(1, 2, 1), True, None),
        (answering(1, "1.0"), True, None),
        (answering(2, "2.0"), True, None),
        (answering(1, 2), False, None),
        ("\\boxed{2}<|continue|>\\boxed{1}", True, None),
        ("It is 2.<|reflect|>\\boxed{1}", True, None),
        ("\\boxed{1}<|reflect|>That holds.", True, None),
        ("<|reflect|>", True, None),
    ],
)
def test_a_flip_needs_a_finished_response_that_reflects_and_changes_its_answer(text, finished, expected):
    response = ungraded(Problem("q", "1", extra={"response": text, "finished": finished})).graded(checker())
    assert evaluate.flip(response, checker()) == expected


def last_word(response, answer):
    """A task with no box. It reads the last word that is a number."""
    return [word for word in coat.ACTION_PATTERN.sub(" ", response).split() if word.isdigit()][-1:] == [
        answer
    ]


BARE = "tests.method.test_evaluate:last_word"
NO, YES = "<|reflect|>No.<|explore|>Again.<|continue|>", "<|reflect|>Yes.<|continue|>"


def checks_of(texts, verifier="", **fields):
    """Each text answers a problem of its own, whose gold is 1. [2] is short for a box."""
    texts = [text.replace("[", "\\boxed{").replace("]", "}") for text in texts]
    rows = [Problem(f"q{n}", "1", extra={"response": text, **fields}) for n, text in enumerate(texts)]
    return evaluate.measure_checks([ungraded(row).graded(checker(verifier)) for row in rows], verifier)


@pytest.mark.parametrize("verifier", ["", BARE])
@pytest.mark.parametrize(
    ("text", "counts", "first", "unchecked", "repeated"),
    [  # counts: wrong and rejected, wrong and kept, right and rejected, right and kept, and no answer
        ("[1]", "00000", 1, 0, None),
        ("[2]", "00000", 0, 1, None),
        (f"[2]{NO}[1]", "10000", 0, 0, 0),
        (f"[2]{NO}[3]", "10000", 0, 1, 0),
        (f"[1]{NO}[3]{YES}[3]", "01100", 1, 0, 0),
        (f"[2]{NO}[2]{NO}[1]{YES}[1]", "20010", 0, 0, 1 / 3),
        (f"[2]{NO}[3]{NO}[2]", "20000", 0, 0, 0),
        (f"[2]{YES}[3]", "01000", 0, 1, 0),
        ("[2]<|reflect|>Yes.", "01000", 0, 0, 0),
        ("[2]<|reflect|>Hm.<|reflect|>No.<|explore|>[1]<|reflect|>", "01011", 0, 0, 0),
        ("[2]<|reflect|>Yes.<|continue|>[1]<|explore|>[1]", "01000", 0, 0, 0),
        (f"a<|continue|>[2]{NO}b<|continue|>[3]{YES}b<|continue|>[3]", "11000", 0, 0, 0),
        ("<|reflect|>Hm.<|explore|>[1]", "00001", 1, 0, None),
    ],
)
def test_the_checks_of_one_response_with_a_box_and_without(
    verifier, text, counts, first, unchecked, repeated
):
    found = checks_of([text.replace("[", "").replace("]", "") if verifier else text], verifier)
    assert list(found["checks"]) == ["wrong_rejected", "wrong_kept", "right_rejected", "right_kept"]
    assert "".join(map(str, [*found["checks"].values(), found["reflections_without_answer"]])) == counts
    names = ("first_attempt_accuracy", "unchecked_wrong", "repeated_attempts")
    assert [found[name] for name in names] == [first, unchecked, repeated]


def test_what_is_an_answer_and_what_is_the_same_one():
    assert checks_of([f"So far.{YES}[2]{NO}Hm.{NO}[1]"])["reflections_without_answer"] == 2
    found = checks_of([f"[0.5]{NO}[\\frac12]{YES}So it is [1/2]."])
    assert (found["repeated_attempts"], found["unchecked_wrong"]) == (0.5, 0)
    tagged = [f"<answer> 1 </answer>{YES}", f"So far 2.{NO}"]  # the second has not come to its tags
    assert list(checks_of(tagged, BARE)["checks"].values()) == [0, 0, 0, 1]
    hinted = checks_of(["2<|reflect|>It is not 1<|explore|>Try 1<|continue|>none<|reflect|>"], BARE)
    assert list(hinted["checks"].values()) == [1, 1, 0, 0]
    assert checks_of([f"<think>[2]{NO}[1]{YES}</think>[1]"])["first_attempt_accuracy"] == 0
    assert checks_of(["[2]"], finished=False)["unchecked_wrong"] == 0


def test_of_a_restart_state_only_the_forced_reflection_counts():
    found = checks_of(["No.<|explore|>1"], BARE, prefix=f"1{NO}2<|reflect|>")
    assert list(found["checks"].values()) == [1, 0, 0, 0] and found["first_attempt_accuracy"] == 0


@pytest.mark.parametrize("step", ["Hm.<|reflect|>", "\\boxed{N}" + NO])
def test_the_cost_of_the_checks_is_linear(step, monkeypatch):
    read = []
    for name in ("stated_answer", "same_answer"):
        real = getattr(evaluate, name)
        monkeypatch.setattr(evaluate, name, lambda text, *a, f=real: read.append(text) or f(text, *a))
    monkeypatch.setattr(evaluate, "checker", lambda _: lambda text, _: read.append(text) or False)
    text = "".join(step.replace("N}", f"{n}}}") for n in range(1000)) + "\\boxed{1}"
    evaluate.summarise(
        "long", [ungraded(Problem("q", "1", extra={"response": text}))], {}, evaluate.Settings()
    )
    assert len(text) < sum(map(len, read)) < 10 * len(text)


def test_checks_that_ignore_the_attempt_do_not_beat_chance_and_real_ones_do():
    """Later attempts are more often right and less often rejected, and a problem's samples are copies."""

    def p_value(rng, skill):
        cases = []
        for problem, place in itertools.product(range(60), range(3)):
            wrong = rng.random() < 0.8 - 0.3 * place
            rejected = wrong if rng.random() < skill else rng.random() < 0.8 - 0.3 * place
            cases += [(problem, place, wrong, rejected)] * 4
        return estimates.association_p_value(cases)

    rng = random.Random(0)
    assert 0.02 < statistics.mean(p_value(rng, skill=0) < 0.05 for _ in range(400)) < 0.08
    assert max(p_value(rng, skill=0.6) for _ in range(20)) < 0.01
    assert checks_of([f"[2]{NO}[1]{YES}"] * 20)["checks_p_value"] < 0.01
    assert checks_of([f"[2]{NO}[1]{NO}"] * 20)["checks_p_value"] == checks_of(["[1]"])["checks_p_value"] == 1


def test_responses_need_only_a_text_and_a_gold_and_keep_their_order(grade, capsys):
    texts = [answering(2, 1), "none", answering(1, 2), answering(1), answering(3, 1)]
    result, rows = grade([{"response": text, "gold": "1"} for text in texts])
    assert [row["response"] for row in rows] == texts
    assert [row["correct"] for row in rows] == [True, False, False, True, True]
    expected = {"accuracy": 0.6, "n": 5, "wrong_to_right": 2, "right_to_wrong": 1, "no_box": 0.2}
    assert {name: result[name] for name in expected} == expected and result["mean_tokens"] is None
    assert "60.0%" in capsys.readouterr().out


def test_a_cut_response_is_wrong_whatever_its_box_and_its_stored_verdict(grade):
    right = {"response": answering(1), "answer": "1"}
    result, rows = grade(
        [
            right | {"tokens": 30, "level": 10, "finished": False, "correct": True},
            right | {"tokens": 10, "level": 2, "correct": False},
        ]
    )
    assert [row["correct"] for row in rows] == [False, True]
    assert (result["cut_off"], result["mean_tokens"]) == (0.5, 20)
    levels = [(name, level["accuracy"], level["mean_tokens"]) for name, level in result["by_level"].items()]
    assert levels == [("2", 1, 10), ("10", 0, 30)]


def test_the_interval_counts_problems_not_samples(grade):
    rows = [{"problem": f"q{n}", "answer": "1", "response": answering(n % 2)} for n in range(10)]
    result, _ = grade(rows * 4)
    assert (result["n"], result["problems"]) == (40, 10)
    assert result["interval"] == pytest.approx([0.2366, 0.7634], abs=1e-4)
    assert metrics.wilson_interval(0.0, 10) == pytest.approx((0, 0.2775), abs=1e-4)


def test_training_and_evaluation_both_take_the_last_balanced_box(grade):
    cases = [
        ("\\boxed{1}. No: \\boxed{2}", "2", True),
        ("\\boxed{1} or \\boxed{2}", "2", False),
        ("\\boxed{1} or \\boxed{2}", "1", False),
        ("\\boxed{2}. No: \\boxed{\\frac{1}{x^{2}}}", "\\frac{1}{x^{2}}", True),
        ("\\boxed{1} or \\boxed{2", "1", True),
        ("1", "1", False),
    ]
    _, rows = grade([{"response": text, "answer": gold} for text, gold, _ in cases])
    for (text, gold, expected), row in zip(cases, rows, strict=True):
        assert row["correct"] == reward.is_correct(text, gold) == expected


def test_golds_may_have_leading_zeros_or_be_numbers_or_be_zero(grade):
    cases = [("047", 47), (47, 47), (47.0, 47), (0, 0), ("0", 0), (0, 47)]
    _, rows = grade([{"answer": gold, "response": answering(given)} for gold, given in cases])
    assert [row["correct"] for row in rows] == [True] * 5 + [False]


def test_unicode_line_separators_survive_a_round_trip(tmp_path):
    text, path = "a\u2028b\u0085c\u2029\\boxed{1}", tmp_path / "raw.jsonl"
    path.write_text(
        json.dumps({"response": text, "answer": "1"}, ensure_ascii=False) + "\n", encoding="utf-8"
    )
    evaluate.main(flags(responses=path, out=tmp_path / "out"))
    assert [(r["response"], r["correct"]) for r in read_jsonl(tmp_path / "out" / "responses.jsonl")] == [
        (text, True)
    ]


@pytest.mark.parametrize(
    "bad",
    [
        '{"response": "x", "answer": ',
        '["x"]',
        '{"response": "x", "answer": ""}',
        '{"response": "x", "answer": " "}',
        '{"response": "x", "answer": null}',
        '{"answer": "1"}',
        '{"response": "x", "answer": "1", "finished": "maybe"}',
        '{"response": "x", "answer": "1", "tokens": -3}',
    ],
)
def test_a_bad_row_is_reported_with_its_file_and_line(tmp_path, capsys, bad):
    path = tmp_path / "bad.jsonl"
    path.write_text('{"response": "\u2028", "answer": "1"}\n\n' + bad + "\n", encoding="utf-8")
    assert f"{path}, line 3" in refusal(evaluate, capsys, responses=path, out=tmp_path / "out")
    assert not (tmp_path / "out" / "results.json").exists()


def test_a_verifier_replaces_the_grader(grade):
    rows = [{"response": text, "answer": "a"} for text in ("ab", "\\boxed{a}")]
    assert [row["correct"] for row in grade(rows, verifier="tests.fixtures.episodes:opens_with")[1]] == [
        True,
        False,
    ]


def test_gsm8k_and_svamp_are_read_as_published_and_grade_again_the_same(tuned, tmp_path):
    data = [shared("data/gsm8k/test.jsonl"), shared("data/svamp/test.jsonl")]
    sampled = {"samples": 2, "temperature": 1, "max_new_tokens": 3}
    evaluate.main(flags(model=tuned, data=data, out=tmp_path / "first", limit=2, **sampled))
    rows = read_jsonl(tmp_path / "first" / "responses.jsonl")
    assert [(row["data"], row["answer"]) for row in rows[::2]] == [
        ("gsm8k", "18"),
        ("gsm8k", "3"),
        ("svamp", "145"),
        ("svamp", "19"),
    ]
    assert rows[4]["problem"].startswith("There are 87") and rows[4]["problem"].endswith("of bananas?")
    assert {name: (r["n"], r["problems"]) for name, r in results(tmp_path / "first").items()} == {
        "gsm8k": (4, 2),
        "svamp": (4, 2),
    }
    evaluate.main(flags(responses=tmp_path / "first" / "responses.jsonl", out=tmp_path / "again"))
    assert results(tmp_path / "again") == results(tmp_path / "first")
    assert read_jsonl(tmp_path / "again" / "responses.jsonl") == rows


def test_every_published_gsm8k_answer_is_accepted_when_boxed(grade):
    rows = read_jsonl(shared("data/gsm8k/test.jsonl"))
    result, _ = grade([r | {"response": answering(r["answer"].split()[-1].replace(",", ""))} for r in rows])
    assert (result["n"], result["accuracy"]) == (1319, 1)


def test_files_of_one_name_keep_their_own_results(tuned, tmp_path):
    data = [tmp_path / "set" / f"{split}.jsonl" for split in ("dev", "test")]
    data[0].parent.mkdir()
    for count, path in enumerate(data, 1):
        write_jsonl(path, [{"problem": "q", "answer": "1"}] * count)
    evaluate.main(flags(model=tuned, data=data, out=tmp_path / "out", max_new_tokens=2))
    assert [result["n"] for result in results(tmp_path / "out").values()] == [1, 2]


def test_an_interrupted_evaluation_continues_where_it_stopped(tuned, tmp_path, monkeypatch):
    write_jsonl(tmp_path / "data.jsonl", [{"problem": f"q{n}", "answer": "1"} for n in range(11)])
    given = flags(model=tuned, data=tmp_path / "data.jsonl", slots=1, max_new_tokens=2, temperature=0.7)
    evaluate.main(given + flags(out=tmp_path / "straight"))
    asked, real = [], sample.answer

    def answer(policy, tokenizer, numbered, settings):
        asked.append(len(numbered))
        if len(asked) == 2:
            raise KeyboardInterrupt
        return real(policy, tokenizer, numbered, settings)

    monkeypatch.setattr(sample, "answer", answer)
    with pytest.raises(SystemExit, match="130"):
        evaluate.main(given + flags(out=tmp_path / "broken"))
    evaluate.main(given + flags(out=tmp_path / "broken"))
    assert asked == [8, 3, 3]
    assert read_jsonl(tmp_path / "broken" / "responses.jsonl") == read_jsonl(
        tmp_path / "straight" / "responses.jsonl"
    )


@pytest.mark.parametrize("state", ["ours", "an earlier version's", "an earlier version's, unfinished"])
@pytest.mark.parametrize("change", ["none", "a row is skipped", "a row is worded otherwise"])
def test_kept_responses_are_used_only_for_their_own_problems(tuned, tmp_path, monkeypatch, change, state):
    def read_differently(*given, **named):
        rows = read(*given, **named)
        if rows and change != "none":
            rows[1:2] = [] if "skipped" in change else [dataclasses.replace(rows[1], problem="Other?")]
        return rows

    data = write_jsonl(tmp_path / "data.jsonl", [{"problem": f"q{n}", "answer": "1"} for n in range(3)])
    given, out = flags(model=tuned, data=data, samples=2, max_new_tokens=4, temperature=1), tmp_path / "old"
    read, answer, sampled = evaluate.read_problems, sample.answer, []
    with monkeypatch.context() as patch:
        patch.setattr(evaluate, "read_problems", read_differently)
        evaluate.main(given + flags(out=tmp_path / "fresh"))
    evaluate.main(given + flags(out=out))
    lacking = ["responses.partial.asked"] * ("earlier" in state) + ["responses.jsonl"] * (
        "unfinished" in state
    )
    for name in lacking:
        (out / name).unlink()
    monkeypatch.setattr(evaluate, "read_problems", read_differently)
    monkeypatch.setattr(sample, "answer", lambda *each: sampled.extend(each[2]) or answer(*each))
    evaluate.main(given + flags(out=out))
    assert read_jsonl(out / "responses.jsonl") == read_jsonl(tmp_path / "fresh" / "responses.jsonl")
    first_redone = [0] if "unfinished" in state else [] if change == "none" else [1]
    assert [number for number, _ in sampled[:1]] == first_redone


def test_results_without_a_mean_score_still_make_a_table(grade):
    result, _ = grade([{"answer": "1", "response": answering(1)}])
    older = {key: value for key, value in result.items() if key != "mean_score"}
    assert table_row("mine", older) == table_row("mine", result)


def test_overlap_is_found_in_a_row_that_holds_a_whole_prompt(tuned, tmp_path, capsys):
    train = write_jsonl(tmp_path / "train.jsonl", [{"problem": "1+0?", "answer": "1", "solution": "1"}])
    whole = {"query": coat.PAPER_PROMPT.replace(coat.PLACE, "1+0?"), "answer": "1", "solution": "1"}
    test = write_jsonl(tmp_path / "sums.jsonl", [whole])
    evaluate.main(flags(model=tuned, data=test, train_data=train, max_new_tokens=1, out=tmp_path / "out"))
    assert "1 of the 1 problems of sums also occur" in capsys.readouterr().err


def test_pass_at_k_is_the_share_of_all_k_subsets_that_hold_a_right_answer(tmp_path):
    rng = random.Random(0)
    verdicts = [[rng.random() < chance for _ in range(6)] for chance in (0, 0.2, 0.5, 0.8, 1)]
    rows = [
        {"problem": f"p{number}", "answer": "1", "response": f"\\boxed{{{int(right)}}}"}
        for number, samples in enumerate(verdicts)
        for right in samples
    ]
    evaluate.main(flags(responses=write_jsonl(tmp_path / "r.jsonl", rows), out=tmp_path / "out"))
    result = json.loads((tmp_path / "out" / "results.json").read_text())["r"]
    expected = {
        str(k): statistics.mean(
            any(some) for samples in verdicts for some in itertools.combinations(samples, k)
        )
        for k in (1, 2, 4, 6)
    }
    assert result["pass_at"] == pytest.approx(expected)
    assert (result["accuracy"], result["n"], result["problems"]) == (pytest.approx(expected["1"]), 30, 5)


def test_the_budget_curve_equals_separate_evaluations_at_its_limits(base, tmp_path):
    given = {"model": write_babbler(tmp_path / "babbler", base), "verifier": VERIFIER, "temperature": 1}
    given["data"] = write_jsonl(
        tmp_path / "t.jsonl", [{"problem": f"q{n}", "answer": "a"} for n in range(12)]
    )

    def evaluated(limit, forced):
        out = tmp_path / f"{limit}-{forced}"
        evaluate.main(flags(**given, samples=4, max_new_tokens=limit, force_reflections=forced, out=out))
        return results(out)["t"]

    whole = [evaluated(9, forced) for forced in (0, 1)]
    for forced, result in enumerate(whole):
        curve = result["accuracy_by_budget"]
        assert list(curve)[:6] == ["1", "2", "3", "4", "6", "8"] and len(set(curve.values())) > 2
        assert curve == {limit: evaluated(limit, forced)["accuracy"] for limit in curve}
    assert whole[1]["actions"]["reflect"] > whole[0]["actions"]["reflect"]


def test_greedy_copies_and_other_starts_are_not_samples(tuned, grade, tmp_path, capsys):
    data = write_jsonl(tmp_path / "t.jsonl", [{"problem": "q", "answer": "1"}] * 2)
    given = {"model": tuned, "data": data, "max_new_tokens": 1, "out": tmp_path / "greedy"}
    assert "--temperature" in refusal(evaluate, capsys, **given, samples=8)
    evaluate.main(flags(**given))
    assert list(results(tmp_path / "greedy")["t"]["pass_at"]) == ["1"]
    rows = [{"problem": "q", "answer": "1", "prefix": text, "response": answering(1)} for text in "aabb"]
    assert list(grade(rows)[0]["pass_at"]) == ["1", "2"]


@pytest.mark.parametrize(
    "setting", ["max_new_tokens=10", "max_new_tokens=4096", "samples=2", "force_reflections=1", "stop='x'"]
)
def test_a_setting_that_stored_responses_cannot_follow_is_refused(tmp_path, capsys, setting):
    rows = write_jsonl(tmp_path / "r.jsonl", [{"answer": "1", "response": answering(1), "tokens": 50}])
    (name, value), given = setting.split("="), {"responses": rows, "out": tmp_path / "out"}
    assert name.replace("_", "-") in refusal(evaluate, capsys, **given, **{name: value})
    (recipe := tmp_path / "recipe.toml").write_text(f"[evaluate]\n{setting}")
    if setting in ("max_new_tokens=4096", "samples=2"):  # they may be how the responses were sampled
        evaluate.main(flags(**given, config=recipe))
    else:
        assert "does not apply" in refusal(evaluate, capsys, **given, config=recipe)


def test_responses_are_graded_again_only_by_a_grader_that_was_asked_for(grade, tmp_path, capsys):
    assert grade([{"answer": "1", "response": "1"}], verifier=BARE)[0]["accuracy"] == 1
    given = {"responses": tmp_path / "out" / "responses.jsonl", "out": tmp_path / "again"}
    assert BARE in refusal(evaluate, capsys, **given)
    evaluate.main(flags(**given, verifier="builtin"))
    assert results(tmp_path / "again")["mine"]["accuracy"] == 0


def test_the_papers_figures_stand_beside_whole_benchmarks_only(tmp_path, capsys):
    sizes = {"gsm8k": 1319, "math500": 500, "olympiadbench": 675, "amc23": 40, "aime24": 30, "cruxeval": 799}
    rows = [
        {"data": name, "problem": f"p{row}", "answer": "1", "response": f"\\boxed{{{int(name == 'amc23')}}}"}
        for name, size in sizes.items()
        for row in range(size)
    ]
    evaluate.main(flags(responses=write_jsonl(tmp_path / "r.jsonl", rows), out=tmp_path / "out"))
    lines = {line[:8].strip(): line.split() for line in capsys.readouterr().out.splitlines()}
    assert lines["gsm8k"][-2:] == ["93.2%", "93.9%"] and lines["cruxeval"][-2:] == ["-", "-"]
    assert [cell for cell in lines["maths me"][2:] if cell != "-"] == ["20.0%", "62.6%", "64.4%"]


def test_an_answer_past_the_graders_limits_is_wrong_and_counted(tmp_path):
    rows = [{"answer": "1", "response": f"\\boxed{{{box}}}"} for box in ("1", "2", "9^{9^{9^{9}}}")]
    evaluate.main(flags(responses=write_jsonl(tmp_path / "r.jsonl", rows), out=tmp_path / "out"))
    result = json.loads((tmp_path / "out" / "results.json").read_text())["r"]
    assert (result["accuracy"], result["over_limit"]) == (1 / 3, 1)


def test_a_problem_that_any_earlier_stage_trained_on_is_reported(tmp_path, base, capsys):
    def problems(name, *texts):
        return write_jsonl(
            tmp_path / name, [{"problem": text, "answer": "1", "solution": "1"} for text in texts]
        )

    sft.main(
        flags(
            model=base, data=problems("a.jsonl", "What  is\n1+0?"), steps=1, batch_size=1, out=tmp_path / "a"
        )
    )
    sft.main(
        flags(
            model=tmp_path / "a", data=problems("b.jsonl", "Other"), steps=1, batch_size=1, out=tmp_path / "b"
        )
    )
    (tmp_path / "a.jsonl").unlink()
    test = problems("t.jsonl", "Unseen", "What is 1+0?", "Listed")

    def warnings(out, **more):
        capsys.readouterr()
        evaluate.main(flags(data=test, max_new_tokens=1, out=tmp_path / out, **more))
        return [line for line in capsys.readouterr().err.splitlines() if "training data" in line]

    (line,) = warnings("e1", model=tmp_path / "b" / "model")
    assert "1 of the 3 problems of t" in line and line.endswith("line 2")
    assert warnings("e4", model=tmp_path / "b" / "checkpoint" / "step-1") == [line]
    assert warnings("e2", model=base) == []
    assert [results(tmp_path / out)["t"]["overlap"] for out in ("e1", "e2")] == [1, None]
    assert warnings("e3", model=base, train_data=problems("c.jsonl", "Listed"))[0].endswith("line 3")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lambda response, answer: ('no', False)", "must return true or false"),
        ("lambda response, answer: 1.1", "must return true or false"),
        ("lambda response: True", "must take two arguments"),
        ("lambda response, answer: 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_faulty_verifier_is_named_not_believed(tmp_path, monkeypatch, capsys, source, message):
    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(check=eval(source)))
    rows = write_jsonl(tmp_path / "r.jsonl", [{"answer": "1", "response": "2"}])
    assert message in refusal(evaluate, capsys, responses=rows, verifier="mine:check", out=tmp_path / "out")


def test_kept_responses_are_graded_again_by_the_present_rule(tmp_path, base, monkeypatch):
    data = write_jsonl(tmp_path / "t.jsonl", [{"problem": "1?", "answer": "1"}])
    ends_at_once = (torch.tensor([coat.load_tokenizer(base).eos_id]), torch.zeros(1))
    monkeypatch.setattr(sample, "draw", lambda *_: ends_at_once)
    for verdict in (True, False):
        monkeypatch.setitem(
            sys.modules, "mine", types.SimpleNamespace(check=lambda *_, verdict=verdict: verdict)
        )
        evaluate.main(flags(model=base, data=data, verifier="mine:check", out=tmp_path / "out"))
        assert json.loads((tmp_path / "out" / "results.json").read_text())["t"]["accuracy"] == verdict

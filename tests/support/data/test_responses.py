"""Grading responses: verifiers and their reasons, thoughts, and which responses share a problem."""

import sys
import types

import pytest

import evaluate
from support.data import overlap
from support.data.problems import Problem, read_problems
from support.data.responses import Response, VerifierError, by_problem, checker, reviewer, ungraded
from support.grading import boxes, final_answer, is_correct, judge
from support.settings import Common
from tests.fixtures.helpers import flags, refusal
from tests.fixtures.tiny import read_jsonl, write_jsonl

SUM = Problem("5+6?", "11")


@pytest.fixture
def verifier(monkeypatch):
    def named(function):
        monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(check=function))
        return "mine:check"

    return named


@pytest.fixture
def reread(tmp_path):
    def reread(rows, **settings):
        path = str(write_jsonl(tmp_path / "a.jsonl", rows))
        return [ungraded(problem) for problem in read_problems([path], Common(**settings), need=["answer"])]

    return reread


@pytest.mark.parametrize(
    "verdict, review",
    [
        (True, (1, "")),
        (0.25, (0.25, "")),
        ((False, "5 is not used."), (0, "5 is not used.")),
        ((0.5, None), (0.5, "")),
        ((1, "<|reflect|>"), (1, "<|reflect|>")),
    ],
)
def test_a_verifier_may_give_a_reason(verifier, verdict, review):
    spec = verifier(lambda response, answer: verdict)
    assert reviewer(spec)("text", SUM) == review and checker(spec)("text", SUM) == review[0]


@pytest.mark.parametrize("verdict", [("no", 0), (2, "why"), (1, 5), (1,), (1, "a", "b"), [1, "a"], None, "1"])
def test_any_other_verdict_is_refused(verifier, verdict):
    with pytest.raises(VerifierError, match=r"must return .* \(score, reason\)"):
        reviewer(verifier(lambda response, answer: verdict))("text", SUM)


def test_builtin_is_the_grader():
    assert [reviewer("builtin")(rf"\boxed{{{n}}}", SUM) for n in (11, 12)] == [(True, ""), (False, "")]


def test_responses_of_a_verifier_are_graded_again_only_by_a_grader_that_is_named(verifier, tmp_path, capsys):
    def graded(source, out, **given):
        evaluate.main(flags(responses=source, out=tmp_path / out, **given))
        return tmp_path / out / "responses.jsonl"

    spec = verifier(lambda response, answer: answer in response)
    made = graded(write_jsonl(tmp_path / "a.jsonl", [{"answer": "11", "response": "11"}]), "a", verifier=spec)
    (row,) = read_jsonl(graded(made, "b", verifier=spec))
    assert row["correct"] and row.pop("graded_by") == spec
    line = refusal(evaluate, capsys, responses=made, out=tmp_path / "c")
    assert "line 1" in line and spec in line and "--verifier builtin" in line
    unnamed = write_jsonl(tmp_path / "old.jsonl", [row])  # as version 0.3.0 wrote it
    assert "graded by a verifier" in refusal(evaluate, capsys, responses=unnamed, out=tmp_path / "c")
    (row,) = read_jsonl(graded(graded(made, "c", verifier="builtin"), "d"))
    assert not row["correct"] and "graded_by" not in row


@pytest.mark.parametrize("opens, closes", [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
@pytest.mark.parametrize(
    "text, answer",
    [
        (r"(Maybe \boxed{1}.) It is 2.", None),
        (r"Maybe \boxed{1}.) I do not know.", None),
        (r"(Say \boxed{1}, and then", None),
        (r"(Hm.) \boxed{1} (Or \boxed{2}?", None),
        (r"(Maybe \boxed{1}.) \boxed{2}", "2"),
        (r"(\boxed{1} and ) \boxed{2}", "2"),
        (r"(Hm.) \boxed{1}. (No.) \boxed{2}", "2"),
    ],
)
def test_only_what_follows_the_thought_is_the_answer(opens, closes, text, answer):
    text = text.replace("(", opens).replace(")", closes)
    assert final_answer(text) == answer and boxes(text) == [answer] * bool(answer)
    assert not is_correct(text, "1") and judge(text, "2") == ("right" if answer else "no_box")


@pytest.mark.parametrize(
    "template, prefix, text, right",
    [
        ("{problem}<think>\n", "", r"\boxed{11}", False),
        ("{problem}<think>\n", "", r"</think>\boxed{11}", True),
        ("{problem}<think>\n", "So.</think>", r"\boxed{11}", True),
        ("{problem}", "<think>So.", r"\boxed{11}", False),
        ("{problem}<think>\n\n</think>\n\n", "", r"\boxed{11}", True),
        ("{problem} Reason in <think> tags.", "", r"\boxed{11}", True),
    ],
)
def test_a_thought_that_the_prompt_opened_must_be_closed(reread, template, prefix, text, right):
    response = Response(SUM, text, True, False).after(template, prefix).graded(checker())
    assert response.correct == right
    assert Response(SUM, *response.stored()).graded(checker()).correct == right
    assert reread([response.row()])[0].graded(checker()).correct == right


@pytest.mark.parametrize("text", ["Add.</think><answer>11</answer>", "Add. <answer>11</answer>"])
def test_a_verifier_sees_the_whole_response(verifier, reread, text):
    spec = verifier(lambda response, answer: response == text)
    (response,) = reread([{"answer": "11", "response": text}], verifier=spec)
    assert response.after("{problem}<think>").graded(checker(spec)).correct


def test_samples_without_a_problems_text_are_not_counted_as_problems(reread):
    found = reread([{"answer": "1", "response": ["a", "b"]}, {"answer": "1", "response": ["c", "d"]}])
    for responses in (found, reread([response.row() for response in found])):
        assert [[r.text for r in group] for group in by_problem(responses)] == [["a", "b"], ["c", "d"]]
    rows = [{"answer": "1", "response": "a"} | ids for ids in ({"id": 0}, {"ID": 0}, {"id": 1}, {}, {})]
    assert list(map(len, by_problem(reread(rows)))) == [2, 1, 1, 1]


def test_a_run_inherits_what_each_of_its_models_was_trained_on(tmp_path):
    for name, models in (("a", ""), ("b", ""), ("c", [str(tmp_path / "a/model"), str(tmp_path / "b/best")])):
        (tmp_path / name).mkdir()
        overlap.record(tmp_path / name, models, [name])
    assert (
        overlap.warn("test", [Problem(text, "") for text in "abcd"], overlap.trained_on(str(tmp_path / "c")))
        == 3
    )

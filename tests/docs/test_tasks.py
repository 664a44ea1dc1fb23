"""Verifiers, and the code of docs/tasks.md."""

import json
import re
import shlex
import signal
import sys
import time
import types

import numpy as np
import pytest
import torch

import coat
import distill
import evaluate
import ppo
import rae
import reward
import rollout
import sample
import sft
from support import plugins
from support.data.problems import Problem
from support.data.responses import Response, checker, grade_all, ungraded
from support.training import ranks
from tests.fixtures.chats import PLAIN, update_json
from tests.fixtures.helpers import flags, refusal
from tests.fixtures.tiny import ROOT, read_jsonl, write_jsonl, write_model

PAGE = (ROOT / "docs" / "tasks.md").read_text(encoding="utf-8")


@pytest.fixture
def named(monkeypatch):
    """A function as --verifier names it."""

    def named(function):
        monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(check=function))
        return "mine:check"

    return named


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda response, answer, fields: fields["answer"] == answer, True),
        (lambda response, answer, row=None: row is not None, True),
        (lambda response, answer, tolerance=0.5: tolerance, 0.5),
        (lambda *given: len(given) == 2, True),
        (lambda response, answer: np.float32(0.25), 0.25),
        (lambda response, answer: np.array([True]), True),
        (lambda response, answer: torch.tensor(0.0), False),
    ],
)
def test_a_verifier_gets_the_row_if_it_asks_and_may_give_any_kind_of_number(named, function, expected):
    verdict = checker(named(function))("text", Problem("q", "1"))
    assert (verdict, type(verdict)) == (expected, type(expected))


@pytest.mark.parametrize(
    "verdict", [np.array([1, 0]), torch.ones(2), np.zeros(0), [1], None, "1", -1, 2, float("nan")], ids=repr
)
def test_a_verdict_that_is_no_score_is_refused(named, tmp_path, capsys, verdict):
    given = {"responses": write_jsonl(tmp_path / "r.jsonl", [{"answer": "1", "response": "2"}])}
    line = refusal(evaluate, capsys, **given, verifier=named(lambda *_: verdict), out=tmp_path / "out")
    assert "mine:check must return" in line and "r.jsonl, line 1" in line


def stubborn(response, answer):
    while True:
        try:
            time.sleep(10)
        except Exception:
            continue


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda *_: sys.exit(0), "raised SystemExit(0)"),
        (stubborn, "gave no verdict"),
        (lambda *_: re.fullmatch("(a+)+b", "a" * 99), "gave no verdict"),
    ],
)
def test_a_verifier_that_exits_or_hangs_is_named(named, tmp_path, capsys, monkeypatch, function, message):
    if "verdict" in message:
        monkeypatch.setenv(plugins.TIMEOUT, "0.05")
    rows = write_jsonl(tmp_path / "r.jsonl", [{"answer": "1", "response": "2"}])
    line = refusal(evaluate, capsys, responses=rows, verifier=named(function), out=tmp_path / "out")
    assert f"mine:check {message} on {rows}, line 1" in line
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def hangs_once_told_to_stop(response, answer):
    """In the third step of a run that grades one response a step."""
    hangs_once_told_to_stop.calls += 1
    if hangs_once_told_to_stop.calls == 3:
        signal.raise_signal(signal.SIGTERM)
        stubborn(response, answer)
    return 0.5


def test_a_hung_verifier_neither_blocks_sigterm_nor_loses_finished_steps(
    named, tuned, tmp_path, capsys, monkeypatch
):
    ends_at_once = (torch.tensor([coat.load_tokenizer(tuned).eos_id]), torch.zeros(1))
    monkeypatch.setattr(sample, "draw", lambda *_: ends_at_once)
    monkeypatch.setattr(rollout, "check_gap", lambda *_: None)  # that draw is not the model's
    monkeypatch.setattr(plugins, "PATIENCE", 0.05)
    hangs_once_told_to_stop.calls = 0
    data, run = write_jsonl(tmp_path / "p.jsonl", [{"problem": "q", "answer": "1"}]), tmp_path / "run"
    given = {"model": tuned, "data": data, "out": run, "steps": 4, "rollout_size": 1}
    line = refusal(ppo, capsys, **given, verifier=named(hangs_once_told_to_stop))
    assert "mine:check gave no verdict" in line and "request to stop" in line
    assert [path.name for path in (run / "checkpoint").iterdir()] == ["step-2"]


def test_a_module_that_exits_as_it_is_imported_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "quits.py").write_text("raise SystemExit(0)")
    monkeypatch.syspath_prepend(tmp_path)
    assert "cannot import quits" in refusal(evaluate, capsys, responses="r", verifier="quits:f", out="out")


def tagged(*answers):
    return "Think.<|reflect|>" + "<|reflect|>Hm.<|explore|>".join(f"<answer>{a}</answer>" for a in answers)


def ends_right(response, answer):
    return 1 if response.removesuffix("</answer>").endswith(answer) else 0.1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (tagged(2, 1), "wrong_to_right"),
        (tagged(1, 2), "right_to_wrong"),
        (tagged(2, 3), "wrong_to_wrong"),
        (tagged(1), None),
        (tagged(1, 1), None),
        ("Answer: 2<|reflect|>Answer: 1", "wrong_to_right"),
        ("Answer: 1<|reflect|>Answer: 2", "right_to_wrong"),
        ("Answer: 2<|reflect|>Answer: 2", None),
    ],
)
def test_self_correction_is_measured_through_the_verifier(text, expected):
    check = checker("tests.docs.test_tasks:ends_right")
    assert (
        evaluate.flip(ungraded(Problem("q", "1", extra={"response": text})).graded(check), check) == expected
    )


def test_partial_credit_is_reported_and_rewarded_but_is_not_right(tmp_path, capsys):
    rows = [{"answer": "1", "response": text} for text in "1221"]
    rows[3]["finished"] = False
    given = {
        "responses": write_jsonl(tmp_path / "r.jsonl", rows),
        "verifier": "tests.docs.test_tasks:ends_right",
    }
    evaluate.main(flags(**given, out=tmp_path / "out"))
    result = json.loads((tmp_path / "out" / "results.json").read_text())["r"]
    assert (result["accuracy"], result["mean_score"]) == pytest.approx((0.25, 0.3))
    assert [row["score"] for row in read_jsonl(tmp_path / "out" / "responses.jsonl")] == [1, 0.1, 0.1, 0]
    assert "0.300" in capsys.readouterr().out
    partly = Response(Problem("q", "1"), "2", True, False).graded(checker(given["verifier"]))
    assert reward.reward_parts(partly, -1, None, 1.0, 0.5) == {"rule": -0.9, "orm": 0, "bonus": 0}


def test_a_rank_grades_only_its_share(monkeypatch):
    monkeypatch.setattr(ranks, "count", lambda: 2)
    monkeypatch.setattr(ranks, "gather", lambda mine: [mine, [0.25, 0.75]])
    asked, rows = [], [Response(Problem("q", "1"), text, True, False) for text in "abcd"]
    graded = grade_all(rows, lambda text, _: asked.append(text) or text == "a")
    assert (asked, [response.score for response in graded]) == (["a", "c"], [1, 0.25, 0, 0.75])


def uses_up_its_row(response, answer, row):
    return response.endswith(str(row["Nums"].pop())) and json.loads(answer) == {"a": [1]}


def test_own_columns_and_an_object_gold_reach_the_verifier_through_every_file(tuned, tmp_path):
    own = {"Nums": [3, 4], "meta": {"id": "x"}}
    rows = [{"problem": "q", "answer": {"a": [1]}, "response": text} | own for text in ("4", "3", "It is 4")]
    given = {"verifier": "tests.docs.test_tasks:uses_up_its_row"}
    evaluate.main(flags(responses=write_jsonl(tmp_path / "r.jsonl", rows), out=tmp_path / "e", **given))
    graded = tmp_path / "e" / "responses.jsonl"
    assert [row["correct"] for row in read_jsonl(graded)] == [True, False, True]
    rae.main(flags(model=tuned, data=graded, out=tmp_path / "states.jsonl", **given))
    distill.main(flags(data=graded, out=tmp_path / "kept.jsonl", **given))
    written = [row for name in (graded, "states.jsonl", "kept.jsonl") for row in read_jsonl(tmp_path / name)]
    assert len(written) == 3 + 3 + 1 and all(row.items() >= own.items() for row in written)


def test_a_rollouts_prefix_stays_with_it_and_rejoins_its_response(tuned, tmp_path):
    row = {"problem": "q", "answer": "1", "prefix": "the 2.<|reflect|>", "response": "No: \\boxed{1}"}
    evaluate.main(flags(responses=write_jsonl(tmp_path / "r.jsonl", [row]), out=tmp_path / "out"))
    assert read_jsonl(tmp_path / "out" / "responses.jsonl")[0].items() >= row.items()
    tokenizer, problem = coat.load_tokenizer(tuned), Problem("q", "1", extra=row)
    whole = row["prefix"] + row["response"]
    assert tokenizer.decode(tokenizer.encode_whole(ungraded(problem).graded(checker()))) == whole
    assert tokenizer.decode(sft.to_example(problem, tokenizer).response) == whole
    sampled_afresh = Response(problem, "Other.", True, False)
    assert tokenizer.decode(tokenizer.encode_whole(sampled_afresh)) == "Other."
    assert "prefix" not in sampled_afresh.row()


@pytest.mark.parametrize("script", [evaluate, distill])
def test_changed_settings_are_refused_before_the_data_is_read(script, tmp_path, capsys, monkeypatch):
    rows = write_jsonl(tmp_path / "r.jsonl", [{"problem": "q", "answer": "1", "response": "\\boxed{1}"}])
    given = {"responses" if script is evaluate else "data": rows, "out": tmp_path / "out"}
    script.main(flags(**given))
    monkeypatch.delattr(script, "read_problems")
    assert "--seed was 0" in refusal(script, capsys, **given, seed=1)


# The page


@pytest.fixture
def page_files(tmp_path, monkeypatch):
    """The page's Python files, in the current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for source, name in re.findall(r"```python\n(# (\w+)\.py\n.*?)```", PAGE, re.S):
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.delitem(sys.modules, name, raising=False)


@pytest.mark.parametrize("task", ["arc_agi", "prime_factorization"])
def test_the_pages_gym_verifier_scores_as_reasoning_gym_does(task, page_files, tmp_path):
    """One task has tuples in its metadata, and the other's scorer raises on nonsense."""
    pytest.importorskip("reasoning_gym")
    source = (tmp_path / "gym_task.py").read_text().replace("word_sorting", task)
    exec(source.replace("4096", "1").replace("256", "3"), {"__name__": "__main__"})
    rows = read_jsonl("gym_test.jsonl")
    rows = [
        row | {"response": f"<answer>{said}</answer>"} for row in rows for said in (row["answer"], "no idea")
    ]
    evaluate.main(flags(responses=write_jsonl("r.jsonl", rows), verifier="gym_task:check", out="graded"))
    assert [row["correct"] for row in read_jsonl("graded/responses.jsonl")] == [True, False] * 3


def test_the_pages_commands_take_a_task_from_its_file_to_ppo_and_evaluation(page_files, tmp_path):
    """The model is first taught to give one wrong answer, in tags."""
    pytest.importorskip("reasoning_gym")
    update_json(
        write_model(tmp_path / "base", max_position_embeddings=1024) / "tokenizer_config.json",
        chat_template=PLAIN,
    )
    block = re.search(r"```sh\n(python gym.*?)```", PAGE, re.S)[1].replace("\\\n", "")
    make, train, measure = (shlex.split(line.replace("$MODEL", "sft"))[1:] for line in block.splitlines())
    exec((tmp_path / make[0]).read_text().replace("4096", "4").replace("256", "4"), {"__name__": "__main__"})
    rows = read_jsonl("gym_train.jsonl")[:4] + read_jsonl("gym_test.jsonl")[:4]
    said = "<answer>a</answer>"
    taught = write_jsonl(tmp_path / "taught.jsonl", [row | {"response": said} for row in rows])
    prompt = train[train.index("--template") : train.index("--verifier")]
    sft.main(prompt + flags(model="base", data=taught, out="sft", steps=40, batch_size=2, lr=0.01))

    small = flags(max_new_tokens=32, limit=4)
    assert (train[0], measure[0]) == ("ppo.py", "evaluate.py")
    ppo.main(train[1:] + small + flags(steps=2, rollout_size=4))
    evaluate.main(measure[1:] + small)
    (result,) = json.loads((tmp_path / "runs" / "gym-test" / "results.json").read_text()).values()
    assert (result["accuracy"], result["cut_off"], result["mean_score"]) == pytest.approx((0, 0, 0))
    samples = read_jsonl(tmp_path / "runs" / "gym" / "samples.jsonl")
    assert {row["reward"] for row in samples if row["response"] == said} == {-1}
    # Its scorer needs the entry, which must have come through PPO's file.
    rows = [row | {"response": f"<answer>{row['answer']}</answer>"} for row in samples]
    evaluate.main(flags(responses=write_jsonl("golds.jsonl", rows), verifier="gym_task:check", out="golds"))
    assert all(row["correct"] for row in read_jsonl("golds/responses.jsonl"))

"""A run's checkpoints as models and as starting points, as we write them and as each release did."""

import inspect
import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch

import coat
import evaluate
import model
import sft
from experiments import export, pipeline, report
from experiments.workflow import stages
from support.data import overlap
from support.errors import UserError
from support.models import hub
from support.settings import to_flags
from support.training import checkpoint
from tests.fixtures.faults import SCRIPTS, Crash, after_save, before_call, crash, logged, on
from tests.fixtures.helpers import demonstrations, flags, refusal, weights
from tests.fixtures.tiny import ROOT, read_jsonl, write_jsonl
from tests.programs import forks, kills
from tests.programs.kills import contents

pytestmark = pytest.mark.xdist_group("forks")


def every_byte(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_weights(got, expected):
    torch.testing.assert_close(dict(got), expected, rtol=0, atol=0)


@on(*SCRIPTS)
def test_a_branch_with_unchanged_settings_ends_where_the_unbroken_run_does(stage, tmp_path):
    before, out = every_byte(stage.out), tmp_path / "branch"
    stage.run(start_from=stage.out, out=out)
    got, expected = contents(out), contents(stage.alone)
    assert json.loads(got.pop(checkpoint.START))["step"] == 2
    assert got == {name: value for name, value in expected.items() if not name.startswith("snapshots/step-2")}
    assert every_byte(stage.out) == before


def test_a_branch_remembers_what_its_deleted_source_trained_on(stage, tmp_path, monkeypatch):
    given = {"start_from": stage.out, "out": tmp_path / "b", "data": demonstrations(tmp_path / "new.jsonl")}
    inherited = overlap.trained_on(str(stage.out))
    with monkeypatch.context() as patch, pytest.raises(Crash):
        after_save(patch, 3, crash)
        stage.run(**given, save_every=1)
    shutil.rmtree(stage.out)
    stage.run(**given)
    assert set() < inherited < overlap.trained_on(str(tmp_path / "b"))


@pytest.mark.parametrize("name", ["model", "best", "model/inside"])
def test_no_other_command_makes_a_runs_own_folders(stage, capsys, name):
    assert "belongs to the run" in refusal(export, capsys, model=stage.out, out=stage.out / name)
    assert "belongs to the run" in refusal(sft, capsys, **stage.given, out=stage.out / name)
    assert "belongs to the run" in refusal(report, capsys, run=stage.out, out=stage.out / name / "page.html")
    toy = ROOT / "recipes" / "toy.toml"
    assert "belongs to the run" in refusal(pipeline, capsys, config=toy, out=stage.out / name)
    stage.assert_continues()


@pytest.mark.parametrize(("changes", "best"), [({}, 1), ({"lr": 0.5}, 4)])
def test_an_earlier_best_model_counts_only_under_the_same_settings(
    stage, tmp_path, monkeypatch, changes, best
):
    losses, often = iter([1, 2, 4, 3]), {"eval_every": 1, "snapshot_every": 1}
    monkeypatch.setattr(sft, "validate", lambda *_: next(losses))
    shutil.rmtree(stage.out)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        after_save(patch, 2, crash)
        stage.run(**often)
    out = tmp_path / "branch"
    stage.run(start_from=stage.out / "checkpoint" / "step-2", out=out, **often, **changes)
    assert contents(out / "best") == contents((out if best > 2 else stage.out) / "snapshots" / f"step-{best}")


def test_the_advice_on_changed_settings_extends_a_finished_run(stage, tmp_path, monkeypatch, capsys):
    stage.run()
    line = refusal(sft, capsys, **stage.given | {"steps": 6}, out=stage.out)
    assert f"--start-from {stage.out}" in line
    longer = {"start_from": stage.out, "out": tmp_path / "longer", "steps": 6, "save_every": 1}
    with monkeypatch.context() as patch, pytest.raises(Crash):
        after_save(patch, 5, crash)
        stage.run(**longer)
    shutil.rmtree(stage.out)  # the branch no longer needs it
    stage.run(**longer)
    rows = logged(longer["out"] / "metrics.jsonl")
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert rows[:4] == logged(stage.alone / "metrics.jsonl")


def test_a_starting_point_that_cannot_serve_is_named(stage, runs, base, tmp_path, capsys):
    def line(**changes):
        return refusal(
            sft, capsys, **stage.given | {"start_from": stage.out, "out": tmp_path / "new"} | changes
        )

    before = every_byte(stage.out)
    assert "not a run with a checkpoint" in line(start_from=stage.alone / "model")
    assert "made by ppo, not sft; give it as --model" in line(start_from=runs / "ppo")
    assert "--steps is the total" in line(steps=2)
    assert "no policy model of the shape" in line(model=base)
    assert "--out must lie outside it" in line(out=stage.out / "checkpoint" / "step-2")
    assert every_byte(stage.out) == before
    os.truncate(stage.out / "checkpoint" / "step-2" / "__0_0.distcp", 100)
    assert "__0_0.distcp is damaged" in line()
    assert "__0_0.distcp is damaged" in refusal(export, capsys, model=stage.out, out=tmp_path / "exported")


@on(*SCRIPTS)
def test_an_unfinished_run_exports_as_the_snapshot_of_its_step(stage, tmp_path, capsys):
    snapshot, out = stage.out / "snapshots" / "step-2", tmp_path / "exported"
    if stage.name == "reward":  # only a validation gives the constants that standardise its scores
        assert "standardised" in refusal(export, capsys, model=stage.out, out=out) and not out.exists()
        return
    export.main(flags(model=stage.out, out=out))
    assert_same_weights(weights(out), weights(snapshot))
    got, expected = contents(out), contents(snapshot)
    assert got.pop("trained_on.txt") == (stage.out / "trained_on.txt").read_bytes()
    assert got == expected
    assert "nothing was overwritten" in refusal(export, capsys, model=stage.out, out=out)


def test_a_checkpoint_of_two_ranks_is_a_model_wherever_it_is_moved(base, tmp_path):
    given = {"model": base, "data": demonstrations(tmp_path / "rows.jsonl"), "out": tmp_path / "run"}
    forks.succeed(sft.main, flags(**given, steps=1, batch_size=2, template="Q: {problem} A:"), ranks=2)
    moved = shutil.move(tmp_path / "run" / "checkpoint" / "step-1", tmp_path / "moved")
    tokenizer = coat.load_tokenizer(moved, add_actions=True)
    assert tokenizer.prompt == "Q: {problem} A:"
    assert_same_weights(model.load(moved, tokenizer).state_dict(), weights(tmp_path / "run" / "model"))


def test_a_save_from_a_gpu_copies_nothing_ahead_and_holds_one_tensor_a_file(stage, monkeypatch):
    real, ahead = checkpoint.Writer.write_data, []
    with monkeypatch.context() as patch, pytest.raises(Crash):
        before_call(patch, checkpoint, "save", 1, lambda: patch.setattr(torch.nn.Parameter, "is_cpu", False))
        patch.setattr(
            checkpoint.Writer, "write_data", lambda *a: ahead.append(a[0].per_thread_copy_ahead) or real(*a)
        )
        after_save(patch, 3, crash)
        stage.run(save_every=3)
    places = hub.open_tensors(stage.out / "checkpoint" / "step-3").metadata.storage_data.values()
    assert ahead == [0] and len({place.relative_path for place in places}) == len(places)
    stage.assert_continues(saved=[2, 3])


def test_a_strangers_checkpoint_runs_no_code(stage, tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (stage.out / "checkpoint" / "step-2" / ".metadata").write_bytes(pickle.dumps(Makes()))
    with pytest.raises(UserError, match="refers to posix.mkdir"):
        model.load(stage.out)
    assert not (tmp_path / "made").exists()


# Run folders as the releases wrote them

RELEASED = ("66ce840", "03713f0")
OLD_RUNS = """
import json, os, signal, sys
import evaluate, ppo, reward, sft
from experiments import pipeline, stages
from support import checkpoint, settings

def save(run, step, *rest, real=checkpoint.save):
    real(run, step, *rest)
    if step == 2 and run.name.endswith("stopped"):
        signal.raise_signal(signal.SIGTERM)

checkpoint.save = save
pipeline.launch = lambda stage, _: stages.SCRIPTS[stage.table].main(settings.to_flags(stage.values))
for script, words in json.loads(sys.argv[1]):
    try:
        globals()[script].main(words)
    except SystemExit as stop:
        assert stop.code == 143
"""


QUIZ = [  # the first release left `choices` out of the prompt, and kept the row whose answer is no option
    {"question": "1+1?", "answer": "2"},
    {"question": "Which is odd?", "choices": ["2", "4"], "answer": "neither"},
    {"question": "Which is even?", "choices": ["one", "two"], "answer": "B"},
]


@pytest.fixture(scope="module", params=RELEASED)
def old(settings, base, tmp_path_factory, request):
    """Each script's settings. With them a release has written NAME, and NAME-stopped up to step 2."""
    folder, archive = tmp_path_factory.mktemp("released"), ["git", "archive", request.param]
    if not shutil.which("git") or (tar := subprocess.run(archive, cwd=ROOT, capture_output=True)).returncode:
        pytest.skip(f"this copy has no git history with commit {request.param}")
    subprocess.run(["tar", "-x", "-C", folder], input=tar.stdout, check=True)
    (folder / "tests" / "programs").mkdir(parents=True, exist_ok=True)  # for the verifier
    (folder / "tests" / "programs" / "kills.py").write_text(inspect.getsource(kills.opens_with))
    given = {name: values | {"steps": 4} for name, values in settings.items()}
    given["sft"]["model"] = shutil.copytree(base, folder / "base")  # it lacks the action tokens
    jobs = [
        (name, flags(**values, out=folder / f"{name}{ending}"))
        for name, values in given.items()
        for ending in ("", "-stopped")
    ]
    (folder / "recipe.toml").write_text("sft = {steps = 1}\nevaluate = {max_new_tokens = 4}")
    quiz = write_jsonl(folder / "quiz.jsonl", QUIZ)
    given["evaluate"] = {"model": base, "data": quiz, "samples": 2, "temperature": 1, "max_new_tokens": 4}
    given["pipeline"] = {"config": folder / "recipe.toml", "base": base, "train": given["sft"]["data"]}
    given["pipeline"]["test"] = quiz
    jobs += [(name, flags(**given[name], out=folder / name)) for name in ("evaluate", "pipeline")]
    command = [sys.executable, "-c", OLD_RUNS, json.dumps(jobs)]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}, check=True)
    (folder / "base" / "README.md").write_text("added later")
    return folder, given


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_run_of_a_release_is_a_model_and_continues(old, tmp_path, capsys, name):
    folder, given = old
    run = shutil.copytree(folder / f"{name}-stopped", tmp_path / "run")
    opened = model.load(run, head="scalar" if name == "reward" else "language")
    assert_same_weights(opened.state_dict(), weights(run / "snapshots" / "step-2"))
    got, expected = (coat.load_tokenizer(path) for path in (run, run / "snapshots" / "step-2"))
    assert (got.actions, got.encode_prompt("ab")) == (expected.actions, expected.encode_prompt("ab"))

    SCRIPTS[name].main(flags(**given[name], start_from=run, out=tmp_path / "branch"))
    SCRIPTS[name].main(flags(**given[name], out=run))
    assert f"continuing {run} after step 2" in capsys.readouterr().err
    assert_same_weights(weights(tmp_path / "branch" / "model"), weights(run / "model"))
    got, expected = weights(run / "model"), weights(folder / name / "model")
    assert max((got[key] - expected[key]).abs().mean() for key in expected) < 1e-5  # we may round otherwise
    assert [row["step"] for row in read_jsonl(run / "metrics.jsonl")] == [1, 2, 3, 4]


def test_an_evaluation_of_a_release_opens_and_continues_with_todays_prompts(old, tmp_path):
    folder, given = old
    run = shutil.copytree(folder / "evaluate", tmp_path / "run")
    assert "Accuracy on quiz" in report.write(run).read_text()
    for out in (run, tmp_path / "fresh"):
        evaluate.main(flags(**given["evaluate"], out=out))
    assert read_jsonl(run / "responses.jsonl") == read_jsonl(tmp_path / "fresh" / "responses.jsonl")
    assert len(read_jsonl(run / "responses.jsonl")) == 4


def test_a_pipeline_of_a_release_opens_and_keeps_its_model(old, monkeypatch, capsys):
    def launch(stage, _):
        stages.SCRIPTS[stage.table].main(to_flags(stage.values))

    monkeypatch.setattr(pipeline, "launch", launch)
    out = old[0] / "pipeline"
    before = every_byte(out / "sft" / "model")
    pipeline.main(flags(**old[1]["pipeline"], out=out))
    assert "an earlier version's" in capsys.readouterr().out and every_byte(out / "sft" / "model") == before
    assert list(json.loads((out / "results.json").read_text())) == ["base", "sft"]


@pytest.mark.parametrize("old", RELEASED[:1], indirect=True)
def test_an_old_checkpoint_says_which_model_it_needs(old, tmp_path, capsys):
    run = shutil.copytree(old[0] / "sft-stopped", tmp_path / "run")
    record = json.loads((run / "settings.json").read_text())
    (run / "settings.json").write_text(json.dumps(record | {"model": "/moved/away"}))
    assert "its run's --model: /moved/away" in refusal(export, capsys, model=run, out=tmp_path / "exported")

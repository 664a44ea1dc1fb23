"""Flags and recipes, what a mistake in them looks like, and who may write to an output."""

import dataclasses
import errno
import json
import os
import shutil
import subprocess
import sys
from typing import Annotated

import pytest

import evaluate
import ppo
import rae
import reward
import sample
import sft
from support import metrics, settings
from support.data.problems import Problem
from support.errors import UserError
from support.outputs import atomic, fingerprints, runs
from tests.fixtures.helpers import demonstrations, flags, refusal
from tests.fixtures.tiny import ROOT, write_jsonl, write_model

SCRIPTS = (sft, reward, rae, ppo, evaluate)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def finished(base, tmp_path):
    """The settings of a finished run."""
    given = {"model": base, "data": demonstrations(tmp_path / "data.jsonl"), "out": tmp_path / "run"}
    given |= {"steps": 1, "batch_size": 1}
    sft.main(flags(**given))
    return given


def test_a_flag_beats_the_recipe_which_beats_the_default(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        '[sft]\nseed = 9\n[ppo]\nlr = 1\nrollout-size = 7\nbonus = 0.3\nrestarts = false\ndata = ["a", "b"]\n'
    )
    given = ["--config", str(recipe)]
    expected = ppo.Settings(lr=1.0, rollout_size=7, bonus=0.3, restarts=False, data=("a", "b"))
    assert settings.parse(ppo.Settings, "ppo", given) == expected
    overridden = settings.parse(ppo.Settings, "ppo", ["--bonus", "0.5", "--restarts", "--data", "c", *given])
    assert overridden == dataclasses.replace(expected, bonus=0.5, restarts=True, data=("c",))


def test_settings_survive_being_written_as_flags():
    chosen = ppo.Settings(
        lr=3e-9, restarts=False, recompute=True, data=("a b", "-c"), template="---{problem}"
    )
    assert settings.parse(ppo.Settings, "ppo", settings.to_flags(dataclasses.asdict(chosen))) == chosen


@pytest.mark.parametrize(
    ("script", "paper"),
    [
        (sft, {"lr": 2e-5, "batch_size": 128, "max_length": 4096, "epochs": 2}),
        (reward, {"lr": 2e-6, "batch_size": 128, "max_length": 4096, "epochs": 2, "samples": 8, "margin": 2}),
        (rae, {"max_backtrack": 2, "samples": 8}),
        (ppo, {"lr": 2e-7, "value_lr": 5e-6, "rollout_size": 1024, "minibatch_size": 128, "samples": 1}),
        (ppo, {"temperature": 0.6, "kl_coef": 0, "gamma": 1, "lam": 0.95, "clip": 0.2, "value_clip": 0.2}),
        (ppo, {"max_prompt_tokens": 1024, "max_new_tokens": 3072, "epochs": 1, "bonus": 0.5}),
        (evaluate, {"temperature": 0, "samples": 1}),
    ],
)
def test_defaults_are_the_papers(script, paper):
    defaults = settings.parse(script.Settings, script.__name__, [])
    assert {name: getattr(defaults, name) for name in paper} == paper


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_explains_every_setting(script, capsys):
    with pytest.raises(SystemExit, match="^0$"):
        script.main(["--help"])
    shown, explained = capsys.readouterr().out, settings.explanations(script.Settings)
    assert script.__doc__.splitlines()[0] in shown
    for field in dataclasses.fields(script.Settings):
        assert settings.flag(field.name) in shown and explained[field.name]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[ppo]\nrolout_size = 4", "unknown key rolout_size; did you mean rollout_size?"),
        ("[ppo]\nsteps = 1.5", "steps must be a whole number"),
        ("[ppo]\nsteps = true", "steps must be a whole number"),
        ("[ppo]\nmodel = 3", "model must be text"),
        ("[ppo]\nlam = 2", "lam must be from 0 to 1"),
        ("[ppo", "not valid TOML"),
        ("[sft]", "no [ppo] table"),
        ("ppo = 3", "must be a table"),
        ("seed = 3\n[ppo]", "seed must be a table, or stand in one"),
        ('[pipeline]\nverifier = "a:b"\n[pop]', "unknown table [pop]; did you mean ppo?"),
        ('[pipline]\nverifier = "a:b"\n[ppo]', "did you mean pipeline?"),
        ('[pipeline]\nverifer = "a:b"\n[ppo]', "unknown key verifer; did you mean verifier?"),
        ('[ppo]\ntemplate = "{problem} Use \\boxed{}."', "template holds a control character"),
        ('[ppo]\ntemplate = "{problem}\\u0000"', "template holds a control character"),
        pytest.param("[ppo]\nlr" + ".a" * 3000 + " = 1", "50 dotted parts", id="long key"),
        pytest.param("[ppo" + ' . "a.b"' * 100_000 + "]", "50 dotted parts", id="long name"),
        pytest.param(
            "[ppo]\nlr = " + ("{a" + ".a" * 40 + " = ") * 99 + "1" + "}" * 99, "a number", id="deep"
        ),
        pytest.param("[ppo]\nlr = " + "[" * 5000, "not valid TOML", id="deep list"),
        pytest.param("#" * 2_000_000, "a million characters", id="large"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(tmp_path, capsys, text, words):
    (tmp_path / "recipe.toml").write_text(text)
    line = refusal(ppo, capsys, config=tmp_path / "recipe.toml")
    assert words in line and "recipe.toml" in line


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rolout_size": 4}, "did you mean --rollout-size?"),
        ({"steps": "many"}, "--steps must be a whole number"),
        ({"steps": []}, "--steps"),
        ({"rollout_size": 0}, "--rollout-size must be 1 or more"),
        ({"lr": "nan"}, "--lr must be a number"),
        ({"limit": 10**20}, "--limit must be below 2**63"),
        ({"clip": 1e300}, "--clip must be from 1e-30 to 1e30"),
        ({"temperature": 1e-40}, "--temperature must be from 1e-30 to 1e30"),
        ({"seed": -1}, "--seed must be 0 or more"),
        ({"advantage": "grpo"}, "one of gae, group"),
        ({"restarts": "perhaps"}, "true or false"),
        ({"out": ""}, "missing --out"),
        ({"out": "data.jsonl"}, "must be a folder"),
        ({"out": "data.jsonl/run"}, "--out data.jsonl/run"),
        ({"config": "absent.toml"}, "absent.toml"),
        ({"data": "./absent.jsonl"}, "absent.jsonl"),
        ({"data": "empty.jsonl"}, "empty.jsonl"),
        ({"model": "./absent"}, "absent"),
        ({"orm": "./absent"}, "absent"),
        ({"verifier": "json"}, "expected module:name"),
        ({"verifier": "json:absent"}, "no function absent"),
        ({"verifier": "absent:check"}, "cannot import absent"),
    ],
)
def test_a_mistake_in_a_flag_is_one_line_and_status_2(tuned, tmp_path, monkeypatch, capsys, changes, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    write_jsonl(tmp_path / "data.jsonl", [{"problem": "q", "answer": "1"}])
    (tmp_path / "empty.jsonl").touch()
    with pytest.raises(SystemExit, match="^2$"):
        ppo.main(flags(**{"model": tuned, "data": "data.jsonl", "out": "run"} | changes))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("ppo: error: ") and words in line


def test_from_a_shell_a_mistake_prints_nothing_else():
    done = subprocess.run([sys.executable, ROOT / "ppo.py", "--steps", "1"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "ppo: error: missing --model, --data, --out; see --help\n"


def test_a_run_records_every_setting(finished):
    record = json.loads((finished["out"] / "settings.json").read_text())
    assert {field.name for field in dataclasses.fields(sft.Settings)} | {"git_commit"} <= set(record)
    assert (record["format_version"], record["steps"], record["lr"]) == (1, 1, 2e-5)


def test_changed_settings_are_named_and_nothing_is_overwritten(finished, capsys):
    before = contents(finished["out"])
    line = refusal(sft, capsys, **finished | {"lr": 0.5, "seed": 3, "micro_tokens": 99})
    assert "--lr was 2e-05, is 0.5" in line and "--seed was 0, is 3" in line and "--micro-tokens" not in line
    assert contents(finished["out"]) == before


def test_inputs_are_compared_by_content_and_memory_settings_may_change(finished, tmp_path, capsys):
    before = contents(finished["out"] / "model")
    moved = {"data": shutil.copy(finished["data"], tmp_path / "moved.jsonl")}
    sft.main(flags(**finished | moved, micro_tokens=99, save_every=7, recompute=True, device="cpu"))
    assert "already finished" in capsys.readouterr().err

    assert "--model was" in refusal(
        sft, capsys, **finished | {"model": write_model(tmp_path / "other", seed=5)}
    )
    demonstrations(moved["data"], count=4)
    assert "--data has other content" in refusal(sft, capsys, **finished | moved)
    assert contents(finished["out"] / "model") == before


def test_another_scripts_run_is_not_taken_over(finished, tmp_path, capsys):
    write_jsonl(tmp_path / "rows.jsonl", [{"problem": "q", "answer": "1", "response": "1"}])
    before, out = contents(finished["out"]), finished["out"]
    assert "made by sft" in refusal(
        ppo, capsys, model=finished["model"], data=tmp_path / "rows.jsonl", out=out
    )
    assert "made by sft" in refusal(evaluate, capsys, responses=tmp_path / "rows.jsonl", out=out)
    assert contents(out) == before


def test_files_that_we_did_not_write_are_not_overwritten(tuned, tmp_path, capsys):
    data = tmp_path / "rows.jsonl"
    write_jsonl(data, [{"problem": "q", "answer": "1", "response": "1"}])
    (tmp_path / "editor").mkdir()
    (tmp_path / "editor" / "settings.json").write_text('{"theme": "dark"}')
    before = contents(tmp_path)
    assert "nothing was overwritten" in refusal(rae, capsys, model=tuned, data=data, out=data)
    assert "nothing was overwritten" in refusal(evaluate, capsys, responses=data, out=tmp_path / "editor")
    assert before.items() <= contents(tmp_path).items()


def test_an_output_has_one_writer_at_a_time(tmp_path):
    first, second = (sft.Settings(out=str(tmp_path), lr=lr) for lr in (1.0, 2.0))
    with (
        runs.claim(first, "sft", ()),
        pytest.raises(UserError, match="in use"),
        runs.claim(second, "sft", ()),
    ):
        pass
    with runs.claim(second, "sft", ()):  # the first made nothing, so its settings do not bind
        assert json.loads((tmp_path / "settings.json").read_text())["lr"] == 2.0


# Stored work is tied to what was read


@pytest.mark.parametrize("way", ["home", "pipe", "name"])
def test_other_content_under_the_same_name_is_refused(tmp_path, monkeypatch, capsys, way):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NANOSATORI_DATA", str(tmp_path))
    (tmp_path / "svamp").mkdir()

    def holding(answer):
        path = write_jsonl(tmp_path / "svamp" / "test.jsonl", [{"response": "\\boxed{1}", "answer": answer}])
        reader, writer = os.pipe()
        os.write(writer, path.read_bytes())
        os.dup2(reader, 300)
        for end in (reader, writer):
            os.close(end)
        source = {"home": "~/svamp/test.jsonl", "pipe": "/dev/fd/300", "name": "svamp"}[way]
        return {"responses": source, "out": tmp_path / "out"}

    evaluate.main(flags(**holding("1")))
    evaluate.main(flags(**holding("1")))
    assert "--responses has other content" in refusal(evaluate, capsys, **holding("2"))
    os.close(300)


def test_a_model_is_all_of_its_weights_and_not_the_files_beside_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = write_model(tmp_path / "model")
    os.truncate(folder / "model.safetensors", 3 << 20)
    before = fingerprints.content("~/model")
    for name in ("README.md", "results.json"):
        (folder / name).write_text("{}")
    assert fingerprints.content("~/model") == fingerprints.content(str(tmp_path)) == before
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(2 << 20)
        file.write(b"\1")
    assert fingerprints.content("~/model") != before


@pytest.mark.parametrize("script", [sft, reward, ppo, evaluate, rae, sample])
def test_changed_settings_are_refused_before_the_data_is_read(base, tmp_path, capsys, script):
    given = {"model": base, "data": tmp_path / "rows.jsonl", "out": tmp_path / "out"}
    given["data"].write_text("not even JSON")
    name, results = script.__name__, None if script in (rae, sample) else ["metrics.jsonl", "results.json"]
    with runs.claim(settings.parse(script.Settings, name, flags(**given)), name, results) as out:
        for path in [out / result for result in results] if results else [out]:
            path.write_text("{}\n")
    assert "--seed was 0, is 1" in refusal(script, capsys, **given, seed=1)


@pytest.mark.parametrize("name", ["best", "value", "snapshots", "model.tmp", "trained_on.txt"])
def test_a_users_folder_or_file_under_one_of_our_names_is_kept(tuned, tmp_path, capsys, name):
    mine = tmp_path / "mine"
    shutil.copytree(tuned, mine / name)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"problem": "q", "answer": "1"}])
    before = contents(tmp_path)
    assert f"{name} exists" in refusal(reward, capsys, model=mine / name, data=data, out=mine)
    assert contents(tmp_path) == before


def test_a_backup_beside_a_model_is_kept(finished):
    backup = (finished["out"] / "model").rename(finished["out"] / "model.old")
    sft.main(flags(**finished))
    assert (backup / "config.json").read_text() == (finished["out"] / "model" / "config.json").read_text()


def test_a_run_keeps_the_edits_that_were_not_committed(tmp_path, monkeypatch):
    def git(*words):
        who = ["-c", "user.name=x", "-c", "user.email=x@example.com", "-c", "commit.gpgsign=false"]
        subprocess.run(["git", *who, *words], cwd=checkout, check=True, capture_output=True)

    def record(name):
        with runs.claim(sft.Settings(out=str(tmp_path / name)), "sft", ["result"]) as out:
            (out / "result").write_text("made")
        return json.loads((out / "settings.json").read_text())

    (checkout := tmp_path / "checkout").mkdir()
    monkeypatch.setattr(runs, "ROOT", checkout)
    monkeypatch.setattr(sft, "__file__", str(checkout / "sft.py"))
    (checkout / "sft.py").write_text("clip = 0.2\n")
    git("init")
    git("add", ".")
    git("commit", "-m", "first")
    assert record("clean")["git_dirty"] is False

    edits = {"sft.py": "import mine\n", "mine.py": "new = True\n"}
    for name in ("my_keys.py", "staged.py"):  # which the script does not import
        (checkout / name).write_text("KEY = 'secret'")
    git("add", "staged.py")
    for name, text in edits.items():
        (checkout / name).write_text(text)
    fingerprints.imported.cache_clear()
    first = record("edited")
    assert "secret" not in (tmp_path / "edited" / first["git_diff"]).read_text()
    fingerprints.imported.cache_clear()
    git("stash", "--include-untracked")
    later = record("edited")
    assert first["git_dirty"] and later["git_diff"] == first["git_diff"]
    assert later["continued_with"] == [
        {"git_commit": first["git_commit"], "git_dirty": False, "git_diff": None}
    ]
    git("apply", tmp_path / "edited" / first["git_diff"])
    assert {name: (checkout / name).read_text() for name in edits} == edits


def test_control_characters_do_not_reach_the_terminal(capsys):
    text = "a\x1b[2J\x07\x9b\u00e9"
    metrics.say(text)
    metrics.say(metrics.table([{"data": text}]).splitlines()[1])
    assert capsys.readouterr().err == "a\\x1b[2J\\x07\\x9b\u00e9\n" * 2
    assert "\x1b" not in sample.marked(text, colour=False)
    assert "a\\x1b[2J" in refusal(evaluate, capsys, config=text)


def test_a_file_of_rows_is_not_given_another_formats_name(tuned, tmp_path, capsys):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"problem": "q", "answer": "1", "response": "1"}])
    assert "written as JSONL" in refusal(rae, capsys, model=tuned, data=data, out=tmp_path / "x.parquet")
    assert os.listdir(tmp_path) == ["rows.jsonl"]


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    def parts():
        yield "new"
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="No space"):
        atomic.write_text(tmp_path / "file", parts())
    assert contents(tmp_path) == {tmp_path / "file": b"old"}


def test_a_lone_script_reads_the_task_from_a_recipes_pipeline_table(tmp_path):
    (recipe := tmp_path / "task.toml").write_text(
        '[pipeline]\nverifier = "a:b"\ntemplate = "chat"\nsystem = "Be brief."\nlora-rank = 8\nranks = 2\n'
        '[sft]\ntemplate = "Q: {problem}"'
    )
    tuning = settings.parse(sft.Settings, "sft", ["--config", str(recipe), "--system", ""])
    assert (tuning.verifier, tuning.template, tuning.system, tuning.lora_rank) == (
        "a:b",
        "Q: {problem}",
        "",
        8,
    )
    sampling = settings.parse(sample.Settings, "sample", ["--config", str(recipe)])
    assert (sampling.verifier, sampling.template, sampling.system) == ("a:b", "chat", "Be brief.")


def test_a_run_continues_under_the_defaults_that_it_began_with(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Now:
        out: Annotated[str, settings.FREE] = ""
        rate: Annotated[float, settings.Was(1.0)] = 10.0
        added: Annotated[str, settings.Was("off")] = "on"

    def run(name, *words):
        chosen = settings.parse(Now, "now", ["--out", str(tmp_path / name), *words])
        runs.make_file(chosen, "now", lambda _: [{}])
        return chosen.rate, chosen.added

    for name, rate in (("default", 1.0), ("given", 2.0)):  # as the last release left them
        record = {"format_version": 1, "script": "now", "rate": rate, "inputs": {}}
        atomic.write_json(tmp_path / f"{name}.settings.json", record)
        write_jsonl(tmp_path / f"{name}.partial", [1])
    assert run("default") == run("default") == (1, "off")
    assert run("given", "--rate", "2") == (2, "off") and run("new") == (10, "on")
    run("chosen", "--rate", "1")
    for words in (["given"], ["chosen"], ["default", "--rate", "10"]):
        with pytest.raises(UserError, match="--rate was"):
            run(*words)
    (tmp_path / "default").unlink()
    assert run("default") == (10, "on")  # nothing is left to continue


def test_only_our_own_files_beside_an_output_are_replaced_or_removed(tmp_path):
    chosen = sample.Settings(out=str(tmp_path / "out"))
    for name in ("out.partial-notes.txt", "out.partial.bak", "out.partial.d/file", "out.side"):
        write_jsonl(tmp_path / name, ["mine"])
    before = contents(tmp_path)
    with pytest.raises(UserError, match="out.side exists"):
        runs.side_files(chosen, ".other", ".side")
    for _ in range(2):
        runs.make_file(chosen, "sample", lambda log: runs.in_chunks(list, [1, 2], 1, log, "rows"))
    assert before.items() <= contents(tmp_path).items() and not (tmp_path / "out.partial").exists()


def test_logged_work_whose_problems_are_not_known_is_redone(tmp_path):
    """An early version logged by row number, and today's reader may skip rows that it kept."""
    log = write_jsonl(tmp_path / "out.partial", ["a skipped row"])
    items = list(enumerate([Problem("first", "1"), Problem("second", "2")]))
    found = runs.in_chunks(lambda some: [row.problem for _, row in some], items, 1, log, "rows")
    assert found == ["first", "second"]


def test_a_modules_source_is_all_that_it_imports_from_its_own_folder(tmp_path):
    files = {
        "task/check.py": "import os, first as f\nfrom . import near\ndef f():\n    from .sub.deep import X\n",
        "task/near.py": "from second import (\n    a,\n    b,\n)\nimport task.check",
        "task/sub/deep.py": "from .. import far",
        **dict.fromkeys(["task/__init__.py", "task/far.py", "first.py", "second/b.py", "unused.py"], ""),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = fingerprints.imported("task.check", ROOT, tmp_path)
    assert found == {tmp_path / name for name in files if name != "unused.py"}
    ours = {path.name for path in runs.own_source(sft.Settings())}
    assert {"sft.py", "model.py", "optimize.py"} <= ours and not {"ppo.py", "report.py"} & ours


def test_work_goes_on_under_an_edited_verifier_only_if_that_had_failed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def step(source, error=None):
        (tmp_path / "grades.py").write_text(source)
        with runs.claim(ppo.Settings(out="run", verifier="grades:check"), "ppo", ["metrics.jsonl"]) as out:
            write_jsonl(out / "metrics.jsonl", [1])
            if error:
                raise error

    with pytest.raises(UserError, match="it raised"):
        step("broken", UserError("it raised"))
    step("mended, and longer")
    with pytest.raises(UserError, match="source of --verifier has changed"):
        step("another rule")


def test_an_evaluation_is_graded_again_by_an_edited_verifier(tuned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    data = write_jsonl(tmp_path / "sums.jsonl", [{"problem": "1+1?", "answer": "2"}])
    hashes = set()
    for verdict in (True, False):
        (tmp_path / "moody.py").write_text(f"def check(response, answer): return {verdict}")
        evaluate.main(flags(model=tuned, data=data, out="out", verifier="moody:check", max_new_tokens=1))
        hashes.add(json.loads((tmp_path / "out/settings.json").read_text())["code_hashes"]["--verifier"])
    assert len(hashes) == 2


def test_an_adapter_is_its_base_and_its_config_too(tmp_path):
    base, seen = write_model(tmp_path / "base"), set()
    config = write_jsonl(tmp_path / "adapter/adapter_config.json", [{"base_model_name_or_path": str(base)}])
    (tmp_path / "adapter/adapter_model.safetensors").touch()
    for file in (config, base / "model.safetensors", config):
        with file.open("ab") as stream:
            stream.write(b" ")
        seen.add(fingerprints.content(str(config.parent)))
    assert len(seen) == 3

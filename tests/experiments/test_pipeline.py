"""The toy recipe through every stage at a tiny size, and the planning of the other recipes."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from experiments import pipeline, report
from experiments.workflow import folders, stages
from support import settings
from support.errors import UserError
from support.outputs import runs
from tests.fixtures.helpers import flags, refusal
from tests.fixtures.recipes import LETTERS, letters_task, plan
from tests.fixtures.tiny import ROOT, read_jsonl, write_jsonl

TOY = str(ROOT / "recipes" / "toy.toml")
TINY = """
    toy.steps=120 toy.width=32 toy.layers=1 toy.lr=1e-2 toy.train_problems=150 toy.test_problems=20
    sft.steps=100 sft.batch_size=8 sft.lr=5e-3 sample.samples=8 sample.max_new_tokens=50
    reward.steps=10 ppo.steps=2 ppo.rollout_size=8 ppo.max_new_tokens=50 distill.max_new_tokens=50
    round2_sft.steps=2 round2_ppo.steps=1 round2_ppo.rollout_size=2 round2_ppo.max_new_tokens=50
    evaluate.max_new_tokens=50
""".split()  # noqa: SIM905


def run(out, *more):
    command = [sys.executable, "-m", "experiments.pipeline", "--config", TOY, "--out", out, "--set", *TINY]
    return subprocess.run([*command, *more], cwd=ROOT, capture_output=True, text=True, timeout=900)


def test_every_stage_runs_and_a_second_run_redoes_nothing(tmp_path):
    first = run(tmp_path)
    assert first.returncode == 0, first.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results) == ["base", "sft", "ppo", "round2"]
    for name, by_data in results.items():
        responses = read_jsonl(tmp_path / "evaluate" / name / "responses.jsonl")
        assert by_data["toy"]["n"] == by_data["toy"]["greedy"]["n"] == len(responses) == 20
        assert by_data["toy"]["accuracy"] == sum(row["correct"] for row in responses) / 20
    assert results["base"]["toy"]["actions"]["reflect"] == 0 < results["sft"]["toy"]["actions"]["reflect"]
    steps = read_jsonl(tmp_path / "ppo" / "metrics.jsonl")
    assert all(row["reward_orm"] > 0 and row["count_plain"] < 8 for row in steps)
    assert "$ python ppo.py --model" in first.stdout and "After RL" in first.stdout
    assert "<svg" in (tmp_path / "report.html").read_text()

    def stage_files():
        return {
            path: path.stat().st_mtime_ns for path in tmp_path.glob("*/**/*.*") if "lock" not in path.name
        }

    before = stage_files()
    again = run(tmp_path)
    assert again.returncode == 0 and again.stdout.count("skipped") == first.stdout.count("\n$ ")
    changed = run(tmp_path, "ppo.bonus=0")
    assert changed.returncode == 2 and "--bonus was 0.5, is 0.0" in changed.stderr
    assert stage_files() == before


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*.toml")), ids=lambda path: path.stem)
def test_each_printed_command_gives_its_script_the_recipes_settings(recipe):
    inputs = flags(base="base", train="train.jsonl", test="test.jsonl") if recipe.stem == "game24" else []
    for stage in plan(recipe, "--seed", "3", *inputs).values():
        words = shlex.split(stage.command())
        kind = stages.SCRIPTS[stage.table].Settings
        script = next(at for at, word in enumerate(words) if at and not word.startswith("-"))
        parsed = settings.parse(kind, stage.table, words[script + 1 :])
        one_base = (recipe.stem, stage.table) == ("restarts", "toy")
        assert parsed == kind(**stage.values) and parsed.seed == (0 if one_base else 3)


def test_stages_are_wired_as_the_method_says():
    values = {name: stage.values for name, stage in plan(TOY).items()}
    assert values["sft"]["model"] == values["round2_sft"]["model"] == values["synth"]["model"] == "o/toy"
    assert values["reward"]["data"] == values["rae"]["data"] == (values["sample"]["out"],)
    assert (values["ppo"]["model"], values["ppo"]["orm"]) == ("o/sft", "o/reward")
    assert values["ppo"]["data"] == (values["rae"]["out"],)
    assert values["round2_ppo"]["data"] == ("o/toy/train.jsonl",)
    tested = {name for name, stage in values.items() if "o/toy/test.jsonl" in stage.get("data", ())}
    assert tested == {name for name in values if name.startswith("evaluate/")}


@pytest.mark.parametrize(("key", "value"), [("verifier", "task:check"), ("lora_rank", 4)])
def test_a_shared_setting_reaches_every_stage_that_has_it(key, value):
    for stage in plan(TOY, settings.flag(key), str(value)).values():
        takes_it = hasattr(stages.SCRIPTS[stage.table].Settings, key)
        assert stage.values.get(key) == (value if takes_it else None)
    assert (
        plan(TOY, "--verifier", "task:check", "--set", "ppo.verifier=a:b")["ppo"].values["verifier"] == "a:b"
    )


def test_several_ranks_launch_through_torchrun():
    assert plan(TOY)["ppo"].command(ranks=8).startswith("torchrun --standalone --nproc_per_node=8 ppo.py ")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("", "has no stage to run"),
        ("[toy]\n[rewards]", "unknown table [rewards]; did you mean reward?"),
        ("[toy]\n[ppo]\nbonsu = 0", "unknown key bonsu; did you mean bonus?"),
        ("[toy]\n[ppo]\nadvantage = 'group'", "set --samples to 2 or more"),
        ("[toy]\n[ppo]\nverifier = 'absent:check'", "cannot import absent"),
        ("[toy]\n[evaluate]\nmodel = 'other'", "model does not apply"),
        ("[toy]\n[synth]\ncritic = 'absent:review'", "cannot import absent"),
        ("[toy]\n[synth]\ncritic = '/absent'", "/absent: no such model folder"),
        ("pipeline.test = 'a'\n[toy]\n[evaluate]\ndata = 'b'", "either --test or data in [evaluate]"),
        ("[toy]\n[search]\nfinal_answer = 'absent:read'", "cannot import absent"),
        ("[toy]\n[evaluate]\nforce_reflections = 1\n[search]\nmethod = 'beam'", "no --force-reflections"),
        ("[toy]\n[distill]", "[distill] has no model"),
        ("[toy]\n[sft]\ndata = 'absent.jsonl'", "absent.jsonl"),
        ("[toy]\n[ppo]\norm = '/absent'", "/absent: no such model folder"),
    ],
)
def test_a_mistake_in_a_late_stage_shows_before_the_first_runs(tmp_path, capsys, recipe, message):
    (tmp_path / "recipe.toml").write_text(recipe)
    assert message in refusal(pipeline, capsys, config=tmp_path / "recipe.toml", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_recipe_may_make_data_and_evaluate_nothing(tmp_path, base, capsys):
    train = write_jsonl(tmp_path / "train.jsonl", [{"problem": "1+1?", "answer": "2"}])
    (tmp_path / "recipe.toml").write_text(f"[sample]\nmodel = '{base}'\nsamples = 1\nmax_new_tokens = 1")
    pipeline.main(flags(config=tmp_path / "recipe.toml", train=train, out=tmp_path / "out"))
    assert (tmp_path / "out/sample/responses.jsonl").read_text().count("\n") == 1
    assert "The report is" in capsys.readouterr().out


@pytest.fixture
def in_process(monkeypatch):
    """Stages run in this process, which saves importing torch for each, and no report is drawn."""

    def launch(stage, _):
        stages.SCRIPTS[stage.table].main(settings.to_flags(stage.values))

    monkeypatch.setattr(pipeline, "launch", launch)
    monkeypatch.setattr(pipeline, "report", SimpleNamespace(write=str))


def test_a_finished_stage_is_not_skipped_once_its_input_has_changed(tmp_path, base, in_process, capsys):
    (tmp_path / "recipe.toml").write_text("[evaluate]\nmax_new_tokens = 1")
    test = write_jsonl(tmp_path / "test.jsonl", [{"problem": "1+1?", "answer": "2"}])
    given = {"config": tmp_path / "recipe.toml", "base": base, "test": test, "out": tmp_path / "out"}
    pipeline.main(flags(**given))
    write_jsonl(test, [{"problem": "1+2?", "answer": "3"}])
    assert "--data has other content" in refusal(pipeline, capsys, **given)


@pytest.fixture
def tuning(tmp_path, base, in_process):
    """A finished pipeline that tunes a model, runs PPO and evaluates each model."""
    recipe = "sft = {steps = 1}\nppo = {steps = 1, max_new_tokens = 1, rollout_size = 2}"
    (tmp_path / "recipe.toml").write_text(recipe + "\nevaluate = {max_new_tokens = 1}")
    test = write_jsonl(tmp_path / "sums.jsonl", [{"problem": "1+1?", "answer": "2"}])
    given = {"config": tmp_path / "recipe.toml", "base": base, "test": test, "out": tmp_path / "out"}
    shown = [{"problem": f"{n}+{n}?", "answer": str(2 * n), "response": "Add."} for n in range(2, 5)]
    given["train"] = write_jsonl(tmp_path / "train.jsonl", shown)
    pipeline.main(flags(**given))
    return given


def test_the_figures_of_a_replaced_model_are_never_reported(tuning, capsys):
    def reported():
        results = json.loads((out / "results.json").read_text())
        assert ("<td>sft</td><td>sums</td>" in report.write(out).read_text()) == ("sft" in results)
        return list(results)

    out = tuning["out"]
    shutil.rmtree(out / "sft")
    for _ in range(2):
        assert "--model has other content" in refusal(pipeline, capsys, **tuning, set="sft.steps=2")
        assert reported() == ["base"]
    shutil.rmtree(out / "evaluate" / "sft")
    assert "ppo was made with other settings" in refusal(pipeline, capsys, **tuning, set="sft.steps=2")
    assert reported() == ["base", "sft"]  # PPO began from the replaced model
    for stage in ("ppo", "evaluate/ppo"):
        shutil.rmtree(out / stage)
    pipeline.main(flags(**tuning, set="sft.steps=2"))
    assert reported() == ["base", "sft", "ppo"]


def test_results_from_before_an_edit_are_kept_only_on_request(tmp_path, monkeypatch, request, capsys):
    monkeypatch.setattr(runs, "ROOT", checkout := tmp_path / "checkout")
    for script in (stages.sft, stages.ppo):
        monkeypatch.setattr(script, "__file__", str(write_jsonl(checkout / f"{script.__name__}.py", [])))
    given = request.getfixturevalue("tuning")
    alone = shlex.split(json.loads((given["out"] / "stages.json").read_text())["ppo"]["command"])[2:]
    write_jsonl(checkout / "ppo.py", [1])
    assert f"has changed since {given['out'] / 'ppo'} was made" in refusal(pipeline, capsys, **given)
    with pytest.raises(SystemExit, match="2"):
        stages.ppo.main(alone)
    monkeypatch.setenv(runs.KEEP, "1")
    pipeline.main(flags(**given))
    assert capsys.readouterr().out.count("skipped") == 5


def test_only_what_is_planned_now_is_reported(tuning):
    tuning["config"].write_text("sft = {steps = 1}\nevaluate = {max_new_tokens = 1}")
    pipeline.main(flags(**tuning, evaluate_base=False))
    assert list(json.loads((tuning["out"] / "results.json").read_text())) == ["sft"]
    run = folders.read_run(tuning["out"])
    assert list(run.results["sums"]) == ["sft"] and [path.name for path in run.logs] == ["sft"]


def test_the_pipeline_checks_first_and_stops_where_it_is_told(
    tmp_path, base, in_process, monkeypatch, capsys
):
    (tmp_path / "recipe.toml").write_text("sft = {steps = 1}\nppo = {slots = 3}\nreward = {}")
    rows = [{"problem": "1+1?", "answer": "2", "response": "Add."}] * 2
    train, out, tried = write_jsonl(tmp_path / "train.jsonl", rows), tmp_path / "out", []
    given = {"config": tmp_path / "recipe.toml", "base": base, "train": train, "test": train, "out": out}
    given |= {"evaluate_base": False, "preflight": True}
    monkeypatch.setattr(stages.preflight, "main", tried.append)
    pipeline.main(flags(**given, check=True))
    assert not out.exists() and "the stages are preflight, sft" in refusal(
        pipeline, capsys, **given, stop_after="x"
    )
    for _ in range(2):
        pipeline.main(flags(**given, stop_after="sft"))
    assert [path.name for path in out.iterdir() if path.is_dir()] == ["sft"]
    (chosen,) = (settings.parse(stages.ppo.Settings, "ppo", words) for words in tried)
    assert (chosen.model, chosen.orm, chosen.data, chosen.slots) == (base, base, (str(train),), 3)
    train.write_text(train.read_text() * 500 + "{broken\n")
    assert "line 1001" in refusal(pipeline, capsys, **given, check=True)


def test_each_value_of_a_recipe_or_of_set_applies():
    changes = [
        "toy.levels=[2,3]",
        "sft.template=[INST]{problem}",
        "evaluate.verifier=",
        "ppo.data=['a,b', 'c']",
    ]
    values = {name: s.values for name, s in plan(TOY, "--verifier", "a:b", "--set", *changes).items()}
    assert (values["toy"]["levels"], values["ppo"]["data"]) == ((2, 3), ("a,b", "c"))
    assert values["sft"]["template"] == "[INST]{problem}" and values["evaluate/ppo"]["verifier"] == "builtin"


def test_a_lone_script_takes_a_recipe_that_has_every_table_and_pipeline_key(tmp_path):
    keys = "\n".join(f"{key} = 0" for key in vars(stages.Settings()) if key not in settings.SHARED)
    assert set(settings.TABLES) - {"pipeline"} == set(stages.SCRIPTS) - {"preflight"}
    (tmp_path / "all.toml").write_text("\n".join(f"[{name}]" for name in settings.TABLES[::-1]) + "\n" + keys)
    assert (
        settings.parse(stages.ppo.Settings, "ppo", flags(config=tmp_path / "all.toml"))
        == stages.ppo.Settings()
    )


def test_a_task_with_no_box_runs_from_a_recipe_that_names_its_verifier_once(
    tmp_path, monkeypatch, in_process, capsys
):
    pipeline.main(own_task := letters_task(tmp_path, monkeypatch))
    graded = ["sample/responses", "ppo/samples", "evaluate/sft/responses", "evaluate/ppo/responses"]
    for rows in (read_jsonl(f"out/{name}.jsonl") for name in graded):
        verdicts = [row["finished"] and row["response"].endswith(row["answer"]) for row in rows]
        assert [row["correct"] for row in rows] == verdicts
    assert 0 < sum(verdicts) < len(verdicts) and read_jsonl("out/ppo/metrics.jsonl")[0]["accuracy"] > 0
    taught = read_jsonl("out/synth/demonstrations.jsonl")
    assert any("<|reflect|>" in row["response"] for row in taught)
    assert not any("boxed" in path.read_text() for path in tmp_path.glob("out/**/*.jsonl"))

    capsys.readouterr()
    (tmp_path / "letters.py").write_text(LETTERS.replace("endswith", "startswith"))
    with pytest.raises(SystemExit, match="2"):
        pipeline.main(own_task)
    assert "the source of --verifier has changed" in capsys.readouterr().err


def test_a_stage_finds_a_verifier_in_the_users_folder(tmp_path, monkeypatch):
    own_task = letters_task(tmp_path, monkeypatch)
    (tmp_path / "recipe.toml").write_text("[evaluate]\nmax_new_tokens = 1")
    pipeline.main([*own_task, "--verifier", "letters:check"])
    assert (
        json.loads((tmp_path / "out/evaluate/base/settings.json").read_text())["verifier"] == "letters:check"
    )


def test_a_recipes_instructions_are_checked_as_instructions(tmp_path):
    def check(text):
        (file := tmp_path / "mine.toml").write_text(text)
        pipeline.check_inputs([stages.Stage("synth", "synth", {"instructions": str(file)})], tmp_path / "out")

    check("generator.carry_on = '{problem} {work}'")
    with pytest.raises(UserError, match="carry_on must hold {work}"):
        check("generator.carry_on = '{problem}'")


def test_a_problem_with_no_gold_is_shown_before_and_after(tmp_path):
    for name, correct in (("sft", False), ("ppo", True)):
        row = {"problem": "Rhyme.", "response": name, "correct": correct}
        write_jsonl(tmp_path / "evaluate" / name / "responses.jsonl", [row])
    assert pipeline.before_and_after(tmp_path).startswith("\nRhyme.\n\nBefore RL, wrong:\nsft")


@pytest.mark.parametrize("name", ["~/gsm8k/test.jsonl", "gsm8k"])
def test_a_replaced_file_outdates_its_stage_however_it_is_named(tmp_path, monkeypatch, name):
    for variable in ("HOME", "NANOSATORI_DATA"):
        monkeypatch.setenv(variable, str(tmp_path))
    file = write_jsonl(tmp_path / "gsm8k" / "test.jsonl", [{"answer": "1", "response": "1"}])
    stage = stages.Stage("evaluate", "evaluate", {"responses": name, "out": str(tmp_path / "out")})
    stages.evaluate.main(flags(**stage.values))
    assert not stage.outdated()
    write_jsonl(file, [{"answer": "22", "response": "1"}])
    assert stage.outdated()


def test_the_manuals_short_recipe_plans_all_of_round_1(tmp_path):
    (text,) = re.findall(r"```toml\n(pipeline = .*?)```", (ROOT / "docs" / "recipes.md").read_text(), re.S)
    (recipe := tmp_path / "short.toml").write_text(text)
    planned = {name: stage.settings() for name, stage in plan(recipe).items()}
    assert [name for name in planned if "/" not in name] == ["synth", "sft", "sample", "reward", "rae", "ppo"]
    assert (planned["synth"].critic, planned["rae"].after_solution) == ("verifier", True)
    for change in ("synth.continuation=prefill", "rae.after_solution=false"):
        assert not plan(recipe, "--set", change)["rae"].settings().after_solution


@pytest.mark.parametrize(
    "change", ["critic=http://me:s3cret@host/v1", "model=https://host/v1?key=s3cret", "api_key_env=sk-s3cret"]
)
def test_a_dry_run_shows_no_secret(tmp_path, capsys, change):
    with pytest.raises(SystemExit, match="2"):
        pipeline.main(flags(config=TOY, out=tmp_path, dry_run=True, set=f"synth.{change}"))
    assert "s3cret" not in "".join(capsys.readouterr())


def test_ppo_is_not_started_with_an_orm_that_has_learnt_nothing(tmp_path, monkeypatch, in_process, capsys):
    words = letters_task(tmp_path, monkeypatch)
    (tmp_path / "recipe.toml").write_text(
        "pipeline = {verifier = 'letters:check', evaluate_base = false}\nppo = {}\n"
        "reward = {steps = 1, lr = 1e-9, samples = 32, temperature = 1, max_new_tokens = 8}"
    )
    with pytest.raises(SystemExit, match="2"):
        pipeline.main(words)
    assert re.search("error: --orm out/reward (has learnt nothing|ranks by chance)", capsys.readouterr().err)
    assert not (tmp_path / "out" / "ppo").exists()

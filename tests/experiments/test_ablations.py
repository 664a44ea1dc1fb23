"""Arms: what each changes, what they share, how they run, and the statistics that compare them."""

import dataclasses
import json
import os
import random
import re
import shlex
import shutil
import signal
import statistics
import subprocess

import pytest

from experiments import ablations, compare
from experiments.workflow import arms, folders, stages
from support import settings
from support.errors import UserError
from support.outputs import fingerprints, runs
from tests.fixtures.arms import ARMS, plan
from tests.fixtures.helpers import flags, refusal
from tests.fixtures.recipes import letters_task
from tests.fixtures.tiny import ROOT, read_jsonl, write_jsonl
from tests.programs import kills

RECIPES = ["hard", "satori-1.5b", "satori-7b"]


def resolved(recipe, arm):
    """Every setting of every stage, with each folder named by its stage."""
    planned, found = plan(recipe, arm), {}
    for name, stage in planned.items():
        text = json.dumps(dataclasses.asdict(stages.SCRIPTS[stage.table].Settings(**stage.values)))
        for other in planned.values():
            text = text.replace(str(other.folder()), other.name)
        found[name] = json.loads(text)
    return found


def differences(recipe, arm, against="full"):
    ours, theirs = resolved(recipe, arm), resolved(recipe, against)
    shared = [name for name in ours if name in theirs]
    return {
        f"{name}.{key}": value
        for name in shared
        for key, value in ours[name].items()
        if value != theirs[name][key]
    }


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_of_the_papers_arms_changes_its_one_setting(recipe):
    assert differences(recipe, "no_rae") == {"ppo.restarts": False}
    assert differences(recipe, "no_bonus") == {"ppo.bonus": 0}
    assert differences(recipe, "no_orm") == {"ppo.orm_weight": 0}
    # Restart states end in <|reflect|>, so they go with it.
    changed = {
        "sft.continue_only": True,
        "ppo.restarts": False,
        "ppo.data": ["with_actions/rae/restarts.jsonl"],
    }
    assert differences(recipe, "chain_of_thought") == changed
    assert (
        plan(recipe, "chain_of_thought")["ppo"].values["data"] == plan(recipe, "full")["ppo"].values["data"]
    )
    for arm in ("no_rae", "no_bonus", "no_orm"):
        assert list(plan(recipe, arm)) == list(plan(recipe, "full"))
    assert differences(recipe, "more_tuning") == {"synth.limit": 0} and "ppo" not in plan(
        recipe, "more_tuning"
    )
    assert resolved(recipe, "more_tuning")["sft"]["steps"] == 0  # so more data means more updates
    assert differences(recipe, "round2") == {} and "round2_ppo" in plan(recipe, "round2")
    taught = differences(recipe, "small_by_teacher", "small_by_synthesis")
    assert taught == {"round2_sft.data": ["distill/demonstrations.jsonl"]}
    student = resolved(recipe, "small_by_teacher")
    assert student["round2_sft"]["model"] != student["sft"]["model"] and "round2_ppo" not in student


@pytest.mark.parametrize("recipe", [*RECIPES, "toy", "smollm2"])
@pytest.mark.parametrize("arm", ARMS)
def test_every_arm_resolves_to_commands_that_its_scripts_take(recipe, arm):
    planned = list(plan(recipe, arm).values())
    assert planned[-1].table in ("evaluate", "search")
    for number, stage in enumerate(planned):
        words, kind = shlex.split(stage.command()), stages.SCRIPTS[stage.table].Settings
        assert settings.parse(kind, stage.table, words[3 if words[1] == "-m" else 2 :]) == kind(
            **stage.values
        )
        for name in (name for names in stage.inputs().values() for name in names):
            made = any(name.startswith(str(earlier.folder())) for earlier in planned[:number])
            assert made == name.startswith("o/") and not name.startswith("@")


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_other_methods_are_wired_as_published(recipe):
    full, zero, r1, star = (resolved(recipe, arm) for arm in ("full", "r1_zero", "r1", "star"))
    assert (zero["ppo"]["model"], r1["ppo"]["model"]) == (full["sft"]["model"], "sft")
    for arm in (zero, r1):
        assert (arm["ppo"]["advantage"], arm["ppo"]["orm"], arm["ppo"]["data"]) == (
            "group",
            "",
            full["sample"]["data"],
        )
        assert arm["ppo"]["rollout_size"] * arm["ppo"]["samples"] == full["ppo"]["rollout_size"]
        assert arm["ppo"]["steps"] == full["ppo"]["steps"] > 0
    assert {star[f"star/{n}/sft"]["model"] for n in (1, 2, 3)} == {full["sft"]["model"]}  # anew each round
    assert star["star/3/distill"]["model"] == "star/2/sft" and star["star/3/distill"]["rationalise"]


def test_arms_share_a_stage_only_if_all_that_leads_to_it_is_the_same():
    def changed(arm, *argv):
        full = plan("hard", "full")
        return [
            name for name, stage in plan("hard", arm, *argv).items() if stage.folder() != full[name].folder()
        ]

    assert changed("no_bonus") == ["ppo", "evaluate/ppo", "evaluate/ppo_greedy"]
    assert changed("full", "--set", "sft.lr=1") == list(plan("hard", "full"))[2:]
    assert changed("full", "--set", "ppo.slots=3", "ppo.bonus=0.5") == []
    assert changed("full", "--seed", "1") == list(plan("hard", "full"))


def test_a_stored_folder_is_found_but_only_for_the_very_model_that_made_it(tmp_path):
    def folder(model, **more):
        return arms.stage_folder(
            tmp_path / "stages", "", "sft", dict(model=model, lora_rank=4, seed=1, **more)
        )

    first, second = (str(write_jsonl(tmp_path / name / "model.safetensors", []).parent) for name in "ab")
    for model, size in ((first, 2 << 20), (second, 3 << 20)):  # the same first megabyte
        os.truncate(f"{model}/model.safetensors", size)
    assert folder(first) != folder(second) and folder(first) != folder(first, lr=2e-5)
    stored = tmp_path / "stages" / "sft-80e2e046e4"  # as version 0.3.0 named the folder of both
    write_jsonl(stored / "settings.json", [{"inputs": {"model": fingerprints.content(first)}}])
    assert folder(first) == stored != folder(second)


@pytest.fixture
def given(base, tmp_path):
    rows = [{"problem": f"{n}+1?", "answer": str(n + 1), "solution": f"It is {n + 1}."} for n in range(4)]
    (tmp_path / "recipe.toml").write_text("[sft]\nsteps = 1\nbatch_size = 2\n[evaluate]\nmax_new_tokens = 2")
    data = write_jsonl(tmp_path / "sums.jsonl", rows)
    files = {"config": tmp_path / "recipe.toml", "arms": tmp_path / "arms.toml", "out": tmp_path / "out"}
    return files | {"base": base, "train": data, "test": data, "seeds": [0], "jobs": 2}


def test_a_run_goes_on_past_a_failed_arm_and_redoes_nothing(given, capsys):
    given["arms"].write_text(
        '[full]\nresult = "sft"\nagainst = ""\n[same]\nresult = "sft"\nsft.save_every = 7\n'
        '[broken]\nresult = "sft"\nsft.max_length = 1'
    )
    with pytest.raises(SystemExit):
        ablations.main(flags(**given))
    shown = capsys.readouterr()
    assert shown.out.count("$ ") == 3 and "longer than 1 tokens" in shown.err
    rows = read_jsonl(given["out"] / "figures.jsonl")
    result = json.loads((given["out"] / "arms/same/seed-0/evaluate/sft/results.json").read_text())["sums"]
    assert [(row["arm"], row["mean_tokens"]) for row in rows] == [
        (arm, result["mean_tokens"]) for arm in ("full", "same")
    ]
    ablations.main(flags(**given, only="full"))
    assert "$ " not in capsys.readouterr().out and len(read_jsonl(given["out"] / "figures.jsonl")) == 2
    given["arms"].write_text('[full]\nresult = "sft"\nagainst = ""\n[same]\nresult = "sft"\nsft.lr = 1.0')
    ablations.main(flags(**given, only="full"))  # figures from other settings are never paired with ours
    assert [row["arm"] for row in read_jsonl(given["out"] / "figures.jsonl")] == ["full"]


@pytest.fixture
def in_process(monkeypatch):
    """Stages run in this process, which saves importing torch for each."""

    def start(stage, _):
        stages.SCRIPTS[stage.table].main(settings.to_flags(stage.values))
        return subprocess.Popen(["true"])

    monkeypatch.setattr(ablations, "start", start)


def test_an_arms_folder_reports_only_what_is_planned_now(given, in_process):
    for result in ("sft", "base"):
        given["arms"].write_text(f'full = {{result = "{result}", against = ""}}')
        ablations.main(flags(**given))
        assert list(folders.read_run(given["out"] / "arms/full/seed-0").results["sums"]) == [result]


def test_the_arms_and_the_searches_run_on_a_users_task_with_no_box(tmp_path, monkeypatch, in_process):
    ablations.main(
        letters_task(tmp_path, monkeypatch)
        + flags(only=["no_rae", "vote_4", "best_of_4"], seeds=0, set="search.final_answer=builtins:str")
    )
    rows = {row["arm"]: row for row in read_jsonl("out/figures.jsonl")}
    assert list(rows) == ["full", "format_tuned", "no_rae", "vote_4", "best_of_4"]
    for arm, stage in (("no_rae", "evaluate/ppo"), ("vote_4", "search"), ("best_of_4", "search")):
        responses = read_jsonl(f"out/arms/{arm}/seed-0/{stage}/responses.jsonl")
        verdicts = [row["finished"] and row["response"].endswith(row["answer"]) for row in responses]
        assert rows[arm]["accuracy"] == pytest.approx(statistics.mean(verdicts)) and any(verdicts)


def test_figures_hold_each_arms_curve_and_belong_to_its_present_models(
    tmp_path, monkeypatch, in_process, capsys
):
    monkeypatch.setattr(runs, "ROOT", tmp_path)
    monkeypatch.setattr(stages.ppo, "__file__", str(write_jsonl(tmp_path / "ppo.py", [])))
    rl = kills.write_inputs(tmp_path)["ppo"]
    (tmp_path / "recipe.toml").write_text(
        "ppo = {steps = 2, rollout_size = 7, max_new_tokens = 8, lr = 1e-3}\nevaluate = {max_new_tokens = 2}"
    )
    (tmp_path / "arms.toml").write_text('full = {against = ""}')
    given = {"config": tmp_path / "recipe.toml", "arms": tmp_path / "arms.toml", "out": tmp_path / "out"}
    given |= {"base": rl["model"], "train": rl["data"], "test": rl["data"], "verifier": rl["verifier"]}
    ablations.main(flags(**given, seeds=0))
    (row,), run = read_jsonl(given["out"] / "figures.jsonl"), given["out"] / "arms/full/seed-0/ppo"
    logged = [[r["step"], round(r["accuracy_plain"], 4)] for r in read_jsonl(run / "metrics.jsonl")]
    assert row["curves"]["accuracy_plain"] == logged and (given["out"] / "curves.svg").exists()

    (tmp_path / "ppo.py").write_text("# an edit")
    assert re.search("has changed since .*stages/ppo-", refusal(ablations, capsys, **given, seeds=0))
    monkeypatch.setattr(stages.ppo, "policy_loss", lambda logprobs, *_: logprobs)
    shutil.rmtree(run.resolve())
    for _ in range(2):
        assert re.search(
            "an input of .*evaluate-.* was replaced", refusal(ablations, capsys, **given, seeds=0)
        )
        assert not read_jsonl(given["out"] / "figures.jsonl") and not (given["out"] / "curves.svg").exists()


@pytest.mark.parametrize(
    ("values", "sign", "shown"),
    [
        ([-0.01], "+", "-1.0"),
        ([0.49 - 0.5, 0.29 - 0.3], "+", "-1.0 (seeds: -1.0, -1.0)"),
        ([0.02, 0.04], "+", "+3.0 (seeds: +2.0, +4.0)"),
        ([0.49 - 0.5, 0.29 - 0.3, 0.09 - 0.1], "+", "-1.0 (seeds: -1.0, -1.0, -1.0)"),
        ([0.9, 0.95, 1.0], "", "95.0 [82.6, 100.0]"),  # 95 - 4.303 * 5 / sqrt(3), and no share exceeds 1
    ],
)
def test_an_interval_needs_three_seeds_that_differ(values, sign, shown):
    assert compare.in_points(values, sign) == shown


def test_no_stage_outlives_the_runner():
    with (
        subprocess.Popen(["sleep", "30"]) as stage,
        pytest.raises(KeyboardInterrupt),
        ablations.stopping_with_us([stage]),
    ):
        signal.raise_signal(signal.SIGTERM)
    assert stage.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ("sft.rl = 1", "unknown key rl"),
        ("stf.lr = 1", "unknown key stf; did you mean sft?"),
        ("pipeline.ranks = 2", "cannot set pipeline.ranks"),
        ("against = 'ful'", "no arm ful"),
        ("result = 'ppo'", "no stage that gives its result, ppo"),
        ("result = 'sft'\nsft.data = '@distill'", "nothing before it makes @distill"),
        ("result = 'sft'\nsft.model = '@small'", "nothing before it makes @small"),
        ("result = 'sft'\nscale.sft.model = 2", "not a setting that holds a number"),
        ("result = 'sft'\nskip = ['stf']", "unknown table stf"),
    ],
)
def test_a_mistake_in_an_arm_shows_before_anything_runs(given, capsys, arm, message):
    given["arms"].write_text(f'[full]\nresult = "sft"\n[mine]\n{arm}')
    assert message in refusal(ablations, capsys, **given) and not given["out"].exists()


def test_a_file_without_arms_is_refused(given, capsys):
    given["arms"].write_text("# nothing yet\n")
    assert "has no arms" in refusal(ablations, capsys, **given) and not given["out"].exists()


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (3, 4.303), (5, 2.776), (31, 2.042)])
def test_intervals_match_the_published_table_of_t(count, t):
    rng = random.Random(count)
    values = [rng.random() for _ in range(count)]
    centre, error = statistics.mean(values), statistics.stdev(values) / count**0.5
    assert compare.t_interval(values) == pytest.approx(
        (centre - t * error, centre + t * error), abs=1e-3 * error
    )


def test_differences_are_taken_within_a_seed(tmp_path):
    def row(arm, seed, accuracy, **more):
        figures = dict.fromkeys(compare.KEPT, 10) | {"accuracy": accuracy}
        return {"arm": arm, "against": "full" * (arm != "full"), "seed": seed, "data": "d"} | figures | more

    rows = [row("full", seed, accuracy) for seed, accuracy in enumerate([0.2, 0.5, 0.8, 0.0])]
    rows += [row("<b>", seed, accuracy, method="<i>") for seed, accuracy in [(2, 0.83), (0, 0.21), (1, 0.52)]]
    compare.main(flags(figures=write_jsonl(tmp_path / "figures.jsonl", rows), out=tmp_path))
    assert "| `full` | +2.0 [-0.5, +4.5] |" in (tmp_path / "results.md").read_text()  # 2 ± 4.303 / sqrt(3)
    assert "&lt;i&gt;" in (tmp_path / "search.svg").read_text()


def test_joined_figures_count_each_seed_once_and_lose_no_row(tmp_path):
    first = {"arm": "full", "against": "", "seed": 0, "data": "d", "accuracy": 0.5, "mean_tokens": 9}
    path = write_jsonl(tmp_path / "figures.jsonl", [first, first, first | {"seed": 1}])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    assert compare.read_figures(str(path)) == [first, first | {"seed": 1}]
    for change, message in [
        ({"accuracy": 0.6}, "line 2: seed 0 of full has other figures"),
        ({"accuracy": "50%"}, "line 2: accuracy is"),
        ({"greedy": None}, "line 2: greedy is"),
    ]:
        with pytest.raises(UserError, match=message):
            compare.read_figures(str(write_jsonl(path, [first, first | change])))


@pytest.mark.parametrize(
    "heading, file, data",
    [
        ("The harder toy", "figures.jsonl", "toy"),
        ("Restart states", "restarts.jsonl", "toy"),
        ("The Game of 24", "game24.jsonl", "game24"),
    ],
)
def test_the_gains_in_the_docs_are_those_of_the_recorded_figures(heading, file, data):
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0].replace("\N{MINUS SIGN}", "-")
    recorded = compare.by_arm(compare.read_figures(str(ROOT / "docs" / file)), data)
    rows = re.findall(r"\| `(\w+)` - `(\w+)` \| (.*?) \| (.*?) \|", section)
    assert len(rows) > 5
    for ours, theirs, *gains in rows:
        for key, gain in zip(("accuracy", "greedy"), gains, strict=True):
            assert gain == compare.in_points(compare.differences(recorded[ours], recorded[theirs], key), "+")

"""Run a recipe from the base model to round 2, with an evaluation after each model.

    python -m experiments.pipeline --config recipes/toy.toml --out runs/demo

Each stage is an ordinary command, printed before it runs, and stages share nothing but files.
Running the pipeline again skips what is finished and continues what is not.
"""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import coat
import sample
from experiments import report
from experiments.workflow import folders, stages
from experiments.workflow.folders import gather_results
from experiments.workflow.stages import Settings, Stage
from support import cli, signals
from support.data.formats import read_rows
from support.data.responses import checker
from support.errors import UserError, visible
from support.metrics import table
from support.models import hub, prompts
from support.outputs import atomic, runs
from support.outputs.tables import table_row
from support.plugins import load_function
from support.settings import Common, flag, read_recipe, require
from support.synthesis import client, instructions

FILES = ("results.json", "stages.json", "planned.json")
FUNCTION = r"[\w.]+:\w+"
NO_MODEL = f"rule|verifier|{FUNCTION}"  # the critics that need no checkpoint


def check_inputs(plan: Sequence[Stage], out: Path, whole: bool = False) -> None:
    """Find a bad setting, file or model now, not after the stages before it have run."""
    outside: dict[tuple[str, str], list[str]] = {}  # what the stages read and none of them makes
    for stage in plan:
        if isinstance(chosen := stage.settings(), Common):
            prompts.check_flags(chosen)
        checker(stage.values.get("verifier", ""))
        for key in ("critic", "final_answer"):
            if re.fullmatch(FUNCTION, name := stage.values.get(key, "")):
                load_function(name, flag(key))
        fields = [stage.values.get(f"{name}_field", "") for name in ("problem", "answer")]
        for key, names in stage.inputs().items():
            outside |= {(key, name): fields for name in names if not Path(name).is_relative_to(out)}
    for (key, name), fields in outside.items():
        if key.endswith("data"):
            sum(1 for _ in islice(read_rows(name, *fields), None if whole else 1))
        elif key == "instructions":
            instructions.read(name)
        elif not client.is_url(name) and (key != "critic" or not re.fullmatch(NO_MODEL, name)):
            hub.model_folder(name, weights=False)


def prepare(plan: Sequence[Stage], settings: Settings) -> bool:
    """Check the plan, or only print it. Returns whether it is to be run."""
    for stage in plan:
        stage.settings()  # which refuses a password or a key, before a command can show it
    if settings.dry_run:
        print("\n".join(stage.command(settings.ranks) for stage in plan))
        return False
    check_inputs(plan, Path(settings.out), whole=settings.check)
    if settings.check:
        print(f"the settings, files and models of {len(plan)} stages are in order")
    return not settings.check


def refuse_edited(plan: Sequence[Stage]) -> None:
    """A finished stage is skipped, so its script has no chance to notice that its code has changed."""
    for stage in (stage for stage in plan if stage.result().exists()):
        runs.refuse_edited(stored := folders.settings_in(stage.folder()), stage.settings())
        if "code_hashes" not in stored:
            print(f"{stage.folder()} holds an earlier version's result, which is kept")


def environment() -> dict[str, str]:
    """A stage imports our modules, and not any of the same name in the current folder."""
    path = os.pathsep.join(filter(None, [str(stages.ROOT), os.environ.get("PYTHONPATH")]))
    grace = {signals.GRACE: "1800"}  # torchrun's 30 s are too few for a step and a save
    return grace | os.environ | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}


def launch(stage: Stage, ranks: int) -> None:
    """Run a stage to its end. If it fails it has said why, and we leave with its status."""
    process = subprocess.Popen(stage.argv(ranks), env=environment())

    def pass_on(number: int, _: object) -> None:
        """The stage saves before it stops, so we wait. A terminal's Ctrl-C has reached it already."""
        if number != signal.SIGINT or not any(map(os.isatty, (0, 1, 2))):
            process.send_signal(number)

    with signals.handled((signal.SIGTERM, signal.SIGINT), pass_on):
        status = process.wait()
    if status:
        print(f"pipeline: stopped in {stage.name}; run the same command to continue", file=sys.stderr)
        sys.exit(status if status > 0 else 128 - status)


def summary_row(model: str, data: str, figures: dict[str, Any]) -> dict[str, str]:
    greedy = {"greedy": f"{figures['greedy']['accuracy']:.1%}"} if "greedy" in figures else {}
    return {"model": model} | table_row(data, figures) | greedy


def before_and_after(out: Path) -> str:
    """The first test problem that RL turned from wrong to right by searching, or else the first of all."""
    logs = (atomic.read_log(out / "evaluate" / name / "responses.jsonl") for name in ("sft", "ppo"))
    pairs = list(zip(*logs, strict=False))
    if not pairs or not all(folders.is_current(out, f"evaluate/{name}") for name in ("sft", "ppo")):
        return ""
    corrected = (
        pair
        for pair in pairs
        if not pair[0]["correct"] and pair[1]["correct"] and coat.EXPLORE in pair[1]["response"]
    )
    before, after = next(corrected, pairs[0])
    gold = f"  (answer: {before['answer']})" if "answer" in before else ""  # a verifier may need none
    lines = ["\n" + visible(before["problem"] + gold)]
    for title, row in (("Before RL", before), ("After RL", after)):
        lines += [
            f"\n{title}, {'right' if row['correct'] else 'wrong'}:",
            sample.marked(row["response"], sys.stdout.isatty()),
        ]
    return "\n".join(lines)


def run(settings: Settings) -> None:
    require(settings, "config", "out")
    out = Path(settings.out)
    tables = stages.read_tables(read_recipe(settings.config), settings.set, settings.config)
    if settings.test and "data" in tables.get("evaluate", {}):
        raise UserError(f"{settings.config}: give either --test or data in [evaluate], not both")
    planned = stages.pipeline_stages(tables, settings)
    if not planned:
        raise UserError(f"{settings.config} has no stage to run: add a table such as [sft], or give --base")
    names = [stage.name for stage in planned]
    if settings.stop_after and settings.stop_after not in names:
        raise UserError(f"--stop-after {settings.stop_after}: the stages are {', '.join(names)}")
    now = planned[: names.index(settings.stop_after or names[-1]) + 1]
    if not prepare(now if settings.dry_run else planned, settings):
        return
    refuse_edited(planned)
    runs.refuse_foreign(out / ".pipeline.lock", map(out.joinpath, FILES))

    def record() -> Path:
        """The results and the report leave out what is no longer planned, or rests on a replaced input."""
        outdated = stages.outdated(planned)
        for stage in (stage for stage in planned if stage.name in finished):
            finished[stage.name]["outdated"] = stage in outdated
        atomic.write_json(out / "stages.json", finished)
        atomic.write_json(out / "planned.json", {"stages": names})
        atomic.write_json(out / "results.json", gather_results(out))
        return report.write(out)

    with runs.lock(out / ".pipeline.lock", out):
        finished = folders.read_json(out / "stages.json")  # {stage: its command and seconds}
        for number, stage in enumerate(now, 1):
            print(f"\n[{number}/{len(planned)}] {stage.name}\n$ {stage.command(settings.ranks)}", flush=True)
            done = stage.name in finished and (stage.result().exists() or stage.name == "preflight")
            if done and finished[stage.name]["command"] == stage.command() and not stage.outdated():
                print("finished earlier; skipped")
                continue
            stage.check_orm()
            began = time.monotonic()
            launch(stage, settings.ranks)  # the script refuses to go on with other settings or inputs
            seconds = finished[stage.name]["seconds"] if done else round(time.monotonic() - began, 1)
            finished[stage.name] = {"command": stage.command(), "seconds": seconds}
            record()
        page = record()
        if results := gather_results(out):  # a recipe that only makes data evaluates no model
            rows = [summary_row(name, *entry) for name in results for entry in results[name].items()]
            print(f"\n{table(rows)}\n{before_and_after(out)}")
        print(f"\nThe report is {page}")


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(run, Settings, "pipeline", argv)


if __name__ == "__main__":
    main()

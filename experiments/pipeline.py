"""Run a recipe from the base model to round 2, with an evaluation after each model.

    python -m experiments.pipeline --config recipes/toy.toml --out runs/demo

Each stage is an ordinary command, printed before it runs, and stages share nothing but files.
Running the pipeline again skips what is finished and continues what is not.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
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
from support.settings import Common, read_recipe, require
from support.synthesis import client, instructions


def check_inputs(plan: Sequence[Stage], out: Path) -> None:
    """Find a bad setting, file or model now, not after the stages before it have run."""
    for stage in plan:
        if isinstance(chosen := stages.SCRIPTS[stage.table].Settings(**stage.values), Common):
            prompts.check_flags(chosen)
        checker(stage.values.get("verifier", ""))
        fields = [stage.values.get(f"{name}_field", "") for name in ("problem", "answer")]
        for key, names in stage.inputs().items():
            for name in (name for name in names if not Path(name).is_relative_to(out)):  # or a stage makes it
                if key.endswith("data"):
                    next(read_rows(name, *fields), None)
                elif key == "instructions":
                    instructions.read(name)
                elif key != "critic" and not client.is_url(name):
                    hub.model_folder(name, weights=False)


def environment() -> dict[str, str]:
    """A stage imports our modules, and not any of the same name in the current folder."""
    path = os.pathsep.join(filter(None, [str(stages.ROOT), os.environ.get("PYTHONPATH")]))
    grace = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1800"}  # torchrun's 30 s are too few for a step and a save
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


def summary(results: dict[str, Any]) -> str:
    return table(
        [
            {"model": name}
            | table_row(data, figures)
            | ({"greedy": f"{figures['greedy']['accuracy']:.1%}"} if "greedy" in figures else {})
            for name, by_data in results.items()
            for data, figures in by_data.items()
        ]
    )


def before_and_after(out: Path) -> str:
    """The first test problem that RL turned from wrong to right by searching, or else the first of all."""
    logs = (atomic.read_log(out / "evaluate" / name / "responses.jsonl") for name in ("sft", "ppo"))
    pairs = list(zip(*logs, strict=False))
    if not pairs:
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
    planned = stages.pipeline_stages(tables, settings)
    if not planned:
        raise UserError(f"{settings.config} has no stage to run: add a table such as [sft], or give --base")
    if settings.dry_run:
        return print("\n".join(stage.command(settings.ranks) for stage in planned))
    check_inputs(planned, out)
    runs.refuse_foreign(out / "stages.json", [out / "results.json"])

    def record() -> Path:
        """The results and the report leave out an evaluation that rests on a replaced model or file."""
        outdated = stages.outdated(planned)
        for stage in (stage for stage in planned if stage.name in finished):
            finished[stage.name]["outdated"] = stage in outdated
        atomic.write_json(out / "stages.json", finished)
        atomic.write_json(out / "results.json", gather_results(out))
        return report.write(out)

    with runs.lock(out / ".pipeline.lock", out):
        finished = folders.read_json(out / "stages.json")  # {stage: its command and seconds}
        for number, stage in enumerate(planned, 1):
            print(f"\n[{number}/{len(planned)}] {stage.name}\n$ {stage.command(settings.ranks)}", flush=True)
            done = stage.result().exists() and stage.name in finished
            if done and finished[stage.name]["command"] == stage.command() and not stage.outdated():
                print("finished earlier; skipped")
                continue
            began = time.monotonic()
            launch(stage, settings.ranks)  # the script refuses to go on with other settings or inputs
            seconds = finished[stage.name]["seconds"] if done else round(time.monotonic() - began, 1)
            finished[stage.name] = {"command": stage.command(), "seconds": seconds}
            record()
        page = record()
        if results := gather_results(out):  # a recipe that only makes data evaluates no model
            print(f"\n{summary(results)}\n{before_and_after(out)}")
        print(f"\nThe report is {page}")
    runs.warn_of_old_code(folders.settings_in(stage.folder()) for stage in planned)


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(run, Settings, "pipeline", argv)


if __name__ == "__main__":
    main()

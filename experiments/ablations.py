"""Run the arms of an ablation on several seeds, and compare them.

    python -m experiments.ablations --config recipes/hard.toml --out runs/ablations
    python -m experiments.ablations --config recipes/satori-7b.toml --out runs/7b --only no_rae --seeds 0

Stages that arms have in common run once. Running it again continues it. OUT/figures.jsonl, the
tables in OUT/results.md and the plots are rewritten as each arm's figures arrive.
"""

import dataclasses
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiments import compare, habits, pipeline
from experiments.workflow import arms, stages
from experiments.workflow.arms import Arm
from experiments.workflow.stages import Stage
from support import cli, signals
from support.errors import UserError, nearest
from support.models import hub
from support.outputs import atomic, runs
from support.settings import Count, Whole, read_recipe, require


@dataclass(frozen=True, kw_only=True)
class Settings(stages.Settings):
    out: str = ""  # gets stages/, arms/, figures.jsonl, results.md and plots
    arms: str = str(stages.ROOT / "recipes" / "ablations" / "arms.toml")  # the arms
    only: tuple[str, ...] = ()  # run these arms, and those that they are against; all, if empty
    seed: Whole = 2**31  # does not apply: give --seeds
    seeds: tuple[Whole, ...] = (0, 1, 2)  # each arm runs on each, in this order
    jobs: Count = 1  # stages run side by side, sharing the CPU's cores; keep it at 1 on GPUs


Plans = dict[tuple[int, str], list[Stage]]  # by seed and arm


def choose_arms(known: dict[str, Arm], only: Sequence[str]) -> dict[str, Arm]:
    for name in only:
        if name not in known:
            raise UserError(f"--only {name}: no such arm{nearest(name, known)}")
    wanted = {*only, *(known[name].against for name in only)}
    return {name: arm for name, arm in known.items() if name in wanted or not only}


def _distinct(plans: Plans) -> list[Stage]:
    return list({stage.folder(): stage for each in plans.values() for stage in each}.values())


def figures(plans: Plans, chosen: dict[str, Arm]) -> list[dict[str, Any]]:
    """A row for each seed, arm and data file whose evaluations have finished, with no stage outdated."""
    rows, outdated = [], {stage.folder() for stage in stages.outdated(_distinct(plans))}
    for (seed, name), planned in plans.items():
        measures = [stage for stage in planned if stage.table in ("evaluate", "search")]
        if all(stage.result().exists() and stage.folder() not in outdated for stage in measures):
            main, *greedy = (hub.read_json(stage.result()) for stage in measures)
            for data, result in main.items():
                row = {
                    "arm": name,
                    "against": chosen[name].against,
                    "seed": seed,
                    "data": re.sub(r"-[0-9a-f]{10}$", "", data),  # without the hash of the toy's folder
                }
                row |= {key: result[key] for key in compare.KEPT}
                row |= {"greedy": greedy[0][data]["accuracy"]} if greedy else {}
                if measures[0].table == "search":
                    row["method"] = measures[0].values.get("method", "vote")
                for stage in planned:
                    if stage.name == {"ppo": "ppo", "round2": "round2_ppo"}.get(chosen[name].result):
                        row["curves"] = compare.logged_curves(stage.folder())
                    if stage.name == "habits":
                        tuned = habits.Settings(**stage.values)
                        row |= {"rate": tuned.rate, "judgement": tuned.judgement}
                rows.append(row)
    return rows


def start(stage: Stage, settings: Settings) -> subprocess.Popen[bytes]:
    print(f"$ {stage.command(settings.ranks)}", flush=True)
    threads = max(1, (os.cpu_count() or 1) // settings.jobs)
    shared = {"OMP_NUM_THREADS": str(threads)} if settings.jobs > 1 else {}
    with log_of(stage).open("ab") as log:  # in a session of its own, so that each signal comes once, from us
        return subprocess.Popen(
            stage.argv(settings.ranks),
            env=shared | pipeline.environment(),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def log_of(stage: Stage) -> Path:
    return atomic.beside(stage.folder(), ".log")


def run_stages(waiting: list[Stage], settings: Settings, on_finish: Callable[[], None]) -> list[Stage]:
    """Start each stage once its inputs exist. Returns those that failed; what needs them is left undone."""
    running: dict[subprocess.Popen[bytes], Stage] = {}
    failed: list[Stage] = []
    with stopping_with_us(running):
        while True:
            unmade = [*waiting, *running.values(), *failed]
            ready = (s for s in waiting if not any(other is not s and s.reads(other) for other in unmade))
            if len(running) < settings.jobs and (stage := next(ready, None)):
                waiting.remove(stage)
                try:
                    stage.check_orm()
                    running[start(stage, settings)] = stage
                except UserError as error:
                    failed.append(stage)
                    log_of(stage).write_text(f"{error}\n")
                    print(f"{log_of(stage)}: {error}", file=sys.stderr, flush=True)
                continue
            if not running:
                return failed
            while not (ended := next((process for process in running if process.poll() is not None), None)):
                time.sleep(0.1)
            stage = running.pop(ended)
            if ended.returncode:
                failed.append(stage)
                last = log_of(stage).read_text(errors="replace").strip().rpartition("\n")[2]
                print(f"{log_of(stage)}: {last}", file=sys.stderr, flush=True)
            on_finish()


@contextmanager
def stopping_with_us(running: Collection[subprocess.Popen[bytes]]) -> Iterator[None]:
    """However we leave, each stage is told to save and stop, and we wait for it."""
    numbers = [
        number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN
    ]
    try:
        with signals.handled(numbers, signal.default_int_handler):
            yield
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()


def run(settings: Settings) -> None:
    require(settings, "config", "out", "seeds")
    if settings.seed != Settings.seed:
        raise UserError("--seed does not apply: give --seeds")
    if settings.stop_after:
        raise UserError("--stop-after does not apply: give --only")
    out, known = Path(settings.out), arms.read_arms(settings.arms)
    recipe = stages.read_tables(read_recipe(settings.config), settings.set, settings.config)

    def stages_of(seed: int, name: str) -> list[Stage]:
        return arms.arm_stages(recipe, known[name], dataclasses.replace(settings, seed=seed))

    chosen = choose_arms(known, settings.only)
    plans = {(seed, name): stages_of(seed, name) for seed in settings.seeds for name in chosen}
    distinct = _distinct(plans)
    if not pipeline.prepare(distinct, settings):
        return
    runs.refuse_foreign(out / ".pipeline.lock", map(out.joinpath, ("figures.jsonl", "arms", *compare.FILES)))
    # Arms and seeds from earlier commands stay in the tables if they were run with the present settings.
    for row in atomic.read_log(out / "figures.jsonl"):
        with suppress(UserError, KeyError):
            plans[row["seed"], row["arm"]] = stages_of(row["seed"], row["arm"])
    pipeline.refuse_edited(_distinct(plans))
    plans = dict(sorted(plans.items(), key=lambda item: (item[0][0], list(known).index(item[0][1]))))

    def record() -> None:
        rows = figures(plans, known)
        atomic.write_jsonl(out / "figures.jsonl", rows)
        compare.write(rows, out)

    with runs.lock(out / ".pipeline.lock", out):
        (out / "stages").mkdir(exist_ok=True)
        for (seed, name), each in plans.items():
            link_stages(out / "arms" / name / f"seed-{seed}", each)
        failed = run_stages([stage for stage in distinct if not stage.result().exists()], settings, record)
        record()
    print("\n" + (out / "results.md").read_text(encoding="utf-8"))
    if outdated := [str(stage.folder()) for stage in stages.outdated(distinct) if stage.result().exists()]:
        advice = f"to redo them, delete {' '.join(outdated)}"
        raise UserError(f"an input of {outdated[0]} was replaced, so its arms are left out; {advice}")
    if failed:
        raise UserError(f"{len(failed)} stages failed, so some arms are missing; see {log_of(failed[0])}")


def link_stages(folder: Path, plan: Sequence[Stage]) -> None:
    """Lay an arm's stages out as a pipeline's, so that people and the report can find them."""
    for stage in plan:
        link = folder / stage.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(stage.folder(), link.parent))
    atomic.write_json(folder / "planned.json", {"stages": [stage.name for stage in plan]})  # old links stay


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(run, Settings, "ablations", argv, table="pipeline")


if __name__ == "__main__":
    main()

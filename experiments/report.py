"""One self-contained page about a pipeline, a single run or several, finished or still training.

    python -m experiments.report --run runs/demo                      # runs/demo/report.html
    python -m experiments.report --run runs/ppo --watch 10            # follow a run in a browser
    python -m experiments.report --run runs/demo --figure demo.svg    # also the main figure
    python -m experiments.report --run runs/a runs/b                  # runs/a/comparison.html

The page has no script and loads nothing, and all that it quotes from a run is escaped.
"""

import contextlib
import math
import os
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import coat
from experiments.pages import charts, reflection, versus, walkthrough
from experiments.pages.answers import Section, grid, rollout_html
from experiments.pages.charts import curves, escape
from experiments.workflow.folders import HEALTH, TAIL_BYTES, Row, Run, read_log, read_run
from support import cli, metrics
from support.errors import UserError, visible
from support.outputs import atomic
from support.outputs.runs import refuse_reserved
from support.settings import NonNegative, require

STARTS = {"plain": "problem", "from_right": "right prefix", "from_wrong": "wrong prefix"}
STAGE_NOTES = {
    "sft": "Format tuning (sft) imitates the demonstrations.",
    "reward": "The ORM (reward) learns to score right attempts above wrong ones; RM@k is how often the "
    "top-scored of k attempts is right.",
    "round2_sft": "Round 2 tunes the base model afresh, on right answers from the policy that PPO trained.",
}
OUR_PAGE = re.compile(rb"<!doctype html>\n.*<title>nanosatori: ", re.DOTALL)
OUR_FIGURE = re.compile(rb"<svg [^>]*" + re.escape(charts.STYLE.encode()))


@dataclass(frozen=True, kw_only=True)
class Settings:
    run: tuple[str, ...] = ()  # the --out of a pipeline, a training run or an evaluation, or of several
    out: str = ""  # the page; when empty, report.html (of several, comparison.html) in the first folder
    figure: str = ""  # also write the main figure to this SVG file
    watch: NonNegative = 0.0  # write again every so many seconds, until Ctrl-C; 0 writes once


def accuracy_and_length(rows: Sequence[Row]) -> list[str]:
    """Accuracy is averaged over more steps, since each kind of start is only a part of a rollout."""
    starts = {f"accuracy_{kind}": name for kind, name in STARTS.items()}
    starts["val_accuracy"] = "validation, greedy"
    lengths = {"mean_tokens": "rollouts", "val_mean_tokens": "validation, greedy"}
    return [
        curves("PPO accuracy by start state", rows, starts, "accuracy", percent=True, most=20),
        curves("PPO response length", rows, lengths, "tokens per response"),
    ]


def rl_charts(rows: Sequence[Row]) -> str:
    parts = {key: key.removeprefix("reward_") for key in rows[-1] if key.startswith("reward_")}
    actions = {f"actions_{name}": name for name in map(coat.action_name, coat.ACTIONS)}
    reward = curves("Reward and its parts", rows, {"reward": "total"} | parts, "mean reward")
    by_file = (key for row in rows for key in row if key.startswith(("accuracy/", "val_accuracy/")))
    files = {key: key.partition("/")[2] + ", validation" * key.startswith("val_") for key in by_file}
    small = [
        curves("Accuracy by data file", rows, files, "accuracy", percent=True, most=20),
        curves("Action use", rows, actions, "uses per response"),
    ]
    logged = {key: names for key, names in HEALTH.items() if any(row.get(key) for row in rows)}
    small += [curves(title, rows, {key: ""}, unit) for key, (title, unit) in logged.items()]
    large = [reward, *accuracy_and_length(rows), reflection.check_curves(rows)]
    return grid(large) + grid(small, "charts small")


def loss_charts(folder: Path, rows: Sequence[Row]) -> list[str]:
    picks = {"rm_at_k": "top-scored of k", "random_at_k": "random of k"}
    return [
        curves(f"Loss: {folder.name}", rows, {"loss": ""}, "loss"),
        curves(f"RM@k: {folder.name}", rows, picks, "held-out accuracy", percent=True),
        reflection.orm_chart(folder),
    ]


def main_panels(runs: Sequence[Run]) -> list[str]:
    """Accuracy, and the first round of PPO."""
    if runs[1:]:
        training = versus.shared_curves(runs, versus.stages(runs).get("ppo", {}), versus.MAIN)
    else:
        training = accuracy_and_length(next(iter(runs[0].rl().values()), []))
    return [panel for panel in (*versus.accuracy_charts(runs), *training) if panel]


def rollouts(folder: Path) -> str:
    """From each kind of start state, the latest right rollout and the latest wrong one."""
    rows = read_log(folder / "samples.jsonl", last_bytes=TAIL_BYTES)
    latest = {(row["reflect_status"], row["correct"]): row for row in rows}
    cards = [
        rollout_html(f"Step {row['step']}, from a {start}", row)
        for status, start in zip((0, +1, -1), STARTS.values(), strict=True)
        for correct in (True, False)
        if (row := latest.get((status, correct)))
    ]
    return f"<details><summary>Show them</summary>{grid(cards, 'answers wide')}</details>" if cards else ""


def sections(run: Run) -> Iterable[Section]:
    """The result, and then the method in its order. A body is empty if the run has nothing for it."""
    results = reflection.gather([run], [run.folder.name])
    accuracy = grid([*versus.accuracy_charts([run]), reflection.overview(results)], "overview")
    yield "Accuracy by stage", "The 95% Wilson intervals count problems, not responses.", accuracy
    yield from reflection.sections(results)
    note = (
        "A response is a chain of steps, each opened by an action: continue the work, reflect on it, or "
        "explore another way. The first step has no action."
    )
    yield "One problem through the method", note, walkthrough.one_problem(run.folder)
    supervised = {path: rows for path, rows in run.logs.items() if path not in run.rl()}
    note = " ".join(STAGE_NOTES[path.name] for path in supervised if path.name in STAGE_NOTES)
    losses = grid(panel for path, rows in supervised.items() for panel in loss_charts(path, rows))
    yield "Supervised training", f"{note} The loss is on training batches.", losses
    for path, rows in run.rl().items():
        note = f"PPO logged {len(rows)} steps. A rollout starts from a problem or a prefix of an attempt."
        yield f"Reinforcement learning: {path.name}", note, rl_charts(rows)
        note = f"The latest right and wrong rollouts from each kind of start. {walkthrough.ADVANTAGES}"
        yield f"Rollouts: {path.name}", note, rollouts(path)


def document(runs: Sequence[Run], parts: Iterable[Section], refresh: float = 0) -> str:
    title = escape(", ".join(versus.labels(runs)))
    body = "\n".join(
        f"<h2>{escape(heading)}</h2><p>{escape(note)}</p>{content}"
        for heading, note, content in parts
        if content
    )
    reload = f'<meta http-equiv="refresh" content="{math.ceil(refresh)}">' if refresh else ""
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">{reload}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>nanosatori: {title}</title>
<style>{Path(charts.__file__).with_name("report.css").read_text(encoding="utf-8")}</style></head><body>
<h1>nanosatori: {title}</h1>
<p>{escape(", ".join(str(run.folder) for run in runs))}, at {time.strftime("%Y-%m-%d %H:%M:%S")}</p>
{body or "<p>The run has begun, and has logged nothing yet.</p>"}
</body></html>
"""


def check_ours(path: Path, ours: re.Pattern[bytes], flag: str) -> None:
    """Only a page or a figure that this script drew may be replaced."""
    refuse_reserved(path)
    if path.is_file():
        with path.open("rb") as file:
            if (head := file.read(1000)) and not ours.match(head):
                raise UserError(f"{path} exists, and this report did not write it; move it, or set {flag}")
    elif path.exists():
        raise UserError(f"{flag} {path} must be a file")


def save(path: Path, text: str) -> Path:
    """Through a draft of our own, since a pipeline and a watcher may write the same page at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = atomic.beside(path, f".{os.getpid()}")
    atomic.write_text(draft, [text])
    return draft.replace(path)


def write(folder: Path) -> Path:
    check_ours(folder / "report.html", OUR_PAGE, "--out")
    run = read_run(folder.resolve())
    return save(folder / "report.html", document([run], sections(run)))


def report(settings: Settings) -> None:
    require(settings, "run")
    given = [Path(name) for name in settings.run]
    places = [Path(os.path.abspath(folder)) for folder in given]  # a link keeps its own name
    if len(set(places)) < len(places):
        raise UserError(f"--run names {max(places, key=places.count)} twice")
    out = Path(settings.out or given[0] / ("comparison.html" if given[1:] else "report.html"))
    check_ours(out, OUR_PAGE, "--out")
    if settings.figure:
        check_ours(Path(settings.figure), OUR_FIGURE, "--figure")
        if Path(settings.figure).resolve() == out.resolve():
            raise UserError(f"--figure {settings.figure} is where the page goes")

    def once() -> list[versus.Pairing]:
        runs = [read_run(place) for place in places]
        pairings = versus.pairings(runs)
        parts = versus.sections(runs, pairings) if runs[1:] else sections(runs[0])
        save(out, document(runs, parts, settings.watch))
        if settings.figure and (panels := main_panels(runs)):
            save(Path(settings.figure), charts.figure(panels))
        elif settings.figure and not settings.watch:
            raise UserError(f"--figure shows evaluations and PPO steps, and {given[0]} has neither")
        return pairings

    if pairings := once():
        print(metrics.table([pairing.row() for pairing in pairings]))
    print(visible(f"The report is {out}"), flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        while settings.watch:
            time.sleep(settings.watch)
            once()


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(report, Settings, "report", argv)


if __name__ == "__main__":
    main()

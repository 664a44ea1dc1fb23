"""One self-contained page about a pipeline, a single run or several, finished or still training.

    python -m experiments.report --run runs/demo                      # runs/demo/report.html
    python -m experiments.report --run runs/ppo --watch 10            # follow a run in a browser
    python -m experiments.report --run runs/demo --figure demo.svg    # also the main figure
    python -m experiments.report --run runs/a runs/b                  # runs/a/comparison.html

The page has no script and loads nothing, and all that it quotes from a run is escaped.
"""

import contextlib
import itertools
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import coat
from experiments.pages import charts, versus, walkthrough
from experiments.pages.answers import Section, answer_html, grid, problem_html, rollout_html, table
from experiments.pages.charts import Point, chart, curves, escape
from experiments.workflow import folders
from experiments.workflow.folders import HEALTH, TAIL_BYTES, Row, Run, read_json, read_log, read_run
from support import cli, metrics
from support.errors import UserError, visible
from support.outputs import atomic
from support.outputs.runs import refuse_reserved
from support.outputs.tables import table_row
from support.settings import NonNegative, Several, require

MODELS, TRAINED, POINTS = folders.MODELS, folders.TRAINED, charts.POINTS

STARTS = {"plain": "problem", "from_right": "right prefix", "from_wrong": "wrong prefix"}
TOKENS_NOTE = (
    "These are the latest right and wrong rollouts from each kind of start. " + walkthrough.ADVANTAGES
)
STAGE_NOTES = {
    "sft": "Format tuning (sft) imitates the demonstrations.",
    "reward": "The ORM (reward) learns to score right attempts above wrong ones; RM@k is how often the "
    "top-scored of k attempts is right.",
    "round2_sft": "The base model is tuned afresh, on right answers from the policy that PPO trained.",
}
OUR_PAGE = re.compile(rb"<!doctype html>\n.*<title>nanosatori: ", re.DOTALL)
OUR_FIGURE = re.compile(rb"<svg [^>]*" + re.escape(charts.STYLE.encode()))
HEAD_ROWS = 200  # what is read of a responses file


@dataclass(frozen=True, kw_only=True)
class Settings:
    run: Several = ""  # the --out of a pipeline, a training run or an evaluation; several are compared
    out: str = ""  # the page; when empty, report.html (of several, comparison.html) in the first folder
    figure: str = ""  # also write the main figure to this SVG file
    watch: NonNegative = 0.0  # write again every so many seconds, until Ctrl-C; 0 writes once


# Charts


def accuracy_point(x: int, figures: Row) -> Point:
    return Point(x, figures["accuracy"], figures["interval"])


def accuracy_chart(run: Run, data: str) -> str:
    models = run.results[data]
    settings = read_json(run.evaluated[next(iter(models))] / "settings.json")
    temperature = None if settings.get("responses") else settings.get("temperature")
    name = (
        "" if temperature is None else f"sampled at temperature {temperature:g}" if temperature else "greedy"
    )
    series = {name: [accuracy_point(x, figures) for x, figures in enumerate(models.values())]}
    if greedy := [accuracy_point(x, f["greedy"]) for x, f in enumerate(models.values()) if f["greedy"]]:
        series["greedy"] = greedy
    unit = "accuracy, with 95% interval"
    return chart(f"Accuracy on {data}", series, "model", unit, list(models), percent=True, bars=True)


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
    small += [
        curves(title, rows, {k: ""}, unit)
        for k, (title, unit) in HEALTH.items()
        if any(r.get(k) for r in rows)
    ]
    return grid([reward, *accuracy_and_length(rows)]) + grid(small, "charts small")


def difficulty_charts(data: str, models: Mapping[str, Row]) -> list[str]:
    levels = list(dict.fromkeys(level for figures in models.values() for level in figures["by_level"]))
    accuracy, length = {}, {}
    for name, figures in models.items():
        found = [(levels.index(level), part) for level, part in figures["by_level"].items()]
        accuracy[name] = [accuracy_point(x, part) for x, part in found]
        length[name] = [Point(x, part["mean_tokens"]) for x, part in found if part["mean_tokens"] is not None]
    return [
        chart(f"Accuracy by level: {data}", accuracy, "level", "accuracy, with 95% interval", levels, True),
        chart(f"Length by level: {data}", length, "level", "tokens per response", levels),
    ]


def behaviour_charts(data: str, models: Mapping[str, Row]) -> list[str]:
    listed = list(enumerate(models.values()))
    flips = {
        kind.replace("_", " "): [Point(x, figures[kind]) for x, figures in listed]
        for kind in ("wrong_to_right", "right_to_wrong", "wrong_to_wrong")
    }
    actions = {
        name: [Point(x, figures["actions"].get(name, 0)) for x, figures in listed]
        for name in map(coat.action_name, coat.ACTIONS)
    }
    return [
        chart(f"Changed answers: {data}", flips, "model", "responses", list(models), bars=True),
        chart(f"Action use: {data}", actions, "model", "uses per response", list(models), bars=True),
    ]


def loss_charts(stage: str, rows: Sequence[Row]) -> list[str]:
    picks = {"rm_at_k": "top-scored of k", "random_at_k": "random of k"}
    return [
        curves(f"Loss: {stage}", rows, {"loss": ""}, "loss"),
        curves(f"RM@k: {stage}", rows, picks, "held-out accuracy", percent=True),
    ]


def main_panels(run: Run) -> list[str]:
    first_round = next(iter(run.rl().values()), [])
    panels = [*(accuracy_chart(run, data) for data in run.results), *accuracy_and_length(first_round)]
    return [panel for panel in panels if panel]


# Answers


def compared_answers(run: Run) -> str:
    problems: dict[tuple[str, str], dict[str, Row]] = {}
    for name, path in run.evaluated.items():
        for row in read_log(path / "responses.jsonl", first=HEAD_ROWS):
            problems.setdefault((row.get("problem", ""), row.get("answer", "")), {}).setdefault(name, row)
    patterns: dict[tuple[bool, ...], dict[str, Row]] = {}
    for rows in problems.values():
        patterns.setdefault(tuple(row["correct"] for row in rows.values()), rows)
    chosen = [*patterns.values(), *(rows for rows in problems.values() if rows not in patterns.values())]
    return "".join(
        problem_html(next(iter(rows.values())))
        + grid(itertools.starmap(answer_html, rows.items()), "answers")
        for rows in chosen[:4]
    )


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
    return grid(cards, "answers wide")


# The page


def accuracy_note(run: Run) -> str:
    note = "The intervals are 95% Wilson intervals. They count problems, not responses."
    for data, models in run.results.items():
        tuned = models.get("sft", {})
        if (greedy := tuned.get("greedy")) and greedy["accuracy"] > max(0.9, tuned["interval"][1]):
            return note + (
                f" On {data}, greedy accuracy is already {greedy['accuracy']:.0%} after format tuning (sft). "
                "Greedy decoding takes the likeliest token every time, and the demonstrations have made the "
                "likeliest path a good one. Sampling sometimes leaves that path, say by ending before a "
                f"check, and is right {tuned['accuracy']:.0%} of the time. RL trains on samples, so look for "
                "its gain in the sampled bars."
            )
    return note


def synthesis(folder: Path) -> Section:
    made = read_json(folder / "synth" / "demonstrations.jsonl.yield.json")
    counts = [{"outcome": f"kept as type {kind}", "count": n} for kind, n in made.get("kept", {}).items()]
    counts += [{"outcome": f"dropped: {why}", "count": n} for why, n in made.get("dropped", {}).items()]
    note = (
        f"Synthesis ran on {made.get('problems')} problems. A demonstration's type says what the critic did."
    )
    return "Synthesis", note, walkthrough.type_examples(folder) + table(counts)


def training(run: Run) -> Iterable[Section]:
    """In the order of the stages, with neighbouring supervised ones together."""
    for is_rl, group in itertools.groupby(run.logs, key=lambda path: path in run.rl()):
        paths = list(group)
        if not is_rl:
            losses = grid(panel for path in paths for panel in loss_charts(path.name, run.logs[path]))
            notes = [STAGE_NOTES[path.name] for path in paths if path.name in STAGE_NOTES]
            heading = "Supervised training" + (", round 2" if paths[0].name == "round2_sft" else "")
            yield heading, " ".join([*notes, "The loss is on training batches."]), losses
            continue
        for path in paths:
            rows = run.logs[path]
            note = f"PPO logged {len(rows)} steps. A rollout starts from a problem or a prefix of an attempt."
            yield f"Reinforcement learning: {path.name}", note, rl_charts(rows)
            yield f"Rollouts: {path.name}", TOKENS_NOTE, rollouts(path)


def sections(run: Run) -> Iterable[Section]:
    """The result, and then the method in its order. A body is empty if the run has nothing for it."""

    def each_data(draw: Callable[[str, Mapping[str, Row]], list[str]]) -> str:
        return grid(panel for data, models in run.results.items() for panel in draw(data, models))

    figures = [
        {"model": name} | table_row(data, result)
        for data, models in run.results.items()
        for name, result in models.items()
    ]
    accuracy = grid([*(accuracy_chart(run, data) for data in run.results), table(figures)], "overview")
    yield "Accuracy by stage", accuracy_note(run), accuracy
    note = (
        "A response is a chain of steps, each opened by an action: continue the work, reflect on it, or "
        "explore another way. The first step has no action."
    )
    yield "One problem through the method", note, walkthrough.one_problem(run.folder)
    yield synthesis(run.folder)
    yield from training(run)
    yield "Difficulty", "The levels come from the data.", each_data(difficulty_charts)
    note = "We compare the first answer that a response reflected on with its final answer."
    yield "Self-correction", note, each_data(behaviour_charts)
    note = "These come from the start of the test data, and differ in which models solve them."
    yield "Sample answers", note, compared_answers(run)
    stages = [
        {"stage": name, "seconds": stage["seconds"], "command": stage["command"]}
        for name, stage in read_json(run.folder / "stages.json").items()
    ]
    yield "Finished stages", "You can run each command by itself, from the checkout.", table(stages)


def document(runs: Sequence[Run], parts: Iterable[Section], refresh: float) -> str:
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


def page(run: Run, refresh: float = 0) -> str:
    return document([run], sections(run), refresh)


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
    return save(folder / "report.html", page(read_run(folder.resolve())))


def report(settings: Settings) -> None:
    require(settings, "run")
    given = [Path(name) for name in ([settings.run] if isinstance(settings.run, str) else settings.run)]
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
        if settings.figure and (panels := versus.main_panels(runs) if runs[1:] else main_panels(runs[0])):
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

"""Several runs against the first: their settings, their curves, and their answers to the same problems."""

import json
import math
import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from experiments.pages import reflection
from experiments.pages.answers import Section, answer_html, grid, problem_html, table
from experiments.pages.charts import Point, chart, curves, escape
from experiments.workflow.folders import HEALTH, Row, Run, is_current, read_log, settings_in
from support.metrics import mean
from support.outputs.estimates import grouped

MAIN = {
    "accuracy_plain": ("Accuracy from problems", "accuracy"),
    "accuracy_from_wrong": ("Accuracy from wrong prefixes (D-)", "accuracy"),
    "accuracy_from_right": ("Accuracy from right prefixes (D+)", "accuracy"),
    "val_accuracy": ("Validation, greedy", "accuracy"),
    "actions_reflect": ("Reflections", "uses per response"),
    "mean_tokens": ("Response length", "tokens per response"),
    "reflections_plain": ("Reflections, from problems", "uses per response"),
    "mean_tokens_plain": ("Response length, from problems", "tokens per response"),
    "first_attempt_accuracy": ("First attempts", "accuracy"),
    "reward": ("Reward", "mean reward"),
}
SUPERVISED = {"loss": ("Loss", "loss"), "rm_at_k": ("RM@k", "accuracy")}
MOST_PROBLEMS = 100  # shown in each list of answers


def paired_difference(first: Sequence[float], second: Sequence[float]) -> tuple[float, float, float]:
    """The mean of second - first, and its 95% interval. Each holds a problem's share of right answers.

    The interval is Bonett and Price's (2012): the normal one, with a win and a loss added. Without
    those two, a few problems that all moved the same way would give it no width.
    """
    differences = [b - a for a, b in zip(first, second, strict=True)]
    padded = [*differences, 1.0, -1.0]
    centre, radius = mean(padded), 1.959964 * statistics.pstdev(padded) / math.sqrt(len(padded))
    return mean(differences), max(-1.0, centre - radius), min(1.0, centre + radius)


def solved(responses: Sequence[Row]) -> float:
    return mean(row["correct"] for row in responses)


@dataclass(frozen=True)
class Pairing:
    """Two evaluations, on the problems of one data file that both have."""

    names: tuple[str, str]
    data: str
    problems: list[tuple[list[Row], list[Row]]]  # each one's responses in the first, and in the second

    def row(self) -> dict[str, str]:
        first, second = ([solved(both[side]) for both in self.problems] for side in (0, 1))
        difference, low, high = paired_difference(first, second)
        return {
            "data": self.data,
            "A": self.names[0],
            "B": self.names[1],
            "problems": str(len(first)),
            "accuracy of A": f"{mean(first):.1%}",
            "of B": f"{mean(second):.1%}",
            "B - A, points": f"{100 * difference:+.1f}",
            "95% interval": f"[{100 * low:+.1f}, {100 * high:+.1f}]",
        }


def labels(runs: Sequence[Run]) -> list[str]:
    """Each folder's path from where they part, without an ending that all share."""
    shared = os.path.commonpath([run.folder.parent for run in runs])
    paths = [run.folder.relative_to(shared) for run in runs]
    while len({path.name for path in paths}) == 1 and all(path.parent.name for path in paths):
        paths = [path.parent for path in paths]
    return list(map(str, paths))


def evaluations(run: Run, label: str) -> dict[str, tuple[str, Path]]:
    """The name and the folder of each finished evaluation, by model."""
    return {
        model: (label if path == run.folder else f"{label}/{model}", path)
        for model, path in run.evaluated.items()
        if (path / "results.json").exists()
    }


def responses_by_problem(folder: Path) -> dict[tuple[str | int, str], list[Row]]:
    """A row without problem text is known by its place in the file."""
    groups: dict[tuple[str | int, str], list[Row]] = {}
    for index, row in enumerate(read_log(folder / "responses.jsonl")):
        groups.setdefault((row.get("problem") or index, row.get("answer", "")), []).append(row)
    return groups


def pairings(runs: Sequence[Run]) -> list[Pairing]:
    """Each later run's evaluations against the first run's of the same model, or else its last one."""
    first, *others = map(evaluations, runs, labels(runs))
    found = []
    for other in others if first else ():
        for model, (name, path) in other.items():
            first_name, first_path = first.get(model) or list(first.values())[-1]
            a, b = responses_by_problem(first_path), responses_by_problem(path)
            shared = grouped(  # a problem may be in several files, and B may name a file otherwise
                (data, (rows, [row for row in b[key] if row["data"] == data] or b[key]))
                for key in a
                if key in b
                for data, rows in grouped((row["data"], row) for row in a[key]).items()
            )
            found += [Pairing((first_name, name), data, problems) for data, problems in shared.items()]
    return found


def answer_lists(pairing: Pairing) -> str:
    """Of several samples, the better side shows a right one, and the other a wrong one."""
    lists = {
        f"{pairing.names[1]} does better": [(a, b) for a, b in pairing.problems if solved(a) < solved(b)],
        f"{pairing.names[0]} does better": [(a, b) for a, b in pairing.problems if solved(a) > solved(b)],
        "Both fail equally often": [(a, b) for a, b in pairing.problems if solved(a) == solved(b) < 1],
    }

    def card(name: str, ours: list[Row], theirs: list[Row]) -> str:
        shown = next(row for row in ours if row["correct"] == (solved(ours) > solved(theirs)))
        return answer_html(f"{name} ({solved(ours):.0%} of {len(ours)} right)" if ours[1:] else name, shown)

    html = ""
    for title, problems in lists.items():
        cut = f", of which the first {MOST_PROBLEMS} are here" if problems[MOST_PROBLEMS:] else ""
        html += f"<details><summary>{escape(title)}: {len(problems)}{cut}</summary>"
        for a, b in problems[:MOST_PROBLEMS]:
            html += problem_html(a[0]) + grid(map(card, pairing.names, (a, b), (b, a)), "answers")
        html += "</details>"
    return html


def stages(runs: Sequence[Run]) -> dict[str, dict[str, Path]]:
    """{stage: {run's label: folder}}. A single run stands beside the pipeline stage named as its script."""
    found: dict[str, dict[str, Path]] = {}
    for run, label in zip(runs, labels(runs), strict=True):
        for path in (run.folder, *sorted(run.folder.glob("*/")), *run.evaluated.values()):
            stage, script = str(path.relative_to(run.folder)), settings_in(path).get("script")
            if script and (path == run.folder or is_current(run.folder, stage)):
                found.setdefault(script if path == run.folder else stage, {})[label] = path
    return found


def differing_settings(stage: str, places: dict[str, Path]) -> Iterator[dict[str, str]]:
    stored = {label: settings_in(path) for label, path in places.items()}
    for key in dict.fromkeys(key for record in stored.values() for key in record):
        values = {label: json.dumps(record.get(key), ensure_ascii=False) for label, record in stored.items()}
        if len(set(values.values())) == 1:  # one path may have held other content
            contents = {label: record.get("inputs", {}).get(key) for label, record in stored.items()}
            values = {label: f"{values[label]}, content {contents[label]}" for label in stored}
        if key not in ("out", "inputs") and len(set(values.values())) > 1:
            yield {"stage": stage, "setting": key} | {f"in {label}": text for label, text in values.items()}


def shared_curves(
    runs: Sequence[Run], places: dict[str, Path], drawn: dict[str, tuple[str, str]]
) -> list[str]:
    """A chart for each metric, with a line for each run. A run has one colour on all of them."""
    logs = {
        label: run.logs.get(places.get(label, Path()), [])
        for run, label in zip(runs, labels(runs), strict=True)
    }
    lines = {f"in {label}": label for label in logs}
    panels = []
    for key, (title, unit) in drawn.items():
        rows = [{"step": row["step"], f"in {label}": row.get(key)} for label in logs for row in logs[label]]
        if unit == "accuracy" or any(row.get(key) for log in logs.values() for row in log):
            panels.append(curves(title, rows, lines, unit, percent=unit == "accuracy", most=30))
    return panels


def decoding(evaluation: Path) -> str:
    settings = settings_in(evaluation)
    temperature = None if settings.get("responses") else settings.get("temperature")
    return {None: "stored responses", 0: "greedy"}.get(temperature, f"sampled at temperature {temperature}")


def accuracy_charts(runs: Sequence[Run]) -> Iterator[str]:
    """Bars grouped by model: one for each run or, if there is only one run, for each way of decoding."""
    for data in dict.fromkeys(data for run in runs for data in run.results):
        models: dict[str, int] = {}
        series: dict[str, list[Point]] = {label: [] for label in labels(runs) if runs[1:]}
        for run, label in zip(runs, labels(runs), strict=True):
            for model, figures in run.results.get(data, {}).items():
                path = run.evaluated[model]
                x = models.setdefault("" if path == run.folder else model, len(models))
                greedy = {"greedy": figures["greedy"]} if "greedy" in figures else {}
                bars = {label: figures} if runs[1:] else {decoding(path): figures} | greedy
                for name, bar in bars.items():
                    series.setdefault(name, []).append(Point(x, bar["accuracy"], bar["interval"]))
        unit = "accuracy, with 95% interval"
        yield chart(f"Accuracy on {data}", series, "model", unit, list(models), percent=True, bars=True)


def sections(runs: Sequence[Run], paired: Sequence[Pairing]) -> Iterator[Section]:
    by_stage = stages(runs)
    differing = [row for stage, places in by_stage.items() for row in differing_settings(stage, places)]
    note = "This covers the stages that several runs have. A setting that a run did not record is null."
    yield "Settings that differ", note, table(differing) or "<p>None.</p>"
    results = reflection.gather(runs, labels(runs))
    note = "Each evaluation is shown by itself, on all its problems."
    yield "Accuracy", note, grid(accuracy_charts(runs)) + reflection.overview(results)
    note = (
        "The difference is taken on each problem that both evaluations have. The interval covers the random "
        "choice of problems and answers. It does not cover training with another seed."
    )
    nothing = "<p>No evaluation shares a problem with the first run's.</p>" if results else ""
    yield "Paired difference", note, table([pairing.row() for pairing in paired]) or nothing
    yield from reflection.sections(results)
    for stage, places in by_stage.items():
        body = grid(shared_curves(runs, places, MAIN | SUPERVISED))
        body += grid(shared_curves(runs, places, HEALTH), "charts small") if "ppo" in stage else ""
        yield f"Training: {stage}", "Each chart has a line for each run.", body
    for pairing in paired:
        heading = f"Answers on {pairing.data}: {' and '.join(pairing.names)}"
        yield heading, "The two disagree on these problems, or both fail.", answer_lists(pairing)

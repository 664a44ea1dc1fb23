"""Tables and plots from the figures of an ablation: means over seeds, and paired differences.

    python -m experiments.compare --figures docs/figures.jsonl --out runs/tables

Arms on one seed share their base model, their data and every stage that they have in common. So a
difference is taken within each seed, and its interval is Student's t over the seeds. Where the seeds
cannot support an interval, the tables give each seed's figure.
"""

import itertools
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from experiments.pages import charts
from experiments.pages.charts import Point
from support import cli
from support.data import formats
from support.data.fields import Row
from support.errors import UserError
from support.metrics import mean
from support.outputs import atomic, runs
from support.settings import require

KEPT = ("accuracy", "n", "mean_tokens", "wrong_to_right", "right_to_wrong", "cut_off", "actions")
FIELDS: dict[str, Any] = {"arm": str, "against": str, "seed": int, "data": str, "method": str, "curves": dict}
FIELDS |= dict.fromkeys(("accuracy", "greedy", "mean_tokens", "rate", "judgement"), int | float)
OPTIONAL = ("method", "greedy", "rate", "judgement", "curves")
FILES = ("results.md", "search.svg", "restarts.svg", "curves.svg")
_CURVES = {"accuracy_plain": "accuracy, from problems", "val_accuracy": "validation accuracy, greedy"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    figures: str = ""  # figures.jsonl, from experiments.ablations
    out: str = ""  # the folder for results.md and the plots


def t_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of the mean of two or more values."""
    freedom = len(values) - 1
    angles = np.linspace(0, math.pi / 2, 2000)  # with t = sqrt(n) tan(a), the density is cos(a)^(n - 1)
    mass = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (freedom - 1))
    t = math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles[1:]))
    radius = t * statistics.stdev(values) / math.sqrt(len(values))
    return mean(values) - radius, mean(values) + radius


def _interval(values: Sequence[float]) -> Sequence[float]:
    """Two seeds, or seeds that happen to agree to 0.1 points, say too little about the spread to give one."""
    return t_interval(values) if len(values) > 2 and max(values) - min(values) > 0.001 else ()


def in_points(values: Sequence[float], sign: str = "") -> str:
    """The mean of some shares, or with `sign` of their differences, in percentage points."""

    def listed(some: Sequence[float]) -> str:
        return ", ".join(f"{100 * min(1, max(-1 if sign else 0, value)):{sign}.1f}" for value in some)

    if len(values) < 2:
        return listed(values)
    spread = f"[{listed(ends)}]" if (ends := _interval(values)) else f"(seeds: {listed(values)})"
    return f"{listed([mean(values)])} {spread}"


def by_arm(rows: Sequence[Row], data: str) -> dict[str, dict[int, Row]]:
    arms: dict[str, dict[int, Row]] = {}
    for row in rows:
        if row["data"] == data:
            arms.setdefault(row["arm"], {})[row["seed"]] = row
    return arms


def differences(ours: dict[int, Row], theirs: dict[int, Row], key: str = "accuracy") -> list[float]:
    return [
        ours[seed][key] - theirs[seed][key]
        for seed in ours
        if key in ours[seed] and key in theirs.get(seed, {})
    ]


def plain(text: str) -> str:
    """Anyone's text, with all that Markdown or HTML would act on escaped. An inner underscore is harmless."""
    marks = r"[\\`*\[\]<>&|~#$!]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(marks, lambda mark: f"&#{ord(mark[0])};", charts.printable(" ".join(text.split())))


def code(name: str) -> str:
    """Backticks cannot hold every name."""
    return f"`{name}`" if re.fullmatch(r"[\w.+-]+", name) else plain(name)


def markdown(lines: Sequence[Sequence[str]]) -> str:
    names, *rows = lines
    return "\n".join("| " + " | ".join(line) + " |" for line in (names, ["---"] * len(names), *rows))


def table(arms: dict[str, dict[int, Row]]) -> str:
    lines = [["Arm", "Seeds", "Accuracy", "Greedy", "Tokens", "Against", "Difference", "Greedy difference"]]
    for name, seeds in arms.items():
        rows = list(seeds.values())
        other, greedy = arms.get(rows[0]["against"], {}), [row["greedy"] for row in rows if "greedy" in row]
        lines.append(
            [
                code(name),
                str(len(rows)),
                in_points([row["accuracy"] for row in rows]),
                f"{100 * mean(greedy):.1f}" if greedy else "",
                f"{mean(row['mean_tokens'] for row in rows):.0f}",
                code(rows[0]["against"]) if other else "",
                in_points(differences(seeds, other), "+"),
                in_points(differences(seeds, other, "greedy"), "+"),
            ]
        )
    return markdown(lines)


def self_correction(arms: dict[str, dict[int, Row]]) -> str:
    """The paper's table of changed answers, with the seeds pooled."""
    lines = [["Arm", "Reflections per response", "Wrong → right", "Right → wrong", "Share wrong → right"]]
    for name, seeds in arms.items():
        rows = seeds.values()
        better, worse = (sum(row[key] for row in rows) for key in ("wrong_to_right", "right_to_wrong"))
        share = f"{better / (better + worse):.0%}" if better + worse else ""
        reflections = mean(row["actions"]["reflect"] for row in rows)
        lines.append([code(name), f"{reflections:.3f}", str(better), str(worse), share])
    return markdown(lines)


def restart_gains(arms: dict[str, dict[int, Row]]) -> tuple[dict[str, list[Point]], list[float]]:
    """What each arm adds to the `no_rae` arm that it is against, by judgement. And the rates along x."""
    first = {name: next(iter(seeds.values())) for name, seeds in arms.items()}
    pairs = {
        (row["rate"], row["judgement"]): (arms[name], arms[row["against"]])
        for name, row in first.items()
        if "rate" in row and row["against"].startswith("no_rae") and row["against"] in arms
    }
    rates = sorted({rate for rate, _ in pairs})
    gains: dict[str, list[Point]] = {}
    for (rate, judgement), pair in sorted(pairs.items()):
        if values := [100 * difference for difference in differences(*pair)]:
            point = Point(rates.index(rate), mean(values), _interval(values))
            gains.setdefault(f"judgement {judgement:g}", []).append(point)
    return gains, rates


def restart_chart(arms: dict[str, dict[int, Row]]) -> str:
    gains, rates = restart_gains(arms)
    labels = [f"{100 * rate:g}%" for rate in rates]
    return charts.chart("What restart states add", gains, "rate of reflection before RL", "points", labels)


def search_chart(data: str, arms: dict[str, dict[int, Row]]) -> str:
    """A line for each method, from the single sample that it is against; and the full method's one pass."""

    def point(name: str) -> Point:
        rows = arms[name].values()
        return Point(mean(row["mean_tokens"] for row in rows), mean(row["accuracy"] for row in rows))

    lines: dict[str, set[Point]] = {}
    for name, seeds in arms.items():
        if "method" in (row := next(iter(seeds.values()))):
            lines.setdefault(row["method"], set()).update(map(point, {name, row["against"]} & set(arms)))
    series = {method: sorted(points) for method, points in lines.items()}
    if series and "full" in arms:
        series["Satori, one pass"] = [point("full")]
    return charts.chart(f"Search on {data}", series, "generated tokens a problem", "accuracy", percent=True)


def logged_curves(run: Path) -> dict[str, list[tuple[int, float]]]:
    """The (step, value) pairs of a PPO run that figures.jsonl keeps, by metric."""
    log = list(atomic.read_log(run / "metrics.jsonl"))
    return {key: [(row["step"], round(row[key], 4)) for row in log if key in row] for key in _CURVES}


def _mean_curve(seeds: dict[int, Row], key: str) -> list[Point]:
    """The mean and the range of the seeds, in up to 20 windows of steps. Every seed must reach a window."""
    logs = [log for row in seeds.values() if (log := row.get("curves", {}).get(key))]
    size, points = math.ceil(max((log[-1][0] for log in logs), default=1) / 20), []
    for window in range(20):
        parts = [[pair for pair in log if (pair[0] - 1) // size == window] for log in logs]
        if parts and all(parts):
            values = [mean(value for _, value in part) for part in parts]
            points.append(Point(mean(step for step, _ in parts[0]), mean(values), (min(values), max(values))))
    return points


def _curve_charts(arms: dict[str, dict[int, Row]]) -> Iterator[str]:
    """A chart for each arm that ran PPO, with the arm that it is against."""
    for (key, unit), (name, seeds) in itertools.product(_CURVES.items(), arms.items()):
        against = next(iter(seeds.values()))["against"]
        series = {each: _mean_curve(arms.get(each, {}), key) for each in (against, name)}
        if series[name]:
            yield charts.chart(f"{name}: mean and range of seeds", series, "step", unit, percent=True)


def read_figures(path: str) -> list[Row]:
    """Files from several machines may be joined, so a seed can come twice: it must then agree."""
    rows: dict[tuple[str, int, str], Row] = {}
    for where, row in formats.read_rows(path):
        for key, kind in FIELDS.items():
            if (key in row or key not in OPTIONAL) and not isinstance(row.get(key), kind):
                raise UserError(f"{where}: {key} is missing, or not as experiments.ablations writes it")
        if rows.setdefault((row["arm"], row["seed"], row["data"]), row) != row:
            raise UserError(f"{where}: seed {row['seed']} of {row['arm']} has other figures above; keep one")
    if not rows:
        raise UserError(f"{path} has no rows")
    return list(rows.values())


def write(rows: Sequence[Row], out: Path) -> None:
    by_data = {data: by_arm(rows, data) for data in dict.fromkeys(row["data"] for row in rows)}
    parts = [f"### {plain(data)}\n\n{table(arms)}\n" for data, arms in by_data.items()]
    if any("rate" in row for row in rows):
        parts += [f"{self_correction(arms)}\n" for arms in by_data.values()]
    atomic.write_text(out / "results.md", ["\n".join(parts)])
    plots = {
        "search.svg": itertools.starmap(search_chart, by_data.items()),
        "restarts.svg": map(restart_chart, by_data.values()),
        "curves.svg": _curve_charts(next(iter(by_data.values()), {})),  # the same for every data file
    }
    for name, drawn in plots.items():
        if panels := list(filter(None, drawn)):
            atomic.write_text(out / name, [charts.figure(panels)])
        else:  # an earlier plot would show arms that the tables no longer hold
            (out / name).unlink(missing_ok=True)


def run(settings: Settings) -> None:
    require(settings, "figures", "out")
    rows, out = read_figures(settings.figures), Path(settings.out)
    runs.refuse_foreign(out / ".pipeline.lock", [out / name for name in FILES])
    with runs.lock(out / ".pipeline.lock", out):
        write(rows, out)
    print((out / "results.md").read_text(encoding="utf-8"))


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(run, Settings, "compare", argv)


if __name__ == "__main__":
    main()

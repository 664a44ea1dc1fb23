"""Line and bar charts, drawn by matplotlib as SVG text. All have one size, so that they can be tiled."""

import functools
import html
import io
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from support.metrics import mean

WIDTH, HEIGHT = 300, 250
POINTS = 60  # in a curve; longer runs are averaged down to this
# Okabe and Ito's palette, whose colours stay apart under colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#333333")
SVG = '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" '
SVG += 'width="{0}" height="{1}" viewBox="0 0 {0} {1}" '
STYLE = 'font-family="Helvetica,Arial,sans-serif" font-size="11" fill="#222" role="img"'  # marks our files


class Point(NamedTuple):
    x: float  # a step, or the index of a category
    y: float
    interval: Sequence[float] = ()


def printable(value: object, most: int = 0) -> str:
    """Anyone's text, cut to `most` characters. Those that XML cannot hold are replaced."""
    text = re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", str(value))
    return text[: most - 1] + "…" if 0 < most < len(text) else text


def escape(value: object) -> str:
    return html.escape(printable(value))


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def draw(axes: Any, points: Sequence[Point], index: int, bars: int) -> Any:
    """One series, as a line, or as one of so many `bars` side by side, labelled in per cent."""
    x, y, ink = [p.x for p in points], [p.y for p in points], colour(index)
    low, high = zip(*(p.interval or (p.y, p.y) for p in points), strict=True)
    if bars:
        x = [at + (index - (bars - 1) / 2) * 0.8 / bars for at in x]
        axes.vlines(x, low, high, color="#222", linewidth=1)
        for at, value, top in zip(x, y, high, strict=True):
            axes.text(
                at, top, f"{100 * value:.1f}", ha="center", va="bottom", size=min(10, 70 / bars / len(x))
            )
        return axes.bar(x, y, 0.76 / bars, color=ink)
    if len(points) > 12:
        axes.fill_between(x, low, high, color=ink, alpha=0.2, linewidth=0)
        return axes.plot(x, y, color=ink)[0]
    axes.vlines(x, low, high, color=ink, linewidth=1)
    return axes.plot(x, y, "o-" if x[1:] else "D", color=ink)[0]


def chart(
    title: str,
    series: Mapping[str, Sequence[Point]],
    x_label: str,
    y_label: str,
    categories: Sequence[str] = (),
    **kind: bool,
) -> str:
    """With nothing to draw it is "". A series takes its colour from its place, even after an empty one."""
    finite = [tuple(Point(x, y, (*ends,)) for x, y, ends in s if math.isfinite(y)) for s in series.values()]
    named = tuple(zip(series, finite, strict=True))
    return render(title, named, (x_label, y_label), tuple(categories), **kind) if any(finite) else ""


@functools.lru_cache(maxsize=200)  # a pipeline writes its page after every stage, and most charts stay
def render(
    title: str,
    series: Sequence[tuple[str, Sequence[Point]]],
    labels: tuple[str, str],
    categories: Sequence[str],
    percent: bool = False,
    bars: bool = False,
    log: bool = False,
) -> str:
    from matplotlib import figure, style, ticker

    with style.context(["default", Path(__file__).with_name("charts.mplstyle")]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        sheet = figure.Figure(figsize=(WIDTH / 72, HEIGHT / 72))
        axes = sheet.add_subplot(xlabel=labels[0], ylabel=labels[1])
        sheet.suptitle(printable(title, 38), x=0.02, y=0.98, ha="left")
        marks = {
            name: draw(axes, points, index, len(series) * bars)
            for index, (name, points) in enumerate(series)
            if points
        }
        if any(marks):
            names = [printable(name, 44) for name in marks]
            columns = max(1, 50 // (max(map(len, names)) + 4))
            sheet.legend(marks.values(), names, ncols=columns, bbox_to_anchor=(0, 0.93))
            sheet.subplots_adjust(top=max(0.4, 0.87 - 0.052 * math.ceil(len(names) / columns)))
        if categories:
            shown = range(0, len(categories), math.ceil(len(categories) / 8))
            axes.set_xticks(shown, [printable(categories[i], 40 // len(shown)) for i in shown])
        elif log:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
        else:
            axes.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5], integer=True, min_n_ticks=1))
        if percent:
            axes.yaxis.set_major_formatter(lambda y, _: f"{100 * y:g}%" if -1e-9 < y < 1 + 1e-9 else "")
        sheet.savefig(svg := io.StringIO(), format="svg")
    body = svg.getvalue().partition("</metadata>")[2]  # our own opening tag replaces matplotlib's
    return f"{SVG.format(WIDTH, HEIGHT)}{STYLE}><title>{escape(title)}</title>{body}"


def curves(
    title: str,
    rows: Sequence[Mapping[str, Any]],
    keys: Mapping[str, str],
    unit: str,
    percent: bool = False,
    most: int = POINTS,
) -> str:
    """Metrics against steps. `keys` gives each one's name in the legend."""
    series, widest = {}, 1
    for key, name in keys.items():
        logged = [row for row in rows if row.get(key) is not None and math.isfinite(row[key])]
        size = max(1, math.ceil(len(logged) / most))
        groups = [logged[at : at + size] for at in range(0, len(logged), size)]
        series[name] = [Point(mean(r["step"] for r in g), mean(r[key] for r in g)) for g in groups]
        widest = max(widest, size)
    return chart(title, series, f"step (means of {widest})" if widest > 1 else "step", unit, percent=percent)


def figure(panels: Sequence[str]) -> str:
    """Charts in rows of three, as an SVG file. Its own white background keeps it legible on a dark page."""
    width, height = WIDTH * min(3, len(panels)) + 16, HEIGHT * math.ceil(len(panels) / 3) + 16
    placed = "\n".join(
        f'<g transform="translate({8 + WIDTH * (i % 3)} {8 + HEIGHT * (i // 3)})">{panel}</g>'
        for i, panel in enumerate(panels)
    )
    background = f'<rect width="{width}" height="{height}" fill="#fff"/>'
    return f"{SVG.format(width, height)}{STYLE}>\n{background}\n{placed}\n</svg>\n"

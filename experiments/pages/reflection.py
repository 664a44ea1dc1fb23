"""What evaluations say about reflection: whether the checks are real, and what the extra tokens buy."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from experiments.pages.answers import Section, card, grid, table
from experiments.pages.charts import Point, chart, curves, escape
from experiments.workflow.folders import Row, Run, is_current, read_json, settings_in
from support.outputs.tables import rejected_shares, table_row
from support.training import ranking

Results = Mapping[str, Mapping[str, Row]]  # {data: {model: its entry in results.json}}
SIGNIFICANCE = 0.01


def gather(runs: Sequence[Run], labels: Sequence[str]) -> Results:
    """The evaluations and the outside searches of some runs. An entry gains the `settings` that made it."""
    found: dict[str, dict[str, Row]] = {}
    for run, label in zip(runs, labels, strict=True):
        searches = {"search": run.folder / "search"} if is_current(run.folder, "search") else {}
        for model, path in (run.evaluated | searches).items():
            settings = settings_in(path)
            kind = f"{settings['method']} ({settings['samples']})" if "method" in settings else model
            name = label if path == run.folder else f"{label}/{kind}" if runs[1:] else kind
            for data, figures in read_json(path / "results.json").items():
                found.setdefault(data, {})[name] = figures | {"settings": settings}
    return found


def overview(results: Results) -> str:
    rows = [{"model": name} | table_row(data, row) for data in results for name, row in results[data].items()]
    return table([{key: row[key] for key in row if "rejected" not in key} for row in rows])  # they come below


def verdict(figures: Row) -> str:
    """One sentence on whether the checks beat chance."""
    shares, p = rejected_shares(figures["checks"]), figures["checks_p_value"]
    if len(shares) < 2:
        return "To test the checks against chance, they must have met both right and wrong attempts."
    outcome = "beat chance" if p < SIGNIFICANCE else "cannot be told from chance"
    return (
        f"The checks {outcome} ({'p < 0.001' if p < 0.001 else f'p = {p:.3f}'}): they reject "
        f"{shares['wrong']:.0%} of wrong attempts, and {shares['right']:.0%} of right ones."
    )


def check_cards(results: Results) -> Iterator[str]:
    for data, models in results.items():
        for model, figures in models.items():
            if any((counts := figures.get("checks", {})).values()) and "method" not in figures["settings"]:
                rows = [
                    {"attempt": kind} | {fate: counts[f"{kind}_{fate}"] for fate in ("rejected", "kept")}
                    for kind in ("wrong", "right")
                ]
                more = (
                    f"{figures['first_attempt_accuracy']:.0%} of first attempts are right, and "
                    f"{figures['repeated_attempts']:.0%} of all attempts are repeats. "
                    f"{figures['unchecked_wrong']:.0%} of responses end on a wrong, unchecked answer."
                )
                yield card(f"{model} on {data}", f"{table(rows)}<p>{escape(more)}</p>", verdict(figures))


def token_charts(data: str, models: Mapping[str, Row]) -> list[str]:
    """A search is one point. A greedy evaluation has no pass@k, whatever it stored."""
    budget, pass_at = {}, {}
    for name, figures in models.items():
        made, by_limit = figures["settings"], figures.get("accuracy_by_budget", {})
        if "method" in made:
            by_limit = {figures["mean_tokens"]: figures["accuracy"]}
        budget[name] = [Point(float(limit), accuracy) for limit, accuracy in by_limit.items()]
        sampled = len(figures["pass_at"]) > 1 and (made.get("temperature") != 0 or made.get("responses"))
        pass_at[name] = [Point(int(k), share) for k, share in figures["pass_at"].items() if sampled]
    return [
        chart(f"Accuracy against tokens: {data}", budget, "token limit", "accuracy", percent=True, log=True),
        chart(f"pass@k: {data}", pass_at, "k samples", "solved by one of k", percent=True, log=True),
    ]


def sections(results: Results) -> Iterator[Section]:
    note = (
        "An attempt is an answer that a reflection follows. It is rejected if the model then explores, and "
        "otherwise kept. A model that checks by chance rejects right attempts as often as wrong ones."
    )
    yield "Are the checks real?", note, grid(check_cards(results), "answers")
    note = (
        "A line is a model's accuracy with its responses cut off at each token limit. An outside search is "
        "a diamond, at the mean number of tokens that it generated. pass@k needs several samples a problem."
    )
    panels = (panel for data, models in results.items() for panel in token_charts(data, models))
    yield "What the tokens buy", note, grid(panels)


def check_curves(log: Sequence[Row]) -> str:
    """Does RL improve the first attempt, or the check?"""
    rows = [row | rejected_shares({k.removeprefix("checks_"): n for k, n in row.items()}) for row in log]
    lines = {"first_attempt_accuracy": "first is right", "wrong": "wrong rejected", "right": "right rejected"}
    return curves("PPO's attempts and checks", rows, lines, "share", percent=True, most=20)


def orm_chart(folder: Path) -> str:
    """How the kept checkpoint of a reward run scores held-out responses."""
    stored = read_json(folder / "model" / ranking.FILE) or read_json(folder / "best" / ranking.FILE)
    scores = {kind: stored[kind] for kind in ("right", "wrong") if stored.get(kind)}
    edges = np.histogram_bin_edges([score for some in scores.values() for score in some], bins=16)
    series = {
        kind: list(map(Point, (edges[:-1] + edges[1:]) / 2, np.histogram(some, edges)[0] / len(some)))
        for kind, some in scores.items()
    }
    return chart("The ORM's held-out scores", series, "standardised score", "share of answers", percent=True)

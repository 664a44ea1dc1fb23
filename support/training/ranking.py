"""Does a scorer rank right responses above wrong ones more often than chance would?

Its win rate on a problem is the share of right-and-wrong pairs that it orders rightly, with a tie counting
half. Chance gives 0.5. Problems are independent and a problem's pairs are not, so the errors count problems.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from support.errors import UserError
from support.metrics import mean, say, wilson_interval
from support.models import hub
from support.outputs import atomic
from support.training import checkpoint_files, ranks

Scored = list[tuple[np.ndarray, np.ndarray]]  # for each problem, its responses' scores, and which are right
FILE = "held_out_scores.json"  # in a scorer's folder
USEFUL = 0.65  # a win rate that is surely below this, and not surely above 0.5, is taken for chance
UNTRAINED = 0.01  # raw scores that spread less have hardly left 0, where they start


def constants(found: Scored) -> tuple[float, float]:
    """The mean and the standard deviation that standardise these scores."""
    every = np.concatenate([scores for scores, _ in found])
    return float(every.mean()), float(every.std()) or 1.0


def faults(found: Scored, trained_wins: float, trained: int) -> dict[str, str]:
    """What is wrong, if the held-out problems show no skill. A few may show neither that nor its lack.

    The scorer lately won `trained_wins` of the pairs from `trained` training problems, which flatters it.
    """
    gains = np.array([np.sign(scores[right, None] - scores[~right]).mean() / 2 for scores, right in found])
    # Two standard errors, if each gain's sign is a coin's. One more problem keeps that above 0.
    rate, error = 0.5 + gains.mean(), 2 * np.sqrt(np.square(gains).sum() + 0.25) / len(gains)
    seen = f"it orders {rate:.0%} of the pairs of {len(found)} held-out problems rightly"
    if rate - error > 0.5:
        return {}
    if len(found) >= 20 and rate + error < USEFUL:
        return {"by_chance": f"ranks by chance: {seen}"}
    if trained >= 100 and trained_wins < wilson_interval(0.5, trained)[1]:
        return {"by_chance": f"ranks by chance: {seen}, and {trained_wins:.0%} of those that it trains on"}
    if (spread := np.concatenate([scores for scores, _ in found]).std()) < UNTRAINED:
        return {"untrained": f"has learnt nothing: {seen}, and its scores spread by only {spread:.1g}"}
    return {}


def write(folder: Path, found: Scored, log: Sequence[dict[str, float]], pairs: int, problems: int) -> None:
    """Keep the standardised scores and any fault. Each step of `log` took `pairs` pairs from `problems`."""
    (centre, std), late = constants(found), log[len(log) // 2 :]
    scores, right = (np.concatenate(part) for part in zip(*found, strict=True))
    shown = ((scores - centre) / std).round(3)
    kept = {"right": shown[right].tolist(), "wrong": shown[~right].tolist()}
    wrong = faults(found, mean(row["pair_accuracy"] for row in late), min(problems, pairs * len(late)))
    ranks.on_first(lambda: atomic.write_json(folder / FILE, kept | wrong))
    for fault in wrong.values():
        say(f"the model in {folder} {fault}")


def check(name: str, strict: bool = False) -> None:
    """Refuse a scorer that would put noise into a reward. An untrained one passes unless `strict`."""
    folder = hub.model_folder(name, weights=False)
    if checkpoint_files.find(folder):
        advice = "finish its run, or name the run's best/"
        raise UserError(f"--orm {name} is a checkpoint, whose scores are not standardised; {advice}")
    found = hub.read_json(folder / FILE, required=False)
    if fault := found.get("by_chance") or (strict and found.get("untrained")):
        advice = "train it longer, on more problems or at a higher rate, or set --orm-weight 0"
        raise UserError(f"--orm {name} {fault}; {advice}")

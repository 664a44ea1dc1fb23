"""What became of the trajectories that synthesis began: each is kept, or dropped for one reason.

An outcome is one problem's `rows`, `attempts` and `dropped`, with its counts of right and wrong `samples`.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from support.errors import UserError
from support.metrics import say, table
from support.outputs import atomic
from support.training import ranks

Outcome = dict[str, Any]


def thin_first_successes(outcomes: Sequence[Outcome], kind: str, seed: int) -> None:
    """Drop rows of type `kind`, right at once, until they are as common as right samples.

    Chains that never end right are lost, and all of those begin wrong. Without this, a model would learn
    to trust its first attempt too much.
    """
    right, wrong = np.sum([outcome["samples"] for outcome in outcomes], axis=0)
    lucky = [(outcome, row) for outcome in outcomes for row in outcome["rows"] if row["type"] == kind]
    retried = sum(len(outcome["rows"]) for outcome in outcomes) - len(lucky)
    keep = int(np.ceil(retried * right / wrong)) if retried else len(lucky)
    for index in np.random.default_rng(seed).permutation(len(lucky))[keep:]:
        outcome, row = lucky[index]
        outcome["rows"].remove(row)
        outcome["dropped"] = Counter(outcome["dropped"]) + Counter(["too many were right at once"])


def require_mixed(outcomes: Sequence[Outcome]) -> None:
    """A retry needs a problem with both a right and a wrong sample."""
    right, wrong = np.sum([outcome["samples"] for outcome in outcomes], axis=0)
    if (mixed := sum(all(outcome["samples"]) for outcome in outcomes)) < min(100, len(outcomes) / 10):
        advice = "harder problems" if right > wrong else "easier problems, or a generator warmed up by sft.py"
        raise UserError(
            f"only {mixed} of {len(outcomes)} problems have both a right and a wrong sample ({right} samples "
            f"are right and {wrong} wrong): with another --out, use more --samples, a higher --temperature, "
            f"{advice}, and check --max-new-tokens and --stop"
        )


def report(outcomes: Sequence[Outcome], types: Sequence[str], path: Path) -> Counter[str]:
    """Print how many trajectories were kept and dropped, and write that to `path`. Returns the kept."""
    kept = Counter(row["type"] for outcome in outcomes for row in outcome["rows"])
    having = Counter(kind for outcome in outcomes for kind in {row["type"] for row in outcome["rows"]})
    dropped: Counter[str] = sum((Counter(outcome["dropped"]) for outcome in outcomes), Counter())
    summary = {"problems": len(outcomes), "attempts": sum(outcome["attempts"] for outcome in outcomes)}
    counts = {"kept": {kind: kept[kind] for kind in types}, "dropped": dropped}
    ranks.on_first(lambda: atomic.write_json(path, summary | counts))
    shares = {kind: f"{having[kind] / len(outcomes):.0%}" for kind in types}
    say(table([{"type": kind, "kept": str(kept[kind]), "of problems": shares[kind]} for kind in types]))
    for reason, count in dropped.most_common():
        say(f"dropped {count}: {reason}")
    return kept

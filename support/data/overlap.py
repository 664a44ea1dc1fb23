"""Notice when a model is evaluated on problems that it was trained on.

A run keeps a hash of each problem that it, or a run that it started from, trained on. So the check
needs neither the training files nor their paths.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from support.data.problems import Problem, text_key
from support.metrics import say
from support.outputs import atomic
from support.training import checkpoint_files, ranks

FILE = "trained_on.txt"
_Models = str | Sequence[str]
_Text = Callable[[Problem], str] | None  # takes a problem's text out of a row that holds a whole prompt


def digest(text: str) -> str:
    return hashlib.blake2b(text_key(text).encode(errors="replace"), digest_size=8).hexdigest()


def trained_on(model: str) -> set[str]:
    """The hashes kept for a run, or for a model or a checkpoint inside one. Other models have none."""
    path = Path(os.path.expanduser(model)).absolute()
    for folder in (path, *path.parents[: 2 if path.parent.name in ("snapshots", "checkpoint") else 1]):
        if model and (folder / FILE).is_file():
            return set((folder / FILE).read_text().split())
    return set()


def record(
    run: Path, models: _Models, texts: Iterable[str], validation: Sequence[Problem] = (), text: _Text = None
) -> None:
    """Keep what a run and its `models` trained on, and warn if it validates on that. All ranks call this."""

    def write() -> None:
        earlier = map(trained_on, [models] if isinstance(models, str) else models)
        hashes = set(map(digest, texts)).union(*earlier)
        if checkpoint_files.saved_steps(run):  # what it started from may be gone by now
            hashes |= trained_on(str(run))
        atomic.write_text(run / FILE, (f"{entry}\n" for entry in sorted(hashes)))
        warn("--eval-data", validation, hashes, text)

    ranks.on_first(write)


def warn(name: str, problems: Sequence[Problem], seen: set[str], text: _Text = None) -> int:
    """How many of the problems were seen in training."""
    found = [row for row in problems if row.problem and digest(text(row) if text else row.problem) in seen]
    if found:
        share = f"{len(found)} of the {len(problems)} problems of {name}"
        say(f"warning: {share} also occur in the training data; the first is {found[0].where}")
    return len(found)

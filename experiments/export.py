"""Write an unfinished run, or one of its checkpoints, as a Hugging Face folder.

    python -m experiments.export --model runs/ppo/checkpoint/step-40 --out models/step-40

It runs on a CPU, whatever wrote the checkpoint, and holds the model in memory once.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

import coat
import model
from support import cli
from support.data import overlap
from support.errors import UserError
from support.metrics import say
from support.models import hub
from support.outputs import atomic, runs
from support.settings import require
from support.training import ranking


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str = ""  # a run, which gives its newest weights, or one of its checkpoint/step-N
    out: str = ""  # a new folder
    precision: Literal["fp32", "bf16"] = "fp32"  # of the weights written


def export(settings: Settings) -> None:
    require(settings, "model", "out")
    out = Path(settings.out).resolve()
    dtype = torch.float32 if settings.precision == "fp32" else torch.bfloat16
    runs.refuse_reserved(out)
    for path in (out, atomic.beside(out, ".tmp")):
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UserError(f"{path} exists; nothing was overwritten; choose another --out")
    folder = hub.model_folder(settings.model)
    head: model.Head = "scalar" if "score.weight" in hub.tensor_files(folder) else "language"
    if head == "scalar" and hub.checkpoint_of(str(folder)):
        raise UserError(f"{settings.model} has scores that are not yet standardised; use its run's best/")
    net = model.load(folder, head=head, dtype=dtype, frozen=True)
    model.save(net, coat.load_tokenizer(folder), out, dtype)
    for record in folder.glob(ranking.FILE):  # how well a reward model ranks
        shutil.copy(record, out)
    if seen := overlap.trained_on(settings.model):
        atomic.write_text(out / overlap.FILE, (f"{entry}\n" for entry in sorted(seen)))
    say(f"wrote {settings.out}")


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(export, Settings, "export", argv)


if __name__ == "__main__":
    main()

"""Hold `ppo.py --plan` against the GPU memory that two steps of PPO reserve, at a real model's shape.

    python -m benchmarks.memory --shape 1.5B --lora-rank 16 --max-new-tokens 1024 --rollout-size 64

It takes ppo.py's flags, and fails unless the plan is at or above the reserved peak by at most 15%.
The policy and the ORM are sparse files of zeros, and every response runs to the limit. With no GPU,
run it on the stand-in for one, as docs/scale.md shows.
"""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import model
import ppo
from benchmarks import shapes
from experiments import plan
from support import cli
from support.errors import RunError, UserError
from support.metrics import say
from support.models import hub
from support.training import optimize, ranks

MOST = 1.15  # the plan over the reserved peak


@dataclass(frozen=True, kw_only=True)
class Settings(ppo.Settings):
    shape: shapes.Shape = "0.5B"  # of Qwen2.5, in place of --model and --orm
    prompt_tokens: int = 256  # of every problem, in place of --data


def write_zeros(folder: Path, config: dict[str, Any], head: model.Head) -> None:
    """A model whose safetensors file is a header and then a hole, which takes no disk and reads as zeros."""
    blank, _ = shapes.write_config(folder, config, head)
    entries, size = {}, 0
    for name, weight in blank.named_parameters():
        start, size = size, size + 2 * weight.numel()
        entries[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [start, size]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / hub.SINGLE).open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)


def write_inputs(settings: Settings) -> None:
    write_zeros(Path(settings.model), shapes.SHAPES[settings.shape], "language")
    write_zeros(Path(settings.orm), shapes.SHAPES[settings.shape], "scalar")
    shapes.write_problems(Path(*settings.data), settings.rollout_size, *[settings.prompt_tokens] * 2)


def run(settings: Settings) -> None:
    device, dtype = ranks.start(settings)
    if device.type != "cuda":
        raise UserError("this needs a GPU, or the stand-in for one; see --help")
    with tempfile.TemporaryDirectory() as scratch:
        at = ranks.gather(scratch)[0]
        settings = replace(settings, model=f"{at}/policy", orm=f"{at}/orm", data=(f"{at}/p.jsonl",), out=at)
        ranks.on_first(lambda: write_inputs(settings))
        tokenizer, starts, _ = ppo.prepare(settings)
        tokenizer.stop_ids = []
        models = ppo.load_models(tokenizer, device, dtype, settings)
        running = optimize.with_slots(settings, models.trained, dtype, settings.prompt_tokens)  # as in ppo.py
        for step in (1, 2):  # the second rollout is the first to find Adam's state in place
            episodes, _ = ppo.iterate(models, tokenizer, starts, step, 2, running)
        planned = max(sum(parts.values()) for parts in plan.memory(plan.describe(settings)).values())
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    say(
        f"{settings.shape} in {dtype}, responses of {min(len(e.response) for e in episodes)} tokens: "
        f"{allocated / 1e9:.2f} GB allocated, {reserved / 1e9:.2f} reserved, {planned / 1e9:.2f} planned "
        f"({planned / reserved - 1:+.1%}), of {torch.cuda.mem_get_info()[1] / 1e9:.0f}"
    )
    if not reserved <= planned <= MOST * reserved:
        raise RunError(f"the plan must be from 1 to {MOST} times the reserved peak")


if __name__ == "__main__":
    cli.run(run, Settings, "memory", None, table="ppo")

"""Hold `ppo.py --plan` against the GPU memory that two steps of PPO reserve, at a real model's shape.

    python -m benchmarks.memory --shape 1.5B --lora-rank 16 --max-new-tokens 1024 --rollout-size 64

It takes ppo.py's flags, and fails unless the plan is at or above the reserved peak by at most 15%.
The policy and the ORM are sparse files of zeros, and every response runs to the limit. With no GPU,
run it on the stand-in for one, as docs/scale.md shows.
"""

import json
import tempfile
from collections.abc import Sequence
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
from support.outputs import atomic
from support.training import ranks

MOST = 1.15  # the plan over the reserved peak
TOKENS = 151668  # Qwen2.5's, with the action tokens


@dataclass(frozen=True, kw_only=True)
class Settings(ppo.Settings):
    shape: shapes.Shape = "0.5B"  # of Qwen2.5, in place of --model and --orm
    prompt_tokens: int = 256  # of every problem, in place of --data


def write_zeros(folder: Path, config: dict[str, Any], head: model.Head) -> None:
    """A model whose safetensors file is a header and then a hole, which takes no disk and reads as zeros."""
    with torch.device("meta"):
        blank = model.Transformer(model.read_architecture(config, str(folder)), head)
    entries, size = {}, 0
    for name, weight in blank.named_parameters():
        start, size = size, size + 2 * weight.numel()
        entries[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [start, size]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    folder.mkdir()
    with (folder / hub.SINGLE).open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    token_ids = shapes.make_tokenizer(TOKENS).save(folder)
    atomic.write_json(folder / "config.json", model.export_config(blank, torch.bfloat16) | token_ids)


def with_inputs(settings: Settings, folder: Path) -> Settings:
    def write() -> None:
        write_zeros(folder / "policy", shapes.SHAPES[settings.shape], "language")
        write_zeros(folder / "orm", shapes.SHAPES[settings.shape], "scalar")
        shapes.write_problems(folder / "problems.jsonl", settings.rollout_size, *[settings.prompt_tokens] * 2)

    ranks.on_first(write)
    policy, orm, data = (str(folder / name) for name in ("policy", "orm", "problems.jsonl"))
    return replace(settings, model=policy, orm=orm, data=(data,), out=str(folder))


def run(settings: Settings) -> None:
    device, dtype = ranks.start(settings)
    if device.type != "cuda":
        raise UserError("this needs a GPU, or the stand-in for one; see --help")
    with tempfile.TemporaryDirectory() as scratch:
        settings = with_inputs(settings, Path(ranks.gather(scratch)[0]))
        tokenizer, starts, _ = ppo.prepare(settings)
        tokenizer.stop_ids = []
        models = ppo.load_models(tokenizer, device, dtype, settings)
        for step in (1, 2):  # the second rollout is the first to find Adam's state in place
            episodes, _ = ppo.iterate(models, tokenizer, starts, step, 2, settings)
        planned = max(sum(parts.values()) for parts in plan.memory(plan.describe(settings)).values())
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    say(
        f"{settings.shape} in {dtype}, responses of {min(len(e.response) for e in episodes)} tokens: "
        f"{allocated / 1e9:.2f} GB allocated, {reserved / 1e9:.2f} reserved, {planned / 1e9:.2f} planned "
        f"({planned / reserved - 1:+.1%}), of {torch.cuda.mem_get_info()[1] / 1e9:.0f}"
    )
    if not reserved <= planned <= MOST * reserved:
        raise RunError(f"the plan must be from 1 to {MOST} times the reserved peak")


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(run, Settings, "memory", argv, table="ppo")


if __name__ == "__main__":
    main()

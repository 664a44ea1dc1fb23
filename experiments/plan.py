"""The memory that each rank of PPO needs in each phase, and the disk, from config.json alone.

    python -m experiments.plan --model M --plan-ranks 8 --plan-gb 80   # or ppo.py --plan, with PPO's flags

It assumes the longest prompt and response, and that every model has the policy's shape. See docs/scale.md.
"""

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

import coat
import model
import rae
from ppo import Settings
from support import cli
from support.fast import head, slots
from support.metrics import table
from support.models import hub
from support.models.weights import parameters
from support.settings import require, to_flags
from support.training.ranks import compute_dtype, shards

GB = 1e9
CPU_OVERHEAD = 0.8 * GB  # the libraries' own memory, outside torch's allocator
NODE = 8  # the GPUs in a node, if the plan is not launched on one
HOST_OVERHEAD = 4.0 * GB  # of a rank on CUDA: Python, torch and the CUDA libraries


@dataclass(frozen=True)
class Job:
    arch: model.Architecture
    settings: Settings
    ranks: int
    device: str
    prompt: int  # tokens in the longest prompt
    sizes: tuple[int, int, int]  # from count_parameters
    data: int = 0  # bytes that the start states take in memory
    card: float = 80 * GB  # the memory of a rank

    @property
    def shards(self) -> int:  # the ranks that share one copy of each model
        node = int(os.environ.get("LOCAL_WORLD_SIZE", NODE))
        return shards(self.ranks, self.settings.shard_ranks or (0 if self.ranks % node else node))


def count_parameters(arch: model.Architecture) -> tuple[int, int, int]:
    """Of the policy, of a model with a scalar head, and of one block."""
    with torch.device("meta"):
        rest, block = model.Transformer(replace(arch, layers=0)), parameters(model.Block(arch))
    blocks = arch.layers * block
    return parameters(rest) + blocks, parameters(rest.model) + blocks + arch.width, block


def compute_bytes(job: Job) -> int:
    return compute_dtype(job.settings.precision, job.device == "cuda").itemsize


def _trained(job: Job, count: int) -> tuple[int, int]:
    """Bytes of a model's gradients, and of its weights with Adam's two moments. What learns is in fp32."""
    arch, rank = job.arch, job.settings.lora_rank
    sides = 7 * arch.width + 2 * (arch.heads + arch.kv_heads) * arch.head_width + 3 * arch.mlp_width
    learnt, frozen = (rank * arch.layers * sides, count) if rank else (count, 0)
    return 4 * learnt, 12 * learnt + compute_bytes(job) * frozen


def weights(job: Job) -> dict[str, float]:
    """The bytes that a rank holds in every phase."""
    settings, size, (policy, scalar, _) = job.settings, compute_bytes(job), job.sizes
    gae, shares = settings.advantage == "gae", settings.lora_rank and not settings.start_from
    own_orm = settings.orm and settings.orm_weight and not (shares and gae and not settings.value_model)
    return {  # as in `ppo.load_models`
        "policy and Adam": _trained(job, policy)[1] / job.shards,
        "value model and Adam": _trained(job, scalar)[1] / job.shards if gae else 0,
        "ORM": size * scalar / job.shards if own_orm else 0,
        "reference": size * policy / job.shards if settings.kl_coef and not shares else 0,
    }


def slots_of(job: Job) -> int:
    """--slots, or those that the run will choose."""
    settings, size = job.settings, compute_bytes(job)
    held = sum(weights(job).values()) + size * job.sizes[0]
    return settings.slots or slots.fitting(job.arch, settings, size, job.prompt, held, job.card, job.ranks)


def memory(job: Job) -> dict[str, dict[str, float]]:
    """{phase: {part: bytes on one rank}}"""
    arch, settings, size, cuda = job.arch, job.settings, compute_bytes(job), job.device == "cuda"
    (policy, _, block), lora, gae = job.sizes, settings.lora_rank > 0, settings.advantage == "gae"
    tables, length = policy - arch.layers * block, min(job.prompt + settings.max_new_tokens, arch.context)
    always, used = weights(job), min(slots_of(job), -(-settings.rollout_size // job.ranks) * settings.samples)
    copy = size * (policy + (tables if arch.tied and not cuda else 0))  # a CPU packs the head
    rollout = always | {"sampler's copy": copy} | slots.needs(arch, settings, size, job.prompt, used, cuda)

    rows = math.ceil(min(settings.minibatch_size, settings.rollout_size * settings.samples) / job.ranks)
    rows = min(rows, max(1, settings.micro_tokens // length))
    # What a block keeps of each token for the backward pass: its norms, attention and MLP.
    kept = 6 * arch.width + (3 * arch.heads + 2 * arch.kv_heads) * arch.head_width + 4 * arch.mlp_width
    recompute = cuda if settings.recompute is None else settings.recompute
    per_token = arch.layers * arch.width + 1.35 * kept if recompute else arch.layers * kept
    # FSDP gathers the tables and two blocks. Without LoRA they have gradients, and those again in fp32.
    sharded = job.ranks > 1 or (cuda and size == 2 and not lora)
    gathered = (size if lora else 2 * size + 4) * (tables + 2 * block)
    update = always | {
        "gradients": _trained(job, policy)[0] / job.shards,  # one model's at a time
        "gathered weights": gathered if sharded else 0 if lora else 2 * size * tables,
        "activations": size * rows * length * per_token,
        "logits": min(12 * rows * (length - job.prompt) * arch.rows, 2 * head.CHUNK_BYTES),
    }
    # torch keeps freed GPU memory. Each sharded model has its own streams, which cannot reuse another's.
    idle = update["gradients"] + gathered if sharded and gae else 0
    for parts, more in ((rollout, 0), (update, idle)):
        parts["allocator's reserve"] = 0.2 * GB + 0.04 * sum(parts.values()) + more if cuda else 0
        parts["overhead"] = slots.overhead(job.ranks) if cuda else CPU_OVERHEAD
    return {"rollout": rollout, "update": update}


def too_large(job: Job) -> list[str]:
    return [phase for phase, parts in memory(job).items() if sum(parts.values()) > job.card]


def lowered(job: Job) -> Job:
    """Lower the setting that sizes each phase until that phase fits, or as far as it goes."""
    for phase, name in (("update", "micro_tokens"), ("rollout", "slots")):
        while phase in too_large(job) and (value := getattr(job.settings, name)) > 1:
            job = replace(job, settings=replace(job.settings, **{name: value * 3 // 4}))
    return job


def remedy(job: Job) -> str:
    """The least change that fits: memory settings, then LoRA, then no value model, then more ranks."""
    old, lora = job.settings, {"lora_rank": job.settings.lora_rank or 16}
    group = {} if old.value_model else {"advantage": "group", "samples": max(2, old.samples)}
    methods: list[dict[str, Any]] = [{}, lora, group, lora | group]
    for doublings, method, recompute in itertools.product(range(8), methods, (old.recompute, True)):
        wider = job.shards << doublings  # more ranks save memory only if they share one copy
        shard_ranks = wider if doublings and (old.shard_ranks or wider > NODE) else old.shard_ranks
        settings = replace(old, recompute=recompute, shard_ranks=shard_ranks, **method)
        trial = lowered(replace(job, ranks=max(job.ranks, wider), settings=settings))
        if not too_large(trial):
            new = {name: value for name, value in vars(trial.settings).items() if value != getattr(old, name)}
            advice = {
                f"use {trial.ranks} ranks": trial.ranks > job.ranks,
                f"set {' '.join(to_flags(new))}": new,
            }
            return " and ".join(words for words, needed in advice.items() if needed)
    return "no setting is enough: use a larger device, or a smaller model"


def host_memory(job: Job) -> str:
    """Each rank holds the data, the whole rollout, and copies of the embedding table as it loads that."""
    tokens = job.settings.rollout_size * job.settings.samples * (job.prompt + job.settings.max_new_tokens)
    each = HOST_OVERHEAD + job.data + 100 * tokens + 8 * job.arch.rows * job.arch.width
    writing = 2 * min(hub.SHARD_BYTES, compute_bytes(job) * job.sizes[0])  # a model's file, and its bytes
    return (
        f"host memory: {each / GB:.1f} GB a rank{'' if job.data else ', besides --data'}, and "
        f"{writing / GB:.1f} GB more on rank 0: {(job.ranks * each + writing) / GB:.0f} GB in all."
    )


def disk(job: Job) -> str:
    sizes, most = job.sizes[: 2 if job.settings.advantage == "gae" else 1], job.settings.keep_checkpoints + 1
    one, size = sum(_trained(job, count)[1] for count in sizes) / GB, compute_bytes(job) / GB
    return (
        f"disk: a checkpoint is {one:.1f} GB, and {most} exist during a save: {most * one:.1f} GB. The final "
        f"models add {size * sum(sizes):.1f} GB; best/ and each snapshot, {size * sizes[0]:.1f} GB."
    )


def describe(settings: Settings) -> Job:
    require(settings, "model")
    arch = model.architecture(settings.model)
    prompt, data = min(settings.max_prompt_tokens, arch.context - 1), 0
    if settings.data:
        tokenizer = coat.stage_tokenizer(settings, add_actions=True)
        starts = rae.read_starts(tokenizer, settings, prompt)
        prompt = max(start.length for start in starts)
        # Python's objects, and the text and ids in them
        data = sum(750 + len(repr(start.problem)) + 4 * len(start.prefix) for start in starts)
    ranks = settings.plan_ranks or int(os.environ.get("WORLD_SIZE", "1"))
    device = "cuda" if settings.on_cuda() else "cpu"
    card = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / ranks
    if device == "cuda":
        card = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else Job.card
    return Job(
        arch, settings, ranks, device, prompt, count_parameters(arch), data, settings.plan_gb * GB or card
    )


def show(settings: Settings) -> None:
    job = describe(settings)
    phases = {phase: parts | {"total": sum(parts.values())} for phase, parts in memory(job).items()}
    rows = [
        {"GB a rank": name} | {phase: f"{parts.get(name, 0) / GB:.2f}" for phase, parts in phases.items()}
        for name in dict.fromkeys(name for parts in phases.values() for name in parts if parts[name])
    ]
    title = f"An estimate for --plan-ranks {job.ranks} --device {job.device} --slots {slots_of(job)}"
    lines = [title, table(rows), disk(job), *([host_memory(job)] if job.device == "cuda" else [])]
    peak = max(parts["total"] for parts in phases.values())
    lines.append(f"peak: {peak / GB:.2f} GB of {job.card / GB:.1f} GB")
    if over := too_large(job):
        lines.append(f"it does not fit in the {' or the '.join(over)}: {remedy(job)}")
    if os.environ.get("RANK", "0") == "0":
        print("\n".join(lines))


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(show, Settings, "ppo", argv)


if __name__ == "__main__":
    main()

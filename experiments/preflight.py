"""Check a node in minutes, before it spends days on PPO. It takes the flags of the real run.

    torchrun --nproc_per_node=8 -m experiments.preflight --model M --orm R --data F --out runs/ppo

It tries the collectives, each fast path against its plain version, one real step, the sampler's
log-probability gap, the worst batch that the settings allow, and a save and a resume. It writes
only to a scratch folder beside --out, which it removes.

Memory and collectives depend only on shapes, so it can run before any training: give the base model
as both --model and --orm, and it gets a new scalar head in the ORM's place.
"""

import dataclasses
import math
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import coat
import decoder
import ppo
import sample
from rollout import MAX_GAP, Episode
from support import cli, metrics, signals
from support.errors import RunError
from support.fast import fallback
from support.metrics import say
from support.settings import require
from support.training import batches, checkpoint, optimize, ranks
from support.training.batches import Example

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.05}  # of rounding, as a share of a gradient's norm
Finding = tuple[bool, str]  # whether a check passed, and what it measured
Settings = ppo.Settings


def collectives(device: torch.device) -> Finding:
    """The two that FSDP makes, on known values."""
    count, size = ranks.count(), 1 << 22
    if count == 1:
        return True, "one rank, so there are none"
    mine = torch.full((size,), ranks.rank() + 1.0, device=device)
    everyone, timings = mine.new_empty(count * size), dict[str, float]()
    for _ in range(2):  # the first round opens the connections
        with metrics.timed(timings, "gather"):
            dist.all_gather(list(everyone.chunk(count)), mine)
    right = everyone[::size].tolist() == list(range(1, count + 1))
    dist.reduce_scatter(mine, list(everyone.chunk(count)))
    right &= bool((mine == count * (ranks.rank() + 1)).all())
    speed = everyone.nbytes / 1e9 / max(timings["seconds_gather"], 1e-3)
    return right, f"{count} ranks gather at {speed:.1f} GB/s"


def batching(models: ppo.Models, episodes: Sequence[Episode], settings: ppo.Settings) -> Finding:
    """Packed rows with logits in chunks, against each row alone with all of its logits."""
    policy, chosen = models.policy, episodes[: 4 * ranks.count()]
    fast = ppo.logprobs_under(policy, chosen, settings)

    def alone(batch: batches.MicroBatch) -> torch.Tensor:
        logits = policy.logits(batch.ids)[:, :-1, : policy.arch.tokens][batch.is_response[:, 1:]]
        logprobs = (logits.float() / settings.temperature).log_softmax(dim=-1)
        return logprobs.gather(1, batch.ids[batch.is_response][:, None])[:, 0]

    plain = batches.per_example(alone, chosen, 1, policy.device)
    gap = (torch.cat(fast) - torch.cat(plain)).abs().mean().item()
    return gap <= MAX_GAP[models.dtype], f"log-probabilities differ by {gap:.1e}"


def recomputation(models: ppo.Models, episodes: Sequence[Episode], settings: ppo.Settings) -> Finding:
    """The gradient with and without recomputed activations, on rows short enough to fit without."""
    policy, norms = models.policy, []
    was, examples = policy.model.recompute, [Example(e.prompt[-16:], e.response[:16]) for e in episodes[:8]]
    for recompute in (True, False):
        policy.model.recompute = recompute
        for batch in batches.micro_batches(examples, settings.micro_tokens, policy.device):
            policy.logprobs(batch.ids, batch.is_response)[0].sum().backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in policy.parameters() if p.grad is not None])
        norms.append(ranks.whole(norm, torch.float32).item())
        policy.zero_grad()
    policy.model.recompute = was
    redone, kept = norms
    return abs(redone - kept) <= TOLERANCE[models.dtype] * kept, f"gradient norms {redone:.5g} and {kept:.5g}"


def worst_case(
    models: ppo.Models, tokenizer: coat.Tokenizer, like: Episode, longest: int, settings: ppo.Settings
) -> Finding:
    """Every slot at full length, then an update on rows of full length that share nothing."""
    rng, arch = np.random.default_rng(settings.seed), models.policy.arch
    length = min(longest + settings.max_new_tokens, arch.context)
    slots = min(settings.slots, -(-settings.rollout_size // ranks.count()) * settings.samples)
    nearly_full = dataclasses.replace(settings, samples=slots, max_new_tokens=2)
    prompt = rng.integers(tokenizer.size, size=max(1, length - 2)).tolist()
    sample.generate(decoder.from_policy(models.policy, models.dtype), [prompt], [(0,)], [], nearly_full)

    rows = min(settings.minibatch_size, 2 * ranks.count() * max(1, settings.micro_tokens // length))
    episodes = [
        Episode(ids[:longest], ids[longest:], like.graded, 0, torch.zeros(length - longest))
        for ids in rng.integers(tokenizer.size, size=(rows, length)).tolist()
    ]
    ppo.assign_rewards(episodes, models.orm, tokenizer.eos_id, settings)
    for episode in episodes:  # unequal rewards, so that none is skipped
        episode.reward_parts["rule"] = rng.random()
    ppo.assign_advantages(episodes, models, settings)
    ppo.update(episodes, models, 1, 1, settings)
    return True, f"{length} tokens a row; peak memory {metrics.peak_memory_gb(models.policy.device):.1f} GB"


def save_and_resume(models: ppo.Models, scratch: Path, keep: int, timings: dict[str, float]) -> Finding:
    def tensors() -> list[torch.Tensor]:
        """This rank's part of every weight and of the optimisers' state."""
        states = [item for _, optimizer in models.trained.values() for item in optimizer.state.items()]
        every = [tensor.detach() for weight, state in states for tensor in (weight, *state.values())]
        return list(map(ranks.local, every))

    def fingerprint() -> list[int]:
        return sorted(int(tensor.reshape(-1).view(torch.int32).sum()) for tensor in tensors())

    before = fingerprint()
    with metrics.timed(timings, "save"):
        checkpoint.save(scratch, 1, models.trained, describe=lambda _: None)
    for tensor in tensors():
        tensor.zero_()
    checkpoint.restore(scratch, models.trained)
    size = sum(path.stat().st_size for path in scratch.rglob("*.distcp")) / 1e9
    needed, free = size * (keep + 1), shutil.disk_usage(scratch).free / 1e9 + size
    found = f"{size:.1f} GB in {timings['seconds_save']:.0f} s; needs {needed:.1f} of {free:.0f} GB free"
    return fingerprint() == before and needed <= free, found


def warn_of_short_grace(needed: float) -> None:
    if ranks.count() > 1 and needed > (grace := float(os.environ.get(signals.GRACE, "30"))):
        remedy = f"set {signals.GRACE}={math.ceil(3 * needed)}"
        say(f"torchrun waits {grace:.0f} s after SIGTERM, too few for a step and a save: {remedy}")


def run(settings: ppo.Settings) -> None:
    require(settings, "model", "data", "out")
    began, failed = time.monotonic(), []
    device, dtype = ranks.start(settings)
    tokenizer, starts, steps = ppo.prepare(settings)

    def report(name: str, finding: Finding) -> None:
        findings = ranks.gather(finding)
        passed, found = next((finding for finding in findings if not finding[0]), findings[0])
        say(f"{'ok    ' if passed else 'FAILED'} {name}: {found}")
        if not passed:
            failed.append(name)

    report("collectives", collectives(device))
    if failed:
        raise RunError("the collectives gave wrong values, so no other check would mean anything")
    models = ppo.load_models(tokenizer, device, dtype, settings)
    optimize.check_room(models.trained)
    settings = optimize.with_slots(settings, models.trained, dtype, longest := max(s.length for s in starts))
    episodes, log = ppo.iterate(models, tokenizer, starts, 1, steps, settings)
    phases = {name.removeprefix("seconds_"): log[name] for name in log if name.startswith("seconds_")}
    report("one step", (True, ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in phases.items())))
    gap = log["logprob_gap"]
    report("sampler against trainer", (gap <= MAX_GAP[dtype], f"log-probability gap {gap:.1e}"))
    faults = [f"{name} {fault}" for name, fault in fallback.OUTCOMES.items() if fault]
    report("fast paths", (not faults, "; ".join(faults) or ", ".join(fallback.OUTCOMES)))
    report("packing and chunking", batching(models, episodes, settings))
    report("recomputation", recomputation(models, episodes, settings))
    report("worst case", worst_case(models, tokenizer, episodes[0], longest, settings))
    out, timings = Path(settings.out).absolute(), dict[str, float]()
    ranks.on_first(lambda: out.parent.mkdir(parents=True, exist_ok=True))
    scratch = Path(ranks.on_first(lambda: tempfile.mkdtemp(prefix=f"{out.name}.preflight-", dir=out.parent)))
    try:
        report("save and resume", save_and_resume(models, scratch, settings.keep_checkpoints, timings))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)

    step = sum(phases.values())
    hours = (steps * step + math.ceil(steps / settings.save_every) * timings["seconds_save"]) / 3600
    say(f"the checks took {time.monotonic() - began:.0f} s")
    say(f"a step takes {step:.1f} s: {steps} steps take about {hours:.2f} hours, or more if responses grow")
    warn_of_short_grace(step + timings["seconds_save"])
    if failed:
        raise RunError(f"failed: {', '.join(failed)}")


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(run, ppo.Settings, "ppo", argv)


if __name__ == "__main__":
    main()

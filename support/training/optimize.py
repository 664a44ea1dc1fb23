"""The optimiser, the room that it needs on a GPU, its schedule, and one guarded step."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from support.errors import RunError, UserError
from support.fast import slots
from support.models.weights import parameters
from support.settings import Training
from support.training import ranks

Trained = dict[str, tuple[nn.Module, torch.optim.Optimizer]]  # the models that learn, by their roles


def adam(model: nn.Module) -> torch.optim.Optimizer:
    """Adam as the official code sets it. `apply_gradients` gives it each step's learning rate."""
    learnt = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.optim.AdamW(learnt, betas=(0.9, 0.95), weight_decay=0.0, fused=True)


def learnt_bytes(trained: Trained) -> list[int]:
    """Of each model, on this rank's GPU. Adam will hold twice as many."""
    weights = (optimizer.param_groups[0]["params"] for _, optimizer in trained.values())
    return [sum(ranks.local(w.detach()).nbytes for w in some if w.is_cuda) for some in weights]


def check_room(trained: Trained) -> None:
    """Before the first step, refuse if no size of batch could fit. One model at a time has gradients."""
    if any(sizes := learnt_bytes(trained)):
        needed = max(ranks.gather(torch.cuda.memory_allocated() + 2 * sum(sizes) + max(sizes))) / 1e9
        if needed > (total := torch.cuda.mem_get_info()[1] / 1e9):
            found = f"the weights, gradients and optimiser alone need {needed:.1f} of {total:.1f} GB"
            raise UserError(f"{found}: set --lora-rank, or shard over more GPUs, or use a smaller model")


def with_slots(settings: Any, trained: Trained, dtype: torch.dtype, longest_prompt: int) -> Any:
    """Before the first step, make --slots 0 as many as will fit beside Adam's state and the sampler."""
    policy, size = trained["policy"][0], dtype.itemsize
    coming = 2 * sum(learnt_bytes(trained)) + size * parameters(policy)
    chosen = settings.slots or slots.choose(policy.arch, settings, size, longest_prompt, coming)
    return replace(settings, slots=min(ranks.gather(chosen)))


def schedule(update: int, total: int, settings: Training) -> float:
    """The share of the peak learning rate at an update (from 1): a linear rise, then a cosine."""
    rise = math.ceil(settings.warmup * total)
    if update <= rise:
        return update / rise
    cosine = (1 + math.cos(math.pi * (update - rise - 1) / max(1, total - rise - 1))) / 2
    return settings.lr_floor + (1 - settings.lr_floor) * cosine


def apply_gradients(optimizer: torch.optim.Optimizer, lr: float, max_norm: float, loss: float) -> float:
    """Clip, step and release the gradients. Returns their norm over all ranks, before clipping."""
    (group,) = optimizer.param_groups
    total = nn.utils.clip_grad_norm_(group["params"], max_norm, foreach=True)
    norm = ranks.whole(total, torch.float32).item()
    if not (math.isfinite(loss) and math.isfinite(norm)):
        raise RunError(
            f"non-finite update (loss {loss:.3g}, gradient norm {norm:.3g}): it was not applied, "
            "and any earlier checkpoint is intact; if it recurs, lower the learning rate, with another --out"
        )
    group["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()
    return norm


def descend(
    optimizer: torch.optim.Optimizer, peak_lr: float, loss: float, update: int, total: int, settings: Training
) -> dict[str, float]:
    """Apply the gradients at that update's learning rate. Returns what to log."""
    lr = peak_lr * schedule(update, total, settings)
    return {"loss": loss, "lr": lr, "grad_norm": apply_gradients(optimizer, lr, settings.max_grad_norm, loss)}

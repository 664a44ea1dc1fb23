"""The optimiser, its schedule, and one guarded step."""

import math

import torch
from torch import nn

from support.errors import RunError
from support.settings import Training
from support.training import ranks


def adam(model: nn.Module) -> torch.optim.Optimizer:
    """Adam as the official code sets it. `apply_gradients` gives it each step's learning rate."""
    learnt = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.optim.AdamW(learnt, betas=(0.9, 0.95), weight_decay=0.0, fused=True)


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

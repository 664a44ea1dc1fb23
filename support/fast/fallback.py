"""Compare a fast computation with the plain one, on this device, and fall back if they differ."""

import sys
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

F = TypeVar("F")
OUTCOMES: dict[str, str] = {}  # each fast path checked so far -> its fault, or "" (for the preflight)


def choose(name: str, fast: F, plain: F, probe: Callable[[F], Tensor]) -> F:
    """`fast` if `probe` gives the same result with both; otherwise `plain`, with a warning."""
    expected = probe(plain)
    tolerance = 1e-4 if expected.dtype == torch.float32 else 5e-2
    try:
        error = ((probe(fast) - expected).abs().max() / expected.abs().max().clamp(min=1e-9)).item()
        fault = "" if error <= tolerance else f"differs from the plain one by {error:.2g}"
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AttributeError, TypeError) as raised:
        fault = f"failed ({str(raised).strip().partition(chr(10))[0]})"
    if fault and not OUTCOMES.get(name):  # from any rank, since devices can differ
        print(f"warning: the fast path for {name} {fault}; using the plain one", file=sys.stderr)
    OUTCOMES[name] = fault or OUTCOMES.get(name, "")
    return plain if fault else fast


def noise(*shape: int, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> Tensor:
    """Fixed random numbers for a probe, which leave torch's own generator alone."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(*shape, generator=generator).to(device, dtype)


def attends(name: str, kernel: Callable[..., Tensor], heads: tuple[int, int, int], like: Tensor) -> bool:
    """Is `kernel(q, keys, values, positions)` masked attention over a cache, for these H, K and E?"""
    H, K, E = heads
    q = 4 * noise(3, 1, H, E, device=like.device).to(like)  # sharp, so that a wrong key shows
    keys, values = noise(2, 4, K, 300, E, device=like.device).to(like)
    positions = torch.tensor([299, 0, 140], device=like.device)  # enough keys for a kernel to split them
    seen = torch.arange(300, device=like.device) <= positions.view(3, 1, 1, 1)
    plain = scaled_dot_product_attention(q.view(3, K, -1, E), keys[:3], values[:3], seen).reshape(3, 1, -1)
    return choose(name, True, False, lambda fast: kernel(q, keys, values, positions) if fast else plain)

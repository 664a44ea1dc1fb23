"""The log-probabilities of target tokens, and the entropies, with their gradients worked out by hand.

Autograd would make an fp32 copy of the (N, V) logits z for each operation, in both directions. With
p = softmax(z), the slopes need none:  d log p[target] / dz = onehot - p,  and  dH / dz = -p (log p + H).
"""

import contextlib
import functools
import inspect
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from support.fast.layers import aligned, product
from support.metrics import say

Pair = tuple[Tensor, Tensor]
CHUNK_BYTES = 3 << 27  # of the logits that one multiply makes; the peak is twice this
CPU_PIECE, GPU_PIECE = 1 << 18, 1 << 25  # logits that are widened to fp32 together; a CPU's stay in its cache
PLAIN_SOURCE = 0x6D668BBB  # the CRC-32 of the source of the function that `Fused` stands for


def logits_of(states: Tensor, table: Tensor, rows: Tensor | None, ids: Tensor, tokens: int) -> Tensor:
    """An adapter adds `rows` to the table at `ids`. Columns past `tokens` get no probability."""
    logits = product(states, table)
    logits[:, tokens:] = -1e30  # not -inf, since 0 x inf would spoil the entropy
    return logits if rows is None else logits.index_add_(1, ids, states @ rows.T)


def measure(keep: bool, logits: Tensor, targets: Tensor) -> Pair:
    """With `keep`, the logits are overwritten by their probabilities."""
    logprobs = logits.log_softmax(dim=1, dtype=torch.promote_types(logits.dtype, torch.float32))
    probs = logprobs.exp()
    if keep:
        logits.copy_(probs)
    return logprobs.gather(1, targets[:, None])[:, 0], -torch.einsum("nv,nv->n", probs, logprobs)


def joined(parts: Iterable[Pair]) -> Any:
    return tuple(map(torch.cat, zip(*parts, strict=True)))


class Fused(torch.autograd.Function):
    """With `keep`, there is one chunk, and it is kept for the backward pass. Otherwise each is made again."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, table: Tensor, rows: Tensor | None, *given: Any) -> Pair:
        ids, ctx.tokens, targets, ctx.chunk, keep = given
        piece, parts = max(1, (CPU_PIECE if states.is_cpu else GPU_PIECE) // len(table)), list[Pair]()
        for some_states, its_targets in zip(states.split(ctx.chunk), targets.split(ctx.chunk), strict=True):
            logits = logits_of(some_states, table, rows, ids, ctx.tokens)
            parts += map(functools.partial(measure, keep), logits.split(piece), its_targets.split(piece))
        logprobs, entropy = joined(parts)
        ctx.save_for_backward(states, table, rows, ids, targets, logprobs, entropy, logits if keep else None)
        ctx.set_materialize_grads(False)  # so that an entropy which no loss uses costs nothing
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, of_logprobs: Tensor | None, of_entropy: Tensor | None) -> Any:
        states, table, rows, ids, targets, logprobs, entropy, kept = ctx.saved_tensors
        of_states, of_rows = torch.empty_like(states), None if rows is None else torch.zeros_like(rows)
        of_table: Any = None
        scales = torch.zeros_like(logprobs) if of_logprobs is None else -of_logprobs
        for start in range(0, max(1, len(states)), ctx.chunk):
            some, slopes = slice(start, start + ctx.chunk), kept
            if slopes is None:
                slopes = logits_of(states[some], table, rows, ids, ctx.tokens).softmax(dim=1)
            # p - onehot. bf16 would round a p near 1 to 1, so p - 1 comes from the fp32 log-probability.
            target, logprob, scale = targets[some, None], logprobs[some, None], scales[some, None]
            slopes.data.scatter_(1, target, logprob.expm1().to(slopes))
            if of_entropy is not None:
                probs = slopes.scatter(1, target, logprob.exp().to(slopes))
                spread = torch.special.entr(probs) - probs * entropy[some, None]
                slopes = (scale * slopes + of_entropy[some, None] * spread).to(slopes)
                scale = torch.ones_like(scale)
            # The logits' gradient is scale x slopes. The scale goes onto the narrow side of each multiply.
            back, scaled = product(slopes, table.T), (scale * states[some]).to(states)
            if of_rows is not None:
                back.addmm_(slopes[:, ids], rows)
                of_rows.addmm_(slopes[:, ids].T, scaled)
            of_states[some] = scale * back
            if ctx.needs_input_grad[1]:
                of_table = of_table.addmm_(slopes.T, scaled) if start else product(slopes.T, scaled.T)
        return of_states, of_table, of_rows, *[None] * 5


@functools.cache
def is_unedited(plain: Any) -> bool:
    """By its source: a comparison on a small input would miss an edit that acts only on some inputs."""
    with contextlib.suppress(AttributeError, OSError):  # it has no source to read
        if zlib.crc32(inspect.getsource(plain.__code__).encode()) == PLAIN_SOURCE:
            return True
    say("token_logprobs has been edited, so it runs as written, without its fast path")
    return False


def logprobs(plain: Callable[..., Pair], tokens: int, states: Tensor, table: Tensor, *rest: Any) -> Any:
    """What `plain(states, table[:tokens], targets, temperature, adapter)` gives, a chunk at a time."""
    (targets, temperature, adapter), table = rest, table.to(states.dtype)
    chunk = max(1, CHUNK_BYTES // (len(table) * table.element_size()))
    if not is_unedited(plain):  # its fp32 copies take more memory
        chunks = zip(*(x.split(1 + chunk // 4) for x in (states, targets)), strict=True)
        real = table[:tokens]
        return joined(checkpoint(plain, s, real, t, *rest[1:], use_reentrant=False) for s, t in chunks)
    rows, ids = (adapter.rows.to(table.dtype), adapter.ids) if hasattr(adapter, "rows") else (None, None)
    keep = torch.is_grad_enabled() and len(states) <= chunk
    return Fused.apply(states / temperature, aligned(table), rows, ids, tokens, targets, chunk, keep)

"""Decode attention that reads only each row's own keys, through torch's flash kernel for CUDA.

A mask would rule that kernel out, and make every row read as far as the longest. The kernel takes
sequences laid end to end, and how many keys of each are in use. A layer's cache is already such a
list: S x K sequences of T keys, each with one key head, which H / K query heads share.
It splits the keys by the shape of the batch, so a row's rounding can depend on how many rows there are.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from support.fast import fallback


class Layout(NamedTuple):
    """Where the B x K live sequences lie. It is the same in every layer, so a step makes it once."""

    query_starts: Tensor  # (B * K + 1,)
    key_starts: Tensor  # (B * K + 1,)
    lengths: Tensor  # (B * K,)


def layout(positions: Tensor, keys: Tensor) -> Layout:
    """Row b is in slot b of the (S, K, T, E) `keys`, and sees those up to and including positions[b]."""
    _, K, T, _ = keys.shape
    starts = torch.arange(len(positions) * K + 1, dtype=torch.int32, device=positions.device)
    return Layout(starts, starts * T, (positions + 1).int().repeat_interleave(K))


def attention(q: Tensor, keys: Tensor, values: Tensor, rows: Layout) -> Tensor:
    """q is (B, 1, H, E); keys and values are a layer's whole cache, (S, K, T, E). Returns (B, 1, H * E)."""
    from torch.nn.attention.varlen import varlen_attn  # here, since importing it takes a second

    _, K, T, E = keys.shape
    parts = q.reshape(len(q) * K, -1, E), keys.view(-1, 1, E), values.view(-1, 1, E)
    # A CUDA graph keeps the longest lengths, 1 and T, so they must hold for every later step.
    mixed: Any = varlen_attn(*parts, *rows[:2], 1, T, enable_gqa=True, seqused_k=rows.lengths)
    return mixed.reshape(len(q), 1, -1)


def suits(like: Tensor) -> bool:
    """A GPU that only emulates bf16, such as a T4, has no flash kernel."""
    in_bf16 = like.is_cuda and like.dtype == torch.bfloat16
    return in_bf16 and torch.cuda.is_bf16_supported(including_emulation=False)


def usable(heads: tuple[int, int, int], like: Tensor) -> bool:
    def kernel(q: Tensor, keys: Tensor, values: Tensor, positions: Tensor) -> Tensor:
        return attention(q, keys, values, layout(positions, keys))

    return suits(like) and fallback.attends("flash attention", kernel, heads, like)

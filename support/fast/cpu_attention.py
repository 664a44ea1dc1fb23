"""Decode attention on a CPU, by looking up only the keys and values that each row sees.

torch's attention kernel makes two tiny multiplies for each row and key head, over the longest row's
span. Here each query has a list of cache entries: a sparse multiply scores them, and an embedding bag
mixes them. Rows that begin alike list the same entries, which memory then delivers once.
"""

import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from support.fast import fallback


class Lists(NamedTuple):
    """They are the same in every layer, so a step makes them once."""

    entries: Tensor  # (B * H, span) rows of a layer's keys or values, seen as (S * K * T, E)
    scores: Tensor  # the same as a sparse (B * H, S * K * T) matrix, holding 0 or, past a row's end, -inf


def lists(positions: Tensor, prompts: Tensor, heads: int, keys: Tensor) -> Lists:
    """Row b is in slot b of the (S, K, T, E) `keys`, and sees those up to and including positions[b].

    `prompts` (B, span) has the ids that each slot began with, and -1 after them.
    """
    (B, span), (S, K, T, _) = prompts.shape, keys.shape
    slots, times = torch.arange(B)[:, None], torch.arange(span)
    differs = (prompts != prompts.roll(1, dims=0)) | (prompts < 0)  # from the slot before
    owners = (slots * differs.cummax(dim=1).values).cummax(dim=0).values  # the first of a run that agrees
    unseen = times > positions[:, None]
    places = (owners * K * T + times).masked_fill_(unseen, 0)  # entry 0 is finite, and always at hand
    entries = (places[:, None] + T * (torch.arange(heads) // (heads // K))[:, None]).view(-1, span)
    mask = torch.zeros(B, heads, span).masked_fill_(unseen[:, None], -torch.inf)
    starts = span * torch.arange(B * heads + 1)
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        scores = torch.sparse_csr_tensor(
            starts, entries.flatten(), mask.flatten(), (B * heads, S * K * T), check_invariants=False
        )
    return Lists(entries, scores)


def attention(q: Tensor, keys: Tensor, values: Tensor, seen: Lists) -> Tensor:
    """q is (B, 1, H, E); keys and values are a layer's whole fp32 cache. Returns (B, 1, H * E)."""
    E = q.size(-1)
    scores = torch.sparse.sampled_addmm(
        seen.scores, q.reshape(-1, E).float(), keys.view(-1, E).T, alpha=E**-0.5
    )
    weights = scores.values().view(seen.entries.shape).softmax(dim=1)
    mixed = F.embedding_bag(seen.entries, values.view(-1, E), mode="sum", per_sample_weights=weights)
    return mixed.view(len(q), 1, -1).to(q.dtype)


def usable(heads: tuple[int, int, int], like: Tensor) -> bool:
    """Our lists repeat entries, which torch's sparse kernel takes but does not promise to."""

    def kernel(q: Tensor, keys: Tensor, values: Tensor, positions: Tensor) -> Tensor:
        return attention(q, keys, values, lists(positions, torch.full((3, 300), -1), heads[0], keys))

    return like.is_cpu and fallback.attends("attention by look-up", kernel, heads, like=torch.empty(0))

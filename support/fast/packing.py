"""Lay a padded batch out as its distinct tokens, so that no work goes to padding or to repeats.

Rows that begin alike (the prompt's opening, a problem sampled several times) have equal states
there. Everything but attention works token by token, so it runs on each distinct token once.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Packing(NamedTuple):
    sources: Tensor  # (M,) where each distinct token stands among the B * T positions
    places: Tensor  # (B, T) which distinct token each position holds

    def pack(self, rows: Tensor) -> Tensor:
        """(B, T, ...) -> (M, ...)"""
        return rows.flatten(0, 1).index_select(0, self.sources)

    def unpack(self, tokens: Tensor) -> Tensor:
        """(M, ...) -> (B, T, ...). Padding gets some other token's values, which causal attention hides."""
        return tokens.index_select(0, self.places.flatten()).unflatten(0, self.places.shape)

    def positions(self) -> Tensor:
        """(M,) how far along its row each distinct token stands."""
        return self.sources % self.places.size(1)

    def select(self, tokens: Tensor, wanted: Tensor) -> Tensor:
        """(M, ...) -> (N, ...) at the N positions that the (B, T) mask `wanted` marks, row by row."""
        return tokens.index_select(0, self.places[wanted])


def pack_rows(ids: Tensor, wanted: Tensor) -> Packing:
    """`wanted` (B, T) marks the positions whose states will be read. What follows the last is padding."""
    B, T = ids.shape
    needed = wanted.flip(1).cumsum(dim=1).flip(1) > 0
    needed[:, 0] = True
    # Sorted, the rows that agree up to position t are neighbours: number each such run of rows.
    ordered, rank = ids.unique(dim=0, return_inverse=True)
    parted = (ordered != ordered.roll(1, dims=0)).cumsum(dim=1) > 0  # from the row before
    parted[0] = False
    runs, rows = parted.cumsum(dim=0)[rank], torch.arange(B, device=ids.device)[:, None]  # (B, T), (B, 1)
    firsts = torch.full_like(runs, B).scatter_reduce(0, runs, rows.where(needed, B), "amin")
    owners = firsts.gather(0, runs) % B  # (B, T) the first row that computes this state, or 0 if none does
    owned = needed & (owners == rows)
    numbers = owned.flatten().cumsum(dim=0).view(B, T) - 1
    return Packing(owned.flatten().nonzero()[:, 0], numbers.gather(0, owners))

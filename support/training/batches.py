"""From a data set to batches, and from a batch to each rank's micro-batches."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from support.errors import UserError
from support.metrics import say
from support.training import ranks

A = TypeVar("A")


@dataclass
class Example:
    prompt: list[int]  # read, never trained on
    response: list[int]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)


@dataclass
class MicroBatch:
    rows: list[int]  # which examples these are; none, if this rank only keeps step with the others
    ids: Tensor  # (B, T) padded on the right
    is_response: Tensor  # (B, T) decided by position, never by id: a pad may equal the end token
    lengths: Tensor  # (B,)


def that_fit(items: Sequence[A], length: Callable[[A], int], longest: int, flag: str) -> list[A]:
    """Drop and count the items that are too long. Cutting them would lose the problem or the answer."""
    lengths = ranks.divide(lambda share: [length(item) for item in share], items)
    kept = [item for item, tokens in zip(items, lengths, strict=True) if tokens <= longest]
    limit = f"{longest} tokens ({flag}, or the model's context)"
    if not kept:
        raise UserError(f"all {len(items)} rows are longer than {limit}; the shortest has {min(lengths)}")
    if len(kept) < len(items):
        say(f"dropped {len(items) - len(kept)} of {len(items)} rows that are longer than {limit}")
    return kept


@functools.lru_cache(maxsize=4)
def epoch_order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def batch_at(items: Sequence[A], step: int, size: int, seed: int) -> list[A]:
    """The batch of a step (from 1), cycling through `items` in a new order each epoch.

    It depends on its arguments alone, so a checkpoint needs no position in the data.
    """
    places = (divmod(place, len(items)) for place in range((step - 1) * size, step * size))
    return [items[epoch_order(len(items), seed, epoch)[offset]] for epoch, offset in places]


def group_by_length(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Indices, longest first, in groups that hold at most `budget` tokens once padded.

    A row that is longer than the budget stands alone.
    """
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if groups and (len(groups[-1]) + 1) * lengths[groups[-1][0]] <= budget:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def deal(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """This rank's groups of indices.

    A sharded pass is a collective, so all ranks get as many groups, some of them empty, and at least
    one. Dealing rows in order of length gives the ranks nearly equal tokens.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    hands = []
    for rank in range(ranks.count()):
        hand = order[rank :: ranks.count()]
        groups = group_by_length([lengths[index] for index in hand], budget)
        hands.append([[hand[place] for place in group] for group in groups])
    mine = hands[ranks.rank()]
    return mine + [[] for _ in range(max(1, *map(len, hands)) - len(mine))]


def pad(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    ids = np.zeros((len(rows), max(map(len, rows))), dtype=np.int64)
    for index, row in enumerate(rows):
        ids[index, : len(row)] = row
    return torch.from_numpy(ids).to(device)


def collate(examples: Sequence[Example], rows: list[int], device: torch.device) -> MicroBatch:
    chosen = [examples[row] for row in rows] or [Example([0, 0], [])]
    ids = pad([example.prompt + example.response for example in chosen], device)
    starts = torch.tensor([len(example.prompt) for example in chosen], device=device)
    lengths = torch.tensor([len(example) for example in chosen], device=device)
    positions = torch.arange(ids.size(1), device=device)
    is_response = (positions >= starts[:, None]) & (positions < lengths[:, None])
    return MicroBatch(rows, ids, is_response, lengths)


def micro_batches(
    examples: Sequence[Example], budget: int, device: torch.device, learner: object = None
) -> Iterator[MicroBatch]:
    """This rank's share of `examples`, the same list on every rank. `learner` takes their gradients."""
    for rows in ranks.accumulating(learner, deal([len(example) for example in examples], budget)):
        yield collate(examples, rows, device)


@torch.no_grad()
def per_example(
    compute: Callable[[MicroBatch], Tensor],
    examples: Sequence[Example],
    budget: int,
    device: torch.device,
    per_token: bool = True,
) -> list[Tensor]:
    """Run a sharded model over `examples`. Every rank gets one CPU tensor for each, in order.

    `compute` returns one number for each response token, or for each row if not `per_token`.
    """
    mine: dict[int, np.ndarray] = {}
    for batch in micro_batches(examples, budget, device):
        sizes = [len(examples[row].response) if per_token else 1 for row in batch.rows]
        parts = np.split(compute(batch).cpu().numpy(), np.cumsum(sizes))
        mine |= dict(zip(batch.rows, parts, strict=False))  # the last part is what is left over
    everyone = {row: part for share in ranks.gather(mine) for row, part in share.items()}
    return [torch.from_numpy(everyone[row]) for row in range(len(examples))]

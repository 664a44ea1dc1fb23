"""The memory that sampling takes, and so how many rows a GPU can decode together.

The choice rests on the card's size and on sums, so a run that continues on a like card makes it again.
"""

import functools
from typing import Any

import torch

from support.metrics import say
from support.training import ranks

ON_CPU, MOST = 64, 1024  # more rows would make either device no faster
SHARE = 0.8  # of the spare memory. The rest is for what the sums miss, such as fragmentation


def needs(arch: Any, settings: Any, size: int, prompt: int, slots: int, cuda: bool) -> dict[str, float]:
    """Bytes besides the weights, for numbers of `size` bytes and prompts of up to `prompt` tokens."""
    cached = 2 * arch.layers * arch.kv_heads * arch.head_width * (size if cuda else 4)  # for each token
    length, prefill = min(prompt + settings.max_new_tokens, arch.context), max(settings.micro_tokens, prompt)
    return {
        "KV cache": slots * length * cached * (1 if cuda else 1.7),  # on a CPU it grows by copying
        "activations": prefill * (2 * cached + size * (4 * arch.mlp_width + 4 * arch.width)),
        "logits": (6 if settings.top_p == 1 else 14) * 4 * slots * arch.rows,  # top-p sorts them
    }


def fitting(arch: Any, settings: Any, size: int, prompt: int, held: float, card: float, count: int) -> int:
    """The slots for each of `count` cards of `card` bytes, where weights and optimisers hold `held`."""
    none, one = (sum(needs(arch, settings, size, prompt, slots, True).values()) for slots in (0, 1))
    spare = card - overhead(count) - 0.2e9 - 1.04 * (held + none)  # torch keeps some freed memory
    slots = min(MOST, max(1, int(SHARE * spare / (one - none))))
    return slots - slots % min(16, 1 << slots.bit_length() - 1)  # round, so that a few bytes seldom move it


def overhead(count: int) -> float:
    """Bytes that CUDA's libraries, and NCCL between ranks, take outside torch's allocator. It is a guess."""
    return 0.5e9 if count == 1 else 2e9


def choose(arch: Any, settings: Any, size: int, prompt: int, coming: float = 0) -> int:
    """The slots for this GPU as it is now, but with `coming` more bytes allocated."""
    free, card = torch.cuda.mem_get_info()
    others = card - free - torch.cuda.memory_reserved() - overhead(ranks.count())
    ours = card - others if others > 1e9 else card  # another program may have a part of the card
    exact = torch.cuda.memory_stats().get("requested_bytes.all.current")  # without the allocator's rounding
    held = (exact or torch.cuda.memory_allocated()) + coming
    return announced(fitting(arch, settings, size, prompt, held, ours, ranks.count()))


@functools.cache
def announced(slots: int) -> int:
    say(f"sampling with up to {slots} slots, chosen to fit the GPU's free memory; --slots overrules that")
    return slots

"""The work that speed.py gives every contender, and how that work is counted."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

import coat
import sample
from model import Architecture
from support.data.problems import read_problems
from support.settings import Count, Input, Inputs, Positive, Whole

A = TypeVar("A")
Rows = list[list[int]]
Figures = dict[str, Any]  # one measurement
Contender = Literal["ours", "generate", "vllm", "ours-group", "ours-skipping", "ours-gae", "trl"]


@dataclass(frozen=True, kw_only=True)
class Settings(sample.Sampling):
    model: Input = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a Hugging Face folder or a hub name
    data: Inputs = ("gsm8k",)  # the problems
    shape: Literal["", "tiny", "1.5B", "7B"] = ""  # random weights and problems, in place of those two
    out: str = ""  # where those are kept meanwhile; the system's temporary folder if empty
    only: tuple[Contender, ...] = ()  # the contenders to run; if empty, all whose packages are installed
    rounds: Count = 3  # measurements of each contender
    threads: Whole = 0  # for every contender; 0 is torch's choice
    temperature: Positive = 0.8  # in both benchmarks
    limit: Count = 16  # problems in the sampling benchmark
    samples: Count = 4  # responses to each of them, which all samplers decode together
    max_new_tokens: Count = 256  # in the sampling benchmark
    step_prompts: Count = 4  # problems in the RL step
    step_samples: Count = 8  # responses to each of them
    step_tokens: Count = 128  # new tokens in the RL step
    equal_groups: Whole = 2  # for ours-skipping: problems whose responses all get the same reward
    recompute: bool = False  # activation checkpointing in the RL step, for both sides
    lora_rank: Whole = 0  # both sides of the RL step train adapters of this rank; TRL's come from peft
    peer_cache: Literal["static", "dynamic"] = "static"  # of transformers and TRL; the faster on a CPU
    trl_micro_batch: Count = 8  # responses in one of TRL's passes; the fastest on a CPU


def prompt_ids(settings: Settings) -> Rows:
    tokenizer = coat.stage_tokenizer(settings)
    return [tokenizer.encode_prompt(coat.problem_text(p)) for p in read_problems(settings.data, settings)]


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], A]) -> tuple[A, float]:
    began = now()
    result = work()
    return result, now() - began


def body_weights(arch: Architecture) -> int:
    """How many weights the blocks multiply a token by."""
    attention = 2 * (arch.heads + arch.kv_heads) * arch.head_width
    return arch.layers * arch.width * (attention + 3 * arch.mlp_width)


def token_flops(arch: Architecture) -> int:
    """The matrix multiplies of one sampled token, without attention over the cache or the prompt's cost."""
    return 2 * (body_weights(arch) + arch.width * arch.tokens)


def update_flops(arch: Architecture, rows: Rows, scored: int) -> int:
    """Forward and backward over `rows`, with `scored` tokens projected onto the vocabulary.

    Only needed work counts: no padding, no recomputation, and once for an opening that rows share.
    """
    nodes: dict[tuple[int, int], int] = {}  # a trie: (node, token) -> node
    attended = 0
    for row in rows:
        node = -1
        for position, token in enumerate(row[:-1], 1):
            attended += position * ((node, token) not in nodes)
            node = nodes.setdefault((node, token), len(nodes))
    attention = 2 * arch.layers * arch.heads * arch.head_width * attended
    return 6 * (len(nodes) * body_weights(arch) + attention + scored * arch.width * arch.tokens)

"""Replay a decode step from CUDA graphs, which spare the launch of its several hundred small kernels.

A graph has fixed shapes and addresses. So the step runs on fixed buffers, with its rows and its
span rounded up to a bucket, and each bucket is captured when it is first needed.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from support.fast import fallback

Step = Callable[[Tensor, Tensor, int], Tensor]  # (B,) tokens, (B,) positions, span -> (B, V) logits
Work = Callable[[], None]
SPAN_GRAIN = 256


def row_bucket(rows: int, slots: int) -> int:
    """A power of two up to 32, then a multiple of 32."""
    return min(slots, 1 << (rows - 1).bit_length() if rows <= 32 else -(-rows // 32) * 32)


def span_bucket(span: int, longest: int) -> int:
    return min(longest, -(-span // SPAN_GRAIN) * SPAN_GRAIN)


@functools.cache
def capture_stream() -> torch.cuda.Stream:
    """One for the process: cuBLAS gives each new stream a workspace, and never frees it."""
    return torch.cuda.Stream()


def cuda_capture() -> Callable[[Work], Work]:
    """Its graphs share one memory pool, which is safe because each leaves its result outside the pool."""
    torch.cuda.empty_cache()  # a capture cannot reclaim cached blocks, such as those of earlier pools
    pool, stream = torch.cuda.graph_pool_handle(), capture_stream()

    def capture(work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            work()  # libraries must set themselves up outside a capture
            stream.synchronize()
            graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL has a thread of its own
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    return capture


def replayed(
    step: Step, logits: Tensor, longest: int, capture: Callable[[Work], Work], any_span: bool = False
) -> Step:
    """`step`, through graphs. `logits` (slots, V) receives each result, which lasts until the next call.

    Live rows fill the first slots, so a bucket's spare rows scribble only on slots that are free.
    A step writes the same keys however often it runs, so warming up and checking do no harm.
    `any_span`: the step costs no more at the longest span, so one graph serves them all.
    """
    inputs = torch.zeros(2, len(logits), dtype=torch.long, device=logits.device)

    @functools.cache
    def prepared(rows: int, span: int) -> Work:
        def work() -> None:
            logits[:rows] = step(inputs[0, :rows], inputs[1, :rows], span)

        def probe(way: Work) -> Tensor:
            logits.zero_()
            way()
            return logits[:rows].bfloat16()  # a graph may pick other kernels, which round differently

        @functools.cache
        def graph() -> Work:
            replay = capture(work)
            logits.zero_()  # the check must see what the graph gives, not what the warm-up left
            return replay

        failed_before = fallback.OUTCOMES.get("CUDA graphs")
        return work if failed_before else fallback.choose("CUDA graphs", lambda: graph()(), work, probe)

    def run(tokens: Tensor, positions: Tensor, span: int) -> Tensor:
        live = len(tokens)
        inputs[0, :live], inputs[1, :live], inputs[:, live:] = tokens, positions, 0
        prepared(row_bucket(live, len(logits)), longest if any_span else span_bucket(span, longest))()
        return logits[:live]

    return run

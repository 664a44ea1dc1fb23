"""Handle signals in our own way for the length of a block."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType

GRACE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"  # seconds from torchrun's passing on a signal to its SIGKILL
caught: list[int] = []  # the requests to stop that are being put off


@contextmanager
def handled(numbers: Sequence[int], handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    before = [signal.signal(number, handler) for number in numbers]
    try:
        yield
    finally:
        for number, earlier in zip(numbers, before, strict=True):
            signal.signal(number, earlier)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect SIGTERM and Ctrl-C in a list, so that the step in hand can finish and be saved."""
    times: list[float] = []
    torchrun, first_rank = "TORCHELASTIC_RUN_ID" in os.environ, os.environ.get("RANK", "0") == "0"
    notice = "\nfinishing this step to save it; Ctrl-C again stops without saving\n"
    if torchrun and GRACE not in os.environ:
        notice += f"torchrun waits only 30 s for that, unless {GRACE} was set to more\n"

    def catch(number: int, _: object) -> None:
        times.append(time.monotonic())
        # torchrun passes on the first Ctrl-C as it is, and the second as SIGTERM.
        pressed = number == signal.SIGINT or (torchrun and signal.SIGINT in caught)
        if pressed and times[-1] - times[0] > 1:  # one key press can arrive twice
            raise KeyboardInterrupt
        caught.append(number)
        if len(caught) == 1 and first_rank:
            with suppress(OSError):  # Ctrl-C ends `tee` too
                os.write(2, notice.encode())  # print is not safe in a handler

    try:
        with handled((signal.SIGTERM, signal.SIGINT), catch):
            yield caught
    finally:
        caught.clear()

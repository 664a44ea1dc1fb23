"""Run a script: read its settings, do its work, and turn expected failures into one line."""

import contextlib
import io
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TextIO, TypeVar

from support.errors import RunError, UserError, memory_advice, visible
from support.settings import flag, parse

S = TypeVar("S")
LOST_RANK = re.compile(r"Connection (closed|reset)|Broken pipe|[Tt]imed out|remote process exited")
LOST_RANK_ADVICE = (
    "another rank has died, or was silent for $NANOSATORI_TIMEOUT seconds (1800 by default); "
    "saved work is intact, so run the same command to continue"
)
_NETWORK_ADVICE = (
    "the ranks cannot communicate; check $NCCL_SOCKET_IFNAME, $GLOO_SOCKET_IFNAME and the size of /dev/shm, "
    "and set NCCL_DEBUG=INFO to learn more"
)


class Unfailing:
    """stdout or stderr, for which a closed pipe or a full disk means silence, and not the end of the run."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except UnicodeEncodeError:  # such as a file's name that is not UTF-8
            self.write(text.encode("ascii", "backslashreplace").decode())
        except OSError:  # with the null device in its place, Python's flush at exit succeeds too
            with contextlib.suppress(OSError), open(os.devnull, "w") as null:
                os.dup2(null.fileno(), self.stream.fileno())
        return len(text)


def run(
    work: Callable[[S], object], kind: type[S], name: str, argv: Sequence[str] | None, table: str = ""
) -> None:
    """`name` is also the script's `table` in a recipe; the docstring of `work`'s file is its --help."""
    with one_line_failures(name):
        settings = parse(kind, table or name, argv, work.__globals__["__doc__"])
        for key, value in vars(settings).items():
            for word in map(str, value if isinstance(value, tuple) else [value]):
                # Python reads a byte that is not UTF-8 as a surrogate, which only a path may hold.
                if re.search("[\udc80-\udcff]", word) and key != "out" and not os.path.exists(word):
                    raise UserError(f"{flag(key)} is not UTF-8: {word}")
        advice = f"lower --micro-tokens (now {getattr(settings, 'micro_tokens', 'unset')})"
        if (recompute := getattr(settings, "recompute", True)) is not True:
            advice += " or set --recompute" + (" (the default on CUDA)" if recompute is None else "")
        with memory_advice("running the model", advice):
            work(settings)


@contextlib.contextmanager
def one_line_failures(name: str) -> Iterator[None]:
    streams = sys.stdout, sys.stderr
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # or a file of ours takes a closed stream's number
        os.set_inheritable(spare, True)
    os.close(spare)
    sys.stdout, sys.stderr = (Unfailing(stream or io.StringIO()) for stream in streams)
    try:
        yield
    except UserError as error:
        fail(name, str(error), status=2)
    except (RunError, OSError) as error:
        fail(name, str(error), status=1)
    except KeyboardInterrupt:
        fail(name, "interrupted; run the same command to continue", status=128 + signal.SIGINT, wait=False)
    except RuntimeError as error:
        words = f"{type(error).__name__}: {str(error).partition('Exception raised from')[0]}"  # no C++ stack
        if re.match("InductorError|BackendCompilerFailed", words):  # such as for want of a C++ compiler
            fail(name, f"--compile failed, so run again without it: {words.splitlines()[0]}", status=1)
        lost = LOST_RANK.search(words)
        if "RANK" not in os.environ or not (lost or re.search(r"^Dist\w*Error|gloo|NCCL", words)):
            raise
        fail(name, f"{LOST_RANK_ADVICE if lost else _NETWORK_ADVICE}. torch said: {words}", 1, wait=False)
    finally:
        sys.stdout, sys.stderr = streams


def fail(name: str, message: str, status: int, wait: bool = True) -> NoReturn:
    if wait and int(os.environ.get("RANK", "0")) > 0:
        time.sleep(5)  # most errors reach every rank: let rank 0 speak, and torchrun end the rest
    print(f"{name}: error: {visible(' '.join(message.splitlines()))}", file=sys.stderr, flush=True)
    sys.exit(status)

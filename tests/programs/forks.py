"""Start gloo ranks in milliseconds, by forking a server that has imported everything and computed nothing.

Starting Python with torch takes seconds, which a run with fifty lives, or a test suite, cannot spare.
"""

import gc
import multiprocessing.forkserver
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch.distributed as dist
from tqdm import tqdm

# What the server imports. Add the module that holds the work before the first launch.
IMPORTS = ["ppo", "sft", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.run"]


class Ending(NamedTuple):
    status: int  # negative for a signal
    said: str  # stdout and stderr


def be_rank(variables: dict[str, str], log: Path, work: Callable[..., object], *given: Any) -> None:
    gc.freeze()  # a collection would walk, and so copy, the server's whole heap
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which a killed process leaks
    os.environ.update(variables)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    work(*given)


def launch(
    work: Callable[..., object],
    *given: Any,
    ranks: int = 1,
    until: int | None = None,
    deadline: float = 240,
    method: str = "forkserver",
) -> list[Ending]:
    """Run `work(*given)` on each rank. With `until`, the others are killed once that rank has ended.

    One rank is a plain process, in no group. CUDA needs `method="spawn"`.
    """
    context = multiprocessing.get_context(method)
    if method == "forkserver":
        context.set_forkserver_preload(IMPORTS)
        path = os.pathsep.join(sys.path)
        with mock.patch.dict(os.environ, PYTHONPATH=path, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES=""):
            multiprocessing.forkserver.ensure_running()
    shared = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    if ranks > 1:  # as under torchrun, the launcher holds the store at which the ranks meet
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": str(ranks)}
        shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    with tempfile.TemporaryDirectory() as folder:
        logs, processes, end = [Path(folder, str(n)) for n in range(ranks)], [], time.monotonic() + deadline
        try:
            for rank, log in enumerate(logs):
                log.touch()
                own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
                process = context.Process(target=be_rank, args=(shared | own, log, work, *given))
                process.start()
                processes.append(process)
            for process in processes if until is None else [processes[until]]:
                process.join(max(0, end - time.monotonic()))
                if process.is_alive():
                    said = "\n".join(log.read_text() for log in logs)
                    raise TimeoutError(f"a rank still runs after {deadline} s:\n{said}")
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [Ending(p.exitcode, log.read_text()) for p, log in zip(processes, logs, strict=True)]


def succeed(work: Callable[..., object], *given: Any, **how: Any) -> str:
    """`launch`, for work that must end well. Returns what rank 0 said."""
    endings = launch(work, *given, **how)
    if any(ending.status for ending in endings):
        raise RuntimeError("\n".join(f"status {status}: {said}" for status, said in endings))
    return endings[0].said

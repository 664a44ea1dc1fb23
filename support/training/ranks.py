"""Processes and devices. Without torchrun there is one rank, and each collective is a no-op."""

import atexit
import functools
import glob
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from support.errors import RunError, UserError
from support.fast import cpu
from support.settings import Common, Positive, convert

A = TypeVar("A")
B = TypeVar("B")
_shard_ranks = 0  # the setting, as `start` last saw it


def start(settings: Common) -> tuple[torch.device, torch.dtype]:
    """Join the other ranks, if there are any. Returns this rank's device and compute dtype."""
    global _shard_ranks
    cuda, _shard_ranks = settings.on_cuda(), getattr(settings, "shard_ranks", _shard_ranks)
    device = torch.device("cpu")
    if cuda:
        index, present = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
        if index >= present:
            raise UserError(f"--device {settings.device}: needs GPU {index}, but {present} are here")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
        built = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
        major, minor = torch.cuda.get_device_capability()
        if 10 * major + minor < min(built, default=0):
            needed = f"install a torch that is built for sm_{major}{minor}, or set --device cpu"
            raise UserError(f"this GPU is too old for torch {torch.__version__}: {needed}")
        # cuDNN's attention plans anew for each shape, for up to a second, and our shapes seldom repeat.
        torch.backends.cuda.enable_cudnn_sdp(False)
    elif settings.device == "auto":
        warn_of_unused_gpu()
    if "RANK" in os.environ and not dist.is_initialized():
        join(device)
    shards(count(), _shard_ranks)  # a mistake in it shows now
    return device, compute_dtype(settings.precision, cuda)


def compute_dtype(precision: str, cuda: bool) -> torch.dtype:
    """A T4 only emulates bf16, so it gets fp32. A GPU that is planned for, and not here, has bf16."""
    gpu = cuda and (not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False))
    bf16 = {"fp32": False, "bf16": True, "auto": gpu, "native": gpu if cuda else cpu.has_bf16()}[precision]
    return torch.bfloat16 if bf16 else torch.float32


@functools.cache
def warn_of_unused_gpu() -> None:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    apple = torch.backends.mps.is_available()
    if (apple or glob.glob("/dev/nvidia[0-9]*")) and not hidden and os.environ.get("LOCAL_RANK", "0") == "0":
        cause = "the driver may be too old for it" if torch.version.cuda else "it was built without CUDA"
        notice = f"this machine has a GPU, but torch {torch.__version__} cannot use it: {cause}"
        notice = "nanosatori does not use Apple's GPU" if apple else notice
        print(f"warning: {notice}. Running on the CPU, as --device cpu does", file=sys.stderr)


def join(device: torch.device, **rendezvous: Any) -> None:
    # Python objects travel over gloo, so gathering them takes no GPU memory.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    seconds = convert(os.environ.get("NANOSATORI_TIMEOUT", "1800"), Positive, "NANOSATORI_TIMEOUT")
    dist.init_process_group(backend, timeout=timedelta(seconds=seconds), **rendezvous)
    # gloo's threads free the last collective's tensors late, and abort the process if Python has gone.
    atexit.register(time.sleep, 0.3)
    # NCCL's orderly end is a collective, which a failing rank would wait in. An abort waits for nobody.
    leave = dist.destroy_process_group if device.type == "cpu" else cast(Any, dist.group.WORLD).abort
    atexit.register(lambda: leave() if dist.is_initialized() else None)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(value: A) -> list[A]:
    """Every rank's value, on every rank."""
    if count() == 1:
        return [value]
    values = [value] * count()
    dist.all_gather_object(values, value)
    return values


def on_each(work: Callable[[], A]) -> list[A]:
    """Every rank's result, on every rank. If one meets an expected error, all raise it and none hangs."""
    result: Any
    try:
        result = work()
    except (UserError, RunError, OSError) as error:
        result = error
    results = gather(result)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def on_first(work: Callable[[], A]) -> A:
    """Do `work` on rank 0 alone. Every rank waits, then has its result or raises its error."""
    return cast(A, on_each(lambda: work() if rank() == 0 else None)[0])


def divide(work: Callable[[Sequence[A]], Sequence[B]], items: Sequence[A]) -> list[B]:
    """`work(items)`, with each rank doing a share. Every rank gets every result, in order."""
    shares = on_each(lambda: work(items[rank() :: count()]))
    return [shares[index % count()][index // count()] for index in range(len(items))]


def shards(ranks: int, wanted: int) -> int:
    """Of so many ranks, how many share one copy of a model, if up to `wanted` should. 0 means all."""
    if ranks % (size := min(wanted, ranks) or ranks):
        raise UserError(f"--shard-ranks {wanted} does not divide the {ranks} ranks into equal groups")
    return size


def mesh(device: torch.device) -> Any:
    """The ranks as FSDP takes them: a row shares one copy of a model, and the rows' gradients are summed.

    By default a row is a node, so that weights never cross the network. Unequal nodes make a single row.
    """
    from torch.distributed.device_mesh import init_device_mesh

    if not dist.is_initialized():  # a lone process that wants mixed precision is a group of one
        join(device, store=dist.HashStore(), rank=0, world_size=1)
    nodes = set(gather(int(os.environ.get("LOCAL_WORLD_SIZE", "0"))))
    if (size := shards(count(), _shard_ranks or (nodes.pop() if len(nodes) == 1 else 0))) == count():
        return init_device_mesh(device.type, (size,))
    return init_device_mesh(device.type, (count() // size, size), mesh_dim_names=("replicate", "shard"))


def accumulating(net: Any, micro_batches: Sequence[A]) -> Iterator[A]:
    """The micro-batches of one update. The rows of the mesh sum their gradients only in the last."""
    for number, batch in enumerate(micro_batches, 1):
        if hasattr(net, "set_requires_all_reduce"):
            net.set_requires_all_reduce(number == len(micro_batches))
        yield batch


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a possibly sharded tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A possibly sharded tensor in full. If it is sharded, every rank must make the same call."""
    tensor = tensor.detach().to(dtype)
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def fill(parameter: Tensor, value: Tensor) -> None:
    """Copy this rank's part of `value` into a possibly sharded parameter, with no collective."""
    if grid := getattr(parameter, "device_mesh", None):
        rows = -(-len(value) // grid.size(-1))  # FSDP2 splits the first dimension as torch.chunk does
        value = value[grid.get_coordinate()[-1] * rows :][:rows]
    local(parameter.detach()).copy_(value)

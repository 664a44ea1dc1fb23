"""Fit this process to its CPU: how many threads it takes, and what becomes of freed memory."""

import contextlib
import ctypes
import os

import torch

SMALL_WIDTH = 128  # up to here a model's operations are too short to divide between threads
M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX = 1, -1, -4  # from glibc's malloc.h
THREADS = {"at start": torch.get_num_threads(), "ours": torch.get_num_threads(), "widest": 0}


def has_bf16() -> bool:
    """In hardware. oneDNN also claims bf16 where it only emulates it, at a fraction of fp32's speed."""
    found = torch.cpu.get_capabilities()
    return bool(found.get("avx512_bf16") or found.get("amx_bf16"))


def mkl_leaves_avx512_idle() -> bool:
    """MKL uses AVX-512 only on Intel's CPUs. There it beats oneDNN, which copies transposed inputs."""
    found = torch.cpu.get_capabilities()
    return bool(found.get("avx512_f")) and "Intel" not in found.get("cpu_name", "")


def suit(width: int) -> None:
    """Prepare for a model of this width, and for any wider one that the process has met."""
    THREADS["widest"] = max(THREADS["widest"], width)
    small = THREADS["widest"] <= SMALL_WIDTH
    chosen = {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & set(os.environ)
    if not chosen and torch.get_num_threads() == THREADS["ours"]:  # or else the user has set a number
        # A second thread gains a small model nothing, and the two spin while another process has a core.
        THREADS["ours"] = 1 if small else THREADS["at start"]
        torch.set_num_threads(THREADS["ours"])
    if not small:
        reuse_memory()


def reuse_memory() -> None:
    """glibc hands each large tensor back to the kernel, and the next one then faults in page by page."""
    # oneDNN keeps a plan for each shape that it meets. Ours seldom recur, and 1,024 plans take gigabytes.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
    with contextlib.suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
        mallopt(M_MXFAST, 0)  # or small freed blocks would keep their large neighbours from merging

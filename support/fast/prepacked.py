"""Linear layers for sampling. Their weights never change, so a CPU lays them out once for its multiplies."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from support.fast import cpu, fallback
from support.fast.layers import ONEDNN_FROM

Linear = Callable[[Tensor], Tensor]


def plain_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return functools.partial(F.linear, weight=weight, bias=bias)


def packed_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """The weight is packed once into the layout that oneDNN prefers. These operators are private."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


@functools.cache
def cpu_linear() -> Callable[[Tensor, Tensor | None], Linear]:
    x, weight, bias = (fallback.noise(*shape) for shape in ((3, 64), (32, 64), (32,)))
    return fallback.choose("packed weights", packed_linear, plain_linear, lambda make: make(weight, bias)(x))


def linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """x -> x W' + b"""
    suits = weight.is_cpu and weight.numel() >= ONEDNN_FROM and torch.backends.mkldnn.is_available()
    is_native = suits and (weight.dtype == torch.float32 or cpu.has_bf16())
    return (cpu_linear() if is_native else plain_linear)(weight, bias)

"""torch's Linear and RMSNorm, computing in the dtype of their input and by this CPU's fastest multiply.

So fp32 weights can serve bf16 activations: each use casts them, and their gradients come back as fp32.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.fast import cpu, fallback

Multiply = Callable[[Tensor, Tensor], Tensor]
# torch keeps 8 compiled variants of a function, too few for frozen and learning models side by side.
COMPILE: dict[str, Any] = {"dynamic": True, "recompile_limit": 64}
ONEDNN_FROM = 100_000  # oneDNN's cost per call outweighs its gain on fewer weights than this


def onednn_product(x: Tensor, weight: Tensor) -> Tensor:
    """x W'. The operator is private, and has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


@functools.cache
def fp32_product() -> Multiply:
    """torch gives fp32 to MKL. bf16 goes to oneDNN as it is."""
    if not cpu.mkl_leaves_avx512_idle() or not torch.backends.mkldnn.is_available():
        return F.linear
    x, weight = (fallback.noise(48, rows).T for rows in (3, 32))
    plain: Multiply = F.linear
    return fallback.choose("oneDNN multiplies", onednn_product, plain, lambda way: way(x, weight))


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and x.numel() > 0 and weight.numel() >= ONEDNN_FROM


def product(x: Tensor, weight: Tensor) -> Tensor:
    """(M, in) and (out, in) -> (M, out), with no gradient."""
    return fp32_product()(x, weight) if suits_onednn(x, weight) else F.linear(x, weight)


class Product(torch.autograd.Function):
    """`product`, with its gradients by two more."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)  # a frozen weight needs no x
        return product(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        return product(gradient, weight.T), None if x is None else product(gradient.T, x.T)


def aligned(table: Tensor) -> Tensor:
    """With rows of zeros up to a multiple of 64. cuBLAS takes slow kernels for other sizes."""
    spare = 0 if table.is_cpu else -len(table) % 64
    return F.pad(table, (0, 0, 0, spare)) if spare else table


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear, in the dtype of x."""
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    if x.dim() != 2 or not suits_onednn(x, weight) or torch.compiler.is_compiling():
        return F.linear(x, weight, bias)
    return Product.apply(x, weight) if bias is None else Product.apply(x, weight) + bias


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


def attention_by_blocks(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention as its equation has it, where each quarter of the queries skips the later keys."""
    (B, H, _, E), K, end, mixed = q.shape, k.size(1), 0, []
    k, v = k.flatten(0, 1), v.flatten(0, 1)
    for some in q.chunk(4, dim=2):
        start, end = end, end + some.size(2)
        mask = q.new_full((end - start, end), -torch.inf).triu(start + 1).repeat(H // K, 1)
        scores = torch.baddbmm(mask, some.reshape(B * K, -1, E), k[:, :end].mT, alpha=E**-0.5)
        mixed.append((scores.softmax(dim=-1) @ v[:, :end]).view(B, H, -1, E))
    return torch.cat(mixed, dim=2)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q k' / sqrt(E)) v over earlier positions. q is (B, H, T, E); k and v are (B, K, T, E)."""
    if q.is_cpu and q.dtype != torch.float32:  # the CPU's bf16 kernel is far slower going backward
        return causal_attention(q.float(), k.float(), v.float()).to(q.dtype)
    if q.is_cpu and not torch.compiler.is_compiling() and q.size(3) >= 64 and 96 <= q.size(2) <= 384:
        return attention_by_blocks(q, k, v)  # faster than the kernel here, and the scores take little memory
    if q.is_cuda and q.dtype == torch.float32:  # grouped heads would take a kernel of T x T memory
        k, v = (part.repeat_interleave(q.size(1) // part.size(1), dim=1) for part in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

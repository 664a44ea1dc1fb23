"""The policy rearranged for sampling: an unsharded copy with fused weights and a slot KV cache.

It must compute what `Transformer.logits` computes: the tests compare them, and PPO warns if they differ.
It never talks to other ranks, so each decodes at its own pace. sample.py puts the rows in the slots.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import model
from support.errors import memory_advice
from support.fast import cpu, cpu_attention, cuda_graphs, fallback, flash
from support.fast.layers import COMPILE, aligned
from support.fast.prepacked import Linear, linear
from support.models.architecture import Architecture
from support.models.weights import open_weights, whole_weights

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # (layer, q, k, v) -> (B, T, H * E)
Read = Callable[[Tensor, Tensor, Tensor], Tensor]  # (q, a layer's cached keys, its values) -> (B, 1, H * E)
FIRST_ROOM = 512  # positions that a CPU's cache starts with room for; untouched room takes no memory


def repeated_attention(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """q is (B, T, H, E); keys and values are (B, K, span, E). Returns (B, T, H * E)."""
    keys, values = (part.repeat_interleave(q.size(2) // part.size(1), dim=1) for part in (keys, values))
    return F.scaled_dot_product_attention(q.transpose(1, 2), keys, values, mask).transpose(1, 2).flatten(2)


def grouped_attention(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """The same for T = 1, with no copy: the H / K queries of a key head stand in as H / K positions."""
    B, K, _, E = keys.shape
    return F.scaled_dot_product_attention(q.reshape(B, K, -1, E), keys, values, mask).reshape(B, 1, -1)


def decode_attention(arch: Architecture, like: Tensor) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    noise = functools.partial(fallback.noise, device=like.device, dtype=like.dtype)
    q, kv = noise(3, 1, arch.heads, arch.head_width), noise(2, 4, arch.kv_heads, 32, arch.head_width)
    given = (q, *kv[:, :3, :, :16], noise(3, 1, 1, 16))
    return fallback.choose("decode attention", grouped_attention, repeated_attention, lambda way: way(*given))


@dataclass
class Layer:
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None  # (H + K, E)
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    heads: tuple[int, int]  # H and K
    eps: float
    residual_scale: float = 1.0


def before_attention(layer: Layer, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(B, T, D) -> queries (B, T, H, E), and keys and values (B, T, K, E)."""
    H, K = layer.heads
    qkv = layer.qkv(F.rms_norm(x, x.shape[-1:], layer.attention_norm, layer.eps))
    qk, v = qkv.unflatten(-1, (H + 2 * K, -1)).split([H + K, K], dim=2)
    if layer.qk_norm is not None:
        qk = F.rms_norm(qk, qk.shape[-1:], eps=layer.eps) * layer.qk_norm
    q, k = model.rotate(qk, cos, sin).split([H, K], dim=2)
    return q, k, v


def after_attention(layer: Layer, x: Tensor, mixed: Tensor) -> Tensor:
    x = x.add(layer.out(mixed), alpha=layer.residual_scale)
    gate, up = layer.gate_up(F.rms_norm(x, x.shape[-1:], layer.mlp_norm, layer.eps)).chunk(2, dim=-1)
    return x.add(layer.down(F.silu(gate) * up), alpha=layer.residual_scale)


class Cache:
    """Keys and values of S slots, (L, 2, S, K, T, E). On a CPU they are fp32, as its attention needs."""

    def __init__(self, arch: Architecture, slots: int, max_length: int, like: Tensor) -> None:
        self.max_length, self.zeroed = max_length, 0
        self.prompts = torch.full((slots, max_length), -1)  # each slot's first ids, where they are known
        # A GPU takes it all at once, so that running out of memory shows at the start.
        room = min(max_length, FIRST_ROOM) if like.is_cpu else max_length
        dtype = torch.float32 if like.is_cpu else like.dtype
        torch.cuda.empty_cache()
        self.kv = like.new_empty(arch.layers, 2, slots, arch.kv_heads, room, arch.head_width, dtype=dtype)
        self.reserve(0 if like.is_cpu else max_length)

    def reserve(self, length: int) -> None:
        """Make `length` positions ready. They are zeroed, since a masked NaN still poisons attention."""
        if length <= self.zeroed:
            return
        if length > self.kv.size(4):
            old = self.kv[..., : self.zeroed, :]
            self.kv = old.new_empty(*old.shape[:4], min(self.max_length, 2 * length), old.size(5))
            self.kv[..., : self.zeroed, :] = old
        ready = min(self.kv.size(4), length + 15)
        self.kv[..., self.zeroed : ready, :] = 0
        self.zeroed = ready

    def put(self, slot: int, kv: Tensor, prompt: Sequence[int] = ()) -> None:
        """Start a slot from (L, 2, K, T, E) keys and values, of which the first are those of `prompt`."""
        self.reserve(kv.size(3))
        self.kv[:, :, slot, :, : kv.size(3)] = kv
        self.prompts[slot] = -1
        self.prompts[slot, : len(prompt)] = torch.tensor(prompt)

    def get(self, slot: int, length: int) -> Tensor:
        return self.kv[:, :, slot, :, :length]


class Decoder:
    def __init__(self, arch: Architecture, weight: Callable[[str], Tensor]) -> None:
        """`weight` gives a whole tensor by its checkpoint name, on the device and in the dtype to use."""

        def fused(prefix: str, names: str, has_bias: bool) -> Linear:
            parts = [f"{prefix}.{name}_proj" for name in names.split()]
            bias = torch.cat([weight(f"{part}.bias") for part in parts]) if has_bias else None
            return linear(torch.cat([weight(f"{part}.weight") for part in parts]), bias)

        def layer(prefix: str) -> Layer:
            qk_norm = None
            if arch.qk_norm:
                q, k = (weight(f"{prefix}.self_attn.{name}_norm.weight") for name in "qk")
                qk_norm = torch.stack([q] * arch.heads + [k] * arch.kv_heads)
            return Layer(
                attention_norm=weight(f"{prefix}.input_layernorm.weight"),
                qkv=fused(f"{prefix}.self_attn", "q k v", arch.qkv_bias),
                qk_norm=qk_norm,
                out=fused(f"{prefix}.self_attn", "o", arch.out_bias),
                mlp_norm=weight(f"{prefix}.post_attention_layernorm.weight"),
                gate_up=fused(f"{prefix}.mlp", "gate up", arch.mlp_bias),
                down=fused(f"{prefix}.mlp", "down", arch.mlp_bias),
                heads=(arch.heads, arch.kv_heads),
                eps=arch.norm_eps,
                residual_scale=arch.residual_scale,
            )

        self.arch = arch
        self.table = weight("model.embed_tokens.weight")
        if self.table.is_cpu:
            cpu.suit(arch.width)
        self.layers = [layer(f"model.layers.{index}") for index in range(arch.layers)]
        self.final_norm = weight("model.norm.weight")
        self.head = linear(aligned(self.table if arch.tied else weight("lm_head.weight")))
        self.cos, self.sin = model.rope_table(arch, arch.context, like=self.table)
        self.before, self.after = before_attention, after_attention
        self.attention = decode_attention(arch, like=self.table)
        # The kernels replace `repeated_attention`, so none is used if an edit has changed what that computes.
        heads, unedited = (arch.heads, arch.kv_heads, arch.head_width), self.attention is grouped_attention
        self.flash = unedited and flash.usable(heads, like=self.table)
        self.lookup = unedited and cpu_attention.usable(heads, like=self.table)

    def states(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """(B, T) -> (B, T, D), before the final norm. `attend` is all that prefill and decode differ in."""
        x = self.table[ids] * self.arch.embedding_scale
        rope = model.rope_by_layer(self.arch, self.cos[positions], self.sin[positions])
        for index, (layer, (cos, sin)) in enumerate(zip(self.layers, rope, strict=True)):
            x = self.after(layer, x, attend(index, *self.before(layer, x, cos, sin)))
        return x

    def compile(self) -> None:
        """Fuse the small operations on either side of attention. The cache stays outside."""
        self.before = torch.compile(before_attention, **COMPILE)
        self.after = torch.compile(after_attention, **COMPILE)

    def logits(self, states: Tensor) -> Tensor:
        states = F.rms_norm(states, states.shape[-1:], self.final_norm, self.arch.norm_eps)
        return self.head(states / self.arch.logit_divisor)[..., : self.arch.tokens].float()  # no spare rows

    def prefill(self, ids: Tensor, lengths: Tensor, shared: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Read right-padded prompts that all follow the P positions cached in `shared`, (L, 2, 1, K, P, E).

        Returns (B, V) logits after each prompt's last token, and (L, 2, B, K, P + T, E) keys and values.
        """
        arch, (B, T) = self.arch, ids.shape
        P = 0 if shared is None else shared.size(4)
        kv = self.table.new_empty(arch.layers, 2, B, arch.kv_heads, P + T, arch.head_width)
        if shared is not None:
            kv[..., :P, :] = shared
        every = torch.arange(P + T, device=ids.device)
        visible = every <= every[P:, None]  # is_causal would align the first query with key 0, not key P

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            kv[layer, 0, :, :, P:], kv[layer, 1, :, :, P:] = k.transpose(1, 2), v.transpose(1, 2)
            return repeated_attention(q, kv[layer, 0], kv[layer, 1], visible)

        states = self.states(ids, every[P:], attend)
        return self.logits(states[torch.arange(B, device=ids.device), lengths - 1]), kv

    def reader(self, positions: Tensor, cache: Cache, span: int) -> Read:
        """One step's attention: each row sees its slot up to its own position."""
        B, like = len(positions), cache.kv
        unwritten = torch.arange(span, device=like.device) > positions.view(B, 1, 1, 1)
        mask = like.new_zeros(unwritten.shape).masked_fill_(unwritten, -torch.inf)
        return lambda q, k, v: self.attention(q.to(like), k[:B, :, :span], v[:B, :, :span], mask).to(q)

    def _kernel_reader(self, positions: Tensor, cache: Cache, span: int) -> Read:
        """The same numbers as `reader` gives, from a kernel that skips the masked keys."""
        if self.flash:  # on a GPU
            return functools.partial(flash.attention, rows=flash.layout(positions, cache.kv[0, 0]))
        prompts = cache.prompts[: len(positions), :span]
        seen = cpu_attention.lists(positions, prompts, self.arch.heads, cache.kv[0, 0])
        return functools.partial(cpu_attention.attention, seen=seen)

    def step(self, tokens: Tensor, positions: Tensor, cache: Cache, span: int) -> Tensor:
        """Feed one token to each of the first B slots; every position is below `span`. Returns (B, V)."""
        cache.reserve(span)
        slots = torch.arange(len(tokens), device=tokens.device)
        read = (self._kernel_reader if self.flash or self.lookup else self.reader)(positions, cache, span)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = cache.kv[layer]  # views: the cache is never copied
            keys[slots, :, positions], values[slots, :, positions] = k[:, 0].to(keys), v[:, 0].to(values)
            return read(q, keys, values)

        return self.logits(self.states(tokens[:, None], positions[:, None], attend)[:, 0])

    def stepper(self, cache: Cache, use_graphs: bool) -> cuda_graphs.Step:
        """`step` on this cache. Graphs hold the cache's address, so they live no longer than it does."""

        def step(tokens: Tensor, positions: Tensor, span: int) -> Tensor:
            return self.step(tokens, positions, cache, span)

        if not (use_graphs and self.table.is_cuda):
            return step
        logits = torch.empty(cache.kv.size(2), self.arch.tokens, device=self.table.device)
        return cuda_graphs.replayed(step, logits, cache.max_length, cuda_graphs.cuda_capture(), self.flash)


def from_policy(policy: model.Transformer, dtype: torch.dtype = torch.float32) -> Decoder:
    """The policy's present weights, gathered tensor by tensor. All ranks call this."""
    torch.cuda.empty_cache()  # or the copy would pin the update's large blocks, which the KV cache needs
    with memory_advice("copying the policy for the sampler", "use more ranks"):
        return Decoder(policy.arch, whole_weights(policy, dtype))


def from_checkpoint(
    name: str,
    tokenizer: model.Vocabulary,
    device: torch.device = model.CPU,
    dtype: torch.dtype = torch.float32,
) -> Decoder:
    blank = model.blank_model(name, tokenizer)
    read = open_weights(name, blank, tokenizer)
    with memory_advice(f"loading {name}", "use a device that holds the whole model"):
        return Decoder(blank.arch, lambda key: read(key).to(device, dtype))

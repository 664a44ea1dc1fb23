"""The transformer, with a language head (the policy) or a scalar head (the ORM and the value model).
It reads and writes the Hugging Face folders of Llama, Qwen2, Qwen3, Granite, Mistral and SmolLM3.

    load("HuggingFaceTB/SmolLM2-135M-Instruct").logits(ids)  # (B, T) -> (B, T, V)

Shapes, in every file: B sequences, T positions, N response tokens of a batch laid end to end,
M tokens of a batch without its padding and its repeated openings, D width, H query heads,
K key/value heads, E head width, L layers, V vocabulary. Parameters keep the checkpoint's names.
decoder.py is this model rearranged for sampling, so make any change of the architecture in both.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from support.errors import UserError, memory_advice
from support.fast import cpu
from support.fast import head as fused
from support.fast.layers import COMPILE, Linear, RMSNorm, causal_attention, linear
from support.fast.packing import Packing, pack_rows
from support.models import hub, lora
from support.models.architecture import Architecture, config_of, read_architecture, stretch
from support.models.weights import as_stored, open_weights, rows_to_learn, standardisation, whole_weights
from support.outputs import atomic
from support.training import ranks

CPU = torch.device("cpu")
Head = Literal["language", "scalar"]


def rope_angles(arch: Architecture, length: int, device: torch.device) -> Tensor:
    """(T, E/2). Made on use and in fp32: a stored buffer would be rounded by a cast to bf16."""
    exponents = torch.arange(0, arch.head_width, 2, device=device).float() / arch.head_width
    frequencies = stretch(1.0 / arch.rope["rope_theta"] ** exponents, arch.rope)
    return torch.outer(torch.arange(length, device=device).float(), frequencies)


def rope_table(arch: Architecture, length: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and signed sines that `rotate` takes, each (T, 1, E)."""
    angles = rope_angles(arch, length, like.device)[:, None]
    cos, sin = ((arch.qk_scale * part).to(like.dtype) for part in (angles.cos(), angles.sin()))
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (x[i], x[i + E/2]) by its position's angle. x is (..., heads, E)."""
    return x * cos + x.roll(x.size(-1) // 2, dims=-1) * sin


def rope_by_layer(arch: Architecture, cos: Tensor, sin: Tensor) -> list[tuple[Tensor, Tensor]]:
    """A layer without RoPE rotates by an angle of 0."""
    still = (torch.ones_like(cos), torch.zeros_like(sin)) if arch.no_rope else (cos, sin)
    return [still if layer in arch.no_rope else (cos, sin) for layer in range(arch.layers)]


class Attention(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.head_width = width = arch.head_width
        self.q_proj = Linear(arch.width, arch.heads * width, bias=arch.qkv_bias)
        self.k_proj = Linear(arch.width, arch.kv_heads * width, bias=arch.qkv_bias)
        self.v_proj = Linear(arch.width, arch.kv_heads * width, bias=arch.qkv_bias)
        self.o_proj = Linear(arch.heads * width, arch.width, bias=arch.out_bias)
        self.q_norm = RMSNorm(width, arch.norm_eps) if arch.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(width, arch.norm_eps) if arch.qk_norm else nn.Identity()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, layout: Packing) -> Tensor:
        heads = (len(x), -1, self.head_width)
        q = rotate(self.q_norm(self.q_proj(x).view(heads)), cos, sin)  # (M, H, E)
        k = rotate(self.k_norm(self.k_proj(x).view(heads)), cos, sin)  # (M, K, E)
        v = self.v_proj(x).view(heads)
        q, k, v = (layout.unpack(part).transpose(1, 2) for part in (q, k, v))  # (B, H or K, T, E)
        # Padding is on the right, so the causal mask already hides it from every real token.
        mixed = causal_attention(q, k, v)
        return self.o_proj(layout.pack(mixed.transpose(1, 2)).flatten(1))


class MLP(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.gate_proj = Linear(arch.width, arch.mlp_width, bias=arch.mlp_bias)
        self.up_proj = Linear(arch.width, arch.mlp_width, bias=arch.mlp_bias)
        self.down_proj = Linear(arch.mlp_width, arch.width, bias=arch.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.self_attn = Attention(arch)
        self.post_attention_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.mlp = MLP(arch)
        self.scale = arch.residual_scale

    def forward(self, *inputs: Any, recompute: bool = False) -> Tensor:
        """Recomputation is inside, so that a compiled block has one graph for both directions."""
        return checkpoint(self.compute, *inputs, use_reentrant=False) if recompute else self.compute(*inputs)

    def compute(self, x: Tensor, cos: Tensor, sin: Tensor, layout: Packing) -> Tensor:
        x = x.add(self.self_attn(self.input_layernorm(x), cos, sin, layout), alpha=self.scale)
        return x.add(self.mlp(self.post_attention_layernorm(x)), alpha=self.scale)


class Body(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.recompute = False  # keep only each block's input, and redo the block going backward
        self.dtype: torch.dtype | None = None  # of compute, where it is not that of the weights
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(arch.rows, arch.width), freeze=False)
        self.layers = nn.ModuleList(Block(arch) for _ in range(arch.layers))
        self.norm = RMSNorm(arch.width, arch.norm_eps)

    def forward(self, ids: Tensor, wanted: Tensor) -> Tensor:
        """(B, T) ids -> (N, D) the final states at the N `wanted` positions, row by row."""
        if ids.size(1) > (self.arch.window or ids.size(1)):
            raise UserError(f"{ids.size(1)} tokens would need sliding-window attention, which we lack")
        layout = pack_rows(ids, wanted)
        x = self.embed_tokens(layout.pack(ids)).to(dtype=self.dtype) * self.arch.embedding_scale  # (M, D)
        rope = (table[layout.positions()] for table in rope_table(self.arch, ids.size(1), like=x))
        for block, (cos, sin) in zip(self.layers, rope_by_layer(self.arch, *rope), strict=False):
            x = block(x, cos, sin, layout, recompute=self.recompute and torch.is_grad_enabled())
        return layout.select(self.norm(x), wanted)


def token_logprobs(
    states: Tensor, table: Tensor, targets: Tensor, temperature: float, adapter: lora.Adapter = lora.unchanged
) -> tuple[Tensor, Tensor]:
    """The log-probability of each target, and the entropy of each distribution. Both have gradients.

    support/fast/head.py gives the same numbers faster. If you edit this function, it runs in place of that.
    """
    logits = adapter(states, linear(states, table)).float()  # (N, V)
    logprobs = (logits / temperature).log_softmax(dim=-1)
    entropy = -(logprobs.exp() * logprobs).sum(dim=-1)
    return logprobs.gather(1, targets[:, None])[:, 0], entropy


class Transformer(nn.Module):
    """The alignment, stated once: a response token at position t is drawn from the state at t - 1.

    So its log-probability and its value both come from t - 1, and n tokens give n of each.
    """

    def __init__(self, arch: Architecture, head: Head = "language") -> None:
        super().__init__()
        self.arch, self.head = arch, head
        self.model = Body(arch)
        if head == "scalar":
            self.score = Linear(arch.width, 1, bias=False)
            self.mean, self.std = 0.0, 1.0  # scalars are standardised with the ORM's constants
        elif not arch.tied:
            self.lm_head = Linear(arch.width, arch.rows, bias=False)

    @property
    def device(self) -> torch.device:
        return self.model.norm.weight.device

    def output_layer(self) -> nn.Embedding | nn.Linear:
        if self.head == "scalar":
            return self.score
        return self.model.embed_tokens if self.arch.tied else self.lm_head

    def output_table(self) -> Tensor:
        return self.output_layer().weight

    def outputs(self, states: Tensor) -> Tensor:
        """(N, D) -> (N, V) from a language head, or (N, 1) from a scalar head."""
        return lora.of(self.output_layer())(states, linear(states, self.output_table()))

    def states_before(self, ids: Tensor, is_response: Tensor) -> Tensor:
        """(N, D) the state from which each response token was drawn."""
        return self.model(ids[:, :-1], is_response[:, 1:])

    def logits(self, ids: Tensor) -> Tensor:
        """(B, T) -> (B, T, V)"""
        states = self.model(ids, torch.ones_like(ids, dtype=torch.bool))
        return self.outputs(states).unflatten(0, ids.shape) / self.arch.logit_divisor

    def logprobs(self, ids: Tensor, is_response: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """(N,) log-probabilities of the response tokens, and (N,) entropies, as the sampler has them."""
        states, targets = self.states_before(ids, is_response), ids[is_response]
        rest = (temperature * self.arch.logit_divisor, lora.of(self.output_layer()))
        # Some tables have spare rows, which are no tokens.
        return fused.logprobs(token_logprobs, self.arch.tokens, states, self.output_table(), targets, *rest)

    def values(self, ids: Tensor, is_response: Tensor) -> Tensor:
        """(N,) the scalar before each response token is drawn."""
        return self.scalars(self.states_before(ids, is_response))

    def scores(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """(B,) the scalar at each row's last real token."""
        positions = torch.arange(ids.size(1), device=ids.device)
        is_real = (positions < lengths[:, None]) & (ids != self.arch.skipped_pad)
        return self.scalars(self.model(ids, positions == (positions * is_real).amax(dim=1, keepdim=True)))

    def scalars(self, states: Tensor) -> Tensor:
        return (self.outputs(states.float())[:, 0] - self.mean) / self.std


class Vocabulary(Protocol):
    """What a model needs from its tokenizer (coat.Tokenizer)."""

    size: int
    actions: dict[str, int]

    def fit_table(self, table: Tensor) -> Tensor: ...
    def save(self, folder: Path) -> dict[str, Any]: ...


def architecture(name: str, tokenizer: Vocabulary | None = None) -> Architecture:
    config = hub.read_json(hub.model_folder(name, weights=False) / "config.json")
    return read_architecture(config, name, tokenizer.size if tokenizer else None)


def blank_model(name: str, tokenizer: Vocabulary | None = None, head: Head = "language") -> Transformer:
    """A model with shapes but no weights."""
    with torch.device("meta"):
        return Transformer(as_stored(architecture(name, tokenizer), name), head)


def shard_weights(model: Transformer, device: torch.device, dtype: torch.dtype) -> None:
    """FSDP2: each rank stores a slice of every weight, of its gradient and of its optimiser state.

    The ranks gather one block at a time in `dtype`, run it on their own rows, and free it again.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    mesh, precision = ranks.mesh(device), MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):  # the model itself takes what is in no block
        sharded = fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        # Our losses are divided by counts over all ranks, so gradients must be summed, not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    for method in ("logits", "logprobs", "values", "scores"):  # we call these in place of `forward`
        register_fsdp_forward_method(model, method)


def load(
    name: str | Path,
    tokenizer: Vocabulary | None = None,
    *,
    head: Head = "language",
    new_head: bool = False,
    device: torch.device = CPU,
    dtype: torch.dtype = torch.float32,
    frozen: bool = False,
    recompute: bool | None = None,
    shard: bool = True,
    compile: bool = False,
    lora_rank: int = 0,
    seed: int = 0,
) -> Transformer:
    """Read a folder, a run or a hub name, one tensor at a time. Under torchrun it is sharded,
    unless `shard` is false, which suits a frozen model that each rank uses at its own pace.

    `tokenizer` fits the tables to its tokens. `new_head` says that the scalar head will be trained anew,
    from zero if there is none. Compute is in `dtype`, and so are frozen weights. Weights that learn are
    fp32, since bf16 would round their updates away. With a `lora_rank`, only adapters learn.
    """
    model = blank_model(str(name), tokenizer, head)
    arch, body, read = model.arch, model.model, open_weights(str(name), model, tokenizer, new_head)
    body.recompute = device.type == "cuda" if recompute is None else recompute
    if head == "scalar":
        model.mean, model.std = standardisation(str(name), arch)
        model.arch = replace(arch, skipped_pad=-1) if new_head else arch
    if frozen or lora_rank:
        model.to(dtype).requires_grad_(False)
    if lora_rank and not frozen:  # the rows of untrained tokens and the scalar head learn in full
        tokens = rows_to_learn(model, tokenizer, read)
        rows = [0] if head == "scalar" else tokens
        lora.attach(body.layers, lora_rank, {body.embed_tokens: tokens, model.output_layer(): rows})
    if compile:
        for block in body.layers:
            block.compile(**COMPILE)
    mixed = model.output_table().dtype != dtype
    if shard and (ranks.count() > 1 or (mixed and device.type == "cuda")):
        shard_weights(model, device, dtype)
    elif mixed:
        body.dtype = dtype
    if device == CPU:
        cpu.suit(arch.width)
    with memory_advice(f"loading {name}", "use --lora-rank or more ranks (ppo.py --plan tells which)"):
        model.to_empty(device=device)
    for key, tensor in model.state_dict().items():
        ranks.fill(tensor, lora.first_value(model, key, seed) if ".lora." in key else read(key))
    return model


def export_config(model: Transformer, dtype: torch.dtype) -> dict[str, Any]:
    if model.head == "language":
        return config_of(model.arch, "ForCausalLM", dtype)
    scalar = {"num_labels": 1, "mean": model.mean, "std": model.std}
    return config_of(model.arch, "ForSequenceClassification", dtype) | scalar


def save(
    model: Transformer, tokenizer: Vocabulary, folder: str | Path, dtype: torch.dtype = torch.float32
) -> None:
    """Write a folder that transformers opens. It appears whole or not at all. All ranks call this."""
    draft, read = atomic.beside(Path(folder), ".tmp"), whole_weights(model, dtype)

    def finish() -> None:
        token_ids = tokenizer.save(draft)
        if model.head == "scalar" and token_ids.get("pad_token_id") in (None, token_ids["eos_token_id"][0]):
            token_ids["pad_token_id"] = None  # or transformers would skip the end token, where we score
        atomic.write_json(draft / "config.json", export_config(model, dtype) | token_ids)
        atomic.publish(draft, Path(folder))

    with atomic.removed_on_failure(draft):
        ranks.on_first(lambda: atomic.empty_folder(draft))
        sizes = {k: p.numel() * dtype.itemsize for k, p in model.named_parameters() if ".lora." not in k}
        hub.write_tensors(draft, sizes, read)
        ranks.on_first(finish)

"""Read a model's config.json as an Architecture, as transformers would, and write it back."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from support.errors import UserError

FAMILIES = {
    "llama": "Llama",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "granite": "Granite",
    "mistral": "Mistral",
    "smollm3": "SmolLM3",
}
_DEFAULTS: dict[str, dict[str, Any]] = {  # of transformers, where a family's are not Llama's
    "qwen3": {"head_dim": 128},
    "mistral": {"sliding_window": 4096},
    "smollm3": {
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "sliding_window": None,
        "max_window_layers": 0,
    },
}
_LONGEST = 4096  # the paper's prompt and response together: a window this long never has to slide
TRAINED = "original_max_position_embeddings"  # the context before it was stretched
LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", TRAINED)
ROPE_KEYS = {"default": (), "llama3": LLAMA3_ROPE, "yarn": ("factor",)}
_OF_A_HEAD = ("value_head_prefix", "mean", "std", "id2label", "label2id", "num_labels")
STALE = ("auto_map", "_name_or_path", *_OF_A_HEAD)  # keys of a config that do not hold for what we save


@dataclass(frozen=True)
class Architecture:
    config: dict[str, Any]  # config.json, kept for saving
    rows: int  # of the embedding table
    tokens: int  # ids that the tokenizer has; Qwen's tables have spare rows beyond them
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    norm_eps: float
    rope: dict[str, Any]
    tied: bool  # the language head is the embedding table
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    qk_scale: float = 1.0  # multiplies queries and keys as they are rotated (YaRN and Granite)
    embedding_scale: float = 1.0  # Granite's, as are the next two
    residual_scale: float = 1.0  # multiplies what attention and the MLP add to the state
    logit_divisor: float = 1.0
    no_rope: tuple[int, ...] = ()  # SmolLM3's layers that leave queries and keys unrotated
    window: int | None = None  # Mistral's attention would slide beyond this, so the context ends here
    skipped_pad: int = -1  # a scalar head reads the last token that is not this one


def read_architecture(config: dict[str, Any], where: str, tokens: int | None = None) -> Architecture:
    family, stored = config.get("model_type"), config
    if family not in FAMILIES:
        raise UserError(
            f"{where}: unsupported architecture {family!r}; supported: {', '.join(FAMILIES)}. "
            "docs/extending.md shows how to add a family"
        )
    config = _DEFAULTS.get(family, {}) | config
    window = config["sliding_window"] if family == "mistral" else None
    unsupported = {
        f"activation {config.get('hidden_act')!r}": config.get("hidden_act", "silu") != "silu",
        "sliding-window attention": slides(config)
        or (window and window < min(_LONGEST, config.get("max_position_embeddings", _LONGEST))),
        "quantised weights": config.get("quantization_config"),
    }
    for feature, present in unsupported.items():
        if present:
            raise UserError(f"{where}: unsupported {feature}")
    try:
        width, heads = config["hidden_size"], config["num_attention_heads"]
        head_width = config.get("head_dim") or width // heads
        rope = read_rope(config, where)
        arch = Architecture(
            config=stored,
            rows=max(config["vocab_size"], tokens or 0),
            tokens=tokens or config["vocab_size"],
            width=width,
            mlp_width=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_width=head_width,
            context=min(config["max_position_embeddings"], window or 2**63),
            norm_eps=config.get("rms_norm_eps", 1e-6),
            rope=rope,
            tied=config.get("tie_word_embeddings", False),
            qkv_bias=family == "qwen2" or config.get("attention_bias", False),
            out_bias=family != "qwen2" and config.get("attention_bias", False),
            mlp_bias=family in ("llama", "granite", "smollm3") and config.get("mlp_bias", False),
            qk_norm=family == "qwen3",
            qk_scale=yarn_scale(rope),
            no_rope=_layers_without_rope(config) if family == "smollm3" else (),
            window=window,
            skipped_pad=_skipped_pad(config),
        )
    except KeyError as error:
        raise UserError(f"{where}: config.json has no {error}") from None
    if family != "granite":
        return arch
    return replace(
        arch,  # Granite's scores are q k' times its multiplier, in place of 1 / sqrt(E)
        qk_scale=arch.qk_scale * math.sqrt(config.get("attention_multiplier", 1.0) * math.sqrt(head_width)),
        embedding_scale=config.get("embedding_multiplier", 1.0),
        residual_scale=config.get("residual_multiplier", 1.0),
        logit_divisor=config.get("logits_scaling", 1.0),
    )


def _layers_without_rope(config: dict[str, Any]) -> tuple[int, ...]:
    """`no_rope_layers` holds 1 for a layer that does have RoPE."""
    every, layers = config.get("no_rope_layer_interval", 4), range(config["num_hidden_layers"])
    has_rope = config.get("no_rope_layers") or [(layer + 1) % every for layer in layers]
    return tuple(layer for layer in layers if not has_rope[layer])


def _skipped_pad(config: dict[str, Any]) -> int:
    """transformers never reads a classifier's score at a pad, even if the pad is also its end token.

    Ours and OpenRLHF's are read at the very last token. Their configs state a mean or the head's name.
    """
    is_classifier = any(name.endswith("SequenceClassification") for name in config.get("architectures") or ())
    theirs = is_classifier and not {"mean", "value_head_prefix"} & set(config)
    return config["pad_token_id"] if theirs and config.get("pad_token_id") is not None else -1


def slides(config: dict[str, Any]) -> bool:
    """Does any layer attend through a window? Some configs set the flag, and exempt every layer."""
    if not config.get("use_sliding_window") or config.get("sliding_window", 4096) is None:
        return False
    if kinds := config.get("layer_types"):
        return "sliding_attention" in kinds
    return config.get("max_window_layers", 28) < config.get("num_hidden_layers", 0)


def read_rope(config: dict[str, Any], where: str) -> dict[str, Any]:
    # transformers 4 writes rope_theta and rope_scaling; transformers 5 writes rope_parameters.
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    for form in (config.get("rope_parameters"), config.get("rope_scaling")):
        if form:
            rope |= form | {"rope_type": form.get("rope_type", form.get("type", "default"))}
    kind = rope.setdefault("rope_type", "default")
    if kind not in ROPE_KEYS:
        raise UserError(f"{where}: unsupported RoPE type {kind!r}")
    if lacking := [key for key in ROPE_KEYS[kind] if rope.get(key) is None]:
        raise UserError(f"{where}: unsupported {kind} RoPE without {', '.join(lacking)}")
    if kind == "yarn":
        rope[TRAINED] = config.get(TRAINED) or rope.get(TRAINED) or config["max_position_embeddings"]
    return rope


def stretch(frequencies: Tensor, rope: dict[str, Any]) -> Tensor:
    """Lengthen the context: slow the long waves by a factor, keep the short, and blend those between."""
    if rope["rope_type"] == "default":
        return frequencies
    if rope["rope_type"] == "llama3":
        turns = frequencies * rope[TRAINED] / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
    else:  # YaRN blends by a wave's number, from the one that turns beta_fast times to beta_slow
        waves = len(frequencies)
        first, last = (
            waves * math.log(rope[TRAINED] / (2 * math.pi * count), rope["rope_theta"])
            for count in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        )
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * waves - 1)
        numbers = torch.arange(waves, device=frequencies.device)
        kept = 1 - ((numbers - first) / (last - first or 0.001)).clamp(0, 1)
    return kept * frequencies + (1 - kept) * frequencies / rope["factor"]


def yarn_scale(rope: dict[str, Any]) -> float:
    """YaRN also sharpens attention, by the logarithm of its factor."""
    if rope["rope_type"] != "yarn":
        return 1.0
    growth = 0.1 * math.log(max(rope["factor"], 1))
    above, below = rope.get("mscale"), rope.get("mscale_all_dim")
    usual = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return rope.get("attention_factor") or usual


def config_of(arch: Architecture, task: str, dtype: torch.dtype) -> dict[str, Any]:
    """`task` ends the name of the class in transformers. RoPE is stated in both of its forms."""
    config = {key: value for key, value in arch.config.items() if key not in STALE}
    scaling = {key: value for key, value in arch.rope.items() if key != "rope_theta"}
    config |= {
        "architectures": [FAMILIES[config["model_type"]] + task],
        "vocab_size": arch.rows,
        "tie_word_embeddings": arch.tied,
        "rope_theta": arch.rope["rope_theta"],
        "rope_scaling": None if arch.rope["rope_type"] == "default" else scaling,
        "rope_parameters": arch.rope,
    }
    config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")
    return config

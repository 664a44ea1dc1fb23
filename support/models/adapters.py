"""A LoRA adapter that the PEFT library saved, added to its base's weights as they are read."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from support.errors import UserError
from support.models import hub

Read = Callable[[str], Tensor]
PREFIX = "base_model.model."
FREE = re.compile(  # settings that we follow, or that do not affect the result
    r"r|lora_alpha|use_rslora|(rank|alpha|layers)_pattern|(target|exclude)_modules|layers_to_transform"
    r"|modules_to_save|base_model_name_or_path|lora_dropout|inference_mode|auto_mapping|peft_version"
    r"|megatron_core|qalora_group_size"
)
# Any other must be unset, or one of these. Other first weights, such as PiSSA's, change the base too.
PLAIN = re.compile("peft_type=LORA|task_type=CAUSAL_LM|bias=none|init_lora_weights=(True|gaussian)")


def _pair(module: str) -> list[str]:
    return [f"{PREFIX}{module}.lora_{side}.weight" for side in "AB"]


def _among(module: str, names: Any) -> bool:
    """PEFT names modules by a regular expression, or by a list of the ends of their names."""
    if isinstance(names, str):
        return names == "all-linear" or bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names or ())


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    """alpha / r, or alpha / sqrt(r) in rsLoRA. PEFT would pass over a module that its config leaves out."""

    def chosen(name: str, patterns: str) -> float:
        listed = (config.get(patterns) or {}).items()
        return next((v for key, v in listed if re.fullmatch(rf"(.*\.)?({key})", module)), config.get(name, 8))

    layers = re.findall(r"\d+", str(config.get("layers_to_transform")))  # a number, or a list of them
    targeted = _among(module, config.get("target_modules") or "all-linear")
    targeted &= not layers or any(f".{layer}." in module for layer in layers)
    if not targeted or _among(module, config.get("exclude_modules")) or rank != chosen("r", "rank_pattern"):
        raise ValueError(f"its config disagrees with its weights about {module}")
    return chosen("lora_alpha", "alpha_pattern") / rank ** (0.5 if config.get("use_rslora") else 1)


def applied(name: str, keys: set[str], read_base: Read) -> Read:
    """A reader of the weights `keys` with the model's adapter. What we cannot match is refused."""
    folder, scales = hub.model_folder(name), {}
    config, file = hub.read_json(folder / hub.ADAPTER), hub.open_tensors(folder / hub.ADAPTER_WEIGHTS)
    stored = set(file.keys())
    try:
        for key, value in config.items():
            if value and not FREE.fullmatch(key) and not PLAIN.fullmatch(f"{key}={value}"):
                raise ValueError(f"it has {key} = {value!r:.40}")
        for key in sorted(stored):
            module, _, part = key.removeprefix(PREFIX).removesuffix(".weight").rpartition(".lora_")
            if key in (pair := _pair(module)) and {*pair} <= stored and f"{module}.weight" in keys:
                rank = file.get_slice(key).get_shape()[part == "B"]  # A is (r, in), and B is (out, r)
                scales[f"{module}.weight"] = _scale(config, module, rank)
            elif not (key in {PREFIX + k for k in keys} and _among(part, config.get("modules_to_save"))):
                raise ValueError(f"it has the tensor {key}")
    except (ValueError, TypeError, AttributeError, re.error) as error:
        remedy = "merge the adapter into its base first, with PEFT's merge_and_unload()"
        raise UserError(f"{name}: unsupported adapter, since {error}; {remedy}") from None

    def read(key: str) -> Tensor:
        weight = file.get_tensor(PREFIX + key) if PREFIX + key in stored else read_base(key)
        if key not in scales:
            return weight
        A, B = (file.get_tensor(part).float() for part in _pair(key.removesuffix(".weight")))
        if (len(B), A.size(1)) != weight.shape:
            raise UserError(f"{name}: the adapter does not fit {key}, so it was trained on another base")
        return weight.float().addmm(B, A, alpha=scales[key])

    return read

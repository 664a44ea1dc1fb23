"""Read a model's weights one at a time, from a folder or from the ranks, with any adapters merged in."""

from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from support.errors import UserError
from support.models import adapters, hub, lora
from support.models.adapters import Read
from support.models.architecture import Architecture, read_architecture
from support.training import ranks

TABLES = EMBEDDING, OUTPUT = ("model.embed_tokens.weight", "lm_head.weight")


def _stored(name: str) -> tuple[set[str], Read]:
    """The names of a folder's tensors, and a reader of them that merges any adapters in."""
    folder = hub.model_folder(name)
    files = hub.tensor_files(folder)

    def read(key: str) -> Tensor:
        tensor = lora.merged(key, files, lambda k: hub.open_tensors(files[k]).get_tensor(k))
        if tensor.itemsize < 2 or not tensor.is_floating_point():
            raise UserError(f"{name}: unsupported quantised weights: {key} is {tensor.dtype}")
        return tensor

    if not (folder / hub.ADAPTER).exists():
        return set(files), read
    # PEFT can change one use of a tied table and leave the other, so each is read under its own name.
    tied = OUTPUT not in files and read_architecture(hub.read_json(folder / "config.json"), name).tied
    keys = {*files, OUTPUT} if tied and "score.weight" not in files else set(files)
    return keys, adapters.applied(name, keys, lambda key: read(key if key in files else EMBEDDING))


def as_stored(arch: Architecture, name: str) -> Architecture:
    """As in transformers, a stored head that differs from the embedding overrules a tied config."""
    if not (arch.tied and any(hub.model_folder(name).glob("*.safetensors"))):
        return arch
    keys, read = _stored(name)
    return replace(arch, tied=torch.equal(read(EMBEDDING), read(OUTPUT))) if set(TABLES) <= keys else arch


def standardisation(name: str, arch: Architecture) -> tuple[float, float]:
    """The mean and std of a scalar head. Our head has no bias, so a stored one is taken from the mean."""
    (keys, read), bias = _stored(name), arch.config.get("value_head_prefix", "score") + ".bias"
    mean, std = float(arch.config.get("mean", 0)), float(arch.config.get("std", 1))
    return mean - (read(bias).item() if bias in keys else 0), std


def open_weights(name: str, blank: Any, tokenizer: Any = None, new_head: bool = False) -> Read:
    """Check that a checkpoint has every tensor of the model `blank`. Returns a reader of one by name."""
    keys, read_stored = _stored(name)
    shapes = {key: parameter.shape for key, parameter in blank.named_parameters()}
    stored_as = {key: key for key in shapes}
    if blank.arch.tied and EMBEDDING not in keys and OUTPUT in keys:  # one table, under its other name
        stored_as[EMBEDDING] = OUTPUT
    if blank.head == "scalar":
        stored_as["score.weight"] = blank.arch.config.get("value_head_prefix", "score") + ".weight"
    elif "score.weight" in keys and OUTPUT not in keys:  # tied, it would load and babble
        raise UserError(f"{name} is a reward or value model, and cannot write text")
    for key, stored in stored_as.items():
        if stored not in keys and not (new_head and key == "score.weight"):
            hint = ", so it is not a reward model" if key == "score.weight" else ""
            raise UserError(f"{name}: the checkpoint has no tensor {stored}{hint}")
    # Another head is harmless, and so is RoPE's table. Any other tensor was meant to change the result.
    body = (key for key in keys - {*stored_as.values(), OUTPUT} if key.startswith(("model.", "lm_head.")))
    if unused := sorted(key for key in body if ".lora." not in key and ".rotary_emb." not in key):
        cause = "quantised weights" if "scale" in unused[0] else "weights, which config.json has no place for"
        raise UserError(f"{name}: unsupported {cause}: {unused[0]}")

    def read(key: str) -> Tensor:
        if stored_as[key] not in keys:
            return torch.zeros(shapes[key])  # a new scalar head starts at zero
        tensor = read_stored(stored_as[key])
        if tokenizer and key in TABLES:
            tensor = tokenizer.fit_table(tensor)
        if tensor.shape != shapes[key]:
            raise UserError(f"{name}: {key} is {[*tensor.shape]}, but config.json implies {[*shapes[key]]}")
        return tensor

    return read


def rows_to_learn(blank: Any, tokenizer: Any, read: Read) -> list[int]:
    """The tokens whose rows LoRA trains in full: our own, and those that a reply needs and the base lacks.

    A token that was never trained has nearly the output row of another such token, or the mean row, or
    zero. While that row is frozen, no state can make the token more likely than all others. SmolLM2-135M's
    <|im_end|> is 2% of a typical distance from its neighbour in the base model, and 20% once it is tuned.
    """
    ours = list(tokenizer.actions.values()) if tokenizer else []
    if not tokenizer or blank.head == "scalar":
        return ours
    needed = tokenizer.reply_ids
    if tokenizer.lora_rows:  # the checkpoint that will be read holds their ids
        return [*ours, *needed][: tokenizer.lora_rows]
    table = read(EMBEDDING if blank.arch.tied else OUTPUT).float()
    points = torch.cat([table[needed], table.mean(dim=0, keepdim=True)])
    distances = torch.cdist(points, table, compute_mode="donot_use_mm_for_euclid_dist")  # with no copy
    gaps = torch.stack([distances[:-1].kthvalue(2).values, distances[-1, needed], table[needed].norm(dim=1)])
    return ours + list(compress(needed, gaps.amin(dim=0) < distances[-1].median() / 10))


def parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def whole_weights(model: nn.Module, dtype: torch.dtype) -> Read:
    """A reader that gathers one weight from all ranks, with its adapter merged in. All ranks call it."""
    tensors = model.state_dict()
    return lambda name: lora.merged(
        name, tensors, lambda key: ranks.whole(tensors[key], tensors[key].dtype if ".lora." in key else dtype)
    )

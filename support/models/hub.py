"""Hugging Face model folders: find one, and read and write its tensors one at a time."""

import atexit
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from support.data.fields import MAX_DEPTH, is_too_deep
from support.errors import UserError, hub_refusal
from support.metrics import say
from support.outputs import atomic
from support.training import checkpoint_files, ranks

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"  # PEFT's
SHARD_BYTES = 5 * 10**9
DESCRIPTION = (  # what we read of a model, besides its weights
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)


def checkpoint_of(run: str) -> Path | None:
    return checkpoint_files.find(Path(os.path.expanduser(run)))


def model_folder(name: str, weights: bool = True) -> Path:
    """The folder of a model, a run, a checkpoint or a hub name. Without `weights`, none are fetched."""
    folder = _found(name, weights)
    is_adapter_alone = (folder / ADAPTER).is_file() and not (folder / "config.json").is_file()
    return with_base(folder.resolve(), weights) if is_adapter_alone else folder


def _found(name: str, weights: bool) -> Path:
    path = Path(os.path.expanduser(name))
    for folder in (path, path / "model"):
        if (folder / "config.json").is_file() or (folder / ADAPTER).is_file():
            return folder
    if checkpoint := checkpoint_of(name):
        return checkpoint if (checkpoint / "config.json").is_file() else described(checkpoint)
    if (path / "settings.json").is_file():
        raise UserError(f"{name} is a run with no model/ or checkpoint yet; run its command again to get one")
    if path.exists():
        raise UserError(f"{name} is not a model folder: it has no config.json")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise UserError(f"{name}: no such model folder")
    return download(name, weights)


def linked(files: dict[str, Path]) -> Path:
    """A folder of links to these files, which lasts as long as the process."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, file in files.items():
        if file.exists():
            (folder / name).symlink_to(file.resolve())
    return folder


@cache
def with_base(adapter: Path, weights: bool) -> Path:
    """A folder that holds an adapter's files beside those of the base model that it names."""
    try:
        base = _found(str(read_json(adapter / ADAPTER).get("base_model_name_or_path")), weights)
    except UserError as error:
        raise UserError(f"{adapter} is an adapter, and needs the base that it names: {error}") from None
    if (base / ADAPTER).exists():
        raise UserError(f"{adapter}: its base is an adapter too; merge that first")
    has_own = (adapter / "tokenizer_config.json").exists()  # which these files of the base would overrule
    stale = ("chat_template.jinja", "special_tokens_map.json") if has_own else ()
    files = [*(file for file in base.iterdir() if file.name not in stale), *adapter.iterdir()]
    return linked({file.name: file for file in files})


@cache
def described(checkpoint: Path) -> Path:
    """A temporary folder with the config and tokenizer that checkpoints of version 0.1.0 lack.

    They are those of the run's --model. `tokenizer.read_files` adds the tokens that the run added.
    """
    run, stored = checkpoint.parents[1], checkpoint_files.Checkpoint(checkpoint)
    try:
        start = read_json(run / "settings.json").get("model", run / "model")
        source = model_folder(str(run / "model" if (run / "model").is_dir() else start), weights=False)
    except UserError as error:
        raise UserError(
            f"{checkpoint} has no tokenizer, and needs that of its run's --model: {error}"
        ) from None
    folder = linked({name: source / name for name in DESCRIPTION if name != "config.json"})
    rows, _ = stored.shapes[stored.prefix + "model.embed_tokens.weight"]
    changed = {"vocab_size": rows, "mean": 0.0, "std": 1.0, "value_head_prefix": "score"}
    atomic.write_json(folder / "config.json", read_json(source / "config.json") | changed)
    (folder / "checkpoint").mkdir()
    (folder / "checkpoint" / "step-0").symlink_to(checkpoint)  # where `tensor_files` will find it
    return folder


def is_described(folder: Path) -> bool:
    """Did `described` make it? Then its tokenizer still lacks the tokens that the run added."""
    return (folder / "checkpoint" / "step-0").is_symlink()


@cache
def download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download, utils

    watched = weights and ranks.rank() == 0 and sys.stderr.isatty()
    if hidden := not watched and not utils.are_progress_bars_disabled():
        utils.disable_progress_bars()
    patterns = ["*.json", "*.jinja"] + ["*.safetensors"] * weights  # never a pickle
    others = ["*/*", "consolidated*"]  # the same weights in other layouts
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=others))
    except Exception as error:  # the client raises its own, its HTTP library's and OS errors
        reason = hub_refusal(error)
        raise UserError(f"{name} is not a folder here, and the hub did not give it: {reason}") from None
    finally:
        if hidden:  # the switch is global, and the weights may be fetched next
            utils.enable_progress_bars()


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON, or nested too deeply: {error}") from None
    if not isinstance(value, dict) or is_too_deep(value):
        raise UserError(f"{path}: expected a JSON object, nested at most {MAX_DEPTH} deep")
    return value


def open_tensors(path: Path) -> Any:
    if path.is_dir():
        return checkpoint_files.Checkpoint(path)
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path}: missing or damaged: {error}") from None


@cache
def verified_names(checkpoint: Path, changed: int) -> list[str]:
    """A checkpoint's tensors. `changed` only keys the cache, since verifying reads them all."""
    say(f"reading the weights of {checkpoint}")
    stored = checkpoint_files.Checkpoint(checkpoint)
    stored.verify(stored.prefix)
    return stored.keys()


def tensor_files(folder: Path) -> dict[str, Path]:
    """Which file holds each tensor. The index decides, unless all the files that it lists are gone."""
    listed = read_json(folder / INDEX, required=False).get("weight_map", {})
    if listed and (
        any((folder / file).exists() for file in listed.values()) or not (folder / SINGLE).exists()
    ):
        held = {file: set(open_tensors(folder / file).keys()) for file in set(listed.values())}
        return {name: folder / file for name, file in listed.items() if name in held[file]}
    if (folder / SINGLE).exists():
        return dict.fromkeys(open_tensors(folder / SINGLE).keys(), folder / SINGLE)
    if checkpoint := checkpoint_files.find(folder):
        changed = max(file.stat().st_ctime_ns for file in checkpoint.iterdir())
        return dict.fromkeys(verified_names(checkpoint, changed), checkpoint)
    raise UserError(f"{folder} has no {SINGLE} or {INDEX}; pickled weights (.bin, .pt) are never loaded")


def write_tensors(folder: Path, sizes: dict[str, int], read: Callable[[str], Tensor]) -> None:
    """Write tensors of these `sizes` in bytes, holding one shard at a time. All ranks read; rank 0 writes."""
    from huggingface_hub import split_state_dict_into_shards_factory as split

    def write(file: str, shard: dict[str, Tensor]) -> None:
        try:
            save_file(shard, folder / file, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write to {folder}: {error}") from None

    pattern = "model{suffix}.safetensors"
    shards = split(sizes, get_storage_size=int, filename_pattern=pattern, max_shard_size=SHARD_BYTES)
    for file, names in shards.filename_to_tensors.items():
        whole = ((name, read(name)) for name in names)
        ranks.on_first(partial(write, file, {k: t.cpu().contiguous() for k, t in whole if ranks.rank() == 0}))
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        ranks.on_first(lambda: atomic.write_json(folder / INDEX, index))

"""Find and read a `checkpoint/step-N/`: torch's distributed format, written by any number of ranks."""

import dataclasses
import functools
import io
import json
import pickle
import re
import warnings
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from support.errors import UserError

CHECKSUMS, METADATA = "checksums.json", ".metadata"
HARMLESS = re.compile(  # all that torch's own metadata refers to
    r"torch (Size|float32|bfloat16|int64)|torch.serialization _get_layout|pathlib(._local)? PosixPath"
    r"|torch.distributed.checkpoint.(metadata|filesystem) "
    r"(\w*Metadata|MetadataIndex|StorageMeta|TensorProperties|_MEM_FORMAT_ENCODING|_StorageInfo)"
)


def saved_steps(run: Path) -> list[int]:
    names = (path.name.removeprefix("step-") for path in (run / "checkpoint").glob("step-*"))
    return sorted(int(name) for name in names if name.isdigit())


def find(path: Path) -> Path | None:
    """`path` if it is a checkpoint; a run's newest if it is a run."""
    if steps := saved_steps(path):
        return (path / "checkpoint" / f"step-{steps[-1]}").resolve()
    return path.resolve() if any(path.glob("*.distcp")) else None


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            crc = zlib.crc32(chunk, crc)
    return crc


def damaged(folder: Path, files: Iterable[str] | None = None, share: slice = slice(None)) -> Path | None:
    """The first of `files`, or of a `share` of all, whose bytes have changed. torch would often load it."""
    path = folder / CHECKSUMS
    with suppress(OSError, ValueError, KeyError):
        expected = json.loads(path.read_text())
        for file in sorted(files or expected)[share]:
            if expected[file] != checksum(path := folder / file):
                return path
        return None
    return path


class Unpickler(pickle.Unpickler):
    """The metadata is a pickle, and a checkpoint may be a stranger's. This runs none of their code."""

    def find_class(self, module: str, name: str) -> Any:
        if not HARMLESS.fullmatch(f"{module} {name}"):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


@functools.lru_cache(maxsize=1)
def tensor_metadata(pickled: bytes) -> Any:
    """Without the entries that are no tensors, which torch would unpickle too."""
    metadata = Unpickler(io.BytesIO(pickled)).load()
    tensors = {key: entry for key, entry in metadata.state_dict_metadata.items() if hasattr(entry, "size")}
    return dataclasses.replace(metadata, state_dict_metadata=tensors)


class Checkpoint:
    """`keys` and `get_tensor` give the first trained model's weights, as a safetensors file would."""

    def __init__(self, folder: Path) -> None:
        try:
            self.folder, self.metadata = folder, tensor_metadata((folder / METADATA).read_bytes())
        except Exception as error:  # a damaged pickle may raise anything
            raise UserError(f"{folder / METADATA} is damaged or missing: {error}") from None
        self.shapes = {key: entry.size for key, entry in self.metadata.state_dict_metadata.items()}
        self.prefix = next(iter(self.shapes)).partition(".")[0] + ".model."

    def load(self, state: dict[str, Any], alone: bool = False) -> None:
        """Fill the tensors of `state` in place. Unless `alone`, all ranks call this."""
        import torch.distributed.checkpoint as dcp  # a slow import, which most models do not need

        reader: Any = dcp.FileSystemReader(self.folder)
        reader.read_metadata = lambda *_, **__: self.metadata
        with warnings.catch_warnings(action="ignore"):  # that there is only one process
            dcp.load(state, storage_reader=reader, no_dist=alone)

    def verify(self, prefix: str = "") -> None:
        """Check the files that hold the tensors under `prefix`."""
        places = self.metadata.storage_data.items()
        files = {place.relative_path for key, place in places if key.fqn.startswith(prefix)}
        if path := damaged(self.folder, {METADATA, *files}):
            raise UserError(f"{path} is damaged or missing; name an earlier checkpoint")

    def keys(self) -> list[str]:
        return [key.removeprefix(self.prefix) for key in self.shapes if key.startswith(self.prefix)]

    def get_tensor(self, name: str) -> torch.Tensor:
        entry = self.metadata.state_dict_metadata[self.prefix + name]
        tensor = torch.empty(entry.size, dtype=entry.properties.dtype)
        self.load({self.prefix + name: tensor}, alone=True)
        return tensor

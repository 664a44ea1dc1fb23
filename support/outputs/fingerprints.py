"""What identifies a run's inputs: their content, wherever they are and whatever they are called."""

import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from support.data.sources import local_file
from support.models import hub
from support.training import checkpoint_files

READ: dict[str, Any] = {}  # a hash of the rows read from each source that is no local file, such as a pipe
_IMPORT = re.compile(r"^[ \t]*(?:from ([\w.]+) )?import (\([^)]*|.*)", re.MULTILINE)


def noted(source: str, rows: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """`rows`, hashed on their way if the source cannot simply be read again."""
    READ[source], needed = hashlib.sha256(), not local_file(source)
    for where, row in rows:
        if needed:
            READ[source].update(ascii(row).encode())
        yield where, row


def model_files(path: Path) -> list[Path]:
    """The files that decide what a local model is. A README beside them does not."""
    if (path / hub.ADAPTER).is_file():  # its base counts too
        path = hub.model_folder(str(path))
    for folder in (path, path / "model"):
        if weights := list(folder.glob("*.safetensors*")):
            described = (folder / name for name in (*hub.DESCRIPTION, hub.ADAPTER))
            return sorted([*weights, *filter(Path.is_file, described)])
    checkpoint = checkpoint_files.find(path)
    return list(checkpoint.glob(checkpoint_files.CHECKSUMS)) if checkpoint else []


@functools.cache
def file_hash(path: Path, stamp: tuple[int, ...]) -> str:
    """`stamp` only keys the cache: a 7B model takes some seconds."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content(source: str | Sequence[str]) -> Any:
    """A hash of a local file or model, or of the rows that have been read from a source; else its name."""
    if not isinstance(source, str):
        return [content(item) for item in source]
    folder = os.path.expanduser(source)
    if file := local_file(source):
        files = [file]
    elif source in READ:
        return "rows:" + READ[source].hexdigest()
    elif not (os.path.isdir(folder) and (files := model_files(Path(folder)))):
        return source
    return whole_hash(files)


def whole_hash(files: Iterable[Path]) -> str:
    stats = {file: file.stat() for file in files}
    hashes = [file_hash(file, (stat.st_ino, stat.st_size, stat.st_ctime_ns)) for file, stat in stats.items()]
    digest = hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()
    return "sha256:" + digest


@functools.cache
def imported(module: str, *roots: Path) -> frozenset[Path]:
    """The file of `module`, in the first of `roots` that has it, and all that it imports from there."""

    def files(root: Path, name: str) -> list[Path]:
        stem = os.path.join(root, *name.split("."))
        return [Path(path) for path in (stem + ".py", stem + "/__init__.py") if os.path.isfile(path)]

    root = next((root for root in roots if files(root, module)), roots[0])
    found, waiting = set[Path](), files(root, module)
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            text = "" if root.name.endswith("-packages") else file.read_text("utf-8", "replace")
            for source, names in _IMPORT.findall(text):
                start = file.parents[len(source) - len(source.lstrip(".")) - 1] if source[:1] == "." else root
                for name in ("", *re.findall(r"[\w.]+", names)):
                    waiting += files(start, f"{source}.{name}".strip("."))
    return frozenset(found)


def sampled_hash(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in filter(Path.is_file, files):
        with file.open("rb") as stream:
            while chunk := stream.read(1 << 20):
                digest.update(chunk)
                if file.suffix in (".safetensors", ".bin"):  # 1 MB in 64
                    stream.seek(63 << 20, 1)
    return "sha256:" + digest.hexdigest()


def fingerprint(source: str | Sequence[str]) -> Any:
    """The weaker identity in older records and folder names: a sampled hash of a path, else the name."""
    if not isinstance(source, str):
        return [fingerprint(item) for item in source]
    path = Path(source)
    if not source or not path.exists():
        return source
    if (path / "model" / "config.json").exists():
        path = path / "model"
    return sampled_hash(sorted(path.iterdir()) if path.is_dir() else [path])


def same(stored: Any, now: Any, source: Any) -> bool:
    """Is `source`, whose content is `now`, what a run stored as `stored`?"""
    if isinstance(now, list):
        return len(stored) == len(now) and all(map(same, stored, now, source))
    unread = now == source != "" and stored.startswith("rows:")
    if stored in (now, source) or unread or stored == fingerprint(source):
        return True
    return os.path.isdir(source) and stored == sampled_hash(model_files(Path(source)))

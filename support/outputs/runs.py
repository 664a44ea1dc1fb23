"""An output belongs to one set of settings and one process; the same command continues it."""

import dataclasses
import hashlib
import importlib.metadata
import itertools
import json
import operator
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import filelock

from support.data import overlap
from support.data.problems import Problem
from support.errors import UserError
from support.metrics import Progress, say
from support.models import hub
from support.outputs import atomic, fingerprints
from support.settings import DEFAULTS, FREE, INPUT, Training, flag, former_defaults, marked
from support.training import checkpoint_files, ranks

A = TypeVar("A")
Record = dict[str, Any]  # what a settings.json holds
FORMAT_VERSION = 1
ROOT = Path(__file__).resolve().parents[2]
ADVICE = "nothing was overwritten; choose another --out"
KEEP = "NANOSATORI_KEEP_RESULTS"  # set to 1, work is kept although the code that made it has been edited
_LOGS = (".partial", ".partial.states", ".partial.hinted")  # of `in_chunks`, beside an output file
OTHER_FORMATS = (".parquet", ".arrow", ".csv", ".tsv", ".xlsx", ".gz", ".zip")


def git(*words: str) -> bytes:
    """Git's output for this checkout, never for a repository around it. Nothing if there is no git."""
    try:
        command = ["git", "--no-optional-locks", "--git-dir=.git", *words]
        return subprocess.run(command, cwd=ROOT, capture_output=True).stdout
    except OSError:
        return b""


def git_commit() -> str | None:
    """Of the checkout, or of the git URL that we were installed from."""
    if (ROOT / ".git").exists():
        return git("rev-parse", "HEAD").decode().strip() or None
    try:
        origin = importlib.metadata.distribution("nanosatori").read_text("direct_url.json")
    except ImportError:
        return None
    return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")


def own_source(settings: Any) -> list[Path]:
    """The files of ours that a script runs."""
    script = Path(getattr(sys.modules[type(settings).__module__], "__file__", "notebook")).resolve()
    module = os.path.relpath(script, ROOT).removesuffix(".py").replace(os.sep, ".")
    return sorted([*fingerprints.imported(module, ROOT), *ROOT.glob("recipes/synthesis/*.toml")])


def record_code(path: Path, source: list[Path]) -> Record:
    """The commit, and a file beside `path` with any uncommitted edits. A new file counts only in `source`."""
    diff = ("diff", "--no-ext-diff", "--no-color", "--binary", "--src-prefix=a/", "--dst-prefix=b/")
    committed = os.fsdecode(git("ls-tree", "-rz", "--name-only", "HEAD")).split("\0")[:-1]
    new = sorted({os.path.relpath(file, ROOT) for file in source} - set(committed)) if committed else []
    added = (git(*diff, "--no-index", os.devnull, name) for name in new)
    changed = git(*diff, "--no-renames", "--diff-filter=a", "HEAD", "--", "*.py", "recipes/synthesis")
    edits, name = changed + b"".join(added), None
    if edits:
        name = path.name.removesuffix("settings.json") + f"edits-{hashlib.sha256(edits).hexdigest()[:8]}.diff"
        path.with_name(name).write_bytes(edits)
    return {"git_commit": git_commit(), "git_dirty": bool(edits), "git_diff": name}


def code_hashes(settings: Any) -> dict[str, str]:
    """Of our source that a script runs, and of the user's that a setting names as module:name."""
    sources = {"nanosatori": own_source(settings)}
    roots = [ROOT, *(Path(at).absolute() for at in (*sys.path, ""))]
    for name, value in vars(settings).items():
        if match := re.fullmatch(r"([\w.]+?)(\.py)?:\w+", str(value)):
            sources[flag(name)] = sorted(fingerprints.imported(match[1], *roots))
    return {name: fingerprints.whole_hash(filter(Path.is_file, files)) for name, files in sources.items()}


def refuse_edited(stored: Record, settings: Any, besides: Sequence[str] = ()) -> None:
    """What one version of the code made must not pass for another's. An older record has no hashes."""
    then = {} if os.getenv(KEEP) == "1" else stored.get("code_hashes", {})
    for name, now in code_hashes(settings).items():
        if name not in besides and then.get(name, now) != now:
            advice = f"delete it or choose another --out, or set {KEEP}=1 if the edit cannot affect it"
            raise UserError(f"the source of {name} has changed since {settings.out} was made; {advice}")


def changes(stored: Record, record: Record, kind: type) -> list[str]:
    """The settings that differ and matter. One that an older run lacks counts as its default then."""
    free, found, stored = marked(kind, FREE), [], former_defaults(kind) | stored
    for field in dataclasses.fields(kind):
        name = field.name
        before, now = stored.get(name, json.loads(json.dumps(field.default))), record[name]
        if name == "start_from" and before == now:  # it is read once, and may then go on or be removed
            continue
        if name in record["inputs"]:
            if not fingerprints.same(stored["inputs"].get(name, before), record["inputs"][name], now):
                what = "has other content" if before == now else f"was {before!r}, is {now!r}"
                found.append(f"{flag(name)} {what}")
        elif name not in free and before != now and (before, now) not in (("", "builtin"), ("builtin", "")):
            found.append(f"{flag(name)} was {before!r}, is {now!r}")
    return found


def refuse_foreign(record: Path, paths: Iterable[Path]) -> None:
    """We write `record` before any of `paths`. Without it, those that exist are someone else's."""
    for path in paths:
        if not record.exists() and (path.is_dir() or (path.exists() and path.stat().st_size)):
            raise UserError(f"{path} exists, and has no {record.name} beside it; {ADVICE}")


def side_files(settings: Any, *suffixes: str) -> list[Path]:
    """Further files that go beside an output file. Call this before `make_file`, which writes the record."""
    paths = [Path(settings.out + suffix) for suffix in suffixes]
    refuse_foreign(Path(settings.out + ".settings.json"), paths + [atomic.beside(p, ".tmp") for p in paths])
    return paths


def refuse_reserved(out: Path) -> None:
    """A run counts as finished once it has a model/, and it replaces its other model folders."""
    for path in (out.resolve(), *out.resolve().parents):
        in_run = all((path.parent / name).exists() for name in ("settings.json", "metrics.jsonl"))
        if path.name in ("model", "best", "value") and in_run and not (path / "config.json").exists():
            raise UserError(f"--out {out}: {path.name}/ belongs to the run {path.parent}; {ADVICE}")


def compare(path: Path, results: list[Path], script: str, settings: Any) -> tuple[Record, Record]:
    """The record at `path`, if it has made any of `results`, and that of `settings`, which must agree."""
    kind = type(settings)
    record: Record = {"format_version": FORMAT_VERSION, "script": script}
    record |= json.loads(json.dumps(dataclasses.asdict(settings)))
    record["inputs"] = {name: fingerprints.content(record[name]) for name in sorted(marked(kind, INPUT))}
    refuse_foreign(path, results)
    if not path.exists():
        return {}, record | {"defaults_version": DEFAULTS}
    try:
        stored = json.loads(path.read_text())
        version, author = stored["format_version"], stored["script"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or is not ours; {ADVICE}") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, from a newer nanosatori; {ADVICE}")
    if author != script:
        raise UserError(f"{settings.out} was made by {author}, not {script}; {ADVICE}")
    record |= {key: stored[key] for key in stored if key == "defaults_version"}
    if not any(result.is_dir() or result.stat().st_size for result in results):
        return {}, record  # settings that made nothing do not bind
    if found := changes(stored, record, kind):
        branch = f", and add --start-from {settings.out} to go on from there"
        way = branch if isinstance(settings, Training) else ""
        raise UserError(f"{settings.out} was made with other settings ({'; '.join(found)}); {ADVICE}{way}")
    # Unfinished work may go on under our newer code, and under the user's if theirs had to be mended.
    names = {result.name for result in results}
    mended = ["--verifier", "--critic"] if stored.get("failed") else []
    if "results.json" not in names:
        finished = "model" in names or Path(settings.out) in results
        refuse_edited(stored, settings, besides=[] if finished else ["nanosatori", *mended])
    elif "responses.partial" in names:  # an evaluation keeps only what it sampled, and grades that again
        refuse_edited(stored, settings, besides=["--verifier"])
    return stored, record


def check_and_record(path: Path, script: str, settings: Any, results: list[Path]) -> None:
    """The record keeps the code that began the work, and lists any other that continued it."""
    stored, record = compare(path, results, script, settings)
    code, hashes = record_code(path, own_source(settings)), code_hashes(settings)
    first = {key: stored.get(key) for key in code} if stored else code
    later = stored.get("continued_with", [])
    if code not in (first, *later):
        later.append(code)
    begun_by = first | {"code_hash": stored.get("code_hash", hashes["nanosatori"])}
    atomic.write_json(path, record | begun_by | {"continued_with": later, "code_hashes": hashes})


def starting_point(settings: Training, script: str) -> tuple[Path, Record]:
    """The checkpoint that --start-from names, and its run's record, which a checkpoint moved away lacks."""
    name = f"--start-from {settings.start_from}"
    folder = hub.checkpoint_of(settings.start_from)
    if not folder or not folder.name.removeprefix("step-").isdigit():
        raise UserError(f"{name} is not a run with a checkpoint, or a checkpoint named step-N")
    run = folder.parents[1] if folder.parent.name == "checkpoint" else folder
    stored = hub.read_json(run / "settings.json", required=False)
    if stored.get("script", script) != script:
        raise UserError(f"{name} was made by {stored['script']}, not {script}; give it as --model")
    if Path(settings.out).resolve().is_relative_to(run):
        raise UserError(f"{name} is never changed, so --out must lie outside it")
    return folder, stored


def lock(path: Path, out: Path) -> AbstractContextManager[object]:
    """Keep other processes from `out`. The kernel lets go when we die, and the file stays as our mark."""
    refuse_reserved(out)
    try:
        return filelock.FileLock(path, preserve_lock_file=True).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"--out {out} is in use by another process") from None
    except OSError as error:
        raise UserError(f"--out {out}: {error.strerror}") from None


def files_of(out: Path) -> list[Path]:
    """An output file, and the logs of unfinished work on it."""
    return [out, *(atomic.beside(out, log + end) for log in _LOGS for end in ("", ".asked"))]


def inspect(settings: Any, script: str, results: Sequence[str] | None) -> tuple[Path, list[Path]]:
    """Refuse an --out that cannot be ours. Returns where its record goes, and the results that are there."""
    out = Path(settings.out)
    if out.exists() and not (out.is_file() if results is None else out.is_dir()):
        raise UserError(f"--out {out} must be a {'file' if results is None else 'folder'}")
    if blocker := next(filter(Path.is_file, out.parents), None):
        raise UserError(f"--out {out}: {blocker} is a file")
    refuse_reserved(out)
    record = atomic.beside(out, ".settings.json") if results is None else out / "settings.json"
    paths = files_of(out) if results is None else [out / name for name in results]
    if results is None and out.suffix.lower() in OTHER_FORMATS and not record.exists():
        raise UserError(f"--out {out}: the rows are written as JSONL, so end the name with .jsonl")
    refuse_foreign(record, (atomic.beside(path, ".tmp") for path in paths))
    refuse_foreign(record, [out / overlap.FILE] if out / "model" in paths else [])
    if isinstance(settings, Training) and settings.start_from and not checkpoint_files.saved_steps(out):
        starting_point(settings, script)
    return record, [path for path in paths if path.exists()]


def check(settings: Any, script: str, results: Sequence[str] | None = None) -> None:
    """Refuse what `claim` would, before the data is read. It writes nothing. All ranks call this."""
    fingerprints.READ.clear()
    ranks.on_first(lambda: compare(*inspect(settings, script, results), script, settings))


@contextmanager
def claim(settings: Any, script: str, results: Sequence[str] | None = None) -> Iterator[Path]:
    """Take `settings.out` for this process, or refuse because it holds other work. Read the data first.

    With `results`, the names that the script writes there, it is a folder; without, a file.
    """
    out = Path(settings.out)

    def take() -> Path:
        record, made = inspect(settings, script, results)
        held.enter_context(lock(record.with_name(f".{record.stem}.lock"), out))
        check_and_record(record, script, settings, made)
        return record

    with ExitStack() as held:
        record = ranks.on_first(take)
        try:
            yield out
        except UserError:  # such as a verifier that raised
            if ranks.rank() == 0:
                atomic.write_json(record, hub.read_json(record) | {"failed": True})
            raise


def note_questions(log: Path, texts: Iterable[str], replace: bool = True) -> None:
    """Record which problem each value in a log of `in_chunks` belongs to."""
    if replace or not atomic.beside(log, ".asked").exists():
        atomic.write_jsonl(atomic.beside(log, ".asked"), map(overlap.digest, texts))


def _drop_stale(log: Path, texts: Sequence[str]) -> None:
    """Drop a torn last row, and all values from the first one whose problem has changed or is not known."""
    values, asked = list(atomic.read_log(log)), atomic.read_log(atomic.beside(log, ".asked"))
    same = map(operator.eq, asked, map(overlap.digest, texts))
    kept = sum(itertools.takewhile(bool, same)) if texts else len(values)
    if kept < len(values):
        say(f"{log} may not match the data as it is now read; redoing it from problem {kept + 1}")
    atomic.write_jsonl(log, values[:kept])


def in_chunks(
    work: Callable[[Sequence[A]], Sequence[Any]], items: Sequence[A], size: int, log: Path, what: str
) -> list[Any]:
    """One JSON value for each item, in order, with `work` divided over the ranks.

    Values are appended to `log` a chunk at a time, so a second call takes up where the first stopped.
    If the items are (number, problem), a value is kept only for the same problem, since readers change.
    """
    texts = [item[-1].problem for item in items if isinstance(item, tuple) and isinstance(item[-1], Problem)]
    ranks.on_first(lambda: _drop_stale(log, texts))
    values = list(atomic.read_log(log))  # each rank reads it: a gather would hold a copy for every rank
    ranks.gather(None)  # nothing is appended until all have read
    progress = Progress(what, len(items), done=len(values))
    while chunk := items[len(values) : len(values) + size]:
        fresh = ranks.divide(work, chunk)
        if texts:  # once, and only when there is work to keep: an --out that holds none is free
            ranks.on_first(lambda: note_questions(log, texts))  # noqa: B023 (called at once)
            texts = []
        ranks.on_first(lambda: atomic.append_jsonl(log, fresh))  # noqa: B023 (called at once)
        values += fresh
        progress.advance(len(fresh))
    return values


def make_file(settings: Any, script: str, make: Callable[[Path], Sequence[Any]]) -> None:
    """Write the rows that `make` returns to `settings.out`, unless an earlier run has.

    `make` gets a path for `in_chunks`. It is removed once the file is whole, with the others of _LOGS.
    """
    with claim(settings, script) as out:
        log = atomic.beside(out, ".partial")
        if ranks.on_first(lambda: out.exists() and out.stat().st_size > 0):
            say(f"{out} is already finished")
        else:
            rows = make(log)
            ranks.on_first(lambda: atomic.write_jsonl(out, rows))
            say(f"wrote {len(rows)} rows to {out}")
        for path in files_of(out)[1:] if ranks.rank() == 0 else ():
            path.unlink(missing_ok=True)

"""Where a source's bytes are: at a path, on the hub, or wherever a benchmark's name leads."""

import contextlib
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import quote, unquote

from support.errors import UserError, hub_refusal, nearest
from support.outputs import atomic

ROOT = Path(__file__).resolve().parents[2]
HUB = "hf://datasets/"
_REVISION = r"(?P<revision>(?:refs/convert/|refs/pr/)?[^/]+)"
HUB_PATH = re.compile(HUB + rf"(?P<repo>[\w.-]+/[\w.-]+)(?:@{_REVISION})?(?:/(?P<path>.*))?")
_GLOB = re.compile(r"[*?[]")
_SHARD = re.compile(r"(?<!\d)0\d{3,}(-of)?[-\da-f]*(?=\.[^/]*$)")  # 00000-of-00002, but not a year
DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet)(\.gz)?$")
METADATA = re.compile(r"(^|/)(dataset_infos?|dataset_dict|state)\.json$")
QWEN = "github.com/QwenLM/Qwen2.5-Math, evaluation/data/"
TABLEBENCH = "Multilingual-Multimodal-NLP/TableBench@90593ad8af90f027f6f478b8c4c1981d9f073a83"  # the paper's

# Each name's file in a data folder, and where it comes from otherwise.
NAMES = {
    "gsm8k": ("gsm8k/test.jsonl", HUB + "openai/gsm8k/main/test-00000-of-00001.parquet"),
    "math500": ("math500/test.jsonl", HUB + "HuggingFaceH4/MATH-500/test.jsonl"),
    "olympiadbench": (
        "olympiadbench/test.jsonl",
        HUB + "Hothan/OlympiadBench/OlympiadBench/OE_TO_maths_en_COMP/OE_TO_maths_en_COMP.parquet",
    ),
    "amc23": ("amc23/test.jsonl", HUB + "math-ai/amc23/test-00000-of-00001.parquet"),
    "aime24": ("aime24/test.jsonl", HUB + "HuggingFaceH4/aime_2024/data/train-00000-of-00001.parquet"),
    "folio": ("folio/validation.jsonl", HUB + "yale-nlp/FOLIO/folio_v2_validation.jsonl"),
    "boardgameqa": ("boardgameqa/test.json", "github.com/xiye17/SAT-LM, data/boardmaindp2_test.json"),
    "cruxeval": ("cruxeval/test.jsonl", HUB + "cruxeval-org/cruxeval/test.jsonl"),
    "strategyqa": ("strategyqa/dev.json", HUB + "ChilleD/StrategyQA/test.json"),
    "tablebench": ("tablebench/test.jsonl", f"{HUB}{TABLEBENCH}/TableBench_DP.jsonl"),
    "mmlu_pro": ("mmlu_pro/test.jsonl", HUB + "TIGER-Lab/MMLU-Pro/data/test-00000-of-00001.parquet"),
    "svamp": ("svamp/test.jsonl", QWEN + "svamp/test.jsonl"),
    "asdiv": ("asdiv/test.jsonl", QWEN + "asdiv/test.jsonl"),
    "mawps": ("mawps/test.jsonl", QWEN + "mawps/test.jsonl"),
    "gsm8k/train": ("gsm8k/train.jsonl", HUB + "openai/gsm8k/main/train-00000-of-00001.parquet"),
    "math_train": (
        "math_train/train.jsonl",
        "github.com/TianHongZXY/RLVR-Decomposed, data/math/train.parquet",
    ),
}


def _matches(name: list[str], glob: list[str]) -> bool:
    """Both are split at slashes. `*` stays within one folder, and `**` stands for any number of folders."""
    if glob[:1] == ["**"]:
        return any(_matches(name[start:], glob[1:]) for start in range(len(name) + 1))
    return fnmatchcase(name[0], glob[0]) and _matches(name[1:], glob[1:]) if name and glob else name == glob


def hub_files(source: str, pattern: str, names: list[str]) -> list[str]:
    """The files that a glob matches, or the shards of the one split in a folder or a repository."""
    names = sorted(name for name in names if DATA_FILE.search(name) and not METADATA.search(name))
    globbed = _GLOB.search(pattern)
    glob = (pattern if globbed else f"{pattern}/**".lstrip("/")).split("/")
    found = [name for name in names if _matches(name.split("/"), glob)]
    if not found:
        raise UserError(f"{source} matches no data file; the repository has {', '.join(names[:8]) or 'none'}")
    splits = sorted({_SHARD.sub("*", name) for name in found})
    if len(splits) > 1 and not globbed:  # merging them would train on the test split
        raise UserError(f"{source} holds several sets; end the path with one of {', '.join(splits[:12])}")
    return found


def _listing(repo: str, revision: str | None) -> list[str]:
    """A repository's files. The list is kept for offline use, as the cache may hold only some of them."""
    from huggingface_hub import constants, list_repo_files

    kept = Path(constants.HF_ASSETS_CACHE, "nanosatori", quote(f"{repo}@{revision or 'main'}", ""))
    try:
        names = list_repo_files(repo, repo_type="dataset", revision=revision)
    except Exception:
        if not kept.is_file():
            raise
        return list(atomic.read_log(kept))
    with contextlib.suppress(OSError):  # the cache may be read-only
        kept.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_jsonl(kept, names)
    return names


def download(source: str, advice: str) -> Iterator[tuple[str, Path]]:
    """Each file is fetched only once the one before it has been read, so --limit saves the rest."""
    import huggingface_hub as client

    if not (match := HUB_PATH.fullmatch(source)):
        raise UserError(f"{source}: expected {HUB}owner/name, and perhaps a file or a glob after it")
    repo, path = match["repo"], (match["path"] or "").strip("/")
    revision = match["revision"] and unquote(match["revision"])
    try:
        is_file = DATA_FILE.search(path) and not _GLOB.search(path)
        for name in [path] if is_file else hub_files(source, path, _listing(repo, revision)):
            file = client.hf_hub_download(repo, name, repo_type="dataset", revision=revision)
            yield f"{HUB}{repo}/{name}", Path(file)
    except UserError:
        raise
    except Exception as error:  # the client raises its own, its HTTP library's and OS errors
        raise UserError(f"{source}: the hub did not give it ({hub_refusal(error)}); {advice}") from None


def local_file(source: str) -> Path | None:
    """The regular file that a path or a benchmark's name leads to, if it is here. Nothing is downloaded."""
    paths = [Path(os.path.expanduser(source))]
    if source in NAMES:
        own = os.path.expanduser(os.environ.get("NANOSATORI_DATA") or ROOT / "data")
        paths += [Path(folder, NAMES[source][0]) for folder in (own, ROOT / "data")]
    return next(filter(os.path.isfile, paths), None)


def locate(source: str) -> Iterator[tuple[str, Path]]:
    """A source's files: what messages call each, and where it is."""
    if source.startswith("hf://"):
        return download(source, "download the file elsewhere, and pass its path")
    if source in NAMES:
        if path := local_file(source):
            return iter([(str(path), path)])
        file, origin = NAMES[source]
        advice = f"save it as {ROOT / 'data' / file} or $NANOSATORI_DATA/{file}, or pass its path"
        if not origin.startswith(HUB):
            raise UserError(f"{source} is not here; get it from {origin}, and {advice}")
        return download(origin, f"get {source} elsewhere, and {advice}")
    path = Path(os.path.expanduser(source))
    if not path.suffix and not os.path.exists(path):
        hint = nearest(source.lower(), NAMES) or f"; the benchmarks are {', '.join(NAMES)}"
        raise UserError(f"{source}: no such file or benchmark{hint}")
    return iter([(source, path)])

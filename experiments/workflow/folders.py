"""Read what a pipeline or a single run has written so far."""

import functools
import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path

from support.data.fields import Row
from support.errors import UserError
from support.models import hub

MODELS = ("base", "sft", "ppo", "round2", "star")
TRAINED = ("toy", "generator", "sft", "habits", "reward", "ppo", "round2_sft", "round2_ppo")
TAIL_BYTES = 2 << 20  # what is read of samples.jsonl
# PPO's diagnostics in metrics.jsonl: each one's title and unit.
HEALTH = {
    "entropy": ("Entropy", "nats per token"),
    "approx_kl": ("Size of the update", "approximate KL"),
    "clip_fraction": ("Clipped tokens", "share of tokens"),
    "explained_variance": ("Value model's fit", "explained variance"),
    "value_error": ("Value model's bias", "mean of value less return"),
    "value_loss": ("Value loss", "loss"),
    "kl": ("Distance from the reference", "KL per token"),
    "grad_norm": ("Policy gradient", "norm before clipping"),
    "cut_off": ("Cut at the token limit", "share of responses"),
}


@dataclass(frozen=True)
class Run:
    folder: Path
    evaluated: dict[str, Path]  # each model's evaluation
    results: dict[str, dict[str, Row]]  # {data: {model: figures}}, with any greedy figures inside
    logs: dict[Path, list[Row]]  # each training folder's metrics

    def rl(self) -> dict[Path, list[Row]]:
        return {path: rows for path, rows in self.logs.items() if "reward" in rows[0]}


def read_json(path: Path) -> Row:
    return hub.read_json(path, required=False)


def read_log(path: Path, first: int | None = None, last_bytes: int = 0) -> list[Row]:
    """The whole rows of a file that may be growing: all, the first few, or those near its end."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        if 0 < last_bytes < path.stat().st_size:
            file.seek(-last_bytes, os.SEEK_END)
            file.readline()
        try:
            return [json.loads(line) for line in itertools.islice(file, first) if line.endswith(b"\n")]
        except ValueError as error:
            raise UserError(f"{path}: not valid JSON: {error}") from None


def settings_in(folder: Path) -> Row:
    """A script whose result is one file keeps its settings in <file>.settings.json."""
    files = [*folder.glob("settings.json"), *folder.glob("*.settings.json")]
    return read_json(files[0]) if files else {}


def gather_results(out: Path) -> dict[str, dict[str, Row]]:
    """{model: {data name: figures}}, with greedy figures inside where evaluation samples."""
    results = {}
    for name in MODELS:
        sampled, greedy = (
            read_json(out / stage / "results.json") if is_current(out, stage) else {}
            for stage in (f"evaluate/{name}", f"evaluate/{name}_greedy")
        )
        if sampled:
            results[name] = {
                data: figures | ({"greedy": greedy[data]} if data in greedy else {})
                for data, figures in sampled.items()
            }
    return results


def is_current(folder: Path, stage: str) -> bool:
    """Did the pipeline's last command plan this stage, and find that none of its inputs had been replaced?"""
    planned = read_json(folder / "planned.json").get("stages", [stage])
    return stage in planned and not read_json(folder / "stages.json").get(stage, {}).get("outdated")


def read_run(folder: Path) -> Run:
    def is_run(path: Path) -> bool:
        return (path / "metrics.jsonl").exists() or "script" in read_json(path / "settings.json")

    current = functools.partial(is_current, folder)
    evaluated = {name: folder / "evaluate" / name for name in MODELS if current(f"evaluate/{name}")}
    trained, by_model = [folder / name for name in TRAINED if current(name)], gather_results(folder)
    if is_run(folder):
        evaluated, trained = {folder.name: folder}, [folder]
        by_model = {folder.name: read_json(folder / "results.json")}
    elif not (folder / ".pipeline.lock").exists() and not any(map(is_run, [*trained, *evaluated.values()])):
        raise UserError(f"{folder} holds no run: expected the --out folder of a pipeline or of one script")
    results: dict[str, dict[str, Row]] = {}
    for name, by_data in by_model.items():
        for data, figures in by_data.items():
            results.setdefault(data, {})[name] = figures
    logs = {path: rows for path in trained if (rows := read_log(path / "metrics.jsonl"))}
    return Run(folder, evaluated, results, logs)

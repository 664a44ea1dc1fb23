"""Find out whether the code works on this GPU, and how fast it is. It needs no network.

    make gpu                                                 # writes runs/gpu/report.md
    python -m benchmarks.gpu --out runs/gpu --device cpu     # a rehearsal, at a tiny size

It runs a list of commands, and goes on if one fails. The report quotes how each ended, and logs/ keeps
all that they printed. The random models take up to 16 GB of disk in --out while it runs.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from benchmarks import speed
from support import cli
from support.errors import RunError, UserError
from support.metrics import say
from support.models import hub
from support.outputs import atomic, runs
from support.settings import require

ROOT = Path(__file__).resolve().parents[1]
QUOTED = 16  # lines of a command's output
WORK = (  # for speed.py: 128 responses of 256 tokens on average
    "--limit 32 --samples 4 --slots 128 --max-new-tokens 768 --temperature 1 --peer-cache dynamic "
    "--step-prompts 32 --step-samples 4 --step-tokens 768 --recompute --rounds 1"
)
REHEARSAL = {  # flags that shrink a command, by the first word of its name
    "tests": "-m '' tests/cuda/test_cuda.py -k 'preflight and one'",
    "toy": "--steps 80 --width 32 --layers 1 --lr 1e-2 --train-problems 60 --test-problems 8",
    "sft": "--steps 4 --batch-size 4",
    "ppo": "--steps 2 --rollout-size 4 --max-new-tokens 12 --micro-tokens 64",
    "preflight": "--rollout-size 4 --max-new-tokens 12 --micro-tokens 64",
    "evaluate": "--max-new-tokens 12",
    "speed": "--shape tiny --limit 2 --step-prompts 2 --max-new-tokens 18 --step-tokens 18",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    out: str = ""  # gets report.md and logs/
    device: Literal["cuda", "cpu"] = "cuda"  # cpu rehearses at a tiny size
    only: tuple[Literal["tests", "toy", "1.5B", "7B"], ...] = ("tests", "toy", "1.5B", "7B")  # parts to run
    compile: bool = False  # measure speed with torch.compile, which adds some minutes


def commands(settings: Settings, scratch: str) -> Iterator[tuple[str, str]]:
    """Each one's name, and what follows `python -m`."""
    on = f"--device {settings.device} --precision bf16"
    if "tests" in settings.only:
        yield "tests", "pytest -q -p no:cacheprovider --continue-on-collection-errors -m cuda"
    if "toy" in settings.only:  # the demo's way to PPO, without the ORM and the restart states
        recipe, at = f"--config recipes/toy.toml {on}", f"{scratch}/"
        train, test = f"--data {at}toy/train.jsonl", f"--data {at}toy/test.jsonl"
        yield "toy", f"experiments.toy --config recipes/toy.toml --out {at}toy"
        yield "synth", f"synth {recipe} --model {at}toy {train} --out {at}synth.jsonl"
        yield "sft", f"sft {recipe} --model {at}toy --data {at}synth.jsonl --out {at}sft"
        yield "preflight", f"experiments.preflight {recipe} --model {at}sft {train} --out {at}ppo"
        yield "ppo", f"ppo {recipe} --model {at}sft {train} --out {at}ppo --steps 20"
        for name in ("sft", "ppo"):
            yield f"evaluate-{name}", f"evaluate {recipe} --model {at}{name} {test} --out {at}scores-{name}"
    peers = " ".join(name for name in ("generate", "vllm") if speed.is_installed(name))
    for shape in (shape for shape in ("1.5B", "7B") if shape in settings.only):
        trains = shape == "1.5B"  # one GPU cannot train the 7B
        work = f"--shape {shape} --out {scratch} {on} --compile {settings.compile} {WORK}"
        yield f"speed-{shape}", f"benchmarks.speed {work} --only ours {peers} {'ours-gae' * trains}"
        if trains and settings.device == "cuda":
            yield "memory", f"benchmarks.memory --shape {shape} --rollout-size 128 --max-new-tokens 768"


def execute(words: list[str], log: Path, device: str) -> int:
    """Run `python -m` with these words, and return its status."""
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "NANOSATORI_TEST_DEVICE": device}
    with log.open("w") as file:
        try:
            how = {"cwd": ROOT, "env": variables, "stdout": file, "stderr": file, "timeout": 900}
            return subprocess.call([sys.executable, "-u", "-m", *words], **how)
        except subprocess.TimeoutExpired:
            print("it was stopped after 15 minutes", file=file)
            return 1


def toy_gain(scratch: Path) -> bool:
    """Did PPO raise the toy's accuracy beyond the 95% intervals?"""
    before, after = (hub.read_json(scratch / f"scores-{name}/results.json")["toy"] for name in ("sft", "ppo"))
    return after["interval"][0] > before["interval"][1]


def run(settings: Settings) -> None:
    require(settings, "out")
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise UserError(f"torch {torch.__version__} finds no GPU that it can use; --device cpu rehearses")
    out, rehearsal, sections, failed = Path(settings.out).absolute(), settings.device == "cpu", [], []

    def write(state: str) -> None:
        state += " This is a rehearsal on a CPU with tiny models: it says nothing of a GPU." * rehearsal
        atomic.write_text(out / "report.md", [f"# nanosatori on this machine\n\n{state}\n", *sections])

    with runs.lock(out / "logs" / ".lock", out), tempfile.TemporaryDirectory(dir=out) as scratch:
        for name, command in commands(settings, shlex.quote(scratch)):
            words = shlex.split(f"{command} {REHEARSAL.get(name.partition('-')[0], '') * rehearsal}")
            log, began = out / "logs" / f"{name}.log", time.monotonic()
            status = execute(words, log, settings.device)
            failed += [name] * bool(status)
            say(title := f"{name}: {'FAILED' if status else 'ok'}, {time.monotonic() - began:.0f} s")
            lines = log.read_text(errors="replace").splitlines()
            warnings = [line for line in lines[:-QUOTED] if line.startswith("warning:")]  # as of a fast path
            quoted = "\n".join([f"$ python -m {shlex.join(words)}", *warnings, *lines[-QUOTED:]])
            sections.append(f"\n## {title}\n\n```\n{quoted}\n```\n")
            write("Not finished.")
        measured = "toy" in settings.only and not {"evaluate-sft", "evaluate-ppo"} & set(failed)
        if measured and not toy_gain(Path(scratch)) and not rehearsal:
            failed.append("PPO on the toy, which gave no gain beyond the 95% intervals")
        write(f"Failed: {', '.join(failed)}." if failed else "Nothing failed.")
    print((out / "report.md").read_text())
    if failed:
        raise RunError(f"failed: {', '.join(failed)}; see {out / 'report.md'}")


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(run, Settings, "gpu", argv)


if __name__ == "__main__":
    main()

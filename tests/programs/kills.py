"""Kill training runs with SIGKILL at random points, and check that they end as runs left alone do.

    python -m tests.programs.kills [--kills 50] [--ranks 1 2] [--seed 0]

A rank kills itself at its N-th function call inside some part of the run, so the seed decides each
point and the part is known for certain. One run takes many kills, and is started again after each.
It must end with the same files: the models byte for byte, and the logs but for timings and memory.
"""

import argparse
import importlib
import json
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

import coat
import model
from experiments import toy
from support.metrics import table
from support.outputs import atomic
from support.settings import to_flags
from support.training import checkpoint, ranks
from tests.programs import forks

forks.IMPORTS.append(toy.__name__)

FILE_CALLS = {"mkdir", "open", "fsync", "rename", "replace", "unlink", "rmdir"}
PARTS = {  # the function that is the part, and whether only its calls on files count
    "a step": (None, "", False),  # the body of the loop
    "a save, anywhere": (checkpoint, "save", False),
    "a save, writing tensors": (checkpoint.Writer, "write_data", False),
    "a save, syncing, renaming or pruning": (checkpoint, "save", True),
    "restoring": (checkpoint, "restore", True),
    "writing a snapshot or best/": (model, "save", True),
    "publishing the final model": (atomic, "publish", True),
}
STEP, _, WRITING, RENAMING, RESTORING, _, FINAL = PARTS
WEIGHTS = [5, 2, 2, 4, 1, 2, 0]  # each run's last kill is in the last part
RESTORE_CALLS = 12  # about; a run left alone restores nothing, so this one cannot be measured


@dataclass(frozen=True)
class Kill:
    part: str
    step: int  # the first time that the part is entered in this step or later
    share: float  # of the part's calls, after which it dies
    rank: int = 0
    whole_job: bool = False  # the other ranks are killed too; otherwise they must notice, and stop


def draw_kills(count: int, rank_count: int, rng: random.Random) -> list[Kill]:
    """One kill in every two steps, which is the interval between checkpoints."""
    kills = []
    for number, part in enumerate(rng.choices(list(PARTS), WEIGHTS, k=count - 1)):
        rank = 0 if PARTS[part][2] else rng.randrange(rank_count)  # rank 0 handles the files
        step = 0 if part == RESTORING else 2 * number + rng.randint(1, 2)
        kills.append(Kill(part, step, rng.random(), rank, rng.random() < 0.5))
    return [*kills, Kill(FINAL, 2 * count + 1, rng.random())]


class Watch:
    """Counts a rank's calls inside the parts of a run. Given a kill, it dies at that call."""

    def __init__(self, kill: Kill | None, lengths: dict[str, int]) -> None:
        self.kill, self.lengths, self.step = kill, lengths, 0
        self.open: dict[str, int] = {}  # the calls so far of each part that is being counted

    def count(self, frame: Any, event: str, function: Any) -> None:
        if event == "c_call":
            for part in self.open:
                self.open[part] += not PARTS[part][2] or function.__name__ in FILE_CALLS
            if self.kill and self.open[self.kill.part] > self.kill.share * self.lengths[self.kill.part]:
                os.kill(os.getpid(), signal.SIGKILL)

    @contextmanager
    def counting(self, part: str) -> Iterator[None]:
        self.open[part] = 0
        sys.setprofile(self.count)
        yield
        sys.setprofile(self.count if len(self.open) > 1 else None)
        self.lengths[part] = self.open.pop(part)
        if self.kill:  # the part was shorter this time
            os.kill(os.getpid(), signal.SIGKILL)

    def inside(self, part: str) -> Any:
        if self.kill:
            wanted = (self.kill.part, self.kill.rank) == (part, ranks.rank()) and self.step >= self.kill.step
        else:
            wanted = self.step == 6  # measure the first save that prunes
        return self.counting(part) if wanted else nullcontext()

    def install(self) -> None:
        def wrap(part: str, real: Any) -> Any:
            def wrapped(*given: Any, **named: Any) -> Any:
                with self.inside(part):
                    return real(*given, **named)

            return wrapped

        def end_step(run: checkpoint.Run, real: Any = checkpoint.Run.end_step) -> None:
            step.close()
            real(run)

        def restore(run: checkpoint.Run, *given: Any, real: Any = checkpoint.Run.restore) -> Iterator[int]:
            for self.step in real(run, *given):
                step.enter_context(self.inside(STEP))
                yield self.step
            self.step = run.total + 1

        step, checkpoint.Run.restore, checkpoint.Run.end_step = ExitStack(), restore, end_step
        for part, (owner, name, _) in PARTS.items():
            if owner:
                setattr(owner, name, wrap(part, getattr(owner, name)))


def live(script: str, words: list[str], kill: Kill | None, notes: Path) -> None:
    """One rank's life. Without a kill, it notes how many calls each part makes."""
    watch = Watch(kill, json.loads(notes.read_text()) if kill else {RESTORING: RESTORE_CALLS})
    watch.install()
    importlib.import_module(script).main(words)
    if ranks.rank() == 0:
        atomic.write_json(notes, watch.lengths)


def opens_with(response: str, answer: str) -> bool:
    return response.startswith(answer)


def write_inputs(folder: Path) -> dict[str, dict[str, Any]]:
    """A random model with so few tokens that it often stops and is often right. Returns the settings."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<|endoftext|>": 0, "a": 1, "b": 2}, "a"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("."), "isolated")
    tokenizer = coat.Tokenizer(backend, {coat.MARKER: coat.PLACE}, add_actions=True)
    policy = toy.make_model(tokenizer.size, toy.Settings(width=32, layers=1))
    model.save(policy, tokenizer, folder / "policy")
    orm = model.load(folder / "policy", head="scalar", new_head=True)
    orm.score.weight.data = policy.lm_head.weight.data[:1].clone()
    model.save(orm, tokenizer, folder / "orm")
    problems = [{"problem": "ab"[: 1 + n % 2] + "b" * n, "answer": "ab"[n % 2]} for n in range(7)]
    atomic.write_jsonl(folder / "problems.jsonl", problems)
    atomic.write_jsonl(folder / "shown.jsonl", [p | {"response": p["problem"][::-1]} for p in problems])

    common = {"model": folder / "policy", "lr": 1e-3, "device": "cpu"}
    common |= {"save_every": 2, "snapshot_every": 2, "eval_every": 3}
    sampling = {"data": folder / "problems.jsonl", "verifier": "tests.programs.kills:opens_with"}
    sampling |= {"max_new_tokens": 8}
    rl = {"orm": folder / "orm", "eval_data": folder / "problems.jsonl", "kl_coef": 0.1, "value_lr": 1e-3}
    return {
        "sft": common
        | {"data": folder / "shown.jsonl", "eval_data": folder / "shown.jsonl", "batch_size": 3},
        "reward": common | sampling | {"samples": 32, "batch_size": 3},
        "ppo": common | sampling | rl | {"rollout_size": 3, "samples": 3, "minibatch_size": 5},
    }


def contents(run: Path) -> dict[str, Any]:
    """Every file of a run, without what may differ: paths, timings, memory, and a checkpoint's own id."""
    found: dict[str, Any] = {}
    for path in (path for path in run.rglob("*") if path.is_file()):
        name = str(path.relative_to(run))
        if name == "metrics.jsonl":
            rows = (row.items() for row in atomic.read_log(path))
            found[name] = [{k: v for k, v in row if not k.startswith(("seconds_", "peak_"))} for row in rows]
        else:
            varies = path.name in ("settings.json", ".metadata", checkpoint.CHECKSUMS)
            found[name] = None if varies else path.read_bytes()
    return found


def survive(script: str, given: dict[str, Any], kills: Sequence[Kill], count: int, out: Path) -> list[bool]:
    """Raise unless a run with these kills ends as one without. Returns whether each tore a checkpoint."""
    given = given | {"steps": max(6, kills[-1].step - 1)}
    alone, killed = (to_flags(given | {"out": out / name}) for name in ("alone", "killed"))
    notes, torn = out / "calls.json", []
    forks.succeed(live, script, alone, None, notes, ranks=count, deadline=1800)
    for kill in kills:
        until = kill.rank if kill.whole_job else None
        endings = forks.launch(live, script, killed, kill, notes, ranks=count, until=until)
        victim = endings.pop(kill.rank)
        noticed = kill.whole_job or all(status == 0 or "rank has died" in said for status, said in endings)
        if victim.status != -signal.SIGKILL or not noticed:
            raise AssertionError(f"{kill} ended with {victim}, and the other ranks with {endings}")
        drafts = list((out / "killed" / "checkpoint").glob("*.tmp"))  # half written, or half removed
        torn.append(bool(drafts) and kill.part != RESTORING)  # that one finds what the last kill left
    forks.succeed(importlib.import_module(script).main, killed, ranks=count)

    got, expected = contents(out / "killed"), contents(out / "alone")
    if differing := sorted(name for name in got | expected if got.get(name, 0) != expected.get(name, 0)):
        raise AssertionError(f"{script} on {count} ranks ended with other {', '.join(differing)}")
    return torn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="on each number of ranks; 9 or more")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    few = max(3, options.kills // 6)
    shares = {"sft": few, "reward": few, "ppo": max(3, options.kills - 2 * few)}

    for count in options.ranks:
        rng, landed = random.Random(f"{options.seed} {count}"), Counter[tuple[str, str]]()
        with tempfile.TemporaryDirectory() as folder:
            for script, given in write_inputs(Path(folder)).items():
                kills = draw_kills(shares[script], count, rng)
                torn = survive(script, given, kills, count, Path(folder, script))
                landed.update((kill.part, script) for kill in kills)
                landed.update(
                    (kill.part, "tore a checkpoint") for kill, t in zip(kills, torn, strict=True) if t
                )
        columns = (*shares, "tore a checkpoint")
        print(table([{"killed in": p} | {name: str(landed[p, name]) for name in columns} for p in PARTS]))
        total = sum(shares.values())
        print(f"--ranks {count}: after {total} kills, every run ended as the one left alone\n", flush=True)


if __name__ == "__main__":
    main()

"""The steps of a training run: restore the last checkpoint, log each step, save at intervals.

A checkpoint is `checkpoint/step-N/`, with the weights and optimiser state of every trained model.
That is all the state there is: batches, samples and learning rates follow from the seed and N.
It also has the first model's config and tokenizer, so that it can be a --model.
"""

import os
import shutil
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from support.data.responses import VerifierError
from support.errors import RunError, UserError
from support.metrics import Progress, peak_memory_gb, say
from support.models import hub
from support.outputs import atomic, runs
from support.settings import Training
from support.signals import deferred_signals
from support.training import checkpoint_files, dashboards, ranks
from support.training.checkpoint_files import CHECKSUMS, checksum, saved_steps

Trained = dict[str, tuple[nn.Module, torch.optim.Optimizer]]
Steps = Generator[tuple[int, dict[str, float]], None, None]
Describe = Callable[[Path], object] | None  # writes a config and a tokenizer into a folder
Review = Callable[[int, dict[str, float]], object] | None  # what follows a step's updates: it adds to the row
LOGS = ("metrics.jsonl", "samples.jsonl")
START = "started_from.json"
_UNLOGGED = "unlogged_row.json"  # in a checkpoint that was saved between a step's updates and its logging
RUN_FILES = ("model", "checkpoint", "best", "value", "snapshots", START, *LOGS)
SHOWN = ("loss", "accuracy", "reward", "mean_tokens", "val_loss", "val_accuracy")


@contextmanager
def in_plain_words(failure: str) -> Iterator[None]:
    """torch reports a full disk or a damaged checkpoint with every rank's traceback. Keep the cause."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise RunError(f"{failure}: {cause}") from None
    except OSError as error:
        raise RunError(f"{failure}: {error}") from None


class Writer(dcp.FileSystemWriter):
    """torch.save hides the OS's error behind its own, and only the outer one would reach other ranks."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            raise error.__context__ or error from None


def device_of(trained: Trained) -> torch.device:
    (net, _), *_ = trained.values()
    return next(net.parameters()).device


def update_count(trained: Trained) -> int:
    """Adam counts its steps for each weight; the first of each model will do."""
    first_states = [list(optimizer.state.values())[:1] for _, optimizer in trained.values()]
    return sum(int(state["step"]) for states in first_states for state in states)


def state_of(trained: Trained) -> dict[str, Any]:
    pairs = {name: get_state_dict(*pair) for name, pair in trained.items()}
    return {name: {"model": pair[0], "optimizer": pair[1]} for name, pair in pairs.items()}


def checksums(folder: Path, names: Sequence[str]) -> dict[str, int | None]:
    sums = ranks.divide(lambda share: [checksum(folder / name) for name in share], names)
    return dict(zip(names, sums, strict=True))


def prune(run: Path, keep: int) -> None:
    """Remove all but the newest `keep` checkpoints, and whatever a killed save left."""
    folder = run / "checkpoint"
    for old in saved_steps(run)[:-keep]:  # renamed first, so that a half-deleted one has no step's name
        (folder / f"step-{old}").rename(folder / f"step-{old}.tmp")
    for draft in folder.glob("step-*.tmp"):
        shutil.rmtree(draft)


def save(
    run: Path, step: int, trained: Trained, keep: int = 1, describe: Describe = None, unlogged: Any = None
) -> None:
    folder = run / "checkpoint" / f"step-{step}"
    draft = atomic.beside(folder, ".tmp")

    # From a GPU, torch would copy tensors ahead into pinned host memory, which it never gives back, and
    # hold every copy until its file is closed. So copy none ahead, and give each tensor its own file.
    on_cpu = device_of(trained).type == "cpu"
    writer = Writer(draft, per_thread_copy_ahead=0, single_file_per_rank=on_cpu)

    def begin() -> None:
        atomic.empty_folder(draft)
        if describe:
            describe(draft)
        if unlogged:
            atomic.write_json(draft / _UNLOGGED, unlogged)

    def publish() -> None:
        atomic.write_json(draft / CHECKSUMS, sums)
        for log in LOGS:
            with suppress(OSError):  # a log that is absent, or cannot be written, must not cost the weights
                atomic.sync(run / log)
        atomic.publish(draft, folder)
        prune(run, keep)  # only now that the new one is whole

    failure = f"cannot write {folder}, but any earlier checkpoint is intact"
    with atomic.removed_on_failure(draft), in_plain_words(failure):
        ranks.on_first(begin)
        dcp.save(state_of(trained), storage_writer=writer)
        sums = checksums(draft, ranks.on_first(lambda: sorted(path.name for path in draft.iterdir())))
        ranks.on_first(publish)


def verify(folder: Path, earlier: int | None) -> None:
    """Refuse a checkpoint whose bytes have changed: torch would load most such damage in silence."""
    try:
        expected = ranks.on_first(lambda: hub.read_json(folder / CHECKSUMS))
        damaged = [
            name for name, found in checksums(folder, list(expected)).items() if found != expected[name]
        ]
    except UserError:
        damaged = [CHECKSUMS]
    if damaged:
        then = f"continue from step {earlier}" if earlier else "start from the beginning"
        raise RunError(f"{folder / damaged[0]} is damaged or missing; remove {folder} to {then}")


def restore(run: Path, trained: Trained) -> int:
    """Load the newest whole checkpoint and drop later rows from the logs. Returns its step, or 0."""
    *earlier, step = [0, *ranks.on_first(lambda: saved_steps(run))]
    if step:
        folder = run / "checkpoint" / f"step-{step}"
        verify(folder, earlier[-1])
        state = state_of(trained)
        tensors = {
            name: {"model": both["model"], "optimizer": {"state": both["optimizer"]["state"]}}
            for name, both in state.items()
        }
        with in_plain_words(f"cannot read {folder}"):
            checkpoint_files.Checkpoint(folder).load(tensors)
        for name, (net, optimizer) in trained.items():
            weights, moments = state[name]["model"], state[name]["optimizer"]
            set_state_dict(net, optimizer, model_state_dict=weights, optim_state_dict=moments)
        say(f"continuing {run} after step {step}")

    def rewind() -> None:
        for log in (run / name for name in LOGS if (run / name).exists()):
            atomic.write_jsonl(log, (row for row in atomic.read_log(log) if row["step"] <= step))

    ranks.on_first(rewind)
    return step


def link_or_copy(source: str, target: str) -> None:
    """A checkpoint's files never change, so two runs can share them."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def branch(run: Path, total: int, trained: Trained, settings: Training) -> None:
    """Give a new run the checkpoint of --start-from and the logs up to it, as if it had stopped there."""
    record, name = hub.read_json(run / "settings.json"), f"--start-from {settings.start_from}"
    folder, stored = runs.starting_point(settings, record["script"])
    source, step, found = (
        folder.parents[1],
        int(folder.name.removeprefix("step-")),
        checkpoint_files.Checkpoint(folder),
    )
    if total <= step:
        raise UserError(f"{name} is at step {step}, and this run ends at {total}; --steps is the total")
    for role, (net, _) in trained.items():
        prefix = f"{role}.model."
        held = {key: shape for key, shape in found.shapes.items() if key.startswith(prefix)}
        if held != {prefix + key: weight.shape for key, weight in net.state_dict().items()}:
            raise UserError(f"{name} holds no {role} model of the shape that these settings give")
    found.verify()

    def copy(original: Path, target: Path, copy_file: Callable[[str, str], object]) -> None:
        with atomic.removed_on_failure(draft := atomic.beside(target, ".tmp")):
            atomic.empty_folder(draft)
            shutil.copytree(original, draft, copy_function=copy_file, dirs_exist_ok=True)
            atomic.publish(draft, target)

    for log in (log for log in LOGS if stored and (source / log).exists()):
        atomic.write_jsonl(run / log, (row for row in atomic.read_log(source / log) if row["step"] <= step))
    best_after = step  # under other settings, earlier validations may have measured something else
    unchanged = stored and not runs.changes(
        stored | {"start_from": settings.start_from}, record, type(settings)
    )
    if unchanged and (source / "best").is_dir():
        best_after = hub.read_json(source / START, required=False).get("best_after", 0)
        copy(source / "best", run / "best", shutil.copyfile)
    atomic.write_json(run / START, {"checkpoint": str(folder), "step": step, "best_after": best_after})
    copy(folder, run / "checkpoint" / f"step-{step}", link_or_copy)


def steps(
    run: Path,
    total: int,
    trained: Trained,
    save_every: int,
    keep: int = 2,
    log_to: Sequence[str] = (),
    describe: Describe = None,
    review: Review = None,
) -> Steps:
    """Yield each step still to do (from 1), with a row for the loop's body to fill with metrics.

    If a verifier or a log fails, the updates so far are saved. If that was after the step's own updates,
    the continued run begins with the step's `review`, and then logs its row.
    """

    def finish(step: int, row: dict[str, float]) -> None:
        if review:
            review(step, row)
        row["peak_memory_gb"] = peak_memory_gb(device_of(trained))
        ranks.on_first(lambda: atomic.append_jsonl(run / "metrics.jsonl", [row]))

    done = restore(run, trained)
    ranks.on_first(lambda: prune(run, keep if done < total else 1))
    progress = Progress("step", total, done)
    with dashboards.opened(log_to, run, done) as show, deferred_signals() as caught:
        row = hub.read_json(run / "checkpoint" / f"step-{done}" / _UNLOGGED, required=False)
        logged = (old["step"] for old in atomic.read_log(run / LOGS[0]))
        if row and done > ranks.on_first(lambda: max(logged, default=0)):
            finish(done, row)
            show(row)
        for step in range(done + 1, total + 1):
            row, updates = {"step": step}, update_count(trained)
            try:
                yield step, row
                finish(step, row)
            except (VerifierError, OSError) as error:
                # These two reach every rank, before this step's updates or after them all. Others may not.
                safe = isinstance(error, VerifierError) or Path(str(error.filename)).name in LOGS
                last = step if update_count(trained) > updates else step - 1
                if safe and last > done:
                    save(run, last, trained, keep, describe, row if last == step else None)
                    say(f"saved after step {last}")
                raise
            progress.advance(note="  ".join(f"{name} {row[name]:.3f}" for name in SHOWN if name in row))
            stop = max(ranks.gather(max(caught, default=0)))
            if stop or due(step, save_every, total):
                save(run, step, trained, keep if step < total else 1, describe)
                done = step
                stop = max(ranks.gather(max(caught, default=0)))  # one that came during the save
            show(row)  # after the save, in case a dashboard hangs
            if stop:
                say(f"stopped and saved after step {step}; run the same command to continue")
                raise SystemExit(128 + stop)


@contextmanager
def training(
    run: Path,
    total: int,
    trained: Trained,
    settings: Training,
    config: dict[str, Any],
    save_tokenizer: Callable[[Path], dict[str, Any]],
    review: Review = None,
) -> Iterator[Steps]:
    """The `steps` of a training script, from its own checkpoint or else from that of --start-from."""

    def describe(folder: Path) -> None:
        atomic.write_json(folder / "config.json", config | save_tokenizer(folder))

    ranks.check_room(optimizer for _, optimizer in trained.values())
    if settings.start_from and not ranks.on_first(lambda: saved_steps(run)):
        ranks.on_first(lambda: branch(run, total, trained, settings))
    loop = steps(
        run, total, trained, settings.save_every, settings.keep_checkpoints, settings.log_to, describe, review
    )
    with closing(loop):
        try:
            yield loop
        except (VerifierError, OSError) as error:
            loop.throw(error)  # which saves the finished steps


def due(step: int, every: int, last: int = 0) -> bool:
    """Is this a multiple of `every` (0 for never), or the last step?"""
    return step == last or (every > 0 and step % every == 0)


def is_finished(run: Path) -> bool:
    """`model/` is the last thing that a training script writes."""
    finished = ranks.on_first((run / "model").is_dir)
    if finished:
        say(f"{run} is already finished")
    return finished


def folders_for_model(
    run: Path, log: dict[str, float], metric: str, snapshot_every: int, lowest: bool = False
) -> list[Path]:
    """Where to keep this step's model: in best/ if `metric` is at its best so far, and in snapshots/."""
    step, sign = int(log["step"]), -1 if lowest else 1
    folders = [run / "snapshots" / f"step-{step}"] if due(step, snapshot_every) else []
    after = hub.read_json(run / START, required=False).get("best_after", 0)
    earlier = (row[metric] for row in atomic.read_log(run / LOGS[0]) if metric in row and row["step"] > after)
    if metric in log and ranks.on_first(lambda: all(sign * log[metric] >= sign * value for value in earlier)):
        folders.append(run / "best")
    return folders

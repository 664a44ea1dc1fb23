"""A training run: take its folder, restore its last checkpoint, log each step, and save at intervals.

A checkpoint is `checkpoint/step-N/`, with the weights and optimiser state of every trained model.
That is all the state there is: batches, samples and learning rates follow from the seed and N.
It also has the first model's config and tokenizer, so that it can be a --model.
"""

import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from support import signals
from support.data.responses import VerifierError
from support.errors import RunError, UserError
from support.metrics import Progress, peak_memory_gb, say
from support.models import hub
from support.models.tokenizer import BaseTokenizer
from support.outputs import atomic, runs
from support.settings import Training, require
from support.training import checkpoint_files, dashboards, ranks
from support.training.checkpoint_files import CHECKSUMS, checksum, saved_steps
from support.training.optimize import Trained, check_room

Row = dict[str, float]  # a step's metrics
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


def update_count(trained: Trained) -> int:
    """Adam counts its steps for each weight; the first of each model will do."""
    first_states = [list(optimizer.state.values())[:1] for _, optimizer in trained.values()]
    return sum(int(state["step"]) for states in first_states for state in states)


def state_of(trained: Trained) -> dict[str, Any]:
    pairs = {name: get_state_dict(*pair) for name, pair in trained.items()}
    return {name: {"model": pair[0], "optimizer": pair[1]} for name, pair in pairs.items()}


def prune(run: Path, keep: int) -> None:
    """Remove all but the newest `keep` checkpoints, and whatever a killed save left."""
    folder = run / "checkpoint"
    for old in saved_steps(run)[:-keep]:  # renamed first, so that a half-deleted one has no step's name
        (folder / f"step-{old}").rename(folder / f"step-{old}.tmp")
    for draft in folder.glob("step-*.tmp"):
        shutil.rmtree(draft)


def save(run: Path, step: int, trained: Trained, describe: Callable[[Path], object]) -> None:
    """`describe` adds its own files to the folder."""
    folder = run / "checkpoint" / f"step-{step}"
    draft = atomic.beside(folder, ".tmp")

    # From a GPU, torch would copy tensors ahead into pinned host memory, which it never gives back, and
    # hold every copy until its file is closed. So copy none ahead, and give each tensor its own file.
    on_cpu = all(next(net.parameters()).is_cpu for net, _ in trained.values())
    writer = Writer(draft, per_thread_copy_ahead=0, single_file_per_rank=on_cpu)

    def publish() -> None:
        atomic.write_json(draft / CHECKSUMS, dict(zip(names, sums, strict=True)))
        for log in LOGS:
            with suppress(OSError):  # a log that is absent, or cannot be written, must not cost the weights
                atomic.sync(run / log)
        atomic.publish(draft, folder)

    failure = f"cannot write {folder}, but any earlier checkpoint is intact"
    with atomic.removed_on_failure(draft), in_plain_words(failure):
        ranks.on_first(lambda: atomic.empty_folder(draft))
        ranks.on_first(lambda: describe(draft))
        dcp.save(state_of(trained), storage_writer=writer)
        names = ranks.on_first(lambda: sorted(path.name for path in draft.iterdir()))
        sums = ranks.divide(lambda share: [checksum(draft / name) for name in share], names)
        ranks.on_first(publish)


def restore(run: Path, trained: Trained) -> int:
    """Load the newest whole checkpoint and drop later rows from the logs. Returns its step, or 0."""
    *earlier, step = [0, *ranks.on_first(lambda: saved_steps(run))]
    if step:
        folder = run / "checkpoint" / f"step-{step}"
        share = slice(ranks.rank(), None, ranks.count())
        for path in filter(None, ranks.gather(checkpoint_files.damaged(folder, share=share))):
            then = f"continue from step {earlier[-1]}" if earlier[-1] else "start from the beginning"
            raise RunError(f"{path} is damaged or missing; remove {folder} to {then}")
        state = state_of(trained)
        tensors = {
            name: {"model": both["model"], "optimizer": {"state": both["optimizer"]["state"]}}
            for name, both in state.items()
        }
        with in_plain_words(f"cannot read {folder}"):
            checkpoint_files.Checkpoint(folder).load(tensors)
        for name, both in state.items():
            set_state_dict(*trained[name], model_state_dict=both["model"], optim_state_dict=both["optimizer"])
        say(f"continuing {run} after step {step}")
    ranks.on_first(lambda: copy_logs(run, run, step))
    return step


def copy_logs(source: Path, run: Path, step: int) -> None:
    """The rows up to `step`."""
    for log in (log for log in LOGS if (source / log).exists()):
        atomic.write_jsonl(run / log, (row for row in atomic.read_log(source / log) if row["step"] <= step))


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
    source, step = folder.parents[1], int(folder.name.removeprefix("step-"))
    found = checkpoint_files.Checkpoint(folder)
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

    if stored:
        copy_logs(source, run, step)
    best_after = step  # under other settings, earlier validations may have measured something else
    alike = stored | {"start_from": settings.start_from}
    if stored and (source / "best").is_dir() and not runs.changes(alike, record, type(settings)):
        best_after = hub.read_json(source / START, required=False).get("best_after", 0)
        copy(source / "best", run / "best", shutil.copyfile)
    atomic.write_json(run / START, {"checkpoint": str(folder), "step": step, "best_after": best_after})
    copy(folder, run / "checkpoint" / f"step-{step}", link_or_copy)


def due(step: int, every: int, last: int = 0) -> bool:
    """Is this a multiple of `every` (0 for never), or the last step?"""
    return step == last or (every > 0 and step % every == 0)


def is_finished(run: Path) -> bool:
    """`model/` is the last thing that a training script writes."""
    finished = ranks.on_first((run / "model").is_dir)
    if finished:
        say(f"{run} is already finished")
    return finished


class Run:
    """What a training script does around its steps:

        run = Run(settings, "sft")  # before the data is read, this refuses an --out that holds other work
        with run:  # takes --out, and saves the finished steps if a verifier or a log fails
            for step in run.restore(...):
                run.record(step, the_metrics_of_its_updates)
                run.end_step()  # after any validation, which adds to `run.row`

    A caller that has claimed the folder itself gives no `script`.
    """

    def __init__(self, settings: Training, script: str = "", files: Sequence[str] = RUN_FILES) -> None:
        self.settings, self.script, self.files, self.folder = settings, script, files, Path(settings.out)
        self.origin, self.held = settings.start_from or settings.model, ExitStack()
        self.updated = self.saved = 0  # the last step whose updates are all made, and the last one saved
        self.row: Row = {}  # the metrics of step `updated`, until they are logged
        self.device, self.dtype = ranks.start(settings)
        if script:
            require(settings, "model", "data", "out")
            runs.check(settings, script, files)

    def __enter__(self) -> Self:
        if self.script:
            self.held.enter_context(runs.claim(self.settings, self.script, self.files))
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        # These two faults reach every rank, before a step's updates or after them all. Others may not.
        in_log = isinstance(error, OSError) and Path(str(error.filename)).name in LOGS
        unsaved = (in_log or isinstance(error, VerifierError)) and self.updated > self.saved
        stop = max(signals.caught, default=0)  # one that came after the last step, as the model was written
        try:
            if unsaved and update_count(self.trained) == self.updates:  # the weights are that step's
                self.save()
                say(f"saved after step {self.saved}")
        finally:
            self.held.__exit__(kind, error, trace)
        if stop and not error:  # or a pipeline would go on to its next stage
            raise SystemExit(128 + stop)

    def restore(self, trained: Trained, total: int, config: dict[str, Any], tokens: BaseTokenizer) -> range:
        """Load the run's newest checkpoint, or else that of --start-from. Returns the steps left, from 1.

        If the run stopped in a validation, that step comes first again, with its metrics in `row`.
        """
        self.trained, self.total, self.config, self.tokenizer = trained, total, config, tokens
        run, settings = self.folder, self.settings
        check_room(trained)
        if settings.start_from and not ranks.on_first(lambda: saved_steps(run)):
            ranks.on_first(lambda: branch(run, total, trained, settings))
        self.updated = self.saved = done = restore(run, trained)
        self.prune()
        self.logged: list[Row] = ranks.on_first(lambda: list(atomic.read_log(run / LOGS[0])))
        if not any(row["step"] == done for row in self.logged):
            self.row = hub.read_json(run / "checkpoint" / f"step-{done}" / _UNLOGGED, required=False)
        self.progress = Progress("step", total, done - bool(self.row))
        self.show = self.held.enter_context(dashboards.opened(settings.log_to, run, done))
        self.caught = self.held.enter_context(signals.deferred_signals())
        if "peak_memory_gb" in self.row:  # the row is whole, and only writing it failed
            self.end_step()
        return range(done if self.row else done + 1, total + 1)

    def record(self, step: int, metrics: Row, samples: Iterable[Any] | None = None) -> None:
        """Call this as soon as a step's updates are made."""
        self.updated, self.updates, self.row = step, update_count(self.trained), {"step": step, **metrics}
        if samples is not None:
            ranks.on_first(lambda: atomic.append_jsonl(self.folder / LOGS[1], samples))

    def folders_for_model(self, metric: str, lowest: bool = False) -> list[Path]:
        """Where this step's model is kept: in snapshots/, and in best/ if `metric` is at its best so far."""
        step, sign = self.updated, -1 if lowest else 1
        names = [f"snapshots/step-{step}"] if due(step, self.settings.snapshot_every) else []
        after = hub.read_json(self.folder / START, required=False).get("best_after", 0)
        earlier = (row[metric] for row in self.logged if metric in row and row["step"] > after)
        if metric in self.row and all(sign * self.row[metric] >= sign * value for value in earlier):
            names.append("best")
        return [self.folder / name for name in names]

    def end_step(self) -> None:
        """Log `row`, and save if that is due. After SIGTERM or Ctrl-C, save and exit."""
        row, step = self.row, self.updated
        row["peak_memory_gb"] = peak_memory_gb(self.device)
        ranks.on_first(lambda: atomic.append_jsonl(self.folder / LOGS[0], [row]))
        self.logged.append(row)
        self.row = {}
        self.progress.advance(note="  ".join(f"{name} {row[name]:.3f}" for name in SHOWN if name in row))
        stop = max(ranks.gather(max(self.caught, default=0)))
        if step > self.saved and (stop or due(step, self.settings.save_every, self.total)):
            self.save()
            stop = max(ranks.gather(max(self.caught, default=0)))  # one that came during the save
        self.show(row)  # after the save, in case a dashboard hangs
        if stop:
            say(f"stopped and saved after step {step}; run the same command to continue")
            raise SystemExit(128 + stop)

    def save(self) -> None:
        def describe(folder: Path) -> None:
            atomic.write_json(folder / "config.json", self.config | self.tokenizer.save(folder))
            if self.row:
                atomic.write_json(folder / _UNLOGGED, self.row)

        save(self.folder, self.updated, self.trained, describe)
        self.saved = self.updated
        self.prune()  # only now that the new one is whole

    def prune(self) -> None:
        keep = self.settings.keep_checkpoints if self.saved < self.total else 1
        ranks.on_first(lambda: prune(self.folder, keep))

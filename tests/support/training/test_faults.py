"""Each fault ends in a clear message and spares the last checkpoint, from which the run then continues.

Most start from a copy of a run that stopped after step 2 of 4. Ranks are forked (tests/programs/forks.py).
"""

import contextlib
import os
import re
import resource
import shutil
import signal
import sys
import time

import pytest
import torch

import decoder
import model
import ppo
import reward
import sample
import sft
from support import signals
from support.errors import UserError
from support.fast import fallback, prepacked
from support.models import hub
from support.outputs import atomic
from support.training import checkpoint, checkpoint_files, dashboards, optimize, ranks
from tests.fixtures.faults import (
    SCRIPTS,
    Crash,
    after_save,
    before_call,
    crash,
    exhaust_memory,
    logged,
    on,
    with_fault,
)
from tests.fixtures.helpers import (
    assert_same_gradients,
    plain_logprobs,
    ragged_examples,
    refusal,
    take_gradients,
)
from tests.fixtures.tiny import read_jsonl
from tests.programs import forks, kills
from tests.programs.kills import Kill, contents

forks.IMPORTS.append(__name__)
pytestmark = pytest.mark.xdist_group("forks")  # one fork server serves them all


def in_next_step(patch, fault):
    before_call(patch, optimize, "apply_gradients", 1, fault)


def error_of(ending, status=1):
    assert ending.status == status and "Traceback" not in ending.said, ending.said
    (line,) = (line for line in ending.said.splitlines() if ": error: " in line)
    return line


# A full disk

WRITERS = {"save": (checkpoint.Writer, "write_data"), "export": (hub, "save_file")}
WRITERS |= {"log": (atomic, "append_jsonl")}


def fill_disk(patch, place, room, rank):
    """The kernel refuses this rank's writes beyond `room` bytes into a file, while it is in `place`."""
    real, limits = getattr(*WRITERS[place]), resource.getrlimit(resource.RLIMIT_FSIZE)

    def limited(*given, **named):
        if ranks.rank() == rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            return real(*given, **named)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    patch.setattr(*WRITERS[place], limited)


@pytest.mark.parametrize(("count", "room"), [(1, 30_000), (2, 30_000), (2, 100)])
def test_a_disk_that_fills_in_a_save(stage, count, room):
    for ending in stage.launch(fill_disk, "save", room, count - 1, ranks=count):
        assert re.search("cannot write .*step-4.* intact.* File too large", error_of(ending))
    assert os.listdir(stage.out / "checkpoint") == ["step-2"]
    stage.assert_continues()


def test_a_disk_that_fills_in_the_final_export(stage):
    stage.run()
    shutil.rmtree(stage.out / "model")
    for ending in stage.launch(fill_disk, "export", 1000, 0, ranks=2):
        assert re.search("cannot write .*model.* File too large", error_of(ending))
    assert not list(stage.out.glob("model*"))
    stage.assert_continues(saved=[4])


def test_a_disk_that_fills_in_the_log(stage):
    log = stage.out / "metrics.jsonl"
    for ending in stage.launch(fill_disk, "log", log.stat().st_size + 20, 0, ranks=2):
        assert re.search("File too large.*metrics.jsonl", error_of(ending))
    assert not log.read_text().endswith("\n") and checkpoint.saved_steps(stage.out) == [2, 3]
    stage.run()
    stage.assert_close()


@on("ppo")
@pytest.mark.parametrize("log", checkpoint.LOGS)
def test_a_log_that_cannot_be_written_costs_no_step(stage, monkeypatch, capsys, log):
    real = atomic.append_jsonl

    def append(path, rows):
        if path.name == log:
            raise OSError(28, "No space left on device", str(path))
        real(path, rows)

    with monkeypatch.context() as patch:
        patch.setattr(atomic, "append_jsonl", append)
        assert log in stage.refusal(capsys)
    assert checkpoint.saved_steps(stage.out) == [2, 3]
    stage.run()
    assert [row["step"] for row in read_jsonl(stage.out / "metrics.jsonl")] == [1, 2, 3, 4]
    assert contents(stage.out / "model") == contents(stage.alone / "model")


def test_another_fault_of_the_disk_saves_nothing_since_an_update_may_be_half_done(stage, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        before_call(patch, optimize, "apply_gradients", 2, lambda: open("/absent/cache"))  # noqa: SIM115
        assert "/absent/cache" in stage.refusal(capsys)
    stage.assert_continues()


# Damage


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [flip, truncate, os.unlink])
@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", checkpoint.CHECKSUMS])
def test_a_damaged_checkpoint_is_refused_and_nothing_is_removed(stage, capsys, file, damage):
    damage(stage.out / "checkpoint" / "step-2" / file)
    before = contents(stage.out)
    assert re.search("damaged or missing; remove .*step-2 to start from the", stage.refusal(capsys))
    assert contents(stage.out) == before


@pytest.mark.parametrize(("step", "then"), [(2, "start from the beginning"), (3, "continue from step 2")])
def test_the_advice_on_a_damaged_checkpoint_works(stage, monkeypatch, step, then):
    if step == 3:
        with monkeypatch.context() as patch, pytest.raises(Crash):
            after_save(patch, 3, crash)
            stage.run(save_every=1)
    flip(stage.out / "checkpoint" / f"step-{step}" / "__0_0.distcp")
    (line,) = {error_of(ending) for ending in forks.launch(with_fault, "sft", stage.words(), id, ranks=2)}
    shutil.rmtree(re.search(f"remove (.*) to {then}$", line)[1])
    stage.assert_continues(saved=range(2, step))


def test_a_damaged_log_names_its_line(stage, capsys):
    log = stage.out / "metrics.jsonl"
    whole = log.read_bytes()
    log.write_bytes(whole + b"\0\0\0\n")  # as after a power cut
    assert "metrics.jsonl, line 3 is damaged" in stage.refusal(capsys)
    log.write_bytes(whole)
    stage.assert_continues()


# Ranks that die or fall silent, and signals


def torchrun(words, number, to_torchrun):
    """torchrun, forking two ranks. In step 3 the second sends a signal to torchrun, or to itself."""
    from torch.distributed import run

    def send():
        heard, told = os.pipe()
        os.set_blocking(told, False)
        signal.set_wakeup_fd(told)
        os.kill(launcher if to_torchrun else os.getpid(), number)
        os.read(heard, 1)  # until torchrun has passed it on

    launcher = os.getpid()
    in_next_step(pytest.MonkeyPatch(), lambda: ranks.rank() == 1 and send())
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--start-method=fork"]
    run.main([*options, "--run-path", sft.__file__, *words])


def test_a_dead_rank_ends_torchrun(stage):
    ((status, said),) = forks.launch(torchrun, stage.words(), signal.SIGKILL, False)
    assert status == 1 and "sft: error: another rank has died" in said
    stage.assert_continues()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_torchrun_saves_the_step_in_hand(stage, number):
    ((status, said),) = forks.launch(torchrun, stage.words(), number, True)
    assert status and "stopped and saved after step 3" in said and "waits only 30 s" in said
    assert signals.GRACE in said
    assert checkpoint.saved_steps(stage.out) == [2, 3]
    stage.run()
    stage.assert_close()


def fall_silent(patch):
    patch.setenv("NANOSATORI_TIMEOUT", "3")
    in_next_step(patch, lambda: ranks.rank() == 1 and signal.raise_signal(signal.SIGSTOP))


def test_a_silent_rank_is_given_up_on(stage):
    first, _ = stage.launch(fall_silent, ranks=2, until=0)
    assert re.search("silent for .NANOSATORI_TIMEOUT.*torch said: .*[Tt]ime", error_of(first))
    stage.assert_continues()


def test_a_timeout_that_is_no_number_is_the_users_mistake(stage, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("NANOSATORI_TIMEOUT", "1h")
    assert "NANOSATORI_TIMEOUT must be a number" in refusal(sft, capsys, **stage.given, out=stage.out)


def test_a_signal_during_a_save_does_not_cost_another_step(stage, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        after_save(patch, 3, lambda: signal.raise_signal(signal.SIGTERM))
        stage.run(save_every=1)
    stage.assert_continues(saved=[2, 3])


def test_a_signal_while_the_model_is_written_is_not_lost(stage, monkeypatch):
    def publish(draft, folder, real=atomic.publish):
        if folder.name == "model":
            signal.raise_signal(signal.SIGTERM)
        real(draft, folder)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(atomic, "publish", publish)
        stage.run()
    assert (stage.out / "model").is_dir() and not signals.caught
    stage.assert_continues(saved=[4])


def test_a_second_ctrl_c_stops_at_once_even_inside_a_save(stage, monkeypatch, capsys):
    def press():
        signal.raise_signal(signal.SIGINT)

    def press_later():
        later = time.monotonic() + 2
        patch.setattr(time, "monotonic", lambda: later)
        press()

    with monkeypatch.context() as patch:
        in_next_step(patch, press)
        before_call(patch, checkpoint.Writer, "write_data", 1, press_later)
        assert "interrupted" in refusal(sft, capsys, status=130, **stage.given, out=stage.out)
    stage.assert_continues()


@pytest.mark.parametrize(("name", "count"), [("ppo", 1), ("sft", 2)])
def test_sigkill_changes_nothing(settings, tmp_path, name, count):
    points = [Kill(kills.WRITING, 2, 0.5, rank=count - 1), Kill(kills.STEP, 3, 0.7, whole_job=True)]
    points += [Kill(kills.RENAMING, 6, 0.95), Kill(kills.FINAL, 7, 0.5)]
    assert kills.survive(name, settings[name], points, count, tmp_path) == [True, False, True, False]


# Numbers and memory


def poison_gradient(patch, call, value):
    """One number of the last rank's share of one gradient, in that call of the optimiser."""
    real, calls = optimize.apply_gradients, []

    def poisoned(optimizer, *given):
        calls.append(None)
        if len(calls) == call:
            optimizer.step = crash
            if ranks.rank() == ranks.count() - 1:
                gradient = optimizer.param_groups[0]["params"][0].grad
                (gradient.to_local() if ranks.count() > 1 else gradient)[0, 0] = value
        return real(optimizer, *given)

    patch.setattr(optimize, "apply_gradients", poisoned)


@pytest.mark.parametrize(
    ("stage", "call", "value", "count"),
    [("reward", 1, torch.inf, 1), ("ppo", 1, torch.nan, 1), ("ppo", 2, torch.nan, 2)],
    ids=["ORM", "policy", "value model, on one rank of two"],
    indirect=["stage"],
)
def test_a_non_finite_gradient_is_never_applied(stage, call, value, count):
    for ending in stage.launch(poison_gradient, call, value, ranks=count):
        assert re.search("non-finite .* not applied.* another --out", error_of(ending))
    stage.assert_continues()


def limit_memory(patch, setting, most):
    """The last rank's allocator fails while the setting is above `most`."""
    owner, name = {"slots": (sample, "decode"), "micro_tokens": (ppo, "value_backward")}[setting]
    real = getattr(owner, name)

    def limited(*given):
        if getattr(given[-1], setting) > most and ranks.rank() == ranks.count() - 1:
            exhaust_memory()
        return real(*given)

    patch.setattr(owner, name, limited)


@on("ppo")
@pytest.mark.parametrize(("setting", "most"), [("slots", 2), ("micro_tokens", 20)])
def test_running_out_of_memory_names_the_setting_and_continues_with_it_lowered(
    stage, monkeypatch, setting, most
):
    first, last = map(error_of, stage.launch(limit_memory, setting, most, ranks=2))
    assert re.search(f"out of memory .*: lower --{setting.replace('_', '-')} ", last)
    assert first == last or "another rank has died" in first
    assert checkpoint.saved_steps(stage.out) == [2]
    limit_memory(monkeypatch, setting, most)
    stage.run(**{setting: most})
    stage.assert_close()


@on("ppo")
@pytest.mark.parametrize("fault", ["differs", "failed"])
def test_faulty_fast_paths_fall_back_with_a_warning(stage, monkeypatch, capsys, request, fault):
    def forget():
        prepacked.cpu_linear.cache_clear()

    def fail(*_, **__):
        raise RuntimeError("no kernel\nfor this device")

    attend = decoder.grouped_attention
    wrong = {
        "packed weights": (prepacked, "packed_linear", lambda w, _: prepacked.plain_linear(-w, None)),
        "decode attention": (decoder, "grouped_attention", lambda *given: attend(*given) * torch.nan),
    }
    for owner, name, differing in wrong.values():
        monkeypatch.setattr(owner, name, differing if fault == "differs" else fail)
    monkeypatch.setattr(prepacked, "ONEDNN_FROM", 0)
    monkeypatch.setattr(fallback, "OUTCOMES", {})
    forget()
    request.addfinalizer(forget)
    stage.run()

    warned = re.findall(f"warning: the fast path for (.*) {fault} .*plain one", capsys.readouterr().err)
    absent = set() if torch.backends.mkldnn.is_available() else {"packed weights"}
    assert sorted(warned) == sorted(wrong.keys() - absent)
    stage.assert_close()


# The run's folder


def test_a_second_job_on_the_same_folder_is_turned_away(stage, monkeypatch):
    endings = []
    in_next_step(monkeypatch, lambda: endings.extend(stage.launch(id, ranks=2)))
    stage.assert_continues()
    assert ["in use by another process" in error_of(ending, status=2) for ending in endings] == [True] * 2


def test_old_checkpoints_go_only_once_the_new_one_is_whole(stage, monkeypatch):
    real, seen = shutil.rmtree, []

    def remove(path, **named):
        if path.exists() and path.parent.name == "checkpoint":
            seen.append(checkpoint.saved_steps(stage.out))
            assert not checkpoint_files.damaged(path.parent / f"step-{seen[-1][-1]}")
        real(path, **named)

    monkeypatch.setattr(shutil, "rmtree", remove)
    stage.run(save_every=1, keep_checkpoints=1)
    assert seen == [[3], [4]]


def test_a_crash_before_the_last_pruning_leaves_no_spare_checkpoint(stage, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Crash):
        before_call(patch, checkpoint, "prune", 2, crash)
        stage.run()
    stage.assert_continues(saved=[2, 4])


def stop_after_a_step(patch):
    in_next_step(patch, lambda: ranks.rank() == 1 and signal.raise_signal(signal.SIGTERM))


@on(*SCRIPTS)
def test_a_run_moves_from_one_rank_to_two_and_back(stage):
    assert [ending.status for ending in stage.launch(stop_after_a_step, ranks=2)] == [143, 143]
    assert len(list((stage.out / "checkpoint" / "step-3").glob("*.distcp"))) == 2
    stage.run()
    stage.assert_close()


def on_two_nodes(patch, stop=False):
    patch.setenv("LOCAL_WORLD_SIZE", "2")
    if stop:
        stop_after_a_step(patch)


@pytest.mark.parametrize(("stage", "meshes"), [("ppo", (4, 0)), ("reward", (0, 4))], indirect=["stage"])
def test_a_checkpoint_moves_between_the_flat_mesh_and_two_nodes_of_two(stage, meshes):
    for shard_ranks, stop in zip(meshes, (True, False), strict=True):
        words = stage.words(shard_ranks=shard_ranks)
        endings = forks.launch(with_fault, stage.name, words, on_two_nodes, stop, ranks=4)
        assert [ending.status for ending in endings] == [143 * stop] * 4, endings[0].said
    stage.assert_close()


def gradients_on_two_nodes(folder):
    patch, sums = pytest.MonkeyPatch(), []
    on_two_nodes(patch)
    ranks.start(sft.Settings(device="cpu"))
    plain, sharded, examples = model.load(folder, shard=False), model.load(folder), ragged_examples(0, 11)
    torch.cat([-plain_logprobs(plain, example) for example in examples]).mean().backward()
    real = torch.distributed.all_reduce
    patch.setattr(torch.distributed, "all_reduce", lambda *a, **k: sums.append(1) or real(*a, **k))
    sft.backward(sharded, examples, micro_tokens=1)  # three micro-batches, and the last rank has only two
    assert len(sums) == plain.arch.layers + 1  # each gradient crosses between the nodes once
    weight = sharded.model.norm.weight
    assert weight.device_mesh.mesh.tolist() == [[0, 1], [2, 3]] and 2 * len(weight.to_local()) == len(weight)
    found = {name: gradient.full_tensor() for name, gradient in take_gradients(sharded).items()}
    assert_same_gradients(found, take_gradients(plain))


def test_two_nodes_of_two_ranks_give_the_gradients_of_one_rank(tuned):
    forks.succeed(gradients_on_two_nodes, tuned, ranks=4)


def test_groups_of_ranks_must_be_equal():
    assert [ranks.shards(6, wanted) for wanted in (0, 3, 8)] == [6, 3, 6]
    with pytest.raises(UserError, match="--shard-ranks 4 does not divide"):
        ranks.shards(6, 4)


@pytest.mark.parametrize(
    ("stage", "owner", "metric", "scores", "kept"),
    [
        ("sft", sft, "val_loss", [3, 1, 2, 4], "best"),
        ("reward", reward, "rm_at_k", [0.1, 0.9, 0.5, 0.3], "model"),
        ("ppo", ppo.rollout, "val_accuracy", [0.1, 0.9, 0.5, 0.3], "best"),
    ],
    indirect=["stage"],
    ids=list(SCRIPTS),
)
def test_the_best_model_is_kept_across_a_stop_and_snapshots_at_intervals(
    stage, monkeypatch, owner, metric, scores, kept
):
    real, script = owner.validate, iter(scores)

    def validate(*given):
        found = real(*given)
        return found | {metric: next(script)} if isinstance(found, dict) else next(script)

    shutil.rmtree(stage.out)
    monkeypatch.setattr(owner, "validate", validate)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        after_save(patch, 2, crash)
        stage.run(eval_every=1)
    stage.run(eval_every=1)

    assert [row[metric] for row in read_jsonl(stage.out / "metrics.jsonl")] == scores
    assert sorted(os.listdir(stage.out / "snapshots")) == ["step-2", "step-4"]
    second, fourth = (contents(stage.out / "snapshots" / f"step-{step}") for step in (2, 4))
    assert contents(stage.out / kept) == second != fourth
    assert kept == "model" or contents(stage.out / "model") == fourth


@on("reward")
def test_snapshots_do_not_change_which_reward_model_is_chosen(stage):
    shutil.rmtree(stage.out)
    stage.run(snapshot_every=1)
    assert logged(stage.out / "metrics.jsonl") == logged(stage.alone / "metrics.jsonl")
    assert contents(stage.out / "model") == contents(stage.alone / "model")
    assert model.load(stage.out / "snapshots" / "step-1", head="scalar").std != 1


def test_the_validation_loss_is_the_training_loss_of_the_same_rows(stage):
    shutil.rmtree(stage.out)
    stage.run(batch_size=7, eval_every=1)  # all seven rows
    rows = read_jsonl(stage.out / "metrics.jsonl")
    assert [row["val_loss"] for row in rows[:-1]] == pytest.approx([row["loss"] for row in rows[1:]])


# Output that cannot be written, and verifiers that fail


def close_the_pipe(patch, number):
    """As when Ctrl-C ends `tee` too."""

    def fault():
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
        os.dup2(writer, 2)
        if number:
            signal.raise_signal(number)

    in_next_step(patch, fault)


@pytest.mark.parametrize(("number", "status", "saved"), [(signal.SIGINT, 130, [2, 3]), (0, 0, [4])])
def test_a_closed_pipe_costs_neither_a_save_nor_the_run(stage, number, status, saved):
    (ending,) = stage.launch(close_the_pipe, number)
    assert ending.status == status
    stage.assert_continues(saved)


@pytest.mark.parametrize("when", ["start", "log", "finish"])
def test_a_dead_dashboard_costs_only_a_warning(stage, monkeypatch, capsys, when):
    def fail(now):
        if now == when:
            raise BrokenPipeError

    @contextlib.contextmanager
    def client(*_):
        fail("start")
        yield lambda row: fail("log")
        fail("finish")

    monkeypatch.setattr(dashboards, "wandb", client)
    stage.run(log_to="wandb")
    assert capsys.readouterr().err.count("warning: --log-to wandb failed") == 1
    assert contents(stage.out) == contents(stage.alone)


@on("ppo")
@pytest.mark.parametrize(("owner", "name", "call"), [(ppo, "roll_out", 2), (ppo.rollout, "validate", 1)])
def test_a_verifier_that_exits_is_named_and_the_finished_step_is_saved(
    stage, monkeypatch, capsys, owner, name, call
):
    real, broken = kills.opens_with, []
    with monkeypatch.context() as patch:
        patch.setattr(kills, "opens_with", lambda text, gold: sys.exit(0) if broken else real(text, gold))
        before_call(patch, owner, name, call, lambda: broken.append(True))
        assert "--verifier tests.programs.kills:opens_with" in refusal(
            ppo, capsys, **stage.given, out=stage.out
        )
    stage.assert_continues(saved=[2, 3])  # with the validation of step 3, and its best/


def torchrun_pressed_twice(words):
    from torch.distributed import run

    def press_twice():
        if ranks.rank() == 1:
            os.kill(launcher, signal.SIGINT)
        while not signals.caught:
            time.sleep(0.05)
        time.sleep(1.2)
        if ranks.rank() == 1:
            os.kill(launcher, signal.SIGINT)
        time.sleep(20)  # a long step, which the second press must cut short

    launcher = os.getpid()
    in_next_step(pytest.MonkeyPatch(), press_twice)
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--start-method=fork"]
    run.main([*options, "--run-path", sft.__file__, *words])


def test_a_second_ctrl_c_stops_a_torchrun_job(stage):
    ((status, said),) = forks.launch(torchrun_pressed_twice, stage.words())
    assert status and "sft: error: interrupted" in said
    stage.assert_continues()

"""The preflight passes on a sound machine, and each of its checks fails when its subject is broken."""

import os
import re
import shutil

import pytest
import torch.distributed as dist

import decoder
import model
import ppo
from experiments import preflight
from support import signals
from support.fast import fallback, packing
from support.training import checkpoint, ranks
from tests.fixtures.faults import exhaust_memory
from tests.fixtures.helpers import flags, refusal
from tests.fixtures.verdicts import CHECKS, verdicts
from tests.programs import forks, kills

forks.IMPORTS.append(__name__)
pytestmark = pytest.mark.xdist_group("forks")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return kills.write_inputs(tmp_path_factory.mktemp("inputs"))["ppo"] | {"steps": 1000}


@pytest.fixture
def given(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(fallback, "OUTCOMES", {})
    return settings | {"out": tmp_path / "runs" / "ppo"}


@pytest.mark.parametrize(("count", "precision"), [(1, "fp32"), (2, "bf16")])
def test_it_passes_projects_the_run_and_leaves_nothing(given, count, precision):
    said = forks.succeed(preflight.main, flags(**given, precision=precision), ranks=count)
    assert verdicts(said, "ok") == CHECKS
    assert re.search(r"a step takes [\d.]+ s: 1000 steps take about [\d.]+ hours", said)
    assert os.listdir(given["out"].parent) == []


@pytest.mark.parametrize("more", [{}, {"advantage": "group", "kl_coef": 0}, {"lora_rank": 2}], ids=str)
def test_it_runs_before_any_training_on_a_base_with_a_new_head(given, base, capsys, more):
    preflight.main(flags(**given | more | {"model": base, "orm": base}))
    assert verdicts(capsys.readouterr().err, "ok") == CHECKS


def stale_sampler(patch):
    real = decoder.Decoder.logits
    patch.setattr(decoder.Decoder, "logits", lambda *given: 1.1 * real(*given))


def wrong_attention(patch):
    real = decoder.grouped_attention
    patch.setattr(decoder, "grouped_attention", lambda *given: -real(*given))


def rows_mixed_up(patch):
    patch.setattr(model, "pack_rows", lambda ids, wanted: packing.pack_rows(ids * 0, wanted))


def wrong_chunks(patch):
    real = model.token_logprobs
    patch.setattr(model, "token_logprobs", lambda states, *rest: real(states.roll(1, dims=0), *rest))


def half_the_gradient(patch):
    patch.setattr(model, "checkpoint", lambda block, *given, **_: ((x := block(*given)) + x.detach()) / 2)


def nothing_loaded(patch):
    patch.setattr(checkpoint.dcp, "load", lambda *_, **__: None)


def no_room(patch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    patch.setattr(shutil, "disk_usage", lambda _: usage)


@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        (stale_sampler, ["sampler against trainer"]),
        (wrong_attention, ["fast paths"]),
        (rows_mixed_up, ["sampler against trainer", "packing and chunking"]),
        (wrong_chunks, ["sampler against trainer", "packing and chunking"]),
        (half_the_gradient, ["recomputation"]),
        (nothing_loaded, ["save and resume"]),
        (no_room, ["save and resume"]),
    ],
)
def test_a_check_fails_when_its_subject_is_broken(given, monkeypatch, capsys, fault, failing):
    fault(monkeypatch)
    with pytest.raises(SystemExit, match="1"):
        preflight.main(flags(**given))
    said = capsys.readouterr().err
    assert verdicts(said, "FAILED") == failing and said.endswith(f"failed: {', '.join(failing)}\n")
    assert os.listdir(given["out"].parent) == []


@pytest.mark.parametrize(("grace", "advice"), [(60, "waits 60 s.*TIMEOUT=3"), (840, None)])
def test_it_says_when_torchrun_would_not_wait_for_a_save(monkeypatch, capsys, grace, advice):
    monkeypatch.setenv(signals.GRACE, str(grace))
    monkeypatch.setattr(ranks, "count", lambda: 2)
    preflight.warn_of_short_grace(100)
    said = capsys.readouterr().err
    assert re.search(advice, said) if advice else not said


def with_a_bad_link(words):
    """What the second rank receives is wrong."""
    real = dist.reduce_scatter
    dist.reduce_scatter = lambda mine, *given: real(mine, *given) or mine[-1].add_(ranks.rank())
    preflight.main(words)


def test_collectives_that_fail_on_one_rank_end_it_at_once(given):
    (status, said), _ = forks.launch(with_a_bad_link, flags(**given), ranks=2, until=0)
    assert status == 1 and verdicts(said, "FAILED") == ["collectives"] and verdicts(said, "ok") == []


@pytest.mark.parametrize("phase", ["sampling", "update"])
def test_the_worst_case_finds_what_a_real_step_misses(given, monkeypatch, capsys, phase):
    """Real responses end in a few tokens. Here memory runs out only for rows of 200."""
    owner, name, length, setting = {
        "sampling": (decoder.Decoder, "prefill", lambda _, ids, *__: ids.size(1), "--slots"),
        "update": (ppo, "value_backward", lambda _, episodes, __: len(episodes[0]), "--micro-tokens"),
    }[phase]
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: exhaust_memory() if length(*a) >= 200 else real(*a))
    line = refusal(preflight, capsys, status=1, **given | {"max_new_tokens": 200})
    assert re.search(f"out of memory .*: lower {setting}", line)

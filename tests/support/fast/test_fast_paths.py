"""The logic of the CUDA fast paths, on a CPU and (where there is one) on a GPU, against their plain twins."""

import dataclasses
import os
import random

import pytest
import torch

import decoder
import model
import ppo
import sample
from support.fast import cuda_graphs, fallback
from tests.fixtures import tiny
from tests.fixtures.episodes import SETTINGS, ragged_episodes
from tests.fixtures.faults import logged
from tests.fixtures.helpers import flags
from tests.fixtures.sampling import DEVICES, generate, load_decoder, logprob_gaps, random_prompts
from tests.programs import forks, kills

BACKEND = os.environ.get("NANOSATORI_TEST_BACKEND", "eager")  # aot_eager and inductor take minutes


@pytest.fixture(autouse=True)
def fresh_outcomes(monkeypatch):
    monkeypatch.setattr(fallback, "OUTCOMES", {})


def sampled(policy, seed=0, **settings):
    rows = generate(policy, random_prompts(9, opening=2, seed=seed), samples=2, **{"slots": 6} | settings)
    return [row.ids for row in rows]


def with_graphs(monkeypatch, capture):
    """Send a CPU's decode steps through the buckets and buffers. Like a graph, `work` takes no arguments."""
    monkeypatch.setattr(cuda_graphs, "SPAN_GRAIN", 8)

    def stepper(policy, cache, _):
        logits = torch.empty(cache.kv.size(2), policy.arch.tokens)
        return cuda_graphs.replayed(
            lambda *inputs: policy.step(*inputs[:2], cache, inputs[2]), logits, cache.max_length, capture
        )

    monkeypatch.setattr(decoder.Decoder, "stepper", stepper)


def test_buckets_hold_what_they_are_asked_to_and_are_few():
    for slots in (1, 5, 32, 96, 100):
        buckets = [cuda_graphs.row_bucket(rows, slots) for rows in range(1, slots + 1)]
        assert all(rows <= bucket <= min(slots, 2 * rows) for rows, bucket in enumerate(buckets, 1))
        assert len(set(buckets)) <= 9
    assert [cuda_graphs.span_bucket(span, 600) for span in (1, 256, 257, 513, 600)] == [
        256,
        256,
        512,
        600,
        600,
    ]


@pytest.mark.parametrize("seed", range(4))
def test_bursts_and_buckets_change_no_token(base, monkeypatch, seed):
    policy, captured = load_decoder(base), []
    expected = sampled(policy, seed)
    assert len(set(map(len, expected))) > 2
    monkeypatch.setitem(sample.BURST, "cpu", random.Random(seed).randint(2, 9))
    assert sampled(policy, seed) == expected
    with_graphs(monkeypatch, lambda work: captured.append(work) or work)
    assert sampled(policy, seed) == expected
    assert len(captured) > 1
    assert dict.fromkeys(["decode attention", "attention by look-up", "CUDA graphs"], "") == fallback.OUTCOMES


@pytest.mark.parametrize("fault", ["empty graph", "capture fails"])
def test_a_faulty_graph_falls_back_with_one_warning(base, monkeypatch, capsys, fault):
    def capture(work):
        work()
        if fault == "capture fails":
            raise RuntimeError("operation not permitted when stream is capturing")
        return lambda: None

    policy = load_decoder(base)
    expected = sampled(policy)
    with_graphs(monkeypatch, capture)
    assert sampled(policy) == expected
    assert capsys.readouterr().err.count("the fast path for CUDA graphs") == 1


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_real_graphs_give_the_plain_models_logprobs(base, dtype):
    rows = generate(load_decoder(base, device=torch.device("cuda"), dtype=dtype), random_prompts(9), slots=6)
    assert fallback.OUTCOMES["CUDA graphs"] == ""
    assert logprob_gaps(model.load(base), rows).mean() < (1e-4 if dtype == torch.float32 else 0.1)


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_models_agree_with_plain_ones(tmp_path, monkeypatch, device):
    if device == "cpu":  # tracing is what our code can break; generating C++ would take a minute
        compile_fully = torch.compile
        monkeypatch.setattr(
            torch, "compile", lambda f, **options: compile_fully(f, backend="eager", **options)
        )
    folder, device = tiny.write_model(tmp_path, "qwen3"), torch.device(device)
    rows = generate(load_decoder(folder, device=device), random_prompts(4), slots=3, compile=True)
    assert logprob_gaps(model.load(folder), rows).max() < 1e-3

    ids, gradients = torch.arange(24, device=device).view(2, 12), []
    for compile in (False, True):
        policy = model.load(folder, device=device, compile=compile, recompute=False)
        policy.logprobs(ids, ids % 12 > 4)[0].sum().backward()
        gradients.append([parameter.grad for parameter in policy.parameters()])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_a_single_update_needs_no_pass_for_old_logprobs(tuned):
    def gradient(minibatch_size):
        models, episodes = ppo.Models(model.load(tuned), None, None, None), ragged_episodes()
        settings = dataclasses.replace(
            SETTINGS, minibatch_size=minibatch_size, kl_coef=0.0, samples=len(episodes)
        )
        ppo.assign_advantages(episodes, models, settings)
        log = ppo.policy_backward(models.policy, episodes, settings)
        return episodes[0].old_logprobs, log, [parameter.grad for parameter in models.policy.parameters()]

    (stored, *plain), (skipped, *fast) = gradient(1), gradient(100)
    assert len(stored) and skipped is None and plain[1][0].abs().max() > 0
    torch.testing.assert_close(fast, plain, atol=1e-5, rtol=1e-4)


def compiled_ppo(words):
    """Reaching the limit on a function's variants would run it uncompiled: here that is an error."""
    torch._dynamo.config.fail_on_recompile_limit_hit, compile_fully = True, torch.compile
    torch.compile = lambda f, **options: compile_fully(f, backend=BACKEND, **options)
    ppo.main(words)
    counts = torch._dynamo.utils.counters
    assert counts["stats"]["unique_graphs"] > 8 and not counts["graph_break"], dict(counts)


@pytest.mark.xdist_group("forks")
def test_compiled_ppo_with_an_orm_survives_sharding_and_recomputation(tmp_path):
    """Micro-batches of one row and of several each need their own variants of a block."""
    given = kills.write_inputs(tmp_path)["ppo"] | {"steps": 2, "recompute": True, "micro_tokens": 20}
    forks.succeed(compiled_ppo, flags(**given, compile=True, out=tmp_path / "compiled"), ranks=2)
    ppo.main(flags(**given, out=tmp_path / "plain"))
    compiled, plain = (logged(tmp_path / run / "metrics.jsonl") for run in ("compiled", "plain"))
    assert len(plain) == 2 and compiled == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in plain]

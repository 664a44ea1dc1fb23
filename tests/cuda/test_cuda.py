"""Training and the preflight on one GPU and on two, in the dtype that the GPU gets by default.

`pytest -m cuda` runs them on a GPU, and `make test-cuda` on the stand-in for one.
NANOSATORI_TEST_DEVICE=cpu runs most of them on gloo ranks in bf16, which checks the tests themselves.
"""

import json
import os
import re
import signal

import pytest
import torch

import coat
import model
import ppo
from experiments import plan, preflight
from support.settings import parse
from support.training import batches, ranks
from tests.fixtures.faults import SCRIPTS, after_save, logged
from tests.fixtures.helpers import flags, ragged_examples, refusal, weights
from tests.fixtures.verdicts import CHECKS, verdicts
from tests.programs import forks, kills

DEVICE = os.environ.get("NANOSATORI_TEST_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
COUNTS = [pytest.param(1, id="one device"), pytest.param(2, id="two", marks=[pytest.mark.two_gpus] * ON_GPU)]
SPAWN = {"method": "spawn", "deadline": 900}  # CUDA cannot be forked, and a busy machine is slow

pytestmark = [pytest.mark.xdist_group("forks"), *[pytest.mark.cuda] * ON_GPU]


@pytest.fixture
def dtype():
    """bf16 came with compute capability 8, and a T4 has 7.5."""
    return torch.float32 if ON_GPU and torch.cuda.get_device_capability() < (8, 0) else torch.bfloat16


@pytest.fixture
def settings(tmp_path):
    changes = {"device": DEVICE, "precision": "auto" if ON_GPU else "bf16", "recompute": True, "steps": 4}
    return {name: given | changes for name, given in kills.write_inputs(tmp_path).items()}


def train_twice(settings, folder):
    """Each script straight through, and then stopped after step 2 and continued."""
    for name, given in settings.items():
        SCRIPTS[name].main(flags(**given, out=folder / name / "straight"))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="143"):
            after_save(patch, 2, lambda: signal.raise_signal(signal.SIGTERM))
            SCRIPTS[name].main(flags(**given, out=folder / name / "continued"))
        SCRIPTS[name].main(flags(**given, out=folder / name / "continued"))


def flat(folder):
    return torch.cat([tensor.flatten() for _, tensor in sorted(weights(folder).items())])


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("lora_rank", [0, 4], ids=["all weights", "LoRA"])
def test_every_script_trains_and_continues(settings, dtype, tmp_path, count, lora_rank):
    settings = {name: each | {"snapshot_every": 1, "lora_rank": lora_rank} for name, each in settings.items()}
    said = forks.succeed(train_twice, settings, tmp_path, ranks=count, **SPAWN)
    assert len(re.findall("continuing .* after step 2", said)) == len(settings) == 3
    assert "the fast path" not in said and "destroy_process_group" not in said
    for name in settings:
        straight, continued = (tmp_path / name / run for run in ("straight", "continued"))
        rows = logged(continued / "metrics.jsonl")
        assert [row["step"] for row in rows] == [1, 2, 3, 4]
        assert all(row["grad_norm"] > 0 and row.get("logprob_gap", 0) < 0.05 for row in rows)

        # A GPU adds in any order, so two runs agree only to rounding: far closer than training moves them.
        first = flat(straight / "snapshots" / "step-1")
        last, again = (flat(run / "snapshots" / "step-4") for run in (straight, continued))
        assert last.dtype == dtype
        assert (again - last).float().norm() < 0.5 * (last - first).float().norm()

    # The other scripts sample, and rounding may change a token.
    on_cpu = settings["sft"] | {"device": "cpu", "precision": "fp32"}
    SCRIPTS["sft"].main(flags(**on_cpu, out=tmp_path / "plain"))
    rows, plain = (logged(tmp_path / run / "metrics.jsonl") for run in ("sft/straight", "plain"))
    assert rows == [pytest.approx(row, rel=0.05) for row in plain]


def check_both_ways(given):
    for lora_rank in (0, 4):
        preflight.main(flags(**given, lora_rank=lora_rank))


@pytest.mark.parametrize("count", COUNTS)
def test_the_preflight_passes_with_and_without_lora(settings, tmp_path, count):
    given = settings["ppo"] | {"out": tmp_path / "run"}
    assert verdicts(forks.succeed(check_both_ways, given, ranks=count, **SPAWN), "ok") == 2 * CHECKS


def test_adapters_get_the_gradients_of_a_cpu_in_fp32_from_logits_in_chunks(tuned, dtype, monkeypatch):
    tokenizer = coat.load_tokenizer(tuned)

    def results(device, dtype):
        policy = model.load(tuned, tokenizer, device=torch.device(device), dtype=dtype, lora_rank=4)
        learnt = [weight for weight in policy.parameters() if weight.requires_grad]
        generator = torch.Generator().manual_seed(0)
        for weight in learnt:  # B starts at zero, which would leave A no gradient
            weight.data.copy_(0.05 * torch.randn(weight.shape, generator=generator))
        batch = batches.collate(ragged_examples(tokenizer.eos_id), list(range(6)), policy.device)
        logprobs, entropy = policy.logprobs(batch.ids, batch.is_response, 0.6)
        gradients = torch.autograd.grad(logprobs.sum(), learnt)
        return [
            each.detach().cpu() for each in (logprobs, entropy, torch.cat([g.flatten() for g in gradients]))
        ]

    plain = results("cpu", torch.float32)
    monkeypatch.setattr("support.fast.head.CHUNK_BYTES", 4 * 7 * tokenizer.size)
    for found, expected in zip(results(DEVICE, dtype), plain, strict=True):
        assert (found - expected).norm() < (0.05 if dtype == torch.bfloat16 else 1e-4) * expected.norm()


@pytest.mark.cuda
def test_the_run_and_its_plan_agree_on_the_dtype(settings, dtype):
    given = parse(ppo.Settings, "ppo", flags(**settings["ppo"]))
    assert ranks.start(given)[1] == dtype and plan.compute_bytes(plan.describe(given)) == dtype.itemsize


@pytest.mark.cuda
def test_a_gpu_that_torch_has_no_code_for_is_refused(settings, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (3, 5))
    line = refusal(ppo, capsys, **settings["ppo"], out=tmp_path / "run")
    assert "too old for torch" in line and "sm_35" in line


@pytest.mark.cuda
def test_weights_and_optimiser_that_cannot_fit_are_not_blamed_on_the_batch(
    settings, tmp_path, monkeypatch, capsys
):
    """The card holds 15 bytes a weight, where training them all takes 16. LoRA then fits."""
    given = settings["sft"] | {"precision": "fp32", "steps": 1}
    size = len(flat(given["model"]))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 4 * size)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 15 * size))
    line = refusal(SCRIPTS["sft"], capsys, **given, out=tmp_path / "run")
    assert "alone need" in line and "--lora-rank" in line and "--micro-tokens" not in line
    SCRIPTS["sft"].main(flags(**given, lora_rank=1, out=tmp_path / "run"))
    assert json.loads((tmp_path / "run" / "settings.json").read_text())["lora_rank"] == 1

"""The speed benchmark's arithmetic, and its steps. No peer is needed."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import model
from benchmarks import sampling, speed, step, workload
from tests.fixtures.tiny import write_model


def test_useful_tokens_end_at_the_first_end_token():
    rows = [[5, 6, 2, 2, 2], [5, 0, 7, 2, 2], [2, 2, 2, 2, 2], [5, 6, 7, 8, 9]]
    assert [sampling.useful_tokens(row, [2, 0]) for row in rows] == [3, 2, 1, 5]


def test_samplers_are_compared_by_their_median_rate_since_their_token_counts_differ():
    ours = [{"tokens": 1000, "seconds": s, "peak GB": 1.0, "FLOP/s": 5} for s in (4, 5, 10)]
    peer = [{"tokens": 500, "seconds": 10, "peak GB": None, "FLOP/s": 1}]
    rows = speed.rows_of({"ours": ours, "vllm": peer}, peak=10)
    assert list(rows[0].values()) == ["ours", "1000", "200.0 (100.0 to 250.0)", "50.0%", "1.00", "1.00"]
    assert list(rows[1].values()) == ["vllm", "500", "50.0", "10.0%", "-", "4.00"]


def test_flops_agree_with_torchs_count_and_a_shared_opening_counts_once(tmp_path):
    net = model.load(write_model(tmp_path))
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        net.logits(torch.tensor([[7]]))
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == workload.token_flops(net.arch)

    def flops(*rows):
        return workload.update_flops(net.arch, list(rows), scored=0)

    assert flops([1, 2, 3, 9], [1, 2, 4, 9]) == 2 * flops([1, 2, 3, 9]) - flops([1, 2, 9])
    assert flops([1, 2, 3, 9], [5, 2, 3, 9]) == 2 * flops([1, 2, 3, 9])


def test_a_step_that_learns_nothing_is_refused():
    with pytest.raises(RuntimeError, match="gradient norm is zero"):
        step.learning([0.0, 1.0], [0.5, 0.0], workload.Settings(step_samples=2))


def test_every_group_is_mixed_unless_skipping_is_measured(tmp_path):
    inputs = {"model": str(tmp_path / "model"), "data": (str(tmp_path / "problems.jsonl"),), "shape": "tiny"}
    settings = workload.Settings(**inputs, step_prompts=3, step_samples=4, step_tokens=8, temperature=1.0)
    speed.write_random(settings)
    mixed, skipping = (speed.STEPS[name](settings) for name in ("ours-group", "ours-skipping"))
    assert (mixed["mixed groups"], skipping["mixed groups"]) == (3, 1)
    assert mixed["tokens"] == skipping["tokens"]

"""The CPU's fast paths against plain torch."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import model
from support.fast import cpu, cpu_attention, layers
from support.settings import Common
from support.training import ranks
from tests.fixtures import tiny

IDS = torch.randint(256, (3, 40), generator=torch.Generator().manual_seed(0))
IS_RESPONSE = (torch.arange(40) > 9).expand(3, -1)


def gradients(net):
    net.logprobs(IDS, IS_RESPONSE, 0.8)[0].sum().backward()
    return {name: weight.grad for name, weight in net.named_parameters()}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_gives_the_gradients_of_torchs_own_multiply(tmp_path, monkeypatch):
    folder, calls = tiny.write_model(tmp_path, "qwen2", tied=True), []
    expected = gradients(model.load(folder))
    monkeypatch.setattr(layers, "ONEDNN_FROM", 0)
    monkeypatch.setattr(layers, "fp32_product", lambda: calls.append(1) or layers.onednn_product)
    assert_close(gradients(model.load(folder)), expected, atol=1e-3, rtol=1e-3)
    assert len(calls) == 3 * (2 * 7 + 1)  # forward and two gradients, for each linear layer and the head


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(
    "name, avx512, onednn",
    [("AMD EPYC 9B14", True, True), ("AMD EPYC 7B13", False, False), ("Intel Xeon 2.00GHz", True, False)],
)
def test_onednn_takes_fp32_only_where_mkl_is_slower(monkeypatch, name, avx512, onednn):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_f": avx512})
    expected = layers.onednn_product if onednn else torch.nn.functional.linear
    assert layers.fp32_product.__wrapped__() is expected


@pytest.mark.parametrize("at_once", [1000, 2**26])
def test_bf16_computes_in_bf16_and_keeps_fp32_weights_and_gradients(tmp_path, monkeypatch, at_once):
    monkeypatch.setattr("support.fast.head.CHUNK_BYTES", 4 * at_once)
    folder = tiny.write_model(tmp_path, "qwen3", attention_bias=True)
    mixed, seen = model.load(folder, dtype=torch.bfloat16), set()
    for module in mixed.model.layers.modules():
        module.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    found, expected = gradients(mixed), gradients(model.load(folder))
    assert seen == {torch.bfloat16}
    assert {(type(w), w.dtype, w.grad.dtype) for w in mixed.parameters()} == {
        (torch.nn.Parameter, torch.float32, torch.float32)
    }
    found, expected = (torch.cat([part.flatten() for part in each.values()]) for each in (found, expected))
    assert 0 < (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("native", [False, True])
def test_native_precision_follows_the_cpu_and_auto_does_not(monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, "avx512_bf16": native})
    dtypes = [ranks.start(Common(device="cpu", precision=name))[1] for name in ("auto", "native", "bf16")]
    assert dtypes == [torch.float32, torch.bfloat16 if native else torch.float32, torch.bfloat16]


@pytest.mark.parametrize("seed", range(10))
def test_look_ups_equal_attention_over_each_rows_own_keys(seed):
    rng, (B, K, E, T) = random.Random(seed), (6, 2, 8, 12)
    rows = [[rng.randrange(2) for _ in range(rng.randint(1, T))] for _ in range(B)]
    keys, values = torch.full((2, B + 1, K, T, E), torch.nan)  # what a row has not written must not be read
    prompts = torch.full((B, T), -1)
    for slot, row in enumerate(rows):
        known = rng.randint(0, len(row))
        prompts[slot, :known] = torch.tensor(row[:known])
        for at in range(len(row)):  # as in a model, a key follows from the ids up to it
            generator = torch.Generator().manual_seed(int("1" + "".join(map(str, row[: at + 1])), 2))
            keys[slot, :, at], values[slot, :, at] = torch.randn(2, K, E, generator=generator)
    q = torch.randn(B, 1, 3 * K, E, generator=torch.Generator().manual_seed(seed))
    seen = cpu_attention.lists(torch.tensor([len(row) - 1 for row in rows]), prompts, 3 * K, keys)
    for slot, (row, mixed) in enumerate(
        zip(rows, cpu_attention.attention(q, keys, values, seen), strict=True)
    ):
        own = (part[None, slot, :, : len(row)] for part in (keys, values))
        expected = F.scaled_dot_product_attention(q[slot].transpose(0, 1)[None], *own, enable_gqa=True)
        assert_close(mixed.flatten(), expected.flatten())


def test_rows_that_begin_alike_read_the_same_entries():
    prompts = torch.tensor([[7, 8, 9, -1], [7, 8, 9, -1], [7, 5, 9, -1], [7, 5, -1, -1]])
    seen = cpu_attention.lists(torch.tensor([3, 3, 3, 2]), prompts, 1, torch.empty(4, 1, 10, 2))
    assert seen.entries.tolist() == [[0, 1, 2, 3], [0, 1, 2, 13], [0, 21, 22, 23], [0, 21, 32, 0]]


@pytest.mark.parametrize("length", [96, 101])
def test_attention_by_blocks_of_queries_has_the_kernels_values_and_gradients(length):
    q, k, v = (
        torch.randn(2, length, heads, 8).double().transpose(1, 2).requires_grad_() for heads in (6, 2, 2)
    )
    found = layers.attention_by_blocks(q, k, v)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    assert_close(*([out, *torch.autograd.grad(out.sin().sum(), (q, k, v))] for out in (found, expected)))


@pytest.mark.parametrize(
    "variable, set_to, expected", [(None, 8, [1, 8, 8]), ("OMP_NUM_THREADS", 8, [8] * 3), (None, 3, [3] * 3)]
)
def test_small_models_take_one_thread_unless_the_user_chose(monkeypatch, variable, set_to, expected):
    threads = [set_to]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(cpu, "THREADS", {"at start": 8, "ours": 8, "widest": 0})
    monkeypatch.setattr(cpu, "reuse_memory", lambda: None)
    monkeypatch.setattr(cpu.os, "environ", {variable: "8"})
    assert [cpu.suit(width) or threads[-1] for width in (64, 576, 64)] == expected


@pytest.mark.parametrize("visible, device, warned", [("0", "auto", 1), ("", "auto", 0), ("0", "cpu", 0)])
def test_a_gpu_that_torch_cannot_use_is_mentioned_once(monkeypatch, capsys, visible, device, warned):
    monkeypatch.setattr(ranks.glob, "glob", lambda _: ["/dev/nvidia0"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    ranks.warn_of_unused_gpu.cache_clear()
    ranks.start(Common(device=device))
    ranks.start(Common(device=device))
    assert capsys.readouterr().err.count("cannot use it") == warned

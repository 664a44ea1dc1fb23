"""The fused log-probability head, against the plain equation of model.py."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import model
from support.fast import head
from support.models import lora

LOSSES = {
    "logprobs": lambda logprobs, entropy: logprobs,
    "entropy": lambda logprobs, entropy: entropy,
    "both": lambda logprobs, entropy: logprobs.exp() - 0.3 * entropy,
}


def fused(states, table, targets, temperature, adapter=lora.unchanged, tokens=37):
    return head.logprobs(model.token_logprobs, tokens, states, table, targets, temperature, adapter)


def plain(states, table, *rest):
    return model.token_logprobs(states, table[:37], *rest)


def results(compute, loss, count=23, dtype=torch.float64, adapted=False, sharp=False):
    """Both outputs and every gradient, for a table of 37 tokens and 3 spare rows. bf16 holds the inputs."""
    torch.manual_seed(count)
    states, table, rows = (torch.randn(n, 8).bfloat16().to(dtype).requires_grad_() for n in (count, 40, 2))
    targets, learnt, adapter = torch.randint(37, (count,)), [states, table], lora.unchanged
    if sharp:  # each target takes almost all the probability
        table.data = 1.5 * torch.eye(40, 8, dtype=dtype)
        targets %= 8
        states.data = 4 * torch.eye(8, dtype=dtype)[targets]
    if adapted:
        adapter = lora.Rows(torch.nn.Linear(8, 40), [5, 36])
        adapter.ids, adapter.rows = adapter.chosen, torch.nn.Parameter(rows.detach())
        learnt, targets[::2] = [states, adapter.rows], 36
        table.requires_grad_(False)
    outputs = compute(states, table, targets, 0.5 if sharp else 0.6, adapter)
    return *outputs, *torch.autograd.grad((LOSSES[loss](*outputs) * torch.randn(count)).sum(), learnt)


@pytest.mark.parametrize("count, chunk", [(0, 9), (23, 23), (23, 9), (2, 1)])
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
def test_outputs_and_gradients_are_the_plain_heads_in_fp64(monkeypatch, loss, adapted, count, chunk):
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)  # or the plain head would round
    monkeypatch.setattr(head, "CHUNK_BYTES", chunk * 40 * 8)
    monkeypatch.setattr(head, "CPU_PIECE", 4 * 40)
    assert head.is_unedited(model.token_logprobs), "bring the fused head up to date, and then PLAIN_SOURCE"
    found, expected = (results(way, loss, count, adapted=adapted) for way in (fused, plain))
    assert_close(found, expected, atol=1e-11, rtol=0)


@pytest.mark.parametrize("chunk", [23, 9])
@pytest.mark.parametrize("sharp", [False, True])
def test_bf16_gradients_are_close_even_where_the_target_is_almost_certain(monkeypatch, chunk, sharp):
    monkeypatch.setattr(head, "CHUNK_BYTES", chunk * 40 * 2)
    found = results(fused, "logprobs", dtype=torch.bfloat16, sharp=sharp)
    for ours, exact in zip(found, results(plain, "logprobs", sharp=sharp), strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


def test_an_edit_that_acts_only_on_some_inputs_is_what_runs(base, monkeypatch, capsys):
    net, ids, real = model.load(base), torch.arange(24).view(2, 12), model.token_logprobs
    before, _ = net.logprobs(ids, ids % 12 > 4)

    def edited(states, table, targets, *rest):
        logprobs, entropy = real(states, table, targets, *rest)
        return logprobs + (targets == 23), entropy

    monkeypatch.setattr(model, "token_logprobs", edited)
    assert_close(net.logprobs(ids, ids % 12 > 4)[0] - before, torch.eye(14)[-1], atol=1e-5, rtol=0)
    assert "token_logprobs has been edited" in capsys.readouterr().err


class Traffic(TorchDispatchMode):
    """Counts each operator as reading all its inputs and writing all its results."""

    def __init__(self):
        super().__init__()
        self.bytes, self.strides = 0, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, torch.Tensor)]
        if op._opname in ("gather", "scatter_", "index_add_", "index"):  # these touch a few columns
            tensors = [min(tensors, key=torch.numel)] * 3
        if not op.is_view:
            self.bytes += sum(each.nbytes for each in tensors)
        if op._opname in ("mm", "addmm_"):
            self.strides |= {stride for each in tensors for stride in each.stride()}
        return result


@pytest.mark.parametrize("rows", [151_936, 151_668], ids=["Qwen's table", "no spare rows"])
def test_qwens_head_moves_at_most_60_bytes_a_logit_and_every_multiply_is_aligned(rows):
    """At the width of 1.5B, for a micro-batch of 8,192 tokens. The table's own bytes count too."""
    with torch.device("meta"):
        states, table = (torch.empty(n, 1536, dtype=torch.bfloat16).requires_grad_() for n in (8192, rows))
        targets = torch.empty(8192, dtype=torch.long)
    with Traffic() as traffic:
        fused(states, table, targets, 0.6, tokens=151_668)[0].sum().backward()
    assert 30 < traffic.bytes / (8192 * 151_668) <= 60
    assert {stride % 8 for stride in traffic.strides - {1}} == {0}

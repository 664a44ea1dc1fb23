"""Flash decode attention. Without a GPU, the operator is replaced by a plain statement of its meaning.

That meaning is from the docstring of `torch.nn.attention.varlen.varlen_attn`, and the conditions
are those that `mha_varlen_fwd` checks in torch's flash_api.cpp.
"""

import random

import pytest
import torch

import coat
import decoder
import model
import sample
from support.fast import cuda_graphs, fallback, flash
from tests.fixtures import tiny

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.bf16])]


def documented(q, k, v, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, _, seqused_k, **window):
    """Sequence i has queries from cum_seq_q[i], and the first seqused_k[i] of the keys from cum_seq_k[i]."""
    assert set(window.values()) == {-1}
    for counts in (cum_seq_q, cum_seq_k, seqused_k):
        assert counts.dtype == torch.int32 and counts.is_contiguous()
    assert len(cum_seq_q) == len(cum_seq_k) == len(seqused_k) + 1 and cum_seq_q[-1] == len(q)
    assert q.dim() == k.dim() == 3 and k.shape == v.shape and q.stride(2) == k.stride(2) == v.stride(2) == 1
    assert q.size(1) % k.size(1) == 0 and not dropout_p and not is_causal
    assert cum_seq_q.diff().max() <= max_q and cum_seq_k.diff().max() <= max_k and cum_seq_k[-1] <= len(k)
    assert (seqused_k <= cum_seq_k.diff()).all()
    out = torch.empty_like(q)
    for i, used in enumerate(seqused_k.tolist()):
        queries, keys = slice(cum_seq_q[i], cum_seq_q[i + 1]), slice(cum_seq_k[i], cum_seq_k[i] + used)
        for head in range(q.size(1)):
            shared = head // (q.size(1) // k.size(1))
            scores = q[queries, head].float() @ k[keys, shared].float().T / q.size(2) ** 0.5
            out[queries, head] = scores.softmax(dim=1) @ v[keys, shared].float()
    return out, *(torch.empty(0) for _ in range(4))


@pytest.fixture
def flash_on_cpu(monkeypatch):
    """A CPU kernel for the real operator, so that torch checks the call against the real schema."""
    monkeypatch.setattr(fallback, "OUTCOMES", {})
    monkeypatch.setattr(flash, "suits", lambda like: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", documented, "CPU")
        yield


def each_row_alone(q, keys, values, positions):
    group = q.size(2) // keys.size(1)
    rows = []
    for slot, position in enumerate(positions.tolist()):
        k, v = (part[slot, :, : position + 1].repeat_interleave(group, 0).float() for part in (keys, values))
        weights = torch.einsum("he,hte->ht", q[slot, 0].float(), k).div(q.size(3) ** 0.5).softmax(dim=1)
        rows.append(torch.einsum("ht,hte->he", weights, v).flatten())
    return torch.stack(rows)[:, None]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (12, 2), (4, 4), (3, 1)])
@pytest.mark.parametrize("rows", [1, 3, 5])
def test_each_row_reads_its_own_keys_and_no_others(flash_on_cpu, device, heads, kv_heads, rows):
    rng, device = random.Random(heads + rows), torch.device(device)
    dtype, tolerance = (torch.float32, 1e-4) if device.type == "cpu" else (torch.bfloat16, 0.05)
    length = 9 if device.type == "cpu" else 700
    positions = torch.tensor(rng.sample([0, length - 1, *rng.choices(range(length), k=3)], rows))
    q = (3 * fallback.noise(rows, 1, heads + kv_heads, 64, device=device, dtype=dtype))[:, :, :heads]
    keys, values = fallback.noise(2, 2, 5, kv_heads, length, 64, device=device, dtype=dtype)[1]
    expected = each_row_alone(q, keys, values, positions)
    for slot, position in enumerate([*positions.tolist(), -1, -1, -1, -1][:5]):
        keys[slot, :, position + 1 :] = values[slot, :, position + 1 :] = torch.nan
    mixed = flash.attention(q, keys, values, flash.layout(positions.to(device), keys))
    torch.testing.assert_close(mixed.float(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("fault", [None, "every key", "one key short", "slots interleaved"])
def test_the_start_up_check_tells_a_sound_kernel_from_a_faulty_one(flash_on_cpu, monkeypatch, fault):
    real = flash.layout
    lengths = {
        None: lambda sound: sound,
        "every key": lambda sound: torch.full_like(sound, 300),
        "one key short": lambda sound: sound - 1,
        "slots interleaved": lambda sound: sound.view(3, -1).T.flatten(),
    }[fault]
    monkeypatch.setattr(flash, "layout", lambda *a: real(*a)._replace(lengths=lengths(real(*a).lengths)))
    assert flash.usable((12, 2, 64), like=torch.empty(0, dtype=torch.bfloat16)) == (fault is None)
    assert bool(fallback.OUTCOMES["flash attention"]) == (fault is not None)


def test_a_device_without_the_kernel_falls_back_with_a_warning(monkeypatch, capsys):
    monkeypatch.setattr(fallback, "OUTCOMES", {})
    assert not flash.usable((4, 2, 8), like=torch.empty(0)) and not fallback.OUTCOMES
    monkeypatch.setattr(flash, "suits", lambda like: True)
    assert not flash.usable((4, 2, 8), like=torch.empty(0))
    assert "the fast path for flash attention failed" in capsys.readouterr().err


@pytest.mark.parametrize(("any_span", "spans"), [(False, [256, 512, 700]), (True, [700])])
def test_one_graph_can_serve_every_span(monkeypatch, any_span, spans):
    monkeypatch.setattr(fallback, "OUTCOMES", {})
    captured, seen = [], set()

    def step(tokens, positions, span):
        seen.add(span)
        return (tokens + positions)[:, None].float()

    run = cuda_graphs.replayed(
        step, torch.empty(2, 1), 700, lambda work: captured.append(work) or work, any_span
    )
    for span in (1, 256, 257, 700):
        assert run(torch.tensor([5, 6]), torch.tensor([0, span - 1]), span).tolist() == [[5], [5 + span]]
    assert sorted(seen) == spans and len(captured) == len(spans)


@pytest.mark.parametrize("device", DEVICES)
def test_rollouts_through_flash_and_graphs_have_the_plain_models_logprobs(
    flash_on_cpu, tmp_path, monkeypatch, device
):
    """Slots are refilled and compacted on the way, and a bucket has spare rows."""

    def stepper(policy, cache, _):  # as on CUDA, but a "graph" is the work itself
        def step(tokens, positions, span):
            return policy.step(tokens, positions, cache, span)

        logits = torch.empty(cache.kv.size(2), policy.arch.tokens)
        return cuda_graphs.replayed(step, logits, cache.max_length, lambda work: work, policy.flash)

    if device == "cpu":
        monkeypatch.setattr(decoder.Decoder, "stepper", stepper)
    folder, rng = str(tiny.write_model(tmp_path, "qwen2")), random.Random(0)
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.bfloat16, 0.2)
    policy = decoder.from_checkpoint(folder, coat.load_tokenizer(folder), torch.device(device), dtype)
    prompts = [rng.choices(range(256), k=rng.randint(1, 24)) for _ in range(5)]
    settings = sample.Sampling(samples=2, slots=6, max_new_tokens=16, temperature=1.0)
    groups = sample.generate(policy, prompts, [(n,) for n in range(5)], range(0, 256, 10), settings)
    rows, plain = [row for group in groups for row in group], model.load(folder)
    assert policy.flash and fallback.OUTCOMES["CUDA graphs"] == "" and len({len(row.ids) for row in rows}) > 2
    for row in rows:
        logits = plain.logits(torch.tensor([row.prompt + row.ids]))[0, len(row.prompt) - 1 : -1]
        expected = logits.log_softmax(dim=-1)[range(len(row.ids)), row.ids]
        torch.testing.assert_close(torch.tensor(row.logprobs), expected, atol=tolerance, rtol=0)

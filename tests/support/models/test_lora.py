"""LoRA, with peft and transformers as the oracles, and as a setting of the training scripts."""

import dataclasses

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import coat
import decoder
import model
import ppo
import sample
import sft
from support.models import lora
from support.settings import parse
from tests.fixtures import tiny
from tests.fixtures.faults import SCRIPTS, Crash, Stage, after_save, crash, with_fault
from tests.fixtures.helpers import flags, refusal, weights
from tests.programs import forks, kills

pytestmark = pytest.mark.xdist_group("forks")
IDS = torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(0))
IDS[:, 5::6] = torch.tensor([276, 277, 278, 277])  # the action tokens
IS_RESPONSE = (torch.arange(24) > 2).expand(2, -1)
FEW = IDS % 5  # for the small vocabulary of `given`


def adapted(folder, size=0.1, **options):
    """A model whose adapters have moved."""
    tokenizer = coat.load_tokenizer(folder, add_actions=True)
    net, generator = model.load(folder, tokenizer, lora_rank=4, **options), torch.Generator().manual_seed(1)
    for name, weight in net.named_parameters():
        if name.endswith((".B", ".rows")):
            weight.data = size * torch.randn(weight.shape, generator=generator)
    return net, tokenizer


@pytest.mark.parametrize("at_once", [2000, 2**26], ids=["chunked", "whole"])
@pytest.mark.parametrize("family, tied", [("llama", True), ("qwen2", False)])
def test_logits_and_gradients_equal_pefts(tmp_path, monkeypatch, family, tied, at_once):
    monkeypatch.setattr("support.fast.head.CHUNK_BYTES", 4 * at_once)
    ours, tokenizer = adapted(folder := tiny.write_model(tmp_path / "in", family, tied), recompute=tied)
    model.save(model.load(folder, tokenizer), tokenizer, tmp_path / "start")
    actions = list(tokenizer.actions.values())
    config = peft.LoraConfig(
        r=4,
        lora_alpha=8,
        target_modules="all-linear",
        trainable_token_indices=actions if tied else {"embed_tokens": actions, "lm_head": actions},
    )
    theirs = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start"), config
    )
    learnt = {name: weight for name, weight in theirs.named_parameters() if weight.requires_grad}
    pairs = []
    for name, weight in ours.named_parameters():
        if weight.requires_grad:
            layer, _, part = name.partition(".lora.")
            place = (
                "token_adapter.trainable_tokens_delta.default"
                if part == "rows"
                else f"lora_{part}.default.weight"
            )
            twin = learnt.pop(f"base_model.model.{layer}.{place}")
            twin.data = weight.data + (twin.data if part == "rows" else 0)  # peft holds the rows themselves
            pairs.append((weight, twin))
    assert not learnt and len(pairs) == 2 * 7 * 2 + (1 if tied else 2)

    logits = theirs(IDS).logits
    assert_close(ours.logits(IDS), logits, atol=1e-4, rtol=0)
    ours.logprobs(IDS, IS_RESPONSE)[0].sum().backward()
    logits[:, 2:-1].log_softmax(dim=-1).gather(2, IDS[:, 3:, None]).sum().backward()
    for weight, twin in pairs:
        assert twin.grad.any()
        assert_close(weight.grad, twin.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("tied", [False, True])
def test_the_saved_model_and_the_sampler_have_the_adapters_merged_in(tmp_path, tied):
    ours, tokenizer = adapted(tiny.write_model(tmp_path / "in", tied=tied))
    model.save(ours, tokenizer, tmp_path / "out")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    assert_close(ours.logits(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)
    last, _ = decoder.from_policy(ours).prefill(IDS, torch.tensor([24, 24]))
    assert_close(last, theirs(IDS).logits[:, -1], atol=1e-4, rtol=0)


def test_a_scalar_head_learns_in_full_and_is_merged(base, tmp_path):
    ours, tokenizer = adapted(base, head="scalar", new_head=True)
    model.save(ours, tokenizer, tmp_path / "out")
    lengths = torch.tensor([24, 9])
    assert ours.scores(IDS, lengths).abs().min() > 0.01
    assert_close(model.load(tmp_path / "out", head="scalar").scores(IDS, lengths), ours.scores(IDS, lengths))


def test_an_update_far_below_bf16s_precision_reaches_the_sampler_and_the_saved_model(tmp_path):
    folder = tiny.write_model(tmp_path / "in", hidden_size=128, intermediate_size=512)
    ours, tokenizer = adapted(folder, size=1e-4, dtype=torch.bfloat16)
    model.save(ours, tokenizer, tmp_path / "out", torch.bfloat16)
    layer, key = ours.model.layers[0].mlp.down_proj, "model.layers.0.mlp.down_proj.weight"
    update, frozen = (lora.SCALE * layer.lora.B @ layer.lora.A).detach(), layer.weight.float()

    def share_kept(weight):
        return ((weight.float() - frozen) * update).sum() / update.square().sum()

    assert layer.weight.dtype == torch.bfloat16 and share_kept((frozen + update).bfloat16()) < 0.6
    assert share_kept(weights(tmp_path / "out")[key]) == pytest.approx(1, abs=0.05)
    drawn_from = decoder.from_policy(ours, torch.bfloat16).layers[0].down(torch.eye(512).bfloat16()).T
    assert torch.equal(drawn_from, weights(tmp_path / "out")[key])


def test_before_any_update_merging_changes_no_weight(tuned, tmp_path):
    tokenizer = coat.load_tokenizer(tuned)
    for rank in (0, 4):
        net = model.load(tuned, tokenizer, lora_rank=rank, dtype=torch.bfloat16)
        model.save(net, tokenizer, tmp_path / str(rank), torch.bfloat16)
    assert_close(weights(tmp_path / "4"), weights(tmp_path / "0"), atol=0, rtol=0)


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    inputs = kills.write_inputs(tmp_path_factory.mktemp("inputs"))
    return {name: values | {"lora_rank": 2} for name, values in inputs.items()}


def test_the_reference_and_the_orm_are_the_learning_models_with_their_adapters_off(given):
    settings = parse(ppo.Settings, "ppo", flags(**given["ppo"] | {"kl_coef": 0.1}))
    tokenizer = coat.stage_tokenizer(settings, add_actions=True)
    shared, apart = (
        ppo.load_models(tokenizer, model.CPU, torch.float32, dataclasses.replace(settings, start_from=source))
        for source in ("", "a branch")
    )
    for net in (shared.policy, shared.value):
        for weight in net.parameters():
            weight.data += 0.1 * weight.requires_grad
    assert shared.orm.model is shared.value.model and shared.reference.model is shared.policy.model
    lengths = torch.tensor([24, 9])
    assert torch.equal(shared.orm.scores(FEW, lengths), apart.orm.scores(FEW, lengths))
    assert torch.equal(shared.reference.logits(FEW), apart.reference.logits(FEW))
    assert not torch.allclose(shared.value.scores(FEW, lengths), apart.orm.scores(FEW, lengths))
    assert not torch.allclose(shared.policy.logits(FEW), apart.reference.logits(FEW))


@pytest.mark.parametrize(
    "name, precision", [("sft", "bf16"), ("reward", "fp32"), ("ppo", "fp32"), ("ppo", "bf16")]
)
def test_a_run_resumes_and_branches_exactly_and_its_checkpoint_is_a_model(
    given, tmp_path, capsys, name, precision
):
    stage = Stage(name, given[name] | {"precision": precision}, tmp_path / "alone")
    stage.out = tmp_path / "run"
    stage.run(out=stage.alone)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        after_save(patch, 2, crash)
        stage.run()
    stage.run(start_from=stage.out, out=tmp_path / "branch")
    other = stage.given | {"start_from": stage.out, "out": tmp_path / "full", "lora_rank": 0}
    assert "of the shape that these settings give" in refusal(SCRIPTS[name], capsys, **other)
    stage.assert_continues()
    assert_close(weights(tmp_path / "branch" / "model"), weights(stage.alone / "model"), atol=0, rtol=0)
    if name != "reward":  # whose model/ is the best step's, not the last
        opened, saved = (model.load(stage.out / part) for part in ("checkpoint/step-4", "model"))
        assert_close(opened.state_dict(), saved.state_dict(), atol=0, rtol=0)
        start = model.load(stage.given["model"], coat.load_tokenizer(stage.given["model"], add_actions=True))
        assert (saved.logits(FEW) - start.logits(FEW)).abs().max() > 0.05


def no_fault(patch):
    pass


@pytest.mark.parametrize("name, precision", [("ppo", "fp32"), ("sft", "bf16")])
def test_two_ranks_train_what_one_does(given, tmp_path, name, precision):
    stage = Stage(name, given[name] | {"precision": precision}, tmp_path / "alone")
    stage.out = tmp_path / "run"
    stage.run(out=stage.alone)
    forks.succeed(with_fault, name, stage.words(), no_fault, ranks=2)
    if precision == "fp32":
        return stage.assert_close()
    losses = [
        [row["loss"] for row in tiny.read_jsonl(run / "metrics.jsonl")] for run in (stage.out, stage.alone)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


def test_format_tuning_teaches_the_three_tokens(base, tmp_path):
    response = "a<|reflect|>b<|explore|>c<|continue|>d"
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"problem": "?", "answer": "1", "response": response}])
    sft.main(flags(model=base, data=data, out=tmp_path / "sft", lora_rank=4, steps=60, batch_size=1, lr=1e-2))
    problems = tiny.write_jsonl(tmp_path / "problems.jsonl", [{"problem": "?", "answer": "1"}])
    sample.main(flags(model=tmp_path / "sft", data=problems, out=tmp_path / "out.jsonl", temperature=0))
    assert tiny.read_jsonl(tmp_path / "out.jsonl")[0]["response"] == response

"""PEFT's adapters, with peft and transformers as the oracles, and other tensors that change a result."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import coat
import evaluate
import model
from support.errors import UserError
from support.models import hub
from tests.fixtures import tiny
from tests.fixtures.chats import update_json
from tests.fixtures.helpers import refusal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied tables
IDS = torch.randint(256, (2, 12), generator=torch.Generator().manual_seed(0))
PATTERNS = {"rank_pattern": {"v_proj": 5, "1.mlp.up_proj": 1}, "alpha_pattern": {r"0\..*": 3}}


def write_adapter(folder, tied=False, **options):
    """A base, and an adapter of it whose every tensor has moved."""
    base = tiny.write_model(folder / "base", "qwen2", tied)
    config = {"r": 2, "lora_alpha": 7, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    torch.manual_seed(0)
    net = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(**config)
    )
    for weight in (weight for weight in net.parameters() if weight.requires_grad):
        weight.data = weight.data + 0.1 * torch.randn_like(weight)
    net.save_pretrained(folder / "adapter")
    return base, folder / "adapter", net.eval()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "lora_dropout": 0.1, **PATTERNS},
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": 0, "tied": True},
        {"target_modules": r".*\.[kv]_proj", "exclude_modules": ["1.self_attn.k_proj"]},
        {"modules_to_save": ["lm_head", "embed_tokens", "model.norm"]},
        {"modules_to_save": ["lm_head"], "tied": True},
        {"modules_to_save": ["embed_tokens"], "tied": True},
    ],
    ids=str,
)
def test_an_adapter_alone_or_beside_its_base_gives_the_logits_of_peft(tmp_path, options):
    base, adapter, theirs = write_adapter(tmp_path, **options)
    beside = shutil.copytree(adapter, shutil.copytree(base, tmp_path / "beside"), dirs_exist_ok=True)
    expected = theirs(IDS).logits
    assert (model.load(base).logits(IDS) - expected).abs().max() > 0.1
    for folder in (adapter, beside):
        assert_close(model.load(folder).logits(IDS), expected, atol=1e-4, rtol=0)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(adapter)(IDS).logits, expected)
    model.save(model.load(adapter), coat.load_tokenizer(adapter), tmp_path / "merged")
    assert_close(model.load(tmp_path / "merged").logits(IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options, edits, message",
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"bias": "all"}, {}, "bias"),
        ({"target_modules": ["embed_tokens"]}, {}, "embed_tokens"),
        ({"trainable_token_indices": [3]}, {}, "trainable_token_indices"),
        ({}, {"peft_type": "IA3"}, "IA3"),
        ({}, {"a_later_option": 2}, "a_later_option"),
        ({}, {"r": 3}, "disagrees"),
        ({}, {"target_modules": ["q_proj"]}, "disagrees"),
        ({}, {"layers_to_transform": [1]}, "disagrees"),
        ({}, {"alpha_pattern": {"(": 1}}, "unsupported adapter"),
        ({}, {"base_model_name_or_path": "/no/such/base"}, "needs the base.*/no/such/base"),
    ],
    ids=str,
)
def test_any_other_adapter_is_refused(tmp_path, options, edits, message):
    _, adapter, _ = write_adapter(tmp_path, **options)
    update_json(adapter / hub.ADAPTER, **edits)
    with pytest.raises(UserError, match=message):
        model.load(adapter)


def test_an_adapter_is_no_base_and_its_pickle_is_never_read(tmp_path):
    base, adapter, _ = write_adapter(tmp_path)
    update_json(
        shutil.copytree(adapter, tmp_path / "loop") / hub.ADAPTER,
        base_model_name_or_path=str(tmp_path / "loop"),
    )
    with pytest.raises(UserError, match="an adapter too"):
        model.load(tmp_path / "loop")
    (adapter / hub.ADAPTER_WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(UserError, match=hub.ADAPTER_WEIGHTS):
        model.load(adapter)


UP = "model.layers.0.mlp.up_proj."


@pytest.mark.parametrize(
    "name, dtype, message",
    [
        (UP + "weight_scale_inv", torch.float8_e4m3fn, "quantised weights"),
        (UP + "weight_scale", torch.bfloat16, "quantised weights"),
        (UP + "SCB", torch.int8, "SCB"),
        ("scales.0", torch.float8_e5m2, "quantised weights"),
        (UP + "bias", torch.float32, "no place for"),
        ("lm_head.bias", torch.float32, "no place for"),
        ("model.layers.9.input_layernorm.weight", torch.float32, "no place for"),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", torch.float32, ""),
        ("v_head.summary.weight", torch.float32, ""),
    ],
)
def test_a_tensor_that_would_change_the_result_is_never_passed_over(tmp_path, name, dtype, message):
    expected, tensors = model.load(tiny.write_model(tmp_path)).logits(IDS), load_file(tmp_path / hub.SINGLE)
    changed = {UP + "weight": tensors[UP + "weight"].to(dtype), name: torch.ones(1)}
    save_file({key: tensor.clone() for key, tensor in (tensors | changed).items()}, tmp_path / hub.SINGLE)
    if message:
        with pytest.raises(UserError, match=message):
            model.load(tmp_path)
    else:
        assert_close(model.load(tmp_path).logits(IDS), expected)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
@pytest.mark.parametrize("depth", [101, 900, 200_000])
def test_a_deeply_nested_config_gets_one_line(tmp_path, capsys, file, depth):
    (tiny.write_model(tmp_path / "m") / file).write_text('{"a":' + "[" * depth + "]" * depth + "}")
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"problem": "1+1", "answer": "2"}])
    line = refusal(evaluate, capsys, model=tmp_path / "m", data=data, out=tmp_path / "out")
    assert file in line and "nested" in line

"""model.py and support/models/hub.py, with transformers as the oracle."""

import json
import math
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import coat
import decoder
import model
from support.errors import UserError
from support.models import hub
from support.models.weights import TABLES
from support.training import batches
from tests.fixtures import tiny
from tests.fixtures.oracles import write_with_transformers
from tests.fixtures.sampling import greedy_ids

FAMILIES = ("llama", "qwen2", "qwen3")
# With heads 8 wide and a base of 500, one wave is kept, one is blended and two are slowed.
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
IDS = torch.randint(256, (2, 96), generator=torch.Generator().manual_seed(0))


def opened(folder, kind=transformers.AutoModelForCausalLM):
    """A folder in transformers, which must find a place for every tensor and miss none."""
    theirs, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return theirs


def assert_same_logits(ours, theirs, ids=IDS):
    with torch.no_grad():
        assert_close(ours.logits(ids), theirs(ids).logits, atol=1e-3, rtol=0)


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop}))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / hub.SINGLE).items()}
    change(tensors)
    save_file(tensors, folder / hub.SINGLE)


def load_with_actions(folder, **options):
    tokenizer = coat.load_tokenizer(folder, add_actions=True)
    return model.load(folder, tokenizer, **options), tokenizer


def ragged_batch():
    shapes = [(5, 9), (1, 20), (12, 1)]
    examples = [batches.Example(IDS[0, :p].tolist(), IDS[1, :n].tolist()) for p, n in shapes]
    return examples, batches.collate(examples, [0, 1, 2], model.CPU)


def random_scorer(folder):
    scorer, tokenizer = load_with_actions(folder, head="scalar", new_head=True)
    torch.nn.init.normal_(scorer.score.weight, generator=torch.Generator().manual_seed(0))
    return scorer, tokenizer


# Reading


@pytest.mark.parametrize("sharded", [False, True], ids=["single", "sharded"])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(tmp_path, family, tied, sharded):
    theirs = write_with_transformers(tmp_path, family, "20KB" if sharded else "1GB", tie_word_embeddings=tied)
    assert (tmp_path / hub.INDEX).exists() == sharded
    assert_same_logits(model.load(tmp_path), theirs)


@pytest.mark.parametrize(
    "family, overrides",
    [
        ("qwen3", {"head_dim": 20}),
        ("llama", {"head_dim": 20}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"attention_bias": True, "head_dim": 8}),
        ("qwen2", {"rms_norm_eps": 0.1, "rope_theta": 50.0}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}),
        ("granite", tiny.GRANITE),
        ("granite", tiny.GRANITE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ],
    ids=str,
)
def test_head_width_biases_and_constants_come_from_the_config(tmp_path, family, overrides):
    theirs = write_with_transformers(tmp_path, family, **overrides)
    assert_same_logits(model.load(tmp_path), theirs)


@pytest.mark.parametrize("scaling", [None, LLAMA3], ids=["unscaled", "llama3"])
def test_both_forms_of_rope_settings_are_read_and_written(tmp_path, scaling):
    rope = (scaling or {"rope_type": "default"}) | {"rope_theta": 500.0}
    theirs = write_with_transformers(tmp_path, "llama", rope_parameters=dict(rope))
    edit_config(tmp_path, drop=["rope_theta", "rope_scaling"])
    new_form = model.load(tmp_path)
    edit_config(tmp_path, drop=["rope_parameters"], rope_theta=500.0, rope_scaling=scaling)
    for ours in (new_form, model.load(tmp_path)):
        assert_same_logits(ours, theirs)
        saved = model.export_config(ours, torch.float32)
        assert (saved["rope_theta"], saved["rope_scaling"], saved["rope_parameters"]) == (500, scaling, rope)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"original_max_position_embeddings": 128},
        {"original_max_position_embeddings": 64, "beta_fast": 4, "beta_slow": 2, "truncate": False},
        {"attention_factor": 0.7},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
    ],
    ids=str,
)
def test_yarn_matches_transformers_and_survives_saving(tmp_path, more):
    folder = tiny.write_model(tmp_path / "in", "qwen3", rope_scaling={"type": "yarn", "factor": 4.0} | more)
    ours, tokenizer = model.load(folder), coat.load_tokenizer(folder)
    assert_same_logits(ours, opened(folder))
    model.save(ours, tokenizer, tmp_path / "out")
    assert_same_logits(ours, opened(tmp_path / "out"))


def test_a_stored_head_overrules_a_tied_config(tmp_path):
    folder = tiny.write_model(tmp_path / "in")
    theirs = opened(folder)
    edit_config(folder, tie_word_embeddings=True)
    ours, tokenizer = model.load(folder), coat.load_tokenizer(folder)
    assert_same_logits(ours, theirs)
    last, _ = decoder.from_checkpoint(str(folder), tokenizer).prefill(IDS, torch.tensor([96, 96]))
    assert_close(last, theirs(IDS).logits[:, -1], atol=1e-3, rtol=0)
    model.save(ours, tokenizer, tmp_path / "out")
    assert_same_logits(model.load(tmp_path / "out"), theirs)
    assert_same_logits(ours, opened(tmp_path / "out"))


@pytest.mark.parametrize("name", ["tied_flag_but_own_head", "yarn", "sliding_flag_but_no_sliding_layer"])
def test_reported_checkpoints_match_transformers(name):
    folder = tiny.shared(f"reports/configs/{name}")
    assert_same_logits(model.load(folder), transformers.AutoModelForCausalLM.from_pretrained(folder))


NO_TOKENS = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}


@pytest.mark.parametrize(
    "family, overrides",
    [
        ("mistral", {"sliding_window": None, "head_dim": 16}),
        ("mistral", {"sliding_window": 512}),
        ("smollm3", {"no_rope_layer_interval": 2}),
        ("smollm3", {"no_rope_layers": [0, 1], "tie_word_embeddings": False, "mlp_bias": True}),
        ("smollm3", {"no_rope_layers": [1, 0], "rope_parameters": {"rope_type": "yarn", "factor": 2.0}}),
    ],
    ids=str,
)
def test_mistral_and_smollm3_give_the_logits_and_greedy_text_of_transformers(
    tmp_path, base, family, overrides
):
    theirs = write_with_transformers(tmp_path / "in", family, **NO_TOKENS, **overrides)
    assert_same_logits(ours := model.load(tmp_path / "in"), theirs)
    assert greedy_ids(ours, IDS[0, :9]) == theirs.generate(IDS[:1, :9], max_new_tokens=24)[0, 9:].tolist()
    model.save(ours, coat.load_tokenizer(base), tmp_path / "out")
    assert_same_logits(ours, opened(tmp_path / "out"))


def test_what_a_smollm3_config_leaves_out_has_the_defaults_of_transformers(tmp_path):
    theirs = write_with_transformers(tmp_path, "smollm3", **NO_TOKENS, no_rope_layer_interval=2)
    edit_config(tmp_path, drop=["no_rope_layers", "rope_parameters", "tie_word_embeddings"])
    assert_same_logits(model.load(tmp_path), theirs)


def test_mistrals_context_ends_where_its_window_would_slide(tmp_path):
    ours = model.load(tiny.write_model(tmp_path, "mistral", max_position_embeddings=32768))
    assert ours.arch.context == 4096
    with pytest.raises(UserError, match="4097 tokens would need sliding-window"):
        ours.logits(torch.zeros(1, 4097, dtype=torch.long))


def outside(name):
    expected = hub.read_json(tiny.shared("reports/outside/expected.json"))[name]
    return tiny.shared(f"reports/outside/models/{name}"), expected


@pytest.mark.parametrize("name", ["stale_index", "tied_with_only_the_head"])
def test_published_folders_that_transformers_opens_are_opened(name):
    folder, expected = outside(name)
    found = model.load(folder).logits(torch.tensor([expected["ids"]]))[0, -1, :4]
    assert found.tolist() == pytest.approx(expected["right"], abs=1e-3)


def test_a_scalar_heads_bias_counts_and_survives_saving(tmp_path):
    folder, expected = outside("value_head_with_bias")
    model.save(model.load(folder, head="scalar"), coat.load_tokenizer(folder), tmp_path / "out")
    for each in (folder, tmp_path / "out"):
        score = model.load(each, head="scalar").scores(torch.tensor([expected["ids"]]), torch.tensor([5]))
        assert score.item() == pytest.approx(expected["right"], abs=1e-3)


@pytest.mark.parametrize(
    "changes, skips",
    [({}, True), ({"mean": 0.0, "std": 1.0}, False), ({"value_head_prefix": "score"}, False)],
    ids=["transformers", "our checkpoints", "OpenRLHF"],
)
def test_only_an_outside_classifier_is_scored_before_an_end_token_that_is_its_pad(tmp_path, changes, skips):
    folder = tiny.write_model(tmp_path, architectures=["LlamaForSequenceClassification"], num_labels=1)
    edit_tensors(folder, lambda t: t.update({"score.weight": t.pop("lm_head.weight")[:1].clone()}))
    theirs, end = opened(folder, transformers.AutoModelForSequenceClassification), 275
    edit_config(folder, **changes)
    ids = torch.tensor([[5, end, 7, 8, end, 0]])
    theirs.config.pad_token_id = end if skips else None
    found = model.load(folder, head="scalar").scores(ids, torch.tensor([5]))
    assert_close(found, theirs(ids[:, :5]).logits[0], atol=1e-4, rtol=0)


def test_a_saved_scalar_model_keeps_a_pad_that_is_not_its_end_token(tmp_path):
    folder = tiny.write_model(tmp_path / "in")
    roles = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles))
    scorer, tokenizer = random_scorer(folder)
    model.save(scorer, tokenizer, tmp_path / "out")
    end, pad = tokenizer.eos_id, tokenizer.backend.token_to_id("<|endoftext|>")
    ids = torch.tensor([[5, 6, 7, end], [8, end, pad, pad]])
    theirs = opened(tmp_path / "out", transformers.AutoModelForSequenceClassification)
    assert_close(theirs(ids).logits[:, 0], scorer.scores(ids, torch.tensor([4, 2])), atol=1e-4, rtol=0)


def test_bf16_model_turns_late_positions_by_exact_angles(base):
    ours = model.load(base, dtype=torch.bfloat16, frozen=True)
    seen = []
    ours.model.layers[0].register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[1:3]))
    del ours.model.layers[1:]
    ours.logits(torch.zeros(1, 4001, dtype=torch.long))
    angles = [4000 / 1000 ** (index / 4) for index in range(4)]
    for table, function in zip(seen, (math.cos, math.sin), strict=True):
        assert table.dtype == torch.bfloat16
        assert table[4000, 0, 4:].tolist() == pytest.approx(list(map(function, angles)), abs=5e-3)


def test_bf16_file_loads_as_fp32_weights(tmp_path):
    folder = tiny.write_model(tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({k: v.bfloat16() for k, v in tensors.items()}))
    stored = load_file(folder / hub.SINGLE)
    assert_close(model.load(folder).state_dict(), {k: v.float() for k, v in stored.items()}, atol=0, rtol=0)


@pytest.mark.parametrize("stored_head", [False, True])
def test_tied_head_is_one_parameter_through_resizing_and_saving(tmp_path, stored_head):
    folder = tiny.write_model(tmp_path / "in", tied=True)
    if stored_head:
        edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    ours, tokenizer = load_with_actions(folder)
    model.save(ours, tokenizer, tmp_path / "out")
    for each in (ours, model.load(tmp_path / "out")):
        assert each.output_table() is each.model.embed_tokens.weight
        assert sum(len(parameter) == tokenizer.size for parameter in each.parameters()) == 1
    theirs = opened(tmp_path / "out")
    assert theirs.lm_head.weight is theirs.model.embed_tokens.weight


SHARDED = """
import sys, torch, coat, model
from support.training import ranks

folder, rank = sys.argv[1], int(sys.argv[2])
ranks.join(model.CPU, init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
tokenizer = coat.load_tokenizer(folder, add_actions=True)
ours = model.load(folder, tokenizer)
assert len(ours.output_table().to_local()) < tokenizer.size
ids = torch.arange(20)[None] + 20 * rank
ours.logprobs(ids, ids >= ids[0, 1])[0].sum().backward()
torch.optim.SGD(ours.parameters(), lr=0.01).step()
model.save(ours, tokenizer, f"{folder}/out")
"""


def test_tied_head_is_one_parameter_when_sharded(tmp_path):
    """One step on two ranks equals one plain step, in which the table has both of its gradients."""
    folder = tiny.write_model(tmp_path, tied=True)
    commands = [[sys.executable, "-c", SHARDED, folder, rank] for rank in "01"]
    processes = [subprocess.Popen(command, cwd=tiny.ROOT) for command in commands]
    try:
        assert [process.wait(timeout=120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    plain, ids = load_with_actions(folder)[0], torch.arange(40).view(2, 20)
    plain.logprobs(ids, ids % 20 > 0)[0].sum().backward()
    stepped = {name: weight - 0.01 * weight.grad for name, weight in plain.named_parameters()}
    assert_close(load_file(folder / "out" / hub.SINGLE), stepped, atol=1e-5, rtol=0)


def test_index_decides_which_files_are_read(tmp_path):
    theirs = write_with_transformers(tmp_path, "llama", "20KB")
    zeros = {name: torch.zeros_like(tensor) for name, tensor in theirs.state_dict().items()}
    for stray in (hub.SINGLE, "model-00000-of-00099.safetensors", "zz.safetensors"):
        save_file(zeros, tmp_path / stray)
    assert_same_logits(model.load(tmp_path), theirs)

    shard = next(tmp_path.glob("model-00002-*"))
    save_file({"other": torch.zeros(1)}, shard)
    with pytest.raises(UserError, match="has no tensor"):
        model.load(tmp_path)
    shard.unlink()
    with pytest.raises(UserError, match=f"{shard.name}: missing"):
        model.load(tmp_path)


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.self_attn.k_proj.bias"])
def test_missing_tensor_is_named(tmp_path, name):
    edit_tensors(tiny.write_model(tmp_path, "qwen2"), lambda tensors: tensors.pop(name))
    with pytest.raises(UserError, match=f"has no tensor {name}"):
        model.load(tmp_path)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model_type": "gpt2"}, "unsupported architecture 'gpt2'; supported: llama, qwen2, qwen3"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "unsupported RoPE type 'linear'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn RoPE without factor"),
        (
            {"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"type": "dynamic", "factor": 4.0}},
            "unsupported RoPE type 'dynamic'",
        ),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "llama3 RoPE without .*low_freq_factor"),
        ({"model_type": "olmo2"}, "docs/extending.md shows how to add a family"),
        ({"model_type": "mistral", "sliding_window": 511}, "unsupported sliding-window"),
        ({"hidden_act": "gelu"}, "unsupported activation 'gelu'"),
        ({"use_sliding_window": True, "max_window_layers": 1}, "unsupported sliding-window"),
        (
            {"use_sliding_window": True, "layer_types": ["sliding_attention"] * 2},
            "unsupported sliding-window",
        ),
        ({"quantization_config": {"bits": 4}}, "unsupported quantised"),
        ({"drop": ["hidden_size"]}, "has no 'hidden_size'"),
        ({"intermediate_size": 65}, r"gate_proj.weight is \[64, 32\], but config.json implies \[65, 32\]"),
    ],
)
def test_config_that_we_cannot_honour_is_refused(tmp_path, changes, message):
    edit_config(tiny.write_model(tmp_path), **changes)
    with pytest.raises(UserError, match=message):
        model.load(tmp_path)


@pytest.mark.parametrize("file, message", [(hub.SINGLE, "damaged"), ("config.json", "not valid JSON")])
def test_truncated_file_is_named(tmp_path, file, message):
    path = tiny.write_model(tmp_path) / file
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{file}: .*{message}"):
        model.load(tmp_path)


def test_run_folder_names_its_model_once_it_has_one(tmp_path, base):
    with pytest.raises(UserError, match="no such model folder"):
        model.load(tmp_path / "absent")
    with pytest.raises(UserError, match="has no config.json"):
        model.load(tmp_path)
    (tmp_path / "settings.json").write_text("{}")
    with pytest.raises(UserError, match="run with no model/ or checkpoint yet"):
        model.load(tmp_path)
    shutil.copytree(base, tmp_path / "model")
    assert torch.equal(model.load(tmp_path).logits(IDS), model.load(base).logits(IDS))


def test_hub_name_fetches_no_pickle_and_shows_progress_for_weights_alone(base, monkeypatch):
    from huggingface_hub.utils import are_progress_bars_disabled, filter_repo_objects

    files = ["config.json", hub.SINGLE, "pytorch_model.bin", "training_args.bin", "onnx/model.safetensors"]
    calls = []

    def snapshot_download(name, **patterns):
        calls.append((list(filter_repo_objects(files, **patterns)), not are_progress_bars_disabled()))
        return base

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    allowed = not are_progress_bars_disabled()  # the environment may forbid them
    model.load("someone/tiny")
    assert calls == [(["config.json"], False), (["config.json", hub.SINGLE], allowed)]


# New tokens


@pytest.mark.parametrize("spare_rows", [0, 2, 12])
def test_new_tokens_get_rows_and_no_table_shrinks(tmp_path, spare_rows):
    folder = tiny.write_model(tmp_path / "in", "qwen2", spare_rows=spare_rows)
    known = coat.load_tokenizer(folder).size
    edit_tensors(folder, lambda tensors: [tensors[name][known:].fill_(1e3) for name in TABLES])
    before = load_file(folder / hub.SINGLE)
    ours, tokenizer = load_with_actions(folder)
    assert list(tokenizer.actions.values()) == [known, known + 1, known + 2]
    model.save(ours, tokenizer, tmp_path / "out")

    rows = known + max(3, spare_rows)
    assert hub.read_json(tmp_path / "out" / "config.json")["vocab_size"] == rows
    for name in TABLES:
        table = model.load(tmp_path / "out").state_dict()[name]
        assert len(table) == rows
        assert torch.equal(table[:known], before[name][:known])
        new = table[known : known + 3]
        assert new.norm(dim=1).min() > 0 and new.norm(dim=1).max() < table[:known].norm(dim=1).max()
        assert len(new.unique(dim=0)) == 3


def test_new_tokens_never_outscore_every_trained_token(base):
    ours, tokenizer = load_with_actions(base)
    assert ours.logits(IDS).argmax(dim=-1).max() < tokenizer.old_size


def test_each_new_token_can_be_the_likeliest_before_its_row_has_moved(base):
    """A row that is an average of other rows never can, and tuning then teaches a look-alike word."""
    ours, tokenizer = load_with_actions(base)
    table = ours.output_table().detach()
    for token in tokenizer.actions.values():
        state = torch.zeros(table.size(1), requires_grad=True)
        optimizer = torch.optim.Adam([state], lr=1.0)
        for _ in range(200):
            optimizer.zero_grad()
            (-(table @ state).log_softmax(dim=0)[token]).backward()
            optimizer.step()
        assert (table @ state).argmax() == token


def test_trained_action_rows_are_not_initialised_again(tmp_path, base):
    ours, tokenizer = load_with_actions(base)
    for name in TABLES:
        ours.state_dict()[name][-3:] += 1
    model.save(ours, tokenizer, tmp_path / "out")
    assert_close(load_with_actions(tmp_path / "out")[0].state_dict(), ours.state_dict(), atol=0, rtol=0)


def test_tokenizer_with_more_tokens_than_the_model_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"the tokenizer has \d+ tokens, but the model only"):
        load_with_actions(tiny.write_model(tmp_path, spare_rows=-2))


# Writing


@pytest.mark.parametrize("sharded", [False, True], ids=["single", "sharded"])
@pytest.mark.parametrize(
    "family, overrides",
    [("llama", {"rope_scaling": LLAMA3}), ("qwen2", {"spare_rows": 12}), ("qwen3", {"tied": True})],
    ids=FAMILIES,
)
def test_saved_model_gives_the_same_ids_and_logits_in_transformers(
    tmp_path, monkeypatch, family, overrides, sharded
):
    if sharded:
        monkeypatch.setattr(hub, "SHARD_BYTES", 30_000)
    ours, tokenizer = load_with_actions(tiny.write_model(tmp_path / "in", family, **overrides))
    model.save(ours, tokenizer, tmp_path / "out")
    assert (tmp_path / "out" / hub.INDEX).exists() == sharded

    response = "12<|reflect|>the step<|explore|> 7<|continue|>\\boxed{7}"
    ids = tokenizer.encode_prompt("12 - 5?") + tokenizer.encode_response(response) + [tokenizer.eos_id]
    chat = [{"role": "user", "content": "12 - 5?"}, {"role": "assistant", "content": response}]
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert their_tokenizer.apply_chat_template(chat)["input_ids"] == ids
    assert_same_logits(ours, opened(tmp_path / "out"), torch.tensor([ids]))
    assert_close(model.load(tmp_path / "out").state_dict(), ours.state_dict(), atol=0, rtol=0)


def test_model_saved_in_bf16_says_so(tmp_path, base):
    model.save(*load_with_actions(base), tmp_path / "out", torch.bfloat16)
    assert {tensor.dtype for tensor in load_file(tmp_path / "out" / hub.SINGLE).values()} == {torch.bfloat16}
    assert opened(tmp_path / "out").dtype == torch.bfloat16


def test_failed_save_leaves_the_old_model_and_the_next_replaces_it_whole(tmp_path, base, monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}

    def full_disk(folder):
        raise OSError("no space left")

    ours, tokenizer = load_with_actions(base)
    with monkeypatch.context() as patch:
        patch.setattr(hub, "SHARD_BYTES", 30_000)
        model.save(ours, tokenizer, tmp_path / "out")
    before = contents()
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(tokenizer, "save", full_disk)
        model.save(ours, tokenizer, tmp_path / "out")
    assert contents() == before
    model.save(ours, tokenizer, tmp_path / "out")
    assert [name for name in contents() if name.startswith("model")] == [hub.SINGLE]
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


# Log-probabilities


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "family, rows, recompute", [("granite", 1024, False), ("qwen2", 7, False), ("qwen2", 1, True)]
)
def test_logprobs_entropies_and_their_gradients_match_a_plain_loop(
    tmp_path, monkeypatch, family, rows, recompute, tied
):
    """The loop reads each row alone, and leaves out the spare rows as the sampler does."""
    monkeypatch.setattr("support.fast.head.CHUNK_BYTES", 4 * rows * 300)
    folder = tiny.write_model(tmp_path, family, tied, spare_rows=40)
    (ours, tokenizer), (plain, _) = load_with_actions(folder, recompute=recompute), load_with_actions(folder)
    examples, batch = ragged_batch()
    expected, entropies = [], []
    for example in examples:
        row = plain.logits(torch.tensor([example.prompt + example.response]))[0, :, : tokenizer.size]
        for position, token in enumerate(example.response, len(example.prompt)):
            distribution = torch.distributions.Categorical(logits=row[position - 1] / 0.6)
            expected.append(distribution.log_prob(torch.tensor(token)))
            entropies.append(distribution.entropy())

    logprobs, entropy = ours.logprobs(batch.ids, batch.is_response, temperature=0.6)
    assert_close(logprobs, torch.stack(expected), atol=1e-4, rtol=0)
    assert_close(entropy, torch.stack(entropies), atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 2, len(expected))
    assert_close(
        torch.autograd.grad((logprobs + 0.3 * entropy) @ weights, list(ours.parameters())),
        torch.autograd.grad(
            (torch.stack(expected) + 0.3 * torch.stack(entropies)) @ weights, list(plain.parameters())
        ),
        atol=1e-4,
        rtol=1e-3,
    )


def test_chunked_logprobs_keep_no_logits_for_the_backward_pass(base, monkeypatch):
    ours, (_, batch) = model.load(base), ragged_batch()

    def kept_logits():
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
            ours.logprobs(batch.ids, batch.is_response)
        return [shape for shape in shapes if shape[-1:] == (ours.arch.rows,)]

    assert kept_logits()
    monkeypatch.setattr("support.fast.head.CHUNK_BYTES", 4 * 7 * ours.arch.rows)
    assert not kept_logits()


# The scalar head


def test_score_comes_from_the_last_real_token_whatever_the_padding(base):
    scorer, tokenizer = random_scorer(base)
    end = tokenizer.eos_id
    rows = [[5, end, 7, 8, end], [0, 0, 9], [5, end, 7, 8, 9, 10, 11, end]]
    alone = torch.cat([scorer.score(tiny.states(scorer, row)[-1]) for row in rows])
    for pad in (0, end):
        ids = torch.tensor([row + [pad] * (10 - len(row)) for row in rows])
        assert_close(scorer.scores(ids, torch.tensor([5, 3, 8])), alone, atol=1e-4, rtol=0)


def test_each_value_is_the_score_of_what_precedes_its_token(base):
    (scorer, _), (examples, batch) = random_scorer(base), ragged_batch()
    prefixes = [e.prompt + e.response[:n] for e in examples for n in range(len(e.response))]
    expected = scorer.scores(batches.pad(prefixes, model.CPU), torch.tensor(list(map(len, prefixes))))
    assert_close(scorer.values(batch.ids, batch.is_response), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family, tied", [("llama", False), ("qwen2", True), ("qwen3", False)])
def test_saved_scalar_head_scores_the_same_here_and_in_transformers(tmp_path, family, tied):
    scorer, tokenizer = random_scorer(tiny.write_model(tmp_path / "in", family, tied))
    scorer.mean, scorer.std = 0.5, 2.0
    model.save(scorer, tokenizer, tmp_path / "out")
    ids = torch.tensor([tokenizer.encode_prompt("1+1?") + tokenizer.plain("2") + [tokenizer.eos_id]])
    lengths = torch.tensor([ids.size(1)])
    score = scorer.scores(ids, lengths)
    for new_head in (False, True):  # a head that is there is never replaced
        again = model.load(tmp_path / "out", head="scalar", new_head=new_head)
        assert torch.equal(again.scores(ids, lengths), score)
    theirs = opened(tmp_path / "out", transformers.AutoModelForSequenceClassification)
    assert_close(theirs(ids).logits[0], score * 2.0 + 0.5, atol=1e-3, rtol=0)


def test_scalar_head_is_read_under_the_name_that_the_config_gives(tmp_path, base):
    weight = torch.linspace(-1, 1, 32)[None]
    folder = tiny.write_model(tmp_path / "in", value_head_prefix="value_head")
    edit_tensors(folder, lambda tensors: tensors.update({"value_head.weight": weight}))
    model.save(*load_with_actions(folder, head="scalar"), tmp_path / "out")
    assert torch.equal(model.load(tmp_path / "out", head="scalar").score.weight, weight)


def test_checkpoint_without_a_scalar_head_scores_only_if_a_new_one_is_asked_for(base):
    with pytest.raises(UserError, match="score.weight, so it is not a reward model"):
        model.load(base, head="scalar")
    fresh = model.load(base, head="scalar", new_head=True)
    assert fresh.scores(IDS, torch.tensor([96, 3])).tolist() == [0, 0]


def test_a_tied_reward_model_is_not_taken_for_a_policy(tmp_path):
    folder = tiny.write_model(tmp_path / "in", tied=True)
    model.save(
        model.load(folder, head="scalar", new_head=True), coat.load_tokenizer(folder), tmp_path / "orm"
    )
    with pytest.raises(UserError, match="is a reward or value model"):
        model.load(tmp_path / "orm")

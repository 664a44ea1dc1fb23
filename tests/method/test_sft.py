"""Supervised tuning, and the batches and optimiser step that every training stage shares."""

import json

import pytest
import torch

import coat
import model
import rae
import reward
import sample
import sft
from support.data.problems import Problem
from support.data.responses import Response
from support.errors import RunError
from support.training import batches, optimize
from support.training.batches import Example
from tests.fixtures.helpers import (
    BUDGETS,
    assert_same_gradients,
    demonstrations,
    flags,
    plain_logprobs,
    ragged_examples,
    refusal,
    take_gradients,
    weights,
)
from tests.fixtures.tiny import read_jsonl, write_jsonl, write_model


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("tied", [False, True])
def test_gradient_is_the_token_mean_of_an_unbatched_loop(tmp_path, tied, budget):
    folder = write_model(tmp_path / "model", tied=tied, spare_rows=7)
    tokenizer = coat.load_tokenizer(folder, add_actions=True)
    policy, examples = model.load(folder, tokenizer), ragged_examples(tokenizer.eos_id)
    expected = -torch.cat([plain_logprobs(policy, example) for example in examples]).mean()
    expected.backward()
    gradients = take_gradients(policy)

    assert sft.backward(policy, examples, budget) == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(take_gradients(policy), gradients)


def test_labels_are_the_response_and_its_end_token_when_that_is_also_the_pad():
    examples = [Example([5, 0, 6], [7, 0]), Example([5], [0]), Example([5, 6], [7, 8, 9, 0])]
    batch = batches.collate(examples, [0, 1, 2], model.CPU)
    assert batch.ids[1].tolist() == [5, 0, 0, 0, 0, 0]
    assert batch.is_response.int().tolist() == [[0, 0, 0, 1, 1, 0], [0, 1, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1]]
    assert batch.lengths.tolist() == [5, 2, 6]


@pytest.mark.parametrize("budget", BUDGETS)
def test_micro_batches_hold_each_row_once_and_keep_to_the_budget(budget):
    made = list(batches.micro_batches(ragged_examples(0, count=12), budget, model.CPU))
    assert sorted(row for batch in made for row in batch.rows) == list(range(12))
    assert all(batch.ids.numel() <= budget or len(batch.rows) == 1 for batch in made)
    assert (len(made) == 12) == (budget == 1)


def test_each_epoch_has_every_row_once_in_a_new_order():
    seen = [item for step in range(1, 8) for item in batches.batch_at(range(14), step, 4, seed=3)]
    assert sorted(seen[:14]) == sorted(seen[14:]) == list(range(14))
    assert seen[:14] != seen[14:]
    assert batches.batch_at(range(14), 1, 4, seed=4) != seen[:4]


@pytest.mark.parametrize("ending", ["", "<|im_end|>", "<|endoftext|>"])
def test_a_target_has_action_ids_and_one_end_token(tuned, ending):
    tokenizer = coat.load_tokenizer(tuned)
    row = Problem("Why <|reflect|>?", "", extra={"response": "a<|reflect|>b" + ending})
    example, reflect = sft.to_example(row, tokenizer), tokenizer.actions[coat.REFLECT]
    assert example.response == [*tokenizer.plain("a"), reflect, *tokenizer.plain("b"), tokenizer.eos_id]
    assert reflect not in example.prompt


def test_a_worked_solution_becomes_steps_that_end_in_a_box(tuned):
    tokenizer = coat.load_tokenizer(tuned)
    example = sft.to_example(Problem("2+3+4?", "9", solution="2+3=5\n5+4=9"), tokenizer)
    assert tokenizer.decode(example.response) == "2+3=5<|continue|>5+4=9<|continue|>The answer is \\boxed{9}."


def test_every_stage_builds_the_same_prompt_with_one_start_token(tmp_path, monkeypatch):
    folder = write_model(tmp_path / "model")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"bos_token": "<|endoftext|>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = coat.load_tokenizer(folder, add_actions=True)
    model.save(model.load(folder, tokenizer), tokenizer, tmp_path / "saved")
    reloaded, problem = coat.load_tokenizer(tmp_path / "saved"), Problem("1+1?", "2", extra={"response": "2"})
    prompts = [
        sft.to_example(problem, tokenizer).prompt,
        reward.to_example(Response(problem, "2", True, True), reloaded).prompt,
        rae.start_ids(*rae.to_starts([problem], reloaded), reloaded),
    ]
    monkeypatch.setattr(sample, "generate", lambda _, given, *rest: prompts.extend(given) or [[]])
    sample.answer(None, reloaded, [(0, problem)], sample.Sampling())

    start = tokenizer.backend.token_to_id("<|endoftext|>")
    assert prompts == [prompts[0]] * 4
    assert prompts[0][0] == start and prompts[0].count(start) == 1


def test_tuning_teaches_a_response_with_its_actions_and_its_end(base, tmp_path):
    data, text = tmp_path / "data.jsonl", "No<|reflect|>\\boxed{2}"
    write_jsonl(data, [{"problem": "1+1?", "answer": "2", "response": text}])
    sft.main(flags(model=base, data=data, out=tmp_path / "run", steps=50, batch_size=1, lr=0.02))
    answers = tmp_path / "answers.jsonl"
    sample.main(flags(model=tmp_path / "run", data=data, out=answers, temperature=0, max_new_tokens=30))

    (row,), log = read_jsonl(answers), read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert (row["response"], row["finished"], row["correct"]) == (text, True, True)
    assert [row["step"] for row in log] == list(range(1, 51))
    assert log[-1]["loss"] < log[0]["loss"] / 10 and log[0]["grad_norm"] > 0


def test_overlong_rows_are_dropped_and_counted(base, tmp_path, capsys):
    short = read_jsonl(demonstrations(tmp_path / "short.jsonl"))
    write_jsonl(tmp_path / "both.jsonl", [{"problem": "long", "response": "x1" * 400}, *short])
    for name in ("short", "both"):
        data = tmp_path / f"{name}.jsonl"
        sft.main(flags(model=base, data=data, out=tmp_path / name, max_length=300, batch_size=4, epochs=1))
    assert "dropped 1 of 6 rows" in capsys.readouterr().err
    assert len(read_jsonl(tmp_path / "both" / "metrics.jsonl")) == 2
    torch.testing.assert_close(
        weights(tmp_path / "both" / "model"), weights(tmp_path / "short" / "model"), rtol=0, atol=0
    )


def test_having_no_row_that_fits_is_refused(base, tmp_path, capsys):
    data = demonstrations(tmp_path / "data.jsonl")
    line = refusal(sft, capsys, model=base, data=data, out=tmp_path / "run", max_length=9)
    assert "all 5 rows" in line and "--max-length" in line


def test_a_row_with_nothing_to_learn_is_named(base, tmp_path, capsys):
    data = tmp_path / "data.jsonl"
    write_jsonl(data, [{"problem": "a", "response": "b"}, {"problem": "c", "answer": "1"}])
    assert f"{data}, line 2" in refusal(sft, capsys, model=base, data=data, out=tmp_path / "run")


def test_a_bf16_file_trains_in_fp32_so_that_a_tiny_step_moves_it(tuned, tmp_path):
    tokenizer = coat.load_tokenizer(tuned)
    model.save(model.load(tuned), tokenizer, tmp_path / "bf16", torch.bfloat16)
    assert {tensor.dtype for tensor in weights(tmp_path / "bf16").values()} == {torch.bfloat16}
    policy = model.load(tmp_path / "bf16")
    optimizer, weight = optimize.adam(policy), policy.model.layers[0].mlp.up_proj.weight
    before = weight.detach().clone()

    optimize.apply_gradients(optimizer, 1e-6, 1.0, sft.backward(policy, ragged_examples(0), 100))
    moments = [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    assert {tensor.dtype for tensor in (*policy.parameters(), *moments)} == {torch.float32}
    assert (weight != before).float().mean() > 0.99


def test_the_norm_is_reported_before_clipping_and_the_step_uses_the_clipped_gradient():
    layer = torch.nn.Linear(2, 1, bias=False)
    optimizer, layer.weight.grad = optimize.adam(layer), torch.tensor([[3.0, 4.0]])
    assert optimize.apply_gradients(optimizer, 0.1, 1.0, loss=1.0) == pytest.approx(5.0)
    assert optimizer.state[layer.weight]["exp_avg"][0].tolist() == pytest.approx([0.06, 0.08])
    assert layer.weight.grad is None


@pytest.mark.parametrize(("loss", "gradient"), [(float("nan"), 1.0), (1.0, float("inf"))])
def test_a_non_finite_update_is_not_applied(loss, gradient):
    layer = torch.nn.Linear(2, 1, bias=False)
    before, layer.weight.grad = layer.weight.tolist(), torch.full((1, 2), gradient)
    with pytest.raises(RunError, match="non-finite"):
        optimize.apply_gradients(optimize.adam(layer), 0.1, 1.0, loss)
    assert layer.weight.tolist() == before


def test_the_learning_rate_rises_then_falls_to_its_floor():
    shares = [optimize.schedule(update, 100, sft.Settings()) for update in range(1, 101)]
    assert shares[:4] == pytest.approx([1 / 3, 2 / 3, 1, 1])
    assert shares[3:] == sorted(shares[3:], reverse=True)
    assert (shares[51], shares[-1]) == pytest.approx((0.55, 0.1))
    assert optimize.schedule(1, 1, sft.Settings()) == 1


def test_only_real_endings_are_taught(tmp_path, tuned):
    rows = [
        {"problem": "a", "response": "b<|im_end|>\n"},
        {"problem": "a", "response": "c", "finished": False},
    ]
    tokenizer = coat.load_tokenizer(tuned)
    settings = sft.Settings(model=tuned, data=(str(write_jsonl(tmp_path / "d.jsonl", rows)),))
    (kept,) = sft.read_demonstrations(tokenizer, settings)
    assert sft.to_example(kept, tokenizer).response == [*tokenizer.plain("b"), tokenizer.eos_id]


def test_continue_only_teaches_the_same_rows_without_their_search(base, tmp_path):
    cases = {
        "a<|continue|>b": "a<|continue|>b",
        "a<|reflect|>fine<|continue|>b": "a<|continue|>b",
        "bad<|reflect|>no<|explore|>hint<|continue|>b": "b",
        "a<|reflect|>fine<|continue|>bad<|reflect|>no<|explore|>x<|continue|>bad<|reflect|>no<|explore|>y"
        "<|continue|>b": "a<|continue|>b",
    }
    data = write_jsonl(tmp_path / "rows.jsonl", [{"problem": "?", "response": text} for text in cases])
    settings = sft.Settings(model=base, data=(str(data),), continue_only=True)
    rows = sft.read_demonstrations(coat.load_tokenizer(base, add_actions=True), settings)
    assert [row.extra["response"] for row in rows] == list(cases.values())

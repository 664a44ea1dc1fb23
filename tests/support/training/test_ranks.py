"""Several gloo ranks compute what one process does. Each launch of ranks_worker.py serves many tests."""

import functools
import json
import os
import shutil
import subprocess
import sys
import weakref

import pytest
import tokenizers
import torch

import coat
import decoder
import model
import sft
import synth
from experiments import toy
from tests.fixtures import ranks_worker
from tests.fixtures.chats import write_chat_model
from tests.fixtures.episodes import STARTS, planted, write_babbler, write_orm
from tests.fixtures.faults import logged
from tests.fixtures.helpers import assert_same_gradients, demonstrations, flags, weights
from tests.fixtures.tiny import ROOT, read_jsonl, write_jsonl, write_model

DEADLINE = 240  # seconds; ranks that are out of step hang
LOSSES = [(loss, rows) for loss in ("sft", "orm", "policy", "value") for rows in ranks_worker.ROWS]

pytestmark = pytest.mark.xdist_group("ranks")  # with --dist loadgroup, the launches are not repeated


def launch(*words):
    variables = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "NANOSATORI_TIMEOUT": "60"}
    variables |= {"PYTHONPATH": str(ROOT)}
    variables |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with subprocess.Popen(
        [sys.executable, *map(str, words)],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=DEADLINE)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its workers
    assert process.returncode == 0, output[-6000:]


def write_boxer(folder):
    """A random generator whose every token is a step, a boxed answer or the end."""
    pieces = ["<|endoftext|>", "x", "So.\n\n", "\\boxed{a}", "\\boxed{b}"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({p: n for n, p in enumerate(pieces)}, "x"))
    tokenizer = coat.Tokenizer(backend, {coat.MARKER: coat.PLACE})
    model.save(toy.make_model(tokenizer.size, toy.Settings(width=16, layers=1)), tokenizer, folder)


@pytest.fixture(scope="module")
def inputs(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_babbler(folder / "training", base).rename(folder / "babbler")
    for kind, family in (("tied", "qwen3"), ("untied", "qwen2")):
        source = write_model(folder / f"{kind}-base", family, tied=kind == "tied", spare_rows=5)
        tokenizer = coat.load_tokenizer(source, add_actions=True)
        model.save(model.load(source, tokenizer), tokenizer, folder / kind)
        write_orm(folder / f"{kind}-orm", source)
    write_orm(folder / "babbler-orm", folder / "babbler")
    write_boxer(folder / "boxer")
    write_chat_model(folder / "ranker", scalar=True)
    demonstrations(folder / "demonstrations.jsonl")
    planted(folder / "responses.jsonl", count=5)
    write_jsonl(folder / "starts.jsonl", STARTS)
    write_jsonl(folder / "seven.jsonl", [{"problem": "x" * (n + 1), "answer": "ab"[n % 2]} for n in range(7)])
    write_jsonl(folder / "bad.jsonl", [{"problem": "a", "response": "b"}, {"problem": "c"}])
    return folder


@pytest.fixture(scope="module")
def alone(inputs, tmp_path_factory):
    """The folder and the measurements of one process that is in no group."""
    out = tmp_path_factory.mktemp("alone")
    ranks_worker.run_scripts(inputs, out)
    return out, {kind: ranks_worker.measure(inputs, kind) for kind in ("tied", "untied")}


@pytest.fixture(scope="module")
def launched(inputs, tmp_path_factory):
    """For a number of ranks, their folder and each one's measurements."""

    @functools.cache
    def launched(count):
        out = tmp_path_factory.mktemp("together")
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launch(*torchrun, f"--nproc_per_node={count}", ranks_worker.__file__, inputs, out)
        return out, [torch.load(out / f"rank-{rank}.pt") for rank in range(count)]

    return launched


@pytest.fixture(scope="module", params=[2, 3], ids="{} ranks".format)
def together(request, launched):
    return launched(request.param)


@pytest.fixture(scope="module")
def pair(launched):
    return launched(2)


def assert_close_logs(run, expected, **tolerance):
    rows = logged(expected / "metrics.jsonl")
    assert len(rows) == 2
    assert logged(run / "metrics.jsonl") == [pytest.approx(row, **tolerance) for row in rows]


@pytest.mark.parametrize("kind", ["tied", "untied"])
def test_every_rank_has_the_logits_of_a_plainly_loaded_model(together, alone, kind):
    for found in together[1]:
        torch.testing.assert_close(found[kind]["logits"], alone[1][kind]["logits"])


@pytest.mark.parametrize("kind", ["tied", "untied"])
@pytest.mark.parametrize("loss", LOSSES, ids=", ".join)
def test_raw_gradients_and_the_logged_norm_equal_those_of_one_process(together, alone, kind, loss):
    expected = alone[1][kind][loss]
    norm = torch.cat([gradient.flatten() for gradient in expected["gradients"].values()]).norm().item()
    for found in together[1]:
        assert_same_gradients(found[kind][loss]["gradients"], expected["gradients"])
        assert found[kind][loss]["log"] == pytest.approx(
            expected["log"] | {"grad_norm": norm}, rel=1e-4, abs=1e-5
        )


def test_recomputation_changes_no_sharded_gradient(pair):
    for loss in LOSSES:
        assert_same_gradients(*(pair[1][0][kind][loss]["gradients"] for kind in ("recompute", "tied")))


@pytest.mark.parametrize("loss", ["sft", "orm", "policy", "value"])
def test_bf16_gradients_are_rounded_but_have_the_same_direction_and_size(pair, alone, loss):
    got, expected = (
        torch.cat([gradient.flatten() for gradient in found[loss, "ragged"]["gradients"].values()])
        for found in (pair[1][0]["bf16"], alone[1]["tied"])
    )
    assert 1e-4 < (got - expected).norm() / expected.norm() < 0.25


@pytest.mark.parametrize("name", ["sft", "reward", "ppo"])
def test_a_script_logs_and_saves_what_one_process_does(together, alone, name):
    assert_close_logs(together[0] / name, alone[0] / name, rel=1e-2, abs=1e-4)
    got, expected = (weights(out / name / "model") for out in (together[0], alone[0]))
    assert got.keys() == expected.keys()
    for key in expected:  # Adam magnifies the rounding of a gradient near zero, so a few weights differ
        assert (got[key] - expected[key]).abs().mean() < 2e-5


def test_ppo_samples_what_one_process_does_although_some_ranks_have_no_start_state(together, alone):
    got, expected = (read_jsonl(out / "ppo" / "samples.jsonl") for out in (together[0], alone[0]))
    assert [s["pieces"] for s in got] == [s["pieces"] for s in expected] and len(got) == 2


@pytest.mark.parametrize("name", ["greedy", "sampled"])
def test_seven_problems_give_seven_records_and_the_same_results(together, alone, name):
    rows = read_jsonl(together[0] / name / "responses.jsonl")
    assert [row["problem"] for row in rows] == ["x" * (n + 1) for n in range(7)]
    assert rows == read_jsonl(alone[0] / name / "responses.jsonl")
    got, expected = (json.loads((out / name / "results.json").read_text()) for out in (together[0], alone[0]))
    assert got == expected and got["seven"]["n"] == 7


@pytest.mark.parametrize("name", ["sample", "synth", "rae", "distill"])
def test_a_stage_writes_the_rows_of_one_process_once_and_in_order(together, alone, name):
    rows = read_jsonl(together[0] / f"{name}.jsonl")
    assert rows == read_jsonl(alone[0] / f"{name}.jsonl")
    numbers = [len(row["problem"]) for row in rows]
    assert len(set(numbers)) >= 5
    if name == "sample":
        assert numbers == sorted([*range(1, 8)] * 8)
    elif name == "distill":  # hardest first
        assert len(set(numbers)) == len(numbers)
    else:
        kinds = {(row["problem"], row.get("type"), row.get("reflect_status")) for row in rows}
        assert numbers == sorted(numbers) and len(kinds) == len(rows)


def test_synthesis_in_turn_holds_one_model_at_a_time_and_gives_the_same_file(
    inputs, alone, tmp_path, monkeypatch
):
    held, others = weakref.WeakSet(), []

    def watched(load):
        def wrapped(*given, **named):
            others.append(len(held))
            held.add(net := load(*given, **named))
            return net

        return wrapped

    monkeypatch.setattr(decoder, "from_checkpoint", watched(decoder.from_checkpoint))
    monkeypatch.setattr(model, "load", watched(model.load))
    synth.main([*ranks_worker.synthesis(inputs), "--in-turn", *flags(out=tmp_path / "synth.jsonl")])
    assert (tmp_path / "synth.jsonl").read_bytes() == (alone[0] / "synth.jsonl").read_bytes()
    assert len(others) > 2 and not any(others)


def test_sharded_ppo_continues_bit_for_bit(pair):
    resumed, straight = pair[0] / "resumed", pair[0] / "ppo"
    assert_close_logs(resumed, straight, rel=0, abs=0)
    for saved in ("model", "value"):
        torch.testing.assert_close(weights(resumed / saved), weights(straight / saved), rtol=0, atol=0)


def test_one_process_continues_the_checkpoint_of_several(pair, inputs, tmp_path, capsys):
    run, straight = shutil.copytree(pair[0] / "stopped", tmp_path / "run"), pair[0] / "sft"
    sft.main(flags(**ranks_worker.commands(inputs)["sft"][1], out=run))
    assert "after step 1" in capsys.readouterr().err
    assert_close_logs(run, straight, rel=1e-4)
    torch.testing.assert_close(weights(run / "model"), weights(straight / "model"), rtol=0, atol=2e-5)


def test_a_mistake_that_one_rank_meets_ends_all_with_its_message(pair):
    for found in pair[1]:
        status, said = found["mistake"]
        assert status == 2 and "bad.jsonl, line 2" in said


def assert_trained_in_bf16(run, plain):
    assert {tensor.dtype for tensor in weights(run / "model").values()} == {torch.bfloat16}
    stored = torch.distributed.checkpoint.FileSystemReader(run / "checkpoint" / "step-2").read_metadata()
    tensors = [entry for entry in stored.state_dict_metadata.values() if hasattr(entry, "properties")]
    assert {entry.properties.dtype for entry in tensors} == {torch.float32}  # weights and moments
    first, expected = (read_jsonl(folder / "metrics.jsonl")[0] for folder in (run, plain))
    assert first["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.25)
    assert first.get("logprob_gap", 0) < 0.1


@pytest.mark.parametrize("name", ["sft", "reward", "ppo"])
def test_scripts_train_in_bf16_with_recomputation(pair, name):
    assert_trained_in_bf16(pair[0] / f"{name}-bf16", pair[0] / name)


def test_plain_python_trains_in_bf16_with_recomputation(inputs, alone, tmp_path):
    given = ranks_worker.commands(inputs)["ppo"][1]
    launch(ROOT / "ppo.py", *flags(**given, out=tmp_path, precision="bf16"), "--recompute")
    assert_trained_in_bf16(tmp_path, alone[0] / "ppo")

"""`make gpu`, rehearsed on a CPU."""

import importlib
import os
import re
import statistics
import sys

import pytest

import coat
import decoder
import sample
from benchmarks import gpu, shapes, speed, workload
from support.settings import parse
from tests.fixtures.helpers import flags, refusal
from tests.programs import forks

pytestmark = pytest.mark.xdist_group("forks")


def as_module(words, device):
    os.chdir(gpu.ROOT)
    os.environ["NANOSATORI_TEST_DEVICE"] = device
    if words[0] == "benchmarks.speed":  # with a small probe, and all contenders in this process
        speed.alone, speed.SIDES["cpu"] = speed.seeded, (64,)
        return speed.run(parse(workload.Settings, "speed", words[1:]))
    sys.exit(importlib.import_module(words[0]).main(words[1:]))


def forked(words, log, device):
    """`gpu.execute`, without the seconds that Python takes to start."""
    ((status, said),) = forks.launch(as_module, words, device)
    log.write_text(said)
    return status


def test_the_rehearsal_runs_every_part_and_leaves_only_its_report(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "execute", forked)
    gpu.main(flags(out=(out := tmp_path / "a b"), device="cpu"))
    report = (out / "report.md").read_text()
    assert "Nothing failed" in report and "rehearsal" in report
    assert "1 passed" in report and "ok     save and resume" in report and "decode attention" in report
    for sampler in ("ours", "generate"):
        assert len(re.findall(rf"^{sampler} +\d+ +[\d.]+ +[\d.]+% ", report, re.M)) == 2
    assert len(re.findall("^ours-gae  ", report, re.M)) == 1
    assert sorted(os.listdir(out)) == ["logs", "report.md"]


def test_it_goes_on_after_a_failure_and_has_written_what_came_before(tmp_path, monkeypatch, capsys):
    def commands(*_):
        yield "broken", "no_such_module"
        assert re.search("Not finished.*broken: FAILED", (tmp_path / "report.md").read_text(), re.S)
        yield "long", "this"

    monkeypatch.setattr(gpu, "commands", commands)
    assert "failed: broken;" in refusal(gpu, capsys, status=1, out=tmp_path, device="cpu", only=["7B"])
    report = (tmp_path / "report.md").read_text()
    assert "No module named no_such_module" in report and "long: ok" in report and "Namespaces" in report
    assert "Zen" not in report and "Zen" in (tmp_path / "logs" / "long.log").read_text()


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path, capsys):
    assert "finds no GPU" in refusal(gpu, capsys, out=tmp_path / "out") and not os.listdir(tmp_path)


@pytest.mark.parametrize("tied", [True, False])
def test_a_random_model_ends_its_responses_at_the_rate_asked_for(tmp_path, tied):
    shapes.write_model(folder := tmp_path / "model", shapes.shape(256, 64, 2, (4, 2), 1024, tied), 8)
    tokenizer = coat.load_tokenizer(folder)
    settings = sample.Sampling(samples=400, slots=400, temperature=1.0, max_new_tokens=100)
    policy = decoder.from_checkpoint(str(folder), tokenizer)
    (rows,) = sample.generate(policy, [tokenizer.encode_prompt("abc")], [(0,)], tokenizer.stop_ids, settings)
    lengths = [len(row.ids) for row in rows]
    assert statistics.mean(lengths) == pytest.approx(8, rel=0.2)
    assert statistics.stdev(lengths) == pytest.approx(7.5, rel=0.25)  # of a geometric distribution

"""`ppo.py --plan`, against figures worked out on paper and against the models that PPO loads."""

import re
import tracemalloc

import pytest
import torch

import coat
import model
import ppo
from experiments import plan as planning
from support.data.problems import read_problems
from tests.fixtures.recipes import recipe_flags
from tests.fixtures.tiny import write_jsonl


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(more=""):
        ppo.main(["--plan", *recipe_flags(tmp_path), *more.split()])
        return capsys.readouterr().out

    return plan


def rows(shown):
    """{part: (GB in the rollout, GB in the update)}"""
    found = re.findall(r"^(\S.*?) +([\d.]+) +([\d.]+)$", shown, re.MULTILINE)
    return {part: (float(rollout), float(update)) for part, rollout, update in found}


def test_the_recipe_fits_and_its_exact_parts_are_as_on_paper(plan):
    shown = plan("--slots 96")
    parts = rows(shown)
    on_paper = {  # 7.62B parameters, 7.07B with a scalar head, and 57,344 bytes for a cached token
        "policy and Adam": (11.4, 11.4),
        "value model and Adam": (10.6, 10.6),
        "ORM": (1.8, 1.8),
        "sampler's copy": (15.2, 0),
        "KV cache": (22.5, 0),
        "gradients": (0, 3.8),
    }
    for part, sizes in on_paper.items():
        assert parts[part] == pytest.approx(sizes, abs=0.06)
    total = parts.pop("total")
    assert total == pytest.approx([sum(phase) for phase in zip(*parts.values(), strict=True)], abs=0.1)
    assert total[0] == pytest.approx(69, rel=0.1)
    assert f"peak: {max(total):.2f} GB of 80.0 GB" in shown and "does not fit" not in shown
    assert "a checkpoint is 176.2 GB, and 3 exist during a save: 528.7 GB" in shown


def test_host_memory_grows_with_the_ranks_and_is_shown_only_beside_a_gpu(plan):
    pattern = r"host memory: ([\d.]+) GB a rank, besides --data, and ([\d.]+) GB more on rank 0: (\d+) GB"
    each, writing, total = map(float, re.search(pattern, plan()).groups())
    assert each == pytest.approx(4 + 4.36 + 0.42, abs=0.06)  # libraries, a table as it is loaded, a rollout
    assert writing == 10 and total == pytest.approx(8 * each + writing, abs=1)
    assert "host memory" not in plan("--device cpu")


@pytest.mark.parametrize("words", [3, 200])
def test_the_data_takes_about_the_memory_that_is_planned(base, tmp_path, words):
    rows = [{"problem": f"{n} the", "answer": "1", "solution": f"{n} step" * words} for n in range(500)]
    settings = ppo.Settings(model=base, data=(str(write_jsonl(tmp_path / "rows.jsonl", rows)),))
    planned = planning.describe(settings).data
    tracemalloc.start()
    starts = read_problems(settings.data, settings)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(starts) == 500 and 0.8 * held < planned < 2.5 * held


def test_models_that_a_run_lacks_are_not_counted(plan):
    parts = rows(plan("--advantage group --samples 8 --orm-weight 0 --kl-coef 0.1"))
    assert not {"value model and Adam", "ORM"} & parts.keys()
    assert parts["reference"] == (1.9, 1.9)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"lora_rank": 4},
        {"lora_rank": 4, "precision": "bf16"},
        {"lora_rank": 4, "orm_weight": 0},
        {"lora_rank": 4, "advantage": "group", "samples": 2},
        {"lora_rank": 4, "value_model": "orm"},
        {"lora_rank": 4, "start_from": "run"},
    ],
    ids=str,
)
def test_the_plan_counts_the_tensors_that_ppo_loads_and_shared_ones_once(
    tuned, tmp_path, monkeypatch, changes
):
    monkeypatch.chdir(tmp_path)
    tokenizer = coat.load_tokenizer(tuned)
    model.save(model.load(tuned, head="scalar", new_head=True), tokenizer, "orm")
    settings = ppo.Settings(model=str(tuned), orm="orm", kl_coef=0.1, **changes)
    dtype = torch.bfloat16 if "precision" in changes else torch.float32
    models = ppo.load_models(tokenizer, model.CPU, dtype, settings)
    parts, seen = planning.memory(planning.describe(settings))["update"], set()
    nets = (models.policy, models.value, models.orm, models.reference)
    for part, net in zip(("policy and Adam", "value model and Adam", "ORM", "reference"), nets, strict=True):
        new = set(net.parameters() if net else ()) - seen
        seen |= new
        held = sum(weight.nbytes * (3 if weight.requires_grad else 1) for weight in new)  # with two moments
        assert parts[part] == pytest.approx(held, rel=0.04)  # the plan leaves out the action tokens' rows


def test_a_lora_checkpoint_holds_the_frozen_weights_in_bf16(plan):
    """2 bytes for each of 14.69B weights, and 12 for each of the 40.4M that peft counts at rank 16, twice."""
    assert "a checkpoint is 30.3 GB" in plan("--lora-rank 16")


@pytest.mark.parametrize(
    ("trouble", "named"),
    [
        ("--slots 128 --plan-gb 72", {"--slots"}),
        ("--micro-tokens 65536 --slots 8", {"--micro-tokens"}),
        ("--slots 96 --no-recompute --plan-gb 66", {"--slots", "--recompute"}),
        ("--plan-ranks 1 --slots 8", {"--lora-rank"}),
        ("--plan-ranks 1 --slots 256", {"--lora-rank", "--slots"}),
        ("--plan-ranks 1 --slots 8 --orm-weight 0 --lora-rank 8 --plan-gb 40", {"--advantage", "--samples"}),
        ("--plan-ranks 1 --slots 8 --plan-gb 40", {"--lora-rank", "--plan-ranks"}),
    ],
)
def test_the_advice_is_the_least_change_and_following_it_makes_the_plan_fit(plan, trouble, named):
    advice = re.search("does not fit in .*: (.*)", plan(trouble))[1]
    followed = re.sub(r"\b(and|set) ", "", re.sub(r"use (\d+) ranks", r"--plan-ranks \1", advice))
    assert set(re.findall(r"--[\w-]+", followed)) == named
    assert "does not fit" not in plan(f"{trouble} {followed}")


def test_a_card_that_cannot_hold_the_sampler_is_told_so(plan):
    assert re.search("does not fit in the rollout.*larger device", plan("--plan-gb 16"))


def test_automatic_slots_are_shown_and_fit(plan):
    shown = plan("--slots 0")
    slots = int(re.search(r"--slots (\d+)", shown)[1])
    assert "does not fit" not in shown and rows(shown) == rows(plan(f"--slots {slots}"))
    assert "does not fit" in plan(f"--slots {2 * slots} --rollout-size 4096")


def test_more_nodes_save_memory_only_if_they_share_a_copy(plan):
    one, two, flat = (rows(plan(f"--plan-ranks {more}")) for more in ("8", "16", "16 --shard-ranks 16"))
    assert one["policy and Adam"] == two["policy and Adam"] == pytest.approx((11.42, 11.42), abs=0.01)
    assert flat["policy and Adam"][0] == pytest.approx(11.42 / 2, abs=0.01)

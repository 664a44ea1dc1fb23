"""The constructed start: what its dials teach, and how recipes and figures use it."""

import random
import re
from collections import Counter

import pytest

import coat
import model
from experiments import compare, habits, toy
from experiments.tasks import puzzles
from support.data import overlap
from support.training import batches
from tests.fixtures.arms import plan
from tests.fixtures.helpers import flags, refusal
from tests.fixtures.tiny import ROOT, write_jsonl


def outcomes(judgement):
    """How often a reflection moves the answer by each distance from the number."""
    rng, settings, seen = random.Random(0), habits.Settings(rate=0, judgement=judgement), Counter()
    puzzle = puzzles.Puzzle(10, (puzzles.SCALINGS[0],))
    for guess in [9, 10] * 1000:
        text = habits.reflections(puzzle, guess, rng, settings)
        assert text.startswith(f"Check: {guess} ×2→ {2 * guess}. I wanted 20: ")
        seen[guess, int(re.findall(r"boxed\{(\d+)", text)[-1])] += 1 / 1000
    return dict(seen)


def test_judgement_runs_from_coins_to_following_the_check():
    assert outcomes(1) == pytest.approx({(9, 10): 1, (10, 10): 1})
    coins = {(guess, guess + move): 0.25 if move else 0.5 for guess in (9, 10) for move in (-1, 0, 1)}
    assert outcomes(0) == pytest.approx(coins, abs=0.05)


@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_the_model_reflects_at_the_rate_that_was_set(tmp_path, rate):
    tokenizer = toy.make_tokenizer()
    model.save(toy.make_model(tokenizer.size, toy.Settings(width=32, layers=1)), tokenizer, tmp_path / "base")
    (tmp_path / "base" / overlap.FILE).write_text("inherited\n")
    habits.main(
        flags(model=tmp_path / "base", out=tmp_path / "o", rate=rate, steps=150, batch_size=4, lr=0.01)
    )
    tokenizer, policy = coat.load_tokenizer(tmp_path / "o"), model.load(tmp_path / "o")
    chances = []
    for row in puzzles.problems("validation", 20, 0):
        ids = batches.pad([tokenizer.markup(f"{row['problem']}It is \\boxed{{{row['answer']}}}.")], model.CPU)
        chances.append(policy.logits(ids)[0, -1].softmax(0)[tokenizer.actions[coat.REFLECT]].item())
    assert sum(chances) / 20 == pytest.approx(rate, rel=0.25)
    first = habits.lessons(random.Random("0 habits 1"), habits.Settings())[0][0][0]
    assert {"inherited", overlap.digest(first)} <= overlap.trained_on(str(tmp_path / "o"))


def test_a_model_of_another_task_is_refused(base, tmp_path, capsys):
    assert "is not the toy" in refusal(habits, capsys, model=base, out=tmp_path / "o")


def test_the_recipe_measures_and_trains_the_constructed_start_on_one_base():
    full, other = plan("restarts", "full"), plan("restarts", "full", "--seed", "1")
    start = full["habits"].values["out"]
    assert full["ppo"].values["model"] == full["sample"].values["model"] == start
    assert plan("restarts", "format_tuned")["evaluate/sft"].values["model"] == start
    assert full["reward"].reads(full["orm_sample"]) and full["orm_sample"].reads(full["orm_habits"])
    assert [name for name in full if full[name].folder() == other[name].folder()] == ["toy"]


def test_the_gain_is_plotted_against_the_rate_and_changed_answers_are_pooled(tmp_path):
    def row(arm, against, seed, accuracy):
        figures = {"accuracy": accuracy, "mean_tokens": 5, "wrong_to_right": seed + 1, "right_to_wrong": 3}
        dials = {"rate": 0.03, "judgement": 0, "actions": {"reflect": 0.25}}
        return {"arm": arm, "against": against, "seed": seed, "data": "toy"} | figures | dials

    rows = [row("no_rae", "", seed, 0.4) for seed in (0, 1, 2)]
    rows += [row("full", "no_rae", seed, accuracy) for seed, accuracy in enumerate([0.6, 0.7, 0.8])]
    panel = compare.restart_chart(compare.by_arm(rows, "toy"))
    radius = 4.303 * 10 / 3**0.5
    point = compare.Point(0, pytest.approx(30), pytest.approx((30 - radius, 30 + radius), abs=0.1))
    assert compare.restart_gains(compare.by_arm(rows, "toy")) == ({"judgement 0": [point]}, [0.03])
    compare.main(flags(figures=write_jsonl(tmp_path / "figures.jsonl", rows), out=tmp_path))
    assert "| `full` | 0.250 | 6 | 9 | 40% |" in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert panel and panel in (tmp_path / "restarts.svg").read_text(encoding="utf-8")


def test_someone_elses_results_are_not_replaced(tmp_path, capsys):
    (tmp_path / "results.md").write_text("mine")
    figures = ROOT / "docs" / "figures.jsonl"
    assert "results.md exists" in refusal(compare, capsys, figures=figures, out=tmp_path)
    assert (tmp_path / "results.md").read_text() == "mine"

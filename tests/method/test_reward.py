"""The reward's three terms, and the training of the outcome reward model."""

import dataclasses
import json
import math
import shutil
import statistics

import numpy as np
import pytest
import torch

import coat
import model
import ppo
import reward
from support.data import overlap
from support.data.problems import Problem
from support.data.responses import Response
from support.errors import UserError
from support.training import ranking
from tests.fixtures.episodes import PROBLEMS, VERIFIER, plain_scalars, planted, write_babbler, write_orm
from tests.fixtures.helpers import (
    BUDGETS,
    assert_same_gradients,
    flags,
    ragged_examples,
    refusal,
    take_gradients,
    weights,
)
from tests.fixtures.tiny import read_jsonl, write_jsonl


def response(text, correct, problem="q", finished=True):
    return Response(Problem(problem, "1"), text, finished, correct)


@pytest.fixture(scope="module")
def trained(tuned, tmp_path_factory):
    """A run on the planted signal, and the problems that it held out."""
    folder, held_out, real = tmp_path_factory.mktemp("reward"), [], reward.validate
    given = flags(model=tuned, data=planted(folder / "data.jsonl"), out=folder / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reward, "validate", lambda *given: held_out.append(given[1]) or real(*given))
        reward.main(given + flags(steps=40, batch_size=4, lr=1e-2, held_out=0.25, eval_every=20))
    return folder / "run", held_out[-1]


@pytest.mark.parametrize(
    ("status", "correct", "rule", "bonus"),
    [
        (0, True, 0, 0),
        (0, False, -1, 0),
        (+1, True, 0, 0),
        (+1, False, -1, -0.5),
        (-1, True, 0, +0.5),
        (-1, False, -1, 0),
    ],
)
def test_each_cell_of_the_reward_table(status, correct, rule, bonus):
    paper = ppo.Settings()
    parts = reward.reward_parts(response("", correct), status, math.log(3), paper.orm_weight, paper.bonus)
    assert parts == pytest.approx({"rule": rule, "orm": 0.75, "bonus": bonus})
    assert reward.reward_parts(response("", correct), status, None, 1.0, 1.0) == {
        "rule": rule,
        "orm": 0,
        "bonus": 2 * bonus,
    }


@pytest.mark.parametrize("score", [-1e4, -2.0, 0.0, 0.5, 1e4])
def test_the_orm_term_is_a_sigmoid_that_never_overflows(score):
    assert reward.orm_reward(score) == pytest.approx(torch.tensor(score).sigmoid().item())


@pytest.mark.parametrize("budget", BUDGETS)
def test_the_gradient_matches_an_unbatched_loop_over_pairs(tuned, tmp_path, budget):
    orm, examples = (
        model.load(write_orm(tmp_path / "orm", tuned), head="scalar"),
        ragged_examples(0, count=10),
    )
    scores = [plain_scalars(orm, example)[-1] for example in examples]
    gaps = torch.stack([right - wrong for right, wrong in zip(scores[::2], scores[1::2], strict=True)])
    loss = -(gaps - 2).sigmoid().log().mean()
    loss.backward()
    gradients = take_gradients(orm)

    log = reward.backward(orm, examples, reward.Settings(micro_tokens=budget))
    assert log == pytest.approx(
        {"loss": loss.item(), "pair_accuracy": (gaps > 0).float().mean().item()}, rel=1e-5
    )
    assert_same_gradients(take_gradients(orm), gradients)
    assert reward.orm_scores(orm, examples, budget) == pytest.approx(torch.stack(scores).tolist(), abs=1e-5)


def test_a_pair_is_a_right_and_a_wrong_response_to_one_problem_and_never_equal():
    responses = [response("same", True), response("same", False, finished=False), response("other", False)]
    responses += [response("same", True, "twin"), response("same", False, "twin", finished=False)]
    responses += [response("right", True, "easy"), response("wrong", False, "hard")]
    (group,), rng = reward.mixed_problems(responses), np.random.default_rng(0)
    assert {tuple(r.text for r in reward.draw_pair(group, rng)) for _ in range(20)} == {("same", "other")}


def test_an_overlong_response_is_dropped_so_no_pair_loses_its_answer(tuned, tmp_path, monkeypatch, capsys):
    rows, seen, real = read_jsonl(planted(tmp_path / "data.jsonl", count=3)), [], reward.backward
    rows += [{"problem": "long", "answer": "1", "response": "x1" * 200 + f"\\boxed{{{n}}}"} for n in (1, 2)]
    write_jsonl(tmp_path / "data.jsonl", rows)
    monkeypatch.setattr(reward, "backward", lambda *given: seen.extend(given[1]) or real(*given))
    reward.main(
        flags(model=tuned, data=tmp_path / "data.jsonl", out=tmp_path / "o", max_length=300, batch_size=4)
    )

    tokenizer = coat.load_tokenizer(tuned)
    assert "dropped 2 of 11" in capsys.readouterr().err
    assert [tokenizer.decode(e.response).endswith("\\boxed{1}") for e in seen] == [True, False] * 4
    assert all(e.response[-2:] == [*tokenizer.plain("}"), tokenizer.eos_id] for e in seen)


def test_rm_at_k_takes_the_top_score_and_ties_share(tuned, monkeypatch):
    verdicts = [(False, True, False), (True, False), (True, False, False, False)]
    groups = [[response("x", correct) for correct in group] for group in verdicts]
    monkeypatch.setattr(reward, "orm_scores", lambda *_: [0, 1, 0, 0, 1, 2, 2, 0, 0])
    log = reward.validate(None, groups, coat.load_tokenizer(tuned), 100)
    assert log["rm_at_k"] == pytest.approx((1 + 0 + 0.5) / 3)
    assert log["random_at_k"] == pytest.approx((1 / 3 + 1 / 2 + 1 / 4) / 3)


def test_the_orm_learns_a_planted_signal(trained):
    log = read_jsonl(trained[0] / "metrics.jsonl")
    assert log[0]["loss"] == pytest.approx(math.log(1 + math.exp(2))) and log[-1]["loss"] < 0.5
    assert (log[-1]["rm_at_k"], log[-1]["random_at_k"]) == pytest.approx((1, 1 / 3))


def test_the_saved_constants_standardise_the_held_out_scores(trained):
    run, held_out = trained
    orm, tokenizer = model.load(run, head="scalar"), coat.load_tokenizer(run)
    responses = [response for group in held_out for response in group]
    scores = np.array(reward.orm_scores(orm, [reward.to_example(r, tokenizer) for r in responses], 500))
    assert len(held_out) == 4 and abs(orm.std - 1) > 0.1
    assert (scores.mean(), scores.std()) == pytest.approx((0, 1), abs=1e-4)


@pytest.mark.parametrize("orm_weight", [0.0, 1.0])
def test_the_value_model_starts_from_the_orm(trained, tuned, orm_weight):
    settings = ppo.Settings(model=str(tuned), orm=str(trained[0]), orm_weight=orm_weight)
    value = ppo.load_models(coat.load_tokenizer(tuned), model.CPU, torch.float32, settings).value
    last = read_jsonl(trained[0] / "metrics.jsonl")[-1]
    torch.testing.assert_close(dict(value.state_dict()), weights(trained[0] / "model"), rtol=0, atol=0)
    assert (value.mean, value.std) == (last["score_mean"], last["score_std"])
    assert all(parameter.requires_grad for parameter in value.parameters())


def test_the_best_checkpoint_is_kept_and_held_out_problems_are_not_trained_on(tuned, tmp_path, monkeypatch):
    heads, held_out, trained_on = [], set(), set()
    validate, draw_pair = reward.validate, reward.draw_pair

    def scripted(orm, groups, *rest):
        heads.append(orm.score.weight.detach().clone())
        held_out.update(group[0].problem for group in groups)
        return validate(orm, groups, *rest) | {"rm_at_k": [0.2, 0.9, 0.4, 0.5][len(heads) - 1]}

    monkeypatch.setattr(reward, "validate", scripted)
    monkeypatch.setattr(reward, "draw_pair", lambda g, rng: trained_on.add(g[0].problem) or draw_pair(g, rng))
    given = flags(model=tuned, data=planted(tmp_path / "data.jsonl", count=8), out=tmp_path / "run")
    reward.main(given + flags(steps=4, batch_size=2, lr=1e-3, eval_every=1, held_out=0.25))

    orm, best = model.load(tmp_path / "run", head="scalar"), read_jsonl(tmp_path / "run" / "metrics.jsonl")[1]
    assert [torch.equal(orm.score.weight, head) for head in heads] == [False, True, False, False]
    assert (orm.mean, orm.std) == (best["score_mean"], best["score_std"])
    assert (len(held_out), len(trained_on), held_out & trained_on) == (2, 6, set())


def test_given_problems_it_samples_its_own_responses(base, tmp_path):
    write_jsonl(tmp_path / "data.jsonl", PROBLEMS)
    given = flags(model=write_babbler(tmp_path, base), data=tmp_path / "data.jsonl", out=tmp_path / "run")
    reward.main(given + flags(verifier=VERIFIER, samples=16, max_new_tokens=12, steps=2, batch_size=2))
    assert 0 < read_jsonl(tmp_path / "run" / "metrics.jsonl")[-1]["random_at_k"] < 1
    assert model.load(tmp_path / "run", head="scalar").score.weight.any()


def test_too_few_mixed_problems_are_refused(tuned, tmp_path, capsys):
    data = planted(tmp_path / "data.jsonl", count=1)
    assert "needs 2 or more" in refusal(reward, capsys, model=tuned, data=data, out=tmp_path / "run")


def test_a_policy_is_refused_as_an_orm(tuned, tmp_path, capsys):
    write_jsonl(tmp_path / "data.jsonl", PROBLEMS)
    line = refusal(ppo, capsys, model=tuned, orm=tuned, data=tmp_path / "data.jsonl", out=tmp_path / "run")
    assert "not a reward model" in line


def test_the_orm_reads_a_cut_response_as_if_it_had_ended(tuned):
    tokenizer, whole = coat.load_tokenizer(tuned), response("a<|reflect|>", True)
    expected = [*tokenizer.plain("a"), tokenizer.actions[coat.REFLECT], tokenizer.eos_id]
    for given in (whole, dataclasses.replace(whole, finished=False, correct=False)):
        assert reward.to_example(given, tokenizer).response == expected


@pytest.mark.parametrize("hopeless", [{"samples": 1}, {"temperature": 0}])
def test_sampling_that_cannot_give_a_pair_is_refused_before_it_starts(tmp_path, tuned, capsys, hopeless):
    data = write_jsonl(tmp_path / "p.jsonl", PROBLEMS)
    assert "need --samples 2" in refusal(
        reward, capsys, model=tuned, data=data, out=tmp_path / "o", **hopeless
    )
    assert not (tmp_path / "o" / "responses.partial").exists()


def simulated(rng, problems, skill, samples=4, spread=1.0):
    """Normal scores, which are higher by `skill` if right. A skill of 0.75 orders 70% of pairs rightly."""
    rights = (np.arange(samples) < rng.integers(1, samples) for _ in range(problems))
    return [(spread * (rng.normal(size=samples) + skill * right), right) for right in rights]


@pytest.mark.parametrize(
    ("problems", "skill", "spread", "trained", "least", "most"),
    [
        (15, 0.0, 0.002, 0, 0.95, 1),  # it has learnt nothing, and few problems are held out
        (100, 0.0, 1.0, 0, 0.95, 1),  # it has learnt noise
        (5, 0.0, 1.0, 400, 0.93, 1),  # even its training pairs show that
        (15, 0.75, 0.1, 0, 0, 0),  # a weak one, and too few problems to tell
        (25, 0.75, 1.0, 400, 0, 0.01),
        (100, 0.75, 0.002, 400, 0, 0),  # small scores are fine if they rank well
    ],
)
def test_how_often_an_orm_is_refused(problems, skill, spread, trained, least, most):
    rng, refused = np.random.default_rng(0), []
    for _ in range(200):
        wins = rng.binomial(400, statistics.NormalDist(0, 2**0.5).cdf(skill)) / 400
        refused.append(bool(ranking.faults(simulated(rng, problems, skill, spread=spread), wins, trained)))
    assert least <= np.mean(refused) <= most


def test_ppo_refuses_an_orm_that_ranks_by_chance_or_has_raw_scores(tuned, tmp_path, capsys):
    rng = np.random.default_rng(0)  # the texts are alike, and which of them is right is random
    rows = [
        {"problem": f"q{n}", "answer": str(gold), "response": f"\\boxed{{{k}}}"}
        for n, gold in enumerate(rng.integers(2, size=160))
        for k in range(2)
    ]
    data, orm = write_jsonl(tmp_path / "data.jsonl", rows), tmp_path / "orm"
    reward.main(flags(model=tuned, data=data, out=orm, steps=2, batch_size=4, lr=1e-2, held_out=0.9))
    given = {"model": tuned, "data": write_jsonl(tmp_path / "p.jsonl", PROBLEMS), "out": tmp_path / "ppo"}
    assert "ranks by chance" in refusal(ppo, capsys, **given, orm=orm)
    shutil.rmtree(orm / "model")  # as if it had been stopped
    assert "not standardised" in refusal(ppo, capsys, **given, orm=orm)
    assert not given["out"].exists()


def test_an_untrained_orm_is_refused_when_strict_and_a_trained_one_is_not(trained, tuned, tmp_path):
    reward.main(flags(model=tuned, data=planted(tmp_path / "data.jsonl"), out=tmp_path / "orm", steps=2))
    ranking.check(str(tmp_path / "orm")), ranking.check(str(trained[0]), strict=True)
    with pytest.raises(UserError, match="has learnt nothing"):
        ranking.check(str(tmp_path / "orm"), strict=True)


def test_an_orm_keeps_its_problems_and_its_held_out_scores(trained):
    run, _ = trained
    assert overlap.trained_on(str(run / "model")) == {overlap.digest(f"q{n}") for n in range(16)}
    kept = json.loads((run / "model" / ranking.FILE).read_text())
    assert (len(kept["right"]), len(kept["wrong"])) == (4, 8) and min(kept["right"]) > 0
    assert np.std(kept["right"] + kept["wrong"]) == pytest.approx(1, abs=1e-3)

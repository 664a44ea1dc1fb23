"""PPO against plain per-token loops, and as a script on a task that it learns in seconds."""

import dataclasses
import json
import math
import statistics

import pytest
import torch

import coat
import decoder
import model
import ppo
import rae
import reward
import rollout
import sft
from support.data.problems import Problem
from support.data.responses import Response
from support.settings import parse
from support.training import batches
from support.training.batches import Example
from tests.fixtures.episodes import (
    PROBLEMS,
    SETTINGS,
    STARTS,
    VERIFIER,
    plain_policy_loss,
    plain_scalars,
    ragged_episodes,
    stale_episodes,
    write_babbler,
    write_orm,
)
from tests.fixtures.helpers import (
    BUDGETS,
    assert_same_gradients,
    flags,
    plain_distributions,
    plain_logprobs,
    refusal,
    take_gradients,
    weights,
)
from tests.fixtures.tiny import read_jsonl, write_jsonl


def plain_values(net, example):
    return plain_scalars(net, example)[len(example.prompt) - 1 : -1]


def plain_gae(rewards, values, gamma, lam):
    """A_t = sum over k of (gamma lambda)^k delta_{t+k}"""
    n, values = len(rewards), [*values, 0.0]
    deltas = [rewards[t] + gamma * values[t + 1] - values[t] for t in range(n)]
    return [sum((gamma * lam) ** k * deltas[t + k] for k in range(n - t)) for t in range(n)]


def plain_value_loss(value, old, target, clip):
    held = min(max(value, old - clip), old + clip)
    return max((value - target) ** 2, (held - target) ** 2) / 2


@pytest.fixture(scope="module")
def babbler(base, tmp_path_factory):
    return write_babbler(tmp_path_factory.mktemp("babbler"), base)


@pytest.fixture(scope="module")
def orm(babbler, tmp_path_factory):
    return write_orm(tmp_path_factory.mktemp("orm") / "model", babbler)


@pytest.fixture
def models(tuned, orm):
    return ppo.Models(model.load(tuned), model.load(orm, head="scalar"), None, None)


@pytest.fixture
def run(babbler, tmp_path):
    """Run the script on restart states. Returns the rows of metrics.jsonl."""

    def run(name="run", rows=STARTS, **changes):
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
        given = {"model": babbler, "data": tmp_path / f"{name}.jsonl", "out": tmp_path / name}
        given |= {
            "verifier": VERIFIER,
            "max_new_tokens": 8,
            "steps": 1,
            "rollout_size": 36,
            "log_samples": 99,
        }
        ppo.main(flags(**given | changes))
        return read_jsonl(tmp_path / name / "metrics.jsonl")

    return run


def roll_out(folder, starts, settings):
    policy, tokenizer = model.load(folder), coat.load_tokenizer(folder)
    starts = rae.to_starts(starts, tokenizer)
    return ppo.roll_out(decoder.from_policy(policy), tokenizer, starts, 1, settings), policy, tokenizer


# Advantages


@pytest.mark.parametrize("length", [1, 2, 17])
@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (1, 0.95), (0.9, 0.5), (0.7, 0)])
def test_gae_matches_its_definition(length, gamma, lam):
    rewards, values = torch.randn(2, length, generator=torch.Generator().manual_seed(0))
    advantages, returns = ppo.gae(rewards, values, gamma, lam)
    expected = torch.tensor(plain_gae(rewards.tolist(), values.tolist(), gamma, lam))
    torch.testing.assert_close(advantages, expected)
    torch.testing.assert_close(returns, expected + values)


@pytest.mark.parametrize("budget", [1, 10_000])
def test_advantages_are_whitened_over_the_rollout_and_returns_are_not(models, babbler, budget):
    models.reference = model.load(babbler)
    settings = dataclasses.replace(SETTINGS, gamma=0.9, lam=0.8, kl_coef=0.05, micro_tokens=budget)
    episodes, raw, returns = ragged_episodes(), [], []
    ppo.assign_advantages(episodes, models, settings)
    for e in episodes:
        kl = plain_logprobs(models.policy, e, 0.6) - plain_logprobs(models.reference, e, 0.6)
        rewards, values = (-0.05 * kl).tolist(), plain_values(models.value, e).tolist()
        rewards[-1] += e.reward
        advantages = plain_gae(rewards, values, 0.9, 0.8)
        raw += advantages
        returns += [advantage + value for advantage, value in zip(advantages, values, strict=True)]
    whitened = [(a - statistics.fmean(raw)) / statistics.pstdev(raw) for a in raw]

    assert [len(e.advantages) for e in episodes] == [len(e.response) for e in episodes]
    assert torch.cat([e.advantages for e in episodes]).tolist() == pytest.approx(whitened, abs=1e-4)
    assert torch.cat([e.returns for e in episodes]).tolist() == pytest.approx(returns, abs=1e-4)


def test_undiscounted_every_tokens_return_is_the_reward(models):
    episodes = ragged_episodes()
    ppo.assign_advantages(episodes, models, dataclasses.replace(SETTINGS, gamma=1.0, lam=1.0))
    for e in episodes:
        assert e.returns.tolist() == pytest.approx([e.reward] * len(e.response), abs=1e-5)


@pytest.mark.parametrize("values", [[0.1] * 7, [-1.0], [1234.567] * 3])
def test_whitening_equal_values_gives_zeros(values):
    assert ppo.whiten(torch.tensor(values)).tolist() == [0.0] * len(values)


def test_a_group_advantage_compares_responses_to_one_start_state(models):
    models.value, episodes = None, ragged_episodes()
    for e, total in zip(episodes, [0, -1, -1, 0.5, 0.5, 0.5], strict=True):
        e.reward_parts = {"rule": total}
    ppo.assign_advantages(episodes, models, dataclasses.replace(SETTINGS, advantage="group", samples=3))
    for e, expected in zip(episodes, [2**0.5, -(0.5**0.5), -(0.5**0.5), 0, 0, 0], strict=True):
        assert e.advantages.tolist() == pytest.approx([expected] * len(e.response))


def test_a_value_does_not_see_the_token_that_it_belongs_to(models):
    first, second = ragged_episodes()[1], ragged_episodes()[1]
    second.response[3] += 1
    ppo.assign_advantages([first, second], models, SETTINGS)
    assert len(first.values) == len(first.old_logprobs) == len(first.response) > 5
    same_values = torch.isclose(first.values, second.values, atol=1e-6).tolist()
    same_logprobs = torch.isclose(first.old_logprobs, second.old_logprobs, atol=1e-6).tolist()
    assert same_values[:5] == [True, True, True, True, False]
    assert same_logprobs[:4] == [True, True, True, False]


def test_nan_in_padded_positions_changes_nothing(models, monkeypatch):
    clean, poisoned = ragged_episodes(), ragged_episodes()
    ppo.assign_advantages(clean, models, SETTINGS)
    unused = max(set(range(200)) - {token for e in clean for token in e.prompt + e.response})
    assert len({len(e) for e in clean}) > 1
    monkeypatch.setattr(
        batches,
        "pad",
        lambda rows, _: torch.tensor([row + [unused] * (max(map(len, rows)) - len(row)) for row in rows]),
    )
    for net in (models.policy, models.value):
        net.model.embed_tokens.register_forward_hook(
            lambda _, ids, states: states.masked_fill((ids[0] == unused)[..., None], math.nan)
        )
    ppo.assign_advantages(poisoned, models, SETTINGS)
    for name in ("old_logprobs", "values", "advantages", "returns"):
        assert [getattr(e, name).tolist() for e in poisoned] == [getattr(e, name).tolist() for e in clean]


# Losses


def test_both_losses_match_their_definitions_token_by_token():
    new, old, target = 0.4 * torch.randn(3, 200, generator=torch.Generator().manual_seed(0))
    for loss, plain in ((ppo.policy_loss, plain_policy_loss), (ppo.value_loss, plain_value_loss)):
        expected = torch.stack([plain(*token, 0.2) for token in zip(new, old, target, strict=True)])
        torch.testing.assert_close(loss(new, old, target, 0.2), expected)


@pytest.mark.parametrize("budget", BUDGETS)
def test_the_policy_gradient_and_its_metrics_match_an_unbatched_loop(models, budget):
    episodes, policy, losses, ratios, entropies = stale_episodes(models), models.policy, [], [], []
    for e in episodes:
        for token in zip(plain_logprobs(policy, e, 0.6), e.old_logprobs, e.advantages, strict=True):
            losses.append(plain_policy_loss(*token, 0.2))
            ratios.append((token[0] - token[1]).exp().item())
        entropies += (
            torch.distributions.Categorical(logits=plain_distributions(policy, e, 0.6)).entropy().tolist()
        )
    loss = torch.stack(losses).mean()
    loss.backward()
    gradients = take_gradients(policy)

    log = ppo.policy_backward(policy, episodes, dataclasses.replace(SETTINGS, micro_tokens=budget))
    assert_same_gradients(take_gradients(policy), gradients)
    assert 0.2 < log["clip_fraction"] < 0.8
    expected = {
        "policy_loss": loss.item(),
        "entropy": statistics.fmean(entropies),
        "approx_kl": statistics.fmean(ratio - 1 - math.log(ratio) for ratio in ratios),
        "clip_fraction": statistics.fmean(abs(ratio - 1) > 0.2 for ratio in ratios),
        "logprob_gap": statistics.fmean(abs(old + 1) for e in episodes for old in e.old_logprobs.tolist()),
    }
    assert log == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("budget", BUDGETS)
def test_the_value_gradient_matches_an_unbatched_loop(models, budget):
    episodes, value = stale_episodes(models), models.value
    tokens = [
        token for e in episodes for token in zip(plain_values(value, e), e.values, e.returns, strict=True)
    ]
    loss = torch.stack([plain_value_loss(*token, 0.1) for token in tokens]).mean()
    loss.backward()
    gradients = take_gradients(value)

    settings = dataclasses.replace(SETTINGS, micro_tokens=budget, value_clip=0.1)
    assert ppo.value_backward(value, episodes, settings) == pytest.approx(
        {"value_loss": loss.item()}, rel=1e-5
    )
    assert_same_gradients(take_gradients(value), gradients)


@pytest.mark.parametrize("kl_coef", [0.001, 0.01, 0.1])
def test_with_equal_rewards_grpos_gradient_is_that_of_its_papers_kl_term(models, babbler, kl_coef):
    settings = dataclasses.replace(SETTINGS, advantage="group", samples=3, kl_coef=kl_coef, micro_tokens=40)
    models.value, models.reference, episodes = None, model.load(babbler, frozen=True), ragged_episodes()
    ratios = torch.cat(
        [plain_logprobs(models.reference, e, 0.6) - plain_logprobs(models.policy, e, 0.6) for e in episodes]
    ).exp()
    (ratios - ratios.log() - 1).mean().backward()  # DeepSeekMath, equation 4
    expected = torch.cat([p.grad.flatten() for p in models.policy.parameters()])
    models.policy.zero_grad()
    for e in episodes:
        e.reward_parts = {"rule": -1.0}
    ppo.assign_advantages(episodes, models, settings)
    ppo.policy_backward(models.policy, episodes, settings)
    found = torch.cat([p.grad.flatten() for p in models.policy.parameters()])
    assert (found / kl_coef - expected).norm() < 1e-3 * expected.norm()


# Rollouts


def test_before_any_update_sampler_trainer_and_reference_agree(tuned, models):
    settings = dataclasses.replace(SETTINGS, samples=2, kl_coef=0.1)
    episodes, policy, _ = roll_out(tuned, [Problem("a", "1"), Problem("longer", "1")], settings)
    models.reference = model.load(tuned, frozen=True)
    ppo.assign_advantages(episodes, models, settings)
    for e in episodes:
        torch.testing.assert_close(e.sampler_logprobs, plain_logprobs(policy, e, 0.6), rtol=0, atol=1e-4)
        torch.testing.assert_close(e.old_logprobs, e.sampler_logprobs, rtol=0, atol=1e-4)
        assert e.kl.abs().max() < 1e-6
    log = ppo.policy_backward(policy, episodes, settings)
    assert log["clip_fraction"] == 0 and log["approx_kl"] < 1e-8


def test_sampled_ids_reach_the_loss_although_their_text_encodes_otherwise(tuned, models, monkeypatch):
    episodes, policy, tokenizer = roll_out(tuned, [Problem("a", "1")] * 4, SETTINGS)
    odd = next(e for e in episodes if not e.graded.finished and "\ufffd" in e.graded.text)
    assert odd.response == odd.graded.ids != tokenizer.encode_response(odd.graded.text)
    ppo.assign_advantages([odd], models, SETTINGS)
    targets, real = [], model.token_logprobs
    monkeypatch.setattr(model, "token_logprobs", lambda *given: targets.append(given[2]) or real(*given))
    ppo.policy_backward(policy, [odd], SETTINGS)
    assert targets and all(some.tolist() == odd.graded.ids for some in targets)


def test_a_cut_rollout_is_wrong_and_gets_an_end_token_only_for_the_orm(babbler, orm):
    settings = dataclasses.replace(SETTINGS, max_new_tokens=3, samples=32)
    episodes, _, tokenizer = roll_out(babbler, [Problem("x", "a")], settings)
    scorer, sampled = model.load(orm, head="scalar"), [list(e.response) for e in episodes]
    ppo.assign_rewards(episodes, scorer, tokenizer.eos_id, settings)

    assert [e.response for e in episodes] == sampled
    kinds = {(e.graded.finished, e.graded.text.startswith("a")) for e in episodes}
    assert kinds == {(True, True), (True, False), (False, True), (False, False)}
    for e in episodes:
        assert (tokenizer.eos_id in e.response) == e.graded.finished
        assert e.reward_parts["rule"] == (0 if e.graded.finished and e.graded.text.startswith("a") else -1)
        ended = Example(e.prompt, e.response + [tokenizer.eos_id] * (not e.graded.finished))
        assert e.reward_parts["orm"] == pytest.approx(
            plain_scalars(scorer, ended)[-1].sigmoid().item(), abs=1e-5
        )


def test_a_restart_prefix_is_not_trained_on_and_its_box_is_not_graded(babbler):
    prefix, settings = (
        "\\boxed{7}<|reflect|>",
        dataclasses.replace(SETTINGS, verifier="", samples=8, kl_coef=0.1),
    )
    start = Problem("x", "7", extra={"prefix": prefix, "reflect_status": 1})
    episodes, policy, tokenizer = roll_out(babbler, [start], settings)
    ppo.assign_rewards(episodes, None, tokenizer.eos_id, settings)
    ppo.assign_advantages(episodes, ppo.Models(policy, None, None, policy), settings)

    assert reward.is_correct(prefix, "7") and any(e.graded.finished for e in episodes)
    for e in episodes:
        assert tokenizer.decode(e.prompt) == "x=" + prefix and e.prompt[-1] == tokenizer.actions[coat.REFLECT]
        assert len(e.kl) == len(e.old_logprobs) == len(e.advantages) == len(e.response) == e.graded.tokens
        assert e.reward_parts == {"rule": -1, "orm": 0, "bonus": -0.5}


def test_explained_variance_matches_its_definition(tuned):
    (episode,) = ragged_episodes(count=1)
    episode.returns, episode.values = torch.tensor([0.0, 4.0]), torch.tensor([6.0, 8.0])
    row = rollout.describe([episode], coat.load_tokenizer(tuned), False)
    assert (row["explained_variance"], row["value_error"]) == (0.75, 5)
    episode.returns = torch.tensor([-1.0, -1.0000001])  # equal but for rounding
    assert rollout.describe([episode], coat.load_tokenizer(tuned), False)["explained_variance"] == 0


# The script


def assert_learns(run, advantage):
    how = {"rollout_size": 64} if advantage == "gae" else {"rollout_size": 16, "samples": 4}
    log = run(rows=PROBLEMS, advantage=advantage, steps=10, minibatch_size=32, lr=2e-3, value_lr=2e-3, **how)
    before, after = log[0]["reward"], statistics.fmean(row["reward"] for row in log[-3:])
    assert after > before + 0.25, "the reward did not rise"


@pytest.mark.parametrize("advantage", ["gae", "group"])
def test_ppo_raises_the_reward(run, advantage):
    assert_learns(run, advantage)


@pytest.mark.parametrize("advantage", ["gae", "group"])
def test_the_same_check_fails_when_the_advantage_has_the_wrong_sign(run, advantage, monkeypatch):
    real = ppo.whiten
    monkeypatch.setattr(ppo, "whiten", lambda values: -real(values))
    with pytest.raises(AssertionError, match="the reward did not rise"):
        assert_learns(run, advantage)


def test_every_metric_is_logged_and_agrees_with_the_samples(run, orm, tmp_path):
    write_jsonl(tmp_path / "held.jsonl", PROBLEMS)
    log = run(orm=orm, steps=3, minibatch_size=12, eval_data=tmp_path / "held.jsonl", eval_every=2)
    names = """step grad_norm value_grad_norm policy_loss value_loss lr entropy approx_kl clip_fraction kl
        explained_variance logprob_gap peak_memory_gb
        seconds_rollout seconds_reward seconds_advantage seconds_update""".split()  # noqa: SIM905
    assert [row["step"] for row in log] == [1, 2, 3]
    assert ["val_accuracy" in row for row in log] == [False, True, True]
    for row in log:
        assert all(math.isfinite(row[name]) for name in names) and row["logprob_gap"] < 1e-4
        samples = [s for s in read_jsonl(tmp_path / "run" / "samples.jsonl") if s["step"] == row["step"]]
        columns = {
            "accuracy": [s["correct"] for s in samples],
            "reward": [s["reward"] for s in samples],
            "mean_tokens": [s["tokens"] for s in samples],
            "cut_off": [not s["finished"] for s in samples],
        }
        for part in ("rule", "orm", "bonus"):
            columns[f"reward_{part}"] = [s["reward_parts"][part] for s in samples]
        for action in ("continue", "reflect", "explore"):
            columns[f"actions_{action}"] = [s["response"].count(f"<|{action}|>") for s in samples]
        for status, kind in ((0, "plain"), (1, "from_right"), (-1, "from_wrong")):
            columns[f"accuracy_{kind}"] = [s["correct"] for s in samples if s["reflect_status"] == status]
            assert row[f"count_{kind}"] == 12
        expected = {name: statistics.fmean(column) for name, column in columns.items()}
        assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_the_value_model_is_saved_as_a_reward_model(run, orm, tmp_path):
    run(orm=orm, value_lr=1e-3)
    value, start = model.load(tmp_path / "run" / "value", head="scalar"), weights(orm)["score.weight"]
    assert (value.mean, value.std) == (0.25, 2.0)
    assert (value.score.weight - start).abs().max().item() == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize(("flag", "part"), [("orm_weight", "orm"), ("bonus", "bonus")])
def test_dropping_a_reward_term_changes_only_that_term(run, orm, tmp_path, flag, part):
    run("full", orm=orm)
    run("ablated", orm=orm, **{flag: 0})
    full, ablated = (read_jsonl(tmp_path / name / "samples.jsonl") for name in ("full", "ablated"))
    assert any(s["reward_parts"][part] for s in full) and all(any(s["values"]) for s in full)
    for before, after in zip(full, ablated, strict=True):
        assert after["reward_parts"] == before["reward_parts"] | {part: 0}
        assert (after["response"], after["values"]) == (before["response"], before["values"])


def test_dropping_restart_states_keeps_the_number_of_steps(run):
    full, ablated = (run(str(on), restarts=on, steps=0, rollout_size=3) for on in (True, False))
    assert [row["lr"] for row in ablated] == [row["lr"] for row in full] and len(full) == 3
    assert [sum(row["count_plain"] for row in log) for log in (full, ablated)] == [3, 9]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"value"}),
        ({"kl_coef": 0.1}, {"value", "reference"}),
        ({"orm": True}, {"value", "orm"}),
        ({"orm": True, "orm_weight": 0}, {"value"}),
        ({"advantage": "group"}, set()),
    ],
)
def test_only_the_models_in_use_are_loaded(babbler, orm, changes, expected):
    settings = ppo.Settings(
        model=str(babbler), samples=2, **changes | {"orm": str(orm) if "orm" in changes else ""}
    )
    loaded = ppo.load_models(coat.load_tokenizer(babbler), model.CPU, torch.float32, settings)
    assert {name for name, net in vars(loaded).items() if isinstance(net, model.Transformer)} == {
        "policy",
        *expected,
    }


def test_without_an_orm_the_value_model_starts_from_the_policy(tuned):
    settings = ppo.Settings(model=str(tuned))
    loaded = ppo.load_models(coat.load_tokenizer(tuned), model.CPU, torch.float32, settings)
    torch.testing.assert_close(loaded.value.model.state_dict(), loaded.policy.model.state_dict())
    assert loaded.value.model.norm.weight.data_ptr() != loaded.policy.model.norm.weight.data_ptr()


def test_an_overlong_start_state_is_dropped_not_cut(run, capsys):
    (row,) = run(rows=[PROBLEMS[0], STARTS[1] | {"prefix": "ab" * 30 + "<|reflect|>"}], max_prompt_tokens=20)
    assert (row["count_plain"], row["count_from_right"]) == (36, 0)
    assert "dropped 1 of 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "changes", "words"),
    [
        (STARTS, {"advantage": "group"}, "--samples"),
        (STARTS, {"advantage": "group", "samples": 2, "value_model": "any"}, "no value model"),
        (STARTS, {"top_p": 0.9}, "--top-p"),
        (STARTS, {"temperature": 0}, "--temperature"),
        (STARTS[1:3], {"restarts": False}, "no plain problems"),
        ([STARTS[1] | {"reflect_status": 2}], {}, "line 1: reflect_status"),
        ([STARTS[0], STARTS[1] | {"prefix": ""}], {}, "line 2: its reflect_status earns a bonus"),
    ],
)
def test_what_ppo_cannot_train_on_is_refused(tuned, tmp_path, capsys, rows, changes, words):
    write_jsonl(tmp_path / "data.jsonl", rows)
    assert words in refusal(
        ppo, capsys, model=tuned, data=tmp_path / "data.jsonl", out=tmp_path / "o", **changes
    )


def test_a_value_model_may_start_apart_from_the_orm(run, babbler, orm, tmp_path):
    other = model.load(orm, head="scalar")
    other.score.weight.data *= -1
    model.save(other, coat.load_tokenizer(orm), tmp_path / "other")
    starts = {"same": {}, "apart": {"value_model": tmp_path / "other"}, "policy": {"value_model": babbler}}
    for name, changes in starts.items():
        run(name, orm=orm, **changes)
    same, apart, policy = (read_jsonl(tmp_path / name / "samples.jsonl")[0] for name in starts)
    assert same["reward_parts"] == apart["reward_parts"] == policy["reward_parts"]
    assert apart["values"] == pytest.approx([-v - 0.25 for v in same["values"]], abs=2e-3)  # mean .25, std 2
    assert not any(policy["values"])


def test_each_data_file_gets_its_own_accuracy(run, tmp_path):
    files = [
        write_jsonl(tmp_path / f"{name}.jsonl", [{"problem": name, "answer": answer}])
        for name, answer in (("x", "a"), ("xx", "never"))
    ]
    (row,) = run(data=files, eval_data=files)
    assert row["accuracy/x"] == 2 * row["accuracy"] > 0 == row["accuracy/xx"] == row["val_accuracy/xx"]
    assert row["val_accuracy/x"] == 2 * row["val_accuracy"]
    assert not [name for name in run("one")[0] if "/" in name]


GROUPS = {"advantage": "group", "samples": 4, "rollout_size": 9}


@pytest.mark.parametrize(
    ("rows", "changes", "words"),
    [
        (PROBLEMS, {"max_new_tokens": 1}, "every response was cut off"),
        ([{"problem": "x", "answer": "never"}], GROUPS, "equal rewards"),
        (STARTS, GROUPS, "--bonus does nothing"),
        (STARTS, GROUPS | {"bonus": 0}, ""),
        (PROBLEMS, GROUPS, ""),
        (STARTS, {}, ""),
    ],
)
def test_the_terminal_says_when_a_setting_or_a_whole_step_teaches_nothing(run, capsys, rows, changes, words):
    run(rows=rows, **changes)
    warnings = [line for line in capsys.readouterr().err.splitlines() if "nothing" in line]
    assert [words in line for line in warnings] == ([True] if words else [])


def test_in_a_group_without_an_orm_the_bonus_indeed_changes_no_advantage(run, tmp_path):
    for bonus in (0, 0.5):
        run(str(bonus), bonus=bonus, **GROUPS)
    without, given = (read_jsonl(tmp_path / name / "samples.jsonl") for name in ("0", "0.5"))
    assert any(s["reward_parts"]["bonus"] for s in given) and any(any(s["advantages"]) for s in given)
    assert [s["advantages"] for s in given] == [s["advantages"] for s in without]


def test_an_edit_of_the_model_that_the_sampler_lacks_stops_the_run(babbler, tmp_path, monkeypatch, capsys):
    given = {"model": babbler, "data": write_jsonl(tmp_path / "starts.jsonl", STARTS), "verifier": VERIFIER}
    given |= {"max_new_tokens": 8, "steps": 1, "rollout_size": 9}
    monkeypatch.setattr(model.MLP, "forward", lambda self, x: 0 * self.down_proj(self.up_proj(x)))
    hopeless = GROUPS | {"data": write_jsonl(tmp_path / "never.jsonl", [{"problem": "x", "answer": "never"}])}
    for name, changes in (("gae", {}), ("all skipped", hopeless)):
        assert "decoder.py edited?" in refusal(ppo, capsys, **given | changes, out=tmp_path / name)
        assert not list((tmp_path / name).glob("checkpoint/*")) and not (tmp_path / name / "model").exists()


@pytest.mark.parametrize(("minibatch_size", "kl_coef"), [(2, 0.0), (99, 0.0), (5, 0.1)])
def test_skipping_groups_with_equal_rewards_changes_no_update(
    run, tmp_path, monkeypatch, minibatch_size, kl_coef
):
    """Minibatches of 2 are often skipped whole, and Adam must step for those too."""
    rows, read, real = [*PROBLEMS[:1], {"problem": "xx", "answer": "never"}], [], ppo.assign_group_advantages
    how = {"advantage": "group", "samples": 8, "rollout_size": 2, "steps": 2, "lr": 1e-3, "kl_coef": kl_coef}
    collate = batches.collate
    monkeypatch.setattr(batches, "collate", lambda *given: read.append(len(given[1])) or collate(*given))

    def unskipped(episodes, settings):
        real(episodes, settings)
        for episode in episodes:
            episode.skipped = False

    fast, fewer = run("fast", rows, minibatch_size=minibatch_size, **how), sum(read)
    monkeypatch.setattr(ppo, "assign_group_advantages", unskipped)
    plain = run("plain", rows, minibatch_size=minibatch_size, **how)
    share = 0 if kl_coef else 0.5
    assert [row["skipped"] for row in fast] == [share] * 2 and fewer == (1 - share) * (sum(read) - fewer)
    for name in ("grad_norm", "policy_loss", "reward"):
        assert [row[name] for row in fast] == pytest.approx([row[name] for row in plain], abs=1e-4)
    got, expected = (weights(tmp_path / name / "model") for name in ("fast", "plain"))
    assert max((got[key] - expected[key]).abs().mean() for key in expected) < 1e-5


def test_a_stop_string_ends_rollouts_and_validation_and_the_orm_reads_it(run, orm, tmp_path):
    held = write_jsonl(tmp_path / "held.jsonl", [{"problem": "x", "answer": "a"}])
    (row,) = run(rows=PROBLEMS, stop=["a", "b"], orm=orm, eval_data=held)
    assert (row["mean_tokens"], row["val_mean_tokens"], row["cut_off"]) == (1, 1, 0)
    scorer, tokenizer = model.load(orm, head="scalar"), coat.load_tokenizer(orm)
    for s in read_jsonl(tmp_path / "run" / "samples.jsonl")[:4]:
        ids = [*tokenizer.plain(s["response"]), tokenizer.eos_id]
        score = plain_scalars(scorer, Example(tokenizer.encode_prompt(s["problem"]), ids))[-1]
        assert s["reward_parts"]["orm"] == pytest.approx(score.sigmoid().item(), abs=1e-5)


def test_the_checks_are_counted_on_responses_to_plain_problems():
    right, wrong, retry = "\\boxed{1}", "\\boxed{2}", "<|reflect|>No.<|explore|>Again.<|continue|>"
    texts = [
        f"{wrong}{retry}{right}<|reflect|>Yes.",
        f"{right}{retry}{wrong}",
        right,
        f"{wrong}{retry}{right}",
    ]
    episodes = ragged_episodes(4)
    for episode, text in zip(episodes, texts, strict=True):
        episode.graded = Response(Problem("q", "1"), text, True, reward.is_correct(text, "1"))
    episodes[3].reflect_status = -1
    counts = {"wrong_rejected": 1, "wrong_kept": 0, "right_rejected": 1, "right_kept": 1}
    expected = {f"checks_{kind}": count for kind, count in counts.items()} | {"first_attempt_accuracy": 2 / 3}
    assert rollout.checks(episodes, "") == pytest.approx(expected)
    assert rollout.checks(episodes[3:], "") == {}


def test_an_orm_with_another_prompt_is_refused_unless_its_term_is_dropped(run, tuned, tmp_path, capsys):
    other = write_orm(tmp_path / "other", tuned)
    with pytest.raises(SystemExit, match="2"):
        run(orm=other)
    assert "another prompt" in capsys.readouterr().err and not (tmp_path / "run").exists()
    assert run(orm=other, orm_weight=0)[0]["reward_orm"] == 0


@pytest.mark.parametrize(
    ("script", "name", "rates"),
    [
        (sft, "lr", (2e-5, 2e-4)),
        (reward, "lr", (2e-6, 2e-5)),
        (ppo, "lr", (2e-7, 2e-6)),
        (ppo, "value_lr", (5e-6, 2e-5)),
    ],
)
def test_lora_has_its_own_default_rate_and_a_given_or_stored_one_stays(tmp_path, script, name, rates):
    def rate(**given):
        return getattr(parse(script.Settings, "any", flags(**given)), name)

    assert (rate(), rate(lora_rank=4), rate(lora_rank=4, **{name: rates[0]})) == (*rates, rates[0])
    (tmp_path / "settings.json").write_text(json.dumps({name: rates[0], "lora_rank": 4}))  # an older run's
    assert rate(lora_rank=4, out=tmp_path) == rates[0]

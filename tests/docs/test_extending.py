"""The diffs of docs/extending.md: each is applied to a copy, run, and held to its definition."""

import dataclasses
import importlib.util
import re
import shutil
import subprocess
import sys

import pytest
import torch
from torch.distributions import Categorical

import coat
import model
from ppo import assign_gae_advantages
from tests.fixtures.episodes import (
    SETTINGS,
    STARTS,
    VERIFIER,
    plain_policy_loss,
    ragged_episodes,
    write_babbler,
)
from tests.fixtures.helpers import (
    assert_same_gradients,
    flags,
    plain_distributions,
    plain_logprobs,
    take_gradients,
    with_diff,
)
from tests.fixtures.oracles import write_with_transformers
from tests.fixtures.tiny import ROOT, read_jsonl, write_jsonl

PAGE = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
GROUPS = {"advantage": "group", "samples": 3}


def diffs_of(title):
    """Each file that a section edits, with each of its diffs."""
    section = re.search(rf"^#+ {title}\n(.*?)^#", PAGE, re.S | re.M)[1]
    edits = re.findall(r"Edit `([\w/]+\.py)`:((?:\s*```diff\n.*?```)+)", section, re.S)
    assert edits
    return [(name, diff) for name, diffs in edits for diff in re.findall(r"```diff\n(.*?)```", diffs, re.S)]


@pytest.fixture(scope="module")
def babbler(base, tmp_path_factory):
    return write_babbler(tmp_path_factory.mktemp("babbler"), base)


@pytest.fixture
def edited(babbler, tmp_path, monkeypatch):
    """Apply a section's diffs, and run ppo.py. Returns that module, and the rollouts that it logged."""

    def edited(title, **changes):
        sources = {name: (ROOT / f"{name}.py").read_text(encoding="utf-8") for name in ("rollout", "ppo")}
        for file, diff in diffs_of(title):
            sources[file.removesuffix(".py")] = with_diff(sources[file.removesuffix(".py")], diff)
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source, encoding="utf-8")
            spec = importlib.util.spec_from_file_location(name, tmp_path / f"{name}.py")
            monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
            spec.loader.exec_module(module)
        given = {
            "model": babbler,
            "data": write_jsonl(tmp_path / "starts.jsonl", STARTS),
            "verifier": VERIFIER,
        }
        given |= {"max_new_tokens": 8, "steps": 1, "rollout_size": 9, "minibatch_size": 9, "log_samples": 99}
        module.main(flags(**given | changes, out=tmp_path / "run"))
        return module, read_jsonl(tmp_path / "run" / "samples.jsonl")

    return edited


def moved_episodes(ppo, policy):
    """Two groups, with their advantages, from which the policy has since moved."""
    episodes, settings = ragged_episodes(), dataclasses.replace(SETTINGS, micro_tokens=40, **GROUPS)
    ppo.assign_advantages(episodes, ppo.Models(policy, None, None, None), settings)
    for episode, shift in zip(episodes, [0.1, 0.0, -0.4, 0.4, 0.1, -0.1], strict=True):
        old = plain_logprobs(policy, episode, 0.6).detach()
        episode.old_logprobs = old + shift + 0.2 * torch.arange(len(episode.response)).cos()
    return episodes, settings


def assert_has_loss(ppo, policy, episodes, settings, loss):
    loss.backward()
    expected = take_gradients(policy)
    assert ppo.policy_backward(policy, episodes, settings)["policy_loss"] == pytest.approx(
        loss.item(), abs=1e-5
    )
    assert_same_gradients(take_gradients(policy), expected)


def test_the_entropy_bonus_has_a_gradient(edited, tuned):
    (ppo, _), policy = edited("An entropy bonus", **GROUPS), model.load(tuned)
    episodes, settings = moved_episodes(ppo, policy)
    for episode in episodes:
        episode.reward_parts = {"rule": -1.0}
    ppo.assign_group_advantages(episodes, settings)
    rows = torch.cat([plain_distributions(policy, e, 0.6) for e in episodes])
    assert_has_loss(ppo, policy, episodes, settings, -0.01 * Categorical(logits=rows).entropy().mean())


def test_decoupled_gae_changes_the_values_targets_and_not_the_advantages(edited, tuned):
    (decoupled, _), value = edited("Decoupled GAE"), model.load(tuned, head="scalar", new_head=True)
    torch.nn.init.normal_(value.score.weight, generator=torch.Generator().manual_seed(0))
    ours, theirs = ragged_episodes(), ragged_episodes()
    decoupled.assign_gae_advantages(ours, value, SETTINGS)
    assign_gae_advantages(theirs, value, SETTINGS)
    for episode, coupled in zip(ours, theirs, strict=True):
        total = episode.reward * SETTINGS.gamma ** torch.arange(len(episode.response)).flip(0)
        assert episode.returns.tolist() == pytest.approx(total.tolist(), abs=1e-5)
        assert torch.equal(episode.advantages, coupled.advantages)
    assert not torch.allclose(ours[1].returns, theirs[1].returns, atol=0.01)


OLMO = """
import sys, torch, decoder, model, sample
ids, found = torch.arange(40).view(2, 20), {}
for folder in sys.argv[1:]:
    net, greedy = model.load(folder), sample.Sampling(temperature=0.0, max_new_tokens=24)
    ((row,),) = sample.generate(decoder.from_policy(net), [ids[0].tolist()], [(0,)], [], greedy)
    found[folder] = (net.logits(ids).detach(), row.ids)
torch.save(found, "found.pt")
"""


def test_the_new_family_equals_transformers_and_llama_still_does(tmp_path):
    shutil.copytree(ROOT / "support", tmp_path / "support")
    for path in ROOT.glob("*.py"):
        shutil.copy(path, tmp_path)
    for name, diff in diffs_of("A model family"):
        (tmp_path / name).write_text(with_diff((tmp_path / name).read_text("utf-8"), diff), "utf-8")
    theirs = {
        name: write_with_transformers(tmp_path / name, name, eos_token_id=None) for name in ("olmo2", "llama")
    }
    subprocess.run([sys.executable, "-c", OLMO, *theirs], cwd=tmp_path, check=True)
    ids = torch.arange(40).view(2, 20)
    for name, (logits, greedy) in torch.load(tmp_path / "found.pt").items():
        torch.testing.assert_close(logits, theirs[name](ids).logits, atol=1e-3, rtol=0)
        written = theirs[name].generate(ids[:1], attention_mask=ids[:1] >= 0, max_new_tokens=24)
        assert greedy == written[0, 20:].tolist()


def test_clip_higher_widens_only_the_upper_bound(edited):
    ppo, _ = edited("Clip-higher", **GROUPS)
    ratios, advantages = torch.tensor([1.25, 2.0, 0.5]), torch.tensor([1.0, 1.0, -1.0])
    losses = ppo.policy_loss(ratios.log(), torch.zeros(3), advantages, 0.2)
    assert losses.tolist() == pytest.approx([-1.25, -1.28, 0.8])


def test_dr_grpo_divides_by_neither_spread_nor_length(edited, tuned):
    (ppo, _), policy = edited("Dr. GRPO", **GROUPS), model.load(tuned)
    episodes, settings = moved_episodes(ppo, policy)
    losses = [
        plain_policy_loss(logprob, old, advantage, 0.2)
        for e, advantage in zip(episodes, [-0.5, 0, 0.5] * 2, strict=True)  # rewards rise by 0.5
        for logprob, old in zip(plain_logprobs(policy, e, 0.6), e.old_logprobs, strict=True)
    ]
    assert_has_loss(ppo, policy, episodes, settings, sum(losses) / (6 * settings.max_new_tokens))


def test_gspo_clips_one_ratio_for_each_response(edited, tuned):
    (ppo, _), policy = edited("GSPO", **GROUPS), model.load(tuned)
    episodes, settings = moved_episodes(ppo, policy)
    losses = [
        plain_policy_loss(plain_logprobs(policy, e, 0.6).mean(), e.old_logprobs.mean(), e.advantages[0], 0.2)
        for e in episodes
    ]
    assert_has_loss(ppo, policy, episodes, settings, sum(losses) / 6)


def test_a_steps_reward_reaches_the_tokens_up_to_its_end(edited):
    _, samples = edited("A reward for each step", lam=1, rollout_size=36)
    returns = []  # the values start at 0, so these are the advantages before whitening
    for row in samples:
        opens = [at for at, piece in enumerate(row["pieces"]) if re.fullmatch(r"<\|(con|ref|exp).*", piece)]
        ends = zip(opens, [*opens[1:], row["tokens"]], strict=False)
        charged = [end for at, end in ends if row["pieces"][at] == "<|reflect|>"]
        returns += [row["reward"] - 0.05 * sum(end > t for end in charged) for t in range(row["tokens"])]
    assert any("<|reflect|>" in row["response"] for row in samples)
    expected = (torch.tensor(returns) - torch.tensor(returns).mean()) / torch.tensor(returns).std(
        correction=0
    )
    assert [a for row in samples for a in row["advantages"]] == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.mark.parametrize("layout", ["ours", "released"])
def test_refreshed_states_are_cut_from_the_policys_last_answers(edited, tmp_path, layout):
    queries = [
        {"query": coat.PAPER_PROMPT.replace("{problem}", s["problem"]) + s["prefix"], "answer": "a"}
        | {"reflect_status": s["reflect_status"]}
        for s in STARTS
    ]
    data = write_jsonl(tmp_path / "data.jsonl", STARTS if layout == "ours" else queries)
    _, samples = edited("Restart states refreshed online", steps=2, data=data)
    for s in samples:
        s["problem"] = re.search(r"\bx+\b", s["problem"])[0]
    answers = [s for s in samples if s["step"] == 1 and s["reflect_status"] == 0 and s["finished"]]
    later = {(s["problem"], s["reflect_status"]): s["prefix"] for s in samples if s["step"] == 2}
    cut = [(later[s["problem"], 1 if s["correct"] else -1], s["response"]) for s in answers]
    assert all(answer.startswith(prefix.removesuffix("<|reflect|>")) for prefix, answer in cut)
    assert {prefix for prefix, _ in cut} - {start["prefix"] for start in STARTS}

"""The method on one page shares no code with the scripts, so each is an oracle for the other."""

import ast
import copy
import inspect
import random
import re
import sys
from dataclasses import replace

import pytest
import torch

import model
import ppo
import rae
import reward
from examples import one_file
from examples.one_file import BOX, END, REFLECT, TOKEN_ID
from rollout import Episode
from support.data.problems import Problem
from support.data.responses import Response, checker
from support.models.architecture import read_architecture
from tests.fixtures.helpers import take_gradients

SETTINGS = ppo.Settings(minibatch_size=9, micro_tokens=120)  # the paper's, in several micro-batches
FIRST, SIZE = 3, SETTINGS.minibatch_size  # the minibatch is only a part of the rollout
STATUS = {"problem": rae.PLAIN, "D+": rae.FROM_RIGHT, "D-": rae.FROM_WRONG}
LLAMA = {
    "model_type": "llama",
    "vocab_size": len(TOKEN_ID),
    "hidden_size": one_file.WIDTH,
    "intermediate_size": 2 * one_file.WIDTH,
    "num_hidden_layers": one_file.LAYERS,
    "num_attention_heads": one_file.HEADS,
    "max_position_embeddings": 256,
}
LAYER_NAMES = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
PROBLEM = one_file.make_problem(5, 3, 2, 1)
CHECK = "4 +3 =7 *2 =14 -1 =13 vs =15 low <|explore|> bigger <|continue|>"
EPISODES = [
    one_file.Episode(PROBLEM.prompt + prefix, PROBLEM.answer, source, response.split())
    for response in (
        f"{BOX[5]} {END}",
        f"{CHECK} {BOX[4]} {END}",
        f"{BOX[4]} {REFLECT} {CHECK} {BOX[5]} {END}",  # the last box counts
        f"{BOX[5]} {REFLECT} {CHECK} {BOX[6]} {END}",
        f"{CHECK} {BOX[5]} {REFLECT} 5 +3",  # cut off
        END,  # a box in the prompt does not count
    )
    for source, prefix in (("problem", []), ("D+", [BOX[5], REFLECT]), ("D-", [BOX[4], REFLECT]))
]


def renamed(tensors):
    """The page's weights, or their gradients, under the names that model.py gives them."""
    names = {"embedding": ["model.embed_tokens"], "norm": ["model.norm"]}
    names["head"] = ["score" if len(tensors["head.weight"]) == 1 else "lm_head"]
    for layer in range(one_file.LAYERS):
        for name, parts in LAYER_NAMES.items():
            names[f"blocks.{layer}.{name}"] = [f"model.layers.{layer}.{part}" for part in parts]
    return {
        f"{part}.weight": tensor
        for name, parts in names.items()
        for part, tensor in zip(parts, tensors[f"{name}.weight"].chunk(len(parts)), strict=True)
    }


def converted(net):
    head = "scalar" if net.head.out_features == 1 else "language"
    result = model.Transformer(read_architecture(LLAMA, "the page"), head)
    result.load_state_dict(renamed(net.state_dict()))
    result.mean, result.std = net.mean, net.std
    return result


def graded(episode):
    finished, text = END in episode.response, " ".join(token for token in episode.response if token != END)
    response = Response(Problem("x?", str(episode.answer)), text, finished, False).graded(checker())
    prompt, ids = one_file.encode(episode.prompt).tolist(), one_file.encode(episode.response).tolist()
    return Episode(prompt, ids, response, STATUS[episode.source], torch.zeros(len(ids)))


def moved(net, distance):
    net = copy.deepcopy(net)
    for weight in net.parameters():
        weight.data += distance * torch.randn_like(weight)
    return net


@pytest.fixture(scope="module")
def nets():
    """The three models at the time of the rollout, then the policy and value model some updates later."""
    torch.manual_seed(0)
    policy, orm = one_file.Transformer(), one_file.Transformer()
    orm.head, orm.mean, orm.std = torch.nn.Linear(one_file.WIDTH, 1, bias=False), 0.25, 0.5
    value = moved(orm, 0.05)
    return policy, value, orm, moved(policy, 0.01), moved(value, 0.01)


@pytest.fixture(autouse=True)
def the_papers_temperature(monkeypatch):
    monkeypatch.setattr(one_file, "TEMPERATURE", 0.6)  # at 1, forgetting to divide by it would not show


def by_the_page(policy, value, orm, later_policy, later_value):
    rollout = one_file.assess(EPISODES, policy, value, orm)
    batch = one_file.minibatch(rollout, FIRST, SIZE)
    one_file.policy_loss(later_policy, batch).backward()
    one_file.value_loss(later_value, batch).backward()
    return {
        "rewards": list(map(one_file.reward, EPISODES, one_file.score(orm, EPISODES))),
        "advantages": rollout.advantages,
        "returns": rollout.returns,
        "policy gradient": renamed(take_gradients(later_policy)),
        "value gradient": renamed(take_gradients(later_value)),
    }


def by_the_scripts(policy, value, orm, later_policy, later_value):
    episodes = list(map(graded, EPISODES))
    ppo.assign_rewards(episodes, orm, TOKEN_ID[END], SETTINGS)
    ppo.assign_advantages(episodes, ppo.Models(policy, value, orm, None), SETTINGS)
    ppo.policy_backward(later_policy, episodes[FIRST : FIRST + SIZE], SETTINGS)
    ppo.value_backward(later_value, episodes[FIRST : FIRST + SIZE], SETTINGS)
    return {
        "rewards": [episode.reward for episode in episodes],
        "advantages": torch.cat([episode.advantages for episode in episodes]),
        "returns": torch.cat([episode.returns for episode in episodes]),
        "policy gradient": take_gradients(later_policy),
        "value gradient": take_gradients(later_value),
    }


def disagreements(nets):
    """The quantities that differ, in the order in which PPO computes them."""
    expected, got, names = by_the_page(*nets), by_the_scripts(*map(converted, nets)), []
    for name in expected:
        try:
            torch.testing.assert_close(got[name], expected[name], rtol=1e-3, atol=2e-5)
        except AssertionError:
            names.append(name)
    return names


def test_rewards_advantages_and_both_gradients_are_those_of_ppo_py(nets):
    assert disagreements(nets) == []


def test_the_comparison_has_tokens_on_each_side_of_each_clip(nets):
    policy, value, orm, later_policy, later_value = nets
    old = one_file.minibatch(one_file.assess(EPISODES, policy, value, orm), FIRST, SIZE)
    ratio = (one_file.log_probs(later_policy, old.episodes, 0.6) - old.log_probs).exp()
    values = one_file.before_each_token(later_value, old.episodes).squeeze(-1)
    for change, wanted in ((ratio - 1, old.advantages), (values - old.values, old.returns - values)):
        side = change.sign() * (change.abs() > one_file.CLIP)
        assert len(set(zip(side.tolist(), (wanted > 0).tolist(), strict=True))) == 6


FAULTS = {  # the function, its right and wrong text, and the first quantity that must then differ
    "a flipped bonus": (reward.reflection_bonus, "return -size", "return size", "rewards"),
    "a bonus for the wrong buffer": (reward.reflection_bonus, "== FROM_WRONG", "== FROM_RIGHT", "rewards"),
    "no sigmoid": (reward.orm_reward, "(1 + math.tanh(score / 2)) / 2", "score", "rewards"),
    "a shifted value": (ppo.gae, "values[1:]", "values[:-1]", "advantages"),
    "a reward at the first token": (ppo.token_rewards, "rewards[-1]", "rewards[0]", "advantages"),
    "returns without the value": (ppo.gae, "advantages + values", "advantages", "returns"),
    "a mean over each micro-batch": (
        ppo.minibatch_loss,
        "sum(len(episode.response) for episode in minibatch)",
        "len(losses)",
        "policy gradient",
    ),
    "a mean that counts prompts": (
        ppo.value_backward,
        "len(episode.response)",
        "len(episode)",
        "value gradient",
    ),
    "no ratio clip": (ppo.policy_loss, "ratio.clamp(1 - clip, 1 + clip)", "ratio", "policy gradient"),
    "no value clip": (ppo.value_loss, ".clamp(-clip, clip)", "", "value gradient"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_comparison(fault, nets, monkeypatch):
    function, right, wrong, quantity = FAULTS[fault]
    source, module, defined = inspect.getsource(function), inspect.getmodule(function), {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), vars(module), defined)
    monkeypatch.setattr(module, function.__name__, defined[function.__name__])
    assert disagreements(nets)[:1] == [quantity]


def test_a_restart_state_ends_at_a_guess_and_is_labelled_by_how_its_attempt_ended():
    random.seed(0)
    response = f"{BOX[4]} {REFLECT} {CHECK} {BOX[5]} {END}".split()
    for answer, source in ((5, "D+"), (6, "D-")):
        states = [one_file.restart(replace(PROBLEM, answer=answer, response=response)) for _ in range(20)]
        assert {state.source for state in states} == {source}
        assert {" ".join(state.prompt) for state in states} == {
            " ".join([*PROBLEM.prompt, *kept, REFLECT]) for kept in (response[:1], response[:-1])
        }


def test_every_stage_runs_and_the_last_line_gives_both_accuracies(monkeypatch, capsys):
    """The training is cut to a few steps, and coin flips stand in for a model that is sometimes right."""
    for stage in (one_file.format_tune, one_file.train_orm, one_file.ppo):
        monkeypatch.setattr(stage, "__defaults__", (1,))
    monkeypatch.setattr(one_file, "MAX_RESPONSE", 1)
    monkeypatch.setattr(one_file, "is_correct", lambda episode: TOKEN_ID[episode.response[0]] % 2 == 0)
    monkeypatch.setattr(sys, "argv", ["one_file.py", "7"])
    one_file.main()
    assert re.fullmatch(r"accuracy \d+% -> \d+%", capsys.readouterr().out.splitlines()[-1])


def test_it_has_at_most_350_lines_and_imports_only_torch_and_the_standard_library():
    source = inspect.getsource(one_file)
    assert len(source.splitlines()) <= 350
    nodes = list(ast.walk(ast.parse(source)))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == {"torch"}

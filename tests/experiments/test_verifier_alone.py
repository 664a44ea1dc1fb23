"""A task with no box goes through the whole method, from a verifier alone."""

import json
import random
import re
import sys
from collections import Counter

import pytest
import tokenizers
import torch

import coat
import model
from experiments import pipeline, toy
from experiments.workflow import stages
from support import settings
from tests.fixtures.helpers import flags
from tests.fixtures.tiny import read_jsonl, write_jsonl

BIRDS, OTHERS = ("hen", "owl", "gull"), ("cat", "dog", "eel")
ANIMAL = "|".join(BIRDS + OTHERS)
RECIPE = f"""
synth = {{samples = 8, temperature = 1, max_new_tokens = 4}}
sft = {{steps = 150, batch_size = 16, lr = 5e-3}}
sample = {{samples = 8, temperature = 1, max_new_tokens = 13}}  # room for two attempts
reward = {{steps = 30, batch_size = 16, lr = 3e-3}}
rae = {{}}
ppo = {{steps = 2, rollout_size = 32, max_new_tokens = 13}}
evaluate = {{samples = 4, temperature = 1, max_new_tokens = 30}}

[pipeline]
base = "base"
train = ["train.jsonl"]
test = ["birds.jsonl"]
template = "Riddle {{problem}}"
verifier = "{__name__}:verifier"
"""


def verifier(response, answer):
    """Any bird will do, but for `answer`, which the problem rules out."""
    *_, animal = ["", *re.findall(ANIMAL, response)]
    if animal not in BIRDS:
        return 0, "That has no wings."
    return (0, "That was ruled out.") if animal == answer else (1, "That will do.")


def riddles(numbers):
    return [{"problem": f"{n}: name a bird, but no {BIRDS[n % 3]}", "answer": BIRDS[n % 3]} for n in numbers]


def write_base(folder):
    """It names any animal, and has never seen a reflection or a retry."""
    phrases = ["Riddle ", ": name a bird, but no ", "That has no wings.", "That was ruled out."]
    pieces = [*"0123456789", *BIRDS, *OTHERS, *phrases, "That will do.", "Try again."]
    vocabulary = {piece: index for index, piece in enumerate([toy.END, *pieces])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, toy.END))
    pattern = tokenizers.Regex("|".join(map(re.escape, pieces)))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(pattern, "isolated")
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = coat.Tokenizer(backend, {"eos_token": toy.END})
    net, rng = toy.make_model(tokenizer.size, toy.Settings(width=32, layers=1)), random.Random(0)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)
    for _ in range(60):
        asked = ["Riddle " + row["problem"] for row in riddles(rng.sample(range(100), 3))]
        lessons = [[(text, 0), (animal + toy.END, 1)] for text in asked for animal in BIRDS + OTHERS]
        optimizer.zero_grad()
        toy.backward(net, tokenizer, lessons)
        optimizer.step()
    model.save(net, tokenizer, folder)


def test_a_task_with_only_a_verifier_goes_through_every_stage(tmp_path, monkeypatch, capsys):
    def launch(stage, _):
        stages.SCRIPTS[stage.table].main(settings.to_flags(stage.values))

    monkeypatch.setattr(pipeline, "launch", launch)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)
    write_base(tmp_path / "base")
    write_jsonl(tmp_path / "train.jsonl", riddles(range(20, 100)))
    write_jsonl(tmp_path / "birds.jsonl", riddles(range(20)))
    (tmp_path / "recipe.toml").write_text(RECIPE)
    pipeline.main(flags(config="recipe.toml", out="out", preflight=True))
    assert "ok     save and resume" in capsys.readouterr().err

    reasons = Counter()
    for row in read_jsonl("out/synth/demonstrations.jsonl"):
        *attempts, ending = row["response"].split(coat.CONTINUE)
        tried = [attempt.partition(coat.REFLECT)[0] for attempt in attempts]
        for attempt, text in zip(attempts, tried, strict=True):
            score, reason = verifier(text, row["answer"])
            assert attempt == text + coat.REFLECT + reason + ("" if score else coat.EXPLORE + "Try again.")
            assert score == (text == ending)
            reasons[reason] += 1
        assert len(set(tried)) == len(tried) and ending == tried[-1]
    assert len(reasons) == 3 and min(reasons.values()) > 20

    states = [row for row in read_jsonl("out/rae/restarts.jsonl") if row["reflect_status"]]
    assert len(states) > 60 and {row["reflect_status"] for row in states} == {1, -1}
    sampled, animals = read_jsonl("out/sample/responses.jsonl"), 0
    for row in states:
        *_, attempt, forced = coat.split_steps(row["prefix"])
        assert attempt.text and attempt.action not in (coat.REFLECT, coat.EXPLORE)
        assert (forced.action, forced.text) == (coat.REFLECT, "")
        own = [each["response"] for each in sampled if each["problem"] == row["problem"]]
        assert any(text.startswith(row["prefix"]) for text in own)  # the model itself reflected just there
        animals += attempt.text in BIRDS + OTHERS
    assert animals > 0.8 * len(states)  # a sample may be nonsense
    steps = read_jsonl("out/ppo/metrics.jsonl")
    assert len(steps) == 2 and all(row["reward_orm"] > 0 and row["count_plain"] < 32 for row in steps)

    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert not any(results["base"]["birds"]["checks"].values())
    for name in ("sft", "ppo"):
        counted = Counter()
        for row in read_jsonl(f"out/evaluate/{name}/responses.jsonl"):
            for animal, then in re.findall(rf"({ANIMAL})<\|reflect\|>[^<]*(<\|explore\|>)?", row["response"]):
                kind = "right" if verifier(animal, row["answer"])[0] else "wrong"
                counted[f"{kind}_{'rejected' if then else 'kept'}"] += 1
        checks = results[name]["birds"]["checks"]  # these also count attempts that are nonsense
        assert counted.total() > 60 and checks == pytest.approx({key: counted[key] for key in checks}, abs=10)
    assert "Are the checks real?" in (tmp_path / "out" / "report.html").read_text()

"""Do PPO's automatic slots fit this card, and are they the plan's? It takes benchmarks.memory's flags.

    .venv-cuda/bin/python -m tests.cuda.standin --card h100 --dry -- -m tests.cuda.cards --shape 1.5B

Between two short steps of PPO, every slot holds a prompt and a response of 1,024 tokens each.
"""

import tempfile
from dataclasses import replace

import torch

import decoder
import ppo
import sample
from benchmarks import memory
from experiments import plan
from support import cli
from support.training import optimize, ranks


def run(settings):
    with tempfile.TemporaryDirectory() as scratch:
        device, dtype = ranks.start(settings)
        at, sizes = ranks.gather(scratch)[0], {"prompt_tokens": 1024, "max_new_tokens": 1024}
        files = {"model": f"{at}/policy", "orm": f"{at}/orm", "data": (f"{at}/p.jsonl",), "out": at}
        settings = replace(settings, **files, **sizes)
        short = {"rollout_size": 4 * ranks.count(), "minibatch_size": 4 * ranks.count()}
        ranks.on_first(lambda: memory.write_inputs(replace(settings, **short)))
        tokenizer, starts, _ = ppo.prepare(settings)
        tokenizer.stop_ids, job = [], plan.describe(settings)
        models = ppo.load_models(tokenizer, device, dtype, settings)
    settings = optimize.with_slots(settings, models.trained, dtype, job.prompt)
    ppo.iterate(models, tokenizer, starts, 1, 2, replace(settings, **short))
    full = replace(settings, samples=-(-settings.slots // 8), max_new_tokens=2)
    prompts = [[n] * (job.prompt + 1022) for n in range(8)]
    sample.generate(decoder.from_policy(models.policy, dtype), prompts, [(n,) for n in range(8)], [], full)
    ppo.iterate(models, tokenizer, starts, 2, 2, replace(settings, **short))
    planned = max(sum(parts.values()) for parts in plan.memory(job).values())
    reserved = torch.cuda.max_memory_reserved()
    print(f"{settings.slots} slots: {reserved / 1e9:.2f} GB reserved, {planned / 1e9:.2f} planned")
    assert settings.slots == plan.slots_of(job), f"the plan has {plan.slots_of(job)}"
    assert reserved <= planned <= job.card


if __name__ == "__main__":
    cli.run(run, memory.Settings, "cards", None, table="ppo")

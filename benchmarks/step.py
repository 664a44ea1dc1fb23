"""One RL step for speed.py: ours, and TRL's GRPOTrainer.

Each side first takes a warm-up step at a negligible learning rate. So the timed step starts from the
checkpoint's weights, and with Adam's state in memory, as every step but a run's first does.
Rewards are random numbers, so every group's are mixed, and neither side has anything to skip.
"""

import random
import tempfile
from dataclasses import fields, replace
from typing import Any
from unittest import mock

import torch

import coat
import ppo
import reward
from benchmarks import workload
from benchmarks.workload import Figures, Rows, Settings
from support.data.problems import read_problems
from support.models import lora
from support.training import ranks


def learning(rewards: list[float], norms: list[float], settings: Settings) -> Figures:
    """The evidence that a side had something to learn from, and went backward."""
    if not all(norm > 0 for norm in norms):
        raise RuntimeError(f"a gradient norm is zero: {norms}")
    groups = torch.tensor(rewards).view(-1, settings.step_samples)
    return {"mixed groups": int((groups.std(dim=1) > 0).sum())}


def ours(settings: Settings, advantage: str, skipping: bool = False) -> Figures:
    """With `skipping`, the first --equal-groups problems give every response the same reward."""
    shared = {f.name for f in fields(ppo.Settings)} & set(vars(settings))
    run = replace(
        ppo.Settings(**{name: getattr(settings, name) for name in shared}),
        out=tempfile.gettempdir(),  # nothing is saved
        advantage=advantage,
        limit=settings.step_prompts,
        rollout_size=settings.step_prompts,
        samples=settings.step_samples,
        minibatch_size=settings.step_prompts * settings.step_samples,
        max_new_tokens=settings.step_tokens,
    )
    tokenizer, starts, _ = ppo.prepare(run)
    models, equal = ppo.load_models(tokenizer, *ranks.start(run), run), set[str]()

    def luck(graded: Any, *_: Any, **__: Any) -> dict[str, float]:
        return {"rule": 0.0 if graded.problem.problem in equal else random.random()}

    warm_up = run if settings.on_cuda() else replace(run, rollout_size=1, max_new_tokens=4)
    with mock.patch.object(reward, "reward_parts", luck):  # a verifier never sees a response that was cut off
        ppo.iterate(models, tokenizer, starts, 1, 1, replace(warm_up, lr=1e-30))
        equal.update(p.problem for p in read_problems(run.data, run)[: settings.equal_groups * skipping])
        (episodes, log), seconds = workload.timed(lambda: ppo.iterate(models, tokenizer, starts, 1, 1, run))
    needed = [e for e in episodes if e.graded.problem.problem not in equal]
    rows, scored = [e.prompt + e.response for e in needed], sum(len(e.response) for e in needed)
    flops = workload.update_flops(models.policy.arch, rows, scored)
    flops += workload.update_flops(models.value.arch, rows, scored=0) if models.value else 0
    flops *= 2 / 3 if settings.lora_rank else 1  # frozen weights need no gradient
    norms = [log["grad_norm"], *([log["value_grad_norm"]] if models.value else [])]
    return learning([e.reward for e in episodes], norms, settings) | {
        "tokens": sum(len(e.response) for e in episodes),
        "seconds": seconds,
        "rollout": log["seconds_rollout"],
        "update": log["seconds_update"],
        "FLOP/s": flops / log["seconds_update"],
    }


def trl(settings: Settings) -> Figures:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    tokenizer, full, seen = coat.load_tokenizer(settings.model), settings.on_cuda(), {}
    prompts = workload.prompt_ids(replace(settings, limit=settings.step_prompts))
    texts = tokenizer.backend.decode_batch(prompts, skip_special_tokens=False)

    def luck(completion_ids: Rows, **_: Any) -> list[float]:
        seen.update(rewards=[random.random() for _ in completion_ids], tokens=sum(map(len, completion_ids)))
        seen["rolled_out"] = workload.now()
        return seen["rewards"]

    class Clock(TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            tokens = settings.step_tokens if state.global_step or full else 2
            trainer.generation_config.max_new_tokens = trainer.generation_kwargs["max_new_tokens"] = tokens
            seen["began"] = workload.now()

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            seen["ended"] = workload.now()

    net = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)  # master weights, as ours
    net.generation_config.eos_token_id = tokenizer.stop_ids
    config = GRPOConfig(
        output_dir=tempfile.gettempdir(),  # nothing is saved
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        logging_steps=1,
        max_steps=2,
        warmup_steps=1,
        shuffle_dataset=False,
        seed=settings.seed,
        use_cpu=not settings.on_cuda(),
        bf16=ranks.start(settings)[1] == torch.bfloat16,
        optim="adamw_torch_fused",
        beta=0.0,  # no reference model
        activation_checkpointing=settings.recompute,
        per_device_train_batch_size=settings.trl_micro_batch,
        gradient_accumulation_steps=settings.step_prompts * settings.step_samples // settings.trl_micro_batch,
        num_generations=settings.step_samples,
        max_completion_length=settings.step_tokens,
        temperature=settings.temperature,
        cache_implementation=settings.peer_cache,
    )
    rank, everywhere = settings.lora_rank, {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    adapters = LoraConfig(r=rank, lora_alpha=lora.SCALE * rank, **everywhere) if rank else None
    data = Dataset.from_dict({"prompt": (texts if full else ["One"] * len(texts)) + texts})
    trainer = GRPOTrainer(net, luck, config, data, callbacks=[Clock()], peft_config=adapters)
    if trainer.processing_class(texts)["input_ids"] != prompts:
        raise RuntimeError("TRL encodes the prompts to other ids than ours")
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    norms = [row["grad_norm"] for row in trainer.state.log_history if "grad_norm" in row]
    return learning(seen["rewards"], norms[-1:], settings) | {
        "tokens": seen["tokens"],
        "seconds": seen["ended"] - seen["began"],
        "rollout": seen["rolled_out"] - seen["began"],
        "update": seen["ended"] - seen["rolled_out"],
    }

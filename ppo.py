"""PPO with restart and explore: roll out, reward, estimate advantages, update.

    python ppo.py --model runs/sft --orm runs/reward --data restarts.jsonl --out runs/ppo
    torchrun --nproc_per_node=8 ppo.py ...   # the same loop, with the models sharded

--data holds restart states from rae.py, or plain problems. Every rank (a process, with one GPU) holds
the whole rollout as plain lists and tensors. The ranks divide only the work that needs a model.

`iterate` is one step, and the best place to start reading. rollout.py samples the step's episodes.
docs/method.md follows one rollout through this file, and lists our departures from the official code.
"""

import math
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

import numpy as np
import torch
from torch import Tensor

import coat
import decoder
import model
import rae
import reward
import rollout
import sample
from coat import Tokenizer
from model import Transformer
from rollout import Episode, Tokens, roll_out
from support import cli, metrics
from support.data import overlap
from support.data.problems import read_problems
from support.data.responses import checker
from support.errors import UserError
from support.metrics import mean, say
from support.models import lora, prompts
from support.settings import FREE, Count, Input, Inputs, NonNegative, Positive, Rate, Share, Training, Whole
from support.training import batches, checkpoint, optimize, ranking
from support.training.batches import Example


@dataclass(frozen=True, kw_only=True)
class Settings(Training, sample.Sampling):  # the flags that every trainer has, and those of the sampler
    orm: Input = ""  # the outcome reward model
    value_model: Input = ""  # where the value model starts; if empty, --orm (paper), or else --model
    steps: Whole = 0  # rollouts, cycling the data; 0 makes one pass (paper)
    rollout_size: Count = 1024  # start states in a rollout (paper)
    minibatch_size: Count = 128  # responses in an update (paper)
    epochs: Count = 1  # passes over each rollout (paper)
    temperature: Positive = 0.6  # of sampling, and of every log-probability (paper)
    max_prompt_tokens: Count = 1024  # longer start states are dropped (official code's limit)
    lr: Positive = Rate(2e-7, 2e-6)  # the policy's peak rate (paper); LoRA: 2e-6
    value_lr: Positive = Rate(5e-6, 2e-5)  # the value model's (paper); LoRA: 2e-5
    advantage: Literal["gae", "group"] = "gae"  # gae, or group: GRPO's, with no value model
    gamma: Share = 1.0  # discount (official code)
    lam: Share = 0.95  # 0 trusts the value model, 1 the sampled return (official code)
    clip: Positive = 0.2  # epsilon: the probability ratio is clipped to 1 +- this (official code)
    value_clip: Positive = 0.2  # a value is clipped to its old estimate +- this (official code)
    kl_coef: NonNegative = 0.0  # weight of the KL from --model; at 0 no reference is loaded (paper)
    bonus: NonNegative = 0.5  # size of the reflection bonus; 0 drops it (paper)
    orm_weight: NonNegative = 1.0  # 0 drops the ORM's term, and keeps the value model's start
    restarts: bool = True  # false keeps only the plain problems, and the number of steps
    eval_data: Inputs = ()  # problems to validate on, greedily
    eval_limit: Whole = 0  # use the first N of them; 0 uses all
    eval_every: Annotated[Count, FREE] = 20  # steps between validations
    save_every: Annotated[Count, FREE] = 10  # steps between checkpoints
    log_samples: Annotated[Whole, FREE] = 4  # whole episodes written to samples.jsonl each step
    plan: Annotated[bool, FREE] = False  # print the memory and disk that the run needs, and stop
    plan_ranks: Annotated[Whole, FREE] = 0  # plan for this many ranks; 0 means as launched
    plan_gb: Annotated[NonNegative, FREE] = 0.0  # plan for this much memory a rank; 0 means this device's

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.advantage == "group" and self.samples < 2:
            raise UserError("--advantage group compares responses to one state: set --samples to 2 or more")
        if self.advantage == "group" and self.value_model:
            raise UserError("--advantage group has no value model: drop --value-model")
        if self.top_p != 1:
            raise UserError("--top-p must be 1 in PPO: the ratio must be of the distribution sampled from")


@dataclass
class Models:
    """Under torchrun, all four are sharded: see `model.shard_weights`."""

    policy: Transformer
    value: Transformer | None  # none with --advantage group
    orm: Transformer | None  # frozen; none if its term is dropped
    reference: Transformer | None  # frozen; none at --kl-coef 0
    dtype: torch.dtype = torch.float32  # of compute; weights that learn are always fp32
    trained: optimize.Trained = field(default_factory=dict)  # those that learn, with their optimisers


# Reward


def assign_rewards(
    episodes: Sequence[Episode], orm: Transformer | None, eos_id: int, settings: Settings, *ends: int
) -> None:
    scores: Sequence[float | None] = [None] * len(episodes)
    if orm:  # it scores at `eos_id`, which stands in for any of `ends`, and is added if a response has none
        texts = [e.response[:-1] if e.response[-1] in (eos_id, *ends) else e.response for e in episodes]
        ended = [Example(e.prompt, [*text, eos_id]) for e, text in zip(episodes, texts, strict=True)]
        scores = reward.orm_scores(orm, ended, settings.micro_tokens)
    for episode, score in zip(episodes, scores, strict=True):
        episode.reward_parts = reward.reward_parts(
            episode.graded, episode.reflect_status, score, settings.orm_weight, settings.bonus
        )


def token_rewards(episode: Episode, settings: Settings) -> Tensor:
    """(n,) Each token pays its KL cost, and the last token also gets the episode's reward."""
    rewards = -settings.kl_coef * episode.kl
    rewards[-1] += episode.reward
    return rewards


# Estimate advantages


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation for one episode. Returns (n,) advantages and returns.

    delta_t = r_t + gamma V_{t+1} - V_t, with V_n = 0;   A_t = delta_t + gamma lambda A_{t+1}
    """
    next_values = torch.cat([values[1:], values.new_zeros(1)])
    running = (rewards + gamma * next_values - values).tolist()
    for t in reversed(range(len(running) - 1)):
        running[t] += gamma * lam * running[t + 1]
    advantages = values.new_tensor(running)
    return advantages, advantages + values


def whiten(values: Tensor) -> Tensor:
    """Mean 0 and variance 1. Equal values give zeros."""
    centred = values.double() - values.double().mean()
    return (centred * centred.square().mean().clamp(min=1e-8).rsqrt()).to(values.dtype)


def logprobs_under(policy: Transformer, episodes: Sequence[Episode], settings: Settings) -> list[Tensor]:
    def compute(batch: batches.MicroBatch) -> Tensor:
        return policy.logprobs(batch.ids, batch.is_response, settings.temperature)[0]

    return batches.per_example(compute, episodes, settings.micro_tokens, policy.device)


def assign_logprobs(episodes: Sequence[Episode], models: Models, settings: Settings) -> None:
    """The ratio's denominator comes from the training model, since the sampler rounds differently."""
    if len(episodes) <= settings.minibatch_size and settings.epochs == 1 and not models.reference:
        return  # the only update is made by the weights that sampled the episodes, so it needs no old ones
    episodes = [episode for episode in episodes if not episode.skipped]
    for episode, old in zip(episodes, logprobs_under(models.policy, episodes, settings), strict=True):
        episode.old_logprobs = old
    if models.reference:
        for episode, ref in zip(episodes, logprobs_under(models.reference, episodes, settings), strict=True):
            episode.ref_logprobs = ref


def assign_group_advantages(episodes: Sequence[Episode], settings: Settings) -> None:
    """GRPO: every token gets its response's reward, whitened among the responses from its start state."""
    totals = torch.tensor([e.reward for e in episodes])
    relative = torch.cat([whiten(group) for group in totals.split(settings.samples)])
    for episode, advantage in zip(episodes, relative, strict=True):
        episode.advantages = advantage.expand(len(episode.response))
        episode.skipped = not advantage and not settings.kl_coef  # the KL term has a gradient even then
    episodes[0].skipped &= not all(e.skipped for e in episodes)  # one is read, so that the sampler is checked


def assign_gae_advantages(episodes: Sequence[Episode], value: Transformer, settings: Settings) -> None:
    def compute(batch: batches.MicroBatch) -> Tensor:
        return value.values(batch.ids, batch.is_response)

    estimates = batches.per_example(compute, episodes, settings.micro_tokens, value.device)
    for episode, values in zip(episodes, estimates, strict=True):
        episode.values, rewards = values, token_rewards(episode, settings)
        episode.advantages, episode.returns = gae(rewards, values, settings.gamma, settings.lam)
    # Advantages are whitened over all tokens of the rollout; returns are left as they are.
    whitened = whiten(torch.cat([e.advantages for e in episodes])).split([len(e.response) for e in episodes])
    for episode, advantages in zip(episodes, whitened, strict=True):
        episode.advantages = advantages


def assign_advantages(episodes: Sequence[Episode], models: Models, settings: Settings) -> None:
    if models.value:
        assign_logprobs(episodes, models, settings)  # the KL is a part of the tokens' rewards
        assign_gae_advantages(episodes, models.value, settings)
    else:
        assign_group_advantages(episodes, settings)
        assign_logprobs(episodes, models, settings)


# Update


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Per token: -min(ratio A, clip(ratio, 1 - eps, 1 + eps) A)."""
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Per token: half the larger of two squared errors, the value's and the clipped value's."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2


def minibatch_loss(logprobs: Tensor, old: Tokens, minibatch: Sequence[Episode], settings: Settings) -> Tensor:
    """One micro-batch's part of the policy's loss, which is a mean over the minibatch's tokens on all ranks.

    `logprobs` is (N,), responses end to end. `old.lengths` says where each ends. If you add a term that has
    a gradient where the advantage is zero, stop `assign_group_advantages` from skipping those episodes.
    """
    losses = policy_loss(logprobs, old.logprobs, old.advantages, settings.clip)
    if settings.advantage == "group" and settings.kl_coef:  # GRPO has KL in the loss, not in the reward
        gap = old.ref_logprobs - logprobs
        losses = losses + settings.kl_coef * (gap.expm1() - gap)
    return losses.sum() / sum(len(episode.response) for episode in minibatch)


def policy_backward(policy: Transformer, episodes: Sequence[Episode], settings: Settings) -> dict[str, float]:
    """Accumulate the gradient of the policy's loss on a minibatch."""
    read, logs = [episode for episode in episodes if not episode.skipped], []
    tokens = sum(len(episode.response) for episode in read)
    for batch in batches.micro_batches(read, settings.micro_tokens, policy.device, learner=policy):
        logprobs, entropy = policy.logprobs(batch.ids, batch.is_response, settings.temperature)
        old = rollout.lay_out(read, batch)
        if all(e.old_logprobs is None for e in read):  # these weights sampled the episodes: the ratio is 1
            old.logprobs = logprobs.detach()
        loss = minibatch_loss(logprobs, old, episodes, settings)
        loss.backward()
        logs.append({"policy_loss": loss} | rollout.drift(logprobs, entropy, old, settings.clip, tokens))
    return rollout.summed(logs)


def value_backward(value: Transformer, episodes: Sequence[Episode], settings: Settings) -> dict[str, float]:
    tokens, logs = sum(len(episode.response) for episode in episodes), []
    for batch in batches.micro_batches(episodes, settings.micro_tokens, value.device, learner=value):
        values, old = value.values(batch.ids, batch.is_response), rollout.lay_out(episodes, batch)
        loss = value_loss(values, old.values, old.returns, settings.value_clip).sum() / tokens
        loss.backward()
        logs.append({"value_loss": loss})
    return rollout.summed(logs)


def update(
    episodes: Sequence[Episode], models: Models, step: int, steps: int, settings: Settings
) -> dict[str, float]:
    """One optimiser step on each model for each shuffled minibatch. Returns their mean metrics."""

    def descend(name: str, lr: float, loss: float) -> float:
        return optimize.apply_gradients(models.trained[name][1], lr, settings.max_grad_norm, loss)

    rng, size = np.random.default_rng([settings.seed, step]), settings.minibatch_size
    orders = [rng.permutation(len(episodes)) for _ in range(settings.epochs)]
    minibatches = [order[at : at + size] for order in orders for at in range(0, len(order), size)]
    logs = []
    for number, chosen in enumerate(minibatches, 1 + (step - 1) * len(minibatches)):
        minibatch = [episodes[index] for index in chosen]
        share = optimize.schedule(number, steps * len(minibatches), settings)
        log = policy_backward(models.policy, minibatch, settings) | {"lr": share * settings.lr}
        log["grad_norm"] = descend("policy", log["lr"], log["policy_loss"])
        if models.value:
            log |= value_backward(models.value, minibatch, settings)
            log["value_grad_norm"] = descend("value", share * settings.value_lr, log["value_loss"])
        logs.append(log)
    return {name: mean(log[name] for log in logs if name in log) for name in max(logs, key=len)}


# The loop


def load_models(tokenizer: Tokenizer, device: torch.device, dtype: torch.dtype, settings: Settings) -> Models:
    how = settings.for_loading(device, dtype)
    models = Models(model.load(settings.model, tokenizer, **how), None, None, None, dtype)

    def scorer(name: str, frozen: bool = False) -> Transformer:
        new_head = name == settings.model or (not frozen and name == settings.value_model)
        theirs = coat.load_tokenizer(name, add_actions=True)
        return model.load(name, theirs, head="scalar", frozen=frozen, new_head=new_head, **how)

    if settings.advantage == "gae":
        models.value = scorer(settings.value_model or settings.orm or settings.model)
    # With LoRA, a model that learns still holds the weights it began with, unless --start-from replaces them.
    shares = settings.lora_rank and not settings.start_from
    if settings.orm and settings.orm_weight:
        alike = shares and models.value and not settings.value_model
        models.orm = lora.without(models.value) if alike else scorer(settings.orm, frozen=True)
    if settings.kl_coef and shares:
        models.reference = lora.without(models.policy)
    elif settings.kl_coef:  # from --model, never from a checkpoint: it stays put when a run continues
        models.reference = model.load(settings.model, tokenizer, frozen=True, **how)
    learners = {"policy": models.policy, "value": models.value}
    models.trained = {name: (net, optimize.adam(net)) for name, net in learners.items() if net}
    return models


def prepare(settings: Settings) -> tuple[Tokenizer, list[rae.Start], int]:
    """Check the settings and the data. Returns the tokenizer, the start states and the number of steps."""
    checker(settings.verifier)
    tokenizer = coat.stage_tokenizer(settings, add_actions=True)
    for name in (name for name in (settings.orm, settings.value_model) if name not in ("", settings.model)):
        theirs = coat.load_tokenizer(name, add_actions=True)
        if theirs.backend.get_vocab() != tokenizer.backend.get_vocab():
            raise UserError(f"{name} has another vocabulary than --model {settings.model}")
        if name == settings.orm and settings.orm_weight:
            ranking.check(name)
            if theirs.prompt != tokenizer.prompt:
                raise UserError(f"--orm {name} has another prompt than the policy; train it with that one")
    starts = rae.read_starts(tokenizer, settings, settings.max_prompt_tokens)
    steps = settings.steps or math.ceil(len(starts) / settings.rollout_size)
    if not (starts := [start for start in starts if settings.restarts or not start.reflect_status]):
        raise UserError("--no-restarts leaves nothing: --data has no plain problems")
    prompts.show(tokenizer, coat.problem_text(starts[0].problem), starts[0].problem.answer, settings)
    rule_only = settings.advantage == "group" and not (settings.orm and settings.orm_weight)
    if rule_only and settings.bonus and any(start.reflect_status for start in starts):
        say("warning: --bonus does nothing with --advantage group and no ORM: whitening a group removes it")
    return tokenizer, starts, steps


def iterate(
    models: Models, tokenizer: Tokenizer, starts: list[rae.Start], step: int, steps: int, settings: Settings
) -> tuple[list[Episode], dict[str, float]]:
    """One step of PPO. Returns its episodes and its metrics."""
    log: dict[str, float] = {}
    with metrics.timed(log, "rollout"):
        sampler = decoder.from_policy(models.policy, models.dtype)  # the weights reach the sampler here
        batch = batches.batch_at(starts, step, settings.rollout_size, settings.seed)
        episodes = roll_out(sampler, tokenizer, batch, step, settings)
        del sampler  # the update needs the memory of the sampler and of its KV cache
        torch.cuda.empty_cache()  # or Adam's state may take the only free block that fits a KV cache
    with metrics.timed(log, "reward"):
        assign_rewards(episodes, models.orm, tokenizer.eos_id, settings, *tokenizer.stop_ids)
        log |= rollout.checks(episodes, settings.verifier)
    with metrics.timed(log, "advantage"):
        assign_advantages(episodes, models, settings)
    with metrics.timed(log, "update"):
        log |= update(episodes, models, step, steps, settings)
    rollout.warn_if_idle(episodes, step)
    return episodes, log | rollout.describe(episodes, tokenizer, by_data=len(settings.data) > 1)


def train(settings: Settings) -> None:
    if settings.plan:  # hand over to `python -m experiments.plan`
        return pkgutil.resolve_name("experiments.plan:show")(settings)
    run = checkpoint.Run(settings, "ppo")
    if settings.orm == settings.model:  # only the preflight takes a new head for an ORM
        raise UserError(f"--orm {settings.orm} is the policy, and not a reward model")
    tokenizer, starts, steps = prepare(settings)
    validation = read_problems(settings.eval_data, replace(settings, limit=settings.eval_limit))
    with run:  # takes --out, and saves the finished steps if the verifier or a log fails
        if checkpoint.is_finished(run.folder):
            return
        origins = (run.origin, settings.orm, settings.value_model)
        texts = (coat.problem_text(start.problem) for start in starts)
        overlap.record(run.folder, origins, texts, validation, coat.problem_text)
        models = load_models(tokenizer, run.device, run.dtype, settings)
        policy, dtype = models.policy, run.dtype
        settings = optimize.with_slots(settings, models.trained, dtype, max(start.length for start in starts))
        for step in run.restore(models.trained, steps, model.export_config(policy, dtype), tokenizer):
            if step > run.updated:  # or else the run had stopped in this step's validation
                episodes, log = iterate(models, tokenizer, starts, step, steps, settings)
                rollout.check_gap(log["logprob_gap"], dtype)
                shown = episodes[:: settings.samples][: settings.log_samples]
                run.record(step, log, rollout.sample_rows(step, shown, tokenizer))
            if validation and checkpoint.due(step, settings.eval_every, steps):
                run.row |= rollout.validate(policy, dtype, tokenizer, validation, settings)
            for folder in run.folders_for_model("val_accuracy"):
                model.save(policy, tokenizer, folder, dtype)
            run.end_step()  # logs the row, and saves when due; after SIGTERM it saves and exits
        if models.value:
            model.save(models.value, tokenizer, run.folder / "value", dtype)
        model.save(policy, tokenizer, run.folder / "model", dtype)


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(train, Settings, "ppo", argv)


if __name__ == "__main__":
    main()

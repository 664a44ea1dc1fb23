"""A rollout: its episodes, how they are sampled, and what a run logs about them.

ppo.py gives the episodes their rewards and advantages, and learns from them.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import coat
import evaluate
import sample
from coat import Tokenizer
from decoder import Decoder, from_policy
from model import Transformer
from rae import START_KINDS, Start, start_ids
from sample import Sampling
from support.data.formats import data_name
from support.data.problems import Problem
from support.data.responses import Response, checker, count_over_limit
from support.errors import UserError
from support.grading import last_box
from support.metrics import mean, say, timed, total
from support.training import batches, ranks
from support.training.batches import Example

MAX_GAP = {torch.float32: 0.01, torch.bfloat16: 0.2}  # the most that rounding makes of `logprob_gap`


def unset() -> Tensor:
    return torch.empty(0)


@dataclass
class Episode(Example):
    """A start state (`prompt`, with any restart prefix) and the n tokens sampled from it.

    Each tensor is (n,), with no padding; entry t belongs to the choice of `response[t]`.
    """

    graded: Response
    reflect_status: int
    sampler_logprobs: Tensor
    reward_parts: dict[str, float] = field(default_factory=dict)
    old_logprobs: Tensor | None = None  # under the policy that sampled; None if that makes the only update
    ref_logprobs: Tensor | None = None  # under the reference model, if there is one
    values: Tensor = field(default_factory=unset)
    advantages: Tensor = field(default_factory=unset)
    returns: Tensor = field(default_factory=unset)
    skipped: bool = False  # its gradient is zero, so no model need read it

    @property
    def kl(self) -> Tensor:
        if self.old_logprobs is None or self.ref_logprobs is None:
            return torch.zeros(len(self.response))
        return self.old_logprobs - self.ref_logprobs

    @property
    def reward(self) -> float:
        return sum(self.reward_parts.values())


def roll_out(
    sampler: Decoder, tokenizer: Tokenizer, starts: Sequence[Start], step: int, settings: Sampling
) -> list[Episode]:
    """`settings.samples` adjacent episodes for each start state. Each rank samples and grades a share."""
    check, stops = checker(settings.verifier), sample.stops(tokenizer, settings)

    def play(numbers: Sequence[int]) -> list[list[tuple[sample.Sample, Response]]]:
        prompts, keys = [start_ids(starts[n], tokenizer) for n in numbers], [(step, n) for n in numbers]
        groups = sample.generate(sampler, prompts, keys, stops, settings)
        return [
            [(row, sample.grade(row, starts[n].problem, tokenizer, check)) for row in group]
            for n, group in zip(numbers, groups, strict=True)
        ]

    return [
        Episode(row.prompt, row.ids, graded, start.reflect_status, torch.tensor(row.logprobs))
        for start, group in zip(starts, ranks.divide(play, range(len(starts))), strict=True)
        for row, graded in group
    ]


@dataclass
class Tokens:
    """A micro-batch's B episodes, laid end to end as the model's outputs are. Episode's fields are (N,)."""

    lengths: Tensor  # (B,) tokens in each response; they sum to N
    logprobs: Tensor  # the old ones
    ref_logprobs: Tensor
    sampler_logprobs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


def lay_out(episodes: Sequence[Episode], batch: batches.MicroBatch) -> Tokens:
    def joined(name: str) -> Tensor:
        parts = [getattr(episodes[row], name) for row in batch.rows]
        return torch.cat([unset(), *(part for part in parts if part is not None)]).to(batch.ids.device)

    lengths, others = batch.is_response[: len(batch.rows)].sum(dim=1), dataclasses.fields(Tokens)[2:]
    return Tokens(lengths, joined("old_logprobs"), *(joined(each.name) for each in others))


# What a run logs. Nothing below affects training.


def drift(logprobs: Tensor, entropy: Tensor, old: Tokens, clip: float, tokens: int) -> dict[str, Tensor]:
    """How far the policy has moved since it sampled: a micro-batch's part of means over `tokens`."""
    log_ratio = logprobs.detach() - old.logprobs
    change = log_ratio.expm1()  # ratio - 1
    measures = {
        "entropy": entropy.detach(),
        "approx_kl": change - log_ratio,
        "clip_fraction": change.abs() > clip,
        "logprob_gap": (old.logprobs - old.sampler_logprobs).abs(),
    }
    return {name: measure.sum() / tokens for name, measure in measures.items() if tokens}


def summed(logs: Sequence[dict[str, Tensor]]) -> dict[str, float]:
    """Each metric, summed over the micro-batches of all ranks."""
    return total({name: torch.stack([log[name] for log in logs]).sum().item() for name in logs[0]})


def accuracy_by_data(responses: Sequence[Response], metric: str) -> dict[str, float]:
    """`metric/NAME` for each data file. Files that share a name go by their paths."""
    sources = dict.fromkeys(response.problem.source for response in responses)
    names = [data_name(source) for source in sources]
    return {
        f"{metric}/{name if names.count(name) == 1 else source}": mean(
            response.correct for response in responses if response.problem.source == source
        )
        for source, name in zip(sources, names, strict=True)
    }


def value_fit(returns: Tensor, values: Tensor) -> dict[str, float]:
    errors, spread = values - returns, returns.var(correction=0).item()
    explained = 1 - errors.var(correction=0).item() / spread if spread > 1e-8 else 0.0  # less is rounding
    return {"explained_variance": explained, "value_error": errors.mean().item()}


def describe(episodes: Sequence[Episode], tokenizer: Tokenizer, by_data: bool) -> dict[str, float]:
    """A rollout's row of metrics. docs/training.md says how to read them."""
    parts = episodes[0].reward_parts
    row = {
        "accuracy": mean(e.graded.correct for e in episodes),
        "reward": mean(e.reward for e in episodes),
        **{f"reward_{name}": mean(e.reward_parts[name] for e in episodes) for name in parts},
        "mean_tokens": mean(len(e.response) for e in episodes),
        "cut_off": mean(not e.graded.finished for e in episodes),
        "no_box": mean(last_box(e.graded.text) is None for e in episodes),
        "skipped": mean(e.skipped for e in episodes),
        "over_limit": count_over_limit(e.graded for e in episodes),
    }
    for status, kind in START_KINDS.items():
        verdicts = [e.graded.correct for e in episodes if e.reflect_status == status]
        row[f"count_{kind}"] = len(verdicts)
        if verdicts:
            row[f"accuracy_{kind}"] = mean(verdicts)
    if by_data:
        row |= accuracy_by_data([e.graded for e in episodes], "accuracy")
    if plain := [e for e in episodes if e.reflect_status == 0]:  # what the policy does unprompted
        row["reflections_plain"] = mean(e.graded.text.count(coat.REFLECT) for e in plain)
        row["mean_tokens_plain"] = mean(len(e.response) for e in plain)
    for action, token in tokenizer.actions.items():
        row[f"actions_{coat.action_name(action)}"] = mean(e.response.count(token) for e in episodes)
    row["kl"] = torch.cat([e.kl for e in episodes]).mean().item()
    returns, values = torch.cat([e.returns for e in episodes]), torch.cat([e.values for e in episodes])
    return row | value_fit(returns, values) if len(returns) else row


def checks(episodes: Sequence[Episode], verifier: str) -> dict[str, float]:
    """Is it the guesses or the checks that improve? Only responses to plain problems have their own guess."""
    plain = [e.graded for e in episodes if e.reflect_status == 0]
    share = plain[ranks.rank() :: ranks.count()]
    found = ranks.on_each(lambda: evaluate.measure_checks(share, verifier) if share else {})[ranks.rank()]
    first = found.get("first_attempt_accuracy", 0) * len(share)
    sums = total({f"checks_{kind}": found["checks"][kind] if share else 0 for kind in evaluate.CHECKS})
    return sums | {"first_attempt_accuracy": sum(ranks.gather(first)) / len(plain)} if plain else {}


def warn_if_idle(episodes: Sequence[Episode], step: int) -> None:
    """Say so when a rollout holds no better and worse responses to learn from."""
    if not any(e.graded.finished for e in episodes):
        cause = "every response was cut off, and so is wrong: raise --max-new-tokens"
    elif not any(e.advantages.any() for e in episodes):
        cause = "the responses that were compared all got equal rewards"
    else:
        return
    say(f"warning: nothing is being learnt about answers at step {step}: {cause}")


def check_gap(gap: float, dtype: torch.dtype) -> None:
    """PPO's gradient is right only for responses that were drawn from the model that it trains."""
    if gap > MAX_GAP[dtype]:
        found = f"the sampler and the model differ by {gap:.2g} in log-probability, so the step was not kept"
        advice = "If not, try --no-cuda-graphs --no-compile --precision fp32"
        raise UserError(f"{found}: was only one of model.py and decoder.py edited? {advice}")


def sample_rows(step: int, episodes: Sequence[Episode], tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """Whole episodes for samples.jsonl, with the value and advantage of each token."""
    return [
        {
            **e.graded.row(),
            "step": step,
            "prefix": coat.problem_and_prefix(e.graded.problem)[1],
            **{key: ids for key, ids in e.graded.problem.extra.items() if key == "prefix_ids"},
            "reflect_status": e.reflect_status,
            "reward": e.reward,
            "reward_parts": e.reward_parts,
            "pieces": [tokenizer.backend.decode([token], skip_special_tokens=False) for token in e.response],
            "values": [round(value, 3) for value in e.values.tolist()],
            "advantages": [round(advantage, 3) for advantage in e.advantages.tolist()],
        }
        for e in episodes
    ]


def validate(
    policy: Transformer, dtype: torch.dtype, tokenizer: Tokenizer, problems: list[Problem], settings: Sampling
) -> dict[str, float]:
    shared = {each.name: getattr(settings, each.name) for each in dataclasses.fields(Sampling)}
    greedy = dataclasses.replace(Sampling(**shared), samples=1, temperature=0.0)
    sampler, numbered, row = from_policy(policy, dtype), list(enumerate(problems)), dict[str, float]()
    with timed(row, "validation"):
        groups = ranks.divide(lambda share: sample.answer(sampler, tokenizer, share, greedy), numbered)
    responses = [response for (response,) in groups]
    row["val_accuracy"] = mean(response.correct for response in responses)
    row["val_mean_tokens"] = mean(response.tokens or 0 for response in responses)
    several = len({problem.source for problem in problems}) > 1
    return row | accuracy_by_data(responses, "val_accuracy") if several else row

"""The reward and, as a script, training of its outcome reward model.

    reward = (correct - 1) + sigmoid(standardised ORM score) + reflection bonus

    python reward.py --model runs/sft --data problems.jsonl --out runs/reward    # samples first
    python reward.py --model runs/sft --data responses.jsonl --out runs/reward

The ORM learns to score a right response above a wrong one to the same problem. The checkpoint with
the best held-out RM@k is kept, with the mean and spread of its held-out scores.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor

import coat
import model
import sample
from coat import Tokenizer
from model import Transformer
from support import cli, metrics
from support.data import overlap
from support.data.problems import read_problems
from support.data.responses import Response, by_problem
from support.errors import UserError
from support.grading import is_correct as is_correct
from support.outputs import atomic
from support.settings import Count, NonNegative, Positive, Rate, Share, Training, Whole
from support.training import batches, checkpoint, optimize, ranking, ranks
from support.training.batches import Example

FILES = (*checkpoint.RUN_FILES, "responses.partial")
PLAIN, FROM_RIGHT, FROM_WRONG = 0, +1, -1  # a start state's reflect_status: a problem, in D+, or in D-
Groups = list[list[Response]]  # the responses to each problem


def rule_reward(correct: float) -> float:
    """0 for a right final answer; -1 for a wrong or missing one. A verifier's partial credit lies between."""
    return float(correct) - 1.0


def orm_reward(score: float) -> float:
    """This term tells better answers from worse, even on a problem that the policy never solves."""
    return (1 + math.tanh(score / 2)) / 2  # the sigmoid, in a form that cannot overflow


def reflection_bonus(reflect_status: int, correct: bool, size: float = 0.5) -> float:
    """Reward the correction of an attempt that ended wrong, and penalise breaking one that ended right."""
    if reflect_status == FROM_WRONG and correct:
        return size
    if reflect_status == FROM_RIGHT and not correct:
        return -size
    return 0.0


def reward_parts(
    response: Response, reflect_status: int, score: float | None, orm_weight: float, bonus: float
) -> dict[str, float]:
    """The terms of a rollout's reward. PPO sums whatever is here, and logs each as `reward_<name>`."""
    return {
        "rule": rule_reward(response.score),
        "orm": 0.0 if score is None else orm_weight * orm_reward(score),
        "bonus": reflection_bonus(reflect_status, response.correct, bonus),
    }


def orm_scores(orm: Transformer, examples: Sequence[Example], micro_tokens: int) -> list[float]:
    """The standardised score at each example's last token. All ranks call this, and all get all."""

    def compute(batch: batches.MicroBatch) -> Tensor:
        return orm.scores(batch.ids, batch.lengths)

    scores = batches.per_example(compute, examples, micro_tokens, orm.device, per_token=False)
    return [score.item() for score in scores]


def local_scores(scorer: Transformer, rows: Sequence[list[int]], micro_tokens: int) -> list[float]:
    """The score at each row's last token, from a frozen model that this rank holds whole."""
    examples, scores = [Example(ids, []) for ids in rows], dict[int, float]()
    for group in batches.group_by_length([len(ids) for ids in rows], micro_tokens):
        batch = batches.collate(examples, group, scorer.device)
        scores |= dict(zip(group, scorer.scores(batch.ids, batch.lengths).tolist(), strict=True))
    return [scores[row] for row in range(len(rows))]


@dataclass(frozen=True, kw_only=True)
class Settings(Training, sample.Sampling):
    samples: Count = 8  # responses to each problem, when --data holds problems (paper)
    lr: Positive = Rate(2e-6, 2e-5)  # peak learning rate (paper); with LoRA, 2e-5
    batch_size: Count = 128  # pairs in an update (paper)
    epochs: Positive = 2.0  # passes over the problems, with a fresh pair from each (paper)
    steps: Whole = 0  # updates, cycling the data; 0 lets --epochs decide
    margin: NonNegative = 2.0  # how far a right response should outscore a wrong one (paper)
    max_length: Count = 4096  # longer responses are dropped, never cut (paper)
    held_out: Share = 0.02  # share of the mixed problems that choose the checkpoint (ours)
    eval_every: Count = 100  # steps between measurements of RM@k (ours)


def margin_loss(right: Tensor, wrong: Tensor, margin: float) -> Tensor:
    """-log sigmoid(r(right) - r(wrong) - margin), for each pair."""
    return -F.logsigmoid(right - wrong - margin)


def to_example(response: Response, tokenizer: Tokenizer) -> Example:
    """The ORM always reads its score at an end token, so a response that was cut off gets one too."""
    prompt = tokenizer.encode_prompt(coat.problem_text(response.problem))
    return Example(prompt, [*tokenizer.encode_whole(response), tokenizer.eos_id])


def mixed_problems(responses: Sequence[Response]) -> Groups:
    """The responses to each problem that has right and wrong ones, and so can give a pair."""
    groups = []
    for group in by_problem(responses):
        right = {response.text for response in group if response.correct}
        # A right text that was cut off just before its end token would pair with itself.
        group = [response for response in group if response.correct or response.text not in right]
        if right and not all(response.correct for response in group):
            groups.append(group)
    return groups


def draw_pair(group: Sequence[Response], rng: np.random.Generator) -> tuple[Response, Response]:
    right = [response for response in group if response.correct]
    wrong = [response for response in group if not response.correct]
    return right[rng.integers(len(right))], wrong[rng.integers(len(wrong))]


def backward(orm: Transformer, examples: Sequence[Example], settings: Settings) -> dict[str, float]:
    """Accumulate the gradient of the mean loss over pairs. `examples` alternate right and wrong."""
    pairs = len(examples) // 2
    widths = [2 * max(len(examples[2 * pair]), len(examples[2 * pair + 1])) for pair in range(pairs)]
    sums = {"loss": 0.0, "pair_accuracy": 0.0}
    dealt = batches.deal(widths, settings.micro_tokens)  # a pair is never split
    for chosen in ranks.accumulating(orm, dealt):
        batch = batches.collate(examples, [2 * pair + side for pair in chosen for side in (0, 1)], orm.device)
        right, wrong = orm.scores(batch.ids, batch.lengths)[: len(batch.rows)].view(-1, 2).unbind(dim=1)
        loss = margin_loss(right, wrong, settings.margin).sum() / pairs
        loss.backward()
        sums["loss"] += loss.item()
        sums["pair_accuracy"] += (right > wrong).sum().item() / pairs
    return metrics.total(sums)


def scored(orm: Transformer, groups: Groups, tokenizer: Tokenizer, micro_tokens: int) -> ranking.Scored:
    examples = [to_example(response, tokenizer) for group in groups for response in group]
    scores = iter(orm_scores(orm, examples, micro_tokens))
    return [(np.array([next(scores) for _ in g]), np.array([r.correct for r in g])) for g in groups]


def validate(orm: Transformer, groups: Groups, tokenizer: Tokenizer, micro_tokens: int) -> dict[str, float]:
    """RM@k: how often the top-scored of a problem's k responses is right. Tied responses share."""
    found = scored(orm, groups, tokenizer, micro_tokens)
    mean, std = ranking.constants(found)
    top = metrics.mean(float(right[scores == scores.max()].mean()) for scores, right in found)
    chance = metrics.mean(float(right.mean()) for _, right in found)
    return {"rm_at_k": top, "random_at_k": chance, "score_mean": mean, "score_std": std}


def split_problems(responses: Sequence[Response], settings: Settings) -> tuple[Groups, Groups]:
    """The problems that give pairs to learn from, and those held out."""
    groups = mixed_problems(responses)
    if len(groups) < 2:
        raise UserError(
            f"{len(groups)} problems have both right and wrong responses, and the ORM needs 2 or more; "
            "with another --out, use more --samples, or problems that the model sometimes solves"
        )
    groups = batches.batch_at(groups, 1, len(groups), settings.seed)  # shuffled
    held = min(max(1, round(settings.held_out * len(groups))), len(groups) - 1)
    metrics.say(f"{len(groups) - held} problems give pairs, and {held} more are held out")
    return groups[held:], groups[:held]


def train(settings: Settings) -> None:
    run = checkpoint.Run(settings, "reward", FILES)
    rows = read_problems(settings.data, settings)
    tokenizer = coat.stage_tokenizer(settings, show=rows, add_actions=True)
    longest = min(settings.max_length, model.architecture(settings.model).context)
    with run:  # takes --out
        if checkpoint.is_finished(run.folder):
            return
        sampled = sample.read_or_sample(rows, settings, run.folder / FILES[-1], mixed=True)
        fitting = batches.that_fit(sampled, lambda r: len(to_example(r, tokenizer)), longest, "--max-length")
        groups, held_out = split_problems(fitting, settings)
        overlap.record(run.folder, run.origin, (coat.problem_text(g[0].problem) for g in groups + held_out))
        steps = settings.steps or math.ceil(settings.epochs * len(groups) / settings.batch_size)

        how = settings.for_loading(run.device, run.dtype)
        orm = model.load(settings.model, tokenizer, head="scalar", new_head=True, **how)
        orm.mean, orm.std = 0.0, 1.0  # the margin is on raw scores
        optimizer, config = optimize.adam(orm), model.export_config(orm, run.dtype)
        for step in run.restore({"orm": (orm, optimizer)}, steps, config, tokenizer):
            log, rng = dict[str, float](), np.random.default_rng([settings.seed, step])
            with metrics.timed(log, "update"):
                batch = batches.batch_at(groups, step, settings.batch_size, settings.seed)
                examples = [to_example(r, tokenizer) for group in batch for r in draw_pair(group, rng)]
                log |= backward(orm, examples, settings)
                log |= optimize.descend(optimizer, settings.lr, log["loss"], step, steps, settings)
            run.record(step, log)
            if checkpoint.due(step, settings.eval_every, steps):
                run.row |= (log := validate(orm, held_out, tokenizer, settings.micro_tokens))
                metrics.say(f"step {step}: RM@k {log['rm_at_k']:.3f}, by chance {log['random_at_k']:.3f}")
            for folder in run.folders_for_model("rm_at_k"):
                found = scored(orm, held_out, tokenizer, settings.micro_tokens)
                orm.mean, orm.std = ranking.constants(found)
                model.save(orm, tokenizer, folder, run.dtype)
                orm.mean, orm.std = 0.0, 1.0
                ranking.write(folder, found, [*run.logged, run.row], settings.batch_size, len(groups))
            run.end_step()  # logs the row, and saves when due; after SIGTERM it saves and exits
        ranks.on_first(lambda: atomic.publish(run.folder / "best", run.folder / "model"))


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(train, Settings, "reward", argv)


if __name__ == "__main__":
    main()

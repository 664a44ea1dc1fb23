"""Format tuning: teach a base model the actions by imitation.

    python sft.py --model Qwen/Qwen2.5-Math-7B --data demonstrations.jsonl --out runs/sft
    torchrun --nproc_per_node=8 sft.py ...   # the same, sharded

It serves every other supervised stage too: round 2, distillation, and problems that carry a
worked `solution`. The action tokens are added if the model lacks them. The loss covers the whole
response, wrong steps and the end token included, and never the prompt.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch

import coat
import model
from model import Transformer
from support import cli, metrics
from support.data import overlap
from support.data.problems import Problem, read_problems
from support.errors import UserError
from support.models import prompts
from support.models.tokenizer import END_TOKENS
from support.settings import FREE, Count, Inputs, Positive, Rate, Training, Whole
from support.training import batches, checkpoint, optimize, ranks
from support.training.batches import Example


@dataclass(frozen=True, kw_only=True)
class Settings(Training):
    lr: Positive = Rate(2e-5, 2e-4)  # peak learning rate (paper); with LoRA, 2e-4
    batch_size: Count = 128  # demonstrations in an update (paper)
    epochs: Positive = 2.0  # passes over the data (paper)
    steps: Whole = 0  # updates, cycling the data; 0 lets --epochs decide
    max_length: Count = 4096  # longer demonstrations are dropped, never cut (paper)
    continue_only: bool = False  # teach each demonstration without its search: plain chain of thought
    eval_data: Inputs = ()  # demonstrations to validate on; the model with the lowest loss is kept in best/
    eval_every: Annotated[Count, FREE] = 50  # steps between validations


def to_example(row: Problem, tokenizer: coat.Tokenizer) -> Example:
    """A demonstration, or else a problem's worked solution with a continue token between its steps."""
    response = row.extra.get("response")
    if response is None and row.solution and (row.answer or not tokenizer.wants_box):
        response = coat.join_steps(coat.worked_steps(row, tokenizer.wants_box))
    if not isinstance(response, str) or not response.strip():
        raise UserError(f"{row.where}: nothing to learn from: it needs a response, or a solution and answer")
    prefix = tokenizer.encode_response(coat.prefix_of(row, response), row.extra.get("prefix_ids"))
    for end in END_TOKENS:  # some files spell out the end of the turn
        response = response.rstrip().removesuffix(end) if response.rstrip().endswith(end) else response
    prompt = tokenizer.encode_prompt(coat.problem_text(row))
    response = response if prefix else tokenizer.as_reply(response)  # a thought, as the chat template has it
    ids = tokenizer.encode_response(response, row.extra.get("response_ids"))
    return Example(prompt, [*prefix, *ids, tokenizer.eos_id])


def as_chain_of_thought(row: Problem) -> Problem:
    if not isinstance(response := row.extra.get("response"), str):
        return row
    plain = coat.join_steps(coat.without_search(coat.split_steps(coat.prefix_of(row, response) + response)))
    extra = {name: value for name, value in row.extra.items() if not name.startswith("prefix")}
    return replace(row, extra=extra | {"response": plain})


def backward(policy: Transformer, examples: Sequence[Example], micro_tokens: int) -> float:
    """Accumulate the gradient of the mean negative log-likelihood per response token, and return it.

    The mean is over the whole batch on all ranks, so how it is split changes nothing.
    """
    tokens = sum(len(example.response) for example in examples)
    total = 0.0
    for batch in batches.micro_batches(examples, micro_tokens, policy.device, learner=policy):
        loss = -policy.logprobs(batch.ids, batch.is_response)[0].sum() / tokens
        loss.backward()
        total += loss.item()
    return sum(ranks.gather(total))


def validate(policy: Transformer, examples: Sequence[Example], micro_tokens: int) -> float:
    logprobs = batches.per_example(
        lambda batch: policy.logprobs(batch.ids, batch.is_response)[0], examples, micro_tokens, policy.device
    )
    return -torch.cat(logprobs).mean().item()


def read_demonstrations(tokenizer: coat.Tokenizer, settings: Settings) -> list[Problem]:
    rows = read_problems(settings.data, settings, need=["problem"])
    ended = [row for row in rows if str(row.extra.get("finished")).lower() not in ("false", "0")]
    if not ended:
        raise UserError(f"every response in {', '.join(settings.data)} was cut off")
    if len(ended) < len(rows):
        metrics.say(f"dropped {len(rows) - len(ended)} responses that were cut off, and so teach no end")
    if settings.continue_only:
        ended = list(map(as_chain_of_thought, ended))
    longest = min(settings.max_length, model.architecture(settings.model).context)
    return batches.that_fit(ended, lambda row: len(to_example(row, tokenizer)), longest, "--max-length")


def train(settings: Settings) -> None:
    run = checkpoint.Run(settings, "sft")
    tokenizer = coat.stage_tokenizer(settings, add_actions=True)
    rows, held_out = read_demonstrations(tokenizer, settings), []
    prompts.show(tokenizer, coat.problem_text(rows[0]), rows[0].answer, settings)
    if settings.eval_data:
        held_out = read_demonstrations(tokenizer, replace(settings, data=settings.eval_data, limit=0))
    steps = settings.steps or math.ceil(settings.epochs * len(rows) / settings.batch_size)
    with run:  # takes --out
        if checkpoint.is_finished(run.folder):
            return
        overlap.record(run.folder, run.origin, map(coat.problem_text, rows), held_out, coat.problem_text)
        policy = model.load(settings.model, tokenizer, **settings.for_loading(run.device, run.dtype))
        optimizer, config = optimize.adam(policy), model.export_config(policy, run.dtype)
        for step in run.restore({"policy": (policy, optimizer)}, steps, config, tokenizer):
            log: dict[str, float] = {}
            with metrics.timed(log, "update"):
                batch = batches.batch_at(rows, step, settings.batch_size, settings.seed)
                loss = backward(policy, [to_example(row, tokenizer) for row in batch], settings.micro_tokens)
                log |= optimize.descend(optimizer, settings.lr, loss, step, steps, settings)
            run.record(step, log)
            if held_out and checkpoint.due(step, settings.eval_every, steps):
                examples = [to_example(row, tokenizer) for row in held_out]
                run.row["val_loss"] = validate(policy, examples, settings.micro_tokens)
            for folder in run.folders_for_model("val_loss", lowest=True):
                model.save(policy, tokenizer, folder, run.dtype)
            run.end_step()  # logs the row, and saves when due; after SIGTERM it saves and exits
        model.save(policy, tokenizer, run.folder / "model", run.dtype)


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(train, Settings, "sft", argv)


if __name__ == "__main__":
    main()

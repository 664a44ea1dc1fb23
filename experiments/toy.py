"""The built-in task's problems, and a tiny base model for them, trained from random weights.

    python -m experiments.toy --out runs/toy   # model/, train.jsonl, validation.jsonl, test.jsonl

The base model guesses carelessly, and can finish a check that someone else began. It never begins
one, and never proposes a second guess. experiments/tasks/puzzles.py has the task.
"""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tokenizers
import torch

import coat
import model
from experiments.tasks.puzzles import LEVELS, MIRRORS, OPERATIONS, VALUES, draw_puzzle, problems
from experiments.tasks.puzzles import critic as critic  # recipes name it as experiments.toy:critic
from support import cli
from support.errors import UserError
from support.fast import cpu
from support.outputs import atomic, runs
from support.settings import FREE, Count, NonNegative, Positive, Share, Training, Whole, flag, require
from support.training import batches, checkpoint, optimize


@dataclass(frozen=True, kw_only=True)
class Settings:
    out: Annotated[str, FREE] = ""  # where the model and the problems go
    seed: Whole = 0  # decides the problems, the first weights and the lessons
    train_problems: Count = 12000  # rows of train.jsonl
    test_problems: Count = 2000  # rows of test.jsonl, and of validation.jsonl
    levels: tuple[Count, ...] = LEVELS  # operations in a problem
    beyond: tuple[Count, ...] = ()  # levels that only the base meets; tested in beyond.jsonl
    mirrors: bool = False  # two operations are "take it from N", which makes the number hard to estimate
    spread: Whole = 4  # the base model is taught guesses that are up to this far out
    width: Count = 64  # of the model
    layers: Count = 3  # of the model
    steps: Count = 2400  # updates
    batch_size: Count = 24  # lessons in an update
    lr: Positive = 3e-3  # peak learning rate
    warmup: Share = 0.03  # share of the updates over which the learning rate rises
    lr_floor: NonNegative = 0.03  # the cosine ends at this share of the peak
    save_every: Annotated[Count, FREE] = 500  # steps between checkpoints


_Batch = Callable[[int], Sequence[Sequence[tuple[str, float]]]]
END, UNKNOWN = "<|endoftext|>", "<|unknown|>"
PHRASES = ["I think of a number", ", and get ", ". What is it?", "It is \\boxed{", "So it is \\boxed{", "}."]
PHRASES += ["Check: ", ". I wanted ", ": right.", ": too low.", ": too high.", "Try ", ".", "\n\n"]


def make_tokenizer(mirrors: bool = False) -> coat.Tokenizer:
    """One token for each number, operation and phrase. The prompt is the bare problem."""
    used = [operation for operation in OPERATIONS.values() if mirrors or operation not in MIRRORS]
    pieces = [*map(str, VALUES), *PHRASES, *(op.words for op in used), *(op.sign for op in used)]
    vocabulary = {piece: index for index, piece in enumerate([END, UNKNOWN, *pieces])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=UNKNOWN))
    longest_first = "|".join(map(re.escape, sorted(pieces, key=len, reverse=True)))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex(longest_first + r"|[\s\S]"), "isolated"
    )
    backend.decoder = tokenizers.decoders.Fuse()
    return coat.Tokenizer(backend, {"eos_token": END, "unk_token": UNKNOWN, coat.MARKER: coat.PLACE})


def make_model(tokens: int, settings: Settings) -> model.Transformer:
    config = {
        "model_type": "llama",
        "vocab_size": tokens,
        "hidden_size": settings.width,
        "intermediate_size": 3 * settings.width,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.width // 16,
        "max_position_embeddings": 512,
        "rope_theta": 100000.0,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    base = model.Transformer(model.read_architecture(config, "the toy"))
    generator = torch.Generator().manual_seed(settings.seed)
    for parameter in base.parameters():
        if parameter.dim() == 2:
            torch.nn.init.normal_(parameter, std=0.05, generator=generator)
    return base


def lesson(
    rng: random.Random, spread: int, levels: Sequence[int] = LEVELS, mirrors: bool = False
) -> list[tuple[str, bool]]:
    """A text for the base model, as (part, whether it is taught).

    The choice to check and the next guess are given, never taught: those are the search, which
    the model is to learn from the method.
    """
    puzzle = draw_puzzle(rng, "train", levels, mirrors)
    near = [
        guess
        for guess in range(puzzle.secret - spread, puzzle.secret + spread + 1)
        if puzzle.can_check(guess)
    ]
    guess = rng.choice(near)
    parts = [(puzzle.text(), False), (f"It is \\boxed{{{guess}}}.", True)]

    def check(chance: float) -> None:
        if rng.random() < chance:
            parts.extend([("\n\nCheck: ", False), (puzzle.check(guess), True)])

    # A restart state can ask for a check after any step, so a few lessons have one in each odd place.
    for _ in range(rng.choice([1, 1, 1, 2, 3, 4])):
        check(1.0)
        check(0.1)
        if guess == puzzle.secret:
            parts += [("\n\n", False), (f"So it is \\boxed{{{guess}}}.", True)]
            if rng.random() < 0.6:
                break
            continue
        guess = puzzle.secret if rng.random() < 0.3 else rng.choice(near)
        parts.append((f"\n\nTry {guess}.", False))
        if rng.random() < 0.85:
            parts += [("\n\n", False), (f"It is \\boxed{{{guess}}}.", True)]
    if rng.random() < 0.1:
        del parts[2:]
    _, last_is_taught = parts[-1]
    return [*parts, (END, True)] if last_is_taught else parts


def backward(
    base: model.Transformer, tokenizer: coat.Tokenizer, lessons: Sequence[Sequence[tuple[str, float]]]
) -> float:
    """Accumulate the gradient of the mean negative log-likelihood, each part at its weight. 0 is untaught."""
    rows = [
        [(token, weight) for text, weight in parts for token in tokenizer.markup(text)] for parts in lessons
    ]
    count, total = sum(weight for row in rows for _, weight in row), 0.0
    for group in batches.group_by_length([len(row) for row in rows], budget=1600):
        ids = batches.pad([[token for token, _ in rows[index]] for index in group], model.CPU)
        taught = batches.pad([[weight > 0 for _, weight in rows[index]] for index in group], model.CPU)
        weights = torch.tensor([float(weight) for index in group for _, weight in rows[index] if weight])
        loss = -(weights * base.logprobs(ids, taught.bool())[0]).sum() / count
        loss.backward()
        total += loss.item()
    return total


def teach(
    run: Path, role: str, net: model.Transformer, tokenizer: coat.Tokenizer, batch: _Batch, settings: Any
) -> None:
    """Train on each step's batch of lessons, and save the model. `role` is its name in checkpoints."""
    names = ("warmup", "lr_floor", "save_every")
    schedule = {name: getattr(settings, name, getattr(Settings, name)) for name in names}
    optimizer, how = optimize.adam(net), Training(out=str(run), device="cpu", **schedule)
    with checkpoint.Run(how) as training:
        config = model.export_config(net, training.dtype)
        for step in training.restore({role: (net, optimizer)}, settings.steps, config, tokenizer):
            loss = backward(net, tokenizer, batch(step))
            training.record(step, optimize.descend(optimizer, settings.lr, loss, step, settings.steps, how))
            training.end_step()
    model.save(net, tokenizer, run / "model")


def write_problems(folder: Path, settings: Settings) -> None:
    def write(name: str, split: str, count: int, levels: Sequence[int]) -> None:
        rows = problems(split, count, settings.seed, levels, settings.mirrors)
        atomic.write_jsonl(folder / f"{name}.jsonl", rows)

    write("train", "train", settings.train_problems, settings.levels)
    for split, beyond in (("validation", "beyond_validation"), ("test", "beyond")):
        write(split, split, settings.test_problems, settings.levels)
        if settings.beyond:
            write(beyond, split, settings.test_problems, settings.beyond)


def train(settings: Settings) -> None:
    require(settings, "out")
    if settings.width % 16:
        raise UserError(f"--width must be a multiple of 16, the width of a head, not {settings.width}")
    for name in ("train_problems", "test_problems"):
        if getattr(settings, name) > 100_000:
            raise UserError(f"{flag(name)} must be 100000 or less: the task has only so many problems")
    if not settings.levels or max(levels := settings.levels + settings.beyond) > 12:
        raise UserError("--levels and --beyond must list levels from 1 to 12")
    if settings.mirrors and min(levels) < 3:
        raise UserError("--mirrors needs levels of 3 or more")
    if set(settings.levels) & set(settings.beyond):
        raise UserError("--beyond must not repeat any of --levels")
    splits = ("train", "validation", "test", "beyond", "beyond_validation")
    runs.refuse_foreign(
        Path(settings.out, "settings.json"), [Path(settings.out, f"{s}.jsonl") for s in splits]
    )
    with runs.claim(settings, "toy", checkpoint.RUN_FILES) as run:
        if checkpoint.is_finished(run):
            return
        write_problems(run, settings)
        cpu.suit(settings.width)
        tokenizer = make_tokenizer(settings.mirrors)
        base = make_model(tokenizer.size, settings)

        def batch(step: int) -> list[list[tuple[str, bool]]]:
            rng = random.Random(f"{settings.seed} lesson {step}")
            return [
                lesson(rng, settings.spread, levels, settings.mirrors) for _ in range(settings.batch_size)
            ]

        teach(run, "base", base, tokenizer, batch, settings)


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(train, Settings, "toy", argv)


if __name__ == "__main__":
    main()

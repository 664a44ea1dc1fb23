"""Tune a toy model to reflect rarely, and at random: a constructed start, on which to test the method.

    python -m experiments.habits --model runs/demo/sft --rate 0.03 --judgement 0 --out runs/habits

--rate is how often the model reflects unprompted, and --judgement is how often it then acts on what its
check says. With poor judgement it makes right answers wrong, as the paper's format-tuned model does (79%
of that model's changed answers go from right to wrong). The paper does not say how often its model reflects.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import coat
import model
from coat import CONTINUE, EXPLORE, REFLECT
from experiments.tasks.puzzles import Puzzle, draw_puzzle
from experiments.toy import END, teach
from support import cli
from support.data import overlap
from support.errors import UserError
from support.outputs import runs
from support.settings import FREE, Count, Input, NonNegative, Positive, Share, Whole, require
from support.training import checkpoint


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: Input = ""  # a model of the built-in task, at its default levels
    out: Annotated[str, FREE] = ""  # the run folder
    seed: Whole = 0  # decides the demonstrations
    rate: Share = 0.03  # chance that a guess is followed by a reflection
    judgement: Share = 0.0  # chance that the check decides what follows it; otherwise coins do
    right_first: Share = 0.95  # share of the demonstrations whose first guess is right
    steps: Count = 200  # updates
    batch_size: Count = 16  # problems in an update
    lr: Positive = 1e-3  # peak learning rate
    warmup: Share = 0.03  # share of the updates over which the learning rate rises
    lr_floor: NonNegative = 0.1  # the cosine ends at this share of the peak


def neighbours(puzzle: Puzzle, guess: int) -> list[int]:
    return [other for other in (guess - 1, guess + 1) if puzzle.can_check(other)] or [guess]


def reflections(puzzle: Puzzle, guess: int, rng: random.Random, settings: Settings) -> str:
    """What follows a guess and a <|reflect|>. Its checks are honest, whatever is then made of them."""
    check = f"Check: {puzzle.check(guess)}"
    if rng.random() < settings.judgement:
        then = min([guess, *neighbours(puzzle, guess)], key=lambda other: abs(other - puzzle.secret))
    else:  # one coin decides between confirming and exploring, and another between up and down
        then = rng.choice([guess, rng.choice(neighbours(puzzle, guess))])
    if then == guess:
        return f"{check}{CONTINUE}So it is \\boxed{{{guess}}}."
    retry = f"{check}{EXPLORE}Try {then}.{CONTINUE}It is \\boxed{{{then}}}."
    if rng.random() < settings.rate:
        return retry + REFLECT + reflections(puzzle, then, rng, settings)
    return retry


def lessons(rng: random.Random, settings: Settings) -> list[list[tuple[str, float]]]:
    """A guess with both its sequels, as (part, weight in the loss).

    The choice to reflect is weighted, not drawn: drawn so seldom, it is learnt at a tenth of its rate.
    """
    puzzle = draw_puzzle(rng, "train")
    right = rng.random() < settings.right_first
    guess = puzzle.secret if right else rng.choice(neighbours(puzzle, puzzle.secret))
    problem, answer = puzzle.text(), f"It is \\boxed{{{guess}}}."
    rest = reflections(puzzle, guess, rng, settings) + END
    return [
        [(problem, 0), (answer, 1), (END, 1 - settings.rate)],
        [(problem + answer, 0), (REFLECT, settings.rate), (rest, 1)],
    ]


def train(settings: Settings) -> None:
    require(settings, "model", "out")
    tokenizer = coat.load_tokenizer(settings.model, add_actions=True)
    if tokenizer.prompt != coat.PLACE:
        raise UserError(f"--model {settings.model} is not the toy: its prompt is not the bare problem")
    with runs.claim(settings, "habits", checkpoint.RUN_FILES) as run:
        if checkpoint.is_finished(run):
            return

        def batch(step: int) -> list[list[tuple[str, float]]]:
            rng = random.Random(f"{settings.seed} habits {step}")
            return [lesson for _ in range(settings.batch_size) for lesson in lessons(rng, settings)]

        problems = (parts[0][0] for step in range(1, settings.steps + 1) for parts in batch(step)[::2])
        overlap.record(run, settings.model, problems)
        teach(run, "policy", model.load(settings.model, tokenizer), tokenizer, batch, settings)


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(train, Settings, "habits", argv)


if __name__ == "__main__":
    main()

"""Restart and Explore (the paper's Algorithm 1): start states cut from the policy's own attempts.

    python rae.py --model runs/sft --data problems.jsonl --out restarts.jsonl    # samples first
    python rae.py --model runs/sft --data responses.jsonl --out restarts.jsonl

A policy that starts only from bare problems seldom practises correcting a mistake. So PPO also starts
partway through earlier attempts, right (D+) and wrong (D-), with <|reflect|> forced. A state is
labelled by whether its attempt ended right; the prefix itself is never checked. States are built once:
the paper found that refreshing them from the improving policy did worse.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

import coat
import model
import sample
from reward import FROM_RIGHT, FROM_WRONG, PLAIN
from support import cli
from support.data.problems import Problem, read_problems
from support.data.responses import Response, by_problem
from support.errors import UserError
from support.metrics import say
from support.outputs import atomic, runs
from support.settings import Count, Whole, require
from support.training import batches, ranks

START_KINDS = {PLAIN: "plain", FROM_RIGHT: "from_right", FROM_WRONG: "from_wrong"}
CHUNK = 2000  # problems that a rank cuts between saves


@dataclass(frozen=True, kw_only=True)
class Settings(sample.Sampling):
    samples: Count = 8  # attempts at each problem, when --data holds problems (paper)
    max_backtrack: Whole = 2  # T: the most steps dropped from the end of an attempt (paper)
    mixed_only: bool = True  # use only problems with a right and a wrong attempt (paper)
    after_solution: bool = False  # cut only where an answer was reflected on; use cut-off ones too (ours)


# Making restart states


def backtrack(steps: Sequence[list[int]], most: int, rng: np.random.Generator) -> list[int]:
    """Drop the last t steps, with t uniform on 0..T. The first step always stays."""
    t = int(rng.integers(min(most, len(steps) - 1) + 1))
    return [token for step in steps[: len(steps) - t] for token in step]


def steps_of(attempt: Response, tokenizer: coat.Tokenizer, after_solution: bool) -> list[list[int]]:
    """An attempt's ids, in the pieces between which it may be cut. There are none if it has no such place."""
    steps = tokenizer.split_ids(tokenizer.encode_whole(attempt))
    if not after_solution:
        return steps
    # Each piece ends with a solution step that the model itself then reflected on.
    reflect, explore = tokenizer.actions[coat.REFLECT], tokenizer.actions[coat.EXPLORE]
    texts = (coat.ACTION_PATTERN.sub("", tokenizer.decode(step)).strip() for step in steps)
    solves = [text and step[0] not in (reflect, explore) for step, text in zip(steps, texts, strict=True)]
    ends = [n for n in range(1, len(steps)) if solves[n - 1] and steps[n][0] == reflect]
    return [list(chain(*steps[begin:end])) for begin, end in pairwise([0, *ends])]


def restart_states(
    attempts: Sequence[Response], tokenizer: coat.Tokenizer, settings: Settings, rng: np.random.Generator
) -> list[dict[str, Any]]:
    """Algorithm 1 for one problem: the problem itself, a state for D+ and a state for D-."""
    problem = attempts[0].problem.row() | {"problem": coat.problem_text(attempts[0].problem)}
    states: list[dict[str, Any]] = [problem | {"prefix": "", "reflect_status": PLAIN}]
    usable = [a for a in attempts if a.text and (a.finished or settings.after_solution)]  # or it has no end
    for status in (FROM_RIGHT, FROM_WRONG):
        pool, steps = [a for a in usable if a.correct == (status == FROM_RIGHT)], list[list[int]]()
        while pool and not steps:
            steps = steps_of(pool.pop(rng.integers(len(pool))), tokenizer, settings.after_solution)
        if steps:
            prefix = [*backtrack(steps, settings.max_backtrack, rng), tokenizer.actions[coat.REFLECT]]
            states.append(problem | {"prefix": tokenizer.decode(prefix), "reflect_status": status})
            if tokenizer.encode_response(states[-1]["prefix"]) != prefix:
                states[-1]["prefix_ids"] = prefix  # PPO must restart from the very ids that were sampled
    return states if len(states) == 3 or not settings.mixed_only else []


# Starting from them, in PPO


@dataclass(frozen=True, slots=True)
class Start:
    problem: Problem
    prefix: Sequence[int]  # the ids of an attempt's beginning and of <|reflect|>; none for a bare problem
    reflect_status: int
    length: int  # tokens in the prompt and the prefix


def reflect_status(row: Problem) -> int:
    status = row.extra.get("reflect_status", PLAIN)
    if str(status).removeprefix("+").removesuffix(".0") not in ("0", "1", "-1"):
        raise UserError(f"{row.where}: reflect_status must be 0, 1 or -1, not {status!r}")
    return int(float(status))


def to_starts(rows: Sequence[Problem], tokenizer: coat.Tokenizer) -> list[Start]:
    def encode(row: Problem) -> tuple[Sequence[int], int, int]:
        (problem, text), status = coat.problem_and_prefix(row), reflect_status(row)
        if status and not text:
            raise UserError(f"{row.where}: its reflect_status earns a bonus, but it has no prefix to restart")
        prefix = array("i", tokenizer.encode_response(text, row.extra.get("prefix_ids")))  # a list is larger
        return prefix, status, len(tokenizer.encode_prompt(problem)) + len(prefix)

    encoded = ranks.divide(lambda share: [encode(row) for row in share], rows)
    return [Start(row, *fields) for row, fields in zip(rows, encoded, strict=True)]


def start_ids(start: Start, tokenizer: coat.Tokenizer) -> list[int]:
    """A restart prefix is part of the prompt: it carries no loss, and a box in it is not graded."""
    return [*tokenizer.encode_prompt(coat.problem_text(start.problem)), *start.prefix]


def read_starts(tokenizer: coat.Tokenizer, settings: sample.Sampling, max_tokens: int) -> list[Start]:
    """Over-long start states are dropped: cutting one could remove the problem, or the forced reflection."""
    starts = to_starts(read_problems(settings.data, settings), tokenizer)
    longest = min(max_tokens, model.architecture(settings.model).context - 1)
    return batches.that_fit(starts, lambda start: start.length, longest, "--max-prompt-tokens")


# The script


def run(settings: Settings) -> None:
    require(settings, "model", "data", "out")
    ranks.start(settings)
    runs.check(settings, "rae")
    rows = read_problems(settings.data, settings)
    tokenizer = coat.stage_tokenizer(settings, show=rows, add_actions=True)

    def make(log: Path) -> list[dict[str, Any]]:
        groups = by_problem(sample.read_or_sample(rows, settings, log, mixed=settings.mixed_only))

        def cut(numbers: Sequence[int]) -> list[list[dict[str, Any]]]:
            rngs = {n: np.random.default_rng([settings.seed, n]) for n in numbers}
            return [restart_states(groups[n], tokenizer, settings, rng) for n, rng in rngs.items()]

        saved = atomic.beside(log, ".states")
        made = runs.in_chunks(cut, range(len(groups)), CHUNK * ranks.count(), saved, "problems cut")
        states = [state for some in made for state in some]
        if not states:
            saved.unlink(missing_ok=True)  # so that --out stays free for other settings
            kind = "attempt that reflects on an answer" if settings.after_solution else "finished attempt"
            raise UserError(
                f"none of the {len(groups)} problems has both a right and a wrong {kind}; "
                "with another --out, use more --samples, easier problems, or --no-mixed-only"
            )
        plain, right, wrong = (sum(s["reflect_status"] == status for s in states) for status in START_KINDS)
        say(f"kept {plain} of {len(groups)} problems, with {right} states in D+ and {wrong} in D-")
        return states

    runs.make_file(settings, "rae", make)


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(run, Settings, "rae", argv)


if __name__ == "__main__":
    main()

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
    after_solution: bool = False  # cut only after a solution step, and use cut-off attempts too (ours)


# Making restart states


def backtrack(steps: Sequence[list[int]], most: int, rng: np.random.Generator) -> list[int]:
    """Drop the last t steps, with t uniform on 0..T. The first step always stays."""
    t = int(rng.integers(min(most, len(steps) - 1) + 1))
    return [token for step in steps[: len(steps) - t] for token in step]


def restart_states(
    attempts: Sequence[Response], tokenizer: coat.Tokenizer, settings: Settings, rng: np.random.Generator
) -> list[dict[str, Any]]:
    """Algorithm 1 for one problem: the problem itself, a state for D+ and a state for D-."""
    problem = attempts[0].problem.row() | {"problem": coat.problem_text(attempts[0].problem)}
    usable = [a for a in attempts if a.finished and a.text]  # one that was cut off has no last step
    if settings.after_solution:  # but it has a whole solution step, if a second step began
        usable += [a for a in attempts if not a.finished and coat.ACTION_PATTERN.search(a.text, 1)]
    right = [attempt for attempt in usable if attempt.correct]
    wrong = [attempt for attempt in usable if not attempt.correct]
    if settings.mixed_only and not (right and wrong):
        return []
    states: list[dict[str, Any]] = [problem | {"prefix": "", "reflect_status": PLAIN}]
    for status, pool in ((FROM_RIGHT, right), (FROM_WRONG, wrong)):
        if pool:
            attempt = pool[rng.integers(len(pool))]
            steps = tokenizer.split_ids(tokenizer.encode_whole(attempt))
            if settings.after_solution:  # reflect and explore steps join the solution step after them
                whole, opener = steps if attempt.finished else steps[:-1], tokenizer.actions[coat.CONTINUE]
                ends = [n for n, step in enumerate(whole, 1) if n == 1 or step[0] == opener]
                steps = [list(chain(*steps[begin:end])) for begin, end in pairwise([0, *ends])]
            prefix = [*backtrack(steps, settings.max_backtrack, rng), tokenizer.actions[coat.REFLECT]]
            states.append(problem | {"prefix": tokenizer.decode(prefix), "reflect_status": status})
            if tokenizer.encode_response(states[-1]["prefix"]) != prefix:
                states[-1]["prefix_ids"] = prefix  # PPO must restart from the very ids that were sampled
    return states


# Starting from them, in PPO


@dataclass(frozen=True, slots=True)
class Start:
    problem: Problem
    prefix: Sequence[int]  # the ids of an attempt's beginning and of <|reflect|>; none for a bare problem
    reflect_status: int


def reflect_status(row: Problem) -> int:
    status = row.extra.get("reflect_status", PLAIN)
    if str(status).removeprefix("+").removesuffix(".0") not in ("0", "1", "-1"):
        raise UserError(f"{row.where}: reflect_status must be 0, 1 or -1, not {status!r}")
    return int(float(status))


def to_start(row: Problem, tokenizer: coat.Tokenizer) -> Start:
    prefix = tokenizer.encode_response(coat.problem_and_prefix(row)[1], row.extra.get("prefix_ids"))
    return Start(row, array("i", prefix), reflect_status(row))  # a list would take ten times the memory


def start_ids(start: Start, tokenizer: coat.Tokenizer) -> list[int]:
    """A restart prefix is part of the prompt: it carries no loss, and a box in it is not graded."""
    return [*tokenizer.encode_prompt(coat.problem_text(start.problem)), *start.prefix]


def read_starts(tokenizer: coat.Tokenizer, settings: sample.Sampling, max_tokens: int) -> list[Start]:
    """Over-long start states are dropped: cutting one could remove the problem, or the forced reflection."""
    starts = [to_start(row, tokenizer) for row in read_problems(settings.data, settings)]
    if bare := [start.problem for start in starts if start.reflect_status and not start.prefix]:
        say(f"warning: {len(bare)} restart states have a reflect_status but no prefix; see {bare[0].where}")
    longest = min(max_tokens, model.architecture(settings.model).context - 1)
    return batches.that_fit(starts, lambda s: len(start_ids(s, tokenizer)), longest, "--max-prompt-tokens")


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
            raise UserError(
                f"none of the {len(groups)} problems has both a right and a wrong finished attempt; "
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

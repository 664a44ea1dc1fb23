"""Measure accuracy, self-correction and length.

    python evaluate.py --model runs/ppo --data gsm8k math500 mine.jsonl --out runs/eval
    python evaluate.py --responses responses.jsonl --out runs/eval   # grade again, with no model

It writes results.json, with an entry for each data file, and responses.jsonl, with a row for each response.
docs/evaluation.md explains every figure.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, TypeVar

import coat
import sample
from support import cli
from support.data import overlap
from support.data.formats import data_name
from support.data.layouts import paper_figures
from support.data.problems import Problem, read_problems
from support.data.responses import Check, Response, by_problem, checker, count_over_limit, grade_all, ungraded
from support.errors import UserError
from support.grading import boxes, final_answer, same_answer
from support.metrics import mean, wilson_interval
from support.outputs import atomic, runs
from support.outputs.tables import results_table
from support.settings import FREE, Count, Input, NonNegative, require
from support.training import ranks

A = TypeVar("A")
FILES = ("results.json", "responses.jsonl", "responses.partial")


@dataclass(frozen=True, kw_only=True)
class Settings(sample.Sampling):
    responses: Input = ""  # a file of responses to grade, in place of --model and --data
    temperature: NonNegative = 0.0  # 0 is greedy (paper)
    max_new_tokens: Count = 4096  # a response that is cut off here counts as wrong
    train_data: Annotated[tuple[str, ...], FREE] = ()  # warn if a test problem occurs in these files


def stated_answer(text: str) -> str | None:
    """The content of the last box or, for tasks that ask for <answer> tags, of the last such tags."""
    if (box := final_answer(text)) is not None:
        return box
    tagged = re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", text, re.DOTALL)
    return tagged[-1].strip() if tagged else None


def flip(response: Response, check: Check) -> str | None:
    """How a finished response changed its answer, or None if it did not.

    We grade the text before a reflection, and compare that with the grade of the whole response. We use the
    first reflection that follows an answer, or the very first one if the response has no box and no tags.
    """
    text, after = response.text, stated_answer(response.text)
    reflected = (text[: match.start()] for match in re.finditer(re.escape(coat.REFLECT), text))
    earlier = next((part for part in reflected if after is None or stated_answer(part) is not None), None)
    if earlier is None or not response.finished:
        return None
    was_right, before = check(earlier, response.problem) == 1, stated_answer(earlier)
    if was_right != response.correct:
        return "right_to_wrong" if was_right else "wrong_to_right"
    if was_right or before == after or same_answer(before or "", after or "", response.problem.grading):
        return None
    return "wrong_to_wrong"


def accuracy_and_length(responses: Sequence[Response]) -> dict[str, Any]:
    """`n` counts responses. The interval counts problems, since a problem's samples are not independent."""
    accuracy, problems = mean(response.correct for response in responses), len(by_problem(responses))
    lengths = [response.tokens for response in responses if response.tokens is not None]
    return {
        "accuracy": accuracy,
        "mean_score": mean(response.score for response in responses),
        "interval": wilson_interval(accuracy, problems),
        "n": len(responses),
        "problems": problems,
        "mean_tokens": mean(lengths) if lengths else None,
    }


def pass_at_k(groups: Sequence[Sequence[Response]]) -> dict[str, float]:
    """The chance that one of k samples is right. Its unbiased estimate is 1 - C(wrong, k) / C(all, k)."""
    fewest = min(map(len, groups))
    counts = [(sum(not response.correct for response in group), len(group)) for group in groups]
    ks = sorted({fewest, *(2**power for power in range(fewest.bit_length()))})
    return {str(k): mean(1 - math.comb(wrong, k) / math.comb(n, k) for wrong, n in counts) for k in ks}


def summarise(name: str, responses: Sequence[Response], check: Check) -> dict[str, Any]:
    flips = Counter(flip(response, check) for response in responses)
    decided = flips["wrong_to_right"] + flips["right_to_wrong"]  # the paper leaves wrong-to-wrong out
    levels = {response.problem.level for response in responses} - {None}
    groups = by_problem(responses)
    pass_at = pass_at_k(groups)
    # The paper's figures apply only to a whole benchmark. It may repeat a problem, so we count its rows.
    paper = paper_figures(name, len(responses) // min(map(len, groups)))
    return {
        **accuracy_and_length(responses),
        "pass_at": pass_at,
        **{kind: flips[kind] for kind in ("wrong_to_right", "right_to_wrong", "wrong_to_wrong")},
        "wrong_to_right_share": flips["wrong_to_right"] / decided if decided else None,
        "cut_off": mean(not response.finished for response in responses),
        "no_box": mean(not boxes(response.text) for response in responses),
        "over_limit": count_over_limit(responses),
        "actions": {coat.action_name(a): mean(r.text.count(a) for r in responses) for a in coat.ACTIONS},
        "by_level": {
            str(level): accuracy_and_length([r for r in responses if r.problem.level == level])
            for level in sorted(levels, key=lambda level: (len(str(level)), str(level)))
        },
        **({"paper": {"satori": paper.satori / 100, "round2": paper.round2 / 100}} if paper else {}),
    }


def read_named(settings: Settings) -> list[tuple[str, Problem]]:
    """Each row to evaluate, with the name under which its file appears in the results."""
    if settings.responses:
        rows = read_problems([settings.responses], settings, need=["answer"])
        return [(str(row.extra.get("data", data_name(settings.responses))), row) for row in rows]
    names = {source: data_name(source) for source in settings.data}
    uses = Counter(names.values())
    return [
        (name if uses[name] == 1 else source, problem)
        for source, name in names.items()
        for problem in read_problems([source], settings)
    ]


def grouped(named: Iterable[tuple[str, A]]) -> dict[str, list[A]]:
    groups: dict[str, list[A]] = {}
    for name, item in named:
        groups.setdefault(name, []).append(item)
    return groups


def write_results(out: Path, graded: Sequence[tuple[str, Response]], check: Check) -> None:
    results = {name: summarise(name, some, check) for name, some in grouped(graded).items()}
    rows = (response.row() | {"data": name} for name, response in graded)
    atomic.write_jsonl(out / "responses.jsonl", rows)
    atomic.write_json(out / "results.json", results)
    print(results_table(results))


def adopt_responses(out: Path, samples: int) -> None:
    """If the sampler's log does not say which problems it answers, a finished responses.jsonl does."""
    asked = (row.get("problem", "") for row in islice(atomic.read_log(out / FILES[1]), 0, None, samples))
    if (out / FILES[-1]).exists():
        ranks.on_first(lambda: runs.note_questions(out / FILES[-1], asked, replace=False))


def warn_of_overlap(named: Sequence[tuple[str, Problem]], settings: Settings) -> None:
    training = read_problems(settings.train_data, replace(settings, limit=0), need=["problem"])
    seen = overlap.trained_on(settings.model) | {overlap.digest(coat.problem_text(row)) for row in training}
    for name, problems in grouped(named).items():
        overlap.warn(name, problems, seen, coat.problem_text)


def run(settings: Settings) -> None:
    if settings.responses and (settings.model or settings.data):
        raise UserError("give either --responses, or --model and --data")
    require(settings, *(["out"] if settings.responses else ["model", "data", "out"]))
    ranks.start(settings)
    runs.check(settings, "evaluate", FILES)
    check, named = checker(settings.verifier), read_named(settings)
    names, rows = zip(*named, strict=True)
    warn_of_overlap(named, settings)

    with runs.claim(settings, "evaluate", FILES) as out:
        if settings.responses:
            responses = [ungraded(row) for row in rows]
        else:
            coat.stage_tokenizer(settings, show=rows)
            adopt_responses(out, settings.samples)
            responses = sample.sample_responses(rows, settings, out / FILES[-1])
            names = tuple(name for name in names for _ in range(settings.samples))
        responses = grade_all(responses, check)  # again, in case the grader has changed since sampling
        ranks.on_first(lambda: write_results(out, list(zip(names, responses, strict=True)), check))


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(run, Settings, "evaluate", argv)


if __name__ == "__main__":
    main()

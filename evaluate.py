"""Measure accuracy, self-correction and length.

    python evaluate.py --model runs/ppo --data gsm8k math500 mine.jsonl --out runs/eval
    python evaluate.py --responses responses.jsonl --out runs/eval   # grade again, with no model

It writes results.json, with an entry for each data file, and responses.jsonl, with a row for each response.
docs/evaluation.md explains every figure.
"""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import coat
import sample
from support import cli
from support.data import overlap
from support.data.fields import own_verifier
from support.data.formats import data_name
from support.data.layouts import paper_figures
from support.data.problems import Problem, read_problems
from support.data.responses import Check, Response, by_problem, checker, count_over_limit, grade_all, ungraded
from support.errors import UserError
from support.grading import boxes, same_answer
from support.grading.braces import OPENS
from support.metrics import mean
from support.outputs import atomic, estimates, runs
from support.outputs.estimates import accuracy_and_length, grouped, stated_answer
from support.outputs.tables import results_table
from support.settings import FREE, Count, Input, NonNegative, Whole, flag, require
from support.training import ranks

FILES = ("results.json", "responses.jsonl", "responses.partial")
CHECKS = ("wrong_rejected", "wrong_kept", "right_rejected", "right_kept")
Seen = dict[str, int]  # for each data file, how many of its problems were trained on


@dataclass(frozen=True, kw_only=True)
class Settings(sample.Sampling):
    responses: Input = ""  # a file of responses to grade, in place of --model and --data
    temperature: NonNegative = 0.0  # 0 is greedy (paper)
    max_new_tokens: Count = 4096  # a response that is cut off here counts as wrong
    train_data: Annotated[tuple[str, ...], FREE] = ()  # count the test problems that occur in these files
    force_reflections: Whole = 0  # put <|reflect|> in place of a response's first N end tokens

    def __post_init__(self) -> None:
        super().__post_init__()
        copies = self.samples > 1 and not self.temperature and not self.responses
        if copies and not Path(self.out, FILES[-1]).exists():  # a run that has begun so may finish
            raise UserError("greedy --samples would all be the same: give a --temperature above 0")


class Answer(NamedTuple):
    text: str  # what the grader is given
    stated: str  # the answer in it, or "" if there is none
    rejected: bool  # a reflection follows it, and the next action is to explore


def answers(response: Response, marked: bool) -> list[Answer]:
    """What stands between each reflection and the one before it, and last, what follows them all.

    Answers are `marked` by a box or by tags. If they are not, all but the reflection and its hint is one.
    Of a restart state, only the answer before its forced reflection is read.
    """
    prefix = coat.problem_and_prefix(response.problem)[1]
    parts, found = OPENS.sub("", prefix + response.text).split(coat.REFLECT), []  # a thought has attempts too
    for index in range(prefix.removesuffix(coat.REFLECT).count(coat.REFLECT), len(parts)):
        steps = [step for step in coat.split_steps(parts[index]) if step.action or index == 0]
        work = steps[1:] if steps[1:] and steps[0].action == coat.EXPLORE else steps
        text = parts[index] if marked else coat.join_steps(work)
        stated = stated_answer(text) or "" if marked else " ".join(step.text for step in work)
        action = coat.ACTION_PATTERN.search(parts[index + 1]) if index + 1 < len(parts) else None
        found.append(Answer(text, " ".join(stated.split()), action is not None and action[0] == coat.EXPLORE))
    return found


def flip(response: Response, check: Check) -> str | None:
    """How a finished response changed its answer after its first attempt, or None if it did not."""
    after = stated_answer(response.text)
    first = next((each for each in answers(response, marked=after is not None)[:-1] if each.stated), None)
    if first is None or not response.finished:
        return None
    was_right = check(first.text, response.problem) == 1
    if was_right != response.correct:
        return "right_to_wrong" if was_right else "wrong_to_right"
    if was_right or after is None or first.stated.split() == after.split():
        return None
    same = not response.problem.verifier and same_answer(first.stated, after, response.problem.grading)
    return None if same else "wrong_to_wrong"


def measure_checks(responses: Sequence[Response], verifier: str = "") -> dict[str, Any]:
    """Do the reflections tell right attempts from wrong ones? An attempt is an answer that one follows."""
    check, own = checker(verifier), own_verifier(verifier)
    typical = [
        response for response in responses if response.correct
    ] or responses  # they show the task's form
    marked = not own or mean(stated_answer(response.text) is not None for response in typical) >= 0.5
    cases, counts = [], Counter[str]()

    def is_among(answer: str, seen: dict[str, None], grading: str) -> bool:
        """Other spellings are looked for among the last few only, which keeps the cost linear."""
        recent = islice(reversed(seen), 0 if own else 8)
        return answer in seen or any(same_answer(answer, other, grading) for other in recent)

    for problem, response in ((n, r) for n, group in enumerate(by_problem(responses)) for r in group):
        *reflected, last = answers(response, marked)
        attempts, seen = [answer for answer in reflected if answer.stated], dict[str, None]()
        right = [check(attempt.text, response.problem) == 1 for attempt in attempts]
        for place, attempt in enumerate(attempts):
            cases.append((problem, place, not right[place], attempt.rejected))
            counts[
                f"{'right' if right[place] else 'wrong'}_{'rejected' if attempt.rejected else 'kept'}"
            ] += 1
            counts["repeated"] += is_among(attempt.stated, seen, response.problem.grading)
            seen[attempt.stated] = None
        counts["first right"] += right[0] if attempts else response.correct
        counts["no answer"] += len(reflected) - len(attempts)
        checked = is_among(last.stated, seen, response.problem.grading) if last.stated else bool(attempts)
        counts["unchecked"] += response.finished and not response.correct and not checked
    return {
        "checks": {kind: counts[kind] for kind in CHECKS},
        "checks_p_value": estimates.association_p_value(cases),
        "first_attempt_accuracy": counts["first right"] / len(responses),
        "unchecked_wrong": counts["unchecked"] / len(responses),
        "repeated_attempts": counts["repeated"] / len(cases) if cases else None,
        "reflections_without_answer": counts["no answer"],
    }


def summarise(name: str, responses: Sequence[Response], seen: Seen, settings: Settings) -> dict[str, Any]:
    check = checker(settings.verifier)
    flips = Counter(flip(response, check) for response in responses)
    decided = flips["wrong_to_right"] + flips["right_to_wrong"]  # the paper leaves wrong-to-wrong out
    levels = grouped((str(r.problem.level), r) for r in responses if r.problem.level is not None)
    groups = by_problem(responses)
    starts = grouped(
        ((n, coat.problem_and_prefix(r.problem)), r) for n, some in enumerate(groups) for r in some
    )
    sampled = settings.responses or settings.temperature  # a greedy answer to a repeated problem is a copy
    # The paper's figures apply only to a whole benchmark. It may repeat a problem, so we count its rows.
    paper = paper_figures(name, len(responses) // min(map(len, groups)))
    return {
        **accuracy_and_length(responses),
        "pass_at": estimates.pass_at_k([*starts.values()] if sampled else [[r] for r in responses]),
        "accuracy_by_budget": estimates.accuracy_by_budget(responses),
        **measure_checks(responses, settings.verifier),
        **{kind: flips[kind] for kind in ("wrong_to_right", "right_to_wrong", "wrong_to_wrong")},
        "wrong_to_right_share": flips["wrong_to_right"] / decided if decided else None,
        "cut_off": mean(not response.finished for response in responses),
        "no_box": mean(not boxes(response.text) for response in responses),
        "over_limit": count_over_limit(responses),
        "overlap": seen.get(name),
        "actions": {coat.action_name(a): mean(r.text.count(a) for r in responses) for a in coat.ACTIONS},
        "by_level": {key: accuracy_and_length(levels[key]) for key in sorted(sorted(levels), key=len)},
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


def write_results(out: Path, graded: Sequence[tuple[str, Response]], seen: Seen, settings: Settings) -> None:
    results = {name: summarise(name, some, seen, settings) for name, some in grouped(graded).items()}
    rows = (response.row() | {"data": name} for name, response in graded)
    atomic.write_jsonl(out / "responses.jsonl", rows)
    atomic.write_json(out / "results.json", results)
    print(results_table(results))


def adopt_responses(out: Path, samples: int) -> None:
    """If the sampler's log does not say which problems it answers, a finished responses.jsonl does."""
    asked = (row.get("problem", "") for row in islice(atomic.read_log(out / FILES[1]), 0, None, samples))
    if (out / FILES[-1]).exists():
        ranks.on_first(lambda: runs.note_questions(out / FILES[-1], asked, replace=False))


def count_overlap(named: Sequence[tuple[str, Problem]], settings: Settings, *scorers: str) -> Seen:
    """It is empty if we do not know what the models were trained on."""
    training = read_problems(settings.train_data, replace(settings, limit=0), need=["problem"])
    seen = {overlap.digest(coat.problem_text(row)) for row in training}
    seen = seen.union(*map(overlap.trained_on, (settings.model, *scorers)))
    files = grouped({(name, coat.problem_text(row)): (name, row) for name, row in named if seen}.values())
    return {name: overlap.warn(name, rows, seen, coat.problem_text) for name, rows in files.items()}


def refuse_unused(settings: Settings, rows: Sequence[Problem], argv: Sequence[str]) -> None:
    """Stored responses cannot be sampled otherwise. A recipe may still say how they were sampled."""
    unused = [flag(key) for key in ("model", "data", "stop", "force_reflections") if getattr(settings, key)]
    unused += filter(re.compile("--(samples|temperature|top-p|max-new-tokens|template|system)").match, argv)
    if Settings.max_new_tokens != settings.max_new_tokens < max(ungraded(row).tokens or 0 for row in rows):
        unused.append("max_new_tokens")
    if unused:
        raise UserError(f"{unused[0]} does not apply to --responses, which are graded as they were sampled")


def run(settings: Settings, argv: Sequence[str] = ()) -> None:
    require(settings, *(["out"] if settings.responses else ["model", "data", "out"]))
    ranks.start(settings)
    runs.check(settings, "evaluate", FILES)
    if not settings.responses:
        coat.stage_tokenizer(settings)  # it refuses a model whose verifier was forgotten
    check, named = checker(settings.verifier), read_named(settings)
    names, rows = zip(*named, strict=True)
    if settings.responses:
        refuse_unused(settings, rows, argv)
    seen = count_overlap(named, settings)

    with runs.claim(settings, "evaluate", FILES) as out:
        if settings.responses:
            responses = [ungraded(row) for row in rows]
        else:
            coat.stage_tokenizer(settings, show=rows)
            adopt_responses(out, settings.samples)
            responses = sample.sample_responses(rows, settings, out / FILES[-1])
            names = tuple(name for name in names for _ in range(settings.samples))
        responses = grade_all(responses, check)  # again, in case the grader has changed since sampling
        ranks.on_first(lambda: write_results(out, list(zip(names, responses, strict=True)), seen, settings))


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(lambda settings: run(settings, sys.argv if argv is None else argv), Settings, "evaluate", argv)


if __name__ == "__main__":
    main()

"""Rows of any known layout as problems, and several sources as one pool."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from support.data import columns
from support.data.columns import REPLACED
from support.data.fields import (
    ADDED,
    ANSWERS,
    SOLUTIONS,
    VERBATIM,
    Row,
    added_names,
    first,
    nested,
    own_verifier,
    text_of,
)
from support.data.formats import read_rows
from support.data.layouts import NOTE, SKIP
from support.errors import UserError
from support.grading import boxes, final_answer, gold_fault, gold_is_text_only, rule_for, same_answer
from support.grading.final import final_boxes
from support.metrics import say
from support.outputs import fingerprints
from support.settings import Common

PLACEHOLDERS = ("proof", "notfound", "not found", "n/a", "nan")
LEVEL = re.compile(r"(?:level\s*)?(-?\d{1,9})(?:\.0+)?", re.IGNORECASE)
_GSM8K = re.compile(r"(?=.*[a-z=])((?!####).)+\n#### -?[\d,.]+\s*", re.DOTALL)  # working, then a number
BOX = re.compile(r"\\boxed|\\fbox")
Notes = dict[str, list[str]]  # for each reason, the places of the rows that it applies to


@dataclass(frozen=True, slots=True)
class Problem:
    problem: str
    answer: str
    solution: str = ""  # a worked solution
    level: int | str | None = None
    grading: str = "math"
    where: str = field(default="", compare=False)  # file and row, for messages
    extra: dict[str, Any] = field(default_factory=dict, compare=False)  # what a stage added to the row
    fields: dict[str, Any] = field(default_factory=dict, compare=False)  # the row as the user's file has it
    source: str = field(default="", compare=False)  # as --data named it
    verifier: str = field(default="", compare=False)  # the user's, if one grades it
    raw: Row = field(default_factory=dict, compare=False, repr=False)  # as read, even from a file of ours
    copied: Row = field(default_factory=dict, compare=False, repr=False)  # what `row` copies, if not `fields`

    def row(self) -> dict[str, Any]:
        """The problem in our own layout, with the row's own columns."""
        row = {"problem": self.problem, "answer": self.answer, "solution": self.solution, "level": self.level}
        row["grading"] = None if self.grading == "math" else self.grading
        filled = {name: value for name, value in row.items() if value not in ("", None)}
        return columns.with_columns(filled, self.copied or self.fields)


def text_key(text: str) -> str:
    """Equal for texts that differ only in whitespace."""
    return "".join(text.split())


def to_problem(row: Row, where: str, settings: Common) -> Problem:
    """`row` is in our own layout, or has other plain names for its fields."""
    gold = row.get("answer") if settings.answer_field else columns.given_answer(row)
    solution = first(row, SOLUTIONS)
    solution = text_of(solution[:1] if isinstance(solution, list) else solution)
    grading = text_of(row.get("grading")).strip().lower() or ("word" if isinstance(gold, bool) else "math")
    rule_for(grading)  # refuses one that is unknown
    verified = own_verifier(settings.verifier)
    if isinstance(gold, str) and gold.startswith('["') and grading == "math" and not verified:
        gold = nested(gold)  # ["84"] is a list, where [1, 2] is an interval
    answer = columns.answer_text(gold, verified)
    is_worked = _GSM8K.fullmatch(answer) if verified else "####" in answer  # a verifier's gold may be a maze
    if is_worked and isinstance(nested(answer), str) and grading == "math":
        # GSM8K: a solution with <<calculator notes>>, then the answer
        solution, _, answer = re.sub(r"<<.*?>>", "", answer).rpartition("####")
    if not answer.strip() and not settings.answer_field:
        answer = final_answer(solution) or ""
    written = text_of(row.get("level")).strip()
    level = int(match[1]) if (match := LEVEL.fullmatch(written)) else written or None
    text, extra = columns.asked_text(row, not verified), columns.extra_fields(row)
    answer = answer if verified and "\n" in answer.strip() else answer.strip()  # a drawing keeps its margins
    return Problem(text, answer, solution.strip(), level, grading, where, extra)


@functools.lru_cache(maxsize=1 << 16)
def check_gold(answer: str, grading: str) -> tuple[str | None, bool]:
    """Why no response could match this gold, and whether it is matched as text alone."""
    if grading == "math" and answer.lower() in PLACEHOLDERS:
        return "the answer is a placeholder such as proof or notfound", False
    if grading == "math" and answer.startswith('{"') and isinstance(nested(answer), dict):
        return "the answer is an object, which needs --verifier, or --answer-field to name a part", False
    fault = gold_fault(answer, grading) if answer else "the answer is empty"
    return fault, not fault and gold_is_text_only(answer, grading)


def source_problems(source: str, settings: Common, detect: bool = False) -> Iterator[tuple[Problem, Row]]:
    """The first `settings.limit` rows, each as a problem and in our layout. `detect`: look for responses."""
    rows = fingerprints.noted(source, read_rows(source, settings.problem_field, settings.answer_field))
    noted: set[str] = set()
    verifier = settings.verifier if own_verifier(settings.verifier) else ""
    for number, (where, raw) in enumerate(itertools.islice(rows, settings.limit or None), 1):
        try:
            row = columns.in_our_names(raw, settings)
            notes = {row[NOTE]} if NOTE in row else set()
            if columns.drops_turns(raw, settings):
                notes.add("a system turn or earlier turns are dropped; --system gives all rows a system turn")
            fields = raw | columns.replaced_in(raw) if REPLACED in raw else raw
            held = columns.held_responses(raw, row, settings, detect)
            for variant in (variants := columns.response_rows(raw, row, settings, detect)):
                problem = to_problem(variant, where, settings)
                text = problem.problem
                if "Answer:" in text and text != raw.get("problem") and not verifier:
                    text = columns.ANSWER_LINE.sub("", text)
                if text != problem.problem:
                    notes.add("the demand for an Answer: line is dropped, since we grade a box")
                notes.update(columns.doubts_about(text, row, not verifier))
                own = columns.narrowed(fields, held, variant["response"]) if len(variants) > 1 else {}
                own = {"problem_id": number} | own if own and not text else own  # these are of one problem
                problem = replace(problem, problem=text, fields=fields, source=source, raw=raw, copied=own)
                yield replace(problem, verifier=verifier), variant
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        for note in sorted(notes - noted):
            say(f"{where}: warning: {note} (said once)")
        noted |= notes


def missing(name: str, problem: Problem, row: Row) -> UserError:
    if name in row:
        return UserError(f"{problem.where}: the {name} is empty")
    fields = ", ".join(row) or "(none)"
    return UserError(f"{problem.where}: no {name} among the fields {fields}; see --{name}-field")


def graded_by(row: Row) -> str:
    """A row's verifier. Rows of version 0.3.0 do not, but only a verifier gives a score with no box."""
    if ":" in (name := str(row.get("graded_by"))):
        return name
    is_ours = {"tokens", "finished", "correct", "score"} <= row.keys()
    is_scored = is_ours and isinstance(row["score"], float) and row["score"] > 0
    return "a verifier" if is_scored and not BOX.search(str(row["response"])) else ""


def leaves_boxes_out(solution: str) -> bool:
    """Boxes in earlier sentences may be parts of the answer, or alternatives, or working."""
    taken = [box.content for box in final_boxes(solution)]
    return not all(box in taken or any(same_answer(box, kept) for kept in taken) for box in boxes(solution))


def usable(source: str, settings: Common, need: Sequence[str]) -> tuple[list[Problem], Notes, Notes]:
    """A source's problems, the rows that were skipped, and those kept with a doubt about their gold."""
    graded = "answer" in need and not own_verifier(settings.verifier)
    problems: list[Problem] = []
    skipped: Notes = defaultdict(list)
    doubts: Notes = defaultdict(list)
    for problem, row in source_problems(source, settings, detect=not {"problem", "answer"} <= set(need)):
        is_response = "response" in row and "answer" in need  # reported in input order, so never dropped
        if is_response and not settings.verifier and (name := graded_by(row)):
            advice = "give that --verifier, or --verifier builtin for the built-in grader"
            raise UserError(f"{problem.where}: this response was graded by {name:.200}; {advice}")
        if "problem" in need and not problem.problem.strip():
            raise missing("problem", problem, row)
        if graded and not problem.answer and (is_response or row.keys().isdisjoint(ANSWERS + SOLUTIONS)):
            raise missing("answer", problem, row)
        if SKIP in row and not is_response:
            skipped[row[SKIP]].append(problem.where)
            continue
        fault, text_only = check_gold(problem.answer, problem.grading) if graded else (None, False)
        if fault and not problem.answer and problem.solution and not boxes(problem.solution):
            fault = "no answer, and no box in the solution; if it is the answer, use --answer-field solution"
        if fault and not is_response:
            skipped[fault].append(problem.where)
            continue
        if fault or text_only:
            doubts[fault or "not maths, so matched as text"].append(problem.where)
        if graded and columns.given_answer(row) is None and leaves_boxes_out(problem.solution):
            doubts["taken from the last of several boxes that differ"].append(problem.where)
        problems.append(problem)
    return problems, skipped, doubts


def identity(problem: Problem) -> tuple[str, ...]:
    """Equal for two rows with the same problem, and the same response or start of one."""
    texts = [problem.problem or problem.answer, *(problem.extra.get(name, "") for name in VERBATIM)]
    labels = [str(problem.extra[name]) for name in added_names(problem.extra) if name not in ADDED]
    numbers = (label.removeprefix("+").removesuffix(".0") for label in labels)  # +1 is 1, and 0 is none
    return *(text_key(str(text)) for text in texts), *(number for number in numbers if number != "0")


def unseen(
    problems: list[Problem], seen: dict[tuple[str, ...], int], source: int, skipped: Notes
) -> list[Problem]:
    """Drop what is already in the pool. A model may well give one response twice in one file."""
    kept = []
    for problem in problems:
        key = identity(problem)
        if key not in seen or (seen[key] == source and "response" in problem.extra):
            seen[key] = source
            kept.append(problem)
        else:
            skipped["a duplicate"].append(problem.where)
    return kept


def counted(notes: Notes, source: str) -> str:
    parts = (
        f"{why} ({len(rows)}, first at {rows[0].removeprefix(f'{source}, ')})" for why, rows in notes.items()
    )
    return "; ".join(parts)


def read_problems(
    sources: Sequence[str], settings: Common, need: Sequence[str] = ("problem", "answer")
) -> list[Problem]:
    """The usable rows among the first `settings.limit` of each source. Each has the fields in `need`."""
    pool: list[Problem] = []
    seen: dict[tuple[str, ...], int] = {}
    for number, source in enumerate(sources):
        problems, skipped, doubts = usable(source, settings, need)
        if not problems:
            within = f" within --limit {settings.limit}" if settings.limit else ""
            detail = f"usable rows{within}: {counted(skipped, source)}" if skipped else "rows"
            raise UserError(f"{source} has no {detail}")
        if len(sources) > 1:
            problems = unseen(problems, seen, number, skipped)
        if count := sum(map(len, skipped.values())):
            say(f"{source}: skipped {count} of {count + len(problems)} rows: {counted(skipped, source)}")
        if doubts:
            say(f"{source}: warning about gold answers: {counted(doubts, source)}")
        pool += problems
    return pool

"""Rows of any known layout as problems, and several sources as one pool."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from support.data import columns, fields
from support.data.chats import answers_another_turn
from support.data.columns import REPLACED
from support.data.fields import ANSWERS, MAX_TEXT, SOLUTIONS, Row, first, nested, own_verifier, text_of
from support.data.formats import read_rows
from support.data.layouts import NOTE, OUTSIDE, SKIP
from support.errors import UserError
from support.grading import boxes, final_answer, gold_fault, gold_is_text_only, rule_for, same_answer
from support.grading.final import final_boxes
from support.metrics import say
from support.outputs import fingerprints
from support.settings import Common

CELL_ERROR = re.compile(r"#(N/A|NAME\?|[A-Z/0]{3,8}!)|Err:\d+")  # #DIV/0!
PLACEHOLDER = re.compile(
    r"(?i:proof|not ?found|n/a|n\.a\.|nan|-?inf|null|<na>|tbd|todo)|NA|[-–—?]+|=[A-Z]+[\d(].*"
)
PROSE = re.compile(r"\b(answer|about|around|roughly|approx\w*|circa|ca)\b", re.IGNORECASE)
OTHER_FORM = re.compile(r"""\b(line|format)\b.{0,80}['" ]answer: ?[$<\['"]|<answer>|"####\"""", re.IGNORECASE)
LEVEL = re.compile(r"(?:level\s*)?(-?\d{1,9})(?:\.0+)?", re.IGNORECASE)
_GSM8K = re.compile(r"(?=.*[a-z=])(?:(?!####).)+\n#### -?[\d,.]+\s*", re.DOTALL)  # working, then a number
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
        solution, _, answer = re.sub(r"<<[^<>]*>>", "", answer).rpartition("####")
    elif not verified and "\\boxed" in answer and (gold_fault(answer) or gold_is_text_only(answer, grading)):
        solution, answer = solution or answer, final_answer(answer) or answer  # it is a worked solution
    if not answer.strip() and not settings.answer_field:
        answer = final_answer(solution) or ""
    written = text_of(row.get("level")).strip()
    level = int(match[1]) if (match := LEVEL.fullmatch(written)) else written or None
    text, extra = columns.asked_text(row, settings), columns.extra_fields(row)
    for name, value in ({"problem": text, "answer": answer, "solution": solution} | extra).items():
        if isinstance(value, str) and len(value) > MAX_TEXT:
            raise UserError(f"the {name} has {len(value):,} characters, and the limit is {MAX_TEXT:,}")
    answer = answer if verified and "\n" in answer.strip() else answer.strip()  # a drawing keeps its margins
    verifier = settings.verifier if verified else ""
    return Problem(text, answer, solution.strip(), level, grading, where, extra, verifier=verifier)


def source_problems(source: str, settings: Common, detect: bool = False) -> Iterator[tuple[Problem, Row]]:
    """The first `settings.limit` rows, each as a problem and in our layout. `detect`: look for responses."""
    rows = fingerprints.noted(source, read_rows(source, settings.problem_field, settings.answer_field))
    for number, (where, raw) in enumerate(itertools.islice(rows, settings.limit or None), 1):
        try:
            row = columns.in_our_names(raw, settings)
            given = raw | columns.replaced_in(raw) if REPLACED in raw else raw
            held = columns.held_responses(raw, row, settings, detect)
            for variant in (variants := columns.response_rows(row, held, settings)):
                problem = to_problem(variant, where, settings)
                own = columns.narrowed(given, held, variant["response"]) if len(variants) > 1 else {}
                own = {"problem_id": number} | own if own and not problem.problem else own  # for by_problem
                if answers_another_turn(held, problem.problem):
                    variant[SKIP] = "the reply is to a later turn; name the chat with --problem-field"
                yield replace(problem, fields=given, source=source, raw=raw, copied=own), variant
        except UserError as error:
            raise UserError(f"{where}: {error}") from None


def missing(name: str, problem: Problem, row: Row) -> UserError:
    if name in row:
        return UserError(f"{problem.where}: the {name} is empty")
    names = ", ".join(row) or "(none)"
    return UserError(f"{problem.where}: no {name} among the fields {names}; see --{name}-field")


def graded_by(row: Row) -> str:
    """The verifier of a response. Version 0.3.0 did not name it, but only one gives a score to no box."""
    if ":" in (name := str(row.get("graded_by"))):
        return name
    is_scored = columns.is_ours(row) and isinstance(score := row.get("score"), float) and score > 0
    return "a verifier" if is_scored and not re.search(r"\\boxed|\\fbox", row["response"]) else ""


def leaves_boxes_out(solution: str) -> bool:
    """Boxes in earlier sentences may be parts of the answer, or alternatives, or working."""
    taken = [box.content for box in final_boxes(solution)]
    return not all(box in taken or any(same_answer(box, kept) for kept in taken) for box in boxes(solution))


def why_ungradable(problem: Problem, row: Row, settings: Common) -> str | None:
    """Why the built-in grader's verdicts on this row would mean nothing."""
    answer, grading = problem.answer, problem.grading
    if not answer and problem.solution and not boxes(problem.solution):
        return "no answer, and no box in the solution; if it is the answer, use --answer-field solution"
    if columns.given_answer(row) is None and leaves_boxes_out(problem.solution):
        return "the solution has several boxes that differ, and no field gives the answer"
    if not settings.verifier and OTHER_FORM.search(problem.problem) and "\\boxed" not in problem.problem:
        return "the problem asks for a form other than a box; give --verifier module:name, or builtin"
    if grading.startswith(("math", "word")) and PLACEHOLDER.fullmatch(answer):
        return "the answer is a placeholder such as proof or n/a"
    if grading == "math" and answer.startswith('{"') and isinstance(nested(answer), dict):
        return "the answer is an object, which needs --verifier, or --answer-field to name a part"
    if (len(answer) > 200 or PROSE.search(answer)) and gold_is_text_only(answer, grading):
        return "the answer is prose, which no box would match; see --answer-field"
    return gold_fault(answer, grading) if answer else "the answer is empty"


def usable(source: str, settings: Common, need: Sequence[str]) -> tuple[list[Problem], Notes, Notes]:
    """A source's problems, the rows that were skipped, and notes on how some of the others were read."""
    graded = "answer" in need and not own_verifier(settings.verifier)
    problems: list[Problem] = []
    skipped: Notes = defaultdict(list)
    notes: Notes = defaultdict(list)
    for problem, row in source_problems(source, settings, detect=not {"problem", "answer"} <= set(need)):
        is_response = "response" in row and "answer" in need
        if is_response and not settings.verifier and (name := graded_by(row)):
            advice = "give that --verifier, or --verifier builtin for the built-in grader"
            raise UserError(f"{problem.where}: this response was graded by {name:.200}; {advice}")
        if "problem" in need and not problem.problem.strip():
            raise missing("problem", problem, row)
        if graded and not problem.answer and (is_response or row.keys().isdisjoint(ANSWERS + SOLUTIONS)):
            raise missing("answer", problem, row)
        why = row.get(SKIP) or (None if is_response else row.get(OUTSIDE))
        if "answer" in need and CELL_ERROR.fullmatch(problem.answer):
            why = "the answer is a spreadsheet's error such as #DIV/0!"
        if why := why or (graded and why_ungradable(problem, row, settings)):
            skipped[why].append(problem.where)
            continue
        is_text = graded and gold_is_text_only(problem.answer, problem.grading)
        if note := "an answer is not maths, so it is matched as text" if is_text else row.get(NOTE):
            notes[note].append(problem.where)
        problems.append(problem)
    return problems, skipped, notes


def identity(problem: Problem) -> tuple[str, ...]:
    """Equal for two rows with the same problem, and the same response or start of one."""
    texts = [problem.problem or problem.answer, *(problem.extra.get(name, "") for name in fields.VERBATIM)]
    labels = [str(problem.extra[name]) for name in fields.statuses(problem.extra)]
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
        problems, skipped, notes = usable(source, settings, need)
        if not problems:
            within = f" within --limit {settings.limit}" if settings.limit else ""
            detail = f"usable rows{within}: {counted(skipped, source)}" if skipped else "rows"
            raise UserError(f"{source} has no {detail}")
        if len(sources) > 1:
            problems = unseen(problems, seen, number, skipped)
        if count := sum(map(len, skipped.values())):
            say(f"{source}: skipped {count} of {count + len(problems)} rows: {counted(skipped, source)}")
        if notes:
            say(f"{source}: {counted(notes, source)}")
        pool += problems
    return pool

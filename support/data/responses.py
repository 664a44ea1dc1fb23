"""A graded response, and its row in a file."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from support import plugins
from support.data.fields import added_names, first, own_verifier, with_plain_names
from support.data.problems import Problem
from support.errors import UserError
from support.grading import is_correct, judge
from support.grading.braces import CLOSES, OPENS
from support.training import ranks

Check = Callable[[str, Problem], float]  # a bool, or a score from 0 to 1 of which only 1 is right
Judge = Callable[[str, Problem], tuple[float, str]]  # that score, and the reason for it, which may be empty
IDS = ("problem_id", "question_id", "task_id", "prompt_id", "doc_id", "unique_id", "id")  # of a problem


class VerifierError(UserError):
    """The user's verifier failed. It runs between updates, so the weights are whole."""


def takes_row(function: Callable[..., Any]) -> bool:
    """Does a verifier want the row? An optional third parameter is left alone, unless it is named `row`."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in function may not tell its signature
        return False
    with contextlib.suppress(TypeError):
        signature.bind("response", "answer")
        return list(signature.parameters)[2:3] == ["row"]
    signature.bind("response", "answer", "row")
    return True


def reviewer(verifier: str = "") -> Judge:
    """The built-in grading rule, or the user's `module:name`, which may give a reason beside its score."""
    if not own_verifier(verifier):
        return lambda text, problem: (is_correct(text, problem.answer, problem.grading), "")
    function, name = plugins.load_function(verifier, "--verifier"), f"--verifier {verifier}"
    try:
        with_row = takes_row(function)
    except TypeError:
        raise UserError(f"{name} must take two arguments, (response, answer), or those and row") from None

    def review(text: str, problem: Problem) -> tuple[float, str]:
        row = [copy.deepcopy(problem.fields or problem.row())] if with_row else []  # it may be changed
        try:
            with plugins.time_limit():
                verdict = function(text, problem.answer, *row)
        except plugins.Overdue as error:
            raise VerifierError(f"{name} gave no verdict on {problem.where} {error}") from None
        except (Exception, SystemExit) as error:  # the function is the user's code, and may raise anything
            raise VerifierError(f"{name} raised {error!r} on {problem.where}") from None
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # from a list, an array, a tensor
            score, reason = verdict if isinstance(verdict, tuple) else (verdict, None)
            if isinstance(reason, str | None) and 0 <= score <= 1:
                return bool(score) if score in (0, 1) else float(score), reason or ""
        raise VerifierError(
            f"{name} must return true or false, or a score from 0 to 1, alone or as (score, reason), "
            f"not {verdict!r:.60} ({problem.where})"
        )

    return review


def checker(verifier: str = "") -> Check:
    review = reviewer(verifier)
    return lambda text, problem: review(text, problem)[0]


@dataclass(slots=True)
class Response:
    problem: Problem
    text: str  # with its special tokens, but no end token
    finished: bool  # false if it was cut at the token limit, which makes it wrong
    correct: bool
    tokens: int | None = None  # how many were sampled, the end token included
    ids: list[int] | None = None  # the sampled ids, where encoding `text` would give others
    credit: float = 0.0  # what a verifier gave it, if it is not right
    in_thought: bool = False  # it never closes a thought that its prompt or its prefix opened

    @property
    def score(self) -> float:
        return 1.0 if self.correct else self.credit

    def scored(self, score: float) -> "Response":
        return replace(self, correct=score == 1, credit=0.0 if score == 1 else float(score))

    def after(self, template: str, prefix: str = "") -> "Response":
        """This response as it follows a prompt made from `template`, and then `prefix`."""
        opened = any(map(template.rstrip().endswith, OPENS.findall(template))) and not CLOSES.search(prefix)
        opened = opened or bool(OPENS.search(CLOSES.split(prefix)[-1]))
        return replace(self, in_thought=opened and not CLOSES.search(self.text))

    def graded(self, check: Check) -> "Response":
        """A verifier sees the whole text, thought and all, since it may reward the form."""
        has_answer = self.finished and (self.problem.verifier or not self.in_thought)
        return self.scored(check(self.text, self.problem) if has_answer else 0.0)

    def stored(self) -> tuple[Any, ...]:
        """For a log of work in progress: `Response(problem, *stored)` is this response again."""
        return self.text, self.finished, self.correct, self.tokens, self.ids, self.credit, self.in_thought

    def row(self) -> dict[str, Any]:
        """A response that was read from a row keeps the fields that an earlier stage added to it."""
        given = self.problem.extra
        kept = added_names(given) if given.get("response") == self.text else ["query"]  # a whole prompt
        extra = {name: given[name] for name in kept if name in given}
        row = {
            "response": self.text,
            "tokens": self.tokens,
            "finished": self.finished,
            "correct": self.correct,
            "score": self.score,
        }
        rare = {"response_ids": self.ids, "in_thought": self.in_thought, "graded_by": self.problem.verifier}
        return self.problem.row() | extra | row | {name: value for name, value in rare.items() if value}


def ungraded(problem: Problem) -> Response:
    """A row of a responses file. A stored verdict is not trusted."""
    text, tokens = problem.extra.get("response"), problem.extra.get("tokens")
    finished = str(problem.extra.get("finished", True)).lower()
    if not isinstance(text, str):
        raise UserError(f"{problem.where}: no response text; see --response-field")
    if finished not in ("true", "false", "1", "0"):
        raise UserError(f"{problem.where}: finished must be true or false, not {finished!r}")
    if tokens is not None and not (str(tokens).isdecimal() and len(str(tokens)) < 19):
        raise UserError(f"{problem.where}: tokens must be a count, not {tokens!r:.60}")
    ended, count = finished in ("true", "1"), None if tokens is None else int(tokens)
    in_thought = str(problem.extra.get("in_thought")).lower() in ("true", "1")
    return Response(problem, text, ended, False, count, problem.extra.get("response_ids"), 0.0, in_thought)


def grade_all(responses: Sequence[Response], check: Check) -> list[Response]:
    """Each rank grades a share. All ranks call this, and all get all."""
    scores = ranks.divide(lambda share: [response.graded(check).score for response in share], responses)
    return [response.scored(score) for response, score in zip(responses, scores, strict=True)]


def by_problem(responses: Iterable[Response]) -> list[list[Response]]:
    """The responses to each problem, in order of first appearance. With no text, its id names a problem."""
    groups: dict[tuple[str | int, str], list[Response]] = {}
    for index, response in enumerate(responses):
        problem = response.problem
        name = problem.problem or first(with_plain_names(problem.copied or problem.fields), IDS)
        groups.setdefault((index if name is None else str(name), problem.answer), []).append(response)
    return list(groups.values())


def count_over_limit(responses: Iterable[Response]) -> int:
    """How many answers the built-in grader refused for their length, nesting or magnitude."""
    wrong = (response for response in responses if response.finished and not response.correct)
    return sum(judge(r.text, r.problem.answer, r.problem.grading) == "over_limit" for r in wrong)

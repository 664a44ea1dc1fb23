"""Is a response right? Its final answer is compared with the gold (reference) answer. See docs/evaluation.md.

braces   finds the boxes after the thought
final    picks the answer       maths     the default rule, and its quick cases
cleanup  evens out spelling     tokens -> answers, parser, units, regions -> compare, values
limits   what is too large      labels, structured: the other rules
"""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache, partial
from itertools import pairwise
from typing import Literal

from support.errors import UserError, nearest
from support.grading import limits
from support.grading.braces import after_thought as after_thought
from support.grading.braces import boxes as boxes
from support.grading.braces import last_box as last_box
from support.grading.cleanup import squeezed, tidy
from support.grading.final import ALTERNATIVE, as_list, final_boxes
from support.grading.labels import chosen_letter, same_choice, same_label
from support.grading.limits import OverLimit, Unreadable
from support.grading.maths import NUMERAL, is_maths, same_maths
from support.grading.structured import literal, same_literal, same_table_answer

Gold = str | float  # as a data file gives it: this admits an int or a bool too
Rule = Callable[[str, str], bool]
Verdict = Literal["right", "wrong", "no_box", "over_limit"]

RULES: dict[str, Rule] = {
    "math": same_maths,
    "choice": same_choice,
    "word": same_label,
    "python": same_literal,
    "table": same_table_answer,
}
GRADINGS = tuple(RULES)
WITH_TOLERANCE = re.compile(r"math:tolerance=(\d*\.?\d+(?:[eE][-+]?\d{1,3})?)")


def rule_for(grading: str) -> Rule:
    if grading in RULES:
        return RULES[grading]
    if match := WITH_TOLERANCE.fullmatch(grading):
        return partial(same_maths, tolerance=Fraction(match[1]))
    known = f"; use {', '.join(GRADINGS)} or math:tolerance=NUMBER"
    raise UserError(f"unknown grading {grading!r}{nearest(grading, GRADINGS) or known}")


def judge_box(candidate: str, gold: str, grading: str) -> Verdict:
    rule = rule_for(grading)
    try:
        limits.check_size(candidate)
        limits.check_size(gold)
        return "right" if rule(candidate, gold) else "wrong"
    except Unreadable:
        return "wrong"
    except OverLimit:
        return "over_limit"


def judge(response: str, answer: Gold, grading: str = "math") -> Verdict:
    """Boxes side by side must all be right, or be right together as a list. Anything else is a hedge."""
    found, gold = final_boxes(response), str(answer)
    if not found:
        return "no_box"
    if len(found) > limits.MAX_BOXES:
        return "over_limit"
    verdicts = {judge_box(box.content, gold, grading) for box in found}
    if len(found) == 1 or verdicts == {"right"}:
        return verdicts.pop()
    if "right" in verdicts:
        return "wrong"
    separator = " or " if any(ALTERNATIVE.search(box.before) for box in found[1:]) else "; "  # 1, 234 is 1234
    return judge_box(as_list(found, separator if grading.startswith("math") else ", "), gold, grading)


def final_answer(text: str) -> str | None:
    """The last box and those beside it, as a list. One that restates the box before it is left out."""
    found = final_boxes(text)[-limits.MAX_BOXES :]
    new = [box for earlier, box in pairwise(found) if not same_answer(box.content, earlier.content)]
    return as_list([found[0], *new], ", ") if found else None


def is_correct(response: str, answer: Gold, grading: str = "math") -> bool:
    """The one grading rule of training and evaluation."""
    return judge(response, answer, grading) == "right"


def same_answer(candidate: str, gold: str, grading: str = "math") -> bool:
    """As `is_correct`, for the content of a box."""
    return judge_box(candidate, gold, grading) == "right"


def gold_fault(answer: Gold, grading: str = "math") -> str | None:
    """Why no response could be right, or None. It parses no maths, and so is quick."""
    gold = str(answer)
    if grading == "math" and NUMERAL.fullmatch(gold):
        return None
    try:
        limits.check_size(gold)
        if grading == "python":
            literal(gold)
            return None
    except OverLimit:
        return "the answer is too long or too deeply nested"
    except Unreadable:
        return "the answer is not a Python literal"
    if grading == "choice":
        return None if chosen_letter(gold) else "the answer is not a letter from A to J"
    if not re.search(r"\d", gold) and not squeezed(tidy(gold)):
        return "the answer is empty"
    if re.search("[{}]", gold) and last_box(f"\\boxed{{{gold} }}") != f"{gold} ":
        return "the answer's braces do not balance"
    return None


@lru_cache(maxsize=1 << 16)
def gold_is_text_only(answer: Gold, grading: str = "math") -> bool:
    """Is this a gold that the maths rule cannot read, so that only its own text will match it?"""
    return grading.startswith("math") and not gold_fault(answer, grading) and not is_maths(str(answer))

"""Do two answers, once read, say the same thing?"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache

import sympy

from support.grading.answers import (
    Answer,
    Named,
    Ordered,
    Quantity,
    Relation,
    Unordered,
    as_region,
    read,
    without_asked_sum,
    without_measure,
)
from support.grading.limits import OverLimit, Unreadable
from support.grading.parser import CONSTANTS, DEGREE, FUNCTIONS, add, multiply, negative, reciprocal
from support.grading.regions import Region, same_region
from support.grading.tokens import Tokens, Word, tokenize
from support.grading.units import SIGNS, same_unit
from support.grading.values import LOCK, constant_ratio, inexact, same_value, value_at

EXACT = Fraction(0)
CURVE = {"y", "f(x)"}
WORTH = {("percent",): sympy.Rational(1, 100), ("degree",): DEGREE}  # as a plain number


def same_reading(candidate: str, gold: str, tolerance: Fraction) -> bool:
    """Of tidy texts. Raises if the candidate is unreadable or over a limit."""
    with LOCK:
        tokens, gold_answer = tokenize(candidate), reading_of_gold(gold)
        if isinstance(gold_answer, Quantity):
            tokens = without_measure(tokens if gold_answer.value.free_symbols else without_asked_sum(tokens))
        answer = simplest(read(tokens))
        if isinstance(answer, Quantity) and "=" in gold:
            gold_answer = reading_of_gold(gold, bare=True)
        if gold_answer is None or same(answer, gold_answer, tolerance):
            return gold_answer is not None
        if ("°" in candidate) == ("°" in gold) or not all(map(is_plain_angle, (tokens, tokenize(gold)))):
            return False
    return same_reading(candidate.replace("°", " "), gold.replace("°", " "), tolerance)  # 90° - x is 90 - x


def is_plain_angle(tokens: Tokens) -> bool:
    """Is there nothing here, such as π, a sine or another unit, for which a degree sign would matter?"""
    others = {*FUNCTIONS, *CONSTANTS, *SIGNS} - {"°"}
    return not any(isinstance(token, Word) or token in others for token in tokens)


@lru_cache(maxsize=4096)
def reading_of_gold(text: str, bare: bool = False) -> Answer | None:
    try:
        return simplest(read(without_measure(tokenize(text)) if bare else tokenize(text)))
    except (Unreadable, OverLimit):
        return None


def same(candidate: Answer, gold: Answer, tolerance: Fraction = EXACT) -> bool:
    match candidate, gold:
        case Quantity() as left, Quantity() as right:
            return same_quantity(left, right, tolerance)
        case (Named() | Relation()) as left, (Named() | Relation()) as right:
            return same_statement(left, right, tolerance)
        case (Named(_, left), right) | (left, Named(_, right)):
            return same(left, right, tolerance)
        case (Region(), _) | (_, Region()):
            try:
                return same_region(as_region(candidate), as_region(gold))
            except Unreadable:
                return False
        case Unordered(items), Unordered(golds):
            in_order = names_differ(items) != names_differ(golds)  # a = 2, b = 5 against 2, 5
            return (same_sequence if in_order else same_items)(items, golds, tolerance)
        case Ordered(marks, items), Ordered(gold_marks, golds) if marks == gold_marks:
            return same_sequence(items, golds, tolerance)
    point, gold_point = coordinates(candidate), coordinates(gold)
    return same_sequence(point, gold_point, tolerance) if point and gold_point else candidate == gold


def simplest(answer: Answer) -> Answer:
    """A value given twice, as in 1/2 = 0.5, counts once. A ratio becomes each term over the last."""
    match answer:
        case Named(name, value):
            return Named(name, simplest(value))
        case Ordered(":", (*terms, Quantity(last))):
            shares = [multiply(term.value, reciprocal(last)) for term in terms if isinstance(term, Quantity)]
            return Quantity(shares[0]) if len(shares) == 1 else Ordered(":", tuple(map(Quantity, shares)))
        case Ordered(_, items) | Unordered(items) if items:
            first, *rest = map(simplest, items)
            may_restate = answer.marks in ("=", "or") or (isinstance(answer, Unordered) and not rest)
            is_one_value = may_restate and all(same(first, other) for other in rest)
            return first if is_one_value else replace(answer, items=(first, *rest))
    return answer


def same_quantity(candidate: Quantity, gold: Quantity, tolerance: Fraction) -> bool:
    """A unit on one side only is ignored. 35% is also 0.35, and 60° is also π/3."""
    if candidate.unit and gold.unit and same_unit(candidate.unit, gold.unit):
        return same_value(candidate.value, gold.value, tolerance)
    if not (candidate.unit and gold.unit) and same_value(candidate.value, gold.value, tolerance):
        is_share = not gold.unit and 0 < abs(inexact(value_at(gold.value) or EXACT)) < 1
        return not (is_share and candidate.unit == ("percent",))  # 0.5% is not 1/2
    for scaled, other in ((candidate, gold), (gold, candidate)):
        if scaled.unit in WORTH and (not other.unit or scaled.unit + other.unit == ("degree", "radian")):
            return same_value(multiply(scaled.value, WORTH[scaled.unit]), other.value)
    return False


def same_statement(candidate: Named | Relation, gold: Named | Relation, tolerance: Fraction) -> bool:
    if isinstance(candidate, Named) and isinstance(gold, Named) and same_name(candidate.name, gold.name):
        return same(candidate.value, gold.value, tolerance)
    left, right = as_relation(candidate), as_relation(gold)
    if left is None or right is None or left.sign != right.sign:
        return False
    if isinstance(gold, Named) and len(right.difference.free_symbols) == 1:  # 2x = 10 is not yet x = 5
        return False
    ratio = constant_ratio(left.difference, right.difference)
    return ratio is not None and (left.sign in "=≠" or (not ratio.imag and ratio > 0))


def same_name(left: str, right: str) -> bool:
    """m_{max} may be called m, and f(x) may be called y."""
    return (
        left in (right, right.partition("_")[0]) or right == left.partition("_")[0] or {left, right} == CURVE
    )


def as_relation(statement: Named | Relation) -> Relation | None:
    match statement:
        case Named(name, Quantity(value)) if value not in (sympy.oo, -sympy.oo):
            return Relation("=", add(sympy.Symbol(name), negative(value)))
    return statement if isinstance(statement, Relation) else None


def names_differ(items: Sequence[Answer]) -> bool:
    """x = 2, y = 3 gives two unknowns. x_1 = 2, x_2 = 3 lists the values of one."""
    return len({item.name.partition("_")[0] for item in items if isinstance(item, Named)}) > 1


def coordinates(answer: Answer) -> Sequence[Answer]:
    """A tuple, a column vector, a bare list and x = 5, y = 12 can all be a point."""
    match answer:
        case Ordered("()", items):
            return items
        case Ordered("matrix", rows) if all(len(coordinates(row)) == 1 for row in rows):
            return [coordinates(row)[0] for row in rows]
        case Unordered(items, ",") if len(items) > 2 and not any(isinstance(item, Named) for item in items):
            return items  # two could be an interval's ends
        case Unordered(items):
            named = {item.name.lstrip("\\"): item for item in items if isinstance(item, Named)}
            return [named[name] for name in sorted(named)] if len(named) == len(items) else ()
    return ()


def same_sequence(items: Sequence[Answer], golds: Sequence[Answer], tolerance: Fraction) -> bool:
    return len(items) == len(golds) and all(same(*pair, tolerance) for pair in zip(items, golds, strict=True))


def same_items(items: Sequence[Answer], golds: Sequence[Answer], tolerance: Fraction) -> bool:
    """In any order, and each as often."""
    if len(items) != len(golds):
        return False
    unmatched = list(golds)
    for item in items:
        index = next((index for index, gold in enumerate(unmatched) if same(item, gold, tolerance)), None)
        if index is None:
            return False
        del unmatched[index]
    return True

"""The default rule. Numerals, letters, words, clock times and bases are settled here, without sympy."""

import re
from fractions import Fraction

from support.grading.cleanup import join_thousands, phrase, plain, split_domain, squeezed, tidy
from support.grading.labels import LABELS, option_letter, same_label
from support.grading.tokens import has_words

NUMERAL = re.compile(r"[-+]?(?:\d{1,99}(?:\.\d{1,99})?|\.\d{1,99})", re.ASCII)
OPTION = re.compile(r"[A-J]|\([A-J]\)")
ARRANGEMENT = re.compile(r"[A-Z]{3,}")  # LQSX is not a product
CLOCK = re.compile(r"(2[0-3]|[01]?\d)(?::([0-5]\d)(?::([0-5]\d))?|(?=[ap]))(?:([ap])\.?m)?", re.ASCII)
BASED = re.compile(r"-?[({]?0*(?=[A-F]*\d)([\dA-F]{1,99})[)}]?(?:_\{?\(?([2-9]|1[0-6])\)?\}?)?", re.ASCII)


def same_maths(candidate: str, gold: str, tolerance: Fraction | None = None) -> bool:
    candidate, gold = tidy(candidate), tidy(gold)
    if squeezed(candidate) == squeezed(gold) or (has_words(gold) and phrase(candidate) == phrase(gold)):
        return bool(squeezed(gold))
    (candidate, domain), (gold, gold_domain) = split_domain(candidate), split_domain(gold)
    if domain != gold_domain or squeezed(candidate) == squeezed(gold):
        return domain == gold_domain
    gold = join_thousands(gold)
    if "," not in gold or ", " in candidate:  # against a list, 100,200 is two numbers
        candidate = join_thousands(candidate)
    if tolerance is None:
        tolerance = rounding_error(gold) if is_rounded(gold) else Fraction(0)
    if NUMERAL.fullmatch(candidate) and NUMERAL.fullmatch(gold):
        return abs(Fraction(candidate) - Fraction(gold)) <= tolerance
    if OPTION.fullmatch(plain(gold)) and option_letter(candidate):
        return option_letter(candidate) == option_letter(gold)
    if phrase(gold) in LABELS:
        return same_label(candidate, gold)
    if CLOCK.fullmatch(phrase(gold)):
        return same_time(phrase(candidate), phrase(gold))
    if base_of(gold) or base_of(candidate):
        return same_digits(candidate, gold)
    if ARRANGEMENT.fullmatch(plain(gold)):
        return False
    if "\\ln" in gold and "\\log" not in gold:  # elsewhere a bare log has base 10
        candidate = re.sub(r"\\log(?! ?_)", r"\\ln", candidate)
    from support.grading.compare import same_reading  # here, because sympy takes 0.3 s to import

    return same_reading(candidate, gold, tolerance)


def is_maths(gold: str) -> bool:
    """Does the rule understand this gold, or can it only match its text?"""
    gold = gold if NUMERAL.fullmatch(gold) else join_thousands(split_domain(tidy(gold))[0])
    if NUMERAL.fullmatch(gold) or CLOCK.fullmatch(phrase(gold)) or base_of(gold):
        return True
    from support.grading.compare import reading_of_gold
    from support.grading.values import LOCK

    with LOCK:
        return reading_of_gold(gold) is not None


def is_rounded(gold: str) -> bool:
    """3.33333 and 0.6666666667 were rounded. 412.37 and 0.03125 are taken at their word."""
    decimals, significant = gold.partition(".")[2], gold.replace(".", "").lstrip("-+0")
    return bool(NUMERAL.fullmatch(gold)) and len(decimals.rstrip("0")) >= 5 and len(significant) >= 5


def rounding_error(numeral: str) -> Fraction:
    """Half of the last decimal place. The digits of a float past its 15th are noise."""
    return max(Fraction(1, 2 * 10 ** len(numeral.partition(".")[2])), abs(Fraction(numeral)) / 10**15)


def same_time(candidate: str, gold: str) -> bool:
    """6:15 p.m. is 18:15, and is 6:15 where the other side does not say which half of the day."""
    times = [CLOCK.fullmatch(text) for text in (candidate, gold)]
    hours, rests, halves = [], set(), []
    for time in times:
        if time is None:
            return False
        hour, minute, second, half = time.groups()
        hours.append((int(hour), int(hour) % 12 + 12 * (half == "p") if half else int(hour)))
        rests.add((minute or "00", second or "00"))
        halves.append(half)
    (face, of_day), (gold_face, gold_of_day) = hours
    return len(rests) == 1 and (of_day == gold_of_day or (face == gold_face and not all(halves)))


def base_of(text: str) -> int | None:
    match = BASED.fullmatch(squeezed(text))
    return int(match[2]) if match and match[2] and int(max(match[1]), 16) < int(match[2]) else None


def same_digits(candidate: str, gold: str) -> bool:
    """A base is treated as a unit: ignored on one side only, and never converted."""
    left, right = (BASED.fullmatch(squeezed(text)) for text in (candidate, gold))
    if not left or not right or left[0].startswith("-") != right[0].startswith("-"):
        return False
    return left[1] == right[1] and (left[2] == right[2] or not (left[2] and right[2]))

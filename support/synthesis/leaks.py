"""Notice when a critic's words give away the reference that only the critic may see."""

import re

from support.grading import boxes

TELLS = re.compile(
    r"\b(?:the|my|these|those) notes\b|\bground[- ]truth\b|\banswer key\b"
    r"|\b(?:reference|gold|official|provided|given|model|expected) (?:solution|answer)"
    r"|\b(?:solution|answer) (?:provided|given)\b|\b(?:the|per) reference\b(?! (?:angle|point|frame|line))",
    re.IGNORECASE,
)
NUMBER_WORDS = "zero one two|twice|half|double three|triple four five six seven eight nine ten eleven twelve"


def one_spelling(text: str) -> str:
    """Write numbers in one way: 1,200.00 as 1200, \\frac{1}{2} as 1/2, and (1, 2) as (1,2)."""
    text = re.sub(r"\\[dt]?frac\{(\w+)\}\{(\w+)\}", r"\1/\2", text)
    return re.sub(r"\\?\$|(?<=\d),(?=\d{3})|(?<=\d)\.0+(?!\d)|(?<=,) +", "", text)


def reveals(said: str, seen: str, answer: str, diagnosis: bool) -> bool:
    """Does `said` mention the reference, or state an answer that the work, `seen`, has not yet reached?"""
    said, seen = one_spelling(said), one_spelling(seen)
    if TELLS.search(said) or set(boxes(said)) - set(boxes(seen)):
        return True
    if not (answer := one_spelling(answer).strip()):  # a task with a verifier may have no answer
        return False
    whole = rf"{re.escape(answer)}(?!\w|\.\d)"
    announced = rf"(?i:answer(?::| is| was| should be| must be| to be| of))[^\w-]*{whole}"
    if diagnosis and re.search(announced, said):
        return True
    if answer.isalpha():  # an answer such as `no` or `A` may occur in any sentence
        return False
    for number, words in enumerate(NUMBER_WORDS.split()):
        seen = re.sub(rf"\b(?:{words})\b", str(number), seen, flags=re.IGNORECASE)
    anywhere = re.compile(rf"(?<![\w.])(?<![Ss]tep ){whole}")
    return bool(anywhere.search(said)) and not anywhere.search(seen)

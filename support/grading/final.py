"""A response's answer: its last complete box, with any that stand beside it in the same sentence."""

import re
from typing import NamedTuple

from support.grading.braces import outermost
from support.grading.cleanup import plain, tidy
from support.grading.limits import MAX_BOXES

MAX_GAP = 80  # characters between two boxes that stand side by side
SENTENCE_END = re.compile(r"(?<!\\)[.!?:](?!\d)|<\|")  # an action token ends one too
NAME = re.compile(r"(?<![\w\\])([a-zA-Z](?:_\w)?) ?= ?\Z")  # the x of x = \boxed{2}
ALTERNATIVE = re.compile(r"\b(?:or|maybe|perhaps|possibly)\b", re.IGNORECASE)


class Box(NamedTuple):
    content: str
    before: str  # the text that leads up to it from the box before, of which the end is enough


def joins(gap: str) -> bool:
    """Does this text set two boxes side by side? "and" and "or" do; ", so the area is" does not."""
    if len(gap) > MAX_GAP or SENTENCE_END.search(gap):
        return False
    words = NAME.sub("", plain(tidy(gap))).strip()
    if "\n" in gap:  # as between two displayed equations
        return words.strip(", ").lower() in ("and", "or") or words == ","
    return words in ("", ",", ";", "/") or bool(re.search(r"\band$", words) or ALTERNATIVE.search(words))


def final_boxes(text: str) -> list[Box]:
    found = []
    for content, gap in reversed(outermost(text)):
        found.append(Box(content, gap[-MAX_GAP:]))
        if len(found) > MAX_BOXES or not joins(gap):
            break
    return found[::-1]


def as_list(found: list[Box], separator: str) -> str:
    """The boxes as one text. In y = \\boxed{5}, x = \\boxed{2}, the names are part of the answer."""
    names = [match[1] for box in found if (match := NAME.search(plain(tidy(box.before))))]
    if len(set(names)) == len(found) > 1:
        return separator.join(f"{name}={box.content}" for name, box in zip(names, found, strict=True))
    return separator.join(box.content for box in found)

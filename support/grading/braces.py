"""Finding the boxes that follow a model's thought, and the argument of a wrapper such as \\text."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise

BOX_COMMANDS = "boxed|fbox"
# $\boxed 6$: a number or a letter that ends the maths or the sentence.
BRACELESS = re.compile(r"\\boxed(?: *(-?\d+(?:\.\d+)?)| +([a-zA-Z]))(?=[.,]? ?(?:\$|\\[)\]])|\.(?!\S))")
# The markers around a reasoning model's thought, as the families spell them.
OPENS = re.compile(r"<(?:think|thinking|thought|seed:think|\|begin_of_thought\|)>|\[THINK\]|◁think▷")
CLOSES = re.compile(r"</(?:think|thinking|thought|seed:think)>|<\|end_of_thought\|>|\[/THINK\]|◁/think▷")


def after_thought(text: str) -> str:
    """What follows the last thought, which the prompt may have opened. Nothing, if one is left open."""
    reply = CLOSES.split(text)[-1]
    return "" if OPENS.search(reply) else reply


def arguments(text: str, commands: str) -> Iterator[tuple[re.Match[str], int]]:
    """The opening of each complete `\\command{...}` and the place of its last brace, as they close."""
    opened: list[re.Match[str]] = []
    for match in re.finditer(rf"(?P<command>\\(?:{commands})\s*\{{)|\\.|[{{}}]", text):
        if match["command"] or match[0] == "{":
            opened.append(match)
        elif match[0] == "}" and opened and (opener := opened.pop())["command"]:
            yield opener, match.start()


def outermost(text: str) -> list[tuple[str, str]]:
    """The content of each complete box after the thought, and the text between it and the box before."""
    text = BRACELESS.sub(r"\\boxed{\1\2}", after_thought(text))
    spans = [(-1, -1, -1)]  # where a box starts, its content starts, and it ends
    for opener, end in arguments(text, BOX_COMMANDS):
        while spans[-1][0] > opener.start():
            spans.pop()
        spans.append((opener.start(), opener.end(), end))
    return [(text[inside:end], text[last[2] + 1 : start]) for last, (start, inside, end) in pairwise(spans)]


def boxes(text: str) -> list[str]:
    return [content for content, _ in outermost(text)]


def last_box(text: str) -> str | None:
    return found[-1] if (found := boxes(text)) else None


def unwrap(text: str, commands: str, rewrite: Callable[[str], str] = str) -> str:
    """Replaces each `\\command{content}` by its content."""
    while found := next(arguments(text, commands), None):
        opener, end = found
        text = text[: opener.start()] + rewrite(text[opener.end() : end]) + text[end + 1 :]
    return text

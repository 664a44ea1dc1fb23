"""Where a response ends: at an end token, or with the token that completes a stop string."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from support.errors import UserError


def check_strings(strings: Sequence[str]) -> None:
    for text in strings:
        if not text or re.search(r"\\n(?![a-z])", text):  # but \newline and \neq are LaTeX
            raise UserError(f"--stop {text!r} is empty or spells a line break as \\n: in bash, write $'\\n'")


@dataclass(frozen=True)
class Stops:
    ids: Sequence[int]
    strings: Sequence[str] = ()
    decode: Callable[[Sequence[int]], str] = str
    instead: Sequence[int] = ()  # the tokens that take the places of a response's first end tokens

    def reached(self, ids: Sequence[int]) -> bool:
        """Does the last of `ids` end the response, given that no earlier one did?"""
        if not self.strings or ids[-1] in self.ids:
            return ids[-1] in self.ids
        enough = 1 + max(len(text.encode()) for text in self.strings)  # a token is a byte or more
        for count in range(enough, enough + 4):  # a tail that begins inside a character may not decode
            if not (tail := self.decode(ids[-count:])).startswith("\ufffd"):
                break
        return any(text in tail for text in self.strings)

"""The two ways a script ends early with one line and no traceback."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# In the words of torch's CUDA and CPU allocators, and of cuBLAS.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")


class UserError(Exception):
    """A mistake in a flag, a file or a model. Scripts exit with status 2."""


class RunError(Exception):
    """A fault met on the way, such as a non-finite gradient. Scripts exit with status 1."""


def visible(text: str) -> str:
    """Spell out the control characters, such as ESC, that a terminal would obey. Tabs and newlines stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)


def nearest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: '; did you mean X?', or nothing."""
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f"; did you mean {matches[0]}?" if matches else ""


@contextmanager
def memory_advice(doing: str, advice: str) -> Iterator[None]:
    """Turn running out of memory into the name of the setting to lower."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in _OUT_OF_MEMORY):
            raise
        raise RunError(
            f"out of memory while {doing}: {advice}, and run the command again to continue"
        ) from None


def hub_refusal(error: BaseException) -> str:
    """Why the hub gave nothing. The first line of its client's message is often only a status code."""
    reasons = {
        "GatedRepoError": "it is gated: accept its terms on its page, and log in with `hf auth login`",
        "RepositoryNotFoundError": "it does not exist, or is private: log in with `hf auth login`",
        "RevisionNotFoundError": "it has no such revision",
    }
    reason = reasons.get(type(error).__name__) or reasons.get(type(error.__cause__).__name__)
    return reason or str(error).strip().partition("\n")[0].rstrip(".")

"""The values in a row: finding them by name, and spelling them as text."""

import contextlib
import functools
import json
import re
from decimal import Decimal
from typing import Any

from support.errors import UserError

Row = dict[str, Any]
PROBLEMS = ("problem", "question", "query", "prompt", "input")  # in order of preference
ANSWERS = ("answer", "gold", "expected_answer", "final_answer", "target", "ground_truth")
SOLUTIONS = ("solution", "generated_solution")
CHATS = ("messages", "conversations", "conversation")
PASSAGES = ("context", "passage", "article", "history", "system", "system_prompt")  # go before a question
KNOWN = {*PROBLEMS, *ANSWERS, *SOLUTIONS, "response", "premises", "conclusion"}
# What the stages add to a problem. Here they are only names: each stage's reader interprets its own.
VERBATIM = ("response", "prefix")  # a model's text, or its prefilled start: spaces count, and it may be empty
ADDED = (*VERBATIM, "response_ids", "prefix_ids", "query", "finished", "in_thought", "tokens", "data")
MAX_LINE, MAX_TEXT = 50_000_000, 2_000_000  # characters in a line of a file, and in a text for the model
MAX_DEPTH, MAX_RESPONSES = 100, 10_000  # in one row
SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half a character; no tokenizer takes it


@functools.lru_cache(maxsize=4096)
def field_name(name: str) -> str:
    """`Final Answer` and `finalAnswer` are both `final_answer`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


def own_verifier(spec: str) -> bool:
    """Does --verifier name a function of the user's? `builtin` asks for our grader by name."""
    return spec not in ("", "builtin")


def statuses(row: Row) -> list[str]:
    """Fields named `..._status`. In a row that brings the start of a response, they describe that start."""
    return [name for name in row if field_name(name).endswith("_status")]


def added_names(row: Row) -> list[str]:
    """The names of what a stage may have added to this row's problem."""
    return [*ADDED, *(statuses(row) if "prefix" in row or "query" in row else ())]


def with_plain_names(row: Row) -> Row:
    plain: Row = {}
    for name, value in row.items():
        if plain.setdefault(field_name(name), value) is not value:
            raise UserError(f"two fields are named {field_name(name)}, case and spaces aside")
    return plain


def first(row: Row, names: tuple[str, ...]) -> Any:
    """The first of these fields that is filled in."""
    for name in names:
        if row.get(name) not in (None, ""):
            return row[name]
    return None


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := [item for item in level if isinstance(item, dict | list)]):
            return False
        level = [part for item in level for part in (item.values() if isinstance(item, dict) else item)]
    return True


def nested(value: Any) -> Any:
    """A list or an object, which a CSV cell holds as JSON. Anything else is returned as it is."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return value if is_too_deep(held := json.loads(value)) else held
    return value


def listed(row: Row, name: str) -> list[Any]:
    value = nested(row[name])
    if not isinstance(value, list) or not value:
        raise UserError(f'{name} must be a JSON list such as ["a", "b"], not {row[name]!r:.60}')
    return value


def chosen(row: Row, kind: str, path: str) -> Any:
    """The value at `name` or `name.part.0`, which the flag for this kind of field gives."""
    if field_name(path) in row:
        return row[field_name(path)]
    value: Any = row
    for part in path.split("."):
        value = nested(value)
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        inside = with_plain_names(value) if isinstance(value, dict) else {}
        if field_name(part) not in inside:
            raise UserError(f"--{kind}-field {path} is not among the fields {', '.join(inside or row)}")
        value = inside[field_name(part)]
    return value


def as_json(value: Any) -> str:
    """Parquet has types that JSON lacks, such as dates: they become text."""
    return json.dumps(value, default=lambda item: float(item) if isinstance(item, Decimal) else str(item))


def text_of(value: Any) -> str:
    """A value as a person would write it: 27.0 is `27`, and 1e22 has all its digits."""
    if isinstance(value, str):
        return value if value.isascii() else SURROGATE.sub("\ufffd", value)
    if value is None or value != value:  # tables write NaN for an empty cell
        return ""
    if isinstance(value, int):
        return str(value).lower()  # a bool is an int
    if isinstance(value, float | Decimal):
        number = Decimal(str(value))
        if abs(number.adjusted()) > 400:
            return str(number)
        digits = f"{number:f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    if isinstance(value, list) and len(value) <= 1:
        return text_of(value[0]) if value else ""
    raise UserError(f"expected text or a number, not the {type(value).__name__} {value!r:.60}")

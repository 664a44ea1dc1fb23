"""Which columns of a row hold its problem, answer and responses, and how the others travel with it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from support.data.chats import is_chat, replies, split_chat
from support.data.fields import (
    ADDED,
    ANSWERS,
    CHATS,
    PASSAGES,
    PROBLEMS,
    SOLUTIONS,
    VERBATIM,
    Row,
    added_names,
    as_json,
    chosen,
    field_name,
    first,
    nested,
    own_verifier,
    statuses,
    text_of,
    with_plain_names,
)
from support.data.layouts import chat_text, in_context, in_our_layout, layout_of, multiple_choice
from support.errors import UserError
from support.settings import Common

OURS = ("problem", "answer", "solution", "level", "grading")
RESULTS = (
    "correct",
    "score",
    "graded_by",
    "step",
    "reward",
    "reward_parts",
    "pieces",
    "values",
    "advantages",
)
RESERVED = (*OURS, *ADDED, *RESULTS)  # the names that have a meaning in our own files
REPLACED = "replaced_fields"  # in our files: what the user's file had under those names, as JSON
RESPONSES = ("completion", "output", *CHATS)  # where a response may be, in a row that has no `response`
# A first or last line that asks for an `Answer:` line. With a digit, a ? or maths, it may be the problem.
DEMAND = r"""(?=.*\bline\b)[a-z ,.]*(?:"Answer:"|Answer: \$Answer)(?:[a-z ,.()]|\$Answer|\\boxed)*"""
ANSWER_LINE = re.compile(rf"\A{DEMAND}\n+|(?<!\n)\n+{DEMAND}\s*\Z", re.IGNORECASE)
_OTHER_FORM = re.compile(
    r"""\b(line|format)\b.{0,80}['" ]answer: ?[$<\['"]|<answer>|"####\"""", re.IGNORECASE
)


def named_fields(row: Row, settings: Common) -> Row:
    """What --problem-field and --answer-field name. In a file of ours they still mean the user's columns."""
    theirs, named = with_plain_names(replaced_in(row)), {}
    is_ours = REPLACED in row or {"answer", "response", "finished", "correct"} <= row.keys()
    for kind, path in (("problem", settings.problem_field), ("answer", settings.answer_field)):
        column = field_name(path.partition(".")[0])
        if kind == "answer" and column in theirs:
            named[kind] = chosen(theirs, kind, path)
        elif path and not (is_ours and column in (*theirs, *ADDED, *RESULTS)):
            named[kind] = chosen(row, kind, path)
    return named


def in_our_names(raw: Row, settings: Common) -> Row:
    """A row in our own layout, with the fields that the user names in place of those detected."""
    plain, boxed = with_plain_names(raw), not own_verifier(settings.verifier)
    named = named_fields(plain, settings)
    if "problem" in named:
        named["problem"] = chat_text(named["problem"], boxed)
    if layout_of(plain) is multiple_choice:  # a named problem needs its options, a named answer its letter
        return plain if REPLACED in plain else in_our_layout(plain | named)
    return (plain if REPLACED in plain else in_our_layout(plain, boxed)) | named


def extra_fields(row: Row) -> Row:
    """What a stage added to the problem, such as a response."""
    extra = {}
    for name in (*ADDED, "type", *statuses(row)):
        value = row.get(name)
        if value is None or value != value or (value == "" and name not in VERBATIM):
            continue
        if name.endswith("_ids"):
            value = nested(value)
        elif isinstance(value, float) and value.is_integer():  # as pandas writes a column with gaps
            value = int(value)
        extra[name] = text_of(value) if isinstance(value, str) else value
    return extra


def replaced_in(row: Row) -> Row:
    return replaced if isinstance(replaced := nested(row.get(REPLACED)), dict) else {}


def asked_text(row: Row, boxed: bool = True) -> str:
    """The problem. Only a prompt or a chat loses its instruction to box the answer."""
    asked = row["problem"] if "problem" in row else first(row, (*PROBLEMS, *CHATS))
    is_prompt = "problem" not in row and asked is first(row, ("prompt", *CHATS))
    return in_context(row, chat_text(asked, boxed) if is_prompt or is_chat(asked) else text_of(asked))


def given_answer(row: Row) -> Any:
    """Beside a solution or a response, a `label` may be a verdict on it, and is not taken for the answer."""
    if (gold := first(row, ANSWERS)) is not None:
        return gold
    for turn in split_chat(first(row, CHATS))[2]:
        if (gold := first(turn, ANSWERS)) is not None:
            return gold.get("value", gold) if isinstance(gold, dict) else gold
    return (
        row.get("label") if row.keys().isdisjoint((*SOLUTIONS, "response", "completion", "output")) else None
    )


def answer_text(gold: Any, for_verifier: bool) -> str:
    """An object is JSON. So is a list, for a verifier; the grader takes it as one answer of several parts."""
    if isinstance(gold, list) and len(gold) <= 1:
        return answer_text(gold[0], for_verifier) if gold else ""
    if not isinstance(gold, list | dict):
        return text_of(gold)
    if for_verifier or isinstance(gold, dict) or any(isinstance(item, list | dict) for item in gold):
        return as_json(gold)
    return ", ".join(map(text_of, gold))


def held_responses(raw: Row, row: Row, settings: Common, detect: bool) -> Any:
    """The value of the field that holds the row's responses."""
    if settings.response_field:
        return chosen(with_plain_names(raw), "response", settings.response_field)
    if row.get("response") is None and detect and not first(row, SOLUTIONS) and not layout_of(row):
        return first(row, RESPONSES)
    return row.get("response")


def narrowed(value: Any, held: Any, response: str) -> Any:
    """`value`, with just one response in place of the list `held`, which each of its rows would repeat."""
    if isinstance(value, dict):
        return {name: narrowed(item, held, response) for name, item in value.items()}
    return [response] if value is held else value


def response_rows(raw: Row, row: Row, settings: Common, detect: bool) -> list[Row]:
    """The row once for each response that it holds, or once if it has none."""
    held = held_responses(raw, row, settings, detect)
    if isinstance(held, str) and held is row.get("response") and not settings.response_field:
        return [row]  # a model's text, even where it looks like a chat
    texts = [] if held is None or held != held else replies(held)
    if not texts and settings.response_field:
        raise UserError(f"--response-field {settings.response_field} holds no response")
    if not texts:
        return [{name: value for name, value in row.items() if name != "response"}]
    return [row | {"response": text} for text in texts]


def drops_turns(raw: Row, settings: Common) -> bool:
    """Only the user's last turn becomes the problem."""
    if "problem" in raw and not (settings.problem_field or settings.response_field):
        return False
    plain = with_plain_names(raw)
    chats = [named_fields(plain, settings).get("problem"), held_responses(raw, {}, settings, detect=False)]
    if "problem" not in plain:
        chats.append(first(plain, (*PROBLEMS, *CHATS)))
        if any(nested(plain.get(name)) for name in ("system", "system_prompt", "history")):
            return True
    earlier = (turn for chat in chats if is_chat(nested(chat)) for turn in split_chat(chat)[0])
    return any(first(turn, ("content", "value")) for turn in earlier)


def doubts_about(text: str, row: Row, boxed: bool) -> Iterator[str]:
    """What a problem's text may ask for in vain, or may lack."""
    if boxed and _OTHER_FORM.search(text):
        yield "the problem asks for its answer in a form of its own, but we grade a box; see --verifier"
    for name in (*PASSAGES, "instruction", "input", "reasoning_content"):
        value = row.get(name)
        is_left_out = value and value == value and not is_chat(value) and str(value).strip() not in text
        if text and is_left_out and layout_of(row) in (None, multiple_choice):  # the others know their fields
            yield f"the field {name} is not shown to the model; join it to the text that it belongs to"


def with_columns(row: Row, fields: Row) -> Row:
    """Add a user's columns to our row, such that reading it again gives both back.

    Those with a reserved name go into REPLACED, which also marks the row as already put into words.
    """
    is_response = "response" in fields  # whose other reserved fields are about that response alone
    columns, replaced, reserved = {}, {}, {*RESERVED, *map(field_name, added_names(fields))}
    for name, value in fields.items():
        if field_name(name) not in reserved:
            columns[name] = value
        elif value != row.get(name) and (field_name(name) in OURS or not is_response):
            replaced[name] = value
    row = row | json.loads(as_json(columns), parse_constant=lambda _: None)  # NaN is not JSON
    if replaced or layout_of(with_plain_names(row)):
        row.setdefault(REPLACED, as_json(replaced))
    return row

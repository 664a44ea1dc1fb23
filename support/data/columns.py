"""Which columns of a row hold its problem, answer and responses, and how the others travel with it."""

import json
import re
from typing import Any

from support.data import fields
from support.data.chats import is_chat, replies, split_chat, with_thought
from support.data.fields import ANSWERS, CHATS, PROBLEMS, SOLUTIONS, Row, first, nested, own_verifier, text_of
from support.data.layouts import ANSWER_LINE, chat_text, in_context, in_our_layout, layout_of, multiple_choice
from support.errors import UserError
from support.settings import Common

OURS = ("problem", "answer", "solution", "level", "grading")
RESULTS = ("correct", "score", "step", "reward", "reward_parts", "pieces", "values", "advantages")
# The names that have a meaning in our own files.
RESERVED = (*OURS, *fields.ADDED, *RESULTS, "graded_by", "reasoning_content")
REPLACED = "replaced_fields"  # in our files: what the user's file had under those names, as JSON
RESPONSES = ("completion", "output", *CHATS)  # where a response may be, in a row that has no `response`


def is_ours(row: Row) -> bool:
    return REPLACED in row or {"answer", "response", "finished", "correct"} <= row.keys()


def named_fields(row: Row, settings: Common) -> Row:
    """What --problem-field and --answer-field name. In a file of ours they still mean the user's columns."""
    theirs, named = fields.with_plain_names(replaced_in(row)), {}
    for kind, path in (("problem", settings.problem_field), ("answer", settings.answer_field)):
        column = fields.field_name(path.partition(".")[0])
        if kind == "answer" and column in theirs:
            named[kind] = fields.chosen(theirs, kind, path)
        elif path and not (is_ours(row) and column in (*theirs, *fields.ADDED, *RESULTS)):
            named[kind] = fields.chosen(row, kind, path)
    return named


def in_our_names(raw: Row, settings: Common) -> Row:
    """A row in our own layout, with the fields that the user names in place of those detected."""
    plain, boxed = fields.with_plain_names(raw), not own_verifier(settings.verifier)
    named = named_fields(plain, settings)
    if "problem" in named:
        named["problem"] = chat_text(named["problem"], boxed)
    if layout_of(plain) is multiple_choice:  # a named problem needs its options, a named answer its letter
        return plain if REPLACED in plain else in_our_layout(plain | named)
    return (plain if REPLACED in plain else in_our_layout(plain, boxed, "problem" in named)) | named


def extra_fields(row: Row) -> Row:
    """What a stage added to the problem, such as a response."""
    extra = {}
    for name in (*fields.ADDED, "type", *fields.statuses(row)):
        value = row.get(name)
        if value is None or value != value or (value == "" and name not in fields.VERBATIM):
            continue
        if name.endswith("_ids"):
            value = nested(value)
        elif name not in fields.VERBATIM and re.fullmatch(r"-?\d{1,15}\.0", str(value)):
            value = int(float(value))  # as pandas writes a column with gaps
        extra[name] = text_of(value) if isinstance(value, str) else value
    return extra


def replaced_in(row: Row) -> Row:
    return replaced if isinstance(replaced := nested(row.get(REPLACED)), dict) else {}


def asked_text(row: Row, settings: Common) -> str:
    """The problem, in its context. Only a prompt or a chat loses its instruction to box the answer."""
    asked = row["problem"] if "problem" in row else first(row, (*PROBLEMS, *CHATS, "instruction"))
    is_prompt = is_chat(asked) or ("problem" not in row and asked is first(row, ("prompt", *CHATS)))
    boxed, layout = not own_verifier(settings.verifier), layout_of(row)
    text = chat_text(asked, boxed) if is_prompt else text_of(asked)
    if is_ours(row):
        return text
    if boxed and "Answer:" in text and (layout or "problem" not in row):
        text = ANSWER_LINE.sub("", text)
    text = in_context(row, text, beside=()) if layout else in_context(row, text)
    return text.removeprefix(f"{settings.system.strip()}\n\n") if settings.system else text


def given_answer(row: Row) -> Any:
    """Beside a solution or a response, a `label` may be a verdict on it, and is not taken for the answer."""
    if (gold := first(row, ANSWERS)) is not None:
        return gold
    for turn in split_chat(first(row, CHATS))[2]:
        if (gold := first(turn, ANSWERS)) is not None:
            return gold.get("value", gold) if isinstance(gold, dict) else gold
    return None if row.keys() & {*SOLUTIONS, "response", "completion", "output"} else row.get("label")


def answer_text(gold: Any, for_verifier: bool) -> str:
    """An object is JSON. So is a list, for a verifier; the grader takes it as one answer of several parts."""
    if isinstance(gold, list) and len(gold) <= 1:
        return answer_text(gold[0], for_verifier) if gold else ""
    if not isinstance(gold, list | dict):
        return text_of(gold)
    if for_verifier or isinstance(gold, dict) or any(isinstance(item, list | dict) for item in gold):
        return fields.as_json(gold)
    return ", ".join(map(text_of, gold))


def held_responses(raw: Row, row: Row, settings: Common, detect: bool) -> Any:
    """The value of the field that holds the row's responses."""
    if settings.response_field:
        return fields.chosen(fields.with_plain_names(raw), "response", settings.response_field)
    if row.get("response") is None and detect and not first(row, SOLUTIONS) and not layout_of(row):
        return first(row, RESPONSES)
    return row.get("response")


def narrowed(value: Any, held: Any, response: str) -> Any:
    """`value`, with just one response in place of the list `held`, which each of its rows would repeat."""
    if isinstance(value, dict):
        return {name: narrowed(item, held, response) for name, item in value.items()}
    return [response] if value is held else value


def response_rows(row: Row, held: Any, settings: Common) -> list[Row]:
    """The row once for each response in `held`, or once if it has none."""
    is_text = isinstance(held, str) and held is row.get("response") and not settings.response_field
    texts = [held] if is_text else [] if held is None or held != held else replies(held)  # or NaN
    if not texts and settings.response_field:
        raise UserError(f"--response-field {settings.response_field} holds no response")
    if len(texts) > fields.MAX_RESPONSES:
        raise UserError(f"a row may have at most {fields.MAX_RESPONSES:,} responses")
    if not texts:
        return [{name: value for name, value in row.items() if name != "response"}]
    thought = None if is_ours(row) or texts[1:] else row.get("reasoning_content")
    return [row | {"response": with_thought(thought, text)} for text in texts]


def with_columns(row: Row, given: Row) -> Row:
    """Add a user's columns to our row, such that reading it again gives both back.

    Those with a reserved name go into REPLACED, which also marks the row as already put into words.
    """
    is_response = "response" in given  # whose other reserved fields are about that response alone
    columns, replaced, reserved = {}, {}, {*RESERVED, *map(fields.field_name, fields.added_names(given))}
    for name, value in given.items():
        if fields.field_name(name) not in reserved:
            columns[name] = value
        elif value != row.get(name) and (fields.field_name(name) in OURS or not is_response):
            replaced[name] = value
    row = row | json.loads(fields.as_json(columns), parse_constant=lambda _: None)  # NaN is not JSON
    plain, text = fields.with_plain_names(row), row.get("problem", "")
    if replaced or layout_of(plain) or in_context(plain, text) != text:
        row.setdefault(REPLACED, fields.as_json(replaced))
    return row

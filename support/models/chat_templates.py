"""Chat templates in Jinja: render one as transformers does, and write the one that a saved model carries."""

import functools
import json
import re
import string
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NoReturn

import jinja2.nodes
import jinja2.sandbox

from support.errors import UserError

GAP = "\ue000"  # stands for a message, so that a template never sees one and cannot take it for markup
_THOUGHT = re.compile(r"<think>\n(.+?)\n</think>\n\n(.*)", re.DOTALL)  # as we read a chat's separate thought
# Opens every template that we save. A client may send a message's content as a list of text parts.
_JOIN_PARTS = (
    "{% set chat = namespace(turns=[]) %}{% for m in messages %}"
    "{% set text = m.content if m.content is string else m.content | map(attribute='text') | join %}"
    "{% set chat.turns = chat.turns + [dict(m, content=text)] %}"
    "{% endfor %}{% set messages = chat.turns %}"
)


def refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_as_json = functools.partial(json.dumps, ensure_ascii=False)
_JINJA = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
_JINJA.filters["tojson"] = _as_json
_JINJA.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
_compiled = functools.cache(_JINJA.from_string)


def render(template: str, turns: Mapping[str, str], name: str = "the model", thought: str = "") -> str:
    """The turns, by role. Unless they end in a reply, the text ends where the reply would begin."""
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    if thought:  # of the reply, under each name that templates have for it
        messages[-1] |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
    try:
        return _compiled(template).render(
            messages=messages, add_generation_prompt="assistant" not in turns, tools=None, documents=None
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise UserError(f"{name}: cannot use its chat template: {error}") from None


def reply(template: str, header: str, text: str) -> str:
    """A reply as a thinking model's template shows it after `header`, unless that drops some of its words."""
    parts = _THOUGHT.fullmatch(text)
    thought, answer = parts.groups() if parts else ("", text)
    shown = render(template, {"user": GAP, "assistant": answer + GAP}, thought=thought).split(GAP)
    if len(shown) != 3 or not shown[1].startswith(header):
        return text
    body, words = shown[1].removeprefix(header), [part.strip() for part in re.split("</?think>", text)]
    return body if all(part in body for part in words) and len(body) >= len("".join(words)) else text


def self_contained(template: str, tokens: Mapping[str, str], system: str) -> str:
    """A model's template with its special tokens and a default system turn written into it."""
    opening = _JOIN_PARTS + "".join(f"{{% set {role} = {_as_json(t)} %}}" for role, t in tokens.items())
    if system:
        turn = _as_json([{"role": "system", "content": system}])
        opening += f"{{% set messages = messages if messages[0].role == 'system' else {turn} + messages %}}"
    template = re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", template)  # a tag that only marks replies
    return f"{opening}\n{template}"


def probes(template: str) -> list[str]:
    """Messages that a template would change, if it changes any: its own strings, and all of ASCII."""
    own = [node.value for node in _JINJA.parse(template).find_all(jinja2.nodes.Const)]
    texts = {string.printable * 40 + "é", *(text for text in own if text and isinstance(text, str))}
    return [message for text in texts for message in (text, f" a{text}a ")]


def for_prompt(frame: Sequence[str], trims: bool, end: str) -> str:
    """A template that puts each user's message in `frame`. It refuses a turn that the frame lacks."""
    pieces, content = list(map(_as_json, frame)), " + (m.content | trim) + " if trims else " + m.content + "
    return (
        _JOIN_PARTS + "{% for m in messages %}"
        "{% if m.role == 'user' %}{{ " + content.join(pieces) + " }}"
        "{% elif m.role == 'assistant' %}{{ m.content + " + _as_json(end) + " }}"
        "{% elif (m.content | trim) not in " + _as_json("".join(frame)) + " %}"
        "{{ raise_exception('this model was trained on one prompt, which has no such ' + m.role + ' turn') }}"
        "{% endif %}{% endfor %}"
    )

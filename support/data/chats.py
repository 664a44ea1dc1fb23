"""Chats, as lists of turns: the problem ends with the user's last turn, and the response is the reply."""

from typing import Any

from support.data.fields import Row, first, nested, text_of
from support.errors import UserError
from support.grading.braces import CLOSES

ROLES = {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant"}


def is_chat(value: Any) -> bool:
    """Turns have `role` and `content`, or ShareGPT's `from` and `value`."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in value)


def role(turn: Row) -> str:
    name = text_of(first(turn, ("role", "from"))).strip().lower()
    return ROLES.get(name, name)


def with_thought(thought: Any, reply: str) -> str:
    """Reasoning that a server has set apart goes back before the reply, as Qwen3's template puts it."""
    thought = text_of(thought).strip()
    return f"<think>\n{thought}\n</think>\n\n{reply}" if thought and not CLOSES.search(reply) else reply


def content(turn: Row) -> str:
    said = first(turn, ("content", "value"))
    if isinstance(said, list) and all(isinstance(part, dict) and part.get("text") for part in said):
        said = "\n".join(text_of(part["text"]) for part in said)
    thought = first(turn, ("reasoning_content", "reasoning", "thinking"))
    return with_thought(thought, text_of(said))  # text_of refuses a part that is an image


def split_chat(value: Any) -> tuple[list[Row], str, list[Row]]:
    """The turns before the user's last, its text, and the turns after it. Plain text is one such turn."""
    if isinstance(value, str) and value.startswith(("[{'role':", "[{'content':", "[{'from':")):
        raise UserError("a chat is written as Python prints it; save it as JSON, with double quotes")
    if not is_chat(turns := nested(value)):
        return [], text_of(value), []
    asked = [index for index, turn in enumerate(turns) if role(turn) == "user"]
    if not asked:
        return [], "", turns
    return turns[: asked[-1]], content(turns[asked[-1]]), turns[asked[-1] + 1 :]


def answers_another_turn(chat: Any, problem: str) -> bool:
    """Is this a longer conversation, of which the problem is only the opening?"""
    before = split_chat(chat)[0][-1:] if problem and is_chat(nested(chat)) else []
    return any(role(turn) == "assistant" and content(turn) not in problem for turn in before)


def replies(value: Any) -> list[str]:
    """The responses in a field, which holds a text, a message, a chat, or a list of any of these."""
    if isinstance(value, dict):
        if "content" not in value:
            raise UserError(f"name the response with --response-field; it is among {', '.join(value):.60}")
        return [content(value)]
    if isinstance(value, list) and not is_chat(value):
        found = ([text_of(item)] if isinstance(item, str) else replies(item) for item in value)
        return [text for texts in found for text in texts]
    _, text, after = split_chat(value)
    if not is_chat(nested(value)):
        return [text]
    if [role(turn) for turn in after] not in ([], ["assistant"]):
        raise UserError("the user's last turn is not followed by one reply; see --response-field")
    return [content(turn) for turn in after]

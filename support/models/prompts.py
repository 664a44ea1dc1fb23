"""--template and --system: choose a tokenizer's prompt, from a chat template if asked, and show it."""

import re
import shlex
from collections.abc import Callable, Mapping

from support.data.fields import own_verifier
from support.errors import UserError
from support.metrics import say
from support.models import chat_templates, hub
from support.models.chat_templates import GAP
from support.models.tokenizer import MARKER, PLACE, VERIFIER, BaseTokenizer
from support.settings import Common
from support.training import ranks

TURN_MARKER = re.compile(r"<[|\uff5c][^\s<>]+[|\uff5c]>|<(?:start|end)_of_turn>")


def _template_of(name: str, tokenizer: BaseTokenizer, system: str = "") -> str:
    file = hub.model_folder(name, weights=False) / "chat_template.jinja"
    source = file.read_text("utf-8-sig") if file.exists() else tokenizer.config.get("chat_template")
    if isinstance(source, list):
        source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
    if not source:
        raise UserError(f"{name} has no chat template, so it cannot take instructions")
    named = [role for role in re.findall(r"\b[a-z]\w*_token\b", source) if tokenizer.special(role)]
    roles = ["bos_token", "eos_token", "pad_token", "unk_token", *named]
    return chat_templates.self_contained(source, {role: tokenizer.special(role) for role in roles}, system)


def chat_frame(name: str, tokenizer: BaseTokenizer, with_reply: bool = False, system: str = "") -> list[str]:
    """The markup around a user's message (and a reply) in the checkpoint's own chat template."""
    template = _template_of(name, tokenizer)
    turns = {"system": system, "user": GAP, "assistant": GAP if with_reply else ""}
    frame = chat_templates.render(template, {r: text for r, text in turns.items() if text}, name).split(GAP)
    if len(frame) != (3 if with_reply else 2):
        raise UserError(f"{name}: its chat template does not show each message once")
    is_shown = system.strip() in "".join(frame)
    if not is_shown and chat_templates.render(template, {"system": GAP, "user": GAP}, name).count(GAP) < 2:
        raise UserError(f"--system: the chat template of {name} has no place for a system turn")
    return frame


def chat_encoder(name: str, tokenizer: BaseTokenizer, with_reply: bool = False) -> Callable[..., list[int]]:
    """A function from `user=` (and `assistant=`) to their ids in the checkpoint's own chat template."""
    template, frame = _template_of(name, tokenizer), chat_frame(name, tokenizer, with_reply)
    return lambda **turns: tokenizer.encode_chat(template, frame, turns)


def check_flags(settings: Common) -> None:
    if settings.template not in ("", "paper", "chat") and PLACE not in settings.template:
        raise UserError(f"--template must be paper, chat or a text that holds {PLACE}: {settings.template!r}")
    if settings.system and settings.template != "chat":
        raise UserError("--system needs --template chat; a --template of your own can hold the same words")
    if PLACE in settings.system:
        raise UserError(f"--system cannot hold {PLACE}: the problem is the user's turn")


def check_record(tokenizer: BaseTokenizer, settings: Common) -> None:
    """Refuse to go on without the prompt or the verifier that the model was trained with."""
    file, source, recorded = "tokenizer_config.json", settings.model, tokenizer.verifier
    is_tuned = tokenizer.controls and not tokenizer.new_rows
    if is_tuned and not settings.template and not (hub.model_folder(source, weights=False) / file).exists():
        raise UserError(f"{source} has lost its prompt: restore {file}, or give --template")
    if (run := getattr(settings, "start_from", "")) and (begun := hub.checkpoint_of(run)):
        source, recorded = run, hub.read_json(begun / file, required=False).get(VERIFIER, "")
    if recorded and settings.data and not settings.verifier:
        raise UserError(
            f"{source} was trained with a verifier: give --verifier {shlex.quote(str(recorded))}, "
            "or --verifier builtin to grade boxed answers"
        )


def choose(tokenizer: BaseTokenizer, settings: Common, named: Mapping[str, str]) -> None:
    """Give the tokenizer of --model the prompt of --template, and whatever else a saved model hands on."""
    check_flags(settings)
    check_record(tokenizer, settings)
    if settings.template == "chat":
        frame = chat_frame(settings.model, tokenizer, system=settings.system)
        template = _template_of(settings.model, tokenizer, settings.system)
        shown = {m: chat_templates.render(template, {"user": m}) for m in chat_templates.probes(template)}
        trims = all(text == m.strip().join(frame) for m, text in shown.items())  # as Llama 3's does
        rewrites = not trims and any(text != m.join(frame) for m, text in shown.items())  # as Falcon's does
        tokenizer.prompt, tokenizer.trims = PLACE.join(frame), trims
        tokenizer.rewriter = template if rewrites else ""
        if MARKER not in tokenizer.config and re.search("think|reasoning", template, re.IGNORECASE):
            tokenizer.thinker = template
    elif settings.template:
        prompt = named.get(settings.template, settings.template)
        tokenizer.prompt, tokenizer.trims = tokenizer.with_start(prompt), False
        tokenizer.rewriter = tokenizer.thinker = ""
    tokenizer.verifier = settings.verifier if own_verifier(settings.verifier) else ""
    tokenizer.temperature = getattr(settings, "temperature", 0) or tokenizer.temperature
    tokenizer.stop_strings = tuple(dict.fromkeys([*tokenizer.stop_strings, *getattr(settings, "stop", ())]))


def show(tokenizer: BaseTokenizer, problem: str, answer: str, settings: Common) -> None:
    """Print what the model will read and where it runs, and warn of a prompt that may not suit it."""
    device, dtype = ranks.start(settings)
    say(f"device: {device}, {str(dtype).removeprefix('torch.')}")
    text = tokenizer.prompt.replace(PLACE, problem.strip() if tokenizer.trims else problem)
    text = chat_templates.render(tokenizer.rewriter, {"user": problem}) if tokenizer.rewriter else text
    say(f"first prompt: {text!r}")
    if answer:
        say(f"its gold answer: {answer!r}")
    markers = dict.fromkeys(TURN_MARKER.findall(tokenizer.prompt))
    strange = [marker for marker in markers if tokenizer.backend.token_to_id(marker) is None]
    if strange and tokenizer.prompt != tokenizer.config.get(MARKER):  # if we trained it so, it knows them
        say(
            f"warning: {settings.model} has no token for {' or '.join(strange)}, so it reads the prompt's "
            "markers as plain text; --template chat gives it its own"
        )

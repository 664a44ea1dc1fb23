"""A checkpoint's tokenizer: its end tokens, its prompt, tokens that we add to it, and its files.

Our own text is markup, in which a special token's spelling is that token. Anyone else's stays text.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch import Tensor

from support.errors import UserError
from support.grading.braces import CLOSES, OPENS
from support.models import chat_templates, hub
from support.outputs import atomic
from support.training import checkpoint_files

PLACE = "{problem}"  # a prompt is a string with a place for the problem
MARKER = "nanosatori_prompt"  # in tokenizer_config.json: we wrote this folder, and this is its prompt
TRIMS = "nanosatori_prompt_trims"  # beside it: the prompt strips the whitespace around a problem
_REWRITER = "nanosatori_prompt_rewriter"  # or changes the problem further, as this chat template does
_THINKER = "nanosatori_reply_template"  # the chat template, if it has its own way to show a thought
_GENERATION, _ROWS = "nanosatori_generation", "nanosatori_rows"  # what `read_files` found in other files
VERIFIER = "nanosatori_verifier"  # the --verifier that it was trained with: a name to show, never to import
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
END_TOKENS = ("<|im_end|>", "<|endoftext|>")  # Qwen's configs name one and its templates use the other
_MARK = re.compile(r"think|thought|reason|answer|solution", re.IGNORECASE)  # in a token that divides a reply
_OPENER = re.compile(rf"({OPENS.pattern})\s*\Z")


def _closer(opener: str) -> str:
    return opener.replace("begin", "end") if "begin" in opener else f"{opener[0]}/{opener[1:]}"


class BaseTokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        config: dict[str, Any],
        stop_ids: Sequence[int],
        controls: Sequence[str],
    ) -> None:
        """`config` is tokenizer_config.json; `stop_ids` are the end ids that other files name.

        `controls` become special tokens, and those that the vocabulary lacks are added to it.
        """
        self.backend, self.config, self.controls = backend, config, controls
        backend.no_padding()
        backend.no_truncation()
        self.old_size = max(backend.get_vocab().values()) + 1
        self.size = self.old_size + sum(backend.token_to_id(token) is None for token in controls)
        self.new_rows = range(self.old_size, self.size)
        backend.add_special_tokens(list(controls))

        named = [backend.token_to_id(token) for token in (self.special("eos_token"), *END_TOKENS)]
        ends = dict.fromkeys([named[0], *stop_ids, *named[1:]])
        self.stop_ids = [i for i in ends if i is not None and 0 <= i < self.size]
        if not self.stop_ids:
            raise UserError("the model names no end token in its tokenizer or its config")
        self.eos_id = self.stop_ids[0]  # the one that format tuning teaches
        backend.add_special_tokens([backend.id_to_token(i) for i in self.stop_ids])
        added = (by_id := backend.get_added_tokens_decoder()).values()
        self.control_pattern = re.compile("|".join(re.escape(t.content) for t in added if t.special))
        # R1's turn markers, such as its User, are tokens of their own without being flagged as special.
        self.tags = [t.content for t in added if not t.special and re.fullmatch(r"<.+>|\[.+\]", t.content)]
        self.prompt: str = config.get(MARKER) or PLACE
        self.trims = bool(config.get(TRIMS))
        self.rewriter, self.verifier = config.get(_REWRITER, ""), config.get(VERIFIER, "")
        self.thinker: str = config.get(_THINKER, "")
        marks = sorted(i for i, t in by_id.items() if _MARK.search(t.content) and i not in self.stop_ids)
        self.marks = [by_id[i].content for i in marks]  # such as <think>
        self.reply_ids = [self.eos_id, *marks]  # what the model must be able to write, besides `controls`
        self.lora_rows: int = config.get(_ROWS, 0)  # how many learn, if a checkpoint has decided that

        generation = config.get(_GENERATION, {})
        self.temperature: float = (MARKER in config and generation.get("temperature")) or 0.6  # to be saved
        stops = generation.get("stop_strings") or []
        self.stop_strings: tuple[str, ...] = tuple(stops if isinstance(stops, list) else [stops])
        if not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise UserError(f"generation_config.json: stop_strings must be texts, not {stops!r:.60}")

    def special(self, role: str) -> str:
        token = self.config.get(role) or ""
        return str(token["content"] if isinstance(token, dict) else token)

    def with_start(self, prompt: str) -> str:
        """Ids are never added behind our back: a start token, if the model wants one, is in the prompt."""
        first = self.backend.encode("a")
        start = self.special("bos_token") or "".join(first.tokens[: sum(first.special_tokens_mask[:1])])
        wanted = self.backend.encode("").tokens[:1] == [start] or self.config.get("add_bos_token")
        return start + prompt.removeprefix(start) if wanted else prompt

    def markup(self, text: str) -> list[int]:
        """Encode our own text, in which a special token's spelling is that token."""
        self.backend.encode_special_tokens = False
        return self.backend.encode(text, add_special_tokens=False).ids

    def plain(self, text: str) -> list[int]:
        """Encode anyone else's text, in which nothing is a special token."""
        self.backend.encode_special_tokens = True
        return self.backend.encode(text, add_special_tokens=False).ids

    def fill(self, frame: Sequence[str], texts: Sequence[str]) -> list[int]:
        """Encode n plain texts between the n + 1 pieces of markup of a `frame`."""
        pairs = list(zip(texts, frame[1:], strict=True))
        typed = [tag for tag in self.tags if tag in "".join(texts) and tag in "".join(frame)]
        if not typed and not any(map(self.control_pattern.search, texts)):
            # In one piece, as transformers and vLLM encode it.
            return self.markup(frame[0] + "".join(text + after for text, after in pairs))
        cuts = "|".join(f"(?<={re.escape(tag[0])})(?={re.escape(tag[1:])})" for tag in typed)
        ids = self.markup(frame[0])
        for text, after in pairs:
            for part in re.split(cuts, text) if typed else [text]:  # a tag that is cut in two is not matched
                ids += self.plain(part)
            ids += self.markup(after)
        return ids

    def wrap(self, before: str, text: str, after: str) -> list[int]:
        return self.fill([before, after], [text])

    def encode_chat(self, template: str, frame: Sequence[str], turns: Mapping[str, str]) -> list[int]:
        """Encode turns as a chat template shows them. `frame` is the markup that it puts around them."""
        text = chat_templates.render(template, turns)
        if shown := re.fullmatch("(.*)".join(map(re.escape, frame)), text, re.DOTALL):
            return self.fill(frame, shown.groups())
        typed = any(map(self.control_pattern.search, turns.values()))  # here the turns changed the markup
        return self.fill(frame, list(turns.values())) if typed else self.markup(text)

    def encode_prompt(self, problem: str) -> list[int]:
        frame = self.prompt.split(PLACE)
        if self.rewriter:
            return self.encode_chat(self.rewriter, frame, {"user": problem})
        return self.fill(frame, [problem.strip() if self.trims else problem] * (len(frame) - 1))

    def as_reply(self, text: str) -> str:
        """A reply from a file, as it should follow the prompt. Its thought is opened once, and closed."""
        header = self.prompt.rpartition(PLACE)[2]
        opened = found[0] if (found := _OPENER.search(header)) else ""  # as R1's prompt ends in "<think>\n"
        if self.thinker:
            text = chat_templates.reply(self.thinker, header.removesuffix(opened), text)
            if "<think>" not in self.marks and (own := next(filter(OPENS.fullmatch, self.marks), "")):
                text = text.replace("<think>", own).replace("</think>", _closer(own))
        if not (opener := opened.strip()):
            return text
        if text.lstrip().startswith(opener):
            return text.lstrip().removeprefix(opener).removeprefix(opened.removeprefix(opener))
        return text if CLOSES.search(text) else f"\n{_closer(opener)}\n\n{text}"

    def encode_response(self, text: str, sampled: Any = None) -> list[int]:
        """Encode a response or a prefix, with no end token. Only `controls` and `marks` are special.

        `sampled` holds the ids that a file stored beside the text. They are used if they decode to it.
        """
        known = isinstance(sampled, list) and all(type(i) is int and 0 <= i < self.size for i in sampled)
        if known and self.decode(sampled) == text:
            return list(sampled)
        own = [*self.controls, *self.marks]
        if all(control in own for control in self.control_pattern.findall(text)):
            return self.markup(text)  # in one piece: SentencePiece would put a space before each part
        parts = re.split(f"({'|'.join(map(re.escape, own))})", text) if own else [text]
        return [i for part in parts for i in (self.markup(part) if part in own else self.plain(part))]

    def decode(self, ids: Sequence[int]) -> str:
        """End tokens go; other special tokens stay."""
        return self.backend.decode([i for i in ids if i not in self.stop_ids], skip_special_tokens=False)

    def fit_table(self, table: Tensor) -> Tensor:
        """An embedding or output table with a row for each token that we have just added.

        The row is the mean trained row plus a fixed random mix of trained rows, at half their spread.
        So its logit starts unremarkable, where a zero or random row can outscore every trained token,
        and it has a direction of its own for the model to aim at. A spare row that the token lands on
        was never trained, so it is replaced too. No table shrinks.
        """
        if len(table) < self.old_size:
            raise UserError(f"the tokenizer has {self.old_size} tokens, but the model only {len(table)} rows")
        if not self.new_rows:
            return table
        trained = table[: self.old_size].float()
        fitted = torch.cat([table, table.new_zeros(max(0, self.size - len(table)), table.size(1))])
        for row in self.new_rows:
            mix = torch.randn(self.old_size, generator=torch.Generator().manual_seed(row))
            fitted[row] = trained.mean(dim=0) + (mix - mix.mean()) @ trained / (2 * self.old_size**0.5)
        return fitted

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the tokenizer's files. Returns the token ids that config.json should state."""
        named = {role: self.special(role) for role in ("bos_token", "pad_token", "unk_token")}
        roles = {role: token for role, token in named.items() if token}
        stated = (role for role in roles if role != "unk_token")
        ids: dict[str, Any] = {f"{role}_id": self.backend.token_to_id(roles[role]) for role in stated}
        roles["eos_token"], ids["eos_token_id"] = str(self.backend.id_to_token(self.eos_id)), self.stop_ids
        template = chat_templates.for_prompt(self.prompt.split(PLACE), self.trims, roles["eos_token"])
        config: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # the class that takes tokenizer.json as it is
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            "chat_template": self.rewriter or template,  # so transformers and vLLM prompt it as we do
            MARKER: self.prompt,
        }
        optional = {TRIMS: self.trims, _REWRITER: self.rewriter, _THINKER: self.thinker}
        config |= {key: value for key, value in (optional | {VERIFIER: self.verifier}).items() if value}
        stored = json.loads(self.backend.to_str())
        for token in stored["added_tokens"]:  # vLLM would drop a special token from the text that it returns
            token["special"] &= token["content"] not in self.controls
        sampling = {"do_sample": True, "temperature": self.temperature, "top_k": 0}  # its default is 50
        stops = {"stop_strings": self.stop_strings} if self.stop_strings else {}
        atomic.write_text(folder / "tokenizer.json", [json.dumps(stored, ensure_ascii=False)])
        atomic.write_json(folder / "tokenizer_config.json", config | roles)
        atomic.write_json(folder / "generation_config.json", ids | sampling | stops)
        return ids


def _add_listed(
    backend: tokenizers.Tokenizer, config: dict[str, Any], folder: Path, checkpoints: Sequence[Path]
) -> None:
    """Add, as transformers does, the tokens that only the configs list, where the model has rows for them."""
    listed = {i: {"content": text} for text, i in hub.read_json(folder / "added_tokens.json", False).items()}
    listed = {int(i): token for i, token in config.get("added_tokens_decoder", listed).items()}
    named = [*map(config.get, _ROLES), *(config.get("additional_special_tokens") or ())]
    specials = [token["content"] if isinstance(token, dict) else token for token in named if token]
    rows, size = hub.read_json(folder / "config.json").get("vocab_size", 0), backend.get_vocab_size()
    wanted = [*sorted(listed.items()), *((size, {"content": text}) for text in specials)]
    missing = [(i, token) for i, token in wanted if backend.token_to_id(token["content"]) is None]
    for begun in checkpoints if missing else ():
        saved = hub.read_json(begun / "tokenizer.json", required=False).get("added_tokens", ())
        missing = [(i, t) for i, t in missing if any(t["content"] == kept["content"] for kept in saved)]
    for i, token in missing:
        if i < size or backend.get_vocab_size() >= rows:  # another token has its id, or it has no row
            return
        how: dict[str, Any] = {"special": token["content"] in specials} | token
        backend.add_tokens([tokenizers.AddedToken(**{key: how[key] for key in how if key != "__type"})])


def read_files(
    name: str | Path, added: Sequence[str] = (), runs: Sequence[str] = ()
) -> tuple[tokenizers.Tokenizer, dict[str, Any], list[int]]:
    """A model's tokenizer, its config, and the end ids that its other configs name.

    Checkpoints of version 0.1.0 hold no tokenizer, and `added` are the tokens that their runs added.
    If one of `runs` has a checkpoint, its weights will be read, so it decides which tokens are added,
    and how many rows LoRA trains.
    """
    folder = hub.model_folder(str(name), weights=False)
    try:
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"{name}: cannot read tokenizer.json: {error}") from None
    stop_ids: list[Any] = []
    generation = hub.read_json(folder / "generation_config.json", required=False)
    for named in (hub.read_json(folder / "config.json").get("eos_token_id"), generation.get("eos_token_id")):
        stop_ids += named if isinstance(named, list) else [named]
    special = hub.read_json(folder / "special_tokens_map.json", required=False)
    config = hub.read_json(folder / "tokenizer_config.json", required=False)
    config = special | config if "added_tokens_decoder" in config else config | special  # as transformers
    checkpoints = [begun for run in runs if run and (begun := hub.checkpoint_of(run))]
    for begun in reversed(checkpoints):
        with contextlib.suppress(UserError, KeyError):  # damaged, as the run will say, or without adapters
            stored = checkpoint_files.Checkpoint(begun)
            (config[_ROWS],) = stored.shapes[stored.prefix + "model.embed_tokens.lora.ids"]
    if hub.is_described(folder):
        backend.add_special_tokens(list(added))
    elif MARKER not in config:
        _add_listed(backend, config, folder, checkpoints)
    return backend, config | {_GENERATION: generation}, stop_ids

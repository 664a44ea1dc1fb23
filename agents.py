"""The models that synth.py calls. Each is a checkpoint that we run, or an OpenAI-compatible server."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import coat
import decoder
import model
import reward
import sample
from support.metrics import say
from support.models.prompts import chat_encoder
from support.synthesis import client
from support.training import ranks

A = TypeVar("A")


@dataclass(frozen=True)
class Request:
    text: str  # the user's message
    seed: Sequence[int]
    is_problem: bool = False  # `text` is a problem, to be put in the policy's prompt
    opening: str = ""  # the reply is made to begin with this, which a server does not allow


# Given requests and a count, an agent returns that many replies to each. A cut-off or refused reply is None.
Agent = Callable[[Sequence[Request], int], list[list[str | None]]]
Ranker = Callable[[Sequence[tuple[str, str]]], list[float]]  # (problem, solution) pairs -> scores


def defused(text: str) -> str:
    """Spell <|name|> as <| name |>, which neither a server nor format tuning takes for a control token."""
    return re.sub(r"<\|(\w+)\|>", r"<| \1 |>", text)


def holder(load: Callable[[], A], in_turn: bool) -> Callable[[], A]:
    """A function that returns the model. With `in_turn`, each call loads it again, so it is not kept."""
    get = load if in_turn else functools.cache(load)
    get()  # a fault in the checkpoint should show before any long work
    return get


def local_agent(name: str, settings: sample.Sampling, instructed: bool, in_turn: bool = False) -> Agent:
    """An `instructed` agent is given instructions as well as problems, so it needs a chat template."""
    tokenizer = coat.stage_tokenizer(settings) if name == settings.model else coat.load_tokenizer(name)
    as_chat = chat_encoder(name, tokenizer) if instructed else lambda user: tokenizer.wrap("", user, "")
    policy = holder(lambda: decoder.from_checkpoint(name, tokenizer, *ranks.start(settings)), in_turn)
    stops = sample.stops(tokenizer, settings)

    def encode(request: Request) -> list[int]:
        ids = tokenizer.encode_prompt(request.text) if request.is_problem else as_chat(user=request.text)
        return ids + tokenizer.plain(request.opening)

    def text_of(row: sample.Sample) -> str:
        """Without its stop string, as a server gives it. In a demonstration, that would end the response."""
        text = tokenizer.decode(row.ids)
        return min((text.partition(stop)[0] for stop in stops.strings), key=len, default=text)

    def reply(requests: Sequence[Request], count: int) -> list[list[str | None]]:
        if not requests:  # with `in_turn`, calling policy() would load the model for nothing
            return []
        prompts, seeds = [encode(request) for request in requests], [request.seed for request in requests]
        groups = sample.generate(
            policy(), prompts, seeds, stops, dataclasses.replace(settings, samples=count)
        )
        return [[text_of(row) if row.finished else None for row in group] for group in groups]

    return reply


def served_template(settings: sample.Sampling) -> str:
    """The user's message that poses a problem. The server puts its own chat template around it."""
    named = {"": coat.INSTRUCTION, "paper": coat.INSTRUCTION, "chat": coat.PLACE}
    return named.get(settings.template, settings.template)


def served_agent(server: client.Server, settings: sample.Sampling) -> Agent:
    server, template = client.connect(server), served_template(settings)
    sampling: dict[str, object] = {"stop": settings.stop} if settings.stop else {}
    sampling.update(
        temperature=settings.temperature, top_p=settings.top_p, max_tokens=settings.max_new_tokens
    )

    def reply(requests: Sequence[Request], count: int) -> list[list[str | None]]:
        texts = [template.replace(coat.PLACE, r.text) if r.is_problem else r.text for r in requests]
        # Each reply needs its own call, because not every server takes the parameter `n`.
        calls = [
            (defused(text), (settings.seed, *r.seed, n))
            for text, r in zip(texts, requests, strict=True)
            for n in range(count)
        ]
        system = settings.system if all(r.is_problem for r in requests) else ""
        replies = client.complete_all(server, calls, sampling, system)
        groups = [replies[start : start + count] for start in range(0, len(replies), count)]
        if count > 1 and settings.temperature and any(replies) and all(len(set(g)) == 1 for g in groups):
            say(f"warning: {server.url} gave each problem {count} equal samples; it may ignore --temperature")
        return groups

    return reply


def local_ranker(name: str, settings: sample.Sampling, in_turn: bool = False) -> Ranker:
    """A reward model with a scalar head. It reads a solution as a reply in its own chat template."""
    tokenizer = coat.load_tokenizer(name)
    as_chat = chat_encoder(name, tokenizer, with_reply=True)
    device, dtype = ranks.start(settings)
    held = holder(
        lambda: model.load(
            name, tokenizer, head="scalar", device=device, dtype=dtype, frozen=True, shard=False
        ),
        in_turn,
    )

    def rank(pairs: Sequence[tuple[str, str]]) -> list[float]:
        if not pairs:
            return []
        encoded = [as_chat(user=problem, assistant=solution) for problem, solution in pairs]
        return reward.local_scores(held(), encoded, settings.micro_tokens)

    return rank

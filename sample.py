"""Sample responses, with continuous batching over the slots of a KV cache.

    python sample.py --model M --prompt "What is 6*7+5?"   # streams one answer, actions marked
    python sample.py --model M --data problems.jsonl --out responses.jsonl --samples 8

Each response is a row of the batch, and holds a slot of the cache until it ends; then a waiting row
takes the slot. A row has its own seed, so, rounding aside, its text does not depend on the batching.
"""

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

import coat
import decoder
import model
from decoder import Cache, Decoder
from support import cli
from support.data.problems import Problem, read_problems
from support.data.responses import Check, Response, checker, grade_all, ungraded
from support.errors import RunError, UserError, memory_advice, visible
from support.fast import slots
from support.fast.cuda_graphs import Step
from support.metrics import mean, say
from support.models.stops import Stops, check_strings
from support.outputs import runs
from support.settings import FREE, Common, Count, NonNegative, Share, Was, Whole, require
from support.training import batches, ranks

BURST = {"cuda": 8, "cpu": 1}  # decode steps between copies of their tokens to the host, which stall a GPU
CPU_LOGITS = 1 << 18  # drawn from at a time, so that the temporaries stay in a CPU's cache
CPU_PREFILL = 384  # tokens in a pass: more would add padding, and make a CPU no faster
Drawn = tuple[Tensor, Tensor]  # (B,) tokens and their log-probabilities


@dataclass(frozen=True, kw_only=True)
class Sampling(Common):
    """The settings of every stage that samples."""

    samples: Count = 1  # responses to each problem
    temperature: NonNegative = 0.6  # 0 is greedy
    top_p: Share = 1.0  # sample from the fewest tokens that hold this much probability
    max_new_tokens: Count = 3072  # a response cut here, or at the model's context, is wrong
    stop: tuple[str, ...] = ()  # texts that end a response, besides those of generation_config.json
    slots: Annotated[Whole, FREE, Was(64)] = 0  # rows decoded together; 0: what fits a GPU, or 64 on a CPU
    cuda_graphs: Annotated[bool, FREE] = True  # on CUDA, replay decode steps from graphs

    def __post_init__(self) -> None:
        super().__post_init__()
        check_strings(self.stop)
        if not self.slots and not self.on_cuda():
            object.__setattr__(self, "slots", slots.ON_CPU)


@dataclass(frozen=True, kw_only=True)
class Settings(Sampling):
    force_reflections: Whole = 0  # put <|reflect|> in place of a response's first N end tokens
    prompt: str = ""  # a problem to answer on the terminal, in place of --data and --out


@dataclass(slots=True)
class Sample:
    """One response, while it is being sampled."""

    prompt: list[int]
    uniforms: np.ndarray | tuple[()]  # a random number for each token that it may sample, until it is done
    budget: int  # the most tokens it may sample
    ids: list[int] = field(default_factory=list)  # as sampled, with the end token if it reached one
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False  # it sampled an end token, or a stop string
    done: bool = False  # finished, or out of budget
    forced: int = 0  # how many of its end tokens were replaced

    def add(self, token: int, logprob: float, stops: Stops) -> None:
        if token in stops.ids and self.forced < len(stops.instead):
            token, self.forced = stops.instead[self.forced], self.forced + 1
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.finished = stops.reached(self.ids)
        self.done = self.finished or len(self.ids) == self.budget
        self.uniforms = () if self.done else self.uniforms

    def position(self) -> int:
        """The position of the newest token, which equals the number of positions in the cache."""
        return len(self.prompt) + len(self.ids) - 1


def draw(logits: Tensor, uniforms: Tensor, temperature: float, top_p: float) -> Drawn:
    """One token from each row of the (B, V) logits, chosen by that row's uniform number."""
    if logits.is_cpu and len(logits) > (few := max(1, CPU_LOGITS // logits.size(1))):
        chunks = zip(logits.split(few), uniforms.split(few), strict=True)
        drawn = [draw(*chunk, temperature, top_p) for chunk in chunks]
        return torch.cat([tokens for tokens, _ in drawn]), torch.cat([logprobs for _, logprobs in drawn])
    probs = (logits / (temperature or 1.0)).softmax(dim=-1)
    if temperature == 0:
        tokens = logits.argmax(dim=-1, keepdim=True)
    else:
        kept = probs
        if top_p < 1:
            ordered, order = probs.sort(dim=-1, descending=True)
            beyond = ordered.cumsum(dim=-1) - ordered >= top_p  # the token that crosses top_p stays
            beyond[:, 0] = False
            kept = probs.scatter(1, order, ordered.masked_fill(beyond, 0.0))
        cumulative = kept.cumsum(dim=-1)  # the token whose stretch of [0, total) holds the number
        tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        tokens.clamp_(max=logits.size(1) - 1)
    return tokens[:, 0], probs.gather(1, tokens)[:, 0].log()


def extend(rows: Sequence[Sample], drawn: Sequence[Drawn], stops: Stops) -> None:
    """Give the rows the results of one or more draws. This is where the host waits for the device."""
    tokens, logprobs = (torch.stack(part, dim=1).cpu() for part in zip(*drawn, strict=True))
    if logprobs.isnan().any():
        raise RunError("the model gave non-finite logits: its weights are damaged or have diverged")
    for row, its_tokens, its_logprobs in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
        for token, logprob in zip(its_tokens, its_logprobs, strict=True):
            row.add(token, logprob, stops)
            if row.done or row.ids[-1] != token:  # the later draws follow a token that the row does not have
                break


def advance(live: Sequence[Sample], step: Step, device: torch.device, settings: Sampling) -> list[Drawn]:
    """Draw a few tokens for each live row without looking at them. A row may run past its end."""
    count = min(BURST[device.type], *(row.budget - len(row.ids) for row in live))
    starts = [row.position() for row in live]
    tokens, positions = batches.pad([[row.ids[-1] for row in live], starts], device)
    numbers = np.array([row.uniforms[len(row.ids) : len(row.ids) + count] for row in live])
    drawn = []
    for ahead, uniforms in enumerate(torch.from_numpy(numbers).to(device).T):
        logits = step(tokens, positions + ahead, max(starts) + ahead + 1)
        tokens, logprobs = draw(logits, uniforms, settings.temperature, settings.top_p)
        drawn.append((tokens, logprobs))
    return drawn


def prefilled(
    policy: Decoder, groups: Sequence[Sequence[Sample]], stops: Stops, settings: Sampling
) -> Iterator[tuple[Sample, Tensor]]:
    """Each row that outlives its first token, with its prompt's keys and values.

    A prompt is read once for its whole group, and the opening that all prompts share once for all.
    Prompts are read only as slots ask for them.
    """
    device, prompts = policy.table.device, [group[0].prompt for group in groups]
    common = len(os.path.commonprefix([prompt[:-1] for prompt in prompts])) if len(prompts) > 1 else 0
    shared = None
    if common:
        opening = batches.pad([prompts[0][:common]], device)
        _, shared = policy.prefill(opening, torch.tensor([common], device=device))
    budget, free = settings.micro_tokens, 0  # a GPU's budget is for memory, and each row copies the opening
    if device.type == "cpu":
        budget, free = min(budget, CPU_PREFILL), common
    for chosen in batches.group_by_length([len(prompt) - free for prompt in prompts], budget):
        rests = [prompts[index][common:] for index in chosen]
        lengths = torch.tensor([len(rest) for rest in rests], device=device)
        logits, kv = policy.prefill(batches.pad(rests, device), lengths, shared)
        members = [(place, row) for place, index in enumerate(chosen) for row in groups[index]]
        for start in range(0, len(members), settings.slots):
            places, rows = zip(*members[start : start + settings.slots], strict=True)
            firsts = logits.new_tensor([row.uniforms[0] for row in rows])
            extend(rows, [draw(logits[list(places)], firsts, settings.temperature, settings.top_p)], stops)
            for place, row in zip(places, rows, strict=True):
                if not row.done:
                    yield row, kv[:, :, place, :, : len(row.prompt)]


@torch.inference_mode()
def decode(
    policy: Decoder, groups: Sequence[Sequence[Sample]], stops: Stops, settings: Sampling
) -> Iterator[None]:
    """Fill in the rows, yielding whenever they have grown. The cache lives only as long as this does."""
    rows = [row for group in groups for row in group]
    if not rows:
        return
    room = min(settings.slots, len(rows))
    cache = Cache(policy.arch, room, max(len(row.prompt) + row.budget for row in rows), like=policy.table)
    if settings.compile:
        policy.compile()
    step, device = policy.stepper(cache, settings.cuda_graphs), policy.table.device
    waiting = prefilled(policy, groups, stops, settings)
    live: list[Sample] = []  # live[i] is the row in slot i
    while True:
        for slot in reversed([slot for slot, row in enumerate(live) if row.done]):
            last = live.pop()
            if slot < len(live):  # the last row moves into the gap, so that the live slots stay one slice
                live[slot] = last
                cache.put(slot, cache.get(len(live), last.position()), last.prompt)
        for row, kv in itertools.islice(waiting, room - len(live)):
            cache.put(len(live), kv, row.prompt)
            live.append(row)
        yield
        if not live:
            return
        extend(live, advance(live, step, device, settings), stops)


def new_rows(prompt: list[int], key: Sequence[int], context: int, settings: Sampling) -> list[Sample]:
    """A prompt's rows. Their budget shrinks to fit the context; the prompt is never cut."""
    budget = max(0, min(settings.max_new_tokens, context - len(prompt)))
    generators = (np.random.default_rng((settings.seed, *key, n)) for n in range(settings.samples))
    return [Sample(prompt, each.random(budget, np.float32), budget, done=not budget) for each in generators]


def stops(tokenizer: coat.Tokenizer, settings: Sampling) -> Stops:
    """What ends a response. Forced reflection is s1's budget forcing (arXiv 2501.19393), with our token."""
    forced = min(getattr(settings, "force_reflections", 0), settings.max_new_tokens)
    if forced and coat.REFLECT not in tokenizer.actions:
        raise UserError(f"--force-reflections needs a model that has learnt {coat.REFLECT}, from sft.py")
    instead = [tokenizer.actions[coat.REFLECT] for _ in range(forced)]
    return Stops(tokenizer.stop_ids, (*settings.stop, *tokenizer.stop_strings), tokenizer.decode, instead)


def slots_for(policy: Decoder, longest_prompt: int, settings: Sampling) -> int:
    if settings.slots or policy.table.is_cpu:
        return settings.slots or slots.ON_CPU
    return slots.choose(policy.arch, settings, policy.table.element_size(), longest_prompt)


def generate(
    policy: Decoder,
    prompts: Sequence[list[int]],
    keys: Sequence[Sequence[int]],
    stops: Stops | Sequence[int],
    settings: Sampling,
) -> list[list[Sample]]:
    """`settings.samples` rows for each prompt. Its key, such as (step, row), decides their randomness."""
    context, stops = policy.arch.context, stops if isinstance(stops, Stops) else Stops(stops)
    settings = replace(settings, slots=slots_for(policy, max(map(len, prompts), default=0), settings))
    groups = [new_rows(prompt, key, context, settings) for prompt, key in zip(prompts, keys, strict=True)]
    advice = f"lower --slots (now {settings.slots}), or else --micro-tokens (now {settings.micro_tokens})"
    with memory_advice("sampling", advice):
        for _ in decode(policy, [group for group in groups if not group[0].done], stops, settings):
            pass
    return groups


def grade(row: Sample, problem: Problem, tokenizer: coat.Tokenizer, check: Check) -> Response:
    """Only what the policy generated is graded, and a response that was cut off is wrong."""
    text, body = tokenizer.decode(row.ids), [token for token in row.ids if token not in tokenizer.stop_ids]
    ids = None if tokenizer.encode_response(text) == body else body
    response = Response(problem, text, row.finished, False, len(row.ids), ids)
    return response.after(tokenizer.prompt, coat.problem_and_prefix(problem)[1]).graded(check)


def start_ids(problem: Problem, tokenizer: coat.Tokenizer) -> list[int]:
    """A row's prefix, if it has one, is part of the prompt: the response continues it."""
    text, prefix = coat.problem_and_prefix(problem)
    return tokenizer.encode_prompt(text) + tokenizer.encode_response(prefix, problem.extra.get("prefix_ids"))


def answer(
    policy: Decoder, tokenizer: coat.Tokenizer, numbered: Sequence[tuple[int, Problem]], settings: Sampling
) -> list[list[Response]]:
    """Graded responses to each (row number, problem)."""
    check, keys = checker(settings.verifier), [(0, number) for number, _ in numbered]
    prompts = [start_ids(problem, tokenizer) for _, problem in numbered]
    groups = generate(policy, prompts, keys, stops(tokenizer, settings), settings)
    return [
        [grade(row, problem, tokenizer, check) for row in group]
        for (_, problem), group in zip(numbered, groups, strict=True)
    ]


def continued(problem: Problem, text: str) -> Problem:
    """The row, saying that `text` follows its prefix, so that later stages keep the two together."""
    if not (prefix := coat.problem_and_prefix(problem)[1]):
        return problem
    return replace(problem, extra=problem.extra | {"prefix": prefix, "response": text, "response_ids": None})


def sample_responses(problems: Sequence[Problem], settings: Sampling, log: Path) -> list[Response]:
    """Responses from `settings.model`, in order, shared over the ranks and kept in `log` as they come."""
    tokenizer = coat.stage_tokenizer(settings)
    checker(settings.verifier), stops(tokenizer, settings)  # a mistake should show before the model is read
    context, longest = model.architecture(settings.model).context, 0
    for problem in problems:
        if len((tokenizer.prompt + "".join(coat.problem_and_prefix(problem))).encode()) > longest:
            length = len(start_ids(problem, tokenizer))  # only if it may be longer: a token is a byte or more
            if length >= context:
                say(f"warning: {problem.where}: {length} tokens fill the context, so it counts as cut off")
            else:
                longest = max(longest, length)
    policy = decoder.from_checkpoint(settings.model, tokenizer, *ranks.start(settings))
    settings = replace(settings, slots=min(ranks.gather(slots_for(policy, longest, settings))))

    def work(numbered: Sequence[tuple[int, Problem]]) -> list[list[tuple[object, ...]]]:
        groups = answer(policy, tokenizer, numbered, settings)
        return [[response.stored() for response in group] for group in groups]

    chunk = max(1, 8 * settings.slots // settings.samples) * ranks.count()
    groups = runs.in_chunks(work, list(enumerate(problems)), chunk, log, "sampled problems")
    return [
        Response(continued(problem, text), text, *rest)
        for problem, group in zip(problems, groups, strict=True)
        for text, *rest in group
    ]


def read_or_sample(
    problems: Sequence[Problem], settings: Sampling, log: Path, mixed: bool = False
) -> list[Response]:
    """Grade the rows if they are responses; sample from the model if they are problems.

    `mixed`: the caller needs right and wrong responses to the same problem.
    """
    if any("response" in problem.extra for problem in problems):
        say("--data has responses, so they are used, and nothing is sampled from --model")
        return grade_all([ungraded(problem) for problem in problems], checker(settings.verifier))
    if mixed and (settings.samples < 2 or settings.temperature == 0):
        raise UserError("a right and a wrong response need --samples 2 or more, and --temperature above 0")
    return sample_responses(problems, settings, log)


def marked(text: str, colour: bool) -> str:
    """A response for a terminal: each action starts a line, and has its own colour."""
    text = visible(text)
    for number, action in enumerate(coat.ACTIONS):
        shown = f"\033[1;{32 + number % 6}m{action}\033[0m" if colour else action
        text = text.replace(action, f"\n{shown} ")
    return text


def stream(settings: Settings) -> None:
    tokenizer = coat.stage_tokenizer(settings, show=[Problem(settings.prompt, "")])
    policy = decoder.from_checkpoint(settings.model, tokenizer, *ranks.start(settings))
    for row in new_rows(tokenizer.encode_prompt(settings.prompt), (0, 0), policy.arch.context, settings):
        if row.done:
            raise UserError(
                f"--prompt has {len(row.prompt)} tokens; the model's context is {policy.arch.context}"
            )
        shown = 0
        for _ in decode(policy, [[row]], stops(tokenizer, settings), replace(settings, slots=1)):
            text = tokenizer.decode(row.ids)
            if row.done or not text.endswith("\ufffd"):  # a character may take several tokens
                print(marked(text[shown:], sys.stdout.isatty()), end="", flush=True)
                shown = len(text)
        print("" if row.finished else "\n[cut off at the token limit]")


def run(settings: Settings) -> None:
    if settings.prompt:
        require(settings, "model")
        if settings.data or settings.out:
            raise UserError("give either --prompt, or --data and --out")
        return stream(settings)
    require(settings, "model", "data", "out")
    ranks.start(settings)
    runs.check(settings, "sample")
    problems = read_problems(settings.data, settings)

    def make(log: Path) -> list[dict[str, object]]:
        coat.stage_tokenizer(settings, show=problems)
        responses = sample_responses(problems, settings, log)
        say(f"{mean(response.correct for response in responses):.1%} of the responses are right")
        return [response.row() for response in responses]

    runs.make_file(settings, "sample", make)


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(run, Settings, "sample", argv)


if __name__ == "__main__":
    main()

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
from dataclasses import dataclass, field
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
from support.fast.cuda_graphs import Step
from support.metrics import mean, say
from support.outputs import runs
from support.settings import FREE, Common, Count, NonNegative, Share, require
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
    slots: Annotated[Count, FREE] = 64  # rows decoded together; the KV cache grows with it
    cuda_graphs: Annotated[bool, FREE] = True  # on CUDA, replay decode steps from graphs


@dataclass(frozen=True, kw_only=True)
class Settings(Sampling):
    prompt: str = ""  # a problem to answer on the terminal, in place of --data and --out


@dataclass(slots=True)
class Sample:
    """One response, while it is being sampled."""

    prompt: list[int]
    uniforms: np.ndarray | tuple[()]  # a random number for each token that it may sample, until it is done
    budget: int  # the most tokens it may sample
    ids: list[int] = field(default_factory=list)  # as sampled, with the end token if it reached one
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False  # it sampled an end token
    done: bool = False  # finished, or out of budget

    def add(self, token: int, logprob: float, stop_ids: Sequence[int]) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.finished = token in stop_ids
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


def extend(rows: Sequence[Sample], drawn: Sequence[Drawn], stop_ids: Sequence[int]) -> None:
    """Give the rows the results of one or more draws. This is where the host waits for the device."""
    tokens, logprobs = (torch.stack(part).cpu() for part in zip(*drawn, strict=True))
    if logprobs.isnan().any():
        raise RunError("the model gave non-finite logits: its weights are damaged or have diverged")
    for some_tokens, some_logprobs in zip(tokens.tolist(), logprobs.tolist(), strict=True):
        for row, token, logprob in zip(rows, some_tokens, some_logprobs, strict=True):
            if not row.done:
                row.add(token, logprob, stop_ids)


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
    policy: Decoder, groups: Sequence[Sequence[Sample]], stop_ids: Sequence[int], settings: Sampling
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
    budget = min(settings.micro_tokens, CPU_PREFILL) if device.type == "cpu" else settings.micro_tokens
    for chosen in batches.group_by_length([len(prompt) - common for prompt in prompts], budget):
        rests = [prompts[index][common:] for index in chosen]
        lengths = torch.tensor([len(rest) for rest in rests], device=device)
        logits, kv = policy.prefill(batches.pad(rests, device), lengths, shared)
        members = [(place, row) for place, index in enumerate(chosen) for row in groups[index]]
        for start in range(0, len(members), settings.slots):
            places, rows = zip(*members[start : start + settings.slots], strict=True)
            firsts = logits.new_tensor([row.uniforms[0] for row in rows])
            extend(rows, [draw(logits[list(places)], firsts, settings.temperature, settings.top_p)], stop_ids)
            for place, row in zip(places, rows, strict=True):
                if not row.done:
                    yield row, kv[:, :, place, :, : len(row.prompt)]


@torch.inference_mode()
def decode(
    policy: Decoder, groups: Sequence[Sequence[Sample]], stop_ids: Sequence[int], settings: Sampling
) -> Iterator[None]:
    """Fill in the rows, yielding whenever they have grown. The cache lives only as long as this does."""
    rows = [row for group in groups for row in group]
    if not rows:
        return
    slots = min(settings.slots, len(rows))
    cache = Cache(policy.arch, slots, max(len(row.prompt) + row.budget for row in rows), like=policy.table)
    if settings.compile:
        policy.compile()
    step, device = policy.stepper(cache, settings.cuda_graphs), policy.table.device
    waiting = prefilled(policy, groups, stop_ids, settings)
    live: list[Sample] = []  # live[i] is the row in slot i
    while True:
        for slot in reversed([slot for slot, row in enumerate(live) if row.done]):
            last = live.pop()
            if slot < len(live):  # the last row moves into the gap, so that the live slots stay one slice
                live[slot] = last
                cache.put(slot, cache.get(len(live), last.position()), last.prompt)
        for row, kv in itertools.islice(waiting, slots - len(live)):
            cache.put(len(live), kv, row.prompt)
            live.append(row)
        yield
        if not live:
            return
        extend(live, advance(live, step, device, settings), stop_ids)


def new_rows(prompt: list[int], key: Sequence[int], context: int, settings: Sampling) -> list[Sample]:
    """A prompt's rows. Their budget shrinks to fit the context; the prompt is never cut."""
    budget = max(0, min(settings.max_new_tokens, context - len(prompt)))
    generators = (np.random.default_rng((settings.seed, *key, n)) for n in range(settings.samples))
    return [Sample(prompt, each.random(budget, np.float32), budget, done=not budget) for each in generators]


def generate(
    policy: Decoder,
    prompts: Sequence[list[int]],
    keys: Sequence[Sequence[int]],
    stop_ids: Sequence[int],
    settings: Sampling,
) -> list[list[Sample]]:
    """`settings.samples` rows for each prompt. Its key, such as (step, row), decides their randomness."""
    context = policy.arch.context
    groups = [new_rows(prompt, key, context, settings) for prompt, key in zip(prompts, keys, strict=True)]
    advice = f"lower --slots (now {settings.slots}), or else --micro-tokens (now {settings.micro_tokens})"
    with memory_advice("sampling", advice):
        for _ in decode(policy, [group for group in groups if not group[0].done], stop_ids, settings):
            pass
    return groups


def grade(row: Sample, problem: Problem, tokenizer: coat.Tokenizer, check: Check) -> Response:
    """Only what the policy generated is graded, and a response that was cut off is wrong."""
    text, body = tokenizer.decode(row.ids), row.ids[:-1] if row.finished else row.ids
    ids = None if tokenizer.encode_response(text) == body else body
    return Response(problem, text, row.finished, False, len(row.ids), ids).graded(check)


def answer(
    policy: Decoder, tokenizer: coat.Tokenizer, numbered: Sequence[tuple[int, Problem]], settings: Sampling
) -> list[list[Response]]:
    """Graded responses to each (row number, problem)."""
    check = checker(settings.verifier)
    prompts = [tokenizer.encode_prompt(coat.problem_text(problem)) for _, problem in numbered]
    groups = generate(policy, prompts, [(0, number) for number, _ in numbered], tokenizer.stop_ids, settings)
    return [
        [grade(row, problem, tokenizer, check) for row in group]
        for (_, problem), group in zip(numbered, groups, strict=True)
    ]


def sample_responses(problems: Sequence[Problem], settings: Sampling, log: Path) -> list[Response]:
    """Responses from `settings.model`, in order, shared over the ranks and kept in `log` as they come."""
    checker(settings.verifier)  # a mistake in it should show before the model is read
    tokenizer = coat.stage_tokenizer(settings)
    context = model.architecture(settings.model).context
    for problem in problems:
        text = coat.problem_text(problem)
        bound = len((tokenizer.prompt + text).encode())  # a token is a byte or more
        if bound >= context and (length := len(tokenizer.encode_prompt(text))) >= context:
            say(f"warning: {problem.where}: {length} tokens fill the context, so it counts as cut off")
    policy = decoder.from_checkpoint(settings.model, tokenizer, *ranks.start(settings))

    def work(numbered: Sequence[tuple[int, Problem]]) -> list[list[tuple[object, ...]]]:
        groups = answer(policy, tokenizer, numbered, settings)
        return [[response.stored() for response in group] for group in groups]

    chunk = max(1, 8 * settings.slots // settings.samples) * ranks.count()
    groups = runs.in_chunks(work, list(enumerate(problems)), chunk, log, "sampled problems")
    return [
        Response(problem, *fields)
        for problem, group in zip(problems, groups, strict=True)
        for fields in group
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
        for _ in decode(policy, [[row]], tokenizer.stop_ids, settings):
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

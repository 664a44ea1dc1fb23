"""Search from outside the model: the baselines that Satori's single pass is set against.

    python -m experiments.search --model runs/sft --data test.jsonl --out runs/vote --method vote
    python -m experiments.search ... --method best-of-n --scorer runs/reward
    python -m experiments.search ... --method beam      --scorer runs/ppo/value --orm runs/reward
    python -m experiments.search ... --method mcts      --scorer runs/ppo/value --orm runs/reward

Writes what evaluate.py writes, with one response to each problem. Its `tokens` counts all that the
search generated for it. Beam search and MCTS score partial solutions, for which PPO's value model
stands in for a process reward model.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import coat
import decoder
import evaluate
import model
import reward
import sample
from decoder import Decoder
from experiments.searching import trees
from experiments.searching.trees import Node
from support import cli, plugins
from support.data.problems import Problem
from support.data.responses import Response, checker, grade_all
from support.errors import UserError
from support.grading import same_answer
from support.models import hub
from support.outputs import runs
from support.outputs.estimates import stated_answer
from support.settings import Count, Input, NonNegative, Positive, flag, require
from support.training import ranks

ONLY_FOR = {
    "scorer": "best-of-n, beam and mcts",
    "orm": "beam and mcts",
    "final_answer": "vote",
    "force_reflections": "vote and best-of-n",
    "responses": "evaluate.py",
}
NO_BOX = (
    "--method vote needs final answers, and this task's have no box or <answer> tags: "
    "name a function that reads a response's answer, as --final-answer module:name"
)
Score = Callable[[Sequence[list[int]]], list[float]]  # a score at the last token of each row


@dataclass(frozen=True, kw_only=True)
class Settings(evaluate.Settings):
    method: Literal["vote", "best-of-n", "beam", "mcts"] = "vote"  # vote, best-of-n, beam or mcts
    scorer: Input = ""  # a scalar-head model: an ORM for best-of-n, a value model for beam and mcts
    orm: Input = ""  # beam and mcts: scores the finished solutions, in place of --scorer
    final_answer: str = ""  # vote: module:name of a function (response) -> its answer, if that has no box
    samples: Count = 8  # solutions for vote and best-of-n; the beam's width; simulations a move in mcts
    temperature: Positive = 0.6  # of sampling
    branches: Count = 2  # next steps sampled from a partial solution
    step_tokens: Count = 256  # a step that has not ended by then ends there
    exploration: NonNegative = 1.0  # UCT's constant, on the scorer's scale

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, methods in ONLY_FOR.items():
            if getattr(self, name) and self.method not in methods:
                raise UserError(f"--method {self.method} uses no {flag(name)}: it is for {methods}")


@dataclass
class Searcher:
    policy: Decoder
    tokenizer: coat.Tokenizer
    score: Score
    step_ends: list[int]
    judge: Score | None = None  # the ORM


def majority(responses: Sequence[Response], final_answer: str = "") -> Response:
    """The first response with the commonest answer. Answers that the grader takes as equal vote together.

    Under a verifier, whose idea of equal we do not know, they must be the same words.
    """
    read = plugins.load_function(final_answer, "--final-answer") if final_answer else stated_answer
    parties: dict[str, list[Response]] = {}
    for response in (response for response in responses if response.finished):
        row = response.problem
        try:
            stated = read(response.text)
        except Exception as error:  # the function is the user's code, and may raise anything
            raise UserError(f"--final-answer {final_answer} raised {error!r} on {row.where}") from None
        if stated is not None and (answer := " ".join(str(stated).split())):
            alike = (each for each in parties if not row.verifier and same_answer(answer, each, row.grading))
            parties.setdefault(next(alike, answer), []).append(response)
        elif response.correct and not final_answer:  # so the verifier needs no box
            raise UserError(NO_BOX)
    return max(parties.values(), key=len, default=responses)[0]


def best_of(responses: Sequence[Response], scores: Sequence[float]) -> Response:
    return max(zip(responses, scores, strict=True), key=lambda pair: (pair[0].finished, pair[1]))[0]


def continued(response: Response) -> Response:
    return replace(response, problem=sample.continued(response.problem, response.text))


def search_solutions(
    searcher: Searcher, numbered: Sequence[tuple[int, Problem]], settings: Settings
) -> list[Response]:
    """Sample whole solutions, and keep one for each problem."""
    groups = sample.answer(searcher.policy, searcher.tokenizer, numbered, settings)
    if settings.method == "vote":
        chosen = [majority(group, settings.final_answer) for group in groups]
    else:
        examples = [reward.to_example(continued(r), searcher.tokenizer) for group in groups for r in group]
        scores = iter(searcher.score([example.prompt + example.response for example in examples]))
        chosen = [best_of(group, [next(scores) for _ in group]) for group in groups]
    return [
        replace(response, tokens=sum(each.tokens or 0 for each in group))
        for response, group in zip(chosen, groups, strict=True)
    ]


def step_ends(tokenizer: coat.Tokenizer) -> list[int]:
    """A step ends with the next action token, or with a blank line.

    Where a blank line takes two tokens, the sampler cannot stop at it, so any line break serves.
    """
    pieces = tokenizer.backend.decode_batch([[token] for token in range(tokenizer.size)])
    mark = "\n\n" if any("\n\n" in pieces[token] for token in tokenizer.plain("It.\n\nIt")) else "\n"
    return [*tokenizer.actions.values(), *(token for token, piece in enumerate(pieces) if mark in piece)]


def search_steps(
    searcher: Searcher, numbered: Sequence[tuple[int, Problem]], settings: Settings
) -> list[Response]:
    """Grow a tree of steps for each problem, and keep its best solution."""
    tokenizer, check = searcher.tokenizer, checker(settings.verifier)
    prompts = {number: sample.start_ids(problem, tokenizer) for number, problem in numbered}
    stops = sample.stops(tokenizer, settings)
    step_stops = replace(stops, ids=[*stops.ids, *searcher.step_ends])
    one_step = replace(
        settings, samples=settings.branches, max_new_tokens=min(settings.step_tokens, settings.max_new_tokens)
    )
    spent, expansions = Counter[int](), Counter[int]()

    def expand(nodes: Sequence[Node]) -> None:
        keys = []
        for node in nodes:
            expansions[node.problem] += 1
            keys.append((expansions[node.problem], node.problem))
        starts = [prompts[node.problem] + node.ids for node in nodes]
        groups = sample.generate(searcher.policy, starts, keys, step_stops, one_step)
        for node, rows in zip(nodes, groups, strict=True):
            spent[node.problem] += sum(len(row.ids) for row in rows)
            room = min(settings.max_new_tokens, searcher.policy.arch.context - len(prompts[node.problem]))
            for step in dict.fromkeys(tuple(row.ids) for row in rows):  # equal steps are one child
                ids = [*node.ids, *step][: max(0, room)]
                ended = bool(ids) and stops.reached(ids)
                node.children.append(Node(node.problem, ids, finished=ended, done=ended or len(ids) >= room))
        # A value model is trained on the states before tokens, so never on an end token.
        children = [child for node in nodes for child in node.children]
        valued = [child for child in children if not (child.finished and searcher.judge)]
        states = [prompts[c.problem] + [i for i in c.ids if i not in stops.ids] for c in valued]
        for child, score in zip(valued, searcher.score(states), strict=True):
            child.score = score
        # The value model rates a wrong ending by what the policy would get by going on. The ORM does not.
        if searcher.judge:
            ends = [child for child in children if child.finished]
            verdicts = searcher.judge([prompts[child.problem] + child.ids for child in ends])
            for child, score in zip(ends, verdicts, strict=True):
                child.score = score

    roots = [Node(number) for number, _ in numbered]
    if settings.method == "beam":
        trees.beam_search(roots, expand, settings.samples)
    else:
        trees.mcts(roots, expand, settings.samples, settings.exploration)
    responses = []
    for (number, problem), best in zip(numbered, map(trees.best_solution, roots), strict=True):
        row = sample.Sample(prompts[number], (), 0, best.ids, finished=best.finished)
        responses.append(replace(sample.grade(row, problem, tokenizer, check), tokens=spent[number]))
    return responses


def load_searcher(settings: Settings, show: Sequence[Problem] = ()) -> Searcher:
    (device, dtype), tokenizer = ranks.start(settings), coat.stage_tokenizer(settings, show)

    def scorer(name: str) -> Score:
        theirs = coat.load_tokenizer(name).backend.get_vocab()  # it may have added the actions
        if not tokenizer.backend.get_vocab().items() <= theirs.items():
            raise UserError(f"{name} has another vocabulary than --model {settings.model}")
        if settings.method == "mcts" and hub.checkpoint_of(str(hub.model_folder(name))):
            raise UserError(f"mcts needs standardised scores, and {name} is a checkpoint: let its run finish")
        net = model.load(name, head="scalar", device=device, dtype=dtype, frozen=True, shard=False)
        return lambda rows: reward.local_scores(net, rows, settings.micro_tokens)

    score, judge = (scorer(name) if name else None for name in (settings.scorer, settings.orm))
    policy = decoder.from_checkpoint(settings.model, tokenizer, device, dtype)
    return Searcher(policy, tokenizer, score or (lambda _: []), step_ends(tokenizer), judge)


def run(settings: Settings) -> None:
    require(settings, "model", "data", "out", *([] if settings.method == "vote" else ["scorer"]))
    ranks.start(settings)
    runs.check(settings, "search", evaluate.FILES)
    coat.stage_tokenizer(settings)  # it refuses a model whose verifier was forgotten
    check, named = checker(settings.verifier), evaluate.read_named(settings)
    seen = evaluate.count_overlap(named, settings, settings.scorer, settings.orm)
    search = search_steps if settings.method in ("beam", "mcts") else search_solutions

    with runs.claim(settings, "search", evaluate.FILES) as out:
        problems = [problem for _, problem in named]
        searcher = load_searcher(settings, show=problems)

        def work(numbered: Sequence[tuple[int, Problem]]) -> list[tuple[Any, ...]]:
            found = search(searcher, numbered, settings) if numbered else []
            return [response.stored() for response in found]

        numbered = list(enumerate(problems))
        evaluate.adopt_responses(out, samples=1)
        chunk = (settings.slots or 64) * ranks.count()
        found = runs.in_chunks(work, numbered, chunk, out / evaluate.FILES[-1], "searched problems")
        kept = [continued(Response(problem, *row)) for problem, row in zip(problems, found, strict=True)]
        regraded = grade_all(kept, check)  # in case the grader has changed since the search
        graded = [(name, response) for (name, _), response in zip(named, regraded, strict=True)]
        ranks.on_first(lambda: evaluate.write_results(out, graded, seen, settings))


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(run, Settings, "search", argv)


if __name__ == "__main__":
    main()

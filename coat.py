"""Chain-of-Action-Thought: three tokens that open a step and name its kind.

    6*7=48.<|reflect|>That is 6*8.<|explore|>Use 35+7.<|continue|>35+7=42, so \\boxed{42}.

The first step has no token, and a step ends where the next begins. This file holds the tokens and the
prompt, and converts between steps, text and ids. Every stage builds its ids here, so they all agree.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from support.data.problems import Problem
from support.data.responses import Response
from support.errors import UserError
from support.grading import last_box
from support.models import prompts
from support.models.tokenizer import MARKER, PLACE, BaseTokenizer, read_files
from support.settings import Common
from support.synthesis.steps import split_solution

CONTINUE, REFLECT, EXPLORE = "<|continue|>", "<|reflect|>", "<|explore|>"
ACTIONS = (CONTINUE, REFLECT, EXPLORE)
BOX = "\\boxed"  # a prompt that holds this asks for a boxed answer
ACTION_PATTERN = re.compile("(" + "|".join(map(re.escape, ACTIONS)) + ")")

# Every stage uses the paper's prompt, unless --template gives another or the model was saved with its own.
INSTRUCTION = (
    "Solve the following math problem efficiently and clearly.\n"
    "Please reason step by step, and put your final answer within \\boxed{}.\n"
    f"Problem: {PLACE}"
)
PAPER_PROMPT = f"<|im_start|>user\n{INSTRUCTION}<|im_end|>\n<|im_start|>assistant\n"


@dataclass(frozen=True)
class Step:
    action: str  # one of ACTIONS, or "" for a first step
    text: str


def action_name(action: str) -> str:
    return action.strip("<|>")


def split_steps(response: str) -> list[Step]:
    first, *rest = ACTION_PATTERN.split(response)
    steps = list(map(Step, rest[::2], rest[1::2]))
    return [Step("", first), *steps] if first else steps


def join_steps(steps: Sequence[Step]) -> str:
    """The text of a response, in which the first step has no token."""
    return "".join((step.action if index else "") + step.text for index, step in enumerate(steps))


def without_search(steps: Sequence[Step]) -> list[Step]:
    """Plain chain of thought: only the continue steps, without each one that an explore step abandoned."""
    kept: list[Step] = []
    for step in steps:
        if step.action == EXPLORE:
            del kept[-1:]
        elif step.action in ("", CONTINUE):
            kept.append(step)
    return kept


def plain_steps(solution: str) -> list[Step]:
    """An ordinary solution as continue steps."""
    return [Step(CONTINUE, text) for text in split_solution(ACTION_PATTERN.sub("\n\n", solution))]


def worked_steps(problem: Problem, box: bool = True) -> list[Step]:
    """A problem's worked solution. It ends in a boxed answer if `box`, or if the problem asks for one."""
    steps = plain_steps(problem.solution)
    if (box or BOX in problem.problem) and last_box(problem.solution) is None:
        steps.append(Step(CONTINUE, f"The answer is \\boxed{{{problem.answer}}}."))
    return steps


def problem_and_prefix(problem: Problem) -> tuple[str, str]:
    """A row's problem text, and its prefix: the start of a response, if the row is a restart state.

    Satori's released data has both in `query`, inside the paper's prompt. They are taken out of it, so
    that the problem is encoded as plain text and the model gets its own prompt.
    """
    prefix = problem.extra.get("prefix", "")
    if not isinstance(prefix, str):
        raise UserError(f"{problem.where}: prefix must be text, not {prefix!r}")
    query = problem.extra.get("query")
    if not isinstance(query, str) or "<|im_start|>" not in query:
        return problem.problem, prefix
    turns = r"<\|im_start\|>user\s(.*?)(?:<\|im_end\|>)?\s*<\|im_start\|>assistant\n?(.*)"
    if not (match := re.search(turns, query, re.DOTALL)):
        raise UserError(f"{problem.where}: query has chat markup, but no user turn and assistant turn")
    instruction = r"\s*".join(map(re.escape, INSTRUCTION.removesuffix(PLACE).split()))  # with any white space
    return re.sub(rf"^\s*{instruction}\s*", "", match[1]), match[2] or prefix


def problem_text(problem: Problem) -> str:
    return problem_and_prefix(problem)[0]


def prefix_of(row: Problem, text: str) -> str:
    """The row's prefix, if the row is a rollout whose response `text` continued that prefix."""
    return problem_and_prefix(row)[1] if "prefix" in row.extra and row.extra.get("response") == text else ""


class Tokenizer(BaseTokenizer):
    """A checkpoint's tokenizer, with its prompt and any action tokens. `add_actions` adds missing ones."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        config: dict[str, Any],
        stop_ids: Sequence[int] = (),
        add_actions: bool = False,
    ) -> None:
        actions = [action for action in ACTIONS if add_actions or backend.token_to_id(action) is not None]
        super().__init__(backend, config, stop_ids, actions)
        self.actions = {action: i for action in actions if (i := backend.token_to_id(action)) is not None}
        self.prompt = config.get(MARKER) or self.with_start(PAPER_PROMPT)
        self.wants_box = True  # false for a task with a verifier whose prompt asks for no box

    def encode_whole(self, response: Response) -> list[int]:
        """A response from its first step on, with the prefix of its restart state if it has one."""
        row = response.problem
        prefix = self.encode_response(prefix_of(row, response.text), row.extra.get("prefix_ids"))
        return prefix + self.encode_response(response.text, response.ids)

    def split_ids(self, ids: Sequence[int]) -> list[list[int]]:
        """A response's steps as ids, each opening with its action token."""
        steps: list[list[int]] = []
        for token in ids:
            if not steps or token in self.actions.values():
                steps.append([])
            steps[-1].append(token)
        return steps


def load_tokenizer(name: str | Path, add_actions: bool = False) -> Tokenizer:
    """With `add_actions`, the action tokens that the checkpoint lacks are added."""
    return Tokenizer(*read_files(name, (CONTINUE, REFLECT, EXPLORE)), add_actions)


def stage_tokenizer(settings: Common, show: Sequence[Problem] = (), add_actions: bool = False) -> Tokenizer:
    """The tokenizer of --model, with the prompt that the settings choose. It is printed for `show[0]`."""
    runs = [settings.out, getattr(settings, "start_from", "")]  # a checkpoint there fixes the token ids
    tokenizer = Tokenizer(*read_files(settings.model, (CONTINUE, REFLECT, EXPLORE), runs), add_actions)
    prompts.choose(tokenizer, settings, named={"paper": PAPER_PROMPT})
    tokenizer.wants_box = not tokenizer.verifier or BOX in tokenizer.prompt
    if show:
        prompts.show(tokenizer, problem_text(show[0]), show[0].answer, settings)
    return tokenizer

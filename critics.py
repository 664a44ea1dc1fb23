"""The critic of synth.py: it says why work is right, or where it first goes wrong and what to try instead.

A critic is the verifier, a language model, our arithmetic rule, or the user's function. It sees the
reference (the right answer and solution). The policy will imitate its words, so they must not reveal that.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from agents import Agent, Request
from support.errors import UserError
from support.grading import after_thought
from support.plugins import load_function
from support.synthesis import arithmetic, instructions, leaks


@dataclass(frozen=True)
class Case:
    problem: str
    answer: str
    solution: str  # the reference; empty if the data has none
    earlier: tuple[str, ...]  # steps that were reviewed before, with their reviews
    steps: tuple[str, ...]  # the steps to review
    sound: bool  # true if they led to the right answer: verify them. If false, find the first mistake
    row: dict[str, Any] = field(default_factory=dict, compare=False)  # as the data file has it
    reason: str = ""  # what the verifier said of the steps, if anything


@dataclass(frozen=True)
class Review:
    remark: str  # the reflect step: why the work is sound, or what went wrong
    hint: str = ""  # the explore step, in a diagnosis
    bad_step: int = 0  # the first wrong one of `Case.steps`, from 1, in a diagnosis


Verdict = Review | str  # a review, or the reason why there is none
Critic = Callable[[Sequence[Case], Sequence[Sequence[int]]], list[Verdict]]  # (cases, their seeds)

UNPARSABLE, LEAK = "critic reply unparsable", "critic gave away the reference"
SILENT, CUT = "critic had nothing to say", "critic cut off or refused"


class _Reason(str):
    reply: str  # what the critic said, which synth.py saves beside the reason


def _with_reply(verdict: Verdict, reply: str) -> Verdict:
    if isinstance(verdict, str):
        verdict = _Reason(verdict)
        verdict.reply = reply
    return verdict


# The verifier as the critic

RETRY = "Try again."


def by_verifier(cases: Sequence[Case], seeds: Sequence[Sequence[int]]) -> list[Verdict]:
    """The verifier's reason is the reflection. Without one, the reflection is the bare verdict."""
    return [Review(c.reason.strip() or ("Yes." if c.sound else "No."), RETRY, len(c.steps)) for c in cases]


# A language model as the critic

_DEFAULT = instructions.DEFAULT["critic"]  # the texts are in recipes/synthesis/instructions.toml


def critic_prompt(case: Case, texts: dict[str, str] = _DEFAULT) -> str:
    notes = f"{case.solution}\nFinal answer: {case.answer}".strip() if case.answer else case.solution
    work = "\n\n".join(f"Step {number}: {step}" for number, step in enumerate(case.steps, 1))
    keys = ["role", *(["earlier"] if case.earlier else []), "verify" if case.sound else "diagnose"]
    text = "\n\n".join(texts[key].strip("\n") for key in keys)
    values = {"problem": case.problem, "notes": notes, "earlier": "\n\n".join(case.earlier), "work": work}
    return instructions.fill(text, count=len(case.steps), **values)


def gives_away(review: Review, case: Case) -> bool:
    """Does the review mention the reference, or state an answer that the work has not yet reached?"""
    seen = " ".join([case.problem, *case.earlier, *case.steps[: review.bad_step or None]])
    return leaks.reveals(f"{review.remark} {review.hint}", seen, case.answer, diagnosis=not case.sound)


def parse_reply(reply: str, case: Case) -> Verdict:
    reply = after_thought(reply)  # a reasoning model's thoughts are not its reply
    labelled = re.findall(r"^[ \t*#>-]*(check|step|error|hint)[ \t*]*:[\s*]*(\S.*)$", reply, re.I | re.M)
    lines = {label.lower(): text.strip().removesuffix("**") for label, text in labelled}
    number = re.fullmatch(r"(?:step\s*)?(\d{1,4})\W*", lines.get("step", ""), re.IGNORECASE)
    bad_step = int(number[1]) if number else 0
    if case.sound and "check" in lines:
        review = Review(lines["check"])
    elif not case.sound and 1 <= bad_step <= len(case.steps) and {"error", "hint"} <= set(lines):
        review = Review(lines["error"], lines["hint"], bad_step)
    else:
        return UNPARSABLE
    if len(lines) != len(labelled) or "one sentence on" in review.remark + review.hint:
        return UNPARSABLE  # it gave a label twice, or repeated the instructions
    return LEAK if gives_away(review, case) else review


def by_model(agent: Agent, texts: dict[str, str] = _DEFAULT) -> Critic:
    def review(cases: Sequence[Case], seeds: Sequence[Sequence[int]]) -> list[Verdict]:
        asked = [Request(critic_prompt(case, texts), seed) for case, seed in zip(cases, seeds, strict=True)]
        return [
            CUT if reply is None else _with_reply(parse_reply(reply, case), reply)
            for (reply,), case in zip(agent(asked, 1), cases, strict=True)
        ]

    return review


# A rule as the critic


def rule_critic(case: Case) -> Review | None:
    """Compare the work's equations, such as 6*7=42, with the reference's. This suits word problems.

    The bad step is the first with a false equation, or with a result that the reference never reaches.
    If there is none, it is the last step. The hint is the reference's next equation, without its result.
    """
    if case.sound:
        sums = [found for step in case.steps for found in arithmetic.equations(step)]
        if not sums or not all(found.holds for found in sums):
            return None
        return Review(f"{sums[-1].left} does make {sums[-1].right}.")

    reference = [found for found in arithmetic.equations(case.solution) if found.holds]
    reached = {found.value for step in case.earlier for found in arithmetic.equations(step) if found.holds}
    wanted = arithmetic.results(case.solution)
    numbered = [(n, found) for n, step in enumerate(case.steps, 1) for found in arithmetic.equations(step)]
    for number, found in numbered:
        if not found.holds:
            bad_step, remark = number, f"{found.left} is not {found.right}."
            break
        if reference and found.value not in wanted:
            bad_step, remark = number, f"{found.left} is not what the problem calls for."
            break
        reached.add(found.value)
    else:
        if not reference:
            return None
        bad_step, remark = len(case.steps), "That answer does not follow from the problem."
    if not reference:
        return Review(remark, "Work through that step again.", bad_step)
    following = next((found for found in reference if found.value not in reached), reference[-1])
    return Review(remark, f"Work out {following.left}.", bad_step)


def by_rule(cases: Sequence[Case], seeds: Sequence[Sequence[int]]) -> list[Verdict]:
    def check(review: Review | None, case: Case) -> Verdict:
        if review and gives_away(review, case):
            return _with_reply(LEAK, repr(review))
        return review or SILENT

    return [check(rule_critic(case), case) for case in cases]


BUILT_IN: dict[str, Critic] = {"verifier": by_verifier, "rule": by_rule}


def by_function(spec: str) -> Critic:
    """The user's `(Case) -> Review | None`. Its words are not checked for revealing the reference."""
    function = load_function(spec, "--critic")

    def review(case: Case) -> Verdict:
        result = function(case)
        if result is None:
            return SILENT
        if not isinstance(result, Review):
            raise UserError(
                f"--critic {spec} must return a critics.Review or None, not {type(result).__name__}"
            )
        complete = result.remark and (case.sound or (result.hint and 1 <= result.bad_step <= len(case.steps)))
        return result if complete else _with_reply(UNPARSABLE, repr(result))

    return lambda cases, seeds: [review(case) for case in cases]

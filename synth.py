"""Multi-agent synthesis of demonstrations: a generator solves, a critic reflects, a ranker picks.

    python synth.py --model Qwen/Qwen2.5-Math-7B-Instruct --critic http://localhost:8000/v1 \\
        --ranker Skywork/Skywork-Reward-Llama-3.1-8B-v0.2 --data problems.jsonl --out demonstrations.jsonl

The generator solves a problem many times. The critic reviews some solutions, and the generator continues
from each review. A solution with its reviews is a trajectory, and those that end right are of five types:

    I       a right solution, unchanged
    II-I    the first steps of a right solution, a reflection that verifies them, and the remaining steps
    II-II   the same, but the remaining steps went wrong and were corrected
    III-I   a wrong solution up to its first bad step, a reflection, a hint, and a corrected ending
    III-II  the same, but it had to be corrected more than once

The ranker picks one of each type for a problem. Without a ranker, one is drawn at random.
"""

import copy
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

import agents
import coat
import critics
import sample
from agents import Agent, Ranker, Request
from coat import CONTINUE, EXPLORE, REFLECT, Step
from critics import Case, Critic
from support import cli
from support.data.problems import REPLACED, Problem, read_problems
from support.data.responses import Check, checker
from support.errors import UserError
from support.grading import last_box
from support.metrics import say, table
from support.models import prompts
from support.outputs import atomic, runs
from support.settings import FREE, Count, Input, NonNegative, Positive, Share, Whole, require
from support.synthesis import client, instructions
from support.training import ranks

TYPES = ("I", "II-I", "II-II", "III-I", "III-II")
_AFTER_ANOTHER_ROUND = {"II-I": "II-II", "II-II": "II-II", "III-I": "III-II", "III-II": "III-II"}
OPENINGS = {
    "sound": ("Let me check that.", "A quick check.", "Does that hold?", "Before I go on, a check."),
    "wrong": ("Wait.", "Hold on.", "That cannot be right.", "I see a mistake."),
    "hint": ("Another way.", "New plan.", "Let me start that again.", "Here is a better idea."),
}
BOXED = {"form": "in \\boxed{}", "shown": "\\boxed{47}"}
AS_ASKED = {"form": "in the form that the problem asks for", "shown": "47"}
BOLD_LABEL = re.compile(r"^([-#* \t]*?)(\*\*?|__)(Step[ \t]*\d*(?:[:.].*?)?)\2", re.MULTILINE)
STEP_LABEL = re.compile(r"^[-#* \t]*Step[ \t]*\d*(?:[ \t]*[:.]|$)[ \t]*", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class Settings(sample.Sampling):
    model: Input = ""  # the generator: a checkpoint, or the URL of an OpenAI-compatible server
    critic: Input = "rule"  # a checkpoint, a URL, module:name, or rule (which checks the arithmetic)
    ranker: Input = ""  # a scalar-head checkpoint; without one, a trajectory is drawn at random
    instructions: Input = ""  # a TOML file that replaces texts of recipes/synthesis/instructions.toml
    samples: Count = 100  # K: first solutions to each problem (paper)
    drafts: Count = 4  # right solutions, and as many wrong ones, that the critic reviews (paper)
    repairs: Count = 2  # m: the most rounds of review and continuation that a draft gets (paper)
    temperature: NonNegative = 0.3  # the generator's (paper)
    max_new_tokens: Count = 2048  # the generator's (paper)
    critic_temperature: NonNegative = 0.2  # (paper)
    critic_max_new_tokens: Count = 256  # (paper)
    continuation: Literal["prompt", "prefill"] = "prompt"  # ask for the rest, or prefill the work so far
    stock_phrases: bool = True  # open reflect and explore steps with a varying phrase (paper)
    verify_repairs: Share = 0.0  # share of repaired trajectories whose answer is then verified (ours)
    in_turn: Annotated[bool, FREE] = False  # keep one checkpoint in memory at a time, and reload as needed
    critic_slots: Annotated[Whole, FREE] = 0  # --slots for a critic that is a checkpoint; 0 means the same
    model_name: str = ""  # the generator's name on its server, if that serves several
    critic_name: str = ""  # the critic's name on its server, if that serves several
    api_key_env: Annotated[str, FREE] = "OPENAI_API_KEY"  # the variable that holds the servers' key
    concurrency: Annotated[Count, FREE] = 32  # requests in flight from each rank
    timeout: Annotated[Positive, FREE] = 600.0  # seconds for one request, from start to end
    retries: Annotated[Whole, FREE] = 5  # of a request that met a temporary failure
    save_every: Annotated[Count, FREE] = 64  # problems that each rank works on between saves


@dataclass
class Job:
    """One problem, with its random numbers and its results."""

    number: int
    problem: Problem
    rng: np.random.Generator
    attempts: int = 0  # the trajectories that were begun; each is either kept or dropped
    dropped: Counter[str] = field(default_factory=Counter)
    needs_box: bool = True  # false with a --verifier, which finds the answer itself
    keeps_thoughts: bool = False  # the prompt asks for <think> tags, so they hold the solution
    asks_for_box: bool = True  # the prompt asks for a boxed answer, or there is no --verifier
    rows: list[dict[str, Any]] = field(default_factory=list)  # the demonstrations that were kept
    replies: list[dict[str, Any]] = field(default_factory=list)  # the replies that were dropped

    def seed(self) -> list[int]:
        return [self.number, int(self.rng.integers(2**31))]

    def drop(self, reason: str, work: Sequence[Step], reply: str | None) -> None:
        """Count a failed trajectory, and keep the work that an agent was shown and its reply to it."""
        self.dropped[reason] += 1
        shown = {"problem": self.problem.problem, "work": as_text(work)}
        self.replies.append({"reason": reason, **shown, "reply": reply})


@dataclass
class Draft:
    """A trajectory that is still being written."""

    job: Job
    type: str
    settled: list[Step]  # the steps up to and including the latest review
    fresh: list[Step]  # what the generator has written since
    right: bool  # whether that ends in the right answer
    rounds: int = 0  # how often it has been reviewed and continued

    def steps(self) -> list[Step]:
        return self.settled + self.fresh

    def group(self) -> tuple[int, int, int]:
        """Of the drafts with the same problem, type and number of rounds, only one is kept."""
        return self.job.number, TYPES.index(self.type), self.rounds


@dataclass
class Team:
    generator: Agent
    critic: Critic
    ranker: Ranker | None
    check: Check
    texts: instructions.Texts = field(default_factory=instructions.DEFAULT.copy)


def as_text(steps: Sequence[Step]) -> str:
    """A trajectory as the agents read it, with no action tokens."""
    return "\n\n".join(step.text for step in steps)


def to_draft(job: Job, kind: str, settled: list[Step], reply: str | None, check: Check) -> list[Draft]:
    """The generator's reply as a list of one draft, or an empty list if it has no final answer."""
    text = (reply or "").replace("Remaining steps:", "")
    if not job.keeps_thoughts:
        text = text.rpartition("</think>")[2]  # a reasoning model's thoughts are not its solution
    unlabelled = (STEP_LABEL.sub("", BOLD_LABEL.sub(r"\1\3", step.text)) for step in coat.plain_steps(text))
    fresh = [Step(CONTINUE, words.strip()) for words in unlabelled if words.strip()]
    if not fresh or (job.needs_box and last_box(as_text(fresh)) is None):
        reason = "generator cut off or refused" if reply is None else "generator gave no final answer"
        job.drop(reason, settled, reply)
        return []
    return [Draft(job, kind, settled, fresh, check(as_text(fresh), job.problem) == 1)]


def first_drafts(jobs: Sequence[Job], team: Team, settings: Settings) -> list[Draft]:
    """Sample K ordinary solutions to each problem, and draw a few right and a few wrong ones."""
    requests = [Request(job.problem.problem, job.seed(), is_problem=True) for job in jobs]
    drawn = []
    for job, replies in zip(jobs, team.generator(requests, settings.samples), strict=True):
        drafts = [draft for reply in replies for draft in to_draft(job, "I", [], reply, team.check)]
        # Samples are independent, so the first few are a random draw.
        right = [draft for draft in drafts if draft.right][: settings.drafts]
        wrong = [draft for draft in drafts if not draft.right][: settings.drafts]
        drawn += right + wrong
        job.attempts = len(replies) + len(right)  # each right draft also starts a type II trajectory
        job.dropped += Counter({"not drawn for review": len(drafts) - len(right) - len(wrong)})
    return drawn


def review(drafts: Sequence[Draft], team: Team, settings: Settings) -> list[Draft]:
    """Verify each right draft's fresh steps. Cut a wrong draft after its first bad step, and add a hint."""
    cases = [
        Case(
            d.job.problem.problem,
            d.job.problem.answer,
            d.job.problem.solution,
            earlier=tuple(step.text for step in d.settled),
            steps=tuple(step.text for step in d.fresh),
            sound=d.right,
            row=copy.deepcopy(d.job.problem.fields or d.job.problem.row()),  # the critic may change it
        )
        for d in drafts
    ]

    def step(action: str, opening: str, sentence: str, job: Job) -> Step:
        phrase = job.rng.choice(OPENINGS[opening]) if settings.stock_phrases else ""
        return Step(action, f"{phrase} {coat.ACTION_PATTERN.sub(' ', sentence)}".strip())

    reviewed, verdicts = [], team.critic(cases, [draft.job.seed() for draft in drafts])
    for draft, verdict in zip(drafts, verdicts, strict=True):
        if isinstance(verdict, str):
            draft.job.drop(verdict, draft.steps(), getattr(verdict, "reply", None))
            continue
        if draft.right:
            added = [*draft.fresh, step(REFLECT, "sound", verdict.remark, draft.job)]
        else:
            added = draft.fresh[: verdict.bad_step]
            added.append(step(REFLECT, "wrong", verdict.remark, draft.job))
            added.append(step(EXPLORE, "hint", verdict.hint, draft.job))
        reviewed.append(replace(draft, settled=draft.settled + added, fresh=[]))
    return reviewed


def finish(drafts: Sequence[Draft], team: Team, settings: Settings) -> list[Draft]:
    """Let the generator, which never sees the reference, write the rest of each reviewed draft."""

    def request(draft: Draft) -> Request:
        problem, work = draft.job.problem.problem, as_text(draft.settled)
        if settings.continuation == "prefill":
            return Request(problem, draft.job.seed(), is_problem=True, opening=work + "\n\n")
        wording = team.texts["after_verifying" if draft.right else "after_an_error"]
        ending = BOXED if draft.job.asks_for_box else AS_ASKED
        values = {"problem": problem, "work": work} | wording | ending
        return Request(instructions.fill(team.texts["generator"]["carry_on"], **values), draft.job.seed())

    replies = team.generator([request(draft) for draft in drafts], 1)
    return [
        replace(new, rounds=d.rounds + 1)
        for d, (reply,) in zip(drafts, replies, strict=True)
        for new in to_draft(d.job, d.type, d.settled, reply, team.check)
    ]


def cut_midway(draft: Draft) -> Draft:
    """Cut a right solution after a random step before its last. A one-step solution stays whole."""
    keep = 1 + draft.job.rng.integers(max(1, len(draft.fresh) - 1))
    return replace(draft, type="II-I", fresh=draft.fresh[:keep])


def best_of_each_type(drafts: Sequence[Draft], ranker: Ranker | None) -> list[Draft]:
    if ranker:
        scores = ranker([(draft.job.problem.problem, as_text(draft.steps())) for draft in drafts])
    else:
        scores = [draft.job.rng.random() for draft in drafts]
    best: dict[tuple[int, int, int], Draft] = {}
    for _, draft in sorted(zip(scores, drafts, strict=True), key=lambda pair: -pair[0]):
        if best.setdefault(draft.group(), draft) is not draft:
            draft.job.dropped["another of its type was kept"] += 1
    return [best[key] for key in sorted(best)]


def verify_repairs(drafts: Sequence[Draft], team: Team, settings: Settings) -> list[Draft]:
    """Not in the paper: verify a corrected answer too, which teaches a small model to check every attempt."""
    repaired = [draft for draft in drafts if draft.type not in ("I", "II-I")]
    chosen = [draft for draft in repaired if draft.job.rng.random() < settings.verify_repairs]
    # A draft whose verification fails is kept as it was. Its job is copied so that no drop is counted.
    chosen = [replace(d, job=replace(d.job, dropped=Counter(), replies=[])) for d in chosen]
    checked = finish(review(chosen, team, settings), team, settings)
    verified = {replace(d, rounds=d.rounds - 1).group(): d for d in checked if d.right}
    return [verified.get(draft.group(), draft) for draft in drafts]


def synthesise(jobs: Sequence[Job], team: Team, settings: Settings) -> list[Draft]:
    """In each round the critic reviews and the generator continues. Wrong drafts get another round."""
    first = first_drafts(jobs, team, settings)
    survivors = [draft for draft in first if draft.right]
    pending = [cut_midway(d) if d.right else replace(d, type="III-I") for d in first]
    for _ in range(settings.repairs):
        finished = finish(review(pending, team, settings), team, settings)
        survivors += [draft for draft in finished if draft.right]
        pending = [replace(d, type=_AFTER_ANOTHER_ROUND[d.type]) for d in finished if not d.right]
    rounds = {1: "one round", 2: "two rounds"}.get(settings.repairs, f"{settings.repairs} rounds")
    for draft in pending:
        draft.job.drop(f"still wrong after {rounds}", draft.settled, as_text(draft.fresh))
    return verify_repairs(best_of_each_type(survivors, team.ranker), team, settings)


def demonstration(draft: Draft) -> dict[str, Any]:
    row = draft.job.problem.row()
    if "type" in row:  # the user's own `type` column, such as MATH's subject, moves to replaced_fields
        row[REPLACED] = json.dumps(json.loads(row.get(REPLACED, "{}")) | {"type": row["type"]})
    return row | {"response": coat.join_steps(draft.steps()), "type": draft.type}


def critic_is_function(settings: Settings) -> bool:
    return bool(re.fullmatch(r"[\w.]+:\w+", settings.critic))


def assemble_team(settings: Settings, texts: instructions.Texts = instructions.DEFAULT) -> Team:
    def agent(name: str, served_as: str, sampling: Settings, instructed: bool) -> Agent:
        if not client.is_url(name):
            return agents.local_agent(name, sampling, instructed, settings.in_turn)
        server = client.Server(
            name, served_as, settings.api_key_env, settings.concurrency, settings.timeout, settings.retries
        )
        return agents.served_agent(server, sampling)

    check = checker(settings.verifier)
    critic: Critic = critics.by_rule
    if critic_is_function(settings):
        critic = critics.by_function(settings.critic)
    elif settings.critic != "rule":
        sampling = replace(
            settings,
            temperature=settings.critic_temperature,
            max_new_tokens=settings.critic_max_new_tokens,
            slots=settings.critic_slots or settings.slots,
        )
        reviewer = agent(settings.critic, settings.critic_name, sampling, instructed=True)
        critic = critics.by_model(reviewer, texts["critic"])
    generator = agent(settings.model, settings.model_name, settings, settings.continuation == "prompt")
    ranker = agents.local_ranker(settings.ranker, settings, settings.in_turn) if settings.ranker else None
    return Team(generator, critic, ranker, check, texts)


def report(outcomes: Sequence[dict[str, Any]], path: Path) -> None:
    """Print how many trajectories were kept and dropped, and write those counts to `path`."""
    kept = Counter(row["type"] for outcome in outcomes for row in outcome["rows"])
    having = Counter(kind for outcome in outcomes for kind in {row["type"] for row in outcome["rows"]})
    dropped: Counter[str] = sum((Counter(outcome["dropped"]) for outcome in outcomes), Counter())
    summary = {"problems": len(outcomes), "attempts": sum(outcome["attempts"] for outcome in outcomes)}
    counts = {"kept": {kind: kept[kind] for kind in TYPES}, "dropped": dropped}
    ranks.on_first(lambda: atomic.write_json(path, summary | counts))
    shares = {kind: f"{having[kind] / len(outcomes):.0%}" for kind in TYPES}
    say(table([{"type": kind, "kept": str(kept[kind]), "of problems": shares[kind]} for kind in TYPES]))
    for reason, count in dropped.most_common():
        say(f"dropped {count}: {reason}")
    if not kept:
        raise UserError(f"no trajectory ended right: {path} says why; other settings need another --out")
    if (reflecting := kept.total() - kept["I"]) < kept.total() / 4:
        say(f"warning: only {reflecting} of {kept.total()} demonstrations hold a reflection to learn from")


def run(settings: Settings) -> None:
    require(settings, "model", "data", "out", "critic")
    if client.is_url(settings.model) and settings.continuation == "prefill":
        raise UserError("--continuation prefill needs a checkpoint as --model, not a server")
    for name in filter(client.is_url, (settings.model, settings.critic)):
        client.check_url(name)  # before the settings are stored
    prompts.check_flags(settings)
    texts = instructions.read(settings.instructions)
    ranks.start(settings)
    runs.check(settings, "synth")
    problems = [replace(p, problem=coat.problem_text(p)) for p in read_problems(settings.data, settings)]
    unsolved = [problem for problem in problems if not problem.solution]
    if unsolved and not critic_is_function(settings):
        say(
            f"warning: {len(unsolved)} of {len(problems)} problems have no worked solution (first at "
            f"{unsolved[0].where}), so the critic must find their mistakes without a reference"
        )

    def new_job(number: int, problem: Problem, prompt: str) -> Job:
        job = Job(number, problem, np.random.default_rng([settings.seed, number]))
        job.keeps_thoughts = "<think>" in settings.template + settings.system + problem.problem
        job.needs_box = not settings.verifier
        job.asks_for_box = job.needs_box or coat.BOX in prompt + problem.problem
        return job

    def make(log: Path) -> list[dict[str, Any]]:
        team = assemble_team(settings, texts)
        tokenizer = None if client.is_url(settings.model) else coat.stage_tokenizer(settings, show=problems)
        prompt = tokenizer.prompt if tokenizer else settings.system + agents.served_template(settings)

        def work(numbered: Sequence[tuple[int, Problem]]) -> list[dict[str, Any]]:
            jobs = [new_job(number, problem, prompt) for number, problem in numbered]
            for draft in synthesise(jobs, team, settings):
                draft.job.rows.append(demonstration(draft))
            saved = ("rows", "attempts", "dropped", "replies")
            return [{key: getattr(job, key) for key in saved} for job in jobs]

        chunk = settings.save_every * ranks.count()
        outcomes = runs.in_chunks(work, list(enumerate(problems)), chunk, log, "problems")
        replies = [reply for each in outcomes for reply in each.get("replies", ())]  # old logs have none
        path = atomic.beside(Path(settings.out), ".dropped.jsonl")
        ranks.on_first(lambda: atomic.write_jsonl(path, replies))
        say(f"wrote {len(replies)} dropped replies, with their reasons, to {path}")
        report(outcomes, atomic.beside(Path(settings.out), ".yield.json"))
        return [row for outcome in outcomes for row in outcome["rows"]]

    runs.make_file(settings, "synth", make)


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(run, Settings, "synth", argv)


if __name__ == "__main__":
    main()

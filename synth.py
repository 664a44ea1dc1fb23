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

The ranker picks one of each type for a problem. That is the paper's way, `synthesise`. With a --verifier
the default is `chain_samples`, in which the verifier is the critic and each retry is a fresh sample.
"""

import copy
import functools
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np

import agents
import coat
import critics
import sample
from agents import Agent, Ranker, Request
from coat import CONTINUE, EXPLORE, REFLECT, Step
from critics import Case, Critic
from support import cli
from support.data.columns import REPLACED
from support.data.fields import Row, own_verifier
from support.data.problems import Problem, read_problems
from support.data.responses import Judge, reviewer
from support.errors import UserError
from support.grading import after_thought, last_box
from support.metrics import say
from support.models import prompts
from support.outputs import atomic, runs
from support.settings import FREE, Count, Input, NonNegative, Positive, Share, Was, Whole, require
from support.synthesis import client, instructions, steps, tally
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
Continuation = Literal["auto", "prompt", "prefill", "fresh"]


@dataclass(frozen=True, kw_only=True)
class Settings(sample.Sampling):
    model: Input = ""  # the generator: a checkpoint, or the URL of an OpenAI-compatible server
    critic: Annotated[Input, Was("rule")] = ""  # a checkpoint, a URL, module:name, verifier or rule
    ranker: Input = ""  # a scalar-head checkpoint; without one, a trajectory is drawn at random
    instructions: Input = ""  # a TOML file that replaces texts of recipes/synthesis/instructions.toml
    samples: Count = 100  # K: first solutions to each problem (paper)
    drafts: Count = 4  # right solutions, and as many wrong ones, to review (paper); if fresh, chains to make
    repairs: Annotated[Whole, Was(2)] = 0  # m: the most rounds of review; 0 means 2 (paper), or 7 if fresh
    temperature: NonNegative = 0.3  # the generator's (paper)
    max_new_tokens: Count = 2048  # the generator's (paper)
    critic_temperature: NonNegative = 0.2  # (paper)
    critic_max_new_tokens: Count = 256  # (paper)
    continuation: Annotated[Continuation, Was("prompt")] = "auto"  # how to retry: prompt, prefill or fresh
    order: Literal["sampled", "commonest"] = "sampled"  # of a chain's attempts: sampled, or commonest first
    reasons: bool = True  # false gives the verifier's bare verdicts in place of its reasons
    stock_phrases: Annotated[bool | None, Was(True)] = None  # open a review with a varying phrase (paper)
    verify_repairs: Share = 0.0  # share of repaired trajectories whose answer is then verified (ours)
    in_turn: Annotated[bool, FREE] = False  # keep one checkpoint in memory at a time, and reload as needed
    critic_slots: Annotated[Whole, FREE] = 0  # --slots for a critic that is a checkpoint; 0 means the same
    model_name: str = ""  # the generator's name on its server, if that serves several
    critic_name: str = ""  # the critic's name on its server, if that serves several
    api_key_env: Annotated[str, FREE] = ""  # the variable that holds the server's key, or none
    critic_api_key_env: Annotated[str, FREE] = ""  # the same for a critic that is on a second server
    concurrency: Annotated[Count, FREE] = 32  # requests in flight from each rank
    timeout: Annotated[Positive, FREE] = 600.0  # seconds for which a server may be silent
    retries: Annotated[Whole, FREE] = 5  # of a request that met a temporary failure
    save_every: Annotated[Count, FREE] = 64  # problems that each rank works on between saves

    def __post_init__(self) -> None:
        super().__post_init__()
        choose = functools.partial(object.__setattr__, self)
        choose("critic", self.critic or ("verifier" if own_verifier(self.verifier) else "rule"))
        if self.continuation == "auto":
            choose("continuation", "fresh" if self.critic == "verifier" else "prompt")
        choose("repairs", self.repairs or (7 if self.fresh else 2))
        if self.stock_phrases is None:  # "Wait." would give the verdict before the reason for it
            choose("stock_phrases", self.critic != "verifier")
        if self.fresh and (self.ranker or self.verify_repairs):
            raise UserError("--ranker and --verify-repairs do not apply to --continuation fresh")
        if (self.order != "sampled" and not self.fresh) or (not self.reasons and self.critic != "verifier"):
            raise UserError("--order needs --continuation fresh, and --no-reasons needs --critic verifier")
        self.key_variables()  # a secret must be refused before the settings are stored

    def key_variables(self) -> list[str]:
        return client.key_variables([self.model, self.critic], [self.api_key_env, self.critic_api_key_env])

    @property
    def fresh(self) -> bool:
        return self.continuation == "fresh"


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
    samples: tuple[int, int] = (0, 0)  # how many first solutions were right, and how many wrong
    rows: list[Row] = field(default_factory=list)  # the demonstrations that were kept
    replies: list[Row] = field(default_factory=list)  # the replies that were dropped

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
    latest: list[Step]  # what the generator has written since
    right: bool  # whether that ends in the right answer
    reason: str = ""  # why, in the verifier's words
    rounds: int = 0  # how often it has been reviewed and continued

    def steps(self) -> list[Step]:
        return self.settled + self.latest

    def group(self) -> tuple[int, int, int]:
        """Of the drafts with the same problem, type and number of rounds, only one is kept."""
        return self.job.number, TYPES.index(self.type), self.rounds


@dataclass
class Team:
    generator: Agent
    critic: Critic
    ranker: Ranker | None
    judge: Judge
    split: Callable[[str], list[str]]  # a solution into its steps
    texts: instructions.Texts


def as_text(steps: Sequence[Step]) -> str:
    """A trajectory as the agents read it, with no action tokens."""
    return "\n\n".join(step.text for step in steps)


def to_draft(job: Job, kind: str, settled: list[Step], reply: str | None, team: Team) -> list[Draft]:
    """The generator's reply as a list of one draft, or an empty list if it has no final answer."""
    text = coat.ACTION_PATTERN.sub("\n\n", reply or "")
    if not job.keeps_thoughts:
        text = after_thought(text)  # a reasoning model's thoughts are not its solution
    latest = [Step(CONTINUE, words) for words in team.split(text) if words]
    if not latest or (job.needs_box and last_box(as_text(latest)) is None):
        reason = "generator cut off or refused" if reply is None else "generator gave no final answer"
        job.drop(reason, settled, reply)
        return []
    score, reason = team.judge(as_text(latest), job.problem)
    return [Draft(job, kind, settled, latest, score == 1, reason)]


def solve(jobs: Sequence[Job], team: Team, settings: Settings) -> list[list[Draft]]:
    """K ordinary solutions to each problem, less those with no final answer."""
    requests = [Request(job.problem.problem, job.seed(), is_problem=True) for job in jobs]
    solutions = []
    for job, replies in zip(jobs, team.generator(requests, settings.samples), strict=True):
        solutions.append(drafts := [d for reply in replies for d in to_draft(job, "I", [], reply, team)])
        job.samples = (sum(d.right for d in drafts), sum(not d.right for d in drafts))
    return solutions


def review(drafts: Sequence[Draft], team: Team, settings: Settings) -> list[Draft]:
    """Verify each right draft's latest steps. Cut a wrong draft after its first bad step, and add a hint."""
    cases = [
        Case(
            d.job.problem.problem,
            d.job.problem.answer,
            d.job.problem.solution,
            earlier=tuple(step.text for step in d.settled),
            steps=tuple(step.text for step in d.latest),
            sound=d.right,
            row=copy.deepcopy(d.job.problem.fields or d.job.problem.row()),  # the critic may change it
            reason=d.reason if settings.reasons else "",
        )
        for d in drafts
    ]

    def step(action: str, opening: str, sentence: str, job: Job) -> Step:
        phrase = job.rng.choice(OPENINGS[opening]) if settings.stock_phrases else ""
        return Step(action, f"{phrase} {agents.defused(sentence)}".strip())

    reviewed, verdicts = [], team.critic(cases, [draft.job.seed() for draft in drafts])
    for draft, verdict in zip(drafts, verdicts, strict=True):
        if isinstance(verdict, str):
            draft.job.drop(verdict, draft.steps(), getattr(verdict, "reply", None))
            continue
        if draft.right:
            added = [*draft.latest, step(REFLECT, "sound", verdict.remark, draft.job)]
        else:
            added = draft.latest[: verdict.bad_step]
            added.append(step(REFLECT, "wrong", verdict.remark, draft.job))
            hint = critics.RETRY if settings.fresh else verdict.hint  # a fresh sample follows no hint
            added.append(step(EXPLORE, "hint", hint, draft.job))
        reviewed.append(replace(draft, settled=draft.settled + added, latest=[]))
    return reviewed


# The paper's synthesis: the generator continues from each review


def first_drafts(jobs: Sequence[Job], team: Team, settings: Settings) -> list[Draft]:
    """Draw a few right and a few wrong solutions to each problem."""
    drawn = []
    for job, drafts in zip(jobs, solve(jobs, team, settings), strict=True):
        # Samples are independent, so the first few are a random draw.
        right = [draft for draft in drafts if draft.right][: settings.drafts]
        wrong = [draft for draft in drafts if not draft.right][: settings.drafts]
        drawn += right + wrong
        job.attempts = settings.samples + len(right)  # each right draft also starts a type II trajectory
        job.dropped += Counter({"not drawn for review": len(drafts) - len(right) - len(wrong)})
    return drawn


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
        for new in to_draft(d.job, d.type, d.settled, reply, team)
    ]


def cut_midway(draft: Draft, settings: Settings) -> Draft:
    """Cut a right solution after a random step before its last. A verifier judges only whole ones."""
    keep = 1 + draft.job.rng.integers(max(1, len(draft.latest) - 1))
    return replace(draft, type="II-I", latest=draft.latest[: None if settings.critic == "verifier" else keep])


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
    pending = [cut_midway(d, settings) if d.right else replace(d, type="III-I") for d in first]
    for _ in range(settings.repairs):
        finished = finish(review(pending, team, settings), team, settings)
        survivors += [draft for draft in finished if draft.right]
        pending = [replace(d, type=_AFTER_ANOTHER_ROUND[d.type]) for d in finished if not d.right]
    rounds = {1: "one round", 2: "two rounds"}.get(settings.repairs, f"{settings.repairs} rounds")
    for draft in pending:
        draft.job.drop(f"still wrong after {rounds}", draft.settled, as_text(draft.latest))
    return verify_repairs(best_of_each_type(survivors, team.ranker), team, settings)


# Synthesis from independent samples, which needs no generator that can continue


def chains_of(drafts: Sequence[Draft], settings: Settings) -> list[list[Draft]]:
    """Shuffle one problem's samples, drop the repeats, and keep them up to the first right one."""
    counts, chains = Counter(as_text(draft.latest) for draft in drafts), []
    for _ in range(settings.drafts if drafts else 0):
        shuffled = [drafts[index] for index in drafts[0].job.rng.permutation(len(drafts))]
        if settings.order == "commonest":
            shuffled.sort(key=lambda draft: -counts[as_text(draft.latest)])
        distinct = list({as_text(draft.latest): draft for draft in shuffled}.values())[: 1 + settings.repairs]
        chains.append(distinct[: next((n for n, d in enumerate(distinct, 1) if d.right), None)])
    return chains


def joined(chain: Sequence[Draft], team: Team) -> Draft:
    """Reviewed attempts as one trajectory, which ends by giving the answer again: its last step, or all.

    From a restart state, the policy is graded only on what follows <|reflect|>, so that must hold the answer.
    """
    last, work = chain[-1], [step for draft in chain for step in draft.settled]
    attempt, kind = last.settled[0].text, ("II-I", "III-I", "III-II")[min(len(chain) - 1, 2)]
    for answer in (steps.split_solution(attempt)[-1], attempt):
        whole = [*work, Step(CONTINUE, answer)]
        if all(team.judge(coat.join_steps(part), last.job.problem)[0] == 1 for part in (whole, whole[-2:])):
            return replace(last, type=kind, settled=whole, latest=[])
    raise UserError(
        f"the verifier accepts an answer to {last.job.problem.where} alone, but not after a reflection: it "
        f"must grade the last answer in a text, such as this one: {coat.join_steps(whole)[-200:]!r}"
    )


def chain_samples(jobs: Sequence[Job], team: Team, settings: Settings) -> list[Draft]:
    """Each attempt is reviewed, and after a wrong one the next sample is the retry."""
    chains = [chain for drafts in solve(jobs, team, settings) for chain in chains_of(drafts, settings)]
    needed = {(d.job.number, as_text(d.latest)): d for chain in chains if chain[-1].right for d in chain}
    reviewed = {(d.job.number, d.settled[0].text): d for d in review([*needed.values()], team, settings)}
    kept = []
    for chain in chains:  # an attempt whose review was unusable is left out
        checked = [reviewed[key] for d in chain if (key := (d.job.number, as_text(d.latest))) in reviewed]
        if checked and checked[-1].right:
            kept.append(joined(checked, team))
        else:
            chain[0].job.dropped["the chain reached no verified answer"] += 1
    return kept


# The script


def demonstration(draft: Draft) -> Row:
    row = draft.job.problem.row()
    if "type" in row:  # the user's own `type` column, such as MATH's subject, moves to replaced_fields
        row[REPLACED] = json.dumps(json.loads(row.get(REPLACED, "{}")) | {"type": row["type"]})
    return row | {"response": coat.join_steps(draft.steps()), "type": draft.type}


def assemble_team(settings: Settings, texts: instructions.Texts = instructions.DEFAULT) -> Team:
    def agent(name: str, served_as: str, key: str, sampling: Settings, instructed: bool) -> Agent:
        if not client.is_url(name):
            return agents.local_agent(name, sampling, instructed, settings.in_turn)
        server = client.Server(name, served_as, key, settings.concurrency, settings.timeout, settings.retries)
        return agents.served_agent(server, sampling)

    judge, (generator_key, critic_key) = reviewer(settings.verifier), settings.key_variables()
    if settings.critic in critics.BUILT_IN:
        critic = critics.BUILT_IN[settings.critic]
    elif re.fullmatch(r"[\w.]+:\w+", settings.critic):
        critic = critics.by_function(settings.critic)
    else:
        sampling = replace(
            settings,
            temperature=settings.critic_temperature,
            max_new_tokens=settings.critic_max_new_tokens,
            slots=settings.critic_slots or settings.slots,
            stop=(),
        )
        speaker = agent(settings.critic, settings.critic_name, critic_key, sampling, instructed=True)
        critic = critics.by_model(speaker, texts["critic"])
    instructed = settings.continuation == "prompt"
    generator = agent(settings.model, settings.model_name, generator_key, settings, instructed)
    ranker = agents.local_ranker(settings.ranker, settings, settings.in_turn) if settings.ranker else None
    # A fresh attempt is one step, so that it stays exactly as the verifier read it.
    split = (lambda text: [text.strip()]) if settings.fresh else steps.unlabelled_steps
    return Team(generator, critic, ranker, judge, split, texts)


def conclude(outcomes: Sequence[tally.Outcome], side_files: list[Path], settings: Settings) -> list[Row]:
    """Say what was kept and dropped. Returns the demonstrations, unless they could teach no reflection."""
    dropped, counts = side_files
    replies = [reply for each in outcomes for reply in each.get("replies", ())]  # stored logs may have none
    ranks.on_first(lambda: atomic.write_jsonl(dropped, replies))
    say(f"wrote {len(replies)} dropped replies, with their reasons, to {dropped}")
    if settings.fresh:
        tally.thin_first_successes(outcomes, "II-I", settings.seed)
    kept = tally.report(outcomes, TYPES, counts)
    reflecting, retrying = kept.total() - kept["I"], kept.total() - kept["I"] - kept["II-I"]
    say(f"of {kept.total()} demonstrations, {reflecting} hold a reflection and {retrying} a retry")
    if settings.fresh:
        tally.require_mixed(outcomes)
    if not (retrying if settings.fresh else reflecting):
        what = "no trajectory with a review ended right, so there is no reflection to learn"
        raise UserError(f"{what}: {counts} says why; other settings need another --out")
    return [row for outcome in outcomes for row in outcome["rows"]]


def run(settings: Settings) -> None:
    require(settings, "model", "data", "out")
    if client.is_url(settings.model) and settings.continuation == "prefill":
        raise UserError("--continuation prefill needs a checkpoint as --model, not a server")
    if settings.fresh and (settings.samples < 2 or settings.temperature == 0):
        raise UserError("a fresh retry needs --samples 2 or more, and --temperature above 0")
    prompts.check_flags(settings)
    texts = instructions.read(settings.instructions)
    ranks.start(settings)
    runs.check(settings, "synth")
    side_files = runs.side_files(settings, ".dropped.jsonl", ".yield.json")
    problems = [replace(p, problem=coat.problem_text(p)) for p in read_problems(settings.data, settings)]

    def new_job(number: int, problem: Problem, prompt: str) -> Job:
        job = Job(number, problem, np.random.default_rng([settings.seed, number]))
        job.keeps_thoughts = "<think>" in settings.template + settings.system + problem.problem
        job.needs_box = not own_verifier(settings.verifier)
        job.asks_for_box = job.needs_box or coat.BOX in prompt + problem.problem
        return job

    def make(log: Path) -> list[Row]:
        team = assemble_team(settings, texts)
        tokenizer = None if client.is_url(settings.model) else coat.stage_tokenizer(settings, show=problems)
        prompt = tokenizer.prompt if tokenizer else settings.system + agents.served_template(settings)

        def work(numbered: Sequence[tuple[int, Problem]]) -> list[Row]:
            jobs = [new_job(number, problem, prompt) for number, problem in numbered]
            for draft in (chain_samples if settings.fresh else synthesise)(jobs, team, settings):
                draft.job.rows.append(demonstration(draft))
            for job in jobs if settings.fresh else ():
                job.attempts = len(job.rows) + job.dropped.total()
            saved = ("rows", "attempts", "samples", "dropped", "replies")
            return [{key: getattr(job, key) for key in saved} for job in jobs]

        chunk = settings.save_every * ranks.count()
        outcomes = runs.in_chunks(work, list(enumerate(problems)), chunk, log, "problems")
        return conclude(outcomes, side_files, settings)

    runs.make_file(settings, "synth", make)


def main(argv: Sequence[str] | None = None) -> None:
    cli.run(run, Settings, "synth", argv)


if __name__ == "__main__":
    main()

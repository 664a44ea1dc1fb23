"""One problem of a pipeline, followed from a generator's draft to the advantages of a rollout."""

from collections.abc import Sequence
from pathlib import Path

import coat
from experiments.pages.answers import card, grid, problem_html, rollout_html, steps_html
from experiments.pages.charts import escape
from experiments.workflow.folders import TAIL_BYTES, Row, is_current, read_log
from support.outputs.estimates import grouped

SEARCHED_ROWS = 20_000  # of each stage's file; at the paper's size they hold millions
TYPES = {
    "I": "A right solution, as it stands.",
    "II-I": "Part of a right solution is checked, then finished.",
    "II-II": "Like II-I, but the rest of the solution went wrong and was repaired.",
    "III-I": "A wrong solution is cut after its first bad step, and repaired.",
    "III-II": "Like III-I, but it needed more than one repair.",
}
ADVANTAGES = (
    "Under each token are its value (grey), which is the reward that was expected before it was sampled, and "
    "its advantage, which is how much better the outcome was, standardised over all of the step's rollouts. "
    "The update makes blue tokens more likely and orange ones less likely. So a right answer can become "
    "less likely, if its reward was lower than expected, or exceeded it by less than the others did. GRPO "
    "has no values: there, the expected reward is the mean reward of the rollouts from the same start."
)


def part(heading: str, note: str, cards: Sequence[str]) -> str:
    return f"<h3>{escape(heading)}</h3><p>{escape(note)}</p>{grid(cards, 'answers')}"


def synthesis_part(row: Row) -> str:
    steps = coat.split_steps(row["response"])
    first = [step.action for step in steps].index(coat.REFLECT)
    review = [step for step in steps[first : first + 2] if step.action != coat.CONTINUE]
    ending = "its first wrong step" if review[1:] else "the step that was checked"
    return part(
        "Synthesis makes a demonstration",
        "The critic's replies become the reflect and explore steps, and the generator finishes from there. "
        "Format tuning then teaches one model to write all of it.",
        [
            card("The generator's draft", steps_html(steps[:first]), f"Up to {ending}."),
            card("The critic's feedback", steps_html(review), "Only the critic sees the right answer."),
            card("The demonstration", steps_html(steps), f"Type {row['type']}. {TYPES.get(row['type'], '')}"),
        ],
    )


def dropped_end(state: Row, attempts: Sequence[Row]) -> str | None:
    """What was cut from an attempt to make this state. If several attempts fit, the least."""
    kept = state["prefix"].removesuffix(coat.REFLECT)
    ends = [
        row["response"].removeprefix(kept)
        for row in attempts
        if row["finished"]
        and row["correct"] == (state["reflect_status"] > 0)
        and row["response"].startswith(kept)
    ]
    return min((end for end in ends if not end or coat.ACTION_PATTERN.match(end)), key=len, default=None)


def restart_part(state: Row, dropped: str) -> str:
    *kept, forced = coat.split_steps(state["prefix"])
    ended, pool = ("right", "D+") if state["reflect_status"] > 0 else ("wrong", "D-")
    mark = "cut here" if dropped else "cut here, with no step dropped"
    attempt = f'{steps_html(kept)}<div class="cut">{mark}{steps_html(coat.split_steps(dropped))}</div>'
    restart = card("The restart state", steps_html([*kept, forced]), f"It joins {pool}.")
    return part(
        "An attempt is cut into a restart state",
        "The format-tuned model tries the problem. A few last steps, or none, are dropped from an attempt, "
        "and a reflection is forced in their place. States from right attempts form D+, and those from wrong "
        "ones D-. PPO starts from both, as well as from problems.",
        [card("The attempt", attempt, f"It ended {ended}."), restart],
    )


def rollout_part(row: Row) -> str:
    return part(
        "PPO rolls out, rewards and updates",
        "The rule's reward is 0 for a right answer and -1 for a wrong one. The outcome reward model (ORM) "
        "adds its score. The bonus rewards correcting a wrong attempt, and penalises making a right one "
        "wrong. " + ADVANTAGES,
        [rollout_html(f"The rollout, at step {row['step']}", row)],
    )


def one_problem(folder: Path) -> str:
    """Best is a problem that all stages logged, and repaired. If none is, the page says where it changes."""

    def read(stage: str, file: str, first: int | None = SEARCHED_ROWS, last_bytes: int = 0) -> list[Row]:
        return read_log(folder / stage / file, first, last_bytes) if is_current(folder, stage) else []

    reviewed = [row for row in read("synth", "demonstrations.jsonl") if coat.REFLECT in row["response"]]
    reviewed.sort(key=lambda row: (row["type"] != "III-I", len(row["response"])))
    taught = grouped((row["problem"], row) for row in reviewed)
    attempts = grouped((row["problem"], row) for row in read("sample", "responses.jsonl"))
    rollouts = read("ppo", "samples.jsonl", None, TAIL_BYTES)

    def dropped(start: Row) -> str | None:
        return dropped_end(start, attempts.get(start["problem"], [])) if start["prefix"] else None

    def merit(start: Row) -> tuple[int, ...]:
        found = (start["problem"] in taught) + (dropped(start) is not None)
        corrected = start["reflect_status"] < 0 and start.get("correct", True)
        repaired = any(row["type"] == "III-I" for row in taught.get(start["problem"], []))
        length = len(start["prefix"] + start.get("response", ""))
        return found, corrected, repaired, bool(dropped(start)), -length

    starts = rollouts or read("rae", "restarts.jsonl")
    start = max(starts, key=merit, default=None)
    parts: list[tuple[Row, str]] = []
    if reviewed:
        demonstration = taught.get(start["problem"] if start else "", reviewed)[0]
        parts.append((demonstration, synthesis_part(demonstration)))
    if start and (end := dropped(start)) is not None:
        parts.append((start, restart_part(start, end)))
    if start and rollouts:
        parts.append((start, rollout_part(start)))

    html, shown = "", None
    for row, body in parts:
        if row["problem"] != shown:
            html += "<p>The later stages did not log that problem, so here is another.</p>" if shown else ""
            html, shown = html + problem_html(row), row["problem"]
        html += body
    return html

"""Tables and responses as HTML, the latter step by step or token by token. All text is escaped."""

import math
from collections.abc import Iterable, Mapping, Sequence

import coat
from experiments.pages import charts
from experiments.pages.charts import escape
from experiments.workflow.folders import Row

Section = tuple[str, str, str]  # a heading and an explanation, as text, and a body in HTML
MOST_TOKENS = 400  # of one rollout; the middle of a longer one is left out
RAISED, LOWERED = "0 114 178", "213 94 0"  # blue and vermilion, as red, green and blue


def grid(items: Iterable[str], kind: str = "charts") -> str:
    return f'<div class="{kind}">{joined}</div>' if (joined := "".join(items)) else ""


def card(title: str, body: str, note: str = "") -> str:
    return f'<div class="answer"><b>{escape(title)}</b><p>{escape(note)}</p>{body}</div>'


def table(rows: Sequence[Mapping[str, object]]) -> str:
    if not rows:
        return ""
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = ["".join(f"<th>{escape(name)}</th>" for name in names)]
    lines += ["".join(f"<td>{escape(row.get(name, '-'))}</td>" for name in names) for row in rows]
    return f'<div class="table"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def clip(value: object, most: int = 800) -> str:
    """Escaped, and without its middle if it is long: a response's answer is at its end."""
    words, half = str(value).strip(), most // 2
    return escape(
        f"{words[:half]} [… {len(words) - most} characters …] {words[-half:]}" if len(words) > most else words
    )


def steps_html(steps: Sequence[coat.Step], most: int = 16) -> str:
    shown = []
    for step in steps:
        ink = charts.colour(coat.ACTIONS.index(step.action)) if step.action else "#999999"
        label = f"<b>{escape(coat.action_name(step.action))}</b>" if step.action else ""
        shown.append(f'<div class="step" style="--ink:{ink}">{label}{clip(step.text)}</div>')
    if len(shown) > most:
        shown[most // 2 : -most // 2] = [f"<div>[… {len(shown) - most} steps …]</div>"]
    return "".join(shown)


def problem_html(row: Row) -> str:
    return (
        f'<p class="problem">{clip(row.get("problem", ""))} <b>Answer: {clip(row.get("answer", "-"))}</b></p>'
    )


def answer_html(title: str, row: Row, details: str = "", body: str = "") -> str:
    verdict = "✓ right" if row["correct"] else "✗ wrong" if row.get("finished", True) else "✗ cut off"
    length = "" if row.get("tokens") is None else f", {escape(row['tokens'])} tokens"
    prefix, steps = coat.split_steps(row.get("prefix") or ""), coat.split_steps(row["response"])
    if prefix and steps and not steps[0].action:  # the policy goes on with the step that the prefix opened
        steps[0] = coat.Step(prefix[-1].action, steps[0].text)
    given = (
        f'<div class="prefix">Restart prefix, given to the model{steps_html(prefix)}</div>' if prefix else ""
    )
    head = f"<b>{escape(title)}</b>: {verdict}{length}"
    return f'<div class="answer">{head}{details}{given}{body or steps_html(steps)}</div>'


def token_html(piece: str, value: float | None, advantage: float) -> str:
    strength = 0.6 * math.tanh(abs(advantage) / 2)
    ink = f"rgb({RAISED if advantage > 0 else LOWERED} / {strength:.2f})"
    text = escape(piece.replace("\n", "↵"))
    shown = f"<b>{text}</b>" if piece in coat.ACTIONS else f"<span>{text}</span>"
    figures = ("" if value is None else f"<i>{value:+.2f}</i>") + f"<u>{advantage:+.2f}</u>"
    token = f'<span class="token" style="background:{ink}">{shown}{figures}</span>'
    return "<br>" + token if piece in coat.ACTIONS else token


def tokens_html(row: Row) -> str:
    """Each sampled token above the value before it (GRPO has none) and its advantage."""
    values = row["values"] or [None] * len(row["pieces"])
    cells = list(map(token_html, row["pieces"], values, row["advantages"]))
    if len(cells) > MOST_TOKENS:
        cells[MOST_TOKENS // 2 : -MOST_TOKENS // 2] = [f"<div>[… {len(cells) - MOST_TOKENS} tokens …]</div>"]
    return f'<div class="tokens">{"".join(cells)}</div>'


def rollout_html(title: str, row: Row) -> str:
    """A row of samples.jsonl."""
    parts = ", ".join(f"{name} {value:+.2f}" for name, value in row["reward_parts"].items())
    reward = f"<p>Reward {row['reward']:+.2f}: {escape(parts)}</p>"
    return answer_html(title, row, reward + problem_html(row), tokens_html(row) if row.get("pieces") else "")

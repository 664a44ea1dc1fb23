"""Countdown as a task of your own: its problems and a verifier, which is all that the method needs.

    python -m examples.countdown --out runs/countdown-task    # after pip install reasoning-gym

Reach a target with + - * /, using each of three numbers once. The verifier's reason becomes the reflection:

    Use 18 8 2 to make 24
    18+8+2<|reflect|>18 + 8 = 26
    26 + 2 = 28 vs 24: no<|explore|>Try again.<|continue|>18+8-2<|reflect|>18 + 8 = 26
    26 - 2 = 24 vs 24: yes<|continue|>18+8-2

recipes/countdown.toml names `verifier`, and docs/tasks.md walks through both files.
"""

import argparse
import ast
import json
import operator
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
LONGEST = 100  # characters in an expression
PROBLEMS = 8000  # these limits allow not many more


# The verifier


def work_out(node: ast.expr, lines: list[str]) -> Fraction:
    """The value of a parsed expression, with a line for each operation. Never `eval` a model's text."""
    if isinstance(node, ast.Constant):
        return Fraction(str(node.value))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -work_out(node.operand, lines)
    if not isinstance(node, ast.BinOp) or type(node.op) not in SIGNS:
        raise SyntaxError("not one of the four operations")
    left, right, sign = work_out(node.left, lines), work_out(node.right, lines), SIGNS[type(node.op)]
    value: Fraction = OPERATIONS[sign](left, right)
    lines.append(f"{left} {sign} {right if right.denominator == 1 else f'({right})'} = {value}")
    return value


def verifier(response: str, answer: str, row: dict[str, Any]) -> tuple[bool, str]:
    """Grade the last expression of three or more numbers. Sums with an = beside them are only working.

    The reason uses the problem and the attempt alone, so the model can learn to work it out for itself.
    """
    runs = re.findall(r"[-+*/()\d =]+", response, re.ASCII)
    attempts = [run.strip() for run in runs if "=" not in run and len(re.findall(r"\d+", run)) >= 3]
    if not attempts or len(attempts[-1]) > LONGEST:
        return False, "not an expression: no"
    used = sorted(map(int, re.findall(r"\d+", attempts[-1])), reverse=True)
    if used != row["numbers"]:
        return False, f"{used} vs {row['numbers']}: no"
    lines: list[str] = []
    try:
        right = work_out(ast.parse(attempts[-1], mode="eval").body, lines) == row["target"]
    except (SyntaxError, ZeroDivisionError):
        return False, "not an expression: no"
    return right, "\n".join(lines) + f" vs {row['target']}: {'yes' if right else 'no'}"


# The problems


def in_one_order(expression: str) -> str:
    """2 - 8 + 18 as 18+2-8. A generator that knows many orders would retry a failed sum in another one."""

    def largest_first(parts: list[str]) -> list[str]:
        return sorted(parts, key=lambda part: (part[0] in "-/", [-int(n) for n in re.findall(r"\d+", part)]))

    def product(found: re.Match[str]) -> str:
        return "".join(largest_first(re.findall(r"[*/]\d+", "*" + found[0])))[1:]

    def total(text: str) -> str:
        terms = re.findall(r"[-+][^-+]+", text if text[0] == "-" else "+" + text)
        return "".join(largest_first(terms)).removeprefix("+")

    text = re.sub(r"\d+(?:[*/]\d+)+", product, expression.replace(" ", ""))
    return re.sub(r"\((.*)\)", lambda found: f"({total(found[1])})", text) if "(" in text else total(text)


def problems() -> Iterator[dict[str, Any]]:
    """reasoning-gym's problems in fewer words. Each set of numbers and target comes only once."""
    import reasoning_gym

    limits = {"min_numbers": 3, "max_numbers": 3, "max_value": 20, "min_target": 1, "max_target": 60}
    seen = set()
    for item in reasoning_gym.create_dataset("countdown", seed=0, size=10**6, **limits):
        numbers, target = sorted(item["metadata"]["numbers"], reverse=True), item["metadata"]["target"]
        problem, answer = "Use {} {} {} to make {}".format(*numbers, target), in_one_order(item["answer"])
        row = {"problem": problem, "answer": answer, "numbers": numbers, "target": target}
        if problem not in seen and verifier(answer, answer, row)[0]:  # a few of its targets are rounded
            seen.add(problem)
            yield row


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Write Countdown's problems.")
    parser.add_argument("--out", type=Path, required=True, help="gets a file for each split")
    out, rows = parser.parse_args(argv).out, list(islice(problems(), PROBLEMS))
    files = {
        "countdown": rows[:500],  # the test set
        "validation": rows[500:800],
        # The generator warms up on reference answers. The method gets other problems, on which the
        # generator fails as often as it will in the test.
        "lessons": [row | {"response": row["answer"]} for n, row in enumerate(rows[800:]) if n % 3],
        "train": rows[800::3],
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, split in files.items():
        path, text = out / f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in split).encode()
        if path.exists() and not text.startswith(path.read_bytes()):  # a stopped run leaves ours, or a part
            parser.exit(2, f"error: {path} holds other rows; give another --out\n")
        path.write_bytes(text)


if __name__ == "__main__":
    main()

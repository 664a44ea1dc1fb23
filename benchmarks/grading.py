"""Our grader beside Math-Verify, on the same rows in one run.

    pip install math-verify
    python -m benchmarks.grading FOLDER [--rows]    # FOLDER holds outputs.jsonl and cases.jsonl

A row has `gold`, `response` and a label, `correct`. Each grader meets each file in a new process, so its
caches are cold. Time is CPU time, without imports. Runaway cases are left to the tests.
"""

import argparse
import importlib
import json
import multiprocessing
import time
from pathlib import Path

from support.data.fields import Row
from support.grading import final_answer, is_correct
from support.metrics import mean, table

GRADERS = {"ours": "support.grading.compare", "Math-Verify": "math_verify"}  # and what each must import


def math_verify(response: str, gold: str) -> bool:
    """With its defaults. It reads a gold only inside maths delimiters."""
    from math_verify import parse, verify

    return verify(parse(gold if "$" in gold.replace("\\$", "") else f"${gold}$"), parse(response))


def grade(name: str, rows: list[Row]) -> tuple[list[Row], float]:
    """The rows with this grader's verdicts under its name, and the seconds that it took."""
    importlib.import_module(GRADERS[name])
    grader, began = is_correct if name == "ours" else math_verify, time.process_time()
    return [row | {name: grader(row["response"], row["gold"])} for row in rows], time.process_time() - began


def against_labels(rows: list[Row], source: str, name: str) -> dict[str, str]:
    chosen = [row for row in rows if source in ("all", row.get("source", "").split("/")[0])]
    changes = [row[name] - row["correct"] for row in chosen]
    return {
        "source": source,
        "grader": name,
        "rows": str(len(chosen)),
        "accuracy": f"{mean(row[name] for row in chosen):.1%}",
        "agreement": f"{changes.count(0) / len(chosen):.1%}",
        "false accepts": str(changes.count(1)),
        "false rejects": str(changes.count(-1)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", action="store_true", help="print rows where a grader and the label differ")
    settings = parser.parse_args()
    for file in ("cases.jsonl", "outputs.jsonl"):
        rows = [json.loads(line) for line in (settings.folder / file).read_bytes().splitlines()]
        rows = [row for row in rows if row.get("kind") != "runaway"]
        for name in GRADERS:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                rows, seconds = pool.apply(grade, (name, rows))
            print(f"{file}: {name} took {seconds:.2f} s")
        names = ("correct", *GRADERS)  # the labels come first
        sources = sorted({row["source"].split("/")[0] for row in rows if "source" in row})
        print(table([against_labels(rows, each, name) for each in (*sources, "all") for name in names]))
        for row in rows:
            if settings.rows and any(row[name] != row["correct"] for name in GRADERS):
                print(row | {"response": final_answer(row["response"])})


if __name__ == "__main__":
    main()

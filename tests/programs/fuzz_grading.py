"""Looks for answers that crash or stall the grader, by a grammar and by mutating real ones.

    python -m tests.programs.fuzz_grading [--seconds 600] [--seed 0] [FILE.jsonl ...]

Each FILE adds its rows' `gold` and boxed `response` to the answers that are mutated. It exits with status 1
after a crash or an answer that takes over a second of CPU time.
"""

import argparse
import importlib
import json
import random
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from support.grading import GRADINGS, gold_fault, gold_is_text_only, judge, last_box
from support.grading.cleanup import STANDARD

templates = str.split  # each @ is filled in with another expression
ATOMS = templates(r"""
    0 1 2 7 12 .5 3.25 1e5 1e-300 9999 99999 1,000 0.\overline{3} 10^{99} x y n k a_1 \theta e i \pi \infty
""")
EXPRESSIONS = templates(r"""
    @+@ @-@ -@ @\cdot{@} @/@ (@)(@) {@}^{@} @^@ \frac{@}{@} \sqrt{@} \sqrt[@]{@} (@)! (@)!! \binom{@}{@} |@|
    \lfloor{@}\rfloor \lceil{@}\rceil \sin(@) \cos^{@}{@} \tan{@} \cot{@} \arcsin{@} \arctan{@} \sinh{@}
    \tanh{@} \ln(@) \log_{@}{@} \exp(@) (@)^\circ @\pm{@} @\mp{@} 3\frac{@}{@}
""")
ANSWERS = templates(r"""
    @ @ @ @,@ (@,@) [@,@) \{@,@\} x=@ y=@ @=@ @=@=@ @<x\le{@} @>@ x\ne{@} (@,@)\cup[@,\infty) @:@ @:@:@
    x<@\text{or}x>@ \mathbb{R}\setminus\{@\} \{x|x>@\} @\% \$@ @\text{cm}^2 @\text{million} (x,y)=(@,@)
    @\approx{@} x=@,y=@ \begin{pmatrix}@&@\\@&@\end{pmatrix} \text{(C)}@ 3:45\text{pm} 101_2
    \{'a':[@,None]\} m+n=@ a=@,b=@;a=@,b=@ @<|x|\le{@} a:b=@:@ @}\text{or}\boxed{@ @},y=\boxed{@
""")
PIECES = [
    *ATOMS,
    *STANDARD,
    *"{}()[]^_!|,.:;=&'\"\\ \n\0#²½θ٣\ud800",
    "\\text{",
    "\\boxed{",
    "\\frac",
    " or ",
]


def fill(template: str, rng: random.Random, depth: int) -> str:
    def expression() -> str:
        return (
            fill(rng.choice(EXPRESSIONS), rng, depth - 1)
            if rng.random() < depth / (depth + 1)
            else rng.choice(ATOMS)
        )

    first, *rest = template.split("@")
    return first + "".join(f"{expression()} {part}" for part in rest)


def mutate(text: str, rng: random.Random, real: list[str]) -> str:
    start = rng.randint(0, len(text))
    end = rng.randint(start, min(len(text), start + 12))
    middle = text[start:end]
    replacement = rng.choice(["", rng.choice(PIECES), rng.choice(real), middle * rng.choice([2, 9, 60, 600])])
    return text[:start] + replacement + text[rng.choice([start, end]) :]


def trials(seed: int, real: list[str]) -> Iterator[tuple[str, str, str]]:
    """(candidate, gold, grading). Often the two are equal in value, which is the longest path."""
    rng = random.Random(seed)
    while True:
        gold = (
            rng.choice(real)
            if real and rng.random() < 0.4
            else fill(rng.choice(ANSWERS), rng, rng.randint(0, 5))
        )
        candidate = rng.choice([gold, f"{{{gold}}}", f"{gold}+0", fill(rng.choice(ANSWERS), rng, 3)])
        for _ in range(rng.choice([0, 0, 1, 1, 4])):
            candidate = mutate(candidate, rng, real or ATOMS)
        if rng.random() < 0.3:
            candidate, gold = gold, candidate
        yield candidate, gold, "math" if rng.random() < 0.8 else rng.choice([*GRADINGS, "math:tolerance=0.1"])


def try_one(candidate: str, gold: str, grading: str) -> str:
    gold_fault(gold, grading)
    gold_is_text_only(gold, grading)
    return judge(f"\\boxed{{{candidate}}}", gold, grading)


def real_answers(paths: list[Path]) -> list[str]:
    rows = [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]
    return sorted({answer for row in rows for answer in (row["gold"], last_box(row["response"])) if answer})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0)
    settings = parser.parse_args()
    importlib.import_module("support.grading.compare")  # or sympy's import would be the slowest trial
    verdicts: Counter[str] = Counter()
    slowest, slowest_trial = 0.0, ("", "", "")
    for trial in trials(settings.seed, real_answers(settings.files)):
        if (start := time.process_time()) > settings.seconds:
            break
        try:
            verdicts[try_one(*trial)] += 1
        except Exception:
            verdicts["crash"] += 1
            print(f"crash on {trial!a}\n{traceback.format_exc(limit=-2)}", flush=True)
        slowest, slowest_trial = max((slowest, slowest_trial), (time.process_time() - start, trial))
    print(f"{verdicts.total()} trials, {verdicts['crash']} crashes: {dict(verdicts)}")
    print(f"slowest, {slowest:.3f} s: {slowest_trial!a}")
    sys.exit(verdicts["crash"] > 0 or slowest > 1)


if __name__ == "__main__":
    main()

"""The grader's interface, limits and properties, and its record on public data."""

import ast
import itertools
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import mpmath
import pytest
import sympy

from support import grading
from support.errors import UserError
from support.grading import (
    boxes,
    compare,
    gold_fault,
    gold_is_text_only,
    is_correct,
    judge,
    last_box,
    same_answer,
    values,
)
from support.grading.cleanup import tidy
from tests.fixtures import tiny
from tests.fixtures.graded import MATH, cases
from tests.programs import fuzz_grading

ALL_CASES = [case for table in MATH.values() for case in cases(table)]


def boxed(answer):
    return f"\\boxed{{{answer}}}"


def test_the_last_complete_box_is_the_answer():
    text = r"\boxed{\frac{1}{2}} then \fbox {\{3\}} and } then \boxed{4"
    assert boxes(text) == [r"\frac{1}{2}", r"\{3\}"]
    assert last_box(text) == r"\{3\}"
    assert last_box(r"\boxed{1 or \boxed{2}}") == r"1 or \boxed{2}"
    assert last_box(r"\boxed{5} \boxed{}") == ""
    assert last_box(r"\boxed 5") is None


def test_each_verdict():
    responses = [boxed(4), boxed(5), boxed(""), "4", boxed("9^{9^{9}}")]
    assert [judge(text, "4") for text in responses] == ["right", "wrong", "wrong", "no_box", "over_limit"]


@pytest.mark.parametrize(
    ("gold", "box"),
    [(47, "47"), ("047", "47"), (27.0, "27"), (0, "0"), (1e22, "10^{22}"), (True, r"\text{Yes}")],
)
def test_a_gold_may_be_any_json_value(gold, box):
    assert is_correct(boxed(box), gold) and gold_fault(gold) is None
    assert not is_correct(boxed("1"), gold)


@pytest.mark.parametrize(
    ("gold", "rule", "cause"),
    [
        ("", "math", "empty"),
        ("$ $", "word", "empty"),
        (r"\frac{1}{2", "math", "braces"),
        ("x" * 3000, "math", "too long"),
        ("K", "choice", "letter"),
        ("f(1)", "python", "literal"),
    ],
)
def test_a_gold_that_nothing_could_match_is_reported(gold, rule, cause):
    assert cause in gold_fault(gold, rule)
    assert not gold_is_text_only(gold, rule)


def test_an_empty_box_never_matches_and_an_unknown_grading_is_an_error():
    assert not any(same_answer("", "", rule) for rule in grading.GRADINGS)
    with pytest.raises(UserError, match="unknown grading"):
        judge(boxed(1), "1", "exact")


def test_a_gold_that_is_not_maths_still_matches_its_text():
    for gold in (r"\int_0^1 f", "2^{2^{100}}", "Lisa's soccer team"):
        assert gold_is_text_only(gold) and gold_fault(gold) is None
        assert [judge(boxed(box), gold) for box in (f" {gold}.", "1")] == ["right", "wrong"]
    assert not any(map(gold_is_text_only, ("12", r"\frac12", "52_8", "3:30 p.m.", r"\text{odd}")))


def test_plain_numbers_never_import_sympy():
    code = "import sys, support.grading as g; g.same_answer('1,000', '1000.0'); g.gold_fault('x'); "
    code += "g.gold_is_text_only('7'); sys.exit('sympy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tiny.ROOT).returncode == 0


def test_no_text_is_handed_to_sympy_or_python_to_interpret(monkeypatch):
    for path in (tiny.ROOT / "support" / "grading").glob("*.py"):
        calls = [node.func for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)]
        names = {getattr(call, "id", None) or getattr(call, "attr", None) for call in calls}
        assert not names & {"eval", "exec", "sympify", "parse_expr", "simplify", "S"}
    # sympy's constructors pass any string they are given to this function.
    monkeypatch.setattr(sympy.parsing.sympy_parser, "parse_expr", lambda *_, **__: pytest.fail("parsed text"))
    assert all(same_answer(candidate, gold) == right for gold, candidate, right in ALL_CASES)


def test_verdicts_depend_on_neither_threads_nor_other_users_of_mpmath():
    values.value_at.cache_clear()
    with mpmath.workdps(3), ThreadPoolExecutor(4) as pool:
        verdicts = list(pool.map(lambda case: same_answer(case[1], case[0]), ALL_CASES))
    assert verdicts == [right for _, _, right in ALL_CASES]


OVER_LIMIT = [
    "2^{2^{2^{2^{2^2}}}}",
    "e^{e^{e^{e^e}}}",
    "1.0001^{99999}",
    "((9!)!)!",
    "99999999!",
    r"\binom{10^{9}}{10^{8}}",
    r"\sqrt[10^{-50}]{2}",
    r"\sin(10^{9000})",
    r"\exp(10^{30})",
    "1e-999999999999",
    "(x+1)^{99999}",
    "n^{n^{n^{n^{n^n}}}}",
    "9" * 1500,
    "1+" * 900 + "1",
    "{" * 900 + "8" + "}" * 900,
    r"\sqrt" * 40 + "2",
    "1" + r"\pm1" * 60,
    "x" * 1_000_000,
    r"\boxed{" * 20_000 + "}" * 20_000,
]
# As much work, and as deep a tree, as the limits allow.
WITHIN_LIMITS = [
    "|x|+1+0(" + "+".join([r"\sin x"] * 48) + ")",
    "(" * 22 + "1" + "=1)" * 22,
    "1+-2/(" * 22 + "x" + ")!^2°" * 22,
    "__import__('os').system('true')",
]
RUNNER = """
import json, resource, sys, time
from concurrent.futures import ThreadPoolExecutor
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
import sympy  # the grader imports it on first need, which is no part of an answer's time
from support.grading import judge

def timed(case):
    start = time.process_time()
    return judge(*case), time.process_time() - start

with ThreadPoolExecutor(1) as pool:
    print(json.dumps(list(pool.map(timed, json.load(sys.stdin)))))
"""


def judge_under_a_memory_cap(pairs):
    """On a thread of a new process, each within a second of CPU time. A normal answer follows them."""
    cases = json.dumps([*pairs, (boxed(r"\sqrt4"), "2")])
    command = [sys.executable, "-c", RUNNER]
    run = subprocess.run(command, input=cases, text=True, capture_output=True, cwd=tiny.ROOT, timeout=120)
    assert run.returncode == 0, run.stderr
    verdicts, seconds = zip(*json.loads(run.stdout), strict=True)
    assert max(seconds) < 1 and verdicts[-1] == "right"
    return list(verdicts[:-1])


def test_runaway_answers_are_refused_quickly():
    verdicts = judge_under_a_memory_cap([(boxed(box), "|x|+1") for box in OVER_LIMIT + WITHIN_LIMITS])
    assert verdicts == ["over_limit"] * len(OVER_LIMIT) + ["right", "wrong", "wrong", "wrong"]


def test_runaway_python_is_wrong():
    for box in ("[0]*10**12", "-" * 1990 + "1", "[" * 900 + "]" * 900, "1if 1else 2", "{[]: 1}", "'\0'"):
        assert not same_answer(box, "1", "python")


def spellings(value, rng):
    """Ways to write a positive fraction, all exact."""
    top, bottom, k = value.numerator, value.denominator, rng.randint(2, 9)
    whole, rest = divmod(top, bottom)
    yield from (rf"\frac{{{top}}}{{{bottom}}}", f"{top}/{bottom}", rf"\dfrac{{{top * k}}}{{{bottom * k}}}")
    yield from (rf"\sqrt{{\frac{{{top**2}}}{{{bottom**2}}}}}", rf"{top} \cdot {bottom}^{{-1}}")
    yield rf"\log_{{{k}}}({k}^{{{top}/{bottom}}})"
    if whole and rest:
        yield rf"{whole}\tfrac{{{rest}}}{{{bottom}}}"
    if 1000 % bottom == 0:
        yield from (f"{float(value):.3f}", rf"{value * 1000} \times 10^{{-3}}")


# Two spellings of each structure; # is a value.
STRUCTURES = [
    ("#0", r"x = #0 \text{ cm}"),
    ("(#0, #1)", r"\left( #0,\, #1 \right)"),
    ("#0, #1, #2", r"\{#2, #0, #1\}"),
    (r"(#0, \infty)", "t > #0"),
    (r"(-\infty, -#0] \cup [#1, \infty)", r"x \geq #1 \text{ or } x \le -#0"),
    ("#0 + (#1) i", r"i \cdot (#1) + #0"),
    ("y = (#0) x + #1", "2y - 2(#1) = 2x(#0)"),
    (r"#0 \pm \sqrt{2}", r"#0 - \sqrt2, \sqrt2 + #0"),
    (r"\begin{pmatrix} #0 \\ #1 \end{pmatrix}", r"\begin{bmatrix}#0\\#1\\\end{bmatrix}"),
]


@pytest.mark.parametrize("forms", STRUCTURES, ids=[forms[0] for forms in STRUCTURES])
def test_respelling_keeps_a_verdict_and_changing_a_value_breaks_it(forms):
    rng = random.Random(forms[0])

    def write(form, numbers):
        for index, number in enumerate(numbers):
            form = form.replace(f"#{index}", rng.choice(list(spellings(number, rng))))
        return form

    for _ in range(40):
        numbers = [Fraction(rng.randint(1, 400), rng.choice([1, 2, 3, 7, 8, 25])) for _ in range(3)]
        changed = list(numbers)
        changed[rng.randrange(forms[0].count("#"))] += Fraction(1, rng.choice([1, 10, 1000, 10**20]))
        gold_form, form = rng.sample(forms, 2)
        gold, right, wrong = write(gold_form, numbers), write(form, numbers), write(form, changed)
        assert same_answer(right, gold), (right, gold)
        assert not same_answer(wrong, gold), (wrong, gold)


def test_a_short_fuzz_finds_no_crash():
    real = [gold for gold, _, _ in ALL_CASES]
    for trial in itertools.islice(fuzz_grading.trials(0, real), 600):
        fuzz_grading.try_one(*trial)


def test_the_shared_cases():
    rows = tiny.read_jsonl(tiny.shared("grading/cases.jsonl"))
    runaway = [(row["response"], row["gold"]) for row in rows if row["kind"] == "runaway"]
    assert "right" not in judge_under_a_memory_cap(runaway)
    assert [row for row in rows if is_correct(row["response"], row["gold"]) != row["correct"]] == []


def solution_box(row):
    return last_box(row["solution"])


GOLDS = {
    "aime24/test.jsonl": ("math", "answer"),
    "amc23/test.jsonl": ("math", "answer"),
    "asdiv/test.jsonl": ("math", "answer"),
    "boardgameqa/test.json": ("word", "label"),
    "cruxeval/test.jsonl": ("python", "output"),
    "folio/validation.jsonl": ("word", "label"),
    "gsm8k/test.jsonl": ("math", lambda row: row["answer"].split("####")[-1]),
    "gsm8k/train.jsonl": ("math", lambda row: row["answer"].split("####")[-1]),
    "math500/test.jsonl": ("math", "answer"),
    "math_train/train.jsonl": ("math", solution_box),
    "mawps/test.jsonl": ("math", "target"),
    "mmlu_pro/test.jsonl": ("choice", "answer"),
    "numinamath_cot/train.jsonl": ("math", solution_box),
    "olympiadbench/test.jsonl": ("math", lambda row: row["final_answer"][0]),
    "openmathinstruct2/train.jsonl": ("math", "expected_answer"),
    "strategyqa/dev.json": ("word", "answer"),
    "svamp/test.jsonl": ("math", "Answer"),
    "tablebench/test.jsonl": ("table", "answer"),
    "verl/test.parquet": ("math", lambda row: row["reward_model"]["ground_truth"]),
    "verl/train.parquet": ("math", lambda row: row["reward_model"]["ground_truth"]),
}
NO_BOX_CAN_HOLD = {"verl/train.parquet": 1}  # it lacks its last closing brace


@pytest.mark.parametrize("name", GOLDS)
def test_every_shared_gold_accepts_itself(name):
    path, (rule, field) = tiny.shared(f"data/{name}"), GOLDS[name]
    if path.suffix == ".parquet":
        rows = pytest.importorskip("pyarrow.parquet").read_table(path).to_pylist()
    else:
        rows = json.loads(path.read_bytes()) if path.suffix == ".json" else tiny.read_jsonl(path)
    golds = {field(row) if callable(field) else row[field] for row in rows} - {""}
    refused = {gold for gold in golds if not is_correct(boxed(gold), gold, rule)}
    assert refused == {gold for gold in golds if gold_fault(gold, rule)}
    assert len(refused) == NO_BOX_CAN_HOLD.get(name, 0)
    if rule == "math":  # equal text is accepted unread, so try the parser and the comparison as well
        readable = [text for gold in golds if compare.reading_of_gold(text := tidy(str(gold))) is not None]
        assert [text for text in readable if not compare.same_reading(text, text, Fraction(0))] == []


def test_a_unit_in_brackets_may_be_left_out():
    golds = {row["answer"] for row in tiny.read_jsonl(tiny.shared("data/asdiv/test.jsonl"))}
    assert [gold for gold in golds if not same_answer(gold.partition(" (")[0], gold)] == []

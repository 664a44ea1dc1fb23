"""Reading a model critic's replies, the rule critic, and the arithmetic under it."""

import dataclasses
import functools
import random
import re
from fractions import Fraction

import pytest

import critics
from critics import LEAK, SILENT, UNPARSABLE, Case, Review
from support.data.problems import read_problems
from support.errors import UserError
from support.settings import Common
from support.synthesis import arithmetic, leaks
from tests.fixtures.tiny import shared

WRONG = Case("What is 6*7+5?", "47", "6*7=42\n42+5=47", (), ("6*7=48.", "48+5=53, so \\boxed{53}."), False)
SOUND = dataclasses.replace(WRONG, steps=("6*7=42.",), sound=True)


# A model's replies


@pytest.mark.parametrize(
    "reply",
    [
        "STEP: 2\nERROR: I slipped.\nHINT: Add again.",
        "Sure!\r\n\r\n**Step:** 2\r\n**Error**: I slipped.\r\n- hint:\nAdd again.\n\nGood luck!",
        "**STEP: Step 2.**\n**ERROR: I slipped.**\n**HINT: Add again.**",
        "<think>The notes say 47.\nSTEP: 1</think>STEP: 2\nERROR: I slipped.\nHINT: Add again.",
    ],
)
def test_a_diagnosis_is_read_through_its_decoration(reply):
    assert critics.parse_reply(reply, WRONG) == Review("I slipped.", "Add again.", 2)


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "CHECK: It holds.",
        "STEP: 0\nERROR: a\nHINT: b",
        "STEP: 3\nERROR: a\nHINT: b",
        "STEP: 1 or 2\nERROR: a\nHINT: b",
        "STEP: 1\nERROR: a",
        "STEP: 1\nERROR:\nHINT: b",
        "STEP: 1\nERROR: a\nHINT: b\nSTEP: 2",
        "STEP: 1\nERROR: one sentence on what went wrong in it\nHINT: b",
    ],
)
def test_an_incomplete_or_ambiguous_diagnosis_is_unparsable(reply):
    assert critics.parse_reply(reply, WRONG) == UNPARSABLE


def test_a_verification_is_one_labelled_line():
    assert critics.parse_reply("CHECK: Six sevens make 42.", SOUND) == Review("Six sevens make 42.")
    assert critics.parse_reply("STEP: 1\nERROR: a\nHINT: b", SOUND) == UNPARSABLE
    assert critics.parse_reply("CHECK: It leads to 47.", SOUND) == LEAK
    assert critics.parse_reply("CHECK: 47.", dataclasses.replace(SOUND, steps=("42+5=47",))) == Review("47.")


def diagnosis(answer, hint):
    case = Case("Ann gives away half of 6 rows of 7.", answer, "", (), ("I get -9, so \\boxed{-9}.",), False)
    return critics.parse_reply(f"STEP: 1\nERROR: I slipped.\nHINT: {hint}", case)


@pytest.mark.parametrize(
    ("answer", "hint"),
    [
        ("47", "According to the notes, I multiply."),
        ("47", "The Reference Solution adds first."),
        ("47", "The ground-truth differs."),
        ("47", "I should get 47."),
        ("47", "It comes to $47.00."),
        ("1200", "Aim for 1,200."),
        ("1,200", "Aim for 1200."),
        ("0.5", "Write \\boxed{1/2}."),
        ("\\frac{3}{4}", "It comes to 3/4."),
        ("(1, 3)", "The point is (1, 3)."),
        ("7", "The correct Answer is 7."),
        ("no", "The answer should be no."),
    ],
)
def test_a_reply_that_gives_away_the_reference_is_dropped(answer, hint):
    assert diagnosis(answer, hint) == LEAK


@pytest.mark.parametrize(
    ("answer", "hint"),
    [
        ("47", "Start from 470, 147, 4.47 or 47.5."),
        ("47", "Note that the reference angle is acute."),
        ("47", "I wrote \\boxed{-9} too soon."),
        ("7", "Multiply 6 by 7."),
        ("2", "Divide by 2."),
        ("1", "Redo step 1."),
        ("9", "My answer was -9, but a count is positive."),
        ("no", "There is no need to subtract."),
        ("A", "A table would help."),
    ],
)
def test_an_honest_reply_is_kept(answer, hint):
    assert diagnosis(answer, hint) == Review("I slipped.", hint, 1)


def test_the_second_diagnosis_numbers_only_the_new_steps():
    prompt = critics.critic_prompt(dataclasses.replace(WRONG, earlier=("Old {work}.", "Wait.")))
    assert "<earlier>\nOld {work}.\n\nWait.\n</earlier>" in prompt
    assert "<work>\nStep 1: 6*7=48.\n\nStep 2: 48+5=53, so \\boxed{53}.\n</work>" in prompt
    assert WRONG.solution in prompt and "from 1 to 2" in prompt
    assert "<earlier>" not in critics.critic_prompt(WRONG)


def returns_its_answer(case):
    return case.answer


def test_a_users_critic_is_checked_for_form_but_not_for_leaks():
    critic = critics.by_function("tests.method.test_critics:returns_its_answer")
    given = [Review("It is 47.", "Say 47.", 2), None, Review("a"), Review("a", "b", 3), Review("", "b", 1)]
    cases = [dataclasses.replace(WRONG, answer=result) for result in given]
    assert critic(cases, []) == [given[0], SILENT, UNPARSABLE, UNPARSABLE, UNPARSABLE]
    with pytest.raises(UserError, match="must return a critics.Review or None, not str"):
        critic([WRONG], [])


# The rule


def by_rule(case, **changes):
    return critics.by_rule([dataclasses.replace(case, **changes)], [])[0]


def test_the_rule_names_the_first_bad_sum_and_hints_the_next_good_one():
    assert by_rule(WRONG) == Review("6*7 is not 48.", "Work out 6*7.", 1)
    astray = Review("42-5 is not what the problem calls for.", "Work out 42+5.", 2)
    assert by_rule(WRONG, steps=("6*7=42", "42-5=37", "\\boxed{37}")) == astray
    assert by_rule(WRONG, earlier=("6*7=42",), steps=("Hm.", "42-5=37")) == astray
    unfounded = Review("That answer does not follow from the problem.", "Work out 42+5.", 2)
    assert by_rule(WRONG, steps=("6*7=42", "\\boxed{42}")) == unfounded
    assert by_rule(WRONG, solution="6 rows * 7 eggs = 42\n42+5=47", steps=("6*7=42", "42-5=37")) == astray


def test_the_rule_says_only_what_it_can_check():
    assert by_rule(SOUND) == Review("6*7 does make 42.")
    assert by_rule(SOUND, steps=("Multiply first.",)) == SILENT
    assert by_rule(SOUND, steps=("6*7=48", "40+7=47")) == SILENT
    assert by_rule(WRONG, solution="") == Review("6*7 is not 48.", "Work through that step again.", 1)
    assert by_rule(WRONG, solution="", steps=("6+7=13",)) == SILENT
    assert by_rule(WRONG, solution="47*1=47") == LEAK


@functools.cache
def references(name):
    problems = read_problems([str(shared(f"data/{name}/test.jsonl"))], Common())
    return [Case(p.problem, p.answer, p.solution, (), tuple(p.solution.split("\n")), True) for p in problems]


@pytest.mark.parametrize(("name", "share"), [("gsm8k", 0.84), ("asdiv", 0.73)])
def test_the_rule_verifies_most_reference_solutions_and_faults_almost_none(name, share):
    cases = references(name)
    assert sum(isinstance(by_rule(case), Review) for case in cases) > share * len(cases)
    false = {(e.left, e.right) for case in cases for e in arithmetic.equations(case.solution) if not e.holds}
    assert false <= {("364 / 4", "273"), ("32 - 20", "300")}  # GSM8K's own slips


@pytest.mark.parametrize("name", ["gsm8k", "asdiv"])
def test_the_rule_finds_a_planted_error_and_never_hints_the_answer(name):
    plain_sum = re.compile(r"(?:^|(?<=[a-z] )(?<! x )(?<! of ))(\d+ ?[-+*/] ?\d+) ?= ?(\d+)(?=$| [a-z]{4})")
    rng, planted, found = random.Random(0), 0, 0
    for case in references(name):
        places = [(n, match) for n, step in enumerate(case.steps) if (match := plain_sum.search(step))]
        if not places:
            continue
        n, match = rng.choice(places)
        slip = str(int(match[2]) + rng.randint(1, 9))
        step = case.steps[n][: match.start(2)] + slip + case.steps[n][match.end(2) :]
        steps = (*case.steps[:n], step, *case.steps[n + 1 :], "So \\boxed{-1}.")
        review = by_rule(case, steps=steps, sound=False)
        planted += 1
        if review == LEAK:
            continue
        found += (review.bad_step, review.remark) == (n + 1, f"{match[1]} is not {slip}.")
        assert re.fullmatch(r"Work out [-+*/(). \d]+\.|Work through that step again\.", review.hint)
        answer = case.answer.replace(",", "")
        if answer in re.findall(r"\d+(?:\.\d+)?", review.hint):  # only as a number that was in view
            in_view = " ".join([case.problem, *steps[: review.bad_step]]).replace(",", "").lower()
            words = dict(enumerate(leaks.NUMBER_WORDS.split())).get(float(answer), answer)
            assert re.search(f"{answer}|{words}", in_view)
    assert planted > 500 and found > 0.97 * planted


# Arithmetic


def random_sum(rng, depth):
    """(text, value, how tightly it binds), with only the brackets that it needs."""
    if depth == 0:
        text = str(rng.randrange(1, 10 ** rng.choice([1, 2, 3]))) + rng.choice(["", "", ".5", ".07"])
        return text, Fraction(text), 3
    (a, x, left), (b, y, right) = (random_sum(rng, rng.randrange(depth)) for _ in range(2))
    sign = rng.choice("+-*/" if y else "+-*")
    binds = 1 if sign in "+-" else 2
    value = x + y if sign == "+" else x - y if sign == "-" else x * y if sign == "*" else x / y
    a, b = f"({a})" if left < binds else a, f"({b})" if right <= binds else b
    spelling = rng.choice({"*": ["*", "×", "x", "\\times"], "/": ["/", "÷"], "-": "-−", "+": "+"}[sign])
    return f"{a} {spelling} {b}", value, binds


def test_random_sums_agree_with_fractions():
    rng = random.Random(0)
    for _ in range(1000):
        text, value, _ = random_sum(rng, 3)
        for off in (0, rng.choice([-2, 2])):
            thousandths = round(value * 1000) + off
            right = f"{'-' * (thousandths < 0)}{abs(thousandths) // 1000}.{abs(thousandths) % 1000:03}"
            (found,) = arithmetic.equations(f"So: {text} = {right} in all.")
            assert (found.value, found.holds) == (Fraction(thousandths, 1000), off == 0), text


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("He pays 3 x $1,200 = $3,600.", [True]),
        ("So \\(6 \\times 7 = 42\\) and \\[ 42 + 5 = \\boxed{48} \\]", [True, False]),
        ("- 6*7=42\n* 2+2=4\n3. 1+1=2", [True, True, True]),
        ("It is 24 x (1/6) = 4, for a total of 4+4=8.", [True, True]),
        ("10/3=3.33, 10/3=3.4, 10/3=3", [True, False, False]),
        ("0.1+0.2=0.30000000000000000000, 1.000000000000000000001*1=1.000000000000000000001", [True, True]),
        ("2+3=4+1", []),
        ("7/2=3 r1, 7/2=3 1/2, 7/2=3 and 1/2, 1/4=25%, 100/5=5A/5, 3*30=30 + M, 60*30=1 800", []),
        ("x2+3=9; 4 apples - 1 + 2 = 5; 60 boys x 2/3 = 40; 20% of 5+5=2; 3 / 1/4 = 12", []),
        ("1/0=1; 2**3=8; 9**9**9**9=1; 7//2=3; 2(3+4)=14; x=5; ...+1=2", []),
        ("(" * 199 + "1+1=2 and " + "9" * 5000 + "+1=3", []),
    ],
    ids=range(11),
)
def test_only_whole_plain_sums_are_judged(text, holds):
    assert [found.holds for found in arithmetic.equations(text)] == holds

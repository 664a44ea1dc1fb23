"""Countdown: its verifier against reasoning-gym's scorer, and its problems."""

import itertools
import random
from fractions import Fraction

import pytest

from examples import countdown
from tests.fixtures.tiny import read_jsonl

ROW = {"numbers": [18, 8, 2], "target": 24}
RETRY = "<|explore|>Try again.<|continue|>"


def checked(attempt):
    return f"{attempt}<|reflect|>{countdown.verifier(attempt, '', ROW)[1]}"


@pytest.mark.parametrize(
    ("response", "right", "reason"),
    [
        ("18+8-2", True, "18 + 8 = 26\n26 - 2 = 24 vs 24: yes"),
        ("So it is 8 - (2 - 18).", True, "2 - 18 = -16\n8 - -16 = 24 vs 24: yes"),
        ("18+8/2", False, "8 / 2 = 4\n18 + 4 = 22 vs 24: no"),
        ("18*(2/8)", False, "2 / 8 = 1/4\n18 * (1/4) = 9/2 vs 24: no"),
        ("18+8-3", False, "[18, 8, 3] vs [18, 8, 2]: no"),
        ("18+8-2-0", False, "[18, 8, 2, 0] vs [18, 8, 2]: no"),
        ("24", False, "not an expression: no"),
        ("18**8**2", False, "not an expression: no"),
        ("18 8 2", False, "not an expression: no"),
        ("(" * 5000 + "18+8-2" + ")" * 5000, False, "not an expression: no"),
        (checked("18+8+2") + RETRY + checked("18+8-2"), True, "18 + 8 = 26\n26 - 2 = 24 vs 24: yes"),
        (checked("18+8-2") + RETRY + checked("18*(2/8)"), False, "2 / 8 = 1/4\n18 * (1/4) = 9/2 vs 24: no"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_verifier_works_out_the_last_attempt(response, right, reason):
    assert countdown.verifier(response, "", ROW) == (right, reason)


def test_the_verifier_agrees_with_reasoning_gyms_scorer_before_and_after_its_reason():
    score = pytest.importorskip("reasoning_gym").get_score_answer_fn("countdown")
    rng, verdicts = random.Random(0), []
    for _ in range(400):
        numbers = [rng.randint(1, 4) for _ in range(3)]
        row = {"numbers": sorted(numbers, reverse=True), "target": rng.randint(1, 5)}
        numbers[0] += rng.random() < 0.1
        shape = rng.choice(["{0}{3}{1}{4}{2}", "({0}{3}{1}){4}{2}", "-{0}{3}({1}{4}{2})"])
        text = shape.format(*numbers, *rng.choices("+-*/", k=2))
        right, reason = countdown.verifier(text, "", row)
        assert right == (score(text, {"metadata": row}) == 1) == reason.endswith("yes")
        assert countdown.verifier(f"{text}<|reflect|>{reason}", "", row) == (right, reason)
        verdicts.append(right)
    assert any(verdicts)


def test_putting_a_reference_in_one_order_keeps_its_value():
    def value(text):
        return countdown.work_out(countdown.ast.parse(text, mode="eval").body, [])

    shapes = ["{} + {} - {}", "-{} + {}*{}", "{}*{}/{}", "{}*({} - {})", "({} + {})/{}", "{}/{} - {}"]
    for shape, numbers in itertools.product(shapes, itertools.permutations([2, 9, 18])):
        assert value(countdown.in_one_order(shape.format(*numbers))) == Fraction(
            value(shape.format(*numbers))
        )
    assert countdown.in_one_order("2 - 8 + 18") == countdown.in_one_order("18 + 2 - 8") == "18+2-8"


def test_no_numbers_and_target_are_in_two_splits(tmp_path, monkeypatch):
    pytest.importorskip("reasoning_gym")
    monkeypatch.setattr(countdown, "PROBLEMS", 1000)
    countdown.main(["--out", str(tmp_path)])
    rows = [row for path in tmp_path.iterdir() for row in read_jsonl(path)]
    assert len({(*sorted(row["numbers"]), row["target"]) for row in rows}) == len(rows) == 1000
    assert all(len(row["numbers"]) == 3 and max(row["numbers"]) <= 20 and row["target"] <= 60 for row in rows)
    assert len(read_jsonl(tmp_path / "countdown.jsonl")) == 500

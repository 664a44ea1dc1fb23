"""Layouts that data sets are published in, and how the columns of a row travel with it."""

import datetime
import json
import math
import random
from decimal import Decimal

import pytest

from sample import Sampling
from support.data.problems import Problem, read_problems
from support.data.responses import Response, ungraded
from support.errors import UserError
from tests.fixtures.tiny import shared, write_jsonl

NEED = {"problems": ["problem", "answer"], "demonstrations": ["problem"], "responses": ["answer"]}
OPTIONS = "q\n\n(A) 5\n(B) 0\n(C) 7\n\nThe final answer is the letter of the correct option."
THOUGHT = "<think>\nBecause.\n</think>\n\nr"
FLAGS = {
    "bare_answer_beside_traces.parquet": {"answer_field": "solution"},
    "bare_answer_in_solution.parquet": {"answer_field": "solution"},
    "messages_beside_solution.parquet": {"response_field": "messages"},
    "verl_gold_is_object.parquet": {"verifier": "mine:check"},
}


@pytest.fixture
def read(tmp_path):
    def read(*rows, use="problems", **flags):
        return read_problems([str(write_jsonl(tmp_path / "a.jsonl", rows))], Sampling(**flags), NEED[use])

    return read


def chat(*texts, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, (roles[index % 2], text), strict=True)) for index, text in enumerate(texts)]


def test_the_reported_files():
    for name, expected in json.loads(shared("reports/expected.json").read_text()).items():
        source, need = [str(shared(f"reports/{name}"))], NEED[expected.pop("use")]
        found = read_problems(source, Sampling(**FLAGS.get(name, {})), need)[0]
        assert expected.items() <= (found.row() | found.extra).items(), name
        for flag in FLAGS.get(name, {}).keys() - {"response_field"}:
            with pytest.raises(UserError, match="--" + flag.replace("_", "-")):
                read_problems(source, Sampling(), need)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("q\n1", "r")},
        {"messages": json.dumps(chat("q\n1", "r"))},
        {"messages": chat([{"type": "text", "text": "q"}, {"type": "text", "text": "1"}], "r")},
        {"conversations": chat("q\n1", "r", roles=("human", "gpt"), keys=("from", "value"))},
        chat("q\n1", "r"),
        {"prompt": chat("q\n1"), "completion": chat("q\n1", "r")[1:]},
        {"prompt": "q\n1", "completion": "r"},
        {"instruction": "q", "input": 1, "output": "r"},
        {"instruction": "q\n1", "input": "", "response": ["r"]},
    ],
)
def test_demonstrations(read, row, capsys):
    assert [(p.problem, p.extra) for p in read(row, use="demonstrations")] == [("q\n1", {"response": "r"})]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "row, expected",
    [
        ({"prompt": chat("q"), "label": 4}, Problem("q", "4")),
        ({"problem": "q", "solution": r"\boxed{4}", "label": 1}, Problem("q", "4", r"\boxed{4}")),
        ([*chat("q"), {"role": "assistant", "ground_truth": {"value": "4"}}], Problem("q", "4")),
        ({"question": "q", "instruction": "Solve: q", "answer": 4}, Problem("q", "4")),
        ({"problem": "q", "answer": r"We add. So \boxed{4}."}, Problem("q", "4", r"We add. So \boxed{4}.")),
        ({"problem": "q", "answer": [1, 2.0], "solution": ["s", "t"]}, Problem("q", "1, 2", "s")),
        ({"problem": "q", "answer": '["4"]'}, Problem("q", "4")),
        ({"problem": "q", "answer": "[1, 2]"}, Problem("q", "[1, 2]")),
        ({"problem": "q", "answer": '["4"]', "grading": "python"}, Problem("q", '["4"]', grading="python")),
    ],
)
def test_answers(read, row, expected):
    assert read(row) == [expected]


@pytest.mark.parametrize(
    "row, letter",
    [
        ({"choices": ["5", "0", "7"], "answer": 0}, "A"),
        ({"choices": ["5", "0", "7"], "label": "2"}, "C"),
        ({"choices": "[5, 0, 7]", "answer": "1.0"}, "B"),
        ({"choices": [5, 0, 7], "answer": "7"}, "C"),
        ({"options": {"b": 0, "a": 5, "c": 7, "d": None}, "answer": None, "label": "B"}, "B"),
        ({"options": ["A)5", "B) 0", "C. 7"], "correct": "B"}, "B"),
    ],
)
def test_options(read, row, letter):
    assert read({"question": "q"} | row) == [Problem(OPTIONS, letter, grading="choice")]


def test_named_fields_keep_their_options(read, capsys):
    row = {"stem": "q", "choices": [5, 0, 7], "key": 1}
    assert read(row, problem_field="stem", answer_field="key") == [Problem(OPTIONS, "B", grading="choice")]
    assert "where 0 is A" in capsys.readouterr().err
    (found,) = read(row, problem_field="stem", answer_field="key")
    assert read(found.row(), problem_field="stem", answer_field="key") == [found]


@pytest.mark.parametrize(
    "row, words",
    [
        ({"question": "q", "choices": ["5", "0", "7"], "answer": "0"}, "not clearly one.*--answer-field"),
        ({"question": "q", "choices": ["5", "0", "7"], "answer": 3}, "not clearly one.*--answer-field"),
        ({"question": "q", "choices": {"x": 1}, "answer": "A"}, "choices must be a JSON list"),
        ({"question": "q", "solution": "4"}, "--answer-field solution"),
        ({"question": "q", "answer": {"n": 4}}, "needs --verifier"),
        ({"prompt": "q", "completion": "r", "label": True}, "no answer.*--answer-field"),
        ({"messages": chat("q", r"\boxed{4}")}, "no answer.*--answer-field"),
        ({"prompt": repr(chat("q")), "answer": 4}, "save it as JSON"),
        ({"messages": chat([{"type": "image"}]), "answer": 4}, "expected text"),
    ],
)
def test_a_guess_is_refused(read, row, words):
    with pytest.raises(UserError, match=words):
        read(row)


def test_a_solution_with_several_boxes(read, capsys):
    solutions = [r"\boxed{1} or \boxed{3}", r"\boxed{1-b}, or \boxed{-b+1}", r"\boxed{3}. Or \boxed{-3}"]
    found = read(*({"problem": "q", "solution": solution} for solution in solutions))
    assert [problem.answer for problem in found] == ["1, 3", "1-b"]
    assert "skipped 1 of 3 rows: the solution has several boxes that differ" in capsys.readouterr().err


@pytest.mark.parametrize("use, response", [("problems", {}), ("responses", {"response": "r"})])
def test_golds_that_are_no_answers_are_skipped_and_counted(read, capsys, use, response):
    bad = ["proof", "NotFound", "NaN", "n/a", "NA", "inf", "-", "#DIV/0!", "#N/A", "#NAME?", "=A1*2"]
    bad += [r"\frac{1", "The answer is 4.", "about 4", "First we add the two numbers. " * 8]
    good = ["none", "Na", "4", "October 30"]
    found = read(*({"problem": "q", "answer": answer} | response for answer in bad + good), use=use)
    assert [problem.answer for problem in found] == good
    assert f"skipped {len(bad)} of {len(bad + good)} rows" in capsys.readouterr().err


def test_a_verifier_gets_any_gold_but_a_spreadsheets_error(read):
    found = read(*({"problem": "q", "answer": gold} for gold in ("-", "#REF!", "NaN")), verifier="mine:check")
    assert [problem.answer for problem in found] == ["-", "NaN"]


def test_our_own_fields_stay_text(read):
    for text in (json.dumps(chat("q", "r")), repr(chat("q"))):
        (found,) = read({"problem": text, "answer": 4, "response": text})
        assert found.problem == found.extra["response"] == text


def test_which_field_is_the_response(read):
    row = {"problem": "q", "answer": 4, "messages": chat("q", "r"), "tries": ["a", "b"]}

    def responses(row, **how):
        return [problem.extra.get("response") for problem in read(row, **how)]

    assert responses(row) == responses(row | {"solution": "s"}, use="demonstrations") == [None]
    assert responses(row, use="responses") == responses(row, response_field="messages") == ["r"]
    assert responses(row, response_field="tries", limit=1) == ["a", "b"]
    with pytest.raises(UserError, match="--response-field trace is not among"):
        read(row, response_field="trace")
    with pytest.raises(UserError, match="not followed by one reply"):
        read({"messages": [*chat("q", "r"), {"role": "tool", "content": "4"}]}, use="demonstrations")


def system(text):
    return [{"role": "system", "content": text}]


@pytest.mark.parametrize(
    "row, text",
    [
        (
            {"prompt": system("x is 2.") + chat("x+x?"), "reward_model": {"ground_truth": 4}},
            "x is 2.\n\nx+x?",
        ),
        ({"messages": chat("x is 2.", "OK.", "x+x?")}, "User: x is 2.\n\nAssistant: OK.\n\nUser: x+x?"),
        ({"messages": system("You are a helpful assistant.") + chat("x+x?")}, "x+x?"),
        ({"question": "x+x?", "system": "x is 2."}, "x is 2.\n\nx+x?"),
        ({"instruction": "x+x?", "history": [["x is 2.", "OK."]]}, "x is 2.\nOK.\n\nx+x?"),
        ({"problem": "x+x?", "context": "x is 2."}, "x is 2.\n\nx+x?"),
        ({"problem": "x is 2. x+x?", "context": "x is 2."}, "x is 2. x+x?"),
        ({"question": "x+y?", "context": ["x is 1.", "y is 3."]}, "x is 1.\ny is 3.\n\nx+y?"),
        ({"question": "3.7?", "instruction": "Round it."}, "Round it.\n3.7?"),
        ({"input": "2", "instruction": "Add 2 to it."}, "Add 2 to it.\n2"),
        ({"prompt": "Add these.", "input": "3 1"}, "Add these.\n3 1"),
        ({"problem": "x+x?", "input": "Solve this: x+x? Be brief."}, "x+x?"),
        ({"body": "y is x.", "question": "x+y?", "context": "x is 2."}, "x is 2.\n\ny is x. x+y?"),
        ({"problem": "x+x?", "body": "x is 2.", "question": "x+x?"}, "x is 2. x+x?"),
        ({"problem": "x is 2. x+x? Add.", "body": "x is 2.", "question": "x+x?"}, "x is 2. x+x? Add."),
    ],
)
def test_the_model_sees_all_that_a_question_rests_on(read, row, text, capsys):
    (found,) = read(row | {"answer": 4})
    assert found == Problem(text, "4")
    assert read(found.row()) == [found] and not capsys.readouterr().err


def test_a_system_turn_that_the_flag_gives_is_not_repeated(read):
    assert read({"prompt": system("s") + chat("q"), "answer": 4}, system="s") == [Problem("q", "4")]


@pytest.mark.parametrize(
    "layout", [{"body": "b", "question": "r"}, {"code": "c", "input": "1", "output": "2"}]
)
def test_a_layout_never_replaces_a_rows_own_problem(read, layout):
    row = {"problem": "Add 3 and 1.", "answer": 4} | layout
    with pytest.raises(UserError, match="line 1: its problem and its other fields differ.*--problem-field"):
        read(row)
    assert read(row, problem_field="problem") == [Problem("Add 3 and 1.", "4")]


def test_a_reply_to_a_later_turn_is_not_taught_as_the_reply_to_the_first(read):
    row = {"prompt": "1+1?", "messages": chat("1+1?", "It is 2.", "Twice that?", "4")}
    with pytest.raises(UserError, match="the reply is to a later turn"):
        read(row, use="demonstrations")
    (found,) = read(row, use="demonstrations", problem_field="messages")
    assert found.problem.endswith("It is 2.\n\nUser: Twice that?") and found.extra == {"response": "4"}


def test_a_demand_for_an_answer_line_goes_unless_a_verifier_may_want_it(read):
    text = (
        "Think first. End with a line of the form Answer: $Answer (no quotes).\n\nq\n\n"
        'Write it on a new line after "Answer:".'
    )
    assert read({"prompt": text, "answer": 4})[0].problem == "q"
    assert read({"prompt": text, "answer": 4}, verifier="mine:check")[0].problem == text
    text = 'What is 2+2? Put it on a line after "Answer:".\nBe brief.'
    assert read({"prompt": text, "answer": 4}, verifier="builtin")[0].problem == text


def test_a_verifier_gets_objects_and_lists_as_json(read):
    golds = [{"n": [1, 2], "é": "####"}, ["a, b", "c"], [[1], [2]]]
    found = read(*({"problem": "q", "answer": gold} for gold in golds), verifier="mine:check")
    assert [json.loads(problem.answer) for problem in found] == golds


@pytest.mark.parametrize("gold", ["####\n#S E\n####", "a #### b", "  #\n ##\n", "#S#\n#### 4"])
def test_a_verifier_gets_its_gold_whole(read, gold):
    (found,) = read({"problem": "q", "answer": gold}, verifier="mine:check")
    assert (found.answer, found.solution) == (gold, "")
    assert read(found.row(), verifier="mine:check") == [found]


def test_a_verifier_gets_the_number_of_a_gsm8k_row(read):
    row = {"question": "q", "answer": "The # is <<1=1>>1.\n#### 1,000"}
    assert read(row, verifier="mine:check") == read(row) == [Problem("q", "1,000", "The # is 1.")]


def test_with_a_verifier_a_prompt_keeps_its_instruction_and_gains_no_box(read):
    text = 'q Let\'s think step by step and output the final answer after "####".'
    for row, flags in (
        ({"prompt": text, "answer": 4}, {}),
        ({"messages": chat(text), "answer": 4}, {}),
        ({"prompt": chat(text), "reward_model": {"ground_truth": 4}}, {}),
        ({"task": text, "answer": 4}, {"problem_field": "task"}),
    ):
        assert read(row, **flags)[0].problem == "q"
        assert read(row, verifier="mine:check", **flags)[0].problem == text
    row = {"question": "q", "final_answer": ["1, 2"], "is_multiple_answer": True, "unit": "cm"}
    assert "box" in read(row)[0].problem and "box" not in read(row, verifier="mine:check")[0].problem


def test_an_answer_that_is_one_options_letter_and_anothers_text(read, capsys):
    row = {"question": "q", "options": ["an", "the", "a"]}
    with pytest.raises(UserError, match="a is not clearly one option.*capital letters"):
        read(row | {"answer": "a"})
    assert [p.answer for p in read(*(row | {"answer": gold} for gold in ("the", "A", "b")))] == [
        "B",
        "A",
        "b",
    ]
    assert read({"question": "q", "options": ["a", "an"], "answer": "a"})[0].answer == "A"
    assert not capsys.readouterr().err
    row = {"question": "q", "options": ["O", "A"], "answer": "A"}
    found = read(row, row | {"answer": "(A)"}, row | {"answer_index": 0})
    assert [problem.answer for problem in found] == ["(A)", "A"]
    assert "skipped 1 of 3 rows: the answer is one option's letter" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"choices": [5, 0, 7]}])
@pytest.mark.parametrize(
    "row, before",
    [
        ({"instruction": "Choose.", "input": "q"}, "Choose.\n"),
        ({"passage": "Text.", "question": "q"}, "Text.\n\n"),
        ({"Article": "Text.", "question": "q"}, "Text.\n\n"),
        ({"context": "Text.", "instruction": "Choose.", "input": "q"}, "Text.\n\nChoose.\n"),
        ({"context": "", "question": "q"}, ""),
    ],
)
def test_a_question_keeps_its_instruction_and_its_passage(read, row, before, options, capsys):
    (found,) = read(row | options | {"answer": "B"})
    assert found.problem == before + (OPTIONS if options else "q")
    assert read(found.row()) == [found] and not capsys.readouterr().err


@pytest.mark.parametrize("text", ["End with a line such as 'ANSWER: $LETTER'.\n\nq", "q Use <answer> tags."])
def test_a_problem_that_asks_for_another_form_needs_a_choice_of_grader(read, text):
    row = {"prompt": text, "answer": "A"}
    with pytest.raises(UserError, match="asks for a form other than a box; give --verifier"):
        read(row)
    assert read(row, verifier="builtin") == read(row, verifier="mine:check") == [Problem(text, "A")]


@pytest.mark.parametrize("name", ["problem", "answer", "solution", "response", "prefix"])
def test_a_text_has_a_limit(read, name):
    row = {"problem": "q", "answer": "4"}
    with pytest.raises(UserError, match=f"line 2: the {name} has 2,000,001 characters"):
        read(row, row | {name: "x" * 2_000_001})


def test_a_response_may_be_a_message(read):
    message = {"role": "assistant", "content": "r"}
    for held in (message, [message], [[message], "r"]):
        assert {p.extra["response"] for p in read({"answer": 4, "response": held}, use="responses")} == {"r"}
    with pytest.raises(UserError, match="--response-field; it is among text, id"):
        read({"answer": 4, "response": {"text": "r", "id": 1}}, use="responses")


def test_a_column_of_reasoning_joins_its_own_response_only(read):
    (found,) = read({"problem": "q", "answer": 4, "response": "r", "reasoning_content": "Because."})
    assert found.extra == {"response": THOUGHT}
    assert read(Response(found, "s", True, False).row())[0].extra["response"] == "s"


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "thinking"])
def test_a_reply_keeps_its_reasoning(read, name):
    turns = [*chat("q"), {"role": "assistant", name: "Because.", "content": "r"}]
    assert read({"messages": turns}, use="demonstrations")[0].extra == {"response": THOUGHT}


@pytest.mark.parametrize(
    "row, flags",
    [
        ({"problem": "q", "correct": "4"}, {"answer_field": "correct"}),
        ({"problem": "q", "correct": "4", "response": "r"}, {"answer_field": "correct"}),
        ({"problem": "q", "Score": 4}, {"answer_field": "score"}),
        ({"problem": "q", "answer": [4, 5]}, {"answer_field": "answer.0"}),
        ({"data": "q", "reward": {"gold": 4}}, {"problem_field": "data", "answer_field": "reward.gold"}),
        ({"data": {"text": "q"}, "answer": 4}, {"problem_field": "data.text"}),
    ],
)
def test_a_field_flag_means_the_same_for_the_files_that_we_make(read, row, flags):
    (problem,) = read(row, **flags)
    for _ in range(2):
        (problem,) = read(Response(problem, "r", True, False, 1).row() | {"data": "name"}, **flags)
        assert problem == Problem("q", "4")


@pytest.mark.parametrize("field", ["tries", "meta.tries", ""])
def test_a_list_of_responses_is_not_repeated_in_each_of_its_rows(read, field):
    texts = [f"try {n}." for n in range(5)]
    held = {"tries": {"tries": texts}, "meta.tries": {"meta": {"tries": texts}}, "": {"output": texts}}[field]
    row = {"problem": "q", "answer": "4", "id": 7} | held
    found = read(row, use="responses", response_field=field)
    assert all(problem.fields == row for problem in found)  # what a verifier gets
    written = [ungraded(problem).row() for problem in found]
    assert [[text for text in texts if text in json.dumps(row)] for row in written] == [[t] for t in texts]
    again = read(*written, use="responses", response_field=field)
    assert [(p.extra["response"], p.fields["id"]) for p in again] == [(text, 7) for text in texts]


def test_a_status_goes_with_a_prefix_and_is_otherwise_the_users_column(read):
    row = {"problem": "q", "answer": "4", "review_status": "done"}
    assert read(row)[0].row() == row
    (start,) = read({"problem": "q", "answer": "4", "prefix": "p", "any_status": 1, "response": "r"})
    assert "any_status" not in start.row() and ungraded(start).row()["any_status"] == 1


def test_columns_that_json_cannot_hold():
    fields = {"day": datetime.date(2020, 1, 2), "gap": math.nan, "cost": Decimal("1.5")}
    expected = {"problem": "q", "answer": "4", "day": "2020-01-02", "gap": None, "cost": 1.5}
    assert Problem("q", "4", fields=fields).row() == expected


@pytest.mark.parametrize("seed", range(20))
def test_own_columns_survive_every_stage(read, seed):
    rng = random.Random(seed)
    layouts = [
        {"Question": "q", "Answer": "so\n#### 4"},
        {"problem": "q", "answer": {"n": "#### 4"}, "level": "Level 2"},
        {"problem": "q", "choices": ["x", "y"], "answer": 1},
        {"prompt": chat("q"), "reward_model": {"ground_truth": {"n": [4]}}},
        {"instruction": "q", "input": "1", "label": 4},
        {"question": "q", "facts": ["f"], "target": True},
    ]
    columns = {"id": 7, "My Numbers": [1, {"a": None}], "data": {"x": 1}, "values": [3], "type": "t"}
    row = rng.choice(layouts) | dict(rng.sample(sorted(columns.items()), rng.randrange(5)))
    (start,) = (problem,) = read(row, verifier="mine:check")
    assert problem.fields == row and problem.source.endswith("a.jsonl")
    for _ in range(4):
        response = Response(problem, "r", True, False, 1).row() | {"data": "name"}
        added = rng.choice([response, problem.row() | {"prefix": "p", "reflect_status": 1}])
        (problem,) = read(added, verifier="mine:check")
        assert problem == start and row.items() <= problem.fields.items()
        assert problem.row().keys().isdisjoint({"response", "tokens", "prefix", "reflect_status"})
        assert problem.row().get("id") == row.get("id")

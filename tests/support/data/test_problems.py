"""Rows to problems: fields, golds, our own formats and merging."""

import random

import pytest

import coat
import rae
import sample
from support.data.problems import Problem, read_problems, text_key
from support.data.responses import Response, checker, ungraded
from support.errors import UserError
from support.settings import Common
from tests.fixtures.tiny import byte_tokenizer, write_jsonl

BOTH = ("problem", "answer")


@pytest.fixture
def read(tmp_path):
    """Read lists of rows as the files 0.jsonl, 1.jsonl and so on."""

    def read(*files, need=BOTH, **settings):
        paths = [str(write_jsonl(tmp_path / f"{number}.jsonl", rows)) for number, rows in enumerate(files)]
        return read_problems(paths, sample.Sampling(**settings), need)

    return read


@pytest.mark.parametrize(
    "row, expected",
    [
        ({" Question ": "q", "Final Answer": 0}, Problem("q", "0")),
        ({"problem": "q", "answer": "047", "level": "Level 3"}, Problem("q", "047", level=3)),
        ({"problem": "q", "answer": 1e22, "level": 2.0}, Problem("q", "1" + "0" * 22, level=2)),
        ({"problem": "q", "answer": False, "level": "hard"}, Problem("q", "false", "", "hard", "word")),
        ({"problem": "q", "gold": ["5"], "level": 2.5, "skip": True}, Problem("q", "5", level="2.5")),
        ({"question": "q", "answer": "1+1=<<1+1=2>>2\n#### 2"}, Problem("q", "2", "1+1=2")),
        ({"problem": "q", "solution": r"\boxed{2}. \boxed{2}"}, Problem("q", "2", r"\boxed{2}. \boxed{2}")),
        ({"problem": "q", "answer": "'####'", "grading": "python"}, Problem("q", "'####'", grading="python")),
        ({"prompt": [{"role": "user", "content": "q"}], "ground_truth": 1}, Problem("q", "1")),
    ],
)
def test_fields_are_detected(read, row, expected):
    assert read([row]) == [expected]


def test_named_fields_beat_detected_ones(read):
    rows = [{"problem": "no", "answer": "1", "Task Text": "q", "meta": {"Golds": ["2", "3"]}}]
    assert read(rows, problem_field="task text", answer_field="meta.golds.1") == [Problem("q", "3")]
    with pytest.raises(
        UserError, match="line 1: --answer-field x is not .* problem, answer, task_text, meta"
    ):
        read(rows, answer_field="x")
    with pytest.raises(UserError, match="--problem-field meta.x is not among the fields golds"):
        read(rows, problem_field="meta.x")


@pytest.mark.parametrize(
    "row, words",
    [
        ({"text": "q", "answer": "1"}, "no problem among the fields text, answer; see --problem-field"),
        ({"problem": "q", "result": "1"}, "no answer among the fields problem, result; see --answer-field"),
        ({"problem": " ", "answer": "1"}, "the problem is empty"),
        ({"problem": "q", "answer": "", "response": r"\boxed{1}"}, "the answer is empty"),
        ({"problem": {"a": 1}, "answer": "1"}, "expected text or a number"),
        ({"problem": "q", "answer": "1", "Answer": "2"}, "two fields are named answer"),
        ({"problem": "q", "answer": "1", "grading": "maths"}, "unknown grading 'maths'; did you mean math"),
        ({"problem": "q", "answer": "1", "grading": "math:tolerance=-1"}, "unknown grading"),
    ],
)
def test_a_malformed_row_is_an_error(read, row, words):
    with pytest.raises(UserError, match=f"0.jsonl, line 2: {words}"):
        read([{"problem": "fine", "answer": "1"}, row])


def test_bad_golds_are_skipped_and_counted(read, capsys):
    rows = [{"problem": "q", "answer": gold} for gold in ("1", None, "{1", " ", "May 3", "1", "May 3", "{1")]
    assert [problem.answer for problem in read(rows)] == ["1", "May 3", "1", "May 3"]
    skipped, note = capsys.readouterr().err.splitlines()
    assert skipped.endswith(
        "skipped 4 of 8 rows: the answer is empty (2, first at line 2); "
        "the answer's braces do not balance (2, first at line 3)"
    )
    assert note.endswith("matched as text (2, first at line 5)")
    with pytest.raises(UserError, match="no usable rows: the answer is empty"):
        read(rows[1:4])


def test_golds_are_not_checked_when_we_do_not_grade(read, capsys):
    rows = [{"problem": "q", "answer": "{1"}, {"problem": "r"}]
    assert len(read(rows, verifier="mine:check")) == len(read(rows, need=["problem"])) == 2
    assert not capsys.readouterr().err


def test_limit_is_for_each_source_and_stops_reading(read):
    files = [[{"problem": f"{name}{n}", "answer": n} for n in range(2)] + ["not a row"] for name in "ab"]
    assert [problem.problem for problem in read(*files, limit=2)] == ["a0", "a1", "b0", "b1"]
    assert read() == []
    with pytest.raises(UserError, match="0.jsonl has no rows"):
        read([])


def test_sources_merge_without_duplicates(read, capsys):
    plain, spaced = {"problem": "x + 1", "answer": "1"}, {"question": " x+1\n", "answer": "1"}
    states = [plain | {"prefix": "p", "reflect_status": status} for status in (1, -1, "+1")]
    found = read([plain, plain], [spaced, plain | {"prefix": "", "reflect_status": 0}, *states])
    assert [problem.extra.get("reflect_status") for problem in found] == [None, 1, -1]
    first, second = capsys.readouterr().err.splitlines()
    assert "0.jsonl: skipped 1 of 2 rows: a duplicate" in first and "1.jsonl: skipped 3 of 5" in second
    assert len(read([plain, plain])) == 2  # one source is taken as it is
    assert text_key("a\xa0b\r\n c") == text_key("abc") != text_key("ab")


def test_repeated_samples_in_one_file_survive_a_merge(read):
    a, b = ({"problem": "q", "answer": "1", "response": text} for text in "ab")
    assert [problem.extra["response"] for problem in read([a, a], [a, b, b])] == list("aabb")


def test_released_layouts(read):
    query = coat.PAPER_PROMPT.replace(coat.PLACE, "1+1?")
    for field in ("", "query"):
        (shown,) = read(
            [{"query": query, "response": "2", "type": "I"}], need=["problem"], problem_field=field
        )
        assert coat.problem_and_prefix(shown) == ("1+1?", "")
        assert (shown.extra["response"], shown.extra["type"]) == ("2", "I")
    (start,) = read([{"query": f"{query}3{coat.REFLECT}", "answer": "2", "reflect_status": -1}])
    assert coat.problem_and_prefix(start) == ("1+1?", f"3{coat.REFLECT}")
    assert (start.answer, rae.reflect_status(start)) == ("2", -1)


def test_in_a_table_empty_cells_are_absent_and_lists_are_json(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(
        "Problem,Answer,Level,Grading,Response,Finished,Tokens,Response IDs\n"
        'q,"[1, 2]",3,,a,FALSE,2.0,"[4, 5]"\n'
        "r,0,,,,,,\n"
    )
    assert [ungraded(problem).graded(checker()) for problem in read_problems([str(path)], Common())] == [
        Response(Problem("q", "[1, 2]", level=3), "a", False, False, 2, [4, 5]),
        Response(Problem("r", "0"), "", True, False),
    ]


def test_half_a_character_does_not_reach_the_tokenizer(read):
    (found,) = read([{"query": "a\ud83d 😀", "answer": "1", "response": "\udc00"}])
    assert found.problem == found.extra["query"] == "a\ufffd 😀"
    assert byte_tokenizer().encode(found.problem + found.extra["response"]).ids


@pytest.mark.parametrize("seed", range(5))
def test_what_we_write_reads_back_unchanged(read, seed):
    rng = random.Random(seed)
    pieces = [*"ab1 \n\u2028\x85\xa0é[{", "####", "<<1>>", " (cm)", r"\boxed{3}", "Level 2"]
    pieces.append(r"Let's think step by step and output the final answer within \boxed{}.")
    golds = [("025", "math"), ("9 (cm)", "math"), ("4.2", "math:tolerance=0.1"), ("C", "choice")]
    golds += [("True", "word"), ("'#### 1'", "python"), ("a, b", "table")]

    def text():
        return "".join(rng.choices(pieces, k=rng.randrange(6)))

    written = []
    for answer, grading in rng.choices(golds, k=40):
        level = rng.choice([None, 0, 4, "Level ?"])
        problem = Problem(f"{text()}q{text()}", answer, text().strip(), level, grading)
        written.append(Response(problem, text(), rng.random() < 0.5, False, rng.randrange(3), [1, 2]))
    found = read([response.row() for response in written])
    assert [ungraded(problem).graded(lambda *_: False) for problem in found] == written

"""The published layouts, read from the real files where they are kept beside the repository."""

import csv
import json
from collections import Counter

import pytest

from support.data.formats import data_name, read_rows
from support.data.layouts import BENCHMARKS, paper_figures
from support.data.problems import read_problems
from support.data.sources import NAMES
from support.errors import UserError
from support.settings import Common
from tests.fixtures.tiny import read_jsonl, shared, write_jsonl

# Each file's usable problems, its first answer, and its grading.
FILES = {
    "gsm8k/test.jsonl": (1319, "18", "math"),
    "gsm8k/train.jsonl": (4000, "72", "math"),
    "math500/test.jsonl": (500, r"\left( 3, \frac{\pi}{2} \right)", "math"),
    "math_train/train.jsonl": (3495, "0", "math"),  # one gold is empty, and four solutions box several
    "olympiadbench/test.jsonl": (675, "2", "math"),
    "amc23/test.jsonl": (40, "27", "math"),
    "aime24/test.jsonl": (30, "204", "math"),
    "svamp/test.jsonl": (1000, "145", "math"),
    "asdiv/test.jsonl": (2215, "9", "math"),
    "mawps/test.jsonl": (2065, "43", "math"),
    "folio/validation.jsonl": (204, "Uncertain", "word"),
    "boardgameqa/test.json": (1000, "unknown", "word"),
    "cruxeval/test.jsonl": (800, "[(4, 1), (4, 1), (4, 1), (4, 1), (2, 3), (2, 3)]", "python"),
    "strategyqa/dev.json": (229, "no", "word"),
    "tablebench/test.jsonl": (30, "1062", "table"),
    "mmlu_pro/test.jsonl": (600, "B", "choice"),
    "verl/train.parquet": (1207, r"\frac{3}{7}", "math"),  # one gold is empty, one has a stray brace
    "verl/test.parquet": (500, r"\left( 3, \frac{\pi}{2} \right)", "math"),
    "openmathinstruct2/train.jsonl": (2, "2", "math"),
    "numinamath_cot/train.jsonl": (3, r"\frac{13}{6}", "math"),
}
# All that a problem's text may depend on, in the layouts that we word ourselves.
ASKED = {
    "olympiadbench/test.jsonl": "question context unit is_multiple_answer error",
    "folio/validation.jsonl": "premises conclusion",
    "boardgameqa/test.json": "question",
    "cruxeval/test.jsonl": "code input",
    "strategyqa/dev.json": "question",
    "tablebench/test.jsonl": "table question qtype",
    "mmlu_pro/test.jsonl": "question options category",
}


def load(*files):
    return read_problems([str(shared(f"data/{file}")) for file in files], Common())


def one(tmp_path, row):
    return read_problems([str(write_jsonl(tmp_path / "a.jsonl", [row]))], Common())[0]


@pytest.mark.parametrize("file", FILES)
def test_each_file_is_read_and_reads_back_from_our_layout(file, tmp_path):
    found = load(file)
    assert (len(found), found[0].answer, found[0].grading) == FILES[file]
    path = write_jsonl(tmp_path / "ours.jsonl", [problem.row() for problem in found])
    assert read_problems([str(path)], Common()) == found


@pytest.mark.parametrize("file", ASKED)
def test_no_answer_proof_or_fact_reaches_the_problem(file, tmp_path):
    rows = [
        {name: value if name in ASKED[file].split() else ["SECRET"] for name, value in row.items()}
        for _, row in read_rows(str(shared(f"data/{file}")))
    ]
    masked = read_problems([str(write_jsonl(tmp_path / "a.jsonl", rows))], Common(), need=["problem"])
    assert [problem.problem for problem in masked] == [problem.problem for problem in load(file)]


@pytest.mark.parametrize("file", ASKED)
def test_a_csv_of_a_benchmark_gives_the_same_problems(file, tmp_path):
    rows = [row for _, row in read_rows(str(shared(f"data/{file}")))][:6]
    with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(rows[0])
        for row in rows:
            writer.writerow(json.dumps(v) if isinstance(v, list | dict) else v for v in row.values())
    assert read_problems([str(tmp_path / "a.csv")], Common()) == load(file)[:6]


def test_names_lead_to_their_files(monkeypatch):
    monkeypatch.setenv("NANOSATORI_DATA", str(shared("data")))
    assert BENCHMARKS.keys() <= NAMES.keys()
    for name, (file, _) in NAMES.items():
        shared(f"data/{file}")
        assert read_problems([name], Common(limit=1))[0].answer == FILES[file][1]
        assert data_name(name) == file.partition("/")[0]


def test_word_problems_keep_their_text_and_working():
    raw, found = read_jsonl(shared("data/asdiv/test.jsonl")), load("asdiv/test.jsonl")
    assert [problem.problem for problem in found] == [f"{row['body']} {row['question']}" for row in raw]
    assert (found[1].answer, found[1].solution) == ("15", "6+9=15")
    assert not any("<<" in p.solution or "####" in p.solution for p in load("gsm8k/test.jsonl"))


def test_labels_levels_and_tolerances():
    assert {problem.answer for problem in load("strategyqa/dev.json")} == {"yes", "no"}
    assert {problem.answer for problem in load("folio/validation.jsonl")} == {"True", "False", "Uncertain"}
    assert {problem.level for problem in load("math_train/train.jsonl")} == {1, 2, 3, 4, 5, "Level ?"}
    assert "025" in {problem.answer for problem in load("aime24/test.jsonl")}
    olympiad = load("olympiadbench/test.jsonl")
    assert Counter(problem.grading for problem in olympiad) == {"math": 674, "math:tolerance=0.1": 1}
    assert sum("separated by commas." in problem.problem[-99:] for problem in olympiad) == 94


def test_verl_rows_are_bare_problems():
    assert not any("final answer within" in problem.problem for problem in load("verl/train.parquet"))
    assert load("verl/test.parquet", "math500/test.jsonl") == load("math500/test.jsonl")


def test_rows_outside_the_papers_subsets_are_counted(capsys):
    load("mmlu_pro/test.jsonl", "tablebench/test.jsonl")
    said = capsys.readouterr().err
    assert "six STEM categories (100," in said and "numerical reasoning (24," in said


@pytest.mark.parametrize(
    "row, beginning, answer",
    [
        (
            {"question": "Q?", "options": ["x", 2], "answer": "B", "category": "my own"},
            "Q?\n\n(A) x\n(B) 2\n\nThe final answer is the letter",
            "B",
        ),
        (
            {"premises": "P.\nR.", "conclusion": "C.", "label": "True"},
            "Premises:\nP.\nR.\n\nConclusion:\nC.",
            "True",
        ),
        ({"example": "Q?", "proof": "P.", "label": "proved"}, "Q?\n\nThe final answer is one word", "proved"),
        (
            {"code": "f = len", "input": "''", "output": "0"},
            "```python\nf = len\n```\n\nWhat does `f('')`",
            "0",
        ),
        (
            {"table": '{"columns": ["a"], "data": [["b|c"], [2.0]]}', "question": "Q?"}
            | {"qtype": "FactChecking", "answer": "2"},
            "| a |\n| --- |\n| b\\|c |\n| 2 |\n\nQ?",
            "2",
        ),
    ],
)
def test_wording(tmp_path, row, beginning, answer):
    problem = one(tmp_path, row)
    assert problem.problem.startswith(beginning) and problem.answer == answer


@pytest.mark.parametrize(
    "row, words",
    [
        ({"question": "q", "options": "a, b", "answer": "A"}, "options must be a JSON list"),
        ({"question": "", "options": ["a"], "answer": "A"}, "the problem is empty"),
        ({"question": "q", "table": "t", "qtype": "FactChecking", "answer": "1"}, "table must be"),
        ({"question": "q", "final_answer": ["1"], "is_multiple_answer": 0, "error": "x"}, "error must be"),
        ({"prompt": "q", "reward_model": 4}, "reward_model must be"),
    ],
)
def test_a_malformed_benchmark_row_is_named(tmp_path, row, words):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: {words}"):
        one(tmp_path, row)


def test_the_papers_figures_are_for_whole_benchmarks():
    assert paper_figures("gsm8k", 1319)[:2] == (93.2, 93.9)
    assert paper_figures("olympiadbench", 675) and paper_figures("folio", 204)
    for name, count in (("gsm8k", 100), ("strategyqa", 2780), ("mmlu_pro", 600), ("svamp", 1000)):
        assert paper_figures(name, count) is None
    rows = list(BENCHMARKS.values())
    for part, means in ((rows[:5], (62.6, 64.4)), (rows[5:], (60.4, 60.8))):  # as the paper prints them
        found = sum(row.satori for row in part) / len(part), sum(row.round2 for row in part) / len(part)
        assert found == pytest.approx(means, abs=0.06)

"""Bytes to rows: file types, encodings, tables as people save them, names and the hub."""

import codecs
import csv
import gzip
import io
import json
import random
import sys

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from support.data import formats, sources
from support.data.fields import nested, text_of
from support.data.formats import data_name, read_rows
from support.errors import UserError
from tests.fixtures.tiny import write_jsonl

ROWS = [{"problem": 'Zoë’s "café", 2 × 3;\nhow many?', "answer": "6"}, {"problem": "1 - 1", "answer": "0"}]


def table(rows=ROWS, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def jsonl(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parquet(rows=ROWS):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows) if isinstance(rows, list) else rows, stream)
    return stream.getvalue()


TEXTS = {
    "a.jsonl": jsonl,
    "a.json": lambda rows=ROWS: json.dumps(rows, ensure_ascii=False, indent=1),
    "held.json": lambda rows=ROWS: json.dumps(
        {"version": 2, "tags": ["x"], "data": rows}, ensure_ascii=False
    ),
    "spread.json": lambda rows=ROWS: "\n".join(json.dumps(row, indent=1) for row in rows),
    "a.csv": table,
    "a.tsv": lambda rows=ROWS: table(rows, "\t"),
}
SAVES = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 with no bom": lambda text: text.encode("utf-16-le"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, *fields):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [row for _, row in read_rows(str(tmp_path / name), *fields)]

    return read


@pytest.mark.parametrize("name", TEXTS)
def test_every_way_to_save_a_file_gives_the_same_rows(read, name):
    for how, save in SAVES.items():
        assert read(name, save(TEXTS[name]())) == ROWS, how
        assert read("misnamed.txt", save(TEXTS[name]())) == ROWS, how


@pytest.mark.parametrize(
    "encoding, text",
    [
        ("cp1251", "Сколько будет 2+2?"),
        ("cp1250", "Ile jabłek zostało? Oblicz długość"),
        ("cp1253", "Πόσο κάνει δύο και δύο"),
        ("gb18030", "一加一等于几？"),
        ("cp932", "xを求めよ"),
        ("cp949", "일 더하기 일은 얼마입니까"),
        *(("cp1252", text) for text in ("½ + ¼", "2×3×4", "6 ÷ 2", "x² + x³", "A £5 note", "5 µm", "é")),
    ],
)
def test_a_windows_code_page_is_read_however_late_it_shows(read, encoding, text):
    for above in (0, 1000):
        rows = [{"problem": "What is the sum of 1 and 5?", "answer": "6"}] * above
        rows.append({"problem": text, "answer": "6"})
        assert read("a.csv", table(rows).encode(encoding)) == rows


@pytest.mark.parametrize("seed", range(10))
def test_random_rows_round_trip(read, seed):
    rng = random.Random(seed)
    pieces = [*"ab1 ,;|\t\"'\\{}[]#é×中😀\n\u2028\x85\x0c", "\n\n", "answer", "\\frac{1}{2}"]

    def text():
        return "x" + "".join(rng.choices(pieces, k=rng.randrange(12))) + "y"

    rows = [{"problem": text(), "answer": text(), "note": text()} for _ in range(rng.randint(1, 70))]
    for name, write in (TEXTS | {"semicolons.csv": lambda rows: table(rows, ";")}).items():
        how = rng.choice([how for how in SAVES if how != "windows"])
        assert read(name, SAVES[how](write(rows))) == rows, (name, how)
    assert read("a.parquet", parquet(rows)) == rows


@pytest.mark.parametrize(
    "text",
    [
        "problem;answer\nq, r;6\n",
        "sep=;\nproblem;answer\nq, r;6\n",
        ' Problem , ANSWER \n"q, r", 6 \n',
        'Problem, set 3 "draft\n\nproblem,answer\n"q, r",6\n',
        "Week 1;\n;\nproblem;answer\n;\nq, r;6\n;\n",
        ',problem,answer,\n0,"q,\xa0r",6,\n',
        "problem|answer\nq, r|6\n\ufeffproblem|answer\n",
    ],
)
def test_tables_as_people_save_them(read, text):
    assert read("a.csv", text) == [{"problem": "q, r", "answer": "6"}]


def test_named_fields_find_the_header_under_a_title(read):
    text = "Blatt 3, Mai\nAufgabe;Ergebnis\nq;6\n"
    assert read("a.csv", text, "Aufgabe", "Ergebnis") == [{"aufgabe": "q", "ergebnis": "6"}]
    with pytest.raises(UserError, match="line 4: the answer 2,5 is ambiguous"):
        read("a.csv", text + "r;2,5\n", "Aufgabe", "Ergebnis")


def test_cells_may_be_long_or_empty_and_a_response_keeps_its_spaces(read):
    rows = [{"response": " a" * 200_000 + "\n", "answer": "1,234"}, {"response": "", "answer": "2"}]
    assert read("a.csv", table([row | {"level": ""} for row in rows])) == [r | {"level": None} for r in rows]


@pytest.mark.parametrize("delimiter", ",\t;")
def test_a_number_that_could_mean_two_things_is_refused(read, delimiter):
    for cell in ("(7)", "($1,234.50)", "(2.5%)", "7-", "2,5", "−2,50", "0,125", "1.234,5", "2,5 kg", "2,5%"):
        with pytest.raises(UserError, match="line 2: the answer .* is ambiguous"):
            read("a.csv", table([{"problem": "q", "answer": cell}], delimiter))
    rows = [{"problem": "q", "answer": cell} for cell in ("(1,2)", "2, 5", "$2,5$", "1,2,3", "-7", "(A)")]
    assert read("a.csv", table(rows, delimiter)) == rows


@pytest.mark.parametrize("units", [",,kg", "-,(in words),[m/s]", "no.,text,whole number"])
@pytest.mark.parametrize("total", [",Total,3", "Grand total:,,3", ',SUM,"1,003"'])
def test_rows_of_units_and_totals_are_skipped_with_a_note(read, capsys, units, total):
    found = read("a.csv", f"id,problem,answer\n{units}\n1,q,1\n2,sum,mus\n{total}\n")
    assert [row["answer"] for row in found] == ["1", "mus"]
    first, second = capsys.readouterr().err.splitlines()
    assert first.endswith("line 2: skipped as a row of units") and second.endswith(
        "line 5: skipped as a row of totals"
    )


@pytest.mark.parametrize("rows", ["cat,tac\ndog,god", "Name the capital of Peru.,Lima\n1+1,2", "q,1\nr,2"])
def test_a_short_first_problem_is_no_row_of_units(read, rows):
    assert len(read("a.csv", f"problem,answer\n{rows}\n")) == 2


def test_a_long_line_is_refused_without_being_read(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_LINE", 1000)
    stream = io.BufferedReader(io.BytesIO(b'{"a": 1}\n{"a": "' + b"x" * 1_000_000))
    stream.close = lambda: None
    with pytest.raises(UserError, match="a.jsonl, line 2: a line may have at most 1,000 characters"):
        list(formats.stream_rows(stream, "a.jsonl", ()))
    assert stream.tell() < 50_000
    (path := tmp_path / "a.json").write_text(json.dumps(ROWS * 100))  # an array on one line is many rows
    assert len(list(read_rows(str(path)))) == 200


@pytest.mark.parametrize("depth", [100, 600, 5000])
def test_nesting_has_a_limit(read, depth):
    assert len(read("a.jsonl", '{"a": ' + "[" * 99 + "]" * 99 + "}")) == 1
    text = "[" * depth + "]" * depth
    with pytest.raises(UserError, match="line 2: lists and objects are nested more than 100 deep"):
        read("a.jsonl", f'{{"a": 1}}\n{{"a": {text}}}\n')
    assert nested(f"[{text}]") == f"[{text}]"  # in a cell, it stays text


@pytest.mark.parametrize(
    "name, content, words",
    [
        ("a.csv", "problem;answer\nq;1,234\n", "line 2: the answer 1,234 is ambiguous"),
        ("a.csv", "problem;answer\nq;0.125\nq;1.234\n", "line 3: the answer 1.234 is ambiguous"),
        ("a.csv", "problem,answer\nq,2-Jan\n", "line 2: a spreadsheet"),
        ("a.csv", "problem,answer\nq,1.23457E+11\n", "line 2: a spreadsheet"),
        ("a.csv", "problem,Answer,answer\nq,1,2\n", "line 1: the header has two columns named answer"),
        ("a.csv", 'problem,answer\n"a\nb",1\nq,1,234\n', "line 4: the header has 2 cells, this row 3"),
        ("a.csv", "title\nproblem,answer\nq\n", "line 3: the header has 2 cells, this row 1"),
        ("a.csv", 'problem,answer\n"q,1\nr,2\n', "line 2: unbalanced quotes"),
        ("a.csv", "problem,answer\nсколько,1\n".encode("koi8_r"), "line 2: unknown or mixed encoding"),
        ("a.csv", "problem,answer\né,1\n".encode() + b"\xe9,2\n", "line 3: unknown or mixed encoding"),
        ("a.csv", b"problem,answer\n\xe9,2\n" + "é,1\n".encode(), "line 3: unknown or mixed encoding"),
        ("a.jsonl", '{"a": 1}\n\n{"a": \n{"a": 1}\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"a": \n{"a": 1}\n', "line 1: not valid JSON"),
        ("a.jsonl", '{"a": 1}\n{"b": 1, "b": 2}\n', "line 2: .* b is given twice"),
        ("a.jsonl", '["a"]\n{"a": 1}\n', "line 1: expected a JSON object"),
        ("a.json", '[\n{"a": 1},\n{"a": }\n]', r"not valid JSON.*\(line 3\)"),
        ("a.json", '[{"a": 1}, 2]', "row 2: expected a JSON object"),
        ("a.json", '{"train": [{"a": 1}], "test": [{"a": 1}]}', r"several arrays \(train, test\)"),
        pytest.param("a.json", "[" * 100_000, "nested more than", id="deep"),
        pytest.param("a.jsonl.gz", gzip.compress(jsonl().encode())[:-12], "damaged", id="cut gzip"),
        ("a.parquet", b"PAR1 and no more", "not a readable Parquet file"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.arrow", b"\xff\xff\xff\xff\xa0\x00", "is an Arrow file"),
        ("a.feather", b"ARROW1\x00\x00", "is an Arrow file"),
        (
            "a.json",
            '{"problem": {"3": "q", "5": "r"}, "answer": {"3": 1, "5": 2}}',
            "by its columns.*records",
        ),
        ("a.json", '{"question": ["q", "r"], "answer": [1, 2]}', "by its columns"),
        ("a.json", '{"0": {"problem": "q", "answer": 1}}', "or its index"),
        ("a.json", '{"columns": ["problem"], "index": [0], "data": [["q"]]}', "by its columns"),
        ("a.csv", "```csv\nproblem,answer\nq,1\n```\n", "Markdown fence"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_bad_file_is_named_with_the_row_and_the_cause(read, name, content, words):
    with pytest.raises(UserError, match=f"{name}.*{words}") as caught:
        read(name, content)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("seed", range(4))
def test_damaged_bytes_give_rows_or_a_message(read, seed):
    rng = random.Random(seed)
    for name, write in TEXTS.items():
        for save in SAVES.values():
            content = bytearray(save(write()))
            content[rng.randrange(len(content))] = rng.randrange(256)
            try:
                assert all(isinstance(row, dict) for row in read(name, content[: rng.randrange(300)]))
            except UserError as error:
                assert name in str(error)


def test_a_lone_row_that_holds_a_list_is_still_a_row(read):
    for row in ({"prompt": [{"role": "user", "content": "q"}]}, {"problem": "q", "steps": [{"text": "s"}]}):
        assert read("a.jsonl", jsonl([row])) == [row]
    row = {"messages": [{"role": "user", "content": "q"}], "tools": [{"name": "t"}]}
    assert read("a.jsonl", jsonl([row])) == [row]
    row = {"task": "q", "tests": [{"in": 1}], "tools": [{"name": "t"}]}
    assert read("a.jsonl", jsonl([row, row])) == [row, row]


def test_numbers_keep_their_value(read):
    spellings = {"27.0": "27", "1e22": "1" + "0" * 22, "1e-7": "0.0000001", "0": "0", "2.50": "2.5"}
    spellings |= {"100": "100", "false": "false", "NaN": "", "1e999999": "1E+999999"}
    spellings |= {"12345678901234567891.0": "12345678901234567891", "0." + "3" * 40: "0." + "3" * 40}
    rows = read("a.jsonl", "".join(f'{{"answer": {number}}}\n' for number in spellings))
    assert [text_of(row["answer"]) for row in rows] == list(spellings.values())
    narrow = pyarrow.table({"answer": pyarrow.array([0.1, None], "float32")})
    assert read("a.parquet", parquet(narrow)) == [{"answer": 0.1}, {"answer": None}]


def test_parquet_without_pyarrow_says_what_to_install(read, monkeypatch):
    content = parquet()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="pip install pyarrow"):
        read("a.parquet", content)


@pytest.mark.parametrize(
    "source, name",
    [
        ("gsm8k", "gsm8k"),
        ("gsm8k/train", "gsm8k"),
        ("/x/gsm8k/test.jsonl", "gsm8k"),
        ("/x/mine.csv.gz", "mine"),
        ("../validation.jsonl", "set"),
        ("runs/../test.jsonl", "work"),
        ("~/test.jsonl", "home"),
        ("/test.jsonl", "test"),
        (".mine.jsonl", "mine"),
        ("hf://datasets/openai/gsm8k/main/test-*.parquet", "gsm8k"),
    ],
)
def test_data_name(source, name, tmp_path, monkeypatch):
    (tmp_path / "set/work").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "set/work")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert data_name(source) == name


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """No data folder, and a hub that is the folder hub/owner/name. Returns the files fetched."""
    fetched = []

    def list_repo_files(repo, *, repo_type, revision):
        folder = tmp_path / "hub" / repo
        return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]

    def hf_hub_download(repo, name, *, repo_type, revision):
        assert repo_type == "dataset"
        fetched.append((name, revision))
        if not (path := tmp_path / "hub" / repo / name).exists():
            raise ConnectionError("offline\nand more lines")
        return str(path)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(sources, "ROOT", tmp_path / "checkout")
    monkeypatch.delenv("NANOSATORI_DATA", raising=False)
    monkeypatch.chdir(tmp_path)
    return fetched


def marks(source):
    return [row["mark"] for _, row in read_rows(source)]


def test_each_place_for_a_name_beats_the_one_after_it(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("NANOSATORI_DATA", str(tmp_path / "own"))
    (tmp_path / "math500").mkdir()  # a folder of that name hides nothing
    write_jsonl(tmp_path / "shared/data/math500/test.jsonl", [{"mark": "beside the checkout"}])
    for folder in ("hub/HuggingFaceH4/MATH-500", "checkout/data/math500", "own/math500"):
        write_jsonl(tmp_path / folder / "test.jsonl", [{"mark": folder}])
        assert marks("math500") == [folder]
    assert hub == [("test.jsonl", None)]


def test_a_name_is_the_local_file_that_is_read(hub, tmp_path):
    assert [sources.local_file(source) for source in ("math500", "", ".", "hf://datasets/a/b")] == [None] * 4
    path = write_jsonl(tmp_path / "checkout/data/math500/test.jsonl", [{"mark": 1}])
    assert sources.local_file("math500") == path and not hub


def test_tablebench_is_the_papers_revision(hub, tmp_path):
    write_jsonl(tmp_path / "hub/Multilingual-Multimodal-NLP/TableBench/TableBench_DP.jsonl", [{"mark": 1}])
    assert marks("tablebench") == [1] and hub[0][1] == "90593ad8af90f027f6f478b8c4c1981d9f073a83"


def test_hub_files_globs_folders_and_whole_repositories(hub, tmp_path):
    repo, path = tmp_path / "hub/me/set", "hf://datasets/me/set"
    for name in ("README.md", "dataset_infos.json", "data/train-00001-of-00002.jsonl"):
        write_jsonl(repo / name, [{"mark": 1}])
    write_jsonl(repo / "data/train-00000-of-00002.jsonl", [{"mark": 0}])
    assert next(read_rows(f"{path}@v2"))[0] == f"{path}/data/train-00000-of-00002.jsonl, line 1"
    assert hub == [("data/train-00000-of-00002.jsonl", "v2")]  # the second shard was not needed
    assert marks(path) == marks(f"{path}/data/") == [0, 1]

    write_jsonl(repo / "data/test-00000-of-00001.jsonl", [{"mark": 2}])
    assert marks(f"{path}/data/train-*.jsonl") == [0, 1]
    assert marks(f"{path}/data/test-00000-of-00001.jsonl") == [2]
    with pytest.raises(UserError, match=r"several sets.*data/test-\*.jsonl, data/train-\*.jsonl"):
        marks(path)


@pytest.mark.parametrize(
    "source, words",
    [
        ("gsm8", "did you mean gsm8k"),
        ("MATH-500", "did you mean math500"),
        ("qqq", "the benchmarks are gsm8k, math500"),
        ("absent.jsonl", "absent.jsonl: No such file"),
        (".", "Is a directory"),
        ("gsm8k", r"\(offline\).*save it as .*data/gsm8k/test.jsonl"),
        ("svamp", "get it from github.com/.*data/svamp/test.jsonl"),
        ("hf://datasets/me/set/a.csv", r"\(offline\).*pass its path"),
        ("hf://datasets/me/set/*.csv", "matches no data file"),
        ("hf://me/set", "expected hf://datasets/owner/name"),
    ],
)
def test_a_source_that_is_not_there_says_what_to_do(hub, source, words):
    with pytest.raises(UserError, match=words):
        marks(source)

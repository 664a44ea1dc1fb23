"""Read the rows of a data file: JSONL, JSON, CSV, TSV or Parquet, gzipped or not."""

import gzip
import io
import itertools
import json
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from support.data.chats import is_chat
from support.data.fields import KNOWN, MAX_DEPTH, MAX_LINE, PROBLEMS, Row, field_name, is_too_deep
from support.data.sources import HUB_PATH, NAMES, locate
from support.data.spreadsheets import table_rows
from support.errors import UserError

Rows = Iterator[tuple[str, Row]]
UNDECODED = re.compile("[\udc80-\udcff]")  # how Python keeps a byte that is not UTF-8
CODE_PAGES = "cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp874 cp932 gb18030 cp949 big5hkscs"
NOT_WESTERN = re.compile(rb"([\xa1-\xff])(?!\1)[\xa1-\xff]{3}")  # four accented letters in a row
VISIBLE = re.compile(r"\S")
TOO_DEEP = f"lists and objects are nested more than {MAX_DEPTH} deep"


def code_page(lines: list[str]) -> str:
    """Excel's encoding for these lines. chardet's guess from a few signs, such as × and ½, is no guide."""
    import chardet

    raw = "".join(line for line in lines if not line.isascii()).encode(errors="surrogateescape")
    guess = chardet.detect(raw, include_encodings=CODE_PAGES.split(), compat_names=False)
    return guess["encoding"] if guess["encoding"] and guess["confidence"] > 0.1 else "cp1252"


def text_lines(stream: Any, name: str) -> Iterator[str]:
    """Lines end at CR or LF, never at U+2028. Unicode is read a line at a time, and a code page whole."""
    encoding = json.detect_encoding(stream.peek(4)[:4])  # by a BOM, or by the zeros of UTF-16 and UTF-32
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    page, ahead = "", list[str]()  # the first line that is not ASCII decides
    longest = sys.maxsize - 1 if ".json" in Path(name).suffixes else MAX_LINE  # an array may be one line
    with io.TextIOWrapper(stream, encoding, errors) as text:
        lines = iter(lambda: text.readline(longest + 1), "")
        for number, line in enumerate(itertools.chain(lines, ahead), 1):
            if len(line) > longest:
                raise UserError(f"{name}, line {number}: a line may have at most {MAX_LINE:,} characters")
            if not line.isascii():
                undecoded = bool(UNDECODED.search(line))
                if undecoded and not page:
                    ahead += lines  # the rest of the file, where this loop goes on
                page = page or (code_page([line, *ahead]) if undecoded else "utf-8")
                raw = line.encode(errors="surrogateescape") if undecoded else b""
                line = raw.decode(page, "replace") if undecoded else line.lstrip("\ufeff")  # of joined files
                is_garbled = undecoded and "\ufffd" in line or page == "cp1252" and NOT_WESTERN.search(raw)
                if is_garbled or undecoded == (page == "utf-8"):
                    raise UserError(f"{name}, line {number}: unknown or mixed encoding; save it as UTF-8")
            yield line


def exact(text: str) -> float | Decimal:
    """A JSON number: a float, unless that would lose digits."""
    number = float(text)
    return number if Decimal(repr(number)) == Decimal(text) else Decimal(text)


def unique(pairs: list[tuple[str, Any]]) -> Row:
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError(f"the field {Counter(name for name, _ in pairs).most_common()[0][0]} is given twice")
    return row


DECODER = json.JSONDecoder(parse_float=exact, object_pairs_hook=unique)


def json_values(lines: Iterator[str], name: str) -> Iterator[tuple[int, Any]]:
    """Each value and its line. If the first one spans lines, the file is read whole."""
    started = False
    for number, text in enumerate(lines, 1):
        end = 0
        while found := VISIBLE.search(text, end):
            start = found.start()
            number += text.count("\n", end, start)
            try:
                value, end = DECODER.raw_decode(text, start)
            except json.JSONDecodeError as error:
                if not started and (rest := "".join(lines)):
                    text, end = text + rest, start
                    continue
                below = text.count("\n", start, min(error.pos, len(text) - 1))
                place = f"line {number + below}" if below else f"column {min(error.pos + 1, len(text))}"
                raise UserError(f"{name}, line {number}: not valid JSON: {error.msg} ({place})") from None
            except (ValueError, ArithmeticError, RecursionError) as error:
                cause = TOO_DEEP if isinstance(error, RecursionError) else f"not valid JSON: {error}"
                raise UserError(f"{name}, line {number}: {cause}") from None
            started = True
            yield number, value
            number += text.count("\n", start, end)


def _is_numbered(value: Any) -> bool:
    """Is this one value for each of several rows: an object whose keys are numbers, or a list of texts?"""
    if isinstance(value, list):
        return len(value) > 1 and isinstance(value[0], str)
    return isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value))


def held_rows(value: Any, name: str) -> list[Any] | None:
    """The rows in an array, or in an object that holds one array. None if the value is itself a row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) and not is_chat(value) else None
    if any(
        is_chat(item) or field_name(key) in KNOWN and isinstance(item, str) for key, item in value.items()
    ):
        return None
    asked = [item for key, item in value.items() if field_name(key) in PROBLEMS]
    if value.keys() == {"columns", "index", "data"} or any(map(_is_numbered, (value, *asked))):
        advice = 'save one object for each row, as pandas does with to_json(orient="records")'
        raise UserError(f"{name} holds a table by its columns or its index; {advice}")
    arrays = {key: item for key, item in value.items() if isinstance(item, list) and item}
    held = [key for key, item in arrays.items() if isinstance(item[0], dict) and not is_chat(item)]
    if len(held) > 1:
        raise UserError(f"{name} holds several arrays ({', '.join(held)}); save the one you want by itself")
    return value[held[0]] if held else None


def json_rows(lines: Iterator[str], name: str) -> Rows:
    values = json_values(lines, name)
    head = list(itertools.islice(values, 2))  # only a file's one value can hold its rows
    if len(head) == 1 and (rows := held_rows(head[0][1], name)) is not None:
        places = ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
    else:
        places = ((f"{name}, line {number}", row) for number, row in itertools.chain(head, values))
    for where, row in places:
        if is_chat(row):
            row = {"messages": row}
        if not isinstance(row, dict) or is_too_deep(row):
            raise UserError(f"{where}: {TOO_DEEP if isinstance(row, dict) else 'expected a JSON object'}")
        yield where, row


def parquet_rows(stream: Any, name: str) -> Rows:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise UserError(f"{name}: Parquet needs pyarrow, the parquet extra: pip install pyarrow") from None
    numbers = itertools.count(1)
    try:
        for batch in ParquetFile(stream).iter_batches(batch_size=1024, use_threads=False):
            columns = [  # through text, a float32 0.1 stays 0.1
                column.cast("string").cast("float64") if column.type == "float32" else column
                for column in batch.columns
            ]
            for row in pyarrow.record_batch(columns, names=batch.schema.names).to_pylist():
                yield f"{name}, row {next(numbers)}", row
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{name}: not a readable Parquet file: {str(error).splitlines()[0]}") from None


def stream_rows(stream: Any, name: str, fields: Sequence[str]) -> Rows:
    """The content says what kind of file this is; its name only settles a doubt."""
    magic = stream.peek(4)[:4]
    if magic.startswith(b"\x1f\x8b"):
        yield from stream_rows(gzip.GzipFile(fileobj=stream), name, fields)
    elif magic == b"PAR1":
        yield from parquet_rows(stream, name)
    elif magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise UserError(f"{name} is a workbook or a zip archive; save it as CSV, or unpack it")
    elif magic in (b"\xff\xff\xff\xff", b"ARRO"):
        raise UserError(f"{name} is an Arrow file; save the data set with to_parquet or to_json")
    else:
        lines, head = text_lines(stream, name), []
        for line in lines:
            head.append(line)
            if line.strip():
                break
        opening, lines = "".join(head).lstrip(), itertools.chain(head, lines)
        if opening.startswith("version https://git-lfs"):
            raise UserError(f"{name} is a Git LFS pointer; fetch the file itself with git lfs pull")
        if opening.startswith("```"):
            raise UserError(f"{name} is inside a Markdown fence; delete the two lines with ```")
        is_json = re.match(r"\{|\[\s*([{\]]|$)", opening) or re.search(r"\.(nd)?jsonl?(\.gz)?$", name.lower())
        yield from json_rows(lines, name) if is_json else table_rows(lines, name, *fields)


def read_rows(source: str, problem_field: str = "", answer_field: str = "") -> Rows:
    """Each row of a source, with the words that point a user to it. The fields help find a table's header."""
    for name, path in locate(source):
        try:
            with path.open("rb") as stream:
                yield from stream_rows(stream, name, (problem_field, answer_field))
        except MemoryError:
            raise UserError(f"{name} does not fit in memory; save it as JSONL, and use --limit") from None
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or f"the file is damaged: {error}"
            raise UserError(f"{name}: {reason.splitlines()[0]}") from None


def data_name(source: str) -> str:
    """What results call a source: `gsm8k` for that name or gsm8k/test.jsonl, `mine` for mine.jsonl."""
    if match := HUB_PATH.fullmatch(source):
        return match["repo"].partition("/")[2]
    path = Path(os.path.abspath(NAMES[source][0] if source in NAMES else os.path.expanduser(source)))
    stem = path.name.lstrip(".").partition(".")[0]
    return path.parent.name or stem if stem in ("train", "validation", "dev", "test") else stem

"""Read CSV and TSV as spreadsheets save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator

from support.data.fields import ANSWERS, KNOWN, MAX_LINE, VERBATIM, Row, field_name
from support.errors import UserError
from support.metrics import say

HEAD = 50  # lines in which to look for the header
LOCAL_NUMBER = re.compile(r"[-+]?(\d[\d.\s]*,\d+|[1-9]\d{0,2}(\.\d{3})+)")  # 2,5 and 1.234
DECIMAL_COMMA = r"[-+−]?[$€£]?(\d[\d.\s]*,(\d\d?|\d{4,})|0,\d+)(\s?[%€£°]|\s[a-zA-Z]+)?"  # or a list of two
AMOUNT = r"[$€£]?(\d+|\d{1,3}(,\d{3})+)(\.\d+)?%?"
AMBIGUOUS = re.compile(rf"{DECIMAL_COMMA}|[$€£]?\s*\({AMOUNT}\)|{AMOUNT}-")  # (7) and 7- are -7 in accounts
TOTAL = re.compile(r"(grand |sub-? ?)?(totals?|totale|sum|summe|gesamt|average|mean|итого|合计|合計):?", re.I)
FIGURE = re.compile(r"[-−($€£]*\d[\d.,\s]*[)%€]?")
UNIT = re.compile(r"|[(\[]\D{1,30}[)\]]|[^\s\d?]{1,12}( [^\s\d?]{1,12}|[23])?")  # (in words), kg, m^2
MONTHS = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
REWRITTEN = re.compile(rf"-?\d[.,]\d{{5}}E\+\d\d|\d\d?-{MONTHS}|{MONTHS}-\d\d")  # 1/2 is saved as 2-Jan


def find_header(head: list[str], known: set[str]) -> tuple[int, str]:
    """The line and the delimiter that give the most known names; failing that, the first with two cells."""
    declared = re.match(r'"?sep=(.)"?\W*$', head[0], re.IGNORECASE)

    def merit(choice: tuple[int, str]) -> tuple[int, bool, int, int]:
        index, delimiter = choice
        cells = next(csv.reader([head[index]], delimiter=delimiter, skipinitialspace=True), [])
        names = {field_name(cell) for cell in cells} - {""}
        return len(names & known), len(names) > 1, -index if names else -HEAD, len(names)

    return max(itertools.product(range(len(head)), declared[1] if declared else ",\t;|"), key=merit)


def records(lines: Iterator[str], name: str, known: set[str]) -> Iterator[tuple[str, list[str], str]]:
    """The header and each row below it that is not blank, with its place and the delimiter."""
    csv.field_size_limit(MAX_LINE)
    if not (head := list(itertools.islice(lines, HEAD))):
        return
    above, delimiter = find_header(head, known)
    padded = f"{delimiter} " in head[above]
    lines = itertools.chain(head[above:], lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    where = f"{name}, line {above + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield where, cells, delimiter
            where = f"{name}, line {above + reader.line_num + 1}"
    except csv.Error as error:
        advice = 'a cell that begins with " must end with one, and double those inside it'
        raise UserError(f"{where}: unbalanced quotes ({error}); {advice}") from None


def check_answer(cell: str, delimiter: str, where: str) -> None:
    if AMBIGUOUS.fullmatch(cell) or (delimiter == ";" and LOCAL_NUMBER.fullmatch(cell)):
        raise UserError(
            f"{where}: the answer {cell} is ambiguous, as spreadsheets write decimals, thousands and minus "
            "signs in many ways; write it as 2.5, 1234 or -7, or as LaTeX between $ signs, such as $2, 5$"
        )
    if REWRITTEN.fullmatch(cell):
        raise UserError(
            f"{where}: a spreadsheet seems to have made a date or a rounded number of the answer {cell}; "
            "format the column as text, and enter it again"
        )


def is_total(cells: list[str]) -> bool:
    label, *figures = filter(None, map(str.strip, cells))
    return bool(TOTAL.fullmatch(label)) and all(map(FIGURE.fullmatch, figures))


def is_units(cells: list[str], below: list[str]) -> bool:
    """A word or two in each cell, one of them above a number."""
    pairs = [(cell.strip(), FIGURE.fullmatch(under)) for cell, under in zip(cells, below, strict=False)]
    return any(map(all, pairs)) and all(UNIT.fullmatch(cell) for cell, _ in pairs)


def table_rows(
    lines: Iterator[str], name: str, problem_field: str = "", answer_field: str = ""
) -> Iterator[tuple[str, Row]]:
    """Cells are text, and an empty one is None. Columns without a name are left out."""
    rows = records(lines, name, KNOWN | {field_name(problem_field), field_name(answer_field)})
    where, header, _ = next(rows, ("", [], ""))
    names = [field_name(cell) for cell in header]
    if twice := [column for column, count in Counter(names).items() if column and count > 1]:
        raise UserError(f"{where}: the header has two columns named {twice[0]}")
    answers = [field_name(answer_field)] if answer_field else ANSWERS
    top = list(itertools.islice(rows, 2))
    units = top[0][1] if len(top) == 2 and is_units(top[0][1], top[1][1]) else None
    for where, cells, delimiter in itertools.chain(top, rows):
        if cells == header:  # files joined end to end
            continue
        if cells is units or is_total(cells):
            say(f"{where}: skipped as a row of {'units' if cells is units else 'totals'}")
            continue
        if len(cells) != len(names):
            advice = f"put quotes around a cell that holds {delimiter!r} or a line break"
            raise UserError(f"{where}: the header has {len(names)} cells, this row {len(cells)}; {advice}")
        row: Row = {}
        for column, cell in zip(names, cells, strict=True):
            if column in answers:
                check_answer(cell.strip(), delimiter, where)
            if column in (*VERBATIM, "query"):
                row[column] = cell
            elif column:
                row[column] = cell.replace("\xa0", " ").strip() or None
        yield where, row

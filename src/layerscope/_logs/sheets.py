"""Reads CSV with any delimiter and number style, as a spreadsheet may have saved it again."""

import csv
import io
import re
from decimal import Decimal, InvalidOperation

from layerscope._base.errors import LayerscopeError
from layerscope._logs.text import Log

DELIMITER = r'"{0,3} {0,40}([,;\t|]) {0,40}"{0,3} {0,40}'
"""What stands between two cells. A format's mark holds it, to show which one a file uses."""

_FIGURE = re.compile(r"\d[\d.,' ]{0,40}(?:[eE][+-]?\d\d?)?%?")
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # thousands, or three decimals


def column_mark(title: str) -> str:
    """Return a pattern that finds a sheet by the title of one of its columns."""
    return rf"(?i){title}{DELIMITER}|(?<![ \t]){DELIMITER}{title}"


def read_sheet(log: Log, mark: str) -> list[list[str]]:
    """Read the rows from the line with `mark` on, if there is one, with plain numbers."""
    found = re.search(mark, log.raw)
    if not found:
        return []
    delimiter = found[found.lastindex or 0]
    text = log.raw[log.raw.rfind("\n", 0, found.start()) + 1 :]
    if delimiter == "|" and text.lstrip().startswith("|"):  # a Markdown table
        text = re.sub(r"(?m)^ {0,8}\||^[-|: ]+$", "", text)
    rows = split_cells(text, delimiter)
    if rows and found[0] in rows[0][0]:  # each line was opened as a single cell
        rows = split_cells("\n".join(row[0].rstrip(",;") for row in rows), delimiter)
    return normalize_numbers(rows, log.name)


def normalize_numbers(rows: list[list[str]], name: str) -> list[list[str]]:
    """Write each number with a decimal point and without thousands separators."""
    points: dict[int, set[str]] = {}  # a column's own numbers decide, or else the sheet's
    for row in rows:
        for at, cell in enumerate(row):
            if _FIGURE.fullmatch(cell) and (point := _decimal_point(cell)):
                points.setdefault(at, set()).add(point)
    anywhere = set().union(*points.values())
    return [
        [_plain(cell, points.get(at, anywhere), name) for at, cell in enumerate(row)]
        for row in rows
    ]


def split_cells(text: str, delimiter: str) -> list[list[str]]:
    limit = csv.field_size_limit(2**31 - 1)  # ExecuTorch's cells hold whole stack traces
    try:
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        return [[cell.strip() for cell in row] for row in rows if "".join(row).strip()]
    finally:
        csv.field_size_limit(limit)


def _decimal_point(cell: str) -> str | None:
    """Return a number's decimal point, if the number alone shows which character that is."""
    marks = [char for char in cell if char in ".,"]
    if not marks or _EITHER.fullmatch(cell):
        return None
    if marks.count(marks[-1]) > 1:
        return "." if marks[-1] == "," else ","
    return marks[-1]


def _plain(cell: str, points: set[str], name: str) -> str:
    if not _FIGURE.fullmatch(cell):
        return cell
    point = _decimal_point(cell) or ("," if points == {","} else ".")
    if _EITHER.fullmatch(cell) and (len(points) == 2 or ("," in cell and not points)):
        raise LayerscopeError(
            f"In {name}, the separator in {cell!r} could mark decimals or thousands. Give the "
            "file that the tool wrote, or save it again without thousands separators."
        )
    digits = re.sub("[' ,%]" if point == "." else "[' .%]", "", cell).replace(",", ".")
    try:
        return f"{Decimal(digits).normalize():f}" + ("%" if cell.endswith("%") else "")
    except InvalidOperation:
        return cell

"""Splits a table of an unknown layout into cells: CSV, Markdown, or columns that are aligned."""

import re
from collections.abc import Callable
from typing import NamedTuple

from layerscope._logs.sheets import normalize_numbers, split_cells

_SPACED_CELL = r"\S+(?: \S+)*"  # two spaces or more end a cell
_WORD_CELL = r"\S+(?: (?:[(\[][^)\]]*[)\]]|%|[nuµμm]?s)(?!\S))?"  # one space does, but for a unit
_LIKE_A_ROW = (
    r"\s*(?:\.{3}|\|?[^,;|\t ]{1,200}(?:[,;|\t]| {2}| \|))"  # a word that ends as a cell does
)


class Sheet(NamedTuple):
    """Each row has a cell for each title. `unread` are the other lines between the rows."""

    titles: list[str]
    rows: list[list[str]]
    unread: list[str]


def split_table(
    lines: list[str], is_header: Callable[[list[str]], bool], name: str
) -> Sheet | None:
    """Split the lines in the first way that makes the first of them a header, if one does."""
    lines = [re.sub("[│┃║]", "|", line) for line in lines]
    for delimiter in "|\t;,":
        titles = split_cells(lines[0], delimiter)[0] if delimiter in lines[0] else []
        if len(titles) > 1 and is_header(titles):
            rows = [_split_delimited(line, delimiter, len(titles)) for line in lines[1:]]
            return _make_sheet(titles, rows, lines[1:], name)
    for pattern in (_SPACED_CELL, _WORD_CELL):
        headings = list(re.finditer(pattern, lines[0]))
        titles = [heading[0] for heading in headings]
        if len(titles) > 1 and is_header(titles):
            rows = [_split_aligned(line, headings) for line in lines[1:]]
            return _make_sheet(titles, rows, lines[1:], name)
    return None


def _split_delimited(line: str, delimiter: str, width: int) -> list[str] | None:
    """Empty cells at the end may be missing or extra. Any other extra cell shifts the columns."""
    cells = next(iter(split_cells(line, delimiter)), [""])
    if delimiter not in line or any(cells[width:]):
        return None
    return (cells + [""] * width)[:width]


def _split_aligned(line: str, headings: list[re.Match[str]]) -> list[str] | None:
    """Take the cells in order. If some are empty, place the others by the heading above them."""
    spaced = list(re.finditer(_SPACED_CELL, line))
    if len(spaced) == len(headings):
        return [cell[0] for cell in spaced]
    if len(spaced) == 1 and "  " not in headings[0].string.strip():  # single spaces throughout
        words = re.findall(_WORD_CELL, line)
        return words if len(words) == len(headings) else None
    cells = [""] * len(headings)
    for cell in spaced:
        above = [
            index
            for index, heading in enumerate(headings)
            if heading.start() < cell.end() and cell.start() < heading.end()
        ]
        if len(above) != 1 or cells[above[0]]:
            return None
        cells[above[0]] = cell[0]
    return cells


def _make_sheet(
    titles: list[str], rows: list[list[str] | None], lines: list[str], name: str
) -> Sheet:
    """The table ends at its last row with a number, or where three lines in turn are no rows."""
    kept: list[list[str]] = []
    unread: list[str] = []
    pending: list[str] = []
    for row, line in zip(rows, lines, strict=True):
        cells = [cell.strip("*`") for cell in row or ()]
        if any(cell[:1].isdigit() for cell in cells):
            kept.append(cells)
            unread += pending
            pending = []
        elif len(pending) == 3:
            break
        else:
            pending.append(line)
    unread += [line for line in pending[:1] if re.match(_LIKE_A_ROW, line)]
    return Sheet(titles, normalize_numbers(kept, name), unread)

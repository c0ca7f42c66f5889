"""Draws blocks as text of a given width. It wraps text and hides columns, but cuts nothing."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

from rich.cells import cell_len, chop_cells

from layerscope._render.blocks import Block, Cells, Command, Facts, Message, Table, printable

_GAP = 2
_PROSE_WIDTH = 100
_MIN_TEXT_WIDTH = 10
_BOLD, _DIM = "1", "2"
_LEVELS = {
    "answer": ("", _BOLD),
    "failure": ("", "1;31"),
    "heading": ("", _BOLD),
    "plain": ("", ""),
    "note": ("Note: ", _DIM),
    "warning": ("Warning: ", "33"),
    "error": ("Error: ", "31"),
}


class Terminal:
    """Draws blocks. With no `width`, as in a pipe, it keeps all columns and wraps nothing."""

    def __init__(self, width: int | None, color: bool = False) -> None:
        self._width = width
        self._prose = min(width or _PROSE_WIDTH, _PROSE_WIDTH)
        self._color = color

    def draw(self, blocks: Iterable[Block]) -> str:
        lines: list[str] = []
        previous: Block | None = None
        for block in blocks:
            drawn = list(self._block(block))
            joined = isinstance(block, Message) and isinstance(previous, Message)
            if drawn and lines and (not joined or getattr(block, "level", "") == "heading"):
                lines.append("")
            lines += drawn
            previous = block if drawn else previous
        return "\n".join(lines)

    def _block(self, block: Block) -> Iterator[str]:
        if isinstance(block, Message):
            prefix, style = _LEVELS[block.level]
            yield from self._paragraph(prefix + block.text, style)
        elif isinstance(block, Facts):
            yield from self._facts(block)
        elif block.columns:
            yield from self._table(block)

    def _style(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self._color and style else text

    def _paragraph(self, text: str, style: str) -> Iterator[str]:
        if text:
            lines = self._wrap_prose(text, self._prose)
            yield from (self._style(line, style) for line in lines)

    def _wrap_prose(self, text: str, width: int) -> list[str]:
        """Wrap a sentence. In a pipe it stays on one line, so that grep can find it."""
        if not self._width or isinstance(text, Command):
            return [printable(text)]
        return _wrap(printable(text), width, _WORDS)

    def _facts(self, facts: Facts) -> Iterator[str]:
        if not facts.pairs:
            return
        yield from self._paragraph(facts.title, _BOLD)
        labels = [printable(label) for label, _ in facts.pairs]
        indent = max(map(cell_len, labels)) + 2 * _GAP
        for label, (_, text) in zip(labels, facts.pairs, strict=True):
            first, *rest = self._wrap_prose(text, max(self._prose - indent, 2 * _MIN_TEXT_WIDTH))
            yield _pad(" " * _GAP + label, indent, False) + first
            yield from (" " * indent + line for line in rest)

    def _table(self, table: Table) -> Iterator[str]:
        columns = [replace(c, texts=list(map(printable, c.texts))) for c in table.columns]
        layout = _fit(columns, self._width)
        shown = [column.title for column in layout.columns]
        yield from self._paragraph(table.title, _BOLD)
        yield from (self._style(line, _BOLD) for line in layout.lines(shown))
        yield self._style("─" * _span(layout.widths, layout.gap), _DIM)
        for texts in zip(*(column.texts for column in layout.columns), strict=True):
            yield from layout.lines(texts)
        yield from self._paragraph(table.caption, _DIM)
        if hidden := [column.title for column in columns if column.title not in shown]:
            yield from self._paragraph(f"In a wider window or a pipe: {', '.join(hidden)}.", _DIM)


class _Layout(NamedTuple):
    columns: list[Cells]
    widths: list[int]
    gap: int

    def lines(self, texts: Sequence[str]) -> Iterator[str]:
        wrapped = map(_wrap_cell, texts, self.widths)
        for parts in zip_longest(*wrapped, fillvalue=""):
            cells = map(_pad, parts, self.widths, [column.number for column in self.columns])
            yield (" " * self.gap).join(cells).rstrip()


def _fit(columns: list[Cells], limit: int | None) -> _Layout:
    """Fit a table: use short cells, then hide spare columns, narrow the gaps, and wrap."""
    widths = list(map(_natural_width, columns))
    if limit is None or _span(widths, _GAP) <= limit:
        return _Layout(columns, widths, _GAP)
    columns = [replace(c, texts=list(map(printable, c.short))) if c.short else c for c in columns]
    usual = list(map(_usual_width, columns))
    while spare := max(column.spare for column in columns):
        if _span(usual, _GAP if spare > 1 else 1) <= limit:
            break
        index = [column.spare for column in columns].index(spare)
        del columns[index], usual[index]
    gap = _GAP if _span(usual, _GAP) <= limit else 1
    widths = list(map(_natural_width, columns))
    least = [
        w if c.number else min(w, _MIN_TEXT_WIDTH) for c, w in zip(columns, usual, strict=True)
    ]
    for floors in (usual, least):
        _shrink(widths, floors, limit - gap * (len(widths) - 1))
    return _Layout(columns, widths, gap)


def _shrink(widths: list[int], floors: Sequence[int], room: int) -> None:
    """Narrow the widest column that is still above its floor, until the row fits."""
    for index, floor in enumerate(floors):
        widths[index] = max(min(widths[index], room), floor)
    while sum(widths) > room:
        loose = [index for index, floor in enumerate(floors) if widths[index] > floor]
        if not loose:
            return
        widths[max(loose, key=widths.__getitem__)] -= 1


def _natural_width(column: Cells) -> int:
    return max(map(cell_len, [column.title, *column.texts]))


def _usual_width(column: Cells) -> int:
    """Return a width that fits nine rows in ten, so that a few long names hide no column."""
    if column.number:
        return _natural_width(column)
    lengths = sorted(map(cell_len, column.texts))
    usual = min(lengths[len(lengths) * 9 // 10], 4 * _MIN_TEXT_WIDTH)
    return max(usual, cell_len(column.title), min(lengths[-1], 2 * _MIN_TEXT_WIDTH))


def _span(widths: Sequence[int], gap: int) -> int:
    return sum(widths) + gap * (len(widths) - 1)


def _pad(text: str, width: int, right: bool) -> str:
    space = " " * (width - cell_len(text))
    return space + text if right else text + space


_WORDS = re.compile(r"\S+ *| +")
_NAME_PARTS = re.compile(r".+?(?:[ ./_:]+|(?<=[a-z])(?=[A-Z])|$)")


def _wrap_cell(text: str, width: int) -> list[str]:
    """Break a name between its parts, and keep its indentation."""
    if cell_len(text) <= width:
        return [text]
    name = text.lstrip(" ")
    indent = " " * min(len(text) - len(name), max(width - _MIN_TEXT_WIDTH, 0))
    first, *rest = _wrap(name, width - len(indent) - 1, _NAME_PARTS)
    return [indent + first, *(f"{indent} {line}" for line in rest)]


def _wrap(text: str, width: int, pieces: re.Pattern[str]) -> list[str]:
    lines = [""]
    for piece in pieces.findall(text):
        if cell_len((lines[-1] + piece).rstrip()) <= width:
            lines[-1] += piece
            continue
        if not lines[-1]:
            lines.pop()
        word = piece.rstrip() or piece
        lines += chop_cells(word, max(width, 2))
        lines[-1] += piece[len(word) :]
    return [line.rstrip() for line in lines]

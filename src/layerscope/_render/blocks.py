"""The pieces of a document. Sections build them; the terminal, Markdown and HTML draw them.

All their text is plain and untrusted: each renderer escapes it.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

T = TypeVar("T")

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, so that a name can't move the cursor or break a row."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


@dataclass(frozen=True)
class Column(Generic[T]):
    """Describes one column of a table.

    A narrow terminal first uses the `short` cells. It then hides columns, the highest
    `spare` first; 0 is never hidden. A `number` is right-aligned and never wrapped.
    """

    title: str
    cell: Callable[[T], str]
    number: bool = True
    spare: int = 0
    short: Callable[[T], str] | None = None
    value: Callable[[T], float | None] | None = None

    @classmethod
    def figure(
        cls,
        title: str,
        show: Callable[[float], str],
        value: Callable[[T], float | None],
        spare: int = 0,
    ) -> "Column[T]":
        """Build a column of numbers, by whose raw values the page can sort."""
        return cls(title, lambda row: optional(show, value(row)), spare=spare, value=value)


@dataclass(frozen=True)
class Cells:
    """A column with its text filled in."""

    title: str
    texts: list[str]
    number: bool
    spare: int
    short: list[str] | None
    values: list[float | None] | None


@dataclass(frozen=True)
class Table:
    """The page draws the `marked` rows in bold, and keeps a `folded` table closed at first."""

    title: str
    columns: tuple[Cells, ...]
    caption: str = ""
    marked: Collection[int] = ()
    folded: bool = False

    @property
    def sortable(self) -> bool:
        return any(column.values for column in self.columns)

    @classmethod
    def of(
        cls,
        title: str,
        columns: Iterable[Column[T]],
        rows: Sequence[T],
        caption: str = "",
        *,
        marked: Collection[int] = (),
        folded: bool = False,
    ) -> "Table":
        """Build a table without the columns that are empty in every row."""
        filled = (
            Cells(
                column.title,
                [column.cell(row) for row in rows],
                column.number,
                column.spare,
                [column.short(row) for row in rows] if column.short else None,
                [column.value(row) for row in rows] if column.value else None,
            )
            for column in columns
        )
        shown = tuple(cells for cells in filled if any(cells.texts))
        return cls(title, shown, caption, marked, folded)


@dataclass(frozen=True)
class Facts:
    """Labelled figures or sentences under a title. The page keeps `folded` ones closed."""

    title: str
    pairs: tuple[tuple[str, str], ...]
    folded: bool = False

    @classmethod
    def of(cls, title: str, *pairs: tuple[str, str | None], folded: bool = False) -> "Facts":
        """Build a list without the pairs that have no text."""
        return cls(title, tuple((label, text) for label, text in pairs if text), folded)


class Command(str):
    """A command among Facts. It is never wrapped, because its first line alone would run too."""


@dataclass(frozen=True)
class Message:
    text: str
    level: Literal["answer", "failure", "heading", "plain", "note", "warning", "error"] = "plain"


Block = Table | Facts | Message


def optional(show: Callable[[T], str], value: T | None) -> str:
    """Format a value, or return an empty cell if it is unknown."""
    return "" if value is None else show(value)

"""Finds the best choices among the rows of a table."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


def name_the_lowest(
    rows: Sequence[T], figures: Mapping[str, Callable[[T], float | None]]
) -> dict[int, str]:
    """Map the id of each row that is lowest in some figure to the names of those figures.

    A figure that is the same in all rows has no lowest row.
    """
    names: dict[int, list[str]] = defaultdict(list)
    for name, figure in figures.items():
        values = {id(row): value for row in rows if (value := figure(row))}
        lowest, highest = min(values.values(), default=0), max(values.values(), default=0)
        for key, value in values.items():
            if value == lowest < highest:
                names[key].append(name)
    return {key: ", ".join(found) for key, found in names.items()}

"""The options that say what to measure accuracy on, and how."""

import copy
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike

DEFAULT_MAX_DROP = 0.01
"""The limit for a lossy change, if there is data but no --max-drop."""

Data: TypeAlias = PathLike | Iterable[object] | Callable[[], Iterable[object]]
MetricChoice: TypeAlias = str | Callable[..., float]
Classes: TypeAlias = PathLike | Sequence[str]


@dataclass(frozen=True)
class DataOptions:
    """`--data` and the flags that go with it. `max_drop` is a fraction.

    `--preprocess` and `--tokenizer` belong to the Source, as `-i` and `--calibration` use them too.
    """

    data: Data
    metric: MetricChoice | None = None
    max_drop: float | None = None
    classes: Sequence[str] = ()

    @classmethod
    def parse(
        cls,
        data: Data | None,
        metric: MetricChoice | None = None,
        max_drop: str | float | None = None,
        classes: Classes | None = None,
    ) -> "DataOptions | None":
        """Check the options. There are none without data."""
        if data is None:
            given = {"--metric": metric, "--max-drop": max_drop, "--classes": classes}
            if flag := next((flag for flag, value in given.items() if value is not None), None):
                raise LayerscopeError(f"{flag} needs samples to measure on. Give --data.")
            return None
        drop = None if max_drop is None else parse_share(max_drop, "--max-drop", "1%")
        return cls(make_repeatable(data), metric, drop, _read_classes(classes))


def parse_share(value: str | float, what: str, example: str) -> float:
    """Read a percentage, or a fraction below 1. A bare 1 is refused, as it could be either."""
    found = re.fullmatch(r"\s*(\d+[.,]?\d*(?:e-\d+)?|\.\d+)\s*([%％]?)\s*", str(value))
    number = float(found[1].replace(",", ".")) if found else -1
    if not found or (number > 100 if found[2] else number >= 1):
        raise LayerscopeError(
            f"Can't read '{value}' for {what}. Give a percentage such as {example}, or a "
            "fraction below 1."
        )
    return number / 100 if found[2] else number


def make_repeatable(data: Data) -> Data:
    """Let an iterator be read again, by keeping in memory what it has given."""
    if not isinstance(data, Iterator):
        return data
    (start,) = itertools.tee(data, 1)
    return lambda: copy.copy(start)


def _read_classes(classes: Classes | None) -> Sequence[str]:
    from layerscope._request.data.tables import read_lines

    if not isinstance(classes, str | os.PathLike):
        return tuple(map(str, () if classes is None else classes))
    if "," in os.fspath(classes) and not os.path.exists(classes):
        return tuple(name.strip() for name in os.fspath(classes).split(","))
    return tuple(line for line in read_lines(classes, "list of classes") if line)

"""Finds the best choices among the rows of a table."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from layerscope._records import Accuracy, Run

T = TypeVar("T")


def round_accuracy(accuracy: Accuracy) -> Accuracy:
    """Keep the digits that are shown, so that a rounding error is no reason to be best."""
    return replace(accuracy, value=round(accuracy.value, 4))


def find_best_trade_offs(runs: Sequence[Run]) -> list[Run]:
    """Return the runs that no other run beats in both latency and accuracy, the fastest first.

    Only accuracies with the same metric, reference and number of samples are compared.
    """
    scored = [(run, round_accuracy(run.accuracy)) for run in runs if run.accuracy and run.total_us]
    highest: dict[object, float] = {}
    found = []
    for run, accuracy in sorted(scored, key=lambda pair: (pair[0].total_us, -pair[1].value)):
        kind = (accuracy.metric, accuracy.against, accuracy.samples)
        if kind not in highest or accuracy.value > highest[kind]:
            highest[kind] = accuracy.value
            found.append(run)
    return found if len(scored) > 1 else []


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

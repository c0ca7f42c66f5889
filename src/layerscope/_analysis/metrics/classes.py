"""The metrics top1 and top5, and the way from the name of a class to its number."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from layerscope._analysis.metrics.task import LabelError, Score, Task, to_numbers
from layerscope._base.errors import LayerscopeError
from layerscope._request import Array, Feeds, Outputs

_SHOWN = 4


def is_scores(output: Array) -> bool:
    """Whether this is one score for each class, or the number of one class."""
    if output.dtype.kind in "iub":
        return output.size == 1
    return output.dtype.kind == "f" and output.size > 0 and np.squeeze(output).ndim <= 1


def is_many_scores(output: Array) -> bool:
    return is_scores(output) and output.size > 5


def count_classes(task: Task) -> int | None:
    """One float decides between two classes. A model that gives a number doesn't tell."""
    size = prod(task.shape)
    return size if size > 1 else 2 if task.is_float else None


def best_class(outputs: Outputs, feeds: Feeds, task: Task) -> Array:
    scores = outputs[task.output].ravel()
    if scores.size > 1:
        return np.array([scores.argmax()])
    decided = scores > (0.5 if task.probabilities else 0) if task.is_float else scores
    return decided.astype(np.int64)


def best_five_classes(outputs: Outputs, feeds: Feeds, task: Task) -> Array:
    return np.argsort(-outputs[task.output].ravel(), kind="stable")[:5].copy()


def has_class(answer: Array, expected: Array) -> Score:
    return Score(float(expected[0] in answer))


def read_class(label: object, task: Task) -> Array:
    """Read a class from its name, its number or a one-hot row."""
    count = count_classes(task)
    if isinstance(label, str):
        number = task.class_numbers.get(label)
        number = _index_names(task.classes).get(_normalize(label)) if number is None else number
        if number is None and not _is_number(label):
            raise LabelError(f"is '{label:.40}', which is not a known class. Give --classes FILE")
        label = label if number is None else number
    values = to_numbers(label).ravel()
    if values.size == count and values.size > 1:
        return np.array([values.argmax()])
    if values.size != 1 or values[0] % 1:
        raise LabelError(f"is {label!r:.40}, which is not one class")
    if not 0 <= values[0] < (count or np.inf):
        raise LabelError(f"is {values[0]:.0f}, but the model's classes are 0 to {(count or 1) - 1}")
    return values.astype(np.int64)


class ClassMap(NamedTuple):
    """The class number of each label, and what the report must say about it."""

    numbers: Mapping[str, int]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def map_labels(labels: Sequence[str], task: Task, data_name: str) -> ClassMap:
    """Number the labels by the names of the classes, by their digits, or else by their order.

    Their order is used only if every class has a label, as a subset would shift the numbers.
    """
    count, known = count_classes(task), _index_names(task.classes)
    by_name = {label: known[key] for label in labels if (key := _normalize(label)) in known}
    warnings: tuple[str, ...] = ()
    if len(by_name) == len(labels):
        numbers, how = by_name, "by the names of the classes"
    elif all(map(_is_number, labels)):
        numbers, how = {label: int(float(label)) for label in labels}, "as numbers"
        if sorted(labels) != sorted(labels, key=float) and len(labels) == count:
            warnings = (
                "Labels were read as numbers, so 10 comes after 9. torchvision's ImageFolder and "
                "Keras sort folders as text, with 10 after 1. If the model was trained that way, "
                "give its order with --classes.",
            )
    elif not by_name and len(labels) == count and not task.classes_given:
        numbers, how = {name: n for n, name in enumerate(sorted(labels))}, "in alphabetical order"
    else:
        unknown = next(label for label in labels if label not in by_name)
        cause = (
            f"The label '{unknown}' in {data_name} is not the name of one class of the model."
            if task.classes
            else f"{data_name} has {len(labels):,} different labels, such as '{unknown}', but the "
            f"model has {count or 'an unknown number of'} classes, so their numbers are not known."
        )
        raise LayerscopeError(
            f"{cause} Give --classes FILE with the name of every class, one on each line, in the "
            "order of the model's outputs."
        )
    if count and (beyond := [label for label in labels if not 0 <= numbers[label] < count]):
        raise LayerscopeError(
            f"{data_name} has the label {beyond[0]}, but the model's classes are 0 to {count - 1}. "
            "Give --classes FILE with the label of each class, one on each line, in order."
        )
    pairs = [f"'{label}' is {numbers[label]}" for label in sorted(labels, key=numbers.__getitem__)]
    shown = pairs if len(pairs) <= _SHOWN else [*pairs[: _SHOWN - 1], "...", pairs[-1]]
    return ClassMap(numbers, (f"Labels became classes {how}: {', '.join(shown)}.",), warnings)


def _is_number(label: str) -> bool:
    return bool(re.fullmatch(r"\s*-?[0-9]{1,9}(\.0+)?\s*", label))


def _normalize(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def _index_names(classes: Sequence[str]) -> dict[str, int]:
    """Find classes by any name in "n01440764 tench, Tinca tinca" that only one class has."""
    found = defaultdict(set)
    for number, name in enumerate(classes):
        for alias in (name, *re.sub(r"^(n\d{8})\s", r"\1,", name).split(",")):
            found[_normalize(alias)].add(number)
    return {alias: min(numbers) for alias, numbers in found.items() if len(numbers) == 1}

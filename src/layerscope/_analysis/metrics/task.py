"""The types that every metric shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from layerscope._request import Array


@dataclass(frozen=True)
class Task:
    """What is known of a model and its data. It is the same for every sample and runtime.

    `output` names the output that is judged, and `shape` is its shape for the first sample.
    `probabilities` says that its values lie from 0 to 1. `classes` are the names of the classes or
    characters, from the model or given by the user. `class_numbers` has the number of each label
    that is text.
    """

    output: str
    shape: tuple[int, ...]
    is_float: bool = True
    probabilities: bool = False
    classes: Sequence[str] = ()
    classes_given: bool = False
    class_numbers: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def characters(self) -> set[str]:
        return set("".join(self.classes))


class Score(NamedTuple):
    """From 0 to 1. The figure for a dataset is the mean of the values under their weights."""

    value: float
    weight: float = 1.0


class LabelError(ValueError):
    """A label or an answer that doesn't fit. The message continues "The label of X ..."."""


def share_equal(answer: Array, expected: Array) -> Score:
    """Score the share of positions at which two answers agree."""
    return Score(float(np.mean(answer == expected)), expected.size)


def to_numbers(label: object) -> Array:
    try:
        return np.asarray(label, np.float64)
    except (TypeError, ValueError):
        raise LabelError(f"is {label!r:.40}, but this metric needs numbers") from None

"""Scores one sample at a time, with a metric of METRICS or with the user's own function."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Protocol

import numpy as np

from layerscope._analysis.metrics import METRICS, classes, ctc
from layerscope._analysis.metrics.choice import choose_metric, describe_task, list_outputs
from layerscope._analysis.metrics.task import LabelError, Score
from layerscope._base.errors import LayerscopeError, describe
from layerscope._request import Array, Dataset, Outputs
from layerscope._request.dataset import Item


class Scorer(Protocol):
    """An answer is whatever the scorer keeps of the outputs, or None if they are NaN.

    `chance` is what guessing would score, where that is known.
    """

    name: str
    uses_labels: bool
    chance: float | None
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    def answer(self, outputs: Outputs, item: Item) -> object: ...

    def score(self, answer: object, item: Item, reference: object = None) -> Score:
        """Score against the original model's answer if there is one, or else against the label."""


class MetricScorer:
    def __init__(
        self,
        name: str | None,
        first: Sequence[Outputs],
        item: Item,
        dataset: Dataset,
        given_classes: Sequence[str],
    ) -> None:
        """Choose the metric if it has no `name`. `first` are the outputs for a few samples."""
        names = given_classes or dataset.class_names
        self.name = name or choose_metric(first, item.feeds, item.label, names)
        self._metric = metric = METRICS[self.name]
        if not (task := describe_task(self.name, first, names)):
            raise LayerscopeError(
                f"The metric {self.name} needs {metric.needs}, but for {item.origin} "
                f"{list_outputs(first[0])}. Choose another --metric, or leave it out."
            )
        is_class = isinstance(item.label, str | int | float)
        can_read = metric.read_label is not None and (metric.named_labels or not is_class)
        self.uses_labels = dataset.labelled and can_read
        chosen = "" if name else " It was chosen from the outputs: set another with --metric."
        self.notes: tuple[str, ...] = (
            f"The metric is {self.name}, on the output {task.output}.{chosen}",
        )
        self.warnings: tuple[str, ...] = ()
        if dataset.labelled and not can_read:
            self.notes += (f"The labels in {dataset.name} are not used, as {self.name} can't.",)
        self.chance: float | None = 0.0
        self.task = replace(task, classes_given=bool(given_classes))
        if metric.read_label is ctc.read_text:
            self.task = replace(task, classes=ctc.list_characters(names, task.shape[-1]))
        elif metric.read_label is classes.read_class and self.uses_labels:
            self._map_classes(dataset)

    def _map_classes(self, dataset: Dataset) -> None:
        task, count = self.task, classes.count_classes(self.task)
        self.chance = (5 if self._metric.answer is classes.best_five_classes else 1) / (
            count or np.inf
        )
        if task.classes and count not in (None, len(task.classes)):
            if task.classes_given:
                raise LayerscopeError(
                    f"--classes has {len(task.classes):,} names, but the model has {count:,} "
                    "classes. Give the name of every class, in the order of the model's outputs."
                )
            self.task = task = replace(task, classes=())
        if dataset.label_names:
            found = classes.map_labels(dataset.label_names, task, dataset.name)
            self.task = replace(task, class_numbers=found.numbers)
            self.notes += found.notes
            self.warnings += found.warnings

    def answer(self, outputs: Outputs, item: Item) -> "Array | None":
        output = outputs.get(self.task.output)
        if output is None or not self._metric.fits(output):
            raise LayerscopeError(
                f"The metric {self.name} needs {self._metric.needs} in {self.task.output}, but for "
                f"{item.origin} {list_outputs(outputs)}. Choose another --metric."
            )
        if output.size and np.isnan(output.max()):
            return None
        try:
            answer = self._metric.answer(outputs, item.feeds, self.task)
        except LabelError as error:
            raise LayerscopeError(f"The outputs for {item.origin} {error}.") from None
        return answer if np.isfinite(answer).all() else None

    def score(self, answer: object, item: Item, reference: object = None) -> Score:
        metric = self._metric
        try:
            expected = reference
            if expected is None and metric.read_label:
                expected = metric.read_label(item.label, self.task)
            assert isinstance(expected, np.ndarray)
            if not isinstance(answer, np.ndarray):
                return Score(0, metric.score(expected, expected).weight or 1)
            return metric.score(answer, expected)
        except LabelError as error:
            what = "label of" if reference is None else "original model's answer for"
            raise LayerscopeError(f"The {what} {item.origin} {error}.") from None


class _NamedOutputs(dict[str, Array]):
    """Outputs by name, which `outputs[0]` also finds by position."""

    def __missing__(self, key: object) -> Array:
        if isinstance(key, int):
            return list(self.values())[key]
        raise KeyError(f"{key!r} is not one of the outputs: {', '.join(self)}")


class FunctionScorer:
    """Calls `function(outputs, expected)`, with a label or the original's outputs as `expected`."""

    chance: float | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __init__(self, name: str, function: Callable[..., object], labelled: bool) -> None:
        self.name, self._function, self.uses_labels = name, function, labelled

    def answer(self, outputs: Outputs, item: Item) -> object:
        return _NamedOutputs({name: np.array(array) for name, array in outputs.items()})

    def score(self, answer: object, item: Item, reference: object = None) -> Score:
        try:
            value = self._function(answer, item.label if reference is None else reference)
            value = value.item() if hasattr(value, "item") else value
        except (Exception, SystemExit) as error:
            raise LayerscopeError(
                f"The metric {self.name} raised {describe(error)} for {item.origin}. It is called "
                "as function(outputs, expected), and must return one number from 0 to 1."
            ) from error
        if not (isinstance(value, Real) and -1e-6 <= float(value) <= 1 + 1e-6):
            raise LayerscopeError(
                f"The metric {self.name} returned {value!r:.60} for {item.origin}. It must return "
                "one number from 0 to 1, where higher is better."
            )
        return Score(min(max(float(value), 0), 1))

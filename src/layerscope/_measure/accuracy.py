"""Runs a model on the user's samples, on any runtime and device, and scores its answers."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from layerscope import _runtimes
from layerscope._analysis.metrics.choice import check_metric_name
from layerscope._analysis.metrics.scorer import FunctionScorer, MetricScorer, Scorer
from layerscope._analysis.metrics.scores import Scores
from layerscope._analysis.metrics.task import Score
from layerscope._base import progress, units
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._readers import factory
from layerscope._records import Against
from layerscope._request import Dataset, Feeds, Loaded, Outputs, Target
from layerscope._request.data import DataOptions
from layerscope._request.dataset import Batch, Item, adapt_feeds
from layerscope._sessions.job import Job
from layerscope._sessions.local import InProcessSession
from layerscope._sessions.opening import open_session
from layerscope._sessions.session import Session

_FIRST_SAMPLES = 16  # to tell a probability from a logit, where a sample gives only one number
_NEARLY_NONE = 0.05
_PROGRESS_EVERY = 25


class _ReferenceResult(NamedTuple):
    answer: object
    label_score: Score | None


class Evaluator:
    """Scores any number of jobs on a dataset or its parts, all with the same metric.

    `reference` is the original model. It is run only when needed, and once for each sample.
    """

    def __init__(
        self,
        dataset: Dataset,
        options: DataOptions,
        reference: Job | Callable[[], Job],
        timeout: float | None = None,
        original_name: str = "the original model",
    ) -> None:
        self.dataset, self.options, self.original_name = dataset, options, original_name
        self._reference, self._timeout = reference, timeout
        self._results: dict[int, _ReferenceResult] = {}
        self._output_names: list[str] = []
        self._metric, self.scorer = _resolve_metric(options, dataset)

    @classmethod
    def for_model(
        cls,
        loaded: Loaded,
        dataset: Dataset,
        options: DataOptions,
        folder: Path,
        timeout: float | None = None,
    ) -> "Evaluator":
        """Take the model on its own runtime, with that runtime's optimisations off, as original."""

        def prepare() -> Job:
            return _runtimes.prepare(loaded, Target(""), folder).with_options(optimize=False)

        return cls(dataset, options, prepare, timeout, loaded.name)

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.dataset.notes, *(self.scorer.notes if self.scorer else ()))

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.scorer.warnings if self.scorer else ()

    def is_near_chance(self, scores: Scores) -> bool:
        """Whether so few labels were hit that the data was probably prepared wrongly."""
        chance, accuracy = self.scorer.chance if self.scorer else None, scores.accuracy()
        if chance is None or scores.against != "labels" or accuracy.samples < _FIRST_SAMPLES:
            return False
        return accuracy.low <= chance or accuracy.value < _NEARLY_NONE

    def score(
        self,
        job: Job,
        part: Dataset | None = None,
        *,
        session: Session | None = None,
        use_labels: bool = True,
    ) -> Scores:
        """Score a job against the labels, or else against the original model's answers."""
        part = part or self.dataset
        with self._open(job, session) as session:
            scorer = self._find_scorer(session, part)
            by_label = use_labels and scorer.uses_labels
            results = {} if by_label else self._run_reference(part)
            scores = {}
            for item, outputs in self._run(session, part):
                expected = None if by_label else _reference_answer(results, item)
                scores[item.number] = scorer.score(scorer.answer(outputs, item), item, expected)
        return self._collect(scores, "labels" if by_label else "reference")

    def score_reference(self, part: Dataset | None = None, *, use_labels: bool = True) -> Scores:
        """Score the original model. Without labels it agrees with itself by definition."""
        results = self._run_reference(part or self.dataset)
        if use_labels and self.scorer and self.scorer.uses_labels:
            scores = {n: result.label_score or Score(0) for n, result in results.items()}
            return self._collect(scores, "labels")
        return self._collect(dict.fromkeys(results, Score(1)), "reference")

    def _run_reference(self, part: Dataset) -> Mapping[int, _ReferenceResult]:
        numbers = range(part.count()) if part.numbers is None else part.numbers
        if missing := [number for number in numbers if number not in self._results]:
            if not isinstance(self._reference, Job):
                self._reference = self._reference()
            self.dataset.count()  # a stream numbers its samples on the first pass
            rest = replace(self.dataset, numbers=missing)
            with self._open(self._reference) as session:
                scorer = self._find_scorer(session, rest)
                for item, outputs in self._run(session, rest):
                    answer = scorer.answer(outputs, item)
                    score = scorer.score(answer, item) if scorer.uses_labels else None
                    self._results[item.number] = _ReferenceResult(answer, score)
        return {number: self._results[number] for number in numbers}

    @contextmanager
    def _open(self, job: Job, session: Session | None = None) -> Iterator[Session]:
        job = job.with_options(untimed=True)
        if session:
            yield session
        elif job.live and job.loaded.random_weights:  # a child would build other random weights
            with closing(
                InProcessSession(replace(job, target=replace(job.target, cores=None)), 0)
            ) as session:
                session.open()
                yield session
        else:
            with open_session(job, self._timeout) as session:
                yield session

    def _find_scorer(self, session: Session, part: Dataset) -> Scorer:
        if self.scorer is None:
            first = list(self._run(session, part, calls=1))
            if first and any(array.size == 1 for array in first[0][1].values()):
                first = list(self._run(session, part, calls=_FIRST_SAMPLES))
            if not first:
                raise LayerscopeError(f"{part.name} has too few samples to spare any. Give more.")
            outputs, classes = [outputs for _, outputs in first], self.options.classes
            self.scorer = MetricScorer(self._metric, outputs, first[0][0], self.dataset, classes)
        return self.scorer

    def _run(
        self, session: Session, part: Dataset, calls: int | None = None
    ) -> Iterator[tuple[Item, Outputs]]:
        """Yield each sample with its own outputs. The filler of a short batch is left out."""
        job, waiting, done = session.job, deque[Batch](), 0

        def send() -> Iterator[Feeds]:
            for batch in islice(part.batches(), calls):
                waiting.append(batch)
                yield adapt_feeds(batch.feeds, job.feeds)

        try:
            for outputs in session.infer_each(send()):
                batch, outputs = waiting.popleft(), self._rename(outputs)
                for row, item in enumerate(batch.items):
                    yield item, _select_row(outputs, row, part.batch)
                    if (done := done + 1) % _PROGRESS_EVERY == 1:
                        total = f" of {part.size:,}" if part.size else ""
                        progress.update(f"Scoring {job.loaded.name}: sample {done:,}{total}")
        except RunError as error:
            if not waiting:
                raise
            raise RunError(_describe_failure(waiting[0], job, error)) from error

    def _rename(self, outputs: Outputs) -> Outputs:
        """Give the outputs the names that the first model gave them, as converters change them."""
        self._output_names = self._output_names or list(outputs)
        is_same = outputs.keys() <= set(self._output_names)
        if is_same or len(outputs) != len(self._output_names):
            return outputs
        return dict(zip(self._output_names, outputs.values(), strict=True))

    def _collect(self, scores: Mapping[int, Score], against: Against) -> Scores:
        values, weights = np.array([scores[n] for n in sorted(scores)], float).reshape(-1, 2).T
        if not (self.scorer and weights.any()):
            raise LayerscopeError(
                f"There is nothing to score in {self.dataset.name}: no sample has or gives any "
                "box, mask or character. Check --preprocess and the weights, or give more samples."
            )
        return Scores(self.scorer.name, against, values, weights)


def _resolve_metric(options: DataOptions, dataset: Dataset) -> tuple[str | None, Scorer | None]:
    """Return the name of a built-in metric, or else a scorer for the user's function."""
    metric = options.metric
    if metric is None or (isinstance(metric, str) and ".py:" not in metric):
        return metric and check_metric_name(metric), None
    if callable(metric):
        return None, FunctionScorer(getattr(metric, "__name__", "custom"), metric, dataset.labelled)
    function = factory.load_object(str(metric), "metric")
    return None, FunctionScorer(os.path.basename(metric), function, dataset.labelled)


def _reference_answer(results: Mapping[int, _ReferenceResult], item: Item) -> object:
    if (answer := results[item.number].answer) is None:
        raise LayerscopeError(
            f"The original model gives NaN or infinity for {item.origin}, so there is no answer to "
            "compare with. Check --preprocess, or remove that sample."
        )
    return answer


def _select_row(outputs: Outputs, row: int, batch: int) -> Outputs:
    """Take one sample's outputs. The batch is the first axis, or the second after time steps."""
    if batch == 1:
        return outputs
    axes = {name: a.shape.index(batch) for name, a in outputs.items() if batch in a.shape[:2]}
    if not axes:
        raise RunError(f"No output has an axis for the batch of {batch}. Use a batch of 1.")
    return {name: outputs[name].take([row], axis) for name, axis in axes.items()}


def _describe_failure(batch: Batch, job: Job, error: RunError) -> str:
    shapes = [[array.shape for array in feeds.values()] for feeds in (batch.feeds, job.feeds)]
    text = f"{job.loaded.name} failed on {batch.items[0].origin}: {error}"
    if shapes[0] == shapes[1]:
        return text
    return (
        f"{text} That sample is {units.shapes(shapes[0])}, while the model was prepared for "
        f"{units.shapes(shapes[1])}. If it takes only one size, give that size with --input, and "
        "samples of that size."
    )

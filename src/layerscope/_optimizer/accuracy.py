"""Measures the candidates' accuracy on the user's data.

The search sees one part of the samples. Every reported figure comes from the other part.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from layerscope._analysis.metrics.scores import Scores, check_drop, measure_drop
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError
from layerscope._measure.accuracy import Evaluator
from layerscope._optimizer.candidates import CandidateFile
from layerscope._optimizer.timing import Timer
from layerscope._records import Accuracy, Check
from layerscope._request import Dataset
from layerscope._request.data.options import DEFAULT_MAX_DROP, DataOptions
from layerscope._sessions.job import Job

_SEARCH_SAMPLES = (100, 1000)
"""The least and the most that one step of the search may use, if there are that many."""
_SEARCH_US = 15e6
"""Between those two, it uses as many as the original can run in this time."""


class SearchDrop(NamedTuple):
    """How far the metric fell on the search's samples, as fractions."""

    value: float
    standard_error: float


class Scoring(Protocol):
    """What the meter needs of an `Evaluator`."""

    @property
    def notes(self) -> tuple[str, ...]: ...

    @property
    def warnings(self) -> tuple[str, ...]: ...

    def score(self, job: Job, part: Dataset) -> Scores: ...

    def score_reference(self, part: Dataset) -> Scores: ...


class AccuracyMeter:
    """Scores candidates on the target. Until `split` is called, all the samples are held out."""

    def __init__(
        self,
        dataset: Dataset,
        options: DataOptions,
        original: CandidateFile,
        timer: Timer,
        evaluator: Scoring | None = None,
    ) -> None:
        self.max_drop = DEFAULT_MAX_DROP if options.max_drop is None else options.max_drop
        self.has_limit = self.max_drop < 1
        self._dataset, self._original, self._timer = dataset, original, timer
        self._evaluator: Scoring = evaluator or Evaluator(
            dataset, options, timer.job(original), timer.schedule.timeout
        )
        self.search_part, self._held_out = dataset.take(0), dataset
        self._scores: dict[Path, Scores] = {}
        self._taken = 0
        self._drops: dict[Path, SearchDrop] = {}

    def split(self, search: bool) -> None:
        """Choose the samples. With `search`, up to half are set apart for the search."""
        total, (least, most) = self._dataset.count(), _SEARCH_SAMPLES
        size = min(max(int(_SEARCH_US / self._timer.latency(self._original)), least), most)
        sizes = (min(total // 2, size) if search else 0, 2 * size)
        self.search_part, self._held_out, _ = self._dataset.split(*sizes)

    def take_from_search(self, count: int) -> Dataset:
        """Return some of the search's samples, which the search then does not score."""
        taken, self.search_part = self.search_part.split(count)
        self._taken += count
        return taken

    def search_drop(self, candidate: CandidateFile) -> SearchDrop:
        if candidate.path not in self._drops:
            before, after = (self._score(c, self.search_part) for c in (self._original, candidate))
            changes = before.values - after.values - (before.mean - after.mean)
            error = float(np.linalg.norm(changes * after.weights) / after.weights.sum())
            self._drops[candidate.path] = SearchDrop(before.mean - after.mean, error)
        return self._drops[candidate.path]

    def was_searched(self, candidate: CandidateFile) -> bool:
        return candidate.path in self._drops

    def check(self, candidate: CandidateFile, subject: str) -> Check:
        """Hold the candidate to the limit, on the held-out samples."""
        before, after = map(self._score_held_out, (self._original, candidate))
        return check_drop(subject, before, after, self.max_drop)

    def accuracy(self, candidate: CandidateFile) -> Accuracy | None:
        """Return the figure of a candidate that was checked."""
        scores = self._scores.get(candidate.path)
        return scores.accuracy() if scores else None

    def notes(self) -> Iterator[str]:
        yield from self._evaluator.notes
        total, used, held = (p.count() for p in (self._dataset, self.search_part, self._held_out))
        if used := used + self._taken:
            yield (
                f"Of the {total:,} samples, {used:,} were used to quantise the model. The "
                f"accuracy is measured on {held:,} others."
            )
        elif held < total:
            yield f"The accuracy is measured on {held:,} random samples of the {total:,}."

    def warnings(self, winner: CandidateFile) -> Iterator[str]:
        yield from self._evaluator.warnings
        if not winner.lossy:
            if any(2 * drop.standard_error > self.max_drop for drop in self._drops.values()):
                yield (
                    f"The search's {self.search_part.count():,} samples are too few for a limit of "
                    f"{100 * self.max_drop:g}%. With more samples it may find a mix of precisions."
                )
            return
        drop = measure_drop(self._scores[self._original.path], self._scores[winner.path])
        if drop.low <= self.max_drop < drop.high:
            yield (
                f"{self._held_out.count():,} held-out samples are too few to be sure of a limit of "
                f"{100 * self.max_drop:g}%: the drop may be up to {100 * drop.high:.1f} points. "
                "Give more samples."
            )

    def _score_held_out(self, candidate: CandidateFile) -> Scores:
        if candidate.path not in self._scores:
            self._scores[candidate.path] = self._score(candidate, self._held_out)
        return self._scores[candidate.path]

    def _score(self, candidate: CandidateFile, part: Dataset) -> Scores:
        if candidate.path == self._original.path:
            return self._evaluator.score_reference(part)
        kind = "search" if part is self.search_part else "held-out"
        progress.step(f"Scoring {candidate.name} on {part.count():,} {kind} samples")
        return self._evaluator.score(self._timer.job(candidate), part)


def require_samples_to_split(dataset: Dataset) -> None:
    if dataset.count() < 2:
        raise LayerscopeError(
            f"{dataset.name} has one sample, but quantising needs some of them, and "
            "others to measure accuracy. Give a few hundred, or give it as --calibration."
        )

"""Turns the scores of samples into a figure with an interval, and judges a drop in that figure."""

from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import numpy as np

from layerscope._records import Accuracy, Against, Check, describe_accuracy, format_share
from layerscope._request import Array

_Z = 1.959964  # for 95%


@dataclass(frozen=True)
class Scores:
    """One value from 0 to 1 and one weight for each sample, in the order of their numbers."""

    metric: str
    against: Against
    values: Array
    weights: Array

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights))

    def accuracy(self) -> Accuracy:
        """Return the mean with Wilson's interval, at the sample size that the spread implies.

        For scores of 0 or 1 that is the usual Wilson interval. Equal scores have no spread, but
        still leave room for a rare failure, so they count as that many trials.
        """
        mean, trials = self.mean, int(np.count_nonzero(self.weights))
        variance = float(np.sum(self._influence() ** 2))
        size: float = trials
        if variance > 1e-20 and not np.isin(self.values, (0, 1)).all():
            size = mean * (1 - mean) / variance * (_Z / _student(trials)) ** 2 * (1 - 1 / trials)
        elif variance > 1e-20:
            size = mean * (1 - mean) / variance
        low, high = _wilson(mean, size)
        return Accuracy(self.metric, mean, low, high, len(self.values), self.against)

    def _influence(self) -> Array:
        """How far each sample moves the mean. The squares add up to the mean's variance."""
        influence: Array = self.weights * (self.values - self.mean) / self.weights.sum()
        return influence


class Drop(NamedTuple):
    """How far a metric fell, as a fraction, with its 95% interval."""

    value: float
    low: float
    high: float


def measure_drop(original: Scores, changed: Scores) -> Drop:
    """Compare two models sample by sample, which is more exact than comparing two intervals."""
    value, count = original.mean - changed.mean, len(changed.values)
    if changed.against == "reference":
        accuracy = changed.accuracy()
        return Drop(value, 1 - accuracy.high, 1 - accuracy.low)
    variance = float(np.sum((original._influence() - changed._influence()) ** 2))
    # Few differences show little spread, so Wilson's room for unseen ones is added.
    half = sqrt(_student(count) ** 2 * variance + _wilson(0, count)[1] ** 2)
    return Drop(value, max(value - half, -1), min(value + half, 1))


def check_drop(subject: str, original: Scores, changed: Scores, max_drop: float) -> Check:
    """Pass if the measured drop is within the limit, and say how sure that is."""
    drop = measure_drop(original, changed)
    passed = drop.value <= max_drop + 1e-12
    figure = describe_accuracy(changed.accuracy())
    before = f", against {format_share(original.mean)} before" * (changed.against == "labels")
    if max_drop >= 1:  # which is no limit
        return Check("accuracy", subject, True, f"{figure}{before}. --max-drop sets a limit")
    message = (
        f"{figure}{before}. The drop of {_points(drop.value)} points is "
        f"{'within' if passed else 'over'} the limit of {100 * max_drop:g}"
    )
    if drop.low <= max_drop < drop.high:
        message += (
            f", but it may be {_points(drop.low)} to {_points(drop.high)}: more samples would tell"
        )
    return Check("accuracy", subject, passed, message)


def _points(fraction: float) -> str:
    return f"{round(100 * fraction, 2) + 0.0:g}"


def _wilson(share: float, size: float) -> tuple[float, float]:
    spread = _Z**2 / size
    centre = (share + spread / 2) / (1 + spread)
    half = sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return max(min(centre - half, share), 0), min(max(centre + half, share), 1)


def _student(count: int) -> float:
    """Student's 97.5% quantile for a mean of `count` values, by Fisher's expansion."""
    freedom = max(count - 1, 1)
    if freedom < 3:
        return (12.706, 4.303)[freedom - 1]
    return _Z + 2.37227 / freedom + 2.82250 / freedom**2 + 2.55585 / freedom**3 + 1.59 / freedom**4

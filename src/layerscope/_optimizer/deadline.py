"""Keeps the optimiser within `--time-limit`."""

from math import inf
from time import monotonic


class Deadline:
    """Says whether there is time for another step. `reached` stays true after the first no."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds, self.reached = seconds, False
        self._asked = monotonic()
        self._end = inf if seconds is None else self._asked + seconds
        self._longest_step = 0.0

    def allows_step(self) -> bool:
        """Assume that the next step takes as long as the longest so far."""
        now = monotonic()
        self._longest_step, self._asked = max(self._longest_step, now - self._asked), now
        self.reached |= now + self._longest_step > self._end
        return not self.reached

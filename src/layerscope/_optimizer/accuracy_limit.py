"""Finds the boldest mix of precisions that stays within the accuracy limit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from layerscope._optimizer.accuracy import AccuracyMeter
from layerscope._optimizer.candidates import CandidateFile
from layerscope._optimizer.deadline import Deadline

_MAX_BISECTIONS = 4
_ROUNDING = 1e-12
_DROPPED = (
    "A mix of precisions failed on the held-out samples and was dropped, so the accuracy on them "
    "may be slightly too high."
)


class AccuracyLimit:
    """Holds mixes to the limit: first on the search's samples, and then on the held-out ones."""

    def __init__(self, meter: AccuracyMeter, deadline: Deadline) -> None:
        self.meter, self._deadline = meter, deadline
        self.notes: tuple[str, ...] = ()
        self._too_close: list[CandidateFile] = []

    def holds(self, candidate: CandidateFile, strictly: bool = True) -> bool:
        """Judge on the search's samples, and refuse a candidate that is over the limit.

        Picking among mixes favours a lucky one, so `strictly` asks for a standard error to spare.
        """
        drop, limit = self.meter.search_drop(candidate), self.meter.max_drop + _ROUNDING
        if drop.value + strictly * drop.standard_error <= limit:
            return True
        if drop.value <= limit:
            self._too_close.append(candidate)
        else:
            points = f"{100 * drop.value:.2g}"
            candidate.refuse(f"its drop of {points} points in the search is too large")
        return False

    def bisect(
        self,
        gains: Sequence[float],
        make: Callable[[int], CandidateFile | None],
        min_gain: float = 0.0,
    ) -> list[CandidateFile]:
        """Search a series of ever bolder mixes, and return those that held, the boldest first.

        `gains` has what each mix would save, and `make` builds one by its index.
        Each try halves the gain in doubt, until that is below `min_gain`.
        """
        low, high, found = 0, len(gains), list[CandidateFile]()
        for _ in range(_MAX_BISECTIONS):
            assured = gains[low - 1] if low else 0
            if low == high or max(gains[low:high]) - assured < min_gain:
                break
            if not self._deadline.allows_step():
                break
            middle = (assured + max(gains[low:high])) / 2
            index = min(range(low, high), key=lambda index: abs(gains[index] - middle))
            if (made := make(index)) and self.holds(made):
                low, found = index + 1, [made, *found]
            else:
                high = index
        return found

    def confirm(
        self,
        candidates: Iterable[CandidateFile],
        is_useful: Callable[[CandidateFile], bool] = lambda _: True,
    ) -> CandidateFile | None:
        """Return the first useful candidate that also holds on the held-out samples.

        If there is none, the mixes that held with nothing to spare get their turn.
        """
        winner = next(self._filter_confirmed(chain(candidates, self._too_close), is_useful), None)
        for candidate in self._too_close:
            if candidate is not winner and candidate.passed:
                candidate.refuse("its drop in the search was too close to the limit")
        return winner

    def _filter_confirmed(
        self, candidates: Iterable[CandidateFile], is_useful: Callable[[CandidateFile], bool]
    ) -> Iterator[CandidateFile]:
        for candidate in (c for c in candidates if c.passed and is_useful(c)):
            if check_held_out(candidate, self.meter):
                yield candidate
            else:
                self.notes = (_DROPPED,)


def check_held_out(candidate: CandidateFile, meter: AccuracyMeter) -> bool:
    """Score the candidate on the held-out samples, and refuse it if it is over the limit there."""
    check = meter.check(candidate, candidate.name)
    if candidate.passed and not check.passed:
        candidate.refuse(f"on the held-out samples, {check.message}")
    return check.passed

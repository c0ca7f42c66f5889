"""Fits the cost of each kind of kernel to measured times.

A few general costs are fitted first. Each kind's own costs then start from those, and move away
as far as the measurements demand. So the same fit serves thousands of kernels' times, and two dozen
times of whole models.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerscope._analysis.prediction.costs import Costs, name_general_cost
from layerscope._analysis.prediction.steps import Step
from layerscope._analysis.prediction.work import CALL, REORDER, Work, list_work

Vector = NDArray[np.float64]
Mask = NDArray[np.bool_]

NOISE = 0.1
"""The relative error to expect of one time. With the spreads, it says how far a cost may move."""
SPREAD, NARROW_SPREAD, FEW_ROWS = 1.0, 0.3, 50
"""How far a kind's cost is expected from the general one, and how far if there are few times."""
LEAST_SPREAD = 0.2
"""The same for a cost that starts at 0, as a share of the usual cost in its dimension."""
SMALL = 0.003
"""A kernel with less than this share of its network's time counts for less."""

_ROUNDS = 4
_MAIN_COUNTS = ("macs", "inputs", "outputs", "taps", "patches")
"""A slow kernel may multiply these costs many times over. The others only make corrections."""
_DIMENSIONS = {"calls": "calls", "rows": "calls", "macs": "macs"}
"""By the last word of a count's name. All others are values, as the outputs are."""


class Timing(NamedTuple):
    """A network's whole time, and any kernels' shares of it.

    A kernel is its time and its operators, the main one first. One that the runtime added has none.
    """

    family: str
    steps: Sequence[Step]
    latency_us: float
    kernels: Sequence[tuple[float, Sequence[int]]] = ()


class Problem:
    """The equations of some networks, for one width of channel blocks."""

    def __init__(self, timings: Sequence[Timing], block: int) -> None:
        self.block = block
        self.works = [list_work(timing.steps, block) for timing in timings]
        rows = [
            (index, *row)
            for index, timing in enumerate(timings)
            for row in split_time(timing, self.works[index])
        ]
        self._keys = sorted({(w.kind, n) for works in self.works for w in works for n in w.counts})
        self._networks = np.array([index for index, _, _ in rows])
        self._times = np.array([time for _, time, _ in rows])
        self._counts = self._tabulate([works for _, _, works in rows])
        self._totals = self._tabulate(self.works)
        self._latencies = np.array([timing.latency_us for timing in timings])
        self._floors = SMALL * self._latencies[self._networks]
        names = [name_general_cost(*key) for key in self._keys]
        self._general = sorted({name for name in names if name})
        self._spread_out = np.array([[own == n for n in self._general] for own in names], float)

    def _tabulate(self, rows: Sequence[Sequence[Work]]) -> Vector:
        columns = {key: index for index, key in enumerate(self._keys)}
        table = np.zeros((len(rows), len(columns)))
        for row, works in zip(table, rows, strict=True):
            for work in works:
                for name, count in work.counts.items():
                    row[columns[work.kind, name]] += count
        return table

    def fit(self, is_used: Mask) -> tuple[Vector, Vector]:
        """Fit to some of the networks. Return the general costs and the kinds' own."""
        used = is_used[self._networks]
        counts, times, floors = self._counts[used], self._times[used], self._floors[used]
        usual = self._find_usual_costs(is_used)
        means = usual @ self._spread_out / self._spread_out.sum(axis=0)
        general = _solve(counts @ self._spread_out, times, floors, means / 3, lambda _: means)
        start = self._spread_out @ general
        least = np.maximum(start, LEAST_SPREAD * usual)
        is_main = np.array([name in _MAIN_COUNTS for _, name in self._keys])
        share = SPREAD if len(times) >= FEW_ROWS else NARROW_SPREAD
        own = _solve(counts, times, floors, start, lambda c: share * np.maximum(c * is_main, least))
        return general, own

    def _find_usual_costs(self, is_used: Mask) -> Vector:
        """Give each count the cost at which its dimension alone explains the denser networks."""
        totals = self._totals[is_used] / self._latencies[is_used, None]
        names = np.array([name for _, name in self._keys])
        rates = {
            main: max(np.quantile(totals[:, names == main].sum(axis=1), 0.8), 1e-9)
            for main in ("calls", "macs", "outputs")
        }
        return np.array([1 / rates[_DIMENSIONS.get(n.split("_")[-1], "outputs")] for n in names])

    def predict(self, costs: Vector) -> Vector:
        return self._totals @ costs

    def measure_misfit(self, costs: Vector) -> float:
        """Return the mean relative error of the times."""
        errors = np.abs(self._counts @ costs - self._times)
        return float(np.mean(errors / (self._times + self._floors)))

    def name_costs(self, general: Vector, own: Vector) -> Costs:
        """Name the costs, without those that never made up a thousandth of their kind's time."""
        parts = self._totals * own
        kinds = np.array([kind for kind, _ in self._keys])
        named: dict[str, dict[str, float]] = {str(kind): {} for kind in kinds}
        for column, (kind, name) in enumerate(self._keys):
            if (parts[:, column] > parts[:, kinds == kind].sum(axis=1) / 1000).any():
                named[kind][name] = _round(own[column])
        return Costs(named, dict(zip(self._general, map(_round, general), strict=True)))


def _round(cost: float) -> float:
    return float(f"{cost:.4g}")


def split_time(timing: Timing, works: Sequence[Work]) -> Iterator[tuple[float, list[Work]]]:
    """Yield the times that are known apart, each with the work that was done in it.

    Runtimes add changes of layout, and swap slices with transpositions, so of those only the sums
    are known. All that is left over is one more time.
    """
    mains = {operators[0] for _, operators in timing.kernels if operators}
    sliced = {s.operators[0] for s in timing.steps if any(u.name == "slice" for u in s.users)}
    groups: dict[int | str, list[Work]] = defaultdict(list)
    places: dict[int, int | str] = {}
    for work in works:
        first, is_transpose = work.operators[0], "transpose" in work.kind.split()
        place: int | str = "rest"
        if mains and (work.kind == "slice" or (is_transpose and first in sliced)):
            place = places[first] = "slices"
        elif work.kind not in (CALL, REORDER, "reshape") and not mains.isdisjoint(work.operators):
            place = first
            places.update(dict.fromkeys(work.operators, place))
        elif work.host is not None:
            place = places.get(works[work.host].operators[0], place)
        groups[place].append(work)
    times: dict[int | str, float] = defaultdict(float)
    for time, operators in timing.kernels:
        if operators and operators[0] in places:
            times[places[operators[0]]] += time
    times["rest"] = max(timing.latency_us - sum(times.values()), 0)
    yield from ((times[place], group) for place, group in groups.items())


def _solve(
    counts: Vector, times: Vector, floors: Vector, start: Vector, spread: Callable[[Vector], Vector]
) -> Vector:
    """Find costs of 0 or more with small relative errors, each within about `spread` of `start`.

    The errors are relative to the fitted times, as those to the measured ones would bias them low.
    """
    costs, expected, is_free = start, times, np.ones(len(start), bool)
    for _ in range(_ROUNDS):
        scale, errors = spread(costs), NOISE * (expected + floors)
        errors *= np.sqrt(np.maximum(np.abs(expected - times) / errors / 2, 1))  # for outliers
        scaled = counts * scale / errors[:, None]
        normal = scaled.T @ scaled + np.eye(len(start))
        target = scaled.T @ (times / errors) + start / scale
        costs = scale * _solve_nonnegative(normal, target, is_free)
        expected, is_free = np.maximum(counts @ costs, times / 3), costs > 0
    return costs


def _solve_nonnegative(normal: Vector, target: Vector, is_free: Mask) -> Vector:
    """Solve normal equations by an active set, which holds at 0 what would be negative."""
    for attempt in range(len(target) + 10):
        found = np.zeros(len(target))
        found[is_free] = np.linalg.solve(normal[np.ix_(is_free, is_free)], target[is_free])
        may_grow = (target - normal @ found > 1e-6) & (attempt < 10)  # or it could cycle
        wanted = np.where(is_free, found > 0, may_grow)
        if (wanted == is_free).all():
            break
        is_free = wanted
    return found

"""Pairs each tensor of the reference model A with the tensor of B that stands for it.

Converters fuse layers and reuse their names for other tensors, so the pairs are found by value.
After a large fault no value is similar any more. So A is replayed with B's values in the place of
the paired tensors: a right pair then makes the tensors after it agree again. Around each pair that
differs much, a few other pairings are tried, and one is kept if more tensors agree with it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from layerscope._analysis.layer_errors.taps import (
    MASK_VALUE,
    Replay,
    Taps,
    Tensors,
    find_segment,
    find_sinks,
)
from layerscope._base.errors import RunError
from layerscope._request import Array

Pairs = Mapping[str, str]
"""For a tap of A, the tap of B."""

MAX_REPLAYS = 80
_SAMPLED_VALUES = 1024
_SIMILAR = 0.3  # the largest relative error at which values alone make a pair
_EQUAL, _LARGE, _MAX_DOUBTFUL = 1e-4, 0.1, 12
_MIN_GAIN = 0.3  # in digits of agreement
_LEAD = 0.7  # the digits by which a pair must be closer than the one that it replaces
_NEIGHBOURS, _MAX_TRIALS, _MAX_ROUNDS = 6, 14, 8


class _State(NamedTuple):
    """Pairs, the error of each when all are replayed, and the digits on which they agree in sum."""

    pairs: Pairs
    errors: Mapping[str, float]
    score: float


def pair_taps(a: Taps, b: Taps, expected: Tensors, actual: Tensors, replay: Replay) -> Pairs:
    """Return the pairs in A's order. `expected` are A's own values, and `actual` B's."""
    return _Search(a, b, expected, actual, replay).run()


def take_values(pairs: Pairs, expected: Tensors, actual: Tensors) -> Tensors:
    """Return B's values under A's names, and in A's shapes and types."""
    with np.errstate(over="ignore"):
        return {
            name: actual[other].reshape(like.shape).astype(like.dtype, copy=False)
            for name, other in pairs.items()
            if (like := expected[name]).size == actual[other].size
        }


class _Search:
    def __init__(self, a: Taps, b: Taps, expected: Tensors, actual: Tensors, replay: Replay):
        self._a, self._b, self._expected, self._actual = a, b, expected, actual
        self._replay, self._replays = replay, 0
        self._sampled = {name: _sample(actual[name]) for name in b}
        sizes: dict[int, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, (taps, values) in enumerate(((a, expected), (b, actual))):
            for name in taps:
                sizes[values[name].size][side].append(name)
        self._by_size = {size: names for size, names in sizes.items() if size and all(names)}

    def run(self) -> Pairs:
        pairs = dict(self._pair_by_value(self._expected, {}).pairs)
        sinks = [name for name in find_sinks(self._b) if name not in pairs.values()]
        for name in find_sinks(self._a):
            if name not in pairs and (other := self._first_of_size(name, sinks)):
                pairs[name] = sinks.pop(sinks.index(other))
        state, settled = self._evaluate(pairs), set[str]()
        while self._replays < MAX_REPLAYS:
            doubtful = [name for name in self._a if state.errors.get(name, 0) > 10 * _EQUAL]
            if len(doubtful) > _MAX_DOUBTFUL:  # a lower precision makes small errors everywhere
                doubtful = [name for name in doubtful if state.errors[name] > _LARGE]
            if not (name := next((name for name in doubtful if name not in settled), "")):
                break
            if better := self._improve(state, name):
                state = better
            else:
                settled.add(name)
        return {name: state.pairs[name] for name in self._a if name in state.pairs}

    def _improve(self, state: _State, name: str) -> _State | None:
        first = find_segment(self._b, state.pairs[name], set(state.pairs.values()))[0]
        if first != state.pairs[name] and np.isnan(self._sampled[first]).all():
            # No value after the first NaN can confirm a pair, so the order decides.
            ours = find_segment(self._a, name, state.pairs)[:-1]
            size = self._actual[first].size
            if start := next((n for n in ours if self._expected[n].size == size), None):
                return self._evaluate({**state.pairs, start: first})
        for pairs in islice(self._alternatives(state.pairs, name), _MAX_TRIALS):
            try:
                trial = self._evaluate(pairs, state.score + _MIN_GAIN)
            except RunError:  # wrong values can make an index or a shape invalid
                continue
            if trial.score > state.score + _MIN_GAIN:
                return trial
        return None

    def _alternatives(self, pairs: Pairs, name: str) -> Iterator[Pairs]:
        """Yield the pairings that could explain the large error at `name` better."""
        other, taken = pairs[name], set(pairs.values())
        rest = {key: value for key, value in pairs.items() if key != name}
        ours = find_segment(self._a, name, pairs)[:-1][:_NEIGHBOURS]
        theirs = find_segment(self._b, other, taken)[:-1][:_NEIGHBOURS]
        earlier = sorted(
            product(enumerate(ours), enumerate(theirs)), key=lambda p: p[0][0] + p[1][0]
        )
        for (_, tap), (_, partner) in earlier:  # the fault may lie before this pair
            if self._expected[tap].size == self._actual[partner].size:
                yield {**pairs, tap: partner}
        later = [name]
        for tap in self._a:  # B may have fused this layer with those after it
            if tap not in pairs and later[-1] in self._a[tap].parents and len(later) < _NEIGHBOURS:
                later.append(tap)
                if self._first_of_size(tap, [other]):
                    yield {**rest, tap: other}
        if later[1:] or ours or theirs:
            yield rest  # the two tensors may be alike by chance

    def _first_of_size(self, name: str, others: list[str]) -> str | None:
        size = self._expected[name].size
        return next((other for other in others if self._actual[other].size == size), None)

    def _evaluate(self, pairs: Pairs, needed: float = -1.0) -> _State:
        """Replay the pairs and pair again by value, until none changes or the score is too low."""
        for _ in range(_MAX_ROUNDS):
            self._replays += 1
            state = self._pair_by_value(
                self._replay(take_values(pairs, self._expected, self._actual)), pairs
            )
            changed = {name for name, _ in state.pairs.items() ^ pairs.items()}
            is_final = all(n not in pairs and state.errors[n] <= _EQUAL for n in changed)
            if is_final or state.score <= needed:
                break
            pairs = state.pairs
        return state

    def _pair_by_value(self, values: Tensors, pairs: Pairs) -> _State:
        """Pair the closest tensors first. Only a much closer pair replaces one of `pairs`.

        Of equal tensors, such as views of each other, the earlier ones are paired.
        """
        found: dict[str, str] = {}
        errors: dict[str, float] = {}
        for size, (ours, theirs) in self._by_size.items():
            sampled = [
                _sample(np.resize(values[n], size) if values[n].size != size else values[n])
                for n in ours
            ]
            distances = _distances(sampled, [self._sampled[other] for other in theirs])
            is_kept = np.array([pairs.get(name, "") for name in ours])[:, None] == np.array(theirs)
            distances = np.maximum(distances, _EQUAL)
            # A few numbers are often alike by chance. And a view that is left over must not be
            # paired with a tensor that is only near the one that it equals.
            closest = distances.min(0)
            is_near = (distances <= (_SIMILAR if size >= 8 else _EQUAL)) & (distances < 3 * closest)
            rows, columns = np.nonzero(is_near | (is_kept & (closest > _EQUAL)))
            digits = np.log10(distances[rows, columns]).round(3)
            taken = set()
            for index in np.argsort(digits - _LEAD * is_kept[rows, columns], kind="stable"):
                row, column = rows[index], columns[index]
                if ours[row] not in found and column not in taken:
                    found[ours[row]], errors[ours[row]] = theirs[column], distances[row, column]
                    taken.add(column)
        return _State(found, errors, -np.log10(np.clip([*errors.values()], _EQUAL, 1)).sum())


@cache
def _sample_positions(size: int) -> Array:
    return np.sort(np.random.default_rng(0).choice(size, min(size, _SAMPLED_VALUES), replace=False))


def _sample(tensor: Array) -> Array:
    """Return the values at fixed positions, with 0 where masked and NaN after an overflow."""
    values = tensor.ravel()[_sample_positions(tensor.size)].astype(np.float64)
    return np.select([values <= -MASK_VALUE, values < MASK_VALUE], [0, values], np.nan)


def _distances(ours: list[Array], theirs: list[Array]) -> Array:
    """Return the relative error of each of `theirs` from each of `ours`, where it is not NaN."""
    want, got = np.nan_to_num(np.array(ours)), np.array(theirs)
    norms = want**2 @ ~np.isnan(got).T
    got = np.nan_to_num(got)
    squares = np.maximum(norms - 2 * want @ got.T + (got**2).sum(1), 0)
    return np.asarray(np.divide(squares, norms, out=np.ones_like(norms), where=norms > 0) ** 0.5)

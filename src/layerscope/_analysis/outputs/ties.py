"""Leaves tied rows out of a ranked result, because each runtime breaks ties in its own way.

A ranking is an output, or one of its first columns, that is sorted along its last axis. Its rows
run through every output whose shape starts like its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from layerscope._analysis.outputs.comparison import match_names
from layerscope._request import Array, Outputs

_SCORE_COLUMNS = 8  # a row of a table starts with its box, score and class, in some order


class Untied(NamedTuple):
    """The values that two correct runtimes must agree on, and how many ranked rows tie."""

    expected: Outputs
    actual: Outputs
    tied: int
    rows: int


def drop_ties(expected: Outputs, actual: Outputs) -> Untied | None:
    """Keep all scores, and the rest of each row whose score does not tie. None without ties."""
    pairs = list(zip(expected.values(), match_names(expected, actual).values(), strict=False))
    rankings = [found for pair in pairs for found in _find_rankings(*pair)]
    # A constant is sorted too, but it is the score only where nothing else can be.
    rankings = [pair for pair in rankings if np.diff(pair[0]).any()] or rankings
    ties: dict[tuple[int, ...], Array] = {}
    kept: list[tuple[Array, ...]] = []
    for want, got in rankings:
        scores = _common_rows(want, got, want.ndim - 1)
        tied = _find_ties(*scores)
        # Suppression keeps other boxes after a tie, so where most scores tie the count may differ.
        if tied.any() and (want.shape == got.shape or 2 * tied.sum() > max(want.size, got.size)):
            other = ties.get(want.shape, tied)
            ties[want.shape] = tied | other if other.shape == tied.shape else tied
            kept.append(scores)
    if not ties or len(expected) != len(actual):
        return None
    kept += [_drop_rows(ties, *pair) for pair in pairs]
    counts = sum(int(mask.sum()) for mask in ties.values()), sum(m.size for m in ties.values())
    names = [*(f"ranking {index}" for index in range(len(kept) - len(pairs))), *expected]
    wanted, found = (dict(zip(names, side, strict=True)) for side in zip(*kept, strict=True))
    return Untied(wanted, found, *counts)


def _find_rankings(want: Array, got: Array) -> Iterator[tuple[Array, Array]]:
    if want.dtype.kind != "f" or got.dtype.kind != "f" or want.ndim != got.ndim or not want.ndim:
        return
    columns = min(want.shape[-1], got.shape[-1], _SCORE_COLUMNS) if want.ndim > 1 else 0
    for ours, theirs in [(want, got), *((want[..., n], got[..., n]) for n in range(columns))]:
        if ours.shape[:-1] == theirs.shape[:-1] and ours.shape[-1] > 1 and theirs.size:
            steps = np.diff(ours)
            if (steps <= 0).all() or (steps >= 0).all():
                yield ours, theirs


def _common_rows(want: Array, got: Array, axis: int) -> tuple[Array, Array]:
    rows = range(min(want.shape[axis], got.shape[axis]))
    return want.take(rows, axis), got.take(rows, axis)


def _find_ties(want: Array, got: Array) -> Array:
    """Two scores can have changed places if they are no further apart than their errors."""
    reach = 2 * np.abs(want - got).max() + np.finfo(want.dtype).eps * np.abs(want[..., 1:])
    close = np.abs(np.diff(want)) <= reach
    tied = np.zeros(want.shape, bool)
    tied[..., 1:] |= close
    tied[..., :-1] |= close
    return tied


def _drop_rows(ties: dict[tuple[int, ...], Array], want: Array, got: Array) -> tuple[Array, Array]:
    for shape, tied in ties.items():
        if want.shape[: len(shape)] == shape and want.ndim == got.ndim:
            ours, theirs = _common_rows(want, got, len(shape) - 1)
            if ours.shape == theirs.shape and ours.shape[: len(shape)] == tied.shape:
                return ours[~tied], theirs[~tied]
    return want, got

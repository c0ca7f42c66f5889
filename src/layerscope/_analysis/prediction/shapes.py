"""How the values of a broadcast, a copy or a transposition lie in memory."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

from layerscope._records import Shape


@lru_cache(maxsize=1024)
def find_broadcast_span(shape: Shape, operand: Shape) -> int:
    """Count the results in a row for which an operand either stays the same or runs along."""
    padded = (1,) * (len(shape) - len(operand)) + operand
    axes = [(size, other == 1) for size, other in zip(shape, padded, strict=False) if size > 1]
    span = 1
    for size, is_repeated in reversed(axes):
        if is_repeated != axes[-1][1]:
            break
        span *= size
    return span


def find_common_span(whole: Shape, part: Shape) -> int:
    """Count the values in a row that a slice or a concatenation copies at once."""
    span = 1
    for first, second in zip(reversed(whole), reversed(part), strict=False):
        span *= min(first, second)
        if first != second:
            break
    return max(span, 1)


@lru_cache(maxsize=1024)
def simplify_transpose(shape: Shape, order: tuple[int, ...]) -> tuple[Shape, tuple[int, ...]]:
    """Drop the axes of size 1 and join those that move together. Return the sizes and the order."""
    kept = sorted(axis for axis in order if shape[axis] > 1)
    groups: list[list[int]] = []
    for rank in (kept.index(axis) for axis in order if axis in kept):
        if groups and groups[-1][-1] == rank - 1:
            groups[-1].append(rank)
        else:
            groups.append([rank])
    before = sorted(groups)
    sizes = tuple(prod(shape[kept[rank]] for rank in group) for group in before)
    return sizes, tuple(map(before.index, groups))


def moves_one_axis(order: Sequence[int]) -> bool:
    """Whether all the other axes keep their order."""
    rests = ([axis for axis in order if axis != moved] for moved in order)
    return any(rest == sorted(rest) for rest in rests)


def swaps_last_axes(order: Sequence[int]) -> bool:
    rank = len(order)
    return tuple(order) == (*range(rank - 2), rank - 1, rank - 2)

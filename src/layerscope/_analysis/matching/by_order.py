"""Pairs kernels that have lost their names with operators, by their order and their likeness.

Kernels and operators of one likeness pair off in order, and only if they are equally many. So a
kernel may stay on no layer, but is not guessed onto one.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from layerscope._analysis.matching.by_hints import assign_kernels_to_ops
from layerscope._records import CONTRACTIONS, Graph, Kernel, Kind


class MatchKey(NamedTuple):
    """`mark` is whatever else both sides know, such as the size of the result."""

    kind: Kind
    mark: Hashable = None


Groups = dict[Hashable, list[int]]

_ALIKE: dict[Kind, Kind] = {"matmul": "convolution", "reduction": "pooling"}
"""A runtime may run one as the other."""


def pair_by_order(
    kernels: Sequence[MatchKey | None], ops: Sequence[MatchKey | None]
) -> dict[int, int]:
    """Each kernel's operator, by place. Products pair first; the rest, between two products."""

    def products(side: Sequence[MatchKey | None]) -> list[int]:
        return [place for place, one in enumerate(side) if one and one.kind in CONTRACTIONS]

    def pair(ours: Iterable[int], theirs: Iterable[int]) -> dict[int, int]:
        return _even_pairs(_grouped(kernels, ours), _grouped(ops, theirs))

    pairs = pair(products(kernels), products(ops))
    fixed = [(-1, -1), *sorted(pairs.items()), (len(kernels), len(ops))]
    taken = set(products(ops))
    for (kernel, op), (next_kernel, next_op) in pairwise(fixed):
        between = [place for place in range(op + 1, next_op) if place not in taken]
        found = pair(range(kernel + 1, next_kernel), between)
        pairs |= found
        taken.update(found.values())
    return pairs


def pair_by_mark(
    kernels: Sequence[MatchKey | None], ops: Sequence[MatchKey | None]
) -> dict[int, int]:
    """For marks that say enough by themselves, such as module paths, in any order."""
    return _even_pairs(_grouped(kernels, range(len(kernels))), _grouped(ops, range(len(ops))))


def assign_paired_kernels(
    kernels: Sequence[Kernel], graph: Graph, hints: Sequence[Sequence[str]]
) -> tuple[Kernel, ...]:
    """Assign kernels to operators, showing no fusion while any contraction is on no layer."""
    results = assign_kernels_to_ops(kernels, graph, hints)
    if all(one.layers for one in results if one.kind in CONTRACTIONS):
        return results
    return tuple(
        replace(
            one, layers=one.layers[:1], operators=one.operators[:1], flops=None, bytes_moved=None
        )
        if one.operators[1:]
        else one
        for one in results
    )


def _even_pairs(left: Groups, right: Groups) -> dict[int, int]:
    even = [key for key in left if len(left[key]) == len(right[key])]
    return {a: b for key in even for a, b in zip(left[key], right[key], strict=True)}


def _grouped(side: Sequence[MatchKey | None], places: Iterable[int]) -> Groups:
    groups: Groups = defaultdict(list)
    for place in places:
        if (one := side[place]) and one.kind != "unknown":
            groups[_ALIKE.get(one.kind, one.kind), one.mark].append(place)
    return groups

"""Pairs kernels that have lost their names with operators, by their order and a key.

Kernels and operators with the same key are paired in order, and only if they are equally many.
So a kernel may get no layer, but its layer is never guessed.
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
    """Map kernels to operators: the contractions first, then the rest between two of them."""

    def contractions(side: Sequence[MatchKey | None]) -> list[int]:
        return [index for index, key in enumerate(side) if key and key.kind in CONTRACTIONS]

    def pair(ours: Iterable[int], theirs: Iterable[int]) -> dict[int, int]:
        return _pair_equal_groups(_group_by_key(kernels, ours), _group_by_key(ops, theirs))

    pairs = pair(contractions(kernels), contractions(ops))
    fixed = [(-1, -1), *sorted(pairs.items()), (len(kernels), len(ops))]
    taken = set(contractions(ops))
    for (kernel, op), (next_kernel, next_op) in pairwise(fixed):
        between = [index for index in range(op + 1, next_op) if index not in taken]
        found = pair(range(kernel + 1, next_kernel), between)
        pairs |= found
        taken.update(found.values())
    return pairs


def pair_by_mark(
    kernels: Sequence[MatchKey | None], ops: Sequence[MatchKey | None]
) -> dict[int, int]:
    """Map kernels to operators by marks that need no order, such as module paths."""
    return _pair_equal_groups(
        _group_by_key(kernels, range(len(kernels))), _group_by_key(ops, range(len(ops)))
    )


def assign_paired_kernels(
    kernels: Sequence[Kernel], graph: Graph, hints: Sequence[Sequence[str]]
) -> tuple[Kernel, ...]:
    """Assign kernels to operators, showing no fusion while any contraction is on no layer."""
    results = assign_kernels_to_ops(kernels, graph, hints)
    if all(kernel.layers for kernel in results if kernel.kind in CONTRACTIONS):
        return results
    return tuple(
        replace(
            kernel,
            layers=kernel.layers[:1],
            operators=kernel.operators[:1],
            flops=None,
            bytes_moved=None,
        )
        if kernel.operators[1:]
        else kernel
        for kernel in results
    )


def _pair_equal_groups(left: Groups, right: Groups) -> dict[int, int]:
    even = [key for key in left if len(left[key]) == len(right[key])]
    return {a: b for key in even for a, b in zip(left[key], right[key], strict=True)}


def _group_by_key(side: Sequence[MatchKey | None], indices: Iterable[int]) -> Groups:
    groups: Groups = defaultdict(list)
    for index in indices:
        if (key := side[index]) and key.kind != "unknown":
            groups[_ALIKE.get(key.kind, key.kind), key.mark].append(index)
    return groups

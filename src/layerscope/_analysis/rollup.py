"""Adds a run's kernels up by kind, by compute unit or by any other key."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from layerscope._records import Kernel, OpTotal, Run

N = TypeVar("N", int, float)


@dataclass(frozen=True)
class Group:
    name: str
    count: int | None
    time_us: float | None
    cycles: int | None = None
    macs: int | None = None
    flops: int | None = None


def group_kernels(kernels: Iterable[Kernel], key: Callable[[Kernel], str]) -> list[Group]:
    """Group the kernels by `key`, with the slowest group first."""
    members: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        members[key(kernel)].append(kernel)
    return _sort_by_time(
        Group(
            name,
            len(group),
            _known_sum(kernel.time_us for kernel in group),
            _known_sum(kernel.cycles for kernel in group),
            _known_sum(kernel.macs for kernel in group),
            _known_sum(kernel.flops for kernel in group),
        )
        for name, group in members.items()
    )


def by_kind(run: Run) -> list[Group]:
    """Group by kind, and activations by function. Use a log's totals if rows are missing."""
    if not run.op_totals or (run.kernels and not run.partial):
        return group_kernels(run.kernels, kind_label)
    totals: dict[str, list[OpTotal]] = defaultdict(list)
    for total in run.op_totals:
        totals[kind_label(total)].append(total)
    return _sort_by_time(
        Group(name, _known_sum(row.count for row in group), sum(row.time_us for row in group))
        for name, group in totals.items()
    )


def by_unit(run: Run) -> list[Group]:
    """Group by compute unit. Returns nothing if all kernels ran on the same one."""
    groups = group_kernels(run.kernels, lambda kernel: kernel.unit or "not stated")
    return groups if len(groups) > 1 else []


def kind_label(entry: Kernel | OpTotal) -> str:
    return f"activation ({entry.function})" if entry.function else entry.kind


def _known_sum(values: Iterable[N | None]) -> N | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _sort_by_time(groups: Iterable[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: (group.time_us or 0, group.cycles or 0), reverse=True)

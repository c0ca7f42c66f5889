"""Lists the kernels that a runtime would run for a graph, with the work that each one does.

The names of the kinds and of the counts are the keys of a profile's `costs`. Released profiles
hold them, so their meanings must not change.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from layerscope._analysis.prediction.contractions import Counts
from layerscope._analysis.prediction.counters import AFTER, count_step, feeds_convolution
from layerscope._analysis.prediction.steps import Step

CALL, REORDER = "model call", "layout change"

_CACHES = {"beyond_1mb": 250_000, "beyond_8mb": 2_000_000}
_WEIGHT_CACHES = {"weights_beyond_2mb": 500_000, "weights_beyond_24mb": 6_000_000}
"""In float32 values. The fit finds which of these sizes matter on a device."""
_ALWAYS_CACHED = 20_000
COUNTS = (
    *("calls", "rows", "macs", "edge_macs", "row_macs"),
    *("inputs", "outputs", "weights", "taps", "patches", *_CACHES, *_WEIGHT_CACHES),
)

_FOLDABLE = ("batch norm", "scale", "shift", "add")
"""A runtime that fuses one of these may go on to fuse the next step."""
_IN_ANY_LAYOUT = ("batch norm", "add", "mul", "gelu", "pad for a convolution")


class Work(NamedTuple):
    """One kernel. `operators` are places in the graph; `host` is the work that may take it in."""

    kind: str
    counts: Counts
    operators: Sequence[int]
    host: int | None = None


class _Host(NamedTuple):
    """A layer into which a step may be fused, and its place among the works."""

    kind: str
    work: int


def list_work(steps: Sequence[Step], block: int) -> list[Work]:
    """List the kernels on a runtime whose convolutions take channels `block` at a time."""
    works = [Work(CALL, {"calls": 1}, step.operators) for step in steps[:1]]
    hosts: dict[Step | None, _Host] = {}
    layouts = _Layouts(block)
    for step in steps:
        parts = count_step(step, block)
        kind = parts[0][0] if parts else ""
        is_blocked = layouts.follow(step, kind, works)
        host = _find_host(step, kind, hosts, is_blocked)
        if host and (step.is_view or kind in _FOLDABLE):
            hosts[step] = host
        elif kind == "batch norm":
            hosts[step] = _Host(kind, len(works))
        elif step.op.kind == "convolution" or kind.endswith("linear"):
            hosts[step] = _Host(kind.rpartition(" ")[2], len(works))
        for name, counts in parts:
            if (repeat := step.op.repeat) != 1:
                counts = {key: count * repeat for key, count in counts.items()}
            if host and not step.is_view:
                works.append(Work(name + AFTER + host.kind, counts, step.operators, host.work))
            else:
                works.append(Work(name, counts, step.operators))
    _add_cache_misses(works)
    return works


def _find_host(
    step: Step, kind: str, hosts: Mapping[Step | None, _Host], is_blocked: bool
) -> _Host | None:
    """Find the layer that a step could be fused into: it must be the only user of its result."""
    if step.is_view or kind in _FOLDABLE or step.op.kind == "activation" or kind == "gelu":
        for source in step.sources:
            if source in hosts and source and len(source.users) == 1:
                return hosts[source] if kind != "add" or is_blocked else None
    return None


class _Layouts:
    """Follows which tensors are in the blocked layout of convolutions, and where that changes."""

    def __init__(self, block: int) -> None:
        self._block = block
        self._blocked: set[Step | None] = set()
        self._changed: set[Step | None] = set()

    def follow(self, step: Step, kind: str, works: list[Work]) -> bool:
        """Append the changes of layout that a step needs, and say whether it works on blocks."""
        is_blocked = len(step.shape) == 4 and self._works_on_blocks(step, kind)
        reads_blocks = is_blocked and kind != "input convolution"
        for source in step.sources:
            if (source in self._blocked) == reads_blocks or source in self._changed:
                continue
            if not kind.startswith("channel transpose"):  # which is itself such a change
                self._changed.add(source)
                size = prod(step.data[step.sources.index(source)].shape or ())
                works.append(Work(REORDER, {"calls": 1, "outputs": size}, step.operators[:1]))
        if is_blocked or (step.name == "transpose" and feeds_convolution(step)):
            self._blocked.add(step)
        return is_blocked

    def _works_on_blocks(self, step: Step, kind: str) -> bool:
        if step.op.kind == "convolution":
            return not kind.startswith(("unaligned", "transposed"))
        if step.op.kind == "pooling":
            return self._has_whole_blocks(step)
        if not self._blocked.issuperset(step.sources):
            return False
        if kind in ("scale", "shift"):  # only those that fold into a convolution
            source = step.sources[0]
            return bool(source and source.op.kind == "convolution" and len(source.users) == 1)
        if kind == "concat":
            return self._has_whole_blocks(step)
        return kind in _IN_ANY_LAYOUT or step.op.kind in ("activation", "resize")

    def _has_whole_blocks(self, step: Step) -> bool:
        return not any(prod((tensor.shape or ())[1:2]) % self._block for tensor in step.data)


def _add_cache_misses(works: Sequence[Work]) -> None:
    """Count the values that caches of some sizes can't hold: a kernel's data, and all weights."""
    total = sum([work.counts.get("weights", 0) for work in works])
    shares = {name: _missed_share(total, size) for name, size in _WEIGHT_CACHES.items()}
    for work in works:
        counts = work.counts
        if weights := counts.get("weights"):
            for name, share in shares.items():
                counts[name] = weights * share
        if (moved := counts.get("inputs", 0) + counts.get("outputs", 0)) > _ALWAYS_CACHED:
            for name, size in _CACHES.items():
                counts[name] = moved * _missed_share(moved / counts["calls"], size)


def _missed_share(values: float, cache: int) -> float:
    return values * values / (values * values + cache * cache)

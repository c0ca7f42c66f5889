"""The cost model: a kernel's time is the sum of its counts, each multiplied by a cost."""

from collections.abc import Mapping
from typing import NamedTuple

from layerscope._analysis.prediction.counters import AFTER
from layerscope._analysis.prediction.work import REORDER, Work

_USUALLY_FREE = ("batch norm", "scale", "shift", "relu", "relu6")
"""Nearly all runtimes fuse these, so the fit starts from no cost for them."""


class Costs(NamedTuple):
    """Microseconds for each count: by kind of kernel, and in general for any other kind."""

    kinds: Mapping[str, Mapping[str, float]]
    general: Mapping[str, float]

    def find_time(self, work: Work) -> tuple[str, float]:
        """Return the kind whose costs apply, and the time. An unmeasured fusion is not assumed."""
        kind = work.kind if work.kind in self.kinds else work.kind.partition(AFTER)[0]
        if (costs := self.kinds.get(kind)) is None:
            return kind, self.guess_time(work)
        counts = work.counts
        return kind, sum([cost * counts[name] for name, cost in costs.items() if name in counts])

    def guess_time(self, work: Work) -> float:
        return sum(
            count * self.general.get(name_general_cost(work.kind, name) or "", 0)
            for name, count in work.counts.items()
        )


def name_general_cost(kind: str, count: str) -> str | None:
    """Name the general cost of a count. A count that only corrects another has none."""
    own, _, host = kind.partition(AFTER)
    if kind in (REORDER, "reshape") or (host and own in _USUALLY_FREE):
        return None
    if count == "macs":
        return "depthwise_macs" if "depthwise" in kind else "3x3_macs" if "3x3" in kind else count
    if count in ("inputs", "outputs", "taps"):
        return "3x3_values" if kind == "3x3 convolution" else "values"
    if count in ("calls", "weights", "beyond_1mb", "weights_beyond_24mb"):
        return count
    return None

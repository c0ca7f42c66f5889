"""The answer to "is this normal?", in plain words."""

from collections.abc import Sequence
from math import fsum

from layerscope._analysis.kernels import figure
from layerscope._analysis.roofline import whole_us
from layerscope._base import units as units
from layerscope._records import CONTRACTIONS, Finding, Kind, Roofline, Run

NEAR = 5
"""Up to this many times the fastest possible time is normal."""
FAR = 20
LARGE_SAVING = 0.5
"""A run is not normal if the layers that the findings name take more than this share."""
_NO_FAULTS = ("wrong-precision", "slow-outlier", "memory-bound")
"""Their layers are the model's own work, however they are run."""


def verdict(run: Run, findings: Sequence[Finding]) -> str:
    """`findings` are the run's own, ranked."""
    return f"{_answer(run, findings)} {_prospect(run, findings)}".strip()


def times_text(ratio: float) -> str:
    """1.2396 is "1.24x"."""
    return f"{units.rate(ratio)}x"


def _answer(run: Run, findings: Sequence[Finding]) -> str:
    roofline, whole = run.roofline, whole_us(run)
    if not whole:
        return "Can't tell: there is no time for the whole model."
    blamed = {n for one in findings if one.rule not in _NO_FAULTS for n in one.kernels}
    lost = fsum(run.kernels[n].time_us or 0 for n in blamed if n < len(run.kernels))
    faulty = not run.partial and lost > LARGE_SAVING * (run.kernel_sum_us or 0)
    if roofline and roofline.distance and not roofline.doubt:
        return _by_distance(run, roofline, roofline.distance, faulty)
    if faulty:
        return "No: most of the time goes to layers that can be changed."
    if not roofline and (usage := _mac_usage(run)):
        word = "Yes" if usage >= 1 / NEAR else "Probably" if usage >= 1 / FAR else "Hardly"
        return (
            f"{word}, for {run.precision or 'its precision'}: by the log's own figures the NPU "
            f"works at {usage:.0%} of its peak."
        )
    if roofline:
        return f"Can't tell: {roofline.doubt}."
    return f"Can't tell without the chip{' and the precision' * (run.precision is None)}."


def _by_distance(run: Run, roofline: Roofline, distance: float, faulty: bool) -> str:
    times = f"it takes {times_text(distance)} the fastest possible time"
    if roofline.cores > 1 and distance >= roofline.cores:
        distance /= roofline.cores
        times += f" ({times_text(distance)} for the one core that a model gets by default)"
    if faulty:
        return f"No: {times}, and most of it goes to layers that can be changed."
    if distance <= NEAR:
        return f"Yes, for {roofline.precision} on {roofline.chip}: {times}."
    light = fsum(k.time_us or 0 for k in run.kernels if k.bound in ("memory", "overhead"))
    if roofline.limit == "compute" and light > LARGE_SAVING * (run.kernel_sum_us or 0):
        return (
            f"Probably: {times}, as {light / (run.kernel_sum_us or light):.0%} of its time is in "
            "layers that are limited by memory or overhead, and not by arithmetic."
        )
    if distance <= FAR:
        return f"Probably: {times}, and light or narrow layers never come near a chip's peak."
    return f"Only if its layers are tiny or limited by memory: {times}."


def _mac_usage(run: Run) -> float | None:
    """Over the whole run, where a log gives it for all its products."""
    products = [kernel for kernel in run.kernels if kernel.kind in CONTRACTIONS]
    if run.partial or not all(figure(kernel, "mac_usage") for kernel in products):
        return None
    busy = fsum(figure(kernel, "mac_usage") / 100 * (kernel.time_us or 0) for kernel in products)
    return busy / run.kernel_sum_us if run.kernel_sum_us else None


def _share(run: Run, kinds: frozenset[Kind]) -> float:
    time = fsum(kernel.time_us or 0 for kernel in run.kernels if kernel.kind in kinds)
    return time / run.kernel_sum_us if run.kernel_sum_us else 0


def _prospect(run: Run, findings: Sequence[Finding]) -> str:
    if not findings:
        return _all_clear(run)
    first, whole = findings[0], whole_us(run)
    if first.rule == "wrong-precision":
        return "The chip is faster in int8, so quantising is the first thing to try."
    savings = [one.max_saving_us for one in findings if one.max_saving_us]
    if not whole or len(savings) < len(findings) or sum(savings) >= LARGE_SAVING * whole:
        return "See what to change, below."
    products = _share(run, CONTRACTIONS)
    rest = (
        f" Convolutions and matrix products take {units.percent(products)}, and their speed "
        "depends on the precision."
    )
    return (
        f"The change{'s' * (len(findings) > 1)} below can save at most "
        f"{sum(savings) / whole:.0%}, which leaves {units.duration(whole - sum(savings))}."
    ) + (rest if run.precision is None and products > LARGE_SAVING else "")


def _all_clear(run: Run) -> str:
    if not (run.kernels or run.op_totals):
        return ""
    if _share(run, frozenset({"unknown"})) > LARGE_SAVING:
        return "Most of the time is in rows that don't show their operators."
    where = "the rows that are there" if run.partial else "its layers"
    return f"No known cause of slowness shows in {where}."

"""Answers the question "Is this normal?" for a run."""

from collections.abc import Sequence
from math import fsum

from layerscope._analysis.kernels import numeric_detail
from layerscope._analysis.roofline import whole_us
from layerscope._base import units as units
from layerscope._records import CONTRACTIONS, Answer, Finding, Kind, Roofline, Run, Verdict

NEAR = 5
"""Up to this many times the fastest possible time is normal."""
FAR = 20
LARGE_SAVING = 0.5
"""A run is not normal if the layers that the findings name take more than this share."""
_NO_FAULTS = (
    *("wrong-precision", "slow-outlier", "memory-bound", "int8", "int4", "costly-head"),
    *("conv1d-2d", "merge-convs"),
)
"""Their layers are the model's own work, however they are run."""


def judge_run(run: Run, findings: Sequence[Finding]) -> Verdict:
    """Say whether a run's time is normal. `findings` are the run's own, ranked."""
    return Verdict(*_answer(run, findings), _outlook(run, findings))


def _answer(run: Run, findings: Sequence[Finding]) -> tuple[Answer, str]:
    roofline, whole = run.roofline, whole_us(run)
    if not whole:
        return "unknown", "Can't tell: there is no time for the whole model."
    if run.noisy:
        return (
            "unknown",
            "Can't tell: the machine was busy or noisy. Measure again when it is idle.",
        )
    blamed = {n for finding in findings if finding.rule not in _NO_FAULTS for n in finding.kernels}
    lost = fsum(run.kernels[n].time_us or 0 for n in blamed if n < len(run.kernels))
    faulty = not run.partial and lost > LARGE_SAVING * (run.kernel_sum_us or 0)
    if roofline and roofline.distance and not roofline.doubt:
        return _by_distance(run, roofline, roofline.distance, faulty)
    if faulty:
        return "no", "No: most of the time goes to layers that can be changed."
    if not roofline and (usage := _mac_usage(run)):
        answer: Answer = (
            "yes" if usage >= 1 / NEAR else "probably" if usage >= 1 / FAR else "unlikely"
        )
        return answer, (
            f"{answer.capitalize()}, for {run.precision or 'its precision'}: by the log's own "
            f"figures the NPU works at {usage:.0%} of its peak."
        )
    if roofline:
        return "unknown", f"Can't tell: {roofline.doubt}."
    return (
        "unknown",
        f"Can't tell without the chip{' and the precision' * (run.precision is None)}.",
    )


def _by_distance(run: Run, roofline: Roofline, distance: float, faulty: bool) -> tuple[Answer, str]:
    times = f"it takes {units.rate(distance)} times the fastest possible time"
    if roofline.cores > 1 and distance >= roofline.cores:
        distance /= roofline.cores
        times += f" ({units.rate(distance)} times for the one core that a model gets by default)"
    if faulty:
        return "no", f"No: {times}, and most of it goes to layers that can be changed."
    if distance <= NEAR:
        return "yes", (
            f"Yes, for {roofline.precision} on {roofline.chip}: {times}, and layerscope's own "
            f"limit for normal is {NEAR} times."
        )
    light = fsum(k.time_us or 0 for k in run.kernels if k.bound in ("memory", "overhead"))
    if roofline.limit == "compute" and light > LARGE_SAVING * (run.kernel_sum_us or 0):
        return "probably", (
            f"Probably: {times}, as {light / (run.kernel_sum_us or light):.0%} of its time is in "
            "layers that are limited by memory or overhead, and not by arithmetic."
        )
    if distance <= FAR:
        return "probably", f"Probably: {times}, and small layers never come near a chip's peak."
    return "unlikely", f"Only if its layers are tiny or limited by memory: {times}."


def _mac_usage(run: Run) -> float | None:
    """The NPU's use over the whole run, if a log gives it for every contraction."""
    contractions = [kernel for kernel in run.kernels if kernel.kind in CONTRACTIONS]
    if run.partial or not all(numeric_detail(kernel, "mac_usage") for kernel in contractions):
        return None
    busy = fsum(
        numeric_detail(kernel, "mac_usage") / 100 * (kernel.time_us or 0) for kernel in contractions
    )
    return busy / run.kernel_sum_us if run.kernel_sum_us else None


def _share(run: Run, kinds: frozenset[Kind]) -> float:
    time = fsum(kernel.time_us or 0 for kernel in run.kernels if kernel.kind in kinds)
    return time / run.kernel_sum_us if run.kernel_sum_us else 0


def _outlook(run: Run, findings: Sequence[Finding]) -> str:
    if not findings:
        return _without_findings(run)
    first, whole = findings[0], whole_us(run)
    if first.rule == "wrong-precision":
        return "The chip is built for int8, so quantising is the first thing to try."
    savings = [finding.max_saving_us for finding in findings if finding.max_saving_us]
    if not whole or len(savings) < len(findings) or sum(savings) >= LARGE_SAVING * whole:
        return "See what to change, below."
    contractions = _share(run, CONTRACTIONS)
    rest = (
        f" Convolutions and matrix multiplications take {units.percent(contractions)}, and "
        "their speed depends on the precision."
    )
    return (
        f"The change{'s' * (len(findings) > 1)} below can save at most "
        f"{sum(savings) / whole:.0%}, which leaves {units.duration(whole - sum(savings))}."
    ) + (rest if run.precision is None and contractions > LARGE_SAVING else "")


def _without_findings(run: Run) -> str:
    if not (run.kernels or run.op_totals):
        return ""
    if _share(run, frozenset({"unknown"})) > LARGE_SAVING:
        return "Most of the time is in rows that don't show their operators."
    where = "the rows that are there" if run.partial else "its layers"
    return f"No known cause of slowness shows in {where}."

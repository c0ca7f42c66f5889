"""Whether one model is faster than another, from timings that are noisy at two levels.

Rounds differ within a process, and two processes that run the same file differ by a few percent
for as long as they live (memory layout, the core they got). No number of runs in one process
shows the second kind, so the interval never falls below an allowance for it.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import exp, log, sqrt
from statistics import fmean, median, stdev

from layerscope._records import Latency, Ratio, Run

PROCESS_SD = 0.025
"""The least standard deviation assumed for the log ratio of two processes that took turns."""
DRIFT = 1.25
"""How far a machine's speed may move between runs that were made at different times."""

BUSY_DRIFT = 2.5
"""The same, if the machine was busy during one of the runs."""

_Z = 2.58  # wider than 95% needs, since the allowances are assumed and not measured
_STUDENT = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)  # 97.5%, by degrees of freedom
_SHORTEST_US = 1e-3
_WIDE = 1.25


def latency_ratio(a: Sequence[Run], b: Sequence[Run], *, in_turn: bool = True) -> Ratio | None:
    """Return B's time over A's from pairs of processes, or None without raw samples.

    `in_turn` says that the two runs of a pair took turns, so that their rounds can be matched.
    """
    pairs = [
        _pair(_rounds(first), _rounds(second), in_turn)
        for first, second in zip(a, b, strict=False)
        if first.samples_us and second.samples_us and not (first.error or second.error)
    ]
    if not pairs:
        return None
    centres, count = [centre for centre, _ in pairs], len(pairs)
    half = _Z * sqrt((PROCESS_SD**2 + fmean(error**2 for _, error in pairs)) / count)
    if count > 1:
        half = max(half, _student(count) * stdev(centres) / sqrt(count))
    centre = fmean(centres)
    low, high = exp(centre - half), exp(centre + half)
    if not in_turn:  # a busy machine only ever makes a run slower
        low = min(low, exp(centre) / (BUSY_DRIFT if any(run.noisy for run in b) else DRIFT))
        high = max(high, exp(centre) * (BUSY_DRIFT if any(run.noisy for run in a) else DRIFT))
    if high < 1 or low > 1:
        return Ratio(exp(centre), low, high, "faster" if high < 1 else "slower")
    return Ratio(exp(centre), low, high, "no measurable difference")


def ratio_warnings(ratio: Ratio | None) -> tuple[str, ...]:
    """A warning where "no measurable difference" could be mistaken for "as fast"."""
    if ratio is None or ratio.verdict != "no measurable difference" or ratio.high < _WIDE:
        return ()
    return (
        f"The timings are too few or too noisy to rule out {ratio.high:.2f}x the time. Raise "
        "--runs, or run it again on a quiet machine.",
    )


def _student(count: int) -> float:
    return _STUDENT[min(count - 1, len(_STUDENT)) - 1]


def _rounds(run: Run) -> list[float]:
    """The logarithm of each round's median."""
    whole = sum(run.round_sizes) == len(run.samples_us) and len(run.round_sizes) > 1
    sizes = run.round_sizes if whole else [1] * len(run.samples_us)
    spans = pairwise(accumulate(sizes, initial=0))
    return [log(max(median(run.samples_us[i:j]), _SHORTEST_US)) for i, j in spans if j > i]


def _pair(a: list[float], b: list[float], in_turn: bool) -> tuple[float, float]:
    """The log ratio of two processes, and its standard error."""
    if not in_turn:
        return median(b) - median(a), sqrt(_error(a) ** 2 + _error(b) ** 2)
    # A slow model sits out some rounds, so rounds are matched by their place in the whole.
    count = min(len(a), len(b))
    ratios = [
        b[(n + 1) * len(b) // count - 1] - a[(n + 1) * len(a) // count - 1] for n in range(count)
    ]
    return median(ratios), _error(ratios)


def _error(values: Sequence[float]) -> float:
    """The standard error of the median, by the median deviation, which one stall can't inflate."""
    if len(values) < 3:
        return 0.25  # too few to show how much they vary
    centre = median(values)
    deviation = 1.4826 * median(abs(value - centre) for value in values)
    return 1.2533 * deviation / sqrt(len(values)) * _student(len(values)) / _STUDENT[-1]


def merge_runs(runs: Sequence[Run]) -> Run:
    """One model's runs in several processes as one run. A failure in any is its failure."""
    if failed := next((run for run in runs if run.error), None):
        return failed
    samples = tuple(time for run in runs for time in run.samples_us)

    def typical(name: str) -> float | None:
        known = sorted(value for run in runs if (value := getattr(run, name)) is not None)
        return known[(len(known) - 1) // 2] if known else None

    figures = ("reported_total_us", "load_us", "first_run_us", "peak_memory_bytes")
    return replace(
        runs[0],
        latency_us=Latency.of(samples) if samples else runs[0].latency_us,
        samples_us=samples,
        noisy=any(run.noisy for run in runs),
        round_sizes=tuple(size for run in runs for size in run.round_sizes),
        warnings=tuple(dict.fromkeys(warning for run in runs for warning in run.warnings)),
        **{name: typical(name) for name in figures},  # type: ignore[arg-type]
    )

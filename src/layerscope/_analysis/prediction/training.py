"""Makes a profile from timed networks: its costs, what is fused, and its held-out error."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from layerscope._analysis.prediction.costs import Costs
from layerscope._analysis.prediction.counters import AFTER
from layerscope._analysis.prediction.fit import Problem, Timing
from layerscope._analysis.prediction.predict import NAMED_SHARE
from layerscope._analysis.prediction.profile import Errors, Profile
from layerscope._analysis.prediction.work import Work

BLOCKS = (4, 8, 16)
"""The float32 values in a vector register of NEON, AVX2 and AVX-512."""
COVERAGE, ENOUGH = 0.9, 20
"""The share of held-out networks in the interval, and how many it takes to find that."""
FUSED_SHARE = 0.1
"""Without kernels' times, a step is taken as fused if it adds less than this share of a copy."""


def fit_profile(
    timings: Sequence[Timing], folds: int, blocks: Sequence[int] = BLOCKS, **facts: Any
) -> Profile:
    """Fit a profile whose other fields are `facts`. Families are held out in `folds` parts."""
    everything = np.ones(len(timings), bool)
    fits = [(problem := Problem(timings, block), *problem.fit(everything)) for block in blocks]
    problem, rates, found = min(fits, key=lambda fit: fit[0].measure_misfit(fit[2]))
    costs = problem.name_costs(rates, found)
    works = [work for network in problem.works for work in network]
    longest: dict[str, float] = defaultdict(float)
    for work in works:
        longest[work.kind] = max(longest[work.kind], costs.find_time(work)[1])
    return Profile(
        errors=_summarise_errors([*_hold_out(problem, timings, folds)], costs, works),
        channel_block=problem.block,
        costs=costs.kinds,
        general_costs=costs.general,
        longest_us={kind: float(f"{time:.3g}") for kind, time in sorted(longest.items())},
        fused=_find_fused(timings, problem.works, costs),
        **facts,
    )


class _HeldOut(NamedTuple):
    """A network's predicted time over its measured one, and whether all its kinds were known."""

    ratio: float
    is_familiar: bool


def _hold_out(problem: Problem, timings: Sequence[Timing], folds: int) -> Iterator[_HeldOut]:
    """Predict each network by a fit that has not seen its family."""
    families = list(dict.fromkeys(timing.family for timing in timings))
    groups = [families.index(t.family) for t in timings] if families[1:] else range(len(timings))
    fold_of = np.array(groups) % folds
    for fold in np.unique(fold_of):
        is_used = fold_of != fold
        general, own = problem.fit(is_used)
        costs, predicted = problem.name_costs(general, own), problem.predict(own)
        seen = {work.kind for index in np.flatnonzero(is_used) for work in problem.works[index]}
        for index in np.flatnonzero(~is_used).tolist():
            new = sum(costs.guess_time(w) for w in problem.works[index] if w.kind not in seen)
            ratio = float(predicted[index] / timings[index].latency_us)
            yield _HeldOut(ratio, new <= NAMED_SHARE * predicted[index])


def _summarise_errors(held: Sequence[_HeldOut], costs: Costs, works: Sequence[Work]) -> Errors:
    """The interval is for familiar layers, as a prediction widens it for the others."""
    own: dict[str, float] = defaultdict(float)
    guessed: dict[str, float] = defaultdict(float)
    for work in works:
        own[work.kind] += costs.find_time(work)[1]
        guessed[work.kind] += costs.guess_time(work)
    misses = [own[k] / guessed[k] for k in own if own[k] and guessed[k] and AFTER not in k]
    ratios = [each.ratio for each in held]
    familiar = [each.ratio for each in held if each.is_familiar]
    return Errors(
        networks=len(held),
        median=round(median(abs(ratio - 1) for ratio in ratios), 4),
        interval=_find_covering_factor(familiar if len(familiar) >= ENOUGH else ratios, COVERAGE),
        unfamiliar=max(_find_covering_factor(misses, COVERAGE), _find_covering_factor(ratios, 1)),
    )


def _find_covering_factor(ratios: Sequence[float], share: float) -> float:
    """Find the factor, up or down, that a further ratio stays within with this probability."""
    factors = sorted(max(ratio, 1 / max(ratio, 1e-6)) for ratio in ratios) or [1]
    return round(float(factors[min(ceil(share * (len(factors) + 1)), len(factors)) - 1]), 3)


def _find_fused(
    timings: Sequence[Timing], works: Sequence[Sequence[Work]], costs: Costs
) -> tuple[str, ...]:
    """List the kinds that mostly had no kernel of their own, or else that cost nearly nothing."""
    votes: Counter[str] = Counter()
    for timing, network in zip(timings, works, strict=True):
        mains = {operators[0] for _, operators in timing.kernels if operators}
        for work in (work for work in network if work.host is not None):
            if network[work.host or 0].operators[0] in mains:
                is_fused = mains.isdisjoint(work.operators)
            else:
                alone = costs.guess_time(work._replace(kind="copy"))
                is_fused = costs.find_time(work)[1] < FUSED_SHARE * alone
            votes[work.kind] += 1 if is_fused else -1
    return tuple(sorted(+votes))

"""Decides which candidates to make, and which of them wins.

All that pass the checks are timed once. The promising ones are then timed again in fresh
processes, so that a candidate which was only lucky does not win.
"""

from collections.abc import Iterable, Sequence

from layerscope._optimizer.candidates import CandidateFile, CandidateStore
from layerscope._optimizer.engines import OWN_ENGINE
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.steps import Float16, Quantize, Replace, Step
from layerscope._optimizer.timing import Timer, TimingRound

PROMISING = 0.97
"""A rewrite that takes this share of the time or less is combined with the others that do."""
MAX_SLOWDOWN = 1.3
"""A candidate that takes this many times the fastest one's time is not timed again."""


def find_best(store: CandidateStore, options: OptimizeOptions, timer: Timer) -> CandidateFile:
    first = _try_steps(store, options, timer)
    finalists = _finalists(_eligible(store, options, timer), first)
    if all(candidate.path == store.original.path for candidate in finalists):
        return store.original
    final = timer.time([store.original, *finalists], thorough=True)
    eligible = _eligible(store, options, timer)
    if timed := [candidate for candidate in eligible if final.run(candidate)]:
        return _choose(timed, final)
    return _choose(eligible or [store.original], first)  # the target ran no finalist


def _try_steps(store: CandidateStore, options: OptimizeOptions, timer: Timer) -> TimingRound:
    """Time each engine and each rewrite alone, and then make the combinations that may win."""
    original = store.original
    cleaned = _try_each(store, original, options.engines)
    base = cleaned.get(OWN_ENGINE, original)
    singles = _try_each(store, base, options.rewrites)
    timing = timer.time((c for c in store.candidates if c.passed), thorough=False)
    best = _choose([original, *cleaned.values()], timing)
    limit = PROMISING * timing.latency(base)
    faster = [step for step, single in singles.items() if timing.latency(single) < limit]
    harmless = [step for step, single in singles.items() if not timing.is_slower(single, base)]
    required = [step for step in options.required if isinstance(step, Replace) or step in singles]
    last: list[Step] = [step for step in options.required if isinstance(step, Float16)]
    recipes = [[*required, *faster, *last], [*required, *last]]
    if options.int8:
        int8 = Quantize(store.calibration)
        recipes += [[*required, int8], [*required, *faster, int8]]
    elif faster and not last:  # a small gain shows only once the large ones are made
        recipes.append([*required, *faster, *harmless])
    for steps in dict.fromkeys(tuple(dict.fromkeys(steps)) for steps in recipes if steps):
        # Another engine may have changed a pattern, or its result may not suit the quantiser.
        for start in dict.fromkeys((base if best is original else best, base)):
            made = store.derive(start, steps)
            if made and made.passed and {*steps} & {*options.required} <= {*made.steps}:
                break
    return timing


def _try_each(
    store: CandidateStore, base: CandidateFile, steps: Iterable[Step]
) -> dict[Step, CandidateFile]:
    made = {step: store.derive(base, [step]) for step in steps}
    return {step: candidate for step, candidate in made.items() if candidate and candidate.passed}


def _eligible(store: CandidateStore, options: OptimizeOptions, timer: Timer) -> list[CandidateFile]:
    """Return the sound candidates that have the most required steps."""
    sound = [c for c in store.candidates if c.passed and not any(r.failed(c) for r in timer.rounds)]
    counts = [len({*options.required} & {*candidate.steps}) for candidate in sound]
    return [c for c, count in zip(sound, counts, strict=True) if count == max(counts)]


def _finalists(candidates: Sequence[CandidateFile], timing: TimingRound) -> list[CandidateFile]:
    """Return the smallest, those faster than all smaller ones, and those not timed yet."""
    timed = sorted(filter(timing.run, candidates), key=_preference)
    leaders = timed[:1]
    for candidate in timed:
        if timing.latency(candidate) < timing.latency(leaders[-1]):
            leaders.append(candidate)
    close = [
        c for c in leaders[1:] if timing.latency(c) <= MAX_SLOWDOWN * timing.latency(leaders[-1])
    ]
    return [*leaders[:1], *close, *(c for c in candidates if not timing.run(c))]


def _choose(candidates: Sequence[CandidateFile], timing: TimingRound) -> CandidateFile:
    """Return the smallest of the candidates that no other is measurably faster than."""
    working = [candidate for candidate in candidates if not timing.failed(candidate)] or candidates
    tied = [c for c in working if not any(timing.is_slower(c, other) for other in working)]
    first = min(tied or working, key=_preference)
    equals = [candidate for candidate in tied if _preference(candidate) == _preference(first)]
    fastest = min(equals, key=timing.latency, default=first)
    better = timing.latency(fastest) < PROMISING * timing.latency(first)
    return fastest if better and first.steps else first


def _preference(candidate: CandidateFile) -> tuple[bool, int]:
    """Order tied candidates. int8 was asked for, so it comes first."""
    return not candidate.has(Quantize), candidate.nodes or 0

"""Searches the float candidates: clean-up engines, rewrites and replacements.

The gains of rewrites are often small alone and large together. So all that match are applied at
once. Then each one that may be slower on some target is left out in turn.
"""

from collections.abc import Sequence
from typing import NamedTuple

from layerscope._onnx.rewrites import REWRITES
from layerscope._optimizer.candidates import CandidateFile, CandidateStore
from layerscope._optimizer.engines import OWN_ENGINE
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.steps import Float16, Replace, Rewrite, Step
from layerscope._optimizer.timing import CLOSE, Timer
from layerscope._records import LayerPrecision

_KERNEL_US = 1.0
"""About what one small kernel costs, and so what a clean-up saves by removing it."""


class Result(NamedTuple):
    """The winner. After a search for int8, also the precision of each layer and some notes."""

    winner: CandidateFile
    layers: tuple[LayerPrecision, ...] = ()
    notes: tuple[str, ...] = ()


def find_best_float(store: CandidateStore, options: OptimizeOptions, timer: Timer) -> CandidateFile:
    original = store.original
    cleaned = store.derive(original, [OWN_ENGINE]) if OWN_ENGINE in options.engines else None
    base = cleaned if cleaned and cleaned.passed else original
    steps = _apply_together(store, base, options)
    if store.deadline.seconds and store.deadline.allows_step():  # so that there is a best so far
        timer.time_once(_eligible(store, options, timer)[-1:])
    safe = _leave_out_each(store, base, steps)

    def find_entrants() -> list[CandidateFile]:
        """`safe` does less work than `base`, which so is timed only if nothing gains."""
        eligible = _eligible(store, options, timer)
        if safe in eligible and not (timer.run(safe) and original in timer.leaders(eligible)):
            return [c for c in eligible if c is original or c is not base]
        return eligible

    if store.deadline.allows_step():
        timer.time_once(find_entrants())
    _try_other_engines(store, base, steps, options, timer)
    entrants: list[CandidateFile] = []
    while entrants != (entrants := find_entrants()):  # the target may reject some
        timer.race(entrants, original)
    return choose(entrants or [original], original, timer)


def convert_to_float16(
    store: CandidateStore, best: CandidateFile, options: OptimizeOptions, timer: Timer
) -> CandidateFile:
    """Return `best` in float16, whether or not that is faster. If that fails, return `best`."""
    plain = [step for step in options.required if step in best.steps]
    for base, steps in ((best, []), (store.original, plain)):  # a rewrite may not suit float16
        made = store.derive(base, [*steps, Float16()])
        if made and made.passed:
            timer.race([made], store.original)
            if not timer.failed(made):
                return made
    return best


def choose(
    candidates: Sequence[CandidateFile], original: CandidateFile, timer: Timer
) -> CandidateFile:
    """Return the fastest. If that is a tie with the original, return the one with fewest nodes."""
    tied = timer.leaders(candidates)
    if not tied:  # there was no time to measure any
        return candidates[0]
    if original not in tied:
        return timer.fastest(tied)
    harmless = [candidate for candidate in tied if not timer.costs_more(candidate, original)]
    return min(timer.near_fastest(harmless), key=lambda candidate: candidate.nodes or 0)


def _apply_together(
    store: CandidateStore, base: CandidateFile, options: OptimizeOptions
) -> list[Step]:
    """Make one candidate with all steps that match and pass the checks, and return those steps."""
    wanted: list[Step] = [step for step in options.required if isinstance(step, Replace)]
    wanted += options.rewrites
    made = store.derive(base, wanted)
    matching = [step for step in wanted if made and step in made.steps[len(base.steps) :]]
    if made is None or made.passed:
        return matching
    sound: list[Step] = []
    for step in matching:
        made = store.derive(base, [*sound, step])
        if made and made.passed and step in made.steps[len(base.steps) :]:
            sound.append(step)
    return sound


def _leave_out_each(
    store: CandidateStore, base: CandidateFile, steps: Sequence[Step]
) -> CandidateFile | None:
    """Leave out each step that may slow the model, and then all of them. Return that last form."""
    doubtful = [
        step
        for step in steps
        if isinstance(step, Rewrite) and REWRITES[step.name].may_slow and not step.forced
    ]
    for step in doubtful if len(doubtful) > 1 else ():
        store.derive(base, [other for other in steps if other != step])
    return store.derive(base, [step for step in steps if step not in doubtful])


def _try_other_engines(
    store: CandidateStore,
    base: CandidateFile,
    steps: Sequence[Step],
    options: OptimizeOptions,
    timer: Timer,
) -> None:
    """Run each engine that could matter. If one beats our own, give its result the steps too."""
    results = []
    for engine in (engine for engine in options.engines if engine != OWN_ENGINE):
        if engine.portable and not options.only and _is_clean(base, store.original, timer):
            store.leave_out(engine, "skipped", "what a clean-up could still remove takes no time")
        elif (made := store.derive(store.original, [engine])) and made.passed:
            results.append(made)
    if steps and results and store.deadline.allows_step():
        if any(timer.run(made) is None for made in results):
            timer.time_once([base, *results])
        if (best := choose([base, *results], base, timer)) is not base:
            store.derive(best, steps)


def _is_clean(base: CandidateFile, original: CandidateFile, timer: Timer) -> bool:
    """Whether removing every remaining copy and shape kernel would gain less than the noise."""
    if not base.steps or base.execution is None or (run := timer.run(original)) is None:
        return False
    return (base.execution.removable + 1) * _KERNEL_US < (CLOSE - 1) * (run.total_us or 0)


def _eligible(store: CandidateStore, options: OptimizeOptions, timer: Timer) -> list[CandidateFile]:
    """Return the sound candidates that have the most required steps."""
    sound = [c for c in store.candidates if c.passed and not timer.failed(c)]
    counts = [len({*options.required} & {*candidate.steps}) for candidate in sound]
    return [c for c, count in zip(sound, counts, strict=True) if count == max(counts)]

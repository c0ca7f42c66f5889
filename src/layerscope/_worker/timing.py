"""The one timing loop."""

from __future__ import annotations

import gc
from statistics import median
from time import perf_counter, perf_counter_ns, process_time, sleep
from typing import Callable

Clock = Callable[[], int]
Step = Callable[[], object]

STEADY = 0.05  # two windows of runs whose medians are this close
CROWDED = 0.1  # the share of a typical run that may go to waiting for a core
WINDOW_US = 50_000
MAX_WINDOW_RUNS = 2000
MAX_WARMUP_US = 3_000_000
SETTLE_US = 20_000
IDLE_WINDOW_S = 0.016  # a system may count the time of a running thread only at each tick
MAX_SPIN_S = 0.3


def _do_nothing() -> None:
    pass


def sample(
    run: Step, count: int, clock: Clock = perf_counter_ns, reset: Step = _do_nothing
) -> list[float]:
    """Return the microseconds of each of `count` runs. `reset` follows each, and is not timed."""
    times = [0] * count
    collecting = gc.isenabled()
    gc.disable()
    try:
        for place in range(count):
            start = clock()
            run()
            times[place] = clock() - start
            reset()
    finally:
        if collecting:
            gc.enable()
    return [time / 1000 for time in times]


def count_settling_runs(typical_us: float) -> int:
    """Return how many untimed runs refill the caches after another model has used them."""
    return (int(SETTLE_US / max(typical_us, 20)) or 1) if typical_us < 5 * SETTLE_US else 0


def wait_until_idle() -> None:
    """Wait until this process uses no core, or for `MAX_SPIN_S`.

    A runtime's threads spin for 50 to 200 ms after a run, and would take cores from the next model.
    """
    end = perf_counter() + MAX_SPIN_S
    while perf_counter() < end:
        used = process_time()
        sleep(IDLE_WINDOW_S)
        if process_time() - used < IDLE_WINDOW_S / 4:
            return


def is_crowded(times_us: list[float], waited_us: float) -> bool:
    """Whether waiting for a core has raised the median. A steady load leaves no spread to see."""
    total = sum(times_us)
    if waited_us <= CROWDED * total or not times_us:
        return False
    return (1 - CROWDED) * median(times_us) > (total - waited_us) / len(times_us)


def warm_up(run: Step, clock: Clock = perf_counter_ns, reset: Step = _do_nothing) -> float:
    """Run until the time is steady, or for three seconds; return the latest typical time."""
    previous = spent = sample(run, 1, clock, reset)[0]
    while spent < MAX_WARMUP_US:
        window = _window(run, clock, reset)
        latest, spent = median(window), spent + max(sum(window), WINDOW_US)
        if abs(latest - previous) <= STEADY * latest and spent >= 2 * WINDOW_US:
            return latest
        previous = latest
    return previous


def _window(run: Step, clock: Clock, reset: Step) -> list[float]:
    times: list[float] = []
    total = 0.0
    while total < WINDOW_US and len(times) < MAX_WINDOW_RUNS:
        times += sample(run, 1, clock, reset)
        total += times[-1]
    return times

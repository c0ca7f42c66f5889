"""Times jobs in several fresh processes each, which a verdict of "faster" needs."""

import time
from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from layerscope._measure.latency import Measurement, measure
from layerscope._request import Schedule
from layerscope._sessions.job import Job

PROCESSES = 4
SLOW_PASS_SECONDS = 30
"""Where one process for each job takes longer than this a job, no more are started."""


def measure_side_by_side(
    jobs: Sequence[Job], schedule: Schedule, processes: int = PROCESSES
) -> list[list[Measurement]]:
    """Return a measurement from each process, for each job. They share the schedule's runs."""
    runs = schedule.runs and ceil(schedule.runs / processes)
    part = replace(schedule, runs=runs, seconds=schedule.seconds / processes)
    results: list[list[Measurement]] = [[] for _ in jobs]
    start = time.monotonic()
    for number in range(processes):
        alive = [n for n, done in enumerate(results) if not (done and done[-1].run.error)]
        alive = alive[::-1] if number % 2 else alive  # no job is always the first to start
        taken = measure([jobs[n] for n in alive], part, share=True)
        for index, measured in zip(alive, taken, strict=True):
            results[index].append(measured)
        slow = time.monotonic() - start > SLOW_PASS_SECONDS * len(jobs)
        if number == 0 and slow and not schedule.runs:
            break
    return results

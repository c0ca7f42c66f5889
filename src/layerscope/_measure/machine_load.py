"""Measures how much of this machine other programs use while a model is timed."""

import time
from contextlib import suppress

import psutil

_SHORTEST_S = 0.5  # the system counts CPU time in ticks of about 10 ms
_SPARE_CORES = 0.25


class LoadMeter:
    """Counts from its creation until `stop`."""

    def __init__(self) -> None:
        process = psutil.Process()
        every_core = range(psutil.cpu_count() or 1)
        self._cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else every_core
        self._ours = [process, *process.children(recursive=True)]
        self._start = time.monotonic(), self._others_s()
        self._others = 0.0

    def _others_s(self) -> float:
        cores = [t for core, t in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        used = sum(
            t.user + t.system + getattr(t, "nice", 0) + getattr(t, "steal", 0) for t in cores
        )
        for process in self._ours:
            with suppress(psutil.Error):
                used -= sum(process.cpu_times()[:2])
        return float(used)

    def stop(self) -> None:
        elapsed = time.monotonic() - self._start[0]
        if elapsed >= _SHORTEST_S and all(process.is_running() for process in self._ours):
            self._others = (self._others_s() - self._start[1]) / elapsed

    def is_busy(self, threads: int) -> bool:
        """Say whether other programs left too few cores for so many threads."""
        free = len(self._cores) - self._others
        return free < min(threads, len(self._cores)) - _SPARE_CORES

"""Times candidates side by side on the target, and stops timing those that clearly lose.

In one pass, each candidate runs in a fresh process and takes turns with the others. The original
is in every pass. Two candidates are compared only over the passes that they shared.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from math import ceil, inf
from pathlib import Path
from statistics import median
from time import monotonic

from layerscope import _runtimes
from layerscope._analysis.ratio import latency_ratio, merge_runs
from layerscope._base import progress, units
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._measure.latency import Measurement
from layerscope._measure.output_checks import check_conversion
from layerscope._measure.side_by_side import SLOW_PASS_SECONDS, measure_side_by_side
from layerscope._optimizer.candidates import CandidateFile, CandidateStore
from layerscope._records import Ratio, Run
from layerscope._request import Schedule, Target
from layerscope._sessions.job import Job

CLOSE = 1.03
"""Times that differ by less than this factor are taken as equal."""
_CONFIRMING_PASSES = 2
"""A clear winner is timed this often, in case it was only lucky."""
_PASS_SECONDS = 0.25
"""Longer passes gain little, as two processes differ by more than the runs within one."""
_MEMORY_NOISE = 1.02


class Timer:
    def __init__(
        self, store: CandidateStore, target: Target, schedule: Schedule, max_passes: int
    ) -> None:
        self.target, self._store, self._max_passes = target, store, max_passes
        runs = schedule.runs and ceil(schedule.runs / max_passes)
        seconds = min(schedule.seconds / max_passes, _PASS_SECONDS)
        self.schedule = replace(schedule, runs=runs, seconds=seconds)
        self._passes: list[dict[Hashable, Run]] = []
        self._jobs: dict[Path, Job] = {}
        self._latest: dict[Path, Measurement] = {}

    def job(self, candidate: CandidateFile) -> Job:
        """Prepare the candidate for the target, once."""
        if candidate.path not in self._jobs:
            loaded = self._store.load(candidate)
            self._jobs[candidate.path] = _runtimes.prepare(loaded, self.target, self._store.folder)
        return self._jobs[candidate.path]

    def time_once(self, candidates: Iterable[CandidateFile]) -> None:
        """Make one pass. Of the candidates that run alike, only the first is timed."""
        runs: dict[Hashable, Run] = {}
        timed: dict[Hashable, CandidateFile] = {}
        for candidate in (self._store.original, *candidates):
            if candidate.timing_key not in timed and not self.failed(candidate):
                try:
                    self.job(candidate)
                    timed[candidate.timing_key] = candidate
                except LayerscopeError as error:
                    if candidate is self._store.original and not isinstance(error, RunError):
                        raise  # such as a runtime that is not installed
                    failure = Run(candidate.name, self.target.runtime, error=str(error))
                    runs[candidate.timing_key] = failure
        order = list(timed.values())[:: -1 if len(self._passes) % 2 else 1]  # none is always first
        progress.step(f"Timing {units.plural(len(order), 'model')}, pass {len(self._passes) + 1}")
        start = monotonic()
        with progress.details():
            results = measure_side_by_side([*map(self.job, order)], self.schedule, 1)
        if monotonic() - start > SLOW_PASS_SECONDS * len(order) and not self.schedule.runs:
            self._max_passes = 1
        for candidate, (measured,) in zip(order, results, strict=True):
            runs[candidate.timing_key], self._latest[candidate.path] = measured.run, measured
        self._passes.append(runs)

    def race(self, candidates: Sequence[CandidateFile], baseline: CandidateFile) -> None:
        """Time the leaders until one clearly beats `baseline`, or the passes are used up."""
        while self._store.deadline.allows_step():
            leaders = self.leaders(candidates)
            if leaders and all(c.timing_key != baseline.timing_key for c in leaders):
                leaders = [self.fastest(leaders)]
            entrants = leaders + [c for c in candidates if not self._runs(c)]
            keys = {candidate.timing_key for candidate in entrants}
            wanted = self._max_passes if baseline.timing_key in keys else _CONFIRMING_PASSES
            wanted = 1 if keys == {baseline.timing_key} else min(wanted, self._max_passes)
            if all(len(self._runs(candidate)) >= wanted for candidate in entrants):
                return
            self.time_once([baseline, *entrants])

    def leaders(self, candidates: Sequence[CandidateFile]) -> list[CandidateFile]:
        """Return the timed candidates that no other is measurably faster than."""
        timed = [c for c in candidates if self._runs(c) and not self.failed(c)]
        return [c for c in timed if not any(self.is_slower(c, other) for other in timed)] or timed

    def near_fastest(self, candidates: Sequence[CandidateFile]) -> list[CandidateFile]:
        """Return the candidates whose time is `CLOSE` to the shortest."""
        limit = CLOSE * min(map(self.latency, candidates), default=0)
        return [candidate for candidate in candidates if self.latency(candidate) <= limit]

    def fastest(self, candidates: Sequence[CandidateFile]) -> CandidateFile:
        """Among nearly equal times, trust the one that was measured most often."""
        return min(
            self.near_fastest(candidates),
            key=lambda c: (-len(self._runs(c)), self.latency(c), c.nodes or 0),
        )

    def run(self, candidate: CandidateFile, beside: CandidateFile | None = None) -> Run | None:
        """Merge the candidate's runs: those `beside` another candidate if any, or else all."""
        shared = [own for own, _ in self._pairs(candidate, beside)] if beside else []
        runs = self._runs(candidate) if self.failed(candidate) else shared or self._runs(candidate)
        return merge_runs(runs) if runs else None

    def failed(self, candidate: CandidateFile) -> bool:
        return any(run.error for run in self._runs(candidate))

    def ratio(self, a: CandidateFile, b: CandidateFile) -> Ratio | None:
        """Return B's time over A's. There is none for two that share their timing."""
        pairs = self._pairs(a, b) if a.timing_key != b.timing_key else []
        return latency_ratio([first for first, _ in pairs], [second for _, second in pairs])

    def latency(self, candidate: CandidateFile) -> float:
        """Return microseconds, corrected for the machine's drift by the original's time."""
        pairs = self._pairs(self._store.original, candidate)
        if ratios := [b.total_us / a.total_us for a, b in pairs if a.total_us and b.total_us]:
            return median(ratios) * (self._runs(self._store.original)[0].total_us or 1)
        run = self.run(candidate)
        return run.total_us if run and run.total_us and not run.error else inf

    def is_slower(self, candidate: CandidateFile, than: CandidateFile) -> bool:
        """Judge beyond the noise. Without shared raw samples, that takes a tenth more time."""
        if ratio := self.ratio(than, candidate):
            return ratio.verdict == "slower"
        return self.latency(candidate) > 1.1 * self.latency(than)

    def costs_more(self, candidate: CandidateFile, than: CandidateFile) -> bool:
        """Whether the candidate measured any slower, even within the noise, or took more memory."""
        ratio, after, before = self.ratio(than, candidate), self.run(candidate), self.run(than)
        memory = [run.peak_memory_bytes for run in (after, before) if run and run.peak_memory_bytes]
        is_larger = len(memory) == 2 and memory[0] > _MEMORY_NOISE * memory[1]
        is_slower = ratio.value > 1 if ratio else self.latency(candidate) > self.latency(than)
        return is_slower or is_larger

    def conversion_warnings(self, candidate: CandidateFile) -> Sequence[str]:
        """Warn if the target runtime had to convert the candidate, and did so wrongly."""
        if (measured := self._latest.get(candidate.path)) is None:
            return ()
        run, _ = check_conversion(self.job(candidate), measured, self._store.folder)
        return run.warnings[len(measured.run.warnings) :]

    def _runs(self, candidate: CandidateFile) -> list[Run]:
        return [runs[candidate.timing_key] for runs in self._passes if candidate.timing_key in runs]

    def _pairs(self, a: CandidateFile, b: CandidateFile) -> list[tuple[Run, Run]]:
        shared = (runs for runs in self._passes if {a.timing_key, b.timing_key} <= runs.keys())
        return [(runs[a.timing_key], runs[b.timing_key]) for runs in shared]

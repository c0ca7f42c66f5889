"""Times candidates side by side on the target."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

from layerscope import _runtimes
from layerscope._analysis.ratio import latency_ratio, merge_runs
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._measure.latency import Measurement
from layerscope._measure.output_checks import check_conversion
from layerscope._measure.side_by_side import measure_side_by_side
from layerscope._optimizer.candidates import CandidateFile, CandidateStore
from layerscope._records import Ratio, Run
from layerscope._request import Schedule, Target
from layerscope._sessions.job import Job


@dataclass(frozen=True)
class TimingRound:
    """Candidates that were timed side by side. Each file has a run from each process."""

    runs: Mapping[Path, Sequence[Run]]

    def run(self, candidate: CandidateFile) -> Run | None:
        return merge_runs(self.runs[candidate.path]) if candidate.path in self.runs else None

    def failed(self, candidate: CandidateFile) -> bool:
        return any(run.error for run in self.runs.get(candidate.path, ()))

    def ratio(self, a: CandidateFile, b: CandidateFile) -> Ratio | None:
        return latency_ratio(self.runs.get(a.path, ()), self.runs.get(b.path, ()))

    def latency(self, candidate: CandidateFile) -> float:
        """Return microseconds, or infinity for a candidate that failed or was not timed."""
        run = self.run(candidate)
        return run.total_us if run and run.total_us and not run.error else inf

    def is_slower(self, candidate: CandidateFile, than: CandidateFile) -> bool:
        if ratio := self.ratio(than, candidate):
            return ratio.verdict == "slower"
        return self.latency(candidate) > 1.1 * self.latency(than)  # a runner may print only a mean


class Timer:
    """Prepares each candidate for the target once. `rounds` starts with the latest round."""

    def __init__(
        self, store: CandidateStore, target: Target, schedule: Schedule, processes: int
    ) -> None:
        self.rounds: list[TimingRound] = []
        self._store, self._target = store, target
        self._schedule, self._processes = schedule, processes
        self._jobs: dict[Path, Job] = {}
        self._latest: dict[Path, Measurement] = {}

    def time(self, candidates: Iterable[CandidateFile], *, thorough: bool) -> TimingRound:
        """Time the candidates briefly in one process each, or thoroughly in several."""
        runs: dict[Path, list[Run]] = {}
        jobs: dict[Path, Job] = {}
        for candidate in candidates:
            try:
                jobs[candidate.path] = self.job(candidate)
            except LayerscopeError as error:
                if candidate is self._store.original and not isinstance(error, RunError):
                    raise  # such as a runtime that is not installed
                runs[candidate.path] = [Run(candidate.name, self._target.runtime, error=str(error))]
        brief = replace(self._schedule, seconds=self._schedule.seconds / 2)
        plan = (self._schedule, self._processes) if thorough else (brief, 1)
        for path, found in zip(jobs, measure_side_by_side([*jobs.values()], *plan), strict=True):
            runs[path], self._latest[path] = [measured.run for measured in found], found[-1]
        self.rounds.insert(0, TimingRound(runs))
        return self.rounds[0]

    def job(self, candidate: CandidateFile) -> Job:
        if candidate.path not in self._jobs:
            loaded = self._store.load(candidate)
            self._jobs[candidate.path] = _runtimes.prepare(loaded, self._target, self._store.folder)
        return self._jobs[candidate.path]

    def conversion_warnings(self, candidate: CandidateFile) -> Sequence[str]:
        """Warn if the target runtime had to convert the candidate, and did so wrongly."""
        if (measured := self._latest.get(candidate.path)) is None:
            return ()
        run, _ = check_conversion(self.job(candidate), measured, self._store.folder)
        return run.warnings[len(measured.run.warnings) :]

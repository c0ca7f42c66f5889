"""Measures jobs side by side. They take turns, so that a drifting machine affects all alike."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from layerscope._base import progress
from layerscope._base.child import WorkerError
from layerscope._base.errors import LayerscopeError
from layerscope._records import Latency, Run
from layerscope._request import Array, Schedule
from layerscope._request.target import DEFAULT_TIMEOUT_S
from layerscope._sessions.job import Job, Session
from layerscope._sessions.local import local_session

ROUNDS = 20
MIN_RUNS = 10
MAX_RUNS = 20_000
SLOW_US = 2_000_000  # a model slower than this gets half the fewest runs
PROFILE_WARMUP_RUNS = 2
NOISY_SPREAD = 0.15
SPARE_MEMORY = 0.25  # no further subject is opened beside the others with less than this free

Opener = Callable[[Job, float], Session]


@dataclass(frozen=True)
class Measurement:
    """`raised` tells a model that the runtime refused from one that crashed or hung."""

    run: Run
    outputs: list[Array] | None = None
    raised: bool = False


def subject_for(job: Job, timeout: float) -> Session:
    if job.target.runtime == "rknn":
        from layerscope._runtimes.rknn.prepare import ToolkitProgram

        return ToolkitProgram(job, timeout)
    if job.target.is_remote or job.target.runner:
        from layerscope._sessions.remote import remote_session

        return remote_session(job, timeout)
    return local_session(job, timeout)


@contextmanager
def open_session(job: Job, timeout: float | None = None) -> Iterator[Session]:
    """One subject, for a question other than its latency."""
    subject = subject_for(job, timeout or DEFAULT_TIMEOUT_S)
    try:
        subject.open()
        yield subject
    finally:
        subject.close()


@contextmanager
def profiling(job: Job, timeout: float | None) -> Iterator[Session]:
    """A warm subject with the runtime's own profiler on, to be asked for its `kernels`."""
    with open_session(replace(job, options={**job.options, "profile": True}), timeout) as subject:
        subject.warm_up(PROFILE_WARMUP_RUNS)
        yield subject


def measure(
    jobs: Sequence[Job], schedule: Schedule, opener: Opener = subject_for, *, share: bool = False
) -> list[Measurement]:
    """A job that fails has `run.error` set and costs no other. Converted jobs give outputs.

    A phone or board is small and its link may fail, so it holds one job at a time. A verdict of
    "faster" needs the turns, and has the jobs `share` the device.
    """
    trials = [_Trial(job, planned_run(job)) for job in jobs]
    waiting = list(trials)
    while waiting:
        with ExitStack() as stack:
            group: list[_Trial] = []
            for trial in waiting:
                if not group or (_memory_to_spare() and (share or not _is_taken(trial, group))):
                    group.append(trial)
                    trial.start(opener, schedule, stack)
            waiting = [trial for trial in waiting if trial not in group]
            _take_turns(group)
            for trial in group:
                trial.finish()
    return [Measurement(trial.run, trial.outputs, trial.raised) for trial in trials]


def planned_run(job: Job) -> Run:
    """What is known of a run before it starts."""
    target = job.target
    files = job.files or ([job.loaded.path] if job.loaded.path else [])
    return Run(
        model=job.loaded.name,
        runtime=target.runtime,
        device=target.device,
        threads=target.threads,
        batch=job.batch or job.loaded.source.batch or _batch_of(job.feeds),
        precision=job.precision,
        file_bytes=sum(file.stat().st_size for file in files) or None,
        notes=job.loaded.notes + job.notes,
        warnings=job.warnings,
    )


def _batch_of(feeds: Mapping[str, Array]) -> int | None:
    """An exported detector takes 3xHxW, which can't be told from a batch of three."""
    shape = next((array.shape for array in feeds.values() if array.ndim), None)
    return None if shape is None or (len(shape), shape[0]) == (3, 3) else int(shape[0])


def _is_taken(trial: "_Trial", group: "list[_Trial]") -> bool:
    target = trial.job.target
    return target.is_remote and any(other.job.target.device == target.device for other in group)


def _memory_to_spare() -> bool:
    memory = psutil.virtual_memory()
    return memory.available > SPARE_MEMORY * memory.total


def _take_turns(group: "list[_Trial]") -> None:
    for number in range(ROUNDS):
        progress.step(f"Timing: round {number + 1} of {ROUNDS}")
        shift = number % len(group)
        for trial in group[shift:] + group[:shift]:
            trial.take_turn(number, settle=len(group) > 1)


@dataclass(eq=False)
class _Trial:
    job: Job
    run: Run
    subject: Session | None = None
    outputs: list[Array] | None = None
    raised: bool = False
    wanted: int = 0
    rounds: list[Sequence[float]] = field(default_factory=list)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except LayerscopeError as error:
            self.run = replace(self.run, error=str(error))
            self.raised = isinstance(error, WorkerError)
            self._close()

    def _close(self) -> None:
        subject, self.subject = self.subject, None
        if subject:
            subject.close()

    def start(self, opener: Opener, schedule: Schedule, stack: ExitStack) -> None:
        progress.step(f"Warming up {self.run.model} on {self.run.runtime}")
        with self._guarded():
            self.subject = opener(self.job, schedule.timeout or DEFAULT_TIMEOUT_S)
            stack.callback(self._close)
            self.run = _updated(self.run, self.subject.open())
            typical_us = self.subject.warm_up(schedule.warmup)
            fewest = MIN_RUNS if typical_us < SLOW_US else MIN_RUNS // 2
            filling = math.ceil(schedule.seconds * 1e6 / max(typical_us, 1))
            self.wanted = schedule.runs or min(max(filling, fewest), MAX_RUNS)

    def take_turn(self, number: int, settle: bool) -> None:
        count = self.wanted * (number + 1) // ROUNDS - self.wanted * number // ROUNDS
        if self.subject and count:
            with self._guarded():
                if samples := self.subject.sample(count, settle):
                    self.rounds.append(samples)

    def finish(self) -> None:
        """Samples that were taken before a failure are kept, but give no latency."""
        samples = tuple(time for taken in self.rounds for time in taken)
        self.run = replace(self.run, samples_us=samples, round_sizes=tuple(map(len, self.rounds)))
        if not self.subject:
            return
        with self._guarded():
            facts = self.subject.finish()
            if self.job.converted:
                self.outputs = self.subject.outputs()
            run = _updated(self.run, facts)
            latency = Latency.of(run.samples_us) if run.samples_us else run.latency_us
            run = _updated(run, {"latency_us": latency, "warnings": _noise_warnings(latency)})
            # A program that chooses its own threads says None, whatever was asked for.
            self.run = replace(run, threads=facts.get("threads", run.threads))


def _updated(run: Run, fields: Mapping[str, Any]) -> Run:
    """Notes, warnings and the environment add up; an unknown figure replaces nothing."""
    changes = {name: value for name, value in fields.items() if value is not None}
    for name in changes.keys() & {"notes", "warnings"}:
        changes[name] = tuple(dict.fromkeys((*getattr(run, name), *changes[name])))
    changes["environment"] = {**run.environment, **changes.get("environment", {})}
    return replace(run, **changes)


def _noise_warnings(latency: Latency) -> list[str]:
    if not latency.median or not latency.spread or latency.spread < NOISY_SPREAD * latency.median:
        return []
    return [
        f"The machine is noisy: the middle half of the runs spans more than {NOISY_SPREAD:.0%} "
        "of the median. Close other programs, or raise --runs."
    ]

"""Measures jobs side by side. They take turns, so that a drifting machine affects all alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace

import psutil

from layerscope._base import progress
from layerscope._base.child import WorkerError
from layerscope._base.errors import LayerscopeError
from layerscope._measure.machine_load import LoadMeter
from layerscope._records import Latency, Run
from layerscope._request import Outputs, Schedule
from layerscope._sessions.job import Job, Program, plan_run, update_run
from layerscope._sessions.opening import create_session
from layerscope._sessions.session import NoOutputsError, Session

ROUNDS = 20
NOISY_SPREAD = 0.15
SPARE_MEMORY = 0.25  # no further session is opened beside the others with less than this free

_BUSY = (
    "The machine is busy: other programs left too few cores, so these times may be too long. "
    "Close them, or lower --threads."
)
_NOISY = (
    f"The machine is noisy: the middle half of the runs spans more than {NOISY_SPREAD:.0%} of the "
    "median. Close other programs, or raise --runs."
)

Opener = Callable[[Job, float | None], Session | Program]


@dataclass(frozen=True)
class Measurement:
    """A run, and a converted job's outputs. `raised` means an exception, not a crash or hang."""

    run: Run
    outputs: Outputs | None = None
    raised: bool = False


def measure(
    jobs: Sequence[Job],
    schedule: Schedule,
    opener: Opener = create_session,
    *,
    share: bool = False,
    afterwards: Callable[[Session], None] | None = None,
) -> list[Measurement]:
    """Time jobs. One that fails has `run.error` set, and the others go on.

    A phone or board is small and its link may fail, so it holds one job at a time. A verdict of
    "faster" needs the jobs to take turns, and so has them `share` the device. `afterwards` may use
    each session once all the timing beside it is done.
    """
    trials = [_Trial(job, plan_run(job)) for job in jobs]
    waiting = list(trials)
    while waiting:
        with ExitStack() as stack:
            group: list[_Trial] = []
            for trial in waiting:
                if not group or (
                    _has_spare_memory() and (share or not _shares_device(trial, group))
                ):
                    group.append(trial)
                    trial.start(opener, schedule, stack)
            waiting = [trial for trial in waiting if trial not in group]
            load = LoadMeter()
            _take_turns(group)
            load.stop()
            for trial in group:
                trial.finish(schedule)
                trial.check_load(load)
            for trial in group:
                if afterwards and isinstance(trial.session, Session):
                    afterwards(trial.session)
    return [Measurement(trial.run, trial.outputs, trial.raised) for trial in trials]


def _shares_device(trial: "_Trial", group: "list[_Trial]") -> bool:
    target = trial.job.target
    return target.is_remote and any(other.job.target.device == target.device for other in group)


def _has_spare_memory() -> bool:
    memory = psutil.virtual_memory()
    return memory.available > SPARE_MEMORY * memory.total


def _take_turns(group: "list[_Trial]") -> None:
    for number in range(ROUNDS):
        progress.update(f"Timing: round {number + 1} of {ROUNDS}")
        shift = number % len(group)
        for trial in group[shift:] + group[:shift]:
            trial.take_turn(number, settle=len(group) > 1)


@dataclass(eq=False)
class _Trial:
    job: Job
    run: Run
    session: Session | Program | None = None
    outputs: Outputs | None = None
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
        session, self.session = self.session, None
        if session:
            session.close()

    def start(self, opener: Opener, schedule: Schedule, stack: ExitStack) -> None:
        progress.step(f"Warming up {self.run.model} on {self.run.runtime}")
        with self._guarded():
            self.session = opener(self.job, schedule.timeout)
            stack.callback(self._close)
            if not isinstance(self.session, Program):
                self.run = update_run(self.run, self.session.open())
                self.wanted = schedule.count_runs(self.session.warm_up(schedule.warmup))

    def take_turn(self, number: int, settle: bool) -> None:
        count = self.wanted * (number + 1) // ROUNDS - self.wanted * number // ROUNDS
        if self.session and count and not isinstance(self.session, Program):
            with self._guarded():
                self.rounds.append(self.session.sample(count, settle))

    def finish(self, schedule: Schedule) -> None:
        """Complete the run. Samples from before a failure are kept, but give no latency."""
        samples = tuple(time for taken in self.rounds for time in taken)
        self.run = replace(self.run, samples_us=samples, round_sizes=tuple(map(len, self.rounds)))
        with self._guarded():
            if isinstance(self.session, Program):
                self.run, self.outputs = self.session.benchmark(schedule), self.session.outputs()
            elif self.session:
                fields = self.session.finish()
                if self.job.converted:
                    with suppress(NoOutputsError):
                        self.outputs = self.session.infer()
                self.run = update_run(self.run, {**fields, "latency_us": Latency.of(samples)})
        if _is_noisy(self.run.latency_us):
            self.run = update_run(self.run, {"noisy": True, "warnings": [_NOISY]})

    def check_load(self, load: LoadMeter) -> None:
        """Warn of a busy machine. The worker notices only the waiting of its first thread."""
        is_on_this_cpu = self.job.target.device == "cpu" and not self.job.target.cores
        is_unwarned = self.rounds and not self.run.noisy
        if is_on_this_cpu and is_unwarned and load.is_busy(self.run.threads or 1):
            self.run = update_run(self.run, {"noisy": True, "warnings": [_BUSY]})


def _is_noisy(latency: Latency) -> bool:
    return bool(latency.median and (latency.spread or 0) >= NOISY_SPREAD * latency.median)

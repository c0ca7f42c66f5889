"""Times the networks on a target, each in turn with the reference."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import monotonic

from layerscope import _readers, _runtimes
from layerscope._analysis.prediction.profile import Measurement
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._base.files import scratch_folder
from layerscope._measure.characterization.journal import Journal
from layerscope._measure.characterization.networks import REFERENCE, build_network
from layerscope._measure.characterization.to_onnx import build_onnx
from layerscope._measure.latency import measure
from layerscope._records import Run
from layerscope._request import Loaded, Schedule, Source, Target
from layerscope._sessions.job import Job

SCHEDULE = Schedule(warmup=2, runs=8, timeout=120)
PROFILED_RUNS = 7
MAX_DRIFT = 1.5
"""A device is busy while the reference takes this many times as long as it usually has."""
MAX_IN_A_ROW = 8
"""After this many networks in a row that failed or met a busy device, the work stops."""


def load_network(name: str, runtime: str, folder: Path) -> Loaded:
    """Build a network in a format that the runtime takes."""
    formats = _runtimes.RUNTIMES[runtime].formats
    if "onnx" in formats:
        source = Source(path := folder / f"{name}.onnx")
        path.write_bytes(build_onnx(build_network(name)).SerializeToString())
    else:
        writer = "to_paddle" if "paddle" in formats else "to_torch"
        source = Source(f"{__package__}.{writer}:build_module", arg={"name": name})
    return replace(_readers.load(source, run=True), name=name)


class Timer:
    """Times networks. `run` is a run of the reference, which tells what the target is like."""

    def __init__(self, target: Target, folder: Path) -> None:
        self._target = target
        self._reference = self._prepare(REFERENCE, folder)
        self.run = measure([replace(self._reference, converted=False)], SCHEDULE)[0].run
        if self.run.error:
            raise RunError(self.run.error)
        self.failures: dict[str, str] = {}
        self.busy = 0

    def _prepare(self, name: str, folder: Path) -> Job:
        loaded = load_network(name, self._target.runtime, folder)
        return _runtimes.prepare(loaded, self._target, folder, SCHEDULE.timeout)

    def time_networks(self, names: Sequence[str], journal: Journal, deadline: float) -> None:
        """Time networks until the deadline. One that met a busy device is tried again last."""
        waiting = deque(name for name in names if name not in journal.measurements)
        retried: set[str] = set()
        longest, in_a_row = 0.0, 0
        while waiting and monotonic() + longest < deadline:
            name, start = waiting.popleft(), monotonic()
            progress.update(f"Timed {len(journal.measurements)} of {len(names)} networks")
            try:
                with progress.listening(lambda *_: None):
                    measurement = self._time_network(name, journal)
            except LayerscopeError as error:
                measurement, self.failures[name] = None, str(error)
            if measurement:
                journal.add(measurement)
            elif name not in self.failures:
                self.busy += 1
                waiting += [name] * (name not in retried)
                retried.add(name)
            in_a_row = 0 if measurement else in_a_row + 1
            if in_a_row == MAX_IN_A_ROW:
                raise RunError(self.describe_stop(self.failures.get(name), journal))
            longest = max(longest, monotonic() - start)

    def describe_stop(self, failure: str | None, journal: Journal) -> str:
        cause = failure or (
            f"The device is busy or noisy, so its times ({self._target.device}) were not recorded. "
            "Close other programs on it, let it cool, or lower --threads."
        )
        count = len(journal.measurements)
        kept = f" The times of {count} networks are kept, and the same command goes on from there."
        return cause + kept * bool(count)

    def _time_network(self, name: str, journal: Journal) -> Measurement | None:
        """Return None if the device was busy."""
        with scratch_folder() as folder:
            job = self._prepare(name, folder)
            jobs = [replace(each, converted=False) for each in (self._reference, job)]
            reference, run = (result.run for result in measure(jobs, SCHEDULE, share=True))
            if error := run.error or reference.error:
                raise RunError(error)
            if not (run.total_us and reference.total_us):
                raise RunError(f"{run.runtime} gave no time for the whole model.")
            if _is_busy(run, reference.total_us, journal):
                return None
            samples = tuple(round(time, 1) for time in run.samples_us or (run.total_us,))
            return Measurement(name, samples, round(reference.total_us, 1), _time_kernels(job))


def _is_busy(run: Run, reference_us: float, journal: Journal) -> bool:
    earlier = [each.reference_us for each in journal.measurements.values()]
    return run.noisy or reference_us > MAX_DRIFT * median(earlier or [reference_us])


def _time_kernels(job: Job) -> tuple[tuple[float, tuple[int, ...]], ...]:
    """Time the kernels. If the runtime or its program can't, the whole time is enough."""
    with suppress(RunError):
        if job.runtime.kernels:
            graph = _readers.read(job.loaded)
            kernels = job.runtime.kernels(job, graph, PROFILED_RUNS, SCHEDULE.timeout)
            return tuple(
                (round(kernel.time_us, 1), () if kernel.inserted else kernel.operators)
                for kernel in kernels
                if kernel.time_us is not None
            )
    return ()

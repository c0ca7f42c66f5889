"""Drives a vendor's benchmark program, which loads the model anew at every start."""

import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from shlex import quote
from typing import Any

from layerscope import _logs
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._devices.device import TimedOut, quote_output
from layerscope._devices.workspace import Workspace
from layerscope._records import Latency, Run
from layerscope._sessions.job import Job
from layerscope._sessions.ort_runner import trace_events
from layerscope._sessions.programs import OPTIMIZED, RESULTS, TOOLS, TRACE, Invocation

WARMUP_US = 500_000
MAX_WARMUP_RUNS = 1000
_TRIAL_RUNS = 2
_RESULT_ROW = r"(?m),([\d.e+-]+),\d+,-?\d+,\d+$"  # seconds, memory, load, the run's number


class VendorProgram:
    """A short trial finds how long a run takes. All the timed runs then come in `finish`."""

    def __init__(self, job: Job, workspace: Workspace, timeout: float, runner: Path) -> None:
        self._job, self._workspace, self._runner = job, workspace, runner
        self._tool = TOOLS[job.target.runtime]
        self._timeout = self._left = timeout
        self._warmup = self._owed = 0
        self._cleanup = ExitStack()
        self._cleanup.callback(workspace.close)
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))

    def open(self) -> Mapping[str, Any]:
        self._program = self._workspace.install(self._runner)
        self._model = self._workspace.send(self._tool.files(self._job, self._folder))[0]
        return {}

    def warm_up(self, count: int | None) -> float:
        typical_us = self._timed(1, _TRIAL_RUNS).total_us or 0.0
        filling = min(int(WARMUP_US / max(typical_us, 1)) + 1, MAX_WARMUP_RUNS)
        self._warmup = filling if count is None else count
        return typical_us

    def sample(self, count: int, settle: bool) -> Sequence[float]:
        self._owed += count
        return ()

    def outputs(self) -> None:
        return None

    def kernels(self, runs: int) -> Any:
        if not self._tool.times_layers:
            return {"kernels": ()}
        kernels = self._timed(self._warmup, runs, profile=True).kernels
        folder, device = self._workspace.folder, self._workspace.device
        traces = device.run(f"cd {quote(folder)} && ls {OPTIMIZED} {TRACE}_*.json")
        if traces.status:
            return {"kernels": kernels}
        optimized, trace = (self._folder / name for name in traces.text.split()[:2])
        for file in (optimized, trace):
            device.pull(f"{folder}/{file.name}", file)
        events = trace_events(trace, self._workspace)
        return {"events": events, "runs": runs, "optimized": optimized}

    def finish(self) -> Mapping[str, Any]:
        progress.step(f"Timing with {self._runner.name} on {self._workspace.device.name}")
        run = self._timed(self._warmup, self._owed)
        if self._warmup and not self._tool.warms_up:
            run = self._without_warm_up(run)
        samples = run.samples_us
        half = self._tool.prefers_float16 and self._workspace.identity.has_float16
        fields = {
            "latency_us": Latency.of(samples) if samples else run.latency_us,
            "reported_total_us": run.reported_total_us,
            "samples_us": samples,
            "round_sizes": (len(samples),) if samples else (),
            "threads": run.threads or (self._threads() if self._tool.sets_threads else None),
            "precision": "float16" if half and self._job.precision == "float32" else None,
            "load_us": run.load_us,
            "first_run_us": run.first_run_us,
            "peak_memory_bytes": run.peak_memory_bytes,
            "environment": {"runner": self._runner.name},
            "notes": self._notes(run),
            "warnings": self._warnings(run),
        }
        return self._workspace.with_conditions(fields)

    def close(self) -> None:
        self._cleanup.close()

    def _threads(self) -> int | None:
        """A program would size its pool for all the cores, not for those that it is pinned to."""
        return self._job.target.threads or len(self._workspace.cores) or None

    def _notes(self, run: Run) -> list[str]:
        notes = [self._tool.note, *run.notes]
        if not run.samples_us and run.latency_us.median is None:
            notes.append(f"{self._tool.name} gives no single times, so its figure is a mean.")
        return list(filter(None, notes))

    def _warnings(self, run: Run) -> list[str]:
        warnings = list(run.warnings)
        if self._job.target.threads and not self._tool.sets_threads:
            warnings.append(
                f"{self._tool.name} chooses its own threads, so --threads had no effect. "
                "--cores limits the cores that it may use."
            )
        if run.kernels:
            warnings.append(f"This {self._tool.name} times every layer, which slows the whole.")
        return warnings

    def _without_warm_up(self, run: Run) -> Run:
        """Where only a total is known, that of the warm-up is taken from a start of its own."""
        if len(run.samples_us) > self._warmup:
            first, samples = run.samples_us[0], run.samples_us[self._warmup :]
            run = replace(run, first_run_us=run.first_run_us or first, samples_us=samples)
            return replace(run, reported_total_us=None, notes=())
        if run.latency_us.median is not None or not run.total_us:
            return run
        cold_us = (self._timed(self._warmup, 0).total_us or 0) * self._warmup
        mean = (run.total_us * (self._warmup + self._owed) - cold_us) / self._owed
        if not run.total_us / 2 < mean <= run.total_us * 1.001:  # the two starts differ too much
            return run
        note = f"{self._tool.name} has no warm-up, so the time of its first runs was subtracted."
        return replace(run, latency_us=Latency(mean=mean), reported_total_us=mean, notes=(note,))

    def _timed(self, warmup: int, runs: int, profile: bool = False) -> Run:
        cores = self._workspace.usable_cores
        call = Invocation(self._job, self._model, warmup, runs, self._threads(), cores, profile)
        flags = self._tool.flags(call)
        run = self._parsed(self._printed(flags))
        if RESULTS in flags:
            file = quote(f"{self._workspace.folder}/{RESULTS}")
            rows = re.findall(
                _RESULT_ROW, self._workspace.device.run(f"cat {file}; rm {file}").text
            )
            run = replace(run, samples_us=tuple(float(seconds) * 1e6 for seconds in rows))
        return run

    def _printed(self, flags: list[str]) -> str:
        start = time.monotonic()
        try:
            reply = self._workspace.run([self._program, *flags], self._left)
        except TimedOut:
            raise RunError(
                f"Timed out after {self._timeout:g} s: {self._runner.name} on "
                f"{self._workspace.device.name} was stopped. Raise --timeout or lower --runs."
            ) from None
        self._left -= time.monotonic() - start
        if reply.status:
            raise self._workspace.failure(self._runner.name, reply.status, reply.text)
        return reply.text

    def _parsed(self, text: str) -> Run:
        """An old benchncnn ignores our model and times many of its own: those are not our times."""
        runs: Sequence[Run] = ()
        with suppress(LayerscopeError):
            runs = _logs.parse_text(text, "model")
        timed = [run for run in runs if run.total_us is not None]
        if len({run.model for run in timed}) > 1:
            timed = [run for run in timed if run.model.startswith("model")]
        if not timed:
            raise RunError(
                f"{self._runner.name} printed no time for the model{quote_output(text)}. "
                f"{self._job.target.runtime} expects {self._tool.name}. {self._tool.silent}"
            )
        if not timed[-1].total_us:
            raise RunError(
                f"{self._runner.name} printed a time of 0{quote_output(text)}. "
                "Either the model failed to load, or it is too quick for this program's clock."
            )
        return timed[-1]

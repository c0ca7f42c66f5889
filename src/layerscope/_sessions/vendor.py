"""Drives a vendor's benchmark program, which loads the model anew at every start."""

import re
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from shlex import quote

from layerscope import _logs
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._devices.device import TimedOut, quote_output
from layerscope._devices.workspace import Workspace
from layerscope._records import Latency, Run
from layerscope._request import Schedule
from layerscope._sessions.job import Invocation, Job, Program, Trace, plan_run, update_run
from layerscope._sessions.ort_runner import read_events

RESULTS = "results.csv"
TRACE, OPTIMIZED = "trace", "optimized.onnx"
WARMUP_US = 500_000
MAX_WARMUP_RUNS = 1000
_TRIAL_RUNS = 2
_RESULT_ROW = r"(?m),([\d.e+-]+),\d+,-?\d+,\d+$"  # seconds, memory, load, the run's number


class VendorProgram(Program):
    """Takes over the workspace. A short trial finds how long a run takes, before the timed runs."""

    def __init__(self, job: Job, timeout: float, workspace: Workspace, runner: Path) -> None:
        assert job.runtime.tool
        self._job, self._workspace, self._runner = job, workspace, runner
        self._tool = job.runtime.tool
        self._timeout = self._left = timeout
        self._threads = job.target.threads or workspace.fast_cores
        self._ignored: set[str] = set()
        self._ineffective: list[str] = []
        self._cleanup = ExitStack()
        self._cleanup.callback(workspace.close)
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))

    def _upload(self) -> None:
        files, job = self._tool.files, self._job
        self._program = self._workspace.install(self._runner)
        named = {files: job.files[0]} if isinstance(files, str) else files(job, self._folder)
        self._model = self._workspace.send(named)[0]

    def trace(self, runs: int) -> Trace:
        if not self._tool.times_layers:
            return Trace(runs)
        self._upload()
        kernels = self._time_runs(_TRIAL_RUNS, runs, profile=True).kernels
        folder, device = self._workspace.folder, self._workspace.device
        traces = device.run(f"cd {quote(folder)} && ls {TRACE}_*.json")
        if traces.status:
            return Trace(runs, kernels)
        trace, optimized = self._folder / traces.text.split()[0], self._folder / OPTIMIZED
        is_saved = not self._job.options.get("provider")  # compiled parts can't be saved
        for file in (trace, optimized) if is_saved else (trace,):
            device.pull(f"{folder}/{file.name}", file)
        events = read_events(trace, self._workspace)
        return Trace(runs, events=events, optimized=optimized if is_saved else None)

    def benchmark(self, schedule: Schedule) -> Run:
        progress.step(f"Timing with {self._runner.name} on {self._workspace.device.name}")
        self._upload()
        typical_us = self._time_runs(1, _TRIAL_RUNS).total_us or 0.0
        filling = min(int(WARMUP_US / max(typical_us, 1)) + 1, MAX_WARMUP_RUNS)
        warmup = filling if schedule.warmup is None else schedule.warmup
        runs = schedule.count_runs(typical_us)
        run = self._time_runs(warmup, runs)
        if warmup and not self._tool.warms_up:
            run = self._subtract_warm_up(run, warmup, runs)
        samples = run.samples_us
        half = self._tool.prefers_float16 and self._workspace.identity.has_float16
        fields = {
            "latency_us": Latency.of(samples) if samples else run.latency_us,
            "reported_total_us": run.reported_total_us,
            "samples_us": samples,
            "round_sizes": (len(samples),) if samples else (),
            "threads": run.threads or (None if self._lost_threads() else self._threads),
            "precision": "float16" if half and self._job.precision == "float32" else None,
            "load_us": run.load_us,
            "first_run_us": run.first_run_us,
            "peak_memory_bytes": run.peak_memory_bytes,
            "environment": {"runner": self._runner.name},
            "notes": self._notes(run),
            "warnings": self._warnings(run),
        }
        planned = replace(plan_run(self._job), threads=None)  # it may choose its own
        return update_run(planned, self._workspace.with_conditions(fields))

    def close(self) -> None:
        self._cleanup.close()

    def _lost_threads(self) -> bool:
        return any("threads" in flag for flag in self._ineffective)

    def _notes(self, run: Run) -> list[str]:
        notes = [self._tool.note, *run.notes]
        if not run.samples_us and run.latency_us.median is None:
            notes.append(f"{self._tool.name} gives no single times, so its figure is a mean.")
        return list(filter(None, notes))

    def _warnings(self, run: Run) -> list[str]:
        warnings = list(run.warnings)
        if self._ineffective:
            warnings.append(
                f"This {self._tool.name} does not know {', '.join(self._ineffective)}, so that "
                "setting had no effect."
            )
        if run.threads and self._job.target.threads not in (None, run.threads):
            warnings.append(
                f"{self._tool.name} used {run.threads} threads, not the {self._threads} of "
                "--threads. Check whether a wrapper script sets them."
            )
        if run.kernels:
            warnings.append(f"This {self._tool.name} times every layer, which slows the whole.")
        return warnings

    def _subtract_warm_up(self, run: Run, warmup: int, runs: int) -> Run:
        """Remove the first runs. If only a total is known, they are timed in a separate start."""
        if len(run.samples_us) > warmup:
            first, samples = run.samples_us[0], run.samples_us[warmup:]
            run = replace(run, first_run_us=run.first_run_us or first, samples_us=samples)
            return replace(run, reported_total_us=None, notes=())
        if run.latency_us.median is not None or not run.total_us:
            return run
        cold_us = (self._time_runs(warmup, 0).total_us or 0) * warmup
        mean = (run.total_us * (warmup + runs) - cold_us) / runs
        if not run.total_us / 2 < mean <= run.total_us * 1.001:  # the two starts differ too much
            return run
        note = f"{self._tool.name} has no warm-up, so the time of its first runs was subtracted."
        return replace(run, latency_us=Latency(mean=mean), reported_total_us=mean, notes=(note,))

    def _time_runs(self, warmup: int, runs: int, profile: bool = False) -> Run:
        """Start the program, and start it again if it ignored a flag that has another form."""
        cores = self._workspace.fast_cores
        call = Invocation(self._job, self._model, warmup, runs, self._threads, cores, profile)
        flags: list[str] = []
        while flags != (flags := self._tool.flags(call._replace(ignored=frozenset(self._ignored)))):
            output = self._run_program(flags)
            listed = re.findall(pattern, output) if (pattern := self._tool.ignored_flags) else []
            self._ignored.update(re.findall(r"--\w+", " ".join(listed)))
        self._ineffective = sorted(self._ignored & {flag.partition("=")[0] for flag in flags})
        run = self._parse_output(output)
        if RESULTS in flags:
            file = quote(f"{self._workspace.folder}/{RESULTS}")
            rows = re.findall(
                _RESULT_ROW, self._workspace.device.run(f"cat {file}; rm {file}").text
            )
            run = replace(run, samples_us=tuple(float(seconds) * 1e6 for seconds in rows))
        return run

    def _run_program(self, flags: list[str]) -> str:
        start = time.monotonic()
        try:
            reply = self._workspace.run([self._program, *flags], self._left, self._threads)
        except TimedOut:
            raise RunError(
                f"Timed out after {self._timeout:g} s: {self._runner.name} on "
                f"{self._workspace.device.name} was stopped. Raise --timeout or lower --runs."
            ) from None
        self._left -= time.monotonic() - start
        if reply.status:
            raise self._workspace.failure(self._runner.name, reply.status, reply.text)
        return reply.text

    def _parse_output(self, text: str) -> Run:
        """Return our model's run. An old benchncnn ignores it, and times its built-in models."""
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

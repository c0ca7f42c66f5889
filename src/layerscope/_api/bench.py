import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, Unpack

from layerscope import _readers, _runtimes
from layerscope._analysis.budget import Budget, parse_budget
from layerscope._analysis.model import analyse
from layerscope._api.limits import add_budget_checks
from layerscope._api.report import Report
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._base.files import PathLike
from layerscope._measure.latency import Measurement, measure
from layerscope._measure.output_checks import check_conversion
from layerscope._measure.trial_load import try_load_in_subprocess
from layerscope._records import NO_RUNTIME, Check, Model, Run
from layerscope._request import Loaded, ModelOptions, Schedule, Source, Target, TargetOptions
from layerscope._request.target import DEFAULT_TIMEOUT_S, parse_counts, parse_list
from layerscope._sessions.job import Job

_OWN = ""  # stands for each model's own runtime


def bench(
    models: Any,
    input: Any = None,
    *,
    runtime: str | Sequence[str] | None = None,
    device: str | Sequence[str] | None = None,
    threads: int | str | Sequence[int | str] | None = None,
    batch: int | str | Sequence[int | str] | None = None,
    warmup: int | None = None,
    runs: int | None = None,
    timeout: float | None = None,
    budget: Budget | None = None,
    runner: PathLike | None = None,
    python: str | None = None,
    cores: str | None = None,
    chip: str | None = None,
    int8: bool = False,
    fp16: bool = False,
    calibration: PathLike | None = None,
    **options: Unpack[ModelOptions],
) -> Report:
    """Measure latency and memory for each model x batch x runtime x device x thread count.

    `models` is one model or a list. Each row is one of `report.runs`; a row that fails has its
    `error` set and costs no other. A model that had to be converted gets a check of its outputs.
    """
    schedule, limits = Schedule(warmup, runs, timeout), parse_budget(budget, timed=True)
    shared = TargetOptions(
        runner=runner,
        python=python,
        cores=cores,
        chip=chip,
        int8=int8,
        fp16=fp16,
        calibration=calibration,
    )
    targets = list(_targets(runtime, device, threads, shared))
    given = list(models) if isinstance(models, list | tuple) else [models]
    if not given:
        raise LayerscopeError("There is no model to measure. Give at least one.")
    with tempfile.TemporaryDirectory(prefix="layerscope-") as folder:
        plan = _Plan(Path(folder))
        # Models are built in this process, so with others at stake their code is tried apart first.
        rehearsal = (timeout or DEFAULT_TIMEOUT_S) if len(given) > 1 else None
        for model, name in zip(given, _names(given), strict=True):
            for size in parse_counts("--batch", batch) or [0]:
                source = replace(Source.of(model, input, options), batch=size or None)
                plan.add(source, name, targets, rehearsal)
        return add_budget_checks(plan.carry_out(schedule), limits)


def _targets(runtime: Any, device: Any, threads: Any, shared: TargetOptions) -> Iterator[Target]:
    runtimes = [_runtimes.check_name(name) for name in parse_list(runtime)] or [_OWN]
    counts = parse_counts("--threads", threads) or [0]
    for name, place, count in product(runtimes, parse_list(device) or ["cpu"], counts):
        yield Target(name, place, count or None, **shared)


def _names(models: Sequence[Any]) -> list[str | None]:
    """None where a model's own name will do; otherwise a name that tells it from its twins."""
    typed = [os.fspath(m) if isinstance(m, str | os.PathLike) else type(m).__name__ for m in models]
    short = [os.path.basename(name) for name in typed]
    return [
        None
        if short.count(brief) == 1
        else (name if typed.count(name) == 1 else f"{name} #{place}")
        for place, (name, brief) in enumerate(zip(typed, short, strict=True), 1)
    ]


class _Plan:
    """The rows of the table, in order: a job, or the run that failed before it had one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rows: list[Job | Run] = []
        self._loaded: list[tuple[Loaded, slice]] = []  # each with its rows
        self._errors: list[LayerscopeError] = []

    def add(
        self, source: Source, name: str | None, targets: Sequence[Target], rehearsal: float | None
    ) -> None:
        try:
            if rehearsal:
                try_load_in_subprocess(source, rehearsal)
            loaded = _readers.load(source, run=True)
            loaded = replace(loaded, name=name or loaded.name)
        except LayerscopeError as error:
            typed = source.model if isinstance(source.model, str | os.PathLike) else "model"
            for target in targets:
                self._fail(name or str(typed), source, target, error)
            return
        self._loaded.append((loaded, slice(len(self._rows), len(self._rows) + len(targets))))
        for target in targets:
            chosen = replace(target, runtime=target.runtime or _runtimes.own_runtime(loaded))
            try:
                self._rows.append(_runtimes.prepare(loaded, chosen, self._folder))
            except LayerscopeError as error:
                self._fail(loaded.name, source, chosen, error)

    def _fail(self, name: str, source: Source, target: Target, error: LayerscopeError) -> None:
        self._errors.append(error)
        run = Run(name, target.runtime or NO_RUNTIME, target.device, target.threads, source.batch)
        self._rows.append(replace(run, error=str(error)))

    def carry_out(self, schedule: Schedule) -> Report:
        jobs = [row for row in self._rows if isinstance(row, Job)]
        results = iter(measure(jobs, schedule))
        runs: list[Run] = []
        checks: list[Check] = []
        for row in self._rows:
            run, made = self._outcome(row, next(results)) if isinstance(row, Job) else (row, ())
            runs.append(run)
            checks += made
        if sum(not isinstance(error, RunError) for error in self._errors) == len(runs):
            raise self._errors[0]  # nothing but bad input: there is no table to show
        return Report("bench", tuple(self._counted(runs)), tuple(runs), tuple(checks))

    def _counted(self, runs: Sequence[Run]) -> Iterator[Model]:
        """Counting may run a model in this process, so only those that have run well are."""
        for loaded, rows in self._loaded:
            if _readers.can_read(loaded) and not all(run.error for run in runs[rows]):
                with suppress(LayerscopeError):  # a time is not lost for want of a count
                    yield analyse(_readers.read(replace(loaded, notes=())))  # the runs have those

    def _outcome(self, job: Job, measured: Measurement) -> tuple[Run, tuple[Check, ...]]:
        if measured.raised and _readers.can_read(job.loaded):
            try:  # where the inputs are at fault, the reader can say which and how
                _readers.read(job.loaded)
            except LayerscopeError as error:
                self._errors.append(error)
                return replace(measured.run, error=str(error)), ()
        return check_conversion(job, measured, self._folder)

"""Measures a table of models, sizes and targets, in which a failure costs one row."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from layerscope import _readers, _runtimes
from layerscope._analysis.findings.placement import provider_fallback
from layerscope._analysis.metrics.scores import Scores
from layerscope._analysis.model import analyse
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._base.files import scratch_folder
from layerscope._measure.accuracy import Evaluator
from layerscope._measure.accuracy_checks import add_row_accuracy, plan_accuracy
from layerscope._measure.generation import check_generation, is_one_pass, schedule_generations
from layerscope._measure.latency import Measurement, measure
from layerscope._measure.output_checks import check_conversion
from layerscope._measure.sound import Sound, add_real_time_factor, find_sound, measure_output_sound
from layerscope._measure.targets import ALL_RUNTIMES, choose_targets
from layerscope._measure.trial_load import try_load_in_subprocess
from layerscope._readers.generative import load_generator
from layerscope._readers.samples import load_with_data
from layerscope._readers.sizes import set_size
from layerscope._records import NO_RUNTIME, Check, Model, ReportData, Run
from layerscope._request import Dataset, Loaded, Schedule, Source, Target
from layerscope._request.data import DataOptions
from layerscope._request.lengths import Lengths
from layerscope._runtimes.generation import prepare_generator
from layerscope._sessions.job import Job
from layerscope._sessions.session import Session

_ONE_PASS = (
    "This is the time of one pass, and the model generates one token at a time. Add --generate 32 "
    "to measure the first token and the tokens a second."
)


def measure_table(
    sources: Sequence[Source],
    batches: Sequence[int],
    targets: Sequence[Target],
    schedule: Schedule,
    data: DataOptions | None = None,
    sizes: Sequence[int] = (),
    lengths: Sequence[Lengths] = (),
    sample_rate: int | None = None,
) -> ReportData:
    with scratch_folder() as folder:
        schedule = schedule_generations(schedule) if lengths else schedule
        table = _Table(folder, schedule, data, sample_rate)
        names = _distinct_names([source.model for source in sources])
        for source, name in zip(sources, names, strict=True):
            for size, batch in product(sizes or [0], batches or [0]):
                sized = replace(source, batch=batch or None, size=size or None)
                if lengths:
                    table.add_generator(sized, name, targets, lengths)
                else:
                    table.add(sized, name, targets)
        return table.measure_rows()


def _distinct_names(models: Sequence[object]) -> list[str | None]:
    """Return None for a model whose own name is unique, and otherwise a longer name."""
    typed = [os.fspath(m) if isinstance(m, str | os.PathLike) else type(m).__name__ for m in models]
    short = [os.path.basename(name) for name in typed]
    return [
        None
        if short.count(brief) == 1
        else (name if typed.count(name) == 1 else f"{name} #{index}")
        for index, (name, brief) in enumerate(zip(typed, short, strict=True), 1)
    ]


class _Table:
    """The rows of the table, in order: a job, or the run that failed before it had one."""

    def __init__(
        self, folder: Path, schedule: Schedule, data: DataOptions | None, sample_rate: int | None
    ) -> None:
        self._folder, self._schedule, self._data = folder, schedule, data
        self._evaluators: dict[int, Evaluator | None] = {}  # by the id of the job
        self._sample_rate = sample_rate
        self._sounds: dict[int, Sound] = {}
        self._scores: dict[int, Scores] = {}
        self._rows: list[Job | Run] = []
        self._loaded: list[tuple[Loaded, slice]] = []  # each with its rows
        self._errors: list[LayerscopeError] = []
        self._left_out: dict[str, LayerscopeError] = {}

    def add(self, source: Source, name: str | None, targets: Sequence[Target]) -> None:
        try:
            try_load_in_subprocess(source, self._schedule.timeout)
            source = set_size(source, source.size) if source.size else source
            loaded, dataset = load_with_data(source, self._data)
            loaded = replace(loaded, name=name or loaded.name)
            rows = choose_targets(loaded, targets)
            planned, evaluator = plan_accuracy(
                loaded, dataset, self._data, rows[0][0], self._folder, self._schedule.timeout
            )
        except LayerscopeError as error:
            self._fail_model(name, source, targets, error)
            return
        first_row = len(self._rows)
        for target, is_optional in rows:
            chosen = replace(target, calibration=planned.calibration)
            try:
                job = _runtimes.prepare(loaded, chosen, self._folder, self._schedule.timeout)
                if is_one_pass(job):
                    job = replace(job, notes=(*job.notes, _ONE_PASS))
                self._add_job(job, source, dataset)
                self._evaluators[id(job)] = evaluator
            except LayerscopeError as error:
                self._fail_target(loaded, chosen, is_optional, error)
        self._loaded.append((loaded, slice(first_row, len(self._rows))))

    def add_generator(
        self,
        source: Source,
        name: str | None,
        targets: Sequence[Target],
        prompts: Sequence[Lengths],
    ) -> None:
        """Add a row for each target and prompt. The model is converted once for all prompts."""
        try:
            try_load_in_subprocess(source, self._schedule.timeout)
            generator = load_generator(source, run=True)
            generator.loaded = replace(generator.loaded, name=name or generator.loaded.name)
            for lengths in prompts:  # refuses a prompt that is too long before any slow work
                generator.make_feeds(lengths)
        except LayerscopeError as error:
            self._fail_model(name, source, targets, error)
            return
        for target, is_optional in choose_targets(generator.loaded, targets):
            try:
                ready = prepare_generator(generator, target, self._folder, self._schedule.timeout)
                for lengths in prompts:
                    self._add_job(ready.make_job(lengths), source, None)
            except LayerscopeError as error:
                self._fail_target(generator.loaded, target, is_optional, error)

    def _add_job(self, job: Job, source: Source, dataset: Dataset | None) -> None:
        self._sounds[id(job)] = find_sound(job, source, dataset, self._sample_rate)
        self._rows.append(job)

    def _fail_model(
        self, name: str | None, source: Source, targets: Sequence[Target], error: LayerscopeError
    ) -> None:
        typed = source.model if isinstance(source.model, str | os.PathLike) else "model"
        for target in targets:
            self._fail(name or str(typed), source, target, error)

    def _fail_target(
        self, loaded: Loaded, target: Target, is_optional: bool, error: LayerscopeError
    ) -> None:
        if is_optional and not isinstance(error, RunError):
            self._left_out[f"{target.runtime} was left out for {loaded.name}"] = error
        else:
            self._fail(loaded.name, loaded.source, target, error)

    def _fail(self, name: str, source: Source, target: Target, error: LayerscopeError) -> None:
        self._errors.append(error)
        runtime = NO_RUNTIME if target.runtime in ("", ALL_RUNTIMES) else target.runtime
        run = Run(name, runtime, target.device, target.threads, source.batch, error=str(error))
        self._rows.append(replace(run, provider=target.provider, size=source.size))

    def measure_rows(self) -> ReportData:
        jobs = [row for row in self._rows if isinstance(row, Job)]
        results = iter(measure(jobs, self._schedule, afterwards=self._use_session))
        runs: list[Run] = []
        checks: list[Check] = []
        for row in self._rows:
            run, made = self._outcome(row, next(results)) if isinstance(row, Job) else (row, ())
            runs.append(add_real_time_factor(run, self._sounds.get(id(row), Sound())))
            checks += made
        if sum(not isinstance(error, RunError) for error in self._errors) == len(runs):
            raise [*self._errors, *self._left_out.values()][0]  # all is bad input: no table
        return ReportData(
            "bench",
            tuple(self._count_models(runs)),
            tuple(runs),
            tuple(checks),
            findings=tuple(
                f for index, run in enumerate(runs) for f in provider_fallback(run, index)
            ),
            notes=tuple(f"{row}: {error}" for row, error in self._left_out.items()),
        )

    def _use_session(self, session: Session) -> None:
        job = id(session.job)
        self._sounds[job] = measure_output_sound(session, self._sounds[job])
        self._score(session)

    def _score(self, session: Session) -> None:
        """Use the session that was timed, to save a second start.

        A module gets a new one, as the timed runs may have changed its state. So does a job that
        fails here, and its error is then reported.
        """
        job = session.job
        if (evaluator := self._evaluators.get(id(job))) and not job.live:
            with suppress(LayerscopeError):
                self._scores[id(job)] = evaluator.score(job, session=session)

    def _count_models(self, runs: Sequence[Run]) -> Iterator[Model]:
        """Count the models that ran well. Counting may run a model in this process."""
        for loaded, rows in self._loaded:
            if _readers.can_read(loaded) and not all(run.error for run in runs[rows]):
                with suppress(LayerscopeError):  # a time is not lost because counting failed
                    yield analyse(_readers.read(replace(loaded, notes=())))  # the runs have those

    def _outcome(self, job: Job, measured: Measurement) -> tuple[Run, tuple[Check, ...]]:
        if job.generation:
            return check_generation(job, measured, self._folder)
        if measured.raised and _readers.can_read(job.loaded):
            try:  # where the inputs are at fault, the reader can say which and how
                _readers.read(job.loaded)
            except LayerscopeError as error:
                self._errors.append(error)
                return replace(measured.run, error=str(error)), ()
        run, checks = check_conversion(job, measured, self._folder)
        try:
            return add_row_accuracy(
                run, checks, job, self._evaluators[id(job)], self._scores.get(id(job))
            )
        except LayerscopeError as error:
            self._errors.append(error)
            return replace(run, error=str(error)), checks

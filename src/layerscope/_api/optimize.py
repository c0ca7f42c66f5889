import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace as changed
from pathlib import Path
from typing import Any, Unpack

from layerscope import _readers, _runtimes
from layerscope._analysis.changes import Side, build_comparison
from layerscope._analysis.model import analyse
from layerscope._analysis.ratio import ratio_warnings
from layerscope._api.report import Report
from layerscope._api.sources import list_input_files
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._base.files import PathLike, check_output_file, protect_inputs
from layerscope._convert.to_onnx import as_onnx
from layerscope._measure.latency import Measurement
from layerscope._measure.output_checks import check_conversion, check_outputs, reference_outputs
from layerscope._measure.side_by_side import PROCESSES, measure_side_by_side
from layerscope._optimizer import candidates, reporting
from layerscope._optimizer.candidates import CandidateStore, Entry
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.search import TimingRound, search
from layerscope._records import Model, Run
from layerscope._request import Loaded, ModelOptions, Schedule, Source, Target
from layerscope._sessions.job import Job

# Samples may be inputs, --save may write a report, and ONNX Runtime reads .ort as its own format.
_OTHER_FILES = {".npy", ".npz", ".json", ".csv", ".md", ".html", ".htm", ".ort"}


def optimize(
    model: Any,
    input: Any = None,
    *,
    output: PathLike,
    runtime: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    fix_shapes: bool = False,
    only: str | Sequence[str] | None = None,
    apply: str | Sequence[str] | None = None,
    runtime_ops: bool = False,
    int8: bool = False,
    fp16: bool = False,
    calibration: PathLike | None = None,
    replace: str | Sequence[str] | dict[str, str] | None = None,
    warmup: int | None = None,
    runs: int | None = None,
    timeout: float | None = None,
    runner: PathLike | None = None,
    python: str | None = None,
    cores: str | None = None,
    chip: str | None = None,
    **options: Unpack[ModelOptions],
) -> Report:
    """Write to `output` the fastest ONNX form of the model that passes the checks.

    `report.candidates` lists all that was tried, the original first, which wins where nothing
    else does. `apply` names rewrites to make even where they are no faster here. Only `int8`,
    `fp16` and `replace` change the outputs beyond rounding.
    """
    schedule = Schedule(warmup, runs, timeout)
    target = Target(_onnx_runtime(runtime), device, threads, runner, python, cores, chip)
    wishes = OptimizeOptions.of(
        only,
        apply,
        replace,
        int8=int8,
        fp16=fp16,
        calibration=calibration,
        fix_shapes=fix_shapes,
        runtime_ops=runtime_ops,
    )
    file = check_output_file(output)
    loaded = _readers.load(Source.of(model, input, options), run=True)
    return optimize_loaded(loaded, file, wishes, target, schedule)


def optimize_loaded(
    loaded: Loaded,
    output: Path,
    wishes: OptimizeOptions,
    target: Target,
    schedule: Schedule,
    processes: int = PROCESSES,
) -> Report:
    """`optimize` for a loaded model. Each finalist is timed in `processes` fresh processes."""
    _refuse_overwriting(loaded, wishes, output)
    with tempfile.TemporaryDirectory(prefix="layerscope-") as name:
        folder = Path(name)
        model = as_onnx(loaded, folder)
        with candidates.opened(model, wishes, folder, output.name, schedule.timeout) as shop:
            clock = _Clock(shop, target, schedule, processes, folder)
            winner, heats = search(shop, wishes, clock)
        if run := next((heat.run(winner) for heat in heats if heat.failed(winner)), None):
            raise RunError(f"Can't time {loaded.name} on {target.runtime}: {run.error}")
        names = (loaded.name, output.name if output.name != loaded.name else f"{output.name} (new)")
        report = _report(shop, winner, heats, wishes, names)
        if model is not loaded:
            report = _with_export_check(report, loaded, shop, folder)
        warnings = (*model.warnings, *_weight_warnings(loaded), *report.warnings)
        warnings += tuple(clock.warnings(winner))
        candidates.publish(winner, output)
    return changed(report, output=str(output), warnings=warnings)


def _onnx_runtime(runtime: str | None) -> str:
    able = [name for name, one in _runtimes.RUNTIMES.items() if "onnx" in one.formats]
    if runtime and _runtimes.check_name(runtime) not in able:
        raise LayerscopeError(
            f"optimize writes ONNX, which {runtime} can't run. Use --runtime {' or '.join(able)}."
        )
    return runtime or "onnxruntime"


def _refuse_overwriting(loaded: Loaded, wishes: OptimizeOptions, output: Path) -> None:
    data = [output.with_name(f"{output.name}.data")] if loaded.format == "onnx" else []
    protect_inputs([output, *data], list_input_files(loaded, wishes.calibration), "-o")
    if {output.suffix.lower(), output.resolve().suffix.lower()} & _OTHER_FILES:
        raise LayerscopeError(
            f"-o is for the ONNX model, but {output} is named like another kind of file. End it in "
            ".onnx; --save writes the report."
        )


def _with_export_check(
    report: Report, loaded: Loaded, shop: CandidateStore, folder: Path
) -> Report:
    """The candidates are held to the export, so that has to be held to the module."""
    exported, precision = shop.reference.cases[0].expected, shop.reference.facts.precision
    expected = reference_outputs(loaded, folder)
    subject = f"{loaded.name} as exported"
    checks, doubts = check_outputs(subject, loaded, expected, exported, precision, folder)
    return changed(report, checks=(*report.checks, *checks), warnings=(*report.warnings, *doubts))


def _weight_warnings(loaded: Loaded) -> list[str]:
    if not loaded.random_weights:
        return []
    return [
        f"{loaded.name} was built with random weights, unless its own code loads some, so the "
        "result is only good for timing. Give --checkpoint FILE or --pretrained."
    ]


class _Clock:
    """Times candidates on the target. Each is converted for it once."""

    def __init__(
        self, shop: CandidateStore, target: Target, schedule: Schedule, processes: int, folder: Path
    ) -> None:
        self._shop, self._target, self._folder = shop, target, folder
        self._schedule, self._processes = schedule, processes
        self._jobs: dict[Path, Job | Run] = {}
        self._latest: dict[Path, Measurement] = {}

    def __call__(self, entries: Sequence[Entry], thorough: bool) -> list[list[Run]]:
        rows = {entry.path: self._job(entry) for entry in entries}
        jobs = {path: row for path, row in rows.items() if isinstance(row, Job)}
        brief = changed(self._schedule, seconds=self._schedule.seconds / 2)
        plan = (self._schedule, self._processes) if thorough else (brief, 1)
        results = dict(zip(jobs, measure_side_by_side(list(jobs.values()), *plan), strict=True))
        self._latest |= {path: measured[-1] for path, measured in results.items()}
        return [
            [row] if isinstance(row, Run) else [measured.run for measured in results[path]]
            for path, row in rows.items()
        ]

    def _job(self, entry: Entry) -> Job | Run:
        if entry.path not in self._jobs:
            try:
                loaded = self._shop.loaded(entry, entry.name)
                self._jobs[entry.path] = _runtimes.prepare(loaded, self._target, self._folder)
            except LayerscopeError as error:
                if entry is self._shop.entries[0] and not isinstance(error, RunError):
                    raise  # such as a runtime that is not installed
                self._jobs[entry.path] = Run(entry.name, self._target.runtime, error=str(error))
        return self._jobs[entry.path]

    def warnings(self, winner: Entry) -> Sequence[str]:
        """Of a runtime that had to convert the winner, and did so wrongly."""
        job, measured = self._jobs.get(winner.path), self._latest.get(winner.path)
        if not isinstance(job, Job) or measured is None:
            return ()
        return check_conversion(job, measured, self._folder)[0].warnings[
            len(measured.run.warnings) :
        ]


def _report(
    shop: CandidateStore,
    winner: Entry,
    heats: Sequence[TimingRound],
    wishes: OptimizeOptions,
    names: Sequence[str],
) -> Report:
    candidates, runs = reporting.rows(shop.entries, winner, heats, wishes)
    chosen = next(candidate for candidate in candidates if candidate.chosen)
    for candidate, name in ((chosen, names[1]), (candidates[0], names[0])):
        if candidate.run is not None:
            runs[candidate.run] = changed(runs[candidate.run], model=name)
    before, after = (
        Side(_counted(shop.loaded(entry, name)), None if row.run is None else runs[row.run])
        for entry, row, name in zip(
            (shop.entries[0], winner), (candidates[0], chosen), names, strict=True
        )
    )
    doubts = [warning for side in (before, after) if side.run for warning in side.run.warnings]
    doubts += ratio_warnings(chosen.ratio)
    return Report(
        "optimize",
        models=(before.model, after.model),
        runs=tuple(changed(run, warnings=()) for run in runs),  # said once, not for each
        checks=reporting.result_checks(shop, winner, names[1]),
        candidates=tuple(candidates),
        comparison=build_comparison(before, after, chosen.ratio),
        notes=tuple(reporting.notes(shop, winner, wishes)),
        warnings=(*dict.fromkeys(doubts), *reporting.warnings(candidates, winner, wishes)),
    )


def _counted(loaded: Loaded) -> Model:
    with suppress(LayerscopeError):  # a result that passed is not lost for want of a count
        return analyse(_readers.read(loaded))
    return Model(loaded.name, "onnx")

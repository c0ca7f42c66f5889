"""One whole run of the optimiser: export, search, report and write."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from layerscope._base.child import Child
from layerscope._base.errors import RunError
from layerscope._base.files import scratch_folder
from layerscope._convert.to_onnx import as_onnx
from layerscope._measure.output_checks import check_outputs, reference_outputs
from layerscope._measure.side_by_side import PROCESSES
from layerscope._onnx.file import onnx_bytes
from layerscope._optimizer.accuracy import AccuracyMeter, Scoring, require_samples_to_split
from layerscope._optimizer.candidates import CandidateStore
from layerscope._optimizer.deadline import Deadline
from layerscope._optimizer.int4.search import find_best_int4
from layerscope._optimizer.int8.layers import check_patterns
from layerscope._optimizer.int8.search import find_best_int8
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.reporting import build_report
from layerscope._optimizer.search import Result, convert_to_float16, find_best_float
from layerscope._optimizer.steps import Float16, Int4
from layerscope._optimizer.timing import Timer
from layerscope._records import ReportData
from layerscope._request import Dataset, Loaded, Schedule, Target

_STEP_SECONDS, _BYTES_A_SECOND = 120, 2 * 10**6


def optimize_model(
    loaded: Loaded,
    output: Path,
    options: OptimizeOptions,
    target: Target,
    schedule: Schedule,
    data: Dataset | None = None,
    calibration: Dataset | None = None,
    max_passes: int = PROCESSES,
    evaluator: Scoring | None = None,
) -> ReportData:
    """Write the best candidate to `output`. None is timed in more than `max_passes` processes."""
    deadline = Deadline(options.time_limit)
    if data and options.quantizes:
        require_samples_to_split(data)
    with scratch_folder() as folder:
        model = as_onnx(loaded, folder)
        assert model.path
        seconds = schedule.timeout or _STEP_SECONDS + onnx_bytes(model.path) // _BYTES_A_SECOND
        with closing(Child(seconds, folder, ("onnx_ir", "onnxruntime"))) as child:
            store = CandidateStore(options, target, folder / output.name, child, deadline)
            store.add_original(replace(model, path=model.path.absolute()), data or calibration)
            check_patterns(
                options.keep_float, replace(store.load(store.original), name=loaded.name)
            )
            timer = Timer(store, target, schedule, max_passes)
            meter = None
            if data and options.data:
                meter = AccuracyMeter(data, options.data, store.original, timer, evaluator)
            result = _search(store, options, timer, meter, calibration)
        if (run := timer.run(result.winner)) and run.error:
            raise RunError(f"Can't time {loaded.name} on {target.runtime}: {run.error}")
        names = (loaded.name, output.name if output.name != loaded.name else f"{output.name} (new)")
        report = build_report(store, result, timer, meter, options, names)
        if model is not loaded:
            report = _add_export_check(report, loaded, store)
        warnings = [*model.warnings, *report.warnings, *timer.conversion_warnings(result.winner)]
        result.winner.copy_to(output)
    warnings[:0] = describe_random_weights(loaded)
    return replace(report, output=str(output), warnings=tuple(warnings))


def describe_random_weights(loaded: Loaded) -> list[str]:
    warning = (
        f"{loaded.name} was built with random weights, unless its own code loads some, so the "
        "result is only good for timing. Give --checkpoint FILE or --pretrained."
    )
    return [warning] if loaded.random_weights else []


def _search(
    store: CandidateStore,
    options: OptimizeOptions,
    timer: Timer,
    meter: AccuracyMeter | None,
    calibration: Dataset | None,
) -> Result:
    """Find the best float candidate, and then lower its precision if that was asked for."""
    best = find_best_float(store, options, timer)
    if timer.failed(best):
        return Result(best)
    if meter:
        meter.split(search=options.quantizes)
    if options.int8:
        return find_best_int8(store, best, options, timer, meter, calibration)
    if Int4() in options.required:
        return find_best_int4(store, best, options, timer, meter, calibration)
    if Float16() in options.required:
        return Result(convert_to_float16(store, best, options, timer))
    return Result(best)


def _add_export_check(report: ReportData, loaded: Loaded, store: CandidateStore) -> ReportData:
    """Check the export against the module. The candidates were only checked against the export."""
    exported, precision = store.reference.cases[0].expected, store.reference.facts.precision
    expected = reference_outputs(loaded, store.folder)
    subject = f"{loaded.name} as exported"
    checks, warnings = check_outputs(subject, loaded, expected, exported, precision, store.folder)
    return replace(report, checks=(*report.checks, *checks), warnings=(*report.warnings, *warnings))

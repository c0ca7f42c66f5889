"""Times two models side by side, and compares their costs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from layerscope import _readers, _runtimes
from layerscope._analysis.changes import Side, build_comparison, regression_checks
from layerscope._analysis.model import analyse
from layerscope._analysis.outputs.comparison import TOLERANCES, compare_outputs, is_blank
from layerscope._analysis.ratio import latency_ratio, merge_runs, ratio_warnings
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import scratch_folder
from layerscope._measure.accuracy import Evaluator
from layerscope._measure.accuracy_checks import judge_pair
from layerscope._measure.layer_errors import add_layer_errors, check_inspectable
from layerscope._measure.model_pair import read_feeds, same_values
from layerscope._measure.output_checks import check_conversion, check_outputs, reference_outputs
from layerscope._measure.side_by_side import measure_side_by_side
from layerscope._records import Model, ReportData
from layerscope._request import Dataset, Loaded, Schedule, Target
from layerscope._request.data import DataOptions
from layerscope._sessions.job import Job

_SKIPPED = "The outputs were not compared: "


def compare_models(
    pair: Sequence[Loaded],
    target: Target,
    schedule: Schedule,
    limits: Mapping[str, float],
    ignore_outputs: bool,
    datasets: Sequence[Dataset] | None = None,
    data: DataOptions | None = None,
    layers: bool = False,
) -> ReportData:
    if layers:
        check_inspectable(pair[0], target.runtime or _runtimes.own_runtime(pair[1]))
    with scratch_folder() as folder:
        jobs = [_runtimes.prepare(loaded, target, folder) for loaded in pair]
        report = _time_and_count(jobs, schedule, limits, folder)
        if not (ignore_outputs or any(run.error for run in report.runs)):
            try:
                report = _add_output_check(report, jobs, folder)
            except LayerscopeError as error:
                report = _warn(report, f"{_SKIPPED}{error}")
        if layers and not any(run.error for run in report.runs):
            report = _add_layers(report, jobs, datasets[0] if datasets else None, folder, schedule)
        if datasets and data:
            evaluator = Evaluator.for_model(pair[0], datasets[0], data, folder, schedule.timeout)
            report = judge_pair(report, jobs, datasets, evaluator, is_meant=ignore_outputs)
        return report


def _time_and_count(
    jobs: Sequence[Job], schedule: Schedule, limits: Mapping[str, float], folder: Path
) -> ReportData:
    models = [
        analyse(_readers.read(loaded)) if _readers.can_read(loaded) else Model(loaded.name)
        for loaded in (job.loaded for job in jobs)
    ]
    results = measure_side_by_side(jobs, schedule)
    passes = [[measured.run for measured in result] for result in results]
    checked = [
        check_conversion(job, replace(result[-1], run=merge_runs(runs)), folder)
        for job, result, runs in zip(jobs, results, passes, strict=True)
    ]
    a, b = (Side(model, run) for model, (run, _) in zip(models, checked, strict=True))
    ratio = None if any(run.error for run, _ in checked) else latency_ratio(*passes)
    return ReportData(
        "compare",
        models=tuple(models),
        runs=tuple(run for run, _ in checked),
        checks=(*checked[0][1], *checked[1][1], *regression_checks(a, b, ratio, limits)),
        comparison=build_comparison(a, b, ratio),
        warnings=ratio_warnings(ratio),
    )


def _add_output_check(report: ReportData, jobs: Sequence[Job], folder: Path) -> ReportData:
    """Check B's outputs against A's. A difference that chance explains is only a note."""
    a, b = (job.loaded for job in jobs)
    if not _take_same_inputs(jobs):
        reason = "the models take different inputs, and each was timed on its own."
        return _warn(report, _SKIPPED + reason)
    operators = [operator for model in report.models for operator in model.operators]
    precisions = [run.precision for run in report.runs]  # those of most weights, but not of all
    precisions += ["int8" for op in operators if op.kind == "quantize"]
    precisions += [op.dtype for op in operators if "float" in str(op.dtype)]
    coarsest = max(precisions, key=lambda precision: TOLERANCES.get(precision or "", 0))
    expected, actual = reference_outputs(a, folder), reference_outputs(b, folder)
    subject = f"{b.name} against {a.name}"
    checks, warnings = check_outputs(subject, a, expected, actual, coarsest, folder)
    if checks and checks[0].passed:
        return replace(_warn(report, *warnings), checks=(*checks, *report.checks))
    if is_blank(expected) and not checks:
        reason = "they are empty or NaN. Give real data with --input FILE.npy."
        return _warn(report, _SKIPPED + reason)
    if untrained := [loaded.name for loaded in (a, b) if loaded.random_weights]:
        reason = f"the weights of {' and '.join(untrained)} are random."
    elif not checks or compare_outputs(expected, reference_outputs(a, folder)).max_abs != 0:
        reason = f"those of {a.name} differ from one run to the next."
    else:
        message = f"{checks[0].message}. If that is expected, add --ignore-outputs"
        return replace(report, checks=(replace(checks[0], message=message), *report.checks))
    return replace(report, notes=(*report.notes, _SKIPPED + reason))


def _add_layers(
    report: ReportData, jobs: Sequence[Job], data: Dataset | None, folder: Path, schedule: Schedule
) -> ReportData:
    if not _take_same_inputs(jobs):
        return _warn(report, "The layers were not compared: the models take different inputs.")
    return add_layer_errors(report, jobs[0].loaded, jobs[1], data, folder, schedule.timeout)


def _take_same_inputs(jobs: Sequence[Job]) -> bool:
    return same_values(*(read_feeds(job.loaded) or job.feeds for job in jobs))


def _warn(report: ReportData, *warnings: str) -> ReportData:
    return replace(report, warnings=(*report.warnings, *warnings))

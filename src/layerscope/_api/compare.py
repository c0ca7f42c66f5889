import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from layerscope import _readers, _runtimes
from layerscope._analysis.changes import Side, build_comparison, parse_regression, regression_checks
from layerscope._analysis.model import analyse
from layerscope._analysis.outputs.comparison import TOLERANCES, difference, is_blank
from layerscope._analysis.ratio import latency_ratio, merge_runs, ratio_warnings
from layerscope._api.compare_reports import compare_reports, is_report
from layerscope._api.report import Report
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike
from layerscope._measure.model_pair import load_pair, read_feeds, same_values
from layerscope._measure.output_checks import check_conversion, check_outputs, reference_outputs
from layerscope._measure.side_by_side import measure_side_by_side
from layerscope._records import Model
from layerscope._request import Array, Loaded, ModelOptions, Schedule, Source, Target
from layerscope._sessions.job import Job

_SKIPPED = "The outputs were not compared: "


def compare(
    a: Any,
    b: Any,
    input: Any = None,
    *,
    runtime: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    max_regression: str | float | None = None,
    ignore_outputs: bool = False,
    warmup: int | None = None,
    runs: int | None = None,
    timeout: float | None = None,
    runner: PathLike | None = None,
    python: str | None = None,
    cores: str | None = None,
    chip: str | None = None,
    **options: Unpack[ModelOptions],
) -> Report:
    """What changed from `a` to `b`: two models, or two reports or their JSON files.

    `report.comparison.latency` is B's time over A's, with its interval and verdict. Outputs that
    differ, and a rise beyond `max_regression` ("5%"), are failed `report.checks`.
    """
    limits, schedule = parse_regression(max_regression), Schedule(warmup, runs, timeout)
    named = _runtimes.check_name(runtime) if runtime else ""
    target = Target(named, device, threads, runner, python, cores, chip)
    if is_report(a) or is_report(b):
        if input is not None or target != Target("") or schedule != Schedule():
            raise LayerscopeError(
                "Saved reports are compared as they are, and nothing is run. Leave out --input "
                "and the flags for measuring, or give the two models."
            )
        return compare_reports(a, b, limits)
    pair = load_pair(Source.of(a, input, options), Source.of(b, input, options))
    with tempfile.TemporaryDirectory(prefix="layerscope-") as name:
        folder = Path(name)
        targets = [replace(target, runtime=named or _runtimes.own_runtime(one)) for one in pair]
        jobs = [_runtimes.prepare(*both, folder) for both in zip(pair, targets, strict=True)]
        report = _measured(jobs, schedule, limits, folder)
        if ignore_outputs or any(run.error for run in report.runs):
            return report
        return _with_outputs(report, jobs, folder)


def _measured(
    jobs: Sequence[Job], schedule: Schedule, limits: Mapping[str, float], folder: Path
) -> Report:
    models = [_counted(job.loaded) for job in jobs]
    results = measure_side_by_side(jobs, schedule)
    passes = [[measured.run for measured in result] for result in results]
    checked = [
        check_conversion(job, replace(result[-1], run=merge_runs(runs)), folder)
        for job, result, runs in zip(jobs, results, passes, strict=True)
    ]
    a, b = (Side(model, run) for model, (run, _) in zip(models, checked, strict=True))
    ratio = None if any(run.error for run, _ in checked) else latency_ratio(*passes)
    return Report(
        "compare",
        models=tuple(models),
        runs=tuple(run for run, _ in checked),
        checks=(*checked[0][1], *checked[1][1], *regression_checks(a, b, ratio, limits)),
        comparison=build_comparison(a, b, ratio),
        warnings=ratio_warnings(ratio),
    )


def _counted(loaded: Loaded) -> Model:
    return analyse(_readers.read(loaded)) if _readers.can_read(loaded) else Model(loaded.name)


def _with_outputs(report: Report, jobs: Sequence[Job], folder: Path) -> Report:
    a, b = (job.loaded for job in jobs)

    def warned(*warnings: str) -> Report:
        return replace(report, warnings=(*report.warnings, *warnings))

    if not same_values(*(read_feeds(job.loaded) or job.feeds for job in jobs)):
        return warned(f"{_SKIPPED}the models take different inputs, and each was timed on its own.")
    precisions = (run.precision for run in report.runs)
    coarsest = max(precisions, key=lambda precision: TOLERANCES.get(precision or "", 0))
    try:
        expected = reference_outputs(a, folder)
        actual = _in_order(reference_outputs(b, folder), report.models)
        checks, doubts = check_outputs(
            f"{b.name} against {a.name}", a, expected, actual, coarsest, folder
        )
        if checks and checks[0].passed:
            return replace(warned(*doubts), checks=(*checks, *report.checks))
        if is_blank(expected) and not checks:
            return warned(f"{_SKIPPED}they are empty or NaN. Give real data with --input FILE.npy.")
        if unloaded := [one.name for one in (a, b) if one.random_weights]:
            excuse = f"the weights of {' and '.join(unloaded)} are random."
        elif not checks or difference(expected, reference_outputs(a, folder)).max_abs != 0:
            excuse = f"those of {a.name} differ from one run to the next."
        else:
            message = f"{checks[0].message}. If that is expected, add --ignore-outputs"
            return replace(report, checks=(replace(checks[0], message=message), *report.checks))
    except LayerscopeError as error:
        return warned(f"{_SKIPPED}{error}")
    return replace(report, notes=(_SKIPPED + excuse,))


def _in_order(outputs: list[Array], models: Sequence[Model]) -> list[Array]:
    """B's outputs in A's order. Converters often list the same names in another order."""
    wanted, names = ([port.name for port in model.outputs] for model in models)
    if len(set(names)) == len(wanted) == len(outputs) and set(names) == set(wanted):
        return [outputs[names.index(name)] for name in wanted]
    return outputs

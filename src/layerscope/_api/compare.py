"""The public function `compare`."""

from dataclasses import replace
from typing import Unpack

from layerscope import _runtimes
from layerscope._analysis.changes import parse_regression
from layerscope._api.compare_reports import compare_reports, is_report
from layerscope._api.predictions import choose_profile, compare_predictions
from layerscope._api.report import Report
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike
from layerscope._measure.model_comparison import compare_models
from layerscope._measure.model_pair import load_pair_with_data
from layerscope._measure.trial_load import try_load_in_subprocess
from layerscope._request import ModelOptions, Schedule, Source, Target
from layerscope._request.data.options import Classes, Data, DataOptions, MetricChoice


def compare(
    a: object,
    b: object,
    input: object = None,
    *,
    runtime: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    provider: str | None = None,
    max_regression: str | float | None = None,
    ignore_outputs: bool = False,
    warmup: int | None = None,
    runs: int | None = None,
    timeout: float | None = None,
    runner: PathLike | None = None,
    python: str | None = None,
    cores: str | None = None,
    chip: str | None = None,
    data: Data | None = None,
    metric: MetricChoice | None = None,
    classes: Classes | None = None,
    max_drop: str | float | None = None,
    layers: bool = False,
    **options: Unpack[ModelOptions],
) -> Report:
    """Report what changed from `a` to `b`: two models, or two reports or their JSON files.

    `report.comparison.latency` is B's time over A's, with its interval and verdict. Outputs that
    differ, and a rise beyond `max_regression` ("5%"), are failed `report.checks`. With `data`, each
    run has its accuracy, and the drop decides the check of a lossy change or under a `max_drop`.
    `layers` adds `report.comparison.layer_errors`, and findings for the layers that do the harm.
    With a profile as `chip`, nothing is run, and each model has a `prediction`.
    """
    limits, schedule = parse_regression(max_regression), Schedule(warmup, runs, timeout)
    named = _runtimes.check_name(runtime) if runtime else ""
    target = Target(named, device, threads, runner, python, cores, chip, provider=provider)
    samples = DataOptions.parse(data, metric, max_drop, classes)
    if is_report(a) or is_report(b):
        if input is not None or samples or layers or target != Target("") or schedule != Schedule():
            raise LayerscopeError(
                "Saved reports are compared as they are, and nothing is run. Leave out --input "
                "and the flags for measuring, or give the two models."
            )
        return compare_reports(a, b, limits)
    sources = [Source.of(model, input, options) for model in (a, b)]
    flags = {"warmup": warmup, "runs": runs, "data": samples, "layers": layers}
    if profile := choose_profile(chip, vars(target) | flags | {"chip": None}):
        return compare_predictions(sources[0], sources[1], profile, limits)
    for source in sources:
        try_load_in_subprocess(source, timeout)
    pair, datasets = load_pair_with_data(sources[0], sources[1], samples)
    report = compare_models(
        pair, target, schedule, limits, ignore_outputs, datasets, samples, layers
    )
    if chip and not any(_runtimes.RUNTIMES[run.runtime].toolkit for run in report.runs):
        warning = (
            f"The models were timed on {device}, and --chip {chip} was not used. To predict their "
            "times, give a profile and no flags for measuring. layerscope doctor lists profiles."
        )
        report = replace(report, warnings=(*report.warnings, warning))
    return Report(**vars(report))

from typing import Unpack

from layerscope import _readers, _runtimes
from layerscope._analysis.budget import Budget, parse_budget
from layerscope._analysis.model import analyse
from layerscope._analysis.prediction.catalog import parse_chip
from layerscope._api.limits import add_budget_checks
from layerscope._api.report import Report
from layerscope._base.files import PathLike, scratch_folder
from layerscope._measure.accuracy_checks import add_row_accuracy, plan_accuracy
from layerscope._measure.advice import add_findings
from layerscope._measure.expectations import add_expectations
from layerscope._measure.kernels import add_kernels, find_rewrites, recount_profiled_run
from layerscope._measure.latency import measure
from layerscope._measure.output_checks import check_conversion
from layerscope._measure.phases import profile_phases
from layerscope._measure.trial_load import try_load_in_subprocess
from layerscope._readers.samples import load_with_data
from layerscope._records import View
from layerscope._render.rows import check_view
from layerscope._request import ModelOptions, Schedule, Source, Target
from layerscope._request.data.options import Classes, Data, DataOptions, MetricChoice
from layerscope._request.lengths import parse_one_length, refuse_with_lengths


def profile(
    model: object,
    input: object = None,
    *,
    prompt: int | str | None = None,
    generate: int | None = None,
    runtime: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    provider: str | None = None,
    warmup: int | None = None,
    runs: int | None = None,
    timeout: float | None = None,
    runner: PathLike | None = None,
    python: str | None = None,
    cores: str | None = None,
    chip: str | None = None,
    precision: str | None = None,
    int8: bool = False,
    fp16: bool = False,
    calibration: Data | None = None,
    strict: bool = False,
    budget: Budget | None = None,
    depth: int | None = None,
    ops: bool = False,
    sort: str | None = None,
    top: int | None = None,
    fold: bool = True,
    data: Data | None = None,
    metric: MetricChoice | None = None,
    classes: Classes | None = None,
    **options: Unpack[ModelOptions],
) -> Report:
    """Measure each layer's time beside its cost, and the model's latency. Say what to change.

    The model is converted where `runtime` is not its own. The latency comes from runs with
    profiling off. A runtime or device that fails sets `report.runs[0].error`. With `prompt` or
    `generate`, there is a model and a run for the prefill, for a decoding step and for any encoder.
    """
    view = check_view(View(depth, ops, sort, top, fold), timed=True)
    schedule = Schedule(warmup, runs, timeout)
    if lengths := parse_one_length(prompt, generate):
        refuse_with_lengths(data=data, calibration=calibration)
    samples = DataOptions.parse(data, metric, classes=classes)
    limits = parse_budget(budget, timed=True, has_data=samples is not None)
    named = _runtimes.check_name(runtime) if runtime else ""
    peaks, expected = parse_chip(chip, precision)
    if expected and not peaks:
        chip = expected.environment.get("chip")  # which a toolkit builds for
    target = Target(
        named,
        device,
        threads,
        runner,
        python,
        cores,
        chip,
        int8,
        fp16,
        calibration,
        provider=provider,
    )
    source = Source.of(model, input, options)
    try_load_in_subprocess(source, timeout)
    if lengths:
        with scratch_folder() as folder:
            phases = profile_phases(source, lengths, target, schedule, folder, peaks, precision)
        return add_budget_checks(Report(**{**vars(phases), "view": view}), limits, strict)
    loaded, dataset = load_with_data(source, samples)
    graph = _readers.read(loaded) if _readers.can_read(loaded) else None
    with scratch_folder() as folder:
        target, evaluator = plan_accuracy(loaded, dataset, samples, target, folder, timeout)
        job = _runtimes.prepare(loaded, target, folder)
        run, checks = check_conversion(job, measure([job], schedule)[0], folder)
        run, checks = add_row_accuracy(run, checks, job, evaluator)
        run = run if run.error else add_kernels(run, job, graph, timeout)
        if graph:
            run, graph = recount_profiled_run(run, job.loaded, graph)
        rewrites = find_rewrites(job, run)
    report = Report("profile", (analyse(graph),) if graph else (), (run,), checks, view=view)
    report = add_findings(
        report,
        graph=graph,
        loaded=loaded,
        chip=peaks,
        precision=precision,
        target=job.target,
        rewrites=rewrites,
    )
    return add_budget_checks(add_expectations(report, graph, expected), limits, strict)

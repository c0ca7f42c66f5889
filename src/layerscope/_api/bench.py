from collections.abc import Sequence
from typing import Unpack

from layerscope import _runtimes
from layerscope._analysis.budget import Budget, parse_budget
from layerscope._api.limits import add_budget_checks
from layerscope._api.report import Report
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike
from layerscope._measure.table import measure_table
from layerscope._measure.targets import ALL_RUNTIMES
from layerscope._request import ModelOptions, Schedule, Source, Target, TargetOptions
from layerscope._request.data.options import (
    Classes,
    Data,
    DataOptions,
    MetricChoice,
    make_repeatable,
)
from layerscope._request.lengths import parse_lengths, refuse_with_lengths
from layerscope._request.target import parse_counts, parse_list, parse_providers


def bench(
    models: object,
    input: object = None,
    *,
    runtime: str | Sequence[str] | None = None,
    device: str | Sequence[str] | None = None,
    threads: int | str | Sequence[int | str] | None = None,
    batch: int | str | Sequence[int | str] | None = None,
    size: int | str | Sequence[int | str] | None = None,
    prompt: int | str | Sequence[int | str] | None = None,
    generate: int | None = None,
    sample_rate: int | None = None,
    provider: str | Sequence[str] | None = None,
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
    calibration: Data | None = None,
    data: Data | None = None,
    metric: MetricChoice | None = None,
    classes: Classes | None = None,
    **options: Unpack[ModelOptions],
) -> Report:
    """Measure latency and memory for every combination of the models and the settings.

    `models` is one model or a list. Each row is one of `report.runs`; a row that fails has its
    `error` set, and the others go on. A converted model gets a check of its outputs. With `data`,
    each run also has its `accuracy`. With `prompt` or `generate`, a run is a greedy generation of
    tokens, and has its `generation`. A model that reads or makes sound gets a `real_time_factor`.
    """
    schedule = Schedule(warmup, runs, timeout)
    if lengths := parse_lengths(prompt, generate):
        refuse_with_lengths(data=data, calibration=calibration, size=size)
    samples = DataOptions.parse(data, metric, classes=classes)
    limits = parse_budget(budget, timed=True, has_data=samples is not None)
    shared = TargetOptions(
        runner=runner,
        python=python,
        cores=cores,
        chip=chip,
        int8=int8,
        fp16=fp16,
        calibration=None if calibration is None else make_repeatable(calibration),
    )
    names = [n if n == ALL_RUNTIMES else _runtimes.check_name(n) for n in parse_list(runtime)]
    targets = [
        Target(name, where, count or None, provider=unit or None, **shared)
        for name in names or [""]
        for unit in parse_providers(provider) or [""]
        for where in parse_list(device) or ["cpu"]
        for count in parse_counts("--threads", threads) or [0]
    ]
    given = list(models) if isinstance(models, list | tuple) else [models]
    if not given:
        raise LayerscopeError("There is no model to measure. Give at least one.")
    sources = [Source.of(model, input, options) for model in given]
    batches, sizes = parse_counts("--batch", batch), parse_counts("--size", size)
    rate = next(iter(parse_counts("--sample-rate", sample_rate)), None)
    table = measure_table(sources, batches, targets, schedule, samples, sizes, lengths, rate)
    return add_budget_checks(Report(**vars(table)), limits)

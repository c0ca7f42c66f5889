"""Holds a report to limits: `--strict` and `--budget`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from layerscope._analysis.chips import as_precision
from layerscope._analysis.memory import estimate
from layerscope._base import units as units
from layerscope._base.errors import LayerscopeError
from layerscope._records import Check, Model, ReportData, Run, describe_accuracy, run_title
from layerscope._request.data.options import parse_share

Budget = str | Mapping[str, str | float]

_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_SIZES = (
    _COUNTS
    | {f"{prefix}b": scale for prefix, scale in _COUNTS.items()}
    | {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}
)
_TIMES = {"us": 1, "µs": 1, "μs": 1, "ms": 10**3, "s": 10**6}
_SCALES = {
    "macs": _COUNTS,
    "flops": _COUNTS,
    "params": _COUNTS,
    "memory": _SIZES,
    "latency": _TIMES,
}
_EXAMPLE = "Write it like macs=2G,flops=4G,params=12M,latency=20ms,memory=100MB,accuracy=95%."


class _Figure(NamedTuple):
    value: float | None
    meaning: str = ""
    lower_bound: bool = False


def parse_budget(budget: Budget | None, *, timed: bool, has_data: bool = False) -> dict[str, float]:
    """Limits by name, in counts, bytes, microseconds and fractions."""
    if budget is None or isinstance(budget, Mapping):
        entries = [(name, str(limit)) for name, limit in (budget or {}).items()]
    else:
        entries = [entry.partition("=")[::2] for entry in str(budget).split(",")]
    limits = {}
    for given, text in entries:
        name = given.strip().lower()
        if name == "accuracy" and name not in limits:
            limits[name] = parse_share(text, "accuracy in the budget", "95%")
            continue
        found = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(\w*)\s*", text.lower())
        if not found or found[2] not in _SCALES.get(name, ()):
            raise LayerscopeError(f"Can't read '{given}={text}' in the budget. {_EXAMPLE}")
        if name in limits:
            raise LayerscopeError(f"The budget names {name} twice. Give each limit once.")
        limits[name] = float(Decimal(found[1]) * _SCALES[name][found[2]])
    if "latency" in limits and not timed:
        raise LayerscopeError(
            "A latency budget needs a measurement. Use bench or profile for it, or give --chip a "
            "profile to predict it."
        )
    if "accuracy" in limits and not has_data:
        raise LayerscopeError("An accuracy budget needs samples. Use bench or profile with --data.")
    return limits


def limit_checks(
    report: ReportData, limits: Mapping[str, float], strict: bool, precision: str | None = None
) -> Iterator[Check]:
    """Check a report against limits. `precision` is the one chosen for a model that did not run."""
    models = [model for model in report.models if not model.error]
    if strict:
        yield from map(_strict_check, models)
    runs = [run for run in report.runs if not run.error]
    for name, limit in limits.items():
        if name == "accuracy":
            yield from (_accuracy_check(run, limit) for run in runs)
            continue
        if runs and name in ("latency", "memory"):
            for run in runs:
                figure = _run_figure(name, run, report.model_of(run))
                yield _check(name, run_title(run), figure, limit)
            continue
        for model in models:
            yield _check(name, model.name, _model_figure(name, model, precision), limit)
        for subject in dict.fromkeys(run.model for run in runs if not report.model_of(run)):
            yield _check(name, subject, _Figure(None), limit)


def mark_within_budget(report: ReportData, limits: Mapping[str, float]) -> tuple[Run, ...]:
    """Return the runs, each saying whether it and its model meet all the limits."""

    def mark(run: Run) -> Run:
        model = report.model_of(run)
        row = ReportData(report.command, (model,) if model else (), (run,))
        return replace(run, within_budget=all(c.passed for c in limit_checks(row, limits, False)))

    return tuple(run if run.error else mark(run) for run in report.runs)


def _accuracy_check(run: Run, least: float) -> Check:
    limit, accuracy = f"{100 * least:g}%", run.accuracy
    if accuracy is None:
        passed, message = False, f"accuracy is not known, so it can't be held to {limit}"
    else:
        passed = accuracy.value >= least - 1e-9
        message = (
            f"{describe_accuracy(accuracy)}, which {'meets' if passed else 'is below'} {limit}"
        )
    return Check("budget:accuracy", run_title(run), passed, message)


def _strict_check(model: Model) -> Check:
    names = ", ".join(one.op for one in model.uncounted)
    message = f"no cost is known for {names}" if names else "every operator is counted"
    return Check("strict", model.name, not names, message)


def _run_figure(name: str, run: Run, model: Model | None) -> _Figure:
    if name == "latency":
        remarks = ["median"] * bool(run.latency_us.median) + ["on a busy machine"] * run.noisy
        return _Figure(run.total_us, f" ({', '.join(remarks)})" if remarks else "")
    if run.peak_memory_bytes is not None:
        return _Figure(run.peak_memory_bytes, " (measured peak)")
    return _model_figure(name, model, as_precision(run.precision)) if model else _Figure(None)


def _model_figure(name: str, model: Model, precision: str | None) -> _Figure:
    totals = model.totals
    if name == "latency" and model.prediction:
        meaning = f" (the upper end of the prediction for {model.prediction.chip})"
        return _Figure(model.prediction.high_us, meaning, bool(model.uncounted))
    if name != "memory":
        inexact = name != "params" and bool(model.uncounted)
        return _Figure(getattr(totals, name, None), lower_bound=inexact)
    memory = estimate(model, precision)
    return _Figure(memory.total, f" (estimate: {memory})")


def _check(name: str, subject: str, figure: _Figure, limit: float) -> Check:
    show = {"latency": units.duration, "memory": units.size}.get(name, "{:,.0f}".format)
    if figure.value is None:
        passed, message = False, f"{name} is not known, so it can't be held to {show(limit)}"
    elif figure.lower_bound and figure.value <= limit:
        passed = False
        message = f"{name} {show(figure.value)} is only a lower bound: operators are uncounted"
    else:
        passed = figure.value <= limit
        verdict = "within" if passed else "over"
        message = f"{name} {show(figure.value)}{figure.meaning} is {verdict} {show(limit)}"
    return Check(f"budget:{name}", subject, passed, message)

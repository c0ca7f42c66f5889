"""The title and the few figures at the top of the page."""

from collections.abc import Iterator
from typing import NamedTuple

from layerscope._analysis.rollup import by_kind
from layerscope._base import units as units
from layerscope._records import Comparison, Model, ReportData, Run, describe_run, run_title
from layerscope._render.document import detailed_model


class Figure(NamedTuple):
    label: str
    value: str
    detail: str = ""


def title(report: ReportData) -> str:
    names = [model.name for model in report.models] + [run.model for run in report.runs]
    if report.comparison and not report.candidates:
        return f"{report.comparison.a} against {report.comparison.b}"
    if len(set(names)) > 1 and not (report.candidates or detailed_model(report)):
        return f"{len(set(names))} models"
    return names[0] if names else "Report"


def headline(report: ReportData) -> list[Figure]:
    figures = list(_comparison(report.comparison)) if report.comparison else []
    model = detailed_model(report) or (report.models[0] if len(report.models) == 1 else None)
    detailed = [run for run in report.runs if run.kernels or run.op_totals]
    if len(report.runs) == 1 or len(detailed) == 1:
        figures += _run((detailed or report.runs)[0])
    elif not report.comparison:
        figures += _table(report)
    return figures + (list(_model(model)) if model and not model.error else [])


def _model(model: Model) -> Iterator[Figure]:
    totals, bound = model.totals, "≥" * bool(model.uncounted)
    yield Figure("MACs", bound + units.count(totals.macs), bound + units.exact(totals.macs))
    yield Figure("Parameters", units.count(totals.params), units.exact(totals.params))
    if totals.peak_activation_bytes is not None:
        weights = f"estimated; weights {units.size(totals.weight_bytes)}"
        yield Figure("Peak activations", units.size(totals.peak_activation_bytes), weights)


def _run(run: Run) -> Iterator[Figure]:
    if run.total_us is not None:
        yield Figure("Latency", units.duration(run.total_us), describe_run(run))
    elif run.kernel_sum_us is not None:
        part = "a part of the model" if run.partial else describe_run(run)
        yield Figure("Kernel sum", units.duration(run.kernel_sum_us), part)
    kinds = by_kind(run)
    if not run.partial and (total := sum(kind.time_us or 0 for kind in kinds)):
        yield Figure("Most time in", units.percent((kinds[0].time_us or 0) / total), kinds[0].name)


def _table(report: ReportData) -> Iterator[Figure]:
    if timed := [run for run in report.runs if run.total_us is not None]:
        for label, pick in (("Lowest latency", min), ("Highest latency", max)):
            run = pick(timed, key=lambda one: one.total_us or 0)
            yield Figure(label, units.duration(run.total_us), run_title(run))
    if len(rows := report.runs or report.models) > 1:
        failed = sum(row.error is not None for row in rows)
        yield Figure("Rows", units.exact(len(rows)), f"{failed or 'none'} failed")


def _comparison(comparison: Comparison) -> Iterator[Figure]:
    if ratio := comparison.latency:
        detail = f"{ratio.verdict} ({ratio.low:.2f}x to {ratio.high:.2f}x)"
        yield Figure("Time, after / before", f"{ratio.value:.2f}x", detail)

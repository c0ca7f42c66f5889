"""Chooses the title and the few figures at the top of the page."""

from collections.abc import Iterator
from typing import NamedTuple

from layerscope._analysis.rollup import by_kind
from layerscope._base import units
from layerscope._records import Comparison, Model, ReportData, Run, describe_run, format_share
from layerscope._render.document import detailed_model
from layerscope._render.sections.candidates import chosen_candidate, run_of
from layerscope._render.sections.generation import phase_runs, whole_name
from layerscope._render.sections.prediction import describe_interval
from layerscope._render.sections.runs import format_real_time
from layerscope._render.sections.speed import Speed, format_factor


class Figure(NamedTuple):
    label: str
    value: str
    detail: str = ""


def page_title(report: ReportData) -> str:
    if phases := phase_runs(report):
        return whole_name(phases[0][0])
    names = [model.name for model in report.models] + [run.model for run in report.runs]
    if report.comparison and not report.candidates:
        return f"{report.comparison.a} → {report.comparison.b}"
    if report.command == "characterize" and report.output:
        return report.output
    if len(set(names)) > 1 and not (report.candidates or detailed_model(report)):
        return f"{len(set(names))} models"
    return names[0] if names else report.output or "Report"


def headline_figures(report: ReportData) -> list[Figure]:
    if report.comparison:
        is_unchanged = report.candidates and report.candidates[0].chosen
        chosen = chosen_candidate(report)
        after = run_of(report, chosen) if chosen else report.runs[-1] if report.runs else None
        figures = [*_comparison_figures(report.comparison), *_accuracy_figure(after)]
        return [] if is_unchanged else figures
    if phases := phase_runs(report):
        return list(_generation_figures(phases[-1][0]))
    model = detailed_model(report) or (report.models[0] if len(report.models) == 1 else None)
    runs = [run for run in report.runs if run.kernels or run.op_totals] or report.runs
    figures = list(_run_figures(runs[0])) if len(runs) == 1 else []
    return figures + (list(_model_figures(model)) if model and not model.error else [])


def _model_figures(model: Model) -> Iterator[Figure]:
    totals, bound = model.totals, "≥" * bool(model.uncounted)
    if prediction := model.prediction:
        interval = "without the uncounted operators" if bound else describe_interval(prediction)
        yield Figure("Predicted latency", bound + units.duration(prediction.latency_us), interval)
    yield Figure("MACs", bound + units.count(totals.macs), bound + units.exact(totals.macs))
    yield Figure("Parameters", units.count(totals.params), units.exact(totals.params))
    if totals.peak_activation_bytes is not None:
        weights = f"estimated; weights {units.size(totals.weight_bytes)}"
        yield Figure("Peak activations", units.size(totals.peak_activation_bytes), weights)


def _run_figures(run: Run) -> Iterator[Figure]:
    if run.total_us is not None:
        yield Figure("Latency", units.duration(run.total_us), describe_run(run))
    elif run.kernel_sum_us is not None:
        part = "a part of the model" if run.partial else describe_run(run)
        yield Figure("Kernel sum", units.duration(run.kernel_sum_us), part)
    yield from _accuracy_figure(run)
    yield from _generation_figures(run)
    kinds = by_kind(run)
    if not run.partial and (total := sum(kind.time_us or 0 for kind in kinds)):
        share = units.percent((kinds[0].time_us or 0) / total)
        yield Figure("Largest share of time", share, kinds[0].name)


def _generation_figures(run: Run) -> Iterator[Figure]:
    if generation := run.generation:
        prompt = f"after {units.plural(generation.prompt_tokens, 'token')}"
        if generation.tokens_per_s:
            yield Figure("Tokens a second", units.rate(generation.tokens_per_s), prompt)
        if generation.first_token_us:
            yield Figure("First token", units.duration(generation.first_token_us), prompt)
    if run.real_time_factor:
        sound = f"for {units.duration(run.audio_us)} of sound"
        yield Figure("Real-time factor", format_real_time(run.real_time_factor), sound)


def _accuracy_figure(run: Run | None) -> Iterator[Figure]:
    if run and (accuracy := run.accuracy):
        label = "Accuracy" if accuracy.against == "labels" else "Agreement with the original"
        interval = f"{format_share(accuracy.low)} to {format_share(accuracy.high)}"
        detail = f"{accuracy.metric}, {interval}, {units.plural(accuracy.samples, 'sample')}"
        yield Figure(label, format_share(accuracy.value), detail)


def _comparison_figures(comparison: Comparison) -> Iterator[Figure]:
    speed = Speed.of(comparison)
    if speed.times_agree:
        yield Figure("Latency before", units.duration(speed.before_us), comparison.a)
        yield Figure("Latency after", units.duration(speed.after_us), comparison.b)
    if speed.ratio and (ratio := speed.time_ratio):
        label, factor = ("Slow-down", ratio) if ratio > 1 else ("Speed-up", 1 / ratio)
        figure = (
            ("Speed-up", "Within noise") if speed.is_noise else (label, f"{format_factor(factor)}x")
        )
        yield Figure(*figure, speed.describe_interval())

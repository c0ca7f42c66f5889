"""Describes the page's charts, which charts.js draws. A chart with nothing to show is left out."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from layerscope._analysis.prediction.deviations import pair_times
from layerscope._records import Kernel, ReportData, Run, describe_run, kernel_title
from layerscope._render.blocks import printable
from layerscope._render.document import detailed_model, matched_run
from layerscope._render.sections.best import find_best_trade_offs, round_accuracy
from layerscope._render.sections.candidates import chosen_candidate
from layerscope._render.sections.runs import short_titles

MAX_POINTS = 1000
MAX_DISTRIBUTIONS = 12
MAX_NAMED_MISSES = 5


class Chart(NamedTuple):
    """`type` names the function in charts.js that draws the `data`."""

    id: str
    type: str
    title: str
    hint: str
    data: object


class _Axis(NamedTuple):
    title: str
    unit: Literal["count", "duration", "percent", "rate"]


class _Dot(NamedTuple):
    name: str
    x: float
    y: float
    series: str = ""
    best: bool = False
    interval: tuple[float, float] | None = None
    labelled: bool = True


_LATENCY, _MACS = _Axis("Latency", "duration"), _Axis("MACs", "count")


def result_charts(report: ReportData) -> list[Chart]:
    """Return the charts that answer the command's question."""
    makers = (_accuracy_chart, _error_chart, _generation_chart, _prediction_chart, _cost_chart)
    return [chart for make in makers for chart in make(report)]


def detail_charts(report: ReportData) -> list[Chart]:
    return [*_memory_chart(report), *_roofline_chart(report), *_distribution_chart(report)]


def _scatter(
    name: str, hint: str, x: _Axis, y: _Axis, dots: list[_Dot], line: str | None = None
) -> Iterator[Chart]:
    points = [
        dot._asdict() | {"name": printable(dot.name), "series": printable(dot.series)}
        for dot in dots
    ]
    data = {"x": x._asdict(), "y": y._asdict(), "points": points, "line": line}
    across = x.title if x is _MACS else x.title.lower()
    if dots:
        yield Chart(name, "scatter", f"{y.title} against {across}", hint, data)


def _accuracy_chart(report: ReportData) -> Iterator[Chart]:
    names = dict(enumerate(short_titles(report.runs)))
    for row in report.candidates[::-1]:  # equal candidates share a run, which the first one names
        if row.run is not None:
            names[row.run] = row.name
    if (chosen := chosen_candidate(report)) and chosen.run is not None:
        names[chosen.run] += " (chosen)"
    best = {id(run) for run in find_best_trade_offs(report.runs)}
    dots = [
        _Dot(
            names[index],
            run.total_us,
            round_accuracy(accuracy).value,
            f"{accuracy.metric} against the {accuracy.against}, {accuracy.samples:,} samples",
            id(run) in best,
            (accuracy.low, accuracy.high),
        )
        for index, run in enumerate(report.runs)
        if (accuracy := run.accuracy) and run.total_us
    ]
    hint = (
        "Higher and further left is better. A dot with a dark ring is a best choice: no other is "
        "both faster and more accurate. The vertical lines are 95% intervals."
    )
    if len({dot.y for dot in dots}) > 1:  # equal accuracies make no trade-off
        yield from _scatter("accuracy", hint, _LATENCY, _Axis("Accuracy", "percent"), dots, "best")


def _error_chart(report: ReportData) -> Iterator[Chart]:
    rows = report.comparison.layer_errors if report.comparison else ()
    data = [(printable(row.path or "(model)"), row.own, row.accumulated) for row in rows]
    hint = (
        "A tall bar is a layer that adds an error by itself. The line ends where the values become "
        "NaN. Choose a bar to find its layer in the views below."
    )
    if data:
        yield Chart("errors", "errors", "Error along the layers", hint, data)


def _generation_chart(report: ReportData) -> Iterator[Chart]:
    dots = [
        _Dot("", (speed.context or 0) + speed.prompt_tokens, speed.decoding_rate, series)
        for run, series in zip(report.runs, short_titles(report.runs), strict=True)
        if (speed := run.generation) and speed.decoding_rate and not speed.phase
    ]
    hint = "Each new token reads the cache of all earlier ones, so a long context is slower."
    x, y = _Axis("Context in tokens", "count"), _Axis("Tokens a second", "rate")
    if len({dot.x for dot in dots}) > 1:
        yield from _scatter("generation", hint, x, y, dots, "series")


def _prediction_chart(report: ReportData) -> Iterator[Chart]:
    """Plot each layer's two times, or each network's. Only the largest misses are labelled."""
    model = detailed_model(report)
    if model and model.prediction and (run := matched_run(report, model)):
        pairs = pair_times(model, run)
        dots = [_Dot(p.path or "(model)", p.measured_us, p.predicted_us) for p in pairs]
    else:
        dots = [
            _Dot(run.model, run.total_us, timed.prediction.latency_us)
            for run in report.runs
            if run.total_us and (timed := report.model_of(run)) and timed.prediction
        ]
    dots = sorted(dots, key=lambda dot: -abs(dot.x - dot.y))[:MAX_POINTS]
    dots[MAX_NAMED_MISSES:] = (dot._replace(labelled=False) for dot in dots[MAX_NAMED_MISSES:])
    hint = "A dot on the line was predicted exactly. A dot below it took longer than predicted."
    x, y = _Axis("Measured time", "duration"), _Axis("Predicted", "duration")
    yield from _scatter("prediction", hint, x, y, dots, "diagonal")


def _cost_chart(report: ReportData) -> Iterator[Chart]:
    """Plot latency against MACs, or parameters against MACs for models that were not timed."""
    if (
        report.comparison
        or report.command == "characterize"
        or detailed_model(report)
        or len({model.name for model in report.models}) < 2
    ):
        return
    timed = [(report.model_of(run), run.total_us, describe_run(run)) for run in report.runs]
    dots = [
        _Dot(model.name, model.totals.macs, y, series)
        for model, y, series in timed or [(m, m.totals.params, "") for m in report.models]
        if model and model.totals.macs and y
    ]
    hint = "A model that is lower than its neighbours runs its MACs more efficiently."
    y = _LATENCY if timed else _Axis("Parameters", "count")
    yield from _scatter("scatter", hint if timed else "Each dot is a model.", _MACS, y, dots)


def _memory_chart(report: ReportData) -> Iterator[Chart]:
    """Plot the live bytes. A long model keeps the highest of each stretch, so no peak is lost."""
    model = detailed_model(report)
    if not (model and model.totals.peak_activation_bytes and model.operators):
        return
    points = [(i, op.live_bytes or 0, op.path or op.op) for i, op in enumerate(model.operators)]
    step = len(points) // MAX_POINTS + 1
    stretches = (points[start : start + step] for start in range(0, len(points), step))
    highest = (max(stretch, key=lambda point: point[1]) for stretch in stretches)
    data = [(index, live, printable(name)) for index, live, name in highest]
    hint = "This is an estimate of the memory for activations while each operator runs."
    yield Chart("memory", "memory", "Live activations", hint, data)


def _roofline_chart(report: ReportData) -> Iterator[Chart]:
    hint = (
        "A dot is a kernel, and a larger dot takes more time. The line is the device's peak. "
        "A kernel can be above the slope if its data stays in a cache."
    )
    for run in report.runs:
        slowest = sorted(run.kernels, key=lambda kernel: -(kernel.time_us or 0))[:MAX_POINTS]
        points, roof = [*filter(None, map(_roofline_point, slowest))], run.roofline
        if points and roof and (roof.peak_flops_per_s or roof.peak_bytes_per_s):
            peaks = {"flops": roof.peak_flops_per_s, "bytes": roof.peak_bytes_per_s}
            yield Chart("roofline", "roofline", "Roofline", hint, {**peaks, "points": points})
            return


def _roofline_point(kernel: Kernel) -> dict[str, object] | None:
    if not (kernel.flops and kernel.bytes_moved and kernel.time_us):
        return None
    return {
        "name": printable(kernel_title(kernel)),
        "kind": kernel.kind,
        "intensity": kernel.flops / kernel.bytes_moved,
        "rate": kernel.flops / kernel.time_us * 1e6,
        "time": kernel.time_us,
    }


def _distribution_chart(report: ReportData) -> Iterator[Chart]:
    data = [
        {
            "name": printable(name),
            "samples": [round(time, 2) for time in run.samples_us],
            "median": run.latency_us.median,
            "p90": run.latency_us.p90,
        }
        for run, name in _named_runs(report)
        if len(run.samples_us) > 1 and run.latency_us.median
    ]
    hint = (
        "A higher bar means more runs with that latency. The solid line is the median, and the "
        "dashed line is the 90th percentile."
    )
    if 0 < len(data) <= MAX_DISTRIBUTIONS:
        yield Chart("distributions", "distributions", "Latency of each run", hint, data)


def _named_runs(report: ReportData) -> list[tuple[Run, str]]:
    if chosen := chosen_candidate(report):
        sides = {chosen.run: "after", report.candidates[0].run: "before"}
        return [(run, sides[index]) for index, run in enumerate(report.runs) if index in sides]
    if report.comparison and len(report.runs) == 2:
        return list(zip(report.runs, ("before", "after"), strict=True))
    return [
        (run, f"{title}, prompt {run.generation.prompt_tokens:,}" if run.generation else title)
        for run, title in zip(report.runs, short_titles(report.runs), strict=True)
    ]

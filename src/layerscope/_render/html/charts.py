"""The data behind the page's charts. A chart with nothing to show gets an empty value."""

from dataclasses import asdict

from layerscope._records import ReportData, Run, describe_run, kernel_title, run_title
from layerscope._render.blocks import printable
from layerscope._render.document import detailed_model
from layerscope._render.sections.changes import FIGURES

MAX_MEMORY_POINTS = 1000
MAX_DISTRIBUTIONS = 24


def chart_data(report: ReportData) -> dict[str, object]:
    return {
        "findings": [
            {"layers": list(map(printable, f.layers)), "run": f.run, "kernels": f.kernels}
            for f in report.findings
        ],
        "memory": _memory(report),
        "roofline": next(filter(None, map(_roofline, report.runs)), None),
        "distributions": _distributions(report),
        "scatter": _scatter(report),
        "changes": _changes(report),
    }


def _memory(report: ReportData) -> list[tuple[int, int, str]]:
    """(index, bytes, layer). A long model keeps the highest of each stretch, so no peak is lost."""
    model = detailed_model(report)
    if not model or model.totals.peak_activation_bytes is None:
        return []
    points = [(i, op.live_bytes or 0, op.path or op.op) for i, op in enumerate(model.operators)]
    step = len(points) // MAX_MEMORY_POINTS + 1
    stretches = (points[start : start + step] for start in range(0, len(points), step))
    highest = (max(stretch, key=lambda point: point[1]) for stretch in stretches)
    return [(index, live, printable(name)) for index, live, name in highest]


def _roofline(run: Run) -> dict[str, object] | None:
    points = [
        {
            "name": printable(kernel_title(kernel)),
            "kind": printable(kernel.kind),
            "intensity": kernel.flops / kernel.bytes_moved,
            "rate": kernel.flops / kernel.time_us * 1e6,
            "time": kernel.time_us,
        }
        for kernel in run.kernels
        if kernel.flops and kernel.bytes_moved and kernel.time_us
    ]
    roof = run.roofline
    if not (points and roof and (roof.peak_flops_per_s or roof.peak_bytes_per_s)):
        return None
    return {"flops": roof.peak_flops_per_s, "bytes": roof.peak_bytes_per_s, "points": points}


def _distributions(report: ReportData) -> list[dict[str, object]]:
    names = {one.run: one.name for one in report.candidates}
    found = [
        {
            "name": printable(names.get(index) or run_title(run)),
            "samples": [round(time, 2) for time in run.samples_us],
            "median": run.latency_us.median,
            "p90": run.latency_us.p90,
        }
        for index, run in enumerate(report.runs)
        if len(run.samples_us) > 1 and run.latency_us.median
    ]
    return found if len(found) <= MAX_DISTRIBUTIONS else []


def _scatter(report: ReportData) -> dict[str, object] | None:
    """Latency against MACs; for models that were not timed, parameters against MACs."""
    if report.comparison or len(report.models) < 2:
        return None
    timed = [(report.model_of(run), run.total_us, describe_run(run)) for run in report.runs]
    points = [
        {"name": printable(model.name), "series": printable(series), "x": model.totals.macs, "y": y}
        for model, y, series in timed or [(m, m.totals.params, "") for m in report.models]
        if model and model.totals.macs and y
    ]
    return {"timed": bool(timed), "points": points} if points else None


def _changes(report: ReportData) -> list[dict[str, object]]:
    return [
        {**asdict(change), "title": FIGURES[change.name][0]}
        for change in reversed(report.comparison.totals if report.comparison else ())
        if change.name in FIGURES and change.before and change.after is not None
    ]

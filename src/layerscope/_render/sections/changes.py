"""An optimiser's candidates, and what changed between two models."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from layerscope._base import units as units
from layerscope._records import (
    Candidate,
    Change,
    Comparison,
    LayerChange,
    Ratio,
    ReportData,
    Run,
    describe_run,
)
from layerscope._render.blocks import Block, Column, Facts, Table, optional

MAX_ROWS = 15

Show = Callable[[float], str]


def _integer(value: float) -> str:
    return f"{value:,.0f}"


FIGURES: Mapping[str, tuple[str, Show]] = {
    "params": ("Parameters", _integer),
    "buffers": ("Buffers", _integer),
    "macs": ("MACs", _integer),
    "flops": ("FLOPs", _integer),
    "weight_bytes": ("Weights", units.size),
    "peak_activation_bytes": ("Peak activations", units.size),
    "file_bytes": ("File", units.size),
    "peak_memory_bytes": ("Measured memory", units.size),
    "gpu_memory_bytes": ("GPU memory", units.size),
    "load_us": ("Load time", units.duration),
    "kernel_sum_us": ("Kernel sum", units.duration),
    "latency_us": ("Latency", units.duration),
}
_LAYER_FIGURES: Mapping[str, tuple[str, Show]] = {
    "params": ("Params", units.count),
    "macs": ("MACs", units.count),
    "flops": ("FLOPs", units.count),
    "time_us": ("Time", units.duration),
}
_NOISE = {"load_us": 0.25, "peak_memory_bytes": 0.02}
"""These have no interval, and move by about this share between two runs of the same file."""
_EFFECTS = {"retrain": "needs retraining", "calibrate": "lossy", "depends": "lossy"}


def change_blocks(report: ReportData) -> Iterator[Block]:
    comparison = report.comparison
    if report.candidates:
        yield _candidates_table(report)
        troubled = (row for row in report.candidates if not row.passed)
        yield Facts.of("Left out", *((row.name, row.verdict) for row in troubled))
    if comparison and not (report.candidates and report.candidates[0].chosen):
        yield _totals_table(report, comparison)
        if not report.candidates:
            yield from _layers_table(comparison.layers)
    if comparison:
        yield _verdict(report, comparison)


def _candidates_table(report: ReportData) -> Table:
    def measured(show: Show, figure: Callable[[Run], float | None]) -> Callable[[Candidate], str]:
        return lambda row: "" if row.run is None else optional(show, figure(report.runs[row.run]))

    def verdict(row: Candidate) -> str:
        if not row.passed:
            return row.status or "left out"  # an older report has no status
        return row.verdict + (f"; {_EFFECTS[row.effect]}" if row.effect in _EFFECTS else "")

    def brief(row: Candidate) -> str:
        return verdict(row).replace("no measurable difference", "within noise")

    columns: list[Column[Candidate]] = [
        Column("", lambda row: "*" * row.chosen, number=False),
        Column("Candidate", lambda row: row.name, number=False),
        Column("Nodes", lambda row: optional(units.exact, row.nodes)),
        Column("File", lambda row: optional(units.size, row.file_bytes), spare=2),
        Column("Error", lambda row: optional(_error, row.relative_error), spare=1),
        Column("Latency", measured(units.duration, lambda run: run.total_us)),
        Column("Ratio", lambda row: f"{row.ratio.value:.2f}x" if row.ratio else ""),
        Column("Memory", measured(units.size, lambda run: run.peak_memory_bytes), spare=3),
        Column("Verdict", verdict, number=False, short=brief),
    ]
    where = f" on {describe_run(report.runs[0])}" if report.runs else ""
    caption = "* was written. Error is relative L2. Ratio is to the original, timed beside it."
    return Table.of(f"Candidates{where}", columns, report.candidates, caption)


def _error(value: float) -> str:
    return f"{value:.1e}" if value else "0"


def _totals_table(report: ReportData, comparison: Comparison) -> Table:
    uncounted = {model.name for model in report.models if model.uncounted}

    def cell(change: Change, value: float | None, model: str) -> str:
        bound = "≥" * (model in uncounted and change.name in ("macs", "flops"))
        return units.UNKNOWN if value is None else bound + FIGURES[change.name][1](value)

    def moved(change: Change) -> str:
        ratio = comparison.latency if change.name == "latency_us" else None
        if ratio and ratio.verdict == "no measurable difference":
            return "within noise"
        before, after = change.before, change.after
        if before and after and abs(after / before - 1) < _NOISE.get(change.name, 0):
            return "similar"
        return _relative_change(Change("", 1, ratio.value) if ratio else change)

    titles = ("Before", "After") if report.candidates else ("A", "B")
    columns: list[Column[Change]] = [
        Column("Figure", lambda change: FIGURES[change.name][0], number=False),
        Column(titles[0], lambda change: cell(change, change.before, comparison.a)),
        Column(titles[1], lambda change: cell(change, change.after, comparison.b)),
        Column("Change", moved),
    ]
    rows = [row for row in comparison.totals if row.name in FIGURES and (row.before or row.after)]
    return Table.of(f"From {comparison.a} to {comparison.b}", columns, rows)


def _relative_change(change: Change) -> str:
    if change.before is None or change.after is None or not change.before:
        return ""
    share = change.after / change.before - 1
    return f"{share:+.1%}" if abs(share) >= 0.0005 else "under 0.1%" if share else "same"


def _layers_table(layers: Sequence[LayerChange]) -> Iterator[Table]:
    def figure(name: str) -> Column[LayerChange]:
        title, show = _LAYER_FIGURES[name]

        def cell(layer: LayerChange) -> str:
            found = (change for change in layer.changes if change.name == name)
            values = [value for change in found for value in (change.before, change.after)]
            known = [value for value in values if value is not None]
            if len(known) == 2 and show(known[0]) == show(known[1]):  # lost in the rounding
                step = known[1] - known[0]
                return f"{show(known[0])} {'+' if step > 0 else '-'} {show(abs(step))}"
            return " → ".join(map(show, known))

        return Column(title, cell, spare=name == "flops")

    columns: list[Column[LayerChange]] = [
        Column("Layer", lambda layer: layer.path or "(the model itself)", number=False),
        Column("Status", lambda layer: layer.status, number=False),
        *map(figure, _LAYER_FIGURES),
    ]
    shown = sorted(layers, key=_weight, reverse=True)[:MAX_ROWS]
    caption = f"The largest {len(shown)} of {len(layers):,}; --format csv has them all."
    if shown:
        yield Table.of("Layers that differ", columns, shown, caption * (len(layers) > len(shown)))


def _weight(layer: LayerChange) -> list[float]:
    moves = {c.name: abs((c.after or 0) - (c.before or 0)) for c in layer.changes}
    return [moves.get(name, 0) for name in ("time_us", "macs", "params", "flops")]


def _verdict(report: ReportData, comparison: Comparison) -> Facts:
    chosen = next((row for row in report.candidates if row.chosen), None)
    operators = ("Operators", _operators(report, comparison))
    latency = ("Latency", optional(describe_ratio, comparison.latency))
    if chosen is None:
        return Facts.of(f"{comparison.b} against {comparison.a}", operators, latency)
    if chosen is report.candidates[0]:
        why = "the original: nothing that passed was faster, or as fast and smaller"
        return Facts.of("Result", ("Chosen", why))
    nodes = f"{units.exact(report.candidates[0].nodes)} → {units.exact(chosen.nodes)}"
    return Facts.of("Result", ("Chosen", chosen.name), ("Nodes", nodes), operators, latency)


def _operators(report: ReportData, comparison: Comparison) -> str:
    counts = [f"{c.name} {c.before:,.0f} → {c.after:,.0f}" for c in comparison.operators]
    if not counts:
        counted = report.models and all(model.operators for model in report.models)
        return "the same counts" if counted and not report.candidates else ""
    more = f" and {len(counts) - MAX_ROWS} more" * (len(counts) > MAX_ROWS)
    return ", ".join(counts[:MAX_ROWS]) + more


def describe_ratio(ratio: Ratio) -> str:
    """Such as "faster: 0.31x the time (95% interval 0.30 to 0.32)"."""
    interval = f"95% interval {ratio.low:.2f} to {ratio.high:.2f}"
    return f"{ratio.verdict}: {ratio.value:.2f}x the time ({interval})"

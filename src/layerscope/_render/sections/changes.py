"""Shows what changed between two models. The two sides are always "before" and "after"."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from layerscope._base import units
from layerscope._records import Change, Comparison, LayerChange, ReportData
from layerscope._render.blocks import Block, Column, Facts, Table
from layerscope._render.sections.candidates import candidate_blocks, choice_pairs
from layerscope._render.sections.speed import Speed

MAX_ROWS = 15

Show = Callable[[float], str]
_integer: Show = "{:,.0f}".format

_FIGURES: Mapping[str, tuple[str, Show]] = {
    "latency_us": ("Latency", units.duration),
    "predicted_us": ("Predicted latency", units.duration),
    "kernel_sum_us": ("Kernel sum", units.duration),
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
}
_LAYER_FIGURES: Mapping[str, tuple[str, Show]] = {
    "params": ("Params", units.count),
    "macs": ("MACs", units.count),
    "flops": ("FLOPs", units.count),
    "time_us": ("Time", units.duration),
}
_NOISE = {"load_us": 0.25, "peak_memory_bytes": 0.02}
"""These figures have no interval. They move by about this share between two runs of one file."""


def change_blocks(report: ReportData) -> Iterator[Block]:
    comparison = report.comparison
    if comparison and not (report.candidates and report.candidates[0].chosen):
        yield _result(report, comparison)
        yield _totals_table(report, comparison)
        if not report.candidates:
            yield from _layers_table(comparison.layers)
    yield from candidate_blocks(report)


def _result(report: ReportData, comparison: Comparison) -> Facts:
    speed = Speed.of(comparison)
    changes = {c.name: _describe_change(c, comparison) for c in _known_totals(comparison)}

    def list_figures(text: str) -> str:
        return ", ".join(_FIGURES[name][0] for name in changes if changes[name] == text)

    return Facts.of(
        "Result",
        ("Before", comparison.a),
        ("After", comparison.b),
        *choice_pairs(report),
        ("Speed", f"{speed.describe()} ({speed.describe_interval()})" if speed.ratio else None),
        ("Operators", _operators(report, comparison)),
        ("Unchanged", list_figures("same")),
        ("Within noise", list_figures("similar")),
    )


def _known_totals(comparison: Comparison) -> list[Change]:
    found = {change.name: change for change in comparison.totals if change.before or change.after}
    return [found[name] for name in _FIGURES if name in found]


def _totals_table(report: ReportData, comparison: Comparison) -> Table:
    uncounted = {model.name for model in report.models if model.uncounted}

    def cell(change: Change, value: float | None, model: str) -> str:
        bound = "≥" * (model in uncounted and change.name in ("macs", "flops"))
        return units.UNKNOWN if value is None else bound + _FIGURES[change.name][1](value)

    columns: list[Column[Change]] = [
        Column("Figure", lambda change: _FIGURES[change.name][0], number=False),
        Column("Before", lambda change: cell(change, change.before, comparison.a)),
        Column("After", lambda change: cell(change, change.after, comparison.b)),
        Column("Change", lambda change: _describe_change(change, comparison)),
    ]
    rows = [
        change
        for change in _known_totals(comparison)
        if _describe_change(change, comparison) not in ("same", "similar")
    ]
    speed = Speed.of(comparison)
    drifted = (
        "The machine changed its speed during the measurement. So the change in latency comes from "
        "the rounds that were timed in turn, and differs from the two medians."
    )
    caption = drifted if speed.ratio and not speed.times_agree else ""
    return Table.of("What changed", columns, rows, caption)


def _describe_change(change: Change, comparison: Comparison) -> str:
    if change.before is None or change.after is None or not change.before:
        return ""
    share = change.after / change.before - 1
    if change.name == "latency_us" and comparison.latency:
        speed = Speed.of(comparison)
        return "within noise" if speed.is_noise else speed.describe()
    if share and abs(share) < _NOISE.get(change.name, 0):
        return "similar"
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
    shown = sorted(layers, key=_size_of_change, reverse=True)[:MAX_ROWS]
    caption = f"These are the largest {len(shown)} of {len(layers):,}. --format csv has them all."
    if shown:
        caption *= len(layers) > len(shown)
        yield Table.of("Layers that differ", columns, shown, caption)


def _size_of_change(layer: LayerChange) -> list[float]:
    moves = {c.name: abs((c.after or 0) - (c.before or 0)) for c in layer.changes}
    return [moves.get(name, 0) for name in ("time_us", "macs", "params", "flops")]


def _operators(report: ReportData, comparison: Comparison) -> str:
    counts = [f"{c.name} {c.before or 0:,.0f} → {c.after or 0:,.0f}" for c in comparison.operators]
    if not counts:
        counted = report.models and all(model.operators for model in report.models)
        return "the same counts" if counted and not report.candidates else ""
    more = f" and {len(counts) - MAX_ROWS} more" * (len(counts) > MAX_ROWS)
    return ", ".join(counts[:MAX_ROWS]) + more

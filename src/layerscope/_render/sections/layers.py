"""Builds the layer table, with measured times where there are any."""

from collections.abc import Iterator, Sequence

from layerscope._base import units as units
from layerscope._records import Model, Prediction, Run, View
from layerscope._render.blocks import Column, Table, optional
from layerscope._render.rows import Row, is_ranking, table_rows


def layer_table(model: Model, run: Run | None, view: View) -> Table:
    rows = table_rows(model, run.kernels if run else (), view)
    columns = [_name_column(view), *_cost_columns(timed=bool(run or model.prediction))]
    if model.prediction:
        columns += _predicted_columns(model.prediction)[: 1 if run else 2]
    if run or not model.prediction:
        columns += _time_columns(run) if run else [_share_column(model, view)]
    return Table.of(_title(model), columns, rows, " ".join(_captions(rows)))


def _title(model: Model) -> str:
    inputs = ", ".join(
        f"{port.name + '=' if len(model.inputs) > 1 else ''}{units.shape(port.shape)} {port.dtype}"
        for port in model.inputs[:4]
    )
    more = f" and {len(model.inputs) - 4} more" if len(model.inputs) > 4 else ""
    return f"{model.name} at {inputs}{more}" if inputs else model.name


def _name_column(view: View) -> Column[Row]:
    if view.ops or is_ranking(view):
        return Column("Layer", lambda row: row.name, number=False)

    def indented(row: Row, name: str) -> str:
        return "  " * max(row.depth - 1, 0) + name + (f" x{row.repeat}" if row.repeat > 1 else "")

    return Column(
        "Layer",
        lambda row: indented(row, row.path if row.layer and row.path else row.label),
        number=False,
        short=lambda row: indented(row, row.label),
    )


def _cost_columns(*, timed: bool) -> list[Column[Row]]:
    return [
        Column("Type", lambda row: row.type, number=False),
        Column("Settings", _settings, number=False, spare=5 if timed else 2),
        _shapes_column("Input", "input_shapes", spare=7),
        _shapes_column("Output", "output_shapes", spare=3 if timed else 0),
        Column("Params", lambda row: _figure(row.params), spare=4 if timed else 0),
        Column("MACs", lambda row: _count_or_bound(row, row.macs)),
        Column("FLOPs", lambda row: _count_or_bound(row, row.flops), spare=6 if timed else 3),
        Column("Out size", lambda row: _size(row.output_bytes), spare=8 if timed else 4),
        Column("Read", lambda row: _size(row.bytes_read), spare=9),
        Column("Written", lambda row: _size(row.bytes_written), spare=10),
        Column("Live", lambda row: _size(row.live_bytes), spare=11),
    ]


def _shapes_column(title: str, figure: str, spare: int) -> Column[Row]:
    return Column(
        title,
        lambda row: units.shapes(getattr(row, figure)),
        spare=spare,
        short=lambda row: units.shapes(getattr(row, figure), most=1),
    )


def _share_column(model: Model, view: View) -> Column[Row]:
    """Show each row's share of the figure that the table is sorted by, or of the MACs."""
    figure = view.sort if view.sort in ("params", "flops") else "macs"
    if figure == "macs" and not model.totals.macs:
        figure = "flops"
    total = getattr(model.totals, figure)

    def share(row: Row) -> str:
        value = getattr(row, figure)
        return units.percent(value / total) if value and total else ""

    return Column({"macs": "%MACs", "flops": "%FLOPs", "params": "%Params"}[figure], share, spare=1)


def _predicted_columns(prediction: Prediction) -> list[Column[Row]]:
    def share(row: Row) -> str:
        return units.percent(row.predicted_us / prediction.latency_us) if row.predicted_us else ""

    return [
        Column("Predicted", lambda row: optional(units.duration, row.predicted_us or None)),
        Column("%Predicted", share, spare=1),
    ]


def _time_columns(run: Run) -> list[Column[Row]]:
    total = run.kernel_sum_us

    def time(row: Row) -> str:
        return optional(units.duration, row.time_us) or ("fused" if _is_fused(row) else "")

    def share(row: Row) -> str:
        return units.percent(row.time_us / total) if row.time_us and total else ""

    def fused_into(row: Row) -> str:
        return row.fused_into or "(model)" if _is_fused(row) else ""

    return [
        Column("Time", time),
        Column("%Time", share),
        Column("GFLOP/s", lambda row: optional(units.rate, row.gflops_per_s), spare=1),
        Column("Fused into", fused_into, number=False, spare=6),
    ]


def _is_fused(row: Row) -> bool:
    return row.fused_into is not None and not row.kernels


def _settings(row: Row) -> str:
    calls = {0: "not called", 1: ""}.get(row.calls, f"{row.calls} calls")
    return ", ".join(filter(None, (row.settings, calls)))


def _figure(value: int | None) -> str:
    return units.exact(value) if value else ""


def _size(nbytes: int | None) -> str:
    return units.size(nbytes) if nbytes else ""


def _count_or_bound(row: Row, value: int | None) -> str:
    if row.uncounted:
        return f"≥{value:,}" if value else units.UNKNOWN
    return _figure(value)


def _captions(rows: Sequence[Row]) -> Iterator[str]:
    if repeat := next((row.repeat for row in rows if row.repeat > 1), None):
        yield (
            f"x{repeat} means {repeat} equal blocks in a row. The figures are for one block. "
            f"{'The times are the means of the blocks. ' * any(row.kernels for row in rows)}"
            "--no-fold lists them all."
        )
    if any(row.predicted_us == 0 and row.flops for row in rows):
        yield "A layer with no predicted time is fused into the layer before it."
    if any(map(_is_fused, rows)):
        yield "The time of a fused layer is included in the layer that it was fused into."

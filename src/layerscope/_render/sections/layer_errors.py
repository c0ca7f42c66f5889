"""The table of each layer's error, for `--layers`."""

from collections.abc import Iterator

from layerscope._records import LayerError, ReportData
from layerscope._render.blocks import Column, Table

MAX_ROWS = 15

_COLUMNS = (
    Column[LayerError]("Layer", lambda row: row.path or "(model)", number=False),
    Column[LayerError]("Own error", lambda row: _error_text(row.own)),
    Column[LayerError]("Accumulated", lambda row: _error_text(row.accumulated)),
)


def layer_error_table(report: ReportData) -> Iterator[Table]:
    """Yield the layers in running order. Of many, keep the named ones and the largest errors."""
    rows = report.comparison.layer_errors if report.comparison else ()
    if rows:
        named = {finding.layers[0] for finding in report.findings if finding.layers}
        ranked = sorted(rows, key=lambda row: (row.path not in named, -(row.own or 0)))
        kept = {row.path for row in (*ranked[: MAX_ROWS - 1], rows[-1])}
        shown = [row for row in rows if row.path in kept or len(rows) <= MAX_ROWS]
        caption = "Relative L2 errors. The own error is what a layer adds for the same input."
        if len(shown) < len(rows):
            caption += f" These are {len(shown)} of {len(rows):,} layers; --format json has all."
        yield Table.of("Error by layer", _COLUMNS, shown, caption)


def _error_text(error: float | None) -> str:
    if error is None:
        return "NaN"
    return f"{100 * error:,.1f}%" if error >= 0.001 else f"{error:.0e}" if error else "0"

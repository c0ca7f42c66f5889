"""Which layers `optimize` quantised, which stayed in float and why, and what it wrote."""

from collections.abc import Iterator, Mapping

from layerscope._base import units
from layerscope._records import FloatReason, LayerPrecision, ReportData
from layerscope._render.blocks import Column, Table, optional

MAX_ROWS = 15
_REASONS: Mapping[FloatReason | None, str] = {
    "requested": "--keep-float names it",
    "accuracy": "int8 would cost too much accuracy",
    "uncalibrated": "no calibration sample reached it",
    "speed": "int8 is no faster, with its conversions",
}


def precision_tables(report: ReportData) -> Iterator[Table]:
    if report.output_precision == "int4":
        yield from _int4_tables(report)
        return
    layers, order = report.layer_precisions, list(_REASONS)
    floats = [layer for layer in layers if layer.reason in _REASONS]
    floats.sort(key=lambda layer: (order.index(layer.reason), -(layer.error or 0)))
    columns: list[Column[LayerPrecision]] = [
        Column("Layer", lambda layer: layer.path, number=False),
        Column("Why", lambda layer: _REASONS[layer.reason], number=False),
        Column("Error", lambda layer: optional(units.percent, layer.error)),
        Column("Saving", lambda layer: optional(_saving, layer.saving_us), spare=1),
    ]
    shown, caption = floats[:MAX_ROWS], []
    if any(layer.error is not None for layer in shown):
        caption.append("Error is the output error with only this layer in int8.")
    if any(layer.saving_us is not None for layer in shown):
        caption.append("Saving is the measured time that it saves in int8, before any conversions.")
    if len(floats) > MAX_ROWS:
        caption.append(f"These are the first {MAX_ROWS}; the JSON has all.")
    if floats:
        title = f"Layers that stay in float: {len(floats)} of {len(layers)}"
        yield Table.of(title, columns, shown, " ".join(caption))


def _int4_tables(report: ReportData) -> Iterator[Table]:
    layers = report.layer_precisions
    wider = sorted(
        (layer for layer in layers if layer.reason),
        key=lambda layer: (layer.reason != "requested", -(layer.error or 0)),
    )
    reasons = {**_REASONS, "accuracy": "fewer bits would cost too much accuracy"}
    columns: list[Column[LayerPrecision]] = [
        Column("Layer", lambda layer: layer.path, number=False),
        Column("Weights", lambda layer: layer.precision, number=False),
        Column("Why", lambda layer: reasons[layer.reason], number=False),
        Column("Error", lambda layer: optional(units.percent, layer.error)),
    ]
    caption = "Error is how much the output changes with only this layer in 4 bits."
    if len(wider) > MAX_ROWS:
        caption += f" These are the first {MAX_ROWS}; the JSON has all."
    if wider:
        title = f"Layers with more than 4 bits: {len(wider)} of {len(layers)}"
        yield Table.of(title, columns, wider[:MAX_ROWS], caption)


def describe_output(report: ReportData) -> str:
    """Such as "Wrote model.onnx in int8 (12 of 38 layers; the others are float32)"."""
    text = f"Wrote {report.output}"
    if report.output_precision and report.command != "demo":
        text += f" in {report.output_precision}"
    layers = report.layer_precisions
    quantized = sum(layer.reason is None for layer in layers)
    others = " or ".join(sorted({layer.precision for layer in layers if layer.reason}))
    if others and (quantized or report.output_precision == "int4"):
        text += f" ({quantized} of {len(layers)} layers; the others are {others})"
    return text


def _saving(time_us: float) -> str:
    return units.duration(time_us) if time_us > 0 else "none"

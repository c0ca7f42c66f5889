"""Shows a model's totals, weights, training and decoding figures, or a table of models."""

from collections.abc import Iterator, Sequence
from math import prod

from layerscope._base import units as units
from layerscope._records import Model, Weight
from layerscope._render.blocks import Block, Column, Facts, Table, optional


def model_facts(model: Model) -> Iterator[Block]:
    if model.weights:
        yield _weights_table(model.weights)
    yield _totals(model)
    yield from _training(model)
    yield from _decoding(model)


def _count(value: int | None, model: Model | None = None) -> str:
    """Format a count exactly and rounded. It is a lower bound if operators are uncounted."""
    bound = "at least " if model and model.uncounted else ""
    return bound + units.exact(value) + (f" ({units.count(value)})" if (value or 0) >= 1000 else "")


def _bytes(value: int | None) -> str:
    if value is None:
        return "unknown"
    return f"{value:,} bytes" + (f" ({units.size(value)})" if value >= 1000 else "")


def _totals(model: Model) -> Facts:
    totals = model.totals
    frozen = totals.trainable_params != totals.params
    dtypes = model.weight_bytes_by_dtype
    by_dtype = ", ".join(
        f"{dtype} {units.size(nbytes)}" if len(dtypes) > 1 else dtype
        for dtype, nbytes in dtypes.items()
    )
    peak_at = f", at {model.peak_layer}" if model.peak_layer else ""
    return Facts.of(
        "Totals",
        ("Parameters", _count(totals.params)),
        ("Trainable", _count(totals.trainable_params) if frozen else None),
        ("Buffers", _count(totals.buffers) if totals.buffers else None),
        ("MACs", _count(totals.macs, model)),
        ("FLOPs", _count(totals.flops, model)),
        ("Weights", f"{units.size(totals.weight_bytes)} ({by_dtype})" if dtypes else None),
        ("Peak activations", _bytes(totals.peak_activation_bytes) + peak_at),
        ("Uncounted", ", ".join(f"{u.op} x{u.count}" for u in model.uncounted) or "none"),
    )


def _training(model: Model) -> Iterator[Facts]:
    if not (training := model.training):
        return
    states = training.optimizer_bytes
    yield Facts.of(
        "Training",
        ("Backward MACs", _count(training.backward_macs, model)),
        ("Step MACs", _count((model.totals.macs or 0) + training.backward_macs, model)),
        ("Saved for backward", _bytes(training.saved_activation_bytes)),
        ("Gradients", _bytes(training.gradient_bytes)),
        ("Optimiser state", ", ".join(f"{name} {units.size(n)}" for name, n in states.items())),
    )


def _decoding(model: Model) -> Iterator[Facts]:
    if decoding := model.decoding:
        yield Facts.of(
            f"Decoding after {decoding.context:,} tokens",
            ("KV cache", _bytes(decoding.kv_cache_bytes)),
            ("Prefill MACs", _count(model.totals.macs, model)),
            ("One step's MACs", _count(decoding.step_macs, model)),
        )


def _weights_table(weights: Sequence[Weight]) -> Table:
    def statistic(name: str) -> Column[Weight]:
        return Column(
            name.capitalize(),
            lambda weight: optional("{:.3g}".format, getattr(weight.values, name, None)),
            spare=name == "mean",
        )

    def trains(weight: Weight) -> str:
        return "buffer" if weight.buffer else "yes" if weight.trainable else "no"

    columns: list[Column[Weight]] = [
        Column("Name", lambda weight: weight.name, number=False),
        Column("Shape", lambda weight: units.shape(weight.shape)),
        Column("Dtype", lambda weight: weight.dtype, number=False, spare=2),
        Column("Values", lambda weight: units.exact(prod(weight.shape)), spare=5),
        Column("Size", lambda weight: units.size(weight.bytes), spare=4),
        Column("Trains", trains, number=False, spare=3),
        *map(statistic, ("min", "max", "mean")),
        Column("Zeros", lambda w: optional(units.percent, w.values.zeros if w.values else None)),
    ]
    return Table.of("Weights", columns, weights)


def models_table(models: Sequence[Model]) -> Table:
    def counted(model: Model, value: int | None) -> str:
        return "≥" * bool(model.uncounted) + optional(units.exact, value)

    columns: list[Column[Model]] = [
        Column("Model", lambda model: model.name, number=False),
        Column("Input", lambda m: units.shapes([port.shape for port in m.inputs], 1), spare=1),
        Column("Params", lambda model: optional(units.exact, model.totals.params)),
        Column("MACs", lambda m: "failed" if m.error else counted(m, m.totals.macs)),
        Column("FLOPs", lambda model: counted(model, model.totals.flops), spare=4),
        Column("Weights", lambda model: optional(units.size, model.totals.weight_bytes), spare=3),
        Column(
            "Peak act.", lambda m: optional(units.size, m.totals.peak_activation_bytes), spare=2
        ),
    ]
    return Table.of("Models", columns, models)

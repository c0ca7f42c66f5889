"""Shows a model's totals, weights, training and decoding figures, or a table of models."""

from collections.abc import Callable, Iterator, Sequence
from math import prod

from layerscope._base import units as units
from layerscope._records import Model, Weight
from layerscope._render.blocks import Block, Column, Facts, Table, optional
from layerscope._render.sections.best import name_the_lowest
from layerscope._render.sections.prediction import describe_interval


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


def _predicted_us(model: Model) -> float | None:
    return model.prediction.latency_us if model.prediction else None


def models_table(models: Sequence[Model]) -> Table:
    def counted(title: str, value: Callable[[Model], int | None], spare: int) -> Column[Model]:
        def cell(model: Model) -> str:
            text = "≥" * bool(model.uncounted) + optional(units.exact, value(model))
            return "failed" if model.error and not spare else text

        return Column(title, cell, spare=spare, value=value)

    def predicted(model: Model) -> str:
        time = optional(units.duration, _predicted_us(model))
        return "≥" * bool(time and model.uncounted) + time

    def interval(model: Model) -> str:
        return (
            "" if model.uncounted or not model.prediction else describe_interval(model.prediction)
        )

    best = name_the_lowest(
        models,
        {
            "MACs": lambda model: None if model.uncounted else model.totals.macs,
            "parameters": lambda model: model.totals.params,
            "time": lambda model: None if model.uncounted else _predicted_us(model),
        },
    )
    columns: list[Column[Model]] = [
        Column("Model", lambda model: model.name, number=False),
        Column("Input", lambda m: units.shapes([p.shape for p in m.inputs], 1), False, spare=1),
        Column.figure("Params", "{:,}".format, lambda model: model.totals.params),
        counted("MACs", lambda model: model.totals.macs, spare=0),
        Column("Predicted", predicted, value=_predicted_us),
        Column("Interval", interval, spare=1),
        counted("FLOPs", lambda model: model.totals.flops, spare=4),
        Column.figure("Weights", units.size, lambda model: model.totals.weight_bytes, spare=3),
        Column.figure("Peak act.", units.size, lambda m: m.totals.peak_activation_bytes, spare=2),
        Column("Fewest", lambda model: best.get(id(model), ""), number=False, spare=5),
    ]
    marked = [index for index, model in enumerate(models) if id(model) in best]
    return Table.of("Models", columns, models, marked=marked)

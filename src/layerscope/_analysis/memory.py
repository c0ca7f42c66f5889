"""The memory that a model needs: live activations along its graph, and an estimate in all."""

from itertools import accumulate
from math import prod
from typing import NamedTuple

from layerscope._records import DTYPE_BITS, Graph, Model, main_precision, storage_bytes


class Estimate(NamedTuple):
    """The bytes of each part of a model's memory, by name. None means unknown."""

    parts: dict[str, int | None]

    @property
    def total(self) -> int | None:
        sizes = self.parts.values()
        return None if None in sizes else sum(size or 0 for size in sizes)

    def __str__(self) -> str:
        return " plus ".join(self.parts)


def estimate(model: Model, precision: str | None = None) -> Estimate:
    """Estimate the memory of a model that was not measured, as it is stored or in `precision`.

    Activations and the key-value cache keep at least 16 bits, since many runtimes quantise only
    the weights.
    """
    stored = {
        dtype: size * 8 // DTYPE_BITS.get(dtype, 8)
        for dtype, size in model.weight_bytes_by_dtype.items()
    }
    floats = main_precision(item for item in stored.items() if "float" in item[0])
    weights, scale = model.totals.weight_bytes, 1.0
    if precision and weights is not None:
        scale = max(DTYPE_BITS[precision], 16) / DTYPE_BITS[floats]
        for dtype, elements in stored.items():
            if "float" in dtype or dtype.endswith(("int8", "int4")):  # not indices or counters
                weights += (storage_bytes(elements, precision) or 0) - model.weight_bytes_by_dtype[
                    dtype
                ]

    def scaled(size: int | None) -> int | None:
        return None if size is None else round(size * scale)

    parts = {f"{precision or ''} weights".strip(): weights}
    parts["peak activations"] = scaled(model.totals.peak_activation_bytes)
    if model.decoding and not _returns_cache(model, model.decoding.kv_cache_bytes):
        parts["the key-value cache"] = scaled(model.decoding.kv_cache_bytes)
    if training := model.training:
        parts["saved activations"] = scaled(training.saved_activation_bytes)
        parts["gradients"] = training.gradient_bytes
        parts["Adam's state"] = training.optimizer_bytes.get("adam")
    return Estimate(parts)


def _returns_cache(model: Model, cache_bytes: int | None) -> bool:
    """Say whether the cache is among the outputs, and so in the peak activations already."""
    sizes = (storage_bytes(prod(port.shape or ()), port.dtype) for port in model.outputs[1:])
    return cache_bytes is not None and sum(size or 0 for size in sizes) >= cache_bytes


def live_bytes(graph: Graph) -> list[int | None]:
    """For each operator, the activations alive while it runs; None while one has no known size.

    A storage lives from the operator that makes it (the start, for an input) to the last one
    that uses it or a view of it (the end, for an output).
    """
    made = {t.name: (0, t.nbytes) for t in graph.inputs if t.base is None}
    last_use: dict[str, int] = {}
    for index, op in enumerate(graph.ops):
        for tensor in op.inputs:
            last_use[tensor.base or tensor.name] = index
        for tensor in op.outputs:
            last_use[tensor.base or tensor.name] = index
            if tensor.base is None and tensor.role == "activation":
                made.setdefault(tensor.name, (index, tensor.nbytes))
    end = len(graph.ops)
    last_use.update((tensor.base or tensor.name, end - 1) for tensor in graph.outputs)

    known, unknown = [0] * (end + 2), [0] * (end + 2)
    for name, (start, nbytes) in made.items():
        changes, amount = (unknown, 1) if nbytes is None else (known, nbytes)
        changes[start] += amount
        changes[last_use.get(name, start) + 1] -= amount
    totals = zip(accumulate(known[:end]), accumulate(unknown[:end]), strict=True)
    return [None if unsized else total for total, unsized in totals]

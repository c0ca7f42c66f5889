"""Whether a model that generates fits a chip's memory, and how fast its bandwidth can decode."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from layerscope._analysis.chips import Chip
from layerscope._analysis.memory import live_bytes
from layerscope._analysis.memory_traffic import (
    distinct,
    find_cache_inputs,
    is_integer,
    read_weights,
    sum_bytes,
)
from layerscope._records import DTYPE_BITS, Fit, Graph, Tensor, Weight, main_precision


def estimate_fit(graphs: Sequence[Graph], chip: Chip, precision: str | None) -> Fit | None:
    """The first graph is the prefill, with the decoding step. Any other is its encoder.

    The weights are as stored, or else converted to `precision` without any scales. Most runtimes
    that quantise the weights keep the cache and the activations in floats, so those get 16 bits.
    """
    step = graphs[0].decode
    if step is None:
        return None
    weights = [weight for graph in graphs for weight in graph.weights]
    stored = main_precision((weight.dtype, prod(weight.shape)) for weight in weights)
    floats = main_precision((t.dtype, t.elements or 0) for t in step.cache)
    read = distinct(read_weights(step.ops))
    weight_bytes, read_bytes, kept = sum(w.bytes for w in weights), sum_bytes(read), floats
    if precision and precision != stored:
        share = sum(_convert(weight, precision) for weight in weights) / max(weight_bytes, 1)
        weight_bytes = round(weight_bytes * share)
        is_packed = any(map(is_integer, read))  # its shapes then are not those of the values
        values = sum(tensor.elements or 0 for tensor in read)
        read_bytes = round(read_bytes * share) if is_packed else values * DTYPE_BITS[precision] // 8
        kept = precision if "float" in precision and DTYPE_BITS[precision] >= 16 else "float16"
    scale = DTYPE_BITS[kept] / DTYPE_BITS[floats]
    cache_bytes = round(sum_bytes(step.cache) * scale)
    peaks = [_peak_activations(graph) for graph in graphs]
    activations = None if None in peaks else round(max(filter(None, peaks), default=0) * scale)
    step_bytes = read_bytes + cache_bytes
    return Fit(
        chip.name,
        precision or stored,
        step.context,
        weight_bytes,
        cache_bytes,
        kept,
        activations,
        weight_bytes + cache_bytes + (activations or 0),
        chip.memory_bytes,
        step_bytes,
        chip.bytes_per_s / step_bytes if chip.bytes_per_s and step_bytes else None,
    )


def _convert(weight: Weight, precision: str) -> int:
    tensor = Tensor(weight.name, weight.shape, weight.dtype)
    is_number = "float" in weight.dtype or is_integer(tensor)  # and not an index or a counter
    return prod(weight.shape) * DTYPE_BITS[precision] // 8 if is_number else weight.bytes


def _peak_activations(graph: Graph) -> int | None:
    """Leave out the cache that comes in or goes out, which is counted by itself."""
    cache = set(find_cache_inputs(graph))
    inputs = tuple(tensor for tensor in graph.inputs if tensor not in cache)
    live = live_bytes(replace(graph, inputs=inputs, outputs=graph.outputs[:1]))
    return None if None in live else max(filter(None, live), default=0)

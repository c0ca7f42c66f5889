"""The bytes that a model must read from memory: its weights as stored, and its key-value cache."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from layerscope._analysis.cost import cost
from layerscope._records import CONTRACTIONS, DTYPE_BITS, Graph, Op, Tensor

_CACHE = re.compile(r"(past_key_values|cache|cache_params)\.")


def find_cache_inputs(graph: Graph) -> list[Tensor]:
    """Return the keys and values that come in. A cache object also holds counters."""
    return [t for t in graph.inputs if _CACHE.match(t.name) and len(t.shape or ()) >= 3]


def read_weights(ops: Sequence[Op]) -> list[list[Tensor]]:
    """Return for each operator the stored weights that it multiplies by.

    A dequantised weight is read as its integers and scales. Of a mixture of experts, only the
    chosen experts are read, so no more weights count than the operator has MACs.
    """
    stored: dict[str, list[Tensor]] = {}
    found: list[list[Tensor]] = []
    for op in ops:
        weights = [t for t in op.inputs if t.role != "activation"]
        sources = [source for t in weights for source in stored.get(t.name, [t])]
        is_quantized = any(is_integer(source) for source in sources[:1])
        if is_quantized and len(weights) == len(op.inputs) and op.kind not in CONTRACTIONS:
            stored.update(dict.fromkeys((t.name for t in op.outputs), sources))
        only_looks_up = op.kind == "attention" and "products" not in op.attrs  # masks and angles
        multiplies = op.kind in CONTRACTIONS and not only_looks_up
        found.append(_keep_chosen(op, sources) if multiplies else [])
    return found


def _keep_chosen(op: Op, weights: list[Tensor]) -> list[Tensor]:
    macs = counted.macs if (counted := cost(op)) else 0
    matrices = (t for t in weights if len(t.shape or ()) == 3 and not is_integer(t))
    values = sum(t.elements or 0 for t in matrices)
    if op.kind != "matmul" or not 0 < macs < values:
        return weights
    return [replace(t, shape=((t.elements or 0) * macs // values,)) for t in weights]


def is_integer(tensor: Tensor) -> bool:
    """Whether a weight is quantised. Wider integers are indices and shapes."""
    return "int" in (tensor.dtype or "") and DTYPE_BITS[tensor.dtype or ""] <= 8


def distinct(weights: Iterable[Iterable[Tensor]]) -> list[Tensor]:
    return list({t.base or t.name: t for group in weights for t in group}.values())


def sum_bytes(tensors: Iterable[Tensor], precision: str | None = None) -> int:
    """Add up the sizes that are known, with no tensor stored wider than `precision`."""
    most = DTYPE_BITS.get(precision or "", 64)
    bits = (min(DTYPE_BITS.get(t.dtype or "", 0), most) * (t.elements or 0) for t in tensors)
    return sum(bits) // 8

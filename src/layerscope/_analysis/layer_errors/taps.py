"""Describes the tensors that can be read inside a model, and how they depend on each other."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from layerscope._records import CONTRACTIONS, Graph, Op
from layerscope._request import Array

MASK_VALUE = 1e9
"""Larger values are left out of errors. Attention masks add them, and they would hide the rest."""

Tensors = Mapping[str, Array]
"""The values of a model's taps by name."""


class Tap(NamedTuple):
    """A float tensor inside a model, and the operator of the layer `path` that made it.

    `parents` are the nearest taps that it was computed from. `weighted` marks a convolution or a
    matrix multiplication, and `quantized` a tensor that went through integers since its parents.
    """

    path: str
    op: str
    parents: tuple[str, ...]
    weighted: bool = False
    quantized: bool = False
    attributes: Mapping[str, object] = {}


Taps = Mapping[str, Tap]
"""A model's taps by name, in the order in which they are computed."""

Replay = Callable[[Tensors], Tensors]
"""Runs the reference model, and returns each tap as it was computed.

The layers that read a tap get the given value for it instead, if there is one.
"""


def list_taps(graph: Graph, attributes: Mapping[str, Mapping[str, object]]) -> Taps:
    """List the taps of an ONNX graph. `attributes` has an entry for each readable tensor.

    A tensor that is only quantised is read after it is dequantised. That is the edge of the fused
    int8 kernel, and it counts the rounding of a layer's result as that layer's error.
    """
    read_as_float = {tensor.name for tensor in graph.outputs}
    for op in graph.ops:
        if op.op.rpartition(".")[2] != "QuantizeLinear":
            read_as_float.update(tensor.name for tensor in op.inputs)
    taps: dict[str, Tap] = {}
    hidden: dict[str, Tap] = {}
    for op in graph.ops:
        for tensor in op.outputs:
            if tensor.role == "activation":
                is_float = tensor.dtype in ("float16", "float32", "float64")
                readable = is_float and tensor.name in attributes and tensor.name in read_as_float
                tap = _describe(op, attributes.get(tensor.name, {}), taps, hidden)
                (taps if readable else hidden)[tensor.name] = tap
    return taps


def _describe(op: Op, attributes: Mapping[str, object], taps: Taps, hidden: Taps) -> Tap:
    through = [hidden[tensor.name] for tensor in op.inputs if tensor.name in hidden]
    parents = [tensor.name for tensor in op.inputs if tensor.name in taps]
    parents += [name for tap in through for name in tap.parents]
    quantized = op.kind == "quantize" or any(tap.quantized for tap in through)
    quantized |= op.kind in CONTRACTIONS and any("int" in str(t.dtype) for t in op.inputs[:2])
    tap = Tap(op.path, op.op, (), op.kind in CONTRACTIONS, attributes=attributes)
    if op.kind == "quantize" and through:
        tap = through[0]
    return tap._replace(parents=tuple(dict.fromkeys(parents)), quantized=quantized)


def find_segment(taps: Taps, name: str, paired: Collection[str]) -> list[str]:
    """Return the taps from the last paired ones up to `name`, which is the last in the list."""
    found, pending = {name}, [name]
    while pending:
        new = [p for p in taps[pending.pop()].parents if p not in paired and p not in found]
        found.update(new)
        pending += new
    return [tap for tap in taps if tap in found] if len(found) > 1 else [name]


def find_sinks(taps: Taps) -> list[str]:
    """Return the taps from which no other is computed."""
    read = {parent for tap in taps.values() for parent in tap.parents}
    return [name for name in taps if name not in read]

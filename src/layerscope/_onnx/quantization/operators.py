"""Finds the nodes that can run in int8, in the main graph and in the branches of an `If`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.quantization.plan import Operator, Topology
from layerscope._request import Array

SELECTIONS = ("MaxPool", "Resize")
"""Links that only choose among their input's values, and so keep its scale."""
_LINKS = (*SELECTIONS, "Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool")


@dataclass(frozen=True)
class Match:
    """An operator with its nodes. `result` may come from a bias or ReLU after `node`."""

    operator: Operator
    node: ir.Node
    inputs: tuple[ir.Value, ...]
    result: ir.Value

    def weights(self) -> Array:
        """Return a layer's weights as (groups, outputs, inputs, kernel positions)."""
        array = e.constant(self.node.inputs[1])
        assert array is not None
        if self.operator.kind == "conv":
            groups = e.attribute(self.node, "group", 1)
            return array.reshape(groups, len(array) // groups, array.shape[1], -1)
        return (array if e.attribute(self.node, "transB") else array.T)[None, :, :, None]

    def bias(self) -> Array:
        adder = e.producer(self.result, "Add")
        found = [e.constant(value) for value in (adder.inputs if adder else self.node.inputs[2:3])]
        return next((array.reshape(-1) for array in found if array is not None), np.zeros(1, "f"))


def find_operators(model: ir.Model) -> list[Match]:
    """Return the operators of a prepared model, in running order."""
    nodes = (node for node in walk_branches(model.graph) if len(node.outputs) == 1)
    return [match for node in nodes if (match := _match_layer(node) or _match_link(node))]


def find_topology(matches: Sequence[Match]) -> Topology:
    nodes = {match.node for match in matches}
    results = (match.result for match in matches)
    outside = (v for v in results if v.is_graph_output() or not nodes.issuperset(v.consumers()))
    return Topology([m.operator for m in matches], frozenset(v.name or "" for v in outside))


def walk_branches(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the nodes, with those in branches. The bodies of loops are left out."""
    for node in graph:
        yield node
        for branch in branches_of(node):
            yield from walk_branches(branch)


def branches_of(node: ir.Node) -> list[ir.Graph]:
    return (
        [attribute.value for attribute in node.attributes.values()] if e.is_op(node, "If") else []
    )


def _match_layer(node: ir.Node) -> Match | None:
    weight, data, result = e.operand(node, 1), e.operand(node, 0), node.outputs[0]
    if data is None or weight is None or e.is_constant(data) or not e.is_constant(weight):
        return None
    assert weight.const_value is not None
    shape, size = weight.const_value.shape.numpy(), weight.const_value.size
    bias = e.operand(node, 2)
    if (
        e.dtype(weight) != ir.DataType.FLOAT
        or not size
        or not (bias is None or e.is_constant(bias))
    ):
        return None
    kind: Literal["conv", "matmul"] = "conv" if e.is_op(node, "Conv") else "matmul"
    is_matmul = e.is_op(node, "MatMul") or _is_plain_gemm(node) or _is_attention(node)
    if kind == "matmul" and not (is_matmul and len(shape) == 2):
        return None
    outputs = shape[0 if kind == "conv" or e.attribute(node, "transB") else 1]
    if kind == "conv":
        result = _after_relu(result)
    elif e.is_op(node, "MatMul"):
        result = _after_bias(result, outputs)
    inputs, output = (data.name or "",), result.name or ""
    operator = Operator(node.name or "", kind, inputs, output, fan_in=size // outputs)
    return Match(operator, node, (data,), result)


def _match_link(node: ir.Node) -> Match | None:
    if not e.is_op(node, *_LINKS) or e.attribute(node, "mode", "nearest") != "nearest":
        return None
    inputs = tuple(v for v in node.inputs[: 1 if node.op_type in SELECTIONS else None] if v)
    if any(map(e.is_constant, inputs)):
        return None
    result = node.outputs[0] if node.op_type in SELECTIONS else _after_relu(node.outputs[0])
    names = tuple(value.name or "" for value in inputs)
    return Match(Operator(node.name or "", "link", names, result.name or ""), node, inputs, result)


def _is_plain_gemm(node: ir.Node) -> bool:
    bias = e.constant(e.operand(node, 2))
    scaled = (e.attribute(node, "alpha", 1), e.attribute(node, "beta", 1)) != (1, 1)
    by_row = bias is not None and bias.ndim == 2 and len(bias) > 1
    return e.is_op(node, "Gemm") and not (scaled or by_row or e.attribute(node, "transA"))


def _is_attention(node: ir.Node) -> bool:
    """Match ONNX Runtime's fused Attention, in the forms that its QAttention has too."""
    plain = not any(node.inputs[4:]) and "qkv_hidden_sizes" not in node.attributes
    return (node.domain, node.op_type) == ("com.microsoft", "Attention") and plain


def _only_reader(value: ir.Value) -> ir.Node | None:
    reader = value.consumers()[0] if e.used_once(value) else None
    return reader if reader is not None and reader.graph is value.graph else None


def _after_relu(value: ir.Value) -> ir.Value:
    """Skip a ReLU or ReLU6. An int8 range that starts at zero does the same work."""
    reader = _only_reader(value)
    if reader is None:
        return value
    low, high = (e.scalar(e.operand(reader, index)) for index in (1, 2))
    is_relu6 = e.is_op(reader, "Clip") and low == 0 and (high or 0) > 0
    return reader.outputs[0] if is_relu6 or e.is_op(reader, "Relu") else value


def _after_bias(value: ir.Value, outputs: int) -> ir.Value:
    reader = _only_reader(value)
    if reader is None or not e.is_op(reader, "Add"):
        return value
    biases = (e.dims(other) for other in reader.inputs if other and e.is_constant(other))
    return reader.outputs[0] if (outputs,) in biases else value

"""Writes the int8 layers of a plan into a prepared model.

Static layers are in the QDQ form, with uint8 activations. Dynamic ones use MatMulInteger.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from layerscope._onnx import cleanup
from layerscope._onnx import editing as e
from layerscope._onnx.quantization import scales
from layerscope._onnx.quantization.calibration import CONV_AXIS, MATMUL_AXIS, Calibration
from layerscope._onnx.quantization.operators import (
    SELECTIONS,
    Match,
    find_operators,
    find_topology,
)
from layerscope._onnx.quantization.plan import Plan
from layerscope._onnx.quantization.scales import Grid
from layerscope._onnx.quantization.tables import quantize_tables
from layerscope._onnx.rewrites.activations import FINDERS
from layerscope._request import Array

_FLAT_BELOW = {"hardswish": -3.0, "gelu": -5.0, "silu": -10.0}
"""Activations that give zero for all inputs below a value, so the int8 range can end there."""
_MAX_BIAS = 2**30


def write_plan(model: ir.Model, plan: Plan, calibration: Calibration) -> None:
    """Quantise the plan's layers in place. Without a calibration, all must be dynamic."""
    writer = LayerWriter(model, plan, calibration)
    for match in writer.matches:
        replace_result(match, writer.write(match))
    quantize_tables(model, plan.float_tables)
    cleanup.prune(model)
    for graph in model.graph.subgraphs():  # pruning leaves the float weights in branches
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output()):
                del graph.initializers[name]
    NameFixPass()(model)


def replace_result(match: Match, nodes: Sequence[ir.Node]) -> None:
    """Insert `nodes`, and let the last one's output take the place and the name of the result."""
    old, new, graph = match.result, nodes[-1].outputs[0], match.node.graph
    assert graph is not None
    graph.insert_before(match.node, nodes)
    new.name, old.name = old.name, f"{old.name}_float"
    new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)


class LayerWriter:
    """Makes the nodes that replace each of `matches`, which are a plan's int8 operators."""

    def __init__(self, model: ir.Model, plan: Plan, calibration: Calibration) -> None:
        self._plan, self._calibration = plan, calibration
        found = find_operators(model)
        topology = find_topology(found)
        names = {op.name for op in topology.int8_operators(plan.layers)}
        self._unequalized = set() if plan.equalize_edges else topology.edges(plan.layers)
        self.matches = [m for m in found if m.operator.name in names or m.node.name in plan.layers]
        self._grids = self._fit_grids([m for m in self.matches if m.operator.kind != "matmul"])
        self._quantized: dict[tuple[object, str], ir.Value] = {}
        self._exact: set[ir.Value] = set()  # results that int8 operators can read as they are

    def _fit_grids(self, matches: Sequence[Match]) -> dict[str, Grid]:
        """Choose one grid for each tensor. A link can't undo an equalisation, so it gets none."""
        readers: dict[str, list[Array]] = defaultdict(list)
        plain = set(self._unequalized)
        for match in matches:
            if match.operator.kind == "conv":
                readers[match.operator.inputs[0]].append(match.weights())
            else:
                plain.update(match.operator.inputs, [match.operator.output])
        grids: dict[str, Grid] = {}
        for match in matches:
            if match.node.op_type in SELECTIONS and match.operator.inputs[0] in grids:
                grids[match.operator.output] = grids[match.operator.inputs[0]]
            for value in (*match.inputs, match.result):
                if (name := value.name or "") not in grids:
                    stats, bits = self._calibration[name, CONV_AXIS], self._plan.weight_bits
                    factors = None if name in plain else scales.equalize(stats, readers[name], bits)
                    grid = scales.fit_grid(stats, factors, _lowest_distinct_value(value))
                    grids[name] = _keep_ceiling(grid, value)
        return grids

    def write(self, match: Match, share: bool = True) -> list[ir.Node]:
        """Return new nodes from float inputs to a float result.

        With `share`, an input that an earlier operator has in uint8 is not converted again.
        """
        self._nodes: list[ir.Node] = []
        self._match = match
        if not share:
            self._quantized.clear()
        if match.operator.kind == "matmul":
            self._write_matmul(match)
            return self._nodes
        inputs = [self._read(value) for value in match.node.inputs[: len(match.inputs)] if value]
        if match.operator.kind == "conv":
            inputs += self._conv_weights(match)
        result = self._take_over(match.node.op_type, [*inputs, *match.node.inputs[len(inputs) :]])
        grid = self._grids[match.operator.output]
        stored = self._op("QuantizeLinear", result, *self._parameters(grid))
        self._quantized[match.node.graph, match.operator.output] = stored
        if grid.factors is not None:
            result = self._op("DequantizeLinear", stored, *self._parameters(grid))
            self._op("Mul", result, self._constant(grid.factors.reshape(self._channel_shape())))
        elif self._feeds_float_layer(match.result):
            # ONNX Runtime would quantise a layer that directly follows a DequantizeLinear.
            doubled = self._parameters(grid._replace(scale=2 * grid.scale))
            result = self._op("DequantizeLinear", stored, *doubled)
            self._op("Mul", result, self._constant(np.array(0.5, np.float32)))
        else:
            self._exact.add(self._op("DequantizeLinear", stored, *self._parameters(grid)))
        return self._nodes

    def _feeds_float_layer(self, value: ir.Value) -> bool:
        layers = (n for n in value.consumers() if e.is_op(n, "Conv", "ConvTranspose", "Gemm"))
        return any(node.name not in self._plan.layers for node in layers)

    def _channel_shape(self) -> tuple[int, ...]:
        rank = self._calibration[self._match.operator.output, CONV_AXIS].rank
        return (-1, *[1] * (rank - 2))

    def _read(self, value: ir.Value) -> ir.Value:
        """Return the input as an int8 operator reads it: divided by its factors, and rounded."""
        grid, key = self._grids[value.name or ""], (self._match.node.graph, value.name or "")
        if key in self._quantized and value in self._exact:
            return value
        if key not in self._quantized:
            if grid.factors is not None:
                inverse = 1 / grid.factors.reshape(self._channel_shape())
                value = self._op("Mul", value, self._constant(inverse))
            self._quantized[key] = self._op("QuantizeLinear", value, *self._parameters(grid))
        return self._op("DequantizeLinear", self._quantized[key], *self._parameters(grid))

    def _conv_weights(self, match: Match) -> list[ir.Value]:
        source, target = (self._grids[n] for n in (*match.operator.inputs, match.operator.output))
        mean = self._calibration[match.operator.inputs[0], CONV_AXIS].mean
        weights, bias = match.weights(), match.bias()
        if target.factors is not None:
            weights = weights / target.factors.reshape(len(weights), -1, 1, 1)
            bias = bias / target.factors
        # A channel with tiny weights needs a coarser scale, or its bias would overflow int32.
        least = np.abs(bias) / np.float32(source.scale * _MAX_BIAS)
        bits = self._plan.weight_bits
        rounded = scales.quantize_weights(weights, bias, bits, source.factors, mean, least)
        steps = rounded.scales * np.float32(source.scale)
        original = match.node.inputs[1]
        assert original is not None and original.const_value is not None
        values = rounded.values.reshape(original.const_value.shape.numpy())
        return [
            self._dequantize(self._weight(values), rounded.scales, axis=0),
            self._dequantize(self._constant(np.rint(rounded.bias / steps).astype("i4")), steps, 0),
        ]

    def _write_matmul(self, match: Match) -> None:
        data, bits = match.node.inputs[0], self._plan.weight_bits
        stats = self._calibration.get((match.operator.inputs[0], MATMUL_AXIS))
        factors = None
        if stats and self._plan.equalize_edges:
            factors = scales.equalize(stats, [match.weights()], bits)
        mean = stats.mean if stats else None
        rounded = scales.quantize_weights(match.weights(), match.bias(), bits, factors, mean)
        weight = self._weight(np.ascontiguousarray(rounded.values[0, :, :, 0].T))
        if factors is not None:
            data = self._op("Mul", data, self._constant(1 / factors))
        if match.node.op_type == "Attention":
            self._write_attention(data, weight, rounded)
            return
        if stats and self._plan.layers[match.operator.name] == "static":
            parameters = self._parameters(scales.fit_grid(stats, factors))
            data = self._op("QuantizeLinear", data, *parameters)
            data = self._op("DequantizeLinear", data, *parameters)
            result = self._take_over("MatMul", [data, self._dequantize(weight, rounded.scales, 1)])
        else:
            data, scale, zero = self._quantize_dynamically(data)
            zeros = self._constant(np.zeros(rounded.scales.shape, np.int8))
            result = self._take_over("MatMulInteger", [data, weight, zero, zeros])
            result = self._op("Cast", result, to=ir.DataType.FLOAT)
            result = self._op("Mul", result, self._op("Mul", scale, self._constant(rounded.scales)))
        if rounded.bias.any():
            self._op("Add", result, self._constant(rounded.bias))

    def _write_attention(
        self, data: ir.Value | None, weight: ir.Value, rounded: scales.QuantizedWeights
    ) -> None:
        data, scale, zero = self._quantize_dynamically(data)
        bias, steps = self._constant(rounded.bias), self._constant(rounded.scales)
        zeros = self._constant(np.zeros(rounded.scales.shape, np.int8))
        mask = e.operand(self._match.node, 3)
        self._take_over("QAttention", [data, weight, bias, scale, steps, mask, zero, zeros])

    def _quantize_dynamically(self, data: ir.Value | None) -> Sequence[ir.Value]:
        self._nodes.append(ir.node("DynamicQuantizeLinear", [data], num_outputs=3))
        return self._name(self._nodes[-1]).outputs

    def _take_over(self, op_type: str, inputs: Sequence[ir.Value | None]) -> ir.Value:
        """Add the node that succeeds the operator's own, with its name and module path."""
        old = self._match.node
        attributes = {} if e.is_op(old, "Gemm") else old.attributes
        node = self._name(ir.node(op_type, inputs, attributes, domain=old.domain))
        node.name, old.name = old.name, f"{old.name}_float"
        self._nodes.append(node)
        return node.outputs[0]

    def _op(self, op_type: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
        self._nodes.append(self._name(ir.node(op_type, inputs, attributes)))
        return self._nodes[-1].outputs[0]

    def _name(self, node: ir.Node) -> ir.Node:
        node.name = f"{self._match.operator.name}_{node.op_type}_{len(self._nodes)}"
        node.metadata_props.update(self._match.node.metadata_props)
        for index, output in enumerate(node.outputs):
            output.name = f"{node.name}_output_{index}"
        return node

    def _parameters(self, grid: Grid) -> tuple[ir.Value, ir.Value]:
        scale, zero_point = np.array(grid.scale, np.float32), np.array(grid.zero_point, np.uint8)
        return self._constant(scale), self._constant(zero_point)

    def _dequantize(self, values: ir.Value, steps: Array, axis: int) -> ir.Value:
        assert values.dtype is not None
        zeros = self._constant(np.zeros(steps.shape, values.dtype.numpy()))
        return self._op("DequantizeLinear", values, self._constant(steps), zeros, axis=axis)

    def _weight(self, values: Array) -> ir.Value:
        """Name the new weight after the old one, because that name tells its layer."""
        old = self._match.node.inputs[1]
        return self._constant(values, f"{old and old.name}_quantized")

    def _constant(self, array: Array, stem: str | None = None) -> ir.Value:
        graph = self._match.node.graph
        assert graph is not None
        name = stem or f"{self._match.operator.name}_constant"
        if name in graph.initializers:
            name = f"{name}_{len(graph.initializers)}"
        tensor = ir.tensor(array, name=name)
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        graph.register_initializer(value)
        return value


def _keep_ceiling(grid: Grid, value: ir.Value) -> Grid:
    """The top of the range does a ReLU6's clipping, so no channel's factor may raise it."""
    clip = e.producer(value, "Clip")
    ceiling = e.scalar(e.operand(clip, 2)) if clip is not None else None
    if grid.factors is None or not ceiling or ceiling < 0:
        return grid
    top = grid.scale * max(255 - grid.zero_point, 1)
    return grid._replace(factors=np.minimum(grid.factors, np.float32(ceiling / top)))


def _lowest_distinct_value(value: ir.Value) -> float:
    """Look for an activation, written as one node or as `x * gate(x)`, that is the only reader."""
    readers = {*value.consumers()}
    for last in readers if not value.is_graph_output() else ():
        gates = {v.producer() for v in last.inputs if v and v is not value and e.used_once(v)}
        for name, lowest in _FLAT_BELOW.items():
            if readers <= {last, *gates} and FINDERS[name](last) is value:
                return lowest
    return -np.inf

"""Stores the weights of matrix multiplications in blocks of 4 or 8 bits, for MatMulNBits.

The activations stay in float, so no calibration is needed. The model must be prepared first.
"""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.quantization.operators import Match, find_operators
from layerscope._request import Array

BLOCK_SIZE = 32
"""This many weights along the inputs of a layer share a scale and a zero point."""
_DOMAIN = "com.microsoft"
_INT8_ARITHMETIC = 4  # an accuracy_level: the kernel rounds each block of activations to 8 bits


def find_block_layers(model: ir.Model) -> dict[str, Match]:
    """Return the layers that can have such weights, by the names of their nodes."""
    return {
        match.operator.name: match
        for match in find_operators(model)
        if e.is_op(match.node, "MatMul", "Gemm") and match.operator.fan_in >= BLOCK_SIZE
    }


def quantize_blocks(model: ir.Model, bits: Mapping[str, int], keep_float: Collection[str]) -> int:
    """Quantise each layer to its `bits`, or else to 4. Return how many layers were changed."""
    layers = {n: match for n, match in find_block_layers(model).items() if n not in keep_float}
    shared: dict[tuple[ir.Value | None, bool, int], list[ir.Value]] = {}
    for name, match in layers.items():
        node, width = match.node, bits.get(name, 4)
        key = (node.inputs[1], bool(e.attribute(node, "transB")), width)
        if key not in shared:
            shared[key] = add_packed_weights(model, match, width)
        replacement = make_block_node(match, shared[key], width)
        replace_node(node, replacement)
    return len(layers)


def add_packed_weights(model: ir.Model, match: Match, bits: int) -> list[ir.Value]:
    """Add a layer's packed weights, scales and zero points to the main graph."""
    model.opset_imports.setdefault(_DOMAIN, 1)
    weight, values = match.node.inputs[1], []
    assert weight is not None
    arrays = _pack(match.weights()[0, :, :, 0].T, bits)
    for part, array in zip(("quantized", "scales", "zero_points"), arrays, strict=True):
        name = f"{weight.name}_int{bits}_{part}"
        while name in model.graph.initializers:
            name += "_"
        values.append(ir.val(name, const_value=ir.tensor(array, name=name)))
        model.graph.register_initializer(values[-1])
    return values


def make_block_node(match: Match, packed: list[ir.Value], bits: int) -> ir.Node:
    """Return a MatMulNBits that does the work of the layer's node. It is in no graph yet."""
    node = match.node
    outputs, inputs = match.weights().shape[1:3]
    bias = [None, node.inputs[2]] if e.operand(node, 2) else []
    attributes = {
        "K": inputs,
        "N": outputs,
        "bits": bits,
        "block_size": BLOCK_SIZE,
        "accuracy_level": _INT8_ARITHMETIC,
    }
    return ir.node("MatMulNBits", [node.inputs[0], *packed, *bias], attributes, domain=_DOMAIN)


def replace_node(old: ir.Node, new: ir.Node) -> None:
    """Put `new` in the place of `old`, with its name and module path."""
    assert old.graph is not None
    new.name = old.name
    new.metadata_props.update(old.metadata_props)
    ir.convenience.replace_nodes_and_values(old.graph, old, [old], [new], old.outputs, new.outputs)


def _pack(weights: Array, bits: int) -> tuple[Array, Array, Array]:
    """Quantise a matrix of (inputs, outputs) with ONNX Runtime's block quantiser."""
    from onnxruntime.quantization import matmul_nbits_quantizer as library

    config = library.DefaultWeightOnlyQuantConfig(BLOCK_SIZE, is_symmetric=False, bits=bits)
    quantizer = library.DefaultWeightOnlyQuantizer(config)
    packed, scales, zero_points = quantizer.qbits_block_quant(np.ascontiguousarray(weights))
    return packed, scales, zero_points

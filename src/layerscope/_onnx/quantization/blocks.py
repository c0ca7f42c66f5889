"""Stores the weights of matrix multiplications in blocks of 4 or 8 bits, for MatMulNBits.

The activations stay in float, so no calibration is needed. The model must be prepared first.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.quantization.operators import Match, find_operators
from layerscope._request import Array

BLOCK_SIZE = 32
"""This many weights along the inputs of a layer share a scale and a zero point."""
_DOMAIN = "com.microsoft"
_INT8_ARITHMETIC = 4  # an accuracy_level: the kernel rounds each block of activations to 8 bits

Rounded = Mapping[str, Path]
"""For some layers, a file with 4-bit weights that were rounded better than to the nearest value."""


def find_block_layers(model: ir.Model) -> dict[str, Match]:
    """Return the layers that can have such weights, by the names of their nodes."""
    return {
        match.operator.name: match
        for match in find_operators(model)
        if e.is_op(match.node, "MatMul", "Gemm") and match.operator.fan_in >= BLOCK_SIZE
    }


def group_by_weight(matches: Iterable[Match]) -> list[list[Match]]:
    """Group the layers that share a matrix, as the two branches of a merged decoder do."""
    groups: dict[object, list[Match]] = defaultdict(list)
    for match in matches:
        groups[match.node.inputs[1], bool(e.attribute(match.node, "transB"))].append(match)
    return list(groups.values())


def quantize_blocks(
    model: ir.Model, bits: Mapping[str, int], keep_float: Collection[str], rounded: Rounded
) -> int:
    """Quantise each layer to its `bits`, or else to 4. Return how many layers were changed."""
    layers = [match for name, match in find_block_layers(model).items() if name not in keep_float]
    for group in group_by_weight(layers):
        width = bits.get(group[0].operator.name, 4)
        packed = add_packed_weights(model, group[0], width, rounded)
        for match in group:
            _replace_node(match.node, make_block_node(match, packed, width))
    return len(layers)


def weight_matrix(match: Match) -> Array:
    """Return a layer's weights as (inputs, outputs)."""
    return np.ascontiguousarray(match.weights()[0, :, :, 0].T)


def add_packed_weights(
    model: ir.Model, match: Match, bits: int, rounded: Rounded
) -> list[ir.Value]:
    """Add a layer's packed weights, scales and zero points to the main graph."""
    model.opset_imports.setdefault(_DOMAIN, 1)
    weight, values = match.node.inputs[1], []
    assert weight is not None
    packed, scales, zero_points = pack_weights(weight_matrix(match), bits)
    if bits == 4 and match.operator.name in rounded:
        packed = np.load(rounded[match.operator.name])
    for part, array in {"quantized": packed, "scales": scales, "zero_points": zero_points}.items():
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


def _replace_node(old: ir.Node, new: ir.Node) -> None:
    """Put `new` in the place of `old`, with its name and module path."""
    assert old.graph is not None
    new.name = old.name
    new.metadata_props.update(old.metadata_props)
    ir.convenience.replace_nodes_and_values(old.graph, old, [old], [new], old.outputs, new.outputs)


def pack_weights(weights: Array, bits: int) -> tuple[Array, Array, Array]:
    """Quantise a matrix of (inputs, outputs) with ONNX Runtime's block quantiser."""
    from onnxruntime.quantization import matmul_nbits_quantizer as library

    config = library.DefaultWeightOnlyQuantConfig(BLOCK_SIZE, is_symmetric=False, bits=bits)
    quantizer = library.DefaultWeightOnlyQuantizer(config)
    packed, scales, zero_points = quantizer.qbits_block_quant(weights)
    return packed, scales, zero_points

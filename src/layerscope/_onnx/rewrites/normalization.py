"""Writes LayerNorm as one operator, where an exporter wrote it as many."""

from itertools import permutations
from math import isclose
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Editor
from layerscope._onnx.rewrites.activations import factorizations


class _Mean(NamedTuple):
    of: ir.Value | None
    axis: int


def fuse_layernorm(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Fuse (x - mean) / sqrt(variance + epsilon) * gain + offset along one axis.

    The variance may be written as E[(x - mean)^2] or as E[x^2] - mean^2.
    """
    for scaled, offset in e.operand_orders(node if e.is_op(node, "Add") else None):
        for centred, root, gain in _match_product(scaled):
            difference = e.producer(centred, "Sub")
            mean = _match_mean(difference.inputs[1]) if difference else None
            if not (difference and mean and mean.of and mean.of is difference.inputs[0]):
                continue
            epsilon = _match_deviation(root, centred, mean)
            kept = all(_keeps_axes(value, mean) for value in (difference.inputs[1], root))
            if epsilon is not None and kept and _is_vector(gain, mean) and _is_vector(offset, mean):
                return _write(editor, mean, [gain, offset], epsilon)
    return None


def _write(editor: Editor, mean: _Mean, weights: list[ir.Value], epsilon: float) -> ir.Value:
    """The operator normalises the last axis, so another one is swapped with it."""
    assert mean.of is not None
    x, order = mean.of, list(range(len(e.dims(mean.of) or ())))
    for index, weight in enumerate(weights):
        if (values := e.constant(weight)) is not None and values.ndim > 1:
            weights[index] = editor.weight(weight, values.ravel())
    if mean.axis != -1:
        order[mean.axis], order[-1] = order[-1], order[mean.axis]
        x = editor.op("Transpose", x, perm=order)
    result = editor.op("LayerNormalization", x, *weights, axis=-1, epsilon=epsilon)
    return result if mean.axis == -1 else editor.op("Transpose", result, perm=order)


def _match_product(value: ir.Value) -> list[tuple[ir.Value, ir.Value | None, ir.Value]]:
    """List the ways to read a value as a / b * c."""
    found: list[tuple[ir.Value, ir.Value | None, ir.Value]] = []
    for number, factors in factorizations(value, depth=2):
        for first, *others, gain in permutations(factors) if number == 1 and factors[1:] else ():
            if not others and (division := e.producer(first, "Div")):
                found.append((*e.operand_orders(division)[0], gain))
            elif len(others) == 1 and (inverse := e.producer(others[0], "Reciprocal")):
                found.append((first, inverse.inputs[0], gain))
    return found


def _match_deviation(value: ir.Value | None, centred: ir.Value, mean: _Mean) -> float | None:
    """Match sqrt(variance + epsilon), and return epsilon."""
    root = e.producer(value, "Sqrt")
    for variance, epsilon in e.operand_orders(root and e.producer(root.inputs[0], "Add")):
        if e.scalar(epsilon) is not None and _is_variance(variance, centred, mean):
            return e.scalar(epsilon)
    return None


def _is_variance(value: ir.Value | None, centred: ir.Value, mean: _Mean) -> bool:
    value = _before_reshapes(value)
    for inner, floor in e.operand_orders(_binary(value, "Max")):
        if e.scalar(floor) == 0:  # it only removes rounding errors
            value = inner
    if (difference := e.producer(value, "Sub")) is None:
        return _is_mean_square(value, centred, mean.axis)
    first, second = e.operand_orders(difference)[0]
    same_shape = e.dims(first) == e.dims(second)
    squared_mean = _match_mean(_match_square(second)) == mean
    return same_shape and squared_mean and _is_mean_square(first, mean.of, mean.axis)


def _binary(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = e.producer(value, op_type)
    return node if node and len(node.inputs) == 2 else None


def _is_mean_square(value: ir.Value | None, x: ir.Value | None, axis: int) -> bool:
    mean = _match_mean(value)
    return mean is not None and mean.axis == axis and _match_square(mean.of) is x


def _match_square(value: ir.Value | None) -> ir.Value | None:
    if (node := e.producer(value, "Pow", "Mul")) is None:
        return None
    base, other = node.inputs
    return base if (other is base if node.op_type == "Mul" else e.scalar(other) == 2) else None


def _before_reshapes(value: ir.Value | None) -> ir.Value | None:
    while (node := e.producer(value, "Reshape", "Unsqueeze")) is not None:
        value = node.inputs[0]
    return value


def _match_mean(value: ir.Value | None) -> _Mean | None:
    """Match a ReduceMean, or a ReduceSum over its length, along one axis counted from the end."""
    value = _before_reshapes(value)
    for number, factors in factorizations(value, depth=1) if value else ():
        node = e.producer(factors[0], "ReduceMean", "ReduceSum") if len(factors) == 1 else None
        axes = e.axes(node) if node else None
        if node is None or node.inputs[0] is None or axes is None or len(axes) != 1:
            continue
        sizes = e.dims(node.inputs[0]) or ()
        axis = axes[0] - len(sizes) if axes[0] >= 0 else axes[0]
        if not sizes and (axis != -1 or not e.attribute(node, "keepdims", 1)):
            continue
        length = 1 if node.op_type == "ReduceMean" else sizes[axis] if sizes else "?"
        if isinstance(length, int) and isclose(number * length, 1, rel_tol=1e-6):
            return _Mean(node.inputs[0], axis)
    return None


def _keeps_axes(statistic: ir.Value | None, mean: _Mean) -> bool:
    """Whether a statistic has the shape of x, with a size of 1 along the normalised axis."""
    if mean.of is None or statistic is None:
        return False
    sizes: list[int | str] = list(e.dims(mean.of) or ())
    if not sizes:  # `_match_mean` then insists on keepdims, which only a reshape could undo
        return not _has_reshape(statistic)
    sizes[mean.axis] = 1
    return e.dims(statistic) == tuple(sizes)


def _has_reshape(statistic: ir.Value | None) -> bool:
    if node := e.producer(statistic, "Sqrt", "Add", "Sub", "Max", "Mul", "Div", "Pow"):
        return any(map(_has_reshape, node.inputs))
    return _before_reshapes(statistic) is not statistic


def _is_vector(weight: ir.Value, mean: _Mean) -> bool:
    """Whether a weight has one value for each position along the normalised axis."""
    shape, sizes = e.dims(weight) or (), (mean.of and e.dims(mean.of)) or ("?",)
    if not -mean.axis <= len(shape) <= len(sizes) or (shape[1:] and not e.is_constant(weight)):
        return False
    others = np.delete(np.array(shape, object), mean.axis)
    return shape[mean.axis] != 1 and sizes[mean.axis] != 1 and all(size == 1 for size in others)

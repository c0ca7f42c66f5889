"""Works out small tensors, such as a Reshape's target, from operands whose values are known.

Each function takes the attributes, the result's shape and the operands, which are None where
they are left out. The caller gives the result its shape and dtype.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import numpy_helper

from layerscope._records import Shape
from layerscope._request import Array

Attrs = Mapping[str, Any]
Fold = Callable[..., object]


def _as_fold(function: Fold) -> Fold:
    return lambda attrs, shape, *operands: function(*operands)


def _as_chain(function: Fold) -> Fold:
    return lambda attrs, shape, *operands: functools.reduce(function, operands)


def _as_reduction(function: Fold) -> Fold:
    def fold(attrs: Attrs, shape: Shape, x: Array, axes: "Array | None" = None) -> object:
        chosen = tuple(attrs.get("axes", ()) if axes is None else axes)
        if not chosen and attrs.get("noop_with_empty_axes"):
            return x
        return function(x, axis=chosen or None)

    return fold


def _same_values(attrs: Attrs, shape: Shape, x: Array, *settings: object) -> object:
    return x


def _divide(a: Array, b: Array) -> object:
    """Integers are divided towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _slice(attrs: Attrs, shape: Shape, x: Array, *given: Any) -> object:
    given = given or (attrs["starts"], attrs["ends"], attrs.get("axes"))
    starts, ends, axes, steps, *_ = *given, None, None
    index = [slice(None)] * x.ndim
    for position, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = position if axes is None else axes[position]
        first = max(int(start), -x.shape[axis])  # ONNX clamps where Python would give nothing
        index[axis] = slice(first, int(end), 1 if steps is None else int(steps[position]))
    return x[tuple(index)]


def _constant_of_shape(attrs: Attrs, shape: Shape, size: Array) -> object:
    return np.full(shape, numpy_helper.to_array(attrs["value"]).item() if "value" in attrs else 0)


def _clip(
    attrs: Attrs, shape: Shape, x: Array, low: "Array | None" = None, high: "Array | None" = None
) -> object:
    for bound, limit in ((attrs.get("min", low), np.maximum), (attrs.get("max", high), np.minimum)):
        x = x if bound is None else limit(x, bound)
    return x


def _scatter(attrs: Attrs, shape: Shape, x: Array, indices: Array, updates: Array) -> object:
    if attrs.get("reduction", "none") != "none":
        return None
    result = x.copy()
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result


def _cumulative_sum(attrs: Attrs, shape: Shape, x: Array, axis: Array) -> object:
    return None if any(attrs.values()) else np.cumsum(x, axis.item())


# fmt: off
_PLAIN: Mapping[str, Fold] = {
    "Abs": np.abs, "Neg": np.negative, "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint,
    "Sqrt": np.sqrt, "Sign": np.sign, "Reciprocal": np.reciprocal, "Not": np.logical_not,
    "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Pow": np.power, "Equal": np.equal,
    "Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal, "And": np.logical_and, "Or": np.logical_or,
    "Xor": np.logical_xor, "Where": np.where, "Tile": np.tile, "Relu": lambda x: np.maximum(x, 0),
}
# fmt: on
FOLDS: Mapping[str, Fold] = {
    **{op: _as_fold(function) for op, function in _PLAIN.items()},
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), _same_values),
    **dict.fromkeys(("Cast", "CastLike"), _same_values),
    **dict.fromkeys(("Add", "Sum"), _as_chain(np.add)),
    "Min": _as_chain(np.minimum),
    "Max": _as_chain(np.maximum),
    "ReduceSum": _as_reduction(np.sum),
    "ReduceProd": _as_reduction(np.prod),
    "ReduceMin": _as_reduction(np.min),
    "ReduceMax": _as_reduction(np.max),
    "Slice": _slice,
    "ConstantOfShape": _constant_of_shape,
    "Clip": _clip,
    "ScatterND": _scatter,
    "CumSum": _cumulative_sum,
    "Concat": lambda attrs, shape, *parts: np.concatenate(parts, attrs.get("axis", 1)),
    "Gather": lambda attrs, shape, x, indices: np.take(x, indices, attrs.get("axis", 0)),
    "Expand": lambda attrs, shape, x, size: np.broadcast_to(x, shape),
    "Transpose": lambda attrs, shape, x: np.transpose(x, attrs.get("perm")),
    "Mod": lambda attrs, shape, a, b: np.fmod(a, b) if attrs.get("fmod") else np.mod(a, b),
    "Range": lambda attrs, shape, start, end, step: start + np.arange(shape[0]) * step,
}

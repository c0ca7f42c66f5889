"""Works out the values of small tensors, since a program computes its sizes with operators."""

from collections.abc import Callable, Mapping
from math import prod

import numpy as np

from layerscope._readers.paddle.nodes import (
    UNRESOLVED,
    Node,
    UnresolvedError,
    Value,
    values_in,
    words,
)
from layerscope._readers.paddle.shapes import slices
from layerscope._request import Array

SMALL = 4096
"""The most values that are followed in one tensor."""

MEASURES = ("shape", "shape64", "numel", "is_empty")
"""These read nothing of their operand but its shape."""


def _data(value: Value) -> Array:
    if value.data is None:
        raise UnresolvedError
    return value.data


def _x(node: Node) -> Array:
    return _data(node.args["x"])


def _all_data(node: Node) -> list[Array]:
    return [_data(value) for value in values_in(node.args["x"])]


def _as_fold(function: Callable[..., object]) -> Callable[[Node], object]:
    return lambda node: function(*map(_data, node.operands))


def _as_reduction(function: Callable[..., object]) -> Callable[[Node], object]:
    def reduce(node: Node) -> object:
        whole = node.get("reduce_all") or not node.shape()
        return function(_x(node), axis=None if whole else tuple(node.ints("axis")) or None)

    return reduce


def _fill(node: Node) -> object:
    """Fill a tensor with one number. Old files also hold it as text, which is exact."""
    given = node.get("value", 0)
    text = None if isinstance(given, Value) else node.get("str_value")
    return np.full(node.outputs[0].dims, float(text) if text else node.number("value", 0))


def _scale(node: Node) -> object:
    scale, bias = node.number("scale", 1), node.number("bias", 0)
    return _x(node) * scale + (bias if node.get("bias_after_scale", True) else bias * scale)


def _set_value(node: Node) -> object:
    result, cuts = _x(node).copy(), slices(node)
    values = [*node.operands[1:2]] if node.key == "set_value_with_tensor" else node.get("value")
    numbers = [_data(v) for v in values_in(values)] or [np.array(node.numbers("values"))]
    shape = result[cuts].shape
    result[cuts] = numbers[0].reshape(shape) if numbers[0].size == prod(shape) else numbers[0]
    return result


def _parts(node: Node) -> list[Array]:
    axis, whole = node.number("axis", 0), node.key in ("unstack", "unbind")
    sizes = [1 if whole else value.dims[axis] for value in node.outputs]
    return list(np.split(_x(node), np.cumsum(sizes)[:-1], axis))


# fmt: off
_NUMPY = {
    "elementwise_pow": "power", "not_equal": "not_equal", "less_than": "less",
    "greater_than": "greater", "remainder": "mod", "bitwise_not": "invert",
    **{name: name for name in words("""add subtract multiply divide floor_divide maximum minimum
        equal less_equal greater_equal logical_and logical_or logical_xor logical_not bitwise_and
        bitwise_or floor ceil abs sqrt""")},
}
_TABLE: Mapping[str, Callable[[Node], object]] = {
    **{name: _as_fold(getattr(np, function)) for name, function in _NUMPY.items()},
    **{name: _as_reduction(getattr(np, name)) for name in words("sum prod max min all any")},
    "shape shape64": lambda node: np.array(node.shape()),
    "numel": lambda node: prod(node.shape()),
    "is_empty": lambda node: 0 in node.shape(),
    "full full_like full_with_tensor full_batch_size_like": _fill,
    "full_int_array": lambda node: np.array(node.ints("value")),
    "assign_value": lambda node: np.array(node.numbers("values")),
    "arange range_v2": lambda node: np.arange(*map(node.number, ("start", "end", "step"))),
    "assign assign_out share_data memcpy memcpy_d2h cast reshape flatten squeeze unsqueeze": _x,
    "expand expand_as": lambda node: np.broadcast_to(_x(node), node.outputs[0].dims),
    "tile": lambda node: np.tile(_x(node), node.ints("repeat_times")),
    "transpose": lambda node: _x(node).transpose(node.ints("perm")),
    "flip": lambda node: np.flip(_x(node), tuple(node.ints("axis"))),
    "scale": _scale,
    "increment": lambda node: _x(node) + node.get("value", node.get("step", 1)),
    "pow": lambda node: _x(node) ** node.number("y", node.get("factor")),
    "round": lambda node: np.trunc(_x(node) + np.copysign(0.5, _x(node))),
    "clip": lambda node: np.clip(_x(node), node.number("min"), node.number("max")),
    "where": lambda node: np.where(*(_data(node.args[k]) for k in ("condition", "x", "y"))),
    "slice strided_slice": lambda node: _x(node)[slices(node)],
    "set_value set_value_with_tensor": _set_value,
    "gather index_select": lambda node: _x(node).take(node.ints("index"), node.number("axis", 0)),
    "concat": lambda node: np.concatenate(
        [np.atleast_1d(part) for part in _all_data(node)], node.number("axis", 0)),
    "stack": lambda node: np.stack(np.broadcast_arrays(*_all_data(node)), node.get("axis", 0)),
    "split split_with_num unstack unbind": _parts,
}
# fmt: on
_RULES = {name: rule for names, rule in _TABLE.items() for name in names.split()}


def fold(node: Node) -> bool:
    """Give the node's results their values, if they are few and can be known."""
    rule = _RULES.get(node.key)
    try:
        if rule is None or any(prod(value.dims) > SMALL for value in node.outputs[:1]):
            return False
        with np.errstate(all="ignore"):
            found = rule(node)
            results = found if isinstance(found, list) else [found]
            for value, data in zip(node.outputs, results, strict=False):
                value.data = np.asarray(data).astype(value.dtype or "float64").reshape(value.dims)
    except UNRESOLVED:
        return False
    return True

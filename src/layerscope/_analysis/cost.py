"""The one cost table: from an operator's kind and shapes to its MACs, FLOPs and bytes.

MACs are the multiply-accumulates of contractions. FLOPs are twice that, plus one for every
other elementary operation (an add, a comparison, an exp). Each formula's docstring names the
`Op.attrs` that it reads. Any operator may also carry:

    products  further matrix products, as (results, contracted length) pairs
    bias      whether a bias is added to each result
    fused     the name of an activation applied to each result
    has_body  it is a branch or a loop, whose work is that of the operators inside it
    order     it is a transposition, whose result has these axes of its input
    across_rows  it is a softmax along another axis than the last
    observed  its results' shapes could not be inferred, and come from a run or from the file
"""

from collections.abc import Callable, Mapping, Sequence
from math import log2, prod
from numbers import Integral
from typing import NamedTuple

from layerscope._base.errors import LayerscopeError, describe
from layerscope._records import DTYPE_BITS, Kind, Op, Shape, Tensor

CostRule = Callable[[Sequence[Shape], Sequence[Shape]], int | Mapping[str, int]]

# fmt: off
ACTIVATION_FLOPS: Mapping[str, int] = {
    "relu": 1, "threshold": 1, "tanh": 1, "erf": 1, "relu6": 2, "clip": 2, "leaky_relu": 2,
    "prelu": 2, "shrink": 2, "sigmoid": 3, "softplus": 3, "softsign": 3, "elu": 4, "silu": 4,
    "hardsigmoid": 4, "log_sigmoid": 4, "glu": 4, "celu": 5, "selu": 5, "gelu": 5, "mish": 5,
    "hardswish": 5,
}
# fmt: on
NORMALIZATION_FLOPS: Mapping[str, int] = {"stored": 2, "rms": 4, "computed": 7}
SOFTMAX_FLOPS = 5


class Cost(NamedTuple):
    macs: int
    flops: int


class _UnknownShapeError(Exception):
    pass


def _elements(tensors: Sequence[Tensor]) -> int:
    if not tensors or tensors[0].shape is None:
        raise _UnknownShapeError
    return prod(tensors[0].shape)


def _convolution(op: Op) -> Cost:
    """kernel, in_channels, out_channels, groups, transposed. Shown only: stride, dilation."""
    attrs = op.attrs
    if attrs.get("transposed"):
        values, channels = _elements(op.inputs), attrs["out_channels"]
    else:
        values, channels = _elements(op.outputs), attrs["in_channels"]
    return Cost(values * prod(attrs["kernel"]) * (channels // attrs.get("groups", 1)), 0)


def _matmul(op: Op) -> Cost:
    """depth: the contracted length of each result. Leave it out where `products` says it all."""
    if "depth" not in op.attrs and "products" in op.attrs:
        return Cost(0, 0)
    return Cost(_elements(op.outputs) * op.attrs["depth"], 0)


def _attention(op: Op) -> Cost:
    """batch, heads (of the query), queries, keys, key_width, value_width. Dense, even if masked."""
    attrs = op.attrs
    scores = attrs["batch"] * attrs["heads"] * attrs["queries"] * attrs["keys"]
    return Cost(scores * (attrs["key_width"] + attrs["value_width"]), scores * (1 + SOFTMAX_FLOPS))


def _recurrent(op: Op) -> Cost:
    """steps (over the whole batch); matrices: the shape of every matrix that a step meets.

    Each row of a matrix is also charged a bias and its share of the gates: 3 FLOPs.
    """
    steps, matrices = op.attrs["steps"], op.attrs["matrices"]
    rows = sum(prod(matrix[:-1]) for matrix in matrices)
    return Cost(steps * sum(map(prod, matrices)), 3 * steps * rows)


def _normalization(op: Op) -> Cost:
    """statistics: "stored" (BatchNorm in inference), "rms" or "computed" (all others)."""
    return Cost(0, _elements(op.outputs) * NORMALIZATION_FLOPS[op.attrs["statistics"]])


def _activation(op: Op) -> Cost:
    """function: a key of ACTIVATION_FLOPS."""
    return Cost(0, _elements(op.outputs) * ACTIVATION_FLOPS[op.attrs["function"]])


def _pooling(op: Op) -> Cost:
    """kernel, absent for global and adaptive pools. Shown only: stride, mode ("max", "average")."""
    if "kernel" in op.attrs:
        return Cost(0, _elements(op.outputs) * prod(op.attrs["kernel"]))
    return Cost(0, _elements(op.inputs))


def _elementwise(op: Op) -> Cost:
    """steps: elementary operations for each result, 1 if absent.

    values: how many results are computed, where that is not all of them (a scatter that adds).
    """
    values = op.attrs["values"] if "values" in op.attrs else _elements(op.outputs)
    return Cost(0, values * op.attrs.get("steps", 1))


def _reduction(op: Op) -> Cost:
    """steps: elementary operations for each input value, 1 if absent. Scans and sorts are here."""
    return Cost(0, _elements(op.inputs) * op.attrs.get("steps", 1))


def _resize(op: Op) -> Cost:
    """taps: input values blended into each result (1 nearest, 4 bilinear, 16 bicubic)."""
    return Cost(0, _elements(op.outputs) * 2 * (op.attrs.get("taps", 1) - 1))


def _fourier(op: Op) -> Cost:
    """length, transforms: by the usual 5 N log2 N for each."""
    length = max(op.attrs["length"], 1)
    return Cost(0, round(5 * op.attrs["transforms"] * length * log2(length)))


def _free(op: Op) -> Cost:
    return Cost(0, 0)


_FORMULAS: Mapping[Kind, Callable[[Op], Cost]] = {
    "convolution": _convolution,
    "matmul": _matmul,
    "attention": _attention,
    "recurrent": _recurrent,
    "normalization": _normalization,
    "activation": _activation,
    "softmax": lambda op: Cost(0, _elements(op.outputs) * SOFTMAX_FLOPS),
    "pooling": _pooling,
    "elementwise": _elementwise,
    "reduction": _reduction,
    "resize": _resize,
    "fourier": _fourier,
    "quantize": lambda op: Cost(0, _elements(op.outputs) * 2),
    "gather": _free,
    "copy": _free,
    "view": _free,
}

_rules: dict[str, CostRule] = {}


def register_cost(op: str, rule: CostRule) -> None:
    """Count the operator `op`, named as in `Report.uncounted`, by a rule of your own.

    `rule(input_shapes, output_shapes)` returns the MACs, or `{"macs": ..., "flops": ...}`.
    FLOPs are twice the MACs unless given. The rule holds for the rest of the process.
    """
    if not callable(rule):
        raise LayerscopeError(
            f"The cost rule for {op} must be a function of (input_shapes, output_shapes)."
        )
    _rules[_rule_key(op)] = rule


def _rule_key(op: str) -> str:
    return op.replace("::", ".").removesuffix(".default")


def cost(op: Op) -> Cost | None:
    """The cost of all of an operator's repeats; None for an unknown operator or shape."""
    try:
        if _rules and (rule := _rules.get(_rule_key(op.op))):
            macs, flops = _by_rule(op, rule)
        elif formula := _FORMULAS.get(op.kind):
            macs, flops = _by_formula(op, formula)
        else:
            return None
    except _UnknownShapeError:
        return None
    return Cost(macs * op.repeat, flops * op.repeat)


def _by_formula(op: Op, formula: Callable[[Op], Cost]) -> Cost:
    macs, other = formula(op)
    attrs = op.attrs
    if "products" in attrs:
        macs += sum(results * depth for results, depth in attrs["products"])
    if attrs.get("bias"):
        other += _elements(op.outputs)
    if "fused" in attrs:
        other += _elements(op.outputs) * ACTIVATION_FLOPS[attrs["fused"]]
    return Cost(macs, 2 * macs + other)


def _by_rule(op: Op, rule: CostRule) -> Cost:
    shapes = [tensor.shape for tensor in op.inputs + op.outputs if tensor.shape is not None]
    if len(shapes) < len(op.inputs) + len(op.outputs):
        raise _UnknownShapeError
    try:
        answer = rule(shapes[: len(op.inputs)], shapes[len(op.inputs) :])
    except Exception as error:
        raise LayerscopeError(
            f"The cost rule for {op.op} raised {describe(error)}. "
            "It is called as rule(input_shapes, output_shapes)."
        ) from error
    figures = dict(answer) if isinstance(answer, Mapping) else {"macs": answer}
    whole = all(isinstance(figure, Integral) and int(figure) >= 0 for figure in figures.values())
    if not whole or figures.keys() - {"macs", "flops"}:
        raise LayerscopeError(
            f"The cost rule for {op.op} returned {answer!r}. Return the MACs as a whole number, "
            "or a dict of 'macs' and 'flops'."
        )
    macs = int(figures.get("macs", 0))
    return Cost(macs, int(figures.get("flops", 2 * macs)))


def traffic(op: Op) -> tuple[int | None, int | None]:
    """Bytes read and written if each operand moves once, as though there were no cache."""
    if op.kind == "view":
        return 0, 0
    written = total_bytes(op.outputs)
    read = total_bytes(op.outputs + op.inputs[1:] if op.kind == "gather" else op.inputs)
    return (
        None if read is None else read * op.repeat,
        None if written is None else written * op.repeat,
    )


def total_bytes(tensors: Sequence[Tensor]) -> int | None:
    total = 0
    for tensor in tensors:
        shape, bits = tensor.shape, DTYPE_BITS.get(tensor.dtype or "")  # nbytes, without its calls
        if shape is None or bits is None:
            return None
        total += tensor.stored_bytes or (prod(shape) * bits + 7) // 8
    return total

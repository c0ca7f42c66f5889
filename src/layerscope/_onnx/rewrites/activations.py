"""Finds activation functions however an exporter spelled them, and writes them another way."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from math import pi, sqrt

import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Editor, Rule

Gate = Callable[[ir.Value, ir.Value], bool]
"""Whether its first argument is a certain function of its second."""


def factorizations(value: ir.Value, depth: int = 3) -> Iterator[tuple[float, list[ir.Value]]]:
    """Each way to read a value as a number times factors."""
    if (number := e.scalar(value)) is not None:
        yield number, []
        return
    yield 1.0, [value]
    node = e.producer(value, "Mul", "Div") if depth else None
    if node is None:
        return
    left, right = e.operand_orders(node)[0]
    for a, first in factorizations(left, depth - 1):
        for b, second in factorizations(right, depth - 1):
            if node.op_type == "Mul":
                yield a * b, first + second
            elif b and not second:
                yield a / b, first


def _match_gate(node: ir.Node, scale: float, gate: Gate) -> ir.Value | None:
    """x, where the node gives `scale * x * gate(x)`."""
    for number, factors in factorizations(node.outputs[0]):
        if len(factors) == 2 and e.is_close(number, scale):
            for x, other in (factors, factors[::-1]):
                if gate(other, x):
                    return x
    return None


def _argument(value: ir.Value | None, op_type: str) -> ir.Value | None:
    node = e.producer(value, op_type)
    return None if node is None else node.inputs[0]


def _without_addend(value: ir.Value | None, number: float) -> ir.Value | None:
    """y, where the value is y + number."""
    pairs = e.operand_orders(e.producer(value, "Add"))
    return next((rest for rest, term in pairs if e.equals(term, number)), None)


def _is_multiple(value: ir.Value | None, scale: float, *factors: ir.Value) -> bool:
    readings = factorizations(value) if value is not None else ()
    return any(e.is_close(number, scale) and found == list(factors) for number, found in readings)


def _is_softplus(value: ir.Value | None, x: ir.Value) -> bool:
    if (where := e.producer(value, "Where")) is not None:  # torch: x itself beyond a threshold
        test = e.producer(where.inputs[0], "Greater")
        if test is None or test.inputs[0] is not x or where.inputs[1] is not x:
            return False
        return (e.scalar(test.inputs[1]) or 0) >= 10 and _is_softplus(where.inputs[2], x)
    spelled_out = _argument(_without_addend(_argument(value, "Log"), 1), "Exp")
    return x in (_argument(value, "Softplus"), spelled_out)


def _is_hard_sigmoid(value: ir.Value, x: ir.Value) -> bool:
    node = e.producer(value, "HardSigmoid")
    if node is None or node.inputs[0] is not x:
        return False
    return (
        e.is_close(e.attribute(node, "alpha", 0.2), 1 / 6) and e.attribute(node, "beta", 0.5) == 0.5
    )


def _relu6_input(value: ir.Value) -> ir.Value | None:
    if (node := e.producer(value, "Clip")) is None:
        return None
    low = e.attribute(node, "min", e.scalar(e.operand(node, 1)))
    high = e.attribute(node, "max", e.scalar(e.operand(node, 2)))
    return node.inputs[0] if (low, high) == (0, 6) else None


def _is_erf_gate(value: ir.Value, x: ir.Value) -> bool:
    return _is_multiple(_argument(_without_addend(value, 1), "Erf"), sqrt(0.5), x)


def _is_tanh_gate(value: ir.Value, x: ir.Value) -> bool:
    """1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))"""
    inner = _argument(_without_addend(value, 1), "Tanh")
    for number, factors in factorizations(inner) if inner is not None else ():
        if len(factors) == 1 and e.is_close(number, sqrt(2 / pi)):
            terms = e.operand_orders(e.producer(factors[0], "Add"))
            return any(first is x and _is_cubic_term(second, x) for first, second in terms)
    return False


def _is_cubic_term(value: ir.Value, x: ir.Value) -> bool:
    powers = [
        user for user in x.consumers() if e.is_op(user, "Pow") and e.equals(user.inputs[1], 3)
    ]
    cubes = [[x, x, x], *([power.outputs[0]] for power in powers)]
    return any(_is_multiple(value, 0.044715, *cube) for cube in cubes)


def _match_op(op_type: str, node: ir.Node) -> ir.Value | None:
    return _argument(node.outputs[0], op_type)


def _mish(node: ir.Node) -> ir.Value | None:
    gated = _match_gate(node, 1, lambda gate, x: _is_softplus(_argument(gate, "Tanh"), x))
    return gated or _match_op("Mish", node)


def _silu(node: ir.Node) -> ir.Value | None:
    if e.is_op(node, "Swish"):
        return node.inputs[0] if e.attribute(node, "alpha", 1) == 1 else None
    return _match_gate(node, 1, lambda gate, x: _argument(gate, "Sigmoid") is x)


def _clipped_hardswish(node: ir.Node) -> ir.Value | None:
    return _match_gate(node, 1 / 6, lambda gate, x: _without_addend(_relu6_input(gate), 3) is x)


def _hardswish(node: ir.Node) -> ir.Value | None:
    spelled_out = _match_gate(node, 1, _is_hard_sigmoid) or _clipped_hardswish(node)
    return spelled_out or _match_op("HardSwish", node)


def _gelu(node: ir.Node) -> ir.Value | None:
    spelled_out = _match_gate(node, 0.5, _is_erf_gate) or _match_gate(node, 0.5, _is_tanh_gate)
    return spelled_out or _match_op("Gelu", node)


FINDERS: Mapping[str, Callable[[ir.Node], ir.Value | None]] = {
    "mish": _mish,
    "silu": _silu,
    "gelu": _gelu,
    "hardswish": _hardswish,
    "leakyrelu": partial(_match_op, "LeakyRelu"),
    "prelu": partial(_match_op, "PRelu"),
    "elu": partial(_match_op, "Elu"),
    "relu6": lambda node: _relu6_input(node.outputs[0]),
}
"""Each gives the input of its function, where a node gives that function's result."""


def _write_relu6(editor: Editor, x: ir.Value) -> ir.Value:
    if editor.opset < 11:
        return editor.op("Clip", x, min=0.0, max=6.0)
    return editor.op("Clip", x, editor.number(0, x), editor.number(6, x))


def _write_hardswish(editor: Editor, x: ir.Value) -> ir.Value:
    if editor.opset >= 14:
        return editor.op("HardSwish", x)
    return editor.op("Mul", x, editor.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))


WRITERS: Mapping[str, Callable[[Editor, ir.Value], ir.Value]] = {
    "relu": lambda editor, x: editor.op("Relu", x),
    "relu6": _write_relu6,
    "leakyrelu": lambda editor, x: editor.op("LeakyRelu", x, alpha=0.1),
    "hardswish": _write_hardswish,
    "silu": lambda editor, x: editor.op("Mul", x, editor.op("Sigmoid", x)),
}


def replacement(old: str, new: str) -> Rule:
    """A rule that replaces one activation with another. The model then needs retraining."""

    def rule(editor: Editor, node: ir.Node) -> ir.Value | None:
        x = FINDERS[old](node)
        return None if x is None else WRITERS[new](editor, x)

    return rule


def mish_sigmoid(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Compute Mish as x u / (2 - u), where u = p (2 - p) and p = sigmoid(x)."""
    if (x := _mish(node)) is None:
        return None
    two, p = editor.number(2, x), editor.op("Sigmoid", x)
    u = editor.op("Mul", p, editor.op("Sub", two, p))
    return editor.op("Mul", x, editor.op("Div", u, editor.op("Sub", two, u)))


def fuse_hardswish(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Fuse x * clip(x + 3, 0, 6) / 6, which older exporters write."""
    x = _clipped_hardswish(node)
    return None if x is None else _write_hardswish(editor, x)


def fuse_gelu(editor: Editor, node: ir.Node) -> ir.Value | None:
    for approximate, gate in (("none", _is_erf_gate), ("tanh", _is_tanh_gate)):
        if (x := _match_gate(node, 0.5, gate)) is not None:
            return editor.op("Gelu", x, approximate=approximate)
    return None

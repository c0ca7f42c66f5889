"""Facts about a graph that a comparison of outputs may not show."""

import hashlib
from collections import Counter

import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.storage import all_nodes

EPSILON = 1.1e-3
"""A constant nearer to zero than this, added to a value or bounding it, guards against a zero."""
SMALLEST_BIAS = 1e-7

_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization", "GroupNormalization")


def count_nodes(model: ir.Model) -> int:
    return sum(1 for _ in all_nodes(model))


def foreign_operators(model: ir.Model) -> set[str]:
    """The operators that are neither standard ONNX nor defined in the file."""
    return {
        f"{node.domain}.{node.op_type}"
        for node in all_nodes(model)
        if node.domain not in ("", "ai.onnx") and node.op_identifier() not in model.functions
    }


def random_draws(model: ir.Model) -> Counter[tuple[str, float | None]]:
    nodes = filter(e.is_random, model.graph.all_nodes())
    return Counter((node.op_type, e.attribute(node, "seed")) for node in nodes)


def epsilons(model: ir.Model) -> Counter[str]:
    """Count the uses of each epsilon in a tidied model, except BatchNorm's, which folds away."""
    found: list[float | None] = []
    for node in model.graph.all_nodes():
        if node.op_type.endswith((*_NORMALIZATIONS, "InstanceNormalization")):
            found.append(e.attribute(node, "epsilon", 1e-5))
        elif e.is_op(node, "Add", "Sub", "Sum", "Max", "Min", "Clip"):
            guards = [value for value in node.inputs if is_epsilon(node, value)]
            found += [e.attribute(node, "min"), *map(_lone_number, guards)]
    return Counter(f"{abs(number):.3g}" for number in found if number and abs(number) < EPSILON)


def is_epsilon(node: ir.Node, operand: ir.Value | None) -> bool:
    """Whether an operand is a small number that guards against a zero.

    It is a learnt bias instead if it shifts the input of a convolution and is not tiny.
    """
    size = abs(_lone_number(operand) or 0)
    if not 0 < size < EPSILON or e.is_op(node, "Mul", "Div"):
        return False
    feeds_conv = any(e.is_op(consumer, "Conv") for consumer in node.outputs[0].consumers())
    return not (e.is_op(node, "Add", "Sub") and feeds_conv and size > SMALLEST_BIAS)


def _lone_number(value: ir.Value | None) -> float | None:
    tensor = value.const_value if value is not None else None
    is_number = tensor is not None and tensor.size == 1 and tensor.dtype.is_floating_point()
    return float(tensor.numpy().item()) if tensor is not None and is_number else None


def fingerprint(model: ir.Model) -> str:
    """A hash that is equal for graphs that differ only in the names and order of their nodes."""
    digests: dict[ir.Value | None, str] = {None: ""}
    for value in model.graph.initializers.values():
        digests[value] = _digest(_content(value.const_value), value.is_graph_input())
    for value in model.graph.inputs:
        digests.setdefault(value, _digest(value.name))
    for node in model.graph:
        attributes = sorted((name, _content(a.value)) for name, a in node.attributes.items())
        own = _digest(node.op_identifier(), attributes, [digests.get(v) for v in node.inputs])
        digests |= {value: _digest(own, index) for index, value in enumerate(node.outputs)}
    results = [digests.get(value) for value in model.graph.outputs]
    return _digest(results, count_nodes(model), model.opset_imports.get(""), len(model.functions))


def _content(value: object) -> str:
    if isinstance(value, ir.Graph):
        return _digest(ir.serde.serialize_graph(value).SerializeToString())
    if isinstance(value, ir.TensorProtocol):
        data = repr(value.numpy().tolist()).encode() if value.dtype.is_string() else value.tobytes()
        return _digest(value.dtype, value.shape, hashlib.sha256(data).digest())
    return repr(value)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()

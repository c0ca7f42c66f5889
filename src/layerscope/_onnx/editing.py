"""Functions that match patterns in a graph, and an editor that rewrites the main graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import isclose
from typing import Any

import numpy as np
import onnx_ir as ir

from layerscope._request import Array

Dims = tuple[int | str, ...]
"""Sizes, with a symbol for each free one."""

TO_THE_END = 2**31 - 1
"""A Slice that ends here or later takes the rest of an axis of any size."""

# fmt: off
ELEMENTWISE = (
    "Abs", "Add", "Clip", "Div", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish",
    "LeakyRelu", "Log", "Max", "Min", "Mish", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Selu",
    "Sigmoid", "Softplus", "Sqrt", "Sub", "Sum", "Tanh",
)
# fmt: on

# Nodes that draw numbers. A Dropout does so only when its third input says that it is training.
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomUniform")


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain in ("", "ai.onnx") and node.op_type in op_types


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The standard operator of one of these types whose first output is `value`, if any."""
    node = value.producer() if value is not None else None
    return (
        node if node is not None and is_op(node, *op_types) and node.outputs[0] is value else None
    )


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand_orders(node: ir.Node | None) -> list[tuple[ir.Value, ir.Value]]:
    """The two operands of a commutative node in both orders. Empty if there is no node."""
    if node is None:
        return []
    first, second = node.inputs
    assert first is not None and second is not None
    return [(first, second), (second, first)]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    value = node.attributes[name].value if name in node.attributes else default
    return list(value) if isinstance(value, tuple) else value


def is_constant(value: ir.Value | None) -> bool:
    """Whether a value is fixed. An initializer that is also an input can be overridden."""
    return value is not None and value.const_value is not None and not value.is_graph_input()


def constant(value: ir.Value | None) -> Array | None:
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant of one element, unless its axes could add axes to a result."""
    tensor = value.const_value if value is not None and is_constant(value) else None
    if value is None or tensor is None or tensor.size != 1 or tensor.dtype.is_string():
        return None
    for consumer in value.consumers() if len(tensor.shape) > 1 else ():
        others = [other for other in consumer.inputs if other is not None and other is not value]
        if all(len(dims(other) or ()) < len(tensor.shape) for other in others):
            return None
    return float(tensor.numpy().real.item())


def axes(node: ir.Node) -> list[int] | None:
    """The axes of a reduction, Squeeze or Unsqueeze: an attribute, or an input in newer opsets."""
    given = constant(operand(node, 1))
    found: list[int] | None = attribute(node, "axes") if given is None else given.ravel().tolist()
    return found


def equals(value: ir.Value | None, number: float) -> bool:
    found = scalar(value)
    return found is not None and is_close(found, number)


def is_close(found: float, number: float) -> bool:
    """Compare loosely enough for a constant that was rounded to float16."""
    return isclose(found, number, rel_tol=1e-3)


def dims(value: ir.Value) -> Dims | None:
    """The dimensions that `folding` inferred. Those that a file declares may be out of date."""
    if value.const_value is not None and is_constant(value):
        return tuple(value.const_value.shape.numpy())
    found: Dims | None = value.meta.get("dims")
    return found


def dtype(value: ir.Value) -> ir.DataType | None:
    if value.const_value is not None:
        return value.const_value.dtype
    return value.meta.get("dtype") or value.dtype


def used_once(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def is_random(node: ir.Node) -> bool:
    if is_op(node, "Dropout"):
        return operand(node, 2) is not None and scalar(operand(node, 2)) != 0
    return is_op(node, node.op_type) and node.op_type.removesuffix("Like") in _RANDOM


class Editor:
    """Adds nodes before the one that is being rewritten, and names them after it."""

    def __init__(self, model: ir.Model) -> None:
        self.graph = model.graph
        self.opset = model.opset_imports.get("", 0)
        self._names = {value.name for g in model.graphs() for value in _values(g)}
        self._names |= {node.name for node in model.graph.all_nodes()}
        self._anchor: ir.Node

    def rewrite(self, rule: Rule) -> int:
        """Replace the output of each node for which `rule` gives a value. Return how many."""
        count = 0
        for node in list(self.graph):
            if node.graph is not None:
                self._anchor = node
                if (value := rule(self, node)) is not None:
                    self.replace(node.outputs[0], value)
                    count += 1
        return count

    def op(
        self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any
    ) -> ir.Value:
        anchor = self._anchor
        stem = anchor.name or anchor.outputs[0].name
        name = self._unique(f"{stem}_{op_type}")
        node = ir.node(op_type, inputs, attributes, domain=domain, name=name)
        if domain:
            self.graph.opset_imports.setdefault(domain, 1)
        node.metadata_props.update(anchor.metadata_props)  # module paths are kept there
        for output in node.outputs:
            output.name = self._unique(f"{name}_output")
        result = node.outputs[0]
        result.meta["dtype"] = dtype(inputs[0]) if inputs[0] is not None else None
        self.graph.insert_before(anchor, node)
        return result

    def along(self, op_type: str, data: ir.Value, axes: Sequence[int]) -> ir.Value:
        """Add a Squeeze, Unsqueeze, ReduceMax or ReduceMin, as the model's opset writes it."""
        if self.opset < (18 if op_type.startswith("Reduce") else 13):
            return self.op(op_type, data, axes=list(axes))
        return self.op(op_type, data, self.constant(np.array(axes, np.int64)))

    def like(self, node: ir.Node, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Add a copy of `node` that takes over its name, with other inputs and attributes."""
        result = self.op(node.op_type, *inputs, **{**node.attributes, **attributes})
        successor = result.producer()
        assert successor is not None
        successor.name, node.name = node.name, successor.name
        successor.metadata_props.clear()
        successor.metadata_props.update(node.metadata_props)
        return result

    def constant(self, array: Array, name: str | None = None) -> ir.Value:
        name = self._unique(name or f"{self._anchor.outputs[0].name}_constant")
        tensor = ir.tensor(np.asarray(array), name=name)
        value = ir.Value(
            name=name,
            shape=ir.Shape(np.shape(array)),
            type=ir.TensorType(tensor.dtype),
            const_value=tensor,
        )
        self.graph.register_initializer(value)
        return value

    def number(self, number: float, like: ir.Value) -> ir.Value:
        return self.constant(np.array(number, (dtype(like) or ir.DataType.FLOAT).numpy()))

    def weight(self, old: ir.Value, array: Array) -> ir.Value:
        """Change a weight. Unless it is shared, it keeps its name, which tells its layer."""
        assert old.const_value is not None
        array = array.astype(old.const_value.dtype.numpy())
        if not used_once(old):
            return self.constant(array, old.name)
        old.const_value = ir.tensor(array, name=old.name)
        old.shape = ir.Shape(array.shape)
        return old

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Make the consumers of `old` read `new`, and remove the nodes that only fed `old`."""
        if old.is_graph_output():
            if new.producer() is None or new.is_graph_output():
                new = self.op("Identity", new)
            new.name, old.name = old.name, self._unique("replaced")
            new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
            for index, output in enumerate(self.graph.outputs):
                if output is old:
                    self.graph.outputs[index] = new
        new.meta.update({key: old.meta[key] for key in old.meta.keys() - new.meta.keys()})
        for consumer, index in tuple(old.uses()):
            consumer.replace_input_with(index, new)
        self._drop_unused([old])

    def _drop_unused(self, values: Sequence[ir.Value | None]) -> None:
        pending = list(values)
        while pending:
            value = pending.pop()
            node = value.producer() if value is not None else None
            if node is None or node.graph is not self.graph:
                continue
            if not any(output.uses() or output.is_graph_output() for output in node.outputs):
                pending += node.inputs
                self.graph.remove(node, safe=True)

    def _unique(self, stem: str) -> str:
        name, number = stem, 1
        while name in self._names:
            name, number = f"{stem}_{number}", number + 1
        self._names.add(name)
        return name


Rule = Callable[[Editor, ir.Node], ir.Value | None]
"""Returns the value that replaces a node's first output, or None after changing nothing."""


def _values(graph: ir.Graph) -> list[ir.Value]:
    results = [value for node in graph for value in node.outputs]
    return [*graph.inputs, *graph.initializers.values(), *results]

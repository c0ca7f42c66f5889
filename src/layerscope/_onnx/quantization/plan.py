"""Which layers to quantise, and where tensors are then converted between float and int8."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Scheme = Literal["static", "dynamic"]
"""A static layer uses the calibrated range of its input. A dynamic one finds it in each run."""


@dataclass(frozen=True)
class Plan:
    """The scheme of each layer to quantise, by node name. All other layers stay in float.

    Channels are always equalised between two int8 convolutions, where that is free. With
    `equalize_edges` they are also equalised next to float nodes, which costs a Mul. Large
    embedding tables are stored in int8 too, except for the `float_tables`.
    """

    layers: Mapping[str, Scheme]
    weight_bits: int = 8
    equalize_edges: bool = False
    float_tables: Collection[str] = ()


@dataclass(frozen=True)
class Operator:
    """A node that can run in int8, together with the bias or ReLU that follows it.

    A "conv" reads and writes int8 tensors. A "matmul" converts its own input and writes float.
    Both are layers, with `fan_in` MACs for each output element. A "link", such as an Add or a
    pooling, has no weights, and runs in int8 only between int8 convolutions.
    """

    name: str
    kind: Literal["conv", "matmul", "link"]
    inputs: tuple[str, ...]
    output: str
    fan_in: int = 0


@dataclass(frozen=True)
class Topology:
    """The operators in running order, and the tensors that any other node or the caller reads."""

    operators: Sequence[Operator]
    read_in_float: frozenset[str]

    def int8_operators(self, layers: Collection[str]) -> list[Operator]:
        """Return the convolutions among `layers`, and the links that lie between them."""
        convs = [op for op in self.operators if op.kind == "conv" and op.name in layers]
        available = {tensor for op in convs for tensor in (*op.inputs, op.output)}
        reachable = []
        for op in self.operators:
            if op.kind == "link" and available.issuperset(op.inputs):
                available.add(op.output)
                reachable.append(op)
        needed, links = {op.inputs[0] for op in convs}, []
        for op in reversed(reachable):
            if op.output in needed:
                needed.update(op.inputs)
                links.append(op)
        return convs + links

    def edges(self, layers: Collection[str]) -> set[str]:
        """Return the tensors that must be converted from float to int8, or back."""
        inside = self.int8_operators(layers)
        names, written = {op.name for op in inside}, {op.output for op in inside}
        read = {tensor for op in inside for tensor in op.inputs}
        outside = {tensor for op in self.operators if op.name not in names for tensor in op.inputs}
        return (read - written) | (written & (outside | self.read_in_float))

    def groups(self, layers: Collection[str]) -> list[set[str]]:
        """Return the sets of operators that int8 tensors connect."""
        groups: list[tuple[set[str], set[str]]] = []
        for op in self.int8_operators(layers):
            names, tensors = {op.name}, {*op.inputs, op.output}
            for group in [group for group in groups if group[1] & tensors]:
                groups.remove(group)
                names, tensors = names | group[0], tensors | group[1]
            groups.append((names, tensors))
        return [names for names, _ in groups]

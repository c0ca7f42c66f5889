"""Which operator of a graph produces each tensor, and which operators consume it."""

from collections import defaultdict
from collections.abc import Container

from layerscope._records import Graph, Op


class Adjacency:
    """Operators are given by their indices in `Graph.ops`.

    An in-place result is a new tensor, so no tensor has two producers.
    """

    def __init__(self, graph: Graph) -> None:
        self.ops = graph.ops
        self.outputs = {tensor.name for tensor in graph.outputs}
        self.producer = {t.name: index for index, op in enumerate(graph.ops) for t in op.outputs}
        self.consumers: dict[str, list[int]] = defaultdict(list)
        for index, op in enumerate(graph.ops):
            for tensor in op.inputs:
                self.consumers[tensor.name].append(index)

    def predecessors(self, index: int, excluded: Container[str] = ()) -> list[int]:
        """The producers of an operator's activations, except for the `excluded` tensors."""
        names = [name for name in activation_inputs(self.ops[index]) if name not in excluded]
        return [self.producer[name] for name in names if name in self.producer]

    def successors(self, index: int, excluded: Container[str] = ()) -> list[int]:
        """The consumers of an operator's outputs, except for the `excluded` tensors."""
        names = [t.name for t in self.ops[index].outputs if t.name not in excluded]
        return [consumer for name in names for consumer in self.consumers.get(name, ())]


def activation_inputs(op: Op) -> list[str]:
    return [tensor.name for tensor in op.inputs if tensor.role == "activation"]

"""Writes a small graph as Python calls, for the tests of rewrites."""

import numpy as np

from tests.optimizer.graphs import model, node, normal


class Sketch:
    """`g.Relu(x)` adds a node and returns its output. Operands other than names are constants."""

    def __init__(self):
        self.nodes, self.weights = [], {}

    def __getattr__(self, op):
        def add(*operands, **attributes):
            name = f"{op}{len(self.nodes)}"
            self.nodes.append(node(op, list(map(self._name, operands)), [name], **attributes))
            return name

        return add

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        array, name = np.asarray(operand), f"constant{len(self.weights)}"
        self.weights[name] = array.astype(np.float32) if array.dtype == float else array
        return name

    def conv(self, x, *shape, **attributes):
        seed = len(self.nodes)
        return self.Conv(
            x, normal(*shape, seed=seed) / 4, normal(shape[0], seed=seed), **attributes
        )

    def model(self, inputs, rank, *more_outputs, opset=17):
        """The last node gives the first output."""
        outputs = dict.fromkeys((self.nodes[-1].output[0], *more_outputs), [None] * rank)
        return model(self.nodes, inputs, outputs, self.weights, opset=opset)

"""Counts the trips of a WHILE operator, by following its integer counters."""

import operator
from collections.abc import Callable, Mapping, Sequence

from layerscope._readers.litert.schema import Subgraph

MAX_STEPS = 1_000_000
"""A loop whose counters need more operations than this has an unknown length."""

# fmt: off
_FUNCTIONS: Mapping[str, Callable[[int, int], int]] = {
    "ADD": operator.add, "SUB": operator.sub, "LESS": operator.lt, "LESS_EQUAL": operator.le,
    "GREATER": operator.gt, "GREATER_EQUAL": operator.ge, "NOT_EQUAL": operator.ne,
    "LOGICAL_AND": operator.and_,
}
# fmt: on
Numbers = Sequence[int | None]


def stored_integers(graph: Subgraph) -> dict[int, int]:
    """Read the constants that are a single integer, by their tensors' numbers."""
    return {
        number: int(tensor.extent.read(tensor.dtype)[0])
        for number, tensor in enumerate(graph.tensors)
        if tensor.extent and tensor.dtype in ("int32", "int64") and tensor.shape in ((), (1,))
    }


def count_trips(condition: Subgraph, body: Subgraph, state: Numbers) -> int | None:
    """Return None if the number depends on anything but constants."""
    check, advance = _compile(condition), _compile(body)
    for trips in range(MAX_STEPS // (len(condition.tensors) + len(body.tensors))):
        (continues,) = check(state)
        if not continues:
            return None if continues is None else trips
        state = advance(state)
    return None


def _compile(graph: Subgraph) -> Callable[[Numbers], Numbers]:
    constants = stored_integers(graph)
    steps = [op for op in graph.operators if op.type in _FUNCTIONS]

    def run(inputs: Numbers) -> Numbers:
        known = {**dict(zip(graph.inputs, inputs, strict=True)), **constants}
        for op in steps:
            a, b = map(known.get, op.inputs)
            known[op.outputs[0]] = None if a is None or b is None else _FUNCTIONS[op.type](a, b)
        return list(map(known.get, graph.outputs))

    return run

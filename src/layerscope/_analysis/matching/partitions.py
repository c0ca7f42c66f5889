"""Assigns operators to the parts that a provider compiled, whose kernels name no operator."""

from bisect import bisect_left
from collections.abc import Sequence

from layerscope._analysis.adjacency import Adjacency
from layerscope._analysis.cost import cost
from layerscope._records import Graph


def fill_partitions(
    hints: Sequence[Sequence[str]], partitions: Sequence[int], graph: Graph
) -> list[list[str]]:
    """Return each kernel's operator names. `partitions` are the kernels that are compiled parts.

    An operator that no kernel names goes to the first part that runs after all of its inputs
    exist, as a provider makes its parts as large as it can.
    """
    adjacency, filled = Adjacency(graph), [list(names) for names in hints]
    named = {name: kernel for kernel, names in enumerate(hints) for name in names}
    position: dict[int, int] = {}
    for index, op in enumerate(graph.ops):
        ready = max((position.get(other, 0) for other in adjacency.predecessors(index)), default=0)
        part = bisect_left(partitions, ready)
        if op.name in named:
            position[index] = named[op.name]
        elif part < len(partitions) and any(t.role == "activation" for t in op.outputs):
            position[index] = partitions[part]
            filled[partitions[part]].append(op.name)
        else:
            position[index] = ready
    costs = {op.name: cost(op) or (0, 0) for op in graph.ops}
    for part in partitions:  # the first operator is the one that is charged the part's time
        filled[part].sort(key=lambda name: costs.get(name, (0, 0)), reverse=True)
    return filled

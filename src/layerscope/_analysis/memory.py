"""Live activation memory along a graph."""

from itertools import accumulate

from layerscope._records import Graph, Model


def estimate(model: Model) -> int | None:
    """Estimate memory as weights plus peak activations, for a model that was not measured."""
    weights, activations = model.totals.weight_bytes, model.totals.peak_activation_bytes
    return None if weights is None or activations is None else weights + activations


def live_bytes(graph: Graph) -> list[int | None]:
    """For each operator, the activations alive while it runs; None while one has no known size.

    A storage lives from the operator that makes it (the start, for an input) to the last one
    that uses it or a view of it (the end, for an output).
    """
    made = {t.name: (0, t.nbytes) for t in graph.inputs if t.base is None}
    last_use: dict[str, int] = {}
    for index, op in enumerate(graph.ops):
        for tensor in op.inputs:
            last_use[tensor.base or tensor.name] = index
        for tensor in op.outputs:
            last_use[tensor.base or tensor.name] = index
            if tensor.base is None and tensor.role == "activation":
                made.setdefault(tensor.name, (index, tensor.nbytes))
    end = len(graph.ops)
    last_use.update((tensor.base or tensor.name, end - 1) for tensor in graph.outputs)

    known, unknown = [0] * (end + 2), [0] * (end + 2)
    for name, (start, nbytes) in made.items():
        changes, amount = (unknown, 1) if nbytes is None else (known, nbytes)
        changes[start] += amount
        changes[last_use.get(name, start) + 1] -= amount
    totals = zip(accumulate(known[:end]), accumulate(unknown[:end]), strict=True)
    return [None if unsized else total for total, unsized in totals]

"""Finds the subgraphs that findings are about, as indices in `Graph.ops`."""

from collections import defaultdict
from collections.abc import Iterator, Set

from layerscope._analysis.adjacency import Adjacency, activation_inputs
from layerscope._records import CONTRACTIONS, Op, Tensor

LARGE_POOL = 7
_SLICES = ("slice", "gather", "getitem")


def _match_chain(graph: Adjacency, name: str, *steps: str) -> tuple[list[int], str] | None:
    """Follow these unary operators upstream from a tensor. Return them and their input."""
    indices = []
    for step in steps:
        index = graph.producer.get(name)
        if index is None or _short_name(graph.ops[index]) != step:
            return None
        if len(inputs := activation_inputs(graph.ops[index])) != 1:
            return None
        indices.append(index)
        name = inputs[0]
    return indices, name


def _short_name(op: Op) -> str:
    """An activation's function, or else the bare name: "aten.mul_.Tensor" and "Mul" are "mul"."""
    if "function" in op.attrs:
        return str(op.attrs["function"])
    parts = op.op.lower().replace("::", ".").split(".")
    name = parts[1] if parts[0] in ("aten", "pd_op") and len(parts) > 1 else parts[-1]
    return {"multiply": "mul", "elementwise_mul": "mul"}.get(name, name.rstrip("_"))


_GATES = (
    ("mish", ("tanh", "softplus")),
    ("mish", ("tanh", "log", "add", "exp")),
    ("mish", ("tanh", "log1p", "exp")),
    ("silu", ("sigmoid",)),
)


def find_split_activations(graph: Adjacency) -> Iterator[tuple[str, list[int]]]:
    """Yield the function and the operators of each Mish or SiLU written as x * gate(x)."""
    for index, op in enumerate(graph.ops):
        names = activation_inputs(op)
        if op.kind != "elementwise" or len(names) != 2 or _short_name(op) != "mul":
            continue
        for function, steps in _GATES:
            for x, gate in (names, names[::-1]):
                if (found := _match_chain(graph, gate, *steps)) and found[1] == x:
                    yield function, [*reversed(found[0]), index]


def find_foldable_batchnorms(graph: Adjacency) -> Iterator[int]:
    """Yield each BatchNorm that is the only consumer of a convolution or a dense layer."""
    for index, op in enumerate(graph.ops):
        if op.attrs.get("statistics") == "stored" and (names := activation_inputs(op)):
            producer = graph.producer.get(names[0])
            if producer is None or graph.ops[producer].kind not in ("convolution", "matmul"):
                continue
            if (
                graph.consumers[names[0]] == [index]
                and len(activation_inputs(graph.ops[producer])) == 1
            ):
                yield index


def find_large_pools(graph: Adjacency) -> Iterator[list[int]]:
    """Yield the stride-1 max-pools of a tensor, smallest first, if one of them is large."""
    groups = defaultdict(list)
    for index, op in enumerate(graph.ops):
        attrs = op.attrs
        windowed = op.kind == "pooling" and attrs.get("mode") == "max" and "kernel" in attrs
        if windowed and max(attrs.get("stride") or (1,)) == 1 and op.outputs[0].shape:
            groups[op.inputs[0].name].append(index)
    for indices in groups.values():
        indices.sort(key=lambda index: window_size(graph.ops[index]))
        last = graph.ops[indices[-1]]
        if window_size(last) >= LARGE_POOL and last.outputs[0].shape == last.inputs[0].shape:
            yield indices


def window_size(op: Op) -> int:
    return int(max(op.attrs["kernel"]))


def find_focus_layers(graph: Adjacency) -> Iterator[int]:
    """Yield four strided slices of a tensor and their concat, if a convolution follows them."""
    for index, op in enumerate(graph.ops):
        if _short_name(op) not in ("concat", "cat") or len(activation_inputs(op)) != 4:
            continue
        traced = [_trace_slices(name, graph) for name in activation_inputs(op)]
        consumers = graph.consumers[op.outputs[0].name]
        slices = sorted({index for indices, _ in traced for index in indices})
        if len({start for _, start in traced}) != 1 or not slices or len(consumers) != 1:
            continue
        before, after = graph.ops[slices[0]].inputs[0].shape, op.outputs[0].shape
        halved = before and after and len(after) == 4 and before[2] == 2 * after[2]
        if halved and graph.ops[consumers[0]].kind == "convolution":
            yield from (*slices, index)


def _trace_slices(name: str, graph: Adjacency) -> tuple[list[int], str]:
    indices = []
    while (index := graph.producer.get(name)) is not None:
        op = graph.ops[index]
        if not (activation_inputs(op) and any(word in _short_name(op) for word in _SLICES)):
            break
        indices.append(index)
        name = activation_inputs(op)[0]
    return indices, name


def find_decoding(graph: Adjacency) -> set[int]:
    """Find the operators that follow the last contractions, such as a detector's box decoding.

    A convolution of a softmax belongs to them: YOLOv8 computes its distances so.
    """
    decoding: set[int] = set()
    for index, op in reversed(list(enumerate(graph.ops))):
        learnt = op.kind in CONTRACTIONS and not _reads_softmax(graph, index)
        if activation_inputs(op) and not learnt and decoding.issuperset(graph.successors(index)):
            decoding.add(index)
    return decoding


def _reads_softmax(graph: Adjacency, index: int) -> bool:
    before = graph.predecessors(index)
    while len(before) == 1 and graph.ops[before[0]].kind in ("copy", "view"):
        before = graph.predecessors(before[0])
    return graph.ops[index].kind == "convolution" and any(
        graph.ops[i].kind == "softmax" for i in before
    )


def find_cut(graph: Adjacency, removed: Set[int]) -> list[Tensor]:
    """Find the outputs that a model has without the `removed` operators, which end it."""
    return [
        tensor
        for index, op in enumerate(graph.ops)
        for tensor in op.outputs
        if index not in removed and tensor.role == "activation"
        if tensor.name in graph.outputs or removed & {*graph.consumers.get(tensor.name, ())}
    ]

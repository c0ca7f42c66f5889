"""Sorts a transformer's operators into attention, feed-forward, the head and cache copies.

It follows the edges of the graph and reads no names, as exporters change or drop those.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from layerscope._analysis.adjacency import Adjacency, activation_inputs
from layerscope._analysis.cost import cost
from layerscope._analysis.memory_traffic import distinct, find_cache_inputs, read_weights, sum_bytes
from layerscope._records import Graph, Kernel, Op, Part, PartName

MAX_RANK_SHARE = 0.25
"""The rank of a LoRA adapter is at most this share of its layer's inputs and outputs."""

_MOVES = ("copy", "view", "gather")


def classify_operators(graph: Graph, has_head: bool = True) -> list[PartName]:
    """Return the part of each operator. An encoder has no output head."""
    edges, ops = Adjacency(graph), graph.ops
    parts: dict[int, PartName] = {}

    def assign(name: PartName, indices: Iterable[int]) -> None:
        parts.update({index: name for index in indices if index not in parts})

    linear = {index for index, op in enumerate(ops) if _is_linear(op)}
    assign("LoRA adapters", (index for adapter in find_lora_adapters(edges) for index in adapter))
    if has_head and graph.outputs:
        words = (graph.outputs[0].shape or ())[-1:]
        heads = [index for index in linear if (ops[index].outputs[0].shape or ())[-1:] == words]
        assign("output head", sorted(heads)[-1:])
        assign("cache copies", _find_cache_copies(graph, edges))
    cores = [
        i for i, op in enumerate(ops) if op.kind in ("attention", "matmul") and i not in linear
    ]
    for step in (edges.predecessors, edges.successors):
        assign("attention", _follow(cores, step, linear.__contains__))
    assign("feed-forward", linear)
    for index, op in enumerate(ops):  # the activation and the gate, but not the residual sum
        before = {parts.get(other) for other in edges.predecessors(index)}
        if before == {"feed-forward"} and op.kind != "normalization":
            assign("feed-forward", [index])
    return [parts.get(index, "other") for index in range(len(ops))]


def _is_linear(op: Op) -> bool:
    return op.kind == "matmul" and any(
        t.role != "activation" and len(t.shape or ()) > 1 for t in op.inputs
    )


def _follow(
    starts: Iterable[int], step: Callable[[int], Iterable[int]], is_end: Callable[[int], bool]
) -> set[int]:
    """Return the operators that `step` leads to. An end is included, and is not passed."""
    found, waiting = set(starts), list(starts)
    while waiting:
        if not is_end(index := waiting.pop()):
            new = set(step(index)) - found
            found |= new
            waiting += new
    return found


def _find_cache_copies(graph: Graph, edges: Adjacency) -> Iterator[int]:
    """Yield what moves the cache's values: appending to it, and repeating or transposing it."""
    cache = {tensor.name for tensor in find_cache_inputs(graph)}
    made = {t.name for t in graph.outputs[1:] if len(t.shape or ()) == 4}
    for index, op in enumerate(graph.ops):
        results = [tensor.name for tensor in op.outputs]
        reads = not cache.isdisjoint(activation_inputs(op))
        if op.kind in _MOVES and (reads or (op.kind == "copy" and made.intersection(results))):
            yield index
            cache.update(t.name for t in op.outputs if len(t.shape or ()) >= 3)
        cache.update(made.intersection(results))


def find_lora_adapters(edges: Adjacency) -> Iterator[list[int]]:
    """Yield the operators of each x @ A @ B of low rank that is added to x @ W."""
    ops = edges.ops

    def source(index: int) -> str:
        """Return the tensor that a layer reads, before any reshape or cast."""
        name = activation_inputs(ops[index])[0]
        while (maker := edges.producer.get(name)) is not None and ops[maker].kind in _MOVES[:2]:
            if len(inputs := activation_inputs(ops[maker])) != 1:
                break
            name = inputs[0]
        return name

    def onward(index: int) -> list[int]:
        """Return the path to the next operator that does more than move, cast or scale."""
        path = [index]
        while len(users := edges.successors(path[-1])) == 1:
            op = ops[users[0]]
            path += users
            if op.kind not in (*_MOVES[:2], "elementwise") or len(activation_inputs(op)) > 1:
                return path
        return []

    linear = [i for i, op in enumerate(ops) if _is_linear(op) and activation_inputs(op)]
    sums = {(source(index), path[-1]): index for index in linear if (path := onward(index))}
    for down in linear:
        first = onward(down)
        second = onward(first[-1]) if first and _is_linear(ops[first[-1]]) else []
        if second and (source(down), second[-1]) in sums:
            rank, inputs = ops[first[-1]].attrs.get("depth", 0), ops[down].attrs.get("depth", 0)
            if 0 < rank <= MAX_RANK_SHARE * inputs:
                yield [*first, *second[1:]]


def part_of(kernel: Kernel, parts: Sequence[PartName]) -> PartName:
    return parts[kernel.operators[0]] if kernel.operators else "other"


def sum_parts(graph: Graph, kernels: Sequence[Kernel], has_head: bool) -> tuple[Part, ...]:
    """Add up the time, the MACs and the weights that are read for each part."""
    parts, weights = classify_operators(graph, has_head), read_weights(graph.ops)
    times: dict[PartName, float] = defaultdict(float)
    macs: Counter[PartName] = Counter()
    for kernel in kernels:
        times[part_of(kernel, parts)] += kernel.time_us or 0
    for name, op in zip(parts, graph.ops, strict=True):
        macs[name] += counted.macs if (counted := cost(op)) else 0

    def read_by(name: PartName) -> int:
        return sum_bytes(distinct(w for w, own in zip(weights, parts, strict=True) if own == name))

    return tuple(
        Part(name, times.get(name), macs[name], read_by(name))
        for name in dict.fromkeys((*macs, *times))
    )

"""Matches timed kernels to a graph's operators. A kernel's time is never split.

A runtime fuses and renames operators, but its names still point at one of them. From there the
main operator is found by walking up the graph, and the operators that no kernel claims are
fused into the kernel that makes their input or, failing that, takes their output.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from functools import partial

from layerscope._analysis.adjacency import Adjacency
from layerscope._analysis.cost import cost, total_bytes
from layerscope._records import CONTRACTIONS, Graph, Kernel, Op

_Pick = Callable[[list[int]], int]
MAX_FUSED = 64
"""How many operators upstream of a kernel's name its main operator is looked for."""


def assign_kernels_to_ops(
    kernels: Sequence[Kernel],
    graph: Graph,
    hints: Sequence[Sequence[str]],
    edges: Container[str] = (),
) -> tuple[Kernel, ...]:
    """Give the kernels their layers, operators and costs.

    `hints` holds, for each kernel, the names of the operators or tensors that it covers, the
    surest first. Unknown names are ignored, and a kernel without a hint gets no layer. `edges`
    names the tensors that are known to pass between kernels, across which nothing is fused.
    """
    adjacency = Adjacency(graph)
    named = adjacency.producer | {op.name: op_index for op_index, op in enumerate(graph.ops)}
    anchors = [
        [] if kernel.inserted else [named[name] for name in names if name in named]
        for kernel, names in zip(kernels, hints, strict=True)
    ]
    mains = _find_main_ops(kernels, anchors, adjacency, edges)
    owner = {main: index for index, main in reversed(mains.items())}
    for index, main in mains.items():
        for op_index in anchors[index]:
            if (
                adjacency.ops[op_index].kind not in CONTRACTIONS
                or adjacency.ops[main].kind in CONTRACTIONS
            ):
                owner.setdefault(op_index, index)
    _assign_fused_ops(owner, kernels, adjacency, edges)
    covered = _ops_by_kernel(mains, owner)
    return tuple(
        _with_costs(kernel, covered[index], adjacency, owner.get(mains[index]) == index)
        if index in mains
        else kernel
        for index, kernel in enumerate(kernels)
    )


def _find_main_ops(
    kernels: Sequence[Kernel],
    anchors: Sequence[Sequence[int]],
    adjacency: Adjacency,
    edges: Container[str],
) -> dict[int, int]:
    """Find each kernel's main operator. Kernels named after one of their kind choose first."""
    mains: dict[int, int] = {}
    taken: set[int] = set()

    def claim(index: int, op_index: int | None) -> None:
        if op_index is not None and index not in mains:
            mains[index] = op_index
            taken.add(op_index)

    for index, kernel in enumerate(kernels):
        free = [op_index for op_index in anchors[index] if op_index not in taken]
        claim(index, next((p for p in free if _same_kind(kernel, adjacency.ops[p])), None))
    order = sorted(range(len(kernels)), key=lambda n: kernels[n].kind not in CONTRACTIONS)
    for index in order:
        if index not in mains and anchors[index]:
            claim(index, _search_upstream(kernels[index], anchors[index], adjacency, taken, edges))
    for index, kernel in enumerate(kernels):
        op_indices = anchors[index]
        if kernel.kind not in CONTRACTIONS and kernel.kind != "unknown":
            op_indices = [
                op_index
                for op_index in op_indices
                if adjacency.ops[op_index].kind not in CONTRACTIONS
            ]
        claim(
            index,
            next((p for p in op_indices if p not in taken), op_indices[0] if op_indices else None),
        )
    return mains


def _same_kind(kernel: Kernel, op: Op) -> bool:
    """Compare kinds. Some runtimes run a matrix multiplication as a convolution, or the reverse."""
    return kernel.kind == op.kind or {kernel.kind, op.kind} <= CONTRACTIONS


def _search_upstream(
    kernel: Kernel,
    starts: Sequence[int],
    adjacency: Adjacency,
    taken: set[int],
    edges: Container[str],
) -> int | None:
    pending, seen = deque(starts), set(starts)
    while pending and len(seen) <= MAX_FUSED:
        op_index = pending.popleft()
        op = adjacency.ops[op_index]
        if op_index in taken:
            continue
        if _same_kind(kernel, op):
            return op_index
        if op.kind not in CONTRACTIONS:
            earlier = [
                other for other in adjacency.predecessors(op_index, edges) if other not in seen
            ]
            seen.update(earlier)
            pending += earlier
    return None


def _assign_fused_ops(
    owner: dict[int, int],
    kernels: Sequence[Kernel],
    adjacency: Adjacency,
    edges: Container[str] = (),
) -> None:
    """Give the remaining operators to neighbouring kernels. Only attention takes contractions."""

    def sweep(op_indices: Iterable[int], near: Callable[[int], list[int]], pick: _Pick) -> None:
        for op_index in op_indices:
            # What is computed from weights alone is folded when the model is loaded.
            runs = any(tensor.role == "activation" for tensor in adjacency.ops[op_index].outputs)
            if runs and op_index not in owner:
                indices = [owner[other] for other in near(op_index) if other in owner]
                if adjacency.ops[op_index].kind in CONTRACTIONS:
                    indices = [n for n in indices if kernels[n].kind == "attention"]
                if indices:
                    owner[op_index] = pick(indices)

    forward = range(len(adjacency.ops))
    for excluded in (edges, ()):  # what is left after the first pass was removed, not fused
        sweep(forward, partial(adjacency.predecessors, excluded=excluded), max)
        sweep(reversed(forward), partial(adjacency.successors, excluded=excluded), min)


def _ops_by_kernel(mains: dict[int, int], owner: dict[int, int]) -> dict[int, list[int]]:
    covered = {index: [main] for index, main in mains.items()}
    for op_index, index in sorted(owner.items()):
        if op_index != mains[index]:
            covered[index].append(op_index)
    return covered


def _with_costs(
    kernel: Kernel, op_indices: Sequence[int], adjacency: Adjacency, first: bool
) -> Kernel:
    """Add layers and costs. If kernels share an operator, only the `first` gets its cost."""
    ops = [adjacency.ops[op_index] for op_index in op_indices]
    kernel = _with_layers(kernel, op_indices, adjacency.ops)
    if not first:
        return kernel
    costs = list(filter(None, map(cost, ops)))
    known = len(costs) == len(ops)
    takes_kind = kernel.kind == "unknown" and "has_body" not in ops[0].attrs
    return replace(
        kernel,
        kind=ops[0].kind if takes_kind else kernel.kind,
        macs=sum(part.macs for part in costs) if known else kernel.macs,
        flops=sum(part.flops for part in costs) if known else kernel.flops,
        bytes_moved=_bytes_moved(op_indices, adjacency),
    )


def _with_layers(kernel: Kernel, op_indices: Sequence[int], ops: Sequence[Op]) -> Kernel:
    shown = [
        op_indices[0],
        *(op_index for op_index in op_indices[1:] if ops[op_index].kind != "view"),
    ]
    layers = tuple(dict.fromkeys(ops[op_index].path for op_index in shown))
    return replace(kernel, layers=layers, operators=tuple(shown))


def _bytes_moved(op_indices: Sequence[int], adjacency: Adjacency) -> int | None:
    """Count the bytes that enter or leave a kernel. Its inner tensors stay in the cache."""
    inside, moved = set(op_indices), {}
    for op_index in op_indices:
        op = adjacency.ops[op_index]
        for tensor in op.inputs[op.kind == "gather" :]:
            if adjacency.producer.get(tensor.name) not in inside:
                moved[tensor.name] = tensor
        for tensor in op.outputs:
            if tensor.name in adjacency.outputs or not inside.issuperset(
                adjacency.consumers[tensor.name]
            ):
                moved[tensor.name] = tensor
    if all(adjacency.ops[op_index].kind == "view" for op_index in op_indices):
        return 0
    return total_bytes(list(moved.values()))


def map_to_source_graph(
    kernels: Sequence[Kernel], exported: Graph, source: Graph
) -> tuple[Kernel, ...]:
    """Move kernels from the operators of an export to those of the model that was exported.

    Operators correspond by module path, kind and order. The costs stay those of what really ran.
    """
    matches = _match_exported_ops(exported, source)
    mains: dict[int, int] = {}
    owner: dict[int, int] = {}
    for index, kernel in enumerate(kernels):
        op_indices = [matches[op_index] for op_index in kernel.operators if op_index in matches]
        if op_indices and (kernel.operators[0] in matches or kernel.kind not in CONTRACTIONS):
            mains[index] = op_indices[0]
            owner.setdefault(op_indices[0], index)
    for index in mains:
        for op_index in kernels[index].operators:
            if op_index in matches:
                owner.setdefault(matches[op_index], index)
    _assign_fused_ops(owner, kernels, Adjacency(source))
    covered = _ops_by_kernel(mains, owner)
    return tuple(
        _with_layers(kernel, covered[index], source.ops)
        if index in mains
        else replace(kernel, layers=(), operators=())
        for index, kernel in enumerate(kernels)
    )


def _match_exported_ops(exported: Graph, source: Graph) -> dict[int, int]:
    ours = _by_path(op.path for op in source.ops)
    matches = {}
    for path, op_indices in _by_path(_module_paths(exported, source)).items():
        while path not in ours and path:
            path = path.rpartition(".")[0]
        matches.update(_align_layer_ops(op_indices, exported.ops, ours.get(path, []), source.ops))
    return matches


def _module_paths(exported: Graph, source: Graph) -> list[str]:
    """The module of each operator. One that the exporter added gets its consumer's module."""
    adjacency, paths = Adjacency(exported), [op.path for op in exported.ops]
    known = {"", *(op.path.partition(".")[0] for op in source.ops)}
    for op_index, op in reversed(list(enumerate(exported.ops))):
        if op.path.partition(".")[0] not in known and op.kind not in CONTRACTIONS:
            paths[op_index] = next(
                (paths[user] for user in adjacency.successors(op_index)), op.path
            )
    return paths


def _by_path(paths: Iterable[str]) -> dict[str, list[int]]:
    op_indices = defaultdict(list)
    for op_index, path in enumerate(paths):
        op_indices[path].append(op_index)
    return op_indices


def _align_layer_ops(
    op_indices: Sequence[int], ops: Sequence[Op], candidates: Sequence[int], others: Sequence[Op]
) -> dict[int, int]:
    """Pair a layer's operators by kind and order. The rest go to its main operator."""
    working = [other for other in candidates if others[other].kind != "view"] or candidates
    if not working:
        return {}
    main = max(working, key=lambda other: cost(others[other]) or (0, 0))
    attention = [other for other in working if others[other].kind == "attention"]
    pools: dict[object, deque[int]] = defaultdict(deque)
    for other in candidates:
        for key in _match_keys(others[other]):
            pools[key].append(other)
    matches = {}
    for op_index in op_indices:
        pool = next(filter(None, map(pools.get, _match_keys(ops[op_index]))), None)
        matches[op_index] = pool[0] if pool else attention[0] if attention else main
        if pool:
            pool.rotate(-1)
    return matches


def _match_keys(op: Op) -> list[object]:
    """Keys for pairing, the most exact first. A layer may run several contractions."""
    if op.kind in CONTRACTIONS:
        weighted = any(tensor.role != "activation" for tensor in op.inputs)
        return [(op.kind, (cost(op) or (0, 0))[0], weighted)]
    group = "move" if op.kind in ("view", "copy", "gather") else op.kind
    return [(group, op.outputs[0].shape if op.outputs else None), group]

"""Matches timed kernels to a graph's operators. A kernel's time is never split.

A runtime fuses and renames operators, but its names still point at one of them. From there the
main operator is found by walking up the graph, and the operators that no kernel claims are
fused into the kernel that makes their input or, failing that, takes their output.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from functools import partial

from layerscope._analysis.cost import cost, total_bytes
from layerscope._records import CONTRACTIONS, Graph, Kernel, Op

_Pick = Callable[[list[int]], int]
MAX_FUSED = 64
"""How many operators upstream of a kernel's name its main operator is looked for."""


class _Index:
    def __init__(self, graph: Graph, edges: Container[str] = ()) -> None:
        self.ops, self.edges = graph.ops, edges
        self.results = {tensor.name for tensor in graph.outputs}
        self.maker = {t.name: place for place, op in enumerate(graph.ops) for t in op.outputs}
        self.named = self.maker | {op.name: place for place, op in enumerate(graph.ops)}
        self.users: dict[str, list[int]] = defaultdict(list)
        for place, op in enumerate(graph.ops):
            for tensor in op.inputs:
                self.users[tensor.name].append(place)

    def before(self, place: int, fusible: bool = True) -> list[int]:
        names = [t.name for t in self.ops[place].inputs if t.role == "activation"]
        names = [name for name in names if not (fusible and name in self.edges)]
        return [self.maker[name] for name in names if name in self.maker]

    def after(self, place: int, fusible: bool = True) -> list[int]:
        names = [t.name for t in self.ops[place].outputs if not (fusible and t.name in self.edges)]
        return [user for name in names for user in self.users.get(name, ())]

    def at_run_time(self, place: int) -> bool:
        """What is computed from weights alone is folded when the model is loaded."""
        return any(tensor.role == "activation" for tensor in self.ops[place].outputs)


def assign_kernels_to_ops(
    kernels: Sequence[Kernel],
    graph: Graph,
    hints: Sequence[Sequence[str]],
    edges: Container[str] = (),
) -> tuple[Kernel, ...]:
    """The kernels with their layers, operators and costs.

    `hints` holds, for each kernel, the names of operators or tensors that it covers, the surest
    first. Names that the graph lacks are ignored, and a kernel with none stays on no layer.
    `edges` names the tensors that are known to pass between kernels, so that none is inside one.
    """
    index = _Index(graph, edges)
    anchors = [
        [] if kernel.inserted else [index.named[name] for name in names if name in index.named]
        for kernel, names in zip(kernels, hints, strict=True)
    ]
    mains = _main_operators(kernels, anchors, index)
    owner = {main: number for number, main in reversed(mains.items())}
    for number, main in mains.items():
        for place in anchors[number]:
            if index.ops[place].kind not in CONTRACTIONS or index.ops[main].kind in CONTRACTIONS:
                owner.setdefault(place, number)
    _absorb(owner, kernels, index)
    covered = _covered(mains, owner)
    results = [
        _costed(kernel, covered[number], index, owner.get(mains[number]) == number)
        if number in mains
        else kernel
        for number, kernel in enumerate(kernels)
    ]
    return tuple(results)


def _main_operators(
    kernels: Sequence[Kernel], anchors: Sequence[Sequence[int]], index: _Index
) -> dict[int, int]:
    """Kernels that are named after an operator of their own kind choose first."""
    mains: dict[int, int] = {}
    taken: set[int] = set()

    def claim(number: int, place: int | None) -> None:
        if place is not None and number not in mains:
            mains[number] = place
            taken.add(place)

    for number, kernel in enumerate(kernels):
        free = [place for place in anchors[number] if place not in taken]
        claim(number, next((p for p in free if _same_kind(kernel, index.ops[p])), None))
    order = sorted(range(len(kernels)), key=lambda n: kernels[n].kind not in CONTRACTIONS)
    for number in order:
        if number not in mains and anchors[number]:
            claim(number, _upstream(kernels[number], anchors[number], index, taken))
    for number, kernel in enumerate(kernels):
        places = anchors[number]
        if kernel.kind not in CONTRACTIONS and kernel.kind != "unknown":
            places = [place for place in places if index.ops[place].kind not in CONTRACTIONS]
        claim(number, next((p for p in places if p not in taken), places[0] if places else None))
    return mains


def _same_kind(kernel: Kernel, op: Op) -> bool:
    """Some runtimes run a matrix product as a convolution, or the other way round."""
    return kernel.kind == op.kind or {kernel.kind, op.kind} <= CONTRACTIONS


def _upstream(kernel: Kernel, starts: Sequence[int], index: _Index, taken: set[int]) -> int | None:
    pending, seen = deque(starts), set(starts)
    while pending and len(seen) <= MAX_FUSED:
        place = pending.popleft()
        op = index.ops[place]
        if place in taken:
            continue
        if _same_kind(kernel, op):
            return place
        if op.kind not in CONTRACTIONS:
            earlier = [one for one in index.before(place) if one not in seen]
            seen.update(earlier)
            pending += earlier
    return None


def _absorb(owner: dict[int, int], kernels: Sequence[Kernel], index: _Index) -> None:
    """Give the operators that are left to neighbouring kernels. Only attention absorbs products."""

    def sweep(places: Iterable[int], near: Callable[[int], list[int]], pick: _Pick) -> None:
        for place in places:
            if place not in owner and index.at_run_time(place):
                numbers = [owner[one] for one in near(place) if one in owner]
                if index.ops[place].kind in CONTRACTIONS:
                    numbers = [n for n in numbers if kernels[n].kind == "attention"]
                if numbers:
                    owner[place] = pick(numbers)

    forward = range(len(index.ops))
    for fusible in (True, False):  # what is left after the first pass was removed, not fused
        sweep(forward, partial(index.before, fusible=fusible), max)
        sweep(reversed(forward), partial(index.after, fusible=fusible), min)


def _covered(mains: dict[int, int], owner: dict[int, int]) -> dict[int, list[int]]:
    covered = {number: [main] for number, main in mains.items()}
    for place, number in sorted(owner.items()):
        if place != mains[number]:
            covered[number].append(place)
    return covered


def _costed(kernel: Kernel, places: Sequence[int], index: _Index, first: bool) -> Kernel:
    """Where several kernels share one operator, its cost goes to the `first` of them."""
    ops = [index.ops[place] for place in places]
    kernel = _placed(kernel, places, index.ops)
    if not first:
        return kernel
    costs = [one for one in map(cost, ops) if one]
    known = len(costs) == len(ops)
    return replace(
        kernel,
        kind=ops[0].kind if kernel.kind == "unknown" else kernel.kind,
        macs=sum(one.macs for one in costs) if known else kernel.macs,
        flops=sum(one.flops for one in costs) if known else kernel.flops,
        bytes_moved=_bytes_moved(places, index),
    )


def _placed(kernel: Kernel, places: Sequence[int], ops: Sequence[Op]) -> Kernel:
    shown = [places[0], *(place for place in places[1:] if ops[place].kind != "view")]
    layers = tuple(dict.fromkeys(ops[place].path for place in shown))
    return replace(kernel, layers=layers, operators=tuple(shown))


def _bytes_moved(places: Sequence[int], index: _Index) -> int | None:
    """What crosses the kernel's edge: tensors passed between its operators stay in cache."""
    inside, moved = set(places), {}
    for place in places:
        op = index.ops[place]
        for tensor in op.inputs[op.kind == "gather" :]:
            if index.maker.get(tensor.name) not in inside:
                moved[tensor.name] = tensor
        for tensor in op.outputs:
            if tensor.name in index.results or not inside.issuperset(index.users[tensor.name]):
                moved[tensor.name] = tensor
    if all(index.ops[place].kind == "view" for place in places):
        return 0
    return total_bytes(list(moved.values()))


def map_to_source_graph(
    kernels: Sequence[Kernel], exported: Graph, source: Graph
) -> tuple[Kernel, ...]:
    """Moves kernels that were joined to an export over to the graph it was exported from.

    Operators correspond by module path, kind and order. The costs stay those of what really ran.
    """
    twins = _twins(exported, source)
    mains: dict[int, int] = {}
    owner: dict[int, int] = {}
    for number, kernel in enumerate(kernels):
        places = [twins[place] for place in kernel.operators if place in twins]
        if places and (kernel.operators[0] in twins or kernel.kind not in CONTRACTIONS):
            mains[number] = places[0]
            owner.setdefault(places[0], number)
    for number in mains:
        for place in kernels[number].operators:
            if place in twins:
                owner.setdefault(twins[place], number)
    _absorb(owner, kernels, _Index(source))
    covered = _covered(mains, owner)
    return tuple(
        _placed(kernel, covered[number], source.ops)
        if number in mains
        else replace(kernel, layers=(), operators=())
        for number, kernel in enumerate(kernels)
    )


def _twins(exported: Graph, source: Graph) -> dict[int, int]:
    ours = _by_path(op.path for op in source.ops)
    twins = {}
    for path, places in _by_path(_homes(exported, source)).items():
        while path not in ours and path:
            path = path.rpartition(".")[0]
        twins.update(_aligned(places, exported.ops, ours.get(path, []), source.ops))
    return twins


def _homes(exported: Graph, source: Graph) -> list[str]:
    """An operator that the exporter made up is of no module, so it joins the one that it feeds."""
    index, paths = _Index(exported), [op.path for op in exported.ops]
    known = {"", *(op.path.partition(".")[0] for op in source.ops)}
    for place, op in reversed(list(enumerate(exported.ops))):
        if op.path.partition(".")[0] not in known and op.kind not in CONTRACTIONS:
            paths[place] = next((paths[user] for user in index.after(place)), op.path)
    return paths


def _by_path(paths: Iterable[str]) -> dict[str, list[int]]:
    places = defaultdict(list)
    for place, path in enumerate(paths):
        places[path].append(place)
    return places


def _aligned(
    places: Sequence[int], ops: Sequence[Op], candidates: Sequence[int], others: Sequence[Op]
) -> dict[int, int]:
    """Pairs one layer's operators kind by kind, in order; the rest go to its main operator."""
    working = [one for one in candidates if others[one].kind != "view"] or candidates
    if not working:
        return {}
    main = max(working, key=lambda one: cost(others[one]) or (0, 0))
    attention = [one for one in working if others[one].kind == "attention"]
    pools: dict[object, deque[int]] = defaultdict(deque)
    for one in candidates:
        for likeness in _likenesses(others[one]):
            pools[likeness].append(one)
    twins = {}
    for place in places:
        pool = next(filter(None, map(pools.get, _likenesses(ops[place]))), None)
        twins[place] = pool[0] if pool else attention[0] if attention else main
        if pool:
            pool.rotate(-1)
    return twins


def _likenesses(op: Op) -> list[object]:
    """The closest first. Products are told apart by size and operands: a layer may run several."""
    if op.kind in CONTRACTIONS:
        weighted = any(tensor.role != "activation" for tensor in op.inputs)
        return [(op.kind, (cost(op) or (0, 0))[0], weighted)]
    group = "move" if op.kind in ("view", "copy", "gather") else op.kind
    return [(group, op.outputs[0].shape if op.outputs else None), group]

"""Matches the rows of a vendor's log to a model's operators: by name, else by shape and order.

A wrong match is worse than none. A name counts only where the kind and the size agree too, and
nothing is joined unless the log and the model have nearly all their products in common.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from layerscope._analysis.chips import as_precision
from layerscope._analysis.cost import cost
from layerscope._analysis.kernels import weights_precision
from layerscope._analysis.matching.by_hints import assign_kernels_to_ops
from layerscope._analysis.patterns import Links, split_activations
from layerscope._base import units as units
from layerscope._records import CONTRACTIONS, DTYPE_BITS, Graph, Kernel, Op, Run, Shape

NEARLY_ALL = 0.9
MAX_NAME = 2000
MAX_ENDINGS = 8
MAX_PADDING = 32
IN_FILE_ORDER = ("rknn1", "ncnn", "litert", "paddle-lite", "executorch")
"""Runtimes that run a model's products in the order that it lists them."""

_PIECES = re.compile(r" \+ | \|\| |[;,\[\]{}]|PWN\(|\)|\.\.\.(?=.)")
_PREFIX = re.compile(r"^(?:[A-Za-z]\w*:(?!\d)|[a-z_]+?_at_|fused |[A-Z][A-Za-z]*_(?=[A-Z/]))")
_ENDING = re.compile(
    r"(?:[_:]\d+|_(?:nchwc|quant|token|tile\d+|2sdpa|2conv\d*|bn|new_reshape|(?:Conv|Add)[A-Z]\w*)"
    r"|/(?:WithoutBiases|fq_\w+|\w+Fusion|W\w*\.{3})?)$"
)

Places = dict[int, list[int]]
"""For a kernel's number, the places of the operators that it covers, the main one first."""


def match_log_rows(run: Run, graph: Graph) -> Run:
    """The run joined to the graph and named after it; else as it was, with a warning."""
    rows = [n for n, kernel in enumerate(run.kernels) if _is_product(kernel)]
    attempts = (("name", _by_name), ("shape and order", _by_shape), ("order alone", _by_order))
    best: Places = {}
    for way, attempt in attempts:
        places = attempt(run, graph)
        if _fits(run, graph, rows, places):
            return _joined(run, graph, _filled(run.kernels, graph, places), way)
        if way == "name" and _is_fragment(run, graph, rows, places):
            warning = f"The log is partial: it has only some of the layers of {graph.name}."
            run = replace(run, partial=True, warnings=(*run.warnings, warning))
            return _joined(run, graph, places, way)
        best = max(best, places, key=lambda some: len(some.keys() & rows))
    products = sum(op.kind in CONTRACTIONS for op in graph.ops)
    if len(rows) == products and _cut_names_fit([run.kernels[n].name for n in rows], graph):
        note = (
            f"The log cuts names short, so no row is matched to {graph.name}. Their starts and "
            "their number fit it, so its MACs are used; check that its input size is the one "
            "timed. The CSV of benchmark_app -report_type average_counters has whole names."
        )
        return replace(run, model=graph.name, notes=(*run.notes, note))
    warning = (
        f"{graph.name} doesn't look like the log's model, so no row is matched to it and its "
        f"MACs are not used. It has {products:,} convolutions and matrix products; the log has "
        f"{len(rows):,}, of which {len(best.keys() & rows):,} fit one. Give the file that was "
        "converted, at the same input size (-i), or give --macs."
    )
    return replace(run, warnings=(*run.warnings, warning))


def _cut_names_fit(names: Sequence[str], graph: Graph) -> bool:
    """OpenVINO prints the first 16 characters, which the layers of a block have in common."""
    cut, keys = [name for name in names if name.endswith("...")], _names(graph)
    known = {name for name in set(cut) if _looked_up(name, keys) or _starting(_key(name), keys)}
    return bool(cut) and sum(name in known for name in cut) >= NEARLY_ALL * len(cut)


def _starting(start: str, names: dict[str, list[int]]) -> list[int]:
    return list({place for key, some in names.items() if key.startswith(start) for place in some})


def _is_product(kernel: Kernel) -> bool:
    return kernel.kind in CONTRACTIONS and not kernel.inserted


def _fits(run: Run, graph: Graph, rows: Sequence[int], places: Places) -> bool:
    """Nearly all the log's products are in the model and, unless it is cut, the reverse."""
    if not places or sum(number in places for number in rows) < NEARLY_ALL * len(rows):
        return False
    if run.partial:
        return len(places) >= min(3, len(run.kernels))
    macs = [one.macs if (one := cost(op)) else 0 for op in graph.ops]
    found = sum(macs[place] for place in {place for some in places.values() for place in some})
    if any(kernel.kind == "attention" for kernel in run.kernels):  # its products are fused away
        found += sum(n for n, op in zip(macs, graph.ops, strict=True) if _is_unweighted(op))
    return found >= NEARLY_ALL * sum(macs)


def _is_fragment(run: Run, graph: Graph, rows: Sequence[int], places: Places) -> bool:
    """ncnn prints no total, so only the model can show that its log is cut."""
    unbounded = run.runtime == "ncnn" and run.total_us is None
    return unbounded and _fits(replace(run, partial=True), graph, rows, places)


def _is_unweighted(op: Op) -> bool:
    return all(tensor.role == "activation" for tensor in op.inputs)


def _by_name(run: Run, graph: Graph) -> Places:
    names, places = _names(graph), {}
    for number, kernel in enumerate(run.kernels):
        nameless = kernel.inserted or kernel.name.partition("_token_")[0] == kernel.op
        pieces = [] if nameless else _PIECES.split(kernel.name[:MAX_NAME])
        named = [place for piece in pieces for place in _looked_up(piece.strip(), names)]
        main = next((at for place in named if (at := _main(kernel, place, graph, names)) >= 0), -1)
        if main >= 0 and _same_size(kernel, graph.ops[main]):
            others = [place for place in named if graph.ops[place].kind not in CONTRACTIONS]
            places[number] = [main, *(others if len(pieces) > 1 else ())]
    return places


def _key(name: str) -> str:
    """Converters replace the punctuation in names."""
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _names(graph: Graph) -> dict[str, list[int]]:
    """Operators by their own names, their results', their weights' and their module paths."""
    names: dict[str, list[int]] = defaultdict(list)
    for place, op in enumerate(graph.ops):
        spellings = [op.name, *(tensor.name for tensor in op.outputs)]
        if op.kind in CONTRACTIONS:
            spellings += [t.base or t.name for t in op.inputs if t.role == "weight"]
        for key in dict.fromkeys(map(_key, spellings)):
            names[key].append(place)
        if op.path and op.kind != "view":
            names[f"/{op.path}"].append(place)
    return dict(names)


def _looked_up(piece: str, names: dict[str, list[int]]) -> list[int]:
    """The longest spelling that the model knows decides, and it must name one operator."""
    for spelling in _spellings(piece) if piece else ():
        if found := names.get(_key(spelling)):
            return found if len(found) == 1 else []
    for spelling in _spellings(piece) if "/" in piece else ():
        if found := names.get(f"/{_module_path(spelling)}"):
            return found if len(found) == 1 else []
    if piece.endswith("...") and len(start := _key(piece)) >= 10:
        found = _starting(start, names)
        return found if len(found) == 1 else []
    return []


def _spellings(piece: str) -> Iterator[str]:
    """With fewer and fewer of the endings that converters add; "Conv_12" keeps its number."""
    forms = list(dict.fromkeys((piece, _PREFIX.sub("", piece))))
    yield from forms
    for _ in range(MAX_ENDINGS):
        forms = [form for form in forms if not re.fullmatch(r"[A-Za-z]+_\d+", form)]
        forms = [short for form in forms if (short := _ENDING.sub("", form)) != form]
        yield from forms


def _module_path(name: str) -> str:
    """ "/layer1/layer1.0/conv1/Conv" was exported from "layer1.0.conv1"."""
    parts = name.strip("/").split("/")[:-1]
    kept = [a for a, b in zip(parts, [*parts[1:], ""], strict=False) if not b.startswith(f"{a}.")]
    return ".".join(kept)


def _main(kernel: Kernel, place: int, graph: Graph, names: dict[str, list[int]]) -> int:
    """A fused product may be named after its last operator, so look upstream. -1 if none fits."""
    op = graph.ops[place]
    if not _is_product(kernel):
        return place if kernel.kind == "unknown" or op.kind not in CONTRACTIONS else -1
    if op.kind == "pooling" and "_2conv" in kernel.name:  # RKNN averages with a convolution
        return place
    for _ in range(4):
        if op.kind in CONTRACTIONS:
            return place
        makers = names.get(_key(op.inputs[0].name), ()) if op.inputs else ()
        if len(makers) != 1 or op.kind not in (
            "activation",
            "elementwise",
            "normalization",
            "quantize",
        ):
            break
        place, op = makers[0], graph.ops[makers[0]]
    return -1


def _same_size(kernel: Kernel, op: Op) -> bool:
    """Layouts differ, so only the elements are compared. A blocked layout pads the channels."""
    theirs = kernel.output_shapes[0] if kernel.output_shapes else None
    ours = op.outputs[0].shape if op.outputs else None
    if theirs is None or ours is None or prod(theirs) == prod(ours) or kernel.kind == "attention":
        return True
    padded = "nchwc" in kernel.name and len(theirs) == len(ours) == 4 and theirs[2:] == ours[2:]
    return padded and 0 < theirs[1] - ours[1] < MAX_PADDING


def _extents(shape: Shape | None) -> Shape | None:
    return None if shape is None else tuple(sorted(size for size in shape if size != 1))


def _by_shape(run: Run, graph: Graph) -> Places:
    """Products with equal shapes, and equal MACs where the log has them, pair off in order."""
    rows = [(n, kernel) for n, kernel in enumerate(run.kernels) if _is_product(kernel)]
    if run.partial:  # equal blocks repeat, and a fragment could be any of them
        return {}
    pools: dict[object, deque[int]] = defaultdict(deque)
    for place, op in enumerate(graph.ops):
        if op.kind in CONTRACTIONS and op.outputs:
            pools[_extents(op.outputs[0].shape)].append(place)
    places = {}
    for number, kernel in rows:
        pool = pools.get(_extents(kernel.output_shapes[0])) if kernel.output_shapes else None
        first = next((one for one in pool or () if _same_work(kernel, graph.ops[one])), None)
        if pool and first is not None:
            pool.remove(first)
            places[number] = [first]
    return places


def _same_work(kernel: Kernel, op: Op) -> bool:
    if kernel.macs and (found := cost(op)):
        return kernel.macs == found.macs
    window = kernel.details.get("kernel")
    if window and "kernel" in op.attrs and _extents(op.attrs["kernel"]) != _window(str(window)):
        return False
    if kernel.input_shapes and kernel.input_shapes[0] and op.inputs[0].elements:
        return prod(kernel.input_shapes[0]) == op.inputs[0].elements
    return True


def _window(text: str) -> Shape | None:
    return _extents(tuple(map(int, re.findall(r"\d{1,9}", text))))


def _by_order(run: Run, graph: Graph) -> Places:
    """For rows with no shapes: the same products and windowed pools, in the same order."""
    rows = [n for n, kernel in enumerate(run.kernels) if _is_product(kernel)]
    if run.partial or run.runtime not in IN_FILE_ORDER or len(rows) < 5:
        return {}
    if any(run.kernels[number].output_shapes or run.kernels[number].calls > 1 for number in rows):
        return {}
    theirs = [k.kind for k in run.kernels if _is_product(k) or k.kind == "pooling"]
    ours = [op.kind for op in graph.ops if op.kind in CONTRACTIONS or op.kind == "pooling"]
    products = [place for place, op in enumerate(graph.ops) if op.kind in CONTRACTIONS]
    if _outline(theirs) != _outline(ours):
        return {}
    return {number: [place] for number, place in zip(rows, products, strict=True)}


def _outline(kinds: Sequence[str]) -> str:
    """A global pool before the classifier may be a reduction, and a classifier a convolution."""
    letters = "".join("p" if kind == "pooling" else "c" for kind in kinds)
    return re.sub(r"p+(c?)$", r"\1", letters)


def _filled(kernels: Sequence[Kernel], graph: Graph, places: Places) -> Places:
    """Gives a row with no match the next operator of its kind, before the next product."""
    functions = {p[-1]: function for function, p in split_activations(Links(graph))}
    taken = {place for some in places.values() for place in some}
    filled, last = dict(places), None
    for number, kernel in enumerate(kernels):
        if number in places:
            last = places[number][0]
        elif _is_product(kernel):
            last = None
        elif last is not None and not kernel.inserted and kernel.kind not in ("view", "unknown"):
            for place in range(last + 1, min(last + 16, len(graph.ops))):
                op = graph.ops[place]
                if op.kind in CONTRACTIONS:
                    break
                if place not in taken and _is_like(kernel, op, functions.get(place)):
                    filled[number], last = [place], place
                    taken.add(place)
                    break
    return filled


def _is_like(kernel: Kernel, op: Op, ends: str | None) -> bool:
    """`ends` is the split activation whose last operator this is."""
    if kernel.function:
        alike = kernel.function in (ends, op.attrs.get("function"))
    else:
        alike = kernel.kind == op.kind
    return alike and _same_size(kernel, op)


def _joined(run: Run, graph: Graph, places: Places, way: str) -> Run:
    hints = [[_hint(graph.ops[at]) for at in places.get(n, ())] for n in range(len(run.kernels))]
    kernels = assign_kernels_to_ops(run.kernels, graph, hints)
    sharing: dict[int, int] = defaultdict(int)
    for kernel in kernels:
        if kernel.operators:
            sharing[kernel.operators[0]] += 1
    bits = DTYPE_BITS.get(as_precision(run.precision) or "")
    scale = min(bits / DTYPE_BITS[weights_precision(graph)], 1) if bits else 1
    kernels = tuple(
        _costed(before, after, scale, bool(after.operators) and sharing[after.operators[0]] > 1)
        for before, after in zip(run.kernels, kernels, strict=True)
    )
    own = [kernel for kernel in kernels if not kernel.inserted]
    hits = [kernel for kernel in own if kernel.operators]
    note = f"{len(hits):,} of {len(own):,} rows are matched to {graph.name} by {way}"
    if total := sum(kernel.time_us or 0 for kernel in own):
        note += f", with {units.percent(sum(k.time_us or 0 for k in hits) / total)} of their time"
    if way == "order alone":
        note += ". Neither names nor shapes confirm that, so check that this model was timed"
    elif not any(kernel.output_shapes for kernel in kernels):
        note += ". The log has no shapes, so check that the model's input size is the one timed"
    return replace(run, model=graph.name, kernels=kernels, notes=(*run.notes, f"{note}."))


def _hint(op: Op) -> str:
    return op.outputs[0].name if op.outputs else op.name


def _costed(before: Kernel, after: Kernel, scale: float, tiled: bool) -> Kernel:
    """The tiles of one operator keep their own costs, and bytes shrink with the precision."""
    if tiled:
        return replace(after, macs=before.macs, flops=before.flops, bytes_moved=None)
    return replace(after, bytes_moved=after.bytes_moved and round(after.bytes_moved * scale))

"""Matches the rows of a vendor's log to a model's operators: by name, else by shape and order.

A wrong match is worse than none. A name counts only if the kind and the size agree too, and no
row is matched unless the log and the model share nearly all their contractions.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import prod

from layerscope._analysis.adjacency import Adjacency
from layerscope._analysis.chips import as_precision
from layerscope._analysis.cost import cost
from layerscope._analysis.kernels import weights_precision
from layerscope._analysis.matching.by_hints import assign_kernels_to_ops
from layerscope._analysis.patterns import find_split_activations
from layerscope._base import units as units
from layerscope._records import CONTRACTIONS, DTYPE_BITS, Graph, Kernel, Op, Run, Shape, Traits

NEARLY_ALL = 0.9
MAX_NAME = 2000
MAX_ENDINGS = 8
MAX_PADDING = 32

_PIECES = re.compile(r" \+ | \|\| |[;,\[\]{}]|PWN\(|\)|\.\.\.(?=.)")
_FUSED_NAME = re.compile(r"\[([^;]*;.*)\](?::\d+)?")
_PREFIX = re.compile(r"^(?:[A-Za-z]\w*:(?!\d)|[a-z_]+?_at_|fused |[A-Z][A-Za-z]*_(?=[A-Z/]))")
_ENDING = re.compile(
    r"(?:[_:]\d+|_(?:nchwc|quant|token|tile\d+|2sdpa|2conv\d*|bn|new_reshape|(?:Conv|Add)[A-Z]\w*)"
    r"|/(?:WithoutBiases|fq_\w+|\w+Fusion|W\w*\.{3})?)$"
)

Matches = dict[int, list[int]]
"""For the index of a kernel, the indices of the operators that it covers, the main one first."""


def match_log_rows(run: Run, graph: Graph, traits: Traits) -> Run:
    """Match the run's rows to the graph and name it after the model, or else add a warning."""
    rows = [n for n, kernel in enumerate(run.kernels) if _is_contraction(kernel)]
    attempts = [_by_name, _by_shape, *([_by_order] if traits.in_file_order else [])]
    may_be_cut = traits.prints_no_total and run.total_us is None  # only the model can show it
    best: Matches = {}
    for attempt in attempts:
        matches = attempt(run, graph)
        if _covers_model(run, graph, rows, matches):
            return _assign_rows(run, graph, _fill_gaps(run.kernels, graph, matches), attempt)
        if (
            attempt is _by_name
            and may_be_cut
            and _covers_model(replace(run, partial=True), graph, rows, matches)
        ):
            warning = f"The log is partial: it has only some of the layers of {graph.name}."
            run = replace(run, partial=True, warnings=(*run.warnings, warning))
            return _assign_rows(run, graph, matches, attempt)
        best = max(best, matches, key=lambda group: len(group.keys() & rows))
    contractions = sum(op.kind in CONTRACTIONS for op in graph.ops)
    if len(rows) == contractions and _cut_names_fit([run.kernels[n].name for n in rows], graph):
        note = (
            f"The log cuts names short, so no row is matched to {graph.name}. Their starts and "
            "their number fit it, so its MACs are used; check that its input size is the one "
            "timed. The CSV of benchmark_app -report_type average_counters has whole names."
        )
        return replace(run, model=graph.name, notes=(*run.notes, note))
    warning = (
        f"{graph.name} doesn't look like the log's model, so no row is matched to it and its "
        f"MACs are not used. It has {contractions:,} convolutions and matrix "
        f"multiplications; the log has {len(rows):,}, of which {len(best.keys() & rows):,} fit "
        "one. Give the file that was converted, at the same input size (-i), or give --macs."
    )
    return replace(run, warnings=(*run.warnings, warning))


def _cut_names_fit(names: Sequence[str], graph: Graph) -> bool:
    """Check names that were cut short. OpenVINO's 16 characters are the same for a whole block."""
    cut, keys = [name for name in names if name.endswith("...")], _index_names(graph)
    known = {
        name
        for name in set(cut)
        if _find_by_name(name, keys) or _find_by_prefix(_normalize_name(name), keys)
    }
    return bool(cut) and sum(name in known for name in cut) >= NEARLY_ALL * len(cut)


def _find_by_prefix(start: str, names: dict[str, list[int]]) -> list[int]:
    return list(
        {op_index for key, group in names.items() if key.startswith(start) for op_index in group}
    )


def _is_contraction(kernel: Kernel) -> bool:
    return kernel.kind in CONTRACTIONS and not kernel.inserted


def _covers_model(run: Run, graph: Graph, rows: Sequence[int], matches: Matches) -> bool:
    """Whether the model has nearly all the log's contractions, and a whole log the model's."""
    if not matches or sum(index in matches for index in rows) < NEARLY_ALL * len(rows):
        return False
    if run.partial:
        return len(matches) >= min(3, len(run.kernels))
    macs = [found.macs if (found := cost(op)) else 0 for op in graph.ops]
    covered = sum(
        macs[op_index]
        for op_index in {op_index for group in matches.values() for op_index in group}
    )
    if any(
        kernel.kind == "attention" for kernel in run.kernels
    ):  # its contractions are fused into it
        covered += sum(n for n, op in zip(macs, graph.ops, strict=True) if _is_unweighted(op))
    return covered >= NEARLY_ALL * sum(macs)


def _is_unweighted(op: Op) -> bool:
    return all(tensor.role == "activation" for tensor in op.inputs)


def _by_name(run: Run, graph: Graph) -> Matches:
    names, matches = _index_names(graph), {}
    for index, kernel in enumerate(run.kernels):
        nameless = kernel.inserted or kernel.name.partition("_token_")[0] == kernel.op
        pieces = [] if nameless else _PIECES.split(kernel.name[:MAX_NAME])
        named = [op_index for piece in pieces for op_index in _find_by_name(piece.strip(), names)]
        if fused := _FUSED_NAME.fullmatch(kernel.name):  # a .tflite file has the name as a whole
            whole = names.get(_normalize_name(fused[1]), [])
            named = whole if len(whole) == 1 else named
        main = next(
            (
                match
                for op_index in named
                if (match := _find_main_op(kernel, op_index, graph, names)) >= 0
            ),
            -1,
        )
        if main >= 0 and _same_size(kernel, graph.ops[main]):
            others = [
                op_index for op_index in named if graph.ops[op_index].kind not in CONTRACTIONS
            ]
            matches[index] = [main, *(others if len(pieces) > 1 else ())]
    return matches


def _normalize_name(name: str) -> str:
    """Remove punctuation, which converters replace."""
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _index_names(graph: Graph) -> dict[str, list[int]]:
    """Index operators by their names, outputs, weights and module paths."""
    names: dict[str, list[int]] = defaultdict(list)
    for op_index, op in enumerate(graph.ops):
        spellings = [op.name, *(tensor.name for tensor in op.outputs)]
        if op.kind in CONTRACTIONS:
            spellings += [t.base or t.name for t in op.inputs if t.role == "weight"]
        for key in dict.fromkeys(map(_normalize_name, spellings)):
            names[key].append(op_index)
        if op.path and op.kind != "view":
            names[f"/{op.path}"].append(op_index)
    return dict(names)


def _find_by_name(piece: str, names: dict[str, list[int]]) -> list[int]:
    """Find the one operator with the longest spelling of this name that the model has."""
    for spelling in _spellings(piece) if piece else ():
        if found := names.get(_normalize_name(spelling)):
            return found if len(found) == 1 else []
    for spelling in _spellings(piece) if "/" in piece else ():
        if found := names.get(f"/{_module_path(spelling)}"):
            return found if len(found) == 1 else []
    if piece.endswith("...") and len(start := _normalize_name(piece)) >= 10:
        found = _find_by_prefix(start, names)
        return found if len(found) == 1 else []
    return []


def _spellings(piece: str) -> Iterator[str]:
    """Yield a name with fewer and fewer converters' endings. "Conv_12" keeps its number."""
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


def _find_main_op(kernel: Kernel, op_index: int, graph: Graph, names: dict[str, list[int]]) -> int:
    """Search upstream, as a fused kernel may be named after its last operator. -1 if none fits."""
    op = graph.ops[op_index]
    if not _is_contraction(kernel):
        return op_index if kernel.kind == "unknown" or op.kind not in CONTRACTIONS else -1
    if op.kind == "pooling" and "_2conv" in kernel.name:  # RKNN averages with a convolution
        return op_index
    for _ in range(4):
        if op.kind in CONTRACTIONS:
            return op_index
        makers = names.get(_normalize_name(op.inputs[0].name), ()) if op.inputs else ()
        if len(makers) != 1 or op.kind not in (
            "activation",
            "elementwise",
            "normalization",
            "quantize",
        ):
            break
        op_index, op = makers[0], graph.ops[makers[0]]
    return -1


def _same_size(kernel: Kernel, op: Op) -> bool:
    """Compare the numbers of elements, as layouts differ. A blocked layout pads the channels."""
    theirs = kernel.output_shapes[0] if kernel.output_shapes else None
    ours = op.outputs[0].shape if op.outputs else None
    if theirs is None or ours is None or prod(theirs) == prod(ours) or kernel.kind == "attention":
        return True
    padded = "nchwc" in kernel.name and len(theirs) == len(ours) == 4 and theirs[2:] == ours[2:]
    return padded and 0 < theirs[1] - ours[1] < MAX_PADDING


def _extents(shape: Shape | None) -> Shape | None:
    return None if shape is None else tuple(sorted(size for size in shape if size != 1))


def _by_shape(run: Run, graph: Graph) -> Matches:
    """Pair contractions in order if their shapes agree, and their MACs where the log has them."""
    rows = [(n, kernel) for n, kernel in enumerate(run.kernels) if _is_contraction(kernel)]
    if run.partial:  # equal blocks repeat, and a fragment could be any of them
        return {}
    pools: dict[object, deque[int]] = defaultdict(deque)
    for op_index, op in enumerate(graph.ops):
        if op.kind in CONTRACTIONS and op.outputs:
            pools[_extents(op.outputs[0].shape)].append(op_index)
    matches = {}
    for index, kernel in rows:
        pool = pools.get(_extents(kernel.output_shapes[0])) if kernel.output_shapes else None
        first = next(
            (candidate for candidate in pool or () if _same_work(kernel, graph.ops[candidate])),
            None,
        )
        if pool and first is not None:
            pool.remove(first)
            matches[index] = [first]
    return matches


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


def _by_order(run: Run, graph: Graph) -> Matches:
    """Pair rows without shapes if the contractions and pools come in the model's order."""
    rows = [n for n, kernel in enumerate(run.kernels) if _is_contraction(kernel)]
    if run.partial or len(rows) < 5:
        return {}
    if any(run.kernels[index].output_shapes or run.kernels[index].calls > 1 for index in rows):
        return {}
    theirs = [k.kind for k in run.kernels if _is_contraction(k) or k.kind == "pooling"]
    ours = [op.kind for op in graph.ops if op.kind in CONTRACTIONS or op.kind == "pooling"]
    contractions = [op_index for op_index, op in enumerate(graph.ops) if op.kind in CONTRACTIONS]
    if _outline(theirs) != _outline(ours):
        return {}
    return {index: [op_index] for index, op_index in zip(rows, contractions, strict=True)}


def _outline(kinds: Sequence[str]) -> str:
    """Spell kinds as letters. A final global pool is left out, as it may run as a reduction."""
    letters = "".join("p" if kind == "pooling" else "c" for kind in kinds)
    return re.sub(r"p+(c?)$", r"\1", letters)


def _fill_gaps(kernels: Sequence[Kernel], graph: Graph, matches: Matches) -> Matches:
    """Give an unmatched row the next operator of its kind, before the next contraction."""
    functions = {p[-1]: function for function, p in find_split_activations(Adjacency(graph))}
    taken = {op_index for group in matches.values() for op_index in group}
    filled, last = dict(matches), None
    for index, kernel in enumerate(kernels):
        if index in matches:
            last = matches[index][0]
        elif _is_contraction(kernel):
            last = None
        elif last is not None and not kernel.inserted and kernel.kind not in ("view", "unknown"):
            for op_index in range(last + 1, min(last + 16, len(graph.ops))):
                op = graph.ops[op_index]
                if op.kind in CONTRACTIONS:
                    break
                if op_index not in taken and _is_like(kernel, op, functions.get(op_index)):
                    filled[index], last = [op_index], op_index
                    taken.add(op_index)
                    break
    return filled


def _is_like(kernel: Kernel, op: Op, ends: str | None) -> bool:
    """Whether a row can be this operator. `ends` is the split activation that it ends, if any."""
    if kernel.function:
        alike = kernel.function in (ends, op.attrs.get("function"))
    else:
        alike = kernel.kind == op.kind
    return alike and _same_size(kernel, op)


def _assign_rows(
    run: Run, graph: Graph, matches: Matches, method: Callable[[Run, Graph], Matches]
) -> Run:
    hints = [
        [_hint(graph.ops[match]) for match in matches.get(n, ())] for n in range(len(run.kernels))
    ]
    kernels = assign_kernels_to_ops(run.kernels, graph, hints)
    sharing = Counter(kernel.operators[0] for kernel in kernels if kernel.operators)
    bits = DTYPE_BITS.get(as_precision(run.precision) or "")
    scale = min(bits / DTYPE_BITS.get(weights_precision(graph), 32), 1) if bits else 1
    kernels = tuple(
        _adjust_costs(
            before, after, scale, bool(after.operators) and sharing[after.operators[0]] > 1
        )
        for before, after in zip(run.kernels, kernels, strict=True)
    )
    own = [kernel for kernel in kernels if not kernel.inserted]
    wording: dict[object, str] = {
        _by_name: "name",
        _by_shape: "shape and order",
        _by_order: "order alone",
    }
    hits = [kernel for kernel in own if kernel.operators]
    note = f"{len(hits):,} of {len(own):,} rows are matched to {graph.name} by {wording[method]}"
    if total := sum(kernel.time_us or 0 for kernel in own):
        note += f", with {units.percent(sum(k.time_us or 0 for k in hits) / total)} of their time"
    if method is _by_order:
        note += ". Neither names nor shapes confirm that, so check that this model was timed"
    elif not any(kernel.output_shapes for kernel in kernels):
        note += ". The log has no shapes, so check that the model's input size is the one timed"
    return replace(run, model=graph.name, kernels=kernels, notes=(*run.notes, f"{note}."))


def _hint(op: Op) -> str:
    return op.outputs[0].name if op.outputs else op.name


def _adjust_costs(before: Kernel, after: Kernel, scale: float, tiled: bool) -> Kernel:
    """Scale the bytes to the run's precision. The tiles of an operator keep their own costs."""
    if tiled:
        return replace(after, macs=before.macs, flops=before.flops, bytes_moved=None)
    return replace(after, bytes_moved=after.bytes_moved and round(after.bytes_moved * scale))

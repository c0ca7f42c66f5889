"""Builds the rows of a layer table, as a tree or as a ranking."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from layerscope._base.errors import LayerscopeError
from layerscope._records import Kernel, Layer, Model, Operator, Shape, View

MIN_REPEATS_TO_FOLD = 3


@dataclass(slots=True, eq=False)
class Row:
    """A layer, or operators that the layer `path` ran itself (`layer` is then None)."""

    path: str
    name: str
    label: str
    type: str
    settings: str
    input_shapes: tuple[Shape | None, ...]
    output_shapes: tuple[Shape | None, ...]
    params: int | None
    macs: int | None
    flops: int | None
    output_bytes: int | None
    bytes_read: int | None
    bytes_written: int | None
    live_bytes: int | None
    uncounted: int
    calls: int
    layer: Layer | None = None
    predicted_us: float | None = None
    depth: int = 0
    start: float = float("inf")  # the index of its first operator
    operators: list[int] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    fused_into: str | None = None
    children: "list[Row]" = field(default_factory=list)
    repeat: int = 1
    blocks: int = 1  # how many equal blocks the kernels come from, where those are folded

    @property
    def time_us(self) -> float | None:
        times = [kernel.time_us for kernel in self.kernels if kernel.time_us is not None]
        return sum(times) / self.blocks if times else None

    @property
    def gflops_per_s(self) -> float | None:
        flops, time_us = sum(kernel.flops or 0 for kernel in self.kernels), self.time_us
        return flops / self.blocks / time_us / 1000 if flops and time_us else None


SORT_KEYS: Mapping[str, Callable[[Row], float | None]] = {
    "macs": lambda row: row.macs,
    "flops": lambda row: row.flops,
    "params": lambda row: row.params,
    "time": lambda row: row.time_us,
    "predicted": lambda row: row.predicted_us,
    "memory": lambda row: row.output_bytes,
    "read": lambda row: row.bytes_read,
    "written": lambda row: row.bytes_written,
    "live": lambda row: row.live_bytes,
}


def check_view(view: View, *, timed: bool, predicted: bool = False) -> View:
    """Where times are only predicted, "time" means those."""
    if predicted and not timed and view.sort == "time":
        view = replace(view, sort="predicted")
    known = {"time": timed, "predicted": predicted}
    keys = [key for key in SORT_KEYS if known.get(key, True)]
    if view.sort is not None and view.sort not in keys:
        hint = " To sort by time, use layerscope profile." if view.sort == "time" else ""
        raise LayerscopeError(f"Can't sort by '{view.sort}'. Use {', '.join(keys)}.{hint}")
    if (view.depth or 0) < 0 or (view.top is not None and view.top < 1):
        raise LayerscopeError("--depth takes 0 or more and --top takes 1 or more.")
    return view


def is_ranking(view: View) -> bool:
    return view.sort is not None or view.top is not None


def table_rows(model: Model, kernels: Sequence[Kernel], view: View) -> list[Row]:
    """Return the rows that `view` asks for. No row of a ranking contains another one."""
    if not model.layers:
        return []
    builder = _RowBuilder(model, kernels)
    if view.ops:
        rows = [builder.operators_row([index]) for index in range(len(model.operators))]
    elif is_ranking(view):
        rows = list(_ranking_rows(builder.tree(), view.depth))
    else:
        rows = list(_walk(builder.tree(), view.depth, view.fold))
    if is_ranking(view):
        usual = "time" if kernels else "predicted" if model.prediction else "macs"
        key = SORT_KEYS.get(view.sort or usual, SORT_KEYS["macs"])
        rows = sorted(rows, key=lambda row: -(key(row) or 0))[: view.top]
    return rows


class _RowBuilder:
    def __init__(self, model: Model, kernels: Sequence[Kernel]) -> None:
        self._model = model
        self._kernels_by_operator: dict[int, list[Kernel]] = defaultdict(list)
        self._fused_into: dict[int, str] = {}
        for kernel in kernels:
            if kernel.operators and kernel.layers:
                self._kernels_by_operator[kernel.operators[0]].append(kernel)
                self._fused_into.update(dict.fromkeys(kernel.operators[1:], kernel.layers[0]))

    def tree(self) -> Row:
        own: dict[str, list[int]] = defaultdict(list)
        for index, operator in enumerate(self._model.operators):
            own[operator.path].append(index)
        rows = {layer.path: _layer_row(layer, self._model.name) for layer in self._model.layers}
        for layer in reversed(self._model.layers):  # children come before their parent
            row = rows[layer.path]
            row.children.reverse()
            self._add_operators(row, layer, own[layer.path])
            if layer.parent in rows:
                rows[layer.parent].children.append(row)
        return rows[self._model.layers[0].path]

    def _add_operators(self, row: Row, layer: Layer, indices: list[int]) -> None:
        self._add_times(row, indices)
        for child in row.children:
            row.kernels += child.kernels
            row.operators += child.operators
            row.start = min(row.start, child.start)
        groups: dict[str, list[int]] = defaultdict(list)
        for index in indices:
            operator = self._model.operators[index]
            if (
                operator.kind != "view"
                or operator.predicted_us
                or index in self._kernels_by_operator
            ):
                groups[operator.op].append(index)
        working = {op for op, group in groups.items() if self._model.operators[group[0]].flops != 0}
        if row.children or len(working) > 1 or not layer.depth:
            row.children += map(self.operators_row, groups.values())
            row.children.sort(key=lambda child: child.start)
        for child in row.children:
            child.depth = row.depth + 1

    def operators_row(self, indices: Sequence[int]) -> Row:
        ops = [self._model.operators[index] for index in indices]
        first = ops[0]
        label = f"({first.op.removeprefix('aten.')})"
        row = Row(
            path=first.path,
            name=f"{first.path} {label}".lstrip(),
            label=label,
            type=first.kind,
            settings=first.settings,
            input_shapes=first.input_shapes,
            output_shapes=first.output_shapes,
            params=None,
            macs=_total(ops, "macs"),
            flops=_total(ops, "flops"),
            output_bytes=first.bytes_written,
            bytes_read=_total(ops, "bytes_read"),
            bytes_written=_total(ops, "bytes_written"),
            live_bytes=max((op.live_bytes or 0 for op in ops), default=0) or None,
            uncounted=sum(op.macs is None for op in ops),
            calls=len(ops),
            predicted_us=sum(op.predicted_us or 0 for op in ops) or None,
        )
        self._add_times(row, indices)
        return row

    def _add_times(self, row: Row, indices: Sequence[int]) -> None:
        row.operators += indices
        for index in indices:
            row.start = min(row.start, index)
            row.kernels += self._kernels_by_operator.get(index, ())
            if row.fused_into is None:
                row.fused_into = self._fused_into.get(index)


def _total(ops: Sequence[Operator], figure: str) -> int | None:
    known = [value for op in ops if (value := getattr(op, figure)) is not None]
    return sum(known) if known else None


def layer_label(layer: Layer) -> str:
    """Return a layer's name inside its parent."""
    inside = layer.path.removeprefix(layer.parent or "")
    label = inside[1:] if layer.parent and inside[:1] in (".", "/") else inside
    return label or layer.path or "(model)"


def find_lineages(layers: Sequence[Layer]) -> dict[str, tuple[str, ...]]:
    """Map each path to the paths from the outermost block down to it, without the model's."""
    found: dict[str, tuple[str, ...]] = {}
    for layer in layers:
        found[layer.path] = () if layer.parent is None else (*found[layer.parent], layer.path)
    return found


def _layer_row(layer: Layer, model_name: str) -> Row:
    return Row(
        path=layer.path,
        name=layer.path or model_name,
        label=layer_label(layer),
        type=layer.type,
        settings=layer.settings,
        input_shapes=layer.input_shapes,
        output_shapes=layer.output_shapes,
        params=layer.params,
        macs=layer.macs,
        flops=layer.flops,
        output_bytes=layer.output_bytes,
        bytes_read=layer.bytes_read,
        bytes_written=layer.bytes_written,
        live_bytes=layer.live_bytes,
        uncounted=layer.uncounted,
        calls=layer.calls,
        layer=layer,
        predicted_us=layer.predicted_us,
        depth=layer.depth,
    )


def _walk(row: Row, depth: int | None, fold: bool) -> Iterator[Row]:
    yield row
    if depth is None or row.depth < depth:
        for child in _fold_repeats(row.children) if fold else row.children:
            yield from _walk(child, depth, fold)


def _ranking_rows(row: Row, depth: int | None) -> Iterator[Row]:
    if row.depth == depth or not any(child.layer or not row.depth for child in row.children):
        yield row
        return
    if row.layer and row.layer.own_params:
        name = f"{row.path} (own weights)".lstrip()
        yield Row(
            row.path, name, name, "", "", (), (), row.layer.own_params, 0, 0, 0, 0, 0, 0, 0, 1
        )
    for child in row.children:
        yield from _ranking_rows(child, depth)


def _fold_repeats(siblings: list[Row]) -> Iterator[Row]:
    """Replace each run of equal numbered blocks by its first block."""
    for _, same in groupby(siblings, key=_fold_key):
        first, *rest = same
        if len(rest) + 1 < MIN_REPEATS_TO_FOLD:
            yield from (first, *rest)
        else:
            first.repeat = len(rest) + 1
            for other in rest:
                _add_block(first, other)
            yield first


def _add_block(row: Row, equal: Row) -> None:
    """Add an equal block's kernels to a row and its parts, whose times become means."""
    row.kernels += equal.kernels
    row.blocks += equal.blocks
    for part, other in zip(row.children, equal.children, strict=True):
        _add_block(part, other)


def _fold_key(row: Row) -> Hashable:
    numbered = re.fullmatch(r"(.*?)\d+", row.label)
    return (numbered[1], _signature(row)) if numbered and row.layer else id(row)


def _signature(row: Row) -> Hashable:
    figures = (row.type, row.settings, row.output_shapes, row.params, row.macs, row.flops)
    return figures, row.calls, tuple(map(_signature, row.children))

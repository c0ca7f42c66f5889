"""Builds torchstat's table from a profile."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple

import layerscope
from layerscope._base.errors import LayerscopeError, RunError, require
from layerscope._records import Layer, Model, Operator, Run, Shape
from layerscope.compat._torchstat_costs import cost_of

if TYPE_CHECKING:
    from torch import nn

_WARMUP_RUNS, _RUNS = 1, 3


class _Figures(NamedTuple):
    params: float
    megabytes: float
    madd: float
    flops: float
    read: float
    written: float
    time_us: float


class _Row(NamedTuple):
    name: str
    input_shape: str
    output_shape: str
    figures: _Figures


def report(module: "nn.Module", input_size: Sequence[int], granularity: int) -> str:
    _check_arguments(module, input_size, granularity)
    found = layerscope.profile(module, (1, *input_size), warmup=_WARMUP_RUNS, runs=_RUNS)
    (model,), (run,) = found.models, found.runs
    if run.error:
        raise RunError(run.error)
    rows = list(_LayerTree(module, model, run).rows("", granularity))
    unknown = [
        f"{item.op} is not counted, so the totals are lower bounds." for item in model.uncounted
    ]
    return "\n".join([*unknown, *_format_table(rows), ""])


def _check_arguments(module: "nn.Module", input_size: object, granularity: object) -> None:
    if not isinstance(module, require("torch", "torch").nn.Module):
        raise LayerscopeError(f"A {type(module).__name__} is not a model. Give a torch.nn.Module.")
    sizes = input_size if isinstance(input_size, list | tuple) else [None]
    if not all(isinstance(size, Integral) for size in sizes):
        raise LayerscopeError("input_size is one shape with no batch, such as (3, 224, 224).")
    if not isinstance(granularity, int) or granularity < 1:
        raise LayerscopeError(f"query_granularity is 1 or more, not {granularity}.")


def _sum_figures(figures: Sequence[_Figures]) -> _Figures:
    return _Figures(*(sum(item[n] for item in figures) for n in range(len(_Figures._fields))))


class _LayerTree:
    """The layers in the order in which they were defined, as torchstat lists them."""

    def __init__(self, module: "nn.Module", model: Model, run: Run) -> None:
        self._modules = dict(getattr(module, "_orig_mod", module).named_modules())
        self._layers = {layer.path: layer for layer in model.layers}
        self._children: dict[str | None, list[str]] = defaultdict(list)
        for path in dict.fromkeys((*self._modules, *self._layers)):
            if path in self._layers:
                self._children[self._layers[path].parent].append(path)
        self._operators: dict[str, list[Operator]] = defaultdict(list)
        for operator in model.operators:
            self._operators[operator.path].append(operator)
        self._times: dict[str | None, float] = defaultdict(float)
        for kernel in run.kernels:
            self._times[next(iter(kernel.layers), None)] += kernel.time_us or 0

    def rows(self, path: str, granularity: int) -> Iterator[_Row]:
        """Yield the rows. A layer with at most `granularity` levels becomes one row."""
        if self._height(path) <= granularity:
            figures = _sum_figures(
                [self._own_figures(item) for item in self._paths_with_rows(path)]
            )
            name = path or ("root" if self._children[path] else "")
            yield self._row(name, path, figures)
            return
        if self._has_own_row(path):
            yield self._row(path or "root", path, self._own_figures(path))
        for child in self._children[path]:
            yield from self.rows(child, granularity)

    def _height(self, path: str) -> int:
        return 1 + max(map(self._height, self._children[path]), default=0)

    def _has_own_row(self, path: str) -> bool:
        """Return whether the layer is a leaf, or a parent with its own weights or MACs."""
        layer = self._layers[path]
        return not self._children[path] or bool(layer.own_params or layer.own_macs)

    def _paths_with_rows(self, path: str) -> Iterator[str]:
        if self._has_own_row(path):
            yield path
        for child in self._children[path]:
            yield from self._paths_with_rows(child)

    def _own_figures(self, path: str) -> _Figures:
        layer, operators = self._layers[path], self._operators[path]
        costs = [cost_of(operator, self._modules.get(path)) for operator in operators]
        madd, flops, read, written = (sum(cost[n] for cost in costs) for n in range(4))
        megabytes = 4 * _output_values(layer, operators) / 2**20
        return _Figures(layer.own_params, megabytes, madd, flops, read, written, self._times[path])

    def _row(self, name: str, path: str, figures: _Figures) -> _Row:
        layer = self._layers[path]
        return _Row(
            name, _shape_text(layer.input_shapes), _shape_text(layer.output_shapes), figures
        )


def _output_values(layer: Layer, operators: Sequence[Operator]) -> int:
    """Count the outputs of all calls. Sizes may differ, so read each call's last operator."""
    shapes = [layer.output_shapes] * layer.calls
    if layer.calls > 1 and operators and len(operators) % layer.calls == 0:
        each = len(operators) // layer.calls
        shapes = [operator.output_shapes for operator in operators[each - 1 :: each]]
    return sum(prod(outputs[0]) for outputs in shapes if outputs and outputs[0] is not None)


def _shape_text(shapes: Sequence[Shape | None]) -> str:
    sizes = (shapes[0] or ())[1:] if shapes else (0, 0, 0)
    return " ".join(f"{size:3}" for size in sizes)


def _format_table(rows: Sequence[_Row]) -> list[str]:
    total = _sum_figures([row.figures for row in rows])
    cells = [_cells(row, total.time_us) for row in (*rows, _Row(" ", " ", " ", total))]
    index = ["", *map(str, range(len(rows))), "total"]
    columns = [[label.ljust(max(map(len, index))) for label in index]]
    for head in cells[0]:
        texts = [head, *(f" {row[head]}" for row in cells)]
        columns.append([text.rjust(max(map(len, texts))) for text in texts])
    table = [" ".join(line) for line in zip(*columns, strict=True)]
    return [
        *table,
        "=" * len(table[0]),
        f"Total params: {total.params:,}",
        "-" * len(table[0]),
        f"Total memory: {total.megabytes:.2f}MB",
        f"Total MAdd: {_format_with_prefix(total.madd, 1000)}MAdd",
        f"Total Flops: {_format_with_prefix(total.flops, 1000)}Flops",
        f"Total MemR+W: {_format_with_prefix(total.read + total.written, 1024)}B",
    ]


def _cells(row: _Row, whole_us: float) -> dict[str, str]:
    """Format a row. Like pandas in torchstat, put a space before a numeric column's heading."""
    figures = row.figures
    return {
        "module name": row.name,
        "input shape": row.input_shape,
        "output shape": row.output_shape,
        " params": f"{figures.params:.1f}",
        "memory(MB)": f"{figures.megabytes:.2f}",
        "MAdd": f"{figures.madd:,}.0",
        "Flops": f"{figures.flops:,}.0",
        " MemRead(B)": f"{figures.read:.1f}",
        " MemWrite(B)": f"{figures.written:.1f}",
        "duration[%]": f"{figures.time_us / (whole_us or 1):.2%}",
        " MemR+W(B)": f"{figures.read + figures.written:.1f}",
    }


def _format_with_prefix(value: float, base: int) -> str:
    power = max((n for n in range(5) if value >= base**n), default=0)
    return f"{round(value / base**power, 2)}{' KMGT'[power]}" if power else str(value)

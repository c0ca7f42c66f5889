"""Builds the data for the layer table, the icicle and the graph."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from layerscope._analysis.rollup import kind_label
from layerscope._base import units
from layerscope._records import Kernel, Model, ReportData, Run, run_title
from layerscope._render.blocks import printable
from layerscope._render.dataflow import has_graph
from layerscope._render.document import detailed_models, matched_run
from layerscope._render.html.figures import Cell, LayerFigures
from layerscope._render.html.graph import build_graph
from layerscope._render.sections.generation import phase_runs
from layerscope._render.sections.kernels import unmatched_label

Cells = dict[str, Cell]
_EXACT_IN_JAVASCRIPT = 2**53


class Tree(NamedTuple):
    """The rows of a model or a run. `findings` maps a finding's index to its rows' indices."""

    name: str
    columns: dict[str, list[Cell]]
    findings: dict[int, list[int]]
    layered: bool = False
    graph: dict[str, object] | None = None


def build_trees(report: ReportData) -> list[Tree]:
    """Return a tree for each model that has layers, and for each run that has only kernels."""
    models = [model for model in detailed_models(report) or report.models if model.layers]
    matched = [matched_run(report, model) for model in models]
    trees = [_model_tree(report, model, run) for model, run in zip(models, matched, strict=True)]
    if report.candidates or phase_runs(report):  # the result, or the decoding step, comes first
        trees.reverse()
    return trees + [
        _tree(run_title(run), report, run, [*_kernel_rows(run.kernels, kind_label)], {})
        for run in report.runs
        if run.kernels and not any(run is other for other in matched)
    ]


def _model_tree(report: ReportData, model: Model, run: Run | None) -> Tree:
    is_first = model is report.models[0]
    figures = LayerFigures(model, run, _layer_errors(report) if is_first else {})
    rows = [*figures.cells, *_kernel_rows(run.kernels if run else (), _unmatched)]
    findings = {
        index: figures.rows_of_finding(finding)
        for index, finding in enumerate(report.findings)
        if (is_first if finding.run is None else report.runs[finding.run] is run)
    }
    side = ("Before: " if is_first else "After: ") if report.comparison else ""
    name = side * (len(report.models) == 2) + model.name
    graph = build_graph(figures) if has_graph(model) else None
    return _tree(name, report, run, rows, findings)._replace(layered=True, graph=graph)


def _layer_errors(report: ReportData) -> dict[str, float]:
    rows = report.comparison.layer_errors if report.comparison else ()
    return {row.path: row.own for row in rows if row.own is not None}


def _tree(
    name: str,
    report: ReportData,
    run: Run | None,
    rows: list[Cells],
    found: Mapping[int, list[int]],
) -> Tree:
    kernel_rows = {row["kernel"]: index for index, row in enumerate(rows) if "kernel" in row}
    findings = {}
    for index, finding in enumerate(report.findings):
        is_own = finding.run is not None and report.runs[finding.run] is run
        kernels = [kernel_rows[k] for k in finding.kernels if is_own and k in kernel_rows]
        if chosen := found.get(index, []) + kernels:
            findings[index] = chosen
    return Tree(printable(name), _to_columns(rows), findings)


def _to_columns(rows: list[Cells]) -> dict[str, list[Cell]]:
    """Store rows by column, which is smaller and quicker to parse. An empty cell becomes 0."""
    keys = dict.fromkeys(key for row in rows for key in row if key != "kernel")
    columns = {key: [_encode(row.get(key)) for row in rows] for key in keys}
    return {key: cells for key, cells in columns.items() if any(cells) or key == "depth"}


def _encode(cell: Cell) -> Cell:
    """Send a count that is too large for JavaScript's numbers as text."""
    if isinstance(cell, str) or (isinstance(cell, int) and cell > _EXACT_IN_JAVASCRIPT):
        return printable(str(cell)) or 0
    return cell or 0


def _unmatched(kernel: Kernel) -> str | None:
    return None if kernel.layers else unmatched_label(kernel)


def _kernel_rows(
    kernels: Sequence[Kernel], group_of: Callable[[Kernel], str | None]
) -> Iterator[Cells]:
    """Yield a row for each group and then its kernels' rows. Kernels in no group are left out."""
    groups: dict[str, list[Cells]] = defaultdict(list)
    for index, kernel in enumerate(kernels):
        if (name := group_of(kernel)) is not None:
            groups[name].append(_kernel_row(index, kernel))
    for name, rows in groups.items():
        sums = {
            key: sum(value for row in rows if isinstance(value := row[key], int | float))
            for key in ("time", "cycles", "macs")
        }
        yield {"depth": 0, "label": name, "settings": units.plural(len(rows), "kernel"), **sums}
        yield from rows


def _kernel_row(index: int, kernel: Kernel) -> Cells:
    return {
        "depth": 1,
        "label": kernel.name,
        "kernel": index,
        "kind": kernel.kind,
        "type": kernel.op,
        "unit": kernel.unit,
        "precision": kernel.dtype,
        "output": units.shapes(kernel.output_shapes),
        "macs": kernel.macs,
        "cycles": kernel.cycles,
        "time": kernel.time_us,
    }

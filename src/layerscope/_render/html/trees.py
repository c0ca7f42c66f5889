"""The data behind the layer table and the icicle: rows in depth-first order."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from layerscope._analysis.rollup import kind_label
from layerscope._base import units as units
from layerscope._records import Kernel, Model, ReportData, Run, View, run_title
from layerscope._render.blocks import printable
from layerscope._render.document import detailed_model, matched_run
from layerscope._render.rows import Row, table_rows
from layerscope._render.sections.kernels import unmatched_label

Node = dict[str, str | float | None]
Numbered = tuple[int, Kernel]
_EXACT_IN_JAVASCRIPT = 2**53


def trees(report: ReportData) -> list[dict[str, object]]:
    """One for each model that has layers, and for each run whose kernels are on none."""
    only = detailed_model(report)
    models = [only] if only else [model for model in report.models if model.layers]
    found, shown = [], []
    for model in models:
        run = matched_run(report, model)
        shown.append(run)
        found.append(_tree(model.name, report, run, _layer_nodes(model, run)) | {"layered": True})
    for run in report.runs:
        if run.kernels and not any(run is other for other in shown):
            nodes = _kernel_nodes(list(enumerate(run.kernels)), kind_label)
            found.append(_tree(run_title(run), report, run, nodes))
    return found


def _tree(
    name: str, report: ReportData, run: Run | None, nodes: Iterator[Node]
) -> dict[str, object]:
    index = next((index for index, other in enumerate(report.runs) if other is run), None)
    return {"name": printable(name), "run": index, "rows": list(map(_compact, nodes))}


def _compact(node: Node) -> Node:
    """Empty cells are left out, and a count too large for JavaScript's numbers goes as text."""
    cells = {key: value for key, value in node.items() if value or key in ("depth", "kernel")}
    for key, value in cells.items():
        if isinstance(value, str) or (value or 0) > _EXACT_IN_JAVASCRIPT:
            cells[key] = printable(str(value))
    return cells


def _layer_nodes(model: Model, run: Run | None) -> Iterator[Node]:
    kernels = run.kernels if run else ()
    yield from map(_layer_node, table_rows(model, kernels, View(fold=False)))
    loose = [(index, kernel) for index, kernel in enumerate(kernels) if not kernel.layers]
    yield from _kernel_nodes(loose, unmatched_label)


def _layer_node(row: Row) -> Node:
    return {
        "depth": row.depth,
        "label": row.label,
        "path": row.path,
        "own": int(row.layer is None),
        "type": row.type,
        "settings": row.settings,
        "input": units.shapes(row.input_shapes, 1),
        "output": units.shapes(row.output_shapes),
        "params": row.params,
        "macs": row.macs,
        "flops": row.flops,
        "memory": row.bytes_written,
        "uncounted": row.uncounted,
        "time": row.time_us,
        "rate": row.gflops_per_s,
        "fused": None if row.kernels else row.fused_into,
    }


def _kernel_nodes(kernels: Sequence[Numbered], group_of: Callable[[Kernel], str]) -> Iterator[Node]:
    groups: dict[str, list[Numbered]] = defaultdict(list)
    for index, kernel in kernels:
        groups[group_of(kernel)].append((index, kernel))
    for name, members in groups.items():
        nodes = [_kernel_node(index, kernel) for index, kernel in members]
        sums = {
            key: sum(float(node[key] or 0) for node in nodes) for key in ("time", "cycles", "macs")
        }
        yield {"depth": 0, "label": name, "settings": f"{len(nodes)} kernels", **sums}
        yield from nodes


def _kernel_node(index: int, kernel: Kernel) -> Node:
    return {
        "depth": 1,
        "label": kernel.name,
        "kernel": index,
        "type": kernel.op,
        "settings": " ".join(filter(None, (kernel.unit, kernel.dtype))),
        "output": units.shapes(kernel.output_shapes),
        "macs": kernel.macs,
        "cycles": kernel.cycles,
        "time": kernel.time_us,
    }

"""Computes the cells of a model's rows, which the table, the icicle and the graph share."""

from collections.abc import Iterable, Mapping, Sequence

from layerscope._base import units
from layerscope._records import Finding, Model, Run, View
from layerscope._render.dataflow import Dataflow
from layerscope._render.rows import Row, table_rows

Cell = str | float | None


class LayerFigures:
    """Holds a model's rows in depth-first order, and finds the row of a layer or an operator.

    `errors` has the output error that each layer adds by itself.
    """

    def __init__(self, model: Model, run: Run | None, errors: Mapping[str, float]) -> None:
        self.flow = Dataflow(model, run.kernels if run else ())
        self._errors = errors
        self._precisions = [self.flow.precision(index) for index in range(len(model.operators))]
        self.rows = table_rows(model, self.flow.kernels, View(fold=False))
        self.layer_row = {row.path: index for index, row in enumerate(self.rows) if row.layer}
        self.row_of = {op: index for index, row in enumerate(self.rows) for op in row.operators}
        self.cells = [self._row_cells(row) for row in self.rows]

    def of_operators(self, indices: Sequence[int]) -> dict[str, Cell]:
        """Sum up some operators. The precision is that of those with MACs, if any have MACs."""
        flow = self.flow
        operators = [flow.model.operators[index] for index in indices]
        heavy = [index for index in indices if flow.model.operators[index].macs] or indices
        kernels = filter(None, map(flow.kernel, indices))
        return {
            "time": sum(flow.time_us.get(index, 0) for index in indices) or None,
            "predicted": sum(operator.predicted_us or 0 for operator in operators) or None,
            "macs": sum(operator.macs or 0 for operator in operators) or None,
            "precision": _common(self._precisions[index] for index in heavy),
            "unit": _common(kernel.unit for kernel in kernels),
            "error": max((self._errors.get(op.path, 0) for op in operators), default=0) or None,
        }

    def _row_cells(self, row: Row) -> dict[str, Cell]:
        operators = [self.flow.model.operators[index] for index in row.operators]
        main = max(operators, key=lambda op: (op.macs or 0, op.flops or 0), default=None)
        is_block = not row.depth or any(child.layer for child in row.children)
        cells = self.of_operators(row.operators) | {
            "depth": row.depth,
            "label": row.label,
            "path": None if row.layer and row.path == row.label else row.path,
            "own": int(row.layer is None),
            "kind": main.kind if main and not is_block else None,
            "type": row.type,
            "settings": row.settings,
            "input": units.shapes(row.input_shapes, 1),
            "output": units.shapes(row.output_shapes),
            "params": row.params,
            "flops": row.flops,
            "memory": row.bytes_written,
            "uncounted": row.uncounted,
            "rate": row.gflops_per_s,
            "fused": None if row.kernels or row.fused_into is None else row.fused_into or "(model)",
        }
        layer = self.rows[self.layer_row[row.path]]
        if row is not layer and not any(child.layer for child in layer.children):
            cells["error"] = None  # it was measured for the whole layer, and not for this operator
        return cells

    def rows_of_finding(self, finding: Finding) -> list[int]:
        """Return the narrowest rows that hold a finding's operators, and not their whole block."""
        kernels = [] if finding.run is None else [self.flow.kernels[k] for k in finding.kernels]
        named = {index for kernel in kernels for index in kernel.operators}
        numbers = {row: index for index, row in enumerate(self.rows)}
        found = []
        for index in (self.layer_row[path] for path in finding.layers if path in self.layer_row):
            children = self.rows[index].children
            own = [child for child in children if not child.layer]
            chosen = [child for child in own if not named.isdisjoint(child.operators)] or own
            whole = len(chosen) in (0, len(children)) and index > 0
            found += [index] if whole else [numbers[child] for child in chosen]
        return found


def _common(values: Iterable[str | None]) -> str | None:
    known = set(values) - {None}
    return "mixed" if len(known) > 1 else next(iter(known), None)

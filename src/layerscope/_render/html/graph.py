"""Splits a model's graph into groups that are small enough to draw one at a time.

A node is one call of a layer, one operator, or a range of neighbours in a group that is too large.
Opening a node shows the group of its parts.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from layerscope._base import units
from layerscope._records import Operator
from layerscope._render.blocks import printable
from layerscope._render.dataflow import Edge
from layerscope._render.html.figures import Cell, LayerFigures
from layerscope._render.html.layout import Layout, lay_out
from layerscope._render.rows import find_lineages

MAX_NODES = 60
MAX_PORTS = 4
"""More inputs or outputs of a group than this are drawn as one node."""


@dataclass(slots=True)
class _Node:
    """`path` is the layer that the node stands for. A range of nodes has `members`."""

    operators: list[int]
    path: str | None = None
    members: "list[_Node]" = field(default_factory=list)


def build_graph(figures: LayerFigures) -> dict[str, object]:
    """Return the groups, the outermost first, and the layouts that they share."""
    builder = _GraphBuilder(figures)
    return {"groups": builder.groups, "layouts": builder.layouts}


class _GraphBuilder:
    def __init__(self, figures: LayerFigures) -> None:
        self.groups: list[dict[str, object]] = []
        self.layouts: list[Layout] = []
        self._layout_ids: dict[object, int] = {}
        self._figures = figures
        self._flow = figures.flow
        model = figures.flow.model
        self._operators = model.operators
        self._lineages = find_lineages(model.layers)
        everything = list(range(len(model.operators)))
        self._hidden = {i for i in everything if _is_shape_arithmetic(model.operators[i])}
        self._outputs = {port.name: port.shape for port in model.outputs}
        self._readers: dict[int | None, list[tuple[int, Edge]]] = defaultdict(list)
        for index in self._drawn(everything):
            for edge in self._flow.edges[index]:
                self._readers[edge.source].append((index, edge))
        self._add_group(self._split(_Node(everything, model.layers[0].path)), None)

    def _drawn(self, operators: list[int]) -> list[int]:
        """Return the operators that are drawn. The others count only in their layers' figures."""
        return [index for index in operators if index not in self._hidden]

    def _split(self, node: _Node) -> list[_Node]:
        """Return the parts of a node, in running order. Levels with only one part are skipped."""
        parts = node.members or self._split_layer(node)
        while len(parts) == 1 and len(self._drawn(parts[0].operators)) > 1:
            parts = self._split_layer(parts[0])
        if len(parts) <= MAX_NODES:
            return parts
        size = MAX_NODES // 2
        while len(parts) > size * MAX_NODES:
            size *= MAX_NODES // 2
        ranges = (parts[start : start + size] for start in range(0, len(parts), size))
        return [_merge(members) for members in ranges]

    def _split_layer(self, node: _Node) -> list[_Node]:
        """Group a layer's operators by child layer.

        A child gets another node when it reads from a later one, as a shared ReLU does. So every
        edge leads forwards, and the group has no cycle.
        """
        depth = len(self._lineages[node.path or ""])
        parts: list[_Node] = []
        part_of: dict[int | None, int] = {}
        latest: dict[str, int] = {}
        for index in node.operators:
            child = next(iter(self._lineages[self._operators[index].path][depth : depth + 1]), None)
            last_read = max((part_of.get(e.source, 0) for e in self._flow.edges[index]), default=0)
            number = -1 if child is None else latest.get(child, -1)
            if number < last_read:
                number = len(parts)
                parts.append(_Node([], child))
            if child is not None:
                latest[child] = number
            parts[number].operators.append(index)
            part_of[index] = number
        return [part for part in parts if self._drawn(part.operators)]

    def _add_group(self, parts: list[_Node], parent: int | None) -> int:
        number = len(self.groups)
        part_of = {
            op: index for index, part in enumerate(parts) for op in self._drawn(part.operators)
        }
        inputs, edges, outputs = self._find_edges(part_of)
        first, last = _name_ports(inputs, "inputs"), _name_ports(outputs, "outputs")
        heads, tails = list(dict.fromkeys(first.values())), list(dict.fromkeys(last.values()))
        start, end = len(heads), len(heads) + len(parts)
        shapes: dict[tuple[int, int], dict[str, None]] = defaultdict(dict)
        for name, index, shape in inputs:
            shapes[heads.index(first[name]), start + index][shape] = None
        for source, index, shape in edges:
            shapes[start + source, start + index][shape] = None
        for name, index, shape in outputs:
            shapes[start + index, end + tails.index(last[name])][shape] = None
        links = tuple(sorted(shapes))
        group: dict[str, object] = {
            "parent": parent,
            "layout": self._add_layout(end + len(tails), links),
            "edges": [(*link, _join(list(shapes[link]))) for link in links],
        }
        self.groups.append(group)
        nodes = [self._describe(part, number) for part in parts]
        group["nodes"] = [*map(_port, heads), *nodes, *map(_port, tails)]
        return number

    def _find_edges(
        self, part_of: dict[int, int]
    ) -> tuple[list[tuple[str, int, str]], list[tuple[int, int, str]], list[tuple[str, int, str]]]:
        """Return the edges that enter the group, stay inside it, and leave it."""
        inputs, inside, outputs = [], [], []
        for index, part in part_of.items():
            for source, tensor, shape in self._flow.edges[index]:
                if source is None:
                    inputs.append((tensor, part, units.shape(shape)))
                elif source not in part_of and source not in self._hidden:
                    inputs.append((f"from {self._name(source)}", part, units.shape(shape)))
                elif part_of.get(source, part) != part:
                    inside.append((part_of[source], part, units.shape(shape)))
            outputs += [(name, part, shape) for name, shape in self._leaving(index, part_of)]
        return inputs, inside, outputs

    def _leaving(self, index: int, part_of: dict[int, int]) -> Iterator[tuple[str, str]]:
        for reader, edge in self._readers.get(index, ()):
            if reader not in part_of:
                yield f"to {self._name(reader)}", units.shape(edge.shape)
        for tensor in self._operators[index].outputs:
            if tensor in self._outputs:
                is_named = self._flow.model.framework != "pytorch"  # its tensors have no names
                yield tensor if is_named else "output", units.shape(self._outputs[tensor])

    def _name(self, index: int) -> str:
        operator = self._operators[index]
        return (
            self._figures.rows[self._figures.row_of[index]].name if operator.path else operator.op
        )

    def _add_layout(self, count: int, links: tuple[tuple[int, int], ...]) -> int:
        if (count, links) not in self._layout_ids:
            self._layout_ids[count, links] = len(self.layouts)
            self.layouts.append(lay_out(count, links))
        return self._layout_ids[count, links]

    def _describe(self, node: _Node, group: int) -> dict[str, Cell]:
        """Describe a node by its row of the table, and by the figures in which it differs."""
        figures, operators = self._figures, node.operators
        cells = figures.of_operators(operators)
        if node.members:
            span = f"{min(operators) + 1:,}–{max(operators) + 1:,}"
            cells |= {"label": f"nodes {span}", "type": f"from {self._name(operators[0])}"}
        else:
            row = (
                figures.row_of[operators[0]] if node.path is None else figures.layer_row[node.path]
            )
            if node.path is None:
                operator = self._operators[operators[0]]
                cells |= {"label": operator.op.removeprefix("aten."), "type": operator.kind}
                cells["error"] = figures.cells[row]["error"]
            cells = {k: v for k, v in cells.items() if v != figures.cells[row].get(k)}
            cells["row"] = row
        kernels = {self._flow.kernel_of.get(index) for index in operators}
        kernel = self._flow.kernel(operators[0])
        if len(kernels) == 1 and kernel and len(kernel.operators) > 1:
            cells["fusion"] = kernels.pop()
        if len(self._drawn(operators)) > 1:
            cells["inner"] = self._add_group(self._split(node), group)
        return {k: printable(v) if isinstance(v, str) else v for k, v in cells.items()}


def _is_shape_arithmetic(operator: Operator) -> bool:
    """Return whether an operator only computes sizes. An exported transformer has hundreds."""
    small = all(shape is not None and len(shape) <= 1 for shape in operator.output_shapes)
    return operator.kind == "view" and small and "float" not in (operator.dtype or "")


def _merge(members: list[_Node]) -> _Node:
    if len(members) == 1:
        return members[0]
    return _Node([index for member in members for index in member.operators], members=members)


def _name_ports(edges: Sequence[tuple[str, int, str]], plural: str) -> dict[str, str]:
    names = dict.fromkeys(name for name, _, _ in edges)
    return {name: f"{len(names)} {plural}" if len(names) > MAX_PORTS else name for name in names}


def _port(name: str) -> dict[str, Cell]:
    return {"label": printable(name), "port": 1}


def _join(shapes: list[str]) -> str:
    return shapes[0] + (f" +{len(shapes) - 1}" if len(shapes) > 1 else "")

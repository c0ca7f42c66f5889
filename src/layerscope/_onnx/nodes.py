"""Nodes as plain Python objects, with unique names and in an order that can run."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx

from layerscope._base.errors import LayerscopeError
from layerscope._records import MAX_OPERATORS


class Names:
    """Hands out each name once. A repeat gets a number: "Relu", "Relu#2"."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys(taken, 1)

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}#{self._uses[wanted]}"
        self._uses[name] = 1
        return name


class Node:
    """`op` is spelled with its domain, such as "com.microsoft.Gelu", unless that is ONNX's own."""

    __slots__ = ("attrs", "domain", "inputs", "name", "op", "outputs", "proto", "signature")

    def __init__(self, proto: onnx.NodeProto) -> None:
        self.proto = proto
        self.domain = "" if proto.domain == "ai.onnx" else proto.domain
        self.op = f"{self.domain}.{proto.op_type}" if self.domain else proto.op_type
        self.inputs: list[str] = proto.input[:]
        self.outputs: list[str] = proto.output[:]
        self.name: str = proto.name or next(filter(None, self.outputs), self.op)
        if isinstance(self.name, bytes):  # protobuf's way with text that is not UTF-8
            self.name = self.name.decode(errors="replace")
        self.attrs: dict[str, Any] = {}
        self.signature: tuple[bytes, ...] = ()
        if attributes := proto.attribute[:]:
            self.attrs = {item.name: _attribute(item) for item in attributes}
            if self.op not in ("Constant", "If", "Loop", "Scan"):
                self.signature = tuple([item.SerializeToString() for item in attributes])

    @property
    def graphs(self) -> list[onnx.GraphProto]:
        return [value for value in self.attrs.values() if type(value) is onnx.GraphProto]


_A = onnx.AttributeProto
# fmt: off
_FIELDS = {
    _A.FLOAT: "f", _A.INT: "i", _A.STRING: "s", _A.TENSOR: "t", _A.GRAPH: "g", _A.FLOATS: "floats",
    _A.INTS: "ints", _A.STRINGS: "strings", _A.SPARSE_TENSOR: "sparse_tensor", _A.TYPE_PROTO: "tp",
}
# fmt: on


def _attribute(attribute: onnx.AttributeProto) -> Any:
    field = _FIELDS.get(attribute.type)
    if not attribute.type:  # the first IR version gave attributes no type
        present = [item.name for item, _ in attribute.ListFields()]
        field = next((name for name in present if name in _FIELDS.values()), None)
    if field is None:
        return None
    value = getattr(attribute, field)
    if field == "s":
        return value.decode(errors="replace")
    return tuple(value[:]) if field in ("ints", "floats", "strings") else value


def named_nodes(protos: Sequence[onnx.NodeProto]) -> list[Node]:
    """The nodes in the file's order, each under a name of its own."""
    check_count(len(protos))
    nodes = [Node(proto) for proto in protos]
    if len({node.name for node in nodes}) < len(nodes):
        names = Names()
        for node in nodes:
            node.name = names.claim(node.name)
    return nodes


def check_count(operators: int) -> None:
    if operators > MAX_OPERATORS:
        raise LayerscopeError(
            f"The model has more than {MAX_OPERATORS:,} operators. Analyse a part of it, "
            "cut out with onnx.utils.extract_model."
        )


def defined_names(graph: onnx.GraphProto) -> set[str]:
    names = {item.name for item in (*graph.input, *graph.initializer)}
    names.update(sparse.values.name for sparse in graph.sparse_initializer)
    for node in graph.node:
        names.update(node.output[:])
    return names


def _dependencies(node: Node) -> Iterator[str]:
    """A node's inputs, and the outer values that its subgraphs read."""
    yield from node.inputs
    for graph in node.graphs if node.attrs else ():
        inner = {name for proto in graph.node for name in _dependencies(Node(proto))}
        yield from inner.union(item.name for item in graph.output) - defined_names(graph)


def in_running_order(nodes: list[Node]) -> list[Node]:
    """The file's own order, changed only as far as needed. Refuses a cycle."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    needs = [
        {producers[name] for name in _dependencies(node) if name in producers} for node in nodes
    ]
    if all(max(earlier) < index for index, earlier in enumerate(needs) if earlier):
        return nodes
    readers: list[list[int]] = [[] for _ in nodes]
    for index, earlier in enumerate(needs):
        for producer in earlier:
            readers[producer].append(index)
    ready, order = [index for index, earlier in enumerate(needs) if not earlier], []
    while ready:
        order.append(done := heapq.heappop(ready))
        for reader in readers[done]:
            needs[reader].remove(done)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        raise LayerscopeError(
            f"The graph has a cycle through the node {nodes[_on_cycle(needs)].name}, so it can "
            "never run. Export the model again."
        )
    return [nodes[index] for index in order]


def _on_cycle(needs: list[set[int]]) -> int:
    index, seen = next(index for index, left in enumerate(needs) if left), set()
    while index not in seen:
        seen.add(index)
        index = min(needs[index])
    return index


def name_in_callers(node: Node, callers: Sequence[Node]) -> str:
    """Name a node of a subgraph or a function after the nodes that hold it, outermost first."""
    name = node.name
    for caller in reversed(callers):
        if name.startswith("/"):  # already a full scope
            break
        name = f"{caller.name}/{name}"
    return name

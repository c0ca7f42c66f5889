"""Groups operators and weights by module path into the tree of layers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

from layerscope._analysis.cost import total_bytes
from layerscope._base.errors import LayerscopeError
from layerscope._records import Graph, Layer, Module, Operator, Shape, Tensor

MAX_DEPTH = 200


@dataclass(slots=True, eq=False)
class _Node:
    path: str
    module: Module | None
    lineage: "tuple[_Node, ...]" = ()  # the root first, the node itself last
    children: "list[_Node]" = field(default_factory=list)
    own: list[Operator] = field(default_factory=list)
    own_params: int = 0
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)


class _Tree:
    """The tree of layers. A node is made on first use, so siblings are in running order."""

    def __init__(self, graph: Graph) -> None:
        self._modules = {module.path: module for module in graph.modules}
        self.root = _Node("", self._modules.get(""))
        self.root.lineage = (self.root,)
        self._nodes = {"": self.root}

    def node(self, path: str, levels: int = 0) -> _Node:
        if (node := self._nodes.get(path)) is None:
            module = self._modules.get(path)
            above = module.parent if module and module.parent is not None else None
            parent = None
            if levels < MAX_DEPTH:
                parent = self.node(path.rpartition(".")[0] if above is None else above, levels + 1)
            if parent is None or len(parent.lineage) > MAX_DEPTH:
                raise depth_error(path)
            node = self._nodes[path] = _Node(path, module)
            node.lineage = (*parent.lineage, node)
            parent.children.append(node)
        return node


def depth_error(path: str) -> LayerscopeError:
    return LayerscopeError(
        f"Layers are nested more than {MAX_DEPTH} deep at {path[:80]}. "
        "Flatten the model or shorten its names."
    )


def build_layers(graph: Graph, operators: Sequence[Operator]) -> tuple[Layer, ...]:
    """The layers in depth-first order. `operators` are the costs of `graph.ops`."""
    tree = _Tree(graph)
    for operator in operators:
        tree.node(operator.path).own.append(operator)
    for module in graph.modules:
        tree.node(module.path)
    for weight in graph.weights:
        if not weight.buffer:
            tree.node(weight.path).own_params += prod(weight.shape)
    _find_boundaries(graph, tree)
    layers: list[Layer] = []
    _add_layers(tree.root, layers)
    return tuple(layers)


def _find_boundaries(graph: Graph, tree: _Tree) -> None:
    """Find each layer's inputs and outputs: the activations that enter it and leave it."""
    made_in: dict[str, tuple[_Node, ...]] = {}

    def cross(tensor: Tensor, target: tuple[_Node, ...]) -> None:
        origin = made_in.get(tensor.name, ())
        shared, limit = 0, min(len(origin), len(target))
        while shared < limit and origin[shared] is target[shared]:
            shared += 1
        for node in origin[shared:]:
            node.outputs[tensor.name] = tensor
        for node in target[shared:]:
            node.inputs[tensor.name] = tensor

    for op in graph.ops:
        lineage = tree.node(op.path).lineage
        for tensor in op.inputs:
            if tensor.role == "activation":
                cross(tensor, lineage)
        for tensor in op.outputs:
            made_in[tensor.name] = lineage
    for tensor in graph.outputs:
        cross(tensor, ())


def _add_layers(node: _Node, layers: list[Layer]) -> Layer:
    """Append the node's layer and then those beneath it, of which its figures are made."""
    index = len(layers)
    children = [_add_layers(child, layers) for child in node.children]
    layers.insert(index, _layer(node, children))
    return layers[index]


@dataclass(slots=True)
class _Sums:
    macs: int
    flops: int
    read: int | None
    written: int | None
    live: int | None
    predicted_us: float | None


def _sums(parts: Sequence[Operator | Layer]) -> _Sums:
    """Add up the parts. Unknown MACs are left out, and unknown bytes make their sum unknown."""
    macs = flops = 0
    read: int | None = 0
    written: int | None = 0
    live = time = None
    for part in parts:
        macs += part.macs or 0
        flops += part.flops or 0
        read = None if read is None or part.bytes_read is None else read + part.bytes_read
        more = part.bytes_written
        written = None if written is None or more is None else written + more
        if live is None or (part.live_bytes or 0) > live:
            live = part.live_bytes
        if part.predicted_us is not None:
            time = (time or 0) + part.predicted_us
    return _Sums(macs, flops, read, written, live, time)


def _layer(node: _Node, children: list[Layer]) -> Layer:
    own, module = node.own, node.module or Module(node.path, "")
    main = max(own, key=_importance) if len(own) > 1 else own[0] if own else None
    if main and children:  # such as a convolution whose weight comes from a parametrisation
        main = main if module.type and main.macs and main.kind == "convolution" else None
    total = own_total = _sums(own)
    params, ran, uncounted = node.own_params, bool(own), 0
    for op in own:
        uncounted += op.macs is None
    if children:
        total = _sums([*own, *children])
        for child in children:
            params, uncounted = params + child.params, uncounted + child.uncounted
            ran = ran or bool(child.calls)

    inputs, outputs = module.input_shapes, module.output_shapes
    if inputs is None:
        inputs = tuple([tensor.shape for tensor in node.inputs.values()])
    if outputs is None:
        outputs = tuple([tensor.shape for tensor in node.outputs.values()])
        outputs = outputs or (own[-1].output_shapes if own else ())
    return Layer(
        path=node.path,
        type=module.type or (main.op if main else ""),
        parent=node.lineage[-2].path if len(node.lineage) > 1 else None,
        depth=len(node.lineage) - 1,
        settings=main.settings if main else "",
        calls=module.calls or int(ran),
        input_shapes=inputs,
        output_shapes=outputs,
        params=params,
        macs=None if uncounted and not total.macs else total.macs,
        flops=None if uncounted and not total.flops else total.flops,
        output_bytes=_output_bytes(node, outputs),
        bytes_read=total.read,
        bytes_written=total.written,
        live_bytes=total.live,
        own_params=node.own_params,
        own_macs=own_total.macs,
        own_flops=own_total.flops,
        uncounted=uncounted,
        predicted_us=total.predicted_us,
    )


def _importance(op: Operator) -> tuple[int, bool, int]:
    return op.macs or 0, op.kind != "quantize", op.flops or 0


def _output_bytes(node: _Node, shapes: Sequence[Shape | None]) -> int | None:
    """The size of the outputs shown, which for a layer called twice is not all that left it."""
    if len(shapes) == len(node.outputs) == 1:  # the usual case, kept short
        (tensor,) = node.outputs.values()
        if tensor.shape == shapes[0]:
            return total_bytes((tensor,))
    by_shape = {t.shape: t for t in (*node.inputs.values(), *reversed(node.outputs.values()))}
    shown = [by_shape[shape] for shape in shapes if shape in by_shape]
    return total_bytes(shown) if shapes and len(shown) == len(shapes) else None

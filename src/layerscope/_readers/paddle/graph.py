"""From nodes to a Graph's operators, in the form that the other frameworks' readers give."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from layerscope._readers.paddle.kinds import describe
from layerscope._readers.paddle.nodes import Node, Value
from layerscope._records import Op, Tensor

Tensors = tuple[Tensor, ...]


def build_ops(
    nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
) -> tuple[tuple[Op, ...], Tensors, Tensors]:
    """The operators, inputs and outputs of a Graph."""
    tensors: dict[Value, Tensor] = {}
    used = {value for node in nodes for value in node.operands}.union(outputs)
    ops = [_op(node, tensors, used) for node in nodes]
    results = tuple(tensors.get(value) or _tensor(value) for value in outputs)
    return _merge_biases(ops, results), tuple(map(_tensor, inputs)), results


def _tensor(value: Value) -> Tensor:
    return Tensor(str(value.name), value.shape, value.dtype, value.role)


def _op(node: Node, tensors: dict[Value, Tensor], used: set[Value]) -> Op:
    """Make an Op, without the settings that come as tensors and the unused side results."""
    kind, attrs = describe(node)
    data, operands, results = node.get("x"), node.operands, node.outputs
    if kind != "unknown":
        operands = [v for v in operands if v is data or v.role != "constant" or v.data is None]
        operands.sort(key=lambda value: value is not data)
        results = results[:1] + [value for value in results[1:] if value in used]
    inputs = tuple(tensors.get(value) or _tensor(value) for value in operands)
    outputs = list(map(_tensor, results))
    if inputs and outputs and (kind == "view" or node.in_place):
        owner = inputs[0]
        outputs[0] = replace(outputs[0], role=owner.role, base=owner.base or owner.name)
    tensors.update(zip(results, outputs, strict=True))
    return Op(node.name, node.op, kind, node.path, inputs, tuple(outputs), attrs)


def _merge_biases(ops: Sequence[Op], results: Tensors) -> tuple[Op, ...]:
    """Merge each bias, which Paddle adds with separate operators, into its product.

    The product's `parts` attribute names the merged operators.
    """
    uses = Counter(tensor.name for op in ops for tensor in op.inputs)
    uses.update(tensor.name for tensor in results)
    kept: dict[str, Op] = {}
    producers: dict[str, Op] = {}
    for op in ops:
        sole = [producers.get(t.name) if uses[t.name] == 1 else None for t in op.inputs]
        if len(sole) == 2 and (product := sole[0]) and _adds_bias(op, product):
            view = sole[1] if sole[1] and sole[1].kind == "view" else None
            bias = view.inputs[0] if view else op.inputs[1]
            parts = (kept.pop(view.name).name, op.name) if view else (op.name,)
            kept[product.name] = replace(
                product,
                inputs=(*product.inputs, bias),
                outputs=(replace(op.outputs[0], base=None),),
                attrs={**product.attrs, "bias": True, "parts": parts},
            )
        else:
            kept[op.name] = op
            producers.update((tensor.name, op) for tensor in op.outputs)
    return tuple(kept.values())


def _adds_bias(op: Op, product: Op) -> bool:
    if op.op not in ("add", "elementwise_add") or product.attrs.get("bias") is not False:
        return False
    data, bias = op.inputs
    if not data.shape or data.shape != op.outputs[0].shape or op.path != product.path:
        return False
    width = product.attrs.get("out_channels", data.shape[-1])
    return bias.role == "weight" and bias.elements == width and "fused" not in product.attrs

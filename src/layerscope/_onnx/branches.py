"""Lets a check run the branch of an If that its inputs don't take."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from layerscope._onnx import editing as e


def names(model: ir.Model) -> list[str]:
    """The names of the inputs that `add_switches` adds: one for each If."""
    return list(dict.fromkeys(map(_name, _ifs(model))))


def add_switches(model: ir.Model) -> None:
    """Add a boolean input for each If. When it is True, the If takes its other branch."""
    for name in names(model):
        switch = ir.val(name, ir.DataType.BOOL, [], const_value=ir.tensor(np.array(False)))
        model.graph.inputs.append(switch)
        model.graph.register_initializer(switch)
    for number, node in enumerate(_ifs(model)):
        turned = ir.node("Xor", [node.inputs[0], model.graph.initializers[_name(node)]])
        turned.outputs[0].name = f"turned {number}"
        node.prepend(turned)
        node.replace_input_with(0, turned.outputs[0])


def matched(before: Sequence[str], after: Sequence[str]) -> dict[str, str]:
    """Pair switches by name, and renamed ones by order unless some were folded away."""
    gone, new = ([n for n in a if n not in b] for a, b in ((before, after), (after, before)))
    renamed = dict(zip(gone, new, strict=True)) if len(gone) == len(new) else {}
    return {name: name for name in before if name in after} | renamed


def _ifs(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if e.is_op(node, "If")]


def _name(node: ir.Node) -> str:
    return f"switch of {node.outputs[0].name}"

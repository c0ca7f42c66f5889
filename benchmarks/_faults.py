"""Plants one fault in an ONNX model, for benchmarks/layers.py."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

KINDS = ("scaled", "transposed", "attribute", "activation")
_SWAPS = {"Relu": "Tanh", "HardSigmoid": "Sigmoid", "Sigmoid": "Tanh", "Tanh": "Softsign"}


def plant_fault(model, kind, random):
    """Change one node of the model in place, and return its name. None if no node suits `kind`."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    constants = (node for node in model.graph.node if node.op_type == "Constant")
    stored |= {node.output[0]: node.attribute[0].t for node in constants}
    nodes = list(model.graph.node)
    for index in random.permutation(len(nodes)):
        node = nodes[index]
        is_weighted = node.op_type in ("Conv", "MatMul", "Gemm") and node.input[1] in stored
        if kind == "activation" and node.op_type in _SWAPS:
            node.op_type = _SWAPS[node.op_type]
            del node.attribute[:]
        elif not (is_weighted and _change(node, stored[node.input[1]], kind, random)):
            continue
        return node.name or node.output[0]
    return None


def _change(node, tensor, kind, random):
    weight = numpy_helper.to_array(tensor)
    if kind == "scaled":
        changed = weight * np.float32(random.choice([0.5, 0.9, 1.1, 2]))
    elif kind == "transposed" and weight.shape[-1] == weight.shape[-2] > 1:
        changed = weight.swapaxes(-1, -2)
    elif kind == "attribute":
        pads = next((a for a in node.attribute if a.name == "pads" and a.ints[0]), None)
        if pads is not None:  # the same output size, shifted by one row
            shifted = np.add(pads.ints, np.kron([-1, 1], np.eye(len(pads.ints) // 2, dtype=int)[0]))
            pads.CopyFrom(helper.make_attribute("pads", shifted.tolist()))
        return pads is not None
    else:
        return False
    tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(changed), tensor.name))
    return True


def simplify(model, path):
    import onnxsim

    onnx.save(onnxsim.simplify(model, check_n=0)[0], path)

"""Writes a network as an ONNX model, in the operators that PyTorch's exporters use.

The weights are made when the model is loaded, so the file is small enough for any link.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from layerscope._measure.characterization.network import Network, Step

OPSET = 17


class _Writer:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def node(self, op: str, *inputs: str, results: int = 1, **attrs: Any) -> str:
        """Add a node, and return the name of its first result. The others end in .1, .2, ..."""
        name = f"{op}_{len(self.nodes)}"
        outputs = [f"{name}.{number}" for number in range(results)]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, **attrs))
        return outputs[0]

    def constant(self, values: float | Sequence[float], dtype: str = "int64") -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def number(self, value: float) -> str:
        return self.constant(value, "float32")

    def weight(self, shape: Sequence[int], fill: float) -> str:
        value = numpy_helper.from_array(np.array([fill], "float32"))
        return self.node("ConstantOfShape", self.constant(shape), value=value)


def _conv(w: _Writer, step: Step, *inputs: str) -> str:
    attrs, kernel = step.attrs, step.inputs[1].shape[2:]
    geometry = {"strides": [attrs["stride"]] * len(kernel), "pads": attrs["pads"] * 2}
    return w.node("Conv", *inputs, kernel_shape=kernel, group=attrs["groups"], **geometry)


def _deconv(w: _Writer, step: Step, *inputs: str) -> str:
    kernel, pads = step.inputs[1].shape[2:], [step.attrs["pad"]] * 4
    return w.node("ConvTranspose", *inputs, kernel_shape=kernel, strides=[2, 2], pads=pads)


def _attention(w: _Writer, step: Step, query: str, key: str, value: str) -> str:
    scale = w.number(step.inputs[0].shape[-1] ** -0.25)
    key = w.node("Transpose", key, perm=[0, 1, 3, 2])
    scores = w.node("MatMul", w.node("Mul", query, scale), w.node("Mul", key, scale))
    return w.node("MatMul", w.node("Softmax", scores, axis=-1), value)


def _lstm(w: _Writer, step: Step, x: str) -> str:
    width = step.shape[-1]
    weights = [w.weight((1, 4 * width, n), 0.5 / n) for n in (step.inputs[0].shape[-1], width)]
    return w.node("Squeeze", w.node("LSTM", x, *weights, hidden_size=width), w.constant([1]))


def _group_norm(w: _Writer, step: Step, x: str, scale: str, shift: str) -> str:
    x = w.node("Reshape", x, w.constant([step.shape[0], 1, -1, step.shape[-1]]))
    x = w.node("InstanceNormalization", x, w.constant([1], "float32"), w.constant([0], "float32"))
    scale, shift = (w.node("Reshape", v, w.constant([-1, 1, 1])) for v in (scale, shift))
    return w.node("Add", w.node("Mul", w.node("Reshape", x, w.constant(step.shape)), scale), shift)


def _gelu(w: _Writer, step: Step, x: str) -> str:
    gate = w.node("Add", w.node("Erf", w.node("Div", x, w.number(2**0.5))), w.number(1))
    return w.node("Mul", w.node("Mul", x, gate), w.number(0.5))


def _pool(w: _Writer, step: Step, x: str) -> str:
    kernel, stride, pad = (step.attrs[name] for name in ("kernel", "stride", "pad"))
    op = "MaxPool" if step.op == "max_pool" else "AveragePool"
    return w.node(op, x, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[pad] * 4)


def _resize(w: _Writer, step: Step, x: str) -> str:
    mode = step.attrs["mode"]
    rounding: dict[str, Any] = {
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }
    scales = w.constant([1, 1, 2, 2], "float32")
    return w.node("Resize", x, "", scales, mode=mode, **(rounding if mode == "nearest" else {}))


def _slice(w: _Writer, step: Step, x: str) -> str:
    return w.node("Slice", x, *(w.constant([step.attrs[key]]) for key in ("start", "end", "axis")))


def _split(w: _Writer, step: Step, x: str) -> str:
    axis, count = step.attrs["axis"], step.attrs["count"]
    return w.node("Split", x, w.constant([step.shape[axis]] * count), results=count, axis=axis)


def _plain(op: str, **attrs: Any) -> Callable[..., str]:
    return lambda w, step, *inputs: w.node(op, *inputs, **attrs)


_STEPS: Mapping[str, Callable[..., str]] = {
    "input": lambda w, step: "input",
    "weight": lambda w, step: w.weight(step.shape, step.attrs["fill"]),
    "conv": _conv,
    "deconv": _deconv,
    "linear": lambda w, step, x, weight, bias: w.node("Add", w.node("MatMul", x, weight), bias),
    "matmul": _plain("MatMul"),
    "attention": _attention,
    "lstm": _lstm,
    "batch_norm": _plain("BatchNormalization"),
    "layer_norm": _plain("LayerNormalization", axis=-1),
    "group_norm": _group_norm,
    "relu": _plain("Relu"),
    "relu6": lambda w, step, x: w.node("Clip", x, w.number(0), w.number(6)),
    "leaky_relu": _plain("LeakyRelu", alpha=0.1),
    "sigmoid": _plain("Sigmoid"),
    "tanh": _plain("Tanh"),
    "hardsigmoid": _plain("HardSigmoid", alpha=1 / 6),
    "hardswish": _plain("HardSwish"),
    "silu": lambda w, step, x: w.node("Mul", x, w.node("Sigmoid", x)),
    "mish": lambda w, step, x: w.node("Mul", x, w.node("Tanh", w.node("Softplus", x))),
    "gelu": _gelu,
    "softmax": lambda w, step, x: w.node("Softmax", x, axis=step.attrs["axis"]),
    "square": lambda w, step, x: w.node("Pow", x, w.number(2)),
    "sqrt": _plain("Sqrt"),
    **{op: _plain(op.title()) for op in ("add", "sub", "mul", "div")},
    "max_pool": _pool,
    "average_pool": _pool,
    "global_pool": _plain("GlobalAveragePool"),
    "mean": lambda w, step, x: w.node("ReduceMean", x, axes=step.attrs["axes"]),
    "l2_norm": lambda w, step, x: w.node("ReduceL2", x, axes=step.attrs["axes"]),
    "resize": _resize,
    "pad": lambda w, step, x: w.node("Pad", x, w.constant([0] * 6 + [1, 1]), mode="constant"),
    "reshape": lambda w, step, x: w.node("Reshape", x, w.constant(step.shape)),
    "transpose": lambda w, step, x: w.node("Transpose", x, perm=step.attrs["order"]),
    "concat": lambda w, step, *parts: w.node("Concat", *parts, axis=step.attrs["axis"]),
    "slice": _slice,
    "split": _split,
    "part": lambda w, step, first: f"{first.removesuffix('.0')}.{step.attrs['number']}",
}


def build_onnx(network: Network) -> onnx.ModelProto:
    writer = _Writer()
    names: list[str] = []
    for step in network.steps:
        names.append(_STEPS[step.op](writer, step, *(names[value.step] for value in step.inputs)))
    first, last = (
        helper.make_tensor_value_info(names[end], TensorProto.FLOAT, network.steps[end].shape)
        for end in (0, -1)
    )
    graph = helper.make_graph(writer.nodes, network.name, [first], [last], writer.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8)

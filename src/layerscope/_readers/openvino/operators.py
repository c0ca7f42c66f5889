"""The table of OpenVINO's operations. One that is not here is uncounted."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from layerscope._readers.builder import UNKNOWN, Description, describe_all
from layerscope._readers.deployed import UnresolvedError
from layerscope._readers.einsum import einsum_products
from layerscope._readers.openvino.network import Layer
from layerscope._records import Shape, Tensor

# fmt: off
_ACTIVATIONS = {
    "ReLU": "relu", "Relu": "relu", "PReLU": "prelu", "PRelu": "prelu", "Sigmoid": "sigmoid",
    "Tanh": "tanh", "Erf": "erf", "Elu": "elu", "Selu": "selu", "Gelu": "gelu", "Swish": "silu",
    "Mish": "mish", "HSwish": "hardswish", "HSigmoid": "hardsigmoid", "HardSigmoid": "hardsigmoid",
    "SoftPlus": "softplus", "SoftSign": "softsign",
}
# fmt: on
STATEFUL = ("ReadValue", "RandomUniform", "Multinomial")
"""These give new values on each run, even if their operands are constants."""


class Call(NamedTuple):
    layer: Layer
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]

    def shape(self, slot: int = 0) -> Shape:
        if (shape := self.inputs[slot].shape) is None:
            raise UnresolvedError
        return shape

    def result_shape(self) -> Shape:
        if (shape := self.outputs[0].shape) is None:
            raise UnresolvedError
        return shape


def describe(call: Call) -> Description:
    entry = _OPERATIONS.get(call.layer.type, UNKNOWN)
    try:
        return entry if isinstance(entry, tuple) else entry(call)
    except UnresolvedError:
        return UNKNOWN


def select_operands(layer: Layer, inputs: list[Tensor]) -> list[Tensor]:
    """Put the data first, and leave out the constants that must not count as parameters."""
    if layer.type == "ShapeOf":
        return []
    if layer.type == "BatchNormInference" and layer.element.get("version") == "opset1":
        return [inputs[2], *inputs[:2], *inputs[3:]]
    if layer.type.endswith(("Sequence", "Cell")) and layer.type != "ReverseSequence":
        return [t for t in inputs[:-3] if t.role == "activation"] + inputs[-3:]  # no first state
    return inputs


def _convolution(call: Call) -> Description:
    layer = call.layer
    weight = call.shape(2 if layer.type == "DeformableConvolution" else 1)
    grouped, transposed = layer.type.startswith("Group"), "Backprop" in layer.type
    groups, first, second, *kernel = weight if grouped else (1, *weight)
    if layer.type == "DeformableConvolution":
        groups = int(layer.data.get("group", 1))
        first //= groups
    channels = (first, second) if transposed else (second, first)
    return "convolution", {
        "kernel": tuple(kernel),
        "in_channels": groups * channels[0],
        "out_channels": groups * channels[1],
        "groups": groups,
        "transposed": transposed,
        "stride": layer.integers("strides"),
        "dilation": layer.integers("dilations"),
    }


def _matmul(call: Call) -> Description:
    transposed = call.layer.data.get("transpose_a", "").lower() in ("true", "1")
    return "matmul", {"depth": call.shape()[-2:][0] if transposed else call.shape()[-1]}


def _einsum(call: Call) -> Description:
    shapes = [call.shape(slot) for slot in range(len(call.inputs))]
    if products := einsum_products(call.layer.data["equation"], shapes):
        return "matmul", {"products": products}
    return "reduction" if len(shapes) == 1 else "elementwise", {}


def _attention(call: Call) -> Description:
    *outer, queries, value_width = call.result_shape()
    heads = outer.pop() if outer[1:] else 1
    sizes = {"batch": prod(outer), "heads": heads, "queries": queries, "keys": call.shape(1)[-2]}
    return "attention", {**sizes, "key_width": call.shape()[-1], "value_width": value_width}


def _recurrent(call: Call) -> Description:
    matrices = [call.shape(-3), call.shape(-2)]
    return "recurrent", {"steps": prod(call.shape()[:-1]), "matrices": matrices}


def _pooling(call: Call) -> Description:
    layer, mode = call.layer, "max" if "Max" in call.layer.type else "average"
    window = {"kernel": layer.integers("kernel"), "stride": layer.integers("strides")}
    return "pooling", {"mode": mode, **(window if window["kernel"] else {})}


def _interpolate(call: Call) -> Description:
    mode, before = call.layer.data.get("mode", "nearest"), call.shape()
    changed = sum(a != b for a, b in zip(before, call.result_shape(), strict=True))
    taps = 1 if mode == "nearest" else 4 if "cubic" in mode else 2
    return "resize", {"taps": taps ** max(len(before) - 2, changed)}


def _clamp(call: Call) -> Description:
    bounds = [float(call.layer.data[name]) for name in ("min", "max")]
    return "activation", {"function": "relu6" if bounds == [0, 6] else "clip"}


def _prelu(call: Call) -> Description:
    """OpenVINO has no LeakyReLU, and writes it as a PReLU with one slope."""
    return "activation", {"function": "leaky_relu" if call.inputs[1].elements == 1 else "prelu"}


def _detection(call: Call) -> Description:
    return "elementwise", {"values": prod(call.shape(1))}


# fmt: off
_RULES: Mapping[str, Callable[[Call], Description]] = {
    """Convolution GroupConvolution ConvolutionBackpropData GroupConvolutionBackpropData
    DeformableConvolution BinaryConvolution""": _convolution,
    "MatMul": _matmul,
    "Einsum": _einsum,
    "ScaledDotProductAttention": _attention,
    "LSTMSequence GRUSequence RNNSequence LSTMCell GRUCell RNNCell": _recurrent,
    "MaxPool AvgPool AdaptiveAvgPool AdaptiveMaxPool": _pooling,
    "Interpolate": _interpolate,
    "Clamp": _clamp,
    "PReLU PRelu": _prelu,
    "DetectionOutput": _detection,
}
_OPERATIONS: Mapping[str, Description | Callable[[Call], Description]] = {
    **{name: ("activation", {"function": function}) for name, function in _ACTIVATIONS.items()},
    **{name: rule for names, rule in _RULES.items() for name in names.split()},
    **describe_all("SoftMax Softmax LogSoftmax", "softmax"),
    **describe_all("BatchNormInference", "normalization", statistics="stored"),
    **describe_all("NormalizeL2 GRN", "normalization", statistics="rms"),
    **describe_all("MVN LRN GroupNormalization", "normalization", statistics="computed"),
    **describe_all("""Add Subtract Multiply Divide Power Maximum Minimum Mod FloorMod Abs Negative
        Exp Log Sqrt Sign Floor Ceiling Round Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh
        Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalXor
        LogicalNot BitwiseAnd BitwiseOr BitwiseXor BitwiseNot BitwiseLeftShift BitwiseRightShift
        IsFinite IsInf IsNaN Select Bucketize SearchSorted RandomUniform""", "elementwise"),
    **describe_all("SquaredDifference", "elementwise", steps=2),
    **describe_all("RegionYolo", "elementwise", steps=3),
    **describe_all("""ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceLogicalAnd
        ReduceLogicalOr CumSum TopK NonZero Unique NonMaxSuppression MulticlassNms MatrixNms
        Multinomial CTCGreedyDecoder CTCGreedyDecoderSeqLen""", "reduction"),
    **describe_all("ReduceL1 ReduceL2", "reduction", steps=2),
    **describe_all("ROIPooling PSROIPooling", "pooling"),
    **describe_all("GridSample ROIAlign", "resize", taps=4),
    **describe_all("FakeQuantize FakeConvert", "quantize"),
    **describe_all("Gather GatherElements GatherND GatherTree Slice StridedSlice", "gather"),
    **describe_all("""Concat Split VariadicSplit Pad Transpose Tile Broadcast Convert ConvertLike
        DepthToSpace SpaceToDepth SpaceToBatch BatchToSpace ShuffleChannels ReorgYolo Roll Reverse
        ReverseSequence OneHot Range Eye PriorBox PriorBoxClustered ExtractImagePatches Col2Im
        ScatterUpdate ScatterNDUpdate ScatterElementsUpdate SliceScatter ReadValue
        Assign""", "copy"),
    **describe_all("Reshape Squeeze Unsqueeze Identity ShapeOf", "view"),
}
# fmt: on

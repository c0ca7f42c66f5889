"""The table of ncnn's layers. A layer that is not here is uncounted."""

from collections.abc import Callable, Mapping
from math import prod

from layerscope._readers.builder import Description
from layerscope._readers.ncnn import shapes, weighted
from layerscope._readers.ncnn.node import Node, set_axis
from layerscope._readers.ncnn.param import UNSET
from layerscope._readers.ncnn.weighted import Result
from layerscope._records import Kind, Shape

Rule = Callable[[Node], Result]
ShapeRule = Callable[[Node], list[Shape]]

DETECTORS = ("DetectionOutput", "YoloDetectionOutput", "Yolov3DetectionOutput")
"""The number of boxes that these return depends on the data, and is taken at its largest."""

# fmt: off
_ACTIVATIONS = {
    "Sigmoid": "sigmoid", "TanH": "tanh", "Swish": "silu", "HardSigmoid": "hardsigmoid",
    "HardSwish": "hardswish", "GELU": "gelu", "Mish": "mish", "ELU": "elu", "SELU": "selu",
    "CELU": "celu", "Softplus": "softplus", "BNLL": "softplus", "Erf": "erf", "Shrink": "shrink",
    "Threshold": "threshold",
}
# fmt: on
_TANH = 16  # among the operations of UnaryOp
_CAST_TYPES = {1: "float32", 2: "float16", 3: "int8", 4: "bfloat16"}


def _rule(shape: ShapeRule, kind: Kind, **attrs: object) -> Rule:
    return lambda node: (shape(node), (kind, attrs))


def _same_shape(describe: Callable[[Node], Description]) -> Rule:
    def rule(node: Node) -> Result:
        description = describe(node)
        return shapes.same(node), description

    return rule


def _activation(function: str) -> Description:
    return "activation", {"function": function}


def _normalization(statistics: str, names: str, size_key: int, affine_key: int = -1) -> Rule:
    def describe(node: Node) -> Description:
        for name in names.split() if node.get(affine_key, 1) else ():
            node.add_block(name, node.get(size_key))
        return "normalization", {"statistics": statistics}

    return _same_shape(describe)


def _prelu(node: Node) -> Description:
    node.add_block("weight", node.get(0))
    return _activation("prelu")


def _clip(node: Node) -> Description:
    return _activation(
        "relu6" if (node.layer.number(0), node.layer.number(1)) == (0, 6) else "clip"
    )


def _scale(node: Node) -> Description:
    if node.get(0) != UNSET:  # or else the factors are the second input
        for name in ("weight", "bias")[: 1 + node.get(1)]:
            node.add_block(name, node.get(0))
    return "elementwise", {"steps": 1 + node.get(1)}


def _bias(node: Node) -> Description:
    node.add_block("bias", node.get(0))
    return "elementwise", {}


def _quantize(node: Node) -> Description:
    counts = {"Quantize": (1,), "Dequantize": (1, 0), "Requantize": (1, 1, 0)}[node.layer.type]
    node.add_block("scales", sum(node.get(key, default) for key, default in enumerate(counts)))
    node.dtype = "float32" if node.layer.type == "Dequantize" else "int8"
    return "quantize", {}


def _cast(node: Node) -> Description:
    node.dtype = _CAST_TYPES.get(node.get(1), node.dtype)
    return "copy", {}


def _memory_data(node: Node) -> Result:
    dims = node.layer.blob_dims()
    if dims:
        node.add_block("data", *dims, tagged=node.get(21, 1) == 0)
    return [dims or (1,)], ("view", {})


def _padding(node: Node) -> Result:
    if node.get(6):
        node.add_block("scales", node.get(6))
    return shapes.pad(node), ("copy", {})


def _interp(node: Node) -> Result:
    taps = {2: 2, 3: 4}.get(node.get(0), 1) ** (len(node.dims()) - 1)
    return shapes.interpolate(node), ("resize", {"taps": taps})


def _grid_sample(node: Node) -> Result:
    taps = {1: 2, 3: 4}.get(node.get(0, 1), 1) ** (len(node.dims()) - 1)
    return shapes.grid_sample(node), ("resize", {"taps": taps})


def _glu(node: Node) -> Result:
    dims, axis = node.dims(), node.get(0)
    return [set_axis(dims, axis, dims[axis] // 2)], _activation("glu")


def _detector(node: Node) -> Result:
    """One step for each score is certain. How many boxes are then compared depends on the data."""
    is_ssd = node.layer.type == "DetectionOutput"
    scores = prod(node.dims(1)) if is_ssd else sum(map(prod, node.all_dims()))
    boxes = shapes.ssd_boxes(node) if is_ssd else shapes.yolo_boxes(node)
    return boxes, ("elementwise", {"values": node.batch * scores})


# fmt: off
_TABLE: Mapping[str, Rule] = {
    """Convolution Convolution1D Convolution3D ConvolutionDepthWise ConvolutionDepthWise1D
    ConvolutionDepthWise3D Deconvolution Deconvolution1D Deconvolution3D DeconvolutionDepthWise
    DeconvolutionDepthWise1D DeconvolutionDepthWise3D DeformableConv2D""": weighted.convolution,
    "Pooling Pooling1D Pooling3D": weighted.pooling,
    "InnerProduct": weighted.inner_product,
    "Gemm": weighted.gemm,
    "MatMul": weighted.matmul,
    "Einsum": weighted.einsum,
    "MultiHeadAttention": weighted.multi_head_attention,
    "SDPA": weighted.scaled_dot_product_attention,
    "RNN GRU LSTM": weighted.recurrent,
    "Embed": weighted.embed,
    "MemoryData": _memory_data,
    "BatchNorm": _normalization("stored", "weight running_mean running_var bias", 0),
    "InstanceNorm LayerNorm": _normalization("computed", "weight bias", 0, affine_key=2),
    "GroupNorm": _normalization("computed", "weight bias", 1, affine_key=3),
    "RMSNorm": _normalization("rms", "weight", 0, affine_key=2),
    "Normalize": _normalization("rms", "weight", 3),
    "LRN MVN": _rule(shapes.same, "normalization", statistics="computed"),
    **{name: _rule(shapes.same, "activation", function=f) for name, f in _ACTIVATIONS.items()},
    "ReLU": _same_shape(lambda node: _activation("leaky_relu" if node.layer.number(0) else "relu")),
    "PReLU": _same_shape(_prelu),
    "Clip": _same_shape(_clip),
    "GLU": _glu,
    "Softmax": _rule(shapes.same, "softmax"),
    "UnaryOp": _same_shape(
        lambda node: _activation("tanh") if node.get(0) == _TANH else ("elementwise", {})),
    "AbsVal Exp Log Power": _rule(shapes.same, "elementwise"),
    "RotaryEmbed": _rule(shapes.same, "elementwise", steps=3),
    "BinaryOp": _rule(shapes.broadcast, "elementwise"),
    "Eltwise": _same_shape(lambda node: ("elementwise", {"steps": len(node.shapes) - 1})),
    "Scale": _same_shape(_scale),
    "Bias": _same_shape(_bias),
    "Dropout": _same_shape(
        lambda node: ("view" if node.layer.number(0, 1) == 1 else "elementwise", {})),
    "Reduction": _rule(shapes.reduce, "reduction"),
    "CumulativeSum": _rule(shapes.same, "reduction"),
    "Interp": _interp,
    "GridSample": _grid_sample,
    "Quantize Dequantize Requantize": _same_shape(_quantize),
    "Cast": _same_shape(_cast),
    "Split Noop": _rule(shapes.same, "view"),
    "Reshape": _rule(shapes.reshape, "view"),
    "Flatten": _rule(lambda node: [(prod(node.dims()),)], "view"),
    "Squeeze": _rule(shapes.squeeze, "view"),
    "ExpandDims": _rule(shapes.expand_dims, "view"),
    "Crop": _rule(shapes.crop, "gather"),
    "Concat": _rule(shapes.concat, "copy"),
    "Slice": _rule(shapes.split, "copy"),
    "Permute": _rule(shapes.permute, "copy"),
    "Tile": _rule(shapes.tile, "copy"),
    "Padding": _padding,
    "ShuffleChannel CopyTo DeepCopy Flip Packing": _rule(shapes.same, "copy"),
    "PixelShuffle": _rule(lambda node: shapes.scale_space(node, node.get(0, 1), 1), "copy"),
    "Reorg": _rule(lambda node: shapes.scale_space(node, 1, node.get(0, 1)), "copy"),
    "YoloV5Focus": _rule(lambda node: shapes.scale_space(node, 1, 2), "copy"),  # ncnn's example
    "PriorBox": _rule(shapes.prior_box, "copy"),
    " ".join(DETECTORS): _detector,
}
# fmt: on
RULES: Mapping[str, Rule] = {name: rule for names, rule in _TABLE.items() for name in names.split()}

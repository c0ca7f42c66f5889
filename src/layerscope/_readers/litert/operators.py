"""The table of LiteRT's operators, and MediaPipe's. One that is not here is uncounted."""

import struct
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from layerscope._readers.builder import UNKNOWN, Description, describe_all
from layerscope._readers.deployed import UnresolvedError
from layerscope._readers.litert.schema import Operator
from layerscope._records import Shape, Tensor

_FUSED = {1: "relu", 2: "clip", 3: "relu6", 4: "tanh"}

# fmt: off
_ACTIVATIONS = {
    "RELU": "relu", "RELU6": "relu6", "RELU_N1_TO_1": "clip", "RELU_0_TO_1": "clip", "ELU": "elu",
    "LEAKY_RELU": "leaky_relu", "PRELU": "prelu", "LOGISTIC": "sigmoid", "TANH": "tanh",
    "HARD_SWISH": "hardswish", "GELU": "gelu", "FlexErf": "erf", "STABLEHLO_CLAMP": "clip",
    "STABLEHLO_LOGISTIC": "sigmoid", "STABLEHLO_TANH": "tanh",
}
# fmt: on
OPERAND_ORDER: Mapping[str, tuple[int, ...]] = {
    "TRANSPOSE_CONV": (2, 1, 3),
    "CONV_3D_TRANSPOSE": (2, 1, 3),
    "EMBEDDING_LOOKUP": (1, 0),
    "SPLIT": (1,),
    **dict.fromkeys(("SHAPE", "RANK"), ()),  # they read no values
}
"""The operands to keep, with the data first, where the file has another order."""
STATEFUL = ("READ_VARIABLE", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")
"""These give new values on each run, even if their operands are constants."""


class Call(NamedTuple):
    """An operator with its tensors. The data comes first."""

    operator: Operator
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]

    def shape(self, slot: int = 0) -> Shape:
        if (shape := self.inputs[slot].shape) is None:
            raise UnresolvedError
        return shape

    def option_pair(self, name: str) -> Shape:
        options = self.operator.options
        return options.get(name.format("H"), 1), options.get(name.format("W"), 1)


def describe(call: Call) -> Description:
    entry = _OPERATORS.get(call.operator.type, UNKNOWN)
    try:
        kind, attrs = entry if isinstance(entry, tuple) else entry(call)
    except UnresolvedError:
        return UNKNOWN
    fused = _FUSED.get(call.operator.options.get("FusedActivationFunction", 0))
    return kind, {**attrs, "fused": fused} if fused and kind != "recurrent" else attrs


def _convolution(call: Call) -> Description:
    """Read the weights' layout, which differs for each kind of convolution. The data is NHWC."""
    name, weight, channels = call.operator.type, call.shape(1), call.shape()[-1]
    filters, kernel, depth = weight[0], weight[1:-1], weight[-1]
    if name == "DEPTHWISE_CONV_2D":
        filters, depth = weight[-1], 1
    elif "3D" in name:
        kernel = weight[:-2]
        filters, depth = weight[-2:] if "TRANSPOSE" in name else weight[:-3:-1]
    stride = call.option_pair("Stride{}")
    if name == "Convolution2DTransposeBias":  # a C struct: the padding, then the strides
        stride = struct.unpack_from("<3i", call.operator.custom_options)[:0:-1]
    return "convolution", {
        "kernel": kernel,
        "in_channels": channels,
        "out_channels": filters,
        "groups": max(channels // depth, 1),
        "transposed": "TRANSPOSE" in name.upper(),
        "stride": stride,
        "dilation": call.option_pair("Dilation{}Factor"),
        "bias": len(call.inputs) > 2,
    }


def _fully_connected(call: Call) -> Description:
    return "matmul", {"depth": call.shape(1)[-1], "bias": len(call.inputs) > 2}


def _batch_matmul(call: Call) -> Description:
    return "matmul", {"depth": call.shape()[-2 if call.operator.options.get("AdjX") else -1]}


def _recurrent(call: Call) -> Description:
    stored = [t.shape for t in call.inputs[1:] if t.role != "activation" and t.shape]
    matrices = [shape for shape in stored if len(shape) == 2]
    if not matrices:
        raise UnresolvedError
    return "recurrent", {"steps": prod(call.shape()[:-1]), "matrices": matrices}


def _pooling(call: Call) -> Description:
    options = call.operator.options
    if options:
        kernel, stride = (
            (options["FilterHeight"], options["FilterWidth"]),
            call.option_pair("Stride{}"),
        )
    else:  # MediaPipe's, with a C struct: the padding, the strides and the kernel, width first
        sizes = struct.unpack_from("<5i", call.operator.custom_options)
        kernel, stride = (sizes[4], sizes[3]), (sizes[2], sizes[1])
    mode = "max" if "MAX" in call.operator.type.upper() else "average"
    return "pooling", {"kernel": kernel, "stride": stride, "mode": mode}


def _fourier(call: Call) -> Description:
    if (shape := call.outputs[0].shape) is None:
        raise UnresolvedError
    return "fourier", {"length": shape[-2] * 2 * (shape[-1] - 1), "transforms": prod(shape[:-2])}


def _all(
    names: str, rule: Callable[[Call], Description]
) -> dict[str, Callable[[Call], Description]]:
    return dict.fromkeys(names.split(), rule)


# fmt: off
_OPERATORS: Mapping[str, Description | Callable[[Call], Description]] = {
    **_all("""CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV CONV_3D CONV_3D_TRANSPOSE
        Convolution2DTransposeBias""", _convolution),
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    **_all("""LSTM RNN SVDF UNIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN
        BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN""", _recurrent),
    **_all("AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D MaxPoolingWithArgmax2D", _pooling),
    "RFFT2D": _fourier,
    "ADD_N": lambda call: ("elementwise", {"steps": len(call.inputs) - 1}),
    "TFLite_Detection_PostProcess": lambda call: ("elementwise", {"values": prod(call.shape(1))}),
    **{name: ("activation", {"function": function}) for name, function in _ACTIVATIONS.items()},
    **describe_all("SOFTMAX LOG_SOFTMAX", "softmax"),
    **describe_all("L2_NORMALIZATION", "normalization", statistics="rms"),
    **describe_all("LOCAL_RESPONSE_NORMALIZATION", "normalization", statistics="computed"),
    **describe_all("""ADD SUB MUL DIV POW MAXIMUM MINIMUM FLOOR_DIV FLOOR_MOD ATAN2 ABS NEG EXP LOG
        SQRT RSQRT SQUARE SIN COS SIGN FLOOR CEIL ROUND EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER
        GREATER_EQUAL LOGICAL_AND LOGICAL_OR LOGICAL_NOT BITWISE_XOR RIGHT_SHIFT SELECT SELECT_V2
        COMPLEX_ABS BUCKETIZE RANDOM_UNIFORM RANDOM_STANDARD_NORMAL STABLEHLO_ADD STABLEHLO_AND
        STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_MINIMUM STABLEHLO_SHIFT_LEFT
        Landmarks2TransformMatrix""", "elementwise"),
    **describe_all("SQUARED_DIFFERENCE", "elementwise", steps=2),
    **describe_all("TransformLandmarks", "elementwise", steps=4),
    **describe_all("""MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ANY REDUCE_ALL ARG_MAX
        ARG_MIN CUMSUM TOPK_V2 WHERE UNIQUE SEGMENT_SUM UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_MAX
        UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5
        MULTINOMIAL""", "reduction"),
    **describe_all("RESIZE_NEAREST_NEIGHBOR", "resize", taps=1),
    **describe_all("RESIZE_BILINEAR Resampler TransformTensorBilinear", "resize", taps=4),
    **describe_all("QUANTIZE DEQUANTIZE FAKE_QUANT", "quantize"),
    **describe_all("""GATHER GATHER_ND EMBEDDING_LOOKUP HASHTABLE_LOOKUP HASHTABLE_FIND SLICE
        STRIDED_SLICE STABLEHLO_GATHER""", "gather"),
    **describe_all("""CONCATENATION PACK UNPACK SPLIT SPLIT_V PAD PADV2 MIRROR_PAD TRANSPOSE TILE
        CAST DENSIFY BROADCAST_TO DEPTH_TO_SPACE SPACE_TO_DEPTH SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND
        REVERSE_V2 REVERSE_SEQUENCE ONE_HOT FILL ZEROS_LIKE RANGE SCATTER_ND SPARSE_TO_DENSE DILATE
        DYNAMIC_UPDATE_SLICE MATRIX_DIAG MATRIX_SET_DIAG REAL IMAG READ_VARIABLE ASSIGN_VARIABLE
        STABLEHLO_PAD STABLEHLO_SCATTER MaxUnpooling2D""", "copy"),
    **describe_all("""RESHAPE SQUEEZE EXPAND_DIMS BITCAST SHAPE RANK BROADCAST_ARGS VAR_HANDLE
        HASHTABLE CALL_ONCE""", "view"),
}
# fmt: on

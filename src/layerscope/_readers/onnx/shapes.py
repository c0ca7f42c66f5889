"""Shape rules for operators that onnx's own inference lacks, gets wrong or lets through.

A rule returns a Result for each leading output that it knows.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod

import numpy as np
from onnx import TensorProto

from layerscope._onnx.nodes import Node
from layerscope._readers.onnx import geometry
from layerscope._readers.onnx.families import (
    ACTIVATIONS,
    BINARY,
    COMPARISONS,
    CONVOLUTIONS,
    MATMULS,
    MS,
    UNARY,
    VARIADIC,
    classical,
    microsoft,
    standard,
)
from layerscope._readers.onnx.values import (
    SMALL,
    UNKNOWN,
    Operands,
    RejectedError,
    Result,
    UnknownShapeError,
    data_of,
    dtype_of,
    operand,
    shape_of,
)
from layerscope._records import Shape

Rule = Callable[[Node, Operands], Sequence[Result]]

_FLOAT, _INT32, _INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
_RESULT_DTYPES: Mapping[str, int] = {
    **dict.fromkeys(COMPARISONS, TensorProto.BOOL),
    **dict.fromkeys(("ConvInteger", "MatMulInteger", MS + "MatMulInteger16"), _INT32),
    **dict.fromkeys(classical("Scaler Normalizer"), _FLOAT),
}
_DTYPE_SLOTS: Mapping[str, int] = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", MS + "QLinearConv"), 7),
    **dict.fromkeys(microsoft("MatMulIntegerToFloat QAttention GatherBlockQuantized"), 2),
    MS + "QGemm": 8,
    MS + "QuantizeLinear": 2,
    MS + "DequantizeLinear": 1,
    MS + "QLinearWhere": 1,
    MS + "QLinearConcat": 1,
}
"""The operand whose dtype the result has, where that is not the first."""


def _result(node: Node, inputs: Operands, shape: Shape) -> Result:
    dtype = _RESULT_DTYPES.get(node.op) or dtype_of(inputs, _DTYPE_SLOTS.get(node.op, 0))
    if not dtype and node.op in _DTYPE_SLOTS:
        dtype = TensorProto.UINT8 if node.op == MS + "QuantizeLinear" else _FLOAT
    elif not dtype and node.op in ("Conv", "Gemm", "MatMul", "Add", "Mul"):
        dtype = dtype_of(inputs, 1)  # the first operand came from an unknown operator
    return Result(shape, dtype)


def _same_shape(node: Node, inputs: Operands) -> list[Result]:
    return [_result(node, inputs, shape_of(inputs))]


def _broadcast(node: Node, inputs: Operands) -> list[Result]:
    if node.attrs.get("broadcast"):  # before opset 7, the second operand stretched to the first
        return _same_shape(node, inputs)
    slots = _BROADCAST_SLOTS.get(node.op) or range(len(inputs))
    return [_result(node, inputs, geometry.broadcast(*[shape_of(inputs, n) for n in slots]))]


_BROADCAST_SLOTS = {
    **dict.fromkeys(microsoft("QLinearAdd QLinearMul"), (0, 3)),
    MS + "QLinearWhere": (0, 1, 4),
}


def _image(node: Node, inputs: Operands) -> tuple[int, int, Shape]:
    """The batch, the channels and the other dimensions."""
    shape = shape_of(inputs)
    if len(shape) < 3:
        raise RejectedError("it needs a batch, channels and at least one more dimension")
    if geometry.channels_last(node):
        return shape[0], shape[-1], shape[1:-1]
    return shape[0], shape[1], shape[2:]


def _image_result(node: Node, inputs: Operands, batch: int, channels: int, sizes: Shape) -> Result:
    last = geometry.channels_last(node)
    return _result(node, inputs, (batch, *sizes, channels) if last else (batch, channels, *sizes))


def _convolution(node: Node, inputs: Operands) -> list[Result]:
    batch, channels, sizes = _image(node, inputs)
    weight = geometry.filter_shape(node, inputs)
    sizes = geometry.windows(node, sizes, weight[2:])
    if channels != (expected := weight[1] * node.attrs.get("group", 1)):
        raise RejectedError(f"it expects {expected} channels, not {channels}")
    return [_image_result(node, inputs, batch, weight[0], sizes)]


def _pool(node: Node, inputs: Operands) -> list[Result]:
    batch, channels, sizes = _image(node, inputs)
    kernel = node.attrs.get("kernel_shape")
    sizes = geometry.windows(node, sizes, kernel) if kernel else (1,) * len(sizes)
    pooled = _image_result(node, inputs, batch, channels, sizes)
    return [pooled, Result(pooled.shape, _INT64)]


def _matmul(node: Node, inputs: Operands) -> list[Result]:
    if node.op == "Gemm" and len(shape_of(inputs)) != 2:
        return []  # only the newest opsets allow it, which onnx's inference knows
    return [_result(node, inputs, geometry.product(node, inputs)[0])]


def _reshape(node: Node, inputs: Operands) -> list[Result]:
    target = list(node.attrs.get("shape") or data_of(inputs, 1).reshape(-1).tolist())
    if inputs[0] and inputs[0].shape is None and min(target, default=1) > 0:
        return [_result(node, inputs, tuple(target))]
    shape = shape_of(inputs)
    if not node.attrs.get("allowzero"):
        target = [size or shape[axis] for axis, size in enumerate(target)]
    wanted = tuple(target)
    if target.count(-1) == 1 and prod(target):
        target[target.index(-1)] = prod(shape) // -prod(target)
    if prod(target) != prod(shape) or min(target, default=0) < 0:
        raise RejectedError(f"{prod(shape):,} values can't be reshaped to {wanted}")
    return [_result(node, inputs, tuple(target))]


def _concat(node: Node, inputs: Operands) -> list[Result]:
    slots = range(2, len(inputs), 3) if node.domain else range(len(inputs))
    shapes = [shape_of(inputs, slot) for slot in slots]
    axis = range(len(shapes[0]))[node.attrs.get("axis", 1)]
    others = {(shape[:axis], shape[axis + 1 :]) for shape in shapes}
    if len(others) > 1:  # runtimes pass over an empty operand of another shape
        shapes = [shape for shape in shapes if prod(shape)]
        others = {(shape[:axis], shape[axis + 1 :]) for shape in shapes}
    if len(others) != 1:
        raise RejectedError(f"they differ in more than axis {axis}")
    before, after = others.pop()
    return [_result(node, inputs, (*before, sum(shape[axis] for shape in shapes), *after))]


def _gather(node: Node, inputs: Operands) -> list[Result]:
    table, indices = shape_of(inputs), operand(inputs, 1)
    if node.domain and dtype_of(inputs) == TensorProto.UINT8:  # several values in a byte
        table = (*table[:-1], table[-1] * 8 // node.attrs.get("bits", 4))
    axis = range(len(table))[node.attrs.get("gather_axis" if node.domain else "axis", 0)]
    if indices and indices.data is not None and indices.data.size:
        for index in (indices.data.max(), indices.data.min()):
            if not -table[axis] <= index < table[axis]:
                raise RejectedError(f"it has {table[axis]} entries and is asked for entry {index}")
    return [_result(node, inputs, (*table[:axis], *shape_of(inputs, 1), *table[axis + 1 :]))]


def _integer_result(data: object) -> list[Result]:
    array = np.asarray(data, np.int64)
    return [Result(array.shape, _INT64, array if array.size <= SMALL else None)]


def _shape(node: Node, inputs: Operands) -> list[Result]:
    return _integer_result(shape_of(inputs)[node.attrs.get("start") : node.attrs.get("end")])


def _nonzero(node: Node, inputs: Operands) -> list[Result]:
    if not shape_of(inputs):
        raise UnknownShapeError
    return _integer_result(np.nonzero(data_of(inputs, 0)))


def _range(node: Node, inputs: Operands) -> list[Result]:
    start, end, step = (data_of(inputs, slot).item() for slot in range(3))
    return [_result(node, inputs, (max(0, int(np.ceil((end - start) / step))),))]


def _stft(node: Node, inputs: Operands) -> list[Result]:
    batch, samples = shape_of(inputs)[:2]  # runtimes also take a signal with no third dimension
    length = shape_of(inputs, 2)[0] if operand(inputs, 2) else data_of(inputs, 3).item()
    bins = length // 2 + 1 if node.attrs.get("onesided", 1) else length
    frames = (samples - length) // data_of(inputs, 1).item() + 1
    return [_result(node, inputs, (batch, frames, bins, 2))]


def _dropout(node: Node, inputs: Operands) -> list[Result]:
    (same,) = _same_shape(node, inputs)
    return [same, Result(same.shape, TensorProto.BOOL)]


def _batch_normalization(node: Node, inputs: Operands) -> list[Result]:
    shape, channels = shape_of(inputs), shape_of(inputs, 1)
    if len(shape) > 1 and shape[1] != channels[0]:
        raise RejectedError(f"it expects {channels[0]} channels, not {shape[1]}")
    return [*_same_shape(node, inputs), *[Result(channels, dtype_of(inputs, 3))] * 4]


def _layer_normalization(node: Node, inputs: Operands) -> list[Result]:
    shape = shape_of(inputs)
    geometry.broadcast(shape, shape_of(inputs, 1))
    axis = range(len(shape))[node.attrs.get("axis", -1)]
    statistic = Result(shape[:axis] + (1,) * (len(shape) - axis), node.attrs.get("stash_type", 1))
    return [*_same_shape(node, inputs), statistic, statistic]


def _skip_normalization(node: Node, inputs: Operands) -> list[Result]:
    (same,) = _same_shape(node, inputs)
    statistic = Result((*shape_of(inputs)[:-1], 1), _FLOAT)
    return [same, same] if node.op == MS + "SkipGroupNorm" else [same, statistic, statistic, same]


def _embed_normalization(node: Node, inputs: Operands) -> list[Result]:
    tokens, quantised = shape_of(inputs), node.op == MS + "QEmbedLayerNormalization"
    hidden = Result((*tokens, shape_of(inputs, 2)[1]), _FLOAT if quantised else dtype_of(inputs, 2))
    return [hidden, Result(tokens[:1], _INT32), hidden]


def _attention(node: Node, inputs: Operands) -> list[Result]:
    sizes = geometry.ATTENTIONS[node.op](node, inputs)
    batch, heads, queries, keys, key_width, value_width = sizes
    output = _result(node, inputs, (batch, queries, heads * value_width))
    slot = {MS + "Attention": 4, MS + "QAttention": 8, MS + "MultiHeadAttention": 6}.get(node.op, 3)
    past = shape_of(inputs, slot) if operand(inputs, slot) else None
    dtype = dtype_of(inputs, slot) or output.dtype
    rows = (batch, node.attrs.get("kv_num_heads", heads), max(keys, past[-2] if past else 0))
    if node.op in (MS + "Attention", MS + "QAttention"):
        return [output, Result((2, *rows, key_width), dtype)]
    if node.attrs.get("sliding_window_cache") or node.attrs.get("kv_cache_bit_width"):
        return [output]
    scores = Result((batch, heads, queries, keys), output.dtype)
    return [output, Result((*rows, key_width), dtype), Result((*rows, value_width), dtype), scores]


def _quantised_lstm(node: Node, inputs: Operands) -> list[Result]:
    steps, batch, _ = shape_of(inputs)
    state = (shape_of(inputs, 1)[0], batch, node.attrs["hidden_size"])
    return [Result((steps, *state), _FLOAT), Result(state, _FLOAT), Result(state, _FLOAT)]


def _split_gelu(node: Node, inputs: Operands) -> list[Result]:
    shape = shape_of(inputs)
    return [_result(node, inputs, (*shape[:-1], shape[-1] // 2))]


def _distances(node: Node, inputs: Operands) -> list[Result]:
    return [_result(node, inputs, (shape_of(inputs)[0], shape_of(inputs, 1)[0]))]


def _rows(inputs: Operands) -> int:
    shape = shape_of(inputs)
    return shape[0] if len(shape) > 1 else 1


def _regressor(node: Node, inputs: Operands) -> list[Result]:
    targets = node.attrs.get("targets") or node.attrs.get("n_targets") or 1
    return [Result((_rows(inputs), targets), _FLOAT)]


def _classifier(node: Node, inputs: Operands) -> list[Result]:
    attrs, rows = node.attrs, _rows(inputs)
    texts = attrs.get("classlabels_strings")
    classes = len(texts or attrs.get("classlabels_ints") or attrs["classlabels_int64s"])
    if attrs.get("vectors_per_class") and not attrs.get("prob_a") and classes > 2:
        classes = classes * (classes - 1) // 2  # a score for each pair of classes
    labels = Result((rows,), TensorProto.STRING if texts else _INT64)
    return [labels, Result((rows, classes), _FLOAT) if classes > 1 else UNKNOWN]


_SAME = (
    *ACTIVATIONS,
    *UNARY,
    *standard("Softmax LogSoftmax Hardmax InstanceNormalization GroupNormalization LRN"),
    *standard("MeanVarianceNormalization Affine Scale ImageScaler MemcpyFromHost MemcpyToHost"),
    *microsoft("RotaryEmbedding GroupNorm BiasAdd BiasSoftmax QLinearSoftmax Trilu Inverse"),
    *microsoft("QuantizeLinear DequantizeLinear MoE QMoE NGramRepeatBlock BiasDropout"),
    *classical("Scaler Normalizer Imputer ZipMap"),
)
_POOLS = standard("MaxPool AveragePool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool")
RULES: Mapping[str, Rule] = {
    **dict.fromkeys(_SAME, _same_shape),
    **dict.fromkeys((*BINARY, *VARIADIC, *COMPARISONS, *_BROADCAST_SLOTS), _broadcast),
    **{op: _convolution for op in CONVOLUTIONS if "Transpose" not in op},
    **dict.fromkeys(MATMULS, _matmul),
    **dict.fromkeys(_POOLS, _pool),
    **dict.fromkeys(microsoft("QLinearAveragePool QLinearGlobalAveragePool NhwcMaxPool"), _pool),
    **dict.fromkeys(("Concat", MS + "QLinearConcat"), _concat),
    **dict.fromkeys(("Gather", MS + "GatherBlockQuantized"), _gather),
    **{op: _attention for op in geometry.ATTENTIONS if op.startswith(MS)},
    **dict.fromkeys(
        microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization SkipGroupNorm"),
        _skip_normalization,
    ),
    **dict.fromkeys(
        microsoft("EmbedLayerNormalization QEmbedLayerNormalization"), _embed_normalization
    ),
    **dict.fromkeys(classical("LinearRegressor SVMRegressor TreeEnsembleRegressor"), _regressor),
    **dict.fromkeys(
        classical("LinearClassifier SVMClassifier TreeEnsembleClassifier"), _classifier
    ),
    "BatchNormalization": _batch_normalization,
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), _layer_normalization),
    "Reshape": _reshape,
    "STFT": _stft,
    "Dropout": _dropout,
    "Shape": _shape,
    "Size": lambda node, inputs: _integer_result(prod(shape_of(inputs))),
    "NonZero": _nonzero,
    "Range": _range,
    MS + "DynamicQuantizeLSTM": _quantised_lstm,
    MS + "BiasSplitGelu": _split_gelu,
    MS + "CDist": _distances,
}

"""Each ONNX operator's kind, and the attributes that the cost table reads for that kind."""

from collections.abc import Callable, Iterable, Mapping
from math import ceil, log2, prod

from layerscope._onnx.dtypes import FLOATS
from layerscope._readers.einsum import einsum_products
from layerscope._readers.onnx import geometry
from layerscope._readers.onnx.families import (
    ACTIVATIONS,
    BINARY,
    COMPARISONS,
    CONVOLUTIONS,
    MATMULS,
    MEASURES,
    MS,
    RANDOM,
    RESHAPES,
    UNARY,
    VARIADIC,
    classical,
    microsoft,
    standard,
)
from layerscope._readers.onnx.values import (
    ACTIVE,
    MALFORMED,
    SIZED,
    RejectedError,
    Step,
    UnknownShapeError,
    data_of,
    operand,
    shape_of,
)
from layerscope._records import CONTRACTIONS, Kind

Attrs = Mapping[str, object]
Description = tuple[Kind, Attrs]
Describer = Callable[[Step], Description]

_UNKNOWN: Description = ("unknown", {})
_VIEW: Description = ("view", {})


def describe(step: Step) -> Description:
    """Give the kind and cost attributes, or "unknown" for a missing table entry or shape."""
    if step.kind:
        return step.kind, {}
    entry = OPERATORS.get(step.node.op, _UNKNOWN)
    try:
        description = entry if isinstance(entry, tuple) else entry(step)
    except (UnknownShapeError, RejectedError, *MALFORMED):
        return _UNKNOWN
    result = step.outputs[0] if step.outputs else None
    if result is None or result.level == ACTIVE or description[0] in (*CONTRACTIONS, "unknown"):
        return description
    is_size = result.level == SIZED or (result.dtype not in FLOATS and result.data is not None)
    return _VIEW if is_size else description


def _bias_and_activation(step: Step, bias_slot: int | None) -> dict[str, object]:
    extras: dict[str, object] = {}
    if bias_slot is not None and operand(step.inputs, bias_slot):
        extras["bias"] = True
    fused = "Gelu" if step.node.op == MS + "GemmFastGelu" else step.node.attrs.get("activation", "")
    if fused in ACTIVATIONS:
        extras["fused"] = ACTIVATIONS[fused]
    return extras


def _convolution(step: Step) -> Description:
    op, attrs = step.node.op, step.node.attrs
    weight, groups = geometry.filter_shape(step.node, step.inputs), attrs.get("group", 1)
    transposed = "Transpose" in op
    channels = (weight[0], weight[1] * groups)
    return "convolution", {
        "kernel": weight[2:],
        "in_channels": channels[not transposed],
        "out_channels": channels[transposed],
        "groups": groups,
        "transposed": transposed,
        "stride": tuple(attrs.get("strides", ())),
        "dilation": tuple(attrs.get("dilations", ())),
        **_bias_and_activation(step, CONVOLUTIONS[op][1]),
    }


def _causal_convolution(step: Step) -> Description:
    channels, _, *kernel = shape_of(step.inputs, 1)
    sizes = dict.fromkeys(("in_channels", "out_channels", "groups"), channels)
    fused = {"fused": "silu"} if step.node.attrs.get("activation") in ("silu", "swish") else {}
    return "convolution", {
        "kernel": tuple(kernel),
        **sizes,
        **_bias_and_activation(step, 2),
        **fused,
    }


def _matmul(step: Step) -> Description:
    _, depth = geometry.product(step.node, step.inputs)
    return "matmul", {"depth": depth, **_bias_and_activation(step, MATMULS[step.node.op][1])}


def _row_products(step: Step) -> Description:
    return "matmul", {"depth": shape_of(step.inputs)[-1], **_bias_and_activation(step, 3)}


def _einsum(step: Step) -> Description:
    shapes = [shape_of(step.inputs, slot) for slot in range(len(step.inputs))]
    if products := einsum_products(step.node.attrs["equation"], shapes):
        return "matmul", {"products": products}
    if len(shapes) > 1:
        return "elementwise", {"steps": len(shapes) - 1}
    return "copy" if prod(shapes[0]) == prod(shape_of(step.outputs)) else "reduction", {}


def _experts(step: Step) -> Description:
    attrs, quantised = step.node.attrs, step.node.op == MS + "QMoE"
    tokens = prod(shape_of(step.inputs)[:-1]) * attrs.get("k", 1)
    products = []
    for number, slot in enumerate((2, 5, 8) if quantised else (2, 4, 6), 1):
        if operand(step.inputs, slot):
            _, rows, columns = shape_of(step.inputs, slot)
            products.append((tokens * rows, columns * 8 // expert_bits(step, number)))
    return "matmul", {"products": products}


def expert_bits(step: Step, matrix: int) -> int:
    """How much of a byte each weight of an expert's matrix takes; 8 where none are packed."""
    attrs = step.node.attrs
    if step.node.op != MS + "QMoE":
        return 8
    return int(attrs.get(f"fc{matrix}_expert_weight_bits") or attrs.get("expert_weight_bits", 4))


def _classical_model(step: Step) -> Description:
    """Count a product of each row with every support vector, and with every coefficient."""
    attrs, shape = step.node.attrs, shape_of(step.inputs)
    rows = prod(shape[:-1])
    lengths = [len(attrs.get(name, ())) for name in ("support_vectors", "coefficients")]
    return "matmul", {"products": [(rows, length) for length in lengths]}


def _attention(step: Step) -> Description:
    attrs = geometry.ATTENTIONS[step.node.op](step.node, step.inputs)._asdict()
    if step.node.op in (MS + "Attention", MS + "QAttention"):
        depth, width = shape_of(step.inputs, 1)
        attrs["products"] = [(attrs["batch"] * attrs["queries"] * width, depth)]
    return "attention", attrs


def _recurrent(step: Step) -> Description:
    matrices = [shape_of(step.inputs, slot) for slot in (1, 2)]
    if step.node.domain:  # the quantised form stores its matrices transposed
        matrices = [(directions, rows, columns) for directions, columns, rows in matrices]
    lengths = operand(step.inputs, 4)
    known = lengths is not None and lengths.data is not None
    steps = int(data_of(step.inputs, 4).sum()) if known else prod(shape_of(step.inputs)[:2])
    return "recurrent", {"steps": steps, "matrices": matrices}


def _batch_normalization(step: Step) -> Description:
    training = step.node.attrs.get("training_mode")
    return "normalization", {"statistics": "computed" if training else "stored"}


def _biased_activation(step: Step) -> Description:
    return "activation", {"function": "gelu", **_bias_and_activation(step, 1)}


def _clip(step: Step) -> Description:
    bounds = [step.node.attrs.get(name) for name in ("min", "max")]
    for slot, bound in enumerate(step.inputs[1:3]):
        bounds[slot] = bound.data.item() if bound and bound.data is not None else None
    return "activation", {"function": "relu6" if bounds == [0, 6] else "clip"}


def _pooling(step: Step) -> Description:
    attrs = step.node.attrs
    mode = {"mode": "max" if "Max" in step.node.op else "average"}
    if "kernel_shape" not in attrs:
        return "pooling", mode
    kernel, stride = tuple(attrs["kernel_shape"]), tuple(attrs.get("strides", ()))
    return "pooling", {"kernel": kernel, "stride": stride, **mode}


def _resize(step: Step) -> Description:
    mode = step.node.attrs.get("mode", "nearest")
    if mode == "nearest":
        return "resize", {"taps": 1}
    before, after = shape_of(step.inputs), shape_of(step.outputs)
    axes = max(len(before) - 2, sum(a != b for a, b in zip(before, after, strict=True)))
    return "resize", {"taps": (4 if "cubic" in mode else 2) ** axes}


def _grid_sample(step: Step) -> Description:
    mode = step.node.attrs.get("mode", "linear")
    taps = 1 if mode == "nearest" else 4 if "cubic" in mode else 2
    return "resize", {"taps": taps ** (len(shape_of(step.inputs)) - 2)}


def _roi_align(step: Step) -> Description:
    return "resize", {"taps": 4 * max(step.node.attrs.get("sampling_ratio", 0), 1) ** 2}


def _dft(step: Step) -> Description:
    before, after = shape_of(step.inputs), shape_of(step.outputs)
    axis = step.node.attrs.get("axis", 1 if step.opset < 20 else -2)
    if operand(step.inputs, 2):
        axis = data_of(step.inputs, 2).item()
    length = after[axis] if step.node.attrs.get("inverse") else before[axis]
    if operand(step.inputs, 1):
        length = data_of(step.inputs, 1).item()
    return "fourier", {"length": length, "transforms": prod(after[:-1]) // after[axis]}


def _stft(step: Step) -> Description:
    windowed = operand(step.inputs, 2)
    length = shape_of(step.inputs, 2)[0] if windowed else data_of(step.inputs, 3).item()
    return "fourier", {"length": length, "transforms": prod(shape_of(step.outputs)[:2])}


def _sort(step: Step) -> Description:
    length = shape_of(step.inputs)[step.node.attrs.get("axis", -1)]
    return "reduction", {"steps": max(1, ceil(log2(max(length, 1))))}


def _variadic(step: Step) -> Description:
    return "elementwise", {"steps": len(step.inputs) - (step.node.op != "Mean")}


def _scatter(step: Step) -> Description:
    return "copy" if step.node.attrs.get("reduction", "none") == "none" else "elementwise", {}


def _transpose(step: Step) -> Description:
    order = step.node.attrs.get("perm")
    return "copy", {"order": tuple(order)} if order else {}


def _softmax(step: Step) -> Description:
    """Before opset 13, all the axes from `axis` on are one."""
    axis, result = step.node.attrs.get("axis", -1), step.outputs[0]
    is_last = (
        step.opset < 13 or not (result and result.shape) or axis in (-1, len(result.shape) - 1)
    )
    return "softmax", {} if is_last else {"across_rows": True}


def _cast(step: Step) -> Description:
    return _VIEW if step.outputs[0] and step.outputs[0].base else ("copy", {})


def _all(names: Iterable[str], kind: Kind, **attrs: object) -> dict[str, Description]:
    return dict.fromkeys(names, (kind, attrs))


OPERATORS: Mapping[str, Description | Describer] = {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(("CausalConvWithState", MS + "CausalConvWithState"), _causal_convolution),
    **dict.fromkeys(MATMULS, _matmul),
    **dict.fromkeys(("GroupedMatMul", MS + "CDist"), _row_products),
    "Einsum": _einsum,
    **dict.fromkeys(microsoft("MoE QMoE"), _experts),
    **dict.fromkeys(
        classical("LinearClassifier LinearRegressor SVMClassifier SVMRegressor"), _classical_model
    ),
    **dict.fromkeys(geometry.ATTENTIONS, _attention),
    **dict.fromkeys(("LSTM", "GRU", "RNN", MS + "DynamicQuantizeLSTM"), _recurrent),
    "BatchNormalization": _batch_normalization,
    **_all(classical("Scaler") + standard("ImageScaler"), "normalization", statistics="stored"),
    **_all(
        standard("RMSNormalization SimplifiedLayerNormalization LpNormalization")
        + microsoft("SkipSimplifiedLayerNormalization")
        + classical("Normalizer"),
        "normalization",
        statistics="rms",
    ),
    **_all(
        standard("LayerNormalization InstanceNormalization GroupNormalization LRN")
        + standard("MeanVarianceNormalization")
        + microsoft("SkipLayerNormalization GroupNorm SkipGroupNorm")
        + microsoft("EmbedLayerNormalization QEmbedLayerNormalization"),
        "normalization",
        statistics="computed",
    ),
    **{op: ("activation", {"function": function}) for op, function in ACTIVATIONS.items()},
    **dict.fromkeys(microsoft("BiasGelu FastGelu BiasSplitGelu"), _biased_activation),
    **_all(("SwiGLU", MS + "SwiGLU"), "elementwise", fused="silu"),
    **_all(("GeGLU",), "elementwise", fused="gelu"),
    "Clip": _clip,
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **_all(microsoft("QLinearSoftmax BiasSoftmax"), "softmax"),
    **dict.fromkeys(
        standard("MaxPool AveragePool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool")
        + standard("MaxRoiPool")
        + microsoft("QLinearAveragePool QLinearGlobalAveragePool NhwcMaxPool MaxpoolWithMask")
        + microsoft("nchwc.MaxPool nchwc.AveragePool nchwc.GlobalMaxPool nchwc.GlobalAveragePool"),
        _pooling,
    ),
    **_all(
        UNARY
        + BINARY
        + COMPARISONS
        + tuple(RANDOM)
        + standard("Where IsInf IsNaN Scale BlackmanWindow HammingWindow HannWindow")
        + standard("MelWeightMatrix")
        + microsoft("QLinearAdd QLinearMul QLinearWhere MulInteger BiasAdd BiasDropout")
        + classical("Binarizer Imputer"),
        "elementwise",
    ),
    **_all(("Affine",), "elementwise", steps=2),
    **_all(("RotaryEmbedding", MS + "RotaryEmbedding"), "elementwise", steps=3),
    **_all(("AffineGrid", *microsoft("ComplexMul ComplexMulConj")), "elementwise", steps=4),
    **dict.fromkeys(VARIADIC, _variadic),
    **dict.fromkeys(standard("Scatter ScatterElements ScatterND"), _scatter),
    **_all(
        standard("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceLogSum ArgMax ArgMin")
        + standard("CumSum CumProd Hardmax NonZero NonMaxSuppression Unique Det")
        + standard("NegativeLogLikelihoodLoss")
        + microsoft("QLinearReduceMean ReduceSumInteger Unique"),
        "reduction",
    ),
    **_all(standard("ReduceL1 ReduceL2 ReduceSumSquare"), "reduction", steps=2),
    **_all(standard("ReduceLogSumExp LogCumSumExp"), "reduction", steps=3),
    **_all(("SoftmaxCrossEntropyLoss",), "reduction", steps=5),
    "TopK": _sort,
    **dict.fromkeys(("Resize", "Upsample", MS + "nchwc.Upsample"), _resize),
    **dict.fromkeys(("GridSample", MS + "GridSample"), _grid_sample),
    **dict.fromkeys(("RoiAlign", MS + "CropAndResize"), _roi_align),
    "DFT": _dft,
    "STFT": _stft,
    **_all(
        standard("QuantizeLinear DequantizeLinear DynamicQuantizeLinear DequantizePacked")
        + microsoft("QuantizeLinear DequantizeLinear"),
        "quantize",
    ),
    **_all(
        standard("Gather GatherElements GatherND Slice Compress TfIdfVectorizer")
        + microsoft("GatherND GatherBlockQuantized TorchEmbedding RelativePositionBias")
        + classical("ArrayFeatureExtractor CategoryMapper LabelEncoder TreeEnsemble")
        + classical("TreeEnsembleClassifier TreeEnsembleRegressor"),
        "gather",
    ),
    **_all(
        standard("Concat Split Pad Tile Expand DepthToSpace SpaceToDepth Col2Im Trilu")
        + standard("CenterCropPad ReverseSequence OneHot EyeLike ConstantOfShape Range MaxUnpool")
        + standard("TensorScatter Pack Unpack SplitToSequence ConcatFromSequence Crop")
        + standard("MemcpyFromHost MemcpyToHost DynamicSlice StringConcat StringSplit")
        + standard("StringNormalizer RegexFullMatch")
        + microsoft("QLinearConcat Pad Range Trilu UnfoldTensor RemovePadding RestorePadding")
        + microsoft("nchwc.ReorderInput nchwc.ReorderOutput NGramRepeatBlock Tokenizer")
        + classical("CastMap DictVectorizer FeatureVectorizer OneHotEncoder ZipMap"),
        "copy",
    ),
    "Transpose": _transpose,
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **_all(
        tuple(RESHAPES | MEASURES)
        + standard("SequenceEmpty SequenceConstruct SequenceInsert SequenceErase SequenceAt"),
        "view",
    ),
}

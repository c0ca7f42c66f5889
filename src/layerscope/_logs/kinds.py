"""Classifies a kernel by its operator type in any vendor's spelling, or else by its name.

A spelling is cut into words ("QLinearConv", "max_pool2d", "CONV_2D"), and the longest runs of
words are looked up in one table, so a new operator is one more word there.
"""

import functools
import re

from layerscope._records import Kind

Class = tuple[Kind, str | None]

_KINDS: dict[Kind, str] = {
    "attention": "attention sdpa mha",
    "recurrent": "lstm gru rnn",
    "convolution": "conv convolution deconv deconvolution dwconv depthwise depthwiseconv",
    "matmul": "matmul gemm qgemm gemv fullyconnected fullconnect fc innerproduct linear dense mm "
    "bmm addmm baddbmm mv dot einsum matrixmultiply moe",
    "pooling": "pool pooling maxpool avgpool averagepool maxpooling averagepooling argmaxpooling "
    "avgpooling globalaveragepool roialign roipool unpool maxunpool",
    "normalization": "norm normalization normalize batchnorm batchnormalize layernorm groupnorm "
    "instancenorm rmsnorm rms bn spatialbn lrn mvn scale scaleshift meanvariancenormalization",
    "softmax": "softmax logsoftmax softmaxlayer softargmax biassoftmax",
    "activation": "activation",
    "elementwise": "add sub subtract mul multiply div divide pow power sqrt rsqrt square squared "
    "exp log abs neg negate negative reciprocal floor ceil ceiling round sign sin cos tan mod "
    "remainder max min maximum minimum sum equal greater less eq ne lt le gt ge not and or xor "
    "logical bitwise where select selectv maskedfill rsub bias eltwise elementwise binary unary "
    "binaryop unaryop subgraph rotary rope isnan isinf pwn pointwise",
    "reduction": "reduce reduction mean argmax argmin amax amin cumsum topk sort var variance prod "
    "any nms nonmaxsuppression nonzero detectionpostprocess detectionoutput sumdim atensum "
    "cumulativesum",
    "resize": "resize upsample upsampling interp interpolate interpolation gridsample gridsampler "
    "upsamplelinear resizelinear",
    "fourier": "fft rfft irfft dft stft",
    "quantize": "quantize dequantize requantize quantizelinear dequantizelinear calib "
    "floattoint int8tofloat",
    "gather": "gather embedding embed index indexselect lookup",
    "copy": "copy memcpy concat concatenation cat stack pack unpack split slice crop pad padding "
    "constantpad transpose permute reorder reorg reformat cast convert dataconvert tile repeat "
    "expand broadcast shuffle shufflechannel reshuffle depthtospace spacetodepth spacetobatch "
    "batchtospace scatter indexput clone contiguous raster packing layout fill full zeros ones "
    "arange range constantofshape trilu flip reverse roll inputoperator outputoperator viewcopy "
    "squeezecopy unsqueezecopy selectcopy aliascopy tensortrans padv2 interleave "
    "depth2space space2depth space2batch batch2space",
    "view": "reshape view flatten squeeze unsqueeze expanddims identity noop dropout shape size "
    "input output parameter result const constant memorydata feed fetch getitem alias",
}
_FUNCTIONS = {
    "relu": "relu",
    "relu6": "relu6",
    "leaky_relu": "leakyrelu",
    "prelu": "prelu",
    "clip": "clip clamp hardtanh relun",
    "threshold": "threshold thresholdedrelu",
    "sigmoid": "sigmoid logistic",
    "log_sigmoid": "logsigmoid",
    "hardsigmoid": "hardsigmoid hsigmoid",
    "silu": "silu swish quickgelu",  # ONNX Runtime fuses x * sigmoid(x) into QuickGelu
    "hardswish": "hardswish hswish",
    "gelu": "gelu biasgelu",
    "softplus": "softplus softrelu",
    "shrink": "shrink hardshrink softshrink",
    "glu": "glu swiglu geglu",
} | {name: name for name in ("mish", "tanh", "erf", "elu", "selu", "celu", "softsign")}

_UNKNOWN: Class = ("unknown", None)
_WORDS: dict[str, Class] = {
    "qlinear": _UNKNOWN,  # only a prefix, and no linear layer
    **{word: (kind, None) for kind, words in _KINDS.items() for word in words.split()},
    **{word: ("activation", name) for name, words in _FUNCTIONS.items() for word in words.split()},
}
_LONGEST = 4
_MAIN: tuple[Kind, ...] = ("attention", "recurrent", "convolution", "matmul", "pooling")
"""What a fused kernel is called after, wherever it stands in the spelling."""

_CHAINS = {("softplus", "tanh"): "mish", ("hardsigmoid",): "hardswish", ("sigmoid",): "silu"}
"""Activations that are another one when a product with the input ends the fused kernel."""

_VAGUE_OPS = {"", "unknown", "activation", "eltwise", "unaryop", "unary", "custom"}
_INSERTED_OPS = re.compile(
    r"Reorder(Input|Output)?|Memcpy(To|From)Host|(In|Out)putOperator|io_copy(_once)?"
    r"|layout(_once)?|calib(_once)?|Reformat|ConvertTensor|DataConvert|Packing"
)
_INSERTED_NAMES = re.compile(
    r"^Reformatting CopyNode|(in|out)put reformatter \d+$| (to|from) nvm$| finish$|\S copy$"
)
_XNNPACK_DTYPES = {
    "F32": "float32", "PF32": "float32", "F16": "float16", "PF16": "float16", "BF16": "bfloat16",
    "QC8": "int8", "QS8": "int8", "PQS8": "int8", "QD8": "int8", "QP8": "int8", "S8": "int8",
    "QU8": "uint8", "U8": "uint8",
}  # fmt: skip


def classify(op: str | None, name: str = "") -> Class:
    """Return a kernel's kind, and the name of its function if it is an activation.

    The kernel's `name` counts only where `op` is absent or says little ("unknown", "Eltwise").
    """
    if is_inserted(op, name):
        return ("quantize" if op and op.startswith("calib") else "copy"), None
    by_op = _of_spelling(op or "")
    if (op or "").lower() not in _VAGUE_OPS:
        return by_op
    by_name = _of_name(name)
    return by_name if by_op == _UNKNOWN or by_name[0] == "activation" else by_op


def is_inserted(op: str | None, name: str = "") -> bool:
    """Tell whether the runtime itself added the kernel, to change a layout or to move data."""
    if op == "Cast":  # ONNX Runtime adds these around operators that lack a float16 kernel
        return name.startswith("Inserted")
    return bool(_INSERTED_OPS.fullmatch(op) if op else _INSERTED_NAMES.search(name))


@functools.lru_cache(maxsize=1024)
def _of_spelling(text: str) -> Class:
    found = _classes(text)
    return _main(found) or (found[0] if found else _UNKNOWN)


def _classes(text: str) -> list[Class]:
    text = re.sub(r"Re[Ll]U", "Relu", text[:200])
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", text)]
    found, at = [], 0
    while at < len(words):
        sizes = range(min(_LONGEST, len(words) - at), 0, -1)
        size = next((n for n in sizes if "".join(words[at : at + n]) in _WORDS), 1)
        found.append(_WORDS.get("".join(words[at : at + size]), _UNKNOWN))
        at += size
    return [match for match in found if match != _UNKNOWN]


def _main(found: list[Class]) -> Class | None:
    return next(((kind, None) for kind in _MAIN if (kind, None) in found), None)


def _of_name(name: str) -> Class:
    """A name lists the fused nodes, as in "a.weight + Conv_12 + PWN(Sigmoid_13, Mul_14)"."""
    if name.startswith("{"):  # a whole subgraph
        return _UNKNOWN
    nodes = [node.strip(" )") for node in re.split(r" \+ | \|\| |,|PWN\(", name[:2000])]
    nodes = [node for node in nodes if node and not node.endswith((".weight", ".bias"))]
    found = [_of_node(node) for node in nodes]
    functions = tuple(function for _, function in found if function)
    if main := _main(found):
        return main
    if functions in _CHAINS and re.search(r"Mul[_\d]*$", nodes[-1]):
        return "activation", _CHAINS[functions]
    if found and found[0] != _UNKNOWN:
        return found[0]
    return ("elementwise", None) if name.startswith("PWN(") else _UNKNOWN


def _of_node(path: str) -> Class:
    """The end of a path names the operator; the rest names only the modules around it."""
    parts = path.split(":")[0].split("_at_")[0].split("/")
    last = re.sub(r"(?i)(?<=relu)_(?=\d)", "_x", parts[-1])  # Relu_6 is the sixth, no ReLU6
    for part in reversed(last.split(".")):
        if (found := _of_spelling(part)) != _UNKNOWN:
            return found
    caffe = len(parts) > 1 and re.fullmatch(r"conv[\d_]*", parts[-2])  # as in conv1/7x7_s2
    return ("convolution", None) if caffe else _UNKNOWN


def xnnpack_dtype(op: str) -> str | None:
    """Read the type in an XNNPACK operator's name, such as "Convolution (NHWC, QC8) GEMM"."""
    match = re.search(r"\(N[A-Z]{1,4}, (\w{2,5})", op)
    return _XNNPACK_DTYPES.get(match[1]) if match else None

"""Sorts the tensors of a file into parameters, buffers and constants, by how they are used."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import SparseTensorProto, TensorProto

from layerscope._analysis.weights import weight_values
from layerscope._onnx.dtypes import DTYPES, FLOATS
from layerscope._onnx.file import tensor_array
from layerscope._readers.onnx.families import (
    BINARY,
    CONVOLUTIONS,
    MATMULS,
    MEASURES,
    MS,
    RESHAPES,
    VARIADIC,
    microsoft,
    standard,
)
from layerscope._readers.onnx.operators import OPERATORS, expert_bits
from layerscope._readers.onnx.values import ACTIVE, FIXED, Step, Value
from layerscope._readers.onnx.walk import Walk
from layerscope._records import Shape, Weight, storage_bytes
from layerscope._request import Array


class Use(IntEnum):
    """What an operator takes an operand for. Of a tensor's uses, the highest decides."""

    SETTING = 0
    DATA = 1
    BUFFER = 2
    WEIGHT = 3


def _slot_letters(weight: int, bias: int | None, first: str = "d") -> str:
    return first + "".join("w" if n in (weight, bias) else "-" for n in range(1, 10))


_LETTERS = {"-": Use.SETTING, "d": Use.DATA, "b": Use.BUFFER, "w": Use.WEIGHT}
_SLOTS: Mapping[str, str] = {
    **{op: _slot_letters(*slots) for op, slots in CONVOLUTIONS.items()},
    **{op: _slot_letters(*slots, first="w") for op, slots in MATMULS.items()},
    **dict.fromkeys((*BINARY, *VARIADIC, "Concat", "SequenceConstruct", "SequenceInsert"), "d"),
    **dict.fromkeys((*MEASURES, "ConstantOfShape", "Range"), "-"),
    **dict.fromkeys(("If", "Where"), "-d"),
    **dict.fromkeys(("Loop", "Scan", "SequenceMap", "Attention", MS + "BiasAdd"), "d"),
    **dict.fromkeys(("LSTM", "GRU", "RNN", MS + "DynamicQuantizeLSTM"), "dwww---w-"),
    **dict.fromkeys(
        standard("LayerNormalization RMSNormalization SimplifiedLayerNormalization PRelu")
        + standard("InstanceNormalization GroupNormalization")
        + microsoft("BiasGelu FastGelu BiasSplitGelu GroupNorm"),
        "dw",
    ),
    **dict.fromkeys(microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization"), "ddw"),
    **dict.fromkeys(microsoft("Attention QAttention CausalConvWithState"), "dww-"),
    **dict.fromkeys(microsoft("QLinearAdd QLinearMul"), "d--d-"),
    **dict.fromkeys(("Gather", MS + "GatherBlockQuantized", MS + "TorchEmbedding"), "w-"),
    "Einsum": "w",
    "BatchNormalization": "dwwb",
    "CausalConvWithState": "dww-",
    "GroupedMatMul": "dw-w",
    "RotaryEmbedding": "dbb-",
    MS + "RotaryEmbedding": "d-b",
    MS + "SkipGroupNorm": "dwwdw",
    MS + "MultiHeadAttention": "dddw-",
    MS + "GroupQueryAttention": "ddd----bb--w--ww-",
    MS + "EmbedLayerNormalization": "--wwwww-",
    MS + "QEmbedLayerNormalization": "--wwwww-",
    MS + "MoE": "ddw",
    MS + "QMoE": "ddw-ww-ww-w-",
    MS + "CDist": "w",
}
"""A letter for each operand, the last standing for all the rest. Other operators have "d-"."""

_CARRIERS = RESHAPES.union(
    standard("Transpose Cast CastLike Concat Split Slice Expand Tile Pad QuantizeLinear"),
    standard("DequantizeLinear DequantizePacked Unpack"),
    microsoft("QuantizeLinear DequantizeLinear"),
)
"""A weight that passes through one of these is still that weight."""
_BUFFER_NAME = re.compile(r"running_(mean|var)$|(cos|sin)_cached?|inv_freq|(attn|causal)_mask$")
_SCALE_NAME = re.compile(r"_(scales?|zero_points?)$")
_PARAMETER_NAME = re.compile(r"(^|[._])(weight|bias|alpha|beta|gamma|logit_scale)$")
_READS_CODES = re.compile(r"Dequantize|QLinear")
_INDEX_DTYPES = (TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING)
_CODE_DTYPES = frozenset(n for n, name in DTYPES.items() if re.fullmatch(r"u?int[248]", name))


class Usage(NamedTuple):
    """A tensor's highest use, and the first step that makes it, with the operand's position."""

    use: Use
    step: Step | None = None
    slot: int = 0


def usages(steps: Sequence[Step]) -> dict[Value, Usage]:
    """Find how each stored tensor is used, also through operators that only prepare it."""
    found: dict[Value, Usage] = {}
    scales = {s.outputs[1] for s in steps if s.node.op == "DynamicQuantizeLinear" and s.outputs[1:]}
    products = [step.outputs[0] for step in steps if step.node.op == "MatMul" and step.outputs]
    narrow = {value for value in products if value and value.shape and value.shape[-1] == 1}
    for step in reversed(steps):
        for slot, value in enumerate(step.inputs):
            if value is None or value.level == ACTIVE:
                continue
            usage = _usage(step, slot, found)
            if step.node.op == "Mul" and not scales.isdisjoint(step.inputs):
                usage = Usage(Use.SETTING, step)  # a weight's scale, times the input's
            elif (
                step.node.op == "Add" and value.shape == (1,) and not narrow.isdisjoint(step.inputs)
            ):
                usage = Usage(Use.WEIGHT, step, slot)  # the bias of a layer with one output
            for held in (value, value.base):
                if held and usage.use >= found.get(held, usage).use:
                    found[held] = usage
    return found


def _usage(step: Step, slot: int, found: Mapping[Value, Usage]) -> Usage:
    op = step.node.op
    letters = _SLOTS.get(op) or ("d-" if op in OPERATORS else "d")
    own = Usage(_LETTERS[letters[min(slot, len(letters) - 1)]], step, slot)
    results = [value for value in step.outputs if value]
    if own.use == Use.SETTING or any(value.level == ACTIVE for value in results):
        return own
    later = [found[value] for value in results if value in found]
    usage = max(later, key=lambda u: u.use, default=own)
    if op in _CARRIERS or usage.use == Use.SETTING:
        return usage
    return own


def find_weights(walk: Walk, found: Mapping[Value, Usage]) -> dict[Value, Weight]:
    """The parameters and buffers, each with an empty path."""
    bodies = walk.program.bodies.values()
    literals = frozenset[Value]().union(*[body.constants for body in bodies])
    held = [value for body in bodies for value in body.stored.values()]
    uses = {value: found.get(value) or _guess_usage(value) for value in held}
    # Some exporters write every weight as a Constant node; the others write none so.
    if not any(
        u.use == Use.WEIGHT and _may_be_weight(v) and v not in literals for v, u in uses.items()
    ):
        literals = frozenset()
    uses.update(_generated_weights(walk.steps, found))
    codes = {
        v.base or v for s in walk.steps if _READS_CODES.search(s.node.op) for v in s.inputs if v
    }
    for value, usage in uses.items():
        if usage.use == Use.DATA and value in codes and value.dtype in _CODE_DTYPES:
            uses[value] = usage._replace(use=Use.WEIGHT if value.shape else Use.SETTING)
    weights = {value: _weight(value, usage, value in literals) for value, usage in uses.items()}
    return {value: weight for value, weight in weights.items() if weight}


def _guess_usage(value: Value) -> Usage:
    """Classify a tensor that no operator uses. A matrix of bytes is a quantised weight."""
    if _SCALE_NAME.search(value.name):
        return Usage(Use.SETTING)
    matrix = value.dtype in _CODE_DTYPES and len(value.shape or ()) > 1
    return Usage(Use.WEIGHT if matrix else Use.DATA)


def _may_be_weight(value: Value) -> bool:
    return value.dtype not in _INDEX_DTYPES and bool(value.elements)


def _generated_weights(
    steps: Sequence[Step], found: Mapping[Value, Usage]
) -> Iterator[tuple[Value, Usage]]:
    """Find the ConstantOfShape results that replace the weights in a file saved without them."""
    for step in steps:
        value = step.outputs[0] if step.node.op == "ConstantOfShape" and step.outputs else None
        if value and value.level == FIXED and value in found and found[value].use > Use.DATA:
            yield value, found[value]


def _weight(value: Value, usage: Usage, literal: bool) -> Weight | None:
    if usage.use == Use.SETTING or not _may_be_weight(value):
        return None
    if usage.use == Use.DATA and value.dtype not in FLOATS:
        return None
    if usage.use == Use.DATA and value.elements == 1 and not _is_lone_parameter(value, literal):
        return None
    if usage.step and usage.step.node.op == "Gather" and value.dtype == TensorProto.INT32:
        return None
    # onnxsim puts weights that it folded in Constant nodes too, but not under torch's names.
    table = literal and (usage.use != Use.WEIGHT or "Constant" in value.name)
    buffer = table or _is_buffer(value, usage)
    if literal and usage.use == Use.WEIGHT and not _is_literal_weight(usage):
        return None
    shape, dtype = _unpacked_shape(value, usage)
    trainable = value.dtype in FLOATS and not buffer
    return Weight(value.name, "", shape, dtype, _stored_bytes(value), buffer, trainable)


def _is_buffer(value: Value, usage: Usage) -> bool:
    shape = value.shape or ()
    mask = len(shape) == 4 and shape[:2] == (1, 1) and shape[2] == shape[3] > 1
    if usage.use == Use.BUFFER or (mask and usage.use == Use.DATA):
        return True
    return bool(_BUFFER_NAME.search(value.name))


def _is_lone_parameter(value: Value, literal: bool) -> bool:
    """Whether a single number is named as a weight. Otherwise it is a constant of a formula."""
    return not literal and bool(_PARAMETER_NAME.search(value.name))


def _is_literal_weight(usage: Usage) -> bool:
    """False for the ones and zeros that exporters give a normalisation that has no weights."""
    return not (usage.step and "Normalization" in usage.step.node.op and usage.slot in (1, 2))


def _stored_bytes(value: Value) -> int:
    stored = value.stored
    parts = (stored.values, stored.indices) if isinstance(stored, SparseTensorProto) else ()
    sizes = [(prod(part.dims), part.data_type) for part in parts] or [(value.elements, value.dtype)]
    return sum(storage_bytes(count, DTYPES.get(dtype)) or 0 for count, dtype in sizes)


def _unpacked_shape(value: Value, usage: Usage) -> tuple[Shape, str]:
    shape, dtype, step = value.shape or (), DTYPES.get(value.dtype, "unknown"), usage.step
    if step is None or value.dtype != TensorProto.UINT8:
        return shape, dtype
    op, attrs = step.node.op, step.node.attrs
    if op in (MS + "MatMulNBits", MS + "MatMulBnb4"):
        return (attrs["N"], attrs["K"]), f"uint{attrs.get('bits', 4)}"
    if op in (MS + "GatherBlockQuantized", MS + "QMoE"):
        bits = expert_bits(step, usage.slot // 3 + 1) if "MoE" in op else attrs.get("bits", 4)
        return (*shape[:-1], shape[-1] * 8 // bits), f"uint{bits}"
    return shape, dtype


def attribute_weights(step: Step, name: str, path: str, values: bool) -> Iterator[Weight]:
    """Yield the parameters that the models of ai.onnx.ml hold in attributes."""
    for key in ("coefficients", "intercepts", "support_vectors", "rho"):
        if numbers := step.node.attrs.get(key):
            statistics = weight_values(np.array(numbers, np.float32)) if values else None
            shape, size = (len(numbers),), 4 * len(numbers)
            yield Weight(f"{name}.{key}", path, shape, "float32", size, values=statistics)


def with_values(weight: Weight, value: Value, path: Path) -> Weight:
    """Add the statistics of a weight's values, or of its integer codes if it is quantised."""
    if value.stored is None:
        return weight
    if isinstance(value.stored, SparseTensorProto):
        held = tensor_array(value.stored.values, path)
        array = np.pad(held, (0, prod(weight.shape) - held.size))
    else:
        array = tensor_array(value.stored, path)
    if value.dtype == TensorProto.UINT8 and weight.dtype != "uint8":
        array = _unpack_codes(array, int(weight.dtype.removeprefix("uint")))
    return replace(weight, values=weight_values(array))


def _unpack_codes(packed: Array, bits: int) -> Array:
    return np.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)

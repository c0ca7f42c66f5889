"""Applies torchstat's formulas to the operators of a report."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from layerscope._records import Kind, Operator, Shape

if TYPE_CHECKING:
    from torch import nn

_ONE_STEP = ("relu", "relu6", "clip")
Counts = tuple[int, int]
"""MAdd, which is about FLOPs, and Flops, which is about MACs."""


class Cost(NamedTuple):
    madd: int
    flops: int
    read: int
    written: int


def _first_size(shapes: Sequence[Shape | None]) -> int:
    return prod(shapes[0]) if shapes and shapes[0] is not None else 0


def _convolution(op: Operator, macs: int, flops: int, module: "nn.Module") -> Counts:
    """Count a convolution. The first term of each sum needs no addition."""
    results, biased = _first_size(op.output_shapes), flops > 2 * macs
    sums = results
    if getattr(module, "transposed", False) and op.input_shapes[0] and op.output_shapes[0]:
        sums = _first_size(op.input_shapes) // op.input_shapes[0][1] * op.output_shapes[0][1]
    return 2 * macs - sums * (not biased), macs + results * biased


def _normalization(op: Operator, macs: int, flops: int, module: "nn.Module") -> Counts:
    if not _has_stored_statistics(op):
        return flops, flops
    return 2 * flops, flops if getattr(module, "affine", True) else flops // 2


def _has_stored_statistics(op: Operator) -> bool:
    return op.kind == "normalization" and op.flops == 2 * _first_size(op.output_shapes)


def _activation(op: Operator, macs: int, flops: int, module: "nn.Module") -> Counts:
    results = _first_size(op.output_shapes)
    return results if op.function in _ONE_STEP else flops, results


def _pooling(op: Operator, macs: int, flops: int, module: "nn.Module") -> Counts:
    saved = _first_size(op.output_shapes) if "max" in op.op else 0
    return flops - saved, _first_size(op.input_shapes)


_FORMULAS: Mapping[Kind, Callable[[Operator, int, int, "nn.Module"], Counts]] = {
    "convolution": _convolution,
    "matmul": lambda op, macs, flops, module: (2 * macs - _first_size(op.output_shapes), macs),
    "normalization": _normalization,
    "activation": _activation,
    "pooling": _pooling,
    "softmax": lambda op, macs, flops, module: (3 * _first_size(op.output_shapes) - 1, flops),
    "resize": lambda op, macs, flops, module: (flops, _first_size(op.output_shapes)),
}


def cost_of(op: Operator, module: "nn.Module") -> Cost:
    """Apply torchstat's formula. Without one, MAdd is our FLOPs and Flops is our MACs."""
    macs, flops, read, written = (
        n or 0 for n in (op.macs, op.flops, op.bytes_read, op.bytes_written)
    )
    formula = _FORMULAS.get(op.kind) if op.flops is not None else None
    counts = formula(op, macs, flops, module) if formula else (flops, macs or flops)
    if _has_stored_statistics(op) and written and (shape := op.output_shapes[0]):
        read = written + 2 * shape[1] * written // prod(shape)  # two values for each channel
    return Cost(*counts, read, written)

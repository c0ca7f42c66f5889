"""Computes the layouts of the results of the most common operators.

torch's meta kernels for these are slow Python that takes seconds to import, and they accept some
operands that the real kernels reject. A rule returns None to leave a call to the meta kernel.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from layerscope._readers.pytorch.invocation import Invocation, flat_tensors, per_axis
from layerscope._records import Shape


class RejectedError(RuntimeError):
    """The real kernel is certain to refuse these operands."""


class Layout(NamedTuple):
    shape: Shape
    strides: tuple[int, ...]
    dtype: torch.dtype


@functools.lru_cache(maxsize=4096)
def _dense_layout(shape: Shape, dtype: torch.dtype, channels_last: bool = False) -> Layout:
    axes = list(reversed(range(len(shape))))
    strides, step = [0] * len(shape), 1
    for axis in [1, *axes[:-2], 0] if channels_last else axes:
        strides[axis] = step
        step *= max(shape[axis], 1)
    return Layout(tuple(shape), tuple(strides), dtype)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Check the strides exactly. A channels-last tensor can pass `is_contiguous` too."""
    return bool(tensor.stride() == _dense_layout(tensor.shape, tensor.dtype).strides)


def _is_channels_last(tensor: torch.Tensor) -> bool:
    """Return whether the strides grow in the order C, W, H, N, as torch's kernels test it."""
    shape, strides, least = tensor.shape, tensor.stride(), 0
    if len(shape) not in (4, 5) or not strides[1] or 0 in shape:
        return False
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def _check_same_dtype(*tensors: object) -> None:
    types = [str(tensor.dtype).removeprefix("torch.") for tensor in flat_tensors(tensors)]
    if len(set(types)) > 1:
        raise RejectedError(f"the operands must have one data type, and have {', '.join(types)}")


def _convolution(call: Invocation) -> Layout | None:
    data, weight, groups = call[0], call[1], call["groups"]
    _check_same_dtype(data, weight, call["bias"])
    if data.dim() != weight.dim():
        raise RejectedError(f"a weight of {weight.dim()} dimensions needs an input of as many")
    channels = weight.shape[0] if call["transposed"] else weight.shape[1] * groups
    if data.shape[1] != channels:
        raise RejectedError(f"it takes {channels} channels, and the input has {data.shape[1]}")
    if call["transposed"]:
        return None
    shape = (data.shape[0], weight.shape[0], *_output_sizes(call, data.shape[2:], weight.shape[2:]))
    return _dense_layout(shape, data.dtype, _is_channels_last(data) or _is_channels_last(weight))


def _output_sizes(call: Invocation, sides: Sequence[int], kernel: Sequence[int]) -> list[int]:
    stride = per_axis(call["stride"] or kernel, len(sides))
    padding, dilation = (per_axis(call[name], len(sides)) for name in ("padding", "dilation"))
    counts = [
        (side + 2 * pad - gap * (width - 1) - 1) // step + 1
        for side, width, step, pad, gap in zip(
            sides, kernel, stride, padding, dilation, strict=True
        )
    ]
    if min(counts) < 1:
        raise RejectedError(f"the input {tuple(sides)} is smaller than the kernel {tuple(kernel)}")
    return counts


def _max_pool(call: Invocation) -> tuple[Layout, Layout] | None:
    data, kernel = call[0], per_axis(call["kernel_size"], 2)
    padded = any(2 * p > k for p, k in zip(per_axis(call["padding"], 2), kernel, strict=True))
    if call["ceil_mode"] or padded or data.dim() != 4:
        return None
    shape = (*data.shape[:2], *_output_sizes(call, data.shape[2:], kernel))
    channels_last = _is_channels_last(data)
    return _dense_layout(shape, data.dtype, channels_last), _dense_layout(
        shape, torch.int64, channels_last
    )


def _batch_norm(call: Invocation) -> tuple[Layout, Layout, Layout] | None:
    data = call[0]
    if not data.is_cpu or data.dtype != torch.float32:
        return None
    _check_same_dtype(call.args[:5])
    saved = _dense_layout((data.shape[1] if call["training"] else 0,), data.dtype)
    channels_last = _is_channels_last(data) and not data.is_contiguous()
    return _dense_layout(data.shape, data.dtype, channels_last), saved, saved


def _matmul(call: Invocation) -> Layout | None:
    *bias, left, right = call.args
    if len(call.args) != 2 + call.schema.name.endswith("addmm") or call["out"] is not None:
        return None
    _check_same_dtype(call.args)
    if left.dim() != 2 or right.dim() != 2:
        return None
    if left.shape[1] != right.shape[0]:
        raise RejectedError(
            f"it takes {right.shape[0]} features, and the input has {left.shape[1]}"
        )
    if bias and bias[0].shape != right.shape[1:]:
        return None
    return _dense_layout((left.shape[0], right.shape[1]), left.dtype)


def _embedding(call: Invocation) -> Layout | None:
    table, indices = call[0], call[1]
    if indices.dtype not in (torch.int64, torch.int32):
        raise RejectedError(f"an embedding takes int64 or int32 indices, not {indices.dtype}")
    return (
        _dense_layout((*indices.shape, table.shape[1]), table.dtype) if table.dim() == 2 else None
    )


def _grouped_matmul(call: Invocation) -> Layout | None:
    """Handle every data type. The meta kernel accepts only CUDA's 16-bit types."""
    left, right = call[0], call[1]
    if left.shape[-1] != right.shape[-2]:
        return None
    shape: Shape = (left.shape[-2], right.shape[-1])
    if left.dim() == right.dim():
        shape = (len(left if left.dim() == 3 else call["offs"]), *shape)
    return _dense_layout(shape, call["out_dtype"] or left.dtype)


def _mean(call: Invocation) -> Layout | None:
    data, axes = call[0], call["dim"]
    plain = _is_dense(data) and data.is_floating_point() and not call.kwargs
    if not (plain and axes and call["keepdim"] and all(-data.dim() <= a < 0 for a in axes)):
        return None
    shape = [1 if axis - data.dim() in axes else n for axis, n in enumerate(data.shape)]
    return _dense_layout(tuple(shape), data.dtype)


def _elementwise(call: Invocation) -> Layout | None:
    """Handle dense floats of one type, where the first operand has the result's shape."""
    first, *others = flat_tensors(call.args)
    if not first.is_floating_point() or not _is_dense(first) or call["out"] is not None:
        return None
    for other in others:
        fits = all(b in (1, a) for a, b in zip(first.shape[::-1], other.shape[::-1], strict=False))
        if not fits or other.dim() > first.dim() or other.dtype != first.dtype:
            return None
        if not _is_dense(other):
            return None
    is_complex = any(isinstance(arg, complex) for arg in call.args)
    return None if is_complex else _dense_layout(first.shape, first.dtype)


_ELEMENTWISE = "add sub mul div relu hardtanh hardswish hardsigmoid sigmoid silu gelu tanh mish"

RULES: Mapping[str, Callable[[Invocation], Layout | tuple[Layout, ...] | None]] = {
    "aten.convolution": _convolution,
    "aten.max_pool2d_with_indices": _max_pool,
    "aten.native_batch_norm": _batch_norm,
    "aten.mm": _matmul,
    "aten.addmm": _matmul,
    "aten.embedding": _embedding,
    "aten._grouped_mm": _grouped_matmul,
    "aten.mean": _mean,
    **{f"aten.{name}{end}": _elementwise for name in _ELEMENTWISE.split() for end in ("", "_")},
}


def infer_layouts(call: Invocation) -> Layout | tuple[Layout, ...] | None:
    rule = RULES.get(call.schema.name)
    return rule(call) if rule else None

"""The dimensions of the results of ncnn's layers that move, resize or reduce data."""

from itertools import pairwise
from math import prod

import numpy as np

from layerscope._readers.deployed import UnresolvedError
from layerscope._readers.ncnn.node import MismatchError, Node, set_axis
from layerscope._readers.ncnn.param import UNSET
from layerscope._records import Shape

_AXES = ("", "w", "hw", "chw", "cdhw")
_NO_BATCH_AXIS = 233
# The new axes of each order, innermost first.
_ORDERS = {
    1: "w",
    2: "wh hw",
    3: "whc hwc wch cwh hcw chw",
    4: """whdc hwdc wdhc dwhc hdwc dhwc whcd hwcd wchd cwhd hcwd chwd
        wdch dwch wcdh cwdh dcwh cdwh hdcw dhcw hcdw chdw dchw cdhw""",
}


def _by_axis(dims: Shape) -> dict[str, int]:
    return dict(zip(_AXES[len(dims)], dims, strict=True))


def _settings(node: Node, keys: str, default: int = 0) -> list[int]:
    """Read a setting for each axis of the data. `keys` holds those of w, h, d and c."""
    numbers = dict(zip("whdc", map(int, keys.split()), strict=True))
    return [node.get(numbers[axis], default) for axis in _AXES[len(node.dims())]]


def same(node: Node) -> list[Shape]:
    return [node.dims()] * len(node.layer.tops)


def broadcast(node: Node) -> list[Shape]:
    """ncnn lines a shorter operand up at the outermost axis, unless it is a row."""
    longer, shorter = sorted((node.dims(), node.dims(-1)), key=len, reverse=True)
    ones = (1,) * (len(longer) - len(shorter))
    is_row = len(shorter) == 1 and shorter[0] != longer[0]
    return [tuple(map(max, longer, ones + shorter if is_row else shorter + ones))]


def reshape(node: Node) -> list[Shape]:
    """0 copies a size, and -1 takes what is left. The target may include the batch."""
    is_expression, old = 6 in node.layer.settings, _by_axis(node.dims())
    target = node.evaluate(6)[::-1] if is_expression else list(node.layer.blob_dims(UNSET))
    moves_batch = any(node.get(key, _NO_BATCH_AXIS) != _NO_BATCH_AXIS for key in (12, 13))
    if moves_batch and not 0 < len(target) < len(_AXES):
        raise UnresolvedError
    total = prod(old.values()) * (node.batch if moves_batch else 1)
    axes = _AXES[len(target)]
    sizes = [size or old.get(axis, 1) for axis, size in zip(axes, target, strict=True)]
    sizes = [total // -prod(sizes) if size == -1 else size for size in sizes]
    if prod(sizes) != total:
        raise MismatchError(f"can't reshape {total:,} values to {tuple(target)}")
    if moves_batch:
        axis = node.get(13, _NO_BATCH_AXIS)
        node.batch = 1 if axis == _NO_BATCH_AXIS else sizes.pop(axis)
    return [tuple(sizes) or (1,)]


def permute(node: Node) -> list[Shape]:
    sizes = _by_axis(node.dims())
    order = _ORDERS[len(sizes)].split()[node.get(0) if len(sizes) > 1 else 0]
    return [tuple(sizes[axis] for axis in reversed(order))]


def squeeze(node: Node) -> list[Shape]:
    dims, axes = node.dims(), node.layer.integers(3)
    chosen = [axis % len(dims) for axis in axes]
    flags = [axis in chosen for axis in range(len(dims))] if axes else _settings(node, "0 1 11 2")
    return [tuple(n for n, flag in zip(dims, flags, strict=True) if n > 1 or not flag) or (1,)]


def expand_dims(node: Node) -> list[Shape]:
    dims, axes = list(node.dims()), node.layer.integers(3)
    if not axes:
        raise UnresolvedError
    for axis in sorted(axis % (len(dims) + len(axes)) for axis in axes):
        dims.insert(axis, 1)
    return [tuple(dims)]


def concat(node: Node) -> list[Shape]:
    parts, axis = node.all_dims(), node.get(0)
    if len({set_axis(dims, axis) for dims in parts}) > 1:
        raise MismatchError("can't join them")
    return [set_axis(parts[0], axis, sum(dims[axis] for dims in parts))]


def split(node: Node) -> list[Shape]:
    dims, axis, sizes = node.dims(), node.get(1), node.layer.integers(0)
    if indices := node.layer.integers(2):
        cuts = pairwise([0, *indices, dims[axis]])
        sizes = [len(range(dims[axis])[start:end]) for start, end in cuts]
    for index, size in enumerate(sizes):
        if size == UNSET:
            sizes[index] = (dims[axis] - sum(sizes[:index])) // (len(sizes) - index)
    return [set_axis(dims, axis, size) for size in sizes]


def crop(node: Node) -> list[Shape]:
    dims, layer = node.dims(), node.layer
    if 19 in layer.settings:
        starts, ends, axes = (node.evaluate(k) if k in layer.settings else [] for k in (19, 20, 21))
    else:
        starts, ends, axes = (layer.integers(key) for key in (9, 10, 11))
    if not starts:
        return [_crop_by_offsets(node)]
    for axis, start, end in zip(axes or range(len(dims)), starts, ends, strict=False):
        cut = slice(0 if start == UNSET else start, None if end in (UNSET, 0) else end)
        dims = set_axis(dims, axis, len(range(dims[axis])[cut]))
    return [dims]


def _crop_by_offsets(node: Node) -> Shape:
    """Caffe's form, which cuts each side or takes the size of a second input."""
    dims = node.dims()
    if node.get(0) == UNSET:  # the second input's values give the size
        raise UnresolvedError
    if node.shapes[1:]:
        return dims[: -len(node.dims(1))] + node.dims(1)
    before, after, stated = (_settings(node, k) for k in ("0 1 13 2", "6 7 15 8", "3 4 14 5"))
    left = [size - a - b for size, a, b in zip(dims, before, after, strict=True)]
    return tuple(min(n, limit) if limit > 0 else n for n, limit in zip(left, stated, strict=True))


def pad(node: Node) -> list[Shape]:
    dims = node.dims()
    extra = [node.get(7) + node.get(8), node.get(0) + node.get(1), node.get(2) + node.get(3)]
    return [tuple(map(sum, zip(dims, [0, *extra][-len(dims) :], strict=True)))]


def tile(node: Node) -> list[Shape]:
    dims, repeats = node.dims(), node.layer.integers(2)
    if not repeats:
        return [set_axis(dims, node.get(0), dims[node.get(0)] * node.get(1, 1))]
    rank = max(len(dims), len(repeats))
    pairs = zip(((1,) * rank + dims)[-rank:], ([1] * rank + repeats)[-rank:], strict=True)
    return [tuple(map(prod, pairs))]


def reduce(node: Node) -> list[Shape]:
    dims = node.dims()
    gone = range(len(dims)) if node.get(1, 1) else [n % len(dims) for n in node.layer.integers(3)]
    if node.get(4):
        return [tuple(1 if axis in gone else size for axis, size in enumerate(dims))]
    return [tuple(size for axis, size in enumerate(dims) if axis not in gone) or (1,)]


@np.errstate(over="ignore")
def interpolate(node: Node) -> list[Shape]:
    """A vector is taken as channels of one pixel, and a matrix is resized along its rows."""
    dims = node.dims() if len(node.dims()) > 1 else (*node.dims(), 1, 1)
    sizes = [node.get(3), node.get(4)]
    if 9 in node.layer.settings:
        sizes = node.evaluate(9)[::-1]
    elif node.get(5):
        sizes = list(node.dims(1)[-2:])
    elif 0 in sizes:
        scales = [np.float32(node.layer.number(key, 1)) for key in (1, 2)]
        sizes = [int(np.float32(n) * scale) for n, scale in zip(dims[-2:], scales, strict=True)]
    return [(dims[0], *sizes[1 - len(dims) :])]


def scale_space(node: Node, up: int, down: int) -> list[Shape]:
    """Move pixels between the channels and the height and width."""
    channels, height, width = node.dims()
    return [(channels * down**2 // up**2, height * up // down, width * up // down)]


def grid_sample(node: Node) -> list[Shape]:
    return [(node.dims()[0], *(node.dims(1)[1:] if node.get(3) else node.dims(1)[:-1]))]


def prior_box(node: Node) -> list[Shape]:
    sizes, larger, ratios = (len(node.layer.integers(key)) for key in (0, 1, 2))
    cells = prod(node.dims()[-2:])
    if len(node.shapes) == 1 and node.get(9) == UNSET and not larger:  # MXNet's form
        return [(4 * cells * (sizes + ratios - 1),)]
    return [(2, 4 * cells * (sizes * (1 + ratios * (1 + node.get(7, 1))) + larger))]


def ssd_boxes(node: Node) -> list[Shape]:
    return [(node.get(3, 100), 6)]


def yolo_boxes(node: Node) -> list[Shape]:
    return [(node.get(1, 5) * sum(prod(dims[-2:]) for dims in node.all_dims()), 6)]

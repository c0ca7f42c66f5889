"""The shapes of the results of operators that compute: convolutions, products, pools and so on."""

from collections.abc import Sequence
from math import prod

import numpy as np

from layerscope._base import units as units
from layerscope._readers.paddle.nodes import Node, UnresolvedError
from layerscope._records import Shape


class MismatchError(Exception):
    """Shapes that Paddle would refuse. The message follows the operator's name."""


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = [
        set(c) - {1} for c in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)
    ]
    if any(len(sizes) > 1 for sizes in columns):
        raise MismatchError(f"can't combine {units.shapes(shapes, 3)}")
    return tuple(next(iter(sizes), 1) for sizes in columns)


def image(node: Node) -> tuple[int, int, Shape]:
    """The batch, the channels and the spatial sizes of the data."""
    batch, *rest = node.shape()
    if node.channels_last:
        return batch, rest[-1], tuple(rest[:-1])
    return batch, rest[0], tuple(rest[1:])


def image_like(node: Node, channels: int, sizes: Sequence[int]) -> list[Shape]:
    batch = node.shape()[0]
    return [(batch, *sizes, channels) if node.channels_last else (batch, channels, *sizes)]


def _paddings(node: Node, axes: int) -> list[int]:
    """Both sides together, for each axis."""
    given = [] if node.get("padding_algorithm") == "VALID" else node.ints("paddings")
    if len(given) == 2 * axes:
        return [given[2 * axis] + given[2 * axis + 1] for axis in range(axes)]
    return [2 * padding for padding in given] or [0] * axes


def _spans(node: Node, kernel: Sequence[int]) -> list[int]:
    dilations = node.ints("dilations") or [1] * len(kernel)
    return [dilation * (size - 1) + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def windows(node: Node, sizes: Shape, kernel: Sequence[int]) -> list[int]:
    """How often the kernel fits along each axis. Paddle's division rounds towards zero."""
    strides, counts = node.ints("strides"), []
    if node.get("padding_algorithm") == "SAME":
        return [-(-size // stride) for size, stride in zip(sizes, strides, strict=True)]
    paddings = _paddings(node, len(sizes))
    for size, span, stride, padding in zip(
        sizes, _spans(node, kernel), strides, paddings, strict=True
    ):
        room = size + padding - span + (stride - 1 if node.get("ceil_mode") else 0)
        counts.append(int(room / stride) + 1)
    if min(counts) < 1:
        raise MismatchError(f"has a {units.shape(kernel)} window for only {units.shape(sizes)}")
    return counts


def _check_channels(given: int, wanted: int) -> None:
    if given != wanted:
        raise MismatchError(f"takes {units.plural(wanted, 'channel')}, not {given}")


def convolution(node: Node) -> list[Shape]:
    _, channels, sizes = image(node)
    filters, depth, *kernel = node.shape("filter")
    _check_channels(channels, depth * max(node.get("groups", 1), 1))
    return image_like(node, filters, windows(node, sizes, kernel))


def transposed_convolution(node: Node) -> list[Shape]:
    _, channels, sizes = image(node)
    depth, filters, *kernel = node.shape("filter")
    _check_channels(channels, depth)
    strides, spans, paddings = (
        node.ints("strides"),
        _spans(node, kernel),
        _paddings(node, len(sizes)),
    )
    if node.get("padding_algorithm") == "SAME":  # padded as the forward convolution would be
        axes = zip(sizes, strides, kernel, strict=True)
        paddings = [max((-(-size // step) - 1) * step + k - size, 0) for size, step, k in axes]
        spans = kernel
    extra = node.ints("output_padding") or [0] * len(sizes)
    grown = [
        (size - 1) * strides[axis] - paddings[axis] + spans[axis] + extra[axis]
        for axis, size in enumerate(sizes)
    ]
    return image_like(node, filters * node.get("groups", 1), node.ints("output_size") or grown)


def pool(node: Node) -> list[Shape]:
    _, channels, sizes = image(node)
    kernel = node.ints("kernel_size")
    if node.get("global_pooling"):
        kernel = [1] * len(sizes)
    elif not node.get("adaptive"):
        kernel = windows(node, sizes, kernel)
    return image_like(node, channels, kernel) * 2


def unfold(node: Node) -> list[Shape]:
    """Its paddings go round the image, where a convolution's go axis by axis."""
    (batch, channels, *sizes), kernel = node.shape(), node.ints("kernel_sizes")
    paddings, spans, strides = node.ints("paddings"), _spans(node, kernel), node.ints("strides")
    counts = [(sizes[n] + sum(paddings[n::2]) - spans[n]) // strides[n] + 1 for n in range(2)]
    return [(batch, channels * prod(kernel), prod(counts))]


def interpolation(node: Node) -> list[Shape]:
    _, channels, sizes = image(node)
    wanted = node.ints("size_tensor") or node.ints("out_size")
    scales = [scale for scale in node.numbers("scale_tensor") or node.numbers("scale") if scale > 0]
    if scales and not wanted:
        factors = np.broadcast_to(np.array(scales, np.float32), len(sizes))
        wanted = [int(size) for size in factors * np.array(sizes, np.float32)]
    wanted = wanted or [node.get(f"out_{axis}") for axis in "dhw"[-len(sizes) :]]
    return image_like(node, channels, wanted)


def pixel_shuffle(node: Node) -> list[Shape]:
    _, channels, sizes = image(node)
    up, down = node.get("upscale_factor", 1), node.get("downscale_factor", 1)
    return image_like(node, channels * down**2 // up**2, [size * up // down for size in sizes])


def spatial_padding(node: Node) -> list[Shape]:
    """pad3d starts at the last axis, and the older pad2d at the first."""
    (_, channels, sizes), paddings = image(node), node.ints("paddings")
    totals = [sum(paddings[index : index + 2]) for index in range(0, len(paddings), 2)]
    totals = totals if node.op == "pad2d" else totals[::-1]
    return image_like(node, channels, [sum(pair) for pair in zip(sizes, totals, strict=True)])


def _check_depth(given: int, wanted: int) -> None:
    if given != wanted:
        raise MismatchError(f"takes {wanted} features, not {given}")


def product(node: Node) -> list[Shape]:
    left, right = node.shape(), node.shape("y")
    if node.get("transpose_x") and len(left) > 1:
        left = (*left[:-2], left[-1], left[-2])
    if node.get("transpose_y") and len(right) > 1:
        right = (*right[:-2], right[-1], right[-2])
    _check_depth(left[-1], right[-2:][0])
    columns = right[-1:] if len(right) > 1 else ()
    return [(*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns)]


def flattened_product(node: Node) -> list[Shape]:
    left, right = node.shape(), node.shape("y")
    rows, depth = node.get("x_num_col_dims", 1), node.get("y_num_col_dims", 1)
    _check_depth(prod(left[rows:]), prod(right[:depth]))
    return [left[:rows] + right[depth:]]


def einsum(node: Node) -> list[Shape]:
    terms, arrow, result = node.args["equation"].replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    hidden: Shape = ()
    for term, value in zip(terms.split(","), node.args["x"], strict=True):
        before, _, after = term.partition("...")
        end = len(value.dims) - len(after)
        hidden = broadcast(hidden, value.dims[len(before) : end])
        for letter, size in zip(
            before + after, value.dims[: len(before)] + value.dims[end:], strict=True
        ):
            (sizes[letter],) = broadcast((size,), (sizes.get(letter, 1),))
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in sizes if terms.count(letter) == 1))
    before, dots, after = result.partition("...")
    return [(*(sizes[c] for c in before), *(hidden if dots else ()), *(sizes[c] for c in after))]


def recurrent(node: Node) -> list[Shape]:
    steps, batch, width = node.shape()
    _check_depth(width, node.args["input_size"])
    directions, hidden = 1 + bool(node.get("is_bidirec")), node.args["hidden_size"]
    state = (node.args["num_layers"] * directions, batch, hidden)
    states = [state] * (2 if node.get("mode") == "LSTM" else 1)
    return [(steps, batch, directions * hidden), (0,), *states]


def batch_norm(node: Node) -> list[Shape]:
    _check_channels(image(node)[1], node.shape("mean")[0])
    return [node.shape()]


def reduction(node: Node) -> list[Shape]:
    shape, axes = node.shape(), node.ints("axis")
    whole = not axes or any(map(node.get, ("reduce_all", "flatten", "asvector")))
    gone = set(range(len(shape))) if whole else {axis % max(len(shape), 1) for axis in axes}
    if node.get("keepdim") or node.get("keepdims"):
        return [tuple(1 if axis in gone else size for axis, size in enumerate(shape))] * 2
    return [tuple(size for axis, size in enumerate(shape) if axis not in gone)] * 2


def elementwise(node: Node) -> list[Shape]:
    """Old files may line the shorter operand up at `axis`, and not at the end."""
    shapes, axis = [value.dims for value in node.operands], node.get("axis", -1)
    if not shapes:
        raise UnresolvedError
    if axis >= 0:
        rank = max(map(len, shapes))
        shapes = [shape + (1,) * (rank - axis - len(shape)) for shape in shapes]
    return [broadcast(*shapes)]

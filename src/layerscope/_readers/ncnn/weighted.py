"""The ncnn layers that compute with weights or windows. Settings go by ncnn's own numbers.

Each rule returns the dimensions of the results and the description for the cost table.
"""

from math import prod

import numpy as np

from layerscope._readers.builder import Description
from layerscope._readers.deployed import DamageError, UnresolvedError
from layerscope._readers.einsum import einsum_products
from layerscope._readers.ncnn.node import MismatchError, Node
from layerscope._readers.ncnn.param import UNSET
from layerscope._records import Shape

Result = tuple[list[Shape], Description]

_FUSED = {1: "relu", 2: "leaky_relu", 3: "clip", 4: "sigmoid", 5: "mish", 6: "hardswish"}
_SAME_PADDING = (-233, -234)
_REQUANTIZES = 100  # an int8 layer whose scale term is above this also writes int8


def _spatial_rank(node: Node) -> int:
    return {"1D": 1, "3D": 3}.get(node.layer.type[-2:], 2)


def _image(node: Node) -> tuple[int, Shape]:
    """Return the channels and the spatial sizes of the data."""
    dims, rank = node.dims(), _spatial_rank(node)
    if len(dims) > rank + 1:
        raise MismatchError(f"takes {rank + 1} dimensions after the batch")
    channels, *sizes = (1,) * (rank + 1 - len(dims)) + dims
    return channels, tuple(sizes)


def _paddings(node: Node, starts: Shape, ends: Shape) -> Shape:
    """Return the padding of both sides together, for each axis."""
    before = node.per_axis(starts[: _spatial_rank(node)], 0)
    keys = ends[: len(before)][::-1]
    return tuple(size + node.get(key, size) for size, key in zip(before, keys, strict=True))


def _epilogue(node: Node, bias: int) -> dict[str, object]:
    fused = _FUSED.get(node.get(9))
    return {"bias": bool(bias), **({"fused": fused} if fused else {})}


def _divide(node: Node, total: int, part: int) -> int:
    if part < 1 or total < 1 or total % part:
        raise DamageError(f"the weights of {node.layer.name[:80]} do not fit its settings")
    return total // part


def _add_filter_blocks(node: Node, kernel: Shape, groups: int) -> Shape:
    filters, term = node.get(0), node.get(8)
    shape = (filters, _divide(node, node.get(6), filters * prod(kernel)), *kernel)
    node.add_block("weight", *shape, tagged=True, int8=bool(term))
    if node.get(5):
        node.add_block("bias", filters)
    if term:
        scales = filters if node.layer.type == "Convolution" else groups if term % 100 == 1 else 1
        node.add_block("scales", scales + 1 + (term > _REQUANTIZES))
    node.dtype = "int8" if term > _REQUANTIZES else "float32"
    return shape


def convolution(node: Node) -> Result:
    rank, transposed = _spatial_rank(node), node.layer.type.startswith("Deconv")
    kernel, dilation, stride = (
        node.per_axis((key, key + 10, key + 20)[:rank], 1) for key in (1, 2, 3)
    )
    groups = node.get(7, 1) if "DepthWise" in node.layer.type else 1
    if node.get(28 if transposed else 19):  # the weights are the second input
        weight = node.dims(1)
        weight = (weight[1] * groups, weight[0] // groups, *weight[2:]) if transposed else weight
    else:
        weight = _add_filter_blocks(node, kernel, groups)
    filters, wanted, kernel = weight[0], weight[1] * groups, weight[2:]
    attrs = {"kernel": kernel, "stride": stride, "dilation": dilation, "groups": groups}
    attrs |= {"in_channels": wanted, "out_channels": filters, "transposed": transposed}
    description: Description = ("convolution", {**attrs, **_epilogue(node, node.get(5))})
    if node.dims() == (wanted,) and prod(kernel) == 1:  # as after a global pooling
        return [(filters,)], description
    channels, sizes = _image(node)
    if channels != wanted:
        raise MismatchError(f"takes {wanted} channels, not {channels}")
    spans = tuple(gap * (size - 1) + 1 for gap, size in zip(dilation, kernel, strict=True))
    paddings = _paddings(node, (4, 14, 24), (15, 16, 17))
    if transposed:
        sizes = _grown_sizes(node, sizes, spans, stride, paddings)
    elif node.get(4) in _SAME_PADDING:
        sizes = tuple(-(-size // step) for size, step in zip(sizes, stride, strict=True))
    else:
        sizes = _count_windows(sizes, spans, stride, paddings)
    return [(filters, *sizes)], description


def _count_windows(
    sizes: Shape, spans: Shape, strides: Shape, paddings: Shape, round_up: bool = False
) -> Shape:
    counts = tuple(
        (size + padding - span + (stride - 1) * round_up) // stride + 1
        for size, span, stride, padding in zip(sizes, spans, strides, paddings, strict=True)
    )
    if min(counts) < 1:
        raise MismatchError("has a larger window than its input")
    return counts


def _grown_sizes(node: Node, sizes: Shape, spans: Shape, strides: Shape, paddings: Shape) -> Shape:
    rank = len(sizes)
    stated = node.per_axis((25, 26, 27) if rank == 3 else (20, 21)[:rank], 0)
    if max(paddings) <= 0 and min(stated) > 0:
        return stated
    extras = node.per_axis((18, 19, 20)[:rank], 0)
    axes = zip(sizes, spans, strides, paddings, extras, strict=True)
    return tuple((n - 1) * step + span + extra - max(pad, 0) for n, span, step, pad, extra in axes)


def pooling(node: Node) -> Result:
    (channels, sizes), mode = _image(node), {"mode": "average" if node.get(0) else "max"}
    if node.get(4):
        return [(channels,)], ("pooling", mode)
    if node.get(7):
        stated = zip(node.per_axis((8, 18, 28)[: len(sizes)], 0), sizes, strict=True)
        return [(channels, *(old if new == UNSET else new for new, old in stated))], (
            "pooling",
            mode,
        )
    kernel, stride = (node.per_axis((key, key + 10, key + 20)[: len(sizes)], 1) for key in (1, 2))
    if node.get(5) > 1:
        sizes = tuple(-(-size // step) for size, step in zip(sizes, stride, strict=True))
    else:
        paddings = _paddings(node, (3, 13, 23), (14, 15, 16))
        sizes = _count_windows(sizes, kernel, stride, paddings, round_up=node.get(5) == 0)
    return [(channels, *sizes)], ("pooling", {"kernel": kernel, "stride": stride, **mode})


def inner_product(node: Node) -> Result:
    width, depth = node.get(0), _divide(node, node.get(2), node.get(0))
    node.add_block("weight", width, depth, tagged=True, int8=bool(node.get(8)))
    if node.get(1):
        node.add_block("bias", width)
    if node.get(8):
        node.add_block("scales", width + 1)
    node.dtype, dims = "float32", node.dims()
    rows = dims[:1] if len(dims) == 2 and dims[1] == depth else ()
    if not rows and prod(dims) != depth:
        raise MismatchError(f"takes {depth} features, not {prod(dims)}")
    return [(*rows, width)], ("matmul", {"depth": depth, **_epilogue(node, node.get(1))})


def _is_int8(node: Node, key: int) -> bool:
    """Read a scale term. Where such a layer's scales lie in the .bin file is not followed."""
    node.lists_all_blocks = not node.get(key)
    if node.get(key) > _REQUANTIZES:  # weights in blocks, of a width that is not known here
        raise UnresolvedError
    return bool(node.get(key))


def gemm(node: Node) -> Result:
    rows, columns, depth, int8 = node.get(7), node.get(8), node.get(9), _is_int8(node, 18)
    if node.get(4):
        node.add_block("a", rows, depth, tagged=True, int8=int8)
    if node.get(5):
        node.add_block("weight", columns, depth, tagged=True, int8=int8)
    stored_bias = node.get(6) and node.get(10) >= 0
    if stored_bias:
        node.add_block("bias", (1, rows, rows, rows * columns, columns)[node.get(10)], tagged=True)
    matrices = [(prod(dims[:-1]), dims[-1]) for dims in node.all_dims()]
    if not node.get(4):
        rows, depth = matrices.pop(0)[:: -1 if node.get(2) else 1]
    wanted = node.get(9)
    if not node.get(5):
        wanted, columns = matrices.pop(0)[:: -1 if node.get(3) else 1]
    if depth != wanted:
        raise MismatchError(f"takes {wanted} features, not {depth}")
    rows, columns = (columns, rows) if node.get(14) else (rows, columns)
    dims = (rows, 1, columns) if node.get(11) else (rows, columns)
    return [dims], ("matmul", {"depth": depth, "bias": bool(stored_bias or matrices)})


def matmul(node: Node) -> Result:
    left, right = node.all_dims()
    if node.get(0) and len(right) > 1:
        right = (*right[:-2], right[-1], right[-2])
    if left[-1] != right[-2:][0]:
        raise MismatchError(f"takes {right[-2:][0]} features, not {left[-1]}")
    columns = right[-1:] if len(right) > 1 else ()
    dims = (*np.broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *columns)
    return [dims or (1,)], ("matmul", {"depth": left[-1]})


def einsum(node: Node) -> Result:
    equation, shapes = "".join(map(chr, node.layer.integers(0))), node.all_dims()
    terms, _, result = equation.partition("->")
    sizes = dict(zip(terms.replace(",", ""), sum(shapes, ()), strict=True))
    products = [(node.batch * count, depth) for count, depth in einsum_products(equation, shapes)]
    other: Description = ("reduction" if len(shapes) == 1 else "elementwise", {})
    dims = tuple(sizes[letter] for letter in result) or (1,)
    return [dims], ("matmul", {"products": products}) if products else other


def _attention(node: Node, heads: int, queries: int, keys: int, widths: Shape) -> dict[str, object]:
    if node.get(7):  # a key-value cache, whose length is not in the file
        raise UnresolvedError
    sizes = {"batch": node.batch, "heads": heads, "queries": queries, "keys": keys}
    return {**sizes, "key_width": widths[0], "value_width": widths[1]}


def multi_head_attention(node: Node) -> Result:
    width, heads, int8 = node.get(0), node.get(1, 1), _is_int8(node, 18)
    outer = _divide(node, node.get(2), width)
    depths = {"q": outer, "k": node.get(3, width), "v": node.get(4, width), "out": width}
    for name, depth in depths.items():
        results = outer if name == "out" else width
        node.add_block(f"{name}_weight", results, depth, tagged=True, int8=int8)
        node.add_block(f"{name}_bias", results)
    queries, keys = node.dims()[0], node.dims(int(len(node.shapes) - node.get(5) > 1))[0]
    attrs = _attention(node, heads, queries, keys, (width // heads,) * 2)
    attrs["products"] = [
        (node.batch * queries * width, 2 * outer),
        (node.batch * keys * width, depths["k"] + depths["v"]),
    ]
    return [(queries, outer)], ("attention", attrs)


def scaled_dot_product_attention(node: Node) -> Result:
    (heads, queries, key_width), (_, keys, value_width) = node.dims(), node.dims(2)
    attrs = _attention(node, heads, queries, keys, (key_width, value_width))
    return [(heads, queries, value_width)], ("attention", attrs)


def recurrent(node: Node) -> Result:
    width, directions, int8 = node.get(0), 1 + (node.get(2) == 2), _is_int8(node, 8)
    gates, biases = {"RNN": (1, 1), "GRU": (3, 4), "LSTM": (4, 4)}[node.layer.type]
    hidden = node.get(3, width)
    depth = _divide(node, node.get(1), directions * gates * hidden)
    node.add_block("weight_ih", directions, gates * hidden, depth, tagged=True, int8=int8)
    node.add_block("bias", directions, biases, hidden, tagged=True)
    node.add_block("weight_hh", directions, gates * hidden, width, tagged=True, int8=int8)
    if hidden != width:
        node.add_block("weight_hr", directions, width, hidden, tagged=True)
    matrices = [block.shape for block in node.blocks if block.name != "bias"]
    steps = prod(node.dims()[:-1])
    results = [(steps, directions * width), (directions, width), (directions, hidden)]
    return [*results], ("recurrent", {"steps": node.batch * steps, "matrices": matrices})


def embed(node: Node) -> Result:
    node.add_block("weight", node.get(1), node.get(0), tagged=True, int8=_is_int8(node, 18))
    if node.get(2):
        node.add_block("bias", node.get(0))
    node.dtype = "float32"
    return [(prod(node.dims()), node.get(0))], ("gather", {"bias": node.get(2)})

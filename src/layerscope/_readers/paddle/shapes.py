"""The shapes of a saved operator's results, from those of its operands.

A rule gives the shapes of the first results; the file's own stand in for the rest.
"""

from collections.abc import Callable, Mapping, Sequence
from math import ceil, prod

from layerscope._base import units as units
from layerscope._readers.paddle import detection, geometry, kinds
from layerscope._readers.paddle.geometry import MismatchError
from layerscope._readers.paddle.nodes import Node, values_in
from layerscope._records import Shape

Rule = Callable[[Node], Sequence[Shape]]


def _set_axis(shape: Shape, axis: int, *sizes: int) -> Shape:
    """The shape with `sizes` in place of one axis."""
    axis = range(len(shape))[axis]
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _input_shapes(node: Node) -> list[Shape]:
    return [value.dims for value in values_in(node.args["x"])]


def _reshape(node: Node) -> list[Shape]:
    """0 copies a size, and -1 takes what is left."""
    shape, wanted = node.shape(), node.ints("shape")
    copies = prod(shape) > 0 or -1 in wanted
    sizes = [shape[n] if size == 0 and copies else size for n, size in enumerate(wanted)]
    known = prod(size for size in sizes if size != -1)
    result = tuple(prod(shape) // max(known, 1) if size == -1 else size for size in sizes)
    if prod(result) != prod(shape):
        raise MismatchError(f"can't turn {units.shape(shape)} into {units.shape(wanted)}")
    return [result]


def _flatten(node: Node) -> list[Shape]:
    shape = node.shape() or (1,)
    start, stop = (node.args[name] % len(shape) for name in ("start_axis", "stop_axis"))
    return [(*shape[:start], prod(shape[start : stop + 1]), *shape[stop + 1 :])]


def _flatten_to_matrix(node: Node) -> list[Shape]:
    shape, axis = node.shape(), node.args["axis"]
    return [(prod(shape[:axis]), prod(shape[axis:]))]


def _squeeze(node: Node) -> list[Shape]:
    shape = node.shape()
    axes = [axis % max(len(shape), 1) for axis in node.ints("axis")] or range(len(shape))
    return [tuple(size for axis, size in enumerate(shape) if size != 1 or axis not in axes)]


def _unsqueeze(node: Node) -> list[Shape]:
    shape = list(node.shape())
    for axis in node.ints("axis"):
        shape.insert(axis % (len(shape) + 1), 1)
    return [tuple(shape)]


def _concat(node: Node) -> list[Shape]:
    shapes, axis = [shape or (1,) for shape in _input_shapes(node)], node.number("axis", 0)
    shapes = [shape for shape in shapes if prod(shape)] or shapes[:1]
    if len({_set_axis(shape, axis) for shape in shapes}) > 1:
        raise MismatchError(f"can't join {units.shapes(shapes, 4)}")
    return [_set_axis(shapes[0], axis, sum(shape[axis] for shape in shapes))]


def _stack(node: Node) -> list[Shape]:
    shapes = _input_shapes(node)
    shape = max(shapes, key=len)
    axis = node.get("axis", 0) % (len(shape) + 1)
    return [(*shape[:axis], len(shapes), *shape[axis:])]


def _split(node: Node) -> list[Shape]:
    shape, axis, sizes = node.shape(), node.number("axis", 0), node.ints("sections")
    sizes = sizes or [shape[axis] // len(node.outputs)] * len(node.outputs)
    sizes = [shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    if sum(sizes) != shape[axis] or min(sizes) < 0:
        raise MismatchError(f"can't cut {units.shape(shape)} into {len(sizes)} such parts")
    return [_set_axis(shape, axis, size) for size in sizes]


def slices(node: Node) -> tuple[slice, ...]:
    """What a slicing operator takes of each axis."""
    cuts, axes = [slice(None)] * len(node.shape()), node.ints("axes")
    steps = node.ints("strides") or node.ints("steps") or [1] * len(axes)
    for axis, *bounds in zip(axes, node.ints("starts"), node.ints("ends"), steps, strict=True):
        start, end, step = bounds
        last_only = start == -1 and end == 0 and step > 0  # x[-1] is saved as -1 to -1 + 1
        cuts[axis] = slice(start, None if last_only else end, step)
    return tuple(cuts)


def _slice(node: Node) -> list[Shape]:
    sizes = [len(range(size)[cut]) for size, cut in zip(node.shape(), slices(node), strict=True)]
    dropped = {axis % len(sizes) for axis in node.ints("decrease_axis")}
    return [tuple(size for axis, size in enumerate(sizes) if axis not in dropped)]


def _expand(node: Node) -> list[Shape]:
    like = node.get("y")
    wanted = like.dims if like else node.ints("shape") or node.ints("target_shape")
    return [geometry.broadcast(node.shape(), tuple(1 if size < 0 else size for size in wanted))]


def _tile(node: Node) -> list[Shape]:
    shape, times = node.shape(), tuple(node.ints("repeat_times"))
    shape, times = ((1,) * (max(len(shape), len(times)) - len(s)) + s for s in (shape, times))
    return [tuple(size * count for size, count in zip(shape, times, strict=True))]


def _pad(node: Node) -> list[Shape]:
    paddings = node.ints("paddings")
    return [tuple(size + sum(paddings[2 * n : 2 * n + 2]) for n, size in enumerate(node.shape()))]


def _gather(node: Node) -> list[Shape]:
    axis = node.number("axis", node.get("dim", 0))
    return [_set_axis(node.shape(), axis, *node.shape("index")[:1])]


def _gather_nd(node: Node) -> list[Shape]:
    *places, depth = node.shape("index")
    return [(*places, *node.shape()[depth:])]


def _embedding(node: Node) -> list[Shape]:
    tokens = node.shape()[:-1] if node.op == "lookup_table" else node.shape()
    return [(*tokens, node.shape("y")[-1])]


def _repeat(node: Node) -> list[Shape]:
    shape, repeats, axis = node.shape(), node.ints("repeats"), node.get("axis", 0)
    return [_set_axis(shape, axis, sum(repeats) if len(repeats) > 1 else shape[axis] * repeats[0])]


def _arange(node: Node) -> list[Shape]:
    steps = (node.number("end") - node.number("start")) / node.number("step")
    return [(max(ceil(steps), 0),)]


def _like_batch(node: Node) -> list[Shape]:
    batch = node.shape()[node.get("input_dim_idx", 0)]
    return [_set_axis(tuple(node.ints("shape")), node.get("output_dim_idx", 0), batch)]


def _scan(node: Node) -> list[Shape]:
    return [(prod(node.shape()),) if node.get("flatten") else node.shape()] * 2


def _spectrum(node: Node) -> list[Shape]:
    shape, axis = node.shape(), node.ints("axes")[-1]
    if node.key == "fft_c2r":
        return [_set_axis(shape, axis, node.get("last_dim_size") or 2 * (shape[axis] - 1))]
    return [_set_axis(shape, axis, shape[axis] // 2 + 1) if node.get("onesided") else shape]


def _sequence_mask(node: Node) -> list[Shape]:
    length = node.number("max_len", -1)
    return [(*node.shape(), length if length > 0 else max(node.ints("x")))]


def _maxout(node: Node) -> list[Shape]:
    shape, axis = node.shape(), node.get("axis", 1)
    return [_set_axis(shape, axis, shape[axis] // node.args["groups"])]


_SAME_KINDS = ("activation", "softmax", "normalization", "quantize")
_SAME = """assign assign_out share_data print depend cast memcpy memcpy_d2h memcpy_h2d scale dropout
    dropout_nd roll flip reverse channel_shuffle shuffle_channel temporal_shift full_like zeros_like
    ones_like empty_like fill fill_diagonal tril triu set_value set_value_with_tensor scatter
    scatter_nd_add put_along_axis index_put index_add index_elementwise_put bernoulli tanh_shrink
    index_elementwise_put_with_tensor stanh label_smooth box_clip real imag lod_reset
    moving_average_abs_max_scale c_identity"""

# fmt: off
_TABLE: Mapping[str, Rule] = {
    " ".join([_SAME, *kinds.UNARY, *(k for k, v in kinds.CONSTANT.items() if v[0] in _SAME_KINDS)]):
        lambda node: [node.shape()],
    " ".join([*kinds.BINARY, "add_n lerp complex"]): geometry.elementwise,
    """conv2d conv3d depthwise_conv2d depthwise_conv2d_bias depthwise_conv3d_bias
        deformable_conv""": geometry.convolution,
    "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose": geometry.transposed_convolution,
    "pool2d pool3d lp_pool2d max_pool2d_with_index max_pool3d_with_index": geometry.pool,
    "linear_interp nearest_interp bilinear_interp bicubic_interp trilinear_interp":
        geometry.interpolation,
    "matmul bmm mv linear_v2 addmm baddbmm fused_gemm_epilogue gemm_epilogue": geometry.product,
    "matmul_with_flatten fc": geometry.flattened_product,
    "dot": lambda node: [node.shape()[:-1]],
    "bilinear": lambda node: [(node.shape()[0], node.shape("weight")[0])],
    "einsum": geometry.einsum,
    "flash_attn flash_attn_v3 flashmask_attention memory_efficient_attention":
        lambda node: [(*node.shape()[:-1], node.shape("value")[-1])],
    "rnn": geometry.recurrent,
    "batch_norm sync_batch_norm": geometry.batch_norm,
    """sum nansum mean mean_all prod max min amax amin all any argmax argmin logsumexp p_norm
        frobenius_norm var variance std max_with_index min_with_index""": geometry.reduction,
    "cumsum cumprod cummax cummin logcumsumexp argsort": _scan,
    "topk": lambda node: [_set_axis(node.shape(), node.get("axis", -1), node.ints("k")[0])] * 2,
    "maxout": _maxout,
    "kthvalue mode": geometry.reduction,
    "searchsorted": lambda node: [node.shape("y")],
    "swiglu": lambda node: [
        node.shape() if node.get("y") else _set_axis(node.shape(), -1, node.shape()[-1] // 2)],
    "fold": lambda node: [(
        node.shape()[0], node.shape()[1] // prod(node.ints("kernel_sizes")),
        *node.ints("output_sizes"))],
    "fft_c2c fft_r2c fft_c2r": _spectrum,
    "as_real": lambda node: [(*node.shape(), 2)],
    "as_complex": lambda node: [node.shape()[:-1]],
    "reshape": _reshape,
    "flatten": _flatten,
    "flatten2": _flatten_to_matrix,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "transpose": lambda node: [tuple(node.shape()[axis] for axis in node.ints("perm"))],
    "concat": _concat,
    "stack": _stack,
    "split split_with_num": _split,
    "unstack unbind":
        lambda node: [_set_axis(node.shape(), node.get("axis", 0))] * len(node.outputs),
    "slice strided_slice": _slice,
    "expand expand_as": _expand,
    "broadcast_tensors": lambda node: geometry.elementwise(node) * len(node.outputs),
    "meshgrid": lambda node: [tuple(map(prod, _input_shapes(node)))] * len(node.outputs),
    "tile": _tile,
    "repeat_interleave repeat_interleave_with_tensor_index": _repeat,
    "pad": _pad,
    "pad3d": geometry.spatial_padding,
    "pixel_shuffle pixel_unshuffle": geometry.pixel_shuffle,
    "unfold": geometry.unfold,
    "gather index_select": _gather,
    "gather_nd": _gather_nd,
    "take_along_axis index_sample": lambda node: [node.shape("index")],
    "embedding": _embedding,
    "one_hot": lambda node: [(*node.shape(), *node.ints("num_classes"))],
    "sequence_mask": _sequence_mask,
    "shape shape64": lambda node: [(len(node.shape()),)],
    "numel is_empty equal_all allclose": lambda node: [()],
    """full full_with_tensor assign_value empty zeros ones uniform gaussian randint
        truncated_gaussian_random""": lambda node: [tuple(node.ints("shape"))],
    "full_int_array": lambda node: [(len(node.ints("value")),)],
    "full_batch_size_like": _like_batch,
    "arange range_v2": _arange,
    "linspace": lambda node: [tuple(node.ints("number"))],
    "eye": lambda node: [(*node.ints("num_rows"), *node.ints("num_columns"))],
    "grid_sample": lambda node: [node.shape()[:2] + node.shape("grid")[1:-1]],
    "affine_grid": lambda node: [
        (node.shape()[0], *node.ints("output_shape")[2:], node.shape()[1])],
    "yolo_box": detection.yolo_box,
    "prior_box": detection.prior_box,
    "anchor_generator": detection.anchors,
    "box_coder": detection.box_coder,
    "multiclass_nms3 matrix_nms": detection.class_suppression,
    "nms": lambda node: [node.shape()[:1]],
    "generate_proposals": detection.proposals,
    "distribute_fpn_proposals": detection.distributed_proposals,
    "roi_align roi_pool psroi_pool": detection.regions,
    "nonzero": lambda node: [(prod(node.shape()), len(node.shape()))],
    "masked_select": lambda node: [(prod(node.shape()),)],
    "unique unique_consecutive":
        lambda node: [] if node.ints("axis") else [(prod(node.shape()),)] * 4,
}
# fmt: on

RULES: Mapping[str, Rule] = {name: rule for names, rule in _TABLE.items() for name in names.split()}

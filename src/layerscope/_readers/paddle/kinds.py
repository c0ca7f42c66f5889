"""From Paddle's operators to kinds, for layers and files alike. What is not here is "unknown"."""

from collections.abc import Callable, Mapping
from math import ceil, log2, prod
from typing import Any

from layerscope._readers.einsum import einsum_products
from layerscope._readers.paddle.nodes import UNRESOLVED, Node, UnresolvedError, values_in, words
from layerscope._records import Kind

Description = tuple[Kind, Mapping[str, Any]]

# fmt: off
ACTIVATIONS: Mapping[str, str] = {
    "swish": "silu", "hardtanh": "clip", "thresholded_relu": "threshold", "rrelu": "leaky_relu",
    "hardshrink": "shrink", "softshrink": "shrink", "logsigmoid": "log_sigmoid", "clip": "clip",
    **{name: name for name in words("""relu relu6 tanh erf leaky_relu prelu sigmoid softplus
        softsign elu celu selu silu hardsigmoid hardswish gelu mish""")},
}
UNARY = words("""abs acos acosh angle asin asinh atan atanh bitwise_not ceil conj cos cosh digamma
    erfinv exp expm1 floor gammaln i0 i0e i1 i1e increment isfinite isinf isnan lgamma log log10
    log1p log2 logical_not logit polygamma pow reciprocal rint round rsqrt sign sin sinh sqrt square
    tan trunc""")
BINARY = words("""add subtract multiply divide floor_divide trunc_divide remainder elementwise_pow
    maximum minimum fmax fmin atan2 copysign heaviside nextafter equal not_equal less_than
    less_equal greater_than greater_equal isclose logical_and logical_or logical_xor bitwise_and
    bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift where masked_fill""")

_PLAIN: tuple[tuple[Kind, Mapping[str, object], str], ...] = (
    ("view", {}, """reshape flatten flatten2 squeeze unsqueeze view_shape view_dtype view_slice
        as_strided as_real as_complex tensor_unfold detach contiguous share_data assign assign_out
        shape shape64 numel is_empty empty empty_like print assert depend npu_identity c_identity
        lod_reset moving_average_abs_max_scale"""),
    ("copy", {}, """cast clone copy copy_to memcpy memcpy_d2h memcpy_h2d transpose concat stack
        split split_with_num unstack unbind tile expand expand_as broadcast_tensors meshgrid roll
        flip reverse pad pad3d crop pixel_shuffle pixel_unshuffle channel_shuffle shuffle_channel
        temporal_shift unfold frame full full_like full_with_tensor full_int_array
        full_batch_size_like fill fill_diagonal fill_diagonal_tensor zeros zeros_like ones ones_like
        assign_value arange range_v2 linspace logspace eye tril triu tril_indices triu_indices diag
        diag_embed one_hot sequence_mask set_value set_value_with_tensor setitem repeat_interleave
        repeat_interleave_with_tensor_index uniform uniform_inplace gaussian gaussian_inplace
        truncated_gaussian_random randint randperm bernoulli poisson exponential complex real imag
        prior_box anchor_generator array_to_tensor coalesce_tensor unpool unpool3d
        index_elementwise_put index_elementwise_put_with_tensor"""),
    ("gather", {}, """embedding gather gather_nd gather_tree index_select index_select_strided
        index_sample index_elementwise_get take_along_axis masked_select multiplex slice
        strided_slice getitem diagonal"""),
    ("softmax", {}, """softmax log_softmax gumbel_softmax fused_softmax_mask
        fused_softmax_mask_upper_triangle cross_entropy_with_softmax"""),
    ("normalization", {"statistics": "computed"}, "layer_norm group_norm instance_norm fast_ln"),
    ("normalization", {"statistics": "stored"}, "affine_channel"),
    ("normalization", {"statistics": "rms"}, """rms_norm fused_rms_norm_ext fast_rms_norm norm
        renorm clip_by_norm"""),
    ("quantize", {}, """quantize_linear dequantize_linear weight_quantize weight_dequantize
        fake_quantize_abs_max fake_quantize_range_abs_max fake_quantize_moving_average_abs_max
        fake_channel_wise_quantize_abs_max fake_dequantize_max_abs fake_quantize_dequantize_abs_max
        fake_channel_wise_dequantize_max_abs fake_channel_wise_quantize_dequantize_abs_max
        fake_quantize_dequantize_moving_average_abs_max"""),
    ("elementwise", {}, " ".join([*UNARY, *BINARY, "searchsorted kron nll_loss shard_index"])),
    ("elementwise", {"steps": 2}, "tanh_shrink label_smooth box_clip fused_dropout_add"),
    ("elementwise", {"steps": 3}, """lerp cross stanh huber_loss kldiv_loss
        fused_rotary_position_embedding"""),
    ("elementwise", {"steps": 5}, "affine_grid box_coder swiglu"),
    ("elementwise", {"steps": 7}, "bce_loss log_loss sigmoid_cross_entropy_with_logits"),
    ("reduction", {}, """sum nansum mean mean_all prod max min amax amin max_with_index
        min_with_index argmax argmin all any cumsum cumprod cummax cummin nonzero trace histogram
        bincount median nanmedian mode kthvalue topk equal_all allclose fold overlap_add maxout
        unique_consecutive multinomial segment_pool reduce_as ctc_align"""),
    ("reduction", {"steps": 2}, "p_norm frobenius_norm squared_l2_norm l1_norm"),
    ("reduction", {"steps": 3}, "logsumexp logcumsumexp dist distribute_fpn_proposals"),
    ("reduction", {"steps": 4}, "var variance std yolo_box"),  # yolo_box: a sigmoid and a product
    ("pooling", {"mode": "max"}, "roi_pool fractional_max_pool2d fractional_max_pool3d"),
    ("pooling", {"mode": "average"}, "psroi_pool"),
    ("resize", {"taps": 1}, "nearest_interp"),
    ("resize", {"taps": 2}, "linear_interp"),
    ("resize", {"taps": 4}, "bilinear_interp interp_antialias"),
    ("resize", {"taps": 8}, "trilinear_interp"),
    ("resize", {"taps": 16}, "bicubic_interp"),
)
# fmt: on

OVERLAP_STEPS = 12
"""Operations for the overlap of two boxes."""


def _convolution(node: Node) -> Description:
    first, second, *kernel = node.shape("filter")
    groups, transposed = max(node.get("groups", 1), 1), "transpose" in node.key
    channels = (first, second * groups) if transposed else (second * groups, first)
    return "convolution", {
        "kernel": tuple(kernel),
        "in_channels": channels[0],
        "out_channels": channels[1],
        "groups": groups,
        "transposed": transposed,
        "stride": tuple(node.ints("strides")),
        "dilation": tuple(node.ints("dilations")),
        "bias": node.get("bias") is not None,
    }


def _product(node: Node) -> Description:
    left = node.shape()
    depth = left[-2] if node.get("transpose_x") and len(left) > 1 else left[-1]
    attrs = {"depth": depth, "bias": node.get("bias") is not None}
    fused = node.get("activation")
    return "matmul", {**attrs, "fused": ACTIVATIONS[fused]} if fused in ACTIVATIONS else attrs


def _flattened_product(node: Node) -> Description:
    _, attrs = _product(node)
    return "matmul", {**attrs, "depth": prod(node.shape()[node.get("x_num_col_dims", 1) :])}


def _bilinear(node: Node) -> Description:
    """Count x times the weight, and that result times y."""
    results, (_, first, second) = prod(node.outputs[0].dims), node.shape("weight")
    products = [(results * second, first), (results, second)]
    return "matmul", {"products": products, "bias": node.get("bias") is not None}


def _distances(node: Node) -> Description:
    """Euclidean distances count as a matrix multiplication, however Paddle computes them."""
    width = node.shape()[-1]
    return (
        ("matmul", {"depth": width})
        if node.get("p", 2) == 2
        else ("elementwise", {"steps": 3 * width})
    )


def _einsum(node: Node) -> Description:
    shapes = [value.dims for value in values_in(node.args["x"])]
    if products := einsum_products(node.args["equation"], shapes):
        return "matmul", {"products": products}
    return ("reduction", {}) if len(shapes) == 1 else ("elementwise", {})


def _attention(node: Node) -> Description:
    batch, queries, heads, key_width = node.shape()
    return "attention", {
        "batch": batch,
        "heads": heads,
        "queries": queries,
        "keys": node.shape("key")[1],
        "key_width": key_width,
        "value_width": node.shape("value")[-1],
    }


def _recurrent(node: Node) -> Description:
    shapes = [weight.dims for weight in node.args["weight_list"]]
    matrices = [shape for shape in shapes if len(shape) == 2]
    return "recurrent", {"steps": prod(node.shape()[:-1]), "matrices": matrices}


def _batch_norm(node: Node) -> Description:
    testing = node.get("is_test") and not node.get("trainable_statistics")
    stored = testing or node.get("use_global_stats")
    return "normalization", {"statistics": "stored" if stored else "computed"}


def _pool(node: Node) -> Description:
    mode = "max" if node.get("pooling_type", "max") == "max" else "average"
    if node.get("adaptive") or node.get("global_pooling"):
        return "pooling", {"mode": mode}
    kernel, stride = tuple(node.ints("kernel_size")), tuple(node.ints("strides"))
    return "pooling", {"mode": mode, "kernel": kernel, "stride": stride}


def _dropout(node: Node) -> Description:
    if not node.get("is_test"):
        return "elementwise", {"steps": 2}
    return ("view", {}) if node.get("mode") == "upscale_in_train" else ("elementwise", {})


def _scale(node: Node) -> Description:
    """Count x * scale + bias, which is how files spell arithmetic with a number."""
    try:
        steps = (node.number("scale", 1) != 1) + (node.number("bias", 0) != 0)
    except UnresolvedError:
        steps = 1
    return ("elementwise", {"steps": steps}) if steps else ("view", {})


def _scatter(node: Node) -> Description:
    """A scatter only copies, unless it adds to what is there."""
    adds = "add" in node.key or node.get("accumulate") or not node.get("overwrite", True)
    if adds or node.get("reduce", "assign") != "assign":
        return "elementwise", {"values": prod(node.shape("updates"))}
    return "copy", {}


def _sort(node: Node) -> Description:
    """log2 N comparisons for each of N values."""
    shape = node.shape() or (1,)
    length = shape[node.number("axis", -1)] if node.key == "argsort" else prod(shape)
    return "reduction", {"steps": ceil(log2(max(length, 2)))}


def _fourier(node: Node) -> Description:
    signal = node.outputs[0].dims if node.key == "fft_c2r" else node.shape()
    length = prod(signal[axis] for axis in node.ints("axes"))
    return "fourier", {"length": length, "transforms": prod(signal) // max(length, 1)}


def _grid_sample(node: Node) -> Description:
    return "resize", {"taps": 1 if node.get("mode") == "nearest" else 2 ** (len(node.shape()) - 2)}


def _overlaps(groups: int, boxes: int, limit: int = 0) -> Description:
    """At most one overlap for each pair of the `limit` best boxes in each group."""
    boxes = min(boxes, limit) if limit > 0 else boxes
    return "elementwise", {"values": groups * boxes * (boxes - 1) // 2, "steps": OVERLAP_STEPS}


def _class_suppression(node: Node) -> Description:
    """Only one comparison for each score is certain; how many boxes pass depends on the data."""
    return "elementwise", {"values": prod(node.shape("scores"))}


# fmt: off
_RULES: Mapping[str, Callable[[Node], Description]] = {
    """conv2d conv3d depthwise_conv2d depthwise_conv2d_bias depthwise_conv3d_bias conv2d_transpose
    conv3d_transpose depthwise_conv2d_transpose deformable_conv""": _convolution,
    """matmul bmm mv dot linear linear_v2 addmm baddbmm fused_gemm_epilogue gemm_epilogue
    weight_only_linear llm_int8_linear""": _product,
    "matmul_with_flatten fc": _flattened_product,
    "bilinear": _bilinear,
    "einsum": _einsum,
    "cdist": _distances,
    "flash_attn flash_attn_v3 flashmask_attention memory_efficient_attention": _attention,
    "rnn": _recurrent,
    "batch_norm sync_batch_norm": _batch_norm,
    "pool2d pool3d lp_pool2d max_pool2d_with_index max_pool3d_with_index": _pool,
    "dropout dropout_nd": _dropout,
    "scale": _scale,
    "add_n": lambda node: ("elementwise", {"steps": len(node.operands) - 1}),
    "scatter scatter_nd_add put_along_axis index_put index_add": _scatter,
    "argsort unique": _sort,
    "fft_c2c fft_r2c fft_c2r": _fourier,
    "grid_sample": _grid_sample,
    "roi_align": lambda node: ("resize", {"taps": 4 * max(node.get("sampling_ratio", 1), 1) ** 2}),
    "nms": lambda node: _overlaps(1, node.shape()[0]),
    "generate_proposals": lambda node: _overlaps(
        node.shape()[0], prod(node.shape()[1:]), node.get("pre_nms_top_n", 0)),
    "multiclass_nms3 matrix_nms": _class_suppression,
}
# fmt: on

_BY_RULE = {name: rule for names, rule in _RULES.items() for name in names.split()}
CONSTANT: Mapping[str, Description] = {
    **{name: (kind, attrs) for kind, attrs, names in _PLAIN for name in names.split()},
    **{name: ("activation", {"function": function}) for name, function in ACTIVATIONS.items()},
}


def describe(node: Node) -> Description:
    """The node's kind, and the attributes that the cost table reads for it."""
    if rule := _BY_RULE.get(node.key):
        try:
            return rule(node)
        except UNRESOLVED:
            return "unknown", {}
    return CONSTANT.get(node.key, ("unknown", {}))

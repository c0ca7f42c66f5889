"""Maps torch's operators to kinds. An operator with no table entry or tag is "unknown"."""

import re
from collections.abc import Mapping
from math import ceil, log2, prod

from layerscope._analysis.cost import ACTIVATION_FLOPS
from layerscope._readers.pytorch import contractions
from layerscope._readers.pytorch.contractions import Rule
from layerscope._readers.pytorch.internals import Schema
from layerscope._readers.pytorch.invocation import Description, Invocation, per_axis
from layerscope._records import Kind

# fmt: off
_ACTIVATIONS = {
    "hardtanh": "clip", "clamp": "clip", "clamp_min": "relu", "clamp_max": "relu",
    "_prelu_kernel": "prelu", "rrelu_with_noise": "leaky_relu", "hardshrink": "shrink",
    "rrelu_with_noise_functional": "leaky_relu", "softshrink": "shrink",
    "log_sigmoid_forward": "log_sigmoid",
    **{name: name for name in ACTIVATION_FLOPS},
}

_PLAIN: tuple[tuple[Kind, Mapping[str, object], str], ...] = (
    ("view", {}, """_unsafe_view unsafe_split unsafe_split_with_sizes empty empty_like new_empty
        empty_strided new_empty_strided empty_permuted _empty_affine_quantized resize resize_as set
        _local_scalar_dense is_same_size sym_size sym_stride sym_numel sym_storage_offset
        _assert_async _assert_scalar _assert_tensor_metadata _functional_assert_async
        sym_constrain_range sym_constrain_range_for_size _linalg_check_errors record_stream
        is_pinned is_set_to is_coalesced _nnz dense_dim sparse_dim _fused_sdp_choice q_scale
        q_zero_point qscheme q_per_channel_scales q_per_channel_zero_points q_per_channel_axis
        _use_cudnn_ctc_loss _nested_tensor_from_mask_left_aligned _print _efficientzerotensor
        _sparse_coo_tensor_with_dims_and_tensors sparse_compressed_tensor _coalesced dropout lift
        _functional_assert_scalar _has_same_storage_numel _cuda_version"""),
    ("copy", {}, """clone copy _to_copy _copy_from lift_fresh_copy cat stack _chunk_cat repeat roll
        flip rot90 constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle
        channel_shuffle native_channel_shuffle im2col zeros zeros_like new_zeros ones ones_like
        new_ones full full_like new_full zero fill scalar_tensor arange range linspace logspace eye
        tril triu tril_indices triu_indices diag_embed block_diag slice_scatter select_scatter
        diagonal_scatter as_strided_scatter index_copy index_fill masked_scatter put
        _pack_padded_sequence repeat_interleave rand rand_like randn randn_like randint randint_like
        randperm normal normal_functional uniform bernoulli random exponential geometric cauchy
        log_normal poisson _standard_gamma _sample_dirichlet binomial hann_window hamming_window
        blackman_window bartlett_window kaiser_window fft_fftfreq fft_rfftfreq complex int_repr
        _make_per_tensor_quantized_tensor _make_per_channel_quantized_tensor to_mkldnn _to_dense
        _to_sparse _to_sparse_csr _to_sparse_csc _coalesce _pin_memory _reshape_copy _lazy_clone
        _cudnn_rnn_flatten_weight _cudnn_init_dropout_state _nested_tensor_from_mask
        _stack cat_relu _copy_from_and_resize _mkldnn_reshape _mkldnn_transpose sparse_mask
        _nested_from_padded to_padded_tensor _nested_tensor_from_tensor_list"""),
    ("gather", {}, """embedding index _unsafe_index _unsafe_masked_index index_select gather take
        masked_select embedding_byte embedding_4bit"""),
    ("softmax", {}, "_masked_softmax _sparse_softmax _sparse_log_softmax softmax"),
    ("normalization", {"statistics": "computed"}, """native_layer_norm native_group_norm layer_norm
        group_norm instance_norm _batch_norm_with_update _batch_norm_with_update_functional"""),
    ("normalization", {"statistics": "stored"}, """_native_batch_norm_legit_no_training
        _batch_norm_no_update quantized_batch_norm batch_norm_elemt
        batch_norm batch_norm_relu batch_norm1d batch_norm2d batch_norm3d
        batch_norm1d_relu batch_norm2d_relu batch_norm3d_relu"""),
    ("normalization", {"statistics": "rms"}, """_fused_rms_norm _weight_norm_interface renorm
        embedding_renorm"""),
    ("quantize", {}, """quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic
        dequantize dequantize_per_tensor dequantize_per_channel quantize_per_token
        dequantize_per_token quantize_per_channel_group dequantize_per_channel_group
        fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
        _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper
        _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine"""),
    ("elementwise", {}, """add mul add_scalar mul_scalar rsub where masked_fill floor_divide polar
        __and__ __or__ __xor__ __lshift__ __rshift__ __ilshift__ __irshift__ isin bucketize
        searchsorted max_unpool2d max_unpool3d nll_loss_forward nll_loss2d_forward _conj_physical
        heaviside abs copysign eq ne ge gt le lt gcd lcm xlogy _masked_scale"""),
    ("elementwise", {"steps": 2}, """addcmul addcdiv native_dropout _fused_dropout add_relu
        _add_relu mul_relu add_scalar_relu mul_scalar_relu"""),
    ("elementwise", {"steps": 3}, "lerp linalg_cross"),
    ("elementwise", {"steps": 5}, """affine_grid_generator cudnn_affine_grid_generator
        _thnn_fused_gru_cell _thnn_fused_gru_cell_backward _thnn_fused_lstm_cell_backward_impl"""),
    ("elementwise", {"steps": 12}, "_thnn_fused_lstm_cell"),
    ("reduction", {}, """sum nansum mean prod max min amax amin argmax argmin all any cumsum cumprod
        cummax cummin _cummax_helper _cummin_helper count_nonzero nonzero nonzero_static trace histc
        histogram bincount median nanmedian mode kthvalue topk equal allclose col2im
        unique_consecutive multinomial segment_reduce _is_all_true _is_any_true _sparse_sum
        choose_qparams choose_qparams_per_token_asymmetric"""),
    ("reduction", {"steps": 2}, "aminmax _aminmax norm linalg_vector_norm"),
    ("reduction", {"steps": 3}, """logsumexp logcumsumexp _logcumsumexp dist mse_loss
        smooth_l1_loss huber_loss soft_margin_loss multi_margin_loss
        multilabel_margin_loss_forward"""),
    ("reduction", {"steps": 4}, "var std var_mean std_mean batch_norm_stats"),
    ("reduction", {"steps": 7}, """binary_cross_entropy binary_cross_entropy_with_logits _ctc_loss
        _cudnn_ctc_loss"""),
)

_TAPS = {"nearest": 1, "linear": 2, "bilinear": 4, "trilinear": 8, "bicubic": 16, "lanczos": 36}
# fmt: on

_BUILT_IN = ("aten", "prims", "quantized", "quantized_decomposed", "torchvision")
_HEAVY = re.compile(r"conv(?!ert)|mm|linear(?!\dd)|attention|rnn|lstm|gru|linalg|solve|dist|matrix")


def _batch_norm(call: Invocation) -> Description:
    return "normalization", {"statistics": "computed" if call["training"] else "stored"}


def _pool(call: Invocation) -> Description:
    name = call.schema.name
    mode = "max" if "max" in name else "average"
    if call["kernel_size"] is None:
        return "pooling", {"mode": mode}
    axes = int(name[name.rindex("pool") + 4])
    kernel = per_axis(call["kernel_size"], axes)
    stride = per_axis(call["stride"] or kernel, axes)
    return "pooling", {"mode": mode, "kernel": kernel, "stride": stride}


def _mean(call: Invocation) -> Description:
    """Describe a mean. Over the spatial axes, last one first, it is adaptive pooling."""
    if call["keepdim"] and call["dim"] in ([-1, -2], [-1, -2, -3]):
        return "pooling", {"mode": "average"}
    return "reduction", {}


def _permute(call: Invocation) -> Description:
    order = list(range(call[0].dim()))
    if call.schema.name.endswith("permute"):
        order = [order[axis] for axis in call[1]]
    elif order:
        order[call[1]], order[call[2]] = order[call[2]], order[call[1]]
    return "view", {"order": tuple(order)}


def _softmax(call: Invocation) -> Description:
    return "softmax", {} if call[1] in (-1, call[0].dim() - 1) else {"across_rows": True}


def _upsample(call: Invocation) -> Description:
    method = re.split(r"\d|_exact", call.schema.name.partition("upsample_")[2])[0]
    return "resize", {"taps": _TAPS[method]}


def _grid_sample(call: Invocation) -> Description:
    axes = call[0].dim() - 2
    return "resize", {"taps": (2, 1, 4)[call["interpolation_mode"] or 0] ** axes}


def _fourier(call: Invocation) -> Description:
    signal = call.results[0] if call.schema.name.endswith("c2r") else call[0]
    length = prod(signal.shape[axis] for axis in call["dim"])
    return "fourier", {"length": length, "transforms": signal.numel() // max(length, 1)}


def _sort(call: Invocation) -> Description:
    """Count log2 N comparisons for each of N values."""
    data, axis = call[0], call["dim"]
    length = data.numel() if axis is None or not data.dim() else data.shape[axis]
    return "reduction", {"steps": ceil(log2(max(length, 2)))}


def _scatter(call: Invocation) -> Description:
    """A scatter only copies, unless it adds to what is there."""
    adds = re.search("add|reduce", call.schema.name) or call["reduce"] or call["accumulate"]
    if not adds:
        return "copy", {}
    added = next(call[key] for key in ("source", "values", "index") if call[key] is not None)
    return "elementwise", {"values": added.numel()}


def _embedding_bag(call: Invocation) -> Description:
    return "elementwise", {"values": call["indices"].numel() * call.results[0].shape[-1]}


def _solve(call: Invocation) -> Description:
    """Count the textbook FLOPs for matrices of side N. A solver has no MACs."""
    name, matrices = call.schema.name, call[0]
    side = matrices.shape[-1]
    thirds = 0 if "triangular" in name else 1 if "cholesky" in name else 6 if "inv" in name else 2
    passes = 1 if "triangular" in name else 2 if "solve" in name else 0
    values = matrices.numel() * side * thirds // 3 + call.results[0].numel() * side * passes
    return "elementwise", {"values": values}


def _suppression(call: Invocation) -> Description:
    """Count at most one overlap, of about 12 steps, for each pair of boxes."""
    return "elementwise", {"values": len(call[0]) * (len(call[0]) - 1) // 2, "steps": 12}


def _region_align(call: Invocation) -> Description:
    return "resize", {"taps": 4 * max(call["sampling_ratio"], 1) ** 2}


# fmt: off
_BY_PATTERN: tuple[tuple[str, Rule], ...] = (
    (r"(native|cudnn|miopen)_batch_norm|_native_batch_norm_legit(_functional)?", _batch_norm),
    (r"(mkldnn_|quantized_|fractional_|_?adaptive_)*(max|avg)_pool\dd(_with_indices)?", _pool),
    (r"mean", _mean),
    (r"_(log_|safe_)?softmax", _softmax),
    (r"permute|transpose", _permute),
    (r"_?upsample_(nearest(_exact)?|(bi|tri)?linear|bicubic|lanczos)\dd(_aa)?", _upsample),
    (r"grid_sampler_\dd|cudnn_grid_sampler", _grid_sample),
    (r"_fft_(r2c|c2r|c2c)", _fourier),
    (r"sort|_unique2?|unique_dim", _sort),
    (r"scatter(_add|_reduce)?|index_(add|reduce)|(_unsafe)?_?index_put(_impl)?", _scatter),
    (r"_embedding_bag(_forward_only)?|embedding_bag_(byte|4bit)(_rowwise_offsets)?",
        _embedding_bag),
    (r"linalg_(solve_triangular|inv_ex|cholesky_ex)|_linalg_(det|slogdet|solve_ex)", _solve),
    (r"q?nms", _suppression),
    (r"(ps_|q)?roi_align", _region_align),
    (r"(ps_)?roi_pool", lambda call: ("pooling", {"mode": "max"})),
)
# fmt: on

_CONSTANT: Mapping[str, Description] = {
    **{name: (kind, attrs) for kind, attrs, names in _PLAIN for name in names.split()},
    **{name: ("activation", {"function": f}) for name, f in _ACTIVATIONS.items()},
}


def base_name(schema: Schema) -> str:
    """Return the name without the underscore that marks an in-place variant."""
    return schema.name if schema.name.endswith("__") else schema.name.removesuffix("_")


def rule_for(schema: Schema) -> Rule | None:
    """Return the function that describes a call of the operator, or None if it is unknown."""
    full = base_name(schema)
    if full in contractions.RULES:
        return contractions.RULES[full]
    space, _, name = full.partition(".")
    if space in ("prim", "profiler"):
        return lambda call: ("view", {})
    if space not in _BUILT_IN:
        return None  # a custom operator's name and tags say nothing that can be relied on
    for pattern, rule in _BY_PATTERN:
        if re.fullmatch(pattern, name):
            return rule
    description = _CONSTANT.get(name) or _describe_by_tags(schema, name)
    return (lambda call: description) if description else None


def _describe_by_tags(schema: Schema, name: str) -> Description | None:
    is_view = any(schema.aliases) and not schema.written
    if is_view or "inplace_view" in schema.tags:
        return "view", {}
    if "view_copy" in schema.tags:
        return "copy", {}
    if "pointwise" in schema.tags or name.startswith("special_"):
        return "elementwise", {}
    if "reduction" in schema.tags:
        return "reduction", {}
    # Of a backward pass only the MACs are reported, so it is enough to know that there are none.
    if "_backward" in name and not _HEAVY.search(name):
        return "elementwise", {}
    return None

"""The names of operators' arguments, in the order of Paddle's C++ API.

A running operator takes all of them by position. A PIR file names those that are attributes and
lists the others in this order. The data is always called `x`. An operator is here only if some
rule reads its arguments; all others have `x` and `y`.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain, count

_PADDED = "x filter strides paddings padding_algorithm"
_POOL = "x kernel_size strides paddings"
_REGIONS = "x boxes boxes_num pooled_height pooled_width"

# fmt: off
_TABLE: Mapping[str, str] = {
    "conv2d": f"{_PADDED} dilations groups data_format",
    "conv3d depthwise_conv2d": f"{_PADDED} groups dilations data_format",
    "depthwise_conv2d_bias depthwise_conv3d_bias":
        "x filter bias strides paddings padding_algorithm groups dilations data_format",
    "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose": """x filter strides paddings
        output_padding output_size padding_algorithm groups dilations data_format""",
    "deformable_conv": "x offset filter mask strides paddings dilations deformable_groups groups",
    "matmul": "x y transpose_x transpose_y",
    "linear fc weight_only_linear llm_int8_linear": "x y bias",
    "linear_v2": "x y bias transpose_y",
    "fused_gemm_epilogue gemm_epilogue": "x y bias transpose_x transpose_y activation",
    "addmm baddbmm": "bias x y",
    "bilinear": "x y weight bias",
    "einsum": "x equation",
    "cdist": "x y p",
    "flash_attn flash_attn_v3 flashmask_attention memory_efficient_attention": "x key value",
    "rnn": """x pre_state weight_list sequence_length dropout_state dropout_prob is_bidirec
        input_size hidden_size num_layers""",
    "batch_norm sync_batch_norm": """x mean variance scale bias is_test momentum epsilon
        data_format use_global_stats trainable_statistics""",
    "quantize_linear dequantize_linear": "x scale zero_point",
    "pool2d pool3d lp_pool2d": f"""{_POOL} ceil_mode exclusive data_format pooling_type
        global_pooling adaptive padding_algorithm""",
    "max_pool2d_with_index max_pool3d_with_index": f"{_POOL} global_pooling adaptive ceil_mode",
    "linear_interp nearest_interp bilinear_interp bicubic_interp trilinear_interp":
        "x out_size size_tensor scale_tensor data_format out_d out_h out_w scale",
    "grid_sample": "x grid mode",
    "affine_grid": "x output_shape",
    "roi_align": f"{_REGIONS} spatial_scale sampling_ratio",
    "roi_pool psroi_pool": _REGIONS,
    "multiclass_nms3": "x scores rois_num score_threshold nms_top_k keep_top_k",
    "matrix_nms": "x scores score_threshold nms_top_k keep_top_k",
    "generate_proposals": "x deltas im_shape anchors variances pre_nms_top_n post_nms_top_n",
    "box_coder": "prior_box prior_box_var x code_type",
    "dropout": "x seed p is_test mode",
    "scale": "x scale bias",
    "clip": "x min max",
    "where": "condition x y",
    "topk": "x k axis",
    "sum nansum": "x axis dtype keepdim",
    "mean max min prod amax amin all any logsumexp frobenius_norm argmax argmin argsort concat "
    "squeeze unsqueeze cumsum cumprod stack unstack unbind": "x axis",
    "reshape expand": "x shape",
    "tile": "x repeat_times",
    "slice strided_slice": "x axes starts ends strides",
    "split": "x sections axis",
    "split_with_num": "x num axis",
    "gather gather_nd index_select index_sample take_along_axis": "x index axis",
    "repeat_interleave repeat_interleave_with_tensor_index": "x repeats axis",
    "scatter": "x index updates overwrite",
    "scatter_nd_add": "x index updates",
    "put_along_axis": "x index updates axis reduce",
    "index_put": "x index updates accumulate",
    "index_add": "x index updates axis",
    "pad pad3d": "x paddings",
    "full": "shape value",
    "full_with_tensor": "value shape",
    "full_like": "x value",
    "uniform gaussian empty zeros ones": "shape",
    "randint": "low high shape",
    "arange range_v2": "start end step",
    "linspace": "start stop number",
    "eye": "num_rows num_columns",
    "one_hot": "x num_classes",
    "sequence_mask": "x max_len",
    "fft_c2c fft_r2c fft_c2r": "x axes",
    "array_write": "array x index",
    "array_read": "array index",
    "array_length array_to_tensor": "array",
    "slice_array_dense": "array index",
    "if while": "condition",
}
# fmt: on

SIGNATURES: Mapping[str, tuple[str, ...]] = {
    op: tuple(names.split()) for ops, names in _TABLE.items() for op in ops.split()
}


def argument_names(key: str, named: Collection[str] = ()) -> Iterator[str]:
    """Names, without end, for the arguments that are not `named` already."""
    known = (name for name in SIGNATURES.get(key, ("x", "y")) if name not in named)
    return chain(known, (f"argument_{number}" for number in count()))


def plain_name(op: str) -> tuple[str, bool]:
    """The name without its mark of an in-place variant, and whether the data is overwritten."""
    key = op.removesuffix("_")
    return key, key != op and "batch_norm" not in key  # batch_norm_ overwrites its statistics

"""Today's names for the operators, operands and attributes of Paddle 1 and 2."""

from collections.abc import Mapping

from layerscope._readers.paddle.nodes import words


def _pairs(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split())


OPERATORS: Mapping[str, str] = _pairs("""
    elementwise_add=add elementwise_sub=subtract elementwise_mul=multiply elementwise_div=divide
    elementwise_max=maximum elementwise_min=minimum elementwise_mod=remainder
    elementwise_floordiv=floor_divide elementwise_fmax=fmax elementwise_fmin=fmin sum=add_n
    reduce_sum=sum reduce_mean=mean reduce_max=max reduce_min=min reduce_prod=prod reduce_all=all
    reduce_any=any reduce_amax=amax reduce_amin=amin mean=mean_all arg_max=argmax arg_min=argmin
    top_k=topk top_k_v2=topk matmul_v2=matmul mul=matmul_with_flatten
    bilinear_tensor_product=bilinear deformable_conv_v1=deformable_conv reshape2=reshape
    transpose2=transpose squeeze2=squeeze unsqueeze2=unsqueeze flatten=flatten2
    flatten_contiguous_range=flatten expand=tile expand_v2=expand expand_as_v2=expand_as pad2d=pad3d
    fill_constant=full fill_any_like=full_like fill_zeros_like=zeros_like range=arange size=numel
    fill_constant_batch_size_like=full_batch_size_like gaussian_random=gaussian
    uniform_random=uniform tril_triu=tril one_hot_v2=one_hot where_index=nonzero
    lookup_table=embedding lookup_table_v2=embedding hard_swish=hardswish hard_sigmoid=hardsigmoid
    hard_shrink=hardshrink brelu=hardtanh isnan_v2=isnan isinf_v2=isinf isfinite_v2=isfinite
    linear_interp_v2=linear_interp nearest_interp_v2=nearest_interp bicubic_interp_v2=bicubic_interp
    bilinear_interp_v2=bilinear_interp trilinear_interp_v2=trilinear_interp grid_sampler=grid_sample
    multiclass_nms=multiclass_nms3 multiclass_nms2=multiclass_nms3
    generate_proposals_v2=generate_proposals softmax_with_cross_entropy=cross_entropy_with_softmax
    conditional_block=if conditional_block_infer=if write_to_array=array_write
    read_from_array=array_read lod_array_length=array_length tensor_array_to_tensor=array_to_tensor
""")

CALLED_WITH_PAIRS = frozenset(
    {"elementwise_add", "dropout_nd", "fused_gemm_epilogue", "quantize_linear", "dequantize_linear"}
)
"""Paddle still calls these in the old way: tensors, then names and values in turn."""

_ATTRIBUTES = _pairs("""
    trans_x=transpose_x trans_y=transpose_y transpose_X=transpose_x transpose_Y=transpose_y
    ksize=kernel_size dim=axis keep_dim=keepdim keepdims=keepdim expand_times=repeat_times
    data_layout=data_format dropout_implementation=mode in_num_col_dims=x_num_col_dims
    activation_type=activation Axis=axis depth=num_classes maxlen=max_len Repeats=repeats
    pre_nms_topN=pre_nms_top_n post_nms_topN=post_nms_top_n fp32_values=values fp64_values=values
    int32_values=values int64_values=values bool_values=values
""")

# A setting that is also given as a tensor is overruled by it.
_OPERANDS = _pairs("""
    Operands=x
    X=x Input=x Ids=x BBoxes=x FpnRois=x TargetBox=x Theta=x W=y Y=y Filter=filter Offset=offset
    Mask=mask Bias=bias Scale=scale Mean=mean Variance=variance ZeroPoint=zero_point Weight=weight
    PreState=pre_state WeightList=weight_list Index=index I=index Updates=updates Grid=grid
    ROIs=boxes Scores=scores Condition=condition Cond=condition Shape=shape ShapeTensor=shape
    ShapeTensorList=shape expand_shapes_tensor=shape RepeatTimes=repeat_times
    repeat_times_tensor=repeat_times ExpandTimes=repeat_times expand_times_tensor=repeat_times
    StartsTensor=starts StartsTensorList=starts EndsTensor=ends EndsTensorList=ends
    StridesTensor=strides StridesTensorList=strides Axis=axis AxisTensor=axis AxesTensor=axis
    AxesTensorList=axis SectionsTensorList=sections OutSize=out_size SizeTensor=size_tensor
    ScaleTensor=scale ValueTensor=value K=k Start=start End=end Step=step Stop=stop Num=number
    Paddings=paddings OutputShape=output_shape depth_tensor=num_classes MaxLenTensor=max_len
    RepeatsTensor=repeats PriorBox=prior_box RoisNum=rois_num
""")

_EXCEPTIONS: Mapping[str, Mapping[str, str]] = {
    "transpose": {"axis": "perm"},
    "squeeze": {"axes": "axis"},
    "unsqueeze": {"axes": "axis"},
    "nonzero": {"Condition": "x"},
    "scatter": {"Ids": "index"},
    "put_along_axis": {"Value": "updates", "Reduce": "reduce"},
    "addmm": {"Input": "bias"},
    "generate_proposals": {"Scores": "x"},
    "expand_as": {"target_tensor": "y"},
    "array_read": {"X": "array"},
    "array_length": {"X": "array"},
    "array_to_tensor": {"X": "array"},
    **{
        f"{method}_interp": {"Scale": "scale_tensor"}
        for method in ("linear", "nearest", "bilinear", "bicubic", "trilinear")
    },
}

RESULTS = words("""Out Output Y Boxes OutputBox RpnRois MultiFpnRois Anchors Scores Indices Index
    Mask RpnRoiProbs MultiLevelRoIsNum RestoreIndex NmsRoisNum RoisNum RpnRoisNum DropoutState
    State""")
"""The order of an operator's results. Any others come after these."""


def attributes(op: str, given: Mapping[str, object]) -> dict[str, object]:
    """Rename attributes. An empty list never overwrites another spelling of the same setting."""
    names = {**_ATTRIBUTES, **_EXCEPTIONS.get(OPERATORS.get(op, op), {})}
    ordered = sorted(given.items(), key=lambda item: item[1] != [])
    return {names.get(name, name): value for name, value in ordered}


def operand(op: str, slot: str) -> str:
    return _EXCEPTIONS.get(OPERATORS.get(op, op), {}).get(slot) or _OPERANDS.get(slot, slot)

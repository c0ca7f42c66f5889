"""Describes the operators that have MACs: convolutions, matmuls, attention and RNN cells."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod

import torch

from layerscope._readers.pytorch import internals
from layerscope._readers.pytorch.invocation import Description, Invocation, flat_tensors, per_axis

Rule = Callable[[Invocation], Description]


def _convolution_of(
    weight: Sequence[int],
    groups: int,
    transposed: bool,
    stride: Sequence[int] | int,
    dilation: Sequence[int] | int,
    bias: torch.Tensor | None,
) -> Description:
    first, second, *kernel = weight
    channels = (first, second * groups) if transposed else (second * groups, first)
    return "convolution", {
        "kernel": tuple(kernel),
        "in_channels": channels[0],
        "out_channels": channels[1],
        "groups": groups,
        "transposed": transposed,
        "stride": per_axis(stride or 1, len(kernel)),
        "dilation": per_axis(dilation or 1, len(kernel)),
        "bias": bias is not None,
    }


def _convolution(call: Invocation) -> Description:
    transposed = bool(call["transposed"]) or "transpose" in call.schema.name
    groups = call["groups"] or (call[0].shape[1] if "depthwise" in call.schema.name else 1)
    return _convolution_of(
        call[1].shape, groups, transposed, call["stride"], call["dilation"], call["bias"]
    )


def _deformable_convolution(call: Invocation) -> Description:
    stride, dilation = ((call[f"{x}_h"], call[f"{x}_w"]) for x in ("stride", "dilation"))
    return _convolution_of(call[1].shape, call["groups"], False, stride, dilation, call["bias"])


def _time_major_convolution(call: Invocation) -> Description:
    kernel, in_channels, out_channels = call[1].shape
    return _convolution_of((out_channels, in_channels, kernel), 1, False, 1, 1, call["bias"])


def _packed_convolution(call: Invocation) -> Description:
    packed = next(arg for arg in call.args if internals.is_packed(arg))
    weight, bias = packed.unpack()
    shape = tuple(weight.shape)
    if "1d" in call.schema.name and len(shape) == 4:  # kept as a 2-D kernel one row high
        shape = shape[:2] + shape[3:]
    axes = slice(2 - len(shape), None)
    stride, dilation = packed.stride()[axes], packed.dilation()[axes]
    return _add_fused_activation(
        call, _convolution_of(shape, packed.groups(), packed.transpose(), stride, dilation, bias)
    )


def _add_fused_activation(call: Invocation, description: Description) -> Description:
    kind, attrs = description
    names = [name for name in ("leaky_relu", "relu", "tanh") if name in call.schema.name]
    return kind, {**attrs, "fused": names[0]} if names else attrs


def _product(call: Invocation, left: int = 0, bias: bool = False) -> Description:
    """Describe a matmul that contracts the last axis of the argument at `left`."""
    has_bias = bias or call["bias"] is not None
    return "matmul", {"depth": call[left].shape[-1], "bias": has_bias}


def _packed_linear(call: Invocation) -> Description:
    packed = next(arg for arg in call.args if internals.is_packed(arg))
    bias = len(internals.unpack_weights(packed)) > 1
    return _add_fused_activation(call, ("matmul", {"depth": call[0].shape[-1], "bias": bias}))


def _products(*pairs: tuple[int, int]) -> Description:
    return "matmul", {"products": pairs}


def _matrix_product(call: Invocation, left: int = 0, bias: bool = False) -> Description:
    """Describe a matmul. Only the stored values of a sparse operand are multiplied."""
    first, second = call[left], call[left + 1]
    if (stored := internals.stored_values(first)) is not None:
        return _products((stored, second.shape[-1] if second.dim() > 1 else 1))
    if (stored := internals.stored_values(second)) is not None:
        return _products((stored, first.shape[-2]))
    return _product(call, left, bias)


def _grouped_product(call: Invocation) -> Description:
    """Describe a grouped matmul, where each row, column or term meets exactly one matrix."""
    left, right = call[0], call[1]
    if left.dim() == right.dim() == 2:
        return _products((left.shape[0] * right.shape[1], left.shape[1]))
    return "matmul", {"depth": left.shape[-1]}


def _trilinear(call: Invocation) -> Description:
    """Describe two matmuls in turn: of the first two operands, and then with the third."""
    summed, shapes = set(call["sumdim"]), []
    for index in range(3):
        missing, sizes = call[3 + index], iter(call[index].shape)
        rank = call[index].dim() + len(missing)
        shapes.append([1 if axis in missing else next(sizes) for axis in range(rank)])
    pair = [max(sizes) for sizes in zip(*shapes[:2], strict=True)]
    kept = [1 if axis in summed and axis in call[5] else size for axis, size in enumerate(pair)]
    return _products((prod(pair), 1), (prod(map(max, kept, shapes[2])), 1))


def _distances(call: Invocation) -> Description:
    """Describe pairwise distances. Euclidean ones count as a matmul, whatever the kernel."""
    width = call[0].shape[-1]
    if call["p"] in (None, 2):
        return "matmul", {"depth": width}
    return "elementwise", {"steps": 3 * width}


def _attention(call: Invocation, tokens: int = -2) -> Description:
    """Describe attention. `tokens` is the sequence axis, -2 or -3, and the other has the heads."""
    query, key, value = (call[index].shape for index in range(3))
    return "attention", {
        "batch": prod(query[:-3]),
        "heads": query[-5 - tokens] if len(query) > 2 else 1,
        "queries": query[tokens],
        "keys": key[tokens],
        "key_width": query[-1],
        "value_width": value[-1],
    }


def _token_major_attention(call: Invocation) -> Description:
    if call["cum_seq_q"] is not None or call["cu_seqlens_q"] is not None:
        return "unknown", {}  # sequences of different lengths, laid end to end
    return _attention(call, tokens=-3)


def _fused_attention(call: Invocation) -> Description:
    """Describe a whole MultiheadAttention or encoder layer, as scripts and exports hold them."""
    query, width, heads = call[0], call["embed_dim"], call["num_head"] or call["num_heads"]
    key = query if call["key"] is None else call["key"]
    rows, key_rows = prod(query.shape[:-1]), prod(key.shape[:-1])
    products = [(2 * rows * width, width), (2 * key_rows * width, width)]
    if (hidden := call["ffn_weight_1"]) is not None:
        products.append((2 * rows, hidden.numel()))
    return "attention", {
        "batch": prod(query.shape[:-2]),
        "heads": heads,
        "queries": query.shape[-2],
        "keys": key.shape[-2],
        "key_width": width // heads,
        "value_width": width // heads,
        "products": products,
    }


def _recurrent_of(data: torch.Tensor, weights: Sequence[torch.Tensor]) -> Description:
    matrices = [tuple(weight.shape) for weight in weights if weight.dim() == 2]
    if not matrices:
        return "unknown", {}
    return "recurrent", {"steps": prod(data.shape[:-1]), "matrices": matrices}


def _packed_recurrent(call: Invocation) -> Description:
    flat = [item for arg in call.args for item in (arg if isinstance(arg, list) else [arg])]
    packed = filter(internals.is_packed, flat)
    return _recurrent_of(
        call[0], [w for cell in packed for w in internals.unpack_weights(cell).values()]
    )


def _convolution_backward(call: Invocation) -> Description:
    """The gradients of the input and of the weight each cost one forward pass."""
    positions = call["input"] if call["transposed"] else call[0]
    depth = prod(call["weight"].shape[1:])
    return _products((positions.numel() * sum(call["output_mask"][:2]), depth))


def _deformable_backward(call: Invocation) -> Description:
    passes = 1 + call["weight"].requires_grad
    return _products((call[0].numel() * passes, prod(call["weight"].shape[1:])))


def _attention_backward(call: Invocation) -> Description:
    """Describe up to four matmuls. A fused kernel's recomputed scores are left out."""
    query, key, value = call[1], call[2], call[3]
    scores, before = prod(query.shape[:-1]) * key.shape[-2], query.requires_grad + key.requires_grad
    after = value.requires_grad + bool(before)
    return _products((scores * before, query.shape[-1]), (scores * after, value.shape[-1]))


def _recurrent_backward(data: torch.Tensor, weights: Sequence[torch.Tensor]) -> Description:
    matrices = [weight for weight in weights if weight.dim() == 2]
    depth = sum(matrix.numel() * (1 + matrix.requires_grad) for matrix in matrices)
    return _products(
        (prod(data.shape[:-1]), depth - matrices[0].numel() * (not data.requires_grad))
    )


def _rule_table(*rows: tuple[str, str, Rule]) -> Mapping[str, Rule]:
    return {f"{space}.{name}": rule for space, names, rule in rows for name in names.split()}


# fmt: off
RULES = _rule_table(
    ("aten", """convolution _convolution convolution_overrideable cudnn_convolution
        cudnn_convolution_transpose cudnn_convolution_relu cudnn_convolution_add_relu
        miopen_convolution miopen_convolution_transpose mkldnn_convolution _mps_convolution
        _mps_convolution_transpose miopen_depthwise_convolution
        _slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d
        slow_conv_transpose2d slow_conv_transpose3d _conv_depthwise2d conv_depthwise3d
        _nnpack_spatial_convolution""", _convolution),
    ("aten", "conv_tbc", _time_major_convolution),
    ("torchvision", "deform_conv2d", _deformable_convolution),
    ("quantized", """conv1d conv2d conv3d conv1d_relu conv2d_relu conv3d_relu conv2d_add
        conv2d_add_relu conv_transpose1d conv_transpose2d conv_transpose3d conv1d_dynamic
        conv2d_dynamic conv3d_dynamic conv_transpose1d_dynamic conv_transpose2d_dynamic
        conv_transpose3d_dynamic""", _packed_convolution),
    ("aten", "mm bmm mv hspmm _sparse_sparse_matmul", _matrix_product),
    ("aten", "addmm baddbmm addmv _addmm_activation _sparse_addmm sspaddmm",
        partial(_matrix_product, left=1, bias=True)),
    ("aten", """dot vdot _int_mm _scaled_mm _scaled_mm_v2 mkldnn_linear _weight_int8pack_mm
        _weight_int4pack_mm _weight_int4pack_mm_for_cpu _dyn_quant_matmul_4bit
        _mixed_dtypes_linear""", _product),
    ("quantized", "matmul int4mm_packed_weight_cpu", _product),
    ("aten", "addbmm", lambda call: (
        "matmul", {"depth": call[1].shape[0] * call[1].shape[2], "bias": True})),
    ("aten", "addr", lambda call: ("matmul", {"depth": 1, "bias": True})),
    ("aten", "_grouped_mm _scaled_grouped_mm", _grouped_product),
    ("transformers", "grouped_mm_fallback", _grouped_product),
    ("aten", "_trilinear", _trilinear),
    ("aten", "_euclidean_dist _cdist_forward _pdist_forward", _distances),
    ("quantized", """linear linear_relu linear_leaky_relu linear_tanh linear_dynamic
        linear_relu_dynamic linear_dynamic_fp16 linear_relu_dynamic_fp16""", _packed_linear),
    ("aten", """_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
        _scaled_dot_product_fused_attention_overrideable
        _scaled_dot_product_attention_math_for_mps""", _attention),
    ("higher_order", "flex_attention", _attention),
    ("aten", "_flash_attention_forward _efficient_attention_forward", _token_major_attention),
    ("aten", "_native_multi_head_attention _transformer_encoder_layer_fwd", _fused_attention),
    ("aten", "mkldnn_rnn_layer", lambda call: _recurrent_of(call[0], call.args[1:3])),
    ("aten", "_cudnn_rnn miopen_rnn", lambda call: _recurrent_of(call[0], call[1])),
    ("aten", "_lstm_mps", lambda call: _recurrent_of(call[0], flat_tensors(call["params"]))),
    ("aten", "quantized_lstm quantized_gru", _packed_recurrent),
    ("quantized", """quantized_lstm_cell_dynamic quantized_gru_cell_dynamic
        quantized_rnn_relu_cell_dynamic quantized_rnn_tanh_cell_dynamic""", _packed_recurrent),
    ("aten", "convolution_backward", _convolution_backward),
    ("torchvision", "_deform_conv2d_backward", _deformable_backward),
    ("aten", """_scaled_dot_product_flash_attention_backward
        _scaled_dot_product_flash_attention_for_cpu_backward
        _scaled_dot_product_efficient_attention_backward
        _scaled_dot_product_cudnn_attention_backward""", _attention_backward),
    ("higher_order", "flex_attention_backward", lambda call: _attention_backward(
        Invocation(call.schema, (None, *call.args), {}))),
    ("aten", "mkldnn_rnn_layer_backward",
        lambda call: _recurrent_backward(call[0], call.args[1:3])),
    ("aten", "_cudnn_rnn_backward", lambda call: _recurrent_backward(call[0], call[1])),
)
# fmt: on

"""Rarer models of the same kinds as in `cases`, which they join."""

import collections
import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, rnn

from tests.readers.pytorch.cases import CASES, ENC, LIN, MHA, D, H, Net, P, R, case, enc_macs, lin

__all__ = ["CASES"]

# ---------------------------------------------------------------- convolution


@case(params=8 * 2 * 27 + 8, macs=2 * (4 * 4 * 4) * 27 * 2 * 8)
def conv3d_grouped():
    return nn.Conv3d(4, 8, 3, groups=2), (R(2, 4, 6, 6, 6),), {}


@case(params=8 * 3 * 5 + 6, macs=10 * 5 * 8 * 3)
def convt1d_grouped_output_padding():
    return nn.ConvTranspose1d(8, 6, 5, stride=3, output_padding=2, groups=2), (R(1, 8, 10),), {}


@case(params=4 * 6 * 16 + 6, macs=(9 * 9) * 16 * 4 * 6)
def conv_same_padding_even_kernel():
    return nn.Conv2d(4, 6, 4, padding="same", padding_mode="circular"), (R(1, 4, 9, 9),), {}


@case(params=8 * 8 * 9 + 8 + 16, macs=(6 * 6) * 9 * 8 * 8)
def conv_channels_last():
    net = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Flatten())
    return net.to(memory_format=torch.channels_last), (R(1, 8, 8, 8),), {}


@case(params=3 * 4 * 6 + 6, macs=(8 * 2) * 3 * 4 * 6)
def conv_time_major():
    return Net(lambda s, x: F.conv_tbc(x, s.w, s.b), w=P(3, 4, 6), b=P(6)), (R(10, 2, 4),), {}


@case(params=6 * 36, macs=(6 * 6) * 36 * 6)
def conv_by_unfolding():
    return Net(lambda s, x: s.w @ F.unfold(x, 3), w=P(6, 36)), (R(1, 4, 8, 8),), {}


@case(params=0, macs=(5 * 5) * 16 * 8)
def correlation_of_two_inputs():
    return Net(lambda s, x, z: F.conv2d(x, z, groups=8)), (R(1, 8, 8, 8), R(8, 1, 4, 4)), {}


# ---------------------------------------------------------------- products


@case(params=D * D + D, macs=D * D + D + D * D)
def vector_products():
    def body(s, x):
        return torch.mv(s.w, x).dot(s.v), torch.addmv(s.v, s.w, x)

    return Net(body, w=P(D, D), v=P(D)), (R(D),), {}


@case(params=3 * D * 8, macs=3 * (3 * 5 * D * 8))
def batched_products():
    def body(s, x):
        summed = torch.addbmm(x.new_zeros(5, 8), x, s.w)
        return summed, torch.baddbmm(summed, x, s.w).baddbmm_(x, s.w)

    return Net(body, w=P(3, D, 8)), (R(3, 5, D),), {}


@case(params=D * 8, macs=4 * D * 8)
def product_into_out():
    return Net(lambda s, x: torch.mm(x, s.w, out=x.new_empty(4, 8)), w=P(D, 8)), (R(4, D),), {}


@case(params=D * 4 + 4 * 64, macs=2 * D * 4 + 2 * 4 * 64)
def multi_dot_takes_the_cheap_order():
    net = Net(lambda s, x: torch.linalg.multi_dot([x, s.a, s.b]), a=P(D, 4), b=P(4, 64))
    return net, (R(2, D),), {}


@case(params=6 * 7 * 8, macs=5 * 42 * 8)
def tensordot():
    return Net(lambda s, x: torch.tensordot(x, s.w, 2), w=P(6, 7, 8)), (R(5, 6, 7),), {}


@case(params=2 * 10 * D, macs=5 * 10 * D + 40 * 10 * D)
def euclidean_distances():
    """torch changes its method above 25 rows."""
    net = Net(lambda s, x: (torch.cdist(x[:5], s.a), torch.cdist(x, s.b)), a=P(10, D), b=P(10, D))
    return net, (R(40, D),), {}


@case(params=LIN, macs=10 * D * D + 10 * D, tags=["values", "convention"])
def sparse_adjacency():
    """Only the stored values of a sparse matrix are multiplied."""
    net = Net(lambda s, edges, x: torch.sparse.mm(edges, s.f(x)), f=lin())
    return net, (torch.eye(10).to_sparse(), R(10, D)), {}


@case(params=0, macs=32 * 64 * 16)
def integer_product():
    a, b = torch.ones(32, 64, dtype=torch.int8), torch.ones(64, 16, dtype=torch.int8)
    return Net(lambda s, a, b: torch._int_mm(a, b)), (a, b), {}


@case(params=LIN, macs=3 * 4 * D * D)
def vmapped():
    return Net(lambda s, x: torch.vmap(s.f)(x), f=lin()), (R(3, 4, D),), {}


@case(params=LIN, macs=2 * 4 * D * D)
def gradient_inside_forward():
    def body(s, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(s.f(x).tanh().sum(), x)[0]

    return Net(body, f=lin()), (R(4, D),), {}


@case(params=2 * LIN, macs=2 * 4 * D * D)
def autocast():
    def body(s, x):
        with torch.autocast("cpu"):
            return s.b(s.a(x))

    return Net(body, a=lin(), b=lin()), (R(4, D),), {}


# ---------------------------------------------------------------- attention


@case(params=0, macs=2 * 8 * 5 * 7 * (16 + 16))
def grouped_query_attention():
    net = Net(lambda s, q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True))
    return net, (R(2, 8, 5, 16), R(2, 2, 7, 16)), {}


@case(params=0, macs=3 * 5 * 7 * (16 + 24))
def attention_without_heads_and_wider_values():
    net = Net(lambda s, *qkv: F.scaled_dot_product_attention(*qkv))
    return net, (R(3, 5, 16), R(3, 7, 16), R(3, 7, 24)), {}


@case(
    params=2 * D * D + D * 32 + D * 48 + 4 * D,
    macs=2 * 5 * D * D + 7 * (32 + 48) * D + 2 * 5 * 7 * D,
)
def cross_attention_with_weights():
    attention = nn.MultiheadAttention(D, 4, kdim=32, vdim=48)
    return attention, (R(5, 1, D), R(7, 1, 32), R(7, 1, 48)), {}


@case(
    params=2 * ENC + MHA + 2 * D + 4 * D,
    macs=enc_macs(7) + enc_macs(5) + 2 * 5 * D * D + 2 * 7 * D * D + 2 * 5 * 7 * D,
)
def whole_transformer():
    return nn.Transformer(D, 2, 1, 1, 256, batch_first=True), (R(1, 7, D), R(1, 5, D)), {}


@case(params=ENC, macs=enc_macs(16))
def scripted_encoder_layer():
    layer = nn.TransformerEncoderLayer(D, 2, 256, batch_first=True).eval()
    return torch.jit.script(layer), (R(1, 16, D),), {}


@case(params=MHA, macs=4 * 16 * D * D + 2 * 16 * 16 * D)
def traced_fused_attention():
    attn = nn.MultiheadAttention(D, 2, batch_first=True)
    net = Net(lambda s, x: s.attn(x, x, x, need_weights=False)[0], attn=attn).eval()
    with torch.no_grad():
        return torch.jit.trace(net, R(1, 16, D), check_trace=False), (R(1, 16, D),), {}


# ---------------------------------------------------------------- recurrent


@case(params=4 * H * (D + 32) + 8 * H + 32 * H, macs=5 * (4 * H * (D + 32) + 32 * H))
def lstm_with_projection():
    return nn.LSTM(D, H, proj_size=32), (R(5, 1, D),), {}


@case(params=4 * H * (D + H), macs=5 * 4 * H * (D + H))
def lstm_unbatched_without_bias():
    return nn.LSTM(D, H, bias=False), (R(5, D),), {}


@case(params=2 * (H * (D + H) + 2 * H), macs=2 * 5 * 3 * H * (D + H))
def plain_rnn_bidirectional():
    return nn.RNN(D, H, nonlinearity="relu", bidirectional=True), (R(5, 3, D),), {}


@case(params=7 * H * (D + H) + 14 * H, macs=2 * 7 * H * (D + H))
def cells():
    net = Net(lambda s, x: (s.a(x), s.b(x)), a=nn.LSTMCell(D, H), b=nn.GRUCell(D, H))
    return net, (R(2, D),), {}


@case(params=3 * H * (D + H) + 6 * H, macs=(2 + 6 + 4) * 3 * H * (D + H), tags=["values"])
def gru_packed_unsorted_with_lengths_as_input():
    def body(s, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return rnn.pad_packed_sequence(s.f(packed)[0])[0]

    return Net(body, f=nn.GRU(D, H)), (R(6, 3, D), torch.tensor([2, 6, 4])), {}


# ---------------------------------------------------------------- weights that are not plain


def _statically_quantized(*layers, example):
    net = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    net.qconfig = quantization.default_qconfig
    net = quantization.prepare(net)
    net(example)
    return quantization.convert(net), (example,), {}


@case(params=8 * 2 * 9 + 8 + 8 * 10 + 10, macs=(6 * 6) * 9 * 2 * 8 + 8 * 10, tags=["values"])
def quantized_static_cnn():
    conv = torch.ao.nn.intrinsic.ConvReLU2d(nn.Conv2d(4, 8, 3, groups=2), nn.ReLU())
    rest = nn.MaxPool2d(2), nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)
    return _statically_quantized(conv, *rest, example=R(1, 4, 8, 8))


@case(params=4 * 8 * 3 + 8 + 8 * 6 * 2 + 6, macs=8 * 3 * 4 * 8 + 8 * 2 * 8 * 6, tags=["values"])
def quantized_conv1d_and_transposed():
    layers = nn.Conv1d(4, 8, 3), nn.ConvTranspose1d(8, 6, 2, stride=2)
    return _statically_quantized(*layers, example=R(1, 4, 10))


@case(params=8 * 2 * 9 + 8 + 8 * 10 + 10, macs=(6 * 6) * 9 * 2 * 8 + 8 * 10, tags=["values"])
def quantized_and_scripted():
    net, args, kwargs = quantized_static_cnn()
    return torch.jit.script(net), args, kwargs


@case(params=7 * H * (D + H) + 14 * H, macs=2 * 5 * 7 * H * (D + H), tags=["values"])
def quantized_lstm_and_gru():
    net = Net(lambda s, x: (s.a(x), s.b(x)), a=nn.LSTM(D, H), b=nn.GRU(D, H))
    return quantization.quantize_dynamic(net), (R(5, 2, D),), {}


@case(params=4 * H * (D + H) + 8 * H, macs=2 * 4 * H * (D + H), tags=["values"])
def quantized_cell():
    return quantization.quantize_dynamic(nn.Sequential(nn.LSTMCell(D, H))), (R(2, D),), {}


@case(params=LIN, macs=3 * D * D, tags=["values"])
def quantized_to_float16():
    return quantization.quantize_dynamic(nn.Sequential(lin()), dtype=torch.float16), (R(3, D),), {}


@case(params=50 * D, macs=0, tags=["values"])
def quantized_embedding():
    spec = {nn.Embedding: quantization.float_qparams_weight_only_qconfig}
    net = quantization.quantize_dynamic(nn.Sequential(nn.Embedding(50, D)), spec)
    return net, (torch.tensor([[1, 2]]),), {}


@case(params=LIN + D, macs=2 * D * D)
def weight_norm():
    return nn.Sequential(parametrizations.weight_norm(lin())), (R(2, D),), {}


@case(params=LIN, macs=2 * D * D + D * D + D, tags=["convention"])
def spectral_norm():
    """Each call works out u.Wv anew."""
    return nn.Sequential(parametrizations.spectral_norm(lin())), (R(2, D),), {}


@case(params=D * D, macs=2 * D * D)
def tied_through_shared_memory():
    a, b = nn.Linear(D, D, bias=False), nn.Linear(D, D, bias=False)
    b.weight = nn.Parameter(a.weight.t())
    return nn.Sequential(a, b), (R(1, D),), {}


# ---------------------------------------------------------------- control flow and wrappers


@case(params=2 * LIN, macs=(3 + 5) * D * D, tags=["values"])
def counts_written_into_a_plain_tensor():
    """The counts start as real zeros, and `tolist` reads memory without an operator."""

    def body(s, x):
        counts = torch.zeros(2, dtype=torch.long)
        view = counts[:]
        counts.index_add_(0, (x[:, 0] > 0).long(), torch.ones(8, dtype=torch.long))
        low, high = view.tolist()
        return s.a(x[:low]), s.b(x[:high])

    return Net(body, a=lin(), b=lin()), (torch.arange(-2.0, 6)[:, None].repeat(1, D),), {}


def _reading(read):
    """Runs its layer three times, if `read` sees the input's true value."""

    def body(s, x):
        return [s.f(x) for _ in range(read(x))]

    return Net(body, f=lin()), (torch.full((1, D), 3.0),), {}


def _forgiving(x):
    try:
        return int(x.max())
    except Exception:
        return 1


def _scripted_tolist(x):
    values: list[float] = x[0].tolist()
    return int(values[0])


_READS = {
    "numpy": lambda x: int(x.numpy()[0, 0]),
    "tensor_constructor": lambda x: int(torch.tensor([x[0, 0], x[0, 1]]).max()),
    "integer_tensor_constructor": lambda x: int(torch.tensor([x.long()[0, 0]]).max()),
    "slice_bound": lambda x: len(x[0, : x.long()[0, 0]]),
    "split_points": lambda x: len(torch.tensor_split(x[0], x.long()[0, :1])[0]),
    "one_hot": lambda x: F.one_hot(x.long()).shape[-1] - 1,
    "boolean_mask": lambda x: len(x[:, :3][x[:, :3] > 0]),
    "repeat_interleave": lambda x: len(x[0, :1].repeat_interleave(x.long()[0, :1])),
    "formatting": lambda x: int(f"{x[0, 0]:.0f}"),
    "arange": lambda x: len(torch.arange(x[0, 0])),
    "swallowed_error": _forgiving,
    "scripted_function": lambda x: torch.jit.script(_scripted_tolist)(x),
}
for _name, _read in _READS.items():
    _build = functools.partial(_reading, _read)
    _build.__name__ = f"reads_by_{_name}"
    case(params=LIN, macs=3 * D * D, tags=["values"])(_build)


@case(params=LIN + D * 16 + 16, macs=D * D, tags=["values"])
def cond():
    def body(s, x):
        return torch.cond(x.sum() > 0, lambda x: s.a(x)[:, :16].clone(), s.b, (x,))

    return Net(body, a=lin(), b=nn.Linear(D, 16)), (torch.ones(1, D),), {}


@case(params=LIN, macs=D * D)
def reshaped_in_place():
    return Net(lambda s, x: s.f((x * 2).unsqueeze_(0).transpose_(1, 2)), f=lin()), (R(D, 1),), {}


@case(params=2 * LIN, macs=2 * D * D)
def data_parallel():
    return nn.DataParallel(nn.Sequential(lin(), lin())), (R(1, D),), {}


@case(params=2 * LIN, macs=2 * D * D)
def checkpointed():
    from torch.utils.checkpoint import checkpoint

    net = Net(lambda s, x: s.b(checkpoint(s.a, x, use_reentrant=False)), a=lin(), b=lin())
    return net, (R(1, D),), {}


@case(params=2 * LIN, macs=2 * D * D)
def symbolically_traced():
    return torch.fx.symbolic_trace(nn.Sequential(lin(), nn.ReLU(), lin())), (R(1, D),), {}


@case(params=4 * 8 * 9 + 8 + LIN, macs=(4 * 4) * 9 * 4 * 8 + D * D)
def frozen_script():
    net = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Flatten(), lin()).eval()
    return torch.jit.freeze(torch.jit.script(net)), (R(1, 4, 6, 6),), {}


@case(params=2 * LIN, macs=2 * D * D)
def script_inside_a_module():
    return nn.Sequential(torch.jit.script(nn.Sequential(lin())), lin()), (R(1, D),), {}


@case(params=LIN, macs=2 * D * D, tags=["values"])
def work_in_another_thread():
    from concurrent.futures import ThreadPoolExecutor

    def body(s, x):
        with ThreadPoolExecutor(1) as pool:
            return s.f(pool.submit(s.f, x).result())

    return Net(body, f=lin()), (R(1, D),), {}


Pair = collections.namedtuple("Pair", "left right")


@case(params=LIN, macs=3 * D * D)
def named_tuples_and_a_repeated_input():
    x = R(1, D)
    net = Net(lambda s, p, y: Pair(s.f(p.left), (s.f(p.right), {"y": s.f(y)})), f=lin())
    return net, (Pair(x, R(1, D)), x), {}


@case(params=D * 8, macs=2 * D * 8)
def view_of_a_parameter_as_input():
    return Net(lambda s, x: x @ s.f(s.w.t()), f=nn.Identity(), w=P(8, D)), (R(2, D),), {}


@case(params=4 * 8 * 9 + 8 + LIN, macs=(4 * 4) * 9 * 4 * 8 + D * D, tags=["values"])
def script_optimized_for_inference():
    net = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Flatten(), lin()).eval()
    return torch.jit.optimize_for_inference(torch.jit.script(net)), (R(1, 4, 6, 6),), {}

"""Small models whose cost is known on paper: each figure is a formula written beside its model.

MACs are those of contractions, for the whole batch, with attention dense and padding counted.
Parameters are unique elements after one forward pass. The tag `values` marks a model that can't
be counted by shapes alone, and `convention` one where another answer can be defended.
"""

import dataclasses
import functools
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune, rnn

CASES = {}
R = torch.randn
D = 128  # the usual width
LIN = D * D + D  # parameters of Linear(D, D)


def case(*, params, macs, tags=()):
    def register(build):
        @functools.wraps(build)
        def fresh():
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                module, args, kwargs = build()
            return module.eval(), args, kwargs

        fresh.params, fresh.macs, fresh.tags = params, macs, frozenset(tags)
        CASES[build.__name__] = fresh
        return fresh

    return register


class Net(nn.Module):
    """Holds the named parts and runs `body(self, ...)` as its forward."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def P(*shape):
    return nn.Parameter(R(*shape) * 0.05)


def lin():
    return nn.Linear(D, D)


# ---------------------------------------------------------------- convolution
# macs = batch x output positions x kernel x Cin/groups x Cout


@case(params=64 * 64 * 9 + 2 * 64 + 64 * 10 + 10, macs=16 * 16 * 9 * 64 * 64 + 64 * 10)
def plain_cnn():
    layers = [nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(*layers), (R(1, 64, 16, 16),), {}


@case(params=32 * 16 * 9 + 16, macs=4 * (8 * 8) * 9 * 32 * 16)
def conv_batch4():
    return nn.Sequential(nn.Conv2d(32, 16, 3, padding=1)), (R(4, 32, 8, 8),), {}


@case(params=32 * 9 + 8 * 64 * 15, macs=(9 * 9) * 9 * 1 * 32 + (5 * 5) * 15 * (32 // 4) * 64)
def conv_depthwise_grouped_dilated():
    """17 -> 9 (k3, s2, p1) -> 5 on both axes (kernel 3x5, dilation 2x1)."""
    a = nn.Conv2d(32, 32, 3, stride=2, padding=1, groups=32, bias=False)
    b = nn.Conv2d(32, 64, (3, 5), dilation=(2, 1), groups=4, bias=False)
    return nn.Sequential(a, b), (R(1, 32, 17, 17),), {}


@case(params=32 * 48 * 5 + 48, macs=48 * 5 * 32 * 48)  # (100 - 5) // 2 + 1 = 48 positions
def conv1d_strided():
    return nn.Sequential(nn.Conv1d(32, 48, 5, stride=2)), (R(1, 32, 100),), {}


@case(params=32 * 16 * 9 + 16, macs=(8 * 8) * 9 * 32 * 16)
def conv_unbatched():
    return nn.Sequential(nn.Conv2d(32, 16, 3, padding=1)), (R(32, 8, 8),), {}


@case(params=32 * 16 * 16 + 16, macs=(8 * 8) * 16 * 32 * 16)
def convt_stride2():
    return nn.Sequential(nn.ConvTranspose2d(32, 16, 4, stride=2, padding=1)), (R(1, 32, 8, 8),), {}


@case(params=16 * 32 * 9, macs=(8 * 8) * 9 * 32 * 16)
def functional_conv():
    return Net(lambda s, x: F.conv2d(x, s.w, padding=1), w=P(16, 32, 3, 3)), (R(1, 32, 8, 8),), {}


@case(params=32 * 18 * 9 + 18 + 32 * 32 * 9 + 32, macs=(8 * 8) * 9 * 32 * (18 + 32))
def deform_conv():
    """Offset convolution plus the deformable one; bilinear sampling is not a contraction."""
    from torchvision.ops import DeformConv2d

    parts = {"offset": nn.Conv2d(32, 18, 3, padding=1), "conv": DeformConv2d(32, 32, 3, padding=1)}
    return Net(lambda s, x: s.conv(x, s.offset(x)), **parts), (R(1, 32, 8, 8),), {}


# ---------------------------------------------------------------- matrix products
# macs = rows x contracted axis x columns


@case(params=D * 64 + 64, macs=(5 * 7) * D * 64)
def linear_on_tokens():
    return nn.Sequential(nn.Linear(D, 64)), (R(1, 5, 7, D),), {}


@case(params=64 * D + 64, macs=10 * D * 64)
def functional_linear():
    return Net(lambda s, x: F.linear(x, s.w, s.b), w=P(64, D), b=P(64)), (R(1, 10, D),), {}


@case(params=3 * D * 16, macs=(2 * 3) * 10 * D * 16)
def matmul_operator_broadcast():
    return Net(lambda s, x: x @ s.w, w=P(3, D, 16)), (R(2, 1, 10, D),), {}


@case(params=4 * D * 16, macs=2 * 10 * 4 * D * 16)
def einsum_heads():
    net = Net(lambda s, x: torch.einsum("btd,hdk->bhtk", x, s.w), w=P(4, D, 16))
    return net, (R(2, 10, D),), {}


@case(params=8 * D * 96 + 8, macs=4 * 8 * (D * 96 + 96), tags=["convention"])
def bilinear():
    """x1.W, then a dot with x2. Leaving out the dot (-0.8%) can be defended."""
    return Net(lambda s, a, b: s.f(a, b), f=nn.Bilinear(D, 96, 8)), (R(4, D), R(4, 96)), {}


# ---------------------------------------------------------------- attention
# two products = batch x query heads x Lq x Lk x (key width + value width)

MHA = 4 * LIN
ENC = MHA + (D * 256 + 256) + (256 * D + D) + 4 * D


def enc_macs(tokens):
    return 4 * tokens * D * D + 2 * tokens * tokens * D + 2 * tokens * D * 256


@case(params=3 * LIN, macs=3 * 96 * D * D + 2 * 96 * 96 * (64 + 64))
def sdpa_causal():
    def body(s, x):
        q, k, v = (f(x).view(1, 96, 2, 64).transpose(1, 2) for f in (s.q, s.k, s.v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return Net(body, q=lin(), k=lin(), v=lin()), (R(1, 96, D),), {}


@case(params=LIN, macs=2 * 64 * D * D + 2 * 64 * 64 * (D + D), tags=["values"])
def flex_attention():
    from torch.nn.attention.flex_attention import flex_attention as flex

    def body(s, x):
        with torch.no_grad():  # there is no CPU backward
            return flex(s.q(x), x, x)

    return Net(body, q=lin()), (R(1, 2, 64, D),), {}


@case(params=MHA, macs=4 * 64 * D * D + 2 * 64 * 64 * D)
def mha_self_fastpath():
    """In eval mode without gradients this is a single fused operator."""
    attn = nn.MultiheadAttention(D, 2, batch_first=True)
    return Net(lambda s, x: s.attn(x, x, x, need_weights=False)[0], attn=attn), (R(1, 64, D),), {}


def _encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(D, 2, 256, batch_first=True), 2)


@case(params=2 * ENC, macs=2 * enc_macs(64))
def encoder_fastpath():
    return _encoder(), (R(1, 64, D),), {}


@case(params=2 * ENC, macs=2 * 2 * enc_macs(32), tags=["convention"])
def encoder_padding_mask():
    """Masked positions count. The fast path switches to nested tensors and skips them, so
    2 * (enc_macs(32) + enc_macs(20)) can be defended."""
    mask = torch.arange(32) >= torch.tensor([[32], [20]])
    return _encoder(), (R(2, 32, D),), {"src_key_padding_mask": mask}


# ---------------------------------------------------------------- recurrent
# a step = gates x hidden x (input + recurrent width); LSTM has 4 gates and GRU 3

H = 192


@case(params=4 * H * (D + H) + 8 * H, macs=2 * 10 * 4 * H * (D + H))
def lstm():
    return Net(lambda s, x: s.f(x)[0], f=nn.LSTM(D, H, batch_first=True)), (R(2, 10, D),), {}


@case(
    params=2 * (4 * H * (D + H) + 8 * H) + 2 * (4 * H * (2 * H + H) + 8 * H),
    macs=6 * 2 * (4 * H * (D + H) + 4 * H * (2 * H + H)),
)
def lstm_bidirectional_2layer():
    f = nn.LSTM(D, H, num_layers=2, bidirectional=True)
    return Net(lambda s, x: s.f(x)[0], f=f), (R(6, 1, D),), {}


@case(params=4 * H * (D + H) + 8 * H, macs=(9 + 4 + 2) * 4 * H * (D + H), tags=["values"])
def lstm_packed():
    """Packing removes the padded steps before the LSTM sees them."""

    def body(s, x):
        return s.f(rnn.pack_padded_sequence(x, [9, 4, 2], batch_first=True))[0].data

    return Net(body, f=nn.LSTM(D, H, batch_first=True)), (R(3, 9, D),), {}


@case(params=3 * H * (D + H) + 6 * H, macs=10 * 3 * H * (D + H))
def gru():
    return Net(lambda s, x: s.f(x)[0], f=nn.GRU(D, H, batch_first=True)), (R(1, 10, D),), {}


# ---------------------------------------------------------------- sharing and structure


@case(params=32 * 32 * 9 + 32, macs=3 * (8 * 8) * 9 * 32 * 32)
def module_called_thrice():
    net = Net(lambda s, x: s.f(s.f(s.f(x))), f=nn.Conv2d(32, 32, 3, padding=1))
    return net, (R(1, 32, 8, 8),), {}


@case(params=500 * D, macs=12 * D * 500)
def tied_embedding_tokens():
    embed, head = nn.Embedding(500, D), nn.Linear(D, 500, bias=False)
    head.weight = embed.weight
    return nn.Sequential(embed, head), (torch.randint(0, 500, (1, 12)),), {}


@case(params=2 * LIN, macs=D * D)
def uncalled_module():
    return Net(lambda s, x: s.used(x), used=lin(), spare=lin()), (R(1, D),), {}


@case(params=2 * LIN, macs=2 * D * D)
def frozen_layer():
    return nn.Sequential(lin().requires_grad_(False), lin()), (R(1, D),), {}


@case(params=2 * LIN, macs=2 * D * D)
def direct_forward_call():
    """Calling .forward() skips module hooks."""
    return Net(lambda s, x: s.b.forward(s.a(x)), a=lin(), b=lin()), (R(1, D),), {}


@case(params=3 * D * D, macs=3 * 4 * D * D)
def parameter_list():
    ws = nn.ParameterList(P(D, D) for _ in range(3))
    return Net(lambda s, x: functools.reduce(torch.mm, s.ws, x), ws=ws), (R(4, D),), {}


# ---------------------------------------------------------------- inputs and outputs


@case(params=2 * LIN, macs=3 * D * D)
def dict_list_in_dict_out():
    def body(s, batch):
        return {"a": s.a(batch["main"]), "rest": [s.b(x) for x in batch["extra"]], "loss": None}

    return Net(body, a=lin(), b=lin()), ({"main": R(1, D), "extra": [R(1, D), R(1, D)]},), {}


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    label: str


@case(params=LIN, macs=D * D)
def dataclass_in_out():
    return Net(lambda s, b: Sample(s.f(b.x), b.label), f=lin()), (Sample(R(1, D), "cat"),), {}


@case(params=LIN, macs=3 * D * D)
def keyword_and_scalar_arguments():
    def body(s, x, *, steps, mask=None):
        for _ in range(steps):
            x = s.f(input=x)
        return x

    return Net(body, f=lin()), (R(1, D),), {"steps": 3, "mask": None}


@case(params=2 * LIN, macs=2 * D * D)
def bfloat16():
    return nn.Sequential(lin(), lin()).bfloat16(), (R(1, D).bfloat16(),), {}


@case(params=32 * 16 * 9 + 16, macs=(8 * 8) * 9 * 32 * 16)
def float16():
    return nn.Sequential(nn.Conv2d(32, 16, 3, padding=1)).half(), (R(1, 32, 8, 8).half(),), {}


# ---------------------------------------------------------------- weights that are not plain


@case(params=32 * 16 * 9 + 16 + 16 * 64 * 10 + 10, macs=(8 * 8) * 9 * 32 * 16 + 16 * 64 * 10)
def lazy_modules():
    net = nn.Sequential(nn.LazyConv2d(16, 3, padding=1), nn.Flatten(), nn.LazyLinear(10))
    return net, (R(1, 32, 8, 8),), {}


@case(params=32 * 16 * 9 + 16, macs=(8 * 8) * 9 * 32 * 16, tags=["convention"])
def pruned_mask():
    """A mask saves neither storage nor work. Reporting the non-zero half can be defended."""
    conv = prune.l1_unstructured(nn.Conv2d(32, 16, 3, padding=1), "weight", 0.5)
    return nn.Sequential(conv), (R(1, 32, 8, 8),), {}


@case(params=2 * LIN, macs=2 * D * D, tags=["convention", "values"])
def quantized_dynamic_linear():
    """Packed int8 weights count as parameters, although .parameters() is empty."""
    net = nn.Sequential(lin(), nn.ReLU(), lin()).eval()
    return torch.ao.quantization.quantize_dynamic(net, {nn.Linear}), (R(1, D),), {}


# ---------------------------------------------------------------- control flow and wrappers


@case(params=2 * LIN + D * 512 + 512, macs=2 * D * D, tags=["values"])
def data_dependent_branch():
    def body(s, x):
        return (s.small if x.sum().item() > 0 else s.large)(s.stem(x))

    return Net(body, stem=lin(), small=lin(), large=nn.Linear(D, 512)), (torch.ones(1, D),), {}


@case(params=4 * D + 4 * LIN, macs=24 * D * 4 + 24 * 2 * D * D, tags=["values"])
def moe_top2():
    """Each of 24 tokens visits 2 of 4 experts, so the total does not depend on the routing."""

    def body(s, x):
        x = x[0]
        chosen, out = s.gate(x).topk(2).indices, torch.zeros_like(x)
        for i, expert in enumerate(s.experts):
            rows = (chosen == i).any(1).nonzero()[:, 0]
            out = out.index_add(0, rows, expert(x[rows]))
        return out

    parts = {"gate": nn.Linear(D, 4, bias=False), "experts": nn.ModuleList(lin() for _ in range(4))}
    return Net(body, **parts), (R(1, 24, D),), {}


@case(params=4 * D * 64, macs=32 * D * 64)
def moe_grouped_mm():
    """32 rows, sorted by expert, each meet one of 4 matrices."""

    def body(s, x):
        ends = torch.tensor([8, 12, 24, 32], dtype=torch.int32, device=x.device)
        return torch._grouped_mm(x, s.w, offs=ends)

    return Net(body, w=P(4, D, 64)).bfloat16(), (R(32, D).bfloat16(),), {}


@case(params=32 * 16 * 9 + 16 + 16 * 64 * 10 + 10, macs=(8 * 8) * 9 * 32 * 16 + 16 * 64 * 10)
def inference_mode_forward():
    """Under inference_mode a dispatch mode sees conv2d and linear undecomposed."""
    f = nn.Sequential(nn.Conv2d(32, 16, 3, padding=1), nn.Flatten(), nn.Linear(16 * 64, 10))
    return Net(torch.inference_mode()(lambda s, x: s.f(x)), f=f), (R(1, 32, 8, 8),), {}


@case(params=2 * LIN, macs=2 * D * D)
def compiled():
    """aot_eager, so that the case needs no C++ compiler."""
    net = nn.Sequential(lin(), nn.ReLU(), lin())
    return torch.compile(net, backend="aot_eager"), (R(1, D),), {}


@case(params=2 * LIN, macs=2 * D * D)
def torchscript():
    return torch.jit.script(nn.Sequential(lin(), nn.ReLU(), lin())), (R(1, D),), {}

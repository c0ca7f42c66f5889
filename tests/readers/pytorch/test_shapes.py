"""The shape rules against the real kernels: the same layouts, and the same refusals."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from layerscope._readers.pytorch.calls import ModelCall
from layerscope._readers.pytorch.failures import ForwardError
from layerscope._readers.pytorch.shape_only import NeedsValues
from layerscope._readers.pytorch.tracing import Tracer
from tests.readers.pytorch.cases import Net

sizes = st.integers(1, 5)
small = st.integers(1, 3)


@st.composite
def images(draw):
    order = draw(st.sampled_from([(0, 1, 2, 3), (0, 3, 1, 2), (0, 1, 3, 2), (1, 0, 2, 3)]))
    return torch.ones(draw(st.tuples(small, sizes, sizes, sizes))).permute(order)


@st.composite
def operators(draw):
    kernel, stride, dilation, channels = (draw(small) for _ in range(4))
    padding, other = draw(st.integers(0, 2)), torch.ones(draw(st.lists(small, max_size=4)))
    weight, statistic = torch.ones(4, channels, kernel, kernel), torch.ones(channels)
    choices = [
        lambda x: F.conv2d(x, weight, None, stride, padding, dilation),
        lambda x: F.max_pool2d(x, kernel, stride, padding, dilation),
        lambda x: F.batch_norm(x, statistic, statistic),
        lambda x: F.linear(x, torch.ones(2, channels), torch.ones(2)),
        lambda x: F.adaptive_avg_pool2d(x, 1),
        lambda x: F.hardswish(x * other),
        lambda x: x.clone().add_(other),
    ]
    return draw(st.sampled_from(choices))


def outcome(operator, x, *, shape_only):
    """The result's shape, and the strides that matter: those of axes longer than 1."""
    seen = []

    def body(s, x):
        y = operator(x)
        seen.append(
            [(n, step if n > 1 else 0) for n, step in zip(y.shape, y.stride(), strict=True)]
        )

    try:
        Tracer(Net(body), shape_only=shape_only).graph(ModelCall((x,), {}))
    except (ForwardError, NeedsValues):
        return "refused"
    return seen


@settings(max_examples=600)
@given(operators(), images())
def test_rules_agree_with_the_kernels(operator, x):
    assert outcome(operator, x, shape_only=True) == outcome(operator, x, shape_only=False)

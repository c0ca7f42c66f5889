"""A graph becomes the same kernels, whichever framework or exporter wrote it."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerscope
from layerscope import _readers
from layerscope._analysis.cost import cost
from layerscope._analysis.prediction.shapes import find_broadcast_span, simplify_transpose
from layerscope._analysis.prediction.steps import list_steps
from layerscope._analysis.prediction.work import list_work
from layerscope._measure.characterization.network import Network
from layerscope._measure.characterization.networks import build_network, list_networks
from layerscope._measure.characterization.timing import load_network
from layerscope._measure.characterization.to_onnx import build_onnx
from layerscope._request import Source
from tests.onnx.sketch import Sketch


def find_first_uses():
    """Choose a few networks that together have every kind of step."""
    steps = {name: {step.op for step in build_network(name).steps} for name in list_networks()}
    left = set().union(*steps.values())
    while left:
        yield (name := max(steps, key=lambda name: len(steps[name] & left)))
        left -= steps[name]


def work_of(model, block=8):
    return list_work(list_steps(_readers.read(_readers.load(Source(model), run=False))), block)[1:]


def kinds_of(net):
    return [work.kind for work in work_of(build_onnx(net))]


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "groups", "kind", "macs"),
    [
        (16, 20, 1, 1, "pointwise convolution", 16 * 24),
        (12, 8, 3, 1, "3x3 convolution", 9 * 16 * 8),
        (3, 8, 7, 1, "input convolution", 49 * 3 * 8),
        (12, 12, 5, 12, "5x5 depthwise convolution", 25 * 16),
        (10, 10, 3, 10, "unaligned 3x3 depthwise convolution", 9 * 10),
        (16, 16, 3, 2, "grouped convolution", 9 * 8 * 16),
        (16, 16, 3, 4, "unaligned grouped convolution", 9 * 4 * 16),
    ],
)
def test_channels_are_padded_to_whole_blocks(inputs, outputs, kernel, groups, kind, macs):
    net = Network("n", (1, inputs, 10, 10))
    net.conv(net.input, outputs, kernel, groups=groups)
    work = work_of(build_onnx(net))[-1]
    assert (work.kind, work.counts["macs"]) == (kind, 100 * macs)


def test_only_the_sole_user_of_a_result_can_be_fused():
    net = Network("n", (1, 3, 8, 8))
    x = net.apply(net.norm(net.conv(net.input, 8), "batch_norm"), "relu")
    y = net.conv(x, 8)
    net.concat([net.apply(y, "relu"), y])
    assert kinds_of(net) == [
        "input convolution",
        "batch norm after convolution",
        "relu after convolution",
        "pointwise convolution",
        "relu",
        "concat",
    ]


def test_the_layout_changes_around_what_cannot_use_blocks():
    net = Network("n", (1, 3, 8, 8))
    x = net.apply(net.conv(net.input, 8), "silu")
    net.conv(net.softmax(x, 1), 8)
    assert kinds_of(net)[1:] == [
        "silu after convolution",
        "layout change",
        "column softmax",
        "layout change",
        "pointwise convolution",
    ]


def test_functions_that_an_exporter_wrote_in_parts_are_one_kernel():
    g = Sketch()
    centred = g.Sub("x", g.ReduceMean("x", axes=[-1]))
    spread = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), axes=[-1]), 1e-5))
    x = g.Add(g.Mul(g.Div(centred, spread), np.ones(8)), np.ones(8))
    x = g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5)
    x = g.Mul(g.Mul(x, 0.5), g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0))
    x = g.Mul(x, g.Tanh(g.Softplus(x)))
    g.Mul(x, g.Sigmoid(g.Relu(x)))  # a gate, and no SiLU
    kinds = [work.kind for work in work_of(g.model({"x": [2, 4, 8]}, 3))]
    assert kinds == ["layer norm", "gelu", "gelu", "mish", "relu", "sigmoid", "mul"]


@pytest.mark.parametrize("runtime", ["torch", "paddle"])
def test_each_framework_builds_the_same_networks(runtime, tmp_path):
    pytest.importorskip(runtime)

    def heavy_work(runtime, name):
        graph = _readers.read(load_network(name, runtime, tmp_path))
        assert all(map(cost, graph.ops))
        macs = Counter()
        for work in list_work(list_steps(graph), 8):
            kind = "convolution" if "convolution" in work.kind else work.kind  # Paddle has no 1-D
            macs[kind] += work.counts.get("macs", 0)
        return +macs

    for name in find_first_uses():
        assert heavy_work(runtime, name) == heavy_work("onnxruntime", name), name


@given(st.lists(st.integers(1, 3), min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_a_simplified_transposition_moves_the_same_values(shape, random):
    order = random.sample(range(len(shape)), len(shape))
    sizes, moves = simplify_transpose(tuple(shape), tuple(order))
    values = np.arange(np.prod(shape))
    expected = values.reshape(shape).transpose(order).ravel()
    np.testing.assert_array_equal(values.reshape(sizes).transpose(moves).ravel(), expected)


def test_the_span_of_a_broadcast():
    shape = (1, 8, 5, 6)
    operands = [(8, 1, 1), (6,), (1, 1, 5, 6), (), shape]
    assert [find_broadcast_span(shape, each) for each in operands] == [30, 6, 30, 240, 240]


def test_a_gelu_in_parts_is_timed_as_itself_between_convolutions():
    """On x86, ONNX Runtime fuses it and changes its layout, after which it has no name left."""
    net = Network("n", (1, 16, 8, 8))
    net.conv(net.apply(net.conv(net.input, 32), "gelu"), 16)
    report = layerscope.profile(build_onnx(net), runs=1, warmup=0, threads=1)
    operators, kernels = report.models[0].operators, report.runs[0].kernels
    assert [operators[k.operators[0]].op for k in kernels if k.kind == "activation"] == ["Erf"]


def test_the_graph_of_a_paddle_layer_goes_on_through_adaptive_pooling():
    nn = pytest.importorskip("paddle.nn")
    layer = nn.Sequential(nn.Conv2D(3, 8, 1), nn.AdaptiveAvgPool2D(1))
    conv, pool = layerscope.summary(layer, (1, 3, 4, 4)).models[0].operators
    assert pool.inputs == conv.outputs

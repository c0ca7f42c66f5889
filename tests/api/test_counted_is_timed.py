"""An ONNX model is counted on the branches, lengths and operators that were timed."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import layerscope

QUICK = {"threads": 1, "warmup": 1, "runs": 9}


def parse(text, opset=18):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.append(numpy_helper.from_array(np.eye(8, dtype="f"), "w"))
    return model


BRANCHES = """
    y = If(wide) <then_branch = t () => (float[1,8] a) { h = MatMul(x, w)  a = MatMul(h, w) },
                  else_branch = e () => (float[1,8] b) { b = MatMul(x, w) }> }"""
BY_RATE = (
    "g (float[1,8] x, int64 rate) => (float[1,8] y) <int64 n = {16000}> { wide = Equal(rate, n)"
)
BY_LEVEL = """g (float[1,8] x) => (float[1,8] y) <float n = {1e9}> {
    s = Softmax(x)  level = ReduceSum<keepdims = 0>(s)  wide = Greater(level, n)"""
LOOP = """g (float[1,8] x, int64 trips) => (float[1,8] y) <bool yes = {1}> {
    y = Loop(trips, yes, x) <body = b (int64 i, bool go, float[1,8] h) => (bool on, float[1,8] z) {
        on = Identity(go)  z = MatMul(h, w) }> }"""


@pytest.mark.parametrize("start", [BY_RATE, BY_LEVEL])
def test_a_branch_is_counted_as_it_ran(start):
    model = parse(start + BRANCHES)
    assert layerscope.summary(model).totals.macs == 128
    assert layerscope.summary(model, weights=True).totals.macs == 128
    report = layerscope.profile(model, **QUICK)
    assert report.totals.macs == sum(k.macs or 0 for k in report.runs[0].kernels) == 64
    assert "Generated input values chose the branches" in report.models[0].warnings[0]
    assert [k.kind for k in report.runs[0].kernels if k.op == "If"] == ["unknown"]


def test_a_loop_of_unknown_length_passes_no_budget():
    for report in (
        layerscope.summary(parse(LOOP), budget="macs=1G"),
        layerscope.bench([parse(LOOP)], budget="macs=1G", **QUICK),
    ):
        assert [check.passed for check in report.checks] == [False]
    given = layerscope.summary(parse(LOOP), {"x": (1, 8), "trips": np.array(5)}, budget="macs=320")
    assert (given.totals.macs, given.checks[0].passed) == (5 * 64, True)


def test_a_random_length_is_counted_on_the_profiled_run():
    model = parse("""g (float[1,8] x) => (float[n,8] y) <int64[1] width = {8}> {
        draw = RandomUniform<shape = [1], low = 1.0, high = 999.0>()
        length = Cast<to = 7>(draw)  shape = Concat<axis = 0>(length, width)
        rows = Expand(x, shape)  y = MatMul(rows, w) }""")
    report = layerscope.profile(model, **QUICK)
    (kernel,) = (kernel for kernel in report.runs[0].kernels if kernel.kind == "matmul")
    assert report.totals.macs == kernel.macs == kernel.output_shapes[0][0] * 64


@pytest.mark.parametrize(
    ("op", "kind", "function"),
    [
        ("Mish", "activation", "mish"),
        ("HardSwish", "activation", "hardswish"),
        ("MeanVarianceNormalization<axes = [1]>", "normalization", None),
    ],
)
def test_an_expanded_node_keeps_its_meaning(op, kind, function):
    model = parse(f"g (float[64,8] x) => (float[64,8] y) {{ h = {op}(x)  y = MatMul(h, w) }}")
    kernels = layerscope.profile(model, **QUICK).runs[0].kernels
    assert {(k.kind, k.function) for k in kernels if k.kind != "matmul"} == {(kind, function)}


def test_a_file_that_fails_on_its_own_fixed_input_is_to_blame():
    with pytest.raises(layerscope.LayerscopeError, match="that it declares") as caught:
        layerscope.summary(parse("g (float[1,7] x) => (float[1,8] y) { y = MatMul(x, w) }"))
    assert "--input" not in str(caught.value)


def test_denormal_weights_are_pointed_out():
    model = parse("g (float[1,8] x) => (float[1,8] y) { y = MatMul(x, w) }")
    assert not layerscope.summary(model, weights=True).models[0].warnings
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.eye(8, dtype="f") * 1e-41, "w"))
    counted = layerscope.summary(model, weights=True).models[0]
    assert counted.weights[0].values.denormals == 8
    assert "8 denormal values (8 in w)" in counted.warnings[0]

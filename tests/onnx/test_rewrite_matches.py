"""What `profile` says that `optimize` can do."""

import shlex

import pytest

import layerscope
from tests.onnx.sketch import Sketch
from tests.optimizer.graphs import normal, saved


def findings_of(g, shape, tmp_path):
    path = saved(g.model({"x": shape}, len(shape), opset=12), tmp_path / "net.onnx")
    report = layerscope.profile(path, threads=1, warmup=1, runs=3)
    return {finding.rule: finding for finding in report.findings}, report.runs[0].kernels


def test_each_rewrite_comes_with_the_time_of_its_own_kernels(tmp_path):
    g = Sketch()
    x = g.conv("x", 16, 16, 1, 1)
    x = g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0)
    g.conv(g.Add(g.Mul(x, [0.3]), [0.1]), 16, 16, 1, 1)
    found, kernels = findings_of(g, [1, 16, 64, 64], tmp_path)
    assert "int8" not in found
    touched = {"fuse-hardswish": ["Add", "Clip", "Mul", "Div"], "fold-scales": ["Mul", "Add"]}
    for name, ops in touched.items():
        own = [kernels[index] for index in found[name].kernels]
        assert [kernel.op for kernel in own] == ops
        assert 0 < found[name].max_saving_us <= sum(kernel.time_us for kernel in own) + 1e-6
        assert shlex.split(found[name].command)[3:] == [
            *("--threads", "1", "-o", "net.opt.onnx", "--apply", name)
        ]


def test_large_layers_get_int8_and_what_the_runtime_fuses_gets_nothing(tmp_path):
    g = Sketch()
    x = g.MatMul("x", normal(1024, 256))
    g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 1.4142135381698608)), 1.0)), 0.5)
    found, kernels = findings_of(g, [1, 64, 1024], tmp_path)
    assert list(found) == ["int8"]
    (index,) = found["int8"].kernels
    assert kernels[index].macs == pytest.approx(64 * 1024 * 256)

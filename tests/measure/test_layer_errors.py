"""--layers names the layer with the fault, measures its error, and tells the cause."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto

import layerscope
from layerscope import _readers, _runtimes
from layerscope._measure import layer_errors
from layerscope._records import ReportData
from layerscope._request import Source, Target
from tests.optimizer.graphs import batchnorm, model, node, normal, saved, session

X = normal(1, 4, 8, 8, seed=5)
PADS = {"pads": [1] * 4}
WEIGHTS = {f"w{n}": normal(4, 4, 3, 3, seed=n) / 6 for n in (1, 2, 3)}


def net(activation="Relu", second=PADS, fused=False, **weights):
    """Three convolutions. The fused form has no BatchNorm, and gives its names to other tensors."""
    weights = WEIGHTS | batchnorm(4) | weights
    nodes = [
        node("Conv", ["x", "w1"], ["a"], name="first", **PADS),
        node(activation, ["a"], ["b"], name="act"),
        node("Conv", ["b", "w2"], ["c"], name="second", **second),
        node("BatchNormalization", ["c", *"gbmv".upper()], ["d"], name="norm"),
        node("Add", ["d", "b"], ["e"], name="sum"),
        node("Conv", ["e", "w3"], ["y"], name="third", **PADS),
    ]
    g, b, m, v = (weights.pop(name) for name in "gbmv")
    if not fused:
        return model(nodes, weights=weights | dict(zip("GBMV", (g, b, m, v), strict=True)))
    scale = g / np.sqrt(v + 1e-5)
    weights |= {"w2": weights["w2"] * scale.reshape(4, 1, 1, 1), "bias": b - m * scale}
    nodes[2:5] = node("Conv", ["b", "w2", "bias"], ["c"], **second), node("Add", ["c", "b"], ["e"])
    for number, renamed in enumerate(nodes):
        renamed.name = f"n{number}"
    return model(nodes, weights=weights)


@pytest.fixture
def layers(tmp_path, monkeypatch):
    """The layer errors of B against A, without the timing and without child processes."""
    reference = layer_errors.reference_outputs

    def outputs(loaded, folder):
        if loaded.format != "onnx":
            return reference(loaded, folder)
        return {"y": session(loaded.path).run(None, _readers.feeds(loaded))[0]}

    def run(a, b, x=X, dataset=None):
        files = {"a.onnx": a, "b.onnx": b}
        given = (
            saved(m, tmp_path / n) if isinstance(m, onnx.ModelProto) else m
            for n, m in files.items()
        )
        a, b = (_readers.load(Source.of(m, x, {}), run=True) for m in given)
        job = _runtimes.prepare(b, Target(""), tmp_path)
        return layer_errors.add_layer_errors(ReportData("compare"), a, job, dataset, tmp_path)

    monkeypatch.setattr(layer_errors, "reference_outputs", outputs)
    monkeypatch.setattr(
        layer_errors, "_run_plainly", lambda job, folder, _: outputs(job.loaded, folder)
    )
    return run


def errors(report):
    return {row.path: row for row in report.comparison.layer_errors}


def test_a_fused_and_renamed_copy_has_no_finding(layers):
    report = layers(net(), net(fused=True))
    assert list(errors(report)) == ["first", "act", "second", "sum", "third"]
    assert all(max(row.own, row.accumulated) < 1e-5 for row in errors(report).values())
    assert not report.findings and not report.warnings


def test_only_the_faulty_layer_has_an_own_error(layers):
    rows = errors(layers(net(), net(fused=True, w1=1.25 * WEIGHTS["w1"])))
    assert rows["first"].own == rows["first"].accumulated == pytest.approx(0.25, rel=1e-4)
    assert rows["act"].accumulated == pytest.approx(0.25, rel=1e-4)  # ReLU keeps a factor
    assert all(row.own < 1e-5 for path, row in rows.items() if path != "first")


@pytest.mark.parametrize(
    ("fault", "named", "cause"),
    [
        ({"w1": 2 * WEIGHTS["w1"]}, ("first",), "2 times the reference's"),
        ({"w2": WEIGHTS["w2"].transpose(1, 0, 2, 3)}, ("second", "norm"), "other weights"),
        ({"w3": -WEIGHTS["w1"]}, ("third",), "other weights"),
        ({"second": {"pads": [0, 1, 2, 1]}}, ("second", "norm"), "pads of Conv differs"),
        ({"second": {"pads": [2] * 4, "dilations": [2, 2]}}, ("second", "norm"), "dilations"),
        ({"activation": "Sigmoid"}, ("act",), "computes Relu here, and the other model Sigmoid"),
        ({"w2": np.nan * WEIGHTS["w2"]}, ("second",), "first layer that gives NaN"),
    ],
)
def test_a_fault_is_named_with_its_cause(layers, fault, named, cause):
    (finding,) = layers(net(), net(fused=True, **fault)).findings
    assert finding.rule == "diverging-layer" and finding.layers[: len(named)] == named
    assert cause in finding.message and finding.advice


def test_of_two_faults_the_more_harmful_comes_first(layers):
    report = layers(net(), net(fused=True, w1=1.2 * WEIGHTS["w1"], w3=-WEIGHTS["w3"]))
    assert [finding.layers[0] for finding in report.findings] == ["third", "first"]


def chain(*middle, **weights):
    nodes = [node("Abs", ["x"], ["a"], name="abs"), *middle, node("Neg", ["b"], ["y"], name="last")]
    return model(nodes, weights={name: np.asarray(value) for name, value in weights.items()})


@pytest.mark.parametrize(
    ("step", "cause"), [(0.002, "int8 clips"), (0.25, "values coarsely"), (1.0, "values away")]
)
def test_a_bad_int8_range_is_told_apart(layers, step, cause):
    quantised = chain(
        node("Relu", ["a"], ["r"]),
        node("Mul", ["r", "r"], ["s"]),
        node("QuantizeLinear", ["s", "step"], ["q"]),
        node("DequantizeLinear", ["q", "step"], ["b"]),
        step=np.float32(step),
    )
    (finding,) = layers(chain(node("Mul", ["a", "a"], ["b"], name="square")), quantised).findings
    assert finding.layers == ("square", "last") and cause in finding.message
    assert "--keep-float" in finding.advice


def test_a_float16_overflow_is_named_and_later_layers_are_not(layers):
    half = chain(
        node("Cast", ["a"], ["h"], to=TensorProto.FLOAT16),
        node("Mul", ["h", "h"], ["s"]),
        node("Cast", ["s"], ["b"], to=TensorProto.FLOAT),
    )
    report = layers(chain(node("Mul", ["a", "a"], ["b"], name="square")), half, 200 * X)
    (finding,) = report.findings
    assert finding.layers == ("square",) and "float16 overflows" in finding.message
    assert errors(report)["abs"].own < 1e-3 and errors(report)["square"].own is None


def test_a_fault_that_only_the_samples_show(layers):
    class Samples:
        def feeds(self):
            return iter([{"x": X}, {"x": 100 * X}])

    plain = chain(node("Relu", ["a"], ["b"], name="act"))
    clipped = chain(
        node("Clip", ["a", "low", "high"], ["b"]), low=np.float32(0), high=np.float32(6)
    )
    assert not layers(plain, clipped).findings
    assert layers(plain, clipped, dataset=Samples()).findings[0].layers[0] in ("act", "abs")


def test_an_extra_last_layer_is_pointed_out(layers):
    longer = model([node("Relu", ["x"], ["r"]), node("Softmax", ["r"], ["y"], name="extra")])
    report = layers(model([node("Relu", ["x"], ["y"])]), longer)
    assert "ends in Softmax (extra)" in report.warnings[0]


def test_random_outputs_are_not_blamed_on_a_layer(layers):
    noisy = chain(node("RandomUniformLike", ["a"], ["b"]))
    report = layers(noisy, noisy)
    assert not report.findings and "other outputs in each run" in report.warnings[0]


class Net(torch.nn.Module):
    """The same as `net`, with operators in place and one that is no module."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (
            torch.nn.Conv2d(4, 4, 3, padding=1, bias=False) for _ in range(3)
        )
        self.act, self.norm = torch.nn.ReLU(inplace=True), torch.nn.BatchNorm2d(4)
        arrays = (*WEIGHTS.values(), *(batchnorm(4)[name] for name in "gbmv"))
        names = ("weight", "bias", "running_mean", "running_var")
        tensors = [conv.weight for conv in (self.first, self.second, self.third)]
        for tensor, array in zip(
            tensors + [getattr(self.norm, n) for n in names], arrays, strict=True
        ):
            tensor.data = torch.tensor(array)

    def forward(self, x):
        x = self.act(self.first(x))
        y = self.norm(self.second(x))
        y += x
        return self.third(y)


def test_a_module_against_its_export(layers):
    module = Net().train()
    assert not layers(module, net(fused=True)).findings
    wrong = net(fused=True, w2=WEIGHTS["w2"].transpose(1, 0, 2, 3))
    assert [finding.layers for finding in layers(module, wrong).findings] == [("second", "norm")]
    assert module.training and not any(child._forward_hooks for child in module.modules())


def test_two_modules(layers):
    other = Net()
    other.act = torch.nn.GELU()
    assert [finding.layers for finding in layers(Net(), other).findings] == [("act",)]


@pytest.mark.parametrize(("runtime", "name"), [("ncnn", "m.param"), ("openvino", "m.xml")])
def test_a_fault_in_another_runtimes_file(tmp_path, runtime, name):
    wrong = saved(net(w2=WEIGHTS["w2"].transpose(1, 0, 2, 3)), tmp_path / "wrong.onnx")
    report = layerscope.export(wrong, X, runtime=runtime, output=tmp_path / name, layers=True)
    assert len(errors(report)) >= 3 and not report.findings and not report.warnings
    assert errors(report).keys() <= {layer.path for layer in report.layers}  # for the page
    a, b = (
        _readers.load(Source.of(path, X, {}), run=True)
        for path in (saved(net(), tmp_path / "a.onnx"), tmp_path / name)
    )
    job = _runtimes.prepare(b, Target(""), tmp_path)
    report = layer_errors.add_layer_errors(ReportData("compare"), a, job, None, tmp_path)
    assert [finding.layers[0] for finding in report.findings] == ["second"]


def test_a_runtime_that_hides_its_tensors_is_refused_before_any_work(tmp_path):
    with pytest.raises(layerscope.LayerscopeError, match="can't read the tensors"):
        layerscope.export(Net(), X, runtime="executorch", output=tmp_path / "m.pte", layers=True)

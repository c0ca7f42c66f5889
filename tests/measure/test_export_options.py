"""--outputs and --dynamic. The uncut model and the PyTorch module are the oracles."""

import os

import numpy as np
import onnx
import pytest

import layerscope
from layerscope import LayerscopeError
from tests.optimizer.graphs import model, node, normal, op_types, saved, session

X = normal(2, 4, 5, 5)
slow = pytest.mark.skipif(not os.environ.get("LAYERSCOPE_SLOW"), reason="set LAYERSCOPE_SLOW=1")


@pytest.fixture
def detector(tmp_path):
    nodes = [
        node("Conv", ["x", "w"], ["features"], name="/body/conv/Conv"),
        node("Relu", ["features"], ["active"], name="/body/relu/Relu"),
        node("Sigmoid", ["active"], ["scores"], name="/head/Sigmoid"),
        node("Exp", ["active"], ["boxes"], name="/head/Exp"),
    ]
    outputs = {name: ["n", 3, 5, 5] for name in ("scores", "boxes")}
    proto = model(nodes, {"x": ["n", 4, 5, 5]}, outputs, {"w": normal(3, 4, 1, 1)})
    return saved(proto, tmp_path / "net.onnx")


@pytest.mark.parametrize(
    ("outputs", "kept", "ops"),
    [
        ("boxes", ["boxes"], ["Conv", "Relu", "Exp"]),
        ("boxes,features", ["boxes", "features"], ["Conv", "Relu", "Exp"]),
        (["body"], ["active"], ["Conv", "Relu"]),
        ("/body/conv/Conv", ["features"], ["Conv"]),
    ],
)
def test_a_model_ends_at_outputs_tensors_layers_or_nodes(detector, tmp_path, outputs, kept, ops):
    out = tmp_path / "cut.onnx"
    report = layerscope.export(detector, runtime="onnxruntime", output=out, outputs=outputs)
    onnx.checker.check_model(out, full_check=True)
    assert op_types(out) == ops and all(check.passed for check in report.checks)
    cut = session(out)
    assert [(port.name, port.shape) for port in cut.get_outputs()] == [
        (name, ["n", 3, 5, 5]) for name in kept
    ]
    features = np.einsum("nchw,oc->nohw", X, normal(3, 4, 1, 1)[:, :, 0, 0])
    expected = {"features": features, "active": features.clip(0), "boxes": np.exp(features.clip(0))}
    for name, got in zip(kept, cut.run(None, {"x": X}), strict=True):
        np.testing.assert_allclose(got, expected[name], rtol=1e-4, atol=1e-5)


@slow
def test_optimize_starts_from_the_cut_model(detector, tmp_path):
    out = tmp_path / "cut.onnx"
    layerscope.optimize(detector, output=out, outputs="body", only="layerscope", runs=3)
    assert op_types(out) == ["Conv", "Relu"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"outputs": "score"}, "called 'score'.*Similar names: scores"),
        ({"outputs": "boxes", "runtime": "litert"}, "--outputs cuts an ONNX graph"),
        ({"dynamic": True, "runtime": "ncnn"}, "--dynamic is for ONNX files"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_remedy(detector, tmp_path, flags, message):
    with pytest.raises(LayerscopeError, match=message):
        layerscope.export(
            detector, output=tmp_path / "out.param", **{"runtime": "onnxruntime", **flags}
        )
    assert not (tmp_path / "out.param").exists()


def test_an_export_says_which_sizes_are_fixed_and_which_are_free(tmp_path):
    torch = pytest.importorskip("torch")
    net, out = torch.nn.Sequential(torch.nn.Conv2d(4, 3, 3), torch.nn.ReLU()), tmp_path / "net.onnx"
    fixed = layerscope.export(net, (1, 4, 8, 8), runtime="onnxruntime", output=out)
    assert "sizes are fixed" in " ".join(fixed.notes) and "--dynamic" in " ".join(fixed.notes)
    with pytest.raises(LayerscopeError, match="has fixed sizes"):
        layerscope.optimize(out, output=tmp_path / "other.onnx", dynamic=True)

    free = layerscope.export(
        net, (1, 4, 8, 8), runtime="onnxruntime", output=out, dynamic=True, outputs="0"
    )
    assert any("2x4x16x16" in check.subject for check in free.checks)
    assert all(check.passed for check in free.checks)
    (port,) = session(out).get_inputs()
    assert port.shape == ["batch", 4, "height", "width"]
    (got,) = session(out).run(None, {port.name: X})
    np.testing.assert_allclose(got, net[0](torch.from_numpy(X)).detach(), rtol=1e-4, atol=1e-5)


@slow
def test_a_size_that_tracing_builds_in_fails_the_check(tmp_path):
    torch = pytest.importorskip("torch")

    class Mean(torch.nn.Module):
        def forward(self, x):
            x = x if x.max() > 0 else -x  # torch.export can't follow this, so it is traced
            return x.sum((2, 3)) / len(x[0, 0])

    report = layerscope.export(
        Mean(), (1, 4, 8, 8), runtime="onnxruntime", output=tmp_path / "m.onnx", dynamic=True
    )
    assert [check.passed for check in report.checks[:2]] == [True, False]

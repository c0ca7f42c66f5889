import numpy as np
import onnx
import pytest

from layerscope._onnx.precision import convert_precision
from tests.onnx.test_rewrites import program
from tests.optimizer.graphs import (
    conv_bn_mish,
    inputs_for,
    model,
    node,
    normal,
    op_types,
    saved,
    session,
)
from tests.optimizer.test_traps import RANDOM
from tests.optimizer.traps import TRAPS


@pytest.mark.parametrize(
    ("mode", "sign"), [("static", "QuantizeLinear"), ("dynamic", "ConvInteger"), ("fp16", "Cast")]
)
@pytest.mark.parametrize("opset", [9, 17])
def test_lowering_is_silent_and_close(mode, sign, opset, tmp_path, capfd):
    proto, feeds = conv_bn_mish(), {"x": normal(1, 4, 8, 8)}
    proto.opset_import[0].version = opset
    source, result = saved(proto, tmp_path / "a.onnx"), tmp_path / "b.onnx"
    samples = [feeds] * (mode == "static")
    convert_precision(source, result, int8=mode != "fp16", fp16=mode == "fp16", calibration=samples)
    assert capfd.readouterr() == ("", "")
    want, got = (session(path).run(None, feeds)[0] for path in (source, result))
    assert sign in op_types(result) and np.linalg.norm(got - want) < 0.1 * np.linalg.norm(want)


@pytest.mark.parametrize(
    "name", sorted(TRAPS.keys() - {*RANDOM, "cast_round_trip", "add_tiny_epsilon"})
)
def test_float16_is_valid_and_close_on_awkward_graphs(name, tmp_path):
    source, result = saved(proto := TRAPS[name](), tmp_path / "a.onnx"), tmp_path / "b.onnx"
    convert_precision(source, result, int8=False, fp16=True)
    onnx.checker.check_model(result, full_check=True)
    feeds = inputs_for(proto, {"N": 2, "S": 3})
    for want, got in zip(
        *(session(path).run(None, feeds) for path in (source, result)), strict=True
    ):
        assert got.dtype == want.dtype and np.linalg.norm(got - want) <= 2**-8 * np.linalg.norm(
            want
        )


def test_float16_keeps_an_epsilon_above_zero(tmp_path):
    source, result = saved(TRAPS["add_tiny_epsilon"](), tmp_path / "a.onnx"), tmp_path / "b.onnx"
    convert_precision(source, result, int8=False, fp16=True)
    (epsilon,) = map(onnx.numpy_helper.to_array, onnx.load(result).graph.initializer)
    assert epsilon.dtype == np.float16 and epsilon == 2**-24


def test_int8_keeps_scores_that_are_joined_to_coordinates(tmp_path):
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("Sigmoid", ["c"], ["scores"]),
        node("Mul", ["scores", "pixels"], ["boxes"]),
        node("Concat", ["boxes", "scores"], ["y"], axis=1),
    ]
    proto = model(nodes, weights={"w": normal(2, 4, 1, 1), "pixels": np.float32(640)})
    source, result, feeds = (
        saved(proto, tmp_path / "a.onnx"),
        tmp_path / "b.onnx",
        inputs_for(proto),
    )
    convert_precision(source, result, int8=True, fp16=False, calibration=[feeds])
    want, got = (session(path).run(None, feeds)[0][:, 2:] for path in (source, result))
    assert "QuantizeLinear" in op_types(result) and np.abs(got - want).max() < 0.05


def test_in_a_transformer_only_what_meets_a_weight_is_rounded(tmp_path):
    text = "q=MatMul x w; s=MatMul q x; p=Softmax s; v=MatMul p x; y=MatMul v w"
    proto = program(text, weights={"w": normal(8, 8)})
    source, result = saved(proto, tmp_path / "a.onnx"), tmp_path / "b.onnx"
    convert_precision(source, result, int8=True, fp16=False, calibration=[inputs_for(proto)])
    rounded = [n.input[0] for n in onnx.load(result).graph.node if n.op_type == "QuantizeLinear"]
    assert rounded == ["x", "v"]

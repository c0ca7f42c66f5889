import numpy as np
import onnx
import pytest

from layerscope import LayerscopeError
from layerscope._onnx.precision import convert_precision
from layerscope._request.calibration import calibration_feeds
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

ONE = {"x": np.zeros((1, 3, 4), np.float32)}
TWO = {"ids": np.zeros((2, 5), np.int64), "mask": np.zeros((2, 5), np.int64)}


def test_samples_become_batches_of_the_models_type(tmp_path):
    np.save(tmp_path / "s.npy", samples := np.arange(60.0).reshape(5, 3, 4))
    batches = calibration_feeds(tmp_path / "s.npy", ONE)
    assert {batch["x"].dtype.name for batch in batches} == {"float32"}
    np.testing.assert_array_equal([batch["x"] for batch in batches], samples[:, None])


def test_named_inputs_fill_the_last_batch_from_the_first_samples(tmp_path):
    rows = np.repeat(np.arange(3), 5).reshape(3, 5)
    np.savez(tmp_path / "s.npz", mask=-rows, ids=rows)
    batches = calibration_feeds(tmp_path / "s.npz", TWO)
    assert [batch["ids"][:, 0].tolist() for batch in batches] == [[0, 1], [2, 0]]
    assert batches[0]["mask"][1, 0] == -1


def test_a_folder_of_stacks_and_single_samples(tmp_path):
    for name, shape in (("a", (2, 3, 4)), ("b", (3, 4)), ("c", (4, 1, 3, 4))):
        np.save(tmp_path / f"{name}.npy", np.ones(shape))
    assert [batch["x"].shape for batch in calibration_feeds(tmp_path, ONE)] == [(1, 3, 4)] * 7


@pytest.mark.parametrize(
    ("arrays", "feeds", "message"),
    [
        ({"x": np.ones((9, 4, 3))}, ONE, "is 9x4x3, but the model expects Nx3x4"),
        ({"x": np.ones((0, 3, 4))}, ONE, "expects Nx3x4"),
        ({"x": np.full((1, 3, 4), np.nan)}, ONE, "NaN"),
        ({"ids": np.ones((2, 5), int)}, TWO, r"ids \(Nx5\), mask \(Nx5\)"),
        ({"ids": np.ones((2, 5)), "mask": np.ones((2, 5))}, TWO, "expects int64"),
        ({"ids": np.ones((2, 5), int), "mask": np.ones((3, 5), int)}, TWO, "2 of ids, 3 of mask"),
    ],
)
def test_wrong_data_is_refused(arrays, feeds, message, tmp_path):
    np.savez(tmp_path / "s.npz", **arrays)
    with pytest.raises(LayerscopeError, match=message):
        calibration_feeds(tmp_path / "s.npz", feeds)


def test_samples_may_differ_on_a_free_axis_alone(tmp_path):
    for name, shape in (("a", (2, 3, 7)), ("b", (3, 9))):
        np.save(tmp_path / f"{name}.npy", np.ones(shape))
    batches = calibration_feeds(tmp_path, ONE, {"x": [0, 2]})
    assert [batch["x"].shape for batch in batches] == [(1, 3, 7), (1, 3, 7), (1, 3, 9)]
    with pytest.raises(LayerscopeError, match=r"expects Nx\?x4"):
        calibration_feeds(tmp_path, ONE, {"x": [1]})
    with pytest.raises(LayerscopeError, match="one size"):
        calibration_feeds(tmp_path, {"x": np.zeros((2, 3, 4))}, {"x": [2]})


def test_what_holds_no_samples_is_refused(tmp_path):
    with pytest.raises(LayerscopeError, match="holds no"):
        calibration_feeds(tmp_path, ONE)
    (tmp_path / "s.npy").write_text("text")
    with pytest.raises(LayerscopeError, match="not a whole"):
        calibration_feeds(tmp_path, ONE)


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

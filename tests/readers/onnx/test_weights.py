"""What counts as a parameter, a buffer or neither, also after ONNX Runtime's own tools."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from tests.readers.onnx.build import (
    INT64,
    assert_shapes_are_real,
    counted,
    floats,
    ints,
    model,
    ms,
    node,
    read,
)


def constant(name, array):
    return node("Constant", [], [name], value=numpy_helper.from_array(array))


def test_running_statistics_are_buffers_and_settings_are_neither():
    nodes = [
        node("BatchNormalization", ["x", *"gbmv"], ["n"]),
        node("Resize", ["n", "", "scales"], ["r"]),
        node("Add", ["r", "epsilon"], ["e"]),
        node("Clip", ["e", "epsilon"], ["c"]),
        node("Reshape", ["c", "target"], ["y"]),
    ]
    weights = {name: floats(3) for name in "gbmv"} | {"target": ints(1, -1)}
    weights |= {"scales": np.float32([1, 1, 2, 2]), "epsilon": np.float32(1e-5)}
    totals = counted(model(nodes, {"x": [1, 3, 2, 2]}, weights=weights)).totals
    assert (totals.params, totals.buffers, totals.weight_bytes) == (6, 6, 48)


def test_a_tied_weight_counts_once_and_its_transpose_is_no_activation():
    nodes = [
        node("Transpose", ["w"], ["wt"], "transpose"),
        node("Gather", ["w", "x"], ["e"], "embed"),
        node("MatMul", ["e", "wt"], ["y"], "head"),
    ]
    result = counted(model(nodes, {"x": (INT64, [1, 2])}, weights={"w": floats(100, 8)}))
    assert result.totals.params == 800
    assert result.totals.peak_activation_bytes == 2 * 8 * 4 + 2 * 100 * 4
    assert {layer.path: layer.params for layer in result.layers}["embed"] == 800


def test_weights_in_constant_nodes():
    nodes = [
        constant("w", floats(4, 300)),
        constant("b", floats(300)),
        constant("half", np.float32([0.5])),
        node("MatMul", ["x", "w"], ["t"]),
        node("Add", ["t", "b"], ["u"]),
        node("Mul", ["u", "half"], ["y"]),
    ]
    result = counted(model(nodes, {"x": [1, 4]}), weights=True)
    assert (result.totals.params, result.totals.macs) == (1500, 1200)
    assert result.weights[0].values.max == floats(4, 300).max()


@pytest.mark.parametrize(("name", "buffers"), [("_v_71", 0), ("/stft/Constant_output_0", 24)])
def test_a_matrix_in_a_constant_node_is_a_parameter_unless_torch_traced_it(name, buffers):
    nodes = [
        constant(name, floats(4, 6)),
        node("MatMul", ["x", name], ["t"]),
        node("MatMul", ["t", "w"], ["y"]),
    ]
    totals = counted(model(nodes, {"x": [1, 4]}, weights={"w": floats(6, 2)})).totals
    assert (totals.params, totals.buffers) == (36 - buffers, buffers)


def test_a_table_in_a_constant_node_beside_real_weights_is_a_buffer():
    nodes = [
        constant("grid", floats(2, 3)),
        node("MatMul", ["x", "w"], ["t"]),
        node("Add", ["t", "grid"], ["y"]),
    ]
    totals = counted(model(nodes, {"x": [2, 4]}, weights={"w": floats(4, 3)})).totals
    assert (totals.params, totals.buffers) == (12, 6)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, bool])
def test_a_causal_mask_is_no_parameter(dtype):
    nodes = [
        node("Add", ["x", "attn.c_attn.bias"], ["t"]),
        node("Cast", ["attn.bias"], ["m"], to=TensorProto.FLOAT),
        node("Mul", ["t", "m"], ["y"]),
    ]
    weights = {"attn.bias": np.tri(5, dtype=dtype)[None, None], "attn.c_attn.bias": floats(5)}
    assert counted(model(nodes, {"x": [1, 2, 5, 5]}, weights=weights)).totals.params == 5


def test_the_bias_of_a_single_output_is_a_parameter():
    nodes = [node("MatMul", ["x", "w"], ["t"]), node("Add", ["t", "b"], ["y"])]
    net = model(nodes, {"x": [2, 4]}, weights={"w": floats(4, 1), "b": floats(1)})
    assert counted(net).totals.params == 5


def test_a_sparse_weight_has_its_dense_shape_and_its_stored_size():
    net = model([node("MatMul", ["x", "w"], ["y"])], {"x": [1, 10]})
    values = numpy_helper.from_array(np.float32([2, -1]), "w")
    indices = numpy_helper.from_array(ints(3, 7))
    net.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [10, 10]))
    result = counted(net, weights=True)
    assert (result.totals.params, result.totals.macs, result.totals.weight_bytes) == (100, 100, 24)
    assert result.weights[0].values.zeros == pytest.approx(0.98)


def test_int4_weights_take_half_a_byte():
    nodes = [node("DequantizeLinear", ["q", "s"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    net = model(nodes, {"x": [1, 8]}, weights={"s": floats(4)}, opset=21)
    net.graph.initializer.append(helper.make_tensor("q", TensorProto.INT4, [8, 4], [-3, 5] * 16))
    result = counted(net, weights=True)
    assert (result.totals.params, result.weight_bytes_by_dtype) == (32, {"int4": 16})
    assert (result.weights[0].values.min, result.weights[0].values.max) == (-3, 5)
    assert [tensor.role for tensor in read(net).ops[1].inputs] == ["activation", "weight"]


def test_packed_weights_give_the_statistics_of_their_codes():
    product = ms("MatMulNBits", ["x", "w", "s"], ["y"], K=32, N=2, bits=4, block_size=32)
    weights = {"w": np.full((2, 1, 16), 0x91, np.uint8), "s": floats(2)}
    (weight,) = counted(model([product], {"x": [1, 32]}, weights=weights), weights=True).weights
    assert (weight.shape, weight.dtype, weight.bytes) == ((2, 32), "uint4", 32)
    assert (weight.values.min, weight.values.max) == (1, 9)


def test_four_bit_quantising_changes_neither_macs_nor_parameters():
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    nodes = [node("Gather", ["e", "x"], ["t"], "embed"), node("MatMul", ["t", "w"], ["y"], "fc")]
    weights = {"e": floats(10, 48), "w": floats(48, 6)}
    net = model(nodes, {"x": (INT64, [1, 5])}, weights=weights, opset=21)
    quantiser = MatMulNBitsQuantizer(net, block_size=32, op_types_to_quantize=("MatMul", "Gather"))
    quantiser.process()
    result = counted(quantiser.model.model)
    assert (result.totals.macs, result.totals.params) == (5 * 48 * 6, 480 + 288)
    assert list(result.weight_bytes_by_dtype) == ["uint4"]
    assert_shapes_are_real(quantiser.model.model)


MACS = 8 * 36 * 27 + 8 * 36 * 8 + 16 * 32 + 32 * 64
PARAMS = 216 + 8 + 64 + 8 + 512 + 32 + 2048


@pytest.fixture
def plain(tmp_path):
    nodes = [
        node("Conv", ["x", "w1", "b1"], ["c1"], "conv1"),
        node("LeakyRelu", ["c1"], ["r"], "leaky"),
        node("Conv", ["r", "w2", "b2"], ["c2"], "conv2"),
        node("Sigmoid", ["c2"], ["s"], "gate"),
        node("Mul", ["s", "c2"], ["m"], "mul"),
        node("Add", ["m", "r"], ["a"], "add"),
        node("Concat", ["a", "r"], ["j"], "join", axis=1),
        node("AveragePool", ["j"], ["p"], "pool", kernel_shape=[2, 2]),
        node("GlobalAveragePool", ["p"], ["g"], "global"),
        node("Flatten", ["g"], ["f"], "flatten"),
        node("Gemm", ["f", "w3", "b3"], ["h"], "fc1", transB=1),
        node("MatMul", ["h", "w4"], ["o"], "fc2"),
        node("Softmax", ["o"], ["y"], "softmax"),
    ]
    weights = {"w1": floats(8, 3, 3, 3), "b1": floats(8), "w2": floats(8, 8, 1, 1)}
    weights |= {"b2": floats(8) + 1, "w3": floats(32, 16), "b3": floats(32), "w4": floats(32, 64)}
    onnx.save(model(nodes, {"x": [1, 3, 8, 8]}, {"y": [1, 64]}, weights), tmp_path / "plain.onnx")
    return tmp_path / "plain.onnx"


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": floats(1, 3, 8, 8)}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_quantising_changes_neither_macs_nor_parameters(plain, form, per_channel):
    target = plain.with_name("quantised.onnx")
    options = {"per_channel": per_channel, "weight_type": quantization.QuantType.QUInt8}
    if form == "dynamic":
        quantization.quantize_dynamic(plain, target, **options)
    else:
        options |= {"quant_format": quantization.QuantFormat[form]}
        options |= {"activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(plain, target, OneBatch(), **options)
    result = counted(target)
    assert (result.totals.macs, result.totals.params, result.uncounted) == (MACS, PARAMS, ())
    assert result.totals.weight_bytes == (PARAMS - 48) + 48 * 4
    assert_shapes_are_real(target)

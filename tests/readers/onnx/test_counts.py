"""Operators whose cost is known on paper. ONNX Runtime confirms the shapes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

import layerscope
from tests.readers.onnx.build import (
    INT32,
    INT64,
    assert_shapes_are_real,
    counted,
    floats,
    ints,
    model,
    ms,
    node,
    session,
)

SCALE, ZERO = np.float32(0.1), np.uint8(0)
UINT8 = TensorProto.UINT8


def codes(*shape, dtype=np.uint8):
    return np.ones(shape, dtype)


def ml(op, outputs, **attributes):
    return node(op, ["x"], outputs, domain="ai.onnx.ml", **attributes)


def case(name, nodes, inputs, weights, macs, params, **options):
    nodes = nodes if isinstance(nodes, list) else [nodes]
    return pytest.param(model(nodes, inputs, ["y"], weights, **options), macs, params, id=name)


# fmt: off
CASES = [
    case("grouped dilated conv", node("Conv", ["x", "w", "b"], ["y"], group=2, dilations=[2, 2]),
         {"x": [2, 4, 9, 9]}, {"w": floats(6, 2, 3, 3), "b": floats(6)}, 2 * 6 * 25 * 18, 114),
    case("conv3d same", node("Conv", ["x", "w"], ["y"], auto_pad="SAME_UPPER", strides=[2] * 3),
         {"x": [1, 2, 5, 5, 5]}, {"w": floats(3, 2, 3, 3, 3)}, 3 * 27 * 54, 162),
    case("deconv", node("ConvTranspose", ["x", "w"], ["y"], strides=[2, 2]),
         {"x": [1, 4, 8, 8]}, {"w": floats(4, 6, 2, 2)}, 64 * 4 * 6 * 4, 96),
    case("grouped deconv", node("ConvTranspose", ["x", "w"], ["y"], group=2, strides=[3]),
         {"x": [1, 4, 8]}, {"w": floats(4, 3, 5)}, 8 * 4 * 3 * 5, 60),
    case("deformable conv", node("DeformConv", ["x", "w", "o"], ["y"]),
         {"x": [1, 2, 4, 4], "o": [1, 8, 3, 3]}, {"w": floats(5, 2, 2, 2)}, 45 * 8, 40, opset=19),
    case("conv of two inputs", node("Conv", ["x", "k"], ["y"]),
         {"x": [1, 2, 4], "k": [3, 2, 2]}, {}, 9 * 4, 0),
    case("gemm transposed", node("Gemm", ["x", "w", "b"], ["y"], transA=1, transB=1),
         {"x": [5, 3]}, {"w": floats(7, 5), "b": floats(7)}, 3 * 5 * 7, 42),
    case("broadcast matmul", node("MatMul", ["x", "z"], ["y"]),
         {"x": [2, 1, 3, 4], "z": [5, 4, 6]}, {}, 10 * 3 * 4 * 6, 0),
    case("dot", node("MatMul", ["x", "w"], ["y"]), {"x": [9]}, {"w": floats(9)}, 9, 9),
    case("weight on the left", node("MatMul", ["w", "x"], ["y"]),
         {"x": [4]}, {"w": floats(3, 4)}, 12, 12),
    case("einsum", node("Einsum", ["x", "w"], ["y"], equation="ij,jk->ik"),
         {"x": [4, 16]}, {"w": floats(16, 16)}, 1024, 256),
    case("einsum implicit", node("Einsum", ["x", "z"], ["y"], equation="...ij, ...jk"),
         {"x": [2, 3, 4, 5], "z": [2, 3, 5, 6]}, {}, 6 * 4 * 5 * 6, 0),
    case("einsum chain", node("Einsum", ["x", "v", "w"], ["y"], equation="ij,jk,kl->il"),
         {"x": [2, 3]}, {"v": floats(3, 4), "w": floats(4, 5)}, 24 + 40, 32),
    case("einsum without a sum", node("Einsum", ["x", "x"], ["y"], equation="ij,ij->ij"),
         {"x": [2, 3]}, {}, 0, 0),
    case("einsum transpose", node("Einsum", ["x"], ["y"], equation="ij->ji"),
         {"x": [2, 3]}, {}, 0, 0),
    case("lstm", node("LSTM", ["x", "w", "r"], ["y"], hidden_size=16),
         {"x": [10, 1, 8]}, {"w": floats(1, 64, 8), "r": floats(1, 64, 16)}, 10 * 64 * 24, 1536),
    case("two-way gru", node("GRU", ["x", "w", "r", "b", "", "h"], ["y"], hidden_size=4,
                             direction="bidirectional"),
         {"x": [5, 3, 2]},
         {"w": floats(2, 12, 2), "r": floats(2, 12, 4), "b": floats(2, 24), "h": floats(2, 3, 4)},
         15 * 2 * 12 * 6, 192),
    case("attention", node("Attention", ["x", "x", "x"], ["y"]),
         {"x": [1, 2, 8, 16]}, {}, 2 * 2 * 64 * 16, 0, opset=23, ir=11),
    case("attention with shared heads and a past",
         node("Attention", ["q", "k", "k", "", "p", "p"], ["y", "pk", "pv"], q_num_heads=4,
              kv_num_heads=2),
         {"q": [1, 3, 32], "k": [1, 3, 16], "p": [1, 2, 5, 8]}, {}, 4 * 3 * 8 * 16, 0,
         opset=23, ir=11),
    case("dynamically quantised",
         [node("DynamicQuantizeLinear", ["x"], ["q", "s", "z"]),
          node("MatMulInteger", ["q", "w", "z"], ["y"])],
         {"x": [4, 16]}, {"w": codes(16, 16, dtype=np.int8)}, 1024, 256),
    case("conv integer", node("ConvInteger", ["x", "w", "z"], ["y"]),
         {"x": (UINT8, [1, 2, 4, 4])}, {"w": codes(3, 2, 3, 3), "z": ZERO}, 12 * 18, 54),
    case("qlinear matmul", node("QLinearMatMul", ["x", *"szwszsz"], ["y"]),
         {"x": (UINT8, [2, 4])}, {"w": codes(4, 3), "s": SCALE, "z": ZERO}, 24, 12),
    case("4-bit", ms("MatMulNBits", ["x", "w", "s"], ["y"], K=32, N=16, bits=4, block_size=32),
         {"x": [4, 32]}, {"w": codes(16, 1, 16), "s": floats(16)}, 4 * 32 * 16, 512),
    case("4-bit, padded",
         ms("MatMulNBits", ["x", "w", "s"], ["y"], K=40, N=8, bits=4, block_size=32),
         {"x": [2, 3, 40]}, {"w": codes(8, 2, 16), "s": floats(16)}, 6 * 40 * 8, 320),
    case("bnb4", ms("MatMulBnb4", ["x", "w", "s"], ["y"], K=32, N=4, block_size=16, quant_type=1),
         {"x": [3, 32]}, {"w": codes(64), "s": floats(8)}, 3 * 32 * 4, 128),
    case("4-bit embedding", ms("GatherBlockQuantized", ["w", "x", "s"], ["y"], block_size=16),
         {"x": (INT64, [1, 5])}, {"w": codes(10, 16), "s": floats(10, 2)}, 0, 320),
    case("fused matmul", ms("FusedMatMul", ["x", "z"], ["y"], transB=1, transBatchA=1),
         {"x": [3, 2, 4], "z": [2, 5, 4]}, {}, 2 * 3 * 4 * 5, 0),
    case("fused conv", ms("FusedConv", ["x", "w"], ["y"], activation="Relu"),
         {"x": [1, 2, 4, 4]}, {"w": floats(3, 2, 3, 3)}, 12 * 18, 54),
    case("multi-head attention", ms("MultiHeadAttention", ["x", "x", "x"], ["y"], num_heads=2),
         {"x": [1, 8, 32]}, {}, 2 * 64 * 32, 0),
    case("cross attention with a past",
         ms("MultiHeadAttention", ["x", "k", "k", "", "", "", "p", "p"], ["y", "a", "b"],
            num_heads=2),
         {"x": [1, 3, 32], "k": [1, 4, 32], "p": [1, 2, 5, 16]}, {}, 2 * 3 * 9 * 32, 0),
    case("attention with its projection", ms("Attention", ["x", "w", "b"], ["y"], num_heads=2),
         {"x": [2, 5, 8]}, {"w": floats(8, 24), "b": floats(24)}, 10 * 8 * 24 + 2 * 50 * 8, 216),
    case("packed group-query attention",
         ms("GroupQueryAttention", ["x", "", "", "p", "p", "l", "t"], ["y", "a", "b"], num_heads=4,
            kv_num_heads=2),
         {"x": [1, 1, 64], "p": [1, 2, 6, 8]}, {"l": np.int32([6]), "t": np.int32(7)},
         2 * 4 * 7 * 8, 0),
    case("matmul after a biased gelu",
         [ms("BiasGelu", ["x", "b"], ["t"]), node("MatMul", ["t", "w"], ["y"])],
         {"x": [4, 16]}, {"w": floats(16, 16), "b": floats(16)}, 1024, 272),
    case("skip normalisation",
         ms("SkipLayerNormalization", ["x", "x", "g", "b"], ["y", "", "", "s"]),
         {"x": [1, 4, 8]}, {"g": floats(8), "b": floats(8)}, 0, 16),
    case("embedding with normalisation",
         ms("EmbedLayerNormalization", ["x", "", "w", "p", "", "g", "g"], ["y", "m"]),
         {"x": (INT32, [2, 3])}, {"w": floats(9, 4), "p": floats(5, 4), "g": floats(4)}, 0, 60),
    case("experts", ms("MoE", ["x", "r", "u", "", "d"], ["y"], k=2, activation_type="relu"),
         {"x": [6, 8], "r": [6, 4]}, {"u": floats(4, 16, 8), "d": floats(4, 8, 16)},
         6 * 2 * 256, 1024),
    case("4-bit experts", ms("QMoE", ["x", "r", "u", "us", "", "d", "ds"], ["y"], k=2,
                             activation_type="swiglu", swiglu_fusion=1, expert_weight_bits=4),
         {"x": [6, 8], "r": [6, 4]},
         {"u": codes(4, 32, 4), "us": floats(4, 32), "d": codes(4, 8, 8), "ds": floats(4, 8)},
         6 * 2 * 384, 4 * 384),
    case("quantised lstm",
         ms("DynamicQuantizeLSTM", ["x", "w", "r", "", "", "", "", "", *"szsz"], ["y", "h"],
            hidden_size=4),
         {"x": [5, 2, 3]},
         {"w": codes(1, 3, 16), "r": codes(1, 4, 16), "s": np.float32([1]), "z": codes(1)},
         10 * 16 * 7, 112),
    case("linear regressor", ml("LinearRegressor", ["y"], coefficients=[1.0] * 6, targets=2,
                                intercepts=[0.0, 0.0]), {"x": [5, 3]}, {}, 30, 8),
    case("linear classifier", ml("LinearClassifier", ["l", "y"], coefficients=[1.0] * 12,
                                 intercepts=[0.0] * 3, classlabels_ints=[0, 1, 2]),
         {"x": [5, 4]}, {}, 60, 15),
    case("size from floats",
         [node("Shape", ["x"], ["s"]), node("Cast", ["s"], ["f"], to=1),
          node("Mul", ["f", "k"], ["m"]), node("Floor", ["m"], ["g"]),
          node("Cast", ["g"], ["n"], to=7),
          node("Resize", ["x", "", "", "n"], ["r"]), node("MatMul", ["r", "w"], ["y"])],
         {"x": [1, 1, 5, 5]}, {"k": np.float32([1, 1, 1.5, 1.5]), "w": floats(7, 2)}, 98, 14),
    case("negative division",
         [node("Div", ["a", "b"], ["q"]), node("Slice", ["x", "q", "e"], ["t"]),
          node("MatMul", ["t", "w"], ["y"])],
         {"x": [9, 2]}, {"a": ints(-7), "b": ints(2), "e": ints(99), "w": floats(2, 2)}, 12, 4),
    case("layer normalisation before its opset", node("LayerNormalization", ["x", "g"], ["y"]),
         {"x": [2, 3]}, {"g": floats(3)}, 0, 3, opset=11),
    case("stft of a plain signal", node("STFT", ["x", "s", "", "n"], ["y"]),
         {"x": [1, 100]}, {"s": np.int64(5), "n": np.int64(20)}, 0, 0),
]
# fmt: on


@pytest.mark.parametrize(("net", "macs", "params"), CASES)
def test_cost_on_paper(net, macs, params):
    result = counted(net)
    assert (result.totals.macs, result.totals.params, result.uncounted) == (macs, params, ())
    assert_shapes_are_real(net)


def test_flops_add_bias_and_activation():
    nodes = [node("Gemm", ["x", "w", "b"], ["t"]), node("Relu", ["t"], ["y"])]
    net = model(nodes, {"x": [2, 4]}, weights={"w": floats(4, 3), "b": floats(3)})
    assert counted(net).totals.flops == 2 * 24 + 6 + 6


def test_shape_arithmetic_and_reshapes_are_free_and_take_no_memory():
    nodes = [
        node("Shape", ["x"], ["s"], end=1),
        node("Mul", ["s", "two"], ["rows"]),
        node("Concat", ["rows", "rest"], ["target"], axis=0),
        node("Reshape", ["x", "target"], ["t"]),
        node("Relu", ["t"], ["y"]),
    ]
    totals = counted(model(nodes, {"x": [3, 8]}, weights={"two": ints(2), "rest": ints(-1)})).totals
    assert (totals.flops, totals.peak_activation_bytes, totals.params) == (24, 2 * 24 * 4, 0)


@given(
    op=st.sampled_from(["MaxPool", "AveragePool"]),
    size=st.integers(5, 12),
    kernel=st.integers(2, 5),
    stride=st.integers(1, 4),
    pads=st.lists(st.integers(0, 1), min_size=2, max_size=2),
    ceil_mode=st.booleans(),
    opset=st.sampled_from([11, 17, 22]),
)
def test_pools_agree_with_the_runtime(op, size, kernel, stride, pads, ceil_mode, opset):
    settings = {"kernel_shape": [kernel], "strides": [stride], "pads": pads, "ceil_mode": ceil_mode}
    assert_shapes_are_real(
        model([node(op, ["x"], ["y"], **settings)], {"x": [1, 2, size]}, opset=opset)
    )


@given(start=st.integers(-9, 9), end=st.integers(-9, 9), step=st.sampled_from([-3, -1, 1, 2]))
def test_sliced_sizes_agree_with_the_runtime(start, end, step):
    nodes = [
        node("Shape", ["x"], ["s"]),
        node("Slice", ["s", "start", "end", "", "step"], ["part"]),
        node("Concat", ["one", "part"], ["size"], axis=0),
        node("ConstantOfShape", ["size"], ["y"]),
    ]
    weights = {"start": ints(start), "end": ints(end), "step": ints(step), "one": ints(1)}
    assert_shapes_are_real(model(nodes, {"x": [2, 3, 4, 5]}, weights=weights))


def custom(stated=None, batch=4):
    nodes = [node("Warp", ["x"], ["t"], domain="my.ops"), node("MatMul", ["t", "w"], ["y"])]
    return model(nodes, {"x": [batch, 16]}, weights={"w": floats(8, 2)}, stated=stated)


def uncounted(result):
    return {one.op: one.count for one in result.uncounted}


def test_an_unknown_operator_is_named_and_no_shape_is_guessed():
    result = counted(custom())
    assert uncounted(result) == {"my.ops.Warp": 1, "MatMul": 1}
    assert result.outputs[0].shape is None
    assert result.totals.peak_activation_bytes is None


@pytest.mark.parametrize(("batch", "stated"), [(4, 4), ("N", "N")])
def test_stated_shapes_carry_on_past_an_unknown_operator(batch, stated):
    result = counted(custom({"t": [stated, 8]}, batch), "4x16")
    assert (uncounted(result), result.totals.macs) == ({"my.ops.Warp": 1}, 4 * 8 * 2)
    assert "file's own" in result.notes[0]


def test_a_shape_stated_for_another_batch_is_not_used():
    assert counted(custom({"t": [1, 8]}, "N"), "4x16").outputs[0].shape is None


def test_one_stale_shape_discredits_the_others():
    net = custom({"t": [1, 8], "r": [1, 16]})
    net.graph.node.append(node("Relu", ["x"], ["r"]))
    assert counted(net).outputs[0].shape is None


def test_stated_shapes_that_contradict_each_other_are_not_used():
    assert counted(custom({"t": [1, 8], "y": [4, 2]})).outputs[0].shape is None


def test_a_reshape_to_a_constant_recovers_from_an_unknown_operator():
    nodes = [
        node("Warp", ["x"], ["t"], domain="my.ops"),
        node("Reshape", ["t", "s"], ["r"]),
        node("Transpose", ["r"], ["u"]),
        node("MatMul", ["u", "w"], ["y"]),
    ]
    result = counted(model(nodes, {"x": [9]}, weights={"s": ints(8, 4), "w": floats(8, 2)}))
    assert (uncounted(result), result.totals.macs) == ({"my.ops.Warp": 1}, 64)


def test_stale_shapes_lose_to_inference():
    nodes = [node("Relu", ["x"], ["t"]), node("MatMul", ["t", "w"], ["y"])]
    net = model(nodes, {"x": [8, 4]}, {"y": [1, 2]}, {"w": floats(4, 2)}, {"t": [1, 4]})
    result = counted(net)
    assert (result.outputs[0].shape, result.totals.macs) == ((8, 2), 64)


def test_a_rule_counts_a_custom_operator(monkeypatch):
    monkeypatch.setattr("layerscope._analysis.cost._rules", {})
    layerscope.register_cost("my.ops.Warp", lambda inputs, outputs: 1000)
    result = counted(custom({"t": [4, 8]}))
    assert (result.uncounted, result.totals.macs) == ((), 1064)


def test_a_run_beats_a_stale_shape_for_an_operator_without_a_rule():
    nodes = [ms("UnfoldTensor", ["x"], ["t"], size=2), node("MatMul", ["t", "w"], ["y"])]
    net = model(nodes, {"x": [3, 5]}, weights={"w": floats(2, 2)}, stated={"t": [1, 4, 2]})
    assert counted(net).totals.macs == 3 * 4 * 2 * 2


def selecting():
    nodes = [
        node("Greater", ["x", "zero"], ["keep"]),
        node("Compress", ["rows", "keep"], ["t"], axis=0),
        node("MatMul", ["t", "w"], ["y"]),
    ]
    weights = {"zero": np.float32(0), "w": floats(4, 2)}
    return model(nodes, {"x": [6], "rows": [6, 4]}, weights=weights)


def test_shapes_that_depend_on_data_follow_the_data_given():
    result = counted(selecting(), [np.float32([1, -1, 1, 1, -1, -1]), floats(6, 4)])
    assert (result.totals.macs, result.uncounted, result.warnings) == (3 * 8, (), ())


def test_shapes_from_made_up_data_come_with_a_warning():
    result = counted(selecting())
    assert result.uncounted == ()
    assert "generated values" in result.warnings[0]


def test_a_decoder_built_on_group_query_attention():
    past = ["past_key_values.0.key", "past_key_values.0.value"]
    present = ["present.0.key", "present.0.value"]
    nodes = [
        node("Gather", ["table", "input_ids"], ["qkv"]),
        node("Cast", ["attention_mask"], ["mask"], to=INT32),
        node("ReduceSum", ["mask", "one"], ["lengths"], keepdims=0),
        node("Sub", ["lengths", "unit"], ["last"]),
        node("Shape", ["mask"], ["size"], start=1),
        node("Cast", ["size"], ["total"], to=INT32),
        ms(
            "GroupQueryAttention",
            ["qkv", "", "", *past, "last", "total"],
            ["y", *present],
            num_heads=4,
            kv_num_heads=2,
        ),
    ]
    inputs = {"input_ids": (INT64, ["batch", "new"]), "attention_mask": (INT64, ["batch", "all"])}
    inputs |= {name: ["batch", 2, "past", 8] for name in past}
    weights = {"table": floats(9, 64), "one": ints(1), "unit": np.int32(1)}
    net = model(nodes, inputs, ["y", *present], weights)
    result = counted(net, "1x6")
    assert result.totals.macs == 4 * 6 * 6 * 16
    assert (result.decoding.step_macs, result.decoding.kv_cache_bytes) == (4 * 7 * 16, 2 * 96 * 4)
    assert_shapes_are_real(net, "1x6")
    assert_shapes_are_real(net, {"input_ids": (1, 1), past[0]: (1, 2, 6, 8)})


def test_old_files_list_weights_as_inputs_and_broadcast_by_attribute():
    nodes = [
        node("Conv", ["x", "w"], ["c"], kernel_shape=[3, 3]),
        node(
            "BatchNormalization", ["c", *"gbmv"], ["n"], is_test=1, consumed_inputs=[0, 0, 0, 1, 1]
        ),
        node("Add", ["n", "a"], ["s"], broadcast=1, axis=1),
        node("Reshape", ["s"], ["f"], shape=[1, -1]),
        node("Gemm", ["f", "k", "o"], ["y"], broadcast=1),
    ]
    weights = {"w": floats(4, 2, 3, 3), "k": floats(16, 5), "o": floats(5)}
    weights |= {name: floats(4) for name in "gbmva"}
    inputs = {"x": [1, 2, 4, 4]} | {name: list(one.shape) for name, one in weights.items()}
    result = counted(model(nodes, inputs, weights=weights, opset=3, ir=3))
    assert [port.name for port in result.inputs] == ["x"]
    assert (result.totals.macs, result.uncounted) == (16 * 18 + 80, ())
    assert (result.totals.params, result.totals.buffers) == (72 + 85 + 12, 8)


def test_unsorted_nodes_are_put_in_order():
    nodes = [node("MatMul", ["t", "w"], ["y"], "second"), node("Relu", ["x"], ["t"], "first")]
    net = model(nodes, {"x": [2, 4]}, weights={"w": floats(4, 3)})
    assert [op.name for op in counted(net).operators] == ["first", "second"]
    assert session(net.SerializeToString()).run(None, {"x": floats(2, 4)})[0].shape == (2, 3)

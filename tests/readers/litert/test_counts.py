"""Expected values come from each operator's formula."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

import layerscope
from layerscope._runtimes.litert.kernels import _restore_paths
from tests.models import products
from tests.readers.litert.build import Sketch, convolutions, filled, loop
from tests.readers.onnx.build import read

MACS = 4 * 4 * 6 * 27 + 2 * 2 * 12 * 9
QUICK = {"runs": 3, "warmup": 1, "threads": 1}


def count(path, *inputs, **options):
    return layerscope.summary(path, *inputs, **options).models[0]


def test_float16_weights_and_fused_activations_count_as_in_the_source(tmp_path):
    model = count(convolutions(tmp_path), weights=True)
    assert [(op.op, op.settings) for op in model.operators] == [
        ("CONV_2D", "k3x3 s2"),
        ("DEPTHWISE_CONV_2D", "k3x3 g6"),
    ]
    biases, relu6 = 96 + 48, 2 * 96
    assert (model.totals.macs, model.totals.flops) == (MACS, 2 * MACS + biases + relu6)
    assert model.weight_bytes_by_dtype == {"float16": 2 * 162, "float32": 4 * 126}
    assert model.totals.peak_activation_bytes == 4 * (192 + 96)
    assert (model.weights[0].path, model.weights[0].values.max) == ("stem", 161)


def test_profile_times_each_operator_in_the_precision_of_the_computation(tmp_path):
    (run,) = layerscope.profile(convolutions(tmp_path), **QUICK).runs
    assert run.precision == "float32"
    assert [(k.layers, k.macs) for k in run.kernels] == [(("stem",), 2592), (("y",), 432)]
    assert all(kernel.time_us > 0 for kernel in run.kernels) and "timed alone" in run.notes[0]


def test_another_size_gets_its_shapes_from_litert_or_is_uncounted(tmp_path, monkeypatch):
    path = convolutions(tmp_path)
    assert count(path, "2x12x12x3").totals.macs == 2 * (6 * 6 * 6 * 27 + 4 * 4 * 12 * 9)
    monkeypatch.setattr("layerscope._readers.deployed.find_spec", lambda name: None)
    model = count(path, "2x12x12x3")
    assert len(model.uncounted) == 2 and "[litert]" in model.warnings[0]


def test_a_free_size_that_the_file_saves_as_1_is_not_believed(tmp_path, monkeypatch):
    monkeypatch.setattr("layerscope._readers.deployed.find_spec", lambda name: None)
    for rows, macs in ((1, 16), (3, None)):
        net = Sketch()
        net.tensor("x", [1, rows, 4], shapeSignature=[-1, rows, 4])
        net.constant("target", np.array([-1, 4], "int32"))
        net.op("RESHAPE", "x target", net.tensor("flat", [1, 4], shapeSignature=[-1, 4]))
        net.dense("flat", "y")
        net.tensors["y"].shapeSignature = [-1, 4]
        assert count(net.graph("x", "y").save(tmp_path)).operators[-1].macs == macs


def test_quantised_and_sparse_weights_have_all_their_parameters(tmp_path):
    net, scale = Sketch(), filled(schema.QuantizationParametersT, scale=[0.5], zeroPoint=[0])
    net.tensor("x", [1, 4])
    net.constant("nibbles", np.array([0xF1] * 8, "uint8"), [4, 4], dtype="int4", quantization=scale)
    net.constant("bias", np.ones(4, "int32"), quantization=scale)
    net.op("FULLY_CONNECTED", "x nibbles bias", net.tensor("a", [1, 4]))
    rows = filled(schema.DimensionMetadataT, format=1, arraySegmentsType=3, arrayIndicesType=3)
    rows.arraySegments = filled(schema.Uint8VectorT, values=[0, 1, 2, 2, 2])
    rows.arrayIndices = filled(schema.Uint8VectorT, values=[0, 3])
    sparsity = filled(schema.SparsityParametersT, dimMetadata=[rows])
    net.constant("sparse", np.ones(2, "float32"), [4, 4], sparsity=sparsity)
    net.op("DENSIFY", "sparse", net.tensor("dense", [4, 4]))
    net.op("FULLY_CONNECTED", "a dense -", net.tensor("y", [1, 4]))
    model = count(net.graph("x", "y").save(tmp_path), weights=True)
    assert (model.totals.macs, model.totals.params) == (32, 36)
    found = [(w.bytes, w.values.min, w.values.zeros) for w in model.weights]
    assert found == [(8, -1, 0), (16, 1, 0), (8 + 5 + 2, 0, 14 / 16)]


def test_a_loop_counts_its_trips_or_makes_the_total_a_lower_bound(tmp_path):
    report = layerscope.profile(loop(tmp_path), **QUICK)
    assert (report.models[0].totals.macs, report.models[0].uncounted) == (5 * 16, ())
    assert [(kernel.op, kernel.macs) for kernel in report.runs[0].kernels] == [("WHILE", 80)]
    model = count(loop(tmp_path, counted=False))
    assert (model.totals.macs, model.uncounted[0].op) == (16, "WHILE")


def test_the_costlier_branch_and_a_composite_are_followed(tmp_path):
    net = Sketch()
    net.tensor("x", [1, 4]), net.tensor("flag", [], "bool")
    branches = {"thenSubgraphIndex": 1, "elseSubgraphIndex": 2}
    net.op("IF", "flag x", net.tensor("a", [1, 4]), "IfOptions", **branches)
    inner = {"options": "StableHLOCompositeOptions", "decompositionSubgraphIndex": 1}
    net.op("STABLEHLO_COMPOSITE", "a", net.tensor("y", [1, 4]), **inner)
    net.graph("x flag", "y")
    for chain in ("xy", "xty"):
        net.tensor("x", [1, 4])
        for index in range(len(chain) - 1):
            net.dense(*chain[index : index + 2])
        net.graph("x", "y")
    totals = count(net.save(tmp_path)).totals
    assert (totals.macs, totals.params) == (3 * 16, 3 * 16)
    net.model.subgraphs[0].operators[0].builtinOptions.thenSubgraphIndex = 0
    with pytest.raises(layerscope.LayerscopeError, match="calls itself"):
        count(net.save(tmp_path))


def test_custom_operators(tmp_path):
    net = Sketch()
    (
        net.tensor("x", [1, 4, 4, 3]),
        net.tensor("pooled", [1, 2, 2, 3]),
        net.tensor("at", [1, 2, 2, 3]),
    )
    net.op("MaxPoolingWithArgmax2D", "x", "pooled at", custom=struct.pack("<5i", 1, 2, 2, 2, 2))
    net.constant("w", np.ones((5, 2, 2, 3), "float32")), net.constant("b", np.ones(5, "float32"))
    net.tensor("up", [1, 4, 4, 5])
    net.op("Convolution2DTransposeBias", "pooled w b", "up", custom=struct.pack("<3i", 1, 2, 2))
    net.op("Mystery", "up", net.tensor("scores", [1, 16, 5]))
    results = " ".join(net.tensor(name, []) for name in ("boxes", "classes", "best", "found"))
    limits = flexbuffers.Dumps({"max_detections": 10, "max_classes_per_detection": 1})
    net.op("TFLite_Detection_PostProcess", "up scores", results, custom=bytes(limits))
    model = count(net.graph("x", results).save(tmp_path))
    assert [op.macs for op in model.operators] == [0, 12 * 4 * 5, None, 0]
    assert [port.shape for port in model.outputs] == [(1, 10, 4), (1, 10), (1, 10), (1,)]


def test_a_fused_convolution_keeps_its_pytorch_module(tmp_path):
    net, block = Sketch(), "net.Net/torch.nn.modules.container.Sequential_head/torch.nn.modules"
    name = f"{block}.activation.ReLU_1;;{block}.linear.Linear_0;1"
    net.tensor("x", [1, 4])
    net.dense("x", name)
    layers = count(net.graph("x", name).save(tmp_path)).layers[1:]
    assert [(row.path, row.type) for row in layers] == [
        ("head", "Sequential"),
        ("head.0", "Linear"),
    ]


@pytest.mark.skipif("LAYERSCOPE_MODELS" not in os.environ, reason="needs the trained models")
@pytest.mark.parametrize(("name", "macs"), [("hand", 145_605_824), ("face", 30_760_960)])
def test_mediapipes_models(name, macs):
    model = count(Path(os.environ["LAYERSCOPE_MODELS"], f"{name}.tflite"))
    assert (model.totals.macs, model.uncounted) == (macs, ())


def test_a_log_is_matched_by_the_whole_names_of_fused_operators(tmp_path):
    net, names = Sketch(), ["x", "a/Relu;a/MatMul", "b/Relu;a/MatMul;b/MatMul"]
    net.tensor("x", [1, 4])
    net.dense(*names[:2]), net.dense(*names[1:])
    lines = ["Operator-wise Profiling Info for Regular Benchmark Runs:", "=== Run Order ==="]
    lines.append("\t[node type]\t[first]\t[avg ms]\t[%]\t[cdf%]\t[mem KB]\t[times called]\t[Name]")
    row = "\tFULLY_CONNECTED\t1.0\t1.0\t50.0%\t{}.0%\t0.0\t1\t[{}]:{}"
    lines += [row.format(50 * n, names[n], n - 1) for n in (1, 2)]
    (tmp_path / "log").write_text("\n".join(lines) + "\n")
    report = layerscope.explain(tmp_path / "log", model=net.graph("x", names[2]).save(tmp_path))
    assert [kernel.layers for kernel in report.runs[0].kernels] == [("a/Relu",), ("b/Relu",)]


def test_a_conversion_keeps_the_modules_of_its_source(tmp_path):
    """The names are as litert-torch writes them. It renames the last operator as an output."""
    names = ["x", "layerscope._convert.capture.Flat/net.Net_model/nn.Linear_first;", "output_0"]
    net = Sketch()
    net.tensor("x", [1, 4])
    net.dense(*names[:2]), net.dense(*names[1:])
    ran = read(net.graph("x", names[2]).save(tmp_path))
    source = read(products(tmp_path / "m.onnx", width=4))
    assert [op.path for op in _restore_paths(ran, source).ops] == ["first", "second"]

"""Providers that can run here: OpenVINO's in ONNX Runtime, XNNPACK in LiteRT, and Mesa's Vulkan."""

import os
from pathlib import Path

import ncnn
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import layerscope
from layerscope._api.build_runner import build_runner
from layerscope._request.target import parse_providers
from tests.devices.parts import calls, need, parsed, stand_in

QUICK = {"runs": 3, "warmup": 0, "threads": 1}
OPENVINO = "openvino:device_type=CPU"


@pytest.fixture(scope="module")
def python():
    path = os.environ.get("LAYERSCOPE_PROVIDER_PYTHON")
    need(path, "LAYERSCOPE_PROVIDER_PYTHON names no Python with onnxruntime-openvino")
    return path


@pytest.fixture
def split(tmp_path):
    """OpenVINO has no determinant."""
    return parsed(
        "g (float[1,4,4,4] x) => (float[1,4] y) "
        "{ c = Conv(x, a) r = Relu(c) d = Det(r) m = MatMul(d, b) y = Relu(m) }",
        tmp_path / "split.onnx",
        [("a", np.ones((4, 4, 1, 1), "f")), ("b", np.ones((4, 4), "f"))],
    )


def test_commas_separate_providers_and_also_options():
    text = "cpu, qnn:a=1,b=x:y,openvino:c=2,nnapi"
    assert parse_providers([text]) == ["cpu", "qnn:a=1,b=x:y", "openvino:c=2", "nnapi"]


def test_a_layer_that_the_provider_lacks_is_named(split, python):
    report = layerscope.profile(split, provider=OPENVINO, python=python, **QUICK)
    (run,), (finding,) = report.runs, [f for f in report.findings if f.rule == "cpu-fallback"]
    assert (run.placement.parts, finding.layers) == (2, ("det2",))
    assert [(kernel.layers, kernel.macs) for kernel in run.kernels if kernel.macs] == [
        (("conv0", "relu1"), 4 * 4 * 16),
        (("matmul3", "relu4"), 4 * 4),
    ]


def test_a_provider_that_takes_nothing_or_is_missing_gives_no_time(python, tmp_path):
    model = parsed("g (float[1,4,4] x) => (float[1] y) { y = Det(x) }", tmp_path / "det.onnx")
    providers = ["cpu", OPENVINO, "openvino:device_type=NPU", "qnn"]
    cpu, *failed = layerscope.bench(model, provider=providers, python=python, **QUICK).runs
    assert cpu.total_us and not any(run.total_us for run in failed)
    for run, cause in zip(failed, ["took no layer", "could not start", "has no QNN"], strict=True):
        assert cause in run.error


def test_the_c_runner_uses_a_provider(split, python, tmp_path):
    need(headers := os.environ.get("ONNXRUNTIME_HEADERS"), "ONNXRUNTIME_HEADERS is not set")
    (libraries,) = Path(python).parents[1].glob("lib/*/site-packages/onnxruntime/capi")
    runner = build_runner([headers, libraries], output=tmp_path / "runner").runner
    for library in libraries.glob("lib*.so*"):
        (runner.parent / library.name).symlink_to(library)
    report = layerscope.bench(split, provider=[OPENVINO, "nnapi"], runner=runner, **QUICK)
    assert [fallback.layer for fallback in report.runs[0].placement.fallbacks] == ["det2"]
    assert "built without that provider" in report.runs[1].error


def test_vulkan_runs_and_gives_the_same_outputs(tmp_path):
    need(ncnn.get_gpu_count(), "there is no Vulkan driver")
    model = parsed(
        "g (float[1,4,4,4] x) => (float[1,4,4,4] y) "
        "{ c = Conv<kernel_shape=[1,1]>(x, a) y = Softmax<axis=1>(c) }",
        tmp_path / "m.onnx",
        [("a", np.random.default_rng(0).random((4, 4, 1, 1), "f"))],
    )
    report = layerscope.bench(model, runtime="ncnn", provider="vulkan,vulkan:device=9", **QUICK)
    assert (report.runs[0].placement.parts, report.runs[0].placement.fallbacks) == (1, ())
    assert report.runs[0].environment["gpu"] and report.checks[0].passed
    assert "can't use device 9" in report.runs[1].error


def tflite_chain(path, codes):
    """A chain of element-wise operators on 8 floats."""
    import flatbuffers

    def record(kind, **fields):
        vars(made := kind()).update(fields)
        return made

    tensors = [record(schema.TensorT, shape=[1, 8], name=f"t{n}") for n in range(len(codes) + 1)]
    operators = [
        record(schema.OperatorT, opcodeIndex=n, inputs=[n], outputs=[n + 1])
        for n in range(len(codes))
    ]
    graph = record(
        schema.SubGraphT, tensors=tensors, operators=operators, inputs=[0], outputs=[len(codes)]
    )
    known = [record(schema.OperatorCodeT, builtinCode=c, deprecatedBuiltinCode=c) for c in codes]
    buffers = [schema.BufferT()]
    model = record(
        schema.ModelT, version=3, operatorCodes=known, subgraphs=[graph], buffers=buffers
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


@pytest.fixture
def tflite(tmp_path):
    codes = schema.BuiltinOperator
    return tflite_chain(tmp_path / "m.tflite", [codes.RELU, codes.ZEROS_LIKE, codes.RELU])


def test_xnnpack_says_where_it_splits_a_model(tflite):
    report = layerscope.bench(tflite, provider="xnnpack,cpu,gpu", **QUICK)
    xnnpack, cpu, gpu = report.runs
    assert (xnnpack.placement.parts, report.findings[0].layers) == (2, ("t2",))
    assert cpu.total_us and "benchmark_model" in gpu.error


def test_a_delegate_that_a_program_did_not_use_gives_no_time(tflite, tmp_path):
    runner = stand_in(tmp_path, "benchmark_model")
    (run,) = layerscope.bench(tflite, provider="gpu:gpu_backend=cl", runner=runner, **QUICK).runs
    assert {"--use_gpu=true", "--gpu_backend=cl"} <= set(calls(tmp_path)[-1]["words"])
    assert "took no layer" in run.error and not run.total_us


def test_each_provider_goes_to_the_runtimes_that_have_it(split):
    report = layerscope.bench(split, runtime="onnxruntime,openvino", provider="npu,qnn", **QUICK)
    assert [(run.runtime, run.provider) for run in report.runs] == [
        ("onnxruntime", "qnn"),
        ("openvino", "npu"),
    ]
    assert "finds no NPU" in report.runs[1].error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"provider": "vulkan"}, "Use one of: cpu, xnnpack"),
        ({"provider": "qnn:htp"}, "Write it like"),
        ({"provider": "tensorrt", "device": "cuda"}, "Leave out --device"),
    ],
)
def test_a_bad_provider_is_bad_input(split, flags, message):
    with pytest.raises(layerscope.LayerscopeError, match=message) as caught:
        layerscope.bench(split, **flags)
    assert caught.value.exit_status == 2

"""A runtime's own file, made without layerscope."""

import os

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import layerscope
from layerscope import _readers, _runtimes
from layerscope._request import Source, Target, parse_inputs
from layerscope._sessions.opening import open_session
from tests.runtimes import models

QUICK = {"runs": 3, "warmup": 1, "threads": 1}
WEIGHT = np.arange(12, dtype="float32").reshape(3, 4)
X = np.array([[1, -2, 3, 0.5], [0, 1, 0, 2]], "float32")


def filled(kind, **fields):
    made = kind()
    vars(made).update(fields)
    return made


def tflite(folder):
    tensors = [
        filled(schema.TensorT, name=name, shape=shape, buffer=int(name == "w"))
        for name, shape in {"x": [1, 4], "w": [3, 4], "y": [1, 3]}.items()
    ]
    product = filled(
        schema.OperatorT,
        inputs=[0, 1, -1],
        outputs=[2],
        builtinOptionsType=schema.BuiltinOptions.FullyConnectedOptions,
        builtinOptions=schema.FullyConnectedOptionsT(),
    )
    code = schema.BuiltinOperator.FULLY_CONNECTED
    model = filled(
        schema.ModelT,
        version=3,
        operatorCodes=[filled(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=code)],
        subgraphs=[
            filled(schema.SubGraphT, tensors=tensors, inputs=[0], outputs=[2], operators=[product])
        ],
        buffers=[schema.BufferT(), filled(schema.BufferT, data=WEIGHT.ravel().view("uint8"))],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    (folder / "m.tflite").write_bytes(builder.Output())
    return folder / "m.tflite"


def ncnn(folder, shape="0=4"):
    lines = ["7767517", "2 2", f"Input x 0 1 x {shape}", "InnerProduct fc 1 1 x y 0=3 1=0 2=12"]
    (folder / "m.param").write_text("\n".join(lines) + "\n")
    (folder / "m.bin").write_bytes(bytes(4) + WEIGHT.tobytes())  # a tag of 0 means float32
    return folder / "m.param"


def openvino(folder):
    import openvino as ov
    from openvino import opset13

    x = opset13.parameter([-1, 4], np.float32, name="x")
    model = ov.Model([opset13.matmul(x, opset13.constant(WEIGHT), False, True)], [x])
    ov.save_model(model, folder / "m.xml", compress_to_fp16=False)
    return folder / "m.xml"


makers = pytest.mark.parametrize("make", [tflite, ncnn, openvino])


@makers
def test_it_runs_on_its_own_runtime_with_the_inputs_that_it_declares(make, tmp_path):
    report = layerscope.bench(make(tmp_path), batch=[1, 4], **QUICK)
    runtime = make.__name__.replace("tflite", "litert")
    found = [(run.runtime, run.batch, run.threads, run.error) for run in report.runs]
    assert found == [(runtime, 1, 1, None), (runtime, 4, 1, None)]
    assert all(run.latency_us.median > 0 and run.precision for run in report.runs)


@makers
def test_it_computes_on_the_users_values(make, tmp_path):
    loaded = _readers.load(Source(make(tmp_path), parse_inputs({"x": X})), run=True)
    job = _runtimes.prepare(loaded, Target(_runtimes.own_runtime(loaded)), tmp_path)
    with open_session(job) as session:
        (name,) = job.feeds
        for feeds, values in ((None, X), ({name: 3 * X}, 3 * X), (None, X)):
            (output,) = session.infer(feeds).values()
            np.testing.assert_allclose(output, values @ WEIGHT.T, rtol=1e-2)


@makers
@pytest.mark.parametrize(
    ("given", "message"),
    [("z=1x4", "no input named z"), ("1x2x2", "does not fit"), (["1x4", "1x4"], "2 inputs")],
)
def test_inputs_that_do_not_fit_are_refused(make, given, message, tmp_path):
    with pytest.raises(layerscope.LayerscopeError, match=message):
        layerscope.bench(make(tmp_path), given)


@makers
def test_a_truncated_file_is_refused(make, tmp_path):
    path = make(tmp_path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 5])
    with pytest.raises(layerscope.LayerscopeError, match="truncated or damaged"):
        layerscope.bench(path)


@makers
def test_it_cannot_be_quantised(make, tmp_path):
    with pytest.raises(layerscope.LayerscopeError, match="--int8 can't be used"):
        layerscope.bench(make(tmp_path), int8=True)


@makers
def test_profile_joins_its_kernels_to_its_layers(make, tmp_path):
    report = layerscope.profile(make(tmp_path), **QUICK)
    (kernel,) = [kernel for kernel in report.runs[0].kernels if not kernel.inserted]
    (operator,) = report.models[0].operators
    assert (kernel.kind, kernel.macs, kernel.layers) == ("matmul", 12, (operator.path,))


def test_an_ncnn_file_without_shapes_or_weights(tmp_path):
    path = ncnn(tmp_path, shape="")
    (tmp_path / "m.bin").unlink()
    with pytest.raises(layerscope.LayerscopeError, match="--input x="):
        layerscope.bench(path)
    (run,) = layerscope.bench(path, "1x4", **QUICK).runs
    assert run.latency_us.median > 0 and any("no m.bin" in warning for warning in run.warnings)


def test_litert_says_how_to_get_its_converter():
    with pytest.raises(layerscope.LayerscopeError, match=r"needs litert-torch.*--python"):
        layerscope.bench(models.Small(), models.SHAPE, runtime="litert")


@pytest.mark.skipif(
    "LAYERSCOPE_LITERT_PYTHON" not in os.environ,
    reason="LAYERSCOPE_LITERT_PYTHON names an interpreter that has litert-torch",
)
def test_litert_torch_converts_in_another_interpreter():
    python, call = os.environ["LAYERSCOPE_LITERT_PYTHON"], models.nested_call()
    report = layerscope.bench(models.Nested(), runtime="litert", python=python, **call, **QUICK)
    assert report.runs[0].error is None and report.checks[0].max_abs_error < 1e-5


def test_an_openvino_files_state_is_put_back_after_each_run(tmp_path):
    import openvino as ov
    from openvino import opset6

    x = opset6.parameter([2, 4], np.float32, name="x")
    total = opset6.add(opset6.read_value(opset6.constant(0 * X), "total"), x)
    model = ov.Model([opset6.result(total)], [opset6.assign(total, "total")], [x], "adder")
    ov.save_model(model, tmp_path / "m.xml", compress_to_fp16=False)
    loaded = _readers.load(Source(tmp_path / "m.xml"), run=True)
    with open_session(_runtimes.prepare(loaded, Target("openvino"), tmp_path)) as session:
        session.warm_up(2)
        for _ in range(2):
            assert np.array_equal(*session.infer({"x": X}).values(), X)

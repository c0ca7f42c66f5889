import json
import os
import sys

import numpy as np
import onnxruntime
import pytest
import torch

import layerscope
from layerscope._base.errors import RunError
from layerscope._convert import conversion
from tests.runtimes import models
from tests.runtimes.models import SHAPE, Small

X = torch.linspace(-1, 1, 768).reshape(SHAPE)


def on_onnxruntime(path):
    return onnxruntime.InferenceSession(path).run(None, {"x": X.numpy()})[0]


def on_executorch(path):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    return program.load_method("forward").execute([X])[0]


def on_ncnn(path):
    import ncnn

    with ncnn.Net() as net:
        net.load_param(str(path))
        net.load_model(str(path.with_suffix(".bin")))
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(X[0].numpy()).clone())
            return np.array(extractor.extract("out0")[1])


def on_openvino(path):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    return openvino.Core().compile_model(path, "CPU", settings)(X.numpy())[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("runtime", "names", "run"),
    [
        ("onnxruntime", ["m.onnx"], on_onnxruntime),
        ("torch", ["m.pt"], lambda path: torch.jit.load(path)(X)),
        ("torch", ["m.pt2"], lambda path: torch.export.load(path).module()(X)),
        ("pytorch-mobile", ["m.ptl"], lambda path: torch.jit.load(path)(X)),
        ("executorch", ["m.pte"], on_executorch),
        ("ncnn", ["m.bin", "m.param"], on_ncnn),
        ("openvino", ["m.bin", "m.xml"], on_openvino),
    ],
)
def test_the_file_gives_the_models_outputs_without_layerscope(runtime, names, run, tmp_path):
    model, path = Small(), tmp_path / names[-1]
    report = layerscope.export(model, SHAPE, runtime=runtime, output=path)
    assert report.output == str(path) and sorted(os.listdir(tmp_path)) == names
    assert report.checks[0].max_abs_error < 1e-5 and not report.warnings
    with torch.no_grad():
        np.testing.assert_allclose(np.ravel(run(path)), model.eval()(X).ravel(), atol=1e-3)


def test_an_fp16_program_is_half_the_size_and_declares_its_inputs(tmp_path):
    path = tmp_path / "m.pte"
    report = layerscope.export(
        torch.nn.Linear(256, 256), (2, 256), runtime="executorch", output=path, fp16=True
    )
    assert report.checks[0].passed and path.stat().st_size == pytest.approx(256 * 256 * 2, rel=0.05)
    (run,) = layerscope.bench(path, runs=3, warmup=1).runs
    assert (run.runtime, run.batch, run.error) == ("executorch", 2, None)


def test_an_int8_file_is_checked_on_a_calibration_sample(onnx_file, tmp_path):
    np.save(tmp_path / "samples.npy", np.random.default_rng(0).uniform(0, 0.1, (4, 3, 16, 16)))
    flags = {"int8": True, "calibration": tmp_path / "samples.npy", "output": tmp_path / "m.xml"}
    report = layerscope.export(onnx_file, runtime="openvino", **flags)
    assert report.checks[0].passed and not report.warnings
    assert (tmp_path / "m.bin").stat().st_size < 16 * 27 * 4


@pytest.mark.filterwarnings("ignore")
def test_a_script_keeps_its_branches(tmp_path):
    layerscope.export(models.Branching(), (1, 4), runtime="torch", output=tmp_path / "m.pt")
    script = torch.jit.load(tmp_path / "m.pt")
    assert (script(torch.ones(1)).item(), script(-torch.ones(1)).item()) == (2, -2)


def test_a_wrong_file_fails_its_check(tmp_path):
    path = tmp_path / "m.param"
    report = layerscope.export(models.Deceiving(), (1, 4), runtime="ncnn", output=path)
    assert not report.checks[0].passed and "does not give the model's" in report.warnings[0]


def test_a_failed_export_leaves_the_old_file(tmp_path):
    (tmp_path / "m.param").write_text("old")
    with pytest.raises(RunError):
        layerscope.export(models.Zeta(), (1, 4), runtime="ncnn", output=tmp_path / "m.param")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_no_input_is_overwritten(onnx_file, tmp_path):
    (tmp_path / "link.onnx").symlink_to(onnx_file)
    with pytest.raises(layerscope.LayerscopeError, match="would be overwritten"):
        layerscope.export(
            onnx_file, runtime="onnxruntime", fp16=True, output=tmp_path / "link.onnx"
        )
    torch.save(Small().state_dict(), tmp_path / "m.bin")
    with pytest.raises(layerscope.LayerscopeError, match=r"m\.bin is an input"):
        layerscope.export(
            Small(),
            SHAPE,
            checkpoint=tmp_path / "m.bin",
            runtime="ncnn",
            output=tmp_path / "m.param",
        )


@pytest.mark.parametrize(
    ("runtime", "name", "message"),
    [
        ("ncnn", "m.bin", r"m\.param"),
        ("onnxruntime", "m.onnx", "nothing to convert"),
        ("executorch", "m.pte", "can't run"),
        ("ncnn", "missing/m.param", "create the folder"),
        ("tvm", "m.so", "not a runtime"),
    ],
)
def test_bad_requests_are_refused(onnx_file, tmp_path, runtime, name, message):
    with pytest.raises(layerscope.LayerscopeError, match=message):
        layerscope.export(onnx_file, runtime=runtime, output=tmp_path / name)


def test_the_command_warns_of_random_weights(cli, tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef make(): return torch.nn.Linear(4, 2)\n")
    arguments = ("net.py:make", "-i", "1x4", "--runtime", "ncnn", "-o", "my net;.param")
    done = cli("export", *arguments, "--format", "json", cwd=tmp_path)
    assert done.returncode == 0 and "weights are random" in done.stderr
    report = json.loads(done.stdout)
    assert report["output"] == "my net;.param" and report["checks"][0]["passed"]


def test_a_converter_that_crashes_or_hangs_is_an_error(tmp_path):
    crash = "import os; print('at Mystery', flush=True); os.kill(os.getpid(), 9)"
    with pytest.raises(RunError, match="crashed with SIGKILL, perhaps because memory ran out: at"):
        conversion.run_tool("it", [sys.executable, "-c", crash], tmp_path)
    with pytest.raises(RunError, match="timed out"):
        conversion.run_tool(
            "it", [sys.executable, "-c", "import time; time.sleep(60)"], tmp_path, 0.2
        )

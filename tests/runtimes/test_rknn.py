import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import layerscope
from layerscope._runtimes.rknn.opset import within_limits
from tests.runtimes import models

RK3566 = {"runtime": "rknn", "chip": "RK3566"}
REAL = os.environ.get("LAYERSCOPE_RKNN_PYTHON")
real = pytest.mark.skipif(
    not REAL, reason="LAYERSCOPE_RKNN_PYTHON names rknn-toolkit2's interpreter"
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    package = tmp_path_factory.mktemp("site") / "rknn"
    package.mkdir()
    (package / "__init__.py").touch()
    shutil.copy(Path(__file__).with_name("toolkit_stand_in.py"), package / "api.py")
    return package.parent


@pytest.fixture
def calls(site, tmp_path, monkeypatch):
    """Puts the stand-in in place of the toolkit, and gives what it has been asked."""
    log = tmp_path / "calls"
    log.touch()
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("STAND_IN_LOG", str(log))
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


def test_without_a_board_there_are_estimates_and_no_time(calls, onnx_file, monkeypatch):
    monkeypatch.chdir(onnx_file.parent)
    report = layerscope.bench(onnx_file, **RK3566)
    (run,) = report.runs
    assert run.total_us is None and run.error is None and report.checks[0].passed
    found = [(one.op, one.unit, one.cycles, one.time_us) for one in run.kernels[1:3]]
    assert found == [("Conv", "NPU", 2304, None), ("Erf", "CPU", 0, None)]
    assert run.warnings == ("On the rk3566 these operators fall to the CPU: Erf.",)
    assert "estimates" in str(report) and not any(call.get("target") for call in calls())
    assert sorted(os.listdir()) == ["calls", "net.onnx"]


def test_a_board_gives_the_whole_time_with_profiling_off(calls, onnx_file):
    report = layerscope.profile(onnx_file, device="adb:board7", **RK3566)
    (run,) = report.runs
    assert (run.reported_total_us, run.kernel_sum_us) == (800, 1010) and report.checks[0].passed
    assert [(one.layers, one.time_us) for one in run.kernels[1:3]] == [
        (("stem",), 120),
        (("act",), 870),
    ]
    assert {"target": "rk3566", "device_id": "board7"} in calls()


def test_a_board_that_is_not_there_fails_the_row(calls, onnx_file):
    (run,) = layerscope.bench(onnx_file, device="adb:other", **RK3566).runs
    assert "init_runtime failed" in run.error and "adb devices" in run.error


def test_an_rv1106_is_known_but_needs_int8_and_times_no_layers(calls, onnx_file):
    for chip, message in (("rv1106", "Add --int8"), ("rk9999", "does not know the rk9999")):
        with pytest.raises(layerscope.LayerscopeError, match=message):
            layerscope.bench(onnx_file, **RK3566 | {"chip": chip})
    flags = RK3566 | {"chip": "rv1106", "int8": True, "device": "adb:board7"}
    (timed,) = layerscope.profile(onnx_file, **flags).runs
    assert (timed.error, timed.reported_total_us, timed.kernel_sum_us) == (None, 800, None)


def test_int8_gets_the_users_samples(calls, onnx_file, tmp_path):
    np.save(tmp_path / "samples.npy", np.stack([np.full((3, 16, 16), 0.25 * n) for n in (1, 2)]))
    flags = {"int8": True, "calibration": tmp_path / "samples.npy", **RK3566}
    report = layerscope.export(onnx_file, output=tmp_path / "m.rknn", **flags)
    assert {"samples": [0.25, 0.5]} in calls() and (tmp_path / "m.rknn").exists()
    assert "simulator" in report.notes[-1] and "Erf" in report.warnings[0]


@pytest.mark.parametrize(("op", "form"), [("Erf", None), ("Gelu", None), ("Gelu", "tanh")])
def test_a_newer_opset_is_lowered(op, form, tmp_path):
    model = onnx.load(models.conv_then(tmp_path / "net.onnx", op, opset=22))
    if form:
        model.graph.node[1].attribute.append(onnx.helper.make_attribute("approximate", form))
    feeds = {"x": np.random.default_rng(0).normal(size=models.SHAPE).astype("float32")}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    lowered = within_limits(model)
    assert lowered.opset_import[0].version == 19
    actual = onnxruntime.InferenceSession(lowered.SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "--chip rk3588"),
        ({"chip": "rk1808"}, "layerscope explain"),
        ({"chip": "rk3588"}, "has no rknn-toolkit2"),
        ({"chip": "rk3588", "python": "no/such/python"}, "not a program"),
        ({"chip": "rk3588", "cores": "0"}, "over adb"),
    ],
)
def test_bad_requests_are_refused(onnx_file, flags, message):
    with pytest.raises(layerscope.LayerscopeError, match=message):
        layerscope.bench(onnx_file, runtime="rknn", **flags)


@real
@pytest.mark.parametrize("int8", [True, False])
def test_the_real_toolkit_puts_erf_on_the_cpu(onnx_file, int8):
    report = layerscope.profile(onnx_file, python=REAL, int8=int8, **RK3566)
    (run,) = report.runs
    working = [one for one in run.kernels if not one.inserted]
    assert [(one.op, one.unit, one.layers) for one in working] == [
        ("Conv", "NPU", ("stem",)),
        ("Erf", "CPU", ("act",)),
    ]
    assert working[0].cycles > 0 and run.total_us is None and report.checks[0].passed


@real
def test_the_real_toolkit_keeps_a_lowered_gelu_on_the_npu(tmp_path):
    path = models.conv_then(tmp_path / "net.onnx", "Gelu", opset=22)
    report = layerscope.bench(path, python=REAL, runtime="rknn", chip="rk3588")
    assert {one.unit for one in report.runs[0].kernels if not one.inserted} == {"NPU"}
    assert report.checks[0].passed


@real
def test_the_real_toolkit_writes_a_file_from_pytorch(tmp_path):
    path = tmp_path / "m.rknn"
    report = layerscope.export(models.Small(), models.SHAPE, output=path, python=REAL, **RK3566)
    assert report.checks[0].passed and path.read_bytes().startswith(b"RKNN")

"""The base install's main commands on Windows. `make test-windows` runs them under Wine."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="run make test-windows")

LOG = Path(__file__).parents[1] / "logs/samples/rknn1_device.log"
MACS = 8 * 3 * 3 * 3 * 14 * 14


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """Work in a folder with a Chinese name and a space, which holds a.onnx and b.onnx."""
    import numpy as np
    import onnx.parser

    (folder := tmp_path / "模型 files").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("LAYERSCOPE_CACHE", str(tmp_path / "cache"))
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[1,3,16,16] x) => (float[1,8,14,14] y) { c = Conv(x, w) y = Relu(c) }""")
    weight = np.random.default_rng(0).normal(size=(8, 3, 3, 3)).astype("f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    for name in ("a.onnx", "b.onnx"):
        onnx.save(model, name)


def run(*words, status=0):
    command = [sys.executable, "-m", "layerscope", *map(str, words)]
    done = subprocess.run(command, input="", capture_output=True, encoding="utf-8", timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def report(*words):
    return json.loads(run(*words, "--format", "json").stdout)


def test_demo_and_doctor():
    assert "µs" in run("demo").stdout
    assert "onnxruntime" in run("doctor").stdout


def test_summary_saves_every_format():
    saves = [word for kind in ("json", "csv", "md", "html") for word in ("--save", f"报告.{kind}")]
    assert report("summary", "a.onnx", *saves)["models"][0]["totals"]["macs"] == MACS
    assert "Conv" in run("show", "报告.json").stdout


def test_a_pattern_names_files_and_cores_are_pinned():
    runs = report("bench", "*.onnx", "--runs", 5, "--cores", 0)["runs"]
    assert [(one["model"], one["threads"]) for one in runs] == [("a.onnx", 1), ("b.onnx", 1)]
    assert "1 cores" in runs[0]["environment"]["processor"]


def test_profile_optimize_export_and_compare():
    assert report("profile", "a.onnx", "--runs", 5)["runs"][0]["kernels"]
    run("optimize", "a.onnx", "-o", "fast.onnx", "--runs", 5)
    run("export", "a.onnx", "--runtime", "onnxruntime", "--fp16", "-o", "half.onnx")
    assert report("compare", "a.onnx", "fast.onnx", "--runs", 5)["checks"][0]["passed"]


def test_a_sweep_is_stored():
    assert len(report("sweep", "*.onnx", "--store", "results")["models"]) == 2


def test_redirected_output_is_utf8_without_colours_and_warnings_reach_both_pipes():
    Path("日志.log").write_text(LOG.read_text().partition("Total")[0])
    done = run("explain", "日志.log")
    assert "日志.log" in done.stdout and "µs" in done.stdout and "\x1b" not in done.stdout
    assert "partial" in done.stdout and "partial" in done.stderr


def test_csv_has_no_blank_lines():
    assert all(run("summary", "a.onnx", "--format", "csv").stdout.strip().split("\n"))


def test_a_local_runner_is_refused_with_the_reason():
    Path("onnxruntime_perf_test.exe").write_bytes(b"MZ")
    done = run("bench", "a.onnx", "--runner", "onnxruntime_perf_test.exe", status=3)
    assert "needs the shell sh" in " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize("waiter", ["child", "client"])
def test_ctrl_c_ends_a_wait(waiter):
    """Without the interrupt, each wait ends in an error after a minute."""
    from layerscope._base.child import Child
    from layerscope._devices.device import run_client

    child = Child(60)
    if waiter == "child":
        child.call(os.getpid)
    threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        if waiter == "child":
            child.call(time.sleep, 600)
        run_client([sys.executable, "-c", "import time; time.sleep(600)"], 60)
    assert time.monotonic() - start < 50

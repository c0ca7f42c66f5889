import json
import os
import subprocess
import sys

import numpy as np
import onnxruntime
import psutil
import pytest
import torch
from torch import nn

import layerscope
from layerscope._analysis.outputs.comparison import outputs_check
from tests.models import endless, products, with_unknown_operator

CRASHING = """
import os, signal, torch

class Net(torch.nn.Module):
    def forward(self, x):
        os.kill(os.getpid(), signal.SIGSEGV)
"""
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def test_every_combination_is_a_row(tmp_path):
    path = products(tmp_path / "m.onnx", batch="N")
    report = layerscope.bench(path, threads=[1, 2], batch="1,8", runs=7)
    assert [(run.batch, run.threads) for run in report.runs] == [(1, 1), (1, 2), (8, 1), (8, 2)]
    for run in report.runs:
        assert report.model_of(run).totals.macs == run.batch * 2 * 64 * 64
        assert run.latency_us.median == sorted(run.samples_us)[3]
        assert run.file_bytes == path.stat().st_size
        assert run.environment["onnxruntime"] == onnxruntime.__version__
        assert run.precision == "float32"
        assert min(run.load_us, run.first_run_us) > 0


def test_memory_is_each_subject_s_own(tmp_path):
    small, large = products(tmp_path / "s.onnx"), products(tmp_path / "l.onnx", width=3000)
    peaks = [run.peak_memory_bytes for run in layerscope.bench([large, small], runs=2).runs]
    assert peaks[0] - peaks[1] > 0.8 * 2 * 4 * 3000**2
    assert peaks[1] < psutil.Process().memory_info().rss  # this process holds torch


def test_torch_s_weights_count_once_in_its_memory():
    def peak(width):
        sizes = {"in_features": 8192, "out_features": width}
        (run,) = layerscope.bench("torch.nn:Linear", (1, 8192), arg=sizes, runs=2).runs
        return run.peak_memory_bytes

    assert peak(8192) - peak(1) == pytest.approx(4 * 8192**2, rel=0.15)


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="waits are not told here")
def test_a_steady_load_on_the_same_core_is_reported(tmp_path):
    core = min(os.sched_getaffinity(0))
    path = products(tmp_path / "m.onnx", width=1024, batch=2048)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            os.sched_setaffinity(rival.pid, [core])
            (run,) = layerscope.bench(path, cores=str(core), threads=1, warmup=1, runs=5).runs
        finally:
            rival.kill()
    assert any("wait for a core" in warning for warning in run.warnings)


def test_a_crash_a_hang_and_a_refusal_cost_a_row_each(cli, tmp_path):
    (tmp_path / "crashing.py").write_text(CRASHING)
    models = [
        with_unknown_operator(tmp_path / "odd.onnx"),
        f"{tmp_path}/crashing.py:Net",
        endless(tmp_path / "endless.onnx"),
        products(tmp_path / "good.onnx"),
    ]
    done = cli("bench", *models, "-i", "1x64", "--runs", 3, "--timeout", 20, "--format", "json")
    assert done.returncode == 3
    odd, crashed, hung, good = json.loads(done.stdout)["runs"]
    assert "Mystery" in odd["error"]
    assert "SIGSEGV" in crashed["error"]
    assert "Timed out" in hung["error"]
    assert hung["latency_us"]["median"] is None
    assert good["error"] is None
    assert len(good["samples_us"]) == 3


def test_code_that_dies_while_it_is_built_costs_a_row(tmp_path):
    (tmp_path / "dying.py").write_text("import os; os._exit(7)")
    models = [f"{tmp_path}/dying.py:Net", products(tmp_path / "good.onnx")]
    dead, good = layerscope.bench(models, runs=2).runs
    assert "exit status 7" in dead.error
    assert len(good.samples_us) == 2


def test_no_process_outlives_a_time_out(tmp_path):
    before = set(psutil.Process().children(recursive=True))
    (run,) = layerscope.bench(endless(tmp_path / "m.onnx"), timeout=2).runs
    assert "--timeout" in run.error
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_module_in_memory_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).train()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    threads, random = torch.get_num_threads(), torch.get_rng_state()
    report = layerscope.bench(model, (4, 8), runtime="torch,onnxruntime", threads=3, runs=3)
    assert [run.error for run in report.runs] == [None, None]
    assert report.runs[0].peak_memory_bytes is None  # the process is not the model's alone
    assert [check.passed for check in report.checks] == [True]
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), random)


def test_files_of_one_name_are_told_apart(tmp_path):
    (tmp_path / "new").mkdir()
    paths = [products(tmp_path / "m.onnx"), products(tmp_path / "new" / "m.onnx")]
    assert [run.model for run in layerscope.bench(paths, runs=1).runs] == list(map(str, paths))


def test_a_wrong_conversion_has_a_warning_beside_its_time():
    class Sly(nn.Module):
        def forward(self, x):
            return x + 1 if torch.onnx.is_in_onnx_export() else x - 1

    report = layerscope.bench(Sly(), (1, 4), runtime="onnxruntime", runs=2)
    (check,) = report.checks
    assert not check.passed
    assert check.max_abs_error == pytest.approx(2)
    assert any("conversion is wrong" in warning for warning in report.runs[0].warnings)


def test_a_shape_that_the_model_rejects_is_bad_input():
    with pytest.raises(layerscope.LayerscopeError) as raised:
        layerscope.bench(nn.Linear(8, 8), (1, 9))
    assert raised.value.exit_status == 2


@pytest.mark.parametrize(
    ("actual", "passed"),
    [
        ([np.array([3, 4, np.nan])], True),
        ([np.array([[3, 4.001, np.nan]])], True),
        ([np.array([3, 4.1, np.nan])], False),
        ([np.array([3, np.nan, np.nan])], False),
        ([np.array([3, 4])], False),
        ([], False),
    ],
)
def test_outputs_agree_or_not(actual, passed):
    expected = {"y": np.array([3, 4, np.nan])}
    assert outputs_check("m", expected, dict(zip("y", actual, strict=False))).passed is passed


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_never_falls_back_to_the_cpu(tmp_path):
    for model in (products(tmp_path / "m.onnx"), nn.Linear(64, 64)):
        (run,) = layerscope.bench(model, (1, 64), device="cuda").runs
        assert "CUDA" in run.error
        assert run.latency_us.median is None


@needs_gpu
@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_gpu_time_includes_the_work(runtime):
    if runtime != "torch" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    model = nn.Sequential(nn.Linear(4096, 4096))
    report = layerscope.profile(model, (8192, 4096), runtime=runtime, device="cuda", runs=5)
    (run,) = report.runs
    assert run.latency_us.median > report.totals.flops / 5e15 * 1e6  # no GPU does 5 PFLOP/s here
    assert run.gpu_memory_bytes > report.totals.weight_bytes
    assert any(kernel.layers == ("0",) and kernel.unit == "GPU" for kernel in run.kernels)
    assert model[0].weight.device.type == "cpu"

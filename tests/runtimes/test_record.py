"""A runtime is one record and one adapter."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import layerscope
from layerscope import _readers, _runtimes
from layerscope._analysis.matching.by_hints import assign_kernels_to_ops
from layerscope._api.doctor import doctor
from layerscope._records import Kernel
from layerscope._request import Source, Target
from layerscope._sessions.job import Runtime
from layerscope._sessions.opening import open_session, trace_job
from tests.devices.parts import parsed
from tests.runtimes.models import Nested, nested_call


def prepare(job, folder):
    return replace(job, files=(job.loaded.path,), feeds=_readers.feeds(job.loaded), converted=True)


def time_kernels(job, graph, runs, timeout):
    with trace_job(job, runs, timeout) as trace:
        kernels = [
            Kernel(row["node"], "Relu", "activation", row["time_us"]) for row in trace.events
        ]
    return assign_kernels_to_ops(kernels, graph, [[kernel.name] for kernel in kernels])


MADE_UP = Runtime(
    name="made-up",
    prepare=prepare,
    adapter="tests.runtimes.made_up_adapter",
    native_formats=(),
    converts=("onnx",),
    package="numpy",
    distributions=("numpy",),
    kernels=time_kernels,
)


def test_bench_profile_and_doctor_use_a_new_runtime(tmp_path, monkeypatch):
    monkeypatch.setitem(_runtimes.RUNTIMES, "made-up", MADE_UP)
    model = parsed("g (float[1,8] x) => (float[1,8] y) { y = Relu(x) }", tmp_path / "m.onnx")
    report = layerscope.bench(model, runtime="made-up", runs=4, warmup=0)
    assert (len(report.runs[0].samples_us), report.runs[0].environment["made-up"]) == (4, "1.0")
    assert [check.passed for check in report.checks] == [True]
    (kernel,) = layerscope.profile(model, runtime="made-up", runs=4, warmup=0).runs[0].kernels
    assert (kernel.time_us, kernel.operators) == (4, (0,))
    assert ("made-up", True, f"numpy {np.__version__}", None) in doctor()["runtimes"]


def test_the_records_import_no_framework():
    code = "import sys, layerscope._runtimes; print({'numpy', 'onnx', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("runtime", ["torch", "pytorch-mobile"])
def test_a_module_infers_on_other_values(runtime, tmp_path):
    model, call = Nested().eval(), nested_call()
    loaded = _readers.load(Source(model, **call), run=True)
    feeds = {name: array + 1 for name, array in _readers.feeds(loaded).items()}
    first, second, extra = map(torch.from_numpy, feeds.values())
    expected = model([first, second], extra=extra, scale=3.0)
    with open_session(_runtimes.prepare(loaded, Target(runtime), tmp_path)) as session:
        outputs = session.infer(feeds)
    for actual, wanted in zip(outputs.values(), [expected["map"], *expected["rest"]], strict=True):
        np.testing.assert_allclose(actual, wanted.detach(), atol=1e-6)
    assert runtime != "torch" or list(outputs) == ["map", "rest[0]", "rest[1]"]

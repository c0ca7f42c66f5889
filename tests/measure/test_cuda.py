"""The parts of the CUDA paths that can be run with another device in the GPU's place."""

import subprocess
import sys

import numpy as np
import onnxruntime
import torch
from onnx import helper
from torch import nn
from torch.nn.utils import prune

from layerscope import _readers
from layerscope._readers.pytorch.state import preserved_globals
from layerscope._request import Source
from layerscope._runtimes.torch.kernels import time_operators
from layerscope._worker.adapters.onnxruntime import bound_run
from layerscope._worker.adapters.torch import place_on_device
from tests.models import save_model

ELSEWHERE = torch.device("meta")


def test_a_pruned_module_is_copied_to_the_device():
    layer = prune.identity(nn.Linear(4, 4), "weight")
    copy, _, _ = place_on_device((layer, (), {}), ELSEWHERE)
    assert (copy.weight_orig.device, layer.weight_orig.device.type) == (ELSEWHERE, "cpu")


def test_a_tensor_given_twice_stays_one_on_the_device():
    x = torch.ones(1, 4)
    _, (query, key), named = place_on_device((nn.Identity(), (x, x), {"value": x}), ELSEWHERE)
    assert query is key is named["value"]
    assert query.device == ELSEWHERE


def test_a_batch_norm_under_another_name_keeps_its_time():
    """On a GPU it is cudnn_batch_norm, and in the graph that was counted it is not."""

    class Renamed(nn.BatchNorm2d):
        def forward(self, x):
            stored = (self.weight, self.bias, self.running_mean, self.running_var)
            return torch.ops.aten._native_batch_norm_legit_no_training(x, *stored, 0.1, 1e-5)[0]

    counted, timed = (nn.Sequential(nn.Conv2d(3, 4, 1), n(4)) for n in (nn.BatchNorm2d, Renamed))
    x = torch.ones(1, 3, 8, 8)
    graph = _readers.read(_readers.load(Source(counted, args=(x,)), run=True))
    with preserved_globals():
        kernels = time_operators((timed, (x,), {}), x.device, graph, 1)
    assert [(one.op, one.layers) for one in kernels] == [
        ("aten.convolution", ("0",)),
        ("aten._native_batch_norm_legit_no_training", ("1",)),
    ]


def test_a_bound_output_may_change_its_size(tmp_path):
    nodes = [
        helper.make_node("RandomUniformLike", ["x"], ["drawn"], seed=1.0),
        helper.make_node("Greater", ["drawn", "x"], ["kept"]),
        helper.make_node("Compress", ["drawn", "kept"], ["y"]),
    ]
    path = save_model(tmp_path / "m.onnx", nodes, {"x": [1000]}, {"y": ["n"]})
    session, sizes = onnxruntime.InferenceSession(path), set()
    binding = session.io_binding()
    session.io_binding = lambda: binding
    run = bound_run(session, {"x": np.full(1000, 0.5, np.float32)}, "cpu", 0)
    for _ in range(5):
        run()
        sizes.add(binding.copy_outputs_to_cpu()[0].size)
    assert len(sizes) > 1


def test_tf32_is_told_after_a_program_used_the_newer_flags():
    code = (
        "import torch; from layerscope._worker.adapters.torch import convolves_in_tf32 as tf32;"
        "assert tf32(); torch.backends.cudnn.conv.fp32_precision = 'ieee'; assert not tf32()"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

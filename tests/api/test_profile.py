import numpy as np
import pytest
import torch
import torchvision
from torch import nn

import layerscope
from layerscope._onnx.demo_network import demo_network

MODELS = {
    "resnet18": torchvision.models.resnet18,
    "mobilenet_v3": torchvision.models.mobilenet_v3_small,
    "vit": lambda: torchvision.models.VisionTransformer(64, 16, 2, 4, 64, 128),
}
PRODUCTS = ("convolution", "matmul", "attention")


def charged_macs(run):
    macs = {}
    for kernel in run.kernels:
        if kernel.kind in PRODUCTS:
            macs[kernel.layers[0]] = macs.get(kernel.layers[0], 0) + kernel.macs
    return macs


def macs_by_hooks(model, x):
    """What each module multiplies, from the shapes that torch's own hooks see."""
    macs = {}

    def note(path, module, output):
        if isinstance(module, nn.Conv2d | nn.Linear):
            macs[path] = output.numel() * module.weight[0].numel()
        elif isinstance(module, nn.MultiheadAttention):
            _, tokens, width = output[0].shape
            macs[path] = 4 * tokens * width * width + 2 * tokens * tokens * width

    hooks = [
        module.register_forward_hook(lambda m, _, out, path=path: note(path, m, out))
        for path, module in model.named_modules()
    ]
    model.eval()(x)
    for hook in hooks:
        hook.remove()
    return macs


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
@pytest.mark.parametrize("name", MODELS)
def test_every_product_is_charged_to_its_own_module(name, runtime):
    model, x = MODELS[name](), torch.randn(1, 3, 64, 64)
    report = layerscope.profile(model, x, runtime=runtime, runs=3, threads=1)
    (run,) = report.runs
    assert charged_macs(run) == macs_by_hooks(model, x)
    placed = sum(kernel.time_us for kernel in run.kernels if kernel.layers)
    inserted = sum(kernel.time_us for kernel in run.kernels if kernel.inserted)
    assert placed + inserted == pytest.approx(run.kernel_sum_us)
    assert report.to_dataframe().time_us[0] == pytest.approx(placed)


def test_a_folded_batchnorm_is_shown_as_fused():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
    report = layerscope.profile(model, (1, 16, 8, 8), runtime="onnxruntime", runs=3)
    assert [k.layers for k in report.runs[0].kernels if not k.inserted] == [("0", "1", "2")]
    frame = report.to_dataframe().set_index("path")
    assert frame.fused_into["1"] == "0"
    assert np.isnan(frame.time_us["1"])


def test_a_batchnorm_that_cannot_be_folded_is_no_convolution():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3))
    (run,) = layerscope.profile(model, (1, 16, 8, 8), runtime="onnxruntime", runs=3).runs
    kinds = {kernel.layers[0]: kernel.kind for kernel in run.kernels if kernel.layers}
    assert kinds == {"0": "convolution", "2": "normalization", "3": "convolution"}


def test_an_operator_that_the_exporter_made_is_on_a_layer():
    class Gate(nn.Module):
        def forward(self, x):
            a, b, c = x.split(8, dim=2)
            return a * b + c

    model = nn.Sequential(nn.Linear(8, 24), Gate())
    (run,) = layerscope.profile(model, (1, 4, 8), runtime="onnxruntime", runs=2).runs
    assert [kernel.layers for kernel in run.kernels if kernel.op == "Split"] == [("1",)]


def test_a_compiled_module_keeps_its_paths_through_an_export():
    model = torch.compile(nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2)), backend="eager")
    options = {"runtime": "onnxruntime", "device": torch.device("cpu"), "runs": 2}
    assert charged_macs(layerscope.profile(model, (1, 8), **options).runs[0]) == {"0": 32, "1": 8}


def test_quantised_convolutions_keep_their_modules(tmp_path):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))
    np.save(tmp_path / "c.npy", np.random.default_rng(0).random((8, 8, 10, 10), np.float32))
    options = {"runtime": "onnxruntime", "int8": True, "calibration": tmp_path / "c.npy"}
    report = layerscope.profile(model, (1, 8, 10, 10), runs=2, **options)
    assert charged_macs(report.runs[0]) == {"0": 64 * 9 * 8 * 8, "3": 64 * 8 * 4}
    assert report.runs[0].precision == "int8"
    assert [check.passed for check in report.checks] == [True]


def test_the_slow_layer_is_the_one_with_the_work():
    model = nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 4))
    (run,) = layerscope.profile(model, (256, 4), runs=5, threads=1).runs
    assert max(run.kernels, key=lambda kernel: kernel.time_us).layers == ("1",)


def test_a_module_that_runs_twice_has_two_kernels():
    shared = nn.Linear(8, 8)
    (run,) = layerscope.profile(nn.Sequential(shared, nn.ReLU(), shared), (1, 8), runs=2).runs
    assert [kernel.layers for kernel in run.kernels if kernel.macs] == [("0",), ("0",)]


def test_kernels_of_an_onnx_file_cover_its_cost_once():
    report = layerscope.profile(demo_network(), runs=2)
    kernels = report.runs[0].kernels
    assert all(kernel.layers or kernel.inserted for kernel in kernels)
    assert sum(kernel.flops or 0 for kernel in kernels) == report.totals.flops
    stem = next(kernel for kernel in kernels if kernel.layers[:1] == ("stem.conv",))
    assert stem.macs == 256 * 256 * 9 * 3 * 16
    assert "stem.bn" in stem.layers

"""PyTorch and ONNX models on each runtime, for real."""

import copy
import os

import numpy as np
import pytest
import torch

import layerscope
from layerscope._base.errors import RunError
from tests.runtimes import models
from tests.runtimes.models import MACS, SHAPE, Small

QUICK = {"runs": 3, "warmup": 1, "threads": 1}


@pytest.mark.parametrize("runtime", ["executorch", "ncnn", "openvino"])
def test_each_product_is_timed_on_its_own_layer(runtime, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Small().train()
    before = copy.deepcopy(model.state_dict())
    report = layerscope.profile(model, SHAPE, runtime=runtime, **QUICK)
    (run,) = report.runs
    assert run.error is None and run.threads == 1 and run.latency_us.median > 0
    assert [check.passed for check in report.checks] == [True]
    products = [one for one in run.kernels if one.kind in ("convolution", "matmul")]
    assert {one.layers[0]: one.macs for one in products} == MACS
    assert products[0].layers == ("stem.0", "stem.1", "stem.2")
    assert next(one.layers for one in run.kernels if one.kind == "pooling") == ("pool",)
    assert model.training and all(torch.equal(model.state_dict()[k], before[k]) for k in before)
    assert capfd.readouterr() == ("", "") and os.listdir() == []


@pytest.mark.parametrize("runtime", ["ncnn", "openvino"])
def test_a_transformer_layer_loses_no_product_or_norm(runtime):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    (run,) = layerscope.profile(layer, (1, 6, 16), runtime=runtime, **QUICK).runs
    projections, attention, feed_forward = 4 * 6 * 16 * 16, 2 * 6 * 6 * 16, 2 * 6 * 16 * 32
    assert sum(one.macs or 0 for one in run.kernels) == projections + attention + feed_forward
    norms = [one.layers[0] for one in run.kernels if one.kind == "normalization"]
    assert norms == ["norm1", "norm2"]


def test_pytorch_mobile_says_what_it_lacks():
    report = layerscope.profile(Small(), SHAPE, runtime="pytorch-mobile", **QUICK)
    (run,) = report.runs
    assert run.latency_us.median > 0 and not run.kernels and report.checks[0].passed
    notes = " ".join(run.notes)
    assert "no time for each layer" in notes
    assert ("without optimize_for_mobile" in notes) != ("USE_XNNPACK=ON" in torch.__config__.show())


def test_lists_keywords_and_dicts_at_a_batch_of_two():
    runtimes = ["executorch", "pytorch-mobile", "ncnn"]
    report = layerscope.bench(models.Nested(), runtime=runtimes, **models.nested_call(), **QUICK)
    assert [(run.runtime, run.error) for run in report.runs] == [(one, None) for one in runtimes]
    assert [check.max_abs_error < 1e-5 for check in report.checks] == [True] * 3


@pytest.mark.parametrize("runtime", ["ncnn", "openvino"])
def test_an_onnx_file_at_another_batch(runtime, onnx_file):
    report = layerscope.profile(onnx_file, (2, 3, 16, 16), runtime=runtime, **QUICK)
    assert report.checks[0].passed and report.runs[0].batch == 2
    (convolution,) = (one for one in report.runs[0].kernels if one.kind == "convolution")
    assert (convolution.layers[0], convolution.macs) == ("stem", 2 * 16 * 16 * 16 * 27)
    assert os.listdir(onnx_file.parent) == ["net.onnx"]


def test_the_precision_recorded_is_the_one_that_ran():
    """Rounding to 16 bits shows in the error, and ncnn and OpenVINO both do it unasked."""
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    report = layerscope.bench(layers, (1, 64), runtime="ncnn,openvino", **QUICK)
    for run, check in zip(report.runs, report.checks, strict=True):
        assert (check.relative_error < 1e-5) == (run.precision == "float32")
    halved = layerscope.bench(layers, (1, 64), runtime="ncnn", fp16=True, **QUICK)
    assert halved.runs[0].precision == "float16" and 1e-5 < halved.checks[0].relative_error < 1e-2
    assert halved.runs[0].file_bytes < 0.6 * report.runs[0].file_bytes


def test_int8_on_executorch_runs_int8_kernels():
    model = Small()
    before = model.stem[0].weight.clone()
    report = layerscope.profile(model, SHAPE, runtime="executorch", int8=True, **QUICK)
    (run,) = report.runs
    assert run.precision == "int8" and report.checks[0].passed
    assert {one.dtype for one in run.kernels if one.kind == "convolution"} == {"int8"}
    assert any("random data" in warning for warning in run.warnings)
    assert torch.equal(model.stem[0].weight, before)


def test_int8_takes_its_ranges_from_the_calibration_data(onnx_file, tmp_path):
    def checked(scale):
        samples = np.random.default_rng(1).normal(0, scale, (8, 3, 16, 16))
        np.save(tmp_path / "samples.npy", samples)
        flags = {"int8": True, "calibration": tmp_path / "samples.npy"}
        ones = np.ones(SHAPE, "float32")
        report = layerscope.bench(onnx_file, ones, runtime="openvino", **flags, **QUICK)
        assert report.runs[0].precision == "int8"
        assert not any("random data" in warning for warning in report.runs[0].warnings)
        return report.checks[0].passed

    assert checked(1) and not checked(0.01)


def test_a_wrong_conversion_gets_a_warning_beside_its_time():
    report = layerscope.bench(models.Deceiving(), (1, 4), runtime="ncnn", **QUICK)
    assert report.checks[0].relative_error == pytest.approx(1.5)  # |-x - 2x| / |2x|
    assert any("conversion is wrong" in warning for warning in report.runs[0].warnings)


@pytest.mark.parametrize("runtime", ["ncnn", "onnxruntime"])
def test_a_branch_that_tracing_fixed_is_warned_of(runtime):
    (run,) = layerscope.bench(models.Branching(), (1, 4), runtime=runtime, **QUICK).runs
    assert any("traced" in warning for warning in run.warnings)


def test_a_model_that_writes_to_its_input_converts_soundly():
    x, runtimes = torch.ones(1, 4), "onnxruntime,executorch,pytorch-mobile,ncnn"
    report = layerscope.bench(models.Normalising(), args=(x,), runtime=runtimes, **QUICK)
    assert [check.max_abs_error for check in report.checks] == [0] * 4
    assert torch.equal(x, torch.ones(1, 4))


def test_a_list_of_images_is_the_batch_on_every_runtime():
    images, runtimes = [torch.rand(3, 8, 8) for _ in range(2)], "torch,onnxruntime,ncnn"
    report = layerscope.bench(models.Listing(), args=(images,), runtime=runtimes, **QUICK)
    assert [run.batch for run in report.runs] == [2, 2, 2]


def test_a_script_that_the_lite_interpreter_cannot_read_is_traced():
    report = layerscope.bench(models.Mixed(), (1, 4), runtime="pytorch-mobile", **QUICK)
    assert report.runs[0].error is None and report.checks[0].max_abs_error == 0


@pytest.mark.parametrize(("runtime", "name"), [("ncnn", "z.param"), ("executorch", "z.pte")])
def test_the_operator_that_cannot_be_converted_is_named(runtime, name, tmp_path, capfd):
    with pytest.raises(RunError, match="special_zeta"):
        layerscope.export(models.Zeta(), (1, 4), runtime=runtime, output=tmp_path / name)
    assert os.listdir(tmp_path) == [] and capfd.readouterr() == ("", "")


def test_openvino_names_the_operator_that_it_lacks(tmp_path):
    path = models.conv_then(tmp_path / "net.onnx", "Swizzle", domain="mine")
    (run,) = layerscope.bench(path, runtime="openvino", **QUICK).runs
    assert "no operator for mine.Swizzle" in run.error


def test_a_shape_that_the_model_rejects_is_bad_input():
    with pytest.raises(layerscope.LayerscopeError) as caught:
        layerscope.bench(Small(), (1, 5, 16, 16), runtime="ncnn")
    assert caught.value.exit_status == 2


@pytest.mark.parametrize("runtime", ["pytorch-mobile", "ncnn", "litert"])
def test_a_precision_that_cannot_be_given_is_refused(runtime):
    with pytest.raises(layerscope.LayerscopeError, match="--int8 can't be used"):
        layerscope.bench(Small(), SHAPE, runtime=runtime, int8=True)


def test_openvino_sends_no_telemetry(onnx_file, tmp_path, cli):
    home = tmp_path / "home"
    home.mkdir()
    arguments = ("export", onnx_file, "--runtime", "openvino", "-o", tmp_path / "net.xml")
    done = cli(*arguments, env={"HOME": str(home), "CI": ""})
    assert done.returncode == 0, done.stderr
    assert not (home / "intel").exists()  # where it keeps its client id and its counts

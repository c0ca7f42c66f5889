"""The rows of bench: sizes, all runtimes, and the best choice."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import layerscope
from layerscope._analysis.budget import mark_within_budget
from layerscope._base.errors import RunError
from layerscope._readers.sizes import set_size
from layerscope._records import Latency, Run
from layerscope._request import Source, parse_inputs
from layerscope._runtimes.ncnn import prepare as ncnn
from tests.devices.parts import parsed

QUICK = {"runs": 2, "warmup": 0, "threads": 1}


def test_each_size_is_a_row_with_its_own_count(tmp_path):
    model = parsed(
        "g (float[n,3,h,w] x) => (float[n,2,h,w] y) { y = Conv(x, a) }",
        tmp_path / "m.onnx",
        [("a", np.ones((2, 3, 1, 1), "f"))],
    )
    report = layerscope.bench(model, size="4,8", batch="1,2", budget="macs=400", **QUICK)
    rows = [(r.size, r.batch, report.model_of(r).totals.macs, r.within_budget) for r in report.runs]
    assert rows == [(s, b, 6 * b * s * s, 6 * b * s * s <= 400) for s in (4, 8) for b in (1, 2)]


@pytest.mark.parametrize(
    ("given", "shapes"),
    [
        (["1x3x224x224", "1x4"], [(1, 3, 64, 64), (1, 4)]),
        (["1x224x224x3"], [(1, 64, 64, 3)]),
        (["input_ids=2x128", "attention_mask=2x128"], [(2, 64), (2, 64)]),
        (["1x128x768"], [(1, 64, 768)]),
        (["1x1x16000"], [(1, 1, 64)]),
    ],
)
def test_a_size_is_an_images_side_or_a_sequences_length(given, shapes):
    assert [spec.shape for spec in set_size(Source(None, parse_inputs(given)), 64).inputs] == shapes


def test_a_size_that_the_model_cannot_take_is_refused(onnx_file):
    with pytest.raises(layerscope.LayerscopeError, match="does not fit"):
        layerscope.bench(onnx_file, size=77)


def test_all_means_each_runtime_that_takes_the_model(onnx_file):
    report = layerscope.bench(onnx_file, runtime="all", **QUICK)
    found = [(run.runtime, run.error) for run in report.runs]
    assert found == [("onnxruntime", None), ("ncnn", None), ("openvino", None)]


def test_the_best_choice_is_the_largest_size_that_fits_and_then_the_fastest():
    times = {("a", 256): 10, ("a", 320): 29, ("b", 320): 20, ("b", 416): 31}
    runs = [Run("m", r, size=s, latency_us=Latency(median=us)) for (r, s), us in times.items()]
    report = layerscope.Report("bench", runs=tuple(runs))
    report = replace(report, runs=mark_within_budget(report, {"latency": 30}))
    assert "Best choice: m on b (size 320)" in str(report).splitlines()[-1]


def test_a_conversion_that_fails_is_tried_through_onnx(monkeypatch):
    def convert(job, model, folder):
        if model.format != "onnx":
            raise RunError("pnnx crashed")
        return real(job, model, folder)

    real = ncnn._convert_model
    monkeypatch.setattr(ncnn, "_convert_model", convert)
    report = layerscope.bench(torch.nn.Conv2d(3, 2, 1), (1, 3, 4, 4), runtime="ncnn", **QUICK)
    assert report.checks[0].passed and "through ONNX" in report.runs[0].notes[0]

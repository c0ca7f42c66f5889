"""What holds for ncnn, LiteRT and OpenVINO files alike."""

import os
import random
import re
from contextlib import suppress

import pytest

import layerscope
from tests.readers.litert import build as litert
from tests.readers.ncnn import build as ncnn
from tests.readers.openvino import build as openvino

SLOW = bool(os.environ.get("LAYERSCOPE_SLOW"))
MUTATIONS = 1000 if SLOW else 60
NUMBERS = [b"0", b"1", b"-1", b"7", b"-233", b"99999999999", b"1e99", b"nan", b"", b"x"]


def param(folder):
    lines = """Input >x 0=8 1=8 2=4; ConvolutionDepthWise x>a 0=4 1=3 3=1 4=1 6=36 7=4
        Split a>b,c; Pooling b>p 1=2 2=2; Interp p>u 0=2 1=2.0 2=2.0; Concat u,c>d 0=0
        Slice d>e,f -23300=2,-233,-233; Permute e>g 0=3; Reshape g>h 6="4,*(0h,0c)"
        MultiHeadAttention h>i 0=4 1=2 2=16; LSTM i>j 0=2 1=32; Gemm j>y 3=1 5=1 8=6 9=2"""
    return ncnn.write(folder, *re.split(r"[;\n]", lines))


makers = pytest.mark.parametrize(
    "make", [param, litert.convolutions, litert.loop, openvino.convolutions]
)


def mutate(content, rng):
    """Change a few bytes or, in a text file, mostly numbers."""
    for _ in range(rng.randint(1, 3)):
        if content.isascii() and rng.random() < 0.8:
            start, end = rng.choice([found.span() for found in re.finditer(rb"\d+", content)])
            new = rng.choice(NUMBERS)
        else:
            start = rng.randrange(len(content))
            end, new = start + 1, bytes([rng.choice([0, 1, 127, 255, rng.randrange(256)])])
        content = content[:start] + new + content[end:]
    return content


@makers
def test_a_changed_file_is_counted_or_refused(make, tmp_path, monkeypatch):
    monkeypatch.setattr("layerscope._readers.deployed.find_spec", lambda name: None)
    path, rng = make(tmp_path), random.Random(0)
    content = path.read_bytes()
    assert layerscope.summary(path).models[0].totals.macs > 0
    for _ in range(MUTATIONS):
        path.write_bytes(mutate(content, rng))
        with suppress(layerscope.LayerscopeError):
            assert layerscope.summary(path, weights=True).models[0].totals.macs >= 0


@makers
def test_a_cut_file_is_refused(make, tmp_path):
    path = make(tmp_path)
    content = path.read_bytes()
    for tenths in range(1, 10):
        path.write_bytes(content[: len(content) * tenths // 10])
        with pytest.raises(layerscope.LayerscopeError, match="truncated or damaged"):
            layerscope.summary(path)


@makers
def test_there_is_no_backward_pass(make, tmp_path):
    with pytest.raises(layerscope.LayerscopeError, match="forward pass only"):
        layerscope.summary(make(tmp_path), train=True)


def test_explain_joins_a_log_to_a_deployed_file(tmp_path):
    lines = ["Input >x 0=8 1=8 2=4", "Convolution x>a 0=4 1=3 6=144", "InnerProduct a>y 0=2 2=288"]
    rows = [("Convolution", "a_layer", 3.0), ("InnerProduct", "y_layer", 1.0)]
    (tmp_path / "log").write_text("".join(f"{k:24} {n:30} {t:8.2f}ms    |\n" for k, n, t in rows))
    (run,) = layerscope.explain(tmp_path / "log", model=ncnn.write(tmp_path, *lines)).runs
    assert [(k.layers, k.macs) for k in run.kernels] == [(("a_layer",), 5184), (("y_layer",), 288)]


@pytest.mark.skipif(not SLOW, reason="set LAYERSCOPE_SLOW=1")
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
@pytest.mark.parametrize("suffix", ["onnx", "param", "xml", "tflite"])
def test_an_export_has_the_macs_of_its_source(name, suffix, tmp_path):
    runtime = {"onnx": "onnxruntime", "param": "ncnn", "xml": "openvino"}.get(suffix, "litert")
    python = os.environ.get("LAYERSCOPE_LITERT_PYTHON") if runtime == "litert" else None
    if runtime == "litert" and not python:
        pytest.skip("LAYERSCOPE_LITERT_PYTHON names an interpreter that has litert-torch")
    source, shape, path = f"torchvision:{name}", "1x3x224x224", tmp_path / f"m.{suffix}"
    layerscope.export(source, shape, runtime=runtime, python=python, output=path)
    expected, found = (layerscope.summary(model, shape).models[0] for model in (source, path))
    assert (found.totals.macs, found.uncounted, found.warnings) == (expected.totals.macs, (), ())

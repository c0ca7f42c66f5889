"""Shapes come from a real run of ncnn, and MACs and parameters from each layer's formula."""

import struct

import numpy as np
import pytest

import layerscope
from layerscope._analysis.model import analyse
from tests.readers.ncnn.build import assert_shapes_are_real, write

IMAGE, VOLUME, TOKENS = "1x4x9x11", "1x4x5x6x7", "1x5x8"
# fmt: off
COUNTED = [
    (IMAGE, "Convolution x>y 0=6 1=3 3=2 4=1 5=1 6=216 9=1", 5 * 6 * 216, 222),
    (IMAGE, "Convolution x>y 0=6 1=3 11=1 2=2 4=-233 3=2 6=72", 5 * 6 * 72, 72),
    (IMAGE, "Convolution x>y 0=6 1=2 4=1 14=0 15=2 16=3 6=96", 11 * 13 * 96, 96),
    (IMAGE, "ConvolutionDepthWise x>y 0=8 1=3 6=144 7=2", 7 * 9 * 144, 144),
    (IMAGE, "Deconvolution x>y 0=2 1=3 3=2 4=1 18=1 6=72", 9 * 11 * 72, 72),
    (IMAGE, "DeconvolutionDepthWise x>y 0=4 1=4 3=2 4=-233 20=22 21=18 6=64 7=4", 99 * 64, 64),
    (TOKENS, "Convolution1D x>y 0=3 1=3 4=1 15=0 6=45", 7 * 45, 45),
    (TOKENS, "Deconvolution1D x>y 0=3 1=4 3=2 6=60", 8 * 60, 60),
    (VOLUME, "Convolution3D x>y 0=2 1=3 21=1 23=2 6=72", 3 * 4 * 5 * 72, 72),
    (IMAGE, "InnerProduct x>y 0=3 1=1 2=1188", 1188, 1191),
    (TOKENS, "InnerProduct x>y 0=3 2=24", 5 * 24, 24),
    (TOKENS, "Gemm x>y 3=1 5=1 6=1 8=6 9=8 10=4", 5 * 48, 54),
    (TOKENS, "Gemm x>y 4=1 6=1 7=2 9=5 10=-1 14=1", 8 * 10, 10),
    (TOKENS, "Split x>a,b; MatMul a,b>y 0=1", 5 * 5 * 8, 0),
    (TOKENS, "Split x>a,b; Einsum a,b>y -23300=9,105,107,44,106,107,45,62,105,106", 200, 0),
    (TOKENS, "MultiHeadAttention x>y 0=8 1=2 2=64", 4 * 5 * 64 + 2 * 5 * 5 * 8, 4 * 72),
    (IMAGE, "Split x>q,k,v; SDPA q,k,v>y", 2 * 4 * 9 * 9 * 11, 0),
    (TOKENS, "LSTM x>y 0=3 1=192 2=2", 5 * 2 * 12 * (8 + 3), 2 * 12 * (8 + 3 + 1)),
    (TOKENS, "GRU x>y 0=3 1=72", 5 * 9 * (8 + 3), 9 * (8 + 3) + 12),
    (IMAGE, "BatchNorm x>y 0=4", 0, 8),
    (TOKENS, "LayerNorm x>y 0=8", 0, 16),
    (IMAGE, "PReLU x>y 0=4", 0, 4),
    (IMAGE, "MemoryData >m 0=4; BinaryOp x,m>y", 0, 4),
]
FREE = [
    (IMAGE, "Pooling x>y 1=3 2=2 3=1 14=2"),
    (IMAGE, "Pooling x>y 1=2 2=2 5=1"),
    (IMAGE, "Pooling x>y 1=3 2=2 5=2"),
    (IMAGE, "Pooling x>y 0=1 7=1 8=3 18=-233"),
    (VOLUME, "Pooling3D x>y 1=2 2=2"),
    (TOKENS, "Pooling1D x>y 4=1"),
    (IMAGE, "Reshape x>y 0=0 1=-1"),
    (IMAGE, 'Reshape x>y 6="-1,*(0h,2),//(0c,2)"'),
    (IMAGE, "Crop x>y -23309=2,1,-4 -23310=2,-1,2147483647 -23311=2,0,-1"),
    (IMAGE, "Crop x>y 0=1 1=2 2=1 3=-233 4=3 5=-233 6=2"),
    (IMAGE, "Slice x>y,z,u -23300=3,2,-233,-233 1=2"),
    (IMAGE, "Slice x>y,z -23302=1,-3 1=1"),
    (IMAGE, "Split x>a,b; Concat a,b>y 0=-1"),
    (IMAGE, "Padding x>y 0=1 1=2 2=3 7=1"),
    (VOLUME, "Padding x>y 0=1 3=2 8=1"),
    (IMAGE, "Reduction x>y 0=3 1=0 -23303=1,1 5=1"),
    (IMAGE, "Reduction x>y"),
    (IMAGE, "Interp x>y 0=2 1=1.5 2=0.7"),
    (TOKENS, "Interp x>y 0=1 3=1 4=3"),
    (IMAGE, "PixelShuffle x>a 0=2; Reorg a>y 0=2"),
    (TOKENS, "ExpandDims x>a -23303=2,0,-1; Squeeze a>y -23303=1,0"),
    (TOKENS, "Tile x>y -23302=3,2,1,3"),
    (TOKENS, "GLU x>y 0=1"),
    *[(IMAGE, f"Permute x>y 0={order}") for order in range(6)],
    *[(VOLUME, f"Permute x>y 0={order}") for order in range(24)],
]
# fmt: on


def count(folder, shape, lines):
    return analyse(assert_shapes_are_real(write(folder, "Input >x", *lines.split("; ")), shape))


@pytest.mark.parametrize(("shape", "lines", "macs", "params"), COUNTED)
def test_layers_with_weights(tmp_path, shape, lines, macs, params):
    model = count(tmp_path, shape, lines)
    assert (model.totals.macs, model.totals.params, model.uncounted) == (macs, params, ())
    batched = layerscope.summary(tmp_path / "m.param", "3" + shape[1:]).models[0]
    assert batched.totals.macs == 3 * macs


@pytest.mark.parametrize(("shape", "lines"), FREE)
def test_layers_that_move_data(tmp_path, shape, lines):
    model = count(tmp_path, shape, lines)
    assert (model.totals.macs, model.uncounted) == (0, ())


def test_a_custom_layer_is_uncounted_and_later_weights_are_still_listed(tmp_path):
    lines = ["Input >x 0=8", "Mystery x>a", "InnerProduct a>y 0=3 2=24"]
    model = layerscope.summary(write(tmp_path, *lines)).models[0]
    assert [entry.op for entry in model.uncounted] == ["Mystery", "InnerProduct"]
    assert model.totals.params == 24
    lines[1] += " -23330=4,1,8,1,1"  # the shape that ncnnoptimize records
    model = layerscope.summary(write(tmp_path, *lines)).models[0]
    assert ([entry.op for entry in model.uncounted], model.totals.macs) == (["Mystery"], 24)


def test_the_bin_file_gives_the_types_and_values_of_the_weights(tmp_path):
    lines = ["Input >x 0=3", "InnerProduct x>a 0=1 1=1 2=3", "InnerProduct a>y 0=4 2=4 8=2"]
    half = struct.pack("<I", 0x01306B47) + np.array([1, 2, 6, 0], "float16").tobytes()
    codes = struct.pack("<I4b", 0x000D4B38, -5, 0, 0, 9)
    content = half + struct.pack("<f", 7) + codes + bytes(4 * 5)
    model = layerscope.summary(write(tmp_path, *lines, weights=content), weights=True).models[0]
    found = [(w.dtype, w.bytes, w.values.max) for w in model.weights]
    assert found == [("float16", 6, 6), ("float32", 4, 7), ("int8", 4, 9)]
    assert not model.notes and not model.warnings
    with pytest.raises(layerscope.LayerscopeError, match=r"m\.bin are truncated"):
        layerscope.summary(write(tmp_path, *lines, weights=content[:-1]))
    with pytest.raises(layerscope.LayerscopeError, match=r"weights only. Give the m\.param"):
        layerscope.summary(tmp_path / "m.bin")


def test_an_input_that_does_not_fit_names_the_layer(tmp_path):
    path = write(tmp_path, "Input >x", "Convolution x>y 0=6 1=3 6=216")
    with pytest.raises(layerscope.LayerscopeError, match=r"y_layer .* takes 4 channels, not 3"):
        layerscope.summary(path, "1x3x8x8")

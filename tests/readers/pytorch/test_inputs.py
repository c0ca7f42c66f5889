import os
import sys

import numpy as np
import pytest
import torch
from torch import nn

import layerscope
from layerscope import LayerscopeError, _readers
from layerscope._request import Source, parse_inputs
from tests.readers.pytorch.cases import Net


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.dense = nn.Embedding(10, 4), nn.Linear(3, 4)

    def forward(self, numbers, words, gain=None):
        return self.dense(numbers) + self.embed(words).mean(1)


def ports(report):
    return [(port.name, port.shape, port.dtype) for port in report.models[0].inputs]


def test_types_follow_the_model():
    expected = [("numbers", (2, 3), "float16"), ("words", (2, 5), "int64")]
    assert ports(layerscope.summary(Mixed().half(), ["2x3", "2x5"])) == expected
    assert (
        ports(layerscope.summary(Mixed().half(), {"words": (2, 5), "numbers": (2, 3)})) == expected
    )


def test_arrays_keep_their_values_and_take_the_models_float_type():
    arrays = {"numbers": np.full((2, 3), 0.5), "words": np.full((2, 5), 7)}
    loaded = _readers.load(Source(Mixed(), parse_inputs(arrays), batch=3), run=True)
    assert loaded.module(**loaded.kwargs).shape == (3, 4)
    feeds = _readers.feeds(loaded)
    assert (feeds["numbers"].dtype, feeds["words"].tolist()) == (np.float32, [[7] * 5] * 3)


def test_feeds_are_those_of_the_call_however_the_model_was_loaded():
    source = Source(Mixed(), parse_inputs(["2x3", "2x5"]))
    to_run = _readers.load(source, run=True)
    feeds = _readers.feeds(_readers.load(source, run=False))
    assert [array.tolist() for array in feeds.values()] == [t.tolist() for t in to_run.args]


def test_a_huge_input_is_never_made(shapes_only):
    report = layerscope.summary(nn.Conv2d(3, 8, 1), (4096, 3, 4096, 4096))
    assert report.totals.macs == 4096**3 * 3 * 8


def test_a_padding_mask_hides_nothing():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    inputs = parse_inputs(["1x5x8", "src_key_padding_mask=1x5"])
    mask = _readers.load(Source(layer, inputs), run=True).kwargs["src_key_padding_mask"]
    assert mask.tolist() == [[False] * 5]


CNN = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 2))


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (CNN, "1x1x4x4", r"layer 0 \(Conv2d\), given 1x1x4x4, .*3 channels.*--input"),
        (CNN, "1x3x8x8", r"layer 3 \(Linear\), given 1x144, .*16 features"),
        (CNN, "1x3x2x2", "smaller than the kernel"),
        (CNN, "3x4x4", "the batch included"),
        (CNN, "1x3x4x4:int64", "int64"),
        (CNN, "image=1x3x4x4", "no input called image.*takes input"),
        (CNN, ["1x3x4x4", "1x2"], "positional"),
        (CNN, None, "--input"),
        (Net(lambda s, x: sys.exit(0)), "1x3", "SystemExit"),
        (Mixed(), "2x3", "words.*--input"),
        (nn.Sequential(nn.BatchNorm2d(4)), "1x3x4x4", r"0 \(BatchNorm2d\)"),
        (nn.Sequential(nn.LayerNorm(4)), "1x3", r"0 \(LayerNorm\)"),
        (nn.Sequential(nn.GroupNorm(2, 4)), "1x6x2", r"0 \(GroupNorm\)"),
        (nn.Sequential(nn.MaxPool2d(3)), "1x1x2x2", r"0 \(MaxPool2d\)"),
        (nn.Sequential(nn.PReLU(4)), "1x3x2", r"0 \(PReLU\)"),
        (nn.Sequential(nn.LSTM(4, 4)), "2x1x3", r"0 \(LSTM\)"),
        (nn.Sequential(nn.Embedding(4, 4)), torch.tensor([9]), r"0 \(Embedding\).*index"),
    ],
)
def test_rejected_inputs(model, inputs, message):
    with pytest.raises(LayerscopeError, match=message) as refusal:
        layerscope.summary(model, inputs)
    assert refusal.value.exit_status == 2


def test_indices_are_recognised_without_an_embedding_layer():
    model = Net(lambda s, x: nn.functional.embedding(x, s.w), w=nn.Parameter(torch.ones(5, 2)))
    assert layerscope.summary(model, (1, 3)).models[0].inputs[0].dtype == "int64"


class Packing(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.rnn = nn.GRU(4, 3, batch_first=batch_first)

    def forward(self, x, lengths):
        return self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, self.rnn.batch_first))[1]


@pytest.mark.parametrize(("batch_first", "shape"), [(True, "2x7x4"), (False, "7x2x4")])
def test_made_up_lengths_are_full(batch_first, shape):
    report = layerscope.summary(Packing(batch_first), [shape, "2"])
    assert report.totals.macs == 2 * 7 * 3 * 3 * (4 + 3)
    assert "lengths was taken as 7" in report.models[0].notes[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [("raise SystemExit(0)", "SystemExit"), ("return None, (), [1]", "args, kwargs")],
)
def test_a_factory_that_gives_no_model(tmp_path, body, message):
    (tmp_path / "unfit.py").write_text(f"def make(): {body}")
    with pytest.raises(LayerscopeError, match=message):
        layerscope.summary(f"{tmp_path}/unfit.py:make")


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/null")
def test_a_device_is_no_model():
    with pytest.raises(LayerscopeError, match="pipe or a device"):
        layerscope.summary(os.devnull)

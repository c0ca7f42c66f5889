"""A model has the same MACs in PyTorch as in its ONNX export."""

import random

import pytest
import torch
import torchvision
from torch import nn

import layerscope
from tests.readers.pytorch.cases import Net

pytestmark = pytest.mark.filterwarnings("ignore")


def image_layer(pick, channels):
    width, groups = pick([2, 4, 6]), pick([1, 2])
    kernel = (pick([1, 2, 3]), pick([1, 3]))
    return pick(
        [
            nn.Conv2d(channels, width, kernel, pick([1, 2]), 2, pick([1, 2]), groups, pick([0, 1])),
            nn.Conv2d(channels, channels, 3, padding=1, groups=channels),
            nn.ConvTranspose2d(channels, width, kernel, pick([1, 2]), groups=groups),
            nn.Sequential(nn.Conv2d(channels, width, 1), nn.BatchNorm2d(width), nn.SiLU()),
            nn.MaxPool2d(3, 2, 1),
            Net(lambda s, x: x + s.f(x), f=nn.Conv2d(channels, channels, 1)),
        ]
    )


def token_layer(pick, features):
    width = pick([2, 4, 8])
    recurrent = pick([nn.LSTM, nn.GRU])(
        features, width, batch_first=True, bidirectional=pick([True, False])
    )
    return pick(
        [
            nn.Sequential(nn.Linear(features, width), nn.GELU(), nn.LayerNorm(width)),
            nn.TransformerEncoderLayer(features, pick([1, 2]), width, batch_first=True),
            Net(lambda s, x: (x @ x.transpose(1, 2)).softmax(-1) @ x),
            Net(
                lambda s, x: torch.einsum("btd,dk->btk", x, s.f.weight),
                f=nn.Linear(width, features),
            ),
            Net(lambda s, x: s.f(x)[0], f=recurrent),
        ]
    )


def random_network(seed):
    pick = random.Random(seed).choice
    example = x = torch.randn(pick([1, 2, 3]), 4, pick([5, 8]), pick([6, 7]))
    layers = []
    for kind in "i" * pick([1, 2, 3]) + "f" + "t" * pick([1, 2]):
        if kind == "f":
            layer = Net(lambda s, x: x.mean(3).transpose(1, 2))
        else:
            layer = image_layer(pick, x.shape[1]) if kind == "i" else token_layer(pick, x.shape[2])
        layers.append(layer.eval())
        x = layer(x)
    return nn.Sequential(*layers).eval(), example


def exported_macs(model, x, path, dynamo):
    torch.onnx.export(model, (x,), path, dynamo=dynamo, verbose=False)
    report = layerscope.summary(path)
    assert not report.uncounted
    return report.totals.macs


@pytest.mark.parametrize("seed", range(40))
def test_random_networks(seed, tmp_path):
    model, x = random_network(seed)
    dynamo = seed % 20 == 0  # the newer exporter takes seconds
    expected = exported_macs(model, x, tmp_path / "net.onnx", dynamo)
    assert layerscope.summary(model, x).totals.macs == expected


@pytest.mark.parametrize("dynamo", [False, True])
def test_resnet18_from_both_exporters(dynamo, tmp_path):
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224)
    assert exported_macs(model, x, tmp_path / "net.onnx", dynamo) == 1_814_073_344

"""torchvision_published.csv holds the figures that torchvision publishes with its weights."""

import csv
import json
import socket
from pathlib import Path

import pytest
import torch

import layerscope
from layerscope import LayerscopeError, _readers
from layerscope._readers.pytorch.calls import ModelCall
from layerscope._readers.pytorch.tracing import Tracer
from layerscope._request import Source

with Path(__file__).with_name("torchvision_published.csv").open() as table:
    PUBLISHED = list(csv.DictReader(table))


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *a: pytest.fail("it used the network"))


@pytest.mark.parametrize("row", PUBLISHED, ids=lambda row: row["model"])
def test_torchvisions_published_figures(row, shapes_only):
    arg = json.loads(row["builder_kwargs"] or "{}")
    report = layerscope.summary(f"torchvision:{row['model']}", arg=arg)
    assert "x".join(map(str, report.models[0].inputs[0].shape)) == row["input_shape"]
    assert report.totals.params == int(row["params"])
    assert round(report.totals.macs / 1e9, 3) == float(row["gmacs"])
    assert not report.uncounted


def test_resnet18():
    report = layerscope.summary("torchvision:resnet18", (1, 3, 224, 224))
    totals, layers = report.totals, {layer.path: layer for layer in report.layers}
    assert (totals.params, totals.macs) == (11_689_512, 1_814_073_344)
    assert totals.peak_activation_bytes == 2 * 64 * 112 * 112 * 4
    conv = layers["conv1"]
    assert (conv.output_shapes, conv.params, conv.macs) == (((1, 64, 112, 112),), 9408, 118_013_952)
    assert (conv.type, conv.settings) == ("Conv2d", "k7x7 s2")
    assert layers["layer1.0"].own_flops == 64 * 56 * 56  # the residual add
    assert layers["layer1.0.relu"].calls == 2


def test_ssdlite_matches_its_convolutions():
    loaded = _readers.load(Source("torchvision:ssdlite320_mobilenet_v3_large"), run=True)
    report = layerscope.summary(loaded.module, "[3x320x320]")
    macs = []
    for conv in loaded.module.modules():
        if isinstance(conv, torch.nn.Conv2d):
            conv.register_forward_hook(lambda m, _, y: macs.append(y.numel() * m.weight[0].numel()))
    with torch.no_grad():
        loaded.module(*loaded.args)
    assert report.totals.macs == sum(macs)
    assert (report.totals.params, round(sum(macs) / 1e9, 3)) == (3_440_060, 0.583)
    assert not report.uncounted
    assert any("values" in note for note in report.models[0].notes)


def test_a_two_stage_detector_has_nothing_uncounted():
    arg = {"min_size": 64, "max_size": 64, "rpn_post_nms_top_n_test": 4}
    name = "torchvision:fasterrcnn_mobilenet_v3_large_320_fpn"
    report = layerscope.summary(name, "[3x64x64,3x48x64]", arg=arg)
    assert "torchvision.roi_align" in {op.op for op in report.models[0].operators}
    assert not report.uncounted


@pytest.mark.parametrize(
    "name",
    ["torchvision:shufflenet_v2_x0_5", "timm:convnext_atto", "timm:mobilevit_xxs", "timm:test_vit"],
)
def test_shapes_alone_give_the_graph_of_a_real_run(name):
    loaded = _readers.load(Source(name), run=True)
    call = ModelCall(loaded.args, loaded.kwargs)
    by_shape, real = (Tracer(loaded.module, shape_only=one).graph(call) for one in (True, False))
    assert by_shape.ops == real.ops


def test_timm_follows_its_arguments(shapes_only):
    arg = {"img_size": 64, "in_chans": 1, "depth": 1, "num_classes": 0}
    report = layerscope.summary("timm:vit_tiny_patch16_224", arg=arg)
    assert report.models[0].inputs[0].shape == (1, 1, 64, 64)
    assert report.totals.macs == 16 * 256 * 192 + 17 * 12 * 192**2 + 2 * 17 * 17 * 192


def test_zoo_weights_are_seeded_and_leave_the_users_generator_alone():
    def built(seed):
        before = torch.manual_seed(seed).get_state()
        loaded = _readers.load(Source("torchvision:squeezenet1_1"), run=True)
        assert torch.equal(before, torch.get_rng_state())
        assert loaded.random_weights
        return loaded.module.features[0].weight

    assert torch.equal(built(1), built(2))


def test_weights_are_not_allocated_only_to_count():
    assert _readers.load(Source("torchvision:vgg16"), run=False).module.classifier[0].weight.is_meta


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("torchvision:resnet_18", {}, "Did you mean resnet18"),
        ("timm:efficientnet_bo", {}, "Did you mean efficientnet_b"),
        ("torchvision:resnet18", {"arg": {"colour": 1}}, "colour.*--arg"),
        ("torchvision:resnet18", {"class_": "X"}, "--class is for hf"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(LayerscopeError, match=message):
        layerscope.summary(name, **options)

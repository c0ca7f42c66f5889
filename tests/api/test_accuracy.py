import csv
import json

import numpy as np
import pytest

import layerscope
from layerscope import LayerscopeError, _render
from tests.optimizer.graphs import model, node, saved
from tests.request.data.parts import colour_classifier, colour_folder, save_image

QUICK = {"runs": 1, "warmup": 0, "threads": 1}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return colour_folder(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def net(tmp_path):
    return saved(colour_classifier(), tmp_path / "net.onnx")


def test_bench_puts_accuracy_in_every_row_and_holds_it_to_a_budget(net, photos):
    report = layerscope.bench(net, data=photos, batch=[1, 4], budget="accuracy=95%", **QUICK)
    figures = [(a.metric, a.value, a.samples, a.against) for a in (r.accuracy for r in report.runs)]
    assert figures == [("top1", 0.9, 10, "labels")] * 2
    assert [(check.name, check.passed) for check in report.checks] == [
        ("budget:accuracy", False)
    ] * 2
    assert "90.0%" in _render.render(report, "markdown") and "'1' is 1" in str(report)
    assert json.loads(_render.render(report, "json"))["runs"][0]["accuracy"]["low"] < 0.9
    assert next(csv.DictReader(_render.render(report, "csv").splitlines()))["accuracy"] == "0.9"


def test_the_filler_of_a_fixed_batch_is_not_counted(tmp_path):
    names = ["red", "green", "blue"]
    data = colour_folder(tmp_path, names)
    report = layerscope.bench(colour_classifier(batch=4), data=data, classes=names, **QUICK)
    assert (report.runs[0].accuracy.value, report.runs[0].accuracy.samples) == (0.9, 10)


def test_a_module_takes_its_input_from_a_shuffled_data_loader():
    torch = pytest.importorskip("torch")
    rows = torch.randn(21, 6, generator=torch.Generator().manual_seed(0))
    module = torch.nn.Linear(6, 3)
    labels = (module(rows).argmax(1) + (torch.arange(21) < 3)) % 3  # three of them are wrong
    loader = torch.utils.data.DataLoader(list(zip(rows, labels, strict=True)), 4, shuffle=True)
    report = layerscope.bench(module, data=loader, **QUICK)
    assert report.runs[0].accuracy.value == pytest.approx(18 / 21) and report.totals.macs == 18
    unlabelled = torch.utils.data.DataLoader(rows, 4, shuffle=True)
    runs = layerscope.bench(module, data=unlabelled, runtime="torch,onnxruntime", **QUICK).runs
    assert [run.accuracy.value for run in runs] == [1, 1]


@pytest.mark.parametrize(
    ("weights", "max_drop", "drop"),
    [(np.eye(3) * 3, "1%", 0), (np.eye(3)[[0, 2, 1]], None, 0.6)],
    ids=["far apart with the same answers", "equal on the first sample only"],
)
def test_the_drop_decides_in_place_of_the_distance(weights, max_drop, drop, net, photos):
    other = colour_classifier(weights=weights)
    report = layerscope.compare(net, other, data=photos, max_drop=max_drop, **QUICK)
    assert [run.accuracy.value for run in report.runs] == pytest.approx([0.9, 0.9 - drop])
    assert [(check.name, check.passed) for check in report.checks] == [("accuracy", not drop)]


def test_a_lossy_export_is_not_passed_without_data(photos, tmp_path):
    net = saved(colour_classifier(weights=np.eye(3) / 3 + 0.01), tmp_path / "net.onnx")
    options = {"runtime": "onnxruntime", "output": tmp_path / "small.onnx", "int8": True}
    text = str(layerscope.export(net, **options))
    assert "passed" not in text and "not checked" in text and "--data" in text
    report = layerscope.export(net, data=photos, calibration=photos, **options)
    assert [(check.name, check.passed) for check in report.checks] == [("accuracy", True)]
    assert report.runs[0].accuracy.samples == 8  # the other two went to calibration


def test_the_users_function_gets_the_outputs_and_the_label(net, photos, tmp_path):
    code = "def hit(outputs, label):\n    return outputs['logits'].argmax() == int(label)\n"
    (tmp_path / "own_metrics.py").write_text(f"{code}def broken(outputs, label):\n    1 / 0\n")
    report = layerscope.bench(net, data=photos, metric=f"{tmp_path}/own_metrics.py:hit", **QUICK)
    assert report.runs[0].accuracy.value == 0.9
    with pytest.raises(LayerscopeError, match=r"metrics\.py:broken raised ZeroDiv.*0\.png"):
        layerscope.bench(net, data=photos, metric=f"{tmp_path}/own_metrics.py:broken", **QUICK)


def test_a_damaged_image_stops_the_run_with_its_name(net, tmp_path):
    (colour_folder(tmp_path / "photos") / "2" / "last.jpg").write_bytes(b"no image")
    with pytest.raises(LayerscopeError, match=r"last\.jpg") as refusal:
        layerscope.bench(net, data=tmp_path / "photos", **QUICK)
    assert refusal.value.exit_status == 2


def test_no_output_replaces_a_sample(net, tmp_path):
    image = save_image(tmp_path / "photos" / "a.png")
    for flag in ("data", "calibration"):
        with pytest.raises(LayerscopeError, match="would be overwritten"):
            options = {"int8": True, flag: image.parent}
            layerscope.export(net, runtime="onnxruntime", output=image, **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"metric": "top1"}, "--metric needs samples"),
        ({"budget": "accuracy=95%"}, "needs samples"),
        ({"data": [np.ones((3, 4, 4))], "budget": "accuracy=95"}, "percentage such as 95%"),
        ({"data": [np.ones((3, 4, 4))], "metric": "bleu"}, "not a metric"),
        ({"data": "missing.npz"}, "does not exist"),
    ],
)
def test_bad_options_are_refused(options, words, net):
    with pytest.raises(LayerscopeError, match=words):
        layerscope.bench(net, **options, **QUICK)


@pytest.mark.parametrize(("given", "value"), [("sr=16000", 16000), ("sr=0", 0), ("sr=2.5", 2.5)])
def test_a_declared_scalar_takes_a_value(given, value):
    from layerscope import _readers
    from layerscope._request import Source

    net = model([node("Neg", ["sr"], ["y"])], {"sr": []}, {"y": []})
    assert _readers.feeds(_readers.load(Source.of(net, given, {}), run=True))["sr"] == value

"""`--chip` with a profile, in each command that takes it."""

import csv
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import layerscope
from layerscope import LayerscopeError, _readers, _render
from layerscope._analysis.prediction.catalog import find_profile, list_boards
from layerscope._api.doctor import doctor
from layerscope._measure.expectations import add_expectations
from layerscope._records import Kernel, Latency, Run
from layerscope._request import Source
from tests.models import products, with_unknown_operator
from tests.prediction.parts import CONV_US, PROFILE, RELU_US, conv_relu, save_profile

TOTAL_US = CONV_US + RELU_US
RELEASED = sorted(Path(__file__).with_name("released").glob("*.json"))


@pytest.fixture
def chip(tmp_path):
    return save_profile(tmp_path / "paper.json")


@pytest.fixture
def model(tmp_path):
    return conv_relu(tmp_path / "net.onnx")


def text_of(report):
    return " ".join(_render.render(report, "markdown").split())


def test_the_time_its_interval_and_each_layer(model, chip, tmp_path):
    report = layerscope.summary(model, chip=chip)
    (saved,) = report.to_dict()["models"]
    figures = [saved["prediction"][key] for key in ("latency_us", "low_us", "high_us")]
    assert figures == pytest.approx([TOTAL_US, TOTAL_US / 1.25, TOTAL_US * 1.25])
    assert (saved["prediction"]["source"], saved["prediction"]["unfamiliar"]) == (
        "round numbers",
        [],
    )
    times = {layer["path"]: layer["predicted_us"] for layer in saved["layers"]}
    assert times == pytest.approx({"": TOTAL_US, "conv": TOTAL_US, "relu": 0})
    assert not report.runs
    assert text_of(report).count("predicted to take 336 µs (269 µs to 420 µs) on paper") == 1
    report.save(tmp_path / "report.json")
    assert layerscope.load(tmp_path / "report.json") == report


def test_a_module_gets_the_time_of_its_export(chip):
    nn = pytest.importorskip("torch.nn")
    module = nn.Sequential(nn.Conv2d(8, 12, 3, padding=1), nn.ReLU(inplace=True), nn.Dropout())
    report = layerscope.summary(module, (1, 8, 16, 16), chip=chip, sort="time")
    assert report.models[0].prediction.latency_us == pytest.approx(TOTAL_US)


def test_an_unfamiliar_layer_is_named_and_widens_the_interval(chip, tmp_path):
    report = layerscope.summary(conv_relu(tmp_path / "sin.onnx", "Sin"), chip=chip)
    prediction, guess = report.models[0].prediction, 1 + 0.1 * 12 * 16 * 16
    assert prediction.unfamiliar == ("last",)
    assert prediction.latency_us == pytest.approx(TOTAL_US + guess)
    assert prediction.high_us == pytest.approx((TOTAL_US + 4 * guess) * 1.25)
    assert "unlike anything that was measured on paper" in text_of(report)
    large = layerscope.summary(conv_relu(tmp_path / "large.onnx", side=512), chip=chip)
    assert "conv" in large.models[0].prediction.unfamiliar


def test_a_budget_is_held_against_the_upper_end(model, chip, tmp_path):
    def passes(model, limit):
        (check,) = layerscope.summary(model, chip=chip, budget=f"latency={limit}us").checks
        return check.passed

    assert [passes(model, round(TOTAL_US * share)) for share in (1.2, 1.3)] == [False, True]
    assert not passes(with_unknown_operator(tmp_path / "odd.onnx"), 10**9)
    with pytest.raises(LayerscopeError, match="give --chip a profile"):
        layerscope.summary(model, chip="rk3588", budget="latency=1s")


def test_compare_runs_nothing(model, chip, tmp_path, monkeypatch):
    monkeypatch.setattr("layerscope._runtimes.prepare", None)
    large = conv_relu(tmp_path / "large.onnx", side=32)
    report = layerscope.compare(model, large, chip=chip, threads=1, max_regression="latency=5%")
    assert (report.runs, report.comparison.latency) == ((), None)
    change = next(change for change in report.comparison.totals if change.name == "predicted_us")
    assert (change.before, change.after) == pytest.approx((TOTAL_US, 4 * TOTAL_US - 30))
    assert [check.passed for check in report.checks] == [False]
    assert "predicted to be 3.9 times as slow" in text_of(report)
    assert "intervals overlap" in text_of(layerscope.compare(model, model, chip=chip))
    with pytest.raises(LayerscopeError, match="Leave out --threads"):
        layerscope.compare(model, large, chip=chip, threads=2)


def test_a_sweep_predicts_again_when_the_profile_changes(model, chip, tmp_path):
    models, store = [model, products(tmp_path / "dense.onnx")], tmp_path / "store"
    report = layerscope.sweep(models, chip=chip, store=store, jobs=1, budget="latency=200us")
    rows = list(csv.DictReader(_render.render(report, "csv").splitlines()))
    assert [float(row["predicted_us"]) for row in rows] == pytest.approx([TOTAL_US, 81.92])
    assert [check.passed for check in report.checks] == [False, True]
    save_profile(Path(chip), costs=PROFILE["costs"] | {"vector linear": {"macs": 0.001}})
    again = layerscope.sweep(models, command="bench", chip=chip, store=store, jobs=1)
    assert (again.runs, again.models[1].prediction.latency_us) == ((), pytest.approx(8.192))
    with pytest.raises(LayerscopeError, match="rk3588 has none"):
        layerscope.sweep(models, chip="rk3588")


def judged(tmp_path, times, **changes):
    """Judge a run of four equal layers, of which each is predicted to take 40.96 µs."""
    path = products(tmp_path / "four.onnx", "abcd")
    kernels = [
        Kernel(name, "MatMul", "matmul", time, (name,), operators=(index,))
        for index, (name, time) in enumerate(zip("abcd", times, strict=True))
    ]
    run = Run(path.name, "onnxruntime", threads=1, latency_us=Latency(sum(times)), kernels=kernels)
    report = layerscope.Report("profile", runs=(replace(run, **changes),))
    graph = _readers.read(_readers.load(Source(path), run=False))
    return add_expectations(report, graph, find_profile(save_profile(tmp_path / "paper.json")))


@pytest.mark.parametrize(
    ("times", "answer", "layers"),
    [
        ([20] * 4, "yes", []),
        ([45] * 4, "yes", []),
        ([55] * 4, "unlikely", []),
        ([200] * 4, "no", []),
        ([40, 400, 40, 40], "no", [("b",)]),
    ],
)
def test_is_this_normal(times, answer, layers, tmp_path):
    report = judged(tmp_path, times)
    assert report.runs[0].verdict.answer == answer
    assert [finding.layers for finding in report.findings] == layers
    assert "Predicted against measured" in _render.render(report, "html")


def test_a_noisy_run_or_one_with_other_settings_is_not_judged(tmp_path):
    assert judged(tmp_path, [400] * 4, noisy=True).runs[0].verdict is None
    other = judged(tmp_path, [400] * 4, threads=4)
    assert other.runs[0].verdict is None
    assert "is for onnxruntime with 1 thread in float32" in other.notes[0]


def test_profile_shows_both_times(model, chip):
    report = layerscope.profile(model, chip=chip, threads=1, runs=3)
    assert report.models[0].prediction.latency_us == pytest.approx(TOTAL_US)
    assert report.runs[0].noisy or "the prediction for paper" in report.runs[0].verdict.message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(PROFILE)[:200], "is damaged"),
        ("[]", "is damaged"),
        ("", "is empty"),
        ('{"schema": 1}', "a saved report, and not a profile"),
        (json.dumps(PROFILE | {"version": 2}), "has version 2.*Upgrade layerscope"),
        (json.dumps(PROFILE | {"channel_block": 0}), "is damaged.*channel_block"),
        (json.dumps(PROFILE | {"costs": {"linear": {"macs": -1}}}), "is damaged.*costs"),
        (json.dumps(PROFILE | {"costs": {"linear": {"macs": float("nan")}}}), "is damaged"),
        (json.dumps(PROFILE | {"costs": {"linear": {"mcs": 1}}}), "is damaged.*mcs"),
        (json.dumps(PROFILE | {"general_costs": {}}), "is damaged"),
        (json.dumps(PROFILE | {"precision": "int8"}), "is for int8, but the model is float32"),
    ],
)
def test_a_bad_profile_gets_a_clear_message(text, message, model, chip):
    Path(chip).write_text(text)
    with pytest.raises(LayerscopeError, match=message):
        layerscope.summary(model, chip=chip)


def test_another_precision_is_refused(model, chip, tmp_path):
    with pytest.raises(LayerscopeError, match="is for float32, but --precision says int8"):
        layerscope.summary(model, chip=chip, precision="int8")
    with pytest.raises(LayerscopeError, match="is for float32, but the model is float16"):
        layerscope.summary(conv_relu(tmp_path / "half.onnx", dtype=np.float16), chip=chip)


@pytest.mark.parametrize(("name", "encoding"), [("a.JSON", "utf-16"), ("board", "utf-8-sig")])
def test_a_profile_opens_as_editors_save_it(name, encoding, model, tmp_path):
    (tmp_path / name).write_text(json.dumps(PROFILE, indent=2), encoding, newline="\r\n")
    prediction = layerscope.summary(model, chip=tmp_path / name).models[0].prediction
    assert prediction.latency_us == pytest.approx(TOTAL_US)


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_a_released_profile_keeps_its_meaning(path, tmp_path):
    costs = json.loads(path.read_bytes())["costs"]
    weights = 64 * 64
    counts = {"calls": 1, "macs": weights, "weights": weights, "inputs": 64, "outputs": 64}
    expected = 2 * sum(costs["vector linear"].get(name, 0) * n for name, n in counts.items())
    report = layerscope.summary(products(tmp_path / "dense.onnx"), chip=path)
    expected += costs["model call"].get("calls", 0)
    assert report.models[0].prediction.latency_us == pytest.approx(expected, rel=0.001)


def test_the_boards_are_listed_with_their_errors_and_their_credit():
    boards = {profile.name: profile for profile in list_boards()}
    wanted = {"raspberry-pi-4", "raspberry-pi-5", "rk3566-cpu", "rk3568-cpu", "rk3588-cpu"}
    assert wanted <= boards.keys() == {item.name for item in doctor()["profiles"]}
    assert all(p.errors.median <= 0.2 and "Tencent/ncnn" in p.source for p in boards.values())
    manual = (Path(__file__).parents[2] / "docs" / "predict.md").read_text(encoding="utf-8")
    assert {n.removesuffix("-1-thread") for n in boards} <= set(re.findall("`(.+?)`", manual))


def test_chip_names_keep_their_meaning(model):
    npu, pi = (layerscope.summary(model, chip=name) for name in ("rk3588", "pi5"))
    assert (npu.models[0].prediction, npu.roofline.chip) == (None, "rk3588")
    assert pi.models[0].prediction.chip == pi.roofline.chip == "raspberry-pi-5"
    quantised = layerscope.summary(model, chip="pi5", precision="int8")
    assert (quantised.models[0].prediction, quantised.roofline.precision) == (None, "int8")


def test_a_board_predicts_the_time_that_was_published_for_it(shared, tmp_path):
    """ncnn lists ResNet-18 at 122.27 ms on a Raspberry Pi 4. Here it is torchvision's graph."""
    prediction = layerscope.summary("torchvision:resnet18", chip="rpi4").models[0].prediction
    assert prediction.low_us < 122_270 < prediction.high_us
    assert prediction.unfamiliar == ()
    log = tmp_path / "benchncnn.log"
    log.write_text("num_threads = 4\n resnet18  min =  600.00  max =  610.00  avg =  605.00\n")
    model = shared / "ncnn-published" / "models" / "resnet18.param"
    report = layerscope.explain(log, model=model, input="1x3x224x224", chip="raspberry-pi-4")
    assert report.runs[0].verdict.answer == "no"

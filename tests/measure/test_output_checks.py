"""A sound conversion is never called wrong, and one that can't be judged says so."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import layerscope
from layerscope import _readers
from layerscope._analysis.outputs.comparison import outputs_check
from layerscope._measure.output_checks import check_outputs, reference_outputs
from layerscope._request import Source

BOXES = np.random.default_rng(0).uniform(0, 320, (6, 4)).astype("float32")
SCORES = np.array([0.9, 0.7, 0.5, 0.5, 0.5, 0.2], "float32")
EQUAL = np.full(6, 0.5, "float32")
LABELS = np.arange(6)
AMONG_TIES, ACROSS_RANKS = [0, 1, 4, 2, 3, 5], [1, 0, 2, 3, 4, 5]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def verdict(expected, actual, function=lambda x: x.topk(2)):
    source = _readers.load(Source.of(Calling(function), (1, 4), {}), run=True)
    expected, actual = ({f"y{n}": a for n, a in enumerate(side)} for side in (expected, actual))
    checks, warnings = check_outputs("m", source, expected, actual, "float32", Path())
    return [check.passed for check in checks], " ".join(warnings)


def as_lists(boxes, scores, labels):
    return [boxes, scores, labels]


def as_table(boxes, scores, labels):
    return [np.column_stack([boxes, scores, labels % 3]).astype("float32")[None]]


forms = pytest.mark.parametrize("form", [as_lists, as_table])


@forms
def test_tied_rows_may_change_places(form):
    actual = form(BOXES[AMONG_TIES], SCORES, LABELS[AMONG_TIES])
    passed, warning = verdict(form(BOXES, SCORES, LABELS), actual)
    assert passed == [True] and "inconclusive: 3 of the 6" in warning


@forms
def test_where_all_tie_other_rows_and_fewer_may_be_kept(form):
    actual = form(BOXES[:5] / 2, EQUAL[:5], LABELS[1:])
    passed, warning = verdict(form(BOXES, EQUAL, LABELS), actual)
    assert passed == [True] and "inconclusive" in warning


@forms
@pytest.mark.parametrize(
    ("scores", "actual"),
    [
        (SCORES, (BOXES * 1.1, SCORES, LABELS)),
        (SCORES, (BOXES[ACROSS_RANKS], SCORES, LABELS[ACROSS_RANKS])),
        (SCORES, (BOXES, SCORES * 0.9, LABELS)),
        (SCORES, (BOXES[:2], SCORES[:2], LABELS[:2])),
        (EQUAL, (BOXES[::-1], EQUAL * 0.9, LABELS)),
        (EQUAL, (BOXES[:0], EQUAL[:0], LABELS[:0])),
    ],
)
def test_ties_excuse_nothing_else(form, scores, actual):
    assert verdict(form(BOXES, scores, LABELS), form(*actual)) == ([False], "")


@pytest.mark.parametrize(("step", "passed"), [(1 / 255, True), (320 / 255, False)])
def test_scores_that_int8_rounded_away_are_not_hidden_by_coordinates(step, passed):
    table = np.column_stack([BOXES, SCORES / 2]).T[None]
    rounded = np.column_stack([BOXES.round(), (SCORES / 2 / step).round() * step]).T
    assert outputs_check("m", {"y": table}, {"y": rounded}, "int8").passed is passed


def test_a_constant_output_is_no_ranking_in_a_model_that_ranks_nothing():
    assert verdict([BOXES, EQUAL], [-BOXES, EQUAL], torch.relu) == ([False], "")


def test_no_detections_are_no_evidence_unless_the_conversion_has_some():
    passed, warning = verdict([BOXES[:0]], [BOXES[:0]])
    assert passed == [] and "not checked" in warning
    assert verdict([BOXES[:0]], [BOXES])[0] == [False]


@pytest.mark.parametrize(("function", "passed"), [(torch.sigmoid, True), (torch.relu, False)])
def test_only_a_sigmoid_may_round_near_zero(function, passed):
    mask = np.array([[0, 1, 2, 1]], "float32") * 2**-24
    assert verdict([mask], [mask[:, ::-1]], function)[0] == [passed]


def test_zeros_agree_with_a_warning():
    passed, warning = verdict([0 * BOXES], [0 * BOXES])
    assert passed == [True] and "says little" in warning


@pytest.mark.parametrize(("gain", "warned"), [(1e-6, True), (1.0, False)])
def test_a_signal_that_random_weights_let_fade_is_warned_of(gain, warned, tmp_path):
    source = _readers.load(Source.of(Calling(lambda x: gain * x + 1), (1, 4), {}), run=True)
    source = replace(source, random_weights=True)
    outputs = reference_outputs(source, tmp_path)
    _, warnings = check_outputs("m", source, outputs, outputs, "float32", tmp_path)
    assert any("hardly depend" in warning for warning in warnings) is warned


def test_one_tensor_given_twice_is_exported_as_two_inputs(tmp_path):
    class Two(torch.nn.Module):
        def forward(self, a, b):
            return a - 2 * b

    x, path = torch.ones(1, 2), tmp_path / "m.onnx"
    layerscope.export(Two(), args=(x, x), runtime="onnxruntime", output=path)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"a": 7 * x.numpy(), "b": x.numpy()})
    assert y.tolist() == [[5, 5]]


def test_a_model_that_draws_random_numbers_is_not_called_wrong():
    model = Calling(lambda x: x + torch.randn_like(x))
    report = layerscope.bench(model, (1, 8), runtime="onnxruntime", runs=2, warmup=0)
    assert not report.checks and "draws random numbers" in " ".join(report.runs[0].warnings)


def test_a_tie_in_a_real_top_k_is_not_called_wrong(tmp_path):
    model = Calling(lambda x: tuple((x * 0 + 1).topk(5)))
    path = tmp_path / "m.onnx"
    report = layerscope.export(model, (1, 2000), runtime="onnxruntime", output=path)
    assert report.checks[0].passed and "5 of the 5" in report.warnings[0]


def test_a_text_model_in_int8_is_checked_on_ordinary_tokens(tmp_path):
    """A special token has one huge value, beside which int8 rounds all that matters to 0."""
    table, weight = np.random.default_rng(0).standard_normal((2, 256, 64), "float32")
    spike, weight[0] = np.eye(64, dtype="float32")[0] * 1e4, 0
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
    g (int64[1,8] input_ids) => (float[1,8,64] y) <int64[1] last = {2}, int64 few = {100}> {
        ordinary = Gather(table, input_ids)
        ids = Unsqueeze(input_ids, last)
        is_special = Less(ids, few)
        spikes = Where(is_special, spike, ordinary)
        rows = Add(ordinary, spikes)
        y = MatMul(rows, weight)
    }""")
    stored = {"table": table, "weight": weight[:64], "spike": spike}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in stored.items())
    onnx.save(model, source := tmp_path / "text.onnx")

    def check(**options):
        options |= {"runtime": "onnxruntime", "output": tmp_path / "int8.onnx", "int8": True}
        return layerscope.export(source, **options).checks[0].passed

    assert not check(input=np.zeros((1, 8), "int64"))
    assert check()

from dataclasses import replace

import pytest

import layerscope
from layerscope._records import Ratio
from layerscope._render import render
from tests.models import products
from tests.render import reports


def first_line(report):
    return render(report, "table").splitlines()[0]


@pytest.fixture(autouse=True)
def no_wrapping(monkeypatch):
    monkeypatch.setenv("COLUMNS", "")


@pytest.mark.parametrize(
    ("after_us", "ratio", "expected"),
    [
        (2000, reports.FOUR_TIMES, "is 4.0 times as fast as a.onnx (8.00 ms to 2.00 ms)"),
        (10000, Ratio(1.26, 1.2, 1.3, "slower"), "is 1.25 times as slow as a.onnx (8.00 ms to 10"),
        (7900, Ratio(0.99, 0.9, 1.1, "no measurable difference"), "is not measurably faster"),
        (8000, Ratio(0.5, 0.45, 0.55, "faster"), "is 2.0 times as fast as a.onnx, when timed in"),
        (2000, None, "takes 2.00 ms, against 8.00 ms for a.onnx"),
    ],
)
def test_a_ratio_agrees_with_the_times_beside_it(after_us, ratio, expected):
    assert first_line(reports.compared(True, after_us, ratio)).startswith(f"b.onnx {expected}")


@pytest.mark.parametrize(
    ("effect", "expected"),
    [
        ("rounding", "with the same outputs"),
        ("calibrate", "but its outputs differ by 34.0%"),
        ("retrain", "needs retraining"),
    ],
)
def test_optimize_says_what_happened_to_the_outputs(effect, expected):
    assert expected in first_line(reports.optimised(effect))


def test_optimize_says_when_nothing_was_faster():
    report = reports.optimised()
    candidates = [replace(row, chosen=row.name == "original") for row in report.candidates]
    assert "The model is unchanged" in first_line(replace(report, candidates=tuple(candidates)))


def test_a_failed_budget_comes_before_the_result(tmp_path):
    report = layerscope.summary(products(tmp_path / "m.onnx"), budget="macs=1K")
    failure, result = render(report, "table").splitlines()[:2]
    assert failure.startswith("A check failed") and "8,192 is over 1,000" in failure
    assert result.endswith("has 8.19K parameters and needs 8.19K MACs.")
    assert render(report, "markdown").startswith("**A check failed")


def test_a_table_of_runs_names_the_fastest_and_the_slowest():
    line = first_line(reports.swept())
    assert "net7.onnx has the lowest latency, 996 µs" in line
    assert "net0.onnx has the highest, 1.00 ms" in line


def test_accuracy_is_part_of_the_answer():
    assert first_line(reports.scored()).endswith("top1 is 90.0% to 98.0%, and 95.0% for small.")
    large, _, small = reports.scored().runs
    line = first_line(replace(reports.optimised("calibrate"), runs=(large, small)))
    assert "top1 is 95.0% (94.0% to 96.0%) on 500 samples, against 98.0% before" in line


def test_a_language_model_is_answered_in_tokens():
    assert first_line(reports.generating()) == (
        "lm on torch (prompt 128) generates 40 tokens a second, and its first token takes 50.0 ms. "
        "The slowest of 2 such rows is torch (prompt 1024), with 25 tokens a second."
    )

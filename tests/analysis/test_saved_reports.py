from dataclasses import replace

import numpy as np
import pytest

import layerscope
from layerscope import Report
from layerscope._records import Model, Run, Totals
from tests.clock import fake_run


def table(*runs):
    return Report("sweep", runs=runs)


def run(time_us, name="m", **fields):
    return replace(fake_run(np.random.default_rng(0), time_us, name), **fields)


def gate(a, b):
    return layerscope.compare(a, b, max_regression="5%").checks


@pytest.mark.parametrize(
    ("before", "after", "passed", "conclusive"),
    [
        (run(100), run(120), True, False),  # a machine drifts by as much
        (run(100), run(150), False, True),
        (run(100), run(70), True, True),
        (run(100), run(175, noisy=True), True, False),
        (run(100), run(400, noisy=True), False, True),
        (run(175, noisy=True), run(120), True, False),  # the busy machine may hide a regression
    ],
)
def test_runs_from_different_times_allow_for_drift(before, after, passed, conclusive):
    (check,) = gate(table(before), table(after))
    assert (check.passed, check.conclusive) == (passed, conclusive)
    assert ("can't tell" in check.message) != conclusive


@pytest.mark.parametrize(
    "after",
    [[Run("b", "unknown", error="truncated")], [Run("b", "onnxruntime", "cpu", 1)], []],
    ids=["fails", "has no time", "is gone"],
)
def test_a_model_that_lost_its_result_is_a_regression(after):
    checks = gate(table(run(100, "a"), run(100, "b")), table(run(100, "a"), *after))
    (failed,) = [check for check in checks if not check.passed]
    assert "b" in failed.subject.removeprefix("B: ").split()


def test_a_model_that_can_no_longer_be_counted_is_a_regression_and_a_mended_one_is_not():
    good = [Model(name, totals=Totals(params=1, macs=1)) for name in "ab"]
    whole, broken = (Report("sweep", (good[0], b)) for b in (good[1], Model("b", error="cut")))
    assert [check.message for check in gate(whole, broken) if not check.passed] == [
        "it worked before and fails now: cut"
    ]
    assert all(check.passed for check in gate(broken, whole))

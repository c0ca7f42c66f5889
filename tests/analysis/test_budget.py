import pytest
from torch import nn

import layerscope
from layerscope._analysis.budget import parse_budget
from layerscope._analysis.memory import estimate
from layerscope._records import Decoding, Model, Port, Totals
from tests.models import products, with_unknown_operator

MACS = 2 * 64 * 64
MEMORY = 4 * (2 * 64 * 64 + 2 * 64)  # the weights, and two rows alive at once


def test_units():
    text = "macs=2G, params=1.1m,flops=3T,latency=20ms,memory=100MB"
    assert parse_budget(text, timed=True) == {
        "macs": 2e9,
        "params": 1_100_000,
        "flops": 3e12,
        "latency": 20_000,
        "memory": 1e8,
    }
    assert parse_budget({"memory": "2MiB", "macs": 5}, timed=False) == {"memory": 2**21, "macs": 5}


@pytest.mark.parametrize("text", ["", "macs", "macs=-1", "speed=2", "latency=20", "macs=2ms"])
def test_a_bad_budget_shows_a_good_one(text):
    with pytest.raises(layerscope.LayerscopeError, match="macs=2G"):
        parse_budget(text, timed=True)


@pytest.mark.parametrize(
    ("budget", "passed"),
    [
        (f"macs={MACS}", True),
        (f"macs={MACS - 1}", False),
        ("params=8K", False),
        (f"memory={MEMORY}", True),
        (f"memory={MEMORY - 1}", False),
    ],
)
def test_limits_are_exact(tmp_path, budget, passed):
    (check,) = layerscope.summary(products(tmp_path / "m.onnx"), budget=budget).checks
    assert check.passed is passed
    assert ("weights plus peak activations" in check.message) == budget.startswith("memory")


def test_a_lower_bound_does_not_pass(tmp_path):
    path = with_unknown_operator(tmp_path / "m.onnx")
    macs, params = layerscope.summary(path, budget="macs=1G,params=1G").checks
    assert (macs.passed, params.passed) == (False, True)
    assert "lower bound" in macs.message


def test_latency_needs_a_measurement(tmp_path):
    with pytest.raises(layerscope.LayerscopeError, match="bench or profile"):
        layerscope.summary(products(tmp_path / "m.onnx"), budget="latency=1s")


def test_measured_figures_are_held_for_each_batch(tmp_path):
    path = products(tmp_path / "m.onnx", batch="N")
    report = layerscope.bench(path, batch=[1, 4], runs=3, budget="latency=9s,memory=1MB,macs=10K")
    assert [check.passed for check in report.checks] == [True, True, False, False, True, False]
    assert "measured peak" in report.checks[2].message
    assert [report.model_of(run).totals.macs for run in report.runs] == [MACS, 4 * MACS]


def test_checks_tell_their_rows_apart_and_failures_stand_out(tmp_path):
    path = products(tmp_path / "m.onnx", batch="N")
    report = layerscope.bench(
        path, threads="1,2", batch="1,4", runs=1, budget=f"latency=9s,memory=9G,macs={MACS}"
    )
    assert len({check.subject for check in report.checks if check.name == "budget:latency"}) == 4
    listed = str(report).partition("Checks\n")[2].splitlines()
    assert listed[0].split()[:3] == ["passed", "9", "checks"]
    assert listed[1].split()[:4] == ["FAILED", "m.onnx:", "macs", f"{4 * MACS:,}"]


@pytest.mark.parametrize(
    ("precision", "needed"), [("fp16", MEMORY // 2), ("int4", 64 * 64 + 2 * 2 * 64)]
)
def test_memory_is_estimated_in_the_chosen_precision(tmp_path, precision, needed):
    path = products(tmp_path / "m.onnx")
    for limit in (needed, needed - 1):
        report = layerscope.summary(path, precision=precision, budget={"memory": limit})
        assert report.checks[0].passed == (limit == needed)


def test_memory_includes_the_state_of_training():
    weights, row = 4 * 8 * 8, 4 * 5 * 8
    needed = 4 * weights + 2 * row + row  # with gradients and two moments; the input is saved
    for limit in (needed, needed - 1):
        layer = nn.Linear(8, 8, bias=False)
        report = layerscope.summary(layer, (5, 8), train=True, budget={"memory": limit})
        assert report.checks[0].passed == (limit == needed)


@pytest.mark.parametrize(("returned", "total"), [(0, 100 + 50 + 40), (10, 100 + 50)])
def test_the_key_value_cache_is_counted_once(returned, total):
    model = Model(
        "m",
        outputs=(Port("logits", (20,), "float32"), Port("cache", (returned,), "float32")),
        totals=Totals(weight_bytes=100, peak_activation_bytes=50),
        decoding=Decoding(5, 40, 0, 0),
    )
    assert estimate(model).total == total

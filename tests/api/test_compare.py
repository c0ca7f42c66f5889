import json
from dataclasses import replace

import numpy as np
import pytest

import layerscope
from layerscope import LayerscopeError, Report
from layerscope._cli.output import exit_status
from layerscope._measure import model_comparison as api
from layerscope._measure.latency import Measurement
from layerscope._records import Change, Kernel, Model, Run, Totals, Uncounted
from tests.analysis.parts import ncnn_log
from tests.clock import fake_run
from tests.onnx.test_rewrites import program
from tests.optimizer.graphs import model, node, normal, saved, session


def mlp(hidden=8, activation="Relu", inputs=4, batch=1):
    nodes = [
        node("MatMul", ["x", "first.weight"], ["h"], name="/first/MatMul"),
        node(activation, ["h"], ["a"], name=f"/act/{activation}"),
        node("MatMul", ["a", "last.weight"], ["y"], name="/last/MatMul"),
    ]
    weights = {"first.weight": normal(inputs, hidden), "last.weight": normal(hidden, 2)}
    return model(nodes, {"x": [batch, inputs]}, {"y": [batch, 2]}, weights)


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """On a fake clock, where B takes `ratio` times A's time."""
    reference = api.reference_outputs

    def outputs(loaded, folder):  # spares a process for each
        if loaded.format != "onnx":
            return reference(loaded, folder)
        opened = session(loaded.path)
        names = [port.name for port in opened.get_outputs()]
        return dict(zip(names, opened.run(None, api.read_feeds(loaded)), strict=True))

    def run(a, b, *arguments, ratio=1.0, noise=0.01, **flags):
        random = np.random.default_rng(0)

        def timed(jobs, schedule):
            return [
                [Measurement(fake_run(random, time, job.loaded.name, noise)) for _ in range(4)]
                for job, time in zip(jobs, (100, 100 * ratio), strict=True)
            ]

        monkeypatch.setattr(api, "measure_side_by_side", timed)
        monkeypatch.setattr(api, "reference_outputs", outputs)
        given = {"a.onnx": a, "b.onnx": b}
        paths = [
            saved(m, tmp_path / n) if hasattr(m, "opset_import") else m for n, m in given.items()
        ]
        return layerscope.compare(*paths, *arguments, **flags)

    return run


def failed(report):
    return [check.name for check in report.checks if not check.passed]


def test_what_changed_in_all_and_layer_by_layer(compare):
    comparison = compare(mlp(8), mlp(16, "Tanh"), ratio=2).comparison
    assert Change("params", 4 * 8 + 8 * 2, 4 * 16 + 16 * 2) in comparison.totals
    assert set(comparison.operators) == {Change("Relu", 1, 0), Change("Tanh", 0, 1)}
    layers = {layer.path: layer.changes for layer in comparison.layers}
    assert Change("macs", 32, 64) in layers["first"] and Change("params", 16, 32) in layers["last"]
    assert comparison.latency.verdict == "slower"


def test_outputs_that_differ_fail_unless_that_is_expected(compare):
    assert exit_status(compare(mlp(), mlp())) == 0
    report = compare(mlp(), mlp(activation="Tanh"))
    assert exit_status(report) == 1 and "--ignore-outputs" in report.checks[0].message
    assert compare(mlp(), mlp(activation="Tanh"), ignore_outputs=True).checks == ()


def test_outputs_are_matched_by_name(compare):
    a, b = (
        program("y=Relu x; z=Neg x", outputs={name: [None] * 4 for name in names})
        for names in ("yz", "zy")
    )
    assert [check.max_abs_error for check in compare(a, b).checks] == [0]


def test_outputs_with_nothing_in_them_neither_pass_nor_fail(compare):
    blank = program("e=Exp x; n=Neg e; y=Log n")
    report = compare(blank, blank)
    assert report.checks == () and "empty or NaN" in report.warnings[0]
    assert failed(compare(blank, program("y=Relu x"))) == ["outputs"]


def test_a_wide_interval_is_not_passed_off_as_no_change(compare):
    assert compare(mlp(), mlp()).warnings == ()
    assert "too noisy to rule out" in compare(mlp(), mlp(), ratio=1.3, noise=0.5).warnings[0]


def test_a_change_that_rounding_would_hide_is_shown(compare):
    assert "400K + 4" in str(compare(mlp(100_000), mlp(100_001), ignore_outputs=True))


def test_models_with_other_inputs_are_timed_but_not_matched(compare):
    report = compare(mlp(), mlp(inputs=6))
    assert exit_status(report) == 0 and "different inputs" in report.warnings[0]


def test_a_free_batch_follows_the_other_model(compare):
    report = compare(mlp(batch=3), mlp(batch="N"))
    assert [one.inputs[0].shape for one in report.models] == [(3, 4)] * 2
    assert [check.max_abs_error for check in report.checks] == [0]


def test_a_module_is_checked_against_its_export_and_random_weights_are_not(compare, tmp_path):
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(
        torch.nn.Linear(4, 8, False), torch.nn.ReLU(), torch.nn.Linear(8, 2, False)
    )
    net[0].weight.data, net[2].weight.data = (torch.tensor(normal(*s).T) for s in ((4, 8), (8, 2)))
    assert [check.passed for check in compare(net, mlp()).checks] == [True]
    (tmp_path / "fresh.py").write_text("import torch\ndef net(): return torch.nn.Linear(4, 2)\n")
    report = compare(mlp(), f"{tmp_path}/fresh.py:net")
    assert report.checks == () and "random" in report.notes[0]


@pytest.mark.parametrize(
    ("b", "ratio", "noise", "limit", "failures"),
    [
        (mlp(), 1.2, 0.01, "5%", ["regression:latency"]),
        (mlp(), 1.2, 0.01, 0.25, []),
        (mlp(), 1.02, 0.01, "0%", []),
        (mlp(9), 0.5, 0.01, "5%", ["regression:macs", "regression:params"]),
        (mlp(9), 0.5, 0.01, "12.5%", []),
        (mlp(9), 0.5, 0.01, "latency=5%,memory=1%", ["regression:memory"]),
    ],
)
def test_max_regression(b, ratio, noise, limit, failures, compare):
    report = compare(mlp(), b, ratio=ratio, noise=noise, max_regression=limit, ignore_outputs=True)
    assert failed(report) == failures and exit_status(report) == bool(failures)


@pytest.mark.parametrize("limit", ["5", 5, "-5%", "speed=5%", ""])
def test_a_limit_that_is_no_percentage_is_refused(limit):
    with pytest.raises(LayerscopeError, match="such as 5%"):
        layerscope.compare("a.onnx", "b.onnx", max_regression=limit)


def timed_report(*times, **fields):
    random = np.random.default_rng(1)
    runs = [replace(fake_run(random, t), threads=n, **fields) for n, t in enumerate(times, 1)]
    return Report("bench", runs=tuple(runs))


def test_saved_tables_are_held_row_by_row(tmp_path):
    timed_report(100, 60).save(tmp_path / "a.json")
    timed_report(100, 90).save(tmp_path / "b.json")
    report = layerscope.compare(tmp_path / "a.json", tmp_path / "b.json", max_regression="5%")
    assert [check.passed for check in report.checks] == [True, False]
    assert "threads 2" in report.checks[1].subject


def test_reports_from_different_machines_get_a_warning():
    a, b = (timed_report(100, environment={"processor": name}) for name in ("one", "two"))
    assert "processor differs" in layerscope.compare(a, b).warnings[0]


def test_logs_compare_by_kernel_and_get_no_verdict():
    def log(conv, relu):
        kernels = (
            Kernel("c", "Conv", "convolution", conv),
            Kernel("r", "Relu", "activation", relu),
        )
        return Report(
            "explain", runs=(Run("m", "ncnn", reported_total_us=conv + relu, kernels=kernels),)
        )

    report = layerscope.compare(log(100, 50), log(200, 51), max_regression="5%")
    assert [(c.path, c.changes) for c in report.comparison.layers] == [
        ("c", (Change("time_us", 100, 200),))
    ]
    assert report.comparison.latency is None and failed(report) == ["regression:latency"]


def test_what_is_unknown_or_a_lower_bound_does_not_pass():
    whole = Report("summary", (Model("m", totals=Totals(params=1, macs=10)),))
    partial = Report("summary", (replace(whole.models[0], uncounted=(Uncounted("Op", 1),)),))
    assert failed(layerscope.compare(whole, partial, max_regression="5%")) == ["regression:macs"]
    assert failed(layerscope.compare(whole, whole, max_regression="latency=5%"))
    assert failed(layerscope.compare(whole, timed_report(100), max_regression="5%"))


def test_a_report_is_not_compared_with_a_model(tmp_path):
    with pytest.raises(LayerscopeError, match="Give two models"):
        layerscope.compare(timed_report(100), saved(mlp(), tmp_path / "m.onnx"))
    with pytest.raises(LayerscopeError, match="nothing is run"):
        layerscope.compare(timed_report(100), timed_report(100), threads=2)


def test_the_command_on_a_real_clock(cli, tmp_path):
    path = saved(mlp(), tmp_path / "m.onnx")
    done = cli("compare", path, path, "--runs", 12, "--warmup", 1, "--save", tmp_path / "r.json")
    assert done.returncode == 0, done.stderr
    assert "m.onnx (B) is" in done.stdout and "95% interval" in done.stdout
    report = json.loads((tmp_path / "r.json").read_text())
    assert [len(run["samples_us"]) for run in report["runs"]] == [12, 12]
    assert report["checks"][0]["max_abs_error"] == 0


def test_logs_with_no_total_are_compared_by_their_kernels(tmp_path):
    def explained(milliseconds):
        rows = [("Convolution", "conv1", milliseconds), ("ReLU", "relu1", 1.0)]
        return layerscope.explain(ncnn_log(tmp_path / "net.log", rows))

    report = layerscope.compare(explained(1.0), explained(3.0), max_regression="5%")
    (change,) = report.comparison.totals
    assert (change.name, change.before, change.after) == ("kernel_sum_us", 2000, 4000)
    assert [check.passed for check in report.checks] == [False]
    assert layerscope.compare(explained(1.0), explained(1.0), max_regression="5%").checks[0].passed

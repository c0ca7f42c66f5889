"""`optimize --int8 --data`, on a classifier with one layer that int8 ruins."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

import layerscope
from layerscope import LayerscopeError
from layerscope._cli.output import exit_status
from layerscope._measure import accuracy
from layerscope._onnx.quantization.plan import Operator, Topology
from layerscope._optimizer.int8 import plans
from layerscope._optimizer.int8.saturation import find_weight_bits
from layerscope._optimizer.int8.savings import LayerTimes, Profile, Savings
from layerscope._records import Kernel
from layerscope._request import Target
from tests.onnx.test_quantization import parse
from tests.optimizer.graphs import normal, op_types, session

PROFILE = plans.PlanMaker._profile


def classifier():
    """The input of "fragile" is shifted by 30,000, so 8 bits keep nothing of it."""
    body = """first = MatMul(x, w0) far = Add(shift, first) wide = Relu(far)
        fragile = MatMul(wide, w1) near = Sub(fragile, back) y = MatMul(near, w2)"""
    rotation = np.linalg.qr(normal(16, 16))[0].astype("f")
    shift = np.full(16, 30000, "f")
    weights = {"w0": rotation, "w1": rotation.T, "w2": np.eye(16, dtype="f"), "shift": shift}
    proto = parse("(float[1,16] x) => (float[1,16] y)", body, back=shift @ rotation.T, **weights)
    for node in proto.graph.node:
        node.name = node.output[0]
    return proto


def samples(count, seed=0):
    labels = np.random.default_rng(seed).integers(16, size=count)
    return {"x": normal(count, 16, seed=seed) + 9 * np.eye(16, dtype="f")[labels], "labels": labels}


@pytest.fixture
def search(optimize, clock, tmp_path, monkeypatch):
    def in_process(job, timeout):
        """Spares each scoring the start of a process."""
        infer = onnxruntime.InferenceSession(job.files[0]).run

        def infer_each(calls):
            return ({"y": infer(None, feeds)[0]} for feeds in calls)

        return nullcontext(SimpleNamespace(job=job, infer_each=infer_each))

    def run(count=60, **flags):
        np.savez(tmp_path / "data.npz", **samples(count))
        return optimize(classifier(), data=tmp_path / "data.npz", **{"int8": True, **flags})

    monkeypatch.setattr(accuracy, "open_session", in_process)
    clock.cost = lambda ops: 1000 - 200 * ops.count("MatMulInteger")
    return run


def reasons(report):
    return {layer.name: layer.reason for layer in report.layer_precisions}


def test_only_the_fragile_layer_stays_in_float(search, tmp_path):
    report = search()
    assert reasons(report) == {"first": None, "fragile": "accuracy", "y": None}
    unseen, run = samples(50, seed=1), session(tmp_path / "out.onnx").run
    answers = [run(None, {"x": row[None]})[0].argmax() for row in unseen["x"]]
    assert answers == unseen["labels"].tolist() and exit_status(report) == 0
    figures = {
        row.name: report.runs[row.run].accuracy for row in report.candidates if row.run is not None
    }
    assert figures["original"].value == 1 and figures["original"].samples == 30
    assert figures["int8 in 3 of 3 layers"].value < 0.5
    assert "too few to be sure" in report.warnings[0]
    assert "int8 (2 of 3 layers" in str(report).splitlines()[-1]
    report.save(tmp_path / "r.json")
    assert layerscope.load(tmp_path / "r.json").layer_precisions == report.layer_precisions


def test_the_reported_samples_are_not_the_searched_ones(search, monkeypatch):
    scored, score = [], accuracy.Evaluator.score

    def spy(evaluator, job, part):
        scored.append(frozenset(part.numbers))
        return score(evaluator, job, part)

    monkeypatch.setattr(accuracy.Evaluator, "score", spy)
    search(keep_float="frag*")
    searched, held_out = scored
    assert not searched & held_out and len(searched | held_out) == 60


def test_keep_float_and_a_wide_limit(search):
    report = search(keep_float="first", max_drop="100%")
    assert reasons(report) == {"first": "requested", "fragile": None, "y": None}


def test_int8_that_is_no_faster_is_not_written_unless_applied(search, clock, tmp_path):
    clock.cost = lambda ops: 1000
    report = search(keep_float="fragile")
    assert report.output_precision == "float32" and reasons(report)["first"] == "speed"
    assert exit_status(report) == 0 and "no faster here" in report.warnings[0]
    search(apply="int8")
    assert op_types(tmp_path / "out.onnx").count("MatMulInteger") == 2


def test_a_search_that_ran_out_of_time_blames_no_layer(search, monkeypatch):
    calibrate = plans.PlanMaker.calibrate

    def use_up_the_time(maker, samples):
        calibrate(maker, samples)
        maker._store.deadline.reached = True

    monkeypatch.setattr(plans.PlanMaker, "calibrate", use_up_the_time)
    report = search(time_limit=1000)
    assert report.output_precision == "float32" and not report.layer_precisions
    assert "int8 was skipped, as the time limit was reached" in report.warnings[0]


def test_apply_that_the_limit_forbids_exits_1(search):
    report = search(apply="int8", keep_float="first,y")
    assert exit_status(report) == 1 and report.output_precision == "float32"


def test_float16_is_judged_by_the_data(search):
    report = search(int8=False, fp16=True, metric="cosine", max_drop="0.0001%")
    assert report.checks[0].name == "accuracy" and exit_status(report) == 1


def test_one_sample_cannot_be_split(search):
    with pytest.raises(LayerscopeError, match="has one sample"):
        search(count=1)


def test_apply_int8_on_a_float16_file(optimize, tmp_path):
    ports = "(float16[1,256] x) => (float16[1,256] y)"
    optimize(parse(ports, "y = MatMul(x, w)", w=normal(256, 256).astype("e")), apply="int8")
    assert (tmp_path / "out.onnx").stat().st_size < 1.1 * 256 * 256


def test_the_runtime_times_each_layer_in_both_precisions(search, monkeypatch):
    monkeypatch.setattr(plans.PlanMaker, "_profile", PROFILE)
    report = search(keep_float="fragile")
    assert [layer.saving_us is None for layer in report.layer_precisions] == [False, True, False]


def test_a_layer_must_pay_for_its_conversions():
    names = ("x", "a", "b", "float", "c")
    chain = [Operator(n, "conv", (s,), n) for s, n in (("x", "a"), ("a", "b"), ("float", "c"))]
    topology, macs = Topology(chain, frozenset("bc")), dict.fromkeys("abc", 10**6)
    before = Profile(300, dict.fromkeys("abc", 100))
    after = Profile(260, {"a": 40, "b": 90, "c": 70})  # 60 µs go to the four conversions
    savings = Savings.from_profiles(topology, dict.fromkeys(names, 100), macs, before, after)
    assert (savings.net("ab"), savings.net("c")) == pytest.approx((70 - 30, 30 - 30))
    slow = Savings(topology, savings.elements, savings.layers_us, edge_us=0.2)
    assert slow.prune(frozenset("abc")) == {"a", "b"}
    slower = Savings(topology, savings.elements, savings.layers_us, edge_us=0.4)
    assert slower.prune(frozenset("abc")) == set()


def test_an_activation_that_int8_does_not_fuse_is_charged_to_its_layer():
    graph = SimpleNamespace(ops=[SimpleNamespace(name=name) for name in ("conv", "gate", "pool")])

    def kernels(*rows):
        return [Kernel("", None, "other", time, operators=operators) for time, operators in rows]

    charge = LayerTimes({"conv"}).charge
    assert charge(kernels((100, (0, 1)), (7, (2,))), graph) == {"conv": 100}
    assert charge(kernels((30, (0,)), (90, (1,)), (7, (2,))), graph) == {"conv": 120}


def test_weights_have_7_bits_only_where_the_processor_saturates(tmp_path):
    ports = "(uint8[8,64] x) => (int32[8,64] y)"
    onnx.save(
        parse(ports, "y = MatMulInteger(x, w)", w=np.full((64, 64), 127, "i1")), tmp_path / "m"
    )
    (sums,) = onnxruntime.InferenceSession(tmp_path / "m").run(
        None, {"x": np.full((8, 64), 255, "u1")}
    )
    is_exact = sums[0, 0] == 64 * 255 * 127
    assert find_weight_bits(Target("onnxruntime"), tmp_path, None) == (8 if is_exact else 7)

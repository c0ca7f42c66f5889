import shlex
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layerscope
from layerscope._analysis.chips import find_chip
from layerscope._analysis.findings import RunContext, collect_findings
from layerscope._analysis.kernels import mark_activations
from layerscope._analysis.verdict import judge_run
from layerscope._logs.kinds import classify, is_inserted
from layerscope._measure.advice import find_traits
from layerscope._records import Kernel, Latency, Roofline, Run
from tests.analysis.parts import Net, conv_row, ncnn_log, rknn1_log, rknn2_log, row, rules

CONV = ("convolution", "CONVOLUTION")


def kernel(op, us, **more):
    kind, function = classify(op)
    return Kernel(op, op, kind, us, function=function, inserted=is_inserted(op), **more)


def found_in(runtime, *kernels, **fields):
    return collect_findings(
        RunContext(
            Run("net", runtime, kernels=mark_activations(kernels, None), **fields),
            find_traits(runtime),
            0,
        )
    )


@pytest.fixture
def of_rows(tmp_path):
    def explain(*rows, dtype="INT8", **flags):
        return layerscope.explain(rknn2_log(tmp_path / "net.log", rows, dtype), **flags)

    return explain


def test_quantising_is_bounded_by_the_peaks_and_the_bytes(of_rows):
    report = of_rows(conv_row(900), row("Add", 100), dtype="FLOAT16", chip="rk1808")
    (finding,) = report.findings
    assert finding.max_saving_us == pytest.approx(900 * 29 / 30 + 100 / 2)
    assert (finding.rule, finding.effect) == ("wrong-precision", "calibrate")


def test_quantising_is_not_advised_against_the_evidence(tmp_path, of_rows):
    log = rknn1_log(tmp_path / "fast.log", [(*CONV, 5000)] * 2)
    assert not layerscope.explain(log, chip="rk1808", precision="int8").findings
    assert not layerscope.explain(log, chip="rk1808").findings
    assert not layerscope.explain(log, chip="rk1808", precision="fp16", macs="2G").findings
    assert not of_rows(conv_row(100), row("exSDPAttention", 900), dtype="FLOAT16").findings
    assert not found_in("onnxruntime", kernel("Conv", 100), precision="float32")


@pytest.mark.parametrize(
    ("runtime", "unit", "flags"),
    [
        ("onnxruntime", "CPU", "--apply mish-sigmoid"),
        ("onnxruntime", "GPU", "--replace mish=relu"),
        ("rknn2", "NPU", "--replace mish=relu"),
    ],
)
def test_a_mish_of_three_kernels_is_one_layer_and_advised_by_target(runtime, unit, flags):
    times = {"Conv": 300, "ReorderOutput": 50, "Softplus": 500, "Tanh": 100, "Mul": 50}
    (finding,) = found_in(runtime, *(kernel(op, us, unit=unit) for op, us in times.items()))
    assert "650 µs (65.0% of the time) in 1 layer." in finding.message
    assert (finding.kernels, finding.max_saving_us) == ((2, 3, 4), 650)
    assert finding.command.endswith(flags)


@pytest.mark.parametrize(("gate", "function"), [((1, 8, 4, 4), "silu"), ((1, 8, 1, 1), None)])
def test_a_squeeze_and_excitation_gate_is_no_silu(gate, function):
    full = (1, 8, 4, 4)
    sigmoid = kernel("Sigmoid", 1, output_shapes=(gate,))
    product = kernel("Mul", 1, input_shapes=(full, gate), output_shapes=(full,))
    assert mark_activations([sigmoid, product], None)[1].function == function


def test_a_fused_silu_is_named_without_a_promise(of_rows):
    (finding,) = of_rows(conv_row(500, op="ConvExSwish"), conv_row(100)).findings
    assert (finding.max_saving_us, finding.effect) == (None, "retrain")


def test_a_cut_log_promises_no_saving(tmp_path):
    rows = [(*CONV, 500), ("mish", "unknown", 500), (*CONV, 500)]
    report = layerscope.explain(rknn1_log(tmp_path / "cut.log", rows, cut=True))
    (finding,) = report.findings
    assert (finding.max_saving_us, finding.max_speedup) == (None, None)
    assert "of the rows shown" in finding.message and "Can't tell" in str(report)


def test_a_cpu_operator_splits_the_graph(of_rows):
    (finding,) = of_rows(conv_row(300), row("Erf", 400, unit="CPU"), conv_row(300)).findings
    assert (finding.rule, finding.max_saving_us) == ("cpu-fallback", 400)
    assert "Erf" in finding.message and "2 parts" in finding.message
    assert not of_rows(conv_row(990), row("Softmax", 10, unit="CPU")).findings


def test_the_last_reshape_of_each_output_is_no_fallback():
    reshape = replace(kernel("Reshape", None, unit="CPU"), kind="copy")  # as RKNN 2's are
    head = [kernel("Conv", None, unit="NPU"), reshape, kernel("OutputOperator", None, unit="CPU")]
    assert not found_in("rknn2", *head, *head)
    assert found_in("rknn2", *head[:2], *head)[0].kernels == (1,)


def test_operators_between_a_delegates_rows_are_a_fallback():
    inside = kernel("TfLiteGpuDelegateV2", 400, unit="GPU", details={"delegated": 1.0})
    outside = kernel("GATHER", 200, unit="CPU", details={"delegated": 0.0})
    (finding,) = found_in("litert", inside, outside, inside)
    assert (finding.rule, finding.kernels) == ("cpu-fallback", (1,))


def test_copies_are_exact_to_merge_only_if_they_rearrange(of_rows):
    (merge,) = of_rows(conv_row(600), row("Transpose", 250), row("Reshape", 150)).findings
    (concat,) = of_rows(conv_row(600), row("Concat", 400)).findings
    assert (merge.rule, merge.max_saving_us, merge.effect) == ("copy-overhead", 400, "exact")
    assert concat.effect == "depends"


def test_box_decoding_at_the_end_is_post_processing(of_rows):
    tail = [row(op, 40) for op in ("Sigmoid", "Mul", "Add", "Mul", "Concat")]
    (finding,) = of_rows(conv_row(800), *tail).findings
    assert (finding.rule, finding.max_saving_us) == ("post-processing", 200)


@pytest.mark.parametrize(("times", "saving"), [((25, 81, 169), 250), ((90, 91, 92), None)])
def test_a_pyramid_of_pools_is_told_from_a_chain(of_rows, times, saving):
    report = of_rows(conv_row(1000), *(row("MaxPool", us) for us in times))
    assert [finding.max_saving_us for finding in report.findings] == [saving] * bool(saving)


def test_slices_before_the_first_convolution_are_a_focus_layer(of_rows):
    report = of_rows(*[row("Slice", 10)] * 4, row("Concat", 10), conv_row(100), conv_row(850))
    assert rules(report) == ["focus-layer"]
    assert report.findings[0].command.endswith("--apply focus-conv")


def test_only_a_batchnorm_after_a_convolution_can_be_folded(tmp_path):
    def explain(*types):
        rows = [(op, f"layer{place}", 1.0) for place, op in enumerate(types)]
        return layerscope.explain(ncnn_log(tmp_path / "net.log", rows))

    (finding,) = explain("Convolution", "BatchNorm", "Scale", "ReLU").findings
    assert (finding.max_saving_us, "ncnnoptimize" in finding.advice) == (2000, True)
    assert not explain("Convolution", "Eltwise", "BatchNorm", "ReLU").findings


@pytest.mark.parametrize(("runtime", "end"), [("torch", "OUT.onnx"), ("ncnn", "fold-batchnorm")])
def test_exporting_a_torch_model_folds_its_batchnorm_unasked(runtime, end):
    (finding,) = found_in(runtime, kernel("Conv", 800), kernel("BatchNorm", 200))
    assert finding.command.endswith(end)


def test_channels_are_held_to_the_chips_own_multiples(of_rows):
    assert rules(of_rows(conv_row(500, 40, 20))) == ["misaligned-channels"]
    assert not of_rows(conv_row(500, 3, 20)).findings
    assert not of_rows(conv_row(500, 32, 16), chip="rk3568").findings
    assert rules(of_rows(conv_row(500, 32, 16), chip="rk3588")) == ["misaligned-channels"]


def test_memory_cycles_far_above_the_npus_are_reported(of_rows):
    report = of_rows(conv_row(600, cycles=(900, 100)), conv_row(400, cycles=(100, 400)))
    assert [(one.rule, one.max_saving_us) for one in report.findings] == [("memory-bound", 600)]
    assert [one.bound for one in report.runs[0].kernels[1:3]] == ["memory", "compute"]


def test_a_layer_far_slower_than_its_equals_stands_out(of_rows):
    (finding,) = of_rows(*(conv_row(us) for us in (100, 110, 900, 105))).findings
    assert (finding.rule, finding.kernels, finding.max_saving_us) == ("slow-outlier", (3,), 800)
    assert not of_rows(conv_row(100), conv_row(100), conv_row(900, side=24)).findings


def test_one_pause_in_a_trace_makes_no_outlier():
    paused = kernel("Conv", 900, macs=1000, details={"min_us": 105.0})
    assert not found_in("onnxruntime", *[kernel("Conv", 100, macs=1000)] * 2, paused)


@pytest.mark.parametrize(("samples", "count"), [([1100.0] * 9, 1), ([600.0, 1100, 2000] * 3, 0)])
def test_a_noisy_machine_makes_no_outliers(samples, count):
    kernels = [kernel("Conv", us, macs=1000) for us in (100, 900, 100)]
    assert (
        len(found_in("torch", *kernels, samples_us=samples, latency_us=Latency.of(samples)))
        == count
    )


@pytest.mark.parametrize(("latency", "saving"), [(500.0, 300), (1000.0, 600), (3000.0, 600)])
def test_a_saving_is_no_more_than_the_kernels_took(latency, saving):
    timing = {"samples_us": (latency,), "latency_us": Latency.of([latency])}
    (finding,) = found_in("torch", kernel("Conv", 400), kernel("Mish", 600), **timing)
    assert finding.max_saving_us == saving


def test_a_busy_run_gets_no_verdict_and_no_outlier():
    kernels = [kernel("Conv", us, macs=1000) for us in (100, 900, 100)]
    bound = Roofline("cpu", "float32", 1e9, None, "", min_latency_us=500, distance=2.2)
    for noisy, answer, outliers in ((False, "yes", 1), (True, "unknown", 0)):
        run = Run("net", "torch", kernels=tuple(kernels), roofline=bound, noisy=noisy)
        assert judge_run(run, []).answer == answer
        assert len(found_in("torch", *kernels, noisy=noisy)) == outliers


@pytest.mark.parametrize(("copying", "count"), [(290, 1), (270, 0)])
def test_the_top_operator_is_reported_if_it_only_copies(copying, count):
    others = [kernel(op, us) for op, us in (("Conv", 280), ("MatMul", 240), ("Add", 200))]
    found = found_in("mnn", *others, *[kernel("Transpose", copying / 2)] * 2)
    assert [finding.rule for finding in found] == ["copy-overhead"] * count


def test_an_unknown_rate_promises_no_speedup(of_rows):
    report = of_rows(conv_row(900), row("Add", 100), dtype="FLOAT16", chip="rk3566")
    (finding,) = report.findings
    assert (finding.max_speedup, report.runs[0].verdict.answer) == (None, "unknown")
    assert "the gain is not known" in finding.message
    assert finding.command.startswith("layerscope export MODEL --runtime rknn --int8")


def test_a_bound_from_the_bandwidth_alone_says_so(detector):
    assert "No compute rate is known" in str(layerscope.summary(detector, chip="raspberry-pi-5"))


def test_the_first_toolkit_gets_advice_but_no_command_that_would_fail(detector):
    finding = layerscope.summary(detector, chip="rk1808").findings[0]
    assert "do_quantization=True" in finding.advice and finding.command is None


def test_box_decoding_is_cut_off_at_the_last_convolutions(tmp_path):
    net = Net([1, 32, 8, 8])
    first = net.conv("x", 32, 32, name="small")
    heads = [net.conv(first, 32, 32, name="boxes"), net.conv(first, 32, 32, name="scores")]
    boxes = net.conv(net.node("Softmax", heads[0], axis=1), 32, 32)  # as in YOLOv8
    for op in ("Add", "Mul", "Sub"):
        boxes = net.node(op, boxes, net.constant(np.float32(2)))
    net.node("Concat", boxes, net.node("Sigmoid", heads[1]), axis=1)
    report = layerscope.summary(net.save(tmp_path / "net.onnx"), chip="rk3588", precision="int8")
    assert rules(report) == ["post-processing"]
    assert report.findings[0].command.endswith("--outputs boxes.out,scores.out")


@pytest.mark.parametrize(("after", "effect"), [([], "exact"), ([conv_row(300)], "depends")])
def test_only_cpu_operators_at_the_end_can_be_cut_off(of_rows, after, effect):
    (finding,) = of_rows(conv_row(300), row("Softmax", 400, unit="CPU"), *after).findings
    assert (finding.effect, "--outputs" in (finding.command or "")) == (effect, not after)


OPS = "Conv Mish Softplus Tanh Mul MaxPool Concat Slice BatchNorm Reshape NMS ReorderInput ?"
KERNELS = st.builds(
    kernel,
    st.sampled_from(OPS.split()),
    st.none() | st.integers(0, 1000),
    unit=st.sampled_from([None, "CPU", "NPU"]),
    macs=st.sampled_from([None, 1000]),
)


@given(
    st.lists(KERNELS, max_size=12),
    st.sampled_from(["rknn2", "onnxruntime", "trtexec", "executorch"]),
    st.none() | st.integers(0, 20_000),
    st.booleans(),
)
def test_findings_are_ranked_and_never_promise_more_than_there_is(kernels, runtime, total, cut):
    run = Run("net", runtime, precision="float16", reported_total_us=total, partial=cut)
    run = replace(run, kernels=mark_activations(kernels, None))
    found = collect_findings(RunContext(run, find_traits(runtime), 0, chip=find_chip("rk3588")))
    savings = [finding.max_saving_us or 0 for finding in found]
    assert savings == sorted(savings, reverse=True) and judge_run(run, found).message
    assert all(0 <= saving <= (total or run.kernel_sum_us or 0) for saving in savings)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    """A Focus layer, a Mish, a squeeze-and-excitation gate and an SPP block."""
    net, ends, axes = Net([1, 3, 32, 32]), np.array([99, 99]), np.array([2, 3])
    bounds = [net.constant(values) for values in (ends, axes, np.array([2, 2]))]
    starts = [net.constant(np.array([h, w])) for w in (0, 1) for h in (0, 1)]
    x = net.node("Concat", *(net.node("Slice", "x", start, *bounds) for start in starts), axis=1)
    x = net.conv(x, 12, 32)
    x = net.node("Mul", x, net.node("Tanh", net.node("Softplus", x)))
    x = net.node("Mul", x, net.node("Sigmoid", net.node("GlobalAveragePool", x)))
    x = net.node("Concat", x, *(net.pool(x, side) for side in (5, 9, 13)), axis=1)
    net.conv(x, 128, 32)
    return net.save(tmp_path_factory.mktemp("models") / "my net.onnx")


def test_summary_finds_what_the_graph_shows_and_promises_no_time(detector):
    report = layerscope.summary(detector, "1x3x32x32", chip="rk3588")
    assert rules(report) == ["wrong-precision", "costly-activation", "large-pools", "focus-layer"]
    assert all(finding.max_saving_us is None for finding in report.findings)
    words = f"-i 1x3x32x32 -o {shlex.quote('my net.opt.onnx')} --apply spp-cascade"
    assert report.findings[2].command == f"layerscope optimize {shlex.quote(str(detector))} {words}"


def test_advice_for_an_npu_is_not_given_for_a_cpu(detector):
    assert not layerscope.summary(detector, chip="raspberry-pi-5").findings


def test_a_torch_module_shows_the_same_patterns():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional

    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(12, 32, 3, padding=1)

        def forward(self, x):
            x = self.conv(torch.cat([x[..., h::2, w::2] for w in (0, 1) for h in (0, 1)], 1))
            x = x * torch.tanh(functional.softplus(x))
            return torch.cat([functional.max_pool2d(x, k, 1, k // 2) for k in (5, 9, 13)], 1)

    report = layerscope.summary(Detector(), (1, 3, 32, 32), chip="rk1808", precision="int8")
    assert rules(report) == ["costly-activation", "large-pools", "focus-layer"]


def test_a_saving_does_not_beat_the_fastest_possible_time():
    bound = Roofline("cpu", "float32", 1e9, None, "", min_latency_us=100, limit="compute")
    measured = {"latency_us": Latency(median=900), "samples_us": (900,), "roofline": bound}
    (finding,) = found_in("onnxruntime", kernel("Conv", 20), kernel("Mish", 880), **measured)
    assert (finding.max_saving_us, finding.max_speedup) == (800, 9)

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import layerscope
from layerscope import LayerscopeError
from layerscope._analysis.chips import Chip, find_chip, list_chips
from layerscope._analysis.roofline import Work, apply_roofline, build_roofline, raise_peaks_to_run
from layerscope._base.errors import RunError
from layerscope._measure import peaks
from layerscope._onnx.demo_network import demo_network
from layerscope._records import Kernel, Latency, Run, Tensor
from layerscope._request import Target
from tests.analysis.parts import conv_chain, conv_row, rknn1_log, rknn2_log
from tests.models import products

CHIP = Chip("toy", "a test", "CPU", {"float32": 1e9}, 1e8)
TABLE = '[my-npu]\ntops = { int8 = 4, fp16 = 1 }\ngb_per_s = 2\nsource = "its datasheet"\n'


def test_the_bound_is_the_slower_of_compute_and_memory(tmp_path):
    model = products(tmp_path / "m.onnx", width=64)
    by_compute = layerscope.summary(model, chip="rk1808", precision="int8").roofline
    assert by_compute.min_latency_us == pytest.approx(2 * 2 * 64**2 / 3e12 * 1e6)
    assert (by_compute.limit, by_compute.peak_bytes_per_s) == ("compute", None)
    by_memory = layerscope.summary(model, chip="orin-nano", precision="fp16").roofline
    assert by_memory.min_latency_us == pytest.approx(2 * (2 * 64**2 + 2 * 64) / 68e9 * 1e6)


@pytest.mark.parametrize(
    ("chip", "given", "used", "rate"),
    [
        ("rk1808", None, "float16", 1e11),
        ("rk3568", None, "int8", 1e12),
        ("rk3568", "fp16", "float16", None),
        ("rk3562", "int8", "int8", None),
    ],
)
def test_an_unknown_rate_stays_unknown(tmp_path, chip, given, used, rate):
    report = layerscope.summary(products(tmp_path / "m.onnx"), chip=chip, precision=given)
    assert (report.roofline.precision, report.roofline.peak_flops_per_s) == (used, rate)
    assert (
        (report.roofline.min_latency_us is None) == (rate is None) == ("not known" in str(report))
    )


def test_each_kernel_gets_its_limit_and_its_share_of_that_peak():
    kernels = (
        Kernel("dense", None, "matmul", 4000, macs=10**6, bytes_moved=1000),
        Kernel("sum", None, "elementwise", 4000, macs=0, bytes_moved=10**5),
        Kernel("tiny", None, "elementwise", 10, macs=0, bytes_moved=10),
        Kernel("exp", None, "activation", 4000, macs=0, bytes_moved=4000),
        Kernel("cached", None, "copy", 100, output_shapes=((10**4,),), dtype="float32"),
    )
    run = apply_roofline(
        Run("m", "r", kernels=kernels), build_roofline(CHIP, "float32", Work(10**6))
    )
    assert [k.bound for k in run.kernels] == ["compute", "memory", "overhead", "compute", "memory"]
    assert [k.efficiency for k in run.kernels] == pytest.approx([0.5, 0.25, 0.01, 0.01, 1])
    assert run.roofline.distance == pytest.approx(12_110 / 2000)


@pytest.mark.parametrize("work", [Work(10**7), Work(1, (Tensor("w", (10**6,), "float32"),))])
def test_a_measured_peak_never_puts_the_bound_above_a_real_time(work):
    run = Run("m", "r", latency_us=Latency.of([1000, 1500, 2000]))
    chip, notes = raise_peaks_to_run(CHIP, "float32", work, run)
    roofline = apply_roofline(run, build_roofline(chip, "float32", work)).roofline
    assert roofline.min_latency_us <= 1000 and roofline.distance == pytest.approx(1.5)
    assert len(notes) == 1


def test_a_listed_bound_that_the_run_beats_is_withdrawn(tmp_path):
    log = rknn1_log(tmp_path / "net.log", [("convolution", "CONVOLUTION", 5000)] * 2)
    report = layerscope.explain(log, chip="rk1808", precision="fp16", macs="2G")
    assert report.runs[0].roofline.min_latency_us is None
    assert "are wrong" in report.runs[0].roofline.doubt and "Can't tell" in str(report)


def test_without_a_precision_the_bound_is_the_fastest_and_settles_nothing(tmp_path):
    log = rknn1_log(tmp_path / "net.log", [("convolution", "CONVOLUTION", 5000)] * 2)
    report = layerscope.explain(log, chip="rk1808", macs="3G")
    assert report.runs[0].roofline.min_latency_us == pytest.approx(2000)
    assert "Can't tell" in str(report) and "--precision" in report.notes[0]


def test_the_shapes_in_an_rknn_log_give_its_macs(tmp_path):
    log = rknn2_log(tmp_path / "net.log", [conv_row(100, 32, 64, side=20)])
    assert layerscope.explain(log, chip="rk3568").runs[0].roofline.macs == 32 * 64 * 9 * 20 * 20


def test_every_listed_rate_has_a_source():
    assert all(c.source != "chips.toml" for c in list_chips() if c.flops_per_s or c.bytes_per_s)


def test_a_user_adds_and_overrides_chips(tmp_path, monkeypatch):
    (path := tmp_path / "mine.toml").write_text(TABLE)
    assert find_chip(path).flops_per_s == {"int8": 4e12, "float16": 1e12}
    path.write_text(TABLE + "[rk3588]\ngb_per_s = 20\n")
    with pytest.raises(LayerscopeError, match="LAYERSCOPE_CHIPS"):
        find_chip(path)
    monkeypatch.setenv("LAYERSCOPE_CHIPS", str(path))
    assert (find_chip("My_NPU").bytes_per_s, find_chip("RK3588").bytes_per_s) == (2e9, 20e9)


@pytest.mark.parametrize(
    "text",
    ["[a", "a = 1", "[a]\ntop = 1", "[a]\ntops = 4", "[a]\ntops = {x = 1}", "[a]\ngb_per_s = nan"],
)
def test_a_bad_table_is_refused_with_an_example(tmp_path, text):
    (path := tmp_path / "mine.toml").write_text(text)
    with pytest.raises(LayerscopeError, match=r"(?s)mine\.toml.*Write it like"):
        find_chip(path)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    path = tmp_path_factory.mktemp("demo") / "demo.onnx"
    onnx.save(demo_network(), path)
    return layerscope.profile(path, threads=1, runs=5, warmup=1)


def test_profile_names_the_demos_mish_first(demo):
    first, run = demo.findings[0], demo.runs[0]
    assert first.message.startswith("Mish") and "in 11 layers" in first.message
    assert first.command.endswith("demo.onnx --threads 1 -o demo.opt.onnx --apply mish-sigmoid")
    assert {run.kernels[number].op for number in first.kernels} <= {"Softplus", "Tanh", "Mul"}
    assert sum(kernel.function == "mish" for kernel in run.kernels) == 33


def test_profile_bounds_the_run_and_every_kernel(demo):
    run = demo.runs[0]
    assert 0 < run.roofline.min_latency_us <= run.latency_us.min
    assert {kernel.bound for kernel in run.kernels} <= {"compute", "memory", "overhead"}
    assert all(0 < kernel.efficiency <= 1 for kernel in run.kernels if kernel.macs)


def test_a_plain_network_gets_only_int8_and_an_npus_bound_stands_apart(tmp_path):
    model = conv_chain(tmp_path / "plain.onnx", [32, 64, 128, 32], side=56)
    report = layerscope.profile(model, threads=1, runs=5, chip="rk3588", precision="int8")
    assert (report.runs[0].roofline.chip, report.roofline.chip) == ("cpu", "rk3588")
    assert [finding.rule for finding in report.findings] == ["int8"]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_the_compute_probe_does_the_work_that_its_rate_assumes(dtype):
    session = onnxruntime.InferenceSession(
        peaks.onnx_probe("product", dtype, 64).SerializeToString()
    )
    row = np.ones(64, "uint8" if dtype == "int8" else dtype)
    assert session.run(None, {"x": row})[0].item() == 64
    assert layerscope.summary(peaks.onnx_probe("product", dtype, 64)).totals.macs == 64**3


def test_the_gpus_probe_does_too():
    pytest.importorskip("torch")
    module, args, _ = peaks.torch_probe("product", "float32", 64)
    assert layerscope.summary(module, args=args).totals.macs == 64**3


def test_peaks_are_remembered_for_each_setting_and_briefly_if_noisy(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setenv("LAYERSCOPE_CACHE", str(tmp_path))
    monkeypatch.setattr(peaks, "_best_s", lambda *probe: calls.append(probe) or (0.001, False))

    def measured(threads):
        run = Run("m", "onnxruntime", threads=threads)
        return peaks.measure_peaks(run, Target("onnxruntime"), "float32")

    assert measured(1) == measured(1) and len(calls) == 2
    assert measured(1).flops_per_s["float32"] == pytest.approx(2 * 768**3 / 0.001)
    (file,) = (tmp_path / "peaks").iterdir()
    kept = json.loads(file.read_text())
    file.write_text(json.dumps(kept | {"time": kept["time"] - 2 * 3600}))
    assert "busy" in measured(1).source and len(calls) == 4
    file.write_text("damaged")
    assert measured(1) == measured(2) and len(calls) == 8


def test_a_failed_probe_costs_only_the_roofline(tmp_path, monkeypatch):
    def fail(*arguments):
        raise RunError("no room")

    monkeypatch.setattr(peaks, "measure_peaks", fail)
    run = layerscope.profile(products(tmp_path / "m.onnx"), threads=1, runs=3).runs[0]
    assert (run.error, run.roofline) == (None, None) and "no room" in run.notes[-1]

"""The vendors' programs, by stand-ins whose times are given in stand_in.py."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import layerscope
from layerscope import _readers
from layerscope._base.errors import LayerscopeError
from layerscope._devices.facts import count_fast_cores
from layerscope._measure.latency import measure
from layerscope._measure.output_checks import check_conversion
from layerscope._records import Latency
from layerscope._request import Port, Schedule, Source, Target
from layerscope._request.inputs import parse_inputs
from layerscope._runtimes import RUNTIMES, check_runner
from layerscope._sessions.opening import trace_job
from layerscope._sessions.remote import find_runner
from tests.devices.parts import (
    calls,
    job_for,
    need,
    parsed,
    run_folders,
    run_of,
    script,
    small_net,
    stand_in,
)
from tests.runtimes.models import Deceiving

pytestmark = pytest.mark.usefixtures("home")

AFTER_TWO = (10_200, 10_300, 10_400, 10_500, 10_600)


def measured(folder, runtime, tool, device="cpu", settings=None, **options):
    runner = stand_in(folder, tool, **settings or {})
    return run_of(job_for(folder, runtime, device, runner, **options))


def test_speed_benchmark_torch_gives_each_time(device, tmp_path, home):
    feeds = {"x": np.zeros((1, 3, 8, 16), np.float32), "ids": np.zeros((1, 7), np.int64)}
    run = measured(tmp_path, "pytorch-mobile", "speed_benchmark_torch", device, feeds=feeds)
    assert (run.error, run.samples_us, run.latency_us.median) == (None, AFTER_TWO, 10_400)
    assert {"--input_dims=1,3,8,16;1,7", "--input_type=float;int64"} < {
        *calls(tmp_path)[-1]["words"]
    }
    assert len(calls(tmp_path)) == 2
    assert not run_folders(home)


@pytest.mark.parametrize(
    ("runtime", "tool", "flag"),
    [
        ("pytorch-mobile", "speed_benchmark_torch", "--pthreadpool_size={}"),
        ("litert", "benchmark_model", "--num_threads={}"),
        ("executorch", "executor_runner", "--cpu_threads={}"),
    ],
)
def test_every_row_states_the_threads_that_its_program_was_given(tmp_path, runtime, tool, flag):
    for asked in (None, 3):
        run = measured(tmp_path, runtime, tool, threads=asked)
        assert run.threads == (asked or run.threads) >= 1 and not run.warnings
        assert flag.format(run.threads) in calls(tmp_path)[-1]["words"]


def test_the_default_threads_are_the_fast_physical_cores():
    def count(clocks, siblings):
        found = {}
        for cpu, (clock, shared) in enumerate(zip(clocks, siblings, strict=True)):
            found[f"/cpu{cpu}/cpufreq/cpuinfo_max_freq"] = str(clock)
            found[f"/cpu{cpu}/topology/thread_siblings_list"] = shared
        return count_fast_cores(found)

    assert count([1800] * 4 + [2500] * 3 + [3000], "01234567") == 4
    assert count([4800, 4800, 5000, 5000], ["0-1", "0-1", "2-3", "2-3"]) == 2
    assert count([""] * 4, "0123") == 4


def test_an_input_that_a_program_cannot_make_is_refused(tmp_path):
    feeds = {"mask": np.zeros((1, 4), bool)}
    run = measured(tmp_path, "pytorch-mobile", "speed_benchmark_torch", feeds=feeds)
    assert "only float32, uint8 and int64" in run.error


def test_executor_runner_s_total_becomes_a_warm_mean(device, tmp_path):
    run = measured(tmp_path, "executorch", "executor_runner", device, threads=3)
    assert run.latency_us == Latency(mean=pytest.approx(10_000))
    assert (run.samples_us, run.threads, run.reported_total_us) == ((), 3, pytest.approx(10_000))
    assert any("is a mean" in note for note in run.notes)


def test_executor_runner_with_no_warm_up_includes_its_first_run(tmp_path):
    job = job_for(tmp_path, "executorch", "cpu", stand_in(tmp_path, "executor_runner"))
    run = run_of(job, warmup=0)
    assert run.total_us == pytest.approx((50_000 + 4 * 10_000) / 5)
    assert any("includes the first" in note for note in run.notes)


def test_an_executor_runner_that_prints_each_time_loses_its_first(tmp_path):
    run = measured(tmp_path, "executorch", "executor_runner", settings={"each": True})
    assert (run.samples_us, run.first_run_us) == (AFTER_TWO, 50_000)


def test_an_executor_runner_built_without_logging_is_explained(tmp_path):
    run = measured(tmp_path, "executorch", "executor_runner", settings={"silent": True})
    assert "EXECUTORCH_ENABLE_LOGGING" in run.error


def test_benchncnn_gets_width_first_and_gives_no_median(device, tmp_path):
    run = measured(tmp_path, "ncnn", "benchncnn", device, threads=2)
    assert run.latency_us == Latency(mean=10_000, min=9_000, max=12_000)
    words = calls(tmp_path)[-1]["words"]
    assert (words[:2], words[-1], run.samples_us) == (["5", "2"], "shape=[16,8,3]", ())


def test_the_times_of_benchncnn_s_own_models_are_not_ours(tmp_path):
    run = measured(tmp_path, "ncnn", "benchncnn", settings={"old": True})
    assert "param=" in run.error and run.total_us is None


def test_benchncnn_is_not_given_a_batch(tmp_path):
    run = measured(tmp_path, "ncnn", "benchncnn", feeds={"x": np.zeros((4, 3, 8, 8), np.float32)})
    assert "no batches" in run.error


def test_benchmark_model_times_the_whole_and_each_layer(device, tmp_path):
    job = job_for(tmp_path, "litert", device, stand_in(tmp_path, "benchmark_model"))
    run = run_of(job)
    assert run.latency_us == Latency(mean=10_000, min=9_000, max=12_000)
    assert (run.load_us, run.first_run_us) == (7_500, 50_000)
    assert not any("profiling" in word for call in calls(tmp_path) for word in call["words"])
    with trace_job(job, 3, None) as trace:
        kernels = trace.kernels
    assert [(one.op, one.time_us) for one in kernels] == [("CONV_2D", 7_500), ("SOFTMAX", 2_500)]


def test_a_batch_reaches_benchmark_model_and_is_refused_for_executor_runner(tmp_path):
    feeds = {"image:0": np.zeros((4, 8, 8, 3), np.float32), "k": np.zeros((4, 2), np.int32)}

    def batched(runtime, tool):
        job = job_for(tmp_path, runtime, "cpu", stand_in(tmp_path, tool), feeds)
        source = replace(job.loaded.source, batch=4)
        return run_of(replace(job, loaded=replace(job.loaded, source=source)))

    assert batched("litert", "benchmark_model").batch == 4
    words = calls(tmp_path)[-1]["words"]
    assert words[-2:] == ["--input_layer=image:0,k", "--input_layer_shape=4,8,8,3:4,2"]
    assert "--input_layer_value_range=k,0,0" in words
    assert "Leave --batch out" in batched("executorch", "executor_runner").error


@pytest.mark.parametrize(
    ("runtime", "tool", "refusal"),
    [("litert", "benchmark_model", "can't change"), ("executorch", "executor_runner", "runs only")],
)
def test_a_size_that_a_program_ignores_is_never_reported(tmp_path, runtime, tool, refusal):
    job = job_for(tmp_path, runtime, "cpu", stand_in(tmp_path, tool, litert_2=True))
    source = replace(job.loaded.source, inputs=parse_inputs("1x3x8x16"))
    job = replace(job, loaded=replace(job.loaded, source=source))
    assert refusal in run_of(replace(job, declared=[Port.of("x", (1, 3, 4, 4))])).error
    assert run_of(replace(job, declared=[Port.of("x", (1, 3, 8, 16))])).error is None


def test_litert_2_gets_its_own_profiling_flag_and_a_warning_for_the_others(tmp_path):
    runner = stand_in(tmp_path, "benchmark_model", litert_2=True)
    job = job_for(tmp_path, "litert", "cpu", runner, {"ids": np.ones((1, 4), np.int32)})
    assert "--input_layer_value_range" in run_of(job).warnings[0]
    with trace_job(job, 3, None) as trace:
        assert [kernel.time_us for kernel in trace.kernels] == [7_500, 2_500]


def test_benchncnn_s_layers_are_matched_to_the_model(tmp_path):
    job = job_for(tmp_path, "ncnn", "cpu", None)
    job.files[0].write_text(
        "7767517\n3 3\nInput in0 0 1 in0\nConvolution convrelu_0 1 1 in0 1 0=16 6=432\n"
        "Convolution conv_1 1 1 1 out0 0=16 6=2304\n"
    )
    layers = [
        "Convolution  convrelu_0  3.00ms    |  [ 32,  32,   3 *1] -> [ 30,  30,   4 *4]",
        "Convolution  conv_1  7.00ms    |  [ 30,  30,   4 *4] -> [ 28,  28,   4 *4]",
    ]
    runner = stand_in(tmp_path, "benchncnn", layers=layers)
    job = replace(job, target=replace(job.target, runner=runner), converted=True)
    graph = _readers.read(_readers.load(Source(small_net(tmp_path / "net.onnx")), run=False))
    kernels = job.runtime.kernels(job, graph, 3, None)
    assert [(graph.ops[k.operators[0]].name, k.time_us) for k in kernels] == [
        ("conv0", 3000),
        ("conv2", 7000),
    ]


@pytest.mark.rig
def test_a_torch_model_is_converted_and_timed_on_the_phone(cli, tmp_path):
    runner = stand_in(tmp_path, "speed_benchmark_torch")
    model = ["torch.nn:Linear", "--arg", "in_features=4", "--arg", "out_features=2", "-i", "1x4"]
    target = ["--runtime", "pytorch-mobile", "--device", "adb", "--runner", runner]
    done = cli("bench", *model, *target, "--warmup", 2, "--runs", 5)
    assert done.returncode == 0 and "10.4 ms" in done.stdout
    assert "outputs agree" in done.stdout and "checked on this machine" in done.stdout
    assert "--input_dims=1,4" in calls(tmp_path)[-1]["words"]


def test_a_program_with_no_layer_times_gives_no_kernels(tmp_path):
    job = job_for(tmp_path, "executorch", "cpu", stand_in(tmp_path, "executor_runner"))
    with trace_job(job, 3, None) as trace:
        assert not (trace.kernels or trace.events)


def test_perf_test_gives_each_time_and_a_trace(device, net, tmp_path):
    runner = stand_in(tmp_path, "onnxruntime_perf_test")
    (run,) = layerscope.profile(net, device=device, runner=runner, warmup=1, runs=5).runs
    assert (run.error, run.samples_us) == (None, pytest.approx(AFTER_TWO))
    assert (run.load_us, run.peak_memory_bytes) == (7_500, 9_000_000)
    assert [(kernel.name, kernel.time_us) for kernel in run.kernels] == [("conv0", 700)]


def test_perf_test_gets_real_inputs_where_sizes_are_free(tmp_path):
    model = parsed("g (float[n,4] x) => (float[n,4] y) { y = Relu(x) }", tmp_path / "free.onnx")
    runner = stand_in(tmp_path, "onnxruntime_perf_test")
    (run,) = layerscope.bench(model, (8, 4), runner=runner, runs=2).runs
    assert run.error is None and "-I" not in calls(tmp_path)[-1]["words"]


def test_a_conversion_that_cannot_be_checked_is_warned_of(tmp_path):
    job = job_for(tmp_path, "ncnn", "cpu", stand_in(tmp_path, "benchncnn"))
    job = replace(job, converted=True)
    run, checks = check_conversion(job, measure([job], Schedule(runs=2))[0], tmp_path)
    assert not checks and any("not checked" in warning for warning in run.warnings)


def test_a_wrong_conversion_is_caught_though_the_runner_gives_no_outputs(tmp_path):
    runner = stand_in(tmp_path, "benchncnn")
    report = layerscope.bench(Deceiving(), (1, 4), runtime="ncnn", runner=runner, runs=2)
    assert report.checks[0].relative_error == pytest.approx(1.5)  # |-x - 2x| / |2x|
    assert any("conversion is wrong" in warning for warning in report.runs[0].warnings)


def test_cores_pin_the_program_and_size_its_pool(device, tmp_path):
    run = measured(tmp_path, "ncnn", "benchncnn", device, cores="0")
    assert (calls(tmp_path)[-1]["cores"], run.threads) == ([0], 1)
    assert "no core 999" in measured(tmp_path, "ncnn", "benchncnn", device, cores="0,999").error


def test_a_wrapper_brings_the_program_that_it_names(device, tmp_path):
    stand_in(tmp_path, "benchncnn").chmod(0o755)
    wrapper = script(tmp_path / "my wrapper;.sh", 'exec "${0%/*}/benchncnn" "$@"')
    assert run_of(job_for(tmp_path, "ncnn", device, wrapper)).total_us == 10_000


def test_a_wrapper_and_its_program_as_windows_saves_them(device, tmp_path):
    stand_in(tmp_path, "benchncnn").chmod(0o644)
    wrapper = tmp_path / "wrapper.sh"
    wrapper.write_bytes(b'\xef\xbb\xbf#!/bin/sh\r\nexec "${0%/*}/benchncnn" "$@"\r\n')
    assert run_of(job_for(tmp_path, "ncnn", device, wrapper)).total_us == 10_000


def test_a_binary_brings_only_the_libraries_that_it_needs(device, tmp_path, home):
    need(shutil.which("cc"), "there is no C compiler")
    line = "Main run finished. Microseconds per iter: 42. Iters per second: 23809.5"
    sources = {
        "libinner.so": f'const char *inner(void) {{ return "{line}"; }}',
        "libouter.so": "const char *inner(void); const char *outer(void) { return inner(); }",
        "libunused.so": "int unused;",
        "tool": "int puts(const char *); const char *outer(void); int main() { puts(outer()); }",
    }
    links = {"libouter.so": ["-linner"], "tool": ["-louter", "-Wl,-rpath-link,."]}
    for name, source in sources.items():
        flags = ["-shared", "-fPIC"] * name.endswith(".so") + links.get(name, [])
        command = ["cc", "-xc", "-", "-o", name, "-L.", *flags]
        subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)
    assert run_of(job_for(tmp_path, "pytorch-mobile", device, tmp_path / "tool")).total_us == 42
    assert not list(home.rglob("libunused.so"))


def test_a_folder_serves_each_runtime_its_own_runner(tmp_path):
    runners = {"ncnn": "benchncnn", "litert": "benchmark_model"}
    for runtime, name in runners.items():
        assert stand_in(tmp_path, name) == find_runner(
            RUNTIMES[runtime], Target(runtime, runner=tmp_path)
        )


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (Target("ncnn", "adb"), "--runner PATH/benchncnn"),
        (Target("openvino", "adb"), "has no runner"),
        (Target("ncnn", "adb", runner="absent"), "does not exist"),
        (Target("ncnn", "adb", runner="executor_runner"), "runs executorch, not ncnn"),
    ],
)
def test_a_bad_runner_is_bad_input(target, message):
    with pytest.raises(LayerscopeError, match=message) as caught:
        check_runner(RUNTIMES[target.runtime], target)
    assert caught.value.exit_status == 2

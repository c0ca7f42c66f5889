"""What is read from each format. Expected figures are those printed in the samples."""

import json
import statistics

import pytest

from layerscope._logs import parse_text
from layerscope._logs.onnxruntime import trace_kernels
from layerscope._records import Latency
from tests.logs.forms import NAMES, essence, sample


def one_run(name):
    (run,) = parse_text(sample(name), name)
    return run


def rows(run, *fields):
    return [tuple(getattr(kernel, field) for field in fields) for kernel in run.kernels]


@pytest.mark.parametrize("name", NAMES)
def test_a_whole_log_is_of_its_own_format_alone_and_raises_no_doubt(name):
    for run in parse_text(sample(name), name):
        assert name.startswith(run.runtime.replace("-", "_"))
        assert (run.partial, run.warnings) == (False, ())


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("openvino")])
def test_two_runs_in_a_log_are_kept_apart(name):
    assert (
        essence(parse_text(sample(name) * 2, "log")) == essence(parse_text(sample(name), "log")) * 2
    )


def test_logs_of_two_tools_in_one_text():
    runs = parse_text(sample("mnn_profile.log") + sample("rknn1_device.log"), "log")
    assert {(run.runtime, run.kernel_sum_us) for run in runs} == {("mnn", 5000), ("rknn1", 10000)}


def test_rknn1_on_a_device():
    run = one_run("rknn1_device.log")
    assert rows(run, "name", "op", "kind", "function", "time_us") == [
        ("convolution_1_2", "CONVOLUTION", "convolution", None, 4100),
        ("mish_3_1", "unknown", "activation", "mish", 2500),
        ("convolution_4_0", "RESHUFFLE", "convolution", None, 1800),
        ("add_6_2", "CONVOLUTION", "elementwise", None, 300),
        ("backbone/stage2/downsample/max_pool_7_3", "POOLING", "pooling", None, 700),
        ("leakyrelu_8_0", "ACTIVATION", "activation", "leaky_relu", 150),
        ("head/squeeze1x1_9_2", "CONVOLUTION", "convolution", None, 400),
        ("Softmax2Layer_1", "SOFTMAX", "softmax", None, 50),
    ]
    assert (run.reported_total_us, run.precision) == (10000, None)
    assert (run.op_totals[0].op, run.op_totals[0].count, run.op_totals[0].time_us) == (
        "CONVOLUTION",
        3,
        4800,
    )


def test_rknn1_cut_after_a_uid_does_not_take_it_for_a_time():
    text = sample("rknn1_device.log")
    (run,) = parse_text(text[: text.index("   300")], "log")
    assert ([kernel.time_us for kernel in run.kernels], run.partial) == ([4100, 2500, 1800], True)


def test_rknn1_rows_without_their_header_or_line_ends():
    text = sample("rknn1_device.log").partition("Time(us)\n")[2]
    for form in (text, " ".join(text.split())):
        (run,) = parse_text(form, "log")
        assert (len(run.kernels), run.kernel_sum_us, run.warnings) == (8, 10000, ())


def test_rknn1_simulator():
    run = one_run("rknn1_simulator.log")
    assert [k.kind for k in run.kernels] == [
        "copy",
        "convolution",
        "convolution",
        "pooling",
        "matmul",
    ]
    assert "simulator" in run.notes[0]


@pytest.mark.parametrize(("chip", "runtime"), [("rk1808", "rknn1"), ("RK3566", "rknn2")])
def test_rknn_without_a_table(chip, runtime):
    (run,) = parse_text(f"target: {chip}\nTotal Time(us): 7140\nFPS: 140.06\n", "log")
    assert (run.runtime, run.reported_total_us) == (runtime, 7140)
    assert run.environment == {"chip": chip.lower()}


@pytest.mark.parametrize("name", ["rknn2_table.log", "rknn2_table.csv"])
def test_rknn2(name):
    run = one_run(name)
    assert rows(run, "time_us", "unit", "kind", "inserted") == [
        (10, "CPU", "copy", True),
        (1400, "NPU", "convolution", False),
        (900, "NPU", "convolution", False),
        (200, "NPU", "convolution", False),
        (2300, "CPU", "activation", False),
        (160, "NPU", "copy", False),
        (30, "CPU", "copy", True),
    ]
    stem = run.kernels[1]
    assert stem.input_shapes == ((1, 3, 64, 64), (16, 3, 3, 3), (16,))
    assert (stem.output_shapes, stem.cycles, stem.dtype) == (((1, 16, 32, 32),), 9216, "uint8")
    assert stem.details == {
        "ddr_cycles": 2000,
        "npu_cycles": 9216,
        "mac_usage": 12.5,
        "rw_kb": 13.5,
    }
    assert "mac_usage" not in run.kernels[4].details
    assert run.precision == "int8"


def test_rknn2_builds_have_cycles_and_no_times():
    older = (
        "ID OpType DataType Target InputShape OutputShape DDR Cycles NPU Cycles Total Cycles "
        "Time(us) MacUsage(%) Task Number Lut Number RW(KB) FullName\n"
        "0 Conv INT8 NPU (1,3,8,8),(4,3,1,1) (1,4,8,8) 50 64 64 0 \\ 2 0 1.50 Conv:a\n"
        "1 OutputOperator INT8 CPU (1,4,8,8) \\ 0 0 0 0 \\ 0 0 0.25 OutputOperator:y\n"
    )
    for text, cycles in ((sample("rknn2_build.log"), 30648), (older, 64)):
        (run,) = parse_text(text, "log")
        assert (run.kernel_sum_us, run.total_us) == (None, None)
        assert sum(kernel.cycles for kernel in run.kernels) == cycles
        assert "no times here" in run.notes[0]


def test_rknn2_rows_without_their_header():
    lines = sample("rknn2_table.log").splitlines()
    (run,) = parse_text("\n".join(line for line in lines if "Conv:" in line), "log")
    assert (run.kernel_sum_us, run.partial) == (2500, True)


@pytest.mark.parametrize("name", ["litert_profile.log", "litert_profile.csv"])
def test_litert_rows(name):
    run = one_run(name)
    assert rows(run, "time_us", "calls") == [(250, 1), (1500, 1), (1000, 4), (500, 1), (1750, 1)]
    assert [kernel.details["delegated"] for kernel in run.kernels] == [0, 1, 1, 0, 0]
    assert (run.kernels[1].op, run.kernels[4].name) == (
        "Convolution (NHWC, QC8) IGEMM",
        "[boxes:0, scores:1]:9",
    )
    assert (run.reported_total_us, run.precision) == (5000, "int8")
    assert sum(total.time_us for total in run.op_totals) == 5000


def test_litert_whole_model():
    (run,) = parse_text(sample("litert_profile.log").partition("INFO: Profiling Info")[0], "log")
    assert (run.model, run.threads, run.reported_total_us) == ("detector.tflite", 4, 5100.5)
    assert run.latency_us == Latency(median=5080, mean=5100.5, min=5010, max=5600)
    assert (run.load_us, run.first_run_us, run.peak_memory_bytes) == (12500, 9000, 16 * 2**20)


def test_litert_s_list_of_results():
    lines = ["Model initialization: 45.50 ms", "Warmup (first): 120.25 ms"]
    lines += ["Warmup (avg): 98.00 ms (5 runs)", "Inference (avg): 85.25 ms (50 runs)"]
    lines += [
        "Inference (min): 82.00 ms",
        "Inference (max): 92.50 ms",
        "Overall footprint: 2.00 MB",
    ]
    (run,) = parse_text("".join(f"INFO: [benchmark_litert_model.h:94] {x}\n" for x in lines), "log")
    assert run.latency_us == Latency(mean=85250, min=82000, max=92500)
    assert (run.load_us, run.first_run_us, run.peak_memory_bytes) == (45500, 120250, 2**21)


def litert_table(*nodes):
    lines = [
        f"{op} 0.000 {ms} {ms} {share}% 100.000% 0.000 1 {name}" for op, ms, share, name in nodes
    ]
    header = "[node type] [start] [first] [avg ms] [%] [cdf%] [mem KB] [times called] [Name]"
    return "\n".join(["=== Run Order ===", header, *lines, f"{len(nodes)} nodes observed\n"])


def test_litert_delegates_and_subgraphs_are_counted_once():
    main = litert_table(
        ("TfLiteGpuDelegateV2", "3.000", "75.000", "[a]:9"), ("WHILE", "1.000", "25.000", "[b]:1")
    )
    body = "Subgraph (index: 1) profile:\n" + litert_table(("ADD", "0.900", "100.000", "[c]:0"))
    (run,) = parse_text(main + body, "log")
    assert rows(run, "unit", "time_us") == [("GPU", 3000), ("CPU", 1000)]
    inner = litert_table(
        ("DelegateOpInvoke", "2.900", "100.000", "Delegate/Convolution (NHWC, F32) IGEMM:0")
    )
    (run,) = parse_text(f"{main}Delegate internal:\n{inner}", "log")
    assert rows(run, "kind", "time_us") == [("convolution", 2900), ("unknown", 1000)]


def test_benchncnn():
    runs = parse_text(sample("ncnn_benchmark.log"), "log")
    assert [(run.model, run.device, run.threads, run.reported_total_us) for run in runs[2:4]] == [
        ("large", "cpu", 4, 40000),
        ("small", "gpu", 1, 8000),
    ]
    assert (len(runs), runs[0].latency_us) == (6, Latency(mean=4000, min=3500, max=5000))


def test_ncnn_layers():
    run = one_run("ncnn_layers.log")
    assert [kernel.time_us for kernel in run.kernels] == [6500, 750, 2000, 10, 240, 500]
    assert rows(run, "input_shapes", "output_shapes")[0] == (((1, 3, 64, 64),), ((1, 16, 32, 32),))
    assert run.kernels[0].details == {"kernel": "3x3", "stride": "2x2"}


def test_a_benchmark_s_loops_over_ncnn_layers_give_medians():
    passes = "".join(sample("ncnn_layers.log").replace("6.50ms", f"{ms}.00ms") for ms in (90, 5, 7))
    (run,) = parse_text(
        f"num_threads = 2\n{passes}  net  min = 9.00  max = 11.00  avg = 10.50\n", "log"
    )
    assert (run.model, run.threads, run.reported_total_us) == ("net", 2, 10500)
    assert (len(run.kernels), run.kernels[0].time_us) == (6, 7000)


def test_mnn():
    runs = parse_text(sample("mnn_benchmark.log"), "log")
    assert [(run.device, run.threads) for run in runs] == [("cpu", 4)] * 3 + [("gpu", None)] * 3
    assert (runs[0].model, runs[0].latency_us) == (
        "small.mnn",
        Latency(mean=4000, min=3500, max=5000),
    )
    run = one_run("mnn_profile.log")
    assert rows(run, "time_us", "macs") == [(3000, 15e6), (1250, 4.8e6), (500, None), (250, None)]
    assert (run.threads, run.reported_total_us, len(run.op_totals), run.notes) == (2, 5000, 4, ())
    (on_gpu,) = parse_text(sample("mnn_profile.log").replace("mnn 10 0", "mnn 10 3"), "log")
    assert "not credible" in on_gpu.notes[0]


@pytest.mark.parametrize(
    "name", [name for name in NAMES if name.startswith(("trtexec_n", "trtexec_p"))]
)
def test_trtexec_rows(name):
    assert rows(one_run(name), "time_us", "kind", "function", "inserted") == [
        (50, "copy", None, True),
        (600, "convolution", None, False),
        (200, "activation", "silu", False),
        (25, "pooling", None, False),
        (125, "unknown", None, False),
    ]


def test_trtexec_summary():
    run = one_run("trtexec_name_last.log")
    assert (run.model, run.precision, run.environment) == (
        "small.onnx",
        "float16",
        {"chip": "Orin"},
    )
    assert (run.latency_us, run.reported_total_us) == (Latency(950, 1100, 960, 900, 1500), 1000)


def test_trtexec_7_rounds_averages_and_books_a_dla_s_time_on_the_next_row():
    (run,) = parse_text(
        "=== Profile (1000 iterations ) ===\nLayer Time (ms) Avg. Time (ms) Time %\n"
        "data to nvm 4.00 0.00 4.0\n{conv1,fc} 14.00 0.01 14.0\n"
        "prob input reformatter 0 82.00 0.08 82.0\nTotal 100.00 0.10 100.0\n",
        "log",
    )
    assert rows(run, "time_us", "kind") == [(4, "copy"), (14, "unknown"), (82, "unknown")]
    assert "DLA" in run.notes[-1]


def test_onnxruntime_perf_test():
    run = one_run("onnxruntime_perf_test.log")
    assert run.latency_us == Latency(12400, 13000, 12500, 12000, 15000)
    assert (run.threads, run.load_us, run.first_run_us) == (2, 250000, 30000)
    assert (run.reported_total_us, run.peak_memory_bytes) == (12500, 50_000_000)


def test_onnxruntime_trace_leaves_out_the_first_run():
    run, events = one_run("onnxruntime_trace.json"), json.loads(sample("onnxruntime_trace.json"))

    def warm(name):
        return statistics.median([event["dur"] for event in events if event["name"] == name][1:])

    assert run.reported_total_us == warm("model_run")
    assert [k.time_us for k in run.kernels] == [warm(f"{k.name}_kernel_time") for k in run.kernels]
    first = run.kernels[0]
    assert (first.op, first.unit, first.dtype) == ("Conv", "CPU", "float32")
    assert first.output_shapes == ((1, 16, 64, 64),)


def test_a_loop_s_body_is_not_counted_twice():
    def node(op, start, duration):
        return {"name": f"{op}_kernel_time", "ts": start, "dur": duration, "args": {"op_name": op}}

    events = []
    for start, step in ((0, 30), (1000, 10), (2000, 20)):
        events += [node("MatMul", start + 10 + 40 * trip, step) for trip in range(3)]
        events += [node("Loop", start + 5, 150), node("Relu", start + 155, 7)]
        events.append({"name": "model_run", "ts": start, "dur": 200})
    found = [(kernel.name, kernel.time_us, kernel.calls) for kernel in trace_kernels(events, 1)]
    assert found == [("Loop", 105, 1), ("MatMul", 45, 3), ("Relu", 7, 1)]
    assert trace_kernels(events, 3) == ()


@pytest.mark.parametrize("name", ["openvino_pc.log", "openvino_counters.csv"])
def test_openvino_counters(name):
    run = one_run(name)
    assert (len(run.kernels), run.kernel_sum_us, run.reported_total_us) == (15, 517, 517)
    assert rows(run, "op", "time_us", "dtype", "inserted")[2:4] == [
        ("Reorder", 23, "bfloat16", True),
        ("Convolution", 299, "bfloat16", False),
    ]


def test_openvino_summaries():
    run = one_run("openvino_pc.log")
    assert run.latency_us == Latency(median=257.79, mean=281.06, min=163.27, max=370.34)
    assert (run.device, run.threads, run.load_us, run.first_run_us) == ("cpu", 1, 190440, 6540)
    report = one_run("openvino_report.csv")
    assert report.latency_us == Latency(median=260, mean=280, min=160, max=370)
    assert one_run("openvino_sorted.csv").kernel_sum_us == 426


def test_openvino_s_older_layouts_and_differing_requests():
    runs = parse_text(
        "c1 Status.EXECUTEDlayerType: Convolution realTime: 0:00:01.000226cpu: 0:00:01.000226 "
        "execType: jit_avx2_FP32\nTotal time: 0:00:01.000226 microseconds\n"
        "c1 EXECUTED layerType: Convolution realTime: 946 cpu: 946 execType: jit_sse42\n"
        "Total time: 946 microseconds\n",
        "log",
    )
    assert [(run.kernel_sum_us, run.reported_total_us) for run in runs] == [
        (1000226,) * 2,
        (946,) * 2,
    ]


def test_paddle_lite():
    run = one_run("paddle_lite.log")
    assert rows(run, "name", "time_us", "macs")[:3] == [
        ("row 1 (conv_3x3s2_direct_fp32)", 1200, 16 * 32 * 32 * 27),
        ("row 2 (conv1x1s1_gemm_fp32)", 2000, 64 * 32 * 32 * 16),
        ("row 3 (pool2d)", 600, None),
    ]
    totals = [(total.op, total.time_us, total.count) for total in run.op_totals]
    assert totals == [("conv2d", 3200, 2), ("pool2d", 600, 1), ("fc", 200, 1)]


def test_speed_benchmark_torch():
    run = one_run("speed_benchmark_torch.log")
    assert (run.samples_us, run.latency_us.median) == ((2100, 1900, 2000, 2400), 2050)
    assert run.reported_total_us == 2101.5
    (older,) = parse_text(
        'PyTorchObserver {"type": "NET", "unit": "us", "metric": "latency", "value": "1200"}\n'
        "Main run finished. Milliseconds per iter: 1.2004e+03. Iters per second: 0.83\n",
        "log",
    )
    assert (older.samples_us, older.reported_total_us) == ((1_200_000,), 1_200_400)


def test_executor_runner_prints_the_time_of_all_executions():
    run = one_run("executorch_runner.log")
    assert (run.model, run.threads, run.reported_total_us) == ("small.pte", 4, 3500)
    (untimed,) = parse_text("Model executed successfully.", "log")
    assert untimed.total_us is None
    assert "no times here" in untimed.notes[0]


@pytest.mark.parametrize(
    "name", ["executorch_table.log", "executorch_frame.csv", "executorch_frame.tsv"]
)
def test_the_inspector_s_enclosing_rows_are_not_counted_again(name):
    run = one_run(name)
    assert [kernel.details["delegated"] for kernel in run.kernels] == [1] * 5 + [0, 0, 1, 0] + [
        1
    ] * 4
    assert (run.kernels[1].op, run.kernels[1].time_us) == (
        "Convolution (NHWC, F32) IGEMM",
        pytest.approx(91),
    )
    assert run.kernels[5].time_us == pytest.approx(602.1, abs=0.01)
    assert run.reported_total_us == pytest.approx(1398.7, abs=0.01)
    assert run.load_us == pytest.approx(2312.39, abs=0.01)


def test_a_delegate_that_reports_nothing_keeps_its_one_row():
    (run,) = parse_text(
        "event_block_name event_name avg (us)\nExecute native_call_add.out 5\n"
        "Execute DELEGATE_CALL 90\nExecute Method::execute 100\n",
        "log",
    )
    assert rows(run, "name", "time_us") == [("native_call_add.out", 5), ("DELEGATE_CALL", 90)]


def test_an_rknn2_row_cut_before_its_name_is_not_a_row():
    text = sample("rknn2_table.csv")
    (run,) = parse_text(text[: text.rindex(",2,0,")], "log")
    assert (len(run.kernels), run.partial) == (6, True)

"""torch.profiler, QNN, TFLite Micro, Horizon, Vela and llama-bench, and traces and batches."""

import json

import pytest

from layerscope import LayerscopeError
from layerscope._logs import parse_text
from layerscope._records import Generation, Latency
from tests.logs.forms import FOR_ANY_LOG, sample
from tests.logs.test_formats import one_run, rows
from tests.logs.test_variants import only_run


def event(name, category, start, duration, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "tid": 1,
        "ts": start,
        "dur": duration,
        "args": args,
    }


def test_torch_s_table_gives_own_times_for_one_step():
    run = one_run("torch_profiler_table.log")
    assert rows(run, "name", "kind", "time_us")[2] == (
        "aten::mkldnn_convolution",
        "convolution",
        1475 / 2,
    )
    assert run.reported_total_us == 18099 / 2


def test_torch_s_table_and_trace_of_one_run_agree():
    """The table's "CPU time avg" of the two outermost operators is 867.954us and 3.354ms."""
    run = one_run("torch_profiler_trace.json")
    assert rows(run, "name") == [("aten::conv2d",), ("aten::relu",)]
    assert [kernel.time_us for kernel in run.kernels] == pytest.approx([867.954, 3354], rel=1e-4)
    assert run.kernels[0].input_shapes == ((2, 3, 16, 16), (8, 3, 3, 3), (8,))


def test_torch_s_table_counts_a_gpu_s_time_once():
    run = only_run(
        "Name  Self CPU  Self CUDA  CUDA total  CPU Mem  # of Calls  Input Shapes\n"
        "inference  0.000us  1.100ms  1.100ms  0 b  1  []\n"
        "aten::conv2d  10.000us  0.000us  900.000us  1.50 Kb  3  [[1, 3], []]\n"
        "aten::cudnn_convolution  90.000us  900.000us  900.000us  0 b  3  [[1, 3]]\n"
        "void gemm<float, 128>(int, ...  0.000us  900.000us  900.000us  0 b  3  []\n"
        "aten::add_  20.000us  100.000us  100.000us  -4 b  1  []\n"
        "Self CPU time total: 120.000us\nSelf CUDA time total: 1.000ms\n"
    )
    assert rows(run, "name", "time_us", "calls") == [
        ("aten::cudnn_convolution", 900, 3),
        ("aten::add_", 100, 1),
    ]
    assert (run.device, run.reported_total_us, run.warnings) == ("gpu", 1000, ())


def test_torch_s_nested_times_alone_are_refused():
    with pytest.raises(LayerscopeError, match="no Self CPU"):
        parse_text("Name  CPU total  # of Calls\naten::conv2d  3.000ms  2\n", "log")


def test_torch_s_trace_charges_gpu_kernels_to_their_operator():
    events = [
        event("aten::linear", "cpu_op", 0, 20),
        event("aten::addmm", "cpu_op", 1, 18),
        event("cudaLaunchKernel", "cuda_runtime", 5, 2, correlation=7),
        event("aten::relu", "cpu_op", 30, 10),
        event("cudaLaunchKernel", "cuda_runtime", 32, 2, correlation=8),
        event("gemm", "kernel", 33, 400, correlation=7),
        event("clamp", "kernel", 433, 50, correlation=8),
    ]
    run = only_run(json.dumps({"traceEvents": events}))
    assert rows(run, "name", "time_us", "unit") == [
        ("aten::linear", 400, "GPU"),
        ("aten::relu", 50, "GPU"),
    ]


def test_a_compiled_region_keeps_only_its_own_time():
    events = [event("Torch-Compiled Region", "cpu_op", 0, 100), event("aten::mm", "cpu_op", 9, 70)]
    assert rows(only_run(json.dumps({"traceEvents": events})), "time_us") == [(30,), (70,)]


@pytest.mark.parametrize("link", [{"parent_name": "c_kernel_time"}, {}])
def test_onnx_runtime_s_gpu_events_replace_the_launch_times(link):
    gpu = {"provider": "CUDAExecutionProvider"}
    events = [
        event("c_kernel_time", "Node", 1, 10, op_name="Conv", **gpu),
        event("im2col", "Kernel", 30, 100, op_name="Conv", **link),
        event("gemm", "Kernel", 130, 700, op_name="Conv", **link),
        event("r_kernel_time", "Node", 12, 3, op_name="Reshape", **gpu),
        event("n_kernel_time", "Node", 900, 40, op_name="NonZero", provider="CPUExecutionProvider"),
        event("model_run", "Session", 0, 1000),
    ]
    assert rows(only_run(json.dumps(events)), "name", "time_us") == [
        ("c", 800),
        ("r", 0),
        ("n", 40),
    ]


def test_onnx_runtime_s_nodes_without_names_or_arguments():
    events = [event("_kernel_time", "Node", at, 10 + at, op_name="Conv") for at in (1, 50)]
    events += [event("/a/Relu_kernel_time", "Node", 120, 5), event("model_run", "Session", 0, 200)]
    del events[2]["args"]
    run = only_run(json.dumps(events))
    assert rows(run, "kind", "time_us") == [
        ("convolution", 11),
        ("convolution", 60),
        ("activation", 5),
    ]


def test_trtexec_s_times():
    run = one_run("trtexec_times.json")
    assert (run.samples_us, run.total_us) == ((3000, 2000, 2500), 2500)


def test_qnn():
    run = one_run("qnn_detailed.log")
    assert (run.model, run.load_us) == ("small", 90000)
    assert run.latency_us == Latency(mean=5000, min=4500, max=6000)
    assert rows(run, "name", "kind", "cycles", "time_us")[1] == (
        "_stem_Conv",
        "convolution",
        3000000,
        None,
    )


def test_qnn_s_csv():
    header = (
        "Msg Timestamp,Message,Time,Unit of Measurement,Timing Source,Event Level,Event Identifier"
    )
    lines = [header, "1,INIT,9000,US,NETRUN,ROOT,null"]
    for time in (500, 300, 400):
        lines += [
            f"2,BACKEND,{time},US,BACKEND,ROOT,QNN (execute) time",
            f"2,NODE,{time}0,CYCLES,BACKEND,SUB-EVENT,/a/Conv:OpId_16 (cycles)",
        ]
    run = only_run("\n".join(lines))
    assert (run.total_us, rows(run, "name", "cycles")) == (400, [("/a/Conv", 4000)])


def test_tflite_micro_finds_the_clock_from_the_milliseconds():
    """The sample's clock has 48 ticks in a microsecond."""
    run = one_run("tflite_micro_ticks.log")
    assert [k.time_us for k in run.kernels] == pytest.approx([60000, 30000, 9800, 200], rel=1e-4)
    assert run.reported_total_us == pytest.approx(100000, rel=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        "CONV_2D took 900 ticks (0 ms).\nSOFTMAX took 20 ticks (0 ms).\n",
        "CONV_2D took 900 ticks (1 ms).\nSOFTMAX took 20 ticks (0 ms).\n",
        '"Event","Tag","Ticks"\n0,CONV_2D,900\n1,SOFTMAX,20\n',
        '"Unique Tag","Total ticks across all events with that tag."\nCONV_2D, 900\nSOFTMAX, 20\n'
        '"total number of ticks", 920\n',
    ],
)
def test_tflite_micro_makes_up_no_clock(text):
    run = only_run(text)
    assert rows(run, "op", "cycles", "time_us") == [("CONV_2D", 900, None), ("SOFTMAX", 20, None)]
    assert not run.partial


def test_horizon():
    run = one_run("horizon_profiler.log")
    assert rows(run, "kind", "unit", "time_us") == [
        ("unknown", "NPU", 4000),
        ("quantize", "CPU", 700),
        ("copy", "CPU", 300),
    ]
    assert (run.model, run.reported_total_us) == ("small", 5250)


@pytest.mark.parametrize("name", ["vela_printed.log", "vela_layers.csv"])
def test_vela(name):
    run = one_run(name)
    assert rows(run, "name", "cycles", "macs")[0] == ("stem", 14560, 32 * 32 * 16 * 3 * 3 * 3)
    assert rows(run, "unit")[2:] == [("NPU",), ("CPU",)]
    assert run.total_us is None


LLAMA_TABLE = """\
| model         |     size | backend | threads | fa |          test |            t/s |
| ------------- | -------: | ------- | ------: | -: | ------------: | -------------: |
| small 1B Q4_0 | 0.60 GiB | CPU     |       4 |  0 |         pp512 | 1024.00 ± 2.00 |
| small 1B Q4_0 | 0.60 GiB | CPU     |       4 |  1 |         tg128 |   40.00 ± 0.50 |
"""
LLAMA_ROWS = [
    {"model_type": "small 1B Q4_0", "n_threads": 4, "fa": fa, "n_prompt": prompt, "n_gen": new}
    | {"avg_ns": 10**9 * (prompt + new) // rate, "avg_ts": rate}
    for fa, prompt, new, rate in ((0, 512, 0, 1024), (1, 0, 128, 40))
]


@pytest.mark.parametrize(
    "text",
    [
        LLAMA_TABLE,
        LLAMA_TABLE.replace("pp512", "pp 512"),
        FOR_ANY_LOG["forum page"](LLAMA_TABLE),
        json.dumps(LLAMA_ROWS, indent=2),
        "\n".join(map(json.dumps, LLAMA_ROWS)),
        "\n".join(
            ",".join(map(str, row)) for row in (LLAMA_ROWS[0], *map(dict.values, LLAMA_ROWS))
        ),
    ],
    ids=["table", "old table", "page", "json", "jsonl", "csv"],
)
def test_llama_bench(text):
    assert [(run.model, run.threads, run.generation) for run in parse_text(text, "log")] == [
        ("small 1B Q4_0 (fa 0)", 4, Generation(512, 0, 500_000, 1024)),
        ("small 1B Q4_0 (fa 1)", 4, Generation(0, 128, None, 40)),
    ]


def test_llama_bench_at_a_depth_has_that_context():
    table = LLAMA_TABLE.replace("pp512", "pp8+tg8 @ d64").replace("tg128", "tg128 @ d4096")
    mixed, decoding = (run.generation for run in parse_text(table, "log"))
    assert (mixed.context, mixed.tokens_per_s, mixed.decoding_rate) == (64, 1024, None)
    assert (decoding.context, decoding.decoding_rate) == (4096, 40)


def test_a_damaged_row_of_llama_bench_is_warned_of():
    assert only_run(LLAMA_TABLE.replace("40.00", "4O.00")).unread_lines == 1


@pytest.mark.parametrize(
    ("name", "line", "batch"),
    [
        ("trtexec_name_last.log", "Max batch: 32\nBatch: 16", 16),
        ("trtexec_name_last.log", "Input inference shape: k=2x4,x=16x3x8x8", 16),
        ("trtexec_name_last.log", "Created input binding for x with dimensions 8x3x8x8", 8),
        ("trtexec_name_last.log", "--minShapes=x:1x3 --optShapes=x:4x3 --maxShapes=x:9x3", 4),
        ("trtexec_name_last.log", "Max batch: explicit batch\nBatch: Explicit", None),
        ("litert_profile.log", "Input shapes: [8,32,32,3]", 8),
        ("speed_benchmark_torch.log", '--input_dims="8,3,32,32;8,4"', 8),
        ("onnxruntime_perf_test.log", "Overriding dimension with name, batch_size, to 8", 8),
    ],
)
def test_the_batch_is_read_where_a_log_states_it(name, line, batch):
    first, rest = sample(name).split("\n", 1)
    assert only_run(f"{first}\n{line}\n{rest}").batch == batch


@pytest.mark.parametrize(
    ("command", "mean"), [("benchmark_model --graph=b.tflite\n", 4900), ("", 2000)]
)
def test_a_profile_is_not_joined_to_the_timings_of_another_run(command, mean):
    profile = "".join(sample("litert_profile.log").partition("Operator-wise")[1:])
    text = f"Inference timings in us: Init: 10, Inference (avg): {mean}\n{command}{profile}"
    runs = parse_text(text, "log")
    assert [(run.total_us, len(run.kernels)) for run in runs] == [(mean, 0), (5000, 5)]


@pytest.mark.parametrize("last", ["", "2 | Execute | Method::execute | 1.5\n"])
def test_executorch_s_nanoseconds_under_a_heading_of_ms(last):
    run = only_run(
        "  | event_block_name | event_name | p10 (ms)\n-- | -- | -- | --\n"
        "0 | Execute | Transpose (ND, X32) #1 | 400000\n"
        f"1 | Execute | Convolution (NHWC, F32) GEMM #1 | 900000\n{last}"
    )
    assert rows(run, "time_us") == [(400,), (900,)]
    assert "nanoseconds" in run.notes[0]

"""Stands in for the vendors' programs: refuses what each would refuse, and prints as it does.

The first run of every start takes 50 ms. Each later one takes 10 ms, and where single times are
printed, a further 0.1 ms for each run before it.
"""

import json
import os
import re
import sys


def times_us(count, rising=True):
    return [10_000 + 100 * number * rising if number else 50_000 for number in range(count)]


def flags_of(words, *known):
    flags = dict(word.removeprefix("--").split("=", 1) for word in words)
    assert flags.keys() <= set(known), f"unknown flags {flags.keys() - set(known)}"
    return flags


def speed_benchmark_torch(words, settings):
    inputs = ("input_dims", "input_type", "input_memory_format")
    flags = flags_of(
        words, "model", "warmup", "iter", "report_pep", "no_inputs", "pthreadpool_size", *inputs
    )
    assert os.path.isfile(flags["model"])
    dims, types, formats = (flags.get(key, "contiguous_format").split(";") for key in inputs)
    assert len(dims) == len(types) == len(formats)
    assert set(types) <= {"float", "uint8_t", "int64"}
    times = times_us(int(flags["warmup"]) + int(flags["iter"]))[int(flags["warmup"]) :]
    print("Starting benchmark.\nRunning warmup runs.\nMain runs.")
    for time in times if flags.get("report_pep") == "true" else ():
        row = {"type": "NET", "unit": "us", "metric": "latency", "value": str(time)}
        print("PyTorchObserver", json.dumps(row))
    mean = sum(times) / len(times)
    print(f"Main run finished. Microseconds per iter: {mean:g}. Iters per second: {1e6 / mean:g}")


def executor_runner(words, settings):
    flags = flags_of(words, "model_path", "num_executions", "cpu_threads")
    assert os.path.isfile(flags["model_path"])
    times = times_us(int(flags["num_executions"]), rising=settings.get("each", False))
    lines = [f"Resetting threadpool with num threads = {flags.get('cpu_threads', 4)}"]
    lines.append(f"Model file {flags['model_path']} is loaded.")
    for number, time in enumerate(times if settings.get("each") else (), 1):
        lines.append(f"Iteration {number} of {len(times)}: {time / 1000:f} ms")
    lines.append(f"Model executed successfully {len(times)} time(s) in {sum(times) / 1000:f} ms.")
    for line in () if settings.get("silent") else lines:
        print(f"I 00:00:00.100000 executorch:executor_runner.cpp:100] {line}", file=sys.stderr)
    print("OutputX 0: tensor(sizes=[1, 2], [0.5, 1.])")


def benchmark_model(words, settings):
    counts = ("num_runs", "min_secs", "max_secs", "warmup_runs", "warmup_min_secs", "num_threads")
    classic = ("input_layer", "input_layer_shape", "input_layer_value_range", "enable_op_profiling")
    classic += ("use_xnnpack", "use_gpu", "gpu_backend")
    known = ("graph", *counts, *(["use_profiler"] if settings.get("litert_2") else classic))
    if unknown := [word for word in words if word[2:].partition("=")[0] not in known]:
        print("WARN: Unconsumed cmdline flags:", *unknown)
    flags = flags_of([word for word in words if word not in unknown], *known)
    assert os.path.isfile(flags["graph"])
    assert float(flags["min_secs"]) == float(flags["warmup_min_secs"]) == 0
    print(f"INFO: STARTING!\nINFO: Graph: [{flags['graph']}]\nINFO: Initialized session in 7.5ms.")
    print(
        f"INFO: count={flags['warmup_runs']} first=50000 curr=1 min=1 max=50000 avg=30000 std=1\n"
    )
    print(
        f"INFO: count={flags['num_runs']} first=9000 curr=9000 min=9000 max=12000 avg=10000 std=9"
    )
    print(
        "\nINFO: Inference timings in us: Init: 7500, First inference: 50000, "
        "Warmup (avg): 30000, Inference (avg): 10000"
    )
    if flags.get("enable_op_profiling", flags.get("use_profiler")) == "true":
        print("INFO: Operator-wise Profiling Info for Regular Benchmark Runs:")
        print("=" * 30, "Run Order", "=" * 30)
        print("\t[node type]\t[first]\t[avg ms]\t[%]\t[cdf%]\t[mem KB]\t[times called]\t[Name]")
        print("\tCONV_2D\t7.500\t7.500\t75.000%\t75.000%\t0.000\t1\t[stem]:0")
        print("\tSOFTMAX\t2.500\t2.500\t25.000%\t100.000%\t0.000\t1\t[scores]:1\n")


def benchncnn(words, settings):
    loops, threads, powersave, gpu, cooling = map(int, words[:5])
    assert threads > 0 and gpu == -1
    if powersave in (0, 1, 2):
        os.sched_setaffinity(0, range(os.cpu_count()))
    else:
        print(f"powersave {powersave} not supported", file=sys.stderr)
    keys = flags_of(words[5:], "param", "shape")
    assert os.path.isfile(keys["param"])
    assert re.fullmatch(r"(,?\[\d+(,\d+){0,3}\])+", keys["shape"])
    lines = [f"loop_count = {loops}", f"num_threads = {threads}", f"powersave = {powersave}"]
    lines += [f"gpu_device = {gpu}", f"cooling_down = {cooling}"]
    lines += settings.get("layers", [])
    for name in ["squeezenet", "mobilenet"] if settings.get("old") else [keys["param"]]:
        lines.append(f"{name:>20}  min = {9:7.2f}  max = {12:7.2f}  avg = {10:7.2f}")
    print("\n".join(lines), file=sys.stderr)


def onnxruntime_perf_test(words, settings):
    import getopt

    pairs, (model, results) = getopt.getopt(words, "e:m:r:x:p:u:S:sI")
    flags = dict(pairs)
    assert model.endswith(".onnx") and os.path.isfile(model) and flags["-m"] == "times"
    data = os.path.join(os.path.dirname(model), "test_data_set_0", "input_0.pb")
    assert "-I" in flags or os.path.isfile(data), "there is no test data for model"
    times = times_us(1 + int(flags["-r"]))[1:]
    with open(results, "a") as file:
        file.writelines(f"net,{time / 1e6:g},9000000,99,{n}\n" for n, time in enumerate(times))
    print("Session creation time cost: 0.0075 s\nFirst inference time cost: 50 ms")
    print(f"Total inference time cost: {sum(times) / 1e6:g} s")
    print(f"Total inference requests: {len(times)}")
    print(f"Average inference time cost: {sum(times) / len(times) / 1000:g} ms")
    print("Avg CPU usage: 99 %\nPeak working set size: 9000000 bytes")
    if "-p" in flags:
        write_trace(flags, model, len(times) + 1)


def write_trace(flags, model, runs):
    import shutil

    shutil.copy(model, flags["-u"])
    with open(model, "rb") as file:
        first = re.search(rb"__n\d+__", file.read())[0].decode()
    events = []
    for start in range(0, 1000 * runs, 1000):
        node = {"cat": "Node", "name": f"{first}_kernel_time", "args": {"op_name": "Conv"}}
        events += [
            {**node, "ts": start + 1, "dur": 700},
            {"name": "model_run", "ts": start, "dur": 900},
        ]
    with open(flags["-p"] + "_2025-01-01_00-00-00.json", "w") as file:
        json.dump(events, file)


def main(settings):
    globals()[settings["tool"]](sys.argv[1:], settings)
    with open(settings["log"], "a") as log:
        print(
            json.dumps({"words": sys.argv[1:], "cores": sorted(os.sched_getaffinity(0))}), file=log
        )

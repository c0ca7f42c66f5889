"""ONNX Runtime: the JSON trace of a profiled session, and the output of onnxruntime_perf_test."""

import re
from bisect import bisect_right
from collections import defaultdict
from dataclasses import replace

from layerscope._logs.arrays import Array, JsonObject, find_arrays
from layerscope._logs.tables import (
    check_run,
    doubt_cut,
    doubt_lines,
    file_name,
    find_integer,
    find_number,
    find_text,
    main_dtype,
    make_kernel,
    split_invocations,
)
from layerscope._logs.text import Log
from layerscope._records import DTYPE_BITS, Kernel, Latency, Run, Shape

Event = JsonObject
_NodeKey = tuple[str, str, str]

_SUFFIX = "_kernel_time"
_DTYPES = {"float": "float32", "double": "float64"}
_UNITS = {
    "CPU": "CPU", "Xnnpack": "CPU", "Dnnl": "CPU", "ACL": "CPU", "CUDA": "GPU", "Tensorrt": "GPU",
    "ROCM": "GPU", "MIGraphX": "GPU", "Dml": "GPU", "WebGpu": "GPU", "Rknpu": "NPU",
}  # fmt: skip
_WITH_BODIES = {"Loop", "If", "Scan", "SequenceMap", "BeamSearch", "GreedySearch", "Sampling"}

_TRACE = r'_kernel_time"|"model_run"|"session_initialization"'
_AVERAGE = r"Average inference time cost(?: total)?: ?# ms"
_STAGES = (
    r"perf_test(?:\.exe)?\s",
    r"Setting\sintra_op_num",
    r"Session\screation",
    r"Average\sinference\stime\scost(?:\stotal)?:",
)
_COLD = "The trace holds one run, and a first run is slower than those that follow."
_GPU = "On a GPU a node's time may be only that of launching its kernel, not of running it."

CLUES = ("_kernel_time", "inference time cost")


def sniff(log: Log) -> bool:
    return bool(re.search(_TRACE, log.raw) or re.search(r"inference\stime\scost", log.text))


def parse(log: Log) -> list[Run]:
    arrays = find_arrays(log.raw, "cat|args|ph") if re.search(_TRACE, log.raw) else []
    runs = [_parse_trace(array, log.name) for array in arrays]
    runs += [_parse_perf_test(text, log.name) for text in split_invocations(log.text, *_STAGES)]
    return [run for run in runs if run.kernels or run.reported_total_us is not None]


def trace_kernels(
    events: list[Event], skip_runs: int = 0, with_best: bool = False
) -> tuple[Kernel, ...]:
    """Make a kernel for each node, in order, with its median time over the runs not skipped.

    A node in the body of a Loop or If has the sum of its calls in a run, and the Loop or If
    keeps only the rest of its time. `with_best` adds `min_us`, the best time of all the runs.
    """
    runs = _group_by_run(events)
    first: dict[_NodeKey, Event] = {}
    times: dict[_NodeKey, list[float]] = defaultdict(lambda: [0.0] * len(runs))
    calls: dict[_NodeKey, int] = defaultdict(int)
    for index, run in enumerate(runs):
        for event, own_us in zip(run, _own_times(run), strict=True):
            args = event["args"]
            key = (event["name"], str(args.get("node_index")), str(args.get("op_name")))
            times[key][index] += own_us
            if index >= skip_runs:
                first.setdefault(key, event)
                calls[key] += 1
    kernels = []
    for key, event in first.items():
        kept = times[key][skip_runs:]
        found = _kernel(event, Latency.of(kept).median, max(1, round(calls[key] / len(kept))))
        kernels.append(replace(found, details={"min_us": min(times[key])}) if with_best else found)
    return tuple(kernels)


def _parse_perf_test(text: str, name: str) -> Run:
    mean = find_number(_AVERAGE, text, 1e3)
    path = find_text(r"perf_test(?:\.exe)?\s[^\n]{0,500}?(?<!\S)(\S{1,300}\.(?:onnx|ort))\b", text)
    return Run(
        file_name(path) if path else name,
        "onnxruntime",
        threads=find_integer("intra_op_num_threads to #", text) or None,
        latency_us=Latency(
            median=find_number("P50 Latency: ?# s", text, 1e6),
            p90=find_number("P90 Latency: ?# s", text, 1e6),
            mean=mean,
            min=find_number("Min Latency: ?# s", text, 1e6),
            max=find_number("Max Latency: ?# s", text, 1e6),
        ),
        reported_total_us=mean,
        load_us=find_number("Session creation time cost: ?# s", text, 1e6),
        first_run_us=find_number("First inference time cost: ?# ms", text, 1e3),
        peak_memory_bytes=find_integer("Peak working set size: ?# bytes", text) or None,
    )


def _parse_trace(array: Array, name: str) -> Run:
    events = array.objects
    totals = [float(span["dur"]) for span in _spans(events, "model_run")]
    skipped = 1 if len(totals) > 1 else 0
    kernels = trace_kernels(events, skipped, with_best=len(totals) > 1)
    loads = ("model_loading_uri", "model_loading_array", "session_initialization")
    notes = [_GPU] if any(kernel.unit == "GPU" for kernel in kernels) else []
    if totals:
        notes.append(
            f"Times are medians of the {len(totals) - 1:,} runs after the first."
            if skipped
            else _COLD
        )
    run = Run(
        name,
        "onnxruntime",
        device=_device(kernels),
        precision=main_dtype(kernels),
        reported_total_us=Latency.of(totals[skipped:]).median,
        load_us=sum(float(span["dur"]) for load in loads for span in _spans(events, load)) or None,
        first_run_us=totals[0] if totals else None,
        kernels=kernels,
        notes=tuple(notes),
    )
    damaged = [event for event in events if not _is_node(event) and _is_meant_as_node(event)]
    doubts = array.doubts + doubt_lines(str(event.get("name")) for event in damaged)
    if not totals and not doubts:
        doubts = [doubt_cut("no run in it came to its end")]
    return check_run(run, doubts)


def _device(kernels: tuple[Kernel, ...]) -> str | None:
    units = {kernel.unit for kernel in kernels if kernel.unit}
    return min(units - {"CPU"} or units).lower() if units else None


def _is_meant_as_node(event: Event) -> bool:
    name = str(event.get("name"))
    return name.endswith(_SUFFIX) or (event.get("cat") == "Node" and "_fence_" not in name)


def _is_timed(event: Event) -> bool:
    spans = (event.get("ts"), event.get("dur"))
    return all(isinstance(value, int | float) and 0 <= value < 1e18 for value in spans)


def _is_node(event: Event) -> bool:
    named = str(event.get("name")).endswith(_SUFFIX) and isinstance(event.get("args"), dict)
    return named and _is_timed(event)


def _spans(events: list[Event], name: str) -> list[Event]:
    found = [event for event in events if event.get("name") == name and _is_timed(event)]
    return sorted(found, key=lambda event: event["ts"])


def _group_by_run(events: list[Event]) -> list[list[Event]]:
    """Group the nodes by run, in order of their start. If no run finished, they are one group."""
    nodes = sorted(filter(_is_node, events), key=lambda event: event["ts"])
    spans = _spans(events, "model_run")
    if not spans:
        return [nodes]
    by_thread = defaultdict(list)  # concurrent runs overlap, each on its own thread
    for index, span in enumerate(spans):
        by_thread[str(span.get("tid"))].append(index)
    runs: list[list[Event]] = [[] for _ in spans]
    for node in nodes:
        indices = by_thread.get(str(node.get("tid"))) or range(len(spans))
        index = indices[bisect_right(indices, node["ts"], key=lambda at: spans[at]["ts"]) - 1]
        if 0 <= node["ts"] - spans[index]["ts"] <= spans[index]["dur"]:
            runs[index].append(node)
    return runs


def _own_times(run: list[Event]) -> list[float]:
    own = [float(event["dur"]) for event in run]
    open_by_thread: dict[str, list[int]] = defaultdict(list)
    for index, event in enumerate(run):
        parents = open_by_thread[str(event.get("tid"))]
        while parents and event["ts"] >= run[parents[-1]]["ts"] + run[parents[-1]]["dur"]:
            parents.pop()
        if parents:
            own[parents[-1]] -= event["dur"]
        if str(event["args"].get("op_name")) in _WITH_BODIES:
            parents.append(index)
    return [max(time, 0.0) for time in own]


def _kernel(event: Event, time_us: float | None, calls: int) -> Kernel:
    args, name = event["args"], event["name"].removesuffix(_SUFFIX)
    op = str(args["op_name"]) if args.get("op_name") else None
    provider = str(args.get("provider") or "").removesuffix("ExecutionProvider")
    inputs = _tensors(args.get("input_type_shape"))
    outputs = _tensors(args.get("output_type_shape"))
    typed = inputs or outputs
    return make_kernel(
        name,
        op,
        time_us,
        unit=_UNITS.get(provider, provider or None),
        calls=calls,
        dtype=typed[0][0] if typed else None,
        input_shapes=tuple(shape for _, shape in inputs),
        output_shapes=tuple(shape for _, shape in outputs),
    )


def _tensors(listed: object) -> list[tuple[str | None, Shape | None]]:
    """Read [{"float": [1, 3]}, ...]."""
    tensors = []
    for entry in listed if isinstance(listed, list) else ():
        for spelled, dims in entry.items() if isinstance(entry, dict) else ():
            dtype = _DTYPES.get(spelled.lower(), spelled.lower())
            is_shape = isinstance(dims, list) and all(isinstance(dim, int) for dim in dims)
            tensors.append(
                (dtype if dtype in DTYPE_BITS else None, tuple(dims) if is_shape else None)
            )
    return tensors

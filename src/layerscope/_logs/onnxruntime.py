"""ONNX Runtime: the JSON trace of a profiled session, and the output of onnxruntime_perf_test."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable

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
from layerscope._logs.traces import (
    Span,
    group_spans,
    measure_own_times,
    merge_runs,
    read_span,
    sort_spans,
)
from layerscope._records import DTYPE_BITS, Kernel, Latency, Run, Shape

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
_LAUNCHES = (
    "The trace has no events of the GPU, so a node's time may be only that of launching its "
    "kernels. A build of ONNX Runtime with --enable_cuda_profiling records them."
)
_GPU_TIMES = "A node on the GPU has the time of its kernels there, not that of launching them."

CLUES = ("_kernel_time", "inference time cost")


def sniff(log: Log) -> bool:
    return bool(re.search(_TRACE, log.raw) or re.search(r"inference\stime\scost", log.text))


def parse(log: Log) -> list[Run]:
    arrays = find_arrays(log.raw, "cat|args|ph") if re.search(_TRACE, log.raw) else []
    runs = [_parse_trace(array, log.name) for array in arrays]
    runs += [_parse_perf_test(text, log.name) for text in split_invocations(log.text, *_STAGES)]
    return [run for run in runs if run.kernels or run.reported_total_us is not None]


def trace_kernels(
    events: list[JsonObject], skip_runs: int = 0, with_best: bool = False
) -> tuple[Kernel, ...]:
    """Make a kernel for each node, in order, with its median time over the runs not skipped.

    A node in the body of a Loop or If has the sum of its calls in a run, and the Loop or If
    keeps only the rest of its time. A node on a GPU has the time of its kernels there, if the
    trace has them. `with_best` adds `min_us`, the best time of all the runs.
    """
    spans = list(filter(None, map(read_span, events)))
    nodes = sort_spans(span for span in spans if span.name.endswith(_SUFFIX))
    finished = _find_spans(spans, "model_run")
    on_gpu = _measure_gpu_times(spans)
    runs = []
    for run in group_spans(nodes, finished) if finished else [nodes]:
        own = measure_own_times(run, lambda span: str(span.args.get("op_name")) in _WITH_BODIES)
        keys = _list_node_keys(run)
        runs.append([(key, s, on_gpu.get(s, own[s])) for key, s in zip(keys, run, strict=True)])
    return merge_runs(runs, _kernel, skip_runs, with_best)


def _list_node_keys(run: list[Span]) -> list[Hashable]:
    """Tell the nodes apart. Old versions give an unnamed node neither a name nor an index."""
    keys: list[Hashable] = []
    seen: Counter[Hashable] = Counter()
    for span in run:
        key = (span.name, str(span.args.get("node_index")), str(span.args.get("op_name")))
        seen[key] += span.name == _SUFFIX and "node_index" not in span.args
        keys.append((key, seen[key]))
    return keys


def _measure_gpu_times(spans: list[Span]) -> dict[Span, float]:
    """Add up each node's work on the GPU. The trace lists that work after the node's event."""
    times: dict[Span, float] = defaultdict(float)
    latest: dict[str, Span] = {}
    for span in spans:
        if span.name.endswith(_SUFFIX):
            latest[span.name] = latest[""] = span
        elif span.category == "Kernel" and span.args.get("op_name"):
            parent = str(span.args.get("parent_name", ""))
            if parent in latest:
                times[latest[parent]] += span.duration
    idle = (span for span in spans if times and _unit(span) == "GPU")
    return dict.fromkeys(idle, 0.0) | times


def _parse_perf_test(text: str, name: str) -> Run:
    mean = find_number(_AVERAGE, text, 1e3)
    path = find_text(r"perf_test(?:\.exe)?\s[^\n]{0,500}?(?<!\S)(\S{1,300}\.(?:onnx|ort))\b", text)
    return Run(
        file_name(path) if path else name,
        "onnxruntime",
        threads=find_integer("intra_op_num_threads to #", text) or None,
        batch=find_integer(r"(?i)dimension with name, \w*batch\w*, to #", text)
        or find_integer(r"(?i) -f \"?\w*batch\w*:#", text),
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
    spans = list(filter(None, map(read_span, events)))
    totals = [span.duration for span in _find_spans(spans, "model_run")]
    skipped = 1 if len(totals) > 1 else 0
    kernels = trace_kernels(events, skipped, with_best=len(totals) > 1)
    loads = ("model_loading_uri", "model_loading_array", "session_initialization")
    notes = []
    if any(kernel.unit == "GPU" for kernel in kernels):
        notes.append(_GPU_TIMES if _measure_gpu_times(spans) else _LAUNCHES)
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
        load_us=sum(span.duration for span in spans if span.name in loads) or None,
        first_run_us=totals[0] if totals else None,
        kernels=kernels,
        notes=tuple(notes),
    )
    damaged = [event for event in events if _is_damaged_node(event)]
    doubts = array.doubts + doubt_lines(str(event.get("name")) for event in damaged)
    if not totals and not doubts:
        doubts = [doubt_cut("no run in it came to its end")]
    return check_run(run, doubts)


def _device(kernels: tuple[Kernel, ...]) -> str | None:
    units = {kernel.unit for kernel in kernels if kernel.unit}
    return min(units - {"CPU"} or units).lower() if units else None


def _is_damaged_node(event: JsonObject) -> bool:
    name = str(event.get("name"))
    if name.endswith(_SUFFIX):
        return read_span(event) is None
    return event.get("cat") == "Node" and "_fence_" not in name


def _find_spans(spans: list[Span], name: str) -> list[Span]:
    return sort_spans(span for span in spans if span.name == name)


def _unit(span: Span) -> str | None:
    provider = str(span.args.get("provider") or "").removesuffix("ExecutionProvider")
    return _UNITS.get(provider, provider or None)


def _kernel(span: Span) -> Kernel:
    op = str(span.args["op_name"]) if span.args.get("op_name") else None
    inputs = _tensors(span.args.get("input_type_shape"))
    outputs = _tensors(span.args.get("output_type_shape"))
    typed = inputs or outputs
    return make_kernel(
        span.name.removesuffix(_SUFFIX) or f"unnamed {op or 'node'}",
        op,
        None,
        unit=_unit(span),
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

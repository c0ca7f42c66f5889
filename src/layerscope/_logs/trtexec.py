"""TensorRT's trtexec: its summary, `--dumpProfile`, `--exportProfile` and `--exportTimes`."""

import re
from dataclasses import replace

from layerscope._logs.arrays import Array, JsonObject, find_arrays, is_figure
from layerscope._logs.tables import (
    Doubt,
    check_run,
    check_shares,
    doubt_cut,
    doubt_lines,
    drop_empty,
    file_name,
    find_batch,
    find_integer,
    find_number,
    find_tables,
    find_text,
    make_kernel,
    rescale,
    split_invocations,
)
from layerscope._logs.text import Log
from layerscope._records import Advice, Kernel, Latency, Run, Traits

_COMPUTE = r"GPU\sCompute(?:\sTime:)?\smin"
_NAME_FIRST = r"Layer\sTime\s?\(ms\)\s[^%]{1,80}%"
_NAME_LAST = r"Time\s?\(ms\)\sAvg[^%]{1,60}%\)\sLayer"
_HEADER = f"{_NAME_FIRST}|{_NAME_LAST}"
_STAGES = (r"&&&&\sRUNNING", _COMPUTE, r"===\sProfile\s\(", _HEADER)
_FIGURES = (
    r"(?P<sum>\d{1,15}\.\d\d)\s(?P<avg>\d{1,15}\.\d{2,4})(?:\s\d{1,15}\.\d{4})?"
    r"\s(?P<share>\d{1,3}\.\d)"
)
_BARE_ROW = r"(?m)^(.*?)(?<!\S)\d{1,15}\.\d\d(?: \d{1,15}\.\d{4}){1,2} \d{1,3}\.\d(?!\S)"
_PRECISIONS = {
    "INT8": "int8",
    "FP8": "float8",
    "BF16": "bfloat16",
    "FP16": "float16",
    "FP32": "float32",
}

_DLA_WAIT = (
    "A DLA runs its block in the background, so the time of the row after the block is probably "
    "the wait for it, and no cost of that row."
)
_TIMES = "Times are GPU compute times, without copies. Some versions include the warm-up runs."
_FOREIGN = "A row in braces is a whole subgraph, which hides the times of its operators."

CLUES = ("averageMs", "=== Profile", "GPU Compute", "computeMs")
TRAITS = Traits(
    fast_post_processing=True,
    channel_multiples={"int8": (32, 32), "float16": (8, 8)},
    advice=(
        Advice(
            "wrong-precision",
            "Quantise it to int8, and check its accuracy afterwards. TensorRT needs --int8 for a "
            "model with QuantizeLinear nodes.",
        ),
        Advice(
            "copy-overhead",
            "Quantise the residual inputs of the additions too, so that each QuantizeLinear can "
            "fuse into the convolution before it.",
            "NVIDIA's TensorFlow quantization toolkit, on Q/DQ nodes in residual connections",
            "calibrate",
            operators="^quantizelinear",
        ),
        Advice(
            "copy-overhead",
            "Keep neighbouring layers in one precision, and their channels in multiples of 8 "
            "(FP16) or 32 (INT8), so that TensorRT has no need to reformat between them.",
            "TensorRT developer guide",
            "retrain",
        ),
    ),
)


def sniff(log: Log) -> bool:
    marks = (*_STAGES[1:], '"averageMs"', '"computeMs"')
    return any(re.search(mark, log.text) for mark in marks) or bool(_bare_rows(log.text))


def _bare_rows(text: str) -> list[re.Match[str]]:
    """Find rows that were pasted without their header, by their numbers of decimals."""
    rows = list(re.finditer(_BARE_ROW, text)) if re.search(r"\.\d{4} \d++\.\d\b", text) else []
    return rows if len(rows) >= 3 else []


def parse(log: Log) -> list[Run]:
    arrays = find_arrays(log.raw, "name|count|averageMs") if '"averageMs"' in log.raw else []
    runs = [_parse_json(array, log.name) for array in arrays]
    timings = find_arrays(log.raw, "start(?:Enq|In)Ms") if '"computeMs"' in log.raw else []
    runs += [_parse_times(array, log.name) for array in timings]
    runs += [_parse_text(text, log.name) for text in split_invocations(log.text, *_STAGES)]
    return [_add_notes(run) for run in runs if run.kernels or run.total_us is not None]


def _parse_json(array: Array, name: str) -> Run:
    entries = [entry for entry in array.objects if set(entry) != {"count"}]
    layers = [entry for entry in entries if _is_layer(entry)]
    kernels = tuple(
        make_kernel(layer["name"], None, rescale(layer["averageMs"], 1e3)) for layer in layers
    )
    doubts = array.doubts + doubt_lines(str(entry) for entry in entries if not _is_layer(entry))
    if not doubts and all(is_figure(layer.get("percentage")) for layer in layers):
        doubts = check_shares([layer["percentage"] for layer in layers], step=1e-4)
    return check_run(Run(name, "trtexec", device="gpu", kernels=kernels), doubts)


def _parse_times(array: Array, name: str) -> Run:
    """Read the GPU compute time of each inference, as in the summary."""
    times = [entry.get("computeMs") for entry in array.objects]
    samples = tuple(rescale(time, 1e3) for time in times if is_figure(time))
    run = Run(name, "trtexec", device="gpu", latency_us=Latency.of(samples), samples_us=samples)
    return check_run(run, array.doubts + doubt_lines(str(t) for t in times if not is_figure(t)))


def _is_layer(entry: JsonObject) -> bool:
    return isinstance(entry.get("name"), str) and is_figure(entry.get("averageMs"))


def _parse_text(text: str, name: str) -> Run:
    run = _summary(text, name)
    if header := re.search(_HEADER, text):
        rows, doubts = _rows(text[header.end() :], name_first=header[0].startswith("Layer"))
    elif bare := _bare_rows(text):
        rows, doubts = _rows(text[bare[0].start() :], name_first=bool(bare[-1][1]))
    else:
        return check_run(run, [doubt_cut("its table is missing")] if "=== Profile" in text else [])
    total = rows.pop()[1] if rows and rows[-1][0] == "Total" else None
    times = _times([row for _, row in rows], find_integer(r"Profile \(# iterations", text))
    kernels = tuple(
        make_kernel(name, None, time) for (name, _), time in zip(rows, times, strict=True)
    )
    if total is None:
        doubts.append(doubt_cut("it ends before the row with the total"))
        return check_run(replace(run, kernels=kernels), doubts)
    # The column of sums has more digits than that of averages, so it shows any missing row.
    share = sum(float(row["sum"]) for _, row in rows) + 0.005 * (len(rows) + 1)
    if share < float(total["sum"]) * (1 - 1e-5):
        doubts.append(doubt_cut(f"its rows hold {share / float(total['sum']):.1%} of the total"))
    run = replace(run, kernels=kernels, reported_total_us=rescale(total["avg"], 1e3))
    return check_run(run, doubts)


def _rows(text: str, name_first: bool) -> tuple[list[tuple[str, re.Match[str]]], list[Doubt]]:
    """Names hold spaces, so a name is all that lies between two rows' figures."""
    rows, unread = [], []
    for table in find_tables(_FIGURES, text, _HEADER)[:1]:
        last = table.after.strip().partition("\n")[0]
        last = "Total" if last.startswith("Total") else last
        names = [table.before, *table.between] if name_first else [*table.between, last]
        for name, row in zip(names, table.rows, strict=True):
            lines = [line for line in name.strip().split("\n") if line.strip("-=")]
            stray = [bool(re.search(r"^\.{3}|(?<!\S)\d{1,15}\.\d++(?!\S)", line)) for line in lines]
            unread += [line for line, bad in zip(lines, stray, strict=True) if bad]
            kept = " ".join(line for line, bad in zip(lines, stray, strict=True) if not bad)
            is_total = kept == "Total" or (kept.endswith(" Total") and row["share"] == "100.0")
            rows.append(("Total" if is_total else kept, row))
            if is_total:
                break
    return rows, doubt_lines(unread)


def _times(rows: list[re.Match[str]], iterations: int | None) -> list[float]:
    """Use the printed averages, unless their rounding (to 10 µs in TensorRT 7) distorts the sum."""
    printed = [rescale(row["avg"], 1e3) for row in rows]
    if not iterations or iterations < 100:
        return printed
    exact = [rescale(row["sum"], 1e3 / iterations) for row in rows]
    error = sum(abs(time - other) for time, other in zip(printed, exact, strict=True))
    return exact if error > 0.01 * sum(exact) else printed


def _summary(text: str, name: str) -> Run:
    compute = find_text(rf"({_COMPUTE}[\s\S]{{0,260}})", text) or ""
    low, high, mean, median = (
        find_number(rf"{key}(?: =|:) # ms", compute, 1e3)
        for key in ("min", "max", "mean", "median")
    )
    p90 = find_number(r"percentile\(90%\) = # ms", compute, 1e3)
    path = find_text(r"--(?:onnx|loadEngine|deploy|uff)=(\S++)", text)
    allowed = find_text(r"Precision:\s(FP32[+\w]{0,40})", text) or ""
    built = "--loadEngine" not in text  # a loaded engine has its own precision, whatever the flags
    return Run(
        file_name(path) if path else name,
        "trtexec",
        device="gpu",
        batch=_find_batch(text),
        precision=next(
            (dtype for key, dtype in _PRECISIONS.items() if key in allowed and built), None
        ),
        latency_us=Latency(median, p90, mean, low, high),
        reported_total_us=mean,
        environment=drop_empty(chip=find_text(r"Selected\sDevice:\s([^\n]{1,60})", text)),
    )


def _find_batch(text: str) -> int | None:
    """What trtexec says that it ran comes before what the command asked for."""
    return (
        find_batch(r"Input inference shape[^:]{0,20}: (\S++)", text)
        or find_integer(r"(?<!\w)Batch: #", text)
        or find_batch(r"[Ii]nput binding for \S++ with dimensions (\S++)", text)
        or find_batch(r"--shapes=(\S++)", text)
        or find_batch(r"--optShapes=(\S++)", text)
        or find_integer("--batch=#", text)
    )


def _add_notes(run: Run) -> Run:
    names = [kernel.name for kernel in run.kernels]
    notes = [_FOREIGN] if any(name.startswith("{") for name in names) else []
    if not any(name.endswith(" to nvm") for name in names):
        return replace(run, notes=(*notes, *[_TIMES] * bool(run.samples_us)))
    kernels = _mark_dla_waits(run.kernels)
    return replace(run, kernels=kernels, notes=(*notes, _DLA_WAIT))


def _mark_dla_waits(kernels: tuple[Kernel, ...]) -> tuple[Kernel, ...]:
    """Give the reformat that waits for a DLA's block no kind, so that no finding blames it."""
    marked, running = [], False
    for kernel in kernels:
        if kernel.name.startswith("{"):
            kernel, running = replace(kernel, unit="DLA"), True
        elif running and not kernel.name.endswith(" finish"):
            kernel, running = replace(kernel, kind="unknown", function=None, inserted=False), False
        marked.append(kernel)
    return tuple(marked)

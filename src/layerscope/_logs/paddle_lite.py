"""Paddle-Lite: its profiler's tables of layers and of kernel types, and `benchmark_bin`."""

import re
from dataclasses import replace
from math import prod

from layerscope._logs.tables import (
    INTEGER,
    Doubt,
    Table,
    check_run,
    check_shares,
    drop_repeats,
    file_name,
    find_batch,
    find_integer,
    find_number,
    find_tables,
    find_text,
    main_dtype,
    make_kernel,
    make_op_total,
    rescale,
    split_invocations,
)
from layerscope._logs.text import Log
from layerscope._records import DTYPE_BITS, Kernel, Latency, OpTotal, Run, Shape, Traits

_TITLE = r"(Detailed|Concise)\s(Dispatch|Create)\sProfiler\sSummary"
_PLACE = r"\b(?P<target>\w++)/(?P<dtype>\w++)/(?:NCHW|NHWC|any|Image\w*+|Metal\w*+|unk)"
_DECIMAL = r"\d{1,15}\.\d{1,6}"
_SHARE = rf"(?:{_DECIMAL}|-?nan)\s?%"
_ROW = (
    rf"(?P<op>[A-Za-z_]\w*+)\s{_PLACE}(?P<words>(?:\s(?!{_DECIMAL}\s)\S++){{0,5}})"
    rf"\s(?P<ms>{_DECIMAL})(?:\s{_DECIMAL}){{2,3}}\s(?P<share>{_SHARE})\s(?P<gops>{_DECIMAL})"
    rf"\s(?:(?P<calls>{INTEGER})|{_DECIMAL}|inf|-?nan)"
    rf"(?:\s(?P<gpu>{_DECIMAL})(?:\s{_DECIMAL}){{2}}\s{_SHARE}(?:\s(?:N/A|\d++,[\d,]++)){{0,2}})?"
)
_UNITS = {"arm": "CPU", "x86": "CPU", "host": "CPU", "opencl": "GPU", "metal": "GPU", "cuda": "GPU"}
_HOST_TIMES = "Times are the host's. The GPU's own, which rank differently, are in gpu_us."

_TIMES = r"first\s=\s[\d.]++\smin\s="
_STAGES = (r"=\sModel\sInfo", r"=\sRuntime\sInfo", _TIMES)

CLUES = ("Avg(ms)", "Time(unit: ms)")
TRAITS = Traits(in_file_order=True)


def sniff(log: Log) -> bool:
    marks = (_TITLE, "Kernel?Attr", r"(?:arm|opencl|x86)/\w{1,9}/(?:NCHW|Image)", _TIMES)
    return any(re.search(mark, log.text) for mark in marks)


def parse(log: Log) -> list[Run]:
    benchmarks = (_benchmark(text, log.name) for text in split_invocations(log.text, *_STAGES))
    return _profiles(log) + [run for run in benchmarks if run.reported_total_us is not None]


def _benchmark(text: str, name: str) -> Run:
    times = find_text(rf"((?:init\s=\s\S++\s)?{_TIMES}[\s\S]{{0,60}})", text) or ""
    load, first, low, high, mean = (
        find_number(f"{key} = #", times, 1e3) for key in ("init", "first", "min", "max", "avg")
    )
    path = find_text(r"optimized_model_file:\s(\S+\.nb)", text)
    backend = find_text(r"backend:\s(arm|x86|opencl|metal)", text)
    return Run(
        file_name(path) if path else name,
        "paddle-lite",
        device=backend and _UNITS[backend].lower(),
        threads=find_integer("threads: #", text),
        batch=find_batch(r"input_shape(?:: |=)(\S++)", text),
        latency_us=Latency(mean=mean, min=low, max=high),
        reported_total_us=mean,
        load_us=load,
        first_run_us=first,
    )


def _profiles(log: Log) -> list[Run]:
    """A concise table belongs to the detailed one before it. The Create tables time set-up."""
    runs: list[Run] = []
    for table in find_tables(_ROW, log.text, rf"{_TITLE}|OperatorType"):
        titles = re.findall(_TITLE, table.before)
        if titles and titles[-1][1] == "Create":
            continue
        if titles[-1][0] == "Detailed" if titles else table.rows[0]["calls"] is None:
            runs.append(check_run(_parse_detailed(table, log.name), _doubts(table)))
            continue
        run = runs.pop() if runs and not runs[-1].op_totals else Run(log.name, "paddle-lite")
        doubts = _doubts(table)
        if run.kernels and doubts:  # the layers are the better source, so they stand alone
            runs.append(replace(run, notes=(*run.notes, "The concise table is cut, and left out.")))
        else:
            runs.append(check_run(replace(run, op_totals=_op_totals(table)), doubts))
    return drop_repeats(runs, lambda group: group[-1], "the last, which averages them")


def _doubts(table: Table) -> list[Doubt]:
    shares = [float(row["share"].rstrip("% \n")) for row in table.rows if "nan" not in row["share"]]
    return table.find_doubts(rf"{_PLACE}|\d%\s\d") + check_shares(shares, step=0.01)


def _parse_detailed(table: Table, name: str) -> Run:
    kernels = tuple(_kernel(row, number) for number, row in enumerate(table.rows, start=1))
    units = {kernel.unit for kernel in kernels}
    return Run(
        name,
        "paddle-lite",
        device="gpu" if "GPU" in units else "cpu" if units == {"CPU"} else None,
        precision=main_dtype(kernels),
        kernels=kernels,
        notes=(_HOST_TIMES,) if any("gpu_us" in kernel.details for kernel in kernels) else (),
    )


def _kernel(row: re.Match[str], number: int) -> Kernel:
    """Layers have no names here, so they go by their row and their kernel function."""
    words = row["words"].split()
    data, weight, result = map(_shapes, ["", "", "", *words][-3:])
    function = words[0] if len(words) == 5 and words[0] not in ("NotImpl", "N/A") else row["op"]
    dtype = "float32" if row["dtype"] == "float" else row["dtype"].removesuffix("_t")
    gpu_us = rescale(row["gpu"] or 0, 1e3)
    found = make_kernel(
        f"row {number} ({function})",
        row["op"],
        rescale(row["ms"], 1e3),
        unit=_UNITS.get(row["target"], row["target"].upper()),
        dtype=dtype if dtype in DTYPE_BITS else None,
        input_shapes=data + weight,
        output_shapes=result,
        flops=round(float(row["gops"]) * 1e9) or None,
        details={"gpu_us": gpu_us} if gpu_us else {},
    )
    if row["op"] not in ("conv2d", "depthwise_conv2d") or not weight or not result:
        return replace(found, kind="unknown") if row["op"] == "subgraph" else found
    macs = prod(result[0]) * prod(weight[0][1:])  # the printed GOPs have too few digits
    return replace(found, macs=macs, flops=2 * macs)


def _shapes(text: str) -> tuple[Shape, ...]:
    if not re.fullmatch(r"\d{1,15}(?:x\d{1,15}){0,7}", text):
        return ()
    return (tuple(map(int, text.split("x"))),)


def _op_totals(table: Table) -> tuple[OpTotal, ...]:
    """The table has a row for each kernel function, whose time covers all its calls."""
    totals: dict[str, tuple[float, int]] = {}
    for row in table.rows:
        time, calls = totals.get(row["op"], (0.0, 0))
        totals[row["op"]] = time + rescale(row["ms"], 1e3), calls + int(row["calls"] or 1)
    return tuple(make_op_total(op, time, calls) for op, (time, calls) in totals.items())

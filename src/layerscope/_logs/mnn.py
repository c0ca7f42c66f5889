"""MNN: `benchmark.out`'s line for each model, and the rows of `timeProfile` and `MNNV2Basic`."""

import re
from dataclasses import replace

from layerscope._logs.tables import (
    NUMBER,
    Table,
    add_warnings,
    check_run,
    doubt_cut,
    drop_empty,
    file_name,
    find_batch,
    find_integer,
    find_number,
    find_tables,
    find_text,
    make_kernel,
    make_op_total,
    rescale,
    split_invocations,
)
from layerscope._logs.text import Log
from layerscope._records import CONTRACTIONS, Kernel, Latency, Run

_FIGURES = (
    rf"max\s?=\s?(?P<max>{NUMBER})\s?ms\smin\s?=\s?(?P<min>{NUMBER})\s?ms"
    rf"\savg\s?=\s?(?P<avg>{NUMBER})\s?ms"
)
_MODEL = rf"(?:\[\s-\s\]\s)?(?P<model>\S++)\s{_FIGURES}"
_NODES = r"Node\sName\sOp\sType"
_TYPES = r"Node\sType\sAvg\(ms\)"
_DECIMAL = r"\d{1,15}\.\d{6}"
_NODE = rf"(\S++)\s([A-Za-z]\w*+)\s({_DECIMAL})\s{_DECIMAL}\s({_DECIMAL}|-?nan)"
_TYPE = rf"(?<!\S)([A-Za-z]\w*+)\s({_DECIMAL})\s{_DECIMAL}\s({_DECIMAL})\s(?:{_DECIMAL}|-?nan)"
_STAGES = (r"timeProfile\.out", r"Open\sModel", _NODES, _TYPES, r"total\stime\s:")
_BASIC_MARK = r"\]\srun\s\d++\saverage\scost"
_BASIC_ROW = (
    rf"(\S++)\s\[(\w++)\]\srun\s\d++\saverage\scost\s({NUMBER})\sms,"
    r"\s\S++\s%,\sFlopsRate:\s\S++\s%"
)
_BASIC_END = r"Avg=\s\S++\sms,\sOpSum"

_GPUS = {"1": "Metal", "2": "CUDA", "3": "OpenCL", "6": "OpenGL", "7": "Vulkan"}
_GPU_TIMES = "MNN's times for layers on a GPU are not credible: they mostly show queueing."
_NO_TOTAL = doubt_cut("it ends before the line with the total time")

CLUES = ("avg =", "Avg(ms)", "average cost")


def sniff(log: Log) -> bool:
    return any(re.search(mark, log.text) for mark in (_FIGURES, _NODES, _TYPES, _BASIC_MARK))


def parse(log: Log) -> list[Run]:
    profiles = [_profile(text, log.name) for text in split_invocations(log.text, *_STAGES)]
    profiles += [
        _parse_basic(table, log.name) for table in find_tables(_BASIC_ROW, log.text, _BASIC_END)
    ]
    return _benchmarks(log.text) + [run for run in profiles if run.kernels or run.op_totals]


def _benchmarks(text: str) -> list[Run]:
    runs = []
    chip = find_text(r'Hardware\s=\s"([^"\n]{1,60})"', text)
    for table in find_tables(_MODEL, text, r"Forward\stype"):
        backend = find_text(r"Forward\stype:\s\*{0,2}(\w++)", table.before)
        settings = Run(
            "",
            "mnn",
            device="gpu" if backend in _GPUS.values() else backend and backend.lower(),
            threads=find_integer("thread=#", table.before) if backend == "CPU" else None,
            environment=drop_empty(chip=chip, backend=backend),
        )
        first, *others = (_model(row, settings) for row in table.rows)
        # Back ends chatter between the rows, so only what resembles a row counts as unread.
        around = replace(table, before="\n".join([table.before, *table.between]), between=[])
        doubts = around.find_doubts(r"(?:min|max|avg)\s?=\s?\d|\[\s-\s\]")
        runs += [add_warnings(first, doubts), *others]
    return runs


def _model(row: re.Match[str], settings: Run) -> Run:
    low, high, mean = (rescale(row[key], 1e3) for key in ("min", "max", "avg"))
    latency = Latency(mean=mean, min=low, max=high)
    return replace(settings, model=row["model"], latency_us=latency, reported_total_us=mean)


def _profile(text: str, name: str) -> Run:
    nodes, *types = re.split(_TYPES, text, maxsplit=1)
    tables = find_tables(_NODE, nodes, _NODES) if types or re.search(_NODES, nodes) else []
    macs = find_number("total mflops : #", text, 1e6)
    backend = find_text(r"timeProfile\.out\s\S++\s\d++\s(\d\d?)(?!\S)", text)
    on_gpu = backend in _GPUS or (backend is None and bool(re.search("OpenCL|Vulkan|Metal", text)))
    path = find_text(r"Open\sModel\s(\S++)", text)
    run = Run(
        file_name(path) if path else name,
        "mnn",
        device="gpu" if on_gpu else "cpu" if backend == "0" else None,
        threads=None if on_gpu else find_integer("ThreadNumber = #", text),
        batch=find_batch(r"timeProfile\.out \S++ \d++ \d++ (\S++)", text),
        reported_total_us=find_number("total time : # ms", text, 1e3),
        kernels=tuple(_kernel(row, macs) for table in tables for row in table.rows),
        op_totals=tuple(
            make_op_total(op, rescale(time, 1e3), round(float(count)))
            for op, time, count in re.findall(_TYPE, "".join(types))
        ),
        notes=(_GPU_TIMES,) if on_gpu else (),
    )
    doubts = [doubt for table in tables for doubt in table.find_doubts(rf"{_DECIMAL}\s\d")]
    if not tables and re.search(_NODES, nodes):
        doubts.append(doubt_cut("its table of nodes has no rows that can be read"))
    if run.reported_total_us is None:
        doubts.append(_NO_TOTAL)
    return check_run(run, doubts, slack_us=1 + 1e-4 * (run.reported_total_us or 0))


def _parse_basic(table: Table, name: str) -> Run:
    """The rows must add up to OpSum, but the time of an inference is Avg."""
    mean, rows, low, high = (
        find_number(f"{key} ?= ?# ms", table.after[:200], 1e3)
        for key in ("Avg", "OpSum", "min", "max")
    )
    path = find_text(r"Open\sModel\s(\S++)", table.before)
    run = Run(
        file_name(path) if path else name,
        "mnn",
        latency_us=Latency(mean=mean, min=low, max=high),
        reported_total_us=rows,
        kernels=tuple(make_kernel(row[1], row[2], rescale(row[3], 1e3)) for row in table.rows),
    )
    doubts = table.find_doubts("FlopsRate|average cost") + [_NO_TOTAL] * (rows is None)
    return replace(check_run(run, doubts, slack_us=1 + 1e-4 * (rows or 0)), reported_total_us=mean)


def _kernel(row: re.Match[str], all_macs: float | None) -> Kernel:
    """What MNN calls flops are multiply-accumulates, and a row has its share of them."""
    name, op, time, share = row.groups()
    found = make_kernel(name, op, rescale(time, 1e3))
    if found.kind not in CONTRACTIONS or not all_macs or "nan" in share:
        return found
    return replace(found, macs=round(all_macs * float(share) / 100) or None)

"""OpenVINO's benchmark_app: its summary, the counters of `-pc`, and its CSV reports."""

import re
from dataclasses import replace

from layerscope._logs.sheets import DELIMITER, column_mark, read_sheet
from layerscope._logs.tables import (
    MICROSECONDS,
    NUMBER,
    Table,
    check_run,
    doubt_cut,
    doubt_lines,
    drop_empty,
    file_name,
    find_integer,
    find_number,
    find_tables,
    find_text,
    lines_with,
    main_dtype,
    make_kernel,
    rescale,
    split_invocations,
)
from layerscope._logs.text import Log, collapse
from layerscope._records import Kernel, Latency, Run

_COUNTERS_MARK = column_mark("execStatus")
_COLUMNS = ("layername", "execstatus", "layertype", "exectype", "realtime (ms)", "cputime (ms)")
_REPORT_MARK = rf"(?:topology|model time \(ms\)|network time \(ms\)){DELIMITER}"
_SUMMARY = r"Count:\s\d++\siterations\sDuration:"
_STAGES = (r"benchmark_app(?:\.exe|\.py)?\s-", r"\[Step\s1/\d", r"\[Step\s11/11\]", _SUMMARY)

_STATUS = r"(?:Status\.)?(?P<status>EXECUTED|NOT_RUN|OPTIMIZED_OUT)"
_TIME = rf"\d{{1,3}}:\d\d:\d\d(?:\.\d{{1,6}})?|{NUMBER}"
# It may be blank, and the next row's name is then not its value.
_IMPLEMENTATION = (
    r"execType:(?:(?: ?|\n(?![^\n]{{0,300}}(?:EXECUTED|NOT_RUN|OPTIMIZED_OUT)))"
    r"(?!realTime)(?P<{}>\S{{1,200}}?))?"
)
# Columns run together where a value fills its width, and execType has moved between versions.
_ROW = (
    rf"(?P<name>\S{{1,300}}?)\s?{_STATUS}\s?layerType:\s?(?P<op>\S{{0,100}}?)\s?"
    rf"(?:{_IMPLEMENTATION.format('before')}\s?)?"
    rf"realTime(?P<ms>\s\(ms\))?:\s?(?P<time>{_TIME})\s?cpu(?:Time)?(?:\s\(ms\))?:\s?(?:{_TIME})"
    rf"(?:\s?proportion:\s?\S++)?(?:\s?{_IMPLEMENTATION.format('after')})?"
)
_TOTAL = rf"Total\stime:\s?({_TIME})\s?(micro|milli)seconds"
_LIKE_A_ROW = "layerType:|realTime:|NOT_RUN|EXECUTED"
_HEADING = r"Performance\scounts|Total\stime|layerName"
_DTYPES = {
    "fp32": "float32", "f32": "float32", "fp16": "float16", "f16": "float16", "bf16": "bfloat16",
    "i8": "int8", "u8": "uint8", "i32": "int32",
}  # fmt: skip

CLUES = ("layerType", "execStatus", "Throughput:", "number of iterations")


def sniff(log: Log) -> bool:
    marks = (
        "layerType:",
        "(?i)execStatus",
        _SUMMARY,
        r"total\snumber\sof\siterations",
    )
    return any(re.search(mark, log.text) for mark in marks)


def parse(log: Log) -> list[Run]:
    runs = [run for text in split_invocations(log.text, *_STAGES) for run in _runs(text, log.name)]
    if not any(run.kernels for run in runs):
        runs += _runs(_as_printed(read_sheet(log, _COUNTERS_MARK)), log.name)
    return runs or _report(log)


def _as_printed(sheet: list[list[str]]) -> str:
    """Convert the counters' CSV to the form of the printed counters."""
    titles = [title.lower() for title in sheet[0]] if sheet else []
    lines = []
    for cells in sheet:
        row = dict(zip(titles, cells, strict=False))
        name, status, op, how, real, cpu = ("_".join(row.get(key, "").split()) for key in _COLUMNS)
        if name == "Total" and not status:
            lines.append(f"Total time: {real} milliseconds")
        elif re.fullmatch(_STATUS, status):
            times = f"realTime (ms): {real} cpuTime (ms): {cpu or 0}"
            lines.append(f"{name} {status} layerType: {op} execType: {how} {times}")
        else:
            lines.append(" ".join(cells))
    return collapse("\n".join(lines))


def _runs(text: str, name: str) -> list[Run]:
    """Make a run for each infer request, but only one for requests that print the same counters."""
    summary = _summary(text, name)
    tables = find_tables(_ROW, text, _HEADING) if "layerType:" in text else []
    runs: list[Run] = []
    for run in (_add_counters(summary, table) for table in tables):
        if not runs or run != runs[-1]:
            runs.append(run)
    if runs or summary.reported_total_us is None:
        return runs
    return [check_run(summary, doubt_lines(lines_with(_LIKE_A_ROW, text)))]


def _summary(text: str, name: str) -> Run:
    figures = find_text(rf"{_SUMMARY}([\s\S]{{0,300}})", text) or ""
    low, high, mean = (_latency(key, figures) for key in ("Min", "Max", "Average|AVG"))
    median = _latency("Median|Latency", figures)
    path = find_text(r"benchmark_app\S{0,4}\s(?:[^\n]{0,300}?\s)?-m\s(\S++)", text)
    device = find_text(r"(?i)Execution[_\s]Devices:\s?\[?\s?'?(\w++)", text)
    return Run(
        file_name(path) if path else name,
        "openvino",
        device=device and device.lower(),
        threads=find_integer("INFERENCE_NUM_THREADS: #", text) or None,
        batch=find_integer("batch size: #", text),
        latency_us=Latency(median=median, mean=mean, min=low, max=high),
        reported_total_us=mean or median,
        load_us=_load(
            text, "Read (?:model|network) took # ms", "(?:Compile model|Load network) took # ms"
        ),
        first_run_us=find_number("First inference took # ms", text, 1e3),
        environment=drop_empty(openvino=find_text(r"Build\s\.{3,40}\s(\d{4}\.\d[\d.]{0,6})", text)),
    )


def _latency(label: str, text: str) -> float | None:
    match = re.search(rf"(?i:{label}):\s({NUMBER})\s(ms|us)", text)
    return rescale(match[1], MICROSECONDS[match[2]]) if match else None


def _load(text: str, *steps: str) -> float | None:
    return sum(find_number(step, text, 1e3) or 0 for step in steps) or None


def _report(log: Log) -> list[Run]:
    """Read benchmark_report.csv, which has no layers."""
    text = "\n".join(": ".join(cells[:2]) for cells in read_sheet(log, _REPORT_MARK))
    low, high, mean, median = (
        find_number(rf"(?im)^{label}(?: \(ms\))?: #", text, 1e3)
        for label in (
            "min latency",
            "max latency",
            "(?:avg|average) latency",
            "(?:median )?latency",
        )
    )
    device = find_text(r"target device: (\w++)", text)
    run = Run(
        log.name,
        "openvino",
        device=device and device.lower(),
        batch=find_integer("batch size: #", text),
        latency_us=Latency(median=median, mean=mean, min=low, max=high),
        reported_total_us=mean or median,
        load_us=_load(text, r"read \w+ time \(ms\): #", r"(?:compile|load) \w+ time \(ms\): #"),
        first_run_us=find_number(r"first inference time \(ms\): #", text, 1e3),
    )
    return [] if run.reported_total_us is None else [run]


def _add_counters(summary: Run, table: Table) -> Run:
    unit = summary.device.upper() if summary.device in ("cpu", "gpu", "npu") else None
    # A name with spaces leaves its first words before the row.
    starts = [gap.rpartition("\n")[2].lstrip() for gap in (table.before, *table.between)]
    starts = ["" if re.search(f"{_HEADING}|{_LIKE_A_ROW}", start) else start for start in starts]
    kernels = tuple(_kernel(*pair, unit) for pair in zip(starts, table.rows, strict=True))
    total = re.search(_TOTAL, table.after)
    between = [
        gap for gap in table.between if re.search(r"Type|Time|cpu|_RUN|EXEC|\.{3}|\n.*\n", gap)
    ]
    doubts = replace(table, between=between).find_doubts(_LIKE_A_ROW)
    if not total:
        doubts.append(doubt_cut("it ends before the line with the total time"))
    run = replace(summary, kernels=kernels, precision=main_dtype(kernels))
    if not total:
        return check_run(run, doubts)
    run = replace(run, reported_total_us=_microseconds(total[1], total[2] == "milli"))
    return check_run(run, doubts, slack_us=5.5)  # a sorted report rounds its total to 10 µs


def _kernel(start: str, row: re.Match[str], unit: str | None) -> Kernel:
    how = row["before"] or row["after"] or ""
    details = {"status": row["status"], **drop_empty(implementation=how)}
    time = _microseconds(row["time"], bool(row["ms"]))
    dtype = _DTYPES.get(how.rpartition("_")[2].lower())
    name = start + row["name"]
    return make_kernel(name, row["op"] or None, time, unit=unit, dtype=dtype, details=details)


def _microseconds(time: str, in_milliseconds: bool) -> float:
    if ":" not in time:
        return rescale(time, 1e3 if in_milliseconds else 1)
    hours, minutes, seconds = map(float, time.split(":"))
    return rescale(3600 * hours + 60 * minutes + seconds, 1e6)

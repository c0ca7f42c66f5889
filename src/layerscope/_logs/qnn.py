"""Qualcomm QNN: what `qnn-profile-viewer` prints, and its CSV, which ONNX Runtime also writes."""

import re
from collections import defaultdict
from dataclasses import replace
from statistics import median

from layerscope._base.units import duration
from layerscope._logs.sheets import column_mark, read_sheet
from layerscope._logs.tables import (
    NUMBER,
    check_run,
    doubt_cut,
    find_number,
    find_tables,
    find_text,
    make_kernel,
    split_invocations,
)
from layerscope._logs.text import Log
from layerscope._records import Kernel, Latency, Run

_SECTION = r"Execute\sStats\s\((\w++)\):"
_GRAPH = r"Graph\s\d++\s\(([^)]{1,200})\):"
_STAGES = (r"(?<!De-)Init\sStats:", r"Execute\sStats\s\(Average\):")
# A node has an OpId on the NPU. Other back ends print only its name.
_NODE = (
    r"(?!NetRun)(?:(?P<name>\S+?)[:\s]OpId_\d++(?:\s\(\w++\))?|(?<!\S\ )(?P<bare>[^\s()]+))"
    rf"\s?:\s(?P<amount>{NUMBER})\s(?P<unit>cycles|us)"
)
_CSV_MARK = column_mark("Unit of Measurement")
_CSV_COLUMNS = ("message", "time", "unit of measurement", "event level", "event identifier")
_CYCLES = "The NPU reports cycles for its nodes, and a time only for the whole model."

CLUES = ("Execute Stats", "Unit of Measurement")


def sniff(log: Log) -> bool:
    return bool(re.search(rf"{_SECTION}|Unit\sof\sMeasurement.{{1,5}}Timing\sSource", log.text))


def parse(log: Log) -> list[Run]:
    runs = [run for text in split_invocations(log.text, *_STAGES) for run in _parse(text, log.name)]
    runs.append(_parse_sheet(read_sheet(log, _CSV_MARK), log.name))
    return [run for run in runs if run.kernels or run.reported_total_us is not None]


def _parse(text: str, name: str) -> list[Run]:
    """Make a run for each graph. The figures before the Execute sections are of the set-up."""
    setup, *parts = re.split(_SECTION, text)
    graphs: dict[str, dict[str, str]] = defaultdict(dict)
    for section, body in zip(parts[::2], parts[1::2], strict=True):
        unnamed, *named = re.split(_GRAPH, body)
        for graph, figures in zip(named[::2] or [name], named[1::2] or [unnamed], strict=True):
            graphs[graph.replace("\n", "")].setdefault(section, figures)
    load = find_number(r"(?<!De-)Init Stats:[^:]{0,200}NetRun: # us", setup)
    return [replace(_parse_graph(graph, found), load_us=load) for graph, found in graphs.items()]


def _parse_graph(name: str, sections: dict[str, str]) -> Run:
    mean, low, high = (
        find_number("NetRun: # us", sections.get(key, "")) for key in ("Average", "Min", "Max")
    )
    text = sections.get("Average", "")
    kernels = tuple(
        _kernel(row["name"] or row["bare"], float(row["amount"]), row["unit"])
        for table in find_tables(_NODE, text, _SECTION)
        for row in table.rows
    )
    accelerator = find_number(r"\(Accelerator \(execute\) time\): # us", text)
    cycles = find_number(r"\(Accelerator \(execute\) time \(cycles\)\): # cycles", text)
    run = _make_run(name, Latency(mean=mean, min=low, max=high), accelerator, kernels)
    is_cut = kernels and cycles and sum(kernel.cycles or 0 for kernel in kernels) < 0.99 * cycles
    return check_run(run, [doubt_cut("its nodes lack some of the cycles")] if is_cut else [])


def _parse_sheet(sheet: list[list[str]], name: str) -> Run:
    """The sheet has a row for each event of each inference, so take the medians."""
    titles = [title.lower() for title in sheet[0]] if sheet else []
    totals: dict[str, list[float]] = defaultdict(list)
    nodes: dict[tuple[str, str], list[float]] = defaultdict(list)
    for cells in sheet[1:]:
        row = dict(zip(titles, cells, strict=False))
        message, time, unit, level, event = (row.get(title, "") for title in _CSV_COLUMNS)
        if not re.fullmatch(NUMBER, time) or unit not in ("US", "CYCLES"):
            continue
        if level == "SUB-EVENT" and message in ("NODE", "EXECUTE"):
            nodes[event, unit.lower()].append(float(time))
        elif unit == "US":
            is_outermost = message == "EXECUTE" and row.get("timing source") == "NETRUN"
            totals["NetRun" if is_outermost else event].append(float(time))
    kernels = tuple(
        _kernel(find_text(r"(.+)[: ]OpId_", event) or event, median(amounts), unit)
        for (event, unit), amounts in nodes.items()
    )
    latency = Latency.of(totals["NetRun"] or totals["QNN (execute) time"])
    return _make_run(
        name, latency, Latency.of(totals["Accelerator (execute) time"]).median, kernels
    )


def _make_run(
    name: str, latency: Latency, accelerator_us: float | None, kernels: tuple[Kernel, ...]
) -> Run:
    notes = [_CYCLES] if any(kernel.cycles for kernel in kernels) else []
    if accelerator_us:
        notes.append(
            f"The accelerator itself takes {duration(accelerator_us)} ({accelerator_us:,.0f} µs). "
            "The rest of the time is spent in calling it and in moving data."
        )
    return Run(
        name,
        "qnn",
        device="npu" if notes else None,
        latency_us=latency,
        reported_total_us=latency.mean,
        kernels=kernels,
        notes=tuple(notes),
    )


def _kernel(name: str, amount: float, unit: str) -> Kernel:
    if unit == "cycles":
        return make_kernel(name, None, None, cycles=round(amount))
    return make_kernel(name, None, amount)

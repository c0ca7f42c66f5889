"""LiteRT and TensorFlow Lite: `benchmark_model`, with or without `--enable_op_profiling`."""

import re
from dataclasses import replace
from math import inf

from layerscope._logs.kinds import xnnpack_dtype
from layerscope._logs.sheets import DELIMITER, read_sheet
from layerscope._logs.tables import (
    INTEGER,
    NUMBER,
    Table,
    check_run,
    check_shares,
    doubt_cut,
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
from layerscope._logs.text import Log, collapse
from layerscope._records import Kernel, Latency, OpTotal, Run

_TIMINGS = r"[Ii]nference\stimings\sin\sus"
_RESULTS = r"Model\sinitialization:\s\d"  # LiteRT 2 prints this list instead
_PROFILE = r"Operator-wise\sProfiling"
_STAGES = (
    "--graph=",
    "STARTING!",
    r"Graph:\s\[",
    r"Initialized\ssession",
    _TIMINGS,
    _RESULTS,
    _PROFILE,
)
_CSV_MARK = rf"node type{DELIMITER}(?:start|first)"

_DECIMAL = r"-?\d{1,15}\.\d{1,9}"
_PHASE = r"LiteRT::\w++\[[\w\s]{1,60}\]"  # LiteRT 2's own work around the model
_TYPE = rf"(?P<op>{_PHASE}|[A-Za-z][^\s%\]]*+(?: (?!-?\d++\.)[^\s%\]=]++){{0,9}}?)"
_SHARES = rf"(?P<share>{_DECIMAL})%\s(?P<cdf>{_DECIMAL})%\s{_DECIMAL}\s(?P<calls>{INTEGER})"
_NAME = (
    r"\[[^%]{0,2000}?\](?:\n?:\n?\w++)?(?!\S)|Delegate/[^%]{1,200}?:\d++(?!\S)"
    rf"|{_PHASE}\S*+|\S++"
)
_ROW = rf"{_TYPE}(?:\s{_DECIMAL}){{1,2}}\s(?P<ms>{_DECIMAL})\s{_SHARES}\s(?P<name>{_NAME})"
_SUMMARY_ROW = rf"(?<!\S){_TYPE}\s(?P<count>{INTEGER})\s(?P<ms>{_DECIMAL})\s{_SHARES}(?!\S)"
_HEADING = r"Run\sOrder|Top\sby|\[node\stype\]|node\stype\s(?:start|first)"
_INNER = r"Subgraph\s\(index|Delegate\sinternal"

_THREADS = r"(?:(?:Num threads|threads used for CPU inference): \[|--num_threads=)#"
_SHAPES = r"(?:Input shapes: |--input_layer_shape=)(\S++)"
_UNUSED_SHAPES = r"Unconsumed\scmdline\sflags:[^\n]{0,500}--input_layer_shape"
_STATISTICS = ("median", "avg", "min", "max")
_MEMORY = (  # the peak if it was measured, else the growth since the tool started
    r"Overall peak memory footprint \(MB\)[^:]{0,40}: #",
    r"Peak memory: # MB",
    r"\(MB\): init=\S{1,20} overall=#",
    r"Overall footprint: # MB",
)
_SETUP = {"AllocateTensors", "ModifyGraphWithDelegate"}
_UNITS = {
    "xnnpack": "CPU", "flex": "CPU", "gpu": "GPU", "metal": "GPU", "litert_cl": "GPU",
    "hexagon": "DSP", "nnapi": "NNAPI", "coreml": "Core ML", "edgetpu": "NPU", "vx": "NPU",
    "neutron": "NPU", "ethos": "NPU", "qnn": "NPU", "dispatch": "NPU",
}  # fmt: skip

CLUES = ("cdf", "timings in us", "(avg)")


def sniff(log: Log) -> bool:
    if re.search(_RESULTS, log.text):
        return "(avg):" in log.text
    marks = (_TIMINGS, _PROFILE, r"\[[Nn]ode\stype\]", _CSV_MARK, r"%\s\d{1,9}\.\d{3}\s\d{1,9}\s\[")
    return any(re.search(mark, log.text) for mark in marks)


def parse(log: Log) -> list[Run]:
    text = log.text
    if sheet := read_sheet(log, _CSV_MARK):
        before = text[: max(text.find("node type"), 0)]
        text = before + collapse("\n".join(map(_as_printed, sheet)))
    return [
        run for session in split_invocations(text, *_STAGES) for run in _runs(session, log.name)
    ]


def _as_printed(cells: list[str]) -> str:
    """Convert a CSV row to the printed table's form. A node's type may itself hold commas."""
    if not any(cell.endswith("%") for cell in cells):
        return " ".join(cells)
    start = next((at for at, cell in enumerate(cells) if re.fullmatch(NUMBER, cell)), 0)
    share = next(at for at, cell in enumerate(cells) if cell.endswith("%"))
    name = " ".join(cells[share + 4 :]).replace("\t", ",").strip()
    figures = cells[start : share + 4]
    wholes = {len(figures) - 1} if name else {0, len(figures) - 1}
    printed = [cell if at in wholes else _decimal(cell) for at, cell in enumerate(figures)]
    return " ".join([", ".join(cells[:start]), *printed, name])


def _decimal(cell: str) -> str:
    return re.sub(f"^{NUMBER}", lambda number: f"{float(number[0]):.6f}", cell)


def _runs(text: str, name: str) -> list[Run]:
    whole_model = _whole_model(text, name)
    profile = re.split(_PROFILE, text)[-1]
    if len(profile) == len(text):
        profile = re.split(r"Benchmark\sInitialization", text)[0]
    tables = [
        table
        for table in find_tables(_ROW, profile, _HEADING)
        if any(row["op"] not in _SETUP for row in table.rows)
    ]
    earlier = []
    if tables and (_profiled_total(profile) or 0) > 1.2 * (whole_model.reported_total_us or inf):
        # Operators can't take longer than their inference, so the profile is of another run.
        earlier, whole_model = [whole_model], Run(name, "litert")
    ordered = [table for table in tables if not _is_top_list(table)]
    outer = [table for table in ordered if not re.search(_INNER, table.before)] or tables[:1]
    ends = [*(table.rows[0].start() for table in outer[1:]), len(profile)]
    runs = [
        _add_profile(whole_model, table, profile[table.rows[-1].end() : end])
        for table, end in zip(outer, ends, strict=False)
    ]
    if not runs:
        return _without_rows(whole_model, profile, asked=bool(re.search(_PROFILE, text)))
    return earlier + ([_with_inner_tables(runs[0], ordered[1:])] if len(runs) == 1 else runs)


def _is_top_list(table: Table) -> bool:
    return re.findall(r"Run\sOrder|Top\sby", table.before)[-1:] in (["Top by"], ["Top\nby"])


def _whole_model(text: str, name: str) -> Run:
    path = find_text(r"Graph:\s\[([^\]]{1,500})\]", text) or find_text(
        r"(?:Loaded\smodel\s|--graph=)\"?([^\s\"]++)", text
    )
    latency = _latency(text)
    megabytes = (find_number(pattern, text) for pattern in _MEMORY)
    return Run(
        file_name(path) if path else name,
        "litert",
        device=_device(text),
        threads=find_integer(_THREADS, text) or None,
        batch=None if re.search(_UNUSED_SHAPES, text) else find_batch(_SHAPES, text),
        latency_us=latency,
        reported_total_us=latency.mean,
        load_us=find_number("(?:Initialized session in|Model initialization:) # ?ms", text, 1e3)
        or find_number("Init: #,", text),
        first_run_us=find_number("First inference: #,", text)
        or find_number(r"Warmup \(first\): # ms", text, 1e3),
        file_bytes=find_integer(r"model file size \(MB\): #", text, 1e6),
        peak_memory_bytes=next((round(size * 2**20) for size in megabytes if size), None),
    )


def _latency(text: str) -> Latency:
    """The last line of statistics before the timings is the benchmark's; the first, warm-up's."""
    measured, *timings = re.split(f"{_TIMINGS}|{_RESULTS}", text, maxsplit=1)
    measured = re.split(_HEADING, measured)[0]  # older versions print the tables first
    lines = re.findall(r"count=\d++((?:\s(?!count)\w{2,6}=\S++){1,12})", measured)
    statistics = lines[-1] if lines and timings else ""
    median, mean, low, high = (find_number(f" {key}=# ", statistics) for key in _STATISTICS)
    if re.search(_RESULTS, text):  # its list has fewer digits, so it is the second choice
        listed = [find_number(rf"Inference \({key}\): # ms", text, 1e3) for key in _STATISTICS]
        if not (mean and listed[1] and abs(mean - listed[1]) <= 5):
            median, mean, low, high = listed
    else:
        printed = find_number(r"(?:Inference \(avg\)|no stats|, Inference): #", "".join(timings))
        mean = mean or printed
    return Latency(median=median, mean=mean, min=low, max=high)


def _device(text: str) -> str | None:
    """A delegate may be created and then take no part of the model."""
    text = text.lower()
    idle = re.findall(r"(?:though|failed\sto\sapply)\s(\w++)\sdelegate", text)
    for name in re.findall(r"(?:applied|created\stensorflow\slite\sdelegate\sfor)\s(\w++)", text):
        if name not in idle:
            return _name_device(name, text)
    if re.search(r"initialized\ssession", text):
        return "cpu"
    asked = find_text(r"--use_(gpu|nnapi|hexagon|coreml)=(?:true|1)", text)
    return _name_device(asked, text) if asked and asked not in idle else None


def _name_device(delegate: str, text: str) -> str:
    """NNAPI can run on any unit. The name of its accelerator may say which."""
    named = find_text(r"nnapi[\s_]accelerator[\s_]name(?:=|:\s)\S{0,40}?(gpu|dsp|npu)", text)
    return named if named and delegate == "nnapi" else _UNITS.get(delegate, delegate).lower()


def _without_rows(run: Run, profile: str, asked: bool) -> list[Run]:
    totals = _op_totals(profile)
    if {total.op for total in totals} - _SETUP:
        total = _profiled_total(profile) or run.reported_total_us
        run = replace(run, op_totals=totals, reported_total_us=total)
    if run.reported_total_us is None and not run.op_totals:
        return []
    return [check_run(run, [doubt_cut("its table of operators is missing")] if asked else [])]


def _profiled_total(text: str) -> float | None:
    average = find_number(r"Timings \(microseconds\): [^(]{0,200}?avg=# std", text)
    return average or find_number(r"Timings \(microseconds\): count=\d+ curr=#", text)


def _add_profile(run: Run, table: Table, after: str) -> Run:
    total = _profiled_total(after)
    kernels = tuple(_kernel(row, total, run.device) for row in table.rows)
    count = find_integer("nodes executed: #", after) or find_integer(
        r"(?<!\S)# nodes observed", after
    )
    doubts = Table("", table.rows, table.between).find_doubts("%")
    if count is not None and count > len(kernels):
        doubts.append(doubt_cut(f"it has {len(kernels):,} of {count:,} nodes"))
    elif count is None:
        shares = [float(row["share"]) for row in table.rows]
        doubts += check_shares(shares, step=0.001)
    run = replace(
        run,
        precision=main_dtype(kernels),
        reported_total_us=total or run.reported_total_us,
        kernels=kernels,
        op_totals=_op_totals(after),
    )
    slack = 0.02 * total + sum(kernel.calls for kernel in kernels) if total else None
    return check_run(run, doubts, slack)


def _kernel(row: re.Match[str], total: float | None, device: str | None) -> Kernel:
    op, name, calls = (
        row["op"].replace("\n", " "),
        row["name"].replace("\n", " "),
        int(row["calls"]),
    )
    time = rescale(row["ms"], 1e3 * max(calls, 1))
    if calls == 0 and total:  # it ran in only some of the inferences
        time = rescale(row["share"], total / 100)
    if op in _SETUP or op.startswith("LiteRT::"):  # no layer, and it may hold the wait for a GPU
        return Kernel(name, op, "unknown", time, inserted=True)
    inside = name.startswith("Delegate/")
    if op == "DelegateOpInvoke" and inside:
        op = name.removeprefix("Delegate/").rpartition(":")[0] or op
    partition = bool(re.search(r"(?i)delegate|edgetpu|ethos-u|^LITERT_|^DISPATCH_OP", op))
    unit: str | None = "CPU"
    if partition:
        unit = next((unit for key, unit in _UNITS.items() if key in op.lower()), None)
        unit = device.upper() if unit == "NNAPI" and device in ("gpu", "dsp", "npu") else unit
    elif inside and not re.search(r"\(N[A-Z]{1,4}\b", op):  # not XNNPACK's spelling
        unit = device.upper() if device else None
    details = {"delegated": float(inside or partition)}
    found = make_kernel(
        name, op, time, unit=unit, calls=max(calls, 1), dtype=xnnpack_dtype(op), details=details
    )
    return replace(found, kind="unknown", function=None) if partition else found


def _with_inner_tables(run: Run, tables: list[Table]) -> Run:
    """Subgraphs and delegates have tables of their own, whose time the main table holds too."""
    inner = [table for table in tables if re.search(r"Delegate\sinternal", table.before)]
    indices = [at for at, kernel in enumerate(run.kernels) if kernel.details.get("delegated")]
    if len(inner) == 1 and len(indices) == 1:
        rows = tuple(_kernel(row, None, run.device) for row in inner[0].rows)
        kernels = (*run.kernels[: indices[0]], *rows, *run.kernels[indices[0] + 1 :])
        note = "The delegate's one row is replaced by the table of its own operators."
        run = replace(run, kernels=kernels, op_totals=(), notes=(note,))
        return check_run(run, inner[0].find_doubts(r"%\s\S++%\s\S++\s\d++\sDelegate"))
    note = "The tables of subgraphs and delegates are left out: the rows shown hold their time."
    return replace(run, notes=(note,)) if tables else run


def _op_totals(text: str) -> tuple[OpTotal, ...]:
    """Read the first summary by type, if it is complete."""
    summary = find_text(r"(?:Summary\sby\snode\stype|\[Node\stype\])([\s\S]*)", text) or ""
    rows = list(re.finditer(_SUMMARY_ROW, summary.partition("Timings")[0]))
    if check_shares([float(row["share"]) for row in rows], step=0.001):
        return ()
    return tuple(
        make_op_total(row["op"].replace("\n", " "), rescale(row["ms"], 1e3), int(row["count"]))
        for row in rows
    )

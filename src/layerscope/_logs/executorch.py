"""ExecuTorch: the Inspector's table (printed, Markdown, CSV or TSV), and `executor_runner`."""

import re
from dataclasses import replace
from itertools import pairwise
from math import inf

from layerscope._logs.kinds import xnnpack_dtype
from layerscope._logs.sheets import column_mark, read_sheet
from layerscope._logs.tables import (
    INTEGER,
    MICROSECONDS,
    NUMBER,
    Doubt,
    Table,
    check_run,
    doubt_cut,
    file_name,
    find_number,
    find_tables,
    find_text,
    main_dtype,
    make_kernel,
    rescale,
    split_invocations,
)
from layerscope._logs.text import Log, collapse
from layerscope._records import Kernel, Latency, Run

_HEADER = r"event_block_name\sevent_name"
_CSV_MARK = column_mark("event_block_name")
_STATISTIC = r"(?<!\S)(p10|p50|p90|avg|min|max)(?:\s\((ns|us|ms|s|cycles)\))?(?!\S)"
_TYPICAL = ("avg", "p50", "p10", "p90", "min", "max")
_EVENT = rf"(?:{INTEGER}\s)?(?:Default|Execute)\s"
_ROW = (
    rf"(?:(?P<index>{INTEGER})\s)?(?:Default|Execute)\s(?P<name>\S++(?:\s(?!{NUMBER}\s|\[|{_EVENT})\S++){{0,15}})(?:\s\[[^\]]{{0,20000}}\])?"
    rf"(?P<figures>(?:\s{NUMBER}(?!\S)(?!\s(?:Default|Execute)\s)){{1,6}}|\s{NUMBER})"
    rf"(?!\s{NUMBER}(?!\S)(?!\s(?:Default|Execute)\s))"
    # What follows, as far as the flag and the back end's name: operator types, maybe on many lines.
    rf"(?:(?:\s(?!{_EVENT}|True|False)\S++){{0,2000}}\s(?P<delegated>True|False)"
    r"(?:\s(?P<backend>\w*Backend|None|nan))?(?:\s\[[^\]]{0,20000}\]){0,2})?"
)

_FINISHED = r"Model\sexecuted\ssuccessfully"
_STAGES = (r"Model\sfile\s\S++\sis\sloaded", _FINISHED)
# These rows enclose others, or are no times: the runtime's own, and the totals of QNN.
_NO_LAYER = r"^(?:Method|Program)::|\(execute[^)]{0,40}\)\stime|^Number\sof\sHVX"
_UNITS = {
    "xnnpack": "CPU",
    "vulkan": "GPU",
    "mps": "GPU",
    "cuda": "GPU",
    "qnn": "NPU",
    "ethos": "NPU",
}
_CYCLES = "There are no times here: the back end reports cycles."
_OVERLAP = (
    "The rows add up to more than Method::execute: some enclose others, or a delegate's are in "
    "another unit. Give the Inspector a delegate_time_scale_converter."
)
_NANOSECONDS = (
    "The delegate's rows are a million times too large for the heading's unit, so they are read "
    "as nanoseconds. Give the Inspector a delegate_time_scale_converter to print them rightly."
)
_MAX_DELEGATE_US = 60e6
_UNTIMED = "There are no times here: this version of executor_runner prints none."
_NO_WARM_UP = "executor_runner has no warm-up, so the average includes the first, slower run."

_Event = tuple[re.Match[str], dict[str, float]]  # a row, and its figures by column

CLUES = ("event_block_name", "executed successfully")


def sniff(log: Log) -> bool:
    return bool(re.search(rf"(?i:event_block_name)|{_FINISHED}", log.text))


def parse(log: Log) -> list[Run]:
    runs = [
        _parse_runner(text, log.name)
        for text in split_invocations(log.text, *_STAGES)
        if re.search(_FINISHED, text)
    ]
    printed = re.search(_HEADER, log.text) and not re.search(r"event_block_name\t\w", log.raw)
    text = log.text if printed else _as_printed(read_sheet(log, _CSV_MARK))
    for part in re.split(_HEADER, text)[1:]:
        tables = find_tables(_ROW, part, _HEADER)
        runs += [run for table in tables for run in _parse_inspector(table, log.name)]
    return runs


def _parse_runner(text: str, name: str) -> Run:
    path = find_text(r"Model\sfile\s(\S++)\sis\sloaded", text)
    count = find_number(rf"{_FINISHED} # time", text)
    total = find_number(rf"{_FINISHED} \d+ time\(s\) in # ms", text, 1e3)
    samples = re.findall(rf"Iteration\s\d++\sof\s\d++:\s({NUMBER})\sms", text)
    samples_us = tuple(rescale(sample, 1e3) for sample in samples)
    mean = total / count if total is not None and count else None
    threads = find_number(r"Resetting threadpool (?:with num threads =|to) #", text)
    return Run(
        file_name(path) if path else name,
        "executorch",
        threads=round(threads) if threads else None,
        latency_us=Latency.of(samples_us) if samples else Latency(mean=mean),
        reported_total_us=mean,
        load_us=find_number("Model loaded in # ms", text, 1e3),
        samples_us=samples_us,
        notes=(_UNTIMED if mean is None else _NO_WARM_UP,),
    )


def _as_printed(sheet: list[list[str]]) -> str:
    """Convert a CSV to the form of the printed table, with only that table's columns."""
    lines: list[str] = []
    indices: list[int] = []
    for cells in sheet:
        if "event_block_name" in (titles := [cell.lower() for cell in cells]):
            cells, indices = titles, _indices(titles)
        kept = [cells[at] for at in indices if at < len(cells)]
        lines.append(" ".join(cell.title() if cell in ("TRUE", "FALSE") else cell for cell in kept))
    return collapse("\n".join(lines))


def _indices(titles: list[str]) -> list[int]:
    wanted = (
        "event_block_name",
        "event_name",
        _STATISTIC,
        "is_delegated_op",
        "delegate_backend_name",
    )
    index = [0] if titles[:2] == ["", "event_block_name"] else []  # its gaps show lost rows
    return index + [
        at
        for pattern in wanted
        for at, title in enumerate(titles[:50])
        if re.fullmatch(pattern, title)
    ]


def _parse_inspector(table: Table, name: str) -> list[Run]:
    """Make a run for each Method::execute row, which closes the events of one method."""
    columns = re.findall(_STATISTIC, table.before)
    keys = [key for key, _ in columns]
    if not keys:
        return []
    unit = columns[0][1] or "ms"
    rows = [row for row in table.rows if len(row["figures"].split()) == len(keys)]
    short = [row[0] for row in table.rows if len(row["figures"].split()) != len(keys)]
    doubts = replace(table, between=table.between + short).find_doubts(
        r"native_call_|_CALL|Execute|^\.{3}"
    )
    methods: list[list[_Event]] = [[]]
    for row in rows:
        figures = (rescale(number, MICROSECONDS.get(unit, 1)) for number in row["figures"].split())
        methods[-1].append((row, dict(zip(keys, figures, strict=True))))
        if row["name"] == "Method::execute":
            methods.append([])
    runs = [_parse_method(events, name, unit == "cycles", doubts) for events in methods]
    return [run for run in runs if run.kernels or run.reported_total_us is not None]


def _parse_method(events: list[_Event], name: str, cycles: bool, doubts: list[Doubt]) -> Run:
    timed = {} if cycles else {row["name"]: figures for row, figures in events}
    total = timed.get("Method::execute", {})
    kernels = _drop_enclosing_calls(
        [
            _kernel(row, _average(figures), cycles)
            for row, figures in events
            if not re.search(_NO_LAYER, row["name"])
        ]
    )
    kernels, rescaled = _fix_delegate_unit(kernels, _average(total))
    run = Run(
        name,
        "executorch",
        precision=main_dtype(kernels),
        latency_us=Latency(*(total.get(key) for key in ("p50", "p90", "avg", "min", "max"))),
        reported_total_us=_average(total),
        load_us=_average(timed.get("Program::load_method", {})),
        kernels=kernels,
        notes=(_CYCLES,) * cycles + (_NANOSECONDS,) * rescaled,
    )
    if not events or events[-1][0]["name"] != "Method::execute":
        doubts = [*doubts, doubt_cut("it ends before the row of Method::execute")]
    indices = [int(row["index"]) for row, _ in events if row["index"]]
    if any(index > last + 1 for last, index in pairwise(indices)):
        doubts = [*doubts, doubt_cut("its rows' numbers have gaps")]
    if (run.kernel_sum_us or 0) > 1.05 * (run.reported_total_us or inf):
        run = replace(run, warnings=(_OVERLAP,))
    return check_run(run, doubts)


def _fix_delegate_unit(
    kernels: tuple[Kernel, ...], total_us: float | None
) -> tuple[tuple[Kernel, ...], bool]:
    """Undo the Inspector's fault of printing a delegate's nanoseconds under a heading of ms."""
    inner = [k.details["delegated"] and k.name != "DELEGATE_CALL" for k in kernels]
    printed = sum(k.time_us or 0 for k, inside in zip(kernels, inner, strict=True) if inside)
    if not (1e4 < printed / total_us <= 1.05e6 if total_us else printed > _MAX_DELEGATE_US):
        return kernels, False
    return tuple(
        replace(kernel, time_us=rescale(kernel.time_us or 0, 1e-6)) if inside else kernel
        for kernel, inside in zip(kernels, inner, strict=True)
    ), True


def _average(figures: dict[str, float]) -> float | None:
    """Take the most typical of the columns that the table has."""
    return next((figures[key] for key in _TYPICAL if key in figures), None)


def _kernel(row: re.Match[str], amount: float | None, cycles: bool) -> Kernel:
    cycles = cycles or row["name"].endswith("(cycles)")
    name = row["name"].replace("\n", " ").removesuffix(" (cycles)")
    op = re.sub(r"(?:_\d{1,6})?:OpId_\d+$| #\d+$", "", name)
    is_xnnpack = row["delegated"] is None and re.search(r"\(N[A-Z]{1,4}[,)]", name)
    delegated = row["delegated"] == "True" or name == "DELEGATE_CALL" or bool(is_xnnpack)
    backend = (row["backend"] or "").lower()
    unit = next((unit for key, unit in _UNITS.items() if key in backend), None)
    dtype = xnnpack_dtype(op)
    return make_kernel(
        name,
        op,
        None if cycles else amount,
        unit=unit or ("CPU" if dtype or is_xnnpack or not delegated else None),
        dtype=dtype,
        cycles=round(amount) if cycles and amount is not None else None,
        details={"delegated": float(delegated)},
    )


def _drop_enclosing_calls(events: list[Kernel]) -> tuple[Kernel, ...]:
    """Count each time once: a *_CALL row repeats the rows just before it, which it encloses."""
    kernels: list[Kernel] = []
    enclosed: list[Kernel] = []
    for event in events:
        if event.name not in ("OPERATOR_CALL", "DELEGATE_CALL"):
            enclosed.append(event)
            continue
        repeats = bool(enclosed) and enclosed[-1].details == event.details
        kernels += enclosed if repeats else [*enclosed, event]
        enclosed = []
    return (*kernels, *enclosed)

"""torch.profiler: the table of `key_averages()`, and the trace of `export_chrome_trace()`."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace

from layerscope._base.errors import LayerscopeError
from layerscope._logs.arrays import Array, find_arrays
from layerscope._logs.tables import (
    MICROSECONDS,
    NUMBER,
    Doubt,
    check_run,
    doubt_cut,
    doubt_lines,
    find_tables,
    find_text,
    make_kernel,
    rescale,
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
from layerscope._records import Kernel, Latency, Run, Traits

_RUNTIME = "torch-profiler"
_TIME = rf"{NUMBER}\s?(?:ns|us|ms|s)"
_GPU = "(?:CUDA|XPU|MPS|MTIA)"
_UNIT = f"(?:CPU|{_GPU})"
# The title of each column, with the pattern of its cells. Old versions say "Self CPU total".
_COLUMNS = {
    rf"(?:Self\s)?{_UNIT}(?:\stotal)?\s%": rf"(?:-?{NUMBER}%|0|NaN|nan%)",
    rf"(?:Self\s)?{_UNIT}\sMem": rf"-?{NUMBER}\s[KMG]?[bB]",
    r"Self\sCPU(?:\stotal)?": f"(?P<cpu>{_TIME})",
    rf"Self\s{_GPU}(?:\stotal)?": f"(?P<gpu>{_TIME})",
    rf"{_UNIT}\s(?:total|time\savg)": _TIME,
    r"(?:#|Number)\sof\sCalls": r"(?P<calls>\d{1,15})",
    r"Input\sShapes": r"(?:\[(?:[\[\]\d,]|(?<=,)\s){0,2000}(?:\.{3})?)",
    r"Total\s[KMGT]?FLOPs": rf"(?:{NUMBER}|--)",
}
_HEADER = rf"Name(?:\s(?:{'|'.join(_COLUMNS)})){{1,20}}(?P<source>\sSource\sLocation)?"
_TRACE = r'"cat":\s{0,80}"(?:cpu_op|Operator)"'
_OPERATOR = re.compile(r"\w+::[\w.]+")
_STEP = "ProfilerStep"
_GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_DTYPES = {"float": "float32", "c10::Half": "float16", "c10::BFloat16": "bfloat16"}
_NO_STEPS = (
    "The times cover all that was profiled, which may be several inferences. Call the profiler's "
    "step() after each one, with a schedule, to get the times of one."
)

TRAITS = Traits(eager=True, counts_calls=True)
CLUES = ("Self C", "# of Calls", '"cpu_op"', '"Operator"')


def sniff(log: Log) -> bool:
    return bool(re.search(_HEADER, log.text) or re.search(_TRACE, log.raw))


def parse(log: Log) -> list[Run]:
    arrays = find_arrays(log.raw, "ph") if re.search(_TRACE, log.raw) else []
    runs = [_parse_trace(array, log.name) for array in arrays]
    headers = list(re.finditer(_HEADER, log.text))
    ends = [*(header.start() for header in headers[1:]), len(log.text)]
    for header, end in zip(headers, ends, strict=False):
        runs.append(_parse_table(header, log.text[header.end() : end], log.name))
    return [run for run in runs if run.kernels]


def _parse_table(header: re.Match[str], body: str, name: str) -> Run:
    """Rows nest, so only their own ("Self") times can be added up."""
    rows, doubts = _find_rows(header, body)
    if not rows:
        return Run(name, _RUNTIME)
    if not {"cpu", "gpu"} & rows[0][1].keys():
        raise LayerscopeError(
            f"The torch.profiler table in {name} has no Self CPU or Self CUDA column. Its other "
            "times include one another, so they can't be added up. Give the whole table."
        )
    column = "gpu" if any(_microseconds(cells.get("gpu")) for _, cells in rows) else "cpu"
    steps = max(int(cells.get("calls", 0)) * op.startswith(_STEP) for op, cells in rows)
    rows = _drop_device_rows(rows) if column == "gpu" else rows
    kernels = tuple(
        make_kernel(
            op,
            op,
            rescale(_microseconds(cells.get(column)), 1 / (steps or 1)),
            unit=column.upper(),
            calls=max(1, round(int(cells.get("calls", 1)) / (steps or 1))),
            **({} if "::" in op or column == "gpu" else {"kind": "unknown", "function": None}),
        )
        for op, cells in rows
    )
    unit = _GPU if column == "gpu" else "CPU"
    printed = find_text(rf"{unit}\stime\stotal:\s({_TIME})", body)
    total = rescale(_microseconds(printed), 1 / (steps or 1)) if printed else None
    if total is None:
        doubts.append(doubt_cut("it ends before the line with the total time"))
    note = f"Times are means of {steps:,} steps." if steps else _NO_STEPS
    run = Run(name, _RUNTIME, column, reported_total_us=total, kernels=kernels, notes=(note,))
    return check_run(run, doubts, slack_us=0.002 * (total or 0) + len(kernels) / 2)


_Row = tuple[str, dict[str, str]]  # a name, and the cells that are used


def _find_rows(header: re.Match[str], body: str) -> tuple[list[_Row], list[Doubt]]:
    """Names hold spaces, so a row's name is the line that ends at its figures."""
    titles = re.finditer("|".join(f"({title})" for title in _COLUMNS), header[0])
    cells = dict.fromkeys((title[0], title.lastindex or 1) for title in titles)
    pattern = r"\s".join(list(_COLUMNS.values())[index - 1] for _, index in cells)
    rows, unread = [], []
    body = re.split(rf"(?:Self\s)?{_UNIT}\stime\stotal:", body)[0]
    for table in find_tables(pattern, body, _HEADER)[:1]:
        for gap, row in zip([table.before, *table.between], table.rows, strict=True):
            *others, name = re.sub(r"(?<!\S)-{4,}(?!\S)", "", gap).strip().split("\n")
            rows.append((name.strip(), row.groupdict()))
            unread += [] if header["source"] else others
        # What follows the last row before the closing rule is a damaged row.
        unread += [] if header["source"] else re.split(r"-{4}", table.after)[0].split("\n")[:2]
    return rows, doubt_lines(unread)


def _drop_device_rows(rows: list[_Row]) -> list[_Row]:
    """A GPU's time is listed twice: for the operator, and for the kernel that it launched."""
    timed = [(op, cells) for op, cells in rows if _microseconds(cells["gpu"])]
    launching = [
        (op, cells)
        for op, cells in timed
        if (_microseconds(cells["cpu"]) if "cpu" in cells else _OPERATOR.fullmatch(op))
    ]
    return launching or timed


def _microseconds(cell: str | None) -> float:
    found = re.fullmatch(rf"({NUMBER})\s?([a-z]+)", cell or "")
    return rescale(found[1], MICROSECONDS[found[2]]) if found else 0.0


def _parse_trace(array: Array, name: str) -> Run:
    """Make a kernel for each outermost operator, such as aten::conv2d."""
    spans = sorted(filter(None, map(read_span, array.objects)), key=lambda s: (s.start, -s.end))
    operators = _drop_inner_operators(spans)
    times = _measure_gpu_times(spans, operators)
    device = "gpu" if times else "cpu"
    times = times or measure_own_times(operators, lambda span: not _OPERATOR.fullmatch(span.name))
    steps = [s for s in spans if _is_step(s) and not s.category.startswith("gpu")]
    groups = [[span for span in group if span in times] for group in group_spans(operators, steps)]
    steps = [step for step, group in zip(steps, groups, strict=True) if group]
    runs = []
    for group in list(filter(None, groups)) or [sort_spans(times)]:
        seen: Counter[str] = Counter()
        calls: list[tuple[Hashable, Span, float]] = []
        for span in group:
            seen[span.name] += 1
            calls.append(((span.name, seen[span.name]), span, times[span]))
        runs.append(calls)
    run = Run(
        name,
        _RUNTIME,
        device,
        reported_total_us=Latency.of([step.duration for step in steps]).median,
        kernels=merge_runs(runs, lambda span: replace(_kernel(span), unit=device.upper())),
        notes=(f"Times are medians of {len(steps):,} steps." if steps else _NO_STEPS,),
    )
    damaged = (e for e in array.objects if e.get("ph", "X") == "X" and not read_span(e))
    return check_run(run, array.doubts + doubt_lines(str(event.get("name")) for event in damaged))


def _is_step(span: Span) -> bool:
    return span.name.replace(" ", "").startswith(_STEP)  # a wrapped line leaves a space


def _drop_inner_operators(spans: list[Span]) -> list[Span]:
    """Keep what is inside no operator. A wrapper, such as a compiled region, is no operator."""
    kept = []
    busy_until: dict[str, float] = defaultdict(float)
    for span in spans:
        is_work = span.category in ("cpu_op", "Operator") and not _is_step(span)
        if is_work and span.start >= busy_until[span.thread]:
            kept.append(span)
            if _OPERATOR.fullmatch(span.name):
                busy_until[span.thread] = span.end
    return kept


def _measure_gpu_times(spans: list[Span], operators: list[Span]) -> dict[Span, float]:
    """Charge the GPU's work to the operator that made the call with the same correlation."""
    work: dict[str, float] = defaultdict(float)
    launches = []
    for span in spans:
        if span.category.lower() in _GPU_WORK:
            work[str(span.args.get("correlation"))] += span.duration
        elif "correlation" in span.args:
            launches.append(span)
    times = {
        operator: sum(work.pop(str(launch.args["correlation"]), 0) for launch in inside)
        for operator, inside in zip(operators, group_spans(launches, operators), strict=True)
    }
    return {operator: round(time, 6) for operator, time in times.items() if time}


def _kernel(span: Span) -> Kernel:
    dims, types = span.args.get("Input Dims"), span.args.get("Input type")
    shapes = tuple(
        tuple(shape)
        for shape in (dims if isinstance(dims, list) else ())
        if isinstance(shape, list) and shape and all(isinstance(size, int) for size in shape)
    )
    dtype = _DTYPES.get(str(types[0])) if isinstance(types, list) and types else None
    return make_kernel(span.name, span.name, None, dtype=dtype, input_shapes=shapes)

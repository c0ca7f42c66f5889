"""RKNN-Toolkit 2: the layer table of `eval_perf`, its CSV, and the table of a verbose build."""

import re
from dataclasses import replace

from layerscope._logs.rknn1 import find_chip
from layerscope._logs.sheets import DELIMITER, read_sheet
from layerscope._logs.tables import (
    INTEGER,
    NUMBER,
    Doubt,
    Table,
    check_run,
    check_shares,
    doubt_cut,
    doubt_lines,
    drop_empty,
    drop_repeats,
    find_number,
    find_tables,
    find_text,
    lines_with,
    main_dtype,
    make_kernel,
    make_op_total,
    split_invocations,
)
from layerscope._logs.text import Log, collapse
from layerscope._records import DTYPE_BITS, Kernel, OpTotal, Run, Shape, Traits

_HEADER = r"ID\sOpType\sDataType"
_TYPE = r"(?:U?INT\d\d?|B?FLOAT\d{0,2}|TFLOAT32|BOOL|UNDEFINED)"
_TYPE_AND_UNIT = rf"{_TYPE}\s[CGN]PU\s"
_CSV_MARK = rf"(?:INT|FLOAT)\d\d?(?=[^\t]|\t[CGN]PU\t\S){DELIMITER}[CGN]PU\b"
_SHAPES = r"(?:[^\s)]|\)(?=[,.]))*+\)?(?<=\S)"
_ROW = (
    # Columns run together where a value fills its width.
    rf"(?P<id>{INTEGER})\s(?P<op>\w{{1,60}}?)\s?(?P<dtype>{_TYPE})\s?(?P<unit>[CGN]PU)\s"
    rf"(?P<inputs>{_SHAPES})\s?(?P<outputs>{_SHAPES})\s?"
    rf"(?P<ddr>{INTEGER})[/\s](?P<npu>{INTEGER})[/\s](?P<cycles>{INTEGER})"
    # These differ by version and may be blank: time, MAC usage, cores' loads, counts, KB moved.
    r"(?P<figures>(?:\s(?:(?:[\d./%\\-]|nan|inf){1,40}|[\d./%-]{0,40}Up:\S{1,10})(?!\S)){1,14})"
    # A row that the compiler made may have no name.
    rf"(?:\s(?!Up:)(?P<name>\w++:\S*+)|(?=\s{INTEGER}\s\w++\s{_TYPE_AND_UNIT}))"
)
_RANKING = r"OpType\sCall\s?Number"
_RANKING_ROW = (
    rf"(?<!\S)([A-Za-z]\w*+)\s({INTEGER})(?:\s{INTEGER}){{2,3}}\s({INTEGER})"
    r"\s(\d{1,3}(?:\.\d++)?)%?(?!\S)(?! \d)"
)
_ELAPSED = r"Total\sOperator\sElapsed"
_TOTAL = rf"{_ELAPSED} (?:Per Frame )?Time\(us\): ?#"
_ESTIMATES = "There are no times here: this is a build log, with the compiler's cycle estimates."
_DEBUG_MODE = "Timing each layer slows an RKNN model, so it runs faster with perf_debug off."

CLUES = ("putOperator", "OpType", "Operator Elapsed")
# The multiples are the smallest that any chip of this toolkit needs.
TRAITS = Traits(rockchip_npu=True, channel_multiples={"int8": (32, 16)})


def sniff(log: Log) -> bool:
    marks = (_HEADER, _TYPE_AND_UNIT, _CSV_MARK, _RANKING, _ELAPSED)
    return any(re.search(mark, log.text) for mark in marks)


def parse(log: Log) -> list[Run]:
    sheet = collapse("\n".join(" ".join(row) for row in read_sheet(log, _CSV_MARK)))
    # The same table may be there both printed and as CSV; tabs alone make it look like both.
    found = [find_tables(_ROW, text, _HEADER, _first_id) for text in (log.text, sheet)]
    tables = max(found, key=lambda some: sum(len(table.rows) for table in some))
    environment = drop_empty(
        chip=find_chip(log.text, "rknn2"),
        toolkit=find_text(r"rknn-toolkit2\sversion:\s(\S{1,40})", log.text),
    )
    runs = [_run(table, log.name) for table in tables]
    if not runs:
        endings = (
            _parse_summary(text, log.name)
            for text in split_invocations(log.text, _ELAPSED, _RANKING)
        )
        runs = [run for run in endings if run.reported_total_us or run.op_totals]
    runs = drop_repeats(runs, _pick_median_run, "the one of median time")
    return [replace(run, environment=environment) for run in runs]


def _pick_median_run(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.kernel_sum_us or 0)[(len(runs) - 1) // 2]


def _parse_summary(text: str, name: str) -> Run:
    """Read the end of the output alone: the total, and the time by operator type."""
    totals, doubts = _ranking(text)
    total = find_number(_TOTAL, text)
    run = Run(name, "rknn2", device="npu", reported_total_us=total, op_totals=totals)
    doubts += doubt_lines(lines_with(_TYPE_AND_UNIT, text))
    return check_run(replace(run, notes=(_DEBUG_MODE,)), doubts)


def _first_id(row: re.Match[str]) -> str | None:
    return row["id"] if int(row["id"]) <= 1 else None


def _run(table: Table, name: str) -> Run:
    timed = _has_times(table)
    kernels = tuple(_kernel(row, timed) for row in table.rows)
    total = find_number(_TOTAL, table.after) if timed else None
    totals, gaps = _ranking(table.after)
    run = Run(
        name,
        "rknn2",
        device="npu",
        precision=main_dtype(kernels),
        reported_total_us=total,
        kernels=kernels,
        op_totals=totals if timed and not gaps else (),
        notes=(_DEBUG_MODE if timed else _ESTIMATES,),
    )
    doubts = table.find_doubts(rf"{_TYPE_AND_UNIT}|(?:In|Out)putOperator:|%/")
    if total != run.kernel_sum_us or total is None:
        doubts += _missing_rows(table)
    return check_run(run, doubts, slack_us=0.5)


def _has_times(table: Table) -> bool:
    """Older builds print a time column that is all zeros."""
    header = re.split(_HEADER, table.before)[1:]
    if header and "Time" not in header[-1]:
        return False
    figures = [row["figures"].split() for row in table.rows]
    return any(len(some) > 1 and some[0].isdigit() and int(some[0]) for some in figures)


def _missing_rows(table: Table) -> list[Doubt]:
    ids = {int(row["id"]) for row in table.rows}
    if len(ids) < max(ids) - min(*ids, 1) + 1:
        return [doubt_cut("its rows' IDs have gaps")]
    if min(ids) and table.rows[0]["op"] != "InputOperator":
        return [doubt_cut("it starts after the model's input")]
    if max(table.rows, key=lambda row: int(row["id"]))["op"] != "OutputOperator":
        return [doubt_cut("it ends before the model's output")]
    if len(ids) < len(table.rows):
        return [Doubt("Some rows' IDs occur twice. Check whether the rows are repeated.")]
    return []


def _kernel(row: re.Match[str], timed: bool) -> Kernel:
    figures = row["figures"].split()
    dtype = {"float": "float32"}.get(row["dtype"].lower(), row["dtype"].lower())
    found = make_kernel(
        row["name"] or f"row {row['id']}",
        row["op"],
        float(figures[0]) if timed and re.fullmatch(NUMBER, figures[0]) else None,
        unit=row["unit"],
        dtype=dtype if dtype in DTYPE_BITS else None,
        input_shapes=_shapes(row["inputs"]),
        output_shapes=_shapes(row["outputs"]),
        cycles=int(row["cycles"]),
    )
    details = {"ddr_cycles": float(row["ddr"]), "npu_cycles": float(row["npu"])}
    if timed and len(figures) > 2 and re.fullmatch(rf"{NUMBER}(?:/{NUMBER}){{0,3}}", figures[1]):
        details["mac_usage"] = max(map(float, figures[1].split("/")))  # of the busiest core
    if re.fullmatch(NUMBER, figures[-1]):
        details["rw_kb"] = float(figures[-1])
    # The NPU keeps tensors in a blocked layout, so a reshape moves data.
    return replace(found, kind="copy" if found.kind == "view" else found.kind, details=details)


def _shapes(text: str) -> tuple[Shape, ...]:
    listed = re.findall(r"\(((?:\d{1,15},){0,11}\d{1,15})\)", text)
    return tuple(tuple(map(int, dims.split(","))) for dims in listed)


def _ranking(text: str) -> tuple[tuple[OpTotal, ...], list[Doubt]]:
    """Read the time by type. Only a type's first row counts, as a page may quote the table."""
    found = re.findall(_RANKING_ROW, "".join(re.split(_RANKING, text)[1:2]))
    rows = {row[0]: row for row in reversed(found) if row[0] != "Total"}
    ranked = sorted(rows.values(), key=lambda row: -int(row[2]))
    totals = tuple(make_op_total(op, float(time), int(count)) for op, count, time, _ in ranked)
    return totals, check_shares([float(share) for *_, share in ranked], step=0.02)

"""Reads any table or CSV that has a name column and a time column. It is the last resort."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from math import fsum
from typing import NamedTuple

from layerscope._base.errors import LayerscopeError
from layerscope._logs.columns import Sheet, split_table
from layerscope._logs.tables import (
    MICROSECONDS,
    NUMBER,
    check_run,
    check_shares,
    doubt_lines,
    make_kernel,
    rescale,
)
from layerscope._records import Kernel, Run, Traits

RUNTIME = "table"
TRAITS = Traits(counts_calls=True)

_UNITS = {
    "ns": "ns|nsecs?|nano ?seconds?|纳秒",
    "us": "[uµμ]s|[uµμ]secs?|micro ?seconds?|微秒",
    "ms": "ms|msecs?|milli ?seconds?|毫秒",
    "s": "s|secs?|seconds?|秒",
    "cycles": "cycles?|ticks|周期数?",
}
_TIME = (
    r"\b(?:\w*time|latency|duration|dur|cost|elapsed|avg|average|mean|median|"
    rf"{'|'.join(_UNITS.values())})\b|耗时|时间|时长|延迟|用时"
)
_NO_TIME = (
    r"%|/ ?s|\b(?:percent\w*|pct|ratio|share|start|begin|end|stamp|date|cum\w*|min|max|std\w*"
    r"|per s\w*|mem\w*|[kmg]i?b|[kmg]?flops|macs|count|calls|acc|accuracy|loss|power|energy)\b"
    r"|占比|比例"
)
_NAMES = (
    r"(?:layer|node|kernel|op|operator|module|full) ?name|层名称?|算子名称?|节点名?称?",
    r"name|名称|名字",
    r"layers?|nodes?|kernels?|modules?|functions?|stages?|steps?|blocks?|层",
)
_OP = r"(?:op|operator|layer|node|kernel)? ?type|ops?|operators?|operations?|算子|(?:算子)?类型"
_MODEL = r"(?:model|network|net)(?: ?name)?|模型(?:名称)?"
_CALLS = r"(?:(?:num|number|#) (?:of )?)?(?:calls|count|instances)|call ?(?:count|number)|.*次数"
_SHARE = r"(?:time )?(?:%|percent(?:age)?|ratio|share)(?: %)?|(?:耗时)?占比(?: %)?"
_TOTAL = r"(?i)(?:total|sum|overall)(?:[ _](?:time|latency))?(?: ?\(\w+\))?:?|合计|总计|总耗时"


class _Row(NamedTuple):
    name: str
    amount: float | None  # microseconds, or cycles
    in_cycles: bool
    cells: list[str]


def sniff(text: str) -> bool:
    return bool(list(_find_headers(text.split("\n"))))


def parse(text: str, name: str, unit: str | None) -> list[Run]:
    """Read each table as a run. `unit` is that of the times, for a table that states none."""
    lines = [line for line in text.split("\n") if re.search(r"[^\W_]|\.{3}", line)]
    bounds = pairwise([*_find_headers(lines), len(lines)])
    sheets = (split_table(lines[start:end], _is_header, name) for start, end in bounds)
    return [run for sheet in sheets if sheet for run in _parse_sheet(sheet, name, unit)]


def parse_unit(text: str | None) -> str | None:
    """Return the usual spelling of a unit that the user gave."""
    if text is None or (unit := _match_unit(str(text).strip())):
        return text and unit
    raise LayerscopeError(f"Can't use --time-unit {text}. Give one of {', '.join(_UNITS)}.")


def _match_unit(word: str) -> str | None:
    return next((unit for unit, forms in _UNITS.items() if re.fullmatch(forms, word.lower())), None)


def _find_headers(lines: list[str]) -> Iterator[int]:
    for index, line in enumerate(lines):
        # Most lines are rows, which have a number as a cell. A header has none.
        may_be_one = len(line) < 2000 and not re.search(r"(?<![^\s,;|\"])\d++\.\d", line)
        if may_be_one and re.search(_TIME, _words(line)) and split_table([line], _is_header, ""):
            yield index


def _words(title: str) -> str:
    """Spell a title as plain words: "avgTime_(ms)" is "avg time ms"."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?=%)", " ", title)
    return " ".join(re.sub(r"[_()\[\].:*`-]", " ", spaced).lower().split())


def _find_column(titles: list[str], *patterns: str) -> int | None:
    """Find the column that matches the earliest of the patterns."""
    words = list(map(_words, titles))
    matches = (
        at for form in patterns for at, title in enumerate(words) if re.fullmatch(form, title)
    )
    return next(matches, None)


def _list_time_columns(titles: list[str]) -> list[int]:
    words = enumerate(map(_words, titles))
    return [at for at, title in words if re.search(_TIME, title) and not re.search(_NO_TIME, title)]


def _is_header(titles: list[str]) -> bool:
    has_name = _find_column(titles, *_NAMES, _OP, _MODEL) is not None
    has_number = any(re.fullmatch(NUMBER, title) for title in titles)
    return has_name and not has_number and bool(_list_time_columns(titles))


def _choose_time_column(sheet: Sheet) -> tuple[int, int | None]:
    """Return the time column, and a column of calls if the times must be multiplied by it.

    Equal counts of calls are repeats of the whole model, for which an average is right. Unequal
    counts are calls within one inference, for which the sum is right.
    """
    calls = _find_column(sheet.titles, _CALLS)
    counts = {row[calls] for row in sheet.rows if row[calls].isdigit()} if calls is not None else {}
    average, total = r"\b(?:avg|average|mean|median|per call)\b|平均", r"\b(?:total|sum)\b|总"

    def rank(column: int) -> tuple[bool, ...]:
        title = _words(sheet.titles[column])
        wanted, unwanted = (total, average) if len(counts) > 1 else (average, total)
        return (
            any(re.match(NUMBER, row[column]) for row in sheet.rows),
            not re.search(_UNITS["cycles"], title),
            bool(re.search(r"\b(?:self|own|excl\w*)\b", title)),
            bool(re.search(wanted, title)),
            not re.search(unwanted, title),
        )

    column = max(_list_time_columns(sheet.titles), key=rank)
    is_per_call = len(counts) > 1 and re.search(average, _words(sheet.titles[column]))
    return column, calls if is_per_call else None


def _parse_sheet(sheet: Sheet, name: str, given_unit: str | None) -> list[Run]:
    label = _find_column(sheet.titles, *_NAMES, _OP, _MODEL) or 0
    column, calls = _choose_time_column(sheet)
    title = sheet.titles[column]
    stated = next(filter(None, map(_match_unit, re.split(r"[ /]", _words(title))[::-1])), None)
    rows = []
    for cells in sheet.rows:
        found = re.fullmatch(rf"({NUMBER}) ?([^\W\d]*)(?: ?(?:±|\+/?-|\().*)?", cells[column])
        if not found or (found[2] and not _match_unit(found[2])):
            rows.append(_Row(cells[label], None, False, cells))
            continue
        if not (unit := _match_unit(found[2]) or stated or given_unit):
            raise LayerscopeError(
                f'The column "{title}" in {name} does not state its unit. '
                f"Add --time-unit with one of {', '.join(_UNITS)}."
            )
        count = int(cells[calls]) if calls is not None and _is_count(cells[calls]) else 1
        amount = rescale(found[1], MICROSECONDS.get(unit, 1) * count)
        rows.append(_Row(cells[label], amount, unit == "cycles", cells))
    if sum(row.amount is not None for row in rows) < 2:
        return []
    times = f'"{title}"' if calls is None else f'"{title}" multiplied by "{sheet.titles[calls]}"'
    note = f'This is read as a plain table: names from "{sheet.titles[label]}", times from {times}.'
    run = Run(name, RUNTIME, notes=(note,))
    if re.fullmatch(_MODEL, _words(sheet.titles[label])):
        return _make_model_runs(run, rows)
    return [_add_kernels(run, rows, sheet)]


def _is_count(cell: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,15}", cell))


def _make_model_runs(run: Run, rows: list[_Row]) -> list[Run]:
    return [
        replace(run, model=row.name, reported_total_us=row.amount)
        for row in rows
        if row.amount is not None and not row.in_cycles
    ]


def _add_kernels(run: Run, rows: list[_Row], sheet: Sheet) -> Run:
    totals = [row for row in rows if any(re.fullmatch(_TOTAL, cell) for cell in row.cells)]
    total = totals[-1].amount if totals else None
    rows = [row for row in rows if row not in totals]
    share = _find_column(sheet.titles, _SHARE)
    # Some tools print a node once for each of its outputs. Only a sum can show that.
    once = [next(group) for _, group in groupby(rows, key=lambda row: (row.name, row.amount))]
    if total is not None:
        is_repeated = abs(_add_up(once) - total) < abs(_add_up(rows) - total)
    else:
        is_repeated = fsum(_list_shares(once, share)) < 100.5 < fsum(_list_shares(rows, share))
    if is_repeated:
        rows, run = once, replace(run, notes=(*run.notes, "Repeated rows are counted once."))
    unread = [" ".join(row.cells) for row in rows if row.amount is None]
    doubts = doubt_lines([*sheet.unread, *unread])
    if total is None and fsum(shares := _list_shares(rows, share)) > 1.5:  # else fractions of 1
        doubts += check_shares(shares, step=1 if all(map(float.is_integer, shares)) else 0.1)
    op, calls = _find_column(sheet.titles, _OP), _find_column(sheet.titles, _CALLS)
    unit = _find_column(sheet.titles, "target|device|unit|backend|processor")
    has_counts = calls is not None and len({row.cells[calls] for row in rows}) > 1
    kernels = tuple(
        _kernel(number, row, op, unit, calls if has_counts else None)
        for number, row in enumerate(rows, start=1)
        if row.amount is not None
    )
    in_cycles = any(row.in_cycles for row in rows)
    run = replace(run, kernels=kernels, reported_total_us=None if in_cycles else total)
    return check_run(run, doubts, slack_us=0.01 * (total or 0))


def _add_up(rows: list[_Row]) -> float:
    return fsum(row.amount or 0 for row in rows)


def _list_shares(rows: list[_Row], column: int | None) -> list[float]:
    cells = [] if column is None else [row.cells[column].rstrip("% ") for row in rows]
    return [float(cell) for cell in cells if re.fullmatch(NUMBER, cell)]


def _kernel(number: int, row: _Row, *columns: int | None) -> Kernel:
    op, unit, calls = ("" if column is None else row.cells[column] for column in columns)
    return make_kernel(
        row.name or f"row {number}",
        op or None,
        None if row.in_cycles else row.amount,
        unit=unit.upper() if unit.upper() in ("CPU", "GPU", "NPU", "DSP", "DLA") else None,
        calls=max(int(calls), 1) if _is_count(calls) else 1,
        cycles=round(row.amount or 0) if row.in_cycles else None,
    )

"""TensorFlow Lite Micro: the three forms in which `MicroProfiler` prints its ticks."""

import re
from math import ceil, log10

from layerscope._logs.tables import (
    INTEGER,
    Doubt,
    Table,
    check_run,
    doubt_cut,
    find_integer,
    find_tables,
    make_kernel,
    rescale,
)
from layerscope._logs.text import Log
from layerscope._records import Kernel, Run, Traits

_OPERATOR = r"(?P<op>[A-Z][A-Z\d_]++|ethos-u|TFLite_\w++|Signal\w++)"
_TOOK = rf"took\s(?P<ticks>{INTEGER})\sticks\s\((?P<ms>{INTEGER})\sms\)"
_ROW = rf"{_OPERATOR}\s{_TOOK}\.?"
_WHOLE = (
    rf"(?<!\S)(?:\S{{0,80}}Iterations\((?P<count>{INTEGER})\)|\S{{0,80}}Invoke\S{{0,2}})\s{_TOOK}"
)
_CSV_HEADER = r'"?(?:Unique\sTag"?[,;\s]\s?"?Total\sticks|Event"?[,;\s]"?Tag"?[,;\s]"?Ticks)'
_CSV_ROW = rf"(?:{INTEGER}[,;\s]\s?)?{_OPERATOR}[,;\s]\s?(?P<ticks>{INTEGER})"
_MAX_TICK_ERROR = 0.1
_NO_TIMES = (
    "There are no times here: the log does not show how long a tick is, so the ticks are listed "
    "as cycles. On most microcontrollers a tick is one cycle of the processor."
)

TRAITS = Traits(in_file_order=True, cpu_by_default=True)
CLUES = (" ticks (", "Total ticks", "Ticks")


def sniff(log: Log) -> bool:
    return bool(re.search(rf"{_TOOK}|{_CSV_HEADER}", log.text))


def parse(log: Log) -> list[Run]:
    """A benchmark prints the same ticks in several forms, so only the fullest form is read."""
    tick = _measure_tick(log.text)
    tables = find_tables(_ROW, log.text, rf"[a-z)]\s{_TOOK}")
    if tables:
        return [_parse_rows(table, tick, log.name) for table in tables]
    if wholes := list(re.finditer(_WHOLE, log.text)):
        return [_make_run(log.name, (), _ticks_each(whole), tick, []) for whole in wholes]
    parts = re.split(_CSV_HEADER, log.text)[1:]
    tables = [table for part in parts for table in find_tables(_CSV_ROW, part, "ticks")[:1]]
    return [_parse_csv(table, log.name) for table in tables]


def _measure_tick(text: str) -> float | None:
    """Return a tick's length in microseconds, if the milliseconds in brackets show it.

    Each is rounded down, which gives a range. A power of ten in that range is the likely value.
    """
    pairs = [(int(ticks), int(ms)) for ticks, ms in re.findall(_TOOK, text) if int(ticks)]
    low = max((1e3 * ms / ticks for ticks, ms in pairs), default=0)
    high = min((1e3 * (ms + 1) / ticks for ticks, ms in pairs), default=0)
    if not 0 < low <= high <= low * (1 + _MAX_TICK_ERROR):
        return None
    power = 10.0 ** ceil(log10(low) - 1e-9)
    return power if power < high else (low + high) / 2


def _ticks_each(whole: re.Match[str]) -> float:
    return int(whole["ticks"]) / max(int(whole["count"] or 1), 1)


def _parse_rows(table: Table, tick: float | None, name: str) -> Run:
    wholes = list(re.finditer(_WHOLE, table.before))
    total = _ticks_each(wholes[-1]) if wholes else None
    kernels = tuple(_kernel(*pair, tick) for pair in enumerate(table.rows, start=1))
    return _make_run(name, kernels, total, tick, table.find_doubts(r"^[A-Z][A-Z\d_]++ to"))


def _parse_csv(table: Table, name: str) -> Run:
    kernels = tuple(_kernel(*pair, None) for pair in enumerate(table.rows, start=1))
    total = find_integer(r'total number of ticks"?[,;\s] ?#', table.after[:100])
    return _make_run(name, kernels, total, None, table.find_doubts(r"^[A-Z_]++,"))


def _make_run(
    name: str,
    kernels: tuple[Kernel, ...],
    ticks: float | None,
    tick: float | None,
    doubts: list[Doubt],
) -> Run:
    if tick is None:
        if kernels and ticks and sum(kernel.cycles or 0 for kernel in kernels) < 0.98 * ticks:
            doubts.append(doubt_cut("its rows lack some of the ticks"))
        total = () if ticks is None else (f"One inference takes {ticks:,.0f} ticks.",)
        return check_run(
            Run(name, "tflite-micro", kernels=kernels, notes=(_NO_TIMES, *total)), doubts
        )
    total_us = None if ticks is None else rescale(ticks, tick)
    note = f"A tick is taken as {tick:.3g} µs, which fits the milliseconds in the log."
    run = Run(name, "tflite-micro", reported_total_us=total_us, kernels=kernels, notes=(note,))
    return check_run(run, doubts, slack_us=0.02 * (total_us or 0))


def _kernel(number: int, row: re.Match[str], tick: float | None) -> Kernel:
    """Operators have no names here, so they go by their row."""
    op, ticks = row["op"], int(row["ticks"])
    return make_kernel(
        f"row {number} ({op})",
        op,
        rescale(ticks, tick) if tick else None,
        unit="NPU" if op == "ethos-u" else "CPU",
        cycles=None if tick else ticks,
    )

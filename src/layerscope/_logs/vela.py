"""Arm's Vela compiler: its summary, and its estimates for each layer, printed or as CSV."""

import re
from dataclasses import replace

from layerscope._logs.sheets import column_mark, read_sheet
from layerscope._logs.tables import (
    NUMBER,
    check_run,
    check_shares,
    drop_empty,
    find_integer,
    find_number,
    find_tables,
    find_text,
    make_kernel,
    split_invocations,
)
from layerscope._logs.text import Log, collapse
from layerscope._records import Kernel, Run

_HEADER = r"NNG\sOperator"
_CSV_MARK = column_mark("NNG Operator")
_FIGURE = rf"(?:{NUMBER}|NaN|nan)"
_ROW = (
    rf"(?P<op>[A-Za-z][\w/]*+)\s(?P<compiled>[A-Za-z]\w*+)\s(?:(?P<unit>[CN]PU)\s)?(?:{_FIGURE}\s){{2}}"
    rf"(?P<cycles>{NUMBER})\s(?P<share>{_FIGURE})\s(?P<npu>{NUMBER})\s"
    rf"(?P<memory>(?:{NUMBER}\s){{4}})(?P<macs>{NUMBER})\s(?:{_FIGURE}\s){{2}}(?P<name>\S++)"
)
_CYCLES = "There are no times here: these are the compiler's cycle estimates."
_ESTIMATE = "The time is the compiler's estimate for the NPU, and was not measured on a device."
_CPU = "Vela leaves some operators to the CPU, and estimates nothing for them."

CLUES = ("NNG Operator", "Accelerator configuration")


def sniff(log: Log) -> bool:
    return bool(re.search(rf"{_HEADER}|Accelerator\sconfiguration\sEthos", log.text))


def parse(log: Log) -> list[Run]:
    sheet = collapse("\n".join(" ".join(cells) for cells in read_sheet(log, _CSV_MARK)))
    printed = re.search(rf"{_HEADER}\s(?:Target|SRAM)", log.text) or not sheet
    texts = split_invocations(log.text if printed else sheet, _HEADER, r"Network\ssummary\sfor")
    runs = [_parse(text, log.name) for text in texts]
    return [run for run in runs if run.kernels or run.environment]


def _parse(text: str, name: str) -> Run:
    tables = find_tables(_ROW, text, _HEADER)
    rows = [row for table in tables for row in table.rows]
    total = find_number("Batch Inference time # ms", text, 1e3)
    on_cpu = find_number("CPU operators = #", text) or any(row["unit"] == "CPU" for row in rows)
    run = Run(
        find_text(r"Network\ssummary\sfor\s(\S++)", text) or name,
        "vela",
        device="npu",
        batch=find_integer(r"\(batch size #\)", text),
        reported_total_us=total,
        kernels=tuple(map(_kernel, rows)),
        environment=drop_empty(chip=find_text(r"Accelerator\sconfiguration\s(Ethos\S++)", text)),
        notes=(_CYCLES if total is None else _ESTIMATE, *[_CPU] * bool(on_cpu)),
    )
    doubts = [
        doubt for table in tables for doubt in table.find_doubts(r"(?:\s[\d.]++){6}|Passthrough")
    ]
    shares = [float(row["share"]) for row in rows if re.fullmatch(NUMBER, row["share"])]
    return check_run(run, doubts + check_shares(shares, step=0.01))


def _kernel(row: re.Match[str]) -> Kernel:
    cycles, npu = float(row["cycles"]), float(row["npu"])
    memory = max(map(float, row["memory"].split()))
    kernel = make_kernel(
        row["name"],
        row["compiled"] if row["op"] in ("N/A", "None") else row["op"],
        None,
        unit=row["unit"] or "NPU",
        cycles=round(cycles),
        macs=round(float(row["macs"])) or None,
    )
    return replace(kernel, bound="memory" if memory > npu else "compute") if cycles else kernel

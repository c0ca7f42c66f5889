"""RKNN-Toolkit 1: the table of `eval_perf`, from a device or from the simulator."""

import re
from dataclasses import replace

from layerscope._logs.kinds import classify
from layerscope._logs.tables import (
    INTEGER,
    NUMBER,
    Doubt,
    check_run,
    doubt_cut,
    doubt_lines,
    drop_empty,
    find_number,
    find_text,
    make_kernel,
    make_op_total,
    split_invocations,
)
from layerscope._logs.text import Log
from layerscope._records import CONTRACTIONS, Advice, Kernel, Kind, OpTotal, Run, Traits

_HEADER = r"Layer\sID\sName\s(?:Operator\s)?(?:Uid\s)?Time\s?\(us\)"
_TOTAL = r"Total\sTime\s?\(us\):"
_OPERATOR = r"(?:[A-Z][A-Z\d_]++|unknown)"
# The Uid may be blank. Where line ends are lost, the second number may be the next row's ID.
_LONG_ROW = (
    rf"(?<!\S){INTEGER}\s(?P<name>\S++)\s(?P<op>[A-Za-z]\w*+)\s(?:(?P<uid>-?{INTEGER})\s)?"
    rf"(?P<time>{INTEGER})(?!\S)(?! \S++ {_OPERATOR} \d)"
)
_SHORT_ROW = rf"(?<!\S){INTEGER}\s(?P<name>[^\s\d]\S*+)\s(?P<time>{INTEGER})(?!\S)"
_BARE_ROW = rf"(?<!\S){INTEGER}\s\S++\s(?:CONVOLUTION|POOLING|unknown)\s{INTEGER}\s\d"
_SUMMARY_ROW = rf"(?<!\S)({_OPERATOR})\s({INTEGER})\s({INTEGER})\s{NUMBER}(?!\S)"

_CHIPS = {"rknn1": "rk1808|rk3399pro|rv1109|rv1126(?!b)", "rknn2": r"rk35\d\d|rv110[36]|rv1126b"}

CLUES = ("Time(us)", "CONVOLUTION")
TRAITS = Traits(
    rockchip_npu=True,
    in_file_order=True,
    precision_hint="The precision can matter most: RK1808 and RK3399Pro compute 30 times as slowly "
    "in fp16, which is how they run a model that was not quantised.",
    advice=(
        Advice(
            "wrong-precision",
            "Quantise it to int8, and check its accuracy afterwards. With rknn-toolkit, build "
            "with do_quantization=True and a dataset of real inputs.",
        ),
    ),
)


def sniff(log: Log) -> bool:
    marks = (_HEADER, rf"{_TOTAL}\s?{NUMBER}\s?FPS")
    return any(re.search(mark, log.text) for mark in marks) or _has_bare_rows(log.text)


def parse(log: Log) -> list[Run]:
    runs = [_run(text, log) for text in split_invocations(log.text, _HEADER, _TOTAL)]
    chips = {runtime: find_chip(log.text, runtime) for runtime in _CHIPS}
    return [
        _on_chip(run, chips) for run in runs if run.kernels or run.reported_total_us is not None
    ]


def find_chip(text: str, runtime: str) -> str | None:
    """Find the chip of this toolkit that a text names. Several names give None."""
    chips = set(re.findall(rf"(?<![a-z\d])({_CHIPS[runtime]})(?!\d)", text.lower()))
    return chips.pop() if len(chips) == 1 else None


def _on_chip(run: Run, chips: dict[str, str | None]) -> Run:
    # Without a table, version 2 of the toolkit prints the same two lines as version 1.
    if not run.kernels and all(chips.values()):
        return run
    runtime = "rknn2" if not run.kernels and chips["rknn2"] else "rknn1"
    return replace(run, runtime=runtime, environment=drop_empty(chip=chips[runtime]))


def _has_bare_rows(text: str) -> bool:
    return "CONVOLUTION" in text and bool(re.search(_BARE_ROW, text))


def _run(text: str, log: Log) -> Run:
    header = re.search(_HEADER, text)
    table, *ending = re.split(f"(?={_TOTAL})", text[header.end() if header else 0 :], maxsplit=1)
    after = "".join(ending)
    row: str | None
    if header:
        row = _LONG_ROW if "Operator" in header[0] else _SHORT_ROW
    else:
        row = _LONG_ROW if _has_bare_rows(table) else _SHORT_ROW if ".layer" in table else None
    kernels, doubts = _kernels(table, row, bool(header), bool(after)) if row else ((), [])
    total = find_number(_TOTAL + " ?#", after)
    if kernels and total is None:
        doubts.append(doubt_cut("it ends before the line with the total time"))
    run = Run(
        log.name,
        "rknn1",
        device="npu",
        reported_total_us=total,
        kernels=kernels,
        op_totals=_op_totals(after),
        notes=_simulator_notes(after),
    )
    return check_run(run, doubts, slack_us=0.5)


def _kernels(
    table: str, row: str, opened: bool, closed: bool
) -> tuple[tuple[Kernel, ...], list[Doubt]]:
    """With no header or total to bound the table, the text around it is not the table's."""
    rows = list(re.finditer(row, table))
    if not rows:
        return (), doubt_lines(table.split("\n") if closed else ())
    unread = table[: rows[0].start()].split("\n") if opened else []
    kernels = []
    for match, end in zip(rows, [*(later.start() for later in rows[1:]), len(table)], strict=True):
        rest = table[match.end() : end].strip().split("\n")
        if match is rows[-1] and not closed:
            if match.groupdict().get("uid", "") is None and not any(rest):
                break  # cut after the Uid, which must not pass for a time
            rest = [line for line in rest[:1] if re.fullmatch(_OPERATOR, line)]
        more = [line for line in rest if re.fullmatch(r"(?!\.{3})\S++(?: [A-Z]\w*+){0,3}", line)]
        unread += [line for line in rest if line not in more[:20]]
        kernels.append(_kernel(match, " ".join(more[:20]).split()))
    return tuple(kernels), doubt_lines(unread)


def _kernel(row: re.Match[str], more: list[str]) -> Kernel:
    """`more` holds the words under the row: the rest of a long name, and further operators."""
    name, time = row["name"], float(row["time"])
    if "op" not in row.groupdict():  # the simulator's name is a kernel type
        return make_kernel(name, name, time, kind=_main_kind([name, *more]))
    ops = [row["op"], *(word for word in more if re.fullmatch(_OPERATOR, word))]
    name += "".join(word for word in more if word not in ops and re.search(r"\w", word))
    kind, function = classify(row["op"], name)
    if len(ops) > 1:
        kind = _main_kind(ops)
    # Sums and averages run on the convolution engine, which is all that the column says.
    meant, _ = classify(find_text(r"^(?!BiasAdd)([A-Za-z_]*?)(?:_at_|_/|_?\d)", name))
    if kind == "convolution" and meant in ("elementwise", "pooling", "resize"):
        kind = meant
    return make_kernel(
        name, row["op"], time, kind=kind, function=function if kind == "activation" else None
    )


def _main_kind(ops: list[str]) -> Kind:
    kinds = [classify(op)[0] for op in ops]
    return next((kind for kind in kinds if kind in CONTRACTIONS), kinds[0])


def _op_totals(after: str) -> tuple[OpTotal, ...]:
    summary = after.partition("Ratio(%)")[2] if "time-consuming" in after else ""
    rows = re.findall(_SUMMARY_ROW, summary)
    return tuple(make_op_total(op, float(time), int(count)) for op, count, time in rows)


def _simulator_notes(after: str) -> tuple[str, ...]:
    if not re.search(r"FPS\(\d{1,4}MHz\)", after):
        return ()
    return ("These are the simulator's estimates for an 800 MHz clock, not times from a device.",)

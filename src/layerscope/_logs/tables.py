"""Finds a format's rows in cleaned text, and reports the lines between them.

Patterns separate fields with `\\s`, which is one space or line end, so a row that was wrapped or
run together with others still matches. They start at a word and span a bounded number of words,
which keeps the time linear.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

from layerscope._base.units import plural
from layerscope._logs.kinds import classify, is_inserted
from layerscope._records import CONTRACTIONS, Kernel, OpTotal, Run

NUMBER = r"\d{1,15}(?:\.\d{1,20})?(?:[eE][+-]?\d\d?)?"
INTEGER = r"\d{1,15}"
MICROSECONDS = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}
MOST_PASSES_APART = 8

_ELLIPSIS = r"(?:\.{3,20}|省略)"


class Doubt(NamedTuple):
    """A sign that rows are missing: a cut in the log, or lines that could not be read."""

    warning: str
    is_cut: bool = False
    unread_lines: int = 0


@dataclass
class Table:
    """Rows, with the text `before` the first, `between` each two and `after` the last."""

    before: str
    rows: list[re.Match[str]] = field(default_factory=list)
    between: list[str] = field(default_factory=list)
    after: str = ""

    def find_doubts(self, hint: str) -> list[Doubt]:
        """Report the unread lines inside the table, and those around it that match `hint`."""
        inside = "\n".join(self.between).split("\n")
        return doubt_lines([*inside, *lines_with(hint, f"{self.before}\n{self.after}")])


def find_tables(
    row: str, text: str, heading: str, repeats: Callable[[re.Match[str]], str | None] | None = None
) -> list[Table]:
    """Group the rows into tables. One starts at `heading`, or where a key of `repeats` recurs."""
    tables: list[Table] = []
    seen: set[str | None] = set()
    end = 0
    for match in re.finditer(rf"(?<!\S)(?:{row})(?!\S)", text):
        gap, end = text[end : match.start()], match.end()
        key = repeats(match) if repeats else None
        if (
            not tables
            or (key is not None and key in seen)
            or (len(gap) > 1 and re.search(heading, gap))
        ):
            if tables:
                tables[-1].after = gap
            tables.append(Table(gap))
            seen.clear()
        else:
            tables[-1].between.append(gap)
        seen.add(key)
        tables[-1].rows.append(match)
    if tables:
        tables[-1].after = text[end:]
    return tables


def split_invocations(text: str, *stages: str) -> list[str]:
    """Split the output of several invocations. Each prints the `stages` once, in order."""
    marks = sorted(
        (match.start(), stage)
        for stage, pattern in enumerate(stages)
        for match in re.finditer(pattern, text)
    )
    cuts = [at for (_, last), (at, stage) in pairwise(marks) if stage <= last]
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def drop_repeats(runs: list[Run], choose: Callable[[list[Run]], Run], which: str) -> list[Run]:
    """Keep one table where a program printed one for each of many inferences."""
    alike: dict[object, list[Run]] = {}
    for run in runs:
        names = tuple(kernel.name for kernel in run.kernels)
        alike.setdefault((names, run.precision, run.warnings), []).append(run)
    if all(len(group) <= MOST_PASSES_APART for group in alike.values()):
        return runs
    kept = []
    for group in alike.values():
        if len(group) > MOST_PASSES_APART and group[0].kernels:
            note = f"The log has {len(group):,} tables of these layers. This is {which}."
            chosen = choose(group)
            group = [replace(chosen, notes=(*chosen.notes, note))]
        kept += group
    return kept


def find_text(pattern: str, text: str) -> str | None:
    """Return the first group of the first match."""
    match = re.search(pattern, text)
    return match[1] if match else None


def find_number(pattern: str, text: str, scale: float = 1.0) -> float | None:
    """Find the number at `#` in `pattern`, times `scale`. A space also matches a line end."""
    found = find_text(pattern.replace(" ", r"\s").replace("#", f"({NUMBER})(?!\\d)"), text)
    return None if found is None else rescale(found, scale)


def find_integer(pattern: str, text: str, scale: float = 1.0) -> int | None:
    found = find_number(pattern, text, scale)
    return None if found is None else round(found)


def find_batch(pattern: str, text: str) -> int | None:
    """Find the first size of the shape with the most dimensions in the pattern's one group."""
    listed = re.findall(pattern.replace(" ", r"\s"), text)
    found = (re.findall(r"(?<![\w.-])\d{1,9}(?:[x,]\d{1,9})++", shapes) for shapes in listed)
    shapes = [re.split("[x,]", shape) for some in found for shape in some]
    return int(max(shapes, key=len)[0]) or None if shapes else None


def rescale(number: str | float, scale: float) -> float:
    """Multiply and round, so that 0.407 ms is 407 µs and not 406.99999999999994."""
    return round(float(number) * scale, 6)


def file_name(path: str) -> str:
    return path.replace("\n", "").replace("\\", "/").rpartition("/")[2]


def make_kernel(name: str, op: str | None, time_us: float | None, **fields: Any) -> Kernel:
    """Make a kernel, with the kind of its operator and name unless `fields` say otherwise."""
    kind, function = classify(op, name)
    found: dict[str, Any] = {"kind": kind, "function": function, "inserted": is_inserted(op, name)}
    return Kernel(name=name, op=op, time_us=time_us, **(found | fields))


def make_op_total(op: str, time_us: float, count: int | None = None) -> OpTotal:
    kind, function = classify(op)
    return OpTotal(op, kind, time_us, count, function)


def main_dtype(kernels: Iterable[Kernel]) -> str | None:
    """Return the type of most convolutions and matrix multiplications, or else of most kernels."""
    typed = [kernel for kernel in kernels if kernel.dtype and not kernel.inserted]
    counts = Counter(
        kernel.dtype for kernel in [k for k in typed if k.kind in CONTRACTIONS] or typed
    )
    return counts.most_common(1)[0][0] if counts else None


def drop_empty(**values: str | None) -> Mapping[str, str]:
    return {key: value for key, value in values.items() if value}


def doubt_lines(lines: Iterable[str]) -> list[Doubt]:
    """Report the lines of a table that were not read as rows. Ruled lines are ignored."""
    stripped = [line.strip() for line in lines]
    doubts = []
    if any(re.match(_ELLIPSIS, line) for line in stripped):
        doubts.append(doubt_cut('"..." stands for rows that were left out'))
    if unread := [line for line in stripped if re.search(r"[^\W_]", line)]:
        warning = (
            f"{plural(len(unread), 'line')} of the table could not be read, so rows may be "
            f"missing; the first is {unread[0][:60]!r}. Use the log as the tool printed it."
        )
        doubts.append(Doubt(warning, unread_lines=len(unread)))
    return doubts


def lines_with(hint: str, text: str) -> list[str]:
    return [line for line in text.split("\n") if re.search(hint, line)]


def doubt_cut(sign: str) -> Doubt:
    return Doubt(f"The log is partial: {sign}. Shares are of the rows that are there.", is_cut=True)


def check_shares(shares: Sequence[float], step: float) -> list[Doubt]:
    """Report a cut if printed percentages, each rounded to `step`, fall short of 100."""
    if sum(shares) >= 100 - step * len(shares) / 2 - 0.01 or not any(shares):
        return []
    return [doubt_cut(f"its rows' printed shares add up to {sum(shares):.1f}%")]


def check_run(run: Run, doubts: Sequence[Doubt], slack_us: float | None = None) -> Run:
    """Add warnings for `doubts`, which also make the run partial.

    With `slack_us`, the rows must add up to the printed total within that much. If they do so
    exactly, no time is missing whatever the doubts.
    """
    rows, total = run.kernel_sum_us, run.reported_total_us
    doubts, partial = list(doubts), bool(doubts)
    if slack_us is not None and rows is not None and total is not None:
        sums = f"add up to {rows:,.0f} µs, but the printed total is {total:,.0f} µs"
        partial = rows < total - slack_us or (partial and abs(rows - total) > 0.5)
        if rows < total - slack_us:
            doubts.append(doubt_cut(f"its rows {sums}"))
        elif rows > total + slack_us:
            doubts.append(Doubt(f"The rows {sums}. Check whether some are repeated or damaged."))
    return add_warnings(replace(run, partial=run.partial or partial), doubts)


def add_warnings(run: Run, doubts: Sequence[Doubt]) -> Run:
    """Of several signs of a cut only the last is shown, because it is the most exact."""
    cuts = [doubt.warning for doubt in doubts if doubt.is_cut]
    warnings = (*run.warnings, *(doubt.warning for doubt in doubts if not doubt.is_cut), *cuts[-1:])
    unread = run.unread_lines + sum(doubt.unread_lines for doubt in doubts)
    return replace(run, warnings=warnings, unread_lines=unread)

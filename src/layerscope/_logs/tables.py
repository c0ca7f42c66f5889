"""Finding a format's rows in cleaned text, and accounting for what lies between them.

Patterns part fields with `\\s`, which is one space or line end, so a row that was wrapped or run
together with others still matches. They start at a word and span a bounded number of words,
which keeps the time linear.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from layerscope._base.units import plural
from layerscope._logs.kinds import classify, is_inserted
from layerscope._records import CONTRACTIONS, Kernel, OpTotal, Run

NUMBER = r"\d{1,15}(?:\.\d{1,20})?(?:[eE][+-]?\d\d?)?"
INTEGER = r"\d{1,15}"
MICROSECONDS = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}
MOST_PASSES_APART = 8
UNREAD = "of the table could not be read"

_PARTIAL = "The log is partial"
_ELLIPSIS = r"(?:\.{3,20}|省略)"


@dataclass
class Table:
    """Rows, with the text `before` the first, `between` each two and `after` the last."""

    before: str
    rows: list[re.Match[str]] = field(default_factory=list)
    between: list[str] = field(default_factory=list)
    after: str = ""

    def doubts(self, hint: str) -> list[str]:
        """Warnings of lines that may be rows: any inside, and those outside that hold `hint`."""
        inside = "\n".join(self.between).split("\n")
        return left_out([*inside, *lines_with(hint, f"{self.before}\n{self.after}")])


def find_tables(
    row: str, text: str, heading: str, repeats: Callable[[re.Match[str]], str | None] | None = None
) -> list[Table]:
    """A new table starts where `heading` lies between rows, or a row's key in `repeats` recurs."""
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


def sessions(text: str, *stages: str) -> list[str]:
    """Cuts the output of several invocations apart. One prints each of `stages` once, in order."""
    marks = sorted(
        (match.start(), stage)
        for stage, pattern in enumerate(stages)
        for match in re.finditer(pattern, text)
    )
    cuts = [at for (_, last), (at, stage) in pairwise(marks) if stage <= last]
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def without_repeats(runs: list[Run], choose: Callable[[list[Run]], Run], which: str) -> list[Run]:
    """Where a program printed a table for each of many inferences, one stands for them all."""
    alike: dict[object, list[Run]] = {}
    for run in runs:
        names = tuple(one.name for one in run.kernels)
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


def word(pattern: str, text: str) -> str | None:
    """The first group of the first match."""
    match = re.search(pattern, text)
    return match[1] if match else None


def figure(pattern: str, text: str, scale: float = 1.0) -> float | None:
    """The number that `#` stands for in `pattern`, times `scale`. A space is any one gap."""
    found = word(pattern.replace(" ", r"\s").replace("#", f"({NUMBER})(?!\\d)"), text)
    return None if found is None else scaled(found, scale)


def whole(pattern: str, text: str, scale: float = 1.0) -> int | None:
    found = figure(pattern, text, scale)
    return None if found is None else round(found)


def scaled(number: str | float, scale: float) -> float:
    """Rounded, so that 0.407 ms is 407 µs and not 406.99999999999994."""
    return round(float(number) * scale, 6)


def file_name(path: str) -> str:
    return path.replace("\n", "").replace("\\", "/").rpartition("/")[2]


def kernel(name: str, op: str | None, time_us: float | None, **fields: Any) -> Kernel:
    """A kernel, classified by its operator and name unless `fields` say otherwise."""
    kind, function = classify(op, name)
    found: dict[str, Any] = {"kind": kind, "function": function, "inserted": is_inserted(op, name)}
    return Kernel(name=name, op=op, time_us=time_us, **(found | fields))


def op_total(op: str, time_us: float, count: int | None = None) -> OpTotal:
    kind, function = classify(op)
    return OpTotal(op, kind, time_us, count, function)


def main_dtype(kernels: Iterable[Kernel]) -> str | None:
    """The type that most convolutions and matrix products use, or else most kernels."""
    typed = [one for one in kernels if one.dtype and not one.inserted]
    counts = Counter(one.dtype for one in [k for k in typed if k.kind in CONTRACTIONS] or typed)
    return counts.most_common(1)[0][0] if counts else None


def known(**values: str | None) -> Mapping[str, str]:
    return {key: value for key, value in values.items() if value}


def left_out(lines: Iterable[str]) -> list[str]:
    """Warnings about the lines of a table that were not read as rows. Rules are no loss."""
    stripped = [line.strip() for line in lines]
    unread = [line for line in stripped if re.search(r"[^\W_]", line)]
    warnings = []
    if any(re.match(_ELLIPSIS, line) for line in stripped):
        warnings.append(cut_short('"..." stands for rows that were left out'))
    if unread:
        warnings.append(
            f"{plural(len(unread), 'line')} {UNREAD}, so rows may be missing; the first is "
            f"{unread[0][:60]!r}. Use the log as the tool printed it."
        )
    return warnings


def lines_with(hint: str, text: str) -> list[str]:
    return [line for line in text.split("\n") if re.search(hint, line)]


def cut_short(sign: str) -> str:
    return f"{_PARTIAL}: {sign}. Shares are of the rows that are there."


def short_shares(shares: Sequence[float], step: float) -> list[str]:
    """A warning if printed percentages, each rounded to `step`, fall short of 100."""
    if sum(shares) >= 100 - step * len(shares) / 2 - 0.01 or not any(shares):
        return []
    return [cut_short(f"its rows' printed shares add up to {sum(shares):.1f}%")]


def checked(run: Run, doubts: Sequence[str], slack_us: float | None = None) -> Run:
    """Warns of `doubts`, which make the run partial.

    With `slack_us`, the rows must add up to the printed total within that much. If they do so
    exactly, no time is missing whatever the doubts.
    """
    rows, total = run.kernel_sum_us, run.reported_total_us
    warnings, partial = list(doubts), bool(doubts)
    if slack_us is not None and rows is not None and total is not None:
        sums = f"add up to {rows:,.0f} µs, but the printed total is {total:,.0f} µs"
        partial = rows < total - slack_us or (partial and abs(rows - total) > 0.5)
        if rows < total - slack_us:
            warnings.append(cut_short(f"its rows {sums}"))
        elif rows > total + slack_us:
            warnings.append(f"The rows {sums}. Check whether some are repeated or damaged.")
    signs = [warning for warning in warnings if warning.startswith(_PARTIAL)]
    warnings = [one for one in warnings if one not in signs] + signs[-1:]  # the last says most
    return replace(run, partial=run.partial or partial, warnings=(*run.warnings, *warnings))

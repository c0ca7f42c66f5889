"""`compare` for two reports, which runs nothing."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerscope._analysis.changes import Side, build_comparison, regression_checks
from layerscope._analysis.ratio import latency_ratio
from layerscope._api.report import Report, load
from layerscope._base.errors import LayerscopeError
from layerscope._records import Model, Ratio, ReportData, Run

_REPORT_START = re.compile(rb'\s*\{.*"schema"\s*:', re.DOTALL)
_SETTINGS = ("runtime", "device", "threads", "batch")


def is_report(given: Any) -> bool:
    if not isinstance(given, str | os.PathLike):
        return isinstance(given, ReportData)
    path = Path(os.path.expanduser(given))
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    # A Paddle model is JSON too, but has its weights beside it.
    named = path.suffix == ".json" and not path.with_suffix(".pdiparams").exists()
    return bool(_REPORT_START.match(start)) or (named and b'"base_code"' not in start)


def compare_reports(a: Any, b: Any, limits: Mapping[str, float]) -> Report:
    """Tables are matched row by row. Every pair is held to the limits; the first is shown."""
    for given in (a, b):
        if not is_report(given) and not str(given).endswith(".json"):
            raise LayerscopeError(
                "One side is a saved report and the other is not. Give two models, or save a "
                "report of the other with --save FILE.json and give the two reports."
            )
    labels = [side if isinstance(r, ReportData) else str(r) for r, side in ((a, "A"), (b, "B"))]
    labels = labels if labels[0] != labels[1] else ["A", "B"]
    before, after = (_sides(r if isinstance(r, ReportData) else load(r)) for r in (a, b))
    pairs = [
        (_labelled(first, labels[0]), _labelled(second, labels[1]))
        for first, second in _matched(before, after)
    ]
    sides = [side for pair in pairs for side in pair]
    checks = [
        replace(check, subject=_subject(pair[1], len(pairs) > 1))
        for pair in pairs
        for check in regression_checks(*pair, _ratio(*pair), limits)
    ]
    unmatched = len(before) + len(after) - len(sides)
    return Report(
        "compare",
        models=tuple({side.model.name: side.model for side in sides}.values()),
        runs=tuple(replace(s.run, kernels=(), op_totals=()) for s in sides if s.run),
        checks=tuple(checks),
        comparison=build_comparison(*pairs[0], _ratio(*pairs[0])),
        notes=tuple(_notes(pairs)),
        warnings=tuple(dict.fromkeys(_warnings(pairs, unmatched))),
    )


def _sides(report: ReportData) -> list[Side]:
    """A report of two models stands for the second: the result, or B."""
    if report.comparison:
        model = next((m for m in report.models if m.name == report.comparison.b), Model("B"))
        chosen = [report.runs[c.run] for c in report.candidates if c.chosen and c.run is not None]
        runs = chosen or [run for run in report.runs if run.model == model.name]
        return [Side(model, runs[0] if runs else None)]
    sides = [Side(report.model_of(run) or Model(run.model), run) for run in report.runs]
    if not (sides or report.models):
        raise LayerscopeError(
            f"A report of {report.command} holds no costs or times to compare. Give one of "
            "summary, profile, bench or explain."
        )
    return sides or [Side(model) for model in report.models]


def _matched(before: list[Side], after: list[Side]) -> list[tuple[Side, Side]]:
    if len(before) == len(after) == 1:
        return [(before[0], after[0])]
    by_name = any(len({side.model.name for side in sides}) > 1 for sides in (before, after))

    def key(side: Side) -> tuple[Any, ...]:
        return by_name and side.model.name, *(getattr(side.run, s, None) for s in _SETTINGS)

    waiting, pairs = list(after), []
    for side in before:
        if other := next((other for other in waiting if key(other) == key(side)), None):
            waiting.remove(other)
            pairs.append((side, other))
    if not pairs:
        raise LayerscopeError(
            "The two reports have no row with the same model, runtime, device, threads and batch. "
            "Make both with the same command."
        )
    return pairs


def _labelled(side: Side, label: str) -> Side:
    name = f"{label}: {side.model.name}"
    return Side(replace(side.model, name=name), side.run and replace(side.run, model=name))


def _subject(side: Side, in_full: bool) -> str:
    known = [(name, getattr(side.run, name, None)) for name in _SETTINGS]
    settings = ", ".join(f"{name} {value}" for name, value in known if value)
    return f"{side.model.name} ({settings})" if in_full and settings else side.model.name


def _ratio(a: Side, b: Side) -> Ratio | None:
    return latency_ratio([a.run], [b.run], in_turn=False) if a.run and b.run else None


def _notes(pairs: list[tuple[Side, Side]]) -> Iterator[str]:
    a, b = pairs[0]
    if len(pairs) > 1:
        yield f"{len(pairs)} rows match. The changes shown are those of {_subject(b, True)}."
    if _ratio(a, b):
        yield "The two were timed at different times, so the interval is wider than side by side."
    elif a.run and b.run and a.run.total_us and b.run.total_us:
        yield "Without raw samples the noise is unknown, so the latency gets no verdict."


def _warnings(pairs: list[tuple[Side, Side]], unmatched: int) -> Iterator[str]:
    if unmatched:
        yield f"Rows with no match in the other report were left out: {unmatched}."
    for a, b in pairs:
        inputs = [[port.shape for port in side.model.inputs] for side in (a, b)]
        if all(inputs) and inputs[0] != inputs[1]:
            yield "The two reports were made with different input shapes."
        if a.run and b.run:
            first, second = _conditions(a.run), _conditions(b.run)
            for name in (name for name in first if first[name] != second.get(name, first[name])):
                yield f"The {name} differs between the reports: {first[name]}, then {second[name]}."


def _conditions(run: Run) -> dict[str, Any]:
    known = {name: getattr(run, name) for name in _SETTINGS} | dict(run.environment)
    return {name: value for name, value in known.items() if value is not None}

"""Compares two saved reports, without running anything."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from layerscope._analysis.changes import Side, build_comparison, regression_checks
from layerscope._analysis.ratio import latency_ratio
from layerscope._base.errors import LayerscopeError
from layerscope._records import NO_RUNTIME, Check, Model, Ratio, ReportData, Run

_SETTINGS = ("runtime", "device", "threads", "batch", "provider", "size")


def compare_reports(
    a: ReportData, b: ReportData, labels: Sequence[str], limits: Mapping[str, float]
) -> ReportData:
    """Match two tables row by row. Every pair is held to the limits, and the first is shown."""
    before, after = _sides(a), _sides(b)
    pairs = [
        (_add_label(first, labels[0]), _add_label(second, labels[1]))
        for first, second in _match_rows(before, after)
    ]
    sides = [side for pair in pairs for side in pair]
    checks = [
        replace(check, subject=_subject(pair[1], len(pairs) > 1))
        for pair in pairs
        if not pair[0].error or len(pairs) == 1
        for check in regression_checks(*pair, _ratio(*pair), limits)
    ]
    names = {side.model.name for side in after}
    if limits and len({side.model.name for side in before}) > 1:
        lost = (side.model.name for side in before if not (side.error or side.model.name in names))
        message = f"it has a result in {labels[0]}, and none in {labels[1]}"
        checks += [Check("regression", name, False, message) for name in dict.fromkeys(lost)]
    unmatched = len(before) + len(after) - len(sides)
    return ReportData(
        "compare",
        models=tuple({side.model.name: side.model for side in sides}.values()),
        runs=tuple(replace(s.run, kernels=(), op_totals=()) for s in sides if s.run),
        checks=tuple(checks),
        comparison=build_comparison(*pairs[0], _ratio(*pairs[0])),
        notes=tuple(_notes(pairs)),
        warnings=tuple(dict.fromkeys(_warnings(pairs, unmatched))),
    )


def _sides(report: ReportData) -> list[Side]:
    """List a report's rows. A report of two models stands for the second: the result, or B."""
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


def _match_rows(before: list[Side], after: list[Side]) -> list[tuple[Side, Side]]:
    if len(before) == len(after) == 1:
        return [(before[0], after[0])]
    by_name = any(len({side.model.name for side in sides}) > 1 for sides in (before, after))

    def is_match(a: Side, b: Side) -> bool:
        """Match rows by their settings. One that failed may not have got to know them all."""
        settings = [(getattr(a.run, name, None), getattr(b.run, name, None)) for name in _SETTINGS]
        if a.error or b.error:
            settings = [pair for pair in settings if not {None, NO_RUNTIME} & set(pair)]
        same_model = not by_name or a.model.name == b.model.name
        return same_model and all(first == second for first, second in settings)

    waiting, pairs = sorted(after, key=lambda side: bool(side.error)), []
    for side in before:
        if other := next((other for other in waiting if is_match(side, other)), None):
            waiting.remove(other)
            pairs.append((side, other))
    if not pairs:
        raise LayerscopeError(
            "The two reports have no row with the same model, runtime, device, threads and batch. "
            "Make both with the same command."
        )
    return pairs


def _add_label(side: Side, label: str) -> Side:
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
        yield (
            "The two were timed at different times, so the interval allows for the machine's "
            "drift. For a narrower one, compare the two models in one command."
        )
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


def _conditions(run: Run) -> dict[str, object]:
    known = {name: getattr(run, name) for name in _SETTINGS} | dict(run.environment)
    return {name: value for name, value in known.items() if value is not None}

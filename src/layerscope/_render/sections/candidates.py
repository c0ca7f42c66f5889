"""Shows the candidates that the optimiser tried, and which one it chose."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from layerscope._base import units
from layerscope._records import Candidate, ReportData, Run, describe_run, format_share
from layerscope._render.blocks import Block, Column, Facts, Table, optional
from layerscope._render.sections.precision import precision_tables
from layerscope._render.sections.speed import Speed, format_factor

_EFFECTS = {"retrain": "needs retraining", "calibrate": "lossy", "depends": "lossy"}


def chosen_candidate(report: ReportData) -> Candidate | None:
    return next((candidate for candidate in report.candidates if candidate.chosen), None)


def run_of(report: ReportData, candidate: Candidate) -> Run | None:
    return None if candidate.run is None else report.runs[candidate.run]


def choice_pairs(report: ReportData) -> Iterator[tuple[str, str | None]]:
    """Yield the facts that say what was changed, and why that candidate won."""
    if not (chosen := chosen_candidate(report)):
        return
    ratios = [row.ratio.value for row in report.candidates if row.passed and row.ratio]
    is_fastest = chosen.ratio and chosen.ratio.high < 1 and chosen.ratio.value <= min(ratios or [0])
    fastest = "it is the fastest candidate that passed the checks" if is_fastest else None
    yield "Changes", ", ".join(chosen.steps) or chosen.name
    yield "Chosen because", chosen.reason or fastest
    yield "Nodes", f"{units.exact(report.candidates[0].nodes)} → {units.exact(chosen.nodes)}"


def candidate_blocks(report: ReportData) -> Iterator[Block]:
    if report.candidates:
        yield _candidates_table(report)
        yield from precision_tables(report)
        names: dict[str, list[str]] = defaultdict(list)
        for row in (row for row in report.candidates if not row.passed):
            names[row.verdict].append(row.name)
        left_out = [
            (rows[0], why)
            if len(rows) == 1
            else (f"{len(rows)} candidates", f"{', '.join(rows)}: {why}")
            for why, rows in names.items()
        ]
        yield Facts.of("Candidates that were left out", *left_out, folded=True)


def _candidates_table(report: ReportData) -> Table:
    def measured(figure: Callable[[Run], float | None]) -> Callable[[Candidate], float | None]:
        return lambda row: figure(run) if (run := run_of(report, row)) else None

    latency = measured(lambda run: run.total_us)

    def speed(row: Candidate) -> Speed:
        return Speed(latency(report.candidates[0]), latency(row), row.ratio)

    def speed_up(row: Candidate) -> float | None:
        return 1 / ratio if row.ratio and (ratio := speed(row).time_ratio) else None

    def original_then(row: Candidate) -> float | None:
        if not row.ratio or speed(row).times_agree:
            return None
        return (latency(row) or 0) / row.ratio.value or None

    def accuracy(row: Candidate) -> str:
        run = run_of(report, row)
        return format_share(run.accuracy.value) if run and run.accuracy else ""

    columns: list[Column[Candidate]] = [
        Column("Candidate", lambda row: row.name, number=False),
        Column.figure("Latency", units.duration, latency),
        Column.figure("Original", units.duration, original_then),
        Column.figure("Speed-up", lambda factor: f"{format_factor(factor)}x", speed_up),
        Column("Accuracy", accuracy),
        Column("Verdict", _verdict, number=False, short=lambda row: _verdict(row, brief=True)),
        Column("Error", lambda row: optional(format_error, row.relative_error), spare=1),
        Column.figure("Nodes", "{:,}".format, lambda row: row.nodes, spare=2),
        Column.figure("File", units.size, lambda row: row.file_bytes, spare=3),
        Column.figure("Memory", units.size, measured(lambda run: run.peak_memory_bytes), spare=4),
    ]
    caption = "Error is the relative output error. Speed-up is against the original model."
    if any(map(original_then, report.candidates)):
        caption += (
            " The machine changed its speed during the measurement, so Original gives the "
            "original's time at the speed that this row had."
        )
    where = f" on {describe_run(report.runs[0])}" if report.runs else ""
    marked = [index for index, row in enumerate(report.candidates) if row.chosen]
    return Table.of(f"Candidates{where}", columns, report.candidates, caption, marked=marked)


def _verdict(row: Candidate, *, brief: bool = False) -> str:
    if not row.passed:
        return row.status or "left out"  # an older report has no status
    verdict = row.verdict
    if brief and row.ratio and verdict == row.ratio.verdict == "no measurable difference":
        verdict = "within noise"
    return "; ".join(filter(None, ("chosen" * row.chosen, verdict, _EFFECTS.get(row.effect))))


def format_error(error: float) -> str:
    """Format a relative error: as a percentage, or with an exponent if it is only rounding."""
    return units.percent(error) if error >= 0.001 else f"{error:.1e}" if error else "0"

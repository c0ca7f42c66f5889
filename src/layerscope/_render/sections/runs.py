"""Shows the measurements of whole models in one table."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from layerscope._base import units as units
from layerscope._records import NO_RUNTIME, Generation, ReportData, Run, run_title
from layerscope._render.blocks import Block, Column, Facts, Table, optional
from layerscope._render.sections.accuracy import accuracy_caption, accuracy_columns
from layerscope._render.sections.best import find_best_trade_offs, name_the_lowest

_SETTINGS: Mapping[str, Callable[[Run], str]] = {
    "Model": lambda run: run.model,
    "Runtime": lambda run: "" if run.runtime == NO_RUNTIME else run.runtime,
    "Device": lambda run: run.device or "",
    "Provider": lambda run: run.provider or "",
    "Threads": lambda run: optional(str, run.threads),
    "Batch": lambda run: optional(str, run.batch),
    "Size": lambda run: optional(str, run.size),
    "Precision": lambda run: run.precision or "",
}
_FITS = {True: "yes", False: "no", None: ""}


def throughput(run: Run) -> float | None:
    """Return the samples per second at the typical latency."""
    return (
        run.batch * 1e6 / run.total_us
        if run.batch and run.total_us and not run.generation
        else None
    )


def format_real_time(factor: float) -> str:
    return f"{factor:.3g}"


def short_titles(runs: Sequence[Run]) -> list[str]:
    """Name each run by the settings in which the runs differ."""
    varied = _varied_settings(runs)

    def title(run: Run) -> str:
        words = {"Threads": units.plural(run.threads or 0, "thread"), "Batch": f"batch {run.batch}"}
        words["Size"] = f"size {run.size}"
        parts = [words.get(name, text) for name in varied if (text := _SETTINGS[name](run))]
        first, *others = parts or [run.model]
        return f"{first} ({', '.join(others)})" if others else first

    return list(map(title, runs))


def runs_blocks(report: ReportData, runs: Sequence[Run]) -> Iterator[Block]:
    """Yield the latency table, and under it the settings that all runs share."""
    varied, best = _varied_settings(runs), _find_best(report, runs)
    columns = [Column(name, _SETTINGS[name], number=False) for name in varied]
    columns += _measure_columns(report, accuracy_columns(runs))
    columns.append(Column("Best", lambda run: best.get(id(run), ""), number=False, spare=2))
    legend = "(!) means that the row has a warning." * any(run.warnings for run in runs)
    caption = " ".join(filter(None, (accuracy_caption(runs), *_explain_columns(runs), legend)))
    marked = [index for index, run in enumerate(runs) if id(run) in best]
    yield Table.of("Latency", columns, runs, caption, marked=marked, folded=bool(report.comparison))
    shared = [
        (name, max(map(cell, runs))) for name, cell in _SETTINGS.items() if name not in varied
    ]
    yield Facts.of("Measured with", *shared, *_environment(runs), folded=True)


def _explain_columns(runs: Sequence[Run]) -> Iterator[str]:
    if any(run.generation and run.samples_us for run in runs):
        yield "Median is a whole generation. Tokens/s counts the tokens after the first."
    if any(run.real_time_factor for run in runs):
        yield "RTF, the real-time factor, is the time divided by the length of the sound."


def _varied_settings(runs: Sequence[Run]) -> list[str]:
    def values(cell: Callable[[Run], str]) -> set[str]:
        return {cell(run) for run in runs if cell(run) or not run.error}  # a failed run may lack it

    return [name for name, cell in _SETTINGS.items() if len(values(cell)) > 1] or ["Model"]


def _find_best(report: ReportData, runs: Sequence[Run]) -> dict[int, str]:
    """Name the figures in which each run is best. A run that failed a check is no choice."""
    if report.comparison or any(run.generation for run in runs):
        return {}
    failed = {check.subject for check in report.checks if not check.passed}
    usable = [
        run for run in runs if not run.error and failed.isdisjoint((run.model, run_title(run)))
    ]
    figures: dict[str, Callable[[Run], float | None]] = {"lowest latency": lambda run: run.total_us}
    if len({run.batch for run in runs if run.batch}) > 1:
        figures["most items/s"] = lambda run: -(throughput(run) or 0)
    figures["smallest file"] = lambda run: run.file_bytes
    trade_offs = {id(run): "most accurate for its latency" for run in find_best_trade_offs(usable)}
    return trade_offs | name_the_lowest(usable, figures)


def _measure_columns(report: ReportData, accuracy: list[Column[Run]]) -> list[Column[Run]]:
    def time(title: str, figure: Callable[[Run], float | None], spare: int) -> Column[Run]:
        return Column.figure(title, units.duration, figure, spare)

    def speed(
        title: str, show: Callable[..., str], figure: Callable[[Generation], float | None]
    ) -> Column[Run]:
        return Column.figure(title, show, lambda run: run.generation and figure(run.generation))

    def typical(run: Run) -> str:
        return "failed" if run.error else optional(units.duration, run.total_us)

    def macs(run: Run) -> int | None:
        return model.totals.macs if (model := report.model_of(run)) else None

    medians = all(run.latency_us.median is not None or not run.total_us for run in report.runs)
    return [
        Column.figure("MACs", units.count, macs, spare=5),
        Column("Median" if medians else "Typical", typical, value=lambda run: run.total_us),
        speed("Context", units.exact, lambda generation: generation.context),
        speed("Prompt", units.exact, lambda generation: generation.prompt_tokens),
        speed("New tokens", units.exact, lambda generation: generation.new_tokens),
        speed("First token", units.duration, lambda generation: generation.first_token_us),
        speed("Tokens/s", units.rate, lambda generation: generation.tokens_per_s),
        Column.figure("Sound", units.duration, lambda run: run.audio_us, spare=3),
        Column.figure("RTF", format_real_time, lambda run: run.real_time_factor),
        Column("Fits", lambda run: _FITS[run.within_budget], number=False),
        *accuracy,
        Column("Parts", lambda run: str(run.placement.parts) if run.placement else ""),
        time("Left to CPU", lambda run: run.placement.fallback_us if run.placement else None, 1),
        Column("(!)", lambda run: "(!)" if run.warnings else "", number=False),
        time("p90", lambda run: run.latency_us.p90, 1),
        time("Spread", lambda run: run.latency_us.spread, 3),
        time("Min", lambda run: None if run.samples_us else run.latency_us.min, 3),
        time("Max", lambda run: None if run.samples_us else run.latency_us.max, 3),
        Column.figure("Items/s", units.count, throughput, spare=4),
        time("Load", lambda run: run.load_us, 6),
        time("First run", lambda run: run.first_run_us, 8),
        Column.figure("File", units.size, lambda run: run.file_bytes, spare=7),
        Column.figure("Memory", units.size, lambda run: run.peak_memory_bytes, spare=2),
        Column.figure("GPU memory", units.size, lambda run: run.gpu_memory_bytes, spare=2),
    ]


def _environment(runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    found: dict[str, dict[str, None]] = {}
    for run in runs:
        for key, value in run.environment.items():
            found.setdefault(key, {})[value] = None
    yield from ((key, "; ".join(values)) for key, values in found.items())

"""Shows the measurements of whole models in one table."""

from collections.abc import Callable, Iterator, Sequence

from layerscope._base import units as units
from layerscope._records import NO_RUNTIME, ReportData, Run
from layerscope._render.blocks import Block, Column, Facts, Table, optional


def throughput(run: Run) -> float | None:
    """Return the samples per second at the typical latency."""
    return run.batch * 1e6 / run.total_us if run.batch and run.total_us else None


def runs_blocks(report: ReportData, runs: Sequence[Run]) -> Iterator[Block]:
    """Yield the latency table, and under it the settings that all runs share."""
    settings: dict[str, Callable[[Run], str]] = {
        "Model": lambda run: run.model,
        "Runtime": lambda run: "" if run.runtime == NO_RUNTIME else run.runtime,
        "Device": lambda run: run.device or "",
        "Threads": lambda run: optional(str, run.threads),
        "Batch": lambda run: optional(str, run.batch),
        "Precision": lambda run: run.precision or "",
    }
    values = {
        name: {cell(run) for run in runs if cell(run) or not run.error}  # a failed run may lack it
        for name, cell in settings.items()
    }
    varied = [name for name in settings if len(values[name]) > 1] or ["Model"]
    columns = [Column(name, settings[name], number=name in ("Threads", "Batch")) for name in varied]
    yield Table.of("Latency", columns + _measure_columns(report), runs)
    shared = [(name, min(values[name], default="")) for name in settings if name not in varied]
    yield Facts.of("Measured with", *shared, *_environment(runs))


def _measure_columns(report: ReportData) -> list[Column[Run]]:
    def time(title: str, figure: Callable[[Run], float | None], spare: int) -> Column[Run]:
        return Column(title, lambda run: optional(units.duration, figure(run)), spare=spare)

    def typical(run: Run) -> str:
        return "failed" if run.error else optional(units.duration, run.total_us)

    def macs(run: Run) -> str:
        model = report.model_of(run)
        return optional(units.count, model.totals.macs if model else None)

    medians = all(run.latency_us.median is not None or not run.total_us for run in report.runs)
    return [
        Column("MACs", macs, spare=5),
        Column("Median" if medians else "Typical", typical),
        Column("", lambda run: "(!)" if run.warnings else "", number=False),
        time("p90", lambda run: run.latency_us.p90, 1),
        time("Spread", lambda run: run.latency_us.spread, 3),
        time("Min", lambda run: None if run.samples_us else run.latency_us.min, 3),
        time("Max", lambda run: None if run.samples_us else run.latency_us.max, 3),
        Column("Items/s", lambda run: optional(units.count, throughput(run)), spare=4),
        time("Load", lambda run: run.load_us, 6),
        time("First run", lambda run: run.first_run_us, 8),
        Column("File", lambda run: optional(units.size, run.file_bytes), spare=7),
        Column("Memory", lambda run: optional(units.size, run.peak_memory_bytes), spare=2),
        Column("GPU memory", lambda run: optional(units.size, run.gpu_memory_bytes), spare=2),
    ]


def _environment(runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    found: dict[str, dict[str, None]] = {}
    for run in runs:
        for key, value in run.environment.items():
            found.setdefault(key, {})[value] = None
    yield from ((key, "; ".join(values)) for key, values in found.items())

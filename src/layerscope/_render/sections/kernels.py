"""Shows where a run's time went: by kernel, by kind and by compute unit."""

from collections.abc import Iterator, Sequence

from layerscope._analysis.rollup import Group, by_kind, by_unit, group_kernels
from layerscope._base import units as units
from layerscope._records import Kernel, Run, View, kernel_title, run_title
from layerscope._render.blocks import Block, Column, Facts, Table, optional

MAX_KERNEL_ROWS = 10
MAX_NAME_LENGTH = 120


def time_tables(run: Run, view: View) -> Iterator[Block]:
    if any(kernel.layers for kernel in run.kernels):
        loose = [kernel for kernel in run.kernels if not kernel.layers]
        yield _groups_table(
            "Kernels that belong to no layer", "Kernel", group_kernels(loose, unmatched_label), run
        )
    yield _kernels_table(run, view.top or MAX_KERNEL_ROWS)
    yield _groups_table("By kind", "Kind", by_kind(run), run, shares_add_up=True)
    yield _groups_table("By compute unit", "Unit", by_unit(run), run, shares_add_up=True)


def unmatched_label(kernel: Kernel) -> str:
    origin = "inserted by the runtime" if kernel.inserted else "not matched"
    return f"{kernel.op or kernel.kind} ({origin})"


def _groups_table(
    title: str, heading: str, groups: Sequence[Group], run: Run, shares_add_up: bool = False
) -> Table:
    total = sum(group.time_us or 0 for group in groups) if shares_add_up else run.kernel_sum_us

    def share(group: Group) -> str:
        return units.percent(group.time_us / total) if total and group.time_us is not None else ""

    columns: list[Column[Group]] = [
        Column(heading, lambda group: group.name, number=False),
        Column("Kernels", lambda group: optional(units.exact, group.count)),
        Column("Time", lambda group: optional(units.duration, group.time_us)),
        Column("%Time", share),
        Column("Cycles", lambda group: _cycles(group.cycles, bool(total)), spare=bool(total)),
        Column("MACs", lambda group: optional(units.count, group.macs or None), spare=2),
        Column("GFLOP/s", lambda group: _rate(group.flops, group.time_us), spare=1),
    ]
    return Table.of(title, columns, groups)


def _rate(flops: int | None, time_us: float | None) -> str:
    return units.rate(flops / time_us / 1000) if flops and time_us else ""


def _kernels_table(run: Run, most: int) -> Table:
    total = run.kernel_sum_us
    ranked = sorted(run.kernels, key=lambda k: (k.time_us or 0, k.cycles or 0), reverse=True)

    def share(kernel: Kernel) -> str:
        return units.percent(kernel.time_us / total) if total and kernel.time_us else ""

    columns: list[Column[Kernel]] = [
        Column("Layer", kernel_title, number=False, short=lambda k: _shorten(kernel_title(k))),
        Column("Operator", lambda kernel: kernel.op or "", number=False, spare=1),
        Column("Kind", lambda kernel: kernel.function or kernel.kind, number=False, spare=4),
        Column("Unit", lambda kernel: kernel.unit or "", number=False, spare=6),
        Column("Output", lambda kernel: units.shapes(kernel.output_shapes, 1), spare=8),
        Column("Time", lambda kernel: optional(units.duration, kernel.time_us)),
        Column("%Time", share),
        Column("Cycles", lambda k: _cycles(k.cycles, bool(total)), spare=7 if total else 0),
        Column("MACs", lambda kernel: optional(units.count, kernel.macs or None), spare=5),
        Column("GFLOP/s", lambda kernel: _rate(kernel.flops, kernel.time_us), spare=2),
        Column("Bound", lambda kernel: kernel.bound or "", number=False, spare=3),
        Column("Of peak", lambda kernel: optional(units.percent, kernel.efficiency), spare=3),
    ]
    title = "Slowest kernels" if total is not None else "Kernels by cycles (the log has no times)"
    return Table.of(title + (" of those shown" if run.partial else ""), columns, ranked[:most])


def _shorten(name: str) -> str:
    """Cut the middle out of a long name. A fused kernel's name can list hundreds of layers."""
    half = MAX_NAME_LENGTH // 2
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[:half]}…{name[-half:]}"


def _cycles(cycles: int | None, timed: bool) -> str:
    """Format a cycle count. In a log that has times, 0 cycles means that there is no estimate."""
    return "" if timed and not cycles else optional(units.exact, cycles)


def time_facts(run: Run) -> Facts:
    latency, kernel_sum = run.latency_us, run.kernel_sum_us
    by_type = sum(total.time_us for total in run.op_totals)
    measured = (
        f"{units.duration(latency.median)} median, {units.duration(latency.p90)} p90, "
        f"over {len(run.samples_us):,} runs without profiling"
    )
    return Facts.of(
        f"Time of {run_title(run)}",
        ("Latency", measured if run.samples_us else optional(_logged_median, latency.median)),
        ("Printed total", optional(exact_time, run.reported_total_us)),
        ("Kernel sum", _kernel_sum(run) if kernel_sum is not None else None),
        ("Sum by type", exact_time(by_type) if by_type and kernel_sum is None else None),
        ("Gap", _gap(run)),
        ("Peak memory", optional(units.size, run.peak_memory_bytes)),
        ("GPU memory", optional(units.size, run.gpu_memory_bytes)),
    )


def _logged_median(median_us: float) -> str:
    return f"{units.duration(median_us)} median, as printed"


def exact_time(us: float) -> str:
    return f"{units.duration(us)} ({us:,.0f} µs)" if us >= 1000 else units.duration(us)


def _kernel_sum(run: Run) -> str:
    text = f"{exact_time(run.kernel_sum_us or 0)} in {units.plural(len(run.kernels), 'kernel')}"
    if not any(kernel.layers for kernel in run.kernels):
        return text + (", for only a part of the model" if run.partial else "")
    parts = group_kernels(
        run.kernels,
        lambda k: "on layers" if k.layers else "inserted" if k.inserted else "unmatched",
    )
    return f"{text}: " + ", ".join(f"{units.duration(p.time_us)} {p.name}" for p in parts)


def _gap(run: Run) -> str | None:
    kernel_sum, total = run.kernel_sum_us, run.total_us if run.samples_us else run.reported_total_us
    if kernel_sum is None or not total:
        return None
    whole = "the latency" if run.samples_us else "the printed total"
    gap = kernel_sum - total
    if abs(gap) < total * 0.0005:
        return f"none: the kernels add up to {whole}"
    side = "above" if gap > 0 else "below"
    return f"the kernel sum is {units.duration(abs(gap))} ({abs(gap) / total:.1%}) {side} {whole}"

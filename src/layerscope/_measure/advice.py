"""Adds the roofline and the findings to a report, for summary, profile and explain."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from layerscope._analysis.chips import Chip, as_precision, lookup_chip, parse_precision
from layerscope._analysis.findings import RunContext, collect_findings
from layerscope._analysis.findings.commands import Commands
from layerscope._analysis.findings.context import RewriteMatch
from layerscope._analysis.kernels import (
    add_logged_costs,
    kernels_from_graph,
    mark_activations,
    sum_kernel_macs,
    weights_precision,
)
from layerscope._analysis.roofline import (
    Work,
    apply_roofline,
    build_roofline,
    count_work,
    raise_peaks_to_run,
)
from layerscope._analysis.verdict import judge_run
from layerscope._base import units as units
from layerscope._base.errors import LayerscopeError
from layerscope._logs import find_tool_traits
from layerscope._records import Finding, Graph, ReportData, Roofline, Run, Traits
from layerscope._request import Loaded, Source, Target
from layerscope._runtimes import RUNTIMES

AnyReport = TypeVar("AnyReport", bound=ReportData)


def find_traits(runtime: str) -> Traits:
    """The traits of a runtime, or of a tool that is known only from its logs."""
    return RUNTIMES[runtime].traits if runtime in RUNTIMES else find_tool_traits(runtime)


def add_findings(
    report: AnyReport,
    *,
    graph: Graph | None = None,
    loaded: Loaded | None = None,
    chip: Chip | None = None,
    precision: str | None = None,
    macs: int | None = None,
    target: Target | None = None,
    rewrites: Sequence[RewriteMatch] = (),
) -> AnyReport:
    """Add rooflines, findings and verdicts to a report. `graph` is that of its first model.

    `macs` stands in for a graph. `target` is where the runs were made, for measuring its peaks.
    """
    precision, commands = parse_precision(precision), _commands(loaded, target)
    logged = report.command == "explain"
    runs: list[Run] = []
    found: list[Finding] = []
    for index, run in enumerate(report.runs):
        own = graph if graph and graph.name == run.model else None
        if run.error:
            runs.append(run)
            continue
        traits = find_traits(run.runtime)
        run = add_logged_costs(run, traits)
        run = replace(run, kernels=mark_activations(run.kernels, own))
        work = count_work(own) if own else Work(sum_kernel_macs(run))
        work = work._replace(macs=macs or work.macs)
        peaks = chip or (lookup_chip(name) if (name := run.environment.get("chip")) else None)
        if logged and peaks and (doubt := _unit_mismatch(run, peaks, traits)):
            bounded = _add_listed_roofline(
                replace(run, kernels=()), peaks, precision, work
            ).roofline
            roofline = bounded and replace(bounded, distance=None, doubt=doubt)
            run = replace(_add_listed_roofline(run, None, precision, work), roofline=roofline)
            peaks = None
        elif logged or traits.rockchip_npu or (peaks and _runs_on(run, peaks)):
            run = _add_listed_roofline(run, peaks, precision, work)
        elif target and target.provider_name not in ("", "cpu", "xnnpack"):
            peaks = None  # the probes would measure the CPU, and not what ran the model
        else:
            run, peaks = _add_measured_roofline(run, target, work), None
        matched = own if any(kernel.operators for kernel in run.kernels) else None
        findings = collect_findings(
            RunContext(run, traits, index, matched, peaks, commands, rewrites)
        )
        runs.append(replace(run, verdict=judge_run(run, findings)))
        found += findings
    report = replace(report, runs=tuple(runs), findings=tuple(found))
    unused = chip and not any(run.roofline and run.roofline.chip == chip.name for run in runs)
    if chip and graph and unused and not logged:
        report = _add_untimed_findings(report, graph, chip, precision, commands)
    return report


def _runs_on(run: Run, chip: Chip) -> bool:
    """Whether a measured run used the chip's kind of unit. A CPU run says nothing of an NPU."""
    device = run.device or "cpu"
    return chip.unit == ("GPU" if device.startswith("cuda") else "CPU")


def _unit_mismatch(run: Run, chip: Chip, traits: Traits) -> str | None:
    """Explain it if a log ran on another unit of the board than the one whose rates are known."""
    units = {(run.device or "").upper(), *(kernel.unit or "" for kernel in run.kernels)} - {""}
    if chip.unit == "NPU" and traits.cpu_by_default:
        units = units or {"CPU"}
    used = max(units & {"GPU", "NPU"} or units - {"CPU"} or units, default=None)
    if used == chip.unit or used not in ("CPU", "GPU", "NPU"):
        return None
    return (
        f"the log ran on the {used}, but these rates are for the {chip.unit} of {chip.name}. Give "
        f'--chip a TOML file with the rates of that {used} and unit = "{used}"'
    )


def _add_listed_roofline(run: Run, chip: Chip | None, precision: str | None, work: Work) -> Run:
    stated = as_precision(run.precision)
    if precision and stated and precision != stated:
        warning = f"The run says {stated}, but --precision says {precision}, which is used."
        run = replace(run, warnings=(*run.warnings, warning))
    run = replace(run, precision=precision or run.precision)
    if chip is None:
        return run
    precision, notes = _rate_precision(chip, precision or stated)
    roofline = _listed_roofline(chip, precision, work, notes)
    if run.precision is None:
        bounded = apply_roofline(replace(run, kernels=()), roofline).roofline or roofline
        doubt = bounded.doubt or "the log doesn't say which precision the model ran in"
        return replace(run, roofline=replace(bounded, doubt=doubt))
    return apply_roofline(replace(run, precision=precision if notes else run.precision), roofline)


def _rate_precision(chip: Chip, precision: str | None) -> tuple[str | None, list[str]]:
    """The precision whose rate applies, and a note where it is not the one given."""
    rates = chip.flops_per_s
    if precision is None and rates:
        fastest = max(rates, key=rates.__getitem__)
        return fastest, [f"This is for {fastest}, the fastest that it has."]
    if precision == "float32" and precision not in rates and chip.unit == "NPU":
        return "float16", ["An NPU runs a float32 model in float16."]
    return precision, []


def _listed_roofline(chip: Chip, precision: str | None, work: Work, notes: list[str]) -> Roofline:
    if chip.cores > 1:
        notes = [
            *notes,
            f"The peak is that of all {chip.cores} cores; by default a model gets one.",
        ]
    return replace(build_roofline(chip, precision, work), notes=tuple(notes))


def _add_measured_roofline(run: Run, target: Target | None, work: Work) -> Run:
    from layerscope._measure.peaks import measure_peaks

    if work.macs is None:
        return run
    precision = as_precision(run.precision) or run.precision or "float32"
    try:
        chip = measure_peaks(run, target or Target(run.runtime, run.device or "cpu"), precision)
    except LayerscopeError as error:
        note = f"The device's peak rates could not be measured, so name them with --chip: {error}"
        return replace(run, notes=(*run.notes, note))
    chip, notes = raise_peaks_to_run(chip, precision, work, run)
    return apply_roofline(run, replace(build_roofline(chip, precision, work), notes=tuple(notes)))


def _add_untimed_findings(
    report: AnyReport, graph: Graph, chip: Chip, precision: str | None, commands: Commands | None
) -> AnyReport:
    """Add the bound and the findings of a model that has not run on the chip."""
    chosen, notes = _rate_precision(chip, precision or weights_precision(graph))
    if precision is None and chip.flops_per_s and chosen not in chip.flops_per_s:
        unknown = f"No {chosen} rate is known for {chip.name}."
        chosen, notes = _rate_precision(chip, None)
        notes = [f"{unknown} {notes[0]}"]
    roofline = _listed_roofline(chip, chosen, count_work(graph), notes)
    kernels = mark_activations(kernels_from_graph(graph), graph)
    run = Run(graph.name, "", precision=chosen, kernels=kernels, roofline=roofline)
    found = collect_findings(
        RunContext(run, find_traits(chip.runtime), None, graph, chip, commands)
    )
    return replace(report, roofline=roofline, findings=(*report.findings, *found))


def _commands(loaded: Loaded | None, target: Target | None) -> Commands | None:
    """The commands for the user's model and target, or None if they can't take that model."""
    if loaded and not any({"onnx", loaded.format} <= {*r.formats} for r in RUNTIMES.values()):
        return None
    if not (loaded and isinstance(loaded.source.model, str | os.PathLike)):
        return Commands()
    model = os.fspath(loaded.source.model)
    stem = re.sub(r"\.\w+$", "", re.split(r"[:/\\]", model.rstrip("/\\"))[-1]) or "model"
    return Commands((model, *_model_flags(loaded.source)), stem, tuple(_target_flags(target)))


def _target_flags(target: Target | None) -> Iterator[str]:
    """The flags with which `optimize` times its candidates where the model was profiled."""
    if target is None or "onnx" not in (runtime := RUNTIMES[target.runtime]).formats:
        return
    flags = {
        "--runtime": None if "onnx" in runtime.native_formats else target.runtime,
        "--device": None if target.device == "cpu" else target.device,
        "--threads": target.threads,
        "--cores": target.cores,
        "--runner": target.runner,
        "--python": target.python,
        "--chip": target.chip if runtime.toolkit else None,
    }
    for flag, value in flags.items():
        yield from (flag, str(value)) if value else ()


def _model_flags(source: Source) -> Iterator[str]:
    for spec in source.inputs:
        shape = units.shape(spec.shape) + (f":{spec.dtype}" if spec.dtype else "")
        if spec.items:
            shape = f"[{','.join(units.shape(item.shape) for item in spec.items)}]"
        yield from ("-i", f"{spec.name}={shape}" if spec.name else shape)
    for key, value in (source.arg or {}).items():
        yield from ("--arg", f"{key}={value!r}")
    for flag, value in (("--checkpoint", source.checkpoint), ("--class", source.class_)):
        yield from (flag, str(value)) if value else ()
    yield from ("--pretrained",) * source.pretrained + ("--trust",) * source.trust

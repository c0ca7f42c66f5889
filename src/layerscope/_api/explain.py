import os
import re
from contextlib import suppress
from dataclasses import replace
from typing import Unpack

from layerscope._analysis.chips import parse_precision
from layerscope._analysis.kernels import add_logged_costs, sum_kernel_macs
from layerscope._analysis.prediction.catalog import parse_chip
from layerscope._analysis.roofline import rate_text, whole_us
from layerscope._api.report import Report
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike
from layerscope._logs import read_log
from layerscope._measure.advice import add_findings, find_traits
from layerscope._measure.expectations import add_expectations
from layerscope._records import Graph, Run, View
from layerscope._render.rows import check_view
from layerscope._request import ModelOptions, Source

_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9, "t": 10**12}


def explain(
    log: PathLike,
    *,
    model: object = None,
    input: object = None,
    chip: PathLike | None = None,
    precision: str | None = None,
    macs: int | float | str | None = None,
    time_unit: str | None = None,
    top: int | None = None,
    **options: Unpack[ModelOptions],
) -> Report:
    """Read a vendor tool's timing log, rank its kernels and say what to change.

    `log` is a path, or "-" for standard input. `model` and `input` are as for `summary`; they
    match the rows to layers. `chip`, `precision` and `macs` (64e9 or "64G") supply what the log
    lacks for the fastest possible time; `macs` are those of one sample. `time_unit` is for a plain
    table that states none. `top` is how many of the slowest kernels are printed.
    """
    view = check_view(View(top=top), timed=True)
    (peaks, profile), total_macs = parse_chip(chip, precision), _parse_macs(macs)
    if not isinstance(log, str | os.PathLike):
        raise LayerscopeError('Give the log as a path, or as "-" for standard input.')
    source = Source.of(model, input, options)
    if model is None and (source.inputs or any(options.values())):
        raise LayerscopeError("The inputs and the model's options are for --model. Add that flag.")
    report = Report("explain", runs=read_log(log, time_unit), view=view)
    batches = {run.batch or 1 for run in report.runs}
    if total_macs:
        report, total_macs = _apply_batch(report, total_macs, batches)
    graph = loaded = None
    if model is not None:
        from layerscope import _readers
        from layerscope._analysis.model import analyse

        loaded = _readers.load(source, run=False)
        graph = _readers.read(loaded)
        if (
            batches == {report.runs[0].batch}
            and not source.inputs
            and not _has_batch(graph, max(batches))
        ):
            with suppress(LayerscopeError):  # a fixed batch is warned of below
                batched = _readers.load(replace(source, batch=max(batches)), run=False)
                loaded, graph = batched, _readers.read(batched)
        report = _match_model(replace(report, models=(analyse(graph),)), graph, precision)
    report = add_findings(
        report, graph=graph, loaded=loaded, chip=peaks, precision=precision, macs=total_macs
    )
    if profile and (graph or not peaks):
        return add_expectations(report, graph, profile)
    return replace(report, notes=(*report.notes, *_ask_for_flags(report, total_macs)))


def _parse_macs(macs: int | float | str | None) -> int | None:
    if macs is None:
        return None
    text = re.sub(r"[_\s]|,(?=\d{3}\b)|macs?$", "", str(macs).lower())
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)(e\+?\d{1,2})?([kmgbt]?)", text)
    value = float(found[1] + (found[2] or "")) * _PREFIXES[found[3]] if found else 0
    if not 1000 <= value < 1e21:
        raise LayerscopeError(
            f"Can't use --macs {macs}. Give the multiply-accumulates of one sample, such as "
            "64G, 569M or 1814073344."
        )
    return round(value)


def _apply_batch(report: Report, macs: int, batches: set[int]) -> tuple[Report, int]:
    """Return the MACs of one run of the log, which --macs gives for one sample."""
    if (count := max(len({run.model for run in report.runs}), len(batches))) > 1:
        what = "batch sizes" if len(batches) == count else "models"
        raise LayerscopeError(
            f"The log times {count} {what}, and --macs is for one. Leave it out, or give only "
            "the lines of one."
        )
    (batch,) = batches
    note = f"The log ran a batch of {batch}, so --macs is taken for one sample and multiplied."
    return replace(report, notes=(note,) * (batch > 1)), macs * batch


def _has_batch(graph: Graph, batch: int) -> bool:
    """Some tools say 1 for any model, so only the shape of an image contradicts that."""
    shapes = [tensor.shape for tensor in graph.inputs if tensor.shape]
    firsts = {shape[0] for shape in shapes if batch > 1 or len(shape) == 4}
    return batch in firsts or not firsts


def _match_model(report: Report, graph: Graph, precision: str | None) -> Report:
    """Match each run to the model. In a log of several models, their names must agree."""
    from layerscope._analysis.matching.log_rows import match_log_rows

    several = len({run.model for run in report.runs}) > 1

    def match_run(run: Run) -> Run:
        log_name = f"{run.model} (log)" if run.model == graph.name else run.model
        if run.batch and not _has_batch(graph, run.batch):
            warning = (
                f"The log ran a batch of {run.batch} and {graph.name} has another, so its MACs are "
                "not used. Give the input that was timed with -i, or give --macs."
            )
            return replace(run, model=log_name, warnings=(*run.warnings, warning))
        if run.kernels:
            stated = replace(
                run, model=log_name, precision=parse_precision(precision) or run.precision
            )
            traits = find_traits(run.runtime)
            matched = match_log_rows(add_logged_costs(stated, traits), graph, traits)
            return replace(matched, precision=run.precision)
        if several and _stem(run.model) != _stem(graph.name):
            return run
        note = f"The log has no rows to match, so it is assumed to be of {graph.name}."
        return replace(run, model=graph.name, notes=(*run.notes, note))

    report = replace(report, runs=tuple(map(match_run, report.runs)))
    if several and not any(map(report.model_of, report.runs)):
        warning = f"None of the log's models is called {graph.name}, so it is matched to none."
        return replace(report, warnings=(warning,))
    return report


def _stem(name: str) -> str:
    return re.sub(r"\.[a-z]\w*$|[-_]", "", re.split(r"[:/\\]", name.lower())[-1])


def _ask_for_flags(report: Report, macs: int | None) -> list[str]:
    """Ask for the flags that are needed to tell whether the time is normal."""
    runs = [run for run in report.runs if whole_us(run)]
    if len({run.model for run in runs}) != 1:
        return []
    run = runs[0]
    model, whole = report.model_of(run), whole_us(run)
    macs = macs or (model and model.totals.macs) or sum_kernel_macs(run)
    wanted = {
        "--chip NAME": run.roofline is None,
        "--precision (int8, fp16)": run.precision is None,
        "--macs N (or --model)": not macs,
    }
    if not (flags := [flag for flag, lacking in wanted.items() if lacking]):
        return []
    other_chip = run.roofline and run.roofline.chip not in ("rk1808", "rk3399pro")
    why = "" if run.precision or other_chip else find_traits(run.runtime).precision_hint
    rate = rate_text(2e6 * macs / whole, run.precision) if macs and whole else None
    ask = f"The model runs at {rate}. To compare that" if rate else "To compare this time"
    listed = " and ".join(filter(None, (", ".join(flags[:-1]), flags[-1])))
    return [f"{ask} with the fastest possible, add {listed}. {why}".strip()]

"""Chooses and orders the sections of a report."""

from collections.abc import Iterator

from layerscope._records import Model, ReportData, Run, run_title
from layerscope._render.blocks import Block, Message
from layerscope._render.sections.accuracy import accuracy_facts
from layerscope._render.sections.advice import advice_blocks
from layerscope._render.sections.answer import answer_messages
from layerscope._render.sections.changes import change_blocks
from layerscope._render.sections.choice import choice_messages
from layerscope._render.sections.generation import fit_facts, phase_blocks, phase_runs
from layerscope._render.sections.kernels import time_facts, time_tables
from layerscope._render.sections.layer_errors import layer_error_table
from layerscope._render.sections.layers import layer_table
from layerscope._render.sections.messages import check_facts, messages
from layerscope._render.sections.models import model_facts, models_table
from layerscope._render.sections.precision import describe_output
from layerscope._render.sections.prediction import prediction_facts
from layerscope._render.sections.runs import runs_blocks


def document(report: ReportData) -> Iterator[Block]:
    yield from answer_messages(report)
    yield from phase_blocks(report)
    for model in detailed_models(report):
        yield layer_table(model, matched_run(report, model), report.view)
        yield from () if phase_runs(report) else model_facts(model)
    yield from fit_facts(report)
    yield from kernel_blocks(report)
    yield from overview_blocks(report)
    yield from prediction_facts(report)
    if report.candidates:  # the findings explain why these candidates were tried
        yield from (*advice_blocks(report), *change_blocks(report))
    else:
        yield from (*change_blocks(report), *layer_error_table(report), *advice_blocks(report))
    yield check_facts(report)
    yield from messages(report)
    yield from choice_messages(report)
    if report.output:
        yield Message(describe_output(report))


def kernel_blocks(report: ReportData) -> Iterator[Block]:
    detailed = [run for run in report.runs if run.kernels or run.op_totals]
    for number, run in enumerate(detailed, 1):
        if len(detailed) > 1:
            yield Message(f"Run {number}: {run_title(run)}", "heading")
        yield from time_tables(run, report.view)
        yield time_facts(run)


def overview_blocks(report: ReportData) -> Iterator[Block]:
    """Yield the table that has one row for each model or run."""
    if report.command == "characterize":  # its networks are only the means to the profile
        return
    if report.models and not (report.runs or report.comparison or detailed_model(report)):
        yield models_table(report.models)
    whole = [run for run in report.runs if not (run.kernels or run.op_totals)]
    if not report.candidates and any(run.total_us or run.generation or run.error for run in whole):
        yield from runs_blocks(report, whole)
    if not report.candidates:
        yield accuracy_facts([run for run in report.runs if not run.total_us or run not in whole])


def detailed_model(report: ReportData) -> Model | None:
    """Return the model whose layers the report describes, if there is one."""
    if report.command in ("summary", "profile", "explain", "demo") and report.models:
        return report.models[0]
    return None


def detailed_models(report: ReportData) -> tuple[Model, ...]:
    """Return that model, with the other phases or the encoder of one that generates."""
    if report.command == "summary" or phase_runs(report):
        return report.models
    return report.models[:1] if detailed_model(report) else ()


def matched_run(report: ReportData, model: Model) -> Run | None:
    """Return the first run whose kernels are matched to the model's layers."""
    runs = (run for run in report.runs if run.model == model.name)
    return next((run for run in runs if any(kernel.layers for kernel in run.kernels)), None)

"""Builds the report: what became of each candidate, and what to know about the result."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from layerscope import _readers
from layerscope._analysis.changes import Side, build_comparison
from layerscope._analysis.model import analyse
from layerscope._analysis.outputs.comparison import TOLERANCES
from layerscope._analysis.ratio import ratio_warnings
from layerscope._base import units
from layerscope._base.errors import LayerscopeError, install_command
from layerscope._onnx.file import onnx_files, read_structure
from layerscope._optimizer import probes
from layerscope._optimizer.candidates import CandidateFile, CandidateStore
from layerscope._optimizer.engines import Engine
from layerscope._optimizer.options import FREEZE, OptimizeOptions
from layerscope._optimizer.steps import Float16, Quantize, Replace, Step
from layerscope._optimizer.timing import TimingRound
from layerscope._records import Candidate, Check, Model, ReportData, Run, Status
from layerscope._request import Loaded


def build_report(
    store: CandidateStore,
    winner: CandidateFile,
    rounds: Sequence[TimingRound],
    options: OptimizeOptions,
    names: tuple[str, str],
) -> ReportData:
    """`names` are those of the original and the result."""
    rows, runs = _make_rows(store, winner, rounds)
    chosen, sides = rows[store.candidates.index(winner)], []
    for row, name in ((chosen, names[1]), (rows[0], names[0])):
        if row.run is not None:
            runs[row.run] = replace(runs[row.run], model=name)
    for candidate, row, name in ((store.original, rows[0], names[0]), (winner, chosen, names[1])):
        model = _count(replace(store.load(candidate), name=name))
        sides.append(Side(model, None if row.run is None else runs[row.run]))
    warnings = [warning for side in sides if side.run for warning in side.run.warnings]
    warnings += [*ratio_warnings(chosen.ratio), *_warnings(rows, winner, options)]
    return ReportData(
        "optimize",
        models=tuple(side.model for side in sides),
        runs=tuple(replace(run, warnings=()) for run in runs),  # said once, not for each
        checks=_result_checks(store, winner, names[1]),
        candidates=tuple(rows),
        comparison=build_comparison(sides[0], sides[1], chosen.ratio),
        notes=tuple(_notes(store, winner, options)),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _count(loaded: Loaded) -> Model:
    with suppress(LayerscopeError):  # a result that passed is kept even if it can't be counted
        return analyse(_readers.read(loaded))
    return Model(loaded.name, "onnx")


def _make_rows(
    store: CandidateStore, winner: CandidateFile, rounds: Sequence[TimingRound]
) -> tuple[list[Candidate], list[Run]]:
    """Return a row for each candidate, and the successful runs that the rows point at."""
    rows: list[Candidate] = []
    runs: dict[Path, Run] = {}
    for candidate in store.candidates:
        row = _make_row(candidate, chosen=candidate is winner)
        timing = next((timing for timing in rounds if timing.run(candidate)), None)
        run = timing.run(candidate) if timing else None
        if run and run.error:
            row = _leave_out(row, "failed", run.error)
        elif timing and run:
            runs.setdefault(candidate.path, replace(run, model=candidate.name))
            same = candidate.path == store.original.path
            ratio = None if same else timing.ratio(store.original, candidate)
            verdict = ratio.verdict if ratio else "no verdict" if candidate.steps else "original"
            row = replace(row, run=list(runs).index(candidate.path), ratio=ratio, verdict=verdict)
        twin = next(other for other in store.candidates if other.path == candidate.path)
        if row.passed and candidate not in (twin, winner):
            row = replace(row, verdict=f"same as {twin.name}")
        rows.append(row)
    return rows, list(runs.values())


def _make_row(candidate: CandidateFile, chosen: bool) -> Candidate:
    row = Candidate(
        candidate.name,
        "not timed",
        chosen=chosen,
        passed=True,
        status="passed",
        steps=tuple(step.name for step in candidate.steps if not isinstance(step, Engine)),
        nodes=candidate.nodes,
        file_bytes=candidate.file_bytes,
        max_abs_error=candidate.outcome.max_abs_error,
        relative_error=candidate.outcome.relative_error,
        effect=candidate.effect,
    )
    return row if candidate.passed else _leave_out(row, candidate.status, candidate.reason)


def _leave_out(row: Candidate, status: Status, reason: str | None) -> Candidate:
    return replace(row, passed=False, status=status, reason=reason, verdict=f"{status}: {reason}")


def _result_checks(store: CandidateStore, winner: CandidateFile, subject: str) -> tuple[Check, ...]:
    _, max_abs, relative = winner.outcome
    reference = store.reference
    errors = relative is not None and f"relative error {relative:.1e}, at most {max_abs:.1e} apart"
    if winner.path == store.original.path:
        outputs = "the graph is the original's, unchanged"
    elif winner.lossy and errors:
        data = "your data" if reference.has_user_data else "random input"
        outputs = f"the outputs differ ({errors}, on {data})"
    elif winner.lossy:
        outputs = "the outputs have other shapes, such as more detections, so the error is unknown"
    else:
        resized = sum(case.resized for case in reference.cases)
        sizes = f", {resized} of them of other sizes" if resized else ""
        inputs = f"on {len(reference.cases)} inputs{sizes}"
        outputs = f"outputs agree {inputs} ({errors})" if max_abs else f"outputs are equal {inputs}"
        if reference.ignores_input:
            outputs += ", but they hardly depend on the input, so this says little"
    kept = "inputs, outputs, dimensions, metadata and random operators are kept"
    return (
        Check("outputs", subject, True, outputs, max_abs, relative),
        Check("structure", subject, True, kept + ", and so are epsilons" * (not winner.lossy)),
    )


def _notes(store: CandidateStore, winner: CandidateFile, options: OptimizeOptions) -> Iterator[str]:
    yield from store.notes
    model = read_structure(store.original.path)
    if options.fix_shapes:
        yield f"The inputs are now fixed at {probes.describe_shapes(store.feeds)}."
    elif probes.free_axes(model.graph):
        yield "Dynamic dimensions stay dynamic. --fix-shapes fixes them, which may fold more."
        if not any(case.resized for case in store.reference.cases):
            yield "The original ran at none of the other sizes tried, so one size was checked."
    defaults = {port.name for port in model.graph.input} & {t.name for t in model.graph.initializer}
    if defaults and model.ir_version >= 4:
        yield (
            f"{len(defaults)} of the weights are also inputs, which callers may override, so they "
            f"were not folded. If they are plain weights, add --apply {FREEZE}."
        )
    if options.missing_engines:
        missing = ", ".join(engine.name for engine in options.missing_engines)
        yield f"Not installed, so not tried: {missing}. To add: {install_command('optimize')}"
    for file in onnx_files(winner.path)[1:]:
        yield f"The weights are in {file.name}, which must stay beside the model under that name."
    if winner.has(Float16):
        yield (
            "The error was measured on the CPU, which keeps many results in float32. Where all are "
            "float16 it can be larger, and values beyond 65,504 overflow."
        )
    if winner.has(Quantize) and not options.calibration:
        yield "The int8 is dynamic. With --calibration it is static, which suits convolutions."


def _warnings(
    rows: Sequence[Candidate], winner: CandidateFile, options: OptimizeOptions
) -> Iterator[str]:
    for step in (*options.required, *[Quantize()] * options.int8):
        if step not in winner.steps:
            yield f"The result is without {step.name}: {_explain_absence(step, rows)}"
    error = winner.outcome.relative_error
    if replaced := [step.name for step in winner.steps if isinstance(step, Replace)]:
        yield (
            f"With {' and '.join(replaced)} the result computes something else and needs "
            "retraining. It shows the speed-up after retraining: do not deploy it."
        )
    elif winner.lossy:
        precision = "int8" if winner.has(Quantize) else "float16"
        if error is None or error > TOLERANCES[precision]:
            size = "an unknown amount" if error is None else units.percent(error)
            yield f"In {precision} the outputs differ by {size}. Check accuracy before you deploy."


def _explain_absence(step: Step, rows: Sequence[Candidate]) -> str:
    tried = [row for row in rows if step.name in row.steps]
    if not tried:
        return "the model has nothing for it to change."
    if not any(row.passed for row in tried):
        return f"it was tried and {tried[0].status}, as {(tried[0].reason or '').rstrip('.')}."
    if isinstance(step, Quantize):
        return "it is slower here. For a target where it is not, use --apply int8."
    return "it did not pass the checks together with the other changes."

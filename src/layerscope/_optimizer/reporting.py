"""Builds the report: a row for each candidate, and the checks that the result passed."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace

from layerscope import _readers
from layerscope._analysis.changes import Side, build_comparison
from layerscope._analysis.model import analyse
from layerscope._analysis.outputs.comparison import unchecked_accuracy
from layerscope._analysis.ratio import ratio_warnings
from layerscope._base import units
from layerscope._base.errors import LayerscopeError
from layerscope._optimizer import messages
from layerscope._optimizer.accuracy import AccuracyMeter
from layerscope._optimizer.accuracy_limit import check_held_out
from layerscope._optimizer.candidates import CandidateFile, CandidateStore
from layerscope._optimizer.engines import Engine
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.search import Result
from layerscope._optimizer.steps import Replace
from layerscope._optimizer.timing import Timer
from layerscope._records import (
    DTYPE_BITS,
    Candidate,
    Check,
    Model,
    ReportData,
    Run,
    Status,
    main_precision,
)
from layerscope._request import Loaded


def build_report(
    store: CandidateStore,
    result: Result,
    timer: Timer,
    meter: AccuracyMeter | None,
    options: OptimizeOptions,
    names: tuple[str, str],
) -> ReportData:
    """`names` are those of the original and the result."""
    original, winner = store.original, result.winner
    checks = [*_check_result(store, winner, meter, names[1])]
    for candidate in (c for c in store.candidates if c is not winner):  # the rest of the trade-off
        if meter and meter.was_searched(candidate) and store.deadline.allows_step():
            check_held_out(candidate, meter)
    rows, runs = _make_rows(store, winner, timer, meter)
    first, chosen = rows[0], rows[store.candidates.index(winner)]
    checks += messages.check_applied_steps(rows, winner, options, names[1])
    for row, name in ((chosen, names[1]), (first, names[0])):
        if row.run is not None:
            runs[row.run] = replace(runs[row.run], model=name)
    before, after = (None if row.run is None else runs[row.run] for row in (first, chosen))
    if after and after is before and winner.path != original.path:  # it was not run by itself
        after = replace(after, file_bytes=winner.file_bytes, load_us=None, peak_memory_bytes=None)
    models = [_count(store.load(c), n) for c, n in zip((original, winner), names, strict=True)]
    warnings = [warning for run in (before, after) if run for warning in run.warnings]
    warnings += [*ratio_warnings(chosen.ratio), *messages.warnings(rows, winner, options)]
    warnings += meter.warnings(winner) if meter else ()
    notes = (*messages.notes(store, winner, options), *(meter.notes() if meter else ()))
    return ReportData(
        "optimize",
        models=tuple(models),
        runs=tuple(replace(run, warnings=()) for run in runs),  # said once, not for each
        checks=tuple(checks),
        candidates=tuple(rows),
        comparison=build_comparison(Side(models[0], before), Side(models[1], after), chosen.ratio),
        output_precision=winner.precision or _find_precision(models[1]),
        layer_precisions=result.layers,
        notes=tuple(dict.fromkeys((*notes, *result.notes))),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _find_precision(model: Model) -> str:
    sizes = model.weight_bytes_by_dtype.items()
    counts = ((dtype, 8 * size // DTYPE_BITS.get(dtype, 8)) for dtype, size in sizes)
    return main_precision(counts)


def _count(loaded: Loaded, name: str) -> Model:
    with suppress(LayerscopeError):  # a result that passed is kept even if it can't be counted
        return analyse(_readers.read(replace(loaded, name=name)))
    return Model(name, "onnx")


def _make_rows(
    store: CandidateStore, winner: CandidateFile, timer: Timer, meter: AccuracyMeter | None
) -> tuple[list[Candidate], list[Run]]:
    """Return a row for each candidate, and the successful runs that the rows point at."""
    rows: list[Candidate] = []
    runs: dict[Hashable, Run] = {}
    for candidate in store.candidates:
        row, key = _make_row(candidate), candidate.timing_key
        twin = next(other for other in store.candidates if other.timing_key == key)
        run = timer.run(candidate, beside=winner if twin is store.original else None)
        if run and run.error:
            row = _leave_out(row, "failed", run.error)
        elif run:
            scored = winner if key == winner.timing_key else twin
            accuracy = meter.accuracy(scored) if meter else None
            runs.setdefault(key, replace(run, model=candidate.name, accuracy=accuracy))
            ratio = timer.ratio(store.original, candidate)
            row = replace(row, run=list(runs).index(key), ratio=ratio)
            if row.passed:
                row = replace(row, verdict=ratio.verdict if ratio else "no verdict")
        if candidate is store.original and row.passed:
            row = replace(row, verdict="original")
        elif row.passed and twin is not candidate and not (candidate is winner and row.ratio):
            same = "same as" if twin.path == candidate.path else "same kernels as"
            row = replace(row, verdict=f"{same} {twin.name}")
        if candidate is winner:
            row = replace(row, chosen=True, reason=messages.explain_choice(store, winner, row))
        rows.append(row)
    return rows, list(runs.values())


def _make_row(candidate: CandidateFile) -> Candidate:
    row = Candidate(
        candidate.name,
        "not timed",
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


def _check_result(
    store: CandidateStore, winner: CandidateFile, meter: AccuracyMeter | None, subject: str
) -> Iterator[Check]:
    """A lossy result is judged by its accuracy. Without data, it fails only if it is broken."""
    _, max_abs, relative = winner.outcome
    if not winner.lossy:
        message = messages.describe_outputs(store, winner)
        yield Check("outputs", subject, True, message, max_abs, relative)
    elif not meter:
        check = unchecked_accuracy(subject, max_abs, relative)
        if relative is None:
            check = replace(check, message="the outputs have other shapes. Give --data")
        elif winner.exceeds_error_limit:
            message = (
                f"the outputs differ by {units.percent(relative)}, which is too much for "
                f"{winner.precision}. Give --data to let the accuracy decide"
            )
            check = replace(check, passed=False, conclusive=True, message=message)
        yield check
    if meter:
        check = replace(
            meter.check(winner, subject), max_abs_error=max_abs, relative_error=relative
        )
        yield replace(check, passed=True, conclusive=False) if winner.has(Replace) else check
    kept = "inputs, outputs, dimensions, metadata and random operators are kept"
    yield Check("structure", subject, True, kept + ", and so are epsilons" * (not winner.lossy))

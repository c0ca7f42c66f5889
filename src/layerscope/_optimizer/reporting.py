"""Says what became of each candidate, and what the user should know about the result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from layerscope._analysis.outputs.comparison import TOLERANCES, difference
from layerscope._base import units as units
from layerscope._base.errors import install_command
from layerscope._onnx.file import onnx_files, read_structure
from layerscope._optimizer import probes
from layerscope._optimizer.candidates import CandidateStore, Entry
from layerscope._optimizer.checks import ReferenceCase
from layerscope._optimizer.options import FREEZE, OptimizeOptions
from layerscope._optimizer.search import TimingRound, exceeds_error_limit
from layerscope._optimizer.steps import is_lossy
from layerscope._records import Candidate, Check, Effect, Run

_PRECISIONS = {"int8": "int8", "fp16": "float16"}
_INERT = 1e-3


def rows(
    entries: Sequence[Entry], winner: Entry, heats: Sequence[TimingRound], wishes: OptimizeOptions
) -> tuple[list[Candidate], list[Run]]:
    """The candidates, and the runs that they point at. A run that failed is only a verdict."""
    candidates: list[Candidate] = []
    runs: list[Run] = []
    places: dict[Path, int] = {}
    original = entries[0]
    for entry in entries:
        row = _row(entry, wishes)
        heat = next((heat for heat in heats if heat.run(entry)), None)
        run = heat.run(entry) if heat else None
        if run and run.error:
            row = replace(row, passed=False, verdict=f"failed: {run.error}")
        elif heat and run:
            if entry.path not in places:
                places[entry.path] = len(runs)
                runs.append(replace(run, model=entry.name))
            ratio = None if entry.path == original.path else heat.ratio(original, entry)
            verdict = "original" if entry is original else ratio.verdict if ratio else "no verdict"
            row = replace(row, run=places[entry.path], ratio=ratio, verdict=verdict)
        twin = next(other for other in entries if other.path == entry.path)
        if row.passed and twin is not entry and entry is not winner:
            row = replace(row, verdict=f"same as {twin.name}")
        candidates.append(replace(row, chosen=entry is winner))
    return candidates, runs


def _row(entry: Entry, wishes: OptimizeOptions) -> Candidate:
    fault = entry.outcome.fault
    if exceeds_error_limit(entry, wishes):
        fault = f"its outputs drift by {units.percent(entry.outcome.relative_error)}"
        fault += f"; --apply {entry.steps[-1]} writes it all the same"
    trouble = f"failed: {entry.failure}" if entry.failure else fault and f"refused: {fault}"
    return Candidate(
        entry.name,
        trouble or "not timed",
        passed=not trouble,
        steps=entry.steps,
        nodes=entry.nodes,
        file_bytes=entry.file_bytes,
        max_abs_error=entry.outcome.max_abs_error,
        relative_error=entry.outcome.relative_error,
        effect=_effect(entry),
    )


def _effect(entry: Entry) -> Effect:
    if any("=" in step for step in entry.steps):
        return "retrain"
    return "calibrate" if "int8" in entry.steps else "depends" if entry.lossy else "rounding"


def result_checks(shop: CandidateStore, winner: Entry, subject: str) -> tuple[Check, ...]:
    """The checks that the winner passed in order to win."""
    _, max_abs, relative = winner.outcome
    cases = shop.reference.cases
    errors = (
        ""
        if relative is None
        else f"relative error {relative:.1e}, largest difference {max_abs:.1e}"
    )
    if winner.path == shop.entries[0].path:
        outputs = "the graph is the original's, unchanged"
    elif winner.lossy:
        own = any(case.title.startswith("your") for case in cases)
        measured = f"{errors}, on {'your data' if own else 'random input'}"
        unknown = "by an unknown amount, as they have other shapes, such as more detections"
        outputs = f"outputs drift ({measured})" if errors else f"outputs drift {unknown}"
    else:
        resized = sum(case.resized for case in cases)
        sizes = f", {resized} of them of other sizes" if resized else ""
        inputs = f"on {len(cases)} inputs{sizes}"
        outputs = f"outputs agree {inputs} ({errors})" if max_abs else f"outputs are equal {inputs}"
        if _is_inert(cases):
            outputs += ", but they hardly depend on the input, so this says little"
    kept = "inputs, outputs, dimensions, metadata and random operators are kept"
    return (
        Check("outputs", subject, True, outputs, max_abs, relative),
        Check("structure", subject, True, kept + ", and so are epsilons" * (not winner.lossy)),
    )


def _is_inert(cases: Sequence[ReferenceCase]) -> bool:
    """As in a deep network with untrained weights, where only the last bias gets through."""
    first, *others = (case for case in cases if not case.resized)
    moves = [difference(first.expected, other.expected).relative for other in others]
    return bool(first.feeds and moves) and all(m is not None and m < _INERT for m in moves)


def notes(shop: CandidateStore, winner: Entry, wishes: OptimizeOptions) -> Iterator[str]:
    yield from shop.notes
    model = read_structure(shop.entries[0].path)
    if wishes.fix_shapes:
        yield f"The inputs are now fixed at {probes.in_words(shop.feeds)}."
    elif probes.free_axes(model.graph):
        yield "Dynamic dimensions stay dynamic; --fix-shapes pins them, which may fold more."
        if not any(case.resized for case in shop.reference.cases):
            yield "The original ran at none of the other sizes tried, so one size was checked."
    defaults = {port.name for port in model.graph.input} & {t.name for t in model.graph.initializer}
    if defaults and model.ir_version >= 4:
        yield (
            f"{len(defaults)} of the weights are also inputs, which callers may override, so they "
            f"were not folded. If they are plain weights, add --apply {FREEZE}."
        )
    if wishes.missing_engines:
        missing = ", ".join(wishes.missing_engines)
        yield f"Not installed, so not tried: {missing}. To add: {install_command('optimize')}"
    for file in onnx_files(winner.path)[1:]:
        yield f"The weights are in {file.name}, which must stay beside the model under that name."
    if "fp16" in winner.steps:
        yield (
            "The drift was measured on the CPU, which keeps many results in float32. Where all are "
            "float16 it can be larger, and values beyond 65,504 overflow."
        )
    if "int8" in winner.steps and not wishes.calibration:
        yield "The int8 is dynamic. With --calibration it is static, which suits convolutions."


def warnings(
    candidates: Sequence[Candidate], winner: Entry, wishes: OptimizeOptions
) -> Iterator[str]:
    for step in dict.fromkeys((*wishes.required, *["int8"] * wishes.int8)):
        if step not in winner.steps:
            yield f"The result is without {step}: {_why_not(step, candidates)}"
    if replaced := [step for step in winner.steps if "=" in step]:
        yield (
            f"With {' and '.join(replaced)} the result computes something else and needs "
            "retraining. It shows what retraining would buy: do not deploy it."
        )
        return
    error = winner.outcome.relative_error
    for step in filter(is_lossy, winner.steps):
        if error is None or error > TOLERANCES[_PRECISIONS[step]]:
            drift = "an unknown amount" if error is None else units.percent(error)
            yield f"With {step} the outputs drift by {drift}. Check accuracy before you deploy it."


def _why_not(step: str, candidates: Sequence[Candidate]) -> str:
    tried = [candidate for candidate in candidates if step in candidate.steps]
    if not tried:
        return "the model has nothing for it to change."
    if not any(candidate.passed for candidate in tried):
        return f"it was tried and {tried[0].verdict.replace(':', ', as', 1).rstrip('.')}."
    if step == "int8":
        return "it is slower here. For a target where it is not, use --apply int8."
    return "it did not pass the checks together with the other changes."

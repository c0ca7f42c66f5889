"""Checks a converted model's outputs against its source's."""

import re
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from layerscope import _readers, _runtimes
from layerscope._analysis.outputs.comparison import (
    TOLERANCES,
    difference,
    is_blank,
    is_zero,
    outputs_check,
)
from layerscope._analysis.outputs.ties import drop_ties
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._measure.latency import Measurement
from layerscope._records import Check, Op, Run, run_title
from layerscope._request import Array, Loaded, Target
from layerscope._sessions.job import Job
from layerscope._sessions.local import InProcessSession
from layerscope._sessions.opening import open_session

_UNSEEN = TOLERANCES["float32"] / 10
_SELECTS = re.compile(r"(?i)topk|sort|nms|NonMaxSuppression")
_DRAWS = re.compile(r"(?i)(^|\.)(rand|bernoulli|multinomial|normal_?$|uniform_?$|exponential_)")

_CHECKED_HERE = "The runner gives no outputs, so the same file was checked on this machine."
_UNCHECKED = "The converted model's outputs were not checked: "
_BLANK = (
    f"{_UNCHECKED}on this input the model gives nothing to compare, such as no detections or "
    "only NaN. Use trained weights and a real input (-i FILE.npy)."
)
_CONSTANT = (
    "The check says little: the model's outputs hardly depend on its input, as often with random "
    "weights, so an error in its early layers would not show. Use trained weights."
)
_TIES = (
    "The check is inconclusive: {} of the {} ranked results tie, and runtimes break ties "
    "differently, so only their scores were compared. Trained weights and a real input "
    "(-i FILE.npy) leave fewer ties."
)


def reference_outputs(loaded: Loaded, folder: Path) -> list[Array]:
    """What the model gives on its own runtime, with that runtime's optimisations off."""
    progress.step(f"Running {loaded.name} for reference")
    job = _runtimes.prepare(loaded, Target(""), folder).with_options(optimize=False, untimed=True)
    if not job.live:
        with open_session(job) as session:
            return list(session.infer().values())
    with closing(InProcessSession(job, 0)) as session:  # a child would build other random weights
        session.open()
        return list(session.infer().values())


def check_conversion(
    job: Job, measured: Measurement, folder: Path
) -> tuple[Run, tuple[Check, ...]]:
    """A converted model never gets a time without a check, or a warning that it had none."""
    run = measured.run
    if not job.converted or run.error:
        return run, ()
    actual, precision = measured.outputs and list(measured.outputs.values()), run.precision
    try:
        if not actual:
            actual, precision = _outputs_here(job), job.precision
            run = replace(run, notes=(*run.notes, _CHECKED_HERE))
        expected = reference_outputs(job.loaded, folder)
    except LayerscopeError as error:
        return replace(run, warnings=(*run.warnings, f"{_UNCHECKED}{error}")), ()
    checks, doubts = check_outputs(run_title(run), job.loaded, expected, actual, precision, folder)
    wrong = (
        f"The conversion is wrong, so this time may mislead: {check.message}"
        for check in checks
        if not check.passed
    )
    return replace(run, warnings=(*run.warnings, *wrong, *doubts)), checks


def _outputs_here(job: Job) -> list[Array]:
    progress.step(f"Checking the conversion of {job.loaded.name}")
    try:
        with open_session(replace(job, target=Target(job.target.runtime))) as session:
            return list(session.infer().values())
    except LayerscopeError as error:
        raise RunError(
            f"the runner does not give them, and the file did not run on this machine. {error}"
        ) from error


def check_outputs(
    subject: str,
    source: Loaded,
    expected: Sequence[Array],
    actual: Sequence[Array],
    precision: str | None,
    folder: Path,
) -> tuple[tuple[Check, ...], tuple[str, ...]]:
    """The check of a conversion, and a warning where it is inconclusive.

    There is no check where the outputs can say nothing either way.
    """
    if is_blank(expected) and not difference(expected, actual).mismatch:
        return (), (_BLANK,)
    check = outputs_check(subject, expected, actual, precision)
    if check.passed:
        blind = is_zero(expected) or _ignores_its_input(source, expected, folder)
        return (check,), (_CONSTANT,) if blind else ()
    ops = _operators(source)
    if drawn := next((op.op for op in ops if _draws_a_tensor(op)), None):
        return (), (f"{_UNCHECKED}the model draws random numbers ({drawn}).",)
    if any(_SELECTS.search(op.op) for op in ops) and (rest := drop_ties(expected, actual)):
        partial = outputs_check(subject, rest.expected, rest.actual, precision)
        if partial.passed:
            message = f"apart from tied results, {partial.message}"
            return (replace(partial, message=message),), (_TIES.format(rest.tied, rest.rows),)
    if source.random_weights and precision in ("float16", "int8"):
        hint = f"Random weights can give values that {precision} can't hold: try trained ones"
        check = replace(check, message=f"{check.message}. {hint}")
    return (check,), ()


def _ignores_its_input(source: Loaded, expected: Sequence[Array], folder: Path) -> bool:
    """In a deep model with random weights the signal may fade, and leave only the last bias."""
    if not source.random_weights or source.format != "torch":
        return False
    from layerscope._readers.pytorch.live import with_inputs

    arrays = list(_readers.feeds(source).values())
    others = [np.asarray(2 * np.roll(one, 1)) if one.dtype.kind == "f" else one for one in arrays]
    if all(map(np.array_equal, arrays, others)):
        return False
    with suppress(LayerscopeError):
        moved = reference_outputs(with_inputs(source, others), folder)
        change = difference(expected, moved).relative
        return change is not None and change < _UNSEEN
    return False


def _operators(source: Loaded) -> Sequence[Op]:
    with suppress(LayerscopeError):
        return _readers.read(source).ops
    return ()


def _draws_a_tensor(op: Op) -> bool:
    """One number is drawn even in eval mode by models that skip layers in training."""
    return bool(_DRAWS.search(op.op)) and any(one.elements != 1 for one in op.outputs)

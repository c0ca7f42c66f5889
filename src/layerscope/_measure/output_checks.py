"""Checks a converted model's outputs against its source's."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from layerscope import _readers, _runtimes
from layerscope._analysis.outputs.comparison import (
    compare_outputs,
    ignores_input,
    is_blank,
    is_zero,
    outputs_check,
)
from layerscope._analysis.outputs.ties import drop_ties
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._measure.latency import Measurement
from layerscope._measure.random_tokens import draw_tokens
from layerscope._records import Check, Op, Run, run_title
from layerscope._request import Loaded, Outputs, Target
from layerscope._request.binding import given_inputs
from layerscope._request.dataset import adapt_feeds
from layerscope._sessions.job import Job
from layerscope._sessions.local import InProcessSession
from layerscope._sessions.opening import open_session
from layerscope._sessions.session import Session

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
_ZERO = "The check says little: the outputs are all 0, or nearly. Give real data with --input."
_TIES = (
    "The check is inconclusive: {} of the {} ranked results tie, and runtimes break ties "
    "differently, so only their scores were compared. Trained weights and a real input "
    "(-i FILE.npy) leave fewer ties."
)


@contextmanager
def open_reference(loaded: Loaded, folder: Path, timeout: float | None = None) -> Iterator[Session]:
    """Open the model on its own runtime, with that runtime's optimisations off."""
    progress.step(f"Running {loaded.name} for reference")
    job = _runtimes.prepare(loaded, Target(""), folder).with_options(optimize=False, untimed=True)
    with open_as_reference(job, timeout) as session:
        yield session


@contextmanager
def open_as_reference(job: Job, timeout: float | None = None) -> Iterator[Session]:
    if job.live:  # a child process would build other random weights
        with closing(InProcessSession(job, 0)) as here:
            here.open()
            yield here
    else:
        with open_session(job, timeout) as session:
            yield session


def reference_outputs(loaded: Loaded, folder: Path) -> Outputs:
    with open_reference(loaded, folder) as session:
        return session.infer()


def pair_outputs(job: Job, result: Job, actual: Outputs, folder: Path) -> tuple[Outputs, Outputs]:
    """Return the source's outputs and the `result`'s. `actual` are its own on the timed input."""
    return _run_on_tokens(job, result, folder) or (reference_outputs(job.loaded, folder), actual)


def _run_on_tokens(job: Job, result: Job, folder: Path) -> tuple[Outputs, Outputs] | None:
    """Run a source and its int8 `result` on ordinary tokens, in place of generated padding.

    Return None if the model takes no tokens, or if the user gave values or samples.
    """
    loaded, target = job.loaded, job.target
    has_values = any(spec.data is not None for spec in given_inputs(loaded.source))
    if not target.int8 or job.runtime.toolkit or has_values or target.calibration is not None:
        return None
    for feeds in draw_tokens(_readers.feeds(loaded)):
        with suppress(LayerscopeError):  # the vocabulary may be smaller, or the size fixed
            with open_reference(loaded, folder) as source:
                expected = source.infer(adapt_feeds(feeds, source.job.feeds))
            with open_session(result.with_options(untimed=True)) as session:
                return expected, session.infer(adapt_feeds(feeds, result.feeds))
    return None


def check_conversion(
    job: Job, measured: Measurement, folder: Path
) -> tuple[Run, tuple[Check, ...]]:
    """Check the outputs of a converted model that was timed, or warn that they were not checked."""
    run = measured.run
    if not job.converted or run.error:
        return run, ()
    actual, precision = measured.outputs, run.precision
    try:
        if not actual:
            actual, precision = _run_locally(job), job.precision
            run = replace(run, notes=(*run.notes, _CHECKED_HERE))
        expected, actual = pair_outputs(job, job, actual, folder)
    except LayerscopeError as error:
        return replace(run, warnings=(*run.warnings, f"{_UNCHECKED}{error}")), ()
    title = run_title(run)
    checks, warnings = check_outputs(title, job.loaded, expected, actual, precision, folder)
    run = warn_of_failures(run, checks)
    return replace(run, warnings=(*run.warnings, *warnings)), checks


def warn_of_failures(run: Run, checks: Sequence[Check]) -> Run:
    wrong = (
        f"The conversion is wrong, so this time may mislead: {check.message}"
        for check in checks
        if not check.passed
    )
    return replace(run, warnings=(*run.warnings, *wrong))


def _run_locally(job: Job) -> Outputs:
    progress.step(f"Checking the conversion of {job.loaded.name}")
    try:
        with open_session(replace(job, target=Target(job.target.runtime))) as session:
            return session.infer()
    except LayerscopeError as error:
        raise RunError(
            f"the runner does not give them, and the file did not run on this machine. {error}"
        ) from error


def check_outputs(
    subject: str,
    source: Loaded,
    expected: Outputs,
    actual: Outputs,
    precision: str | None,
    folder: Path,
) -> tuple[tuple[Check, ...], tuple[str, ...]]:
    """Return the check of a conversion, and a warning where that check is inconclusive.

    There is no check where the outputs can say nothing either way.
    """
    if is_blank(expected) and not compare_outputs(expected, actual).fault:
        return (), (_BLANK,)
    check = outputs_check(subject, expected, actual, precision)
    if check.passed and is_zero(expected):
        return (check,), (_ZERO,)
    if check.passed:
        return (check,), (_CONSTANT,) if _ignores_input(source, expected, folder) else ()
    ops = _read_operators(source)
    if drawn := next((op.op for op in ops if _draws_a_tensor(op)), None):
        return (), (f"{_UNCHECKED}the model draws random numbers ({drawn}).",)
    sizes = {op.outputs[0].elements for op in ops if op.attrs.get("function") == "sigmoid"}
    sigmoids = [name for name, a in expected.items() if a.size in sizes and (a >= 0).all()]
    if (rounded := outputs_check(subject, expected, actual, precision, sigmoids)).passed:
        return (rounded,), (_ZERO,)
    if any(_SELECTS.search(op.op) for op in ops) and (rest := drop_ties(expected, actual)):
        partial = outputs_check(subject, rest.expected, rest.actual, precision)
        if partial.passed:
            message = f"apart from tied results, {partial.message}"
            return (replace(partial, message=message),), (_TIES.format(rest.tied, rest.rows),)
    if source.random_weights and precision in ("float16", "int8"):
        hint = f"Random weights can give values that {precision} can't hold: try trained ones"
        check = replace(check, message=f"{check.message}. {hint}")
    return (check,), ()


def _ignores_input(source: Loaded, expected: Outputs, folder: Path) -> bool:
    """Try a second input on a model with random weights, in which the signal may fade away."""
    if source.random_weights and source.format == "torch":
        feeds = _readers.feeds(source)
        floats = {name: array for name, array in feeds.items() if array.dtype.kind == "f"}
        other = feeds | {name: np.asarray(2 * np.roll(array, 1)) for name, array in floats.items()}
        with suppress(LayerscopeError), open_reference(source, folder) as session:
            return ignores_input([(feeds, expected), (other, session.infer(other))])
    return False


def _read_operators(source: Loaded) -> Sequence[Op]:
    with suppress(LayerscopeError):
        return _readers.read(source).ops
    return ()


def _draws_a_tensor(op: Op) -> bool:
    """Models that skip layers in training draw a single number even in eval mode."""
    return bool(_DRAWS.search(op.op)) and any(tensor.elements != 1 for tensor in op.outputs)

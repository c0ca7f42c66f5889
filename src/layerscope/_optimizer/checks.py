"""Checks whether a candidate may replace the original."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np

from layerscope._analysis.outputs.comparison import (
    REWRITE_TOLERANCES,
    Differences,
    Policy,
    compare_outputs,
    ignores_input,
    is_blank,
)
from layerscope._base import units as units
from layerscope._base.errors import describe
from layerscope._onnx import branches
from layerscope._optimizer.check_session import Result, Runner, open_checked
from layerscope._optimizer.model_facts import (
    ModelFacts,
    load_normalized,
    read_facts,
    structural_faults,
)
from layerscope._optimizer.probes import Origin, Probe
from layerscope._request import Feeds, Outputs

_MAX_BRANCHES = 32


class ReferenceCase(NamedTuple):
    """An input, and the original's `Result` for it."""

    title: str
    feeds: Feeds
    expected: Outputs
    logits: Outputs
    origin: Origin = "random"
    resized: bool = False


@dataclass(frozen=True)
class Reference:
    """The original, which each candidate is compared with.

    `branch_outputs` has its outputs on the first case with one If forced to take its other branch,
    by the name of that If's switch.
    """

    facts: ModelFacts
    cases: list[ReferenceCase]
    runtime_ops: bool
    branch_outputs: Mapping[str, Result] = field(default_factory=dict)

    @property
    def has_user_data(self) -> bool:
        return any(case.origin == "user" for case in self.cases)

    @property
    def ignores_input(self) -> bool:
        return ignores_input([(c.feeds, c.expected) for c in self.cases if not c.resized])


class Outcome(NamedTuple):
    """`fault` is why the candidate is refused. The errors are the largest over all the cases."""

    fault: str | None = None
    max_abs_error: float | None = None
    relative_error: float | None = None


def run_reference(path: Path, probes: Sequence[Probe], runtime_ops: bool) -> Reference:
    """Run the original on the probes. Raise the runtime's error if the first one fails."""
    model, cases = load_normalized(path), list[ReferenceCase]()
    facts = read_facts(path, model)
    with open_checked(path, model) as run:
        for title, choices, origin, resized in probes:
            for feeds in choices:
                with suppress(*[Exception] if cases else []):  # it need not take every input
                    cases.append(ReferenceCase(title, feeds, *run(feeds), origin, resized))
                    break
    if facts.draws:  # a failed run may have drawn numbers too, which no candidate's will
        with open_checked(path, model) as run:
            cases = [
                ReferenceCase(c.title, c.feeds, *run(c.feeds), c.origin, c.resized) for c in cases
            ]
    return Reference(facts, cases, runtime_ops)


def add_branch_outputs(path: Path, original: Reference) -> Reference:
    """Also run the branches that the first input does not take."""
    outputs = {}
    with open_checked(path, load_normalized(path), switched=True) as run:
        for switch in original.facts.switches[:_MAX_BRANCHES]:
            with suppress(Exception):  # the condition may be what guards the branch
                outputs[switch] = run({**original.cases[0].feeds, switch: np.array(True)})
    return replace(original, branch_outputs=outputs)


def check_candidate(path: Path, original: Reference, lossy: bool = False) -> Outcome:
    """Check a candidate's structure and outputs. A `lossy` one's error is measured, not judged."""
    model = load_normalized(path)
    facts = read_facts(path, model, original.facts, lossy)
    if fault := next(structural_faults(original.facts, facts, original.runtime_ops, lossy), None):
        return Outcome(fault)
    try:
        with open_checked(path, model) as run:
            if lossy:
                return _measure_lossy(original.cases, run)
            outcome = _check_lossless(original, original.cases, run, Outcome(None, 0.0, 0.0))
        if not outcome.fault and (cases := _branch_cases(original, facts)):
            with open_checked(path, model, switched=True) as run:
                outcome = _check_lossless(original, cases, run, outcome)
    except Exception as error:
        return Outcome(f"it does not run ({_cause(error)})")
    if not outcome.fault and all(is_blank(case.expected) for case in original.cases):
        return Outcome(
            "the original's outputs are empty or NaN, so nothing could be compared. Give real "
            "data with --input FILE.npy"
        )
    return outcome


def _cause(error: Exception) -> str:
    """Return the runtime's message without its long preamble, which names a temporary file."""
    text = re.sub(r"^.*(Load model from .*? failed:|\] : \d+ : \w+ : )", "", describe(error, 2000))
    return textwrap.shorten(text, 240, placeholder="...")


def _branch_cases(original: Reference, facts: ModelFacts) -> list[ReferenceCase]:
    title, feeds = "a branch that the inputs don't take", original.cases[0].feeds
    switches = branches.matched(original.facts.switches, facts.switches)
    return [
        ReferenceCase(title, {**feeds, switches[name]: np.array(True)}, *result)
        for name, result in original.branch_outputs.items()
        if name in switches
    ]


def _check_lossless(
    original: Reference, cases: Sequence[ReferenceCase], run: Runner, worst: Outcome
) -> Outcome:
    """Stop at the first case that differs. Else add the largest errors to those in `worst`.

    A sigmoid's result near 0 is mostly rounding, so its input is compared in full in its place.
    """
    policy = Policy(REWRITE_TOLERANCES[original.facts.precision], strict=True)
    for case in cases:
        outputs, logits = run(case.feeds)
        shared = [name for name in case.logits if name in logits]
        before, after = (
            {f"{name} before its sigmoid": side[name] for name in shared}
            for side in (case.logits, logits)
        )
        found = compare_outputs(case.expected, outputs, policy._replace(sigmoids=shared))
        for result in (found, compare_outputs(before, after, policy)):
            if result.fault:
                fault = f"its outputs differ on {case.title}: {result.fault}"
                return Outcome(fault, result.max_abs, result.relative)
        worst = _add_errors(worst, found)
    return worst


def _measure_lossy(cases: Sequence[ReferenceCase], run: Runner) -> Outcome:
    """Measure the error on the most realistic inputs. Noise leaves the calibrated ranges."""
    user, tokens = ([c for c in cases if c.origin == origin] for origin in ("user", "tokens"))
    for case in [case for case in cases if case.resized][-1:]:
        run(case.feeds)  # it must still take other sizes
    found = []
    for case in user or tokens or cases[:1]:
        outputs = run(case.feeds).outputs
        if _is_finite(case.expected) and not _is_finite(outputs):
            return Outcome(f"it gives NaN or infinity on {case.title}")
        found.append(compare_outputs(case.expected, outputs, Policy(sigmoids=case.logits.keys())))
    if any(result.relative is None for result in found):  # such as another number of detections
        return Outcome()
    return reduce(_add_errors, found, Outcome())


def _add_errors(worst: Outcome, found: Differences) -> Outcome:
    max_abs = max(worst.max_abs_error or 0.0, found.max_abs or 0.0)
    return Outcome(None, max_abs, max(worst.relative_error or 0.0, found.relative or 0.0))


def _is_finite(outputs: Outputs) -> bool:
    return all(np.isfinite(array).all() for array in outputs.values() if array.dtype.kind == "f")

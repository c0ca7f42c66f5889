"""What was concluded: checks, findings, an optimiser's candidates and comparisons."""

from dataclasses import dataclass
from typing import Literal

Effect = Literal["exact", "rounding", "calibrate", "retrain", "depends"]
"""What following a piece of advice does to the outputs, or needs in order to keep them."""

Status = Literal["passed", "refused", "failed", "skipped"]
"""What became of a candidate. A check refuses one; an engine or the target makes one fail."""


@dataclass(frozen=True, slots=True)
class Check:
    """A test of `subject` that passed or failed. Any failed check makes the exit status 1.

    A check that could not tell does not fail, and is not `conclusive`.
    """

    name: str
    subject: str
    passed: bool
    message: str
    max_abs_error: float | None = None
    relative_error: float | None = None
    conclusive: bool = True


@dataclass(frozen=True, slots=True)
class Finding:
    """Evidence (`message`) and advice. `run` and `kernels` are places in the report's lists."""

    rule: str
    message: str
    advice: str
    max_saving_us: float | None
    effect: Effect
    source: str
    max_speedup: float | None = None
    command: str | None = None
    layers: tuple[str, ...] = ()
    run: int | None = None
    kernels: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Ratio:
    """B's latency over A's, with its 95% confidence interval."""

    value: float
    low: float
    high: float
    verdict: Literal["faster", "slower", "no measurable difference"]


@dataclass(frozen=True, slots=True)
class Candidate:
    """A model that the optimiser tried. `run` is the index of its timing in the report's runs.

    `verdict` is a text for people. Programs read `status`, `reason` and `ratio`. `effect` is what
    its `steps` do to the outputs.
    """

    name: str
    verdict: str
    chosen: bool = False
    passed: bool = False
    steps: tuple[str, ...] = ()
    nodes: int | None = None
    file_bytes: int | None = None
    max_abs_error: float | None = None
    relative_error: float | None = None
    run: int | None = None
    ratio: Ratio | None = None
    effect: Effect = "rounding"
    status: Status | None = None
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Change:
    """A figure in A and in B; None where one of them lacks it."""

    name: str
    before: int | float | None
    after: int | float | None


@dataclass(frozen=True, slots=True)
class LayerChange:
    path: str
    status: Literal["changed", "added", "removed"]
    changes: tuple[Change, ...] = ()


@dataclass(frozen=True, slots=True)
class LayerError:
    """The relative L2 error that a layer adds for the same input, and the error after it.

    None means NaN or infinity, in this layer or before it.
    """

    path: str
    own: float | None
    accumulated: float | None


@dataclass(frozen=True, slots=True)
class Comparison:
    """From model `a` to model `b`. `totals` go by their JSON keys, `operators` by type."""

    a: str
    b: str
    totals: tuple[Change, ...] = ()
    operators: tuple[Change, ...] = ()
    layers: tuple[LayerChange, ...] = ()
    latency: Ratio | None = None
    layer_errors: tuple[LayerError, ...] = ()

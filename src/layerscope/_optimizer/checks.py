"""Decides whether a candidate may take the original's place."""

import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from layerscope._analysis.outputs.comparison import Difference, difference, is_blank
from layerscope._base import units as units
from layerscope._base.errors import describe
from layerscope._onnx import branches, cleanup, interface, storage, structure
from layerscope._onnx import editing as e
from layerscope._onnx.file import onnx_bytes, read_structure
from layerscope._optimizer.probes import TEXT, Feeds, Probe
from layerscope._request import Array
from layerscope._worker.adapters import flatten

TOLERANCES: Mapping[str, float] = {
    "float64": 1e-6,
    "float32": 1e-4,
    "float16": 1e-2,
    "bfloat16": 5e-2,
}
"""Relative L2 error, by the coarsest float type of the model. One value may be off by ten times
this share of the largest."""
INTEGER_SHARE = 1e-4
"""The share of an integer output that may differ, as an ArgMax of nearly equal scores does."""
GROWTH_BYTES, GROWTH_SHARE = 64_000, 0.05
_MOST_BRANCHES = 32


class ReferenceCase(NamedTuple):
    title: str
    feeds: Feeds
    expected: list[Array]
    resized: bool


class ModelFacts(NamedTuple):
    signature: dict[str, Any]
    complaint: str | None  # onnx.checker's
    file_bytes: int
    foreign: set[str]
    draws: Counter[tuple[str, Any]]
    epsilons: Counter[str]
    precision: str
    switches: list[str]


@dataclass(frozen=True)
class Reference:
    """The original, as candidates are held to it. `turned` has its outputs on the first case with
    one If turned the other way, by the name of that If's switch."""

    facts: ModelFacts
    cases: list[ReferenceCase]
    runtime_ops: bool
    turned: Mapping[str, list[Array]] = field(default_factory=dict)


class Outcome(NamedTuple):
    """`fault` is why the candidate is refused. The errors are the largest over all the cases."""

    fault: str | None = None
    max_abs_error: float | None = None
    relative_error: float | None = None


def reference(path: Path, probes: Sequence[Probe], runtime_ops: bool) -> Reference:
    """Raises what the runtime raised, if the original does not run on the first probe."""
    facts = _facts(path)
    with _opened(path, facts) as run:
        cases = [
            ReferenceCase(probes[0].title, probes[0].choices[0], run(probes[0].choices[0]), False)
        ]
        for probe in probes[1:]:
            for feeds in probe.choices:
                with suppress(Exception):  # a model need not take every size or value
                    cases.append(ReferenceCase(probe.title, feeds, run(feeds), probe.resized))
                    break
    if facts.draws:  # a failed run may have drawn numbers too, which no candidate's will
        with _opened(path, facts) as run:
            cases = [case._replace(expected=run(case.feeds)) for case in cases]
    return Reference(facts, cases, runtime_ops)


def with_branches(path: Path, original: Reference) -> Reference:
    turned = {}
    with _opened(path, original.facts, switched=True) as run:
        for switch in original.facts.switches[:_MOST_BRANCHES]:
            with suppress(Exception):  # the condition may be what guards the branch
                turned[switch] = run({**original.cases[0].feeds, switch: np.array(True)})
    return replace(original, turned=turned)


def check(path: Path, original: Reference, lossy: bool = False) -> Outcome:
    """A `lossy` candidate's error is measured, on the user's own data if any, and not judged."""
    facts = _facts(path)
    if fault := next(_structural_faults(original, facts, lossy), None):
        return Outcome(fault)
    try:
        with _opened(path, facts) as run:
            pairs = [(case, run(case.feeds)) for case in original.cases]
        if not lossy and (cases := _turned_cases(original, facts)):
            with _opened(path, facts, switched=True) as run:
                pairs += [(case, run(case.feeds)) for case in cases]
    except Exception as error:
        return Outcome(f"it does not run ({_cause(error)})")
    return _drift(pairs) if lossy else _agreement(pairs, TOLERANCES[original.facts.precision])


def _cause(error: Exception) -> str:
    """Without the runtime's preamble, which names a temporary file and leaves no room for more."""
    text = re.sub(r"^.*(Load model from .*? failed:|\] : \d+ : \w+ : )", "", describe(error, 2000))
    return textwrap.shorten(text, 240, placeholder="...")


def _turned_cases(original: Reference, facts: ModelFacts) -> list[ReferenceCase]:
    title, feeds = "a branch that the inputs don't take", original.cases[0].feeds
    switches = branches.matched(original.facts.switches, facts.switches)
    return [
        ReferenceCase(title, {**feeds, switches[name]: np.array(True)}, expected, False)
        for name, expected in original.turned.items()
        if name in switches
    ]


def _facts(path: Path) -> ModelFacts:
    complaint = None
    try:
        onnx.checker.check_model(path)
    except Exception as error:
        complaint = describe(error, 200)
    model = storage.load(path)
    foreign = structure.foreign_operators(model)
    cleanup.normalize(model)
    switches = branches.names(model)
    cleanup.tidy(model)
    values = (value for node in model.graph for value in node.outputs)
    dtypes = {dtype.numpy().name for dtype in set(map(e.dtype, values)) if dtype}
    return ModelFacts(
        interface.signature(read_structure(path)),
        complaint,
        onnx_bytes(path),
        foreign,
        structure.random_draws(model),
        structure.epsilons(model),
        max(dtypes & TOLERANCES.keys(), key=TOLERANCES.__getitem__, default="float32"),
        switches,
    )


def _structural_faults(original: Reference, after: ModelFacts, lossy: bool) -> Iterator[str]:
    before = original.facts
    for part, value in before.signature.items():
        if after.signature[part] != value:
            yield f"it changes the {part}"
    if not original.runtime_ops:
        if added := after.foreign - before.foreign:
            yield f"it uses {min(added)}, which needs --runtime-ops"
        if after.complaint and not before.complaint:
            yield f"it is not valid ONNX ({after.complaint})"
    if after.draws != before.draws:
        yield "it merges, freezes or seeds a random operator"
    if lossy:
        return
    if lost := before.epsilons - after.epsilons:
        yield f"it drops an epsilon of {min(lost)}"
    if after.file_bytes - before.file_bytes > max(GROWTH_BYTES, GROWTH_SHARE * before.file_bytes):
        yield f"it grows from {units.size(before.file_bytes)} to {units.size(after.file_bytes)}"


@contextmanager
def _opened(
    path: Path, facts: ModelFacts, switched: bool = False
) -> Iterator[Callable[[Feeds], list[Array]]]:
    """With the runtime's own optimisation off, which could hide a fault or make one."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with TemporaryDirectory() as folder:
        file = _steered(path, Path(folder), switched) if facts.draws or switched else path
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])

        def run(feeds: Feeds) -> list[Array]:
            leaves = flatten(session.run(None, feeds), lambda v: not isinstance(v, list | dict))
            return list(map(np.asarray, leaves))

        yield run


def _steered(path: Path, folder: Path, switched: bool) -> Path:
    """A copy whose random nodes draw the same numbers as any other copy's, so they compare."""
    model = storage.load(path)
    cleanup.normalize(model)
    for number, node in enumerate(filter(e.is_random, model.graph.all_nodes()), 1):
        whole = node.op_type == "Dropout"
        seed = ir.AttrInt64("seed", number) if whole else ir.AttrFloat32("seed", float(number))
        node.attributes["seed"] = seed
    if switched:
        branches.add_switches(model)
    storage.save(model, folder / "steered.onnx")
    return folder / "steered.onnx"


Pairs = Sequence[tuple[ReferenceCase, list[Array]]]


def _agreement(pairs: Pairs, tolerance: float) -> Outcome:
    max_abs = relative = 0.0
    for case, actual in pairs:
        if _layout(case.expected) != _layout(actual):
            return Outcome(f"its outputs have another shape or type on {case.title}")
        for want, got in zip(case.expected, actual, strict=True):
            found = difference([want], [got])
            if found.max_abs is None or found.relative is None:
                return Outcome(f"on {case.title}, an {(found.mismatch or '').replace(' 0', '', 1)}")
            if not _is_close(want, got, found, tolerance):
                fault = f"its outputs differ on {case.title} (relative error {found.relative:.1e})"
                return Outcome(fault, found.max_abs, found.relative)
            max_abs, relative = max(max_abs, found.max_abs), max(relative, found.relative)
    if all(is_blank(case.expected) for case, _ in pairs):
        return Outcome(
            "the original's outputs are empty or NaN, so nothing could be compared. Give real "
            "data with --input FILE.npy"
        )
    return Outcome(None, max_abs, relative)


def _layout(arrays: Sequence[Array]) -> list[Any]:
    return [
        (array.shape, array.dtype.kind, array.dtype.kind == "f" and array.itemsize)
        for array in arrays
    ]


def _is_close(want: Array, got: Array, found: Difference, tolerance: float) -> bool:
    if not found.max_abs or not found.relative:
        return True
    if want.dtype.kind in "biu":
        return bool(np.mean(want != got) <= INTEGER_SHARE)
    largest = float(np.abs(want[np.isfinite(want)]).max()) or 1.0
    whole = found.relative <= tolerance and found.max_abs <= 10 * tolerance * largest
    return whole and (want.dtype.kind != "f" or _channels_are_close(want, got, tolerance))


def _channels_are_close(want: Array, got: Array, tolerance: float) -> bool:
    """A detector's coordinates would hide any error in its scores, which are far smaller."""
    want, got = (np.nan_to_num(a.astype(np.float64), posinf=0, neginf=0) for a in (want, got))
    squares, errors = want**2, (want - got) ** 2
    floor = 0.1 * tolerance * np.sqrt(squares.mean())
    for axis in (axis for axis, size in enumerate(want.shape) if want.size >= 64 * size > 64):
        others = tuple(other for other in range(want.ndim) if other != axis)
        limits = 100 * tolerance * np.sqrt(squares.mean(others)) + floor
        if floor and (np.sqrt(errors.mean(others)) > limits).any():
            return False
    return True


def _drift(pairs: Pairs) -> Outcome:
    """Noise lies outside the ranges that real samples gave, so it says little about those."""
    own = [pair for pair in pairs if pair[0].title.startswith("your")]
    text = [pair for pair in pairs if pair[0].title == TEXT]
    found = []
    for case, actual in own or text or pairs[:1]:
        if _all_finite(case.expected) and not _all_finite(actual):
            return Outcome(f"it gives NaN or infinity on {case.title}")
        found.append(difference(case.expected, actual))
    if any(one.mismatch for one in found):  # such as another number of detections
        return Outcome()
    return Outcome(None, max(f.max_abs or 0 for f in found), max(f.relative or 0 for f in found))


def _all_finite(arrays: Sequence[Array]) -> bool:
    return all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f")

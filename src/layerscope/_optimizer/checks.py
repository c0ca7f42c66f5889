"""Checks whether a candidate may replace the original."""

import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from layerscope._analysis.outputs.comparison import (
    REWRITE_TOLERANCES,
    Policy,
    compare_outputs,
    ignores_input,
    is_blank,
)
from layerscope._base import units as units
from layerscope._base.errors import describe
from layerscope._onnx import branches, cleanup, editing, interface, storage, structure
from layerscope._onnx.file import onnx_bytes, read_structure
from layerscope._optimizer.probes import Origin, Probe
from layerscope._request import Feeds, Outputs
from layerscope._worker.adapters import flatten

_MAX_GROWTH_BYTES, _MAX_GROWTH_SHARE = 64_000, 0.05
_MAX_BRANCHES = 32


class ReferenceCase(NamedTuple):
    """An input, and the original's outputs for it."""

    title: str
    feeds: Feeds
    expected: Outputs
    origin: Origin = "random"
    resized: bool = False


class ModelFacts(NamedTuple):
    """What a candidate must keep, apart from the values of its outputs."""

    signature: Mapping[str, object]
    checker_error: str | None
    file_bytes: int
    foreign_operators: set[str]
    draws: Mapping[tuple[str, object], int]
    epsilons: Counter[str]
    precision: str
    switches: list[str]


@dataclass(frozen=True)
class Reference:
    """The original, which each candidate is compared with.

    `branch_outputs` has its outputs on the first case with one If forced to take its other branch,
    by the name of that If's switch.
    """

    facts: ModelFacts
    cases: list[ReferenceCase]
    runtime_ops: bool
    branch_outputs: Mapping[str, Outputs] = field(default_factory=dict)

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


Results = Sequence[tuple[ReferenceCase, Outputs]]


def run_reference(path: Path, probes: Sequence[Probe], runtime_ops: bool) -> Reference:
    """Run the original on the probes. Raise the runtime's error if the first one fails."""
    facts, cases = _read_facts(path), list[ReferenceCase]()
    with _open_model(path, facts) as run:
        for title, choices, origin, resized in probes:
            for feeds in choices:
                with suppress(Exception if cases else ()):  # it need not take every size or value
                    cases.append(ReferenceCase(title, feeds, run(feeds), origin, resized))
                    break
    if facts.draws:  # a failed run may have drawn numbers too, which no candidate's will
        with _open_model(path, facts) as run:
            cases = [case._replace(expected=run(case.feeds)) for case in cases]
    return Reference(facts, cases, runtime_ops)


def add_branch_outputs(path: Path, original: Reference) -> Reference:
    """Also run the branches that the first input does not take."""
    outputs = {}
    with _open_model(path, original.facts, switched=True) as run:
        for switch in original.facts.switches[:_MAX_BRANCHES]:
            with suppress(Exception):  # the condition may be what guards the branch
                outputs[switch] = run({**original.cases[0].feeds, switch: np.array(True)})
    return replace(original, branch_outputs=outputs)


def check_candidate(path: Path, original: Reference, lossy: bool = False) -> Outcome:
    """Check a candidate's structure and outputs. A `lossy` one's error is measured, not judged."""
    facts = _read_facts(path)
    if fault := next(_structural_faults(original, facts, lossy), None):
        return Outcome(fault)
    try:
        with _open_model(path, facts) as run:
            results = [(case, run(case.feeds)) for case in original.cases]
        if not lossy and (cases := _branch_cases(original, facts)):
            with _open_model(path, facts, switched=True) as run:
                results += [(case, run(case.feeds)) for case in cases]
    except Exception as error:
        return Outcome(f"it does not run ({_cause(error)})")
    if lossy:
        return _measure_lossy(results)
    return _check_lossless(results, Policy(REWRITE_TOLERANCES[original.facts.precision], True))


def _cause(error: Exception) -> str:
    """Return the runtime's message without its long preamble, which names a temporary file."""
    text = re.sub(r"^.*(Load model from .*? failed:|\] : \d+ : \w+ : )", "", describe(error, 2000))
    return textwrap.shorten(text, 240, placeholder="...")


def _branch_cases(original: Reference, facts: ModelFacts) -> list[ReferenceCase]:
    title, feeds = "a branch that the inputs don't take", original.cases[0].feeds
    switches = branches.matched(original.facts.switches, facts.switches)
    return [
        ReferenceCase(title, {**feeds, switches[name]: np.array(True)}, expected)
        for name, expected in original.branch_outputs.items()
        if name in switches
    ]


def _read_facts(path: Path) -> ModelFacts:
    checker_error = None
    try:
        onnx.checker.check_model(path)
    except Exception as error:
        checker_error = describe(error, 200)
    model = storage.load(path)
    foreign = structure.foreign_operators(model)
    cleanup.normalize(model)
    switches = branches.names(model)
    cleanup.tidy(model)
    values = (value for node in model.graph for value in node.outputs)
    dtypes = {dtype.numpy().name for dtype in set(map(editing.dtype, values)) if dtype}
    return ModelFacts(
        interface.signature(read_structure(path)),
        checker_error,
        onnx_bytes(path),
        foreign,
        structure.random_draws(model),
        structure.epsilons(model),
        max(dtypes & {*REWRITE_TOLERANCES}, key=REWRITE_TOLERANCES.__getitem__, default="float32"),
        switches,
    )


def _structural_faults(original: Reference, after: ModelFacts, lossy: bool) -> Iterator[str]:
    before = original.facts
    for part, value in before.signature.items():
        if after.signature[part] != value:
            yield f"it changes the {part}"
    if not original.runtime_ops:
        if added := after.foreign_operators - before.foreign_operators:
            yield f"it uses {min(added)}, which needs --runtime-ops"
        if after.checker_error and not before.checker_error:
            yield f"it is not valid ONNX ({after.checker_error})"
    if after.draws != before.draws:
        yield "it merges, freezes or seeds a random operator"
    if lossy:
        return
    if lost := before.epsilons - after.epsilons:
        yield f"it drops an epsilon of {min(lost)}"
    growth = after.file_bytes - before.file_bytes
    if growth > max(_MAX_GROWTH_BYTES, _MAX_GROWTH_SHARE * before.file_bytes):
        yield f"it grows from {units.size(before.file_bytes)} to {units.size(after.file_bytes)}"


@contextmanager
def _open_model(
    path: Path, facts: ModelFacts, switched: bool = False
) -> Iterator[Callable[[Feeds], Outputs]]:
    """Open the model with the runtime's optimisation off, which could hide or cause a fault."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with TemporaryDirectory() as folder:
        file = _seeded_copy(path, Path(folder), switched) if facts.draws or switched else path
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])

        def run(feeds: Feeds) -> Outputs:
            outputs = {}
            for port, value in zip(session.get_outputs(), session.run(None, feeds), strict=True):
                leaves = flatten(value, lambda v: not isinstance(v, list | dict))
                for index, leaf in enumerate(leaves):
                    outputs[port.name + f"[{index}]" * (leaf is not value)] = np.asarray(leaf)
            return outputs

        yield run


def _seeded_copy(path: Path, folder: Path, switched: bool) -> Path:
    """Write a copy whose random nodes have fixed seeds, and whose Ifs have switches if asked."""
    model = storage.load(path)
    cleanup.normalize(model)
    for number, node in enumerate(filter(editing.is_random, model.graph.all_nodes()), 1):
        whole = node.op_type == "Dropout"
        seed = ir.AttrInt64("seed", number) if whole else ir.AttrFloat32("seed", float(number))
        node.attributes["seed"] = seed
    if switched:
        branches.add_switches(model)
    storage.save(model, folder / "seeded.onnx")
    return folder / "seeded.onnx"


def _check_lossless(results: Results, policy: Policy) -> Outcome:
    max_abs = relative = 0.0
    for case, actual in results:
        found = compare_outputs(case.expected, actual, policy)
        if found.fault:
            fault = f"its outputs differ on {case.title}: {found.fault}"
            return Outcome(fault, found.max_abs, found.relative)
        max_abs, relative = max(max_abs, found.max_abs or 0), max(relative, found.relative or 0)
    if all(is_blank(case.expected) for case, _ in results):
        return Outcome(
            "the original's outputs are empty or NaN, so nothing could be compared. Give real "
            "data with --input FILE.npy"
        )
    return Outcome(None, max_abs, relative)


def _measure_lossy(results: Results) -> Outcome:
    """Measure the error on the most realistic inputs. Noise leaves the calibrated ranges."""
    user, tokens = ([r for r in results if r[0].origin == origin] for origin in ("user", "tokens"))
    found = []
    for case, actual in user or tokens or results[:1]:
        if _is_finite(case.expected) and not _is_finite(actual):
            return Outcome(f"it gives NaN or infinity on {case.title}")
        found.append(compare_outputs(case.expected, actual))
    if any(result.relative is None for result in found):  # such as another number of detections
        return Outcome()
    return Outcome(None, max(f.max_abs or 0 for f in found), max(f.relative or 0 for f in found))


def _is_finite(outputs: Outputs) -> bool:
    return all(np.isfinite(array).all() for array in outputs.values() if array.dtype.kind == "f")


reference, with_branches, check = run_reference, add_branch_outputs, check_candidate

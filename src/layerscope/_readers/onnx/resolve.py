"""Finds shapes: by inference, then by what the file declares, then by running the model once."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from layerscope._onnx.dtypes import declared_dims
from layerscope._readers.onnx import ports
from layerscope._readers.onnx.arrays import make_feeds, port_array
from layerscope._readers.onnx.families import RANDOM
from layerscope._readers.onnx.observe import observe
from layerscope._readers.onnx.ports import Binding
from layerscope._readers.onnx.values import SMALL, Result, Value
from layerscope._readers.onnx.walk import Program, ShapeError, Walk
from layerscope._records import Shape
from layerscope._request import InputSpec

_GENERATED_BRANCHES = (
    "Generated input values chose the branches and loops that were timed and counted. Real data "
    "may choose others: give it with --input FILE.npz."
)
_NOT_FOLLOWED = (
    "A branch or loop depends on values that could not be followed, so the counts may be for "
    "other work than was timed."
)
_RANDOM_SIZES = "The model draws random numbers, so these sizes may differ in every run."
_PROFILED_RUN = (
    "The shapes from {} on differ between runs. The counts and the layers' times are of one "
    "profiled run, and the latency is over runs of all sizes."
)


class Resolution(NamedTuple):
    walk: Walk
    notes: list[str]
    warnings: list[str]


def resolve(
    program: Program, binding: Binding, timed: bool, observed: Mapping[str, Shape]
) -> Resolution:
    """Find the shapes, branches and loops. A model that is `timed` follows the values it is fed.

    `observed` has the shapes that a profiler saw, for a model whose sizes vary between runs.
    """
    walk = Walk(program, input_values(binding))
    real_data = bool(binding.specs) and all(s.data is not None for s in binding.specs.values())
    unbounded = {step.node for step in walk.steps if step.kind == "unknown"}
    assumes = any(note.assumed for note in walk.notes)
    if timed and assumes:
        binding = _with_fed_values(binding)
        walk = Walk(program, input_values(binding))
    hints = {name: Result(shape, 0) for name, shape in observed.items()}
    if (seen := _walk_with_hints(walk, binding, hints)) is not walk and seen.resolved:
        found = Resolution(seen, [], [_PROFILED_RUN.format(_first_hinted_node(seen))])
    else:
        found = _resolve(walk, binding, real_data, follow=real_data or (timed and assumes))
    if timed and any(note.assumed for note in found.walk.notes):
        found.warnings.append(_NOT_FOLLOWED)
    elif timed and assumes and not real_data:
        found.warnings.append(_GENERATED_BRANCHES)
    if found.walk.hinted and not observed and any(s.node.op in RANDOM for s in walk.steps):
        found.warnings.append(_RANDOM_SIZES)
    for step in found.walk.steps if unbounded and not real_data else ():
        if step.node in unbounded and step.node.op == "Loop":
            step.kind = "unknown"  # generated values do not tell how long it really runs
    return found


def _with_fed_values(binding: Binding) -> Binding:
    """Give each input the values that a runtime gets for it."""
    specs = dict(binding.specs)
    for name, array in make_feeds(binding).items():
        if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
            specs[name] = replace(specs[name], data=array)
    return replace(binding, specs=specs)


def _resolve(walk: Walk, binding: Binding, real_data: bool, follow: bool) -> Resolution:
    guessed = follow and any(note.assumed for note in walk.notes)
    if walk.resolved and not guessed:
        return Resolution(walk, [], [])
    declared = {} if walk.inference_error else dict(_declared_shapes(walk, binding))
    filled = _walk_with_hints(walk, binding, declared)
    if filled is walk or _is_stale(declared, filled):
        declared, filled = {}, walk
    # A run settles an operator that merely lacks a rule here. Where sizes depend on values,
    # generated ones may be wrong, so the file's own shapes come first.
    trust_run = follow or any(node.domain for node in filled.hinted[:1])
    seen = observe(walk, binding) if trust_run or not filled.resolved else {}
    clash = any(seen.get(name, old).shape != old.shape for name, old in declared.items())
    if (trust_run or not clash) and (ran := _walk_with_hints(walk, binding, seen)) is not walk:
        return _from_run(ran, real_data)
    if walk.inference_error:
        raise walk.inference_error
    if not filled.hinted:
        return Resolution(walk, [], [])
    start = _first_hinted_node(filled)
    note = f"The shapes from {start} on could not be inferred, so the file's own are used."
    return Resolution(filled, [note], [])


def _from_run(walk: Walk, real_data: bool) -> Resolution:
    if not walk.hinted:
        data = "the data given" if real_data else "generated values"
        note = f"The model was run once on {data} to follow its branches and loops."
        return Resolution(walk, [note] if walk.notes else [], [])
    text = f"The shapes from {_first_hinted_node(walk)} on come from running the model once"
    if real_data:
        return Resolution(walk, [f"{text} on the data given."], [])
    advice = "If they depend on the data, so do the counts: give real data with --input FILE.npz."
    return Resolution(walk, [], [f"{text} on generated values. {advice}"])


def _first_hinted_node(walk: Walk) -> str:
    return f"the {walk.hinted[0].op} node {walk.hinted[0].name}"


def _walk_with_hints(walk: Walk, binding: Binding, hints: dict[str, Result]) -> Walk:
    try:
        return Walk(walk.program, input_values(binding), hints) if hints else walk
    except ShapeError:
        return walk


def input_values(binding: Binding) -> list[Value]:
    values = []
    for port in binding.ports:
        spec = binding.specs.get(port.name)
        if spec is None:
            values.append(Value(port.name, None, port.type_code))
        elif port.is_tensor:
            values.append(_input_value(port, port.name, spec))
        else:
            items = [_input_value(port, f"{port.name}[{n}]", s) for n, s in enumerate(spec.items)]
            values.append(Value(port.name, None, port.type_code, items=tuple(items)))
    return values


def _input_value(port: ports.Port, name: str, spec: InputSpec) -> Value:
    value = Value(name, spec.shape, port.type_code)
    if spec.data is not None and prod(spec.shape) <= SMALL:
        data = port_array(port, spec)
        value.data = data if data.dtype.kind in "biuf" else None
    return value


def _is_stale(declared: dict[str, Result], walk: Walk) -> bool:
    """Whether a declared shape is wrong, in which case none of them is trusted."""
    return walk.inference_error is not None or any(
        name in walk.scope and walk.scope[name].shape not in (None, stated.shape)
        for name, stated in declared.items()
    )


def _declared_shapes(walk: Walk, binding: Binding) -> Iterator[tuple[str, Result]]:
    """Yield the shapes that the file declares, except fixed ones from another input size."""
    resized = any(
        isinstance(dim, str) and size != 1
        for port in ports.declared_ports(walk.program.model.graph)
        for dim, size in zip(port.dims or ("?",), binding.dims(port), strict=False)
    )
    graph = walk.program.model.graph
    for info in (*graph.value_info, *graph.output):
        tensor = info.type.tensor_type
        if (dims := declared_dims(tensor)) is None:
            continue
        sizes = [binding.symbols.get(dim, -1) if isinstance(dim, str) else dim for dim in dims]
        if min(sizes, default=0) >= 0 and not (resized and dims and list(dims) == sizes):
            yield info.name, Result(tuple(sizes), tensor.elem_type)

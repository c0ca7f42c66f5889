"""From a walk through the model to a Graph."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import onnx

from layerscope._onnx.dtypes import DTYPES
from layerscope._onnx.nodes import Names, name_in_callers
from layerscope._readers.onnx import ports, weights
from layerscope._readers.onnx.control import FLOWS
from layerscope._readers.onnx.decoding import next_token
from layerscope._readers.onnx.families import MEASURES
from layerscope._readers.onnx.operators import describe
from layerscope._readers.onnx.paths import find_paths
from layerscope._readers.onnx.resolve import resolve
from layerscope._readers.onnx.values import ACTIVE, FIXED, Operands, Step, Value
from layerscope._readers.onnx.walk import Program, Walk
from layerscope._records import DecodeStep, Graph, Op, Role, Tensor, Weight
from layerscope._request import Loaded

MAX_NOTES = 8


def build_graph(model: onnx.ModelProto, path: Path, loaded: Loaded, *, values: bool) -> Graph:
    program = Program(model, path)
    binding = ports.bind(model.graph, loaded.source)
    ports.require_sizes(binding)
    timed = loaded.to_run and not values  # listing weights also loads a model as if to run it
    walk, notes, warnings = resolve(program, binding, timed, loaded.observed_shapes)
    walk.steps = _delay_weight_steps(walk.steps)
    usages = weights.usages(walk.steps)
    stored = weights.find_weights(walk, usages)
    names = _step_names(walk)
    paths, modules = find_paths(walk.steps, names, stored)
    tensors = _Tensors(walk, stored)

    listed = []
    for value, weight in stored.items():
        user = usages[value].step if value in usages else None
        weight = replace(weight, name=tensors[value].name, path=paths[user] if user else "")
        listed.append(weights.with_values(weight, value, path) if values else weight)
    for step in walk.steps:
        if step.node.domain == "ai.onnx.ml":
            listed += weights.attribute_weights(step, names[step], paths[step], values)
    return Graph(
        name=path.name,
        framework="onnx",
        ops=tuple([tensors.op(step, names[step], paths[step]) for step in walk.steps]),
        inputs=tensors.of(walk.inputs),
        outputs=tensors.of(walk.outputs),
        weights=tuple(listed),
        modules=modules,
        decode=_decode_step(walk, stored),
        notes=(*binding.notes, *notes, *_flow_notes(walk)),
        warnings=tuple(warnings),
    )


def _delay_weight_steps(steps: list[Step]) -> list[Step]:
    """Move work on weights alone, which exporters put first, to where its result is needed.

    Layers are listed in the order that they run, so that work would otherwise shuffle them.
    """
    needed_at: dict[Value, int] = {}
    order = list(range(len(steps)))
    for index in reversed(order[:]):
        results = [value for value in steps[index].outputs if value]
        if results and all(value.level == FIXED for value in results):
            order[index] = min([needed_at[v] for v in results if v in needed_at], default=index)
        for value in steps[index].inputs:
            if value and value.level == FIXED:
                needed_at[value] = min(order[index], needed_at.get(value, len(steps)))
    return [steps[index] for index in sorted(range(len(steps)), key=order.__getitem__)]


def _decode_step(prompt: Walk, stored: Mapping[Value, Weight]) -> DecodeStep | None:
    if (step := next_token(prompt)) is None:
        return None
    context, walk = step
    tensors = _Tensors(walk, stored)
    ops = tuple([tensors.op(s, name, "") for s, name in _step_names(walk).items()])
    cache = tensors.of([value for value in walk.inputs if ports.CACHE_INPUT.match(value.name)])
    return DecodeStep(context, ops, cache)


def _step_names(walk: Walk) -> dict[Step, str]:
    """Name each step. A node in a subgraph or function is also named after its caller."""
    names = Names(node.name for node in walk.program.main.nodes)
    return {
        step: names.claim(name_in_callers(step.node, step.callers))
        if step.callers
        else step.node.name
        for step in walk.steps
    }


def _flow_notes(walk: Walk) -> list[str]:
    notes = sorted(dict.fromkeys(walk.notes), key=lambda note: not note.assumed)
    texts, rest = [note.text for note in notes[:MAX_NOTES]], notes[MAX_NOTES:]
    if rest:
        assumed = sum(note.assumed for note in rest)
        texts.append(f"{len(rest)} more branches and loops were followed, {assumed} by assumption.")
    return texts


class _Tensors(dict[Value, Tensor]):
    """Makes each value's Tensor on first use, under a name that no other has."""

    def __init__(self, walk: Walk, stored: Mapping[Value, Weight]) -> None:
        self._main, self._names = walk.scope, Names(walk.scope)
        self._weights, self._observed = set(stored), set(walk.hinted)

    def __missing__(self, value: Value) -> Tensor:
        name = value.name if self._main.get(value.name) is value else self._names.claim(value.name)
        role: Role = "weight" if value in self._weights else "constant"
        if value.level == ACTIVE:
            role = "activation"
        base = self[value.base].name if value.base else None
        tensor = self[value] = Tensor(name, value.shape, DTYPES.get(value.dtype), role, base)
        return tensor

    def of(self, values: Operands, members: bool = True) -> tuple[Tensor, ...]:
        return tuple([self[value] for value in _flatten_sequences(values, members)])

    def op(self, step: Step, name: str, path: str) -> Op:
        kind, attrs = describe(step)
        if step.node.op in FLOWS:
            attrs = {**attrs, "has_body": True}
        if self._observed and step.node in self._observed:
            attrs = {**attrs, "observed": True}
        if not self._weights.isdisjoint(step.inputs) and step.node.op not in MEASURES:
            self._weights.update(v for v in step.outputs if v and v.level != ACTIVE)
        inputs, outputs = (self.of(side, kind != "view") for side in (step.inputs, step.outputs))
        if step.node.op == "SequenceAt":
            inputs += self.of([value and value.base for value in step.outputs])
        return Op(name, step.node.op, kind, path, inputs, outputs, attrs, step.repeat)


def _flatten_sequences(values: Operands, members: bool) -> Iterator[Value]:
    """Replace each sequence with its members, or leave it out if `members` is false."""
    for value in values:
        if value and value.items is None:
            yield value
        elif value and value.items and members:
            yield from value.items

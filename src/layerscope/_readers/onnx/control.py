"""If, Loop, Scan and SequenceMap: which subgraph runs, and how often."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from onnx import TensorProto

from layerscope._analysis.cost import Cost, cost
from layerscope._base.errors import LayerscopeError
from layerscope._base.units import plural
from layerscope._readers.onnx.operators import describe
from layerscope._readers.onnx.values import (
    MALFORMED,
    SIZED,
    Step,
    UnknownShapeError,
    Value,
    operand,
    shape_of,
)
from layerscope._records import Op, Tensor

if TYPE_CHECKING:
    from layerscope._readers.onnx.walk import Scope, Walk

MAX_VISITS = 100_000
"""Trips that differ from each other are followed one by one, up to this many nodes in all."""
_NO_LIMIT = 2**31 - 1  # exporters give a `while` loop the largest integer as its limit


class Note(NamedTuple):
    """`assumed` is false where the file and the shapes leave no choice."""

    text: str
    assumed: bool


class Pass(NamedTuple):
    """One walk through a subgraph."""

    steps: list[Step]
    outputs: list[Value]
    notes: list[Note]


def follow(walk: "Walk", step: Step, scope: "Scope") -> None:
    """Add the steps that the node's subgraphs take to the walk, and give `step` its outputs."""
    try:
        results = FLOWS[step.node.op](walk, step, scope)
    except (UnknownShapeError, *MALFORMED):
        step.kind, results = "unknown", []
    results += [Value("", None, 0)] * len(step.node.outputs)
    step.outputs = [
        replace(value, name=name, stored=None) if name else None
        for name, value in zip(step.node.outputs, results, strict=False)
    ]


def _scalar(value: Value | None) -> Any:
    return None if value is None or value.data is None else value.data.item()


def _view(value: Value, **changes: Any) -> Value:
    return replace(value, stored=None, base=value.base or value, **changes)


def _if(walk: "Walk", step: Step, scope: "Scope") -> list[Value]:
    node, condition = step.node, _scalar(step.inputs[0])
    sides = ("then", "else") if condition is None else ("then" if condition else "else",)
    passes, refusals = {}, []
    for side in sides:
        try:
            passes[side] = walk.enter(node, node.attrs[f"{side}_branch"], scope, ())
        except LayerscopeError as refusal:
            refusals.append(refusal)
    if not passes:
        raise refusals[0]
    side = max(passes, key=lambda side: _expense(passes[side]))
    walk.keep(passes[side])
    if condition is None:
        which = "only one that takes these shapes" if refusals else "costlier"
        text = f"depends on the data: its {side} branch, the {which}, was assumed"
    else:
        text = f"takes its {side} branch for these inputs"
    walk.notes.append(Note(f"The If node {node.name} {text}.", condition is None))
    step.inputs = [*step.inputs, *passes[side].outputs]
    return [_view(v, data=None if condition is None else v.data) for v in passes[side].outputs]


def _expense(done: Pass) -> tuple[int, ...]:
    """At equal MACs the larger results win, as what follows works on them. Unknown is larger."""
    costs = []
    for step in done.steps:
        kind, attrs = describe(step)
        inputs, outputs = (
            tuple(Tensor("", value.shape, None) for value in values if value)
            for values in (step.inputs, step.outputs)
        )
        op = Op("", step.node.op, kind, "", inputs, outputs, attrs, step.repeat)
        costs.append(cost(op) or Cost(0, 0))
    macs, flops = sum(one.macs for one in costs), sum(one.flops for one in costs)
    return macs, not _is_resolved(done), sum(value.elements or 0 for value in done.outputs), flops


class _Loop:
    """The trips of one Loop. `passes` pairs each walk of the body with how often it repeats."""

    def __init__(self, walk: "Walk", step: Step, scope: "Scope") -> None:
        self.walk, self.node, self.scope = walk, step.node, scope
        self.state = [value for value in step.inputs[2:] if value]
        limit, condition = _scalar(step.inputs[0]), operand(step.inputs, 1)
        self.limit = None if limit is None or limit >= _NO_LIMIT else max(limit, 0)
        if _scalar(condition) is False:
            self.limit = 0
        self.conditional = condition is not None
        self.assumed = any(value and value.data is None for value in step.inputs[:2])
        self.unfinished = False
        self.passes: list[tuple[Pass, int]] = []
        self.trips = 0
        self.any_trip = self._trip(None)
        self._count()

    def _trip(self, number: int | None) -> Pass:
        """With no number, nothing is known but shapes, so what follows holds for any trip."""
        data = None if number is None else np.array(number)
        counter = Value("trip", (), TensorProto.INT64, SIZED, data)
        going = Value("going", (), TensorProto.BOOL, SIZED, np.array(True))
        state = [_view(v, data=None) for v in self.state] if number is None else self.state
        body = self.node.attrs["body"]
        return self.walk.enter(self.node, body, self.scope, [counter, going, *state])

    def _goes_on(self, done: Pass) -> Any:
        return _scalar(done.outputs[0]) if self.conditional else True

    def _is_steady(self, done: Pass) -> bool:
        return _layout(self.state) == _layout(done.outputs[1:][: len(self.state)])

    def _take(self, done: Pass, times: int) -> None:
        self.passes.append((done, times))
        self.state, self.trips = done.outputs[1:][: len(self.state)], self.trips + times

    def _count(self) -> None:
        """Follows trip after trip, until the rest are known to be alike and to reach the limit."""
        general = self.any_trip
        certain = _is_resolved(general) and not any(note.assumed for note in general.notes)
        alike = certain and self._is_steady(general)
        to_limit = self._goes_on(general) is True
        while self.limit is None or self.trips < self.limit:
            if self.limit and to_limit and alike:
                self._take(general, self.limit - self.trips)
                break
            if self.trips and self.walk.visits > MAX_VISITS:
                self.unfinished = True
                break
            done = self._trip(self.trips)
            if not _is_resolved(done) and self._is_steady(done):  # more trips would tell no more
                general = self._trip(None)
                alike = self._is_steady(general)
            self._take(done, 1)
            if (goes_on := self._goes_on(done)) is False:
                break
            if goes_on is None or (to_limit and self.limit is None):
                self.assumed = to_limit = True
                if self.limit is None:
                    break

    def note(self) -> Note:
        trips = plural(self.trips, "trip")
        if self.unfinished:
            text = f"is too long to follow: only {trips} were counted"
        elif self.assumed:
            bound = ", its limit" if self.trips == self.limit else ""
            text = f"depends on the data: it was assumed to make {trips}{bound}"
        else:
            text = f"makes {trips}"
        return Note(f"The Loop node {self.node.name} {text}.", self.assumed or self.unfinished)


def _is_resolved(done: Pass) -> bool:
    return all(value.resolved for step in done.steps for value in step.outputs if value)


def _layout(values: Sequence[Value]) -> list[Any]:
    return [v.shape if v.items is None else _layout(v.items) for v in values]


def _loop(walk: "Walk", step: Step, scope: "Scope") -> list[Value]:
    """A result whose shape depends on the number of trips is unknown if that was assumed."""
    loop = _Loop(walk, step, scope)
    _keep_merged(walk, loop.passes)
    walk.notes.append(note := loop.note())
    if loop.unfinished:
        step.kind = "unknown"
    start, results = [value for value in step.inputs[2:] if value], []
    for first, last in zip(start, loop.state, strict=True):
        if not note.assumed:
            results.append(replace(last, base=None))
        elif _layout([first]) == _layout([last]):
            results.append(replace(last, base=None, data=None))
        else:
            results.append(Value("", None, last.dtype))
    sample = loop.passes[0][0] if loop.passes else loop.any_trip
    for value in sample.outputs[1 + len(start) :]:
        shape = None if note.assumed or value.shape is None else (loop.trips, *value.shape)
        results.append(Value("", shape, value.dtype))
    step.inputs = [*step.inputs, *(sample.outputs[1:] if loop.passes else ())]
    return results


def _keep_merged(walk: "Walk", passes: Sequence[tuple[Pass, int]]) -> None:
    """A node that meets the same shapes on several trips is one step that repeats."""
    merged: dict[Any, Step] = {}
    for done, times in passes:
        for step in done.steps:
            shapes = [value and value.shape for value in (*step.inputs, *step.outputs)]
            key = (step.node, step.callers, repr(describe(step)), *shapes)
            if key in merged:
                merged[key].repeat += step.repeat * times
            else:
                merged[key] = replace(step, repeat=step.repeat * times)
    notes = dict.fromkeys(note for done, _ in passes for note in done.notes)
    walk.keep(Pass(list(merged.values()), [], list(notes)))


def _scan(walk: "Walk", step: Step, scope: "Scope") -> list[Value]:
    node, attrs, count = step.node, step.node.attrs, step.node.attrs["num_scan_inputs"]
    batched = step.opset < 9  # the first Scan took lengths first, and a batch in every operand
    operands = [value for value in step.inputs[batched:] if value]
    batch = shape_of(operands)[:batched]
    operands = [_view(v, shape=shape_of([v])[batched:], data=None) for v in operands]
    states, slices, length = operands[:-count], [], 0
    axes = attrs.get("scan_input_axes") or (0,) * count
    for value, axis in zip(operands[-count:], axes, strict=True):
        shape = list(shape_of([value]))
        length = shape.pop(axis)
        slices.append(_view(value, shape=tuple(shape)))
    done = walk.enter(node, attrs["body"], scope, states + slices)
    trips = length * (batch[0] if batch else 1)
    _keep_merged(walk, [(done, trips)])
    walk.notes.append(Note(f"The Scan node {node.name} makes {plural(trips, 'trip')}.", False))

    results = []
    for place, value in enumerate(done.outputs, -len(states)):
        shape = list(value.shape or ())
        if place >= 0:
            axis = attrs["scan_output_axes"][place] if "scan_output_axes" in attrs else 0
            shape.insert(range(len(shape) + 1)[axis], length)
        results.append(Value("", None if value.shape is None else (*batch, *shape), value.dtype))
    step.inputs = [*step.inputs, *done.outputs]
    return results


def _sequence_map(walk: "Walk", step: Step, scope: "Scope") -> list[Value]:
    node, operands = step.node, [value for value in step.inputs if value]
    if operands[0].items is None:
        raise UnknownShapeError
    passes = [
        walk.enter(
            node, node.attrs["body"], scope, [v.items[n] if v.items else v for v in operands]
        )
        for n in range(len(operands[0].items))
    ]
    for done in passes:
        walk.keep(done)
    columns = zip(*[done.outputs for done in passes], strict=True)
    return [Value("", None, items[0].dtype, items=items) for items in columns]


FLOWS: Mapping[str, Callable[["Walk", Step, "Scope"], list[Value]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}

"""If, Loop, Scan and SequenceMap: which subgraph runs, and how often."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from onnx import GraphProto, TensorProto

from layerscope._analysis.cost import Cost, cost
from layerscope._base.errors import LayerscopeError
from layerscope._base.units import plural
from layerscope._onnx.nodes import Node
from layerscope._readers.onnx.operators import describe
from layerscope._readers.onnx.values import (
    MALFORMED,
    SIZED,
    Operands,
    Scope,
    Step,
    UnknownShapeError,
    Value,
    operand,
    shape_of,
)
from layerscope._records import Op, Shape, Tensor

MAX_VISITS = 100_000
"""Trips that differ from each other are followed one by one, up to this many nodes in all."""
_NO_LIMIT = 2**31 - 1  # exporters give a `while` loop the largest integer as its limit


class Note(NamedTuple):
    """A note on a branch or loop. It is `assumed` unless the file and the shapes decide it."""

    text: str
    assumed: bool


class SubgraphRun(NamedTuple):
    """One walk through a subgraph."""

    steps: list[Step]
    outputs: list[Value]
    notes: list[Note]


class Walker(Protocol):
    """What control flow needs from the walk that reaches it."""

    notes: list[Note]
    visits: int

    def enter(
        self, caller: Node, graph: GraphProto, outer: Scope | None, inputs: Operands
    ) -> SubgraphRun: ...

    def keep(self, run: SubgraphRun) -> None: ...


def run_subgraphs(walk: Walker, step: Step, scope: Scope) -> None:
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


def _scalar(value: Value | None) -> int | None:
    return None if value is None or value.data is None else value.data.item()


def _view(value: Value, shape: Shape | None, *, with_data: bool = False) -> Value:
    data = value.data if with_data else None
    return replace(value, shape=shape, data=data, stored=None, base=value.base or value)


def _if(walk: Walker, step: Step, scope: Scope) -> list[Value]:
    node, condition = step.node, _scalar(step.inputs[0])
    sides = ("then", "else") if condition is None else ("then" if condition else "else",)
    passes, errors = {}, []
    for side in sides:
        try:
            passes[side] = walk.enter(node, node.attrs[f"{side}_branch"], scope, ())
        except LayerscopeError as error:
            errors.append(error)
    if not passes:
        raise errors[0]
    side = max(passes, key=lambda side: _branch_cost(passes[side]))
    walk.keep(passes[side])
    if condition is None:
        if any(_is_uncounted(run) for name, run in passes.items() if name != side):
            step.kind = "unknown"  # the other branch may cost more
        which = "only one that takes these shapes" if errors else "costlier"
        text = f"depends on the data: its {side} branch, the {which}, was assumed"
    else:
        text = f"takes its {side} branch for these inputs"
    walk.notes.append(Note(f"The If node {node.name} {text}.", condition is None))
    step.inputs = [*step.inputs, *passes[side].outputs]
    return [_view(v, v.shape, with_data=condition is not None) for v in passes[side].outputs]


def _is_uncounted(run: SubgraphRun) -> bool:
    return any(describe(step)[0] == "unknown" for step in run.steps)


def _branch_cost(run: SubgraphRun) -> tuple[int, ...]:
    """Rank a branch by its MACs, then by the size of its results. An unknown size is largest."""
    costs = []
    for step in run.steps:
        kind, attrs = describe(step)
        inputs, outputs = (
            tuple(Tensor("", value.shape, None) for value in values if value)
            for values in (step.inputs, step.outputs)
        )
        op = Op("", step.node.op, kind, "", inputs, outputs, attrs, step.repeat)
        costs.append(cost(op) or Cost(0, 0))
    macs, flops = sum(part.macs for part in costs), sum(part.flops for part in costs)
    return macs, not _is_resolved(run), sum(value.elements or 0 for value in run.outputs), flops


class _Loop:
    """The trips of one Loop. `passes` pairs each walk of the body with how often it repeats."""

    def __init__(self, walk: Walker, step: Step, scope: Scope) -> None:
        self.walk, self.node, self.scope = walk, step.node, scope
        self.state = [value for value in step.inputs[2:] if value]
        limit, condition = _scalar(step.inputs[0]), operand(step.inputs, 1)
        self.limit = None if limit is None or limit >= _NO_LIMIT else max(limit, 0)
        if _scalar(condition) is False:
            self.limit = 0
        self.conditional = condition is not None
        self.assumed = any(value and value.data is None for value in step.inputs[:2])
        self.unfinished = self.unbounded = False
        self.passes: list[tuple[SubgraphRun, int]] = []
        self.trips = 0
        self.any_trip = self._walk_trip(None)
        self._count_trips()

    def _walk_trip(self, number: int | None) -> SubgraphRun:
        """Walk the body once. With no trip number only shapes are used, so it fits any trip."""
        data = None if number is None else np.array(number)
        counter = Value("trip", (), TensorProto.INT64, SIZED, data)
        going = Value("going", (), TensorProto.BOOL, SIZED, np.array(True))
        state = [_view(v, v.shape) for v in self.state] if number is None else self.state
        body = self.node.attrs["body"]
        return self.walk.enter(self.node, body, self.scope, [counter, going, *state])

    def _continues(self, run: SubgraphRun) -> int | None:
        return _scalar(run.outputs[0]) if self.conditional else True

    def _is_steady(self, run: SubgraphRun) -> bool:
        return _layout(self.state) == _layout(run.outputs[1:][: len(self.state)])

    def _add_trips(self, run: SubgraphRun, times: int) -> None:
        self.passes.append((run, times))
        self.state, self.trips = run.outputs[1:][: len(self.state)], self.trips + times

    def _count_trips(self) -> None:
        """Follow the trips one by one, until the remaining ones are known to be all the same."""
        general = self.any_trip
        certain = _is_resolved(general) and not any(note.assumed for note in general.notes)
        alike = certain and self._is_steady(general)
        to_limit = self._continues(general) is True
        while self.limit is None or self.trips < self.limit:
            if self.limit and to_limit and alike:
                self._add_trips(general, self.limit - self.trips)
                break
            if self.trips and self.walk.visits > MAX_VISITS:
                self.unfinished = True
                break
            run = self._walk_trip(self.trips)
            if not _is_resolved(run) and self._is_steady(run):  # more trips would tell no more
                general = self._walk_trip(None)
                alike = self._is_steady(general)
            self._add_trips(run, 1)
            if (continues := self._continues(run)) is False:
                break
            if continues is None or (to_limit and self.limit is None):
                self.assumed = to_limit = True
                if self.limit is None:
                    self.unbounded = True
                    break

    def note(self) -> Note:
        trips = plural(self.trips, "trip")
        if self.unfinished:
            text = f"is too long to follow: only {trips} were counted"
        elif self.assumed:
            bound = ", its limit" if self.trips == self.limit else ""
            bound = ", and may make more" if self.unbounded else bound
            text = f"depends on the data: it was assumed to make {trips}{bound}"
        else:
            text = f"makes {trips}"
        return Note(f"The Loop node {self.node.name} {text}.", self.assumed or self.unfinished)


def _is_resolved(run: SubgraphRun) -> bool:
    return all(value.resolved for step in run.steps for value in step.outputs if value)


def _layout(values: Sequence[Value]) -> list[object]:
    return [v.shape if v.items is None else _layout(v.items) for v in values]


def _loop(walk: Walker, step: Step, scope: Scope) -> list[Value]:
    """Run a Loop. A shape that depends on an assumed number of trips stays unknown."""
    loop = _Loop(walk, step, scope)
    _keep_merged(walk, loop.passes)
    walk.notes.append(note := loop.note())
    if loop.unfinished or loop.unbounded:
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


def _keep_merged(walk: Walker, passes: Sequence[tuple[SubgraphRun, int]]) -> None:
    """Add the trips to the walk. Steps with the same node and shapes become one that repeats."""
    merged: dict[object, Step] = {}
    for run, times in passes:
        for step in run.steps:
            shapes = [value and value.shape for value in (*step.inputs, *step.outputs)]
            key = (step.node, step.callers, repr(describe(step)), *shapes)
            if key in merged:
                merged[key].repeat += step.repeat * times
            else:
                merged[key] = replace(step, repeat=step.repeat * times)
    notes = dict.fromkeys(note for run, _ in passes for note in run.notes)
    walk.keep(SubgraphRun(list(merged.values()), [], list(notes)))


def _scan(walk: Walker, step: Step, scope: Scope) -> list[Value]:
    node, attrs, count = step.node, step.node.attrs, step.node.attrs["num_scan_inputs"]
    batched = step.opset < 9  # the first Scan took lengths first, and a batch in every operand
    operands = [value for value in step.inputs[batched:] if value]
    batch = shape_of(operands)[:batched]
    operands = [_view(v, shape_of([v])[batched:]) for v in operands]
    states, slices, length = operands[:-count], [], 0
    axes = attrs.get("scan_input_axes") or (0,) * count
    for value, axis in zip(operands[-count:], axes, strict=True):
        shape = list(shape_of([value]))
        length = shape.pop(axis)
        slices.append(_view(value, tuple(shape)))
    run = walk.enter(node, attrs["body"], scope, states + slices)
    trips = length * (batch[0] if batch else 1)
    _keep_merged(walk, [(run, trips)])
    walk.notes.append(Note(f"The Scan node {node.name} makes {plural(trips, 'trip')}.", False))

    results = []
    for index, value in enumerate(run.outputs, -len(states)):
        shape = list(value.shape or ())
        if index >= 0:
            axis = attrs["scan_output_axes"][index] if "scan_output_axes" in attrs else 0
            shape.insert(range(len(shape) + 1)[axis], length)
        results.append(Value("", None if value.shape is None else (*batch, *shape), value.dtype))
    step.inputs = [*step.inputs, *run.outputs]
    return results


def _sequence_map(walk: Walker, step: Step, scope: Scope) -> list[Value]:
    node, operands = step.node, [value for value in step.inputs if value]
    if operands[0].items is None:
        raise UnknownShapeError
    passes = [
        walk.enter(
            node, node.attrs["body"], scope, [v.items[n] if v.items else v for v in operands]
        )
        for n in range(len(operands[0].items))
    ]
    for run in passes:
        walk.keep(run)
    columns = zip(*[run.outputs for run in passes], strict=True)
    return [Value("", None, items[0].dtype, items=items) for items in columns]


FLOWS: Mapping[str, Callable[[Walker, Step, Scope], list[Value]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}

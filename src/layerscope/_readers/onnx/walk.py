"""Follows shapes, and the small values that they depend on, through a graph."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from layerscope._base.errors import LayerscopeError
from layerscope._onnx.nodes import Node, check_count, in_running_order, named_nodes
from layerscope._readers.onnx import control, stored
from layerscope._readers.onnx.families import MEASURES, RANDOM, RESHAPES
from layerscope._readers.onnx.functions import instance, local_functions
from layerscope._readers.onnx.inference import Inference
from layerscope._readers.onnx.values import (
    ACTIVE,
    FIXED,
    SIZED,
    UNKNOWN,
    DisputedError,
    Operands,
    RejectedError,
    Result,
    Scope,
    Step,
    Value,
)

MAX_SIZES = 16
"""A tensor that is made from shapes alone is an activation if it has more elements."""


class ShapeError(LayerscopeError):
    """The model's operators reject the shapes that reach them."""


@dataclass(frozen=True)
class Body:
    """A graph, prepared once however often it runs. Its Constant nodes are among `stored`."""

    graph: onnx.GraphProto
    nodes: list[Node]
    stored: dict[str, Value]
    constants: frozenset[Value]


class Program:
    """The parts of a model that are the same for every walk."""

    def __init__(self, model: onnx.ModelProto, path: Path) -> None:
        self.model, self.path = model, path
        self.functions = local_functions(model)
        self.bodies: dict[int, Body] = {}
        self.main = self.body(model.graph)
        self._inferences: dict[object, Inference] = {}
        self._instances: dict[object, onnx.GraphProto] = {}

    def body(self, graph: onnx.GraphProto) -> Body:
        if id(graph) not in self.bodies:
            nodes = in_running_order(named_nodes(graph.node))
            constants = [stored.constant(n, self.path) for n in nodes if n.op == "Constant"]
            held = {v.name: v for v in stored.initializers(graph, self.path) + constants}
            nodes = [node for node in nodes if node.op != "Constant"]
            self.bodies[id(graph)] = Body(graph, nodes, held, frozenset(constants))
            for inner in [inner for node in nodes if node.attrs for inner in node.graphs]:
                self.body(inner)  # a subgraph that never runs still has its weights
        return self.bodies[id(graph)]

    def inference(self, imports: Iterable[onnx.OperatorSetIdProto]) -> Inference:
        opsets = {"": 1}
        for opset in (*self.model.opset_import, *imports):
            opsets["" if opset.domain == "ai.onnx" else opset.domain] = opset.version
        return self._inferences.setdefault(tuple(opsets.items()), Inference(opsets))

    def instance(self, function: onnx.FunctionProto, call: Node) -> onnx.GraphProto:
        key = (id(function), call.signature)
        if key not in self._instances:
            self._instances[key] = instance(function, call.proto)
        return self._instances[key]


class Walk:
    """One pass through a model. `hints` fill in what can't be worked out for the main graph."""

    def __init__(
        self, program: Program, inputs: Sequence[Value], hints: Mapping[str, Result] | None = None
    ) -> None:
        self.program, self.inputs, self.hints = program, inputs, hints or {}
        self.steps: list[Step] = []
        self.notes: list[control.Note] = []
        self.hinted: list[Node] = []
        self.callers: tuple[Node, ...] = ()
        self.visits = 0
        self.inference_error: ShapeError | None = None  # raised later, unless a real run succeeds
        self.inference = program.inference(())
        self.scope = Scope()
        self.scope.update((value.name, value) for value in inputs)
        self.outputs = self._run(program.main, self.scope)

    @property
    def resolved(self) -> bool:
        return all(value.resolved for step in self.steps for value in step.outputs if value)

    def enter(
        self, caller: Node, graph: onnx.GraphProto, outer: Scope | None, inputs: Operands
    ) -> control.SubgraphRun:
        """Walk a subgraph. Its steps and notes are returned, and `keep` adds them to this walk."""
        check_count(self.visits - control.MAX_VISITS)
        scope = Scope(outer)
        pairs = zip(graph.input, inputs, strict=False)
        scope.update((port.name, value) for port, value in pairs if value)
        before = self.steps, self.notes, self.callers
        self.steps, self.notes, self.callers = [], [], (*self.callers, caller)
        try:
            absent = {port.name for port in graph.input} - scope.keys()
            outputs = self._run(self.program.body(graph), scope, absent)
            return control.SubgraphRun(self.steps, outputs, self.notes)
        finally:
            self.steps, self.notes, self.callers = before

    def keep(self, run: control.SubgraphRun) -> None:
        self.steps += run.steps
        self.notes += run.notes
        check_count(len(self.steps))

    def _run(self, body: Body, scope: Scope, absent: Iterable[str] = ()) -> list[Value]:
        scope.update(body.stored)
        self.visits += len(body.nodes) + 1
        left_out, functions = {"", *absent}, self.program.functions
        for node in body.nodes:
            inputs = [None if name in left_out else scope[name] for name in node.inputs]
            key = functions and (node.proto.domain, node.proto.op_type, node.proto.overload)
            if key and key in functions:
                outputs = self._run_function(functions[key], node, inputs)
            elif node.op in control.FLOWS:
                outputs = self._run_control_flow(node, inputs, scope)
            else:
                outputs = self._run_operator(node, inputs)
            for name, value in zip(node.outputs, outputs, strict=False):
                if value:
                    scope[name] = value
                    if self.hints and not self.callers:
                        self._take_hint(node, name, value)
        return [scope[port.name] for port in body.graph.output]

    def _run_operator(self, node: Node, inputs: Operands) -> Operands:
        try:
            results = self.inference.results(node, inputs)
        except RejectedError as error:
            if self.callers or not isinstance(error, DisputedError):
                raise self._shape_error(node, inputs, error) from error
            self.inference_error = self.inference_error or self._shape_error(node, inputs, error)
            results = [UNKNOWN] * len(node.outputs)
        level = max([value.level for value in inputs if value], default=FIXED)
        if node.op in RANDOM or node.op in MEASURES:
            level = ACTIVE if node.op in RANDOM else SIZED
        outputs = [
            Value(name, out.shape, out.dtype, level, out.data, out.items) if name else None
            for name, out in zip(node.outputs, results, strict=True)
        ]
        if outputs and (first := outputs[0]):
            if owner := results[0].base or _view_source(node, inputs, first):
                first.base, first.level = owner.base or owner, owner.level
            elif level == SIZED and node.op not in MEASURES:
                _mark_activations(outputs)
        self.steps.append(Step(node, inputs, outputs, self.inference.opsets[""], 1, self.callers))
        return outputs

    def _run_control_flow(self, node: Node, inputs: Operands, scope: Scope) -> Operands:
        step = Step(node, inputs, (), self.inference.opsets[""], 1, self.callers, "view")
        control.run_subgraphs(self, step, scope)
        self.steps.append(step)
        return step.outputs

    def _run_function(self, function: onnx.FunctionProto, node: Node, inputs: Operands) -> Operands:
        outer, self.inference = self.inference, self.program.inference(function.opset_import)
        try:
            run = self.enter(node, self.program.instance(function, node), None, inputs)
        finally:
            self.inference = outer
        self.keep(run)
        for name, value in zip(node.outputs, run.outputs, strict=False):
            if name and value.stored is None and value not in inputs:
                value.name = name
        return run.outputs

    def _take_hint(self, node: Node, name: str, value: Value) -> None:
        if (hint := self.hints.get(name)) is None:
            return
        if not value.resolved:
            value.shape, value.items = hint.shape, hint.items
            value.dtype = value.dtype or hint.dtype
            self.hinted += [node] * value.resolved
        if value.data is None:
            value.data = hint.data

    def _shape_error(self, node: Node, inputs: Operands, error: RejectedError) -> ShapeError:
        met = ", ".join(_format_shape(value) for value in inputs[:6] if value)
        given = ", ".join(f"{value.name}={_format_shape(value)}" for value in self.inputs[:4])
        declared = [port.type.tensor_type for port in self.program.model.graph.input]
        if all(tensor.HasField("shape") for tensor in declared) and all(
            dim.dim_value > 0 for tensor in declared for dim in tensor.shape.dim
        ):
            return ShapeError(
                f"The model fails on the input that it declares ({given}): the {node.op} node "
                f"{node.name} gets {met}, and {error}. Export the model again."
            )
        return ShapeError(
            f"The model rejects its input ({given}): the {node.op} node {node.name} gets {met}, "
            f"and {error}. Give the shape that the model was made for with --input, or export "
            "it again for this one."
        )


def _format_shape(value: Value) -> str:
    return "?" if value.shape is None else "x".join(map(str, value.shape)) or "scalar"


def _view_source(node: Node, inputs: Operands, result: Value) -> Value | None:
    source = inputs[0] if inputs else None
    if node.op in RESHAPES:
        return source
    return (
        source
        if node.op in ("Cast", "CastLike") and source and source.dtype == result.dtype
        else None
    )


def _mark_activations(outputs: Operands) -> None:
    for value in outputs:
        if value and value.items is None and (value.elements is None or value.elements > MAX_SIZES):
            value.level = ACTIVE

"""Times each operator of a .tflite model as a model of its own.

LiteRT's Python package has no profiler. Each operator gets the values that reach it in a real run.
"""

from __future__ import annotations

import copy
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, Callable

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from . import Json

if TYPE_CHECKING:
    from . import Array

_WARMUP_RUNS = 2
_CALLERS = (schema.BuiltinOptions.IfOptions, schema.BuiltinOptions.WhileOptions)


def time_operators(
    path: str, feeds: dict[int, Array], indices: list[int], runs: int, start: Callable[[bytes], Any]
) -> list[Json]:
    """Time the operators `indices` of the first subgraph. One that can't run alone is left out.

    `feeds` go by their tensors' numbers, and `start` makes an interpreter for a model's bytes.
    """
    content = Path(path).read_bytes()
    model = schema.ModelT.InitFromPackedBuf(content)
    for buffer in model.buffers:
        if buffer.offset > 1:  # a large model keeps its weights after the flatbuffer
            buffer.data = np.frombuffer(content, "uint8", buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    whole, operators = _run_whole(path, feeds), model.subgraphs[0].operators
    changing = {*feeds, *(number for index in indices for number in operators[index].outputs)}
    shapes = {entry["index"]: list(entry["shape"]) for entry in whole.get_tensor_details()}
    rows = []
    for index in indices:
        with suppress(RuntimeError, ValueError):
            packed, inputs = _extract(model, operators[index], changing, shapes, whole.get_tensor)
            rows.append({"index": index, "time_us": _time(start(packed), inputs, runs)})
    return rows


def _run_whole(path: str, feeds: dict[int, Array]) -> Any:
    interpreter = Interpreter(
        path,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    for number, array in feeds.items():
        interpreter.resize_tensor_input(number, array.shape)
    interpreter.allocate_tensors()
    for number, array in feeds.items():
        interpreter.set_tensor(number, array)
    interpreter.invoke()
    return interpreter


def _extract(
    model: Any,
    operator: Any,
    changing: set[int],
    shapes: dict[int, list[int]],
    value_of: Callable[[int], Array],
) -> tuple[bytes, dict[int, Array]]:
    """Return a model of one operator, and its inputs. What does not change becomes a constant."""
    part, graph, operator = copy.copy(model), schema.SubGraphT(), copy.copy(operator)
    calls_others = operator.builtinOptionsType in _CALLERS or operator.builtinOptions2Type
    part.subgraphs = [graph, *(model.subgraphs[1:] if calls_others else ())]
    part.buffers = list(model.buffers) if calls_others else [schema.BufferT()]
    part.signatureDefs = part.metadata = part.metadataBuffer = None
    graph.tensors, graph.operators, inputs = [], [operator], {}

    def add_tensor(number: int, is_input: bool = False) -> int:
        if number < 0:
            return number
        tensor = copy.copy(model.subgraphs[0].tensors[number])
        buffer = copy.copy(model.buffers[tensor.buffer])
        if buffer.data is None and not tensor.isVariable:
            tensor.shape, tensor.shapeSignature = shapes.get(number, tensor.shape), None
            if is_input and number in changing:
                inputs[len(graph.tensors)] = value_of(number)
            elif is_input:
                buffer.data = value_of(number).reshape(-1).view("uint8")
        tensor.buffer = len(part.buffers)
        part.buffers.append(buffer)
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    operator.inputs = [add_tensor(number, is_input=True) for number in operator.inputs]
    operator.outputs = graph.outputs = list(map(add_tensor, operator.outputs))
    if operator.intermediates is not None:
        operator.intermediates = list(map(add_tensor, operator.intermediates))
    graph.inputs = list(inputs)
    builder = flatbuffers.Builder()
    builder.Finish(part.Pack(builder), b"TFL3")
    return bytes(builder.Output()), inputs


def _time(interpreter: Any, inputs: dict[int, Array], runs: int) -> float:
    interpreter.allocate_tensors()
    for number, array in inputs.items():
        interpreter.set_tensor(number, array)
    times = []
    for _ in range(_WARMUP_RUNS + runs):
        begin = perf_counter_ns()
        interpreter.invoke()
        times.append(perf_counter_ns() - begin)
    return median(times[_WARMUP_RUNS:]) / 1000

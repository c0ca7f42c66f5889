"""A saved inference model, PIR or legacy. Nothing here needs Paddle."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path

from layerscope._analysis.weights import weight_values
from layerscope._base import units as units
from layerscope._base.errors import LayerscopeError, describe
from layerscope._base.files import check_input_file
from layerscope._readers.paddle import parameters, pir
from layerscope._readers.paddle.folding import SMALL
from layerscope._readers.paddle.geometry import MismatchError
from layerscope._readers.paddle.graph import build_ops
from layerscope._readers.paddle.nodes import UNRESOLVED, Value, values_in
from layerscope._readers.paddle.parameters import Extent
from layerscope._readers.paddle.ports import bind
from layerscope._readers.paddle.program import Program, variables
from layerscope._readers.paddle.walk import Walk
from layerscope._records import Graph, Module, Op, Weight, main_precision, storage_bytes
from layerscope._request import Array, InputSpec, Loaded, Port, Source, make_array
from layerscope._request.binding import make_feeds, require_sizes

MAX_PROGRAM_BYTES = 2**31

_STATISTICS = ("mean", "variance")
_UNNAMED = re.compile(r"eager_tmp|generated_tensor|auto_\d|.*\.tmp_\d")
"""Paddle names parameters after their layer, and any other tensor like this."""


def load(source: Source, *, run: bool) -> Loaded:
    path = Path(source.model)
    if source.args is not None or source.kwargs:
        raise LayerscopeError(
            "args= and kwargs= are for a layer. Give a saved model's inputs as shapes or arrays."
        )
    program = _read_program(path)
    notes = tuple(bind(_ports(program), source).notes)
    if run:
        parameters.extents(program, path)
    return Loaded(path.name, "paddle-inference", source, path, notes=notes)


def _damage_error(path: Path, error: BaseException) -> LayerscopeError:
    return LayerscopeError(
        f"{path} is a truncated or damaged Paddle model ({describe(error, 120)}). "
        "Save or download it again."
    )


def _read_program(path: Path) -> Program:
    content = check_input_file(path, "model", max_bytes=MAX_PROGRAM_BYTES).read_bytes()
    try:
        if content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
            program = pir.parse(content)
        else:
            from layerscope._readers.paddle import legacy

            program = legacy.parse(content)
        if not program.main.results:
            raise ValueError("it has no outputs")
        if any(
            program.declared[name].dims is None for name in (*program.main.inputs, *program.stored)
        ):
            raise ValueError("an input or a weight is not a dense tensor")
    except (*UNRESOLVED, RecursionError) as error:
        raise _damage_error(path, error) from error
    return program


def _ports(program: Program) -> list[Port]:
    declared = [(name, program.declared[name]) for name in program.main.inputs]
    return [Port.of(str(name), dims or (), dtype) for name, (dims, dtype) in declared]


def _specs(loaded: Loaded, program: Program) -> tuple[InputSpec, ...]:
    require_sizes(binding := bind(_ports(program), loaded.source))
    return tuple(binding.specs[port.name] for port in binding.ports)


def input_ports(loaded: Loaded) -> list[Port]:
    assert loaded.path
    return _ports(_read_program(loaded.path))


def feeds(loaded: Loaded) -> dict[str, Array]:
    assert loaded.path
    return make_feeds(bind(_ports(_read_program(loaded.path)), loaded.source))


def _array(spec: InputSpec, seed: int = 0) -> Array:
    array = make_array(spec, seed=seed)
    return array if spec.dtype in (None, "bfloat16", "float8") else array.astype(spec.dtype)


def precision(loaded: Loaded) -> str:
    """The dtype of most of the weights."""
    assert loaded.path
    program = _read_program(loaded.path)
    weights = map(program.declared.__getitem__, parameters.saved_names(program))
    return main_precision((dtype, prod(dims or ())) for dims, dtype in weights)


def read(loaded: Loaded, *, train: bool, values: bool) -> Graph:
    assert loaded.path
    if train:
        raise LayerscopeError(
            f"{loaded.name} was saved for inference, so it has no backward pass. "
            "Leave out --train, or give the layer that it was saved from."
        )
    program = _read_program(loaded.path)
    specs, (extents, warnings) = _specs(loaded, program), _extents(program, loaded.path, values)
    inputs = [_input(spec) for spec in specs]
    stored = dict(_stored_values(program, extents))
    resized = [
        p for p, spec in zip(_ports(program), specs, strict=True) if not p.accepts(spec.shape)
    ]
    walk = Walk(program, {**stored, **{v.name: v for v in inputs}}, as_saved=not resized)
    outputs = _run_walk(walk, program, loaded.path, inputs)
    ops, ins, outs = build_ops(walk.nodes, inputs, outputs)
    ops, modules = _assign_layers(ops)
    weights = _weights(program, stored, ops, extents if values else {})
    if resized:
        warnings += (
            f"The model was saved for the input {', '.join(map(str, resized))} only. It was "
            "counted at your size, but any size that is written into it stays as it was.",
        )
    warnings += tuple(walk.warnings)
    graph = Graph(loaded.name, "paddle", ops, ins, outs, weights, modules)
    return replace(graph, notes=tuple(walk.notes), warnings=warnings)


def _extents(
    program: Program, path: Path, needed: bool
) -> tuple[Mapping[str, Extent], tuple[str, ...]]:
    """Locate the weights. Counting needs none, so a damaged file of them only gets a warning."""
    try:
        return parameters.extents(program, path), ()
    except LayerscopeError as error:
        if needed:
            raise
        return {}, (str(error),) if parameters.weights_file(path).exists() else ()


def _input(spec: InputSpec) -> Value:
    known = spec.data is not None and prod(spec.shape) <= SMALL
    return Value(str(spec.name), spec.shape, spec.dtype, data=_array(spec) if known else None)


def _stored_values(program: Program, extents: Mapping[str, Extent]) -> Iterator[tuple[str, Value]]:
    """Yield the stored tensors. Small ones are read, because they may hold sizes."""
    saved, slots = set(parameters.saved_names(program)), _slots(program)
    for name in program.stored:
        dims, dtype = program.declared[name]
        sizes = dtype in ("int32", "int64") and prod(dims or ()) <= SMALL
        scale = name in slots and slots[name] <= {"quantization"}
        value = Value(name, dims, dtype, "weight" if name in saved and not scale else "constant")
        if min(dims or (0,)) < 0:
            value.shape, value.role = (0,), "constant"
        elif name in extents and (sizes or prod(dims or ()) <= 4):
            value.data = extents[name].array()
        yield name, value


def _slots(program: Program) -> dict[str, set[str]]:
    """What each stored tensor is taken as: "statistic", "quantization" or "other"."""
    slots: dict[str, set[str]] = {}
    for instruction in program.main.all_instructions():
        for slot, item in instruction.args.items():
            use = "other"
            if "batch_norm" in instruction.key and slot in _STATISTICS:
                use = "statistic"
            elif "quantize" in instruction.key and slot != "x":
                use = "quantization"
            for name in variables(item):
                slots.setdefault(name, set()).add(use)
    return slots


def _run_walk(walk: Walk, program: Program, path: Path, inputs: Sequence[Value]) -> list[Value]:
    try:
        return list(values_in(walk.run(program.main)))
    except MismatchError as error:
        given = ", ".join(f"{value.name}={units.shape(value.shape)}" for value in inputs)
        raise LayerscopeError(
            f"{path.name} can't take the input {given}: {error}. Give --input a shape that fits; "
            f"the model declares {', '.join(map(str, _ports(program)))}."
        ) from None
    except (*UNRESOLVED, RecursionError) as error:
        raise _damage_error(path, error) from error


def _assign_layers(ops: Sequence[Op]) -> tuple[tuple[Op, ...], tuple[Module, ...]]:
    """Make layers from a PIR file's class paths. Without them, each operator is a layer."""
    if not any(op.path for op in ops):
        return tuple(replace(op, path=_own_path(op)) for op in ops), ()
    parts = {tuple(op.path.split(".")) for op in ops if op.path}
    paths = sorted({path[:depth] for path in parts for depth in range(1, len(path) + 1)})
    modules = (Module(".".join(path), re.sub(r"_\d+$", "", path[-1])) for path in paths)
    return tuple(ops), tuple(modules)


def _own_path(op: Op) -> str:
    """Name an operator's layer after its weight, as in conv2d_3.w_0, or after the operator."""
    weights = (t.base or t.name for t in op.inputs if t.role == "weight")
    layer = next((name.rpartition(".")[0] for name in weights if "." in name), "")
    return (layer or op.name.replace(":", "#")).replace(".", "_")


def _weights(
    program: Program, stored: Mapping[str, Value], ops: Sequence[Op], extents: Mapping[str, Extent]
) -> tuple[Weight, ...]:
    """List the weights in the order of use. An unused one belongs to the model itself."""
    paths: dict[str, str] = {}
    for op in ops:
        for tensor in op.inputs:
            paths.setdefault(tensor.name, op.path)
    slots, weights = _slots(program), []
    for name in dict.fromkeys((*paths, *stored)):
        if (value := stored.get(name)) and value.role == "weight":
            dtype = value.dtype or "float32"
            counts = not re.match("b?float|int8|complex", dtype)
            buffer = counts or "statistic" in slots.get(name, ()) or bool(_UNNAMED.match(name))
            array = extents[name].array() if name in extents else None
            weights.append(
                Weight(
                    str(name),
                    paths.get(name, ""),
                    value.dims,
                    dtype,
                    storage_bytes(prod(value.dims), dtype) or 0,
                    buffer,
                    program.stored[name] and not buffer,
                    None if array is None else weight_values(array),
                )
            )
    return tuple(weights)

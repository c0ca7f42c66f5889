"""Fits the inputs that the user gave to the inputs that the file declares."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx

from layerscope._base import units as units
from layerscope._base.errors import LayerscopeError
from layerscope._onnx.dtypes import DTYPES, Dim, declared_dims
from layerscope._request import InputSpec, Source, make_array, parse_inputs
from layerscope._request.inputs import MAX_ELEMENTS

CACHE_INPUT = re.compile(r"past(_key_values|_key|_value)?[._]\d|past$")
_NOT_BATCH = re.compile(r"seq|len|time|frame|sample|token|height|width|^[hwtsl]$", re.IGNORECASE)


class Port(NamedTuple):
    """An input as declared. For a sequence, `dims` and `dtype` describe its members."""

    name: str
    dims: tuple[Dim, ...] | None
    dtype: int
    is_tensor: bool

    def __str__(self) -> str:
        if self.dims is None:
            return f"{self.name} (any shape)"
        sign = "x" if all(isinstance(dim, int) for dim in self.dims) else " x "
        return f"{self.name} ({sign.join(map(str, self.dims)) or 'scalar'})"


@dataclass
class Binding:
    """`specs` has each input whose shape is settled, and `symbols` the sizes that settled them."""

    ports: list[Port]
    specs: dict[str, InputSpec] = field(default_factory=dict)
    symbols: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def dims(self, port: Port) -> tuple[Dim, ...]:
        if port.name in self.specs:
            return self.specs[port.name].shape
        return tuple(self.symbols.get(str(dim), dim) for dim in port.dims or ())

    def settle(self, port: Port, spec: InputSpec) -> None:
        self.specs[port.name] = replace(spec, name=port.name, dtype=DTYPES.get(port.dtype))
        for dim, size in zip(port.dims or (), spec.shape, strict=False):
            if isinstance(dim, str) and dim != "?":
                self.symbols.setdefault(dim, size)

    def open_ports(self) -> list[Port]:
        return [port for port in self.ports if port.is_tensor and port.name not in self.specs]


def declared_ports(graph: onnx.GraphProto) -> list[Port]:
    """The inputs that must be fed. Old files list their weights as inputs too."""
    stored = {one.name for one in graph.initializer}
    stored.update(one.values.name for one in graph.sparse_initializer)
    return [_port(one.name, one.type) for one in graph.input if one.name not in stored]


def _port(name: str, declared: onnx.TypeProto) -> Port:
    if declared.HasField("optional_type"):
        return _port(name, declared.optional_type.elem_type)
    if declared.HasField("sequence_type"):
        return _port(name, declared.sequence_type.elem_type)._replace(is_tensor=False)
    tensor = declared.tensor_type
    port = Port(name, declared_dims(tensor), tensor.elem_type, not declared.HasField("map_type"))
    sizes = [dim for dim in port.dims or () if isinstance(dim, int)]
    if min(sizes, default=0) < 0 or prod(size or 1 for size in sizes) > MAX_ELEMENTS:
        raise LayerscopeError(
            f"The model declares the input {port}, with a negative or absurdly large dimension. "
            "Export it again with the right shape."
        )
    return port


def bind(graph: onnx.GraphProto, source: Source) -> Binding:
    """Settle as many inputs as can be settled. Refuses what contradicts the model."""
    binding = Binding(declared_ports(graph))
    batched = {port.name: batch_axis(port) for port in binding.ports}
    for port, spec in _paired(binding.ports, _given(source)):
        if source.batch is not None and (port.dims is None or batched[port.name] is not None):
            spec = _with_batch(spec, batched[port.name] or 0, source.batch)
        binding.settle(port, _checked(port, spec))
    _check_batch(binding.ports, source.batch)
    _settle_batch(binding, source.batch)
    _settle_decoder(binding)
    return binding


def _given(source: Source) -> tuple[InputSpec, ...]:
    def array(value: Any) -> Any:
        return value if hasattr(value, "shape") else np.asarray(value)

    named = {name: array(value) for name, value in (source.kwargs or {}).items()}
    return parse_inputs([*source.inputs, *map(array, source.args or ()), named])


def _paired(ports: list[Port], specs: Sequence[InputSpec]) -> list[tuple[Port, InputSpec]]:
    left = {port.name: port for port in ports}
    choices = f"Its inputs are: {_listed(list(map(str, ports)), ', ') or 'none'}."
    pairs = []
    for spec in specs:
        if spec.name and spec.name not in left:
            raise LayerscopeError(f"The model has no input named {spec.name}. {choices}")
        if spec.name:
            pairs.append((left.pop(spec.name), spec))
    unnamed = [spec for spec in specs if not spec.name]
    if len(unnamed) > len(left):
        raise LayerscopeError(
            f"{len(specs)} inputs were given, but the model takes {len(ports)}. {choices}"
        )
    return pairs + list(zip(left.values(), unnamed, strict=False))


def _listed(items: list[str], separator: str, limit: int = 8) -> str:
    more = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join(items[:limit] + more)


def _checked(port: Port, spec: InputSpec) -> InputSpec:
    if not port.is_tensor:
        member = port._replace(is_tensor=True)
        return InputSpec(items=tuple(_checked(member, item) for item in spec.items or (spec,)))
    if spec.items:
        raise LayerscopeError(f"The input {port} is one tensor, not a list. Drop the brackets.")
    dims = spec.shape if port.dims is None else port.dims
    if len(dims) != len(spec.shape) or any(
        isinstance(dim, int) and dim != size for dim, size in zip(dims, spec.shape, strict=True)
    ):
        raise LayerscopeError(
            f"The shape {units.shape(spec.shape)} does not fit the model's "
            f"input {port}. Pass {_flag(port.name, dims)}, or export the model again with the "
            "shape that you need."
        )
    dtype = DTYPES.get(port.dtype)
    if spec.dtype and dtype and spec.dtype != dtype and not _converts(spec, dtype):
        raise LayerscopeError(
            f"The input {port.name} is {dtype} in the model, not {spec.dtype}. "
            f"Give it as {dtype}, or give the shape alone."
        )
    return spec


def _converts(spec: InputSpec, dtype: str) -> bool:
    return spec.data is not None and ("float" in dtype or "float" not in (spec.dtype or ""))


def batch_axis(port: Port) -> int | None:
    """The free dimension that is the batch: one so named, else the first unless named otherwise."""
    free = {axis: dim for axis, dim in enumerate(port.dims or ()) if isinstance(dim, str)}
    for axis, symbol in free.items():
        if "batch" in symbol.lower():
            return axis
    return 0 if 0 in free and not _NOT_BATCH.search(free[0]) else None


def _with_batch(spec: InputSpec, axis: int, batch: int) -> InputSpec:
    if axis >= len(spec.shape) or spec.shape[axis] == batch:
        return spec
    shape = (*spec.shape[:axis], batch, *spec.shape[axis + 1 :])
    if spec.data is None:
        return replace(spec, shape=shape)
    rows = np.arange(batch) % spec.shape[axis]
    return replace(spec, shape=shape, data=make_array(spec).take(rows, axis))


def _check_batch(ports: list[Port], batch: int | None) -> None:
    if batch is None or any(port.dims is None or batch_axis(port) is not None for port in ports):
        return
    first = next((port for port in ports if port.dims), None)
    if first and first.dims and first.dims[0] != batch:
        raise LayerscopeError(
            f"The model's input {first} has no free batch, so it can't take a batch of {batch}. "
            "Export the model again with a dynamic batch."
        )


def _settle_batch(binding: Binding, batch: int | None) -> None:
    axes = {port.name: batch_axis(port) for port in binding.ports}
    given = [
        spec.shape[axis]
        for name, spec in binding.specs.items()
        if (axis := axes[name]) is not None and spec.shape
    ]
    size, assumed = batch or next(iter(given), 1), []
    for port in binding.open_ports():
        dims, axis = list(binding.dims(port)), axes[port.name]
        if axis is not None and isinstance(symbol := dims[axis], str):
            dims[axis] = size
            if symbol != "?":
                binding.symbols[symbol] = size
            assumed.append(port.name)
        if port.dims is not None:
            binding.ports[binding.ports.index(port)] = port = _with_dims(port, dims, axis)
            _settle_if_sized(binding, port, dims)
    if assumed and batch is None:
        binding.notes.append(
            f"The batch of {_listed(assumed, ', ', 3)} is free and was taken as {size}. "
            "Set it with --input."
        )


def _with_dims(port: Port, dims: list[Dim], axis: int | None) -> Port:
    """A batch with no symbol can't be remembered by name, so it is written into the port."""
    unnamed = axis is not None and port.dims and port.dims[axis] == "?"
    return port._replace(dims=tuple(dims)) if unnamed else port


def _settle_if_sized(binding: Binding, port: Port, dims: Sequence[Dim]) -> None:
    sizes = tuple(dim for dim in dims if isinstance(dim, int))
    if len(sizes) == len(dims):
        binding.settle(port, InputSpec(sizes))


def _settle_decoder(binding: Binding) -> None:
    """A key-value cache of free length starts empty, and the mask covers cache and tokens."""
    caches = [port for port in binding.ports if CACHE_INPUT.match(port.name) and port.dims]
    free = [port for port in caches if isinstance((port.dims or (0, 0))[-2:][0], str)]
    if not free or any("encoder" in port.name for port in caches):
        return
    lengths = [dim for port in free if isinstance(dim := binding.dims(port)[-2:][0], int)]
    past = next(iter(lengths), 0)
    if not lengths:
        binding.notes.append("The key-value cache was taken as empty, as for a prompt.")
    tokens = binding.specs.get("input_ids") or binding.specs.get("inputs_embeds")
    for port in binding.open_ports():
        dims = binding.dims(port)
        if port in free:
            _settle_if_sized(binding, port, (*dims[:-2], past, *dims[-1:]))
        elif port.name == "attention_mask" and len(dims) == 2 and tokens and tokens.shape[1:]:
            _settle_if_sized(binding, port, (dims[0], past + tokens.shape[1]))
    if switch := binding.specs.get("use_cache_branch"):
        data = np.full(switch.shape, past > 0) if switch.data is None else switch.data
        binding.specs["use_cache_branch"] = replace(switch, data=data)


def require_sizes(binding: Binding) -> None:
    """Refuse a binding that leaves a dimension free, naming the flags that would settle it."""
    needed: list[Port] = []
    covered: set[str] = set()
    for port in binding.open_ports():
        symbols = {dim for dim in binding.dims(port) if isinstance(dim, str)}
        if port.dims is None or "?" in symbols or symbols - covered:
            needed.append(port)
        covered |= symbols
    if any(CACHE_INPUT.match(port.name) for port in binding.ports):
        needed = [port for port in needed if port.name == "input_ids"] or needed
    if needed:
        flags = [_flag(p.name, None if p.dims is None else binding.dims(p)) for p in needed]
        names = _listed(list(map(str, needed)), ", ")
        raise LayerscopeError(
            f"A dynamic dimension has no value in the input {names}. "
            f"Give the size that you will use, such as: {_listed(flags, ' ')}"
        )


def _flag(name: str, dims: Sequence[Dim] | None) -> str:
    """A flag to paste, with a likely size for each free dimension."""
    if dims is None:
        return f"--input {shlex.quote(f'{name}=1x3x224x224')}"
    usual = [1, 3, 224, 224] if len(dims) == 4 else [1] + [128] * len(dims)
    sizes = [dim if isinstance(dim, int) else usual[axis] for axis, dim in enumerate(dims)]
    return f"--input {shlex.quote(name + '=' + units.shape(sizes))}"

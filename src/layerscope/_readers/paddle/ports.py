"""Settles a model's declared inputs by what the user gave."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from layerscope._base import units as units
from layerscope._base.errors import LayerscopeError
from layerscope._request import InputSpec, make_array


class Port(NamedTuple):
    """A free dimension is negative."""

    name: str
    dims: tuple[int, ...]
    dtype: str | None

    def __str__(self) -> str:
        return f"{self.name} ({'x'.join('?' if d < 0 else str(d) for d in self.dims) or 'scalar'})"

    def admits(self, shape: Sequence[int]) -> bool:
        return all(dim < 0 or dim == size for dim, size in zip(self.dims, shape, strict=True))


def bound(
    ports: Sequence[Port], given: Sequence[InputSpec], batch: int | None
) -> tuple[tuple[InputSpec, ...], tuple[str, ...]]:
    """One named and typed spec for each port, and notes of what was assumed."""
    specs = _matched(ports, given)
    sizes = [specs[p.name].shape[0] for p in ports if p.name in specs and p.dims and p.dims[0] < 0]
    size = batch or next(iter(sizes), 1)
    left = [port for port in ports if port.name not in specs]
    if free := [port for port in left if any(dim < 0 for dim in port.dims[1:])]:
        raise LayerscopeError(
            f"The size of the input {', '.join(map(str, free))} is free in the model. "
            f"Give it, such as: {' '.join(_flag(port, size) for port in free)}"
        )
    assumed = [port.name for port in left if port.dims and port.dims[0] < 0]
    for port in left:
        shape = tuple(size if dim < 0 else dim for dim in port.dims)
        specs[port.name] = InputSpec(shape, port.name, port.dtype)
    settled = [_with_batch(specs[port.name], batch) for port in ports]
    note = f"The batch of {', '.join(assumed)} is free and was taken as 1. Set it with --input."
    return _with_image_facts(settled), (note,) if assumed and not (batch or sizes) else ()


def _matched(ports: Sequence[Port], given: Sequence[InputSpec]) -> dict[str, InputSpec]:
    """An unnamed input goes to the next port of its rank."""
    known = f"The model's inputs are: {', '.join(map(str, ports)) or 'none'}"
    left = {port.name: port for port in ports}
    specs = {}
    for spec in sorted(given, key=lambda spec: not spec.name):
        if spec.name and spec.name not in left:
            raise LayerscopeError(
                f"There is no input called {spec.name}. {known}. Use one of them."
            )
        if not left or spec.items:
            raise LayerscopeError(f"Too many inputs were given. {known}. Give one tensor for each.")
        able = [left[spec.name]] if spec.name else list(left.values())
        port = next((port for port in able if len(port.dims) == len(spec.shape)), None)
        if port is None:
            raise LayerscopeError(
                f"The input {units.shape(spec.shape)} has {len(spec.shape)} dimensions, but "
                f"{able[0]} has {len(able[0].dims)}. Give them all, such as: {_flag(able[0], 1)}"
            )
        if spec.data is None and spec.dtype not in (None, port.dtype):
            raise LayerscopeError(
                f"The input {port} is {port.dtype}, not {spec.dtype}. Leave out the data type."
            )
        specs[port.name] = replace(spec, name=port.name, dtype=left.pop(port.name).dtype)
    return specs


def _with_batch(spec: InputSpec, batch: int | None) -> InputSpec:
    if not batch or not spec.shape or spec.shape[0] == batch:
        return spec
    data = None if spec.data is None else make_array(spec)[np.arange(batch) % spec.shape[0]]
    return replace(spec, shape=(batch, *spec.shape[1:]), data=data)


def _with_image_facts(specs: Sequence[InputSpec]) -> tuple[InputSpec, ...]:
    """PaddleDetection's models take the image's size and scale, which must not be random."""
    image = next((spec.shape for spec in specs if len(spec.shape) == 4), None)
    facts = {"scale_factor": (1, 1), "im_shape": image[2:], "im_size": image[2:]} if image else {}
    return tuple(
        replace(spec, data=np.tile(facts[spec.name], (spec.shape[0], 1)))
        if spec.name in facts and spec.data is None and spec.shape[1:] == (2,)
        else spec
        for spec in specs
    )


def _flag(port: Port, batch: int) -> str:
    """A flag to paste, with a likely size for each free dimension."""
    usual = [batch, 3, 224, 224] if len(port.dims) == 4 else [batch] + [128] * len(port.dims)
    sizes = [usual[axis] if dim < 0 else dim for axis, dim in enumerate(port.dims)]
    return f"--input {shlex.quote(f'{port.name}={units.shape(sizes)}')}"

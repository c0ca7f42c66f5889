"""Inputs for a runtime's own file: what the user gave, completed by what the file declares."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from layerscope._base import units as units
from layerscope._base.errors import LayerscopeError
from layerscope._request import Array, InputSpec, Loaded, make_array, parse_inputs


class Declared(NamedTuple):
    """An input of a file. A free dimension is None, and so is a shape of unknown rank."""

    name: str
    shape: tuple[int | None, ...] | None = None
    dtype: str | None = None


def bind_file_inputs(loaded: Loaded, declared: Sequence[Declared] | None) -> dict[str, Array]:
    """The feeds, in the file's order. `declared` is None where the file can't be read here."""
    source = loaded.source
    specs = source.inputs + parse_inputs(list(source.args or ())) + parse_inputs(source.kwargs)
    specs = tuple(item for spec in specs for item in spec.items or [spec])
    if declared is None:
        declared = [Declared(spec.name or f"input_{place}") for place, spec in enumerate(specs)]
    given = _by_name(loaded, specs, [one.name for one in declared])
    return {
        one.name: _array(loaded, one, given.get(one.name), seed)
        for seed, one in enumerate(declared)
    }


def _by_name(
    loaded: Loaded, specs: Sequence[InputSpec], names: Sequence[str]
) -> dict[str, InputSpec]:
    named = {spec.name: spec for spec in specs if spec.name}
    listed = ", ".join(names) or "none"
    if unknown := named.keys() - set(names):
        raise LayerscopeError(
            f"{loaded.name} has no input called {min(unknown)}. Its inputs are {listed}: use "
            "these names, or none."
        )
    if len(specs) > len(names):
        raise LayerscopeError(
            f"{len(specs)} inputs were given, but those of {loaded.name} are {listed}. Give each "
            "once."
        )
    free = (name for name in names if name not in named)
    return named | dict(zip(free, (spec for spec in specs if not spec.name), strict=False))


def _array(loaded: Loaded, declared: Declared, spec: InputSpec | None, seed: int) -> Array:
    spec = spec or InputSpec(_declared_shape(loaded, declared))
    if declared.shape is not None and len(declared.shape) != len(spec.shape):
        shown = "x".join(str(dim or "N") for dim in declared.shape)
        raise LayerscopeError(
            f"The input {declared.name} of {loaded.name} is {shown}, which "
            f"{units.shape(spec.shape)} does not fit. Give that many dimensions."
        )
    if spec.data is None and spec.dtype and declared.dtype not in (None, spec.dtype):
        raise LayerscopeError(
            f"The input {declared.name} of {loaded.name} is {declared.dtype}, not {spec.dtype}. "
            "Leave the type out."
        )
    array = make_array(replace(spec, name=declared.name), declared.dtype or "float32", seed)
    if declared.dtype in np.sctypeDict:
        array = array.astype(declared.dtype, copy=False)
    batch = loaded.source.batch
    return array[np.arange(batch) % len(array)] if batch and array.ndim else array


def _declared_shape(loaded: Loaded, declared: Declared) -> tuple[int, ...]:
    """A free batch is taken as 1."""
    if declared.shape is None or None in declared.shape[1:]:
        raise LayerscopeError(
            f"{loaded.name} does not fix the shape of its input {declared.name}. Give it, such "
            f"as: -i {declared.name}=1x3x224x224"
        )
    return tuple(1 if dim is None else dim for dim in declared.shape)

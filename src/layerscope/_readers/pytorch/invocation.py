"""One call of one operator, in the form that the tables of kinds and shapes read."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from layerscope._readers.pytorch.internals import Schema
from layerscope._records import Kind

Description = tuple[Kind, Mapping[str, object]]
"""An operator's kind and the attributes that the cost table reads for it."""

SCALARS = frozenset({bool, int, float, type(None)})


class Invocation:
    """`call[0]` and `call["weight"]` are arguments, given or default. `results` are tensors."""

    __slots__ = ("args", "kwargs", "results", "schema")

    def __init__(self, schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.schema, self.args, self.kwargs = schema, args, kwargs
        self.results: Sequence[torch.Tensor] = ()

    def __getitem__(self, key: int | str) -> Any:
        names = self.schema.arguments
        if isinstance(key, str) and key not in names:
            return None
        index = names.index(key) if isinstance(key, str) else key
        if index < len(self.args):
            return self.args[index]
        return self.kwargs.get(names[index], self.schema.defaults.get(names[index]))


def flat_tensors(values: Any) -> list[torch.Tensor]:
    """Return the tensors among an operator's arguments or results."""
    found = []
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple:
            if value and type(value[0]) is not int:
                found += flat_tensors(value)
        elif kind not in SCALARS and isinstance(value, torch.Tensor):
            found.append(value)
    return found


def per_axis(value: int | Sequence[int], axes: int) -> tuple[int, ...]:
    """Return one value for each axis. torch lets one number stand for all of them."""
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * axes if len(values) == 1 else values

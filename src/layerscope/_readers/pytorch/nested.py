"""Finds and replaces tensors in any nesting of lists, dicts, dataclasses and plain objects."""

import copy
import itertools
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import is_, not_
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from layerscope._request import Array
from layerscope._worker.model_state import MAX_COPIED_VALUES

_MAX_DEPTH = 12
_RESTORED_DEPTH = 4
_MAX_FOLLOWED = 1000
_CONTAINERS = frozenset({dict, OrderedDict, defaultdict, list, set, deque})
_ATOMS = frozenset({bool, int, float, str, tuple, type(None), torch.Tensor, torch.nn.Parameter})
_OPAQUE = (torch.nn.Module, torch.Tensor, str, bytes, type, FunctionType, MethodType, ModuleType)


def _members(value: object) -> list[tuple[object, object]]:
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if value is None or isinstance(value, _OPAQUE):
        return []
    names = getattr(value, "__dict__", None) or getattr(type(value), "__slots__", ())
    return [(name, getattr(value, name, None)) for name in names]


def named_tensors(value: object) -> list[tuple[str, torch.Tensor]]:
    """Return each tensor in `value` with a name such as "batch.extra.0", in a fixed order."""
    return list(_walk(value, "", ()))


def _walk(value: object, name: str, above: tuple[int, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif id(value) not in above and len(above) < _MAX_DEPTH:
        for key, member in _members(value):
            yield from _walk(member, f"{name}.{key}" if name else str(key), (*above, id(value)))


def tensors(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for _, tensor in _walk(value, "", ())]


def map_tensors(
    change: Callable[[torch.Tensor], torch.Tensor], value: object, above: tuple[int, ...] = ()
) -> Any:
    """Return `value` with each tensor changed. Containers are copied, never written to."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if id(value) in above or len(above) >= _MAX_DEPTH:
        return value
    members = _members(value)
    changed = {key: map_tensors(change, member, (*above, id(value))) for key, member in members}
    if type(value) is list or type(value) is tuple:
        return type(value)(changed.values())
    if type(value) is dict:
        return changed
    if all(changed[key] is member for key, member in members):
        return value
    return _copy_with_members(value, changed)


def _copy_with_members(value: object, members: dict[Any, object]) -> object:
    if isinstance(value, tuple):
        make = getattr(value, "_make", type(value))
        return make(list(members.values()))
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return members
    clone: Any = copy.copy(value)
    for key, member in members.items():
        if isinstance(value, Mapping | list):
            clone[key] = member
        else:
            object.__setattr__(clone, key, member)
    return clone


def snapshot_containers(values: Sequence[Any]) -> Callable[[], None]:
    """Return a function that restores the containers and plain objects in `values`.

    They are refilled and not replaced, because others refer to them, such as a hook's handle.
    """
    empty: list[Any] = []
    arrays: list[tuple[Array, Array]] = []
    filled: dict[int, tuple[Any, Any]] = {}
    for _ in range(_RESTORED_DEPTH):
        values = list(
            itertools.compress(values, map(not_, map(_ATOMS.__contains__, map(type, values))))
        )
        others = [v for v in values if type(v) not in _CONTAINERS]
        found = [v for v in values if type(v) in _CONTAINERS] if others else [*values]
        found += [state for state in map(_user_attributes, others) if state is not None]
        arrays += [(v, v.copy()) for v in others if type(v) is np.ndarray and _can_copy(v)]
        empty += itertools.filterfalse(None, found)
        fresh = {id(c): (c, c.copy()) for c in filter(None, found) if id(c) not in filled}
        filled |= fresh
        values = [
            member
            for _, content in fresh.values()
            if len(content) <= _MAX_FOLLOWED
            for member in (content.values() if isinstance(content, dict) else content)
        ]

    def restore() -> None:
        for array, content in arrays:
            np.copyto(array, content)
        for container in filter(None, empty):
            container.clear()
        for container, content in filled.values():
            if not _has_same_members(container, content):
                container.clear()
                (container.update if hasattr(container, "update") else container.extend)(content)

    return restore


def _can_copy(array: Array) -> bool:
    return array.flags.writeable and array.size <= MAX_COPIED_VALUES


def _user_attributes(value: object) -> Any:
    """Return an object's attributes, unless it is a shared one such as a lock or a logger."""
    if isinstance(value, _OPAQUE):
        return None
    is_shared = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    return (
        None
        if is_shared and type(value) is not SimpleNamespace
        else getattr(value, "__dict__", None)
    )


def _has_same_members(container: Any, content: Any) -> bool:
    if len(container) != len(content) or not all(map(is_, container, content)):
        return False
    return not isinstance(content, dict) or all(map(is_, container.values(), content.values()))

"""Makes every run of a live model start from the same state.

A model may keep a cache, a streaming buffer or a membrane potential between calls, or change its
inputs. Each run would then do other work than the call that was counted.
"""

from __future__ import annotations

import copy
import functools
import random
import sys
from collections import deque
from types import FunctionType, MethodType, ModuleType
from typing import Any, Callable, Iterator, NamedTuple, Protocol

import numpy as np

from .nesting import flatten

MAX_COPIED_VALUES = 2**21
"""Larger tensors are only watched at first, as copies would add to the measured memory."""
_MAX_MEMBERS = 10_000
_TABLES = ("_modules", "_buffers", "_sub_layers", "_parameters")
_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
_SHARED = (type, FunctionType, MethodType, ModuleType)
_STANDARD_LIBRARY = getattr(sys, "stdlib_module_names", ("logging", "threading", "queue"))
_NOTE = "The model changes {} when it runs. Every run started from the same state."


class Slot(NamedTuple):
    """Something that a call may change, with functions that read and write its content."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]


class Framework(Protocol):
    """What differs between PyTorch and Paddle."""

    generator: Slot

    def is_tensor(self, value: object) -> bool: ...

    def is_parameter(self, tensor: Any) -> bool: ...

    def count_parameters(self, module: Any) -> int: ...

    def tensor_slot(self, name: str, tensor: Any) -> Slot | None: ...

    def version(self, tensor: Any) -> int: ...

    def equal(self, first: Any, second: Any) -> bool: ...

    def native_slot(self, name: str, value: object) -> Slot | None:
        """Return a slot for the attributes that an object keeps outside Python, if it has any."""


class ModelState:
    """The state of a model and its inputs before the first run. Call `reset` after each run.

    `names` lists what the model carries from one call to the next, once `reset` has been called.
    A value that the first call computes and later calls only read is not state, and stays.
    """

    def __init__(self, framework: Framework, module: object, call: object) -> None:
        self.names: list[str] = []
        self._framework, self._module, self._call = framework, module, call
        self._generators = [(slot, slot.read()) for slot in (framework.generator, *_GENERATORS)]
        self._parameter_count = framework.count_parameters(module)
        self._start: _Snapshot | None = self._take_snapshot()
        self._saved: list[tuple[Slot, object]] = []

    @property
    def notes(self) -> list[str]:
        return [_NOTE.format(list_names(self.names))] if self.names else []

    def reset(self, run: Callable[[], object]) -> None:
        """Undo the last run. The first time, `run` may be called to learn what is state."""
        if self._start:
            start, self._start = self._start, None
            self._find_state(start, run)
        self._restore()

    def undo_failed_run(self) -> None:
        self._saved = self._start.touched() if self._start else self._saved
        self._restore()

    def _restore(self) -> None:
        for slot, content in (*self._saved, *self._generators):
            slot.write(content)

    def _take_snapshot(self) -> _Snapshot:
        return _Snapshot(self._framework, {"": self._module, "input": self._call})

    def _find_state(self, start: _Snapshot, run: Callable[[], object]) -> None:
        same = functools.partial(_is_same, self._framework)
        own, *others = self._generators
        self._generators = [own, *(pair for pair in others if not same(pair[1], pair[0].read()))]
        self._saved = []
        if self._framework.count_parameters(self._module) != self._parameter_count:
            self._restore()
            start = self._take_snapshot()  # lazy layers have made their weights, which must stay
            run()
        names = start.changed_names()
        if not names:
            return
        changed, self._saved = start.touched(), []
        for slot, content in (*changed, *self._generators):
            slot.write(content)
        first = [self._copy(tensor) for tensor in flatten(run(), self._framework.is_tensor)]
        after_first = self._take_snapshot()
        self._restore()
        second = flatten(run(), self._framework.is_tensor)
        again = after_first.changed_names()
        if again or not same(first, second):
            self.names = again or names
            self._saved = list(dict(start.touched() + changed).items())

    def _copy(self, tensor: object) -> object:
        slot = self._framework.tensor_slot("", tensor)
        return slot.read() if slot else tensor


def list_names(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


class _Snapshot:
    def __init__(self, framework: Framework, roots: dict[str, object]) -> None:
        self._framework = framework
        self._saved: list[tuple[Slot, Any]] = []
        tensors = []
        seen, pending = set(), deque(roots.items())
        while pending:
            name, value = pending.popleft()
            if isinstance(value, _SCALARS) or id(value) in seen:
                continue
            seen.add(id(value))
            if framework.is_tensor(value):
                tensors += [] if framework.is_parameter(value) else [(name, value)]
                continue
            for slot in filter(None, (_find_slot(name, value), framework.native_slot(name, value))):
                self._saved.append((slot, slot.read()))
                pending += _list_members(name, self._saved[-1][1])
            if isinstance(value, tuple):
                pending += _list_members(name, value)
        self._watched = self._copy_small_tensors(tensors)

    def _copy_small_tensors(self, tensors: list[tuple[str, Any]]) -> list[tuple[Slot, Any, int]]:
        """Save the smallest tensors, and return the others with their version counters."""
        watched, room = [], MAX_COPIED_VALUES
        slots = [(self._framework.tensor_slot(*pair), pair[1]) for pair in tensors]
        sized = [(int(np.prod(tensor.shape)), slot, tensor) for slot, tensor in slots if slot]
        for size, slot, tensor in sorted(sized, key=lambda entry: entry[0]):
            room -= size
            if room >= 0:
                self._saved.append((slot, slot.read()))
            else:
                watched.append((slot, tensor, self._framework.version(tensor)))
        return watched

    def _written(self) -> list[Slot]:
        return [
            slot for slot, tensor, old in self._watched if self._framework.version(tensor) != old
        ]

    def touched(self) -> list[tuple[Slot, object]]:
        """Return each slot that was written, with the content to put back."""
        found = [pair for pair in self._saved if not self._is_untouched(pair[1], pair[0].read())]
        return found + [(slot, slot.read()) for slot in self._written()]

    def _is_untouched(self, old: Any, new: Any) -> bool:
        if not isinstance(old, (dict, list, deque)):
            return _is_same(self._framework, old, new)
        if isinstance(old, dict):
            old, new = [*old, *old.values()], [*new, *new.values()]
        return len(old) == len(new) and all(a is b for a, b in zip(old, new))

    def changed_names(self) -> list[str]:
        """Name what has other values now. A new object with equal values is no change."""
        names = [slot.name for slot in self._written()]
        for slot, old in self._saved:
            new = slot.read()
            if isinstance(old, dict):
                keys = [k for k in {**old, **new} if not self._is_same(old.get(k), new.get(k))]
                names += [_join(slot.name, key) for key in keys]
            elif not self._is_same(old, new):
                names.append(slot.name)
        return list(dict.fromkeys(names))

    def _is_same(self, old: object, new: object) -> bool:
        return _is_same(self._framework, old, new)


def _find_slot(name: str, value: Any) -> Slot | None:
    """Return a slot for a container, an array, or the attributes of the user's own object."""
    if isinstance(value, np.ndarray):
        is_small = value.flags.writeable and value.size <= MAX_COPIED_VALUES
        return Slot(name, value.copy, functools.partial(np.copyto, value)) if is_small else None
    if not isinstance(value, (dict, list, set, deque)):
        package = type(value).__module__.partition(".")[0]
        if isinstance(value, _SHARED) or (package in _STANDARD_LIBRARY and package != "types"):
            return None
        value = getattr(value, "__dict__", None)
    if value is None or len(value) > _MAX_MEMBERS:
        return None

    def refill(content: Any) -> None:
        if isinstance(value, dict):
            for key in value.keys() - content.keys():
                del value[key]
        else:
            value.clear()
        (value.update if isinstance(value, (dict, set)) else value.extend)(content)

    return Slot(
        name, functools.partial(dict if isinstance(value, dict) else copy.copy, value), refill
    )


def _list_members(name: str, content: object) -> Iterator[tuple[str, object]]:
    if isinstance(content, dict):
        yield from ((_join(name, key), member) for key, member in content.items())
    elif isinstance(content, (list, tuple, deque)):
        yield from ((name, member) for member in content)


def _join(name: str, key: object) -> str:
    return name if key in _TABLES else f"{name}.{key}" if name else str(key)


def _is_same(framework: Framework, old: Any, new: Any) -> bool:
    """Compare by value. Objects of other types count as equal if they have the same class."""
    if old is new:
        return True
    if framework.is_tensor(old) and framework.is_tensor(new):
        return framework.equal(old, new)
    if type(old) is not type(new):
        return False
    if isinstance(old, np.ndarray):
        return bool(old.shape == new.shape and old.tobytes() == new.tobytes())
    if isinstance(old, dict):
        old, new = list(old.items()), list(new.items())
    if isinstance(old, (list, tuple, deque)):
        return len(old) == len(new) and all(_is_same(framework, *pair) for pair in zip(old, new))
    return bool(old == new) if isinstance(old, (*_SCALARS, set)) else True


_GENERATORS = (
    Slot("random", random.getstate, random.setstate),
    Slot("numpy.random", np.random.get_state, np.random.set_state),
)

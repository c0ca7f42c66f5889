"""Knows which layer is running, and what each was first called with."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from layerscope._analysis.layers import MAX_DEPTH, depth_error
from layerscope._readers.pytorch import internals, nested
from layerscope._readers.pytorch.shape_only import Hollow
from layerscope._records import Module, Shape

Forward = Callable[..., Any]


class Place(NamedTuple):
    path: str
    parent: str | None
    module: Any


class Failure(NamedTuple):
    """The innermost layer that an exception left."""

    error: BaseException
    path: str
    type: str
    input_shapes: tuple[Shape | None, ...]


def places(root: Any) -> list[Place]:
    """Every module once, under the user's own name for it: torch.compile's wrapper has none."""
    found: list[Place] = []
    seen: set[int] = set()

    def visit(module: Any, path: str, parent: str | None, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise depth_error(path)
        module = internals.uncompiled(module)
        if id(module) not in seen:
            seen.add(id(module))
            found.append(Place(path, parent, module))
            for name, child in internals.children(module):
                if child is not None and not internals.is_subgraph(module, child):
                    visit(child, f"{path}.{name}" if path else name, path, depth + 1)

    visit(root, "", None, 0)
    return found


def _shapes(value: Any) -> tuple[Shape | None, ...]:
    if type(value) is tuple and len(value) == 1:
        value = value[0]
    if type(value) is Hollow:
        return (value.known_layout.shape,)
    if isinstance(value, torch.Tensor):
        return (internals.shape(value),)
    return tuple([internals.shape(tensor) for tensor in nested.tensors(value)])


class _Here(threading.local):
    def __init__(self) -> None:
        self.path = ""
        self.outer: list[str] = []


class Scopes:
    """`here.path` is the running layer. `in_other_thread` wraps a forward that runs in one."""

    def __init__(self, layers: Sequence[Place]) -> None:
        self.here = _Here()
        self.failure: Failure | None = None
        self.weight_names: dict[int, str] = {}
        self.types = {place.path: internals.class_name(place.module) for place in layers}
        self.in_other_thread: Callable[[Forward], Forward] = lambda forward: forward
        self._thread = threading.get_ident()
        self._parents = {place.path: place.parent for place in layers}
        self.reset()

    def reset(self) -> None:
        self._calls: dict[str, int] = {}
        self._inputs: dict[str, tuple[Shape | None, ...]] = {}
        self._outputs: dict[str, tuple[Shape | None, ...]] = {}

    def enter(self, path: str, inputs: Any) -> None:
        here = self.here
        here.outer.append(here.path)
        here.path = path
        calls = self._calls[path] = self._calls.get(path, 0) + 1
        if calls == 1 and inputs is not None:
            self._inputs[path] = _shapes(inputs)

    def leave(self, outputs: Any) -> None:
        here = self.here
        if outputs is not None and here.path not in self._outputs:
            self._outputs[here.path] = _shapes(outputs)
        here.path = here.outer.pop()

    def mark(self, path: str | None, tensors: list[Any]) -> None:
        """Enter a layer of a TorchScript program, or leave it if `path` is None."""
        if path is None:
            self.leave(tensors or None)
        else:
            self.enter(path, tensors or None)

    def watched(self, path: str, forward: Forward, original: Forward) -> Forward:
        def run(*args: Any, **kwargs: Any) -> Any:
            inputs = (*args, *kwargs.values()) if kwargs else args
            depth = len(self.here.outer)
            self.enter(path, inputs)
            try:
                at_home = threading.get_ident() == self._thread
                result = (forward if at_home else self.in_other_thread(forward))(*args, **kwargs)
            except BaseException as error:
                self._unwind(error, path, inputs, depth)
                raise
            self.leave(result)
            return result

        run.__wrapped__ = original  # type: ignore[attr-defined]  # models inspect its signature
        return run

    def _unwind(self, error: BaseException, path: str, inputs: Any, depth: int) -> None:
        """A program that fails leaves the layers inside it open, the culprit innermost."""
        here = self.here
        if self.failure is None or self.failure.error is not error:
            shapes = _shapes(inputs) if here.path == path else self._inputs.get(here.path, ())
            self.failure = Failure(error, here.path, self.types.get(here.path, ""), shapes)
        here.path = here.outer[depth]
        del here.outer[depth:]

    def within(self, path: str, call: Forward) -> Forward:
        """Charges `call` to a layer without counting it as a call of that layer."""

        def run(*args: Any, **kwargs: Any) -> Any:
            outside, self.here.path = self.here.path, path
            try:
                return call(*args, **kwargs)
            finally:
                self.here.path = outside

        return run

    def modules(self) -> Iterator[Module]:
        inputs, outputs = self._inputs, self._outputs
        for path, name in self.types.items():
            parent, calls = self._parents.get(path), self._calls.get(path)
            if internals.packed_owner(path) != path:
                continue
            yield Module(path, name, parent, calls, inputs.get(path), outputs.get(path))


def watch(scopes: Scopes, place: Place, forward: Forward | None) -> None:
    """Shadow a module's forward, which unlike a hook also sees a direct call of it.

    Use it under `preserved`, which takes the shadow away again.
    """
    path, _, module = place
    state = vars(module)
    if forward:
        state["forward"] = scopes.watched(path, forward, module.forward)
    if internals.forward_hooks(module):  # pruning and weight norm do their work in a hook
        state[internals.CALL_WITH_HOOKS] = scopes.within(
            path, getattr(module, internals.CALL_WITH_HOOKS)
        )

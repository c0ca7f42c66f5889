"""Tracks which layer is running, and the shapes of each layer's first call."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import nn

from layerscope._analysis.layers import MAX_DEPTH, depth_error
from layerscope._readers.pytorch import internals, nested
from layerscope._readers.pytorch.shape_only import ShapeOnlyTensor
from layerscope._records import Module, Shape

Forward = Callable[..., object]


class NamedModule(NamedTuple):
    path: str
    parent: str | None
    module: nn.Module


class Failure(NamedTuple):
    """The innermost layer that was running when an exception was raised."""

    error: BaseException
    path: str
    type: str
    input_shapes: tuple[Shape | None, ...]


def list_modules(root: nn.Module) -> list[NamedModule]:
    """List every module once, by the user's own path: torch.compile's wrapper is left out."""
    found: list[NamedModule] = []
    seen: set[int] = set()

    def visit(module: nn.Module, path: str, parent: str | None, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise depth_error(path)
        module = internals.uncompiled(module)
        if id(module) not in seen:
            seen.add(id(module))
            found.append(NamedModule(path, parent, module))
            for name, child in internals.children(module):
                if child is not None and not internals.is_subgraph(module, child):
                    visit(child, f"{path}.{name}" if path else name, path, depth + 1)

    visit(root, "", None, 0)
    return found


def _shapes(value: object) -> tuple[Shape | None, ...]:
    if type(value) is tuple and len(value) == 1:
        value = value[0]
    if type(value) is ShapeOnlyTensor:
        return (value.known_layout.shape,)
    if isinstance(value, torch.Tensor):
        return (internals.shape(value),)
    return tuple([internals.shape(tensor) for tensor in nested.tensors(value)])


class _Recorder(Protocol):
    def has_seen(self, tensor: torch.Tensor) -> bool: ...

    def wrap_in_mode(self, branch: Forward) -> Forward: ...


class _ThreadScope(threading.local):
    def __init__(self) -> None:
        self.path = ""
        self.outer: list[str] = []
        self.is_foreign = False


class Scopes:
    """`current.path` is the layer that is running in this thread."""

    def __init__(self, layers: Sequence[NamedModule]) -> None:
        self.current = _ThreadScope()
        self.failure: Failure | None = None
        self.weight_names: dict[int, str] = {}
        self.types: dict[str, str] = {}
        self.recorder: _Recorder | None = None
        self._thread = threading.get_ident()
        self._older_threads = {thread.ident for thread in threading.enumerate()}
        self._parents: dict[str, str | None] = {}
        self.add_layers(layers)
        self.reset()

    def add_layers(self, layers: Sequence[NamedModule]) -> None:
        for path, parent, module in layers:
            self.types[path], self._parents[path] = internals.class_name(module), parent

    def reset(self) -> None:
        self._calls: dict[str, int] = {}
        self._inputs: dict[str, tuple[Shape | None, ...]] = {}
        self._outputs: dict[str, tuple[Shape | None, ...]] = {}

    def enter(self, path: str, inputs: object) -> None:
        current = self.current
        current.outer.append(current.path)
        current.path = path
        calls = self._calls[path] = self._calls.get(path, 0) + 1
        if calls == 1 and inputs is not None:
            self._inputs[path] = _shapes(inputs)

    def leave(self, outputs: object) -> None:
        current = self.current
        if outputs is not None and current.path not in self._outputs:
            self._outputs[current.path] = _shapes(outputs)
        current.path = current.outer.pop()

    def mark(self, path: str | None, tensors: list[torch.Tensor]) -> None:
        """Enter a layer of a TorchScript program, or leave it if `path` is None."""
        if path is None:
            self.leave(tensors or None)
        else:
            self.enter(path, tensors or None)

    def wrap_forward(self, path: str, forward: Forward, original: Forward) -> Forward:
        def run(*args: object, **kwargs: object) -> object:
            inputs = (*args, *kwargs.values()) if kwargs else args
            depth, call = len(self.current.outer), forward
            if not depth and threading.get_ident() != self._thread:
                if not (self.recorder and self._is_helper_thread(path, inputs)):
                    return self._call_untracked(original, args, kwargs)
                call = self.recorder.wrap_in_mode(forward)
            self.enter(path, inputs)
            try:
                result = call(*args, **kwargs)
            except BaseException as error:
                self._unwind(error, path, inputs, depth)
                raise
            self.leave(result)
            return result

        run.__wrapped__ = original  # type: ignore[attr-defined]  # models inspect its signature
        return run

    def _is_helper_thread(self, path: str, inputs: object) -> bool:
        """Return whether this thread works for the recorded call, and not for another caller."""
        if not path or self.current.is_foreign or not self.recorder:
            return False
        is_new = threading.get_ident() not in self._older_threads
        return is_new or any(map(self.recorder.has_seen, nested.tensors(inputs)))

    def _call_untracked(
        self, forward: Forward, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        was_foreign, self.current.is_foreign = self.current.is_foreign, True
        try:
            return forward(*args, **kwargs)
        finally:
            self.current.is_foreign = was_foreign

    def _unwind(self, error: BaseException, path: str, inputs: object, depth: int) -> None:
        """Record the failing layer, and leave the layers that a failed program left open."""
        current = self.current
        if self.failure is None or self.failure.error is not error:
            shapes = _shapes(inputs) if current.path == path else self._inputs.get(current.path, ())
            self.failure = Failure(error, current.path, self.types.get(current.path, ""), shapes)
        current.path = current.outer[depth]
        del current.outer[depth:]

    def charge_to(self, path: str, call: Forward) -> Forward:
        """Charge the work of `call` to a layer, without counting a call of that layer."""

        def run(*args: object, **kwargs: object) -> object:
            outside, self.current.path = self.current.path, path
            try:
                return call(*args, **kwargs)
            finally:
                self.current.path = outside

        return run

    def modules(self) -> Iterator[Module]:
        inputs, outputs = self._inputs, self._outputs
        for path, name in self.types.items():
            parent, calls = self._parents.get(path), self._calls.get(path)
            if internals.packed_owner(path) != path:
                continue
            yield Module(path, name, parent, calls, inputs.get(path), outputs.get(path))


def track_calls(scopes: Scopes, layer: NamedModule, forward: Forward | None) -> None:
    """Wrap a module's forward. Unlike a hook, this also sees direct calls of `forward`.

    Use it in `preserve_state`, which removes the wrapper.
    """
    path, _, module = layer
    state = vars(module)
    if forward:
        state["forward"] = scopes.wrap_forward(path, forward, module.forward)
    if internals.forward_hooks(module):  # pruning and weight norm do their work in a hook
        state[internals.CALL_WITH_HOOKS] = scopes.charge_to(
            path, getattr(module, internals.CALL_WITH_HOOKS)
        )

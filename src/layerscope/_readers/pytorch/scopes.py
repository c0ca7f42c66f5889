"""Tracks which layer is running, and the shapes of each layer's first call."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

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


class _ThreadScope(threading.local):
    def __init__(self) -> None:
        self.path = ""
        self.outer: list[str] = []


class Scopes:
    """`current.path` is the running layer. `in_other_thread` wraps calls in other threads."""

    def __init__(self, layers: Sequence[NamedModule]) -> None:
        self.current = _ThreadScope()
        self.failure: Failure | None = None
        self.weight_names: dict[int, str] = {}
        self.types = {layer.path: internals.class_name(layer.module) for layer in layers}
        self.in_other_thread: Callable[[Forward], Forward] = lambda forward: forward
        self._thread = threading.get_ident()
        self._parents = {layer.path: layer.parent for layer in layers}
        self.reset()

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
            depth = len(self.current.outer)
            self.enter(path, inputs)
            try:
                in_main_thread = threading.get_ident() == self._thread
                result = (forward if in_main_thread else self.in_other_thread(forward))(
                    *args, **kwargs
                )
            except BaseException as error:
                self._unwind(error, path, inputs, depth)
                raise
            self.leave(result)
            return result

        run.__wrapped__ = original  # type: ignore[attr-defined]  # models inspect its signature
        return run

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

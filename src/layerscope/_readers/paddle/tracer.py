"""Runs a layer once and records every operator, with the layer that ran it."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from math import prod
from typing import Any, NamedTuple

import paddle

from layerscope._base.errors import LayerscopeError
from layerscope._readers.paddle import legacy_names
from layerscope._readers.paddle.calls import dtype_name, tensors_in
from layerscope._readers.paddle.nodes import Node, Value
from layerscope._readers.paddle.signatures import argument_names, plain_name
from layerscope._readers.paddle.state import has_values, keep_values
from layerscope._records import MAX_OPERATORS, Module, Role, Shape
from layerscope._worker.paddle_operators import intercept_operators

Observer = Callable[[str, paddle.nn.Layer, tuple[object, ...], object], None]
"""Called with (path, layer, positional inputs, output) when each call of a layer ends."""
_Function = Callable[..., object]

_KEYWORDS = {"input": "x", "other": "y", "mat2": "y", "dim": "axis"}
_FEW_VALUES = 8  # more values than this in numpy() are data, and not sizes or thresholds


class Sublayer(NamedTuple):
    path: str
    parent: str | None
    layer: paddle.nn.Layer


class Failure(NamedTuple):
    """The innermost layer that an exception left."""

    error: BaseException
    sublayer: Sublayer
    input_shapes: tuple[Shape, ...]


def list_sublayers(root: paddle.nn.Layer) -> list[Sublayer]:
    """Every layer once, under its first name."""
    found: dict[int, Sublayer] = {}

    def visit(layer: paddle.nn.Layer, path: str, parent: str | None) -> None:
        if layer is not None and id(layer) not in found:
            found[id(layer)] = Sublayer(path, parent, layer)
            for name, child in layer._sub_layers.items():
                visit(child, f"{path}.{name}" if path else name, path)

    visit(root, "", None)
    return list(found.values())


def _shapes(value: object) -> tuple[Shape, ...]:
    return tuple(tuple(tensor.shape) for tensor in tensors_in(value))


class Tracer:
    """Records one run. Use it under `state.evaluating`, which restores the forward methods."""

    def __init__(self, layers: Sequence[Sublayer], observer: Observer | None = None) -> None:
        self.nodes: list[Node] = []
        self.failure: Failure | None = None
        self._layers, self._observer = layers, observer
        self._path = ""
        self._values: dict[int, tuple[weakref.ref[paddle.Tensor], Value]] = {}
        self._calls: Counter[str] = Counter()
        self._inputs: dict[str, tuple[Shape, ...]] = {}
        self._outputs: dict[str, tuple[Shape, ...]] = {}
        self._given: set[Value] = set()
        self._constants = 0
        self._undo = ExitStack()

    def given(self, tensor: paddle.Tensor, name: str, role: Role) -> Value:
        """Name a tensor that is there before the run. It is restored if the run writes to it."""
        value = self._declare(tensor, name, role)
        self._given.add(value)
        return value

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Value]:
        for sublayer in self._layers:
            vars(sublayer.layer)["forward"] = self._record_calls(sublayer, sublayer.layer.forward)
            # Weight normalisation does its work in a hook, which this method runs.
            with_hooks = self._with_path(sublayer.path, sublayer.layer._dygraph_call_func)
            vars(sublayer.layer)["_dygraph_call_func"] = with_hooks
        root = self._layers[0].layer
        with self._undo, intercept_operators(root, self._operator):
            result = root(*args, **kwargs)
        return [self._value(tensor) for tensor in tensors_in(result)]

    def modules(self) -> Iterator[Module]:
        for path, parent, layer in self._layers:
            shapes = self._inputs.get(path), self._outputs.get(path)
            yield Module(path, type(layer).__name__, parent, self._calls.get(path), *shapes)

    def _with_path(self, path: str, function: _Function) -> _Function:
        def run(*args: object, **kwargs: object) -> object:
            outside, self._path = self._path, path
            try:
                return function(*args, **kwargs)
            finally:
                self._path = outside

        return run

    def _record_calls(self, sublayer: Sublayer, forward: _Function) -> _Function:
        scoped = self._with_path(sublayer.path, forward)

        def run(*args: object, **kwargs: object) -> object:
            shapes = _shapes((args, kwargs))
            self._calls[sublayer.path] += 1
            self._inputs.setdefault(sublayer.path, shapes)
            try:
                result = scoped(*args, **kwargs)
            except Exception as error:
                if self.failure is None or self.failure.error is not error:
                    self.failure = Failure(error, sublayer, shapes)
                raise
            self._outputs.setdefault(sublayer.path, _shapes(result))
            if self._observer:
                self._observer(sublayer.path, sublayer.layer, args, result)
            return result

        run.__wrapped__ = forward  # type: ignore[attr-defined]  # models inspect its signature
        return run

    def _declare(self, tensor: paddle.Tensor, name: str, role: Role) -> Value:
        value = Value(name, tuple(tensor.shape), dtype_name(tensor.dtype), role)
        self._values[id(tensor)] = weakref.ref(tensor), value
        return value

    def _value(self, item: object) -> Any:
        """An argument with Values for its tensors. An unknown tensor is a constant."""
        if isinstance(item, list | tuple):
            return [self._value(member) for member in item]
        if not isinstance(item, paddle.Tensor):
            return item
        found = self._values.get(id(item))
        if found and found[0]() is item:
            return found[1]
        if not item._is_initialized() and not item.shape:
            return None
        if twin := self._find_twin(item):
            return twin
        self._constants += 1
        return self._declare(item, f"constant:{self._constants}", "constant")

    def _find_twin(self, tensor: paddle.Tensor) -> Value | None:
        """Adaptive pooling wraps its input in a new object, and calls no operator for that."""
        for reference, value in reversed(self._values.values()) if has_values(tensor) else ():
            other = reference() if value.role == "activation" else None
            is_alike = other is not None and other.shape == tensor.shape and has_values(other)
            if is_alike and tensor._is_shared_buffer_with(other):
                return value
        return None

    def _operator(
        self,
        name: str,
        op: str,
        function: _Function,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        if len(self.nodes) >= MAX_OPERATORS:
            raise LayerscopeError(
                f"The model ran more than {MAX_OPERATORS:,} operators. Use a shorter input."
            )
        node = _node(name, op, self._path, self._value(args), self._keywords(kwargs))
        if node.in_place and node.get("x") in self._given and has_values(args[0]):
            keep_values(args[0], self._undo)
        result = function(*args, **kwargs)
        made = tensors_in(args[0] if node.in_place and result is None else result)
        for index, tensor in enumerate(t for t in made if t._is_initialized() or 0 in t.shape):
            label = f"{name}.{index}" if index else name
            if index == 0 or "batch_norm" not in op:  # which hands its statistics back
                node.outputs.append(self._declare(tensor, label, "activation"))
        if node.outputs or op == "backward" or (op == "numpy" and _is_data(node.args["x"])):
            self.nodes.append(node)
        return result

    def _keywords(self, kwargs: Mapping[str, object]) -> dict[str, object]:
        return {_KEYWORDS.get(key, key): self._value(item) for key, item in kwargs.items()}


def _node(name: str, op: str, path: str, args: list[Any], named: dict[str, object]) -> Node:
    if op == "_run_custom_op":
        op, *args = args
        return Node(name, op, "", path, dict(zip(argument_names(""), args, strict=False)))
    if op == "rmatmul":
        op, args = "matmul", args[::-1]
    key, in_place = plain_name(op)
    if key in legacy_names.CALLED_WITH_PAIRS:
        first = next((index for index, arg in enumerate(args) if isinstance(arg, str)), len(args))
        if len(args) - first > 1:
            named = legacy_names.attributes(op, dict(zip(*[iter(args[first:])] * 2, strict=False)))
            args = args[:first]
        key = legacy_names.OPERATORS.get(key, key)
    bound = dict(zip(argument_names(key), args, strict=False))
    return Node(name, op, key, path, {**bound, **named}, in_place=in_place)


def _is_data(value: Value | None) -> bool:
    if value is None or value.role != "activation" or "float" not in (value.dtype or ""):
        return False
    return prod(value.dims) > _FEW_VALUES

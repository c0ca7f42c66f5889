"""Passes every operator that Paddle runs through a function, for counting or for timing.

Paddle has no hook for this, so its entry points into C++ are replaced for the while.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from typing import Any, Callable, Iterable, Iterator

import paddle

Handler = Callable[[str, str, Any, Any, Any], Any]
"""Called as (name of this call, operator, function, args, kwargs); returns the result."""

# fmt: off
_ARITHMETIC = {
    "add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "truediv": "divide",
    "floordiv": "floor_divide", "pow": "pow", "mod": "remainder",
}
_METHODS = {
    **{f"__{side}{name}__": op for name, op in _ARITHMETIC.items() for side in ("", "r")},
    "__matmul__": "matmul", "__rmatmul__": "rmatmul", "__gt__": "greater_than",
    "__ge__": "greater_equal", "__lt__": "less_than", "__le__": "less_equal", "__eq__": "equal",
    "__ne__": "not_equal", "_getitem_dygraph": "getitem", "_setitem_dygraph": "setitem_",
    "clone": "clone", "contiguous": "contiguous", "detach": "detach", "copy_": "copy_",
    "_copy_to": "copy_to", "numpy": "numpy", "cdist": "cdist", "backward": "backward",
}
# fmt: on
_lock = threading.RLock()


@functools.lru_cache(maxsize=None)
def _operators() -> dict[int, str]:
    """The name of each native operator, by its id."""
    # These are written in Python, and are counted whole: paddle.grad's operators can't be seen.
    whole = {id(paddle.cdist): "cdist", id(paddle.grad): "grad"}
    native = {
        id(function): name
        for module in (paddle._legacy_C_ops, paddle._C_ops)
        for name, function in vars(module).items()
        if type(function) is type(len) and not name.endswith(("_grad", "_grad_", "_info"))
    }
    return {**native, **whole}


def _references(owners: Iterable[Any]) -> list[tuple[Any, str, str]]:
    names = _operators()
    return [
        (owner, key, names[id(value)])
        for owner in owners
        for key, value in list(getattr(owner, "__dict__", {}).items())
        if id(value) in names
    ]


@functools.lru_cache(maxsize=None)
def _own_references() -> list[tuple[Any, str, str]]:
    """Some of Paddle's modules import operators by name, so each holds its own reference."""
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == "paddle" and "libpaddle" not in name and "pir" not in name
    ]
    methods = [(paddle.Tensor, k, op) for k, op in _METHODS.items() if k in vars(paddle.Tensor)]
    return _references(modules) + methods


@contextmanager
def intercept_operators(layer: Any, handle: Handler) -> Iterator[None]:
    """Within the block, this thread's operators go to `handle`, but not those that it runs.

    A call's name, such as "conv2d:3", is the same whenever a run takes the same course.
    """
    counts: Counter[str] = Counter()
    listening: list[int | None] = [threading.get_ident()]

    def wrapped(op: str, function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            thread = threading.get_ident()
            if listening[0] != thread:
                return function(*args, **kwargs)
            counts[op] += 1
            listening[0] = None
            try:
                return handle(f"{op}:{counts[op]}", op, function, args, kwargs)
            finally:
                listening[0] = thread

        return call

    with _lock:
        layers = layer.sublayers(include_self=True)
        homes = {type(one).__module__ for one in layers}
        users = [sys.modules.get(home) for home in homes if not home.startswith("paddle.")]
        places = _own_references() + _references(users + layers)
        originals = [(owner, key, op, vars(owner)[key]) for owner, key, op in places]
        try:
            for owner, key, op, function in originals:
                setattr(owner, key, wrapped(op, function))
            yield
        finally:
            listening[0] = None
            for owner, key, _, function in originals:
                setattr(owner, key, function)

"""Finds the tensors in nested lists, tuples, dicts and dataclasses."""

from __future__ import annotations

from typing import Any, Callable, Iterator


def name_tensors(value: object, is_tensor: Callable[[object], bool]) -> dict[str, Any]:
    """Return the tensors in order, under names such as "output_0", "logits" and "boxes[2]"."""
    return dict(_walk(value, is_tensor, ""))


def flatten(value: object, is_tensor: Callable[[object], bool]) -> list[Any]:
    return [tensor for _, tensor in _walk(value, is_tensor, "")]


def _walk(
    value: object, is_tensor: Callable[[object], bool], name: str
) -> Iterator[tuple[str, object]]:
    if is_tensor(value):
        yield name or "output_0", value
        return
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value))
    elif not isinstance(value, dict):
        value = {key: getattr(value, key) for key in getattr(value, "__dataclass_fields__", ())}
    for key, member in value.items():
        top = key if isinstance(key, str) else f"output_{key}"
        yield from _walk(member, is_tensor, f"{name}[{key}]" if name else top)

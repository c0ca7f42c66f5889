"""Messages between a worker and its parent: JSON values that may hold arrays and bytes.

A message is one line: JSON, then a tab and the arrays' bytes in Base64. It is text because adb on
Windows changes line ends, and it is no pickle because the two ends have different Pythons.
"""

from __future__ import annotations

import binascii
import json
from typing import Any, Callable

_ALIGNMENT = 16


def pack(value: object) -> tuple[object, bytearray]:
    """Split a value into plain JSON and the bytes that this JSON points into."""
    payload = bytearray()

    def store(data: bytes) -> list[int]:
        payload.extend(bytes(-len(payload) % _ALIGNMENT))
        payload.extend(data)
        return [len(payload) - len(data), len(data)]

    def replace(item: Any) -> object:
        if isinstance(item, (list, tuple)):
            return [replace(member) for member in item]
        if isinstance(item, dict):
            if all(isinstance(key, str) and not key.startswith("@") for key in item):
                return {key: replace(member) for key, member in item.items()}
            return {"@pairs": [[key, replace(member)] for key, member in item.items()]}
        if isinstance(item, bytes):
            return {"@bytes": store(item)}
        if not hasattr(item, "dtype"):
            return item
        if item.dtype.kind in "OSU":
            return {"@text": item.astype(str).ravel().tolist(), "shape": item.shape}
        return {"@bytes": store(item.tobytes()), "dtype": item.dtype.str, "shape": item.shape}

    return replace(value), payload


def unpack(text: str | bytes, read: Callable[[int, int], bytearray]) -> Any:
    """Rebuild a packed value from its JSON text. `read` takes an offset and a size."""

    def restore(item: dict[str, Any]) -> object:
        if "@pairs" in item:
            return dict(item["@pairs"])
        if "@bytes" not in item and "@text" not in item:
            return item
        if "shape" not in item:
            return bytes(read(*item["@bytes"]))
        import numpy as np

        if "@text" in item:
            return np.array(item["@text"], str).reshape(item["shape"])
        return np.frombuffer(read(*item["@bytes"]), item["dtype"]).reshape(item["shape"])

    return json.loads(text, object_hook=restore)


def encode(value: object) -> bytes:
    """Return a value as one line, with its line end."""
    plain, payload = pack(value)
    return json.dumps(plain).encode() + b"\t" + binascii.b2a_base64(payload)


def decode(line: bytes) -> Any:
    text, _, data = line.partition(b"\t")
    payload = memoryview(binascii.a2b_base64(data))
    return unpack(text, lambda offset, size: bytearray(payload[offset : offset + size]))

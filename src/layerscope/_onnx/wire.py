"""Takes the large tensors out of a serialised model without reading their bytes.

Each becomes external data that points back into the same file, so the result is still a whole
model. The field numbers are those of onnx.proto.
"""

from collections.abc import Iterator, Mapping
from mmap import mmap

import onnx

LARGE_BYTES = 4096
"""A tensor with more bytes than this stays on disk."""

_LENGTH_PREFIXED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_CHILDREN: Mapping[str, Mapping[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
_RAW_FIELDS = (4, 9, 10)  # packed float_data and double_data have the layout of raw_data


def without_weights(file: mmap, location: str) -> bytes:
    """Raises ValueError or IndexError if the bytes are not a whole protobuf message."""
    return _message(file, 0, len(file), "model", location)


def _message(file: mmap, start: int, end: int, kind: str, location: str) -> bytes:
    if kind == "tensor":
        return _tensor(file, start, end, location)
    parts, copied = [], start
    for number, head, body, tail in _large_fields(file, start, end):
        if child := _CHILDREN[kind].get(number):
            inner = _message(file, body, tail, child, location)
            tag = _encoded(number << 3 | _LENGTH_PREFIXED)
            parts += [file[copied:head], tag, _encoded(len(inner)), inner]
            copied = tail
    return b"".join([*parts, file[copied:end]])


def _tensor(file: mmap, start: int, end: int, location: str) -> bytes:
    raw = [field for field in _large_fields(file, start, end) if field[0] in _RAW_FIELDS]
    if len(raw) != 1:
        return file[start:end]
    _, head, body, tail = raw[0]
    pointer = onnx.TensorProto()
    point_at(pointer, location, body, tail - body)
    serialised: bytes = pointer.SerializeToString()
    return file[start:head] + file[tail:end] + serialised


def point_at(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def _large_fields(file: mmap, offset: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The number of each large field, and where it starts, its content starts, and it ends."""
    while offset < end:
        head = offset
        tag, offset = _varint(file, offset)
        if tag & 7 == _LENGTH_PREFIXED:
            length, body = _varint(file, offset)
            offset = body + length
            if length > LARGE_BYTES and offset <= end:
                yield tag >> 3, head, body, offset
        elif tag & 7 in _FIXED_WIDTHS:
            offset += _FIXED_WIDTHS[tag & 7]
        elif tag & 7 == 0 and tag:
            _, offset = _varint(file, offset)
        else:
            raise ValueError("not a protobuf field")
    if offset != end:
        raise ValueError("a field runs past the end of its message")


def _varint(file: mmap, offset: int) -> tuple[int, int]:
    if (byte := file[offset]) < 0x80:
        return byte, offset + 1
    value = 0
    for index in range(10):
        byte = file[offset + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError("an overlong number")


def _encoded(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])

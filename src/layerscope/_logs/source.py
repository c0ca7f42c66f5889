"""Reads the text of a log from a file, a pipe or standard input."""

import os
import sys

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike, check_input_file, decode_text
from layerscope._base.units import size

MAX_BYTES = 100_000_000

_BINARIES = {
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    b"PK\x03\x04": "is a zip archive or a workbook. Unpack it, or save the sheet as CSV.",
    b"%PDF": "is a PDF file. Copy the log out of it into a text file.",
    b"\x89PNG": "is a picture. Give the log as text.",
    b"\xff\xd8\xff": "is a picture. Give the log as text.",
}
_CONTROLS = dict.fromkeys([*range(7), *range(14, 27), *range(28, 32)])
_SAMPLE = 65536


class UnreadableError(LayerscopeError):
    """The input is too large to be a log, or is not text."""


def read_log_text(path: PathLike) -> str:
    if "\n" in str(path):
        raise LayerscopeError("explain takes a log's path, not its text. Save it to a file.")
    name = "on standard input" if str(path) == "-" else str(path)
    try:
        data = _read_standard_input() if str(path) == "-" else _read_file(path)
    except OSError as error:
        raise LayerscopeError(
            f"Can't read the log {name}: {error.strerror}. Check the path and its permissions."
        ) from error
    if data is None or len(data) > MAX_BYTES:
        raise UnreadableError(
            f"The log {name} is over the limit of {size(MAX_BYTES)}. "
            "Cut out one run, or profile fewer iterations."
        )
    return _decode(data, name)


def _read_standard_input() -> bytes:
    if sys.stdin is None or sys.stdin.closed:
        return b""
    if stream := getattr(sys.stdin, "buffer", None):
        return bytes(stream.read(MAX_BYTES + 1))
    return sys.stdin.read(MAX_BYTES + 1).encode(errors="replace")


def _read_file(path: PathLike) -> bytes | None:
    """Return the content, or None without reading it if the file is too large."""
    file = os.path.expanduser(path)
    if not os.path.isfile(file):
        check_input_file(path, "log")  # a pipe passes
    elif os.path.getsize(file) > MAX_BYTES:
        return None
    with open(file, "rb") as stream:
        return stream.read(MAX_BYTES + 1)


def _decode(data: bytes, name: str) -> str:
    for magic, remedy in _BINARIES.items():
        if data.startswith(magic):
            raise UnreadableError(f"The log {name} {remedy}")
    text = decode_text(data)
    head = text[:_SAMPLE]
    # A serial console drops a few stray bytes into a log, which is still text.
    if len(head) - len(head.translate(_CONTROLS)) > len(head) / 50:
        raise UnreadableError(
            f"The log {name} is binary data, not text. Give what the profiling tool printed."
        )
    return text

"""The text of a log, from a file, a pipe or standard input, in whatever encoding it has."""

import codecs
import os
import re
import sys

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike, check_input_file
from layerscope._base.units import size

MAX_BYTES = 100_000_000

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it begins with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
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
    """The bytes are no log in any format: there are too many, or they are not text."""


def read_text(path: PathLike) -> str:
    if "\n" in str(path):
        raise LayerscopeError("explain takes a log's path, not its text. Save it to a file.")
    name = "on standard input" if str(path) == "-" else str(path)
    try:
        data = _standard_input() if str(path) == "-" else _file(path)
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


def _standard_input() -> bytes:
    if sys.stdin is None or sys.stdin.closed:
        return b""
    if stream := getattr(sys.stdin, "buffer", None):
        return bytes(stream.read(MAX_BYTES + 1))
    return sys.stdin.read(MAX_BYTES + 1).encode(errors="replace")


def _file(path: PathLike) -> bytes | None:
    """None for a file that is too large to be worth reading."""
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
    encoding = _encoding(data[:_SAMPLE])
    head = data[:_SAMPLE].decode(encoding or "latin-1", "replace")
    # A serial console drops a few stray bytes into a log, which is still text.
    if len(head) - len(head.translate(_CONTROLS)) > len(head) / 50:
        raise UnreadableError(
            f"The log {name} is binary data, not text. Give what the profiling tool printed."
        )
    for guess in () if encoding else ("utf-8", "gb18030"):
        try:
            return data.decode(guess)
        except UnicodeDecodeError:
            continue
    return data.decode(encoding or "utf-8", "replace")


def _encoding(head: bytes) -> str | None:
    """What a byte-order mark says, or the zero bytes of UTF-16 that has none."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    letters = {
        encoding: len(re.findall(r"[\w ]", head.decode(encoding, "replace"), re.ASCII))
        for encoding in ("utf-16-le", "utf-16-be")
    }
    likelier = max(letters, key=letters.__getitem__)
    return likelier if letters[likelier] > len(head) / 10 else None

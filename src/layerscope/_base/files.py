"""Reads and writes files. A bad input gets a clear error, and no partial output is left."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from layerscope._base.errors import LayerscopeError, RunError, describe

PathLike = str | os.PathLike[str]
_FULL_BYTES = 100_000

# In order of preference. GB2312 is the common part of GB18030, which comes after Western
# Windows because it reads "µs" of that code page as one rare Chinese character.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "gb2312", "cp1252", "gb18030"]


def check_input_file(path: PathLike, what: str, *, max_bytes: int | None = None) -> Path:
    """Check that `path` is a readable file and is not empty. `what` names it in errors."""
    file = Path(path).expanduser()
    try:
        if file.is_dir():
            raise LayerscopeError(f"{file} is a folder. Give the {what} file itself.")
        size = file.stat().st_size
        if file.is_file():
            file.open("rb").close()
    except FileNotFoundError:
        raise LayerscopeError(f"The {what} {file} does not exist. Check the path.") from None
    except OSError as error:
        raise LayerscopeError(
            f"Can't read the {what} {file}: {error.strerror}. Check the path and its permissions."
        ) from error
    if size == 0 and file.is_file():
        raise LayerscopeError(f"The {what} {file} is empty. Save or download it again.")
    if max_bytes is not None and size > max_bytes:
        raise LayerscopeError(
            f"The {what} {file} has {size:,} bytes, over the limit of {max_bytes:,}. "
            "Check that it is the right file."
        )
    return file


def read_text(path: PathLike, what: str, *, max_bytes: int | None = None) -> str:
    """Read a user's text file in any common encoding. The arguments are `check_input_file`'s."""
    return decode_text(check_input_file(path, what, max_bytes=max_bytes).read_bytes())


def decode_text(data: bytes) -> str:
    """Decode text in one of `_ENCODINGS`, without its byte-order mark. Line ends are kept."""
    if data.count(0) * 10 <= len(data):  # UTF-16 can be valid UTF-8 too, but with many zeros
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
    from charset_normalizer import from_bytes  # slow to import, and UTF-8 does not need it

    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=1, enable_fallback=False)
    ranks = [
        (round(match.chaos, 1), _ENCODINGS.index(encoding), str(match))
        for match in matches
        for encoding in match.could_be_from_charset
    ]
    return min(ranks)[2] if ranks else data.decode("utf-8-sig", "replace")


def check_output_file(path: PathLike) -> Path:
    """Check that `path` can be written, so that long work does not end in an error."""
    file = Path(path).expanduser()
    if file.is_dir():
        raise LayerscopeError(f"{file} is a folder. Give a file name to write to.")
    if not file.parent.is_dir():
        raise LayerscopeError(f"Can't write {file}: create the folder {file.parent} first.")
    if not os.access(file.parent, os.W_OK):
        raise LayerscopeError(f"Can't write {file}: the folder is read-only. Choose another.")
    return file


def protect_inputs(outputs: Iterable[PathLike], inputs: Iterable[PathLike], flag: str) -> None:
    """Refuse to write over a file that is read, under whatever name or link."""
    existing = list(filter(os.path.isfile, map(os.path.expanduser, inputs)))
    for path in map(os.path.expanduser, outputs):
        if os.path.exists(path) and any(os.path.samefile(path, file) for file in existing):
            raise LayerscopeError(
                f"{path} is an input, and would be overwritten. Give {flag} another name."
            )


@contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """Yield a temporary name beside `path`, which replaces `path` only if the block completes."""
    file = check_output_file(path).resolve()
    if file.exists() and not file.is_file():
        raise LayerscopeError(f"{file} is not a regular file. Give another name to write to.")
    partial = file.with_name(f".{os.urandom(4).hex()}.{file.name}")
    try:
        yield partial
        partial.replace(file)
    except OSError as error:
        raise LayerscopeError(
            f"Can't write {file}: {error.strerror or error}. Free some space or choose another "
            "folder; nothing was changed."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace", newline="")


def cache_folder(name: str) -> Path:
    """Create a folder in the user's cache, or under `LAYERSCOPE_CACHE` if that is set."""
    from platformdirs import user_cache_dir

    folder = Path(os.environ.get("LAYERSCOPE_CACHE") or user_cache_dir("layerscope", False), name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LayerscopeError(
            f"Can't create the cache folder {folder}: {error.strerror}. "
            "Set LAYERSCOPE_CACHE to a folder that you can write to."
        ) from error
    return folder


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder. If the block fails on a full disk, name that as the cause.

    Libraries report a write that was cut short in many ways, so the free space is asked too.
    """
    import shutil
    import tempfile

    remedy = "Free some space there, or set TMPDIR to another folder."
    try:
        folder = tempfile.TemporaryDirectory(prefix="layerscope-", ignore_cleanup_errors=True)
    except OSError as error:
        raise RunError(f"Can't create a temporary folder ({describe(error)}). {remedy}") from error
    with folder as name:
        try:
            yield Path(name)
        except Exception as error:
            is_refused = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            if is_refused or shutil.disk_usage(name).free < _FULL_BYTES:
                parent = os.path.dirname(name)
                raise RunError(f"The temporary folder {parent} is full. {remedy}") from error
            raise

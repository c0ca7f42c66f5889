"""Reading and writing files safely: clear refusals going in, no partial file coming out."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from layerscope._base.errors import LayerscopeError

PathLike = str | os.PathLike[str]


def check_input_file(path: PathLike, what: str, *, max_bytes: int | None = None) -> Path:
    """Check that `path` is a readable file with something in it. `what` names it in errors."""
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


def check_output_file(path: PathLike) -> Path:
    """Check before long work that its result has somewhere to go."""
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
    existing = [one for one in map(os.path.expanduser, inputs) if os.path.isfile(one)]
    for path in map(os.path.expanduser, outputs):
        if os.path.exists(path) and any(os.path.samefile(path, one) for one in existing):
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
    """A folder for results that can be made again, under `LAYERSCOPE_CACHE` if that is set."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("LAYERSCOPE_CACHE") or Path(base, "layerscope"), name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LayerscopeError(
            f"Can't create the cache folder {folder}: {error.strerror}. "
            "Set LAYERSCOPE_CACHE to a folder that you can write to."
        ) from error
    return folder

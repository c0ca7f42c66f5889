"""Caches conversions by content. A stale result would be wrong, so any doubt is a miss."""

import hashlib
import importlib.metadata
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import cache_folder

MAX_BYTES = 4 * 10**9
"""Beyond this, the conversions that were used longest ago are removed."""

Metadata = dict[str, Any]
_MANIFEST = "manifest.json"


def build_cached(
    parts: Sequence[object], folder: Path, build: Callable[[Path], Metadata]
) -> tuple[Path, Metadata]:
    """Return a new folder in `folder` with the files that `build` writes, and the JSON it returns.

    `parts` is all that the result depends on. A path among them stands for the file's content.
    A cache that can't be read or written costs only time.
    """
    key = key_of(parts)
    result = Path(tempfile.mkdtemp(dir=folder))
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError, LayerscopeError):
        return result, _restore(cache_folder("conversions") / key, result)
    result = Path(tempfile.mkdtemp(dir=folder))
    facts: Metadata = json.loads(json.dumps(build(result)))
    with suppress(OSError, LayerscopeError):
        _store(result, facts, cache_folder("conversions") / key)
    return result, facts


def versions(*packages: str) -> dict[str, str | None]:
    found: dict[str, str | None] = dict.fromkeys(("layerscope", *packages))
    for name in found:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def key_of(value: object) -> str:
    digest = hashlib.sha256()
    for piece in _encode(value):
        digest.update(f"{len(piece)}:".encode())
        digest.update(piece)
    return digest.hexdigest()[:40]


def _encode(value: object) -> Iterator[bytes]:
    """Yield a value's bytes. A value of an unknown type gets random bytes, and never matches."""
    if value is None or isinstance(value, str | int | float):
        yield repr(value).encode()
    elif isinstance(value, Path):
        yield _file_digest(value).encode()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield f"{value.dtype}{value.shape}".encode()
        yield value.tobytes()
    elif isinstance(value, Mapping):
        yield from _encode(list(value.items()))
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}]".encode()
        for item in value:
            yield from _encode(item)
    else:
        yield os.urandom(16)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _restore(entry: Path, result: Path) -> Metadata:
    manifest = json.loads((entry / _MANIFEST).read_bytes())
    if manifest["digest"] != _manifest_digest(manifest["files"], manifest["facts"]):
        raise ValueError("the manifest is damaged")
    for name, digest in manifest["files"].items():
        shutil.copyfile(entry / name, result / name)
        if _file_digest(result / name) != digest:
            raise ValueError(f"{name} is damaged")
    os.utime(entry)
    return dict(manifest["facts"])


def _manifest_digest(files: Mapping[str, str], facts: Metadata) -> str:
    return hashlib.sha256(json.dumps([files, facts]).encode()).hexdigest()


def _store(result: Path, facts: Metadata, entry: Path) -> None:
    if _size(result) > MAX_BYTES:
        return
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".") as staging:
        staged = Path(shutil.copytree(result, Path(staging, "entry")))
        files = {file.name: _file_digest(file) for file in staged.iterdir()}
        manifest = {"files": files, "facts": facts, "digest": _manifest_digest(files, facts)}
        (staged / _MANIFEST).write_text(json.dumps(manifest))
        shutil.rmtree(entry, ignore_errors=True)
        staged.rename(entry)
    os.utime(entry)
    _trim(entry.parent)


def _trim(cache: Path) -> None:
    kept = 0
    for entry in sorted(cache.iterdir(), key=lambda entry: -entry.stat().st_mtime_ns):
        kept += _size(entry)
        if kept > MAX_BYTES:
            shutil.rmtree(entry, ignore_errors=True)


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())

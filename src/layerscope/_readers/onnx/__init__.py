"""Reads ONNX files without their weights."""

import atexit
import functools
import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from layerscope._base.errors import LayerscopeError, describe
from layerscope._base.gc import pause_gc
from layerscope._onnx.file import extents, read_structure
from layerscope._readers.onnx import ports
from layerscope._readers.onnx.arrays import make_feeds
from layerscope._readers.onnx.values import MALFORMED
from layerscope._records import Graph
from layerscope._request import Array, Loaded, Port, Source

__all__ = ["feeds", "input_ports", "load", "read", "read_class_names", "read_metadata"]


def load(source: Source, format: str, *, run: bool) -> Loaded:
    """Check the file and the inputs given. Dimensions may stay free until `read` or `feeds`."""
    in_memory = isinstance(source.model, onnx.ModelProto)
    path = _save_to_scratch(source.model) if in_memory else Path(source.model)
    _parse_cached.cache_clear()
    with _refuse_malformed(path):
        model = _read_model(path)
        extents(model, path)
        notes = tuple(ports.bind(model.graph, source).notes)
    name = (model.graph.name or "model") if in_memory else path.name
    return Loaded(name, format, source, path=path, notes=notes, to_run=run)


def read(loaded: Loaded, *, train: bool, values: bool) -> Graph:
    from layerscope._readers.onnx.graph import build_graph

    assert loaded.path
    with _refuse_malformed(loaded.path), pause_gc():
        return build_graph(_read_model(loaded.path), loaded.path, loaded, values=values)


def feeds(loaded: Loaded) -> dict[str, Array]:
    assert loaded.path
    return make_feeds(ports.bind(_read_model(loaded.path).graph, loaded.source))


def input_ports(loaded: Loaded) -> list[Port]:
    assert loaded.path
    return ports.declared_ports(_read_model(loaded.path).graph)


def read_class_names(loaded: Loaded) -> list[str]:
    assert loaded.path
    return ports.declared_classes(_read_model(loaded.path))


def read_metadata(loaded: Loaded) -> dict[str, str]:
    assert loaded.path
    return {entry.key: entry.value for entry in _read_model(loaded.path).metadata_props}


@contextmanager
def _refuse_malformed(path: Path) -> Iterator[None]:
    """Report any failure as a bad file. Protobuf parses many files that are not valid ONNX."""
    try:
        yield
    except (*MALFORMED, RecursionError) as error:
        raise LayerscopeError(
            f"{path} can't be read as ONNX ({describe(error, 160)}). Check it with "
            "onnx.checker.check_model, and export it again if that fails too."
        ) from error


def _read_model(path: Path) -> onnx.ModelProto:
    """Parse the file, once for a `load` and the calls after it. Do not change the result."""
    status = path.stat() if path.exists() else None
    return _parse_cached(path, status and (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(maxsize=1)
def _parse_cached(path: Path, version: object) -> onnx.ModelProto:
    return read_structure(path)


def _save_to_scratch(model: onnx.ModelProto) -> Path:
    """Write a model to a file that lasts as long as the process, because runtimes open files."""
    try:
        content = model.SerializeToString()
        path = _scratch_folder() / f"{hashlib.sha256(content).hexdigest()[:16]}.onnx"
        if not path.exists():
            path.write_bytes(content)
    except Exception as error:  # protobuf's error for over 2 GB differs by version
        raise LayerscopeError(
            f"Can't write the model to a temporary file ({describe(error)}). Save it with "
            "onnx.save(model, path, save_as_external_data=True) and give the path."
        ) from error
    return path


@functools.cache
def _scratch_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="layerscope-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)

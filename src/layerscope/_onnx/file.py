"""An ONNX file on disk: its structure, its tensors one at a time, and copies of it."""

import mmap
from collections.abc import Iterable, Iterator
from math import prod
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike, check_input_file
from layerscope._onnx import wire
from layerscope._onnx.dtypes import DTYPES
from layerscope._records import storage_bytes
from layerscope._request import Array

_ALIGNMENT = 4096
_CHUNK_BYTES = 2**24


class Extent(NamedTuple):
    file: Path
    offset: int
    length: int


def read_structure(path: PathLike) -> onnx.ModelProto:
    """The model without the bytes of its large tensors.

    Those are marked as external data, relative to the file's folder, even where they lie in the
    file itself. Refuses what is not a whole ONNX model.
    """
    path = check_input_file(path, "model")
    model = onnx.ModelProto()
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
            model.ParseFromString(wire.without_weights(view, path.name))
    except OSError as error:
        raise LayerscopeError(
            f"Can't read the model {path}: {error.strerror}. Copy it to an ordinary file."
        ) from error
    except (ValueError, IndexError, RecursionError, DecodeError) as error:
        raise _damaged(path) from error
    # Operator sets follow the graph in the file, so a cut between the two still parses.
    if not model.graph.output or (model.ir_version >= 3 and not model.opset_import):
        raise _damaged(path)
    return model


def _damaged(path: Path) -> LayerscopeError:
    return LayerscopeError(
        f"{path} is not a whole ONNX model: it is truncated, damaged or another kind of file. "
        "Export or download it again."
    )


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    tensors = [*_graph_tensors(model.graph)]
    for function in model.functions:
        tensors += _node_tensors(function.node)
    return (tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL)


def _graph_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _node_tensors(graph.node)


def _node_tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("g"):
                yield from _graph_tensors(attribute.g)


def extents(model: onnx.ModelProto, path: Path) -> list[tuple[onnx.TensorProto, Extent]]:
    """Where each external tensor lies. Refuses data that is missing, short or out of bounds."""
    files: dict[str, tuple[Path, int]] = {}
    return [(tensor, _extent(tensor, path, files)) for tensor in external_tensors(model)]


def _extent(tensor: onnx.TensorProto, path: Path, files: dict[str, tuple[Path, int]]) -> Extent:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if location not in files:
        files[location] = _data_file(location, path)
    file, size = files[location]
    needed = storage_bytes(prod(tensor.dims), DTYPES.get(tensor.data_type)) or 0
    try:
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or needed)
    except ValueError:
        raise _damaged(path) from None
    if min(offset, length, *tensor.dims) < 0:
        raise LayerscopeError(
            f"The tensor {tensor.name} in {path} has a negative dimension or offset. "
            "The file is damaged: export it again."
        )
    if offset + length > size or length < needed:
        raise LayerscopeError(
            f"{file} is truncated: it lacks data for the tensor {tensor.name} of shape "
            f"{tuple(tensor.dims)}. Export or download the model again."
        )
    return Extent(file, offset, length)


def _data_file(location: str, path: Path) -> tuple[Path, int]:
    if location == path.name:
        return path, path.stat().st_size
    if not isinstance(location, str) or not location or "\0" in location:
        raise _damaged(path)
    file, spelled = path.parent / location, PureWindowsPath(location)
    # A hub's cache links both files into one store, so the model's own target counts as home.
    homes = (path.parent.resolve(), path.resolve().parent)
    try:
        leaves = spelled.anchor or ".." in spelled.parts
        if leaves or not any(file.resolve().is_relative_to(home) for home in homes):
            raise LayerscopeError(
                f"{path} keeps external data in {location}, which is outside the model's folder. "
                "Save the model again with its data beside it."
            )
        if file.is_file():
            return file, file.stat().st_size
    except (OSError, RuntimeError):  # a name too long, or a loop of links
        pass
    raise LayerscopeError(
        f"{path} keeps its weights in the external data file {location}, which is missing. "
        f"Put that file beside {path.name}."
    )


def tensor_array(tensor: onnx.TensorProto, path: Path) -> Array:
    """The values of one tensor of the model at `path`."""
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raw = _bytes(_extent(tensor, path, {}))
        tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw)
    try:
        array: Array = onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise LayerscopeError(
            f"The data of the tensor {tensor.name} in {path} does not fit its shape and type. "
            "The file is damaged: export it again."
        ) from error
    return array


def _bytes(extent: Extent) -> bytes:
    with extent.file.open("rb") as file:
        file.seek(extent.offset)
        return file.read(extent.length)


def write_copy(model: onnx.ModelProto, path: Path, target: Path) -> None:
    """Save a structure that was read from `path`, with its large tensors beside `target`.

    The bytes are copied, because runtimes refuse links that leave a model's folder.
    """
    data_name = f"{target.name}.data"
    try:
        with target.with_name(data_name).open("wb") as data:
            for tensor, extent in extents(model, path):
                if extent.length > wire.LARGE_BYTES:
                    wire.point_at(tensor, data_name, _append(data, extent), extent.length)
                else:  # runtimes can't infer shapes from a constant that is external
                    tensor.raw_data = _bytes(extent)
                    tensor.ClearField("data_location")
                    tensor.ClearField("external_data")
        target.write_bytes(model.SerializeToString())
    except OSError as error:
        raise LayerscopeError(
            f"Can't write a working copy of {path} in {target.parent}: {error.strerror}. "
            "Free some space there, or set TMPDIR to another folder."
        ) from error


def _append(data: BinaryIO, extent: Extent) -> int:
    data.write(bytes(-data.tell() % _ALIGNMENT))
    start = data.tell()
    for done in range(0, extent.length, _CHUNK_BYTES):
        length = min(_CHUNK_BYTES, extent.length - done)
        data.write(_bytes(Extent(extent.file, extent.offset + done, length)))
    return start


def onnx_files(path: Path) -> tuple[Path, ...]:
    """The model and the files that hold its external data."""
    data = (extent.file for _, extent in extents(read_structure(path), path))
    return tuple(dict.fromkeys((path, *data)))


def onnx_bytes(path: Path) -> int:
    """The size of the model with its external data."""
    return sum(file.stat().st_size for file in onnx_files(path))

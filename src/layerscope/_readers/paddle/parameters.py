"""The .pdiparams file beside a program: its tensors, one after another in the order of names."""

import os
import struct
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from layerscope._base.errors import LayerscopeError
from layerscope._readers.paddle.messages import DTYPES, decode_message
from layerscope._readers.paddle.program import Program
from layerscope._records import Shape, storage_bytes
from layerscope._request import Array

_UNSAVED = "__non_persistable"
_MAX_HEADER_BYTES = 4096


class Extent(NamedTuple):
    file: Path
    offset: int
    shape: Shape
    dtype: str

    def array(self) -> "Array | None":
        """Read the values. Returns None for a type that numpy lacks."""
        if self.dtype == "float8":
            return None
        stored = "uint16" if self.dtype == "bfloat16" else self.dtype
        values = np.fromfile(self.file, stored, prod(self.shape), offset=self.offset)
        if self.dtype == "bfloat16":  # the upper half of a float32
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.reshape(self.shape)


def saved_names(program: Program) -> list[str]:
    return sorted(name for name in program.stored if not name.endswith(_UNSAVED))


def weights_file(model: Path) -> Path:
    """Find the weights file. Paddle 1 used __model__ and __params__, or model and params."""
    usual = model.with_suffix(".pdiparams")
    older = model.with_name(model.name.replace("model", "params"))
    return older if not model.suffix and older != model and older.is_file() else usual


def extents(program: Program, model: Path) -> Mapping[str, Extent]:
    """Where each stored tensor lies. Refuses a file that is missing, cut or of another model."""
    path, names = weights_file(model), saved_names(program)
    if not names:
        return {}
    try:
        with path.open("rb") as file:
            found = {name: _next_extent(file, path) for name in names}
            whole = file.tell() == os.fstat(file.fileno()).st_size
    except OSError as error:
        raise LayerscopeError(
            f"Can't read the weights {path}: {error.strerror}. Put the file beside {model.name}."
        ) from error
    except (ValueError, KeyError, OverflowError, struct.error):
        whole = False
    if not whole or any(_differs(found[name], program.declared[name].dims) for name in names):
        raise LayerscopeError(
            f"The weights {path} are damaged or do not belong to {model.name}. "
            "Save or download both files again."
        )
    return found


def _differs(extent: Extent, dims: Shape | None) -> bool:
    return bool(dims and min(dims) > 0 and prod(dims) != prod(extent.shape))


def _next_extent(file: BinaryIO, path: Path) -> Extent:
    """A version, tables of sequence offsets, a version, a description and then the values."""
    _, tables = struct.unpack("<IQ", file.read(12))
    for _ in range(min(tables, _MAX_HEADER_BYTES)):
        file.seek(struct.unpack("<Q", file.read(8))[0] % 2**40, os.SEEK_CUR)
    _, length = struct.unpack("<II", file.read(8))
    tensor = decode_message("Tensor", file.read(min(length, _MAX_HEADER_BYTES)))
    extent = Extent(path, file.tell(), tuple(tensor.dims), DTYPES[tensor.dtype])
    file.seek(abs(storage_bytes(prod(extent.shape), extent.dtype) or 0) % 2**40, os.SEEK_CUR)
    return extent

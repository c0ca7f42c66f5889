"""The files that a command reads, which its output must not replace."""

import os
from collections.abc import Iterator
from typing import Any

from layerscope._base.files import PathLike
from layerscope._request import Loaded


def list_input_files(
    loaded: Loaded, calibration: PathLike | None, input: Any = None
) -> list[PathLike]:
    """Whatever may name such a file; some of the names may be of none."""
    source = loaded.source
    code = source.model.rpartition(":")[0] if isinstance(source.model, str) else None
    names = [loaded.path, code, source.checkpoint, calibration, *_samples(input)]
    if loaded.format == "onnx" and loaded.path:
        from layerscope._onnx.file import onnx_files

        names += onnx_files(loaded.path)
    return [name for name in names if name]


def _samples(input: Any) -> Iterator[PathLike]:
    for one in input if isinstance(input, list | tuple) else [input]:
        if isinstance(one, str | os.PathLike):
            yield from (one, os.fspath(one).rpartition("=")[2])

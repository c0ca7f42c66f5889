"""The files that a command reads, which its output must not replace."""

import os
from collections.abc import Iterator

from layerscope._base.files import PathLike
from layerscope._request import Dataset, Loaded
from layerscope._request.data.files import list_sample_files


def list_input_files(
    loaded: Loaded, calibration: object, input: object = None, dataset: Dataset | None = None
) -> list[PathLike]:
    """Whatever may name such a file; some of the names may be of none."""
    source = loaded.source
    code = source.model.rpartition(":")[0] if isinstance(source.model, str) else None
    names = [
        loaded.path,
        code,
        source.checkpoint,
        source.tokenizer,
        *_samples(input),
        *_samples(calibration),
    ]
    names += dataset.files if dataset else ()
    if loaded.format == "onnx" and loaded.path:
        from layerscope._onnx.file import onnx_files

        names += onnx_files(loaded.path)
    return [name for name in names if name]


def _samples(input: object) -> Iterator[PathLike]:
    for one in input if isinstance(input, list | tuple) else [input]:
        if isinstance(one, str | os.PathLike):
            for name in (os.fspath(one), os.fspath(one).rpartition("=")[2]):
                yield from list_sample_files(name)

"""Writes a model as a runtime's file, and gets that file's outputs."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from layerscope import _readers
from layerscope._convert import conversion
from layerscope._measure.latency import open_session
from layerscope._measure.output_checks import reference_outputs
from layerscope._request import Array, Source, parse_inputs
from layerscope._sessions.job import Job


class Written(NamedTuple):
    """The model and its companions, what they give, and the precision that they computed in."""

    files: tuple[Path, ...]
    outputs: list[Array]
    precision: str | None
    warnings: tuple[str, ...] = ()


def write(job: Job, path: Path) -> Written:
    """`path` is in an empty folder, which takes any companions too."""
    return _WRITERS.get(job.target.runtime, _copied)(job, path)


def _run(job: Job, *files: Path) -> Written:
    with open_session(replace(job, files=files)) as subject:
        precision = subject.finish().get("precision") or job.precision
        return Written(files, subject.outputs() or [], precision)


def _copied(job: Job, path: Path) -> Written:
    files = (path, *(path.with_suffix(file.suffix) for file in job.files[1:]))
    for source, target in zip(job.files, files, strict=True):
        shutil.copyfile(source, target)
    return _run(job, *files)


def _onnx(job: Job, path: Path) -> Written:
    from layerscope._onnx import storage
    from layerscope._onnx.file import onnx_files

    storage.save(storage.load(job.files[0]), path)
    return _run(job, *onnx_files(path))


def _openvino(job: Job, path: Path) -> Written:
    shapes = {name: array.shape for name, array in job.feeds.items()}
    request = {"model": job.files[0], "output": path, "shapes": shapes, "fp16": job.target.fp16}
    with conversion.converting(job.loaded, "openvino"), tempfile.TemporaryDirectory() as work:
        conversion.run_script("to_openvino", request, Path(work), sys.executable)
    exact = replace(job, options={**job.options, "optimize": False})  # bfloat16 would hide faults
    return _run(exact, path, path.with_suffix(".bin"))


def _torchscript(job: Job, path: Path) -> tuple[Source, tuple[str, ...]]:
    from layerscope._convert import capture

    with capture.flat_call(job.loaded) as (flat, inputs):
        module, warnings = capture.script_module(flat, inputs)
        module.save(str(path))
    return Source(path, parse_inputs(list(inputs))), warnings


def _program(job: Job, path: Path) -> tuple[Source, tuple[str, ...]]:
    """The model keeps its own signature, unless that holds objects that can't be saved."""
    import torch

    from layerscope._convert import capture

    with capture.flat_call(job.loaded) as (flat, inputs):
        with suppress(Exception):
            torch.export.save(torch.export.export(flat.model, *flat.call, strict=False), path)
            return Source(path, trust=True), ()
        torch.export.save(capture.export_program(flat, inputs), path)
    return Source(path, trust=True), ()


def _torch(job: Job, path: Path) -> Written:
    with conversion.converting(job.loaded, "torch"):
        source, warnings = (_program if path.suffix == ".pt2" else _torchscript)(job, path)
    outputs = reference_outputs(_readers.load(source, run=True), path.parent)
    return Written((path,), outputs, job.precision, warnings)


_WRITERS: Mapping[str, Callable[[Job, Path], Written]] = {
    "onnxruntime": _onnx,
    "openvino": _openvino,
    "torch": _torch,
}

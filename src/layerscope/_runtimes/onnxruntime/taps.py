"""Makes the tensors inside an ONNX model readable, on any runtime that reads ONNX."""

from dataclasses import replace
from pathlib import Path

from layerscope import _readers
from layerscope._analysis.layer_errors.taps import Taps
from layerscope._onnx.file import onnx_files
from layerscope._onnx.taps import read_taps, write_exposed_copy
from layerscope._sessions.job import Job


def expose_taps(job: Job, folder: Path) -> tuple[Job, Taps]:
    taps = read_taps(job.files[0], _readers.read(job.context))
    write_exposed_copy(job.files[0], taps, folder / "exposed.onnx")
    return replace(job, files=onnx_files(folder / "exposed.onnx")), taps

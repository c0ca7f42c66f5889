"""Gets a model ready for ONNX Runtime, exporting and quantising it if need be."""

from dataclasses import replace
from math import prod
from pathlib import Path

from layerscope import _readers
from layerscope._convert.to_onnx import as_onnx, lower_precision
from layerscope._onnx.dtypes import DTYPES
from layerscope._onnx.file import onnx_files, read_structure
from layerscope._records import main_precision
from layerscope._request import Dataset, Target
from layerscope._request.calibration import read_calibration
from layerscope._sessions.job import Export, Job


def prepare(job: Job, folder: Path) -> Job:
    loaded, target = job.loaded, job.target
    model = as_onnx(loaded, folder)
    if isinstance(target.calibration, Dataset):
        samples, warnings = read_calibration(target.calibration, _readers.feeds(model))
        model = lower_precision(model, folder, target.int8, samples)
        model = replace(model, warnings=(*model.warnings, *warnings))
    elif target.int8 or target.fp16:
        model = lower_precision(model, folder, target.int8, [])
    assert model.path
    return replace(
        job,
        files=onnx_files(model.path),
        feeds=_readers.feeds(model),
        converted=model is not loaded,
        precision="int8"
        if target.int8
        else "float16"
        if target.fp16
        else _find_precision(model.path),
        notes=_precision_notes(target),
        warnings=model.warnings,
        context=model,
    )


def _precision_notes(target: Target) -> tuple[str, ...]:
    if target.int8 and not target.calibration:
        return (
            "Quantised dynamically. --calibration gives static int8, which suits convolutions.",
        )
    if target.fp16 and not target.device.startswith("cuda"):
        return ("On a CPU without float16 kernels, ONNX Runtime casts back to float32.",)
    return ()


def _find_precision(path: Path) -> str:
    graph = read_structure(path).graph
    if any(node.op_type == "MatMulNBits" for node in graph.node):
        return "int4"
    constants = [a.t for node in graph.node if node.op_type == "Constant" for a in node.attribute]
    tensors = (*graph.initializer, *constants)
    return main_precision((DTYPES.get(tensor.data_type), prod(tensor.dims)) for tensor in tensors)


def write(job: Job, path: Path) -> Export:
    from layerscope._onnx import storage

    storage.save(storage.load(job.files[0]), path)
    files = onnx_files(path)
    return Export(files, replace(job, files=files))

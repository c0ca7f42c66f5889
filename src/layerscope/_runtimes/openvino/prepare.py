"""Gets a model ready for OpenVINO, which reads ONNX by itself."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from layerscope import _readers
from layerscope._base.files import check_input_file
from layerscope._convert import conversion
from layerscope._convert.to_onnx import as_onnx, lower_precision
from layerscope._onnx.file import onnx_files
from layerscope._readers.openvino.network import read_network
from layerscope._sessions.job import Export, Job


def prepare(job: Job, folder: Path) -> Job:
    loaded, target = job.loaded, job.target
    options = {"fp16": target.fp16, "int8": target.int8}
    if loaded.format == "openvino":
        assert loaded.path
        conversion.refuse_precision_flags_for_native_file(loaded, replace(target, fp16=False))
        files: tuple[Path, ...] = (loaded.path,)
        if any(layer.type == "Const" for layer in read_network(loaded.path)):
            files += (check_input_file(loaded.path.with_suffix(".bin"), "weights file"),)
        return replace(job, files=files, feeds=_readers.feeds(loaded), options=options)
    model = as_onnx(loaded, folder)
    feeds = _readers.feeds(model)
    samples, warnings = conversion.calibration_samples(target, feeds)
    if samples:
        model = lower_precision(model, folder, True, samples)
    assert model.path
    files = onnx_files(model.path)
    return replace(
        job,
        files=files,
        feeds=feeds,
        options=options,
        converted=True,
        warnings=model.warnings + warnings,
        context=model,
    )


def write(job: Job, path: Path) -> Export:
    shapes = {name: array.shape for name, array in job.feeds.items()}
    request = {"model": job.files[0], "output": path, "shapes": shapes, "fp16": job.target.fp16}
    with conversion.converting(job.loaded, "openvino"), tempfile.TemporaryDirectory() as work:
        conversion.run_script("to_openvino", request, Path(work), sys.executable)
    files = (path, path.with_suffix(".bin"))
    # The check runs in float32, as bfloat16 would hide faults.
    return Export(files, replace(job, files=files).with_options(optimize=False))

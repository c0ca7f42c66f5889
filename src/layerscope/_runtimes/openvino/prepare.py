"""Gets a model ready for OpenVINO, which reads ONNX by itself."""

import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from layerscope import _readers
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import check_input_file
from layerscope._convert import conversion
from layerscope._convert.to_onnx import as_onnx, lower_precision
from layerscope._onnx.file import onnx_files
from layerscope._request import Port
from layerscope._request.binding import make_file_feeds
from layerscope._sessions.job import Export, Job

_TYPE_LETTERS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}


def prepare(job: Job, folder: Path) -> Job:
    loaded, target = job.loaded, job.target
    options = {"fp16": target.fp16, "int8": target.int8}
    if loaded.format == "openvino":
        assert loaded.path
        conversion.refuse_precision_flags_for_native_file(loaded, replace(target, fp16=False))
        declared, weighted = _read(loaded.path)
        weights = (
            [check_input_file(loaded.path.with_suffix(".bin"), "weights file")] if weighted else []
        )
        return replace(
            job,
            files=(loaded.path, *weights),
            feeds=make_file_feeds(loaded.source, declared),
            options=options,
        )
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


def _read(path: Path) -> tuple[list[Port], bool]:
    """The inputs of an .xml file, and whether it has weights."""
    try:
        layers = ElementTree.parse(path).findall("layers/layer")
        declared = [_declared(layer) for layer in layers if layer.get("type") == "Parameter"]
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise LayerscopeError(
            f"{path} is a truncated or damaged OpenVINO model. Convert or download it again."
        ) from error
    return declared, any(layer.get("type") == "Const" for layer in layers)


def _declared(layer: ElementTree.Element) -> Port:
    data = layer.findall("data")[0].attrib
    dims = [dim.strip() for dim in data["shape"].split(",") if dim.strip()]
    shape = tuple(int(dim) if dim.isdigit() else None for dim in dims)
    return Port.of(
        layer.attrib["name"], None if dims == ["..."] else shape, parse_dtype(data["element_type"])
    )


def parse_dtype(text: str) -> str | None:
    if found := re.fullmatch(r"(b?f|i|u)(\d+)", text):
        return _TYPE_LETTERS[found[1]] + found[2]
    return "bool" if text == "boolean" else None


def write(job: Job, path: Path) -> Export:
    shapes = {name: array.shape for name, array in job.feeds.items()}
    request = {"model": job.files[0], "output": path, "shapes": shapes, "fp16": job.target.fp16}
    with conversion.converting(job.loaded, "openvino"), tempfile.TemporaryDirectory() as work:
        conversion.run_script("to_openvino", request, Path(work), sys.executable)
    files = (path, path.with_suffix(".bin"))
    # The check runs in float32, as bfloat16 would hide faults.
    return Export(files, replace(job, files=files).with_options(optimize=False))

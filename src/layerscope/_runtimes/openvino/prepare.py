"""OpenVINO on the CPU. It reads ONNX itself, and says which nodes each kernel came from."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from layerscope import _readers
from layerscope._analysis.matching.by_hints import map_to_source_graph
from layerscope._analysis.matching.by_order import assign_paired_kernels
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import check_input_file
from layerscope._convert import conversion
from layerscope._convert.to_onnx import as_onnx, lower_precision
from layerscope._logs.kinds import classify, is_inserted
from layerscope._measure.latency import profiling
from layerscope._onnx.file import onnx_files
from layerscope._onnx.stamps import STAMP, remove_stamps, write_stamped_copy
from layerscope._records import Graph, Kernel
from layerscope._request import Loaded, Target
from layerscope._request.binding import Declared, bind_file_inputs
from layerscope._sessions.job import Job

_TYPE_LETTERS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}


def prepare(loaded: Loaded, target: Target, folder: Path) -> Job:
    options = {"fp16": target.fp16, "int8": target.int8}
    if loaded.format == "openvino":
        assert loaded.path
        conversion.refuse_precision_flags_for_native_file(loaded, replace(target, fp16=False))
        declared, weighted = _read(loaded.path)
        weights = (
            [check_input_file(loaded.path.with_suffix(".bin"), "weights file")] if weighted else []
        )
        return Job(
            loaded,
            target,
            (loaded.path, *weights),
            bind_file_inputs(loaded, declared),
            options=options,
        )
    model = as_onnx(loaded, folder)
    feeds = _readers.feeds(model)
    samples, warnings = conversion.calibration_samples(target, feeds)
    if samples:
        model = lower_precision(model, folder, True, samples)
    assert model.path
    files = onnx_files(model.path)
    return Job(
        loaded,
        target,
        files,
        feeds,
        options=options,
        converted=True,
        warnings=model.warnings + warnings,
        context=model,
    )


def _read(path: Path) -> tuple[list[Declared], bool]:
    """The inputs of an .xml file, and whether it has weights."""
    try:
        layers = ElementTree.parse(path).findall("layers/layer")
        declared = [_declared(layer) for layer in layers if layer.get("type") == "Parameter"]
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise LayerscopeError(
            f"{path} is a truncated or damaged OpenVINO model. Convert or download it again."
        ) from error
    return declared, any(layer.get("type") == "Const" for layer in layers)


def _declared(layer: ElementTree.Element) -> Declared:
    data = layer.findall("data")[0].attrib
    dims = [dim.strip() for dim in data["shape"].split(",") if dim.strip()]
    shape = tuple(int(dim) if dim.isdigit() else None for dim in dims)
    return Declared(
        layer.attrib["name"], None if dims == ["..."] else shape, _dtype(data["element_type"])
    )


def _dtype(text: str) -> str | None:
    if found := re.fullmatch(r"(b?f|i|u)(\d+)", text):
        return _TYPE_LETTERS[found[1]] + found[2]
    return "bool" if text == "boolean" else None


def kernels(job: Job, graph: Graph | None, runs: int, timeout: float | None) -> tuple[Kernel, ...]:
    model: Loaded | None = job.context
    originals: Mapping[str, str] = {}
    with tempfile.TemporaryDirectory(prefix="layerscope-") as folder:
        if model:
            path, originals = write_stamped_copy(job.files[0], Path(folder))
            job = replace(job, files=onnx_files(path))
        with profiling(job, timeout) as subject:
            rows = subject.kernels(runs)["rows"]
    timed = tuple(_kernel(row, originals) for row in rows)
    if graph is None or model is None:
        return timed
    hints = [_hints(row["origins"], originals) for row in rows]
    ran = graph if model is job.loaded else _readers.read(model)
    found = _joined(timed, ran, hints)
    return found if ran is graph else map_to_source_graph(found, ran, graph)


def _joined(timed: Sequence[Kernel], graph: Graph, hints: list[list[str]]) -> tuple[Kernel, ...]:
    """A layer norm's kernel (MVN) has lost its name, and attention is called only a Subgraph."""
    norms = [op for op in graph.ops if op.kind == "normalization" and "Batch" not in op.op]
    places = [place for place, kernel in enumerate(timed) if kernel.op == "MVN"]
    if len(places) == len(norms):
        for place, op in zip(places, norms, strict=True):
            hints[place].insert(0, op.name)
    products = {op.name for op in graph.ops if op.kind == "matmul"}
    timed = [
        replace(kernel, kind="attention")
        if kernel.op == "Subgraph" and len(products.intersection(names)) > 1
        else kernel
        for kernel, names in zip(timed, hints, strict=True)
    ]
    return assign_paired_kernels(timed, graph, hints)


def _kernel(row: Mapping[str, Any], originals: Mapping[str, str]) -> Kernel:
    name = remove_stamps(row["name"], originals)
    kind, function = classify(row["op"], name)
    return Kernel(
        name,
        row["op"],
        kind,
        row["time_us"],
        function=function,
        unit="CPU",
        inserted=is_inserted(row["op"], name) or not any(row["origins"]),
        dtype=_dtype(row["precision"]),
        details={"implementation": row["implementation"]},
    )


def _hints(origins: list[str], originals: Mapping[str, str]) -> list[str]:
    """A node that gives one of the model's outputs is named after that, which has no stamp."""
    found = (stamp for name in origins for stamp in STAMP.findall(name) or [name.split("/With")[0]])
    return [originals.get(stamp, stamp) for stamp in found]

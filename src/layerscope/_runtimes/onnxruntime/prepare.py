"""ONNX Runtime. Layers are timed on a copy of the model whose names are stamped."""

import tempfile
from collections import Counter
from dataclasses import replace
from math import prod
from pathlib import Path

from layerscope import _readers
from layerscope._analysis.matching.by_hints import map_to_source_graph
from layerscope._convert.to_onnx import as_onnx, lower_precision
from layerscope._logs.onnxruntime import trace_kernels
from layerscope._measure.latency import profiling
from layerscope._onnx.dtypes import DTYPES
from layerscope._onnx.file import onnx_files, read_structure
from layerscope._onnx.stamps import write_stamped_copy
from layerscope._records import Graph, Kernel
from layerscope._request import Loaded, Target
from layerscope._request.calibration import calibration_feeds
from layerscope._runtimes.onnxruntime.kernels import traced_back
from layerscope._sessions.job import Job


def prepare(loaded: Loaded, target: Target, folder: Path) -> Job:
    model = as_onnx(loaded, folder)
    if target.int8 or target.fp16:
        data = target.calibration
        samples = calibration_feeds(data, _readers.feeds(model)) if data else []
        model = lower_precision(model, folder, target.int8, samples)
    assert model.path
    return Job(
        loaded,
        target,
        files=onnx_files(model.path),
        feeds=_readers.feeds(model),
        converted=model is not loaded,
        precision="int8" if target.int8 else "float16" if target.fp16 else _precision(model.path),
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


def _precision(path: Path) -> str:
    """The dtype of most of the weights."""
    graph = read_structure(path).graph
    constants = [a.t for node in graph.node if node.op_type == "Constant" for a in node.attribute]
    elements: Counter[str] = Counter()
    for tensor in (*graph.initializer, *constants):
        name = DTYPES.get(tensor.data_type, "").removeprefix("u")
        if "float" in name or name in ("int8", "int4"):
            elements[name] += prod(tensor.dims)
    if any(node.op_type == "MatMulNBits" for node in graph.node):
        return "int4"
    return max(elements, key=elements.__getitem__, default="float32")


def kernels(job: Job, graph: Graph | None, runs: int, timeout: float | None) -> tuple[Kernel, ...]:
    model: Loaded = job.context
    with tempfile.TemporaryDirectory(prefix="layerscope-") as folder:
        path, originals = write_stamped_copy(job.files[0], Path(folder))
        with profiling(replace(job, files=onnx_files(path)), timeout) as subject:
            answer = subject.kernels(runs)
            if "events" not in answer:  # a vendor's runner
                return tuple(answer["kernels"])
            optimized = answer.get("optimized")
            nodes = list(read_structure(optimized).graph.node) if optimized else []
    done = sum(event.get("name") == "model_run" for event in answer["events"])
    timed = trace_kernels(answer["events"], skip_runs=max(done - answer["runs"], 0))
    ran = graph if graph and model is job.loaded else _readers.read(model)
    placed = traced_back(timed, nodes, originals, ran)
    return placed if graph is None or ran is graph else map_to_source_graph(placed, ran, graph)

"""Gets a model ready for a runtime. A runtime is a line in RUNTIMES and a file here with:

    prepare(loaded, target, folder) -> Job
        Converts the model if need be. `folder` lasts as long as the job does.
    kernels(job, graph, runs, timeout) -> tuple[Kernel, ...]
        Only where the runtime can time layers. The kernels are joined to `graph`, the source
        model's, unless that is None.

What runs the model is the adapter of the same name in `_worker.adapters`.
"""

import importlib
import importlib.util
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from layerscope import _readers
from layerscope._base.errors import LayerscopeError, missing_extra
from layerscope._base.files import PathLike
from layerscope._readers.formats import FORMATS
from layerscope._records import Graph, Kernel
from layerscope._request import Loaded, Target, parse_inputs
from layerscope._request.calibration import calibration_feeds
from layerscope._sessions.job import Job

_TORCH = ("torch", "torchscript", "pt2", "torch-pickle")


class Runtime(NamedTuple):
    package: str | None  # must be importable wherever the model runs
    extra: str
    formats: tuple[str, ...]  # what it runs or converts
    cuda: bool = False


RUNTIMES: Mapping[str, Runtime] = {
    "torch": Runtime("torch", "torch", _TORCH, cuda=True),
    "onnxruntime": Runtime("onnxruntime", "all", ("onnx", *_TORCH), cuda=True),
    "executorch": Runtime("executorch", "executorch", ("executorch", *_TORCH)),
    "pytorch-mobile": Runtime("torch", "pytorch-mobile", ("pytorch-mobile", *_TORCH)),
    "ncnn": Runtime("ncnn", "ncnn", ("ncnn", "onnx", *_TORCH)),
    "litert": Runtime("ai_edge_litert", "litert", ("litert", *_TORCH)),
    "openvino": Runtime("openvino", "openvino", ("openvino", "onnx", *_TORCH)),
    "paddle": Runtime("paddle", "paddle", ("paddle", "paddle-inference")),
    "rknn": Runtime(None, "all", ("rknn", "onnx", *_TORCH)),
}


def check_name(runtime: str) -> str:
    if str(runtime) not in RUNTIMES:
        raise LayerscopeError(f"'{runtime}' is not a runtime. Use one of: {', '.join(RUNTIMES)}.")
    return runtime


def own_runtime(loaded: Loaded) -> str:
    return FORMATS[loaded.format].runtime


def prepare(loaded: Loaded, target: Target, folder: Path) -> Job:
    runtime = RUNTIMES[check_name(target.runtime)]
    if loaded.format not in runtime.formats:
        able = [name for name, other in RUNTIMES.items() if loaded.format in other.formats]
        raise LayerscopeError(
            f"{loaded.name} is {FORMATS[loaded.format].title}, which {target.runtime} can't run. "
            f"Use --runtime {' or '.join(able)}."
        )
    if target.device.startswith("cuda") and not runtime.cuda:
        raise LayerscopeError(
            f"{target.runtime} is not run on CUDA. Use --runtime torch or onnxruntime for that."
        )
    here = not (target.is_remote or target.runner)
    if not here and target.runtime != "rknn":  # before the conversion, which takes long
        importlib.import_module("layerscope._sessions.remote").checked_runner(target)
    if here and runtime.package and not importlib.util.find_spec(runtime.package):
        raise missing_extra(runtime.package, runtime.extra)
    if target.calibration and _readers.can_read(loaded):
        loaded = _on_first_sample(loaded, target.calibration)
    job: Job = _module(target.runtime).prepare(loaded, target, folder)
    if FORMATS[loaded.format].reader == "pytorch" and loaded.module is not None:
        return replace(job, batch=_module("torch").batch(loaded))
    return job


def _on_first_sample(loaded: Loaded, calibration: PathLike) -> Loaded:
    """Random inputs lie outside the calibrated range, and would fail a sound int8 model."""
    source = loaded.source
    if source.args is not None or any(spec.data is not None for spec in source.inputs):
        return loaded
    sample = calibration_feeds(calibration, _readers.feeds(loaded))[0]
    if loaded.format in _TORCH:
        with_inputs: Loaded = _module("torch").with_inputs(loaded, list(sample.values()))
        return with_inputs
    return replace(loaded, source=replace(source, inputs=parse_inputs(sample)))


def kernels(job: Job, graph: Graph | None, runs: int, timeout: float | None) -> tuple[Kernel, ...]:
    """Empty where the runtime, or the runner in use, can't time layers."""
    runtime = _module(job.target.runtime)
    return tuple(runtime.kernels(job, graph, runs, timeout)) if hasattr(runtime, "kernels") else ()


def _module(name: str) -> Any:
    """A file of this package, imported late: it may import a framework, or this file."""
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}.prepare")

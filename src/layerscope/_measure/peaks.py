"""Measures a device's peak compute and bandwidth with two tiny models, and remembers them."""

import hashlib
import json
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from layerscope import _readers, _runtimes
from layerscope._analysis.chips import Chip
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._base.files import cache_folder, write_text
from layerscope._measure.latency import measure
from layerscope._records import Run
from layerscope._request import Schedule, Source, Target

SCHEDULE = Schedule(warmup=3, timeout=60, seconds=0.25)
STEADY = 1.25  # the median over the best time
KEPT_S = {True: 30 * 24 * 3600, False: 3600}
"""How long a measurement is trusted, by whether the machine was steady during it."""


class Sizes(NamedTuple):
    """A product of two square matrices of this `side`, and a sum over `elements` floats."""

    side: int
    elements: int


_SIZES = {"CPU": Sizes(768, 2**24), "GPU": Sizes(8192, 2**27)}
_DEFAULT_RUNTIME = "onnxruntime"  # it is in the base install


def measure_peaks(run: Run, target: Target, precision: str) -> Chip:
    """Return the peaks of the device that made `run`. A precision with no probe has no rate.

    Raise LayerscopeError where the probes can't run there.
    """
    unit = "GPU" if target.device.startswith("cuda") else "CPU"
    own, default = (_runtimes.RUNTIMES[name] for name in (run.runtime, _DEFAULT_RUNTIME))
    runner = target.runner if own is default else None
    runtime = own if unit == "GPU" and own.cuda else default
    target = Target(runtime.name, target.device, run.threads, runner, target.python, target.cores)
    probes = ((entry.name, entry.peak_probes.get((unit, precision))) for entry in (own, default))
    product = next(((name, dtype) for name, dtype in probes if dtype), None)
    file = _cache_file(target, [precision, product], run.environment)
    peaks = _read_cache(file)
    if peaks is None:
        progress.step(f"Measuring the peak rates of {target.device}")
        peaks = _measure(target, product, _SIZES[unit])
        with suppress(LayerscopeError):  # without a cache it is only measured again
            if file:
                write_text(file, json.dumps(peaks))
    busy = "" if peaks["steady"] else ", while it was busy, so the true peaks may be higher"
    compute = {precision: peaks["compute"]} if peaks["compute"] else {}
    source = f"measured on the device{busy}"
    return Chip(target.device, source, unit, compute, peaks["bandwidth"], measured=True)


def _cache_file(target: Target, probe: object, environment: Mapping[str, str]) -> Path | None:
    hardware = {key: environment.get(key) for key in ("processor", "gpu", "soc", "model", "serial")}
    key = [target.runtime, target.device, target.threads, target.cores, probe, hardware]
    try:
        folder = cache_folder("peaks")
    except LayerscopeError:
        return None
    return folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.json"


def _read_cache(file: Path | None) -> dict[str, Any] | None:
    try:
        peaks: dict[str, Any] = json.loads(file.read_bytes() if file else b"")
        fresh = 0 <= time.time() - peaks["time"] < KEPT_S[peaks["steady"]]
        sound = peaks["bandwidth"] > 0 and (peaks["compute"] is None or peaks["compute"] > 0)
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return peaks if fresh and sound else None


def _measure(target: Target, product: tuple[str, str] | None, sizes: Sizes) -> dict[str, Any]:
    """Measure the best of many short runs, which a busy machine disturbs least."""
    seconds, steady = _best_s(target, "sum", "float32", sizes.elements)
    bandwidth = 2 * 4 * sizes.elements / seconds  # each float is read and written
    compute = None
    if product:
        runtime, dtype = product
        seconds, calm = _best_s(replace(target, runtime=runtime), "product", dtype, sizes.side)
        compute, steady = 2 * sizes.side**3 / seconds, steady and calm
    return {"compute": compute, "bandwidth": bandwidth, "steady": steady, "time": time.time()}


def _best_s(target: Target, work: str, dtype: str, size: int) -> tuple[float, bool]:
    with tempfile.TemporaryDirectory(prefix="layerscope-") as folder:
        if "onnx" not in _runtimes.RUNTIMES[target.runtime].formats:
            source = Source(
                f"{__name__}:torch_probe", arg={"work": work, "dtype": dtype, "size": size}
            )
        else:
            source = Source(Path(folder, "probe.onnx"))
            source.model.write_bytes(onnx_probe(work, dtype, size).SerializeToString())
        job = _runtimes.prepare(_readers.load(source, run=True), target, Path(folder))
        run = measure([replace(job, converted=False)], SCHEDULE)[0].run
    best, typical = run.latency_us.min, run.latency_us.median
    if run.error or not best or not typical:
        raise RunError(run.error or "The probe gave no time.")
    return best / 1e6, typical <= STEADY * best and not run.noisy


def onnx_probe(work: str, dtype: str, size: int) -> Any:
    """Build a probe whose large operand is made at load time, and which returns one value."""
    import numpy as np
    from onnx import TensorProto, helper, numpy_helper

    product, quantised = work == "product", dtype == "int8"
    shape = [size, size] if product else [size]
    data_type = helper.np_dtype_to_tensor_dtype(np.dtype("uint8" if quantised else dtype))
    one = numpy_helper.from_array(np.ones(1, dtype))
    constants = {"shape": shape, "start": [0] * len(shape), "end": [1] * len(shape)}
    nodes = [helper.make_node("ConstantOfShape", ["shape"], ["w"], value=one)]
    if product:
        nodes.append(helper.make_node("Expand", ["x", "shape"], ["a"]))
        nodes.append(
            helper.make_node("MatMulInteger" if quantised else "MatMul", ["a", "w"], ["b"])
        )
    else:
        nodes.append(helper.make_node("Add", ["w", "x"], ["b"]))
    nodes.append(helper.make_node("Slice", ["b", "start", "end"], ["y"]))
    result_type = TensorProto.INT32 if quantised else data_type
    graph = helper.make_graph(
        nodes,
        "probe",
        [helper.make_tensor_value_info("x", data_type, [size if product else 1])],
        [helper.make_tensor_value_info("y", result_type, [1] * len(shape))],
        [numpy_helper.from_array(np.array(dims, "int64"), n) for n, dims in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)


def torch_probe(work: str, dtype: str, size: int) -> tuple[object, object, dict[str, object]]:
    """Build a probe for a GPU, where ONNX Runtime may lack CUDA.

    It is a 1x1 convolution, since in float32 torch gives only convolutions the tensor cores.
    """
    import torch

    if work == "sum":
        return torch.nn.ReLU(), (torch.ones(size),), {}
    kind, layout = getattr(torch, dtype), torch.channels_last
    layer = torch.nn.Conv2d(size, size, 1, bias=False, dtype=kind).to(memory_format=layout)
    return layer, (torch.ones(1, size, size // 64, 64, dtype=kind).to(memory_format=layout),), {}

"""Runs an ONNX or .xml model, tuned for latency.

Options: `provider`, `profile`, `fp16`, `int8` (it is quantised), `optimize` (off is float32),
`resizable` (free sizes stay free, as for generating) and `switches` (boolean inputs to fix).
"""

from __future__ import annotations

import re
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
import openvino

from . import Arrays, Json, Spec

if TYPE_CHECKING:
    from . import Array


_PRODUCTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul", "RNNSeq", "RNNCell")
_PRECISIONS = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i8": "int8", "u8": "int8"}


class Adapter:
    def __init__(self, spec: Spec) -> None:
        self._fp16 = bool(spec.options.get("fp16"))
        self._int8 = bool(spec.options.get("int8"))
        settings: Json = {"PERFORMANCE_HINT": "LATENCY"}
        settings["PERF_COUNT"] = bool(spec.options.get("profile"))
        self._device = spec.options.get("provider", "CPU")
        if spec.threads and self._device == "CPU":
            settings["INFERENCE_NUM_THREADS"] = spec.threads
        if self._fp16:
            settings["INFERENCE_PRECISION_HINT"] = "f16"
        if not spec.options.get("optimize", True):
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        settings.update(spec.options.get("provider_options", {}))
        self._file, self._settings = spec.files[0], settings
        self._switches: dict[str, bool] = spec.options.get("switches", {})
        self._shapes = [array.shape for array in spec.feeds.values()]
        self.model = self._compile(None if spec.options.get("resizable") else spec.feeds)
        self._request = self.model.create_infer_request()
        if spec.feeds or not self.model.inputs:
            self._request.infer(_in_order(self.model, spec.feeds))
        self._resizable: openvino.CompiledModel | None = None
        self._runs = 1
        if self._request.query_state():
            self.reset = self._request.reset_state
            self.reset()

    def _compile(self, feeds: Arrays | None) -> openvino.CompiledModel:
        """Compile for the shapes of `feeds`, or else for those that the file declares."""
        core = openvino.Core()
        if self._device != "CPU" and not any(self._device in d for d in core.available_devices):
            raise RuntimeError(
                f"OpenVINO finds no {self._device} here, only {', '.join(core.available_devices)}. "
                "Install its driver, or choose another --provider."
            )
        try:
            model = core.read_model(self._file)
            _fix_switches(model, self._switches)
            if feeds:
                shapes = (openvino.PartialShape(list(a.shape)) for a in _in_order(model, feeds))
                model.reshape(dict(enumerate(shapes)))
            return core.compile_model(model, self._device, self._settings)
        except RuntimeError as error:
            raise RuntimeError(_cause(str(error))) from error

    def run(self) -> None:
        self._runs += 1
        self._request.infer(share_outputs=True)  # the inputs stay, and no output is copied

    def infer(self, feeds: Arrays) -> Arrays:
        if [array.shape for array in feeds.values()] == self._shapes:
            self._runs += 1
            results = self._request.infer(_in_order(self.model, feeds))
        else:
            self._resizable = self._resizable or self._compile(None)
            results = self._resizable(_in_order(self._resizable, feeds))
        return {
            port.any_name if port.get_names() else f"output_{index}": np.array(results[index])
            for index, port in enumerate(self.model.outputs)
        }

    def _nodes(self) -> dict[str, dict[str, str]]:
        return {
            node.get_friendly_name(): {k: v.astype(str) for k, v in node.get_rt_info().items()}
            for node in self.model.get_runtime_model().get_ordered_ops()
        }

    def trace(self, runs: int) -> list[Json]:
        """Return each kernel's mean time. The counters cover all runs, so cold ones are removed."""
        request, done = self._request, self._runs
        before = _mean_times(request)
        for _ in range(runs):
            self.run()
        nodes = self._nodes()
        return [
            {
                "name": name,
                "op": op,
                "unit": self._device,
                "time_us": max((mean * (done + runs) - before[name][1] * done) / runs, 0),
                "origins": nodes[name].get("originalLayersNames", "").split(","),
                "precision": nodes[name].get("runtimePrecision", ""),
                "implementation": nodes[name].get("primitiveType", ""),
            }
            for name, (op, mean) in _mean_times(request).items()
            if name in nodes and name in before
        ]

    def facts(self) -> Json:
        environment = {"openvino": openvino.__version__.partition("-")[0]}
        if self._device != "CPU":
            hinted = self.model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
            precision = "int8" if self._int8 else _PRECISIONS.get(hinted)
            return {"precision": precision, "environment": environment}
        precision = self._precision()
        notes = []
        if self._int8 and precision != "int8":
            notes.append(f"The model is quantised, but OpenVINO ran most of it in {precision}.")
        elif self._fp16 and precision != "float16":
            notes.append(f"This CPU has no float16 for OpenVINO, which ran in {precision}.")
        elif not self._fp16 and precision in ("bfloat16", "float16"):
            notes.append(f"OpenVINO chose {precision} by itself, as it will in an application.")
        return {
            "threads": int(self.model.get_property("INFERENCE_NUM_THREADS")),
            "precision": "int8" if self._int8 else precision,
            "notes": notes,
            "environment": environment,
        }

    def _precision(self) -> str | None:
        """Return the precision of most convolutions and matrix multiplications, as compiled."""
        nodes = self._nodes().values()
        used = Counter(one["runtimePrecision"] for one in nodes if one["layerType"] in _PRODUCTS)
        hinted = self.model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        return _PRECISIONS.get(used.most_common(1)[0][0] if used else hinted)


def _fix_switches(model: openvino.Model, switches: dict[str, bool]) -> None:
    """Make inputs constant. OpenVINO can't run an If whose branches give other ranks."""
    for port in model.inputs:
        for name in switches.keys() & port.get_names():
            constant = openvino.op.Constant(np.array([switches[name]]))
            for reader in port.get_target_inputs():
                reader.replace_source_output(constant.output(0))


def _in_order(model: openvino.Model, feeds: Arrays) -> list[Array]:
    """Order the feeds by tensor or node name. An input that is never read may be gone."""
    names = [(*port.get_names(), port.get_node().get_friendly_name()) for port in model.inputs]
    return [next(feeds[name] for name in known if name in feeds) for known in names]


def _mean_times(request: openvino.InferRequest) -> dict[str, tuple[str, float]]:
    """Return each kernel's type and time. One under a microsecond is marked as not run."""
    return {
        one.node_name: (one.node_type, one.real_time.total_seconds() * 1e6)
        for one in request.profiling_info
        if one.status == openvino.ProfilingInfo.Status.EXECUTED
        or not one.exec_type.startswith(("unknown", "undef"))
    }


def _cause(message: str) -> str:
    """Return the reason, without the chain of source files that comes before it."""
    lacking = re.search(r"No conversion rule found for operations: (.+)", message)
    if lacking:
        return f"OpenVINO has no operator for {lacking.group(1).strip()}."
    return "OpenVINO can't load the model: " + re.sub(r"Exception from \S+", "", message)

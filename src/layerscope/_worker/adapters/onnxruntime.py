"""Options: `optimize` (the runtime's own, on by default), `profile`, `provider` and its options.

`aliases` maps an output to the input whose buffer it is written to.
"""

from __future__ import annotations

import io
import json
import os
from contextlib import redirect_stdout
from functools import partial
from typing import Callable

import numpy as np
import onnxruntime

from .. import host
from ..nesting import name_tensors
from . import Arrays, Json, Spec

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_NO_CUDA = (
    "ONNX Runtime can't use CUDA here and would fall back to the CPU. Install onnxruntime-gpu "
    "in place of onnxruntime, with a CUDA and cuDNN that suit it, or use --device cpu."
)
_TF32 = "ONNX Runtime may run float32 convolutions and matrix multiplications in TF32, its default."


class Adapter:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._threads = spec.threads or _default_threads()
        provider = spec.options.get("provider")
        # A provider's compiled parts can't be saved.
        self.optimized = None if provider else os.path.join(spec.folder, "optimized.onnx")
        self._exact_session: onnxruntime.InferenceSession | None = None
        self._gpu_before: int | None = None
        self._gpu_bytes: int | None = None
        onnxruntime.set_default_logger_severity(4)
        if spec.gpu is None:
            self.session = self._open_on(provider) if provider else self._open([_CPU])
            self.run: Callable[[], object] = partial(self.session.run, None, spec.feeds)
        else:
            self._open_on_gpu(spec.gpu)
        if spec.options.get("aliases"):
            place = ("cpu", 0) if spec.gpu is None else ("cuda", spec.gpu)
            self.run = bound_run(self.session, spec.feeds, *place, spec.options["aliases"])

    def _open(self, providers: list[object]) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = self._threads
        if not self._spec.options.get("optimize", True):
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self._spec.options.get("profile"):
            options.enable_profiling = True
            options.profile_file_prefix = os.path.join(self._spec.folder, "trace")
        if self._spec.options.get("profile") and self.optimized:
            options.optimized_model_filepath = self.optimized
            key = "session.optimized_model_external_initializers_file_name"
            options.add_session_config_entry(key, "optimized.data")
        return onnxruntime.InferenceSession(self._spec.files[0], options, providers=providers)

    def _open_on(self, provider: str) -> onnxruntime.InferenceSession:
        """Open the model on a provider. By itself the runtime would use the CPU with a warning."""
        name, available = f"{provider}ExecutionProvider", onnxruntime.get_available_providers()
        if name not in available:
            raise RuntimeError(
                f"This ONNX Runtime has no {name}, only {', '.join(available)}. Install a build "
                "that has it. If that is in another environment, give its --python."
            )
        settings = self._spec.options["provider_options"]
        printed = io.StringIO()
        with redirect_stdout(printed):
            session = self._open([(name, settings), _CPU])
        if name not in session.get_providers():
            cause = " ".join(printed.getvalue().replace("*", "").split("Falling back")[0].split())
            raise RuntimeError(f"{name} could not start. Check its options and drivers. {cause}")
        session.disable_fallback()
        return session

    def _open_on_gpu(self, index: int) -> None:
        """Keep the inputs and outputs on the GPU, as for torch, so that no copy is timed."""
        if _CUDA not in onnxruntime.get_available_providers():
            raise RuntimeError(_NO_CUDA)
        if self._spec.options.get("profile"):
            # The trace times nodes on the host, where a launch would not wait for its work.
            os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
        getattr(onnxruntime, "preload_dlls", lambda: None)()
        self._gpu_before = host.gpu_used_bytes(index)
        self.session = self._gpu_session({"device_id": index})
        self.run = bound_run(self.session, self._spec.feeds, "cuda", index)

    def _gpu_session(self, settings: dict[str, int]) -> onnxruntime.InferenceSession:
        session = self._open([(_CUDA, settings)])
        if session.get_providers()[0] != _CUDA:
            raise RuntimeError(_NO_CUDA)
        session.disable_fallback()
        return session

    def after_first_run(self) -> None:
        if self._spec.gpu is not None:
            before, after = self._gpu_before, host.gpu_used_bytes(self._spec.gpu)
            self._gpu_bytes = after - before if before and after and after > before else None

    def infer(self, feeds: Arrays) -> Arrays:
        """Run without TF32, whose 10 bits of mantissa would fail a sound float32 conversion."""
        if self._spec.gpu is not None and self._exact_session is None:
            self._exact_session = self._gpu_session({"device_id": self._spec.gpu, "use_tf32": 0})
        session = self._exact_session or self.session
        results = dict(zip((port.name for port in session.get_outputs()), session.run(None, feeds)))
        outputs = name_tensors(results, lambda value: not isinstance(value, (list, dict)))
        return {name: np.asarray(value) for name, value in outputs.items()}

    def trace(self, runs: int) -> list[Json]:
        """Return the trace of every run so far, the last `runs` of them warm."""
        for _ in range(runs):
            self.run()
        with open(self.session.end_profiling(), encoding="utf-8", errors="replace") as file:
            events: list[Json] = json.load(file)
        for event in events:
            event.get("args", {}).pop("thread_scheduling_stats", None)
        return events

    def facts(self) -> Json:
        return {
            "threads": self._threads,
            "gpu_memory_bytes": self._gpu_bytes,
            "notes": [] if self._spec.gpu is None else [_TF32],
            "environment": {"onnxruntime": onnxruntime.__version__},
        }


def bound_run(
    session: onnxruntime.InferenceSession,
    feeds: Arrays,
    device: str,
    index: int,
    aliases: dict[str, str] | None = None,
) -> Callable[[], None]:
    """Return a function for one inference whose inputs and outputs stay on the device."""
    binding = session.io_binding()
    wrap, aliases = onnxruntime.OrtValue.ortvalue_from_numpy, aliases or {}
    values = {name: wrap(array, device, index) for name, array in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name, source in aliases.items():
        binding.bind_ortvalue_output(name, values[source])
    outputs = [output for output in session.get_outputs() if output.name not in aliases]
    for output in outputs:
        binding.bind_output(output.name, device, index)
    # A binding keeps an output's buffer, and refuses a later result of another shape.
    varying = [one.name for one in outputs if {type(dim) for dim in one.shape} != {int}]

    def run() -> None:
        for name in varying:
            binding.bind_output(name, device, index)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    return run


def _default_threads() -> int:
    """Return one for each physical core, as the runtime would choose without saying so."""
    try:
        import psutil
    except ImportError:
        return host.usable_cores()
    return min(psutil.cpu_count(logical=False) or host.usable_cores(), host.usable_cores())

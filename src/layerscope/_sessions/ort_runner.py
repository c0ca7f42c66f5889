"""Drives ort_runner.c, which runs ONNX Runtime on a device that has no Python."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from layerscope._base.errors import LayerscopeError
from layerscope._devices.workspace import Workspace
from layerscope._onnx.file import read_structure
from layerscope._request import Array, Feeds, Outputs
from layerscope._sessions.device import DeviceSession
from layerscope._sessions.job import Job, RunFields, Trace
from layerscope._sessions.session import NoOutputsError
from layerscope._worker.nesting import name_tensors
from layerscope._worker.timing import MAX_WARMUP_US, STEADY, WINDOW_US, count_settling_runs

_PROTOCOL = 2
_SPIN_S = 0.1
"""The threads of ONNX Runtime spin for some time after a run, which would slow the next model."""


class OrtRunnerSession(DeviceSession):
    def __init__(self, job: Job, timeout: float, workspace: Workspace, runner: Path) -> None:
        super().__init__(job, timeout, workspace)
        self._runner = runner
        self._threads = job.target.threads or workspace.usable_cores
        self._output_names = [port.name for port in read_structure(job.files[0]).graph.output]

    def open(self) -> RunFields:
        options = self.job.options
        switches = [options.get("optimize", True), options.get("profile", False)]
        words = [self.workspace.install(self._runner), self.upload(self.job.files)[0]]
        words += [str(int(number)) for number in (self._threads, *switches)]
        for index, (name, array) in enumerate(self.job.feeds.items()):
            words += [name, *_describe_input(name, array)]
            (file := self.folder / f"input{index}.bin").write_bytes(array.tobytes())
            words += self.upload([file])
        self.start(words)
        if provider := options.get("provider"):
            pairs = (word for pair in options["provider_options"].items() for word in pair)
            self.call("provider", "".join(f"{word}\0" for word in (provider, *pairs)).encode())
        fields = dict(self.call("open"))
        self._is_current = fields.pop("protocol", 1) >= _PROTOCOL
        self._typical_us: float = fields["first_run_us"]
        return fields

    def warm_up(self, count: int | None) -> float:
        """Warm up as the worker does, but in whole windows, since each call crosses the link."""
        if count:
            self._typical_us = median(self.call("sample", count)[count // 2 :])
        spent = 0.0
        while count is None and spent < MAX_WARMUP_US:
            previous = self._typical_us
            window = self.call("sample", int(4 * WINDOW_US / max(previous, 20)) + 1)
            self._typical_us, spent = median(window), spent + max(sum(window), WINDOW_US)
            if abs(self._typical_us - previous) <= STEADY * previous:
                break
        return self._typical_us

    def sample(self, count: int, settle: bool) -> Sequence[float]:
        untimed = count_settling_runs(self._typical_us) if settle else 0
        times = list(self.call("sample", untimed + count))[untimed:]
        if settle and self._threads != 1:
            time.sleep(_SPIN_S)
        return times

    def _send_infer(self, feeds: Feeds | None) -> None:
        if not self._is_current:
            raise NoOutputsError(
                f"{self._runner} is from an older layerscope, and can't return outputs. "
                "Run layerscope build-runner again."
            )
        arguments: list[object] = []
        for name in self.job.feeds:
            array = (feeds or self.job.feeds)[name]
            arguments += [" ".join(_describe_input(name, array)), array.tobytes()]
        self.channel.send("infer", *arguments)

    def _receive_outputs(self) -> Outputs:
        self.channel.restart_clock()
        values = dict(zip(self._output_names, self.receive(), strict=True))
        outputs = name_tensors(values, lambda value: not isinstance(value, list | dict))
        if not all(isinstance(value, np.ndarray) for value in outputs.values()):
            raise NoOutputsError("The runner can't return an output that holds text or a map.")
        return outputs

    def trace(self, runs: int) -> Trace:
        self.call("sample", runs)
        file = self.download(f"{self.workspace.folder}/{self.call('trace')}")
        is_saved = not self.job.options.get("provider")  # compiled parts can't be saved
        optimized = self.download(f"{self.workspace.folder}/optimized.onnx") if is_saved else None
        return Trace(runs, events=read_events(file, self.workspace), optimized=optimized)

    def finish(self) -> RunFields:
        answer = self.call("finish")
        return self.workspace.with_conditions(
            {
                "threads": self._threads,
                "peak_memory_bytes": answer["peak_memory_bytes"] or None,
                "environment": {"onnxruntime": answer["version"], "runner": self._runner.name},
            }
        )


def _describe_input(name: str, array: Array) -> list[str]:
    """Return the input's ONNX type and its sizes, as the runner reads them."""
    if not isinstance(array, np.ndarray) or array.dtype.kind in "OSU":
        raise LayerscopeError(
            f"The input {name} holds text, a sequence or a map, which the runner can't pass. "
            "Use a board that has Python, with --python."
        )
    return [str(np_dtype_to_tensor_dtype(array.dtype)), ",".join(map(str, array.shape))]


def read_events(trace: Path, workspace: Workspace) -> list[dict[str, Any]]:
    try:
        return list(json.loads(trace.read_text(encoding="utf-8", errors="replace")))
    except ValueError:  # the runtime writes it without looking for errors
        raise workspace.device.failed("write the whole trace", "it may be full") from None

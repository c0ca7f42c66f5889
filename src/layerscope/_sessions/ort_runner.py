"""Drives ort_runner.c, which times ONNX Runtime on a device that has no Python."""

import json
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

from layerscope._base.errors import LayerscopeError
from layerscope._devices.workspace import Workspace
from layerscope._request import Array
from layerscope._sessions.device import DeviceSession
from layerscope._sessions.job import Job
from layerscope._worker.timing import MAX_WARMUP_US, STEADY, WINDOW_US
from layerscope._worker.worker import SETTLE_US


class OrtRunnerSession(DeviceSession):
    def __init__(self, job: Job, workspace: Workspace, timeout: float, runner: Path) -> None:
        super().__init__(job, workspace, timeout)
        self._runner = runner
        self._threads = job.target.threads or workspace.usable_cores

    def open(self) -> Mapping[str, Any]:
        options = self.job.options
        switches = [options.get("optimize", True), options.get("profile", False)]
        words = [self.workspace.install(self._runner), self.send(self.job.files)[0]]
        words += [str(int(number)) for number in (self._threads, *switches)]
        for place, (name, array) in enumerate(self.job.feeds.items()):
            words += self._input(name, array, self.folder / f"input{place}.bin")
        self.start(words)
        fields = dict(self.call("open"))
        self._typical_us: float = fields["first_run_us"]
        return fields

    def _input(self, name: str, array: Array, file: Path) -> list[str]:
        if array.dtype.kind in "OSU":
            raise LayerscopeError(
                f"The input {name} holds text, which the runner can't pass. "
                "Use a board that has Python, with --python."
            )
        file.write_bytes(array.tobytes())
        dims = ",".join(map(str, array.shape))
        return [name, str(np_dtype_to_tensor_dtype(array.dtype)), dims, *self.send([file])]

    def warm_up(self, count: int | None) -> float:
        """As the worker does, but a window of runs at a time, since each call crosses the link."""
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
        settling = settle and self._typical_us < 5 * SETTLE_US
        untimed = (int(SETTLE_US / max(self._typical_us, 20)) or 1) if settling else 0
        return list(self.call("sample", untimed + count))[untimed:]

    def outputs(self) -> list[Array] | None:  # type: ignore[override]
        """None where an output is no plain array, such as text or a map."""
        *tensors, _ = self.call("outputs")
        if not all(tensors):
            return None
        with self.fetch(f"{self.workspace.folder}/outputs.bin").open("rb") as data:
            return [
                np.fromfile(data, tensor_dtype_to_np_dtype(code), prod(shape)).reshape(shape)
                for code, shape in tensors
            ]

    def kernels(self, runs: int) -> Any:
        self.call("sample", runs)
        trace = self.fetch(f"{self.workspace.folder}/{self.call('trace')}")
        optimized = self.fetch(f"{self.workspace.folder}/optimized.onnx")
        return {"events": trace_events(trace, self.workspace), "runs": runs, "optimized": optimized}

    def finish(self) -> Mapping[str, Any]:
        answer = self.call("finish")
        return self.workspace.with_conditions(
            {
                "threads": self._threads,
                "peak_memory_bytes": answer["peak_memory_bytes"] or None,
                "environment": {"onnxruntime": answer["version"], "runner": self._runner.name},
            }
        )


def trace_events(trace: Path, workspace: Workspace) -> Any:
    try:
        return json.loads(trace.read_text(encoding="utf-8", errors="replace"))
    except ValueError:  # the runtime writes it without looking for errors
        raise workspace.device.failed("write the whole trace", "it may be full") from None

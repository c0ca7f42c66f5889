"""One open model, and what can be asked of it."""

from __future__ import annotations

import importlib
import os
import platform
import sys
from statistics import median
from time import perf_counter_ns
from typing import Any, Callable

import numpy as np

from . import host, timing
from .adapters import Adapter, Spec

SETTLE_US = 20_000
_CROWDED = (
    "The machine is busy: the runs had to wait for a core, so these times are too long. Close "
    "other programs, or lower --threads."
)


class Worker:
    """`open` and `finish` answer with fields of a Run.

    `load_module` gives the (module, args, kwargs) of a model that has no file.
    """

    def __init__(self, load_module: Callable[[], Any] | None = None) -> None:
        self._load_module = load_module
        self._typical_us = self._waited_us = 0.0
        self._times_us: list[float] = []

    def open(self, fields: dict[str, Any]) -> dict[str, Any]:
        """`fields` are a Spec's, with `inputs` the path of an .npz and `names` their names."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        if fields.get("cores"):
            os.sched_setaffinity(0, fields["cores"])
        with np.load(fields["inputs"]) as arrays:
            feeds = {name: arrays[f"arr_{place}"] for place, name in enumerate(fields["names"])}
        name = fields["runtime"].replace("-", "_")
        adapter_type = importlib.import_module(f".adapters.{name}", __package__).Adapter
        self._folder = os.path.dirname(fields["inputs"])
        start = perf_counter_ns()
        self._adapter: Adapter = adapter_type(
            Spec(
                fields["files"],
                feeds,
                fields["device"],
                fields["threads"],
                fields["options"],
                self._folder,
                self._load_module() if self._load_module else None,
            )
        )
        load_us = (perf_counter_ns() - start) / 1000
        if fields["options"].get("untimed"):  # a run may change the inputs or the model's state
            return {"load_us": load_us}
        (self._typical_us,) = timing.sample(self._adapter.run, 1)
        getattr(self._adapter, "after_first_run", lambda: None)()
        return {"load_us": load_us, "first_run_us": self._typical_us}

    def warm_up(self, count: int | None) -> float:
        """Returns the time that a run takes, roughly."""
        if count is None:
            self._typical_us = timing.warm_up(self._adapter.run)
        elif count:
            self._typical_us = median(timing.sample(self._adapter.run, count)[count // 2 :])
        return self._typical_us

    def sample(self, count: int, settle: bool) -> list[float]:
        """With `settle`, untimed runs first refill the caches that another model has used."""
        if settle and self._typical_us < 5 * SETTLE_US:
            timing.sample(self._adapter.run, int(SETTLE_US / max(self._typical_us, 20)) or 1)
        before = host.waited_us()
        times = timing.sample(self._adapter.run, count)
        self._waited_us += host.waited_us() - before
        self._times_us += times
        return times

    def outputs(self) -> str:
        """Saves the outputs, in order, and returns the path of the .npz."""
        path = os.path.join(self._folder, "outputs.npz")
        np.savez(path, *self._adapter.outputs())
        return path

    def kernels(self, runs: int) -> Any:
        return self._adapter.kernels(runs)  # type: ignore[attr-defined]

    def finish(self) -> dict[str, Any]:
        facts = self._adapter.facts()
        machine = {"processor": host.processor(), "python": platform.python_version()}
        facts["environment"] = {**machine, **facts.get("environment", {})}
        if timing.is_crowded(self._times_us, self._waited_us):
            facts["warnings"] = [*facts.get("warnings", ()), _CROWDED]
        return {"peak_memory_bytes": host.peak_memory_bytes(), **facts}

    def close(self) -> None:
        getattr(vars(self).pop("_adapter", None), "close", lambda: None)()

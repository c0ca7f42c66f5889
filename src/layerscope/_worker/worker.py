"""One open model, and what can be asked of it."""

from __future__ import annotations

import importlib
import os
import platform
import sys
from statistics import median
from time import perf_counter_ns
from typing import Any, Callable

from . import host, messages, timing
from .adapters import Adapter, Arrays, Spec

_BUSY = (
    "The machine is busy: the runs had to wait for a core, so these times are too long. Close "
    "other programs, or lower --threads."
)


class Worker:
    """Runs and times a model. `open` and `finish` answer with fields of a Run.

    For a model that has no file, `load_module` gives its (module, args, kwargs), and
    `with_values` puts other values into (args, kwargs).
    """

    def __init__(
        self, load_module: Callable[[], Any] | None = None, with_values: Any = None
    ) -> None:
        self._load_module, self._with_values = load_module, with_values
        self._typical_us = self._waited_us = 0.0
        self._times_us: list[float] = []
        self._has_other_input = False

    def open(self, request: dict[str, Any]) -> dict[str, float]:
        """Load the model. `request` has a Spec's fields, with the feeds' bytes in a file."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        if request["cores"]:
            host.pin_to_cores(request["cores"])
        self._is_parallel = request["threads"] != 1
        self._feeds = _read_feeds(request["feeds"], request["payload"])
        module = importlib.import_module(request["adapter"], f"{__package__}.adapters")
        start = perf_counter_ns()
        self._adapter: Adapter = module.Adapter(
            Spec(
                request["files"],
                self._feeds,
                request["device"],
                request["threads"],
                request["options"],
                os.path.dirname(request["payload"]),
                self._load_module() if self._load_module else None,
                self._with_values,
                request["parts"],
            )
        )
        load_us = (perf_counter_ns() - start) / 1000
        self._reset = getattr(self._adapter, "reset", lambda: None)
        if request["options"].get("untimed"):  # a run may change the inputs or the model's state
            return {"load_us": load_us}
        (self._typical_us,) = timing.sample(self._adapter.run, 1)
        getattr(self._adapter, "after_first_run", lambda: None)()
        self._reset()
        return {"load_us": load_us, "first_run_us": self._typical_us}

    def warm_up(self, count: int | None) -> float:
        """Run `count` times, or until the time is steady. Return that time."""
        self._restore_input()
        if count is None:
            self._typical_us = timing.warm_up(self._adapter.run, reset=self._reset)
        elif count:
            self._typical_us = median(self._time_runs(count)[count // 2 :])
        return self._typical_us

    def sample(self, count: int, settle: bool) -> list[float]:
        """Time runs. With `settle`, first refill the caches, and afterwards free the cores."""
        self._restore_input()
        if settle:
            self._time_runs(timing.count_settling_runs(self._typical_us))
        before = host.waited_us()
        times = self._time_runs(count)
        self._waited_us += host.waited_us() - before
        self._times_us += times
        getattr(self._adapter, "after_timed_runs", lambda count: None)(count)
        if settle and self._is_parallel:
            timing.wait_until_idle()
        return times

    def _time_runs(self, count: int) -> list[float]:
        return timing.sample(self._adapter.run, count, reset=self._reset)

    def infer(self, feeds: Arrays | None) -> Arrays:
        """Run on `feeds`, or else on the timed input, and return the named outputs."""
        self._has_other_input = feeds is not None
        if feeds is not None and self._feeds:
            # An export may have dropped an input, and most runtimes take them by their order.
            feeds = {name: feeds[name] for name in self._feeds}
        outputs = self._adapter.infer(self._feeds if feeds is None else feeds)
        self._reset()
        return outputs

    def generate(self, *arguments: object) -> Arrays:
        """Generate tokens, as `GreedyLoop.generate` says."""
        return dict(self._adapter.generate(*arguments))  # type: ignore[attr-defined]

    def _restore_input(self) -> None:
        """Put the timed input back, as some runtimes keep the latest input for the next run."""
        if self._has_other_input:
            self.infer(None)

    def trace(self, runs: int) -> tuple[list[dict[str, Any]], str | None]:
        """Return the profiler's events, and the file of the rewritten model if there is one."""
        self._restore_input()
        events = self._adapter.trace(runs)  # type: ignore[attr-defined]
        return events, getattr(self._adapter, "optimized", None)

    def finish(self) -> dict[str, Any]:
        facts = self._adapter.facts()
        machine = {"processor": host.processor(), "python": platform.python_version()}
        facts["environment"] = {**machine, **facts.get("environment", {})}
        if timing.is_crowded(self._times_us, self._waited_us):
            facts.update(noisy=True, warnings=[*facts.get("warnings", ()), _BUSY])
        return {"peak_memory_bytes": host.peak_memory_bytes(), **facts}

    def close(self) -> None:
        vars(self).pop("_reset", None)
        getattr(vars(self).pop("_adapter", None), "close", lambda: None)()


def _read_feeds(text: str, path: str) -> Arrays:
    """Read each array straight into its place, so that no copy counts as the model's memory."""
    with open(path, "rb") as file:

        def read(offset: int, size: int) -> bytearray:
            data = bytearray(size)
            file.seek(offset)
            file.readinto(data)
            return data

        return dict(messages.unpack(text, read))

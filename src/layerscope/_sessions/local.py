"""Subjects on this machine: a worker in a child process, or in place for a module in memory."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from layerscope._base.child import PIPES, Channel, WorkerError
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._request import Array
from layerscope._sessions.job import Job
from layerscope._worker.worker import Worker


class WorkerSession:
    """Drives a Session. A subclass says where it runs, by `call`, and how files get there."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.cleanup = ExitStack()
        self.folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))

    def call(self, command: str, *arguments: Any) -> Any:
        raise RunError("The worker has not been started.")

    def send(self, files: Sequence[Path]) -> list[str]:
        """Put files where the worker can read them, and return its paths for them."""
        return [os.path.abspath(file) for file in files]

    def fetch(self, path: str) -> Path:
        """The reverse of `send`, for a file that the worker wrote."""
        return Path(path)

    def open(self) -> Mapping[str, Any]:
        job, target = self.job, self.job.target
        np.savez(self.folder / "inputs.npz", *job.feeds.values())
        fields = {
            "runtime": target.runtime,
            "files": self.send(job.files),
            "inputs": self.send([self.folder / "inputs.npz"])[0],
            "names": list(job.feeds),
            "device": "cpu" if target.is_remote else target.device,
            "threads": target.threads,
            "cores": target.core_numbers,
            "options": dict(job.options),
        }
        return dict(self.call("open", fields))

    def warm_up(self, count: int | None) -> float:
        return float(self.call("warm_up", count))

    def sample(self, count: int, settle: bool) -> Sequence[float]:
        return list(self.call("sample", count, settle))

    def outputs(self) -> list[Array]:
        return saved_arrays(self.fetch(self.call("outputs")))

    def kernels(self, runs: int) -> Any:
        """An answer's `optimized` entry, the graph as the runtime rewrote it, is a file."""
        answer = self.call("kernels", runs)
        if isinstance(answer, dict) and answer.get("optimized"):
            answer["optimized"] = self.fetch(answer["optimized"])
        return answer

    def finish(self) -> Mapping[str, Any]:
        return dict(self.call("finish"))

    def close(self) -> None:
        self.cleanup.close()


class ChildSession(WorkerSession):
    """A model with no file is built again in the child, from what the user typed."""

    def __init__(self, job: Job, timeout: float) -> None:
        super().__init__(job)
        self._timeout = timeout

    def open(self) -> Mapping[str, Any]:
        command = [sys.executable, "-P", "-m", "layerscope._worker"]
        if self.job.live:
            request = self.folder / "request.pickle"
            request.write_bytes(pickle.dumps((sys.path, self.job.loaded.source, self.job.target)))
            command[-1:] = ["layerscope._sessions.from_source", str(request)]
        self._channel = Channel(subprocess.Popen(command, **PIPES), self._timeout)
        self.cleanup.callback(self._channel.close)
        return super().open()

    def call(self, command: str, *arguments: Any) -> Any:
        return self._channel.call(command, *arguments)


class InProcessSession(WorkerSession):
    """Shares the caller's process, so it has no load time, memory or time limit of its own."""

    def open(self) -> Mapping[str, Any]:
        if self.job.target.cores:
            raise LayerscopeError(
                "cores= would pin your own process. Name the model (net.py:Name) or its file, "
                "so that it runs in a process of its own."
            )
        live = self.cleanup.enter_context(self.job.live(True)) if self.job.live else None
        self._session = Worker(lambda: live)
        self.cleanup.callback(self._session.close)
        return {**super().open(), "load_us": None}

    def call(self, command: str, *arguments: Any) -> Any:
        try:
            return getattr(self._session, command)(*arguments)
        except LayerscopeError:
            raise
        except Exception as error:
            raise WorkerError(str(error), type(error).__name__) from error

    def finish(self) -> Mapping[str, Any]:
        return {**super().finish(), "peak_memory_bytes": None}


def saved_arrays(path: Path) -> list[Array]:
    """What another process gave to numpy.savez, in order."""
    with np.load(path) as arrays:
        return [arrays[f"arr_{place}"] for place in range(len(arrays))]


def local_session(job: Job, timeout: float) -> WorkerSession:
    source = job.loaded.source
    named = isinstance(source.model, str | os.PathLike) and not (source.args or source.kwargs)
    return ChildSession(job, timeout) if named or not job.live else InProcessSession(job)

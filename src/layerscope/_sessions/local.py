"""Sessions on this machine: in a child process, or in this one for a module in memory."""

import os
import pickle
import subprocess
from collections.abc import Iterable, Iterator
from typing import Any

from layerscope._base.child import PIPES, Channel, WorkerError, start_python
from layerscope._base.errors import LayerscopeError
from layerscope._request import Feeds, Outputs
from layerscope._sessions.job import Job, RunFields
from layerscope._sessions.session import Session
from layerscope._worker.worker import Worker


def local_session(job: Job, timeout: float) -> Session:
    source = job.loaded.source
    is_named = isinstance(source.model, str | os.PathLike) and not (source.args or source.kwargs)
    return (ChildSession if is_named or not job.live else InProcessSession)(job, timeout)


class ChildSession(Session):
    """Runs the model in a child process. One with no file is built again there."""

    def open(self) -> RunFields:
        module = "layerscope._sessions.from_source" if self.job.live else "layerscope._worker"
        python = self.job.target.python if self.job.target.provider else None
        self.channel = self._start_in(python) if python else start_python(module, self.timeout)
        self.cleanup.callback(self.channel.close)
        if self.job.live:
            self.call("set_source", pickle.dumps((self.job.loaded.source, self.job.live)))
        return super().open()

    def _start_in(self, python: str) -> Channel:
        """Run the worker in another interpreter, as a provider often needs its own package."""
        from layerscope._convert.conversion import find_interpreter
        from layerscope._sessions.board_python import write_worker

        write_worker(worker := self.folder / "worker.zip")
        command = [find_interpreter(python), "-E", str(worker)]
        return Channel(subprocess.Popen(command, cwd=self.folder, **PIPES), self.timeout)


class InProcessSession(Session):
    """Runs the model in the caller's process, with no load time, memory or time limit."""

    def open(self) -> RunFields:
        if self.job.target.cores:
            raise LayerscopeError(
                "cores= would pin your own process. Name the model (net.py:Name) or its file, "
                "so that it runs in a separate process."
            )
        live = self.job.live
        assert live
        call = self.cleanup.enter_context(live.enter(self.job.loaded, True))
        self._worker = Worker(lambda: call, live.with_values)
        self.cleanup.callback(self._worker.close)
        return {**super().open(), "load_us": None}

    def call(self, command: str, *arguments: object) -> Any:
        try:
            return getattr(self._worker, command)(*arguments)
        except LayerscopeError:
            raise
        except Exception as error:
            raise WorkerError(str(error), type(error).__name__) from error

    def infer(self, feeds: Feeds | None = None) -> Outputs:
        return dict(self.call("infer", feeds))

    def infer_each(self, samples: Iterable[Feeds]) -> Iterator[Outputs]:
        yield from map(self.infer, samples)

    def finish(self) -> RunFields:
        return {**super().finish(), "peak_memory_bytes": None}

"""One model's work, and the child process that does it."""

import os
import pickle
import subprocess
import sys
from base64 import b64decode, b64encode
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from layerscope._api.bench import bench
from layerscope._api.summary import summary
from layerscope._base.child import PIPES, Channel
from layerscope._base.errors import LayerscopeError
from layerscope._records import NO_RUNTIME, Model, ReportData, Run, codec
from layerscope._request.source import USUAL_INPUTS


@dataclass(frozen=True)
class Task:
    """`options` are keywords of the function `command`. Paths are relative to `folder`."""

    command: str
    model: str
    input: Any
    options: Mapping[str, Any]
    folder: str
    timeout: float

    def failed(self, error: str) -> ReportData:
        if self.command == "summary":
            return ReportData("summary", models=(Model(self.model, error=error),))
        return ReportData("bench", runs=(Run(self.model, NO_RUNTIME, error=error),))


class Runner:
    """Does tasks one after another in a child process, and starts another after a failure."""

    def __init__(self) -> None:
        self._channel: Channel | None = None

    def run(self, task: Task) -> ReportData:
        if (channel := self._channel) is None:
            command = [sys.executable, "-P", "-m", "layerscope._measure.sweep"]
            channel = self._channel = Channel(subprocess.Popen(command, **PIPES), task.timeout)
        channel.restart_clock()
        try:
            answer = channel.call("carry_out", b64encode(pickle.dumps(task)).decode())
        except LayerscopeError as error:
            self.close()
            return task.failed(str(error))
        if ".py:" in task.model:  # the next script may have neighbours of the same names
            self.close()
        return codec.decode(ReportData, answer)

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()


class Child:
    def carry_out(self, pickled: str) -> dict[str, Any]:
        task: Task = pickle.loads(b64decode(pickled))
        with suppress(OSError):  # a cluster's worker may lack the folder, and may not need it
            os.chdir(task.folder)
        try:
            command = summary if task.command == "summary" else bench
            report: ReportData = command(task.model, task.input, **task.options)
        except LayerscopeError as error:
            report = task.failed(str(error))
        models = [_as_row(model, task.model) for model in report.models]
        runs = [replace(run, model=task.model) for run in report.runs]
        return codec.encode_report(replace(report, models=tuple(models), runs=tuple(runs)))


def _as_row(model: Model, name: str) -> Model:
    """The table has a column for the inputs, so a note on each model's would only repeat it."""
    notes = tuple(note for note in model.notes if not note.startswith(USUAL_INPUTS))
    return replace(model, name=name, layers=(), operators=(), notes=notes)

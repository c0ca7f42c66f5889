"""One model's work, and the child process that does it."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from layerscope._base.child import Child
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import scratch_folder
from layerscope._records import NO_RUNTIME, Model, ReportData, Run
from layerscope._request.source import USUAL_INPUTS


@dataclass(frozen=True)
class Task:
    """A call of `function`, the public one named `command`. Paths are relative to `folder`."""

    command: str
    function: Callable[..., ReportData]
    model: str
    input: object
    options: Mapping[str, object]
    folder: str
    timeout: float

    def failed(self, error: str) -> ReportData:
        if self.command == "summary":
            return ReportData("summary", models=(Model(self.model, error=error),))
        return ReportData("bench", runs=(Run(self.model, NO_RUNTIME, error=error),))


class Runner:
    """Does tasks one after another in a child process, and starts another after a failure."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        # A child that is killed can't remove its temporary files, so they lie in our folder.
        self._child = Child(0, self._cleanup.enter_context(scratch_folder()))
        self._cleanup.callback(self._child.close)

    def run(self, task: Task) -> ReportData:
        self._child.timeout = task.timeout
        try:
            report = self._child.call(_run_task, task)
        except LayerscopeError as error:
            self._child.close()
            return task.failed(str(error))
        if ".py:" in task.model:  # the next script may have neighbours of the same names
            self._child.close()
        return report

    def close(self) -> None:
        self._cleanup.close()


def _run_task(task: Task) -> ReportData:
    with suppress(OSError):  # a cluster's worker may lack the folder, and may not need it
        os.chdir(task.folder)
    try:
        report = task.function(task.model, task.input, **task.options)
    except LayerscopeError as error:
        report = task.failed(str(error))
    models = [_as_row(model, task.model) for model in report.models]
    runs = [replace(run, model=task.model) for run in report.runs]
    return replace(report, models=tuple(models), runs=tuple(runs))


def _as_row(model: Model, name: str) -> Model:
    """Keep what the table shows. It has a column for the inputs, so their note is dropped."""
    notes = tuple(note for note in model.notes if not note.startswith(USUAL_INPUTS))
    return replace(model, name=name, layers=(), operators=(), notes=notes)

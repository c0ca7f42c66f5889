"""A program that stays on the device with the model loaded, and answers the worker's commands."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from layerscope._base.child import PIPES, Channel, WorkerError
from layerscope._base.errors import RunError
from layerscope._devices.uploads import name_uploads
from layerscope._devices.workspace import Workspace
from layerscope._sessions.job import Job
from layerscope._sessions.local import WorkerSession

_CLIENT_FAILED = 255


class DeviceSession(WorkerSession):
    """Takes over the workspace. `open` must `start` the program."""

    def __init__(self, job: Job, workspace: Workspace, timeout: float) -> None:
        super().__init__(job)
        self.workspace, self._timeout = workspace, timeout
        self.cleanup.callback(workspace.close)

    def start(self, words: Sequence[str]) -> None:
        self._program = PurePosixPath(words[0]).name
        self._client = self.workspace.start(words, **PIPES)
        self._channel = Channel(self._client, self._timeout)
        self.cleanup.callback(self._channel.close)

    def call(self, command: str, *arguments: Any) -> Any:
        try:
            return self._channel.call(command, *arguments)
        except WorkerError as error:
            if "No space left" in str(error):
                raise self.workspace.device.failed("write a result", str(error)) from None
            raise
        except RunError as error:
            status, last_words = self._client.poll(), str(error).partition(": ")[2]
            if status is None:
                raise
            if status <= 0 or status == _CLIENT_FAILED:
                raise self.workspace.device.lost(last_words) from None
            raise self.workspace.failure(self._program, status, last_words) from None

    def send(self, files: Sequence[Path]) -> list[str]:
        """Our own files go to the run's folder, since the worker writes beside them."""
        if all(file.parent == self.folder for file in files):
            return [self.workspace.put(file) for file in files]
        return self.workspace.send(name_uploads(files))

    def fetch(self, path: str) -> Path:
        file = self.folder / PurePosixPath(path).name
        self.workspace.device.pull(path, file)
        return file

    def finish(self) -> Mapping[str, Any]:
        return self.workspace.with_conditions(super().finish())

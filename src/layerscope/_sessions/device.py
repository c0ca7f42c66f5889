"""A session on a phone or board, in a program that stays there with the model loaded."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from layerscope._base.child import PIPES, Channel, ChildExitError, WorkerError
from layerscope._devices.uploads import name_uploads
from layerscope._devices.workspace import Workspace
from layerscope._sessions.job import Job, RunFields
from layerscope._sessions.session import Session

_CLIENT_FAILED = 255


class DeviceSession(Session):
    """Takes over the workspace. A subclass's `open` must `start` the program."""

    def __init__(self, job: Job, timeout: float, workspace: Workspace) -> None:
        super().__init__(job, timeout)
        self.workspace = workspace
        self.cleanup.callback(workspace.close)

    def start(self, words: Sequence[str]) -> None:
        self._program = PurePosixPath(words[0]).name
        self._client = self.workspace.start(words, **PIPES)
        self.channel = Channel(self._client, self.timeout)
        self.cleanup.callback(self.channel.close)

    def receive(self) -> Any:
        try:
            return super().receive()
        except WorkerError as error:
            if "No space left" in str(error):
                raise self.workspace.device.failed("write a result", str(error)) from None
            raise
        except ChildExitError as error:
            if (status := self._client.poll()) is None:
                raise
            if status <= 0 or status == _CLIENT_FAILED:
                raise self.workspace.device.lost(error.tail) from None
            raise self.workspace.failure(self._program, status, error.tail) from None

    def upload(self, files: Sequence[Path]) -> list[str]:
        """Upload files. Our own go to the run's folder, since the worker writes beside them."""
        if all(file.parent == self.folder for file in files):
            return [self.workspace.put(file) for file in files]
        return self.workspace.send(name_uploads(files))

    def download(self, path: str) -> Path:
        file = self.folder / PurePosixPath(path).name
        self.workspace.device.pull(path, file)
        return file

    def finish(self) -> RunFields:
        return self.workspace.with_conditions(super().finish())

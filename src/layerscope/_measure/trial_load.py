"""Builds and calls the user's own code in a child first, where a crash or a hang costs nothing."""

import pickle
import subprocess
import sys
from base64 import b64decode, b64encode
from contextlib import closing, suppress

from layerscope import _readers
from layerscope._base import progress
from layerscope._base.child import PIPES, Channel, WorkerError
from layerscope._request import Source
from layerscope._worker.server import serve


def try_load_in_subprocess(source: Source, timeout: float) -> None:
    """Raises RunError on a crash or a time-out. An exception is left for the caller to meet."""
    if not _readers.is_code(source.model) or source.args or source.kwargs:
        return
    progress.step(f"Trying {source.model}")
    request = b64encode(pickle.dumps((sys.path, source))).decode()
    process = subprocess.Popen([sys.executable, "-P", "-m", __name__], **PIPES)
    with closing(Channel(process, timeout)) as channel, suppress(WorkerError):
        channel.call("perform", request)


class _Stage:
    def perform(self, request: str) -> None:
        sys.path[:], source = pickle.loads(b64decode(request))
        _readers.read(_readers.load(source, run=True))


if __name__ == "__main__":
    serve(_Stage)

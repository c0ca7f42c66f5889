"""Runs functions in a child process, so that a crash or a hang in native code is an error here."""

import importlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from layerscope._base.errors import LayerscopeError, RunError, describe
from layerscope._base.processes import describe_exit, kill_process_tree

T = TypeVar("T")

_START_SECONDS = 120
_IMPORTS = ("onnx", "onnx_ir", "onnxruntime")  # slow, and no part of any call's time


class Sandbox:
    """The child serves many calls, as starting one is slow; after a crash the next starts anew.

    Whatever it writes to its working or temporary folder lands in `folder`.
    """

    def __init__(self, folder: Path, timeout: float) -> None:
        self._folder, self._timeout = folder, timeout
        self._child: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Raises RunError however the call fails. All that goes in or out is pickled."""
        if self._child is None:
            self._start()
        assert self._child and self._child.stdin
        with suppress(OSError):  # a child that has died is reported below
            _send(self._child.stdin, (function, arguments))
        return self._answer(self._timeout)  # type: ignore[no-any-return]

    def _answer(self, timeout: float) -> Any:
        child = self._child
        assert child
        try:
            answer = self._answers.get(timeout=timeout)
        except queue.Empty:
            self.close()
            raise RunError(f"timed out after {timeout:g} s; --timeout sets that") from None
        if answer is None:
            with suppress(subprocess.TimeoutExpired):
                child.wait(5)
            self.close()
            raise RunError(describe_exit(child.returncode))
        error, result = pickle.loads(answer)
        if error:
            raise RunError(error)
        return result

    def _start(self) -> None:
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path if path)
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=self._folder,
            env={**os.environ, "PYTHONPATH": paths, "TMPDIR": str(self._folder)},
        )
        self._answers: queue.Queue[bytes | None] = queue.Queue()
        _receive(self._child.stdout, self._answers.put, partial(self._answers.put, None))
        self._answer(max(self._timeout, _START_SECONDS))

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            kill_process_tree(child)


def _send(stream: IO[bytes], message: Any) -> None:
    data = pickle.dumps(message)
    stream.write(len(data).to_bytes(8))
    stream.write(data)
    stream.flush()


def _receive(stream: IO[bytes] | None, put: Callable[[bytes], Any], end: Callable[[], Any]) -> None:
    def read() -> None:
        assert stream
        with stream:
            while (size := int.from_bytes(stream.read(8))) and len(
                data := stream.read(size)
            ) == size:
                put(data)
        end()

    threading.Thread(target=read, daemon=True).start()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent ends us
    answers, requests = os.fdopen(os.dup(1), "wb"), os.fdopen(os.dup(0), "rb")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    pending: queue.Queue[bytes] = queue.Queue()
    _receive(requests, pending.put, lambda: os._exit(0))  # no parent, no child
    for name in _IMPORTS:
        importlib.import_module(name)
    _send(answers, (None, None))
    while True:
        try:
            function, arguments = pickle.loads(pending.get())
            answer: tuple[str | None, Any] = (None, function(*arguments))
        except (Exception, SystemExit) as error:
            answer = (str(error) if isinstance(error, LayerscopeError) else describe(error), None)
        _send(answers, answer)


if __name__ == "__main__":
    _serve()

"""Calls into a child process, so that a crash or a hang there is only an error here."""

import importlib
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, ParamSpec, TypeVar

from layerscope._base.errors import RunError
from layerscope._base.processes import describe_exit, kill_process_tree
from layerscope._worker import messages
from layerscope._worker.server import MARK, serve

P = ParamSpec("P")
T = TypeVar("T")

PIPES: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
_START_TIMEOUT_S = 120


class WorkerError(RunError):
    """The child raised an exception. `missing` names the module, if it failed to import one."""

    def __init__(self, error: str, type: str, missing: str | None = None) -> None:
        text = " ".join(error.split())[:600]
        is_ours = type in ("LayerscopeError", "RunError", "RuntimeError")
        super().__init__(text if is_ours else f"{type}: {text}")
        self.missing = missing


class ChildExitError(RunError):
    """The child ended before it answered. `tail` is the end of what it printed."""

    def __init__(self, status: int | None, tail: str) -> None:
        super().__init__(f"The process {describe_exit(status)}" + (f": {tail}" if tail else "."))
        self.tail = tail


class Channel:
    """Sends commands to a process that runs `serve`, here or at the far end of ssh or adb.

    `process` was started with PIPES. All answers together may take `timeout` seconds.
    """

    def __init__(self, process: "subprocess.Popen[bytes]", timeout: float) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process, self._unwanted = process, 0
        self._left = self._timeout = timeout
        self._commands: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._errors: deque[bytes | None] = deque(maxlen=6)
        _start_thread(self._write_commands, process.stdin)
        _start_thread(_read_lines, process.stdout, self._answers.put)
        self._error_reader = _start_thread(_read_lines, process.stderr, self._errors.append)

    def restart_clock(self, timeout: float | None = None) -> None:
        self._left = self._timeout = timeout or self._timeout

    def call(self, command: str, *arguments: object) -> Any:
        self.send(command, *arguments)
        return self.receive()

    def send(self, command: str, *arguments: object) -> None:
        """Queue a command, and return at once. The answers come in the same order."""
        self._commands.put(messages.encode([command, arguments]))

    def skip_answers(self, count: int) -> None:
        """Drop the next answers, which nobody will `receive`."""
        self._unwanted += count

    def receive(self) -> Any:
        deadline = time.monotonic() + self._left
        while self._unwanted:
            self._next_answer(deadline)
            self._unwanted -= 1
        answer = messages.decode(self._next_answer(deadline))
        self._left = deadline - time.monotonic()
        if "error" in answer:
            raise WorkerError(**answer)
        return answer["result"]

    def _next_answer(self, deadline: float) -> bytes:
        while True:
            try:  # in short waits, since Ctrl-C can't interrupt one on Windows
                line = self._answers.get(timeout=min(max(deadline - time.monotonic(), 0), 0.5))
            except queue.Empty:
                if time.monotonic() < deadline:
                    continue
                raise RunError(f"Timed out after {self._timeout:g} s. Raise --timeout.") from None
            if line is None or (line.startswith(MARK) and not line.endswith(b"\n")):
                self._answers.put(None)
                raise self._exit_error()
            if line.startswith(MARK):
                return line[len(MARK) :]

    def _exit_error(self) -> ChildExitError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._error_reader.join(1)
        printed = b" ".join(filter(None, list(self._errors))).decode(errors="replace")
        return ChildExitError(self._process.returncode, " ".join(printed.split())[-400:])

    def _write_commands(self, stream: IO[bytes]) -> None:
        """Run in a thread, as a write waits for ever if the child hangs."""
        with suppress(OSError), stream:
            while line := self._commands.get():
                stream.write(line)
                stream.flush()

    def close(self, grace_s: float = 1) -> None:
        kill_process_tree(self._process, grace_s, lambda: self._commands.put(None))


def _start_thread(function: Callable[P, None], *args: P.args, **_: P.kwargs) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def _read_lines(stream: IO[bytes], put: Callable[[bytes | None], None]) -> None:
    with stream:
        for line in stream:
            put(line)
    put(None)


def start_python(module: str, timeout: float, folder: Path | None = None) -> Channel:
    """Run a module that calls `serve`. `folder` becomes its working and temporary folder."""
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path if path)
    env = {**os.environ, "PYTHONPATH": paths, **({"TMPDIR": str(folder)} if folder else {})}
    command = [sys.executable, "-P", "-m", module]
    return Channel(subprocess.Popen(command, cwd=folder, env=env, **PIPES), timeout)


class Child:
    """Calls functions in a Python process, giving each call `timeout` seconds.

    One process serves many calls, as starting one is slow. After a crash or a time-out, the next
    call starts another. `imports` are loaded first, and are no part of any call's time.
    """

    def __init__(
        self, timeout: float, folder: Path | None = None, imports: Sequence[str] = ()
    ) -> None:
        self.timeout, self._folder, self._imports = timeout, folder, imports
        self._channel: Channel | None = None

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Raise WorkerError if the function raises, and RunError if it crashes or hangs.

        The function, its arguments and its result are pickled.
        """
        try:
            if (channel := self._channel) is None:
                timeout = max(self.timeout, _START_TIMEOUT_S)
                channel = self._channel = start_python(__name__, timeout, self._folder)
                channel.call("load", self._imports)
            channel.restart_clock(self.timeout)
            result: T = pickle.loads(channel.call("call", pickle.dumps((function, args, kwargs))))
        except WorkerError:
            raise
        except BaseException:
            self.close()
            raise
        return result

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close(grace_s=0)


def is_child() -> bool:
    """Whether this process is the child of a `Child`."""
    return getattr(sys.modules["__main__"].__spec__, "name", None) == __name__


class _Calls:
    """The child's side of `Child`."""

    def load(self, modules: Sequence[str]) -> None:
        for name in modules:
            importlib.import_module(name)

    def call(self, request: bytes) -> bytes:
        function, args, kwargs = pickle.loads(request)
        return pickle.dumps(function(*args, **kwargs))


if __name__ == "__main__":
    serve(_Calls)

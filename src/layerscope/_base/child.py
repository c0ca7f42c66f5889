"""Talks to a worker process, here or at the far end of a command such as ssh."""

import json
import queue
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from layerscope._base.errors import RunError
from layerscope._base.processes import describe_exit, kill_process_tree
from layerscope._worker.server import MARK

PIPES: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


class WorkerError(RunError):
    """The worker raised. `missing` names the module, where it failed to import one."""

    def __init__(self, error: str, type: str, missing: str | None = None) -> None:
        text = " ".join(error.split())[:600]
        own = type in ("LayerscopeError", "RunError", "RuntimeError")
        super().__init__(text if own else f"{type}: {text}")
        self.missing = missing


class Channel:
    """`process` was started with PIPES. All calls together may take `timeout` seconds."""

    def __init__(self, process: "subprocess.Popen[bytes]", timeout: float) -> None:
        self._process = process
        self._timeout = self._left = timeout
        self._answers: queue.Queue[bytes | None] = queue.Queue()
        self._complaints: deque[bytes | None] = deque(maxlen=6)
        self._readers = [
            _start_reading(process.stdout, self._answers.put),
            _start_reading(process.stderr, self._complaints.append),
        ]

    def restart_clock(self) -> None:
        self._left = self._timeout

    def call(self, command: str, *arguments: Any) -> Any:
        assert self._process.stdin
        with suppress(OSError):  # a worker that has died is reported below
            self._process.stdin.write(json.dumps([command, arguments]).encode() + b"\n")
            self._process.stdin.flush()
        deadline = time.monotonic() + self._left
        answer = self._answer(deadline)
        self._left = deadline - time.monotonic()
        if "error" in answer:
            raise WorkerError(**answer)
        return answer["result"]

    def _answer(self, deadline: float) -> Any:
        while True:
            try:
                line = self._answers.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                raise RunError(
                    f"Timed out after {self._timeout:g} s. Raise --timeout or lower --runs."
                ) from None
            if line is None or (line.startswith(MARK.encode()) and not line.endswith(b"\n")):
                raise RunError(self._obituary())
            if line.startswith(MARK.encode()):
                return json.loads(line[len(MARK) :])

    def _obituary(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._readers[1].join(1)
        how = describe_exit(self._process.returncode)
        said = b" ".join(filter(None, list(self._complaints))).decode(errors="replace")
        last_words = " ".join(said.split())[-400:]
        return f"The runtime's process {how}" + (f": {last_words}" if last_words else ".")

    def close(self) -> None:
        kill_process_tree(self._process, grace_s=1)


def _start_reading(stream: IO[bytes] | None, put: Callable[[Any], None]) -> threading.Thread:
    def read() -> None:
        assert stream
        with stream:
            for line in stream:
                put(line)
        put(None)

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    return thread

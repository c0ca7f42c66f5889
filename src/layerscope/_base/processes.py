"""Ending a child process, and saying how one ended."""

import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress

import psutil


def describe_exit(status: int | None) -> str:
    """Say how a process ended, such as "crashed with SIGSEGV"."""
    if status is None or -status not in signal.valid_signals():
        return f"ended with exit status {status}"
    hint = ", perhaps because memory ran out" if -status == 9 else ""
    return f"crashed with {signal.Signals(-status).name}{hint}"


def kill_process_tree(
    process: "subprocess.Popen[bytes]", grace_s: float = 0, ask_to_exit: Callable[[], object] = int
) -> None:
    """Ask a process to exit, wait `grace_s`, and then kill it and all that it started."""
    descendants = []
    if process.poll() is None:
        with suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    try:
        ask_to_exit()
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_s)
    finally:
        process.kill()
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        process.wait()

"""Ending a child process, and saying how one ended."""

import signal
import subprocess
from contextlib import suppress

import psutil


def describe_exit(status: int | None) -> str:
    """Such as "crashed with SIGSEGV"."""
    if status is None or -status not in signal.valid_signals():
        return f"ended with exit status {status}"
    hint = ", perhaps for want of memory" if -status == 9 else ""
    return f"crashed with {signal.Signals(-status).name}{hint}"


def kill_process_tree(process: "subprocess.Popen[bytes]", grace_s: float = 0) -> None:
    """Close the process's input, give it `grace_s` to finish, and kill it and all it started."""
    descendants = []
    if process.poll() is None:
        with suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    if not grace_s:
        process.kill()  # first, as closing waits for a hung process to read what is left
    if process.stdin:
        with suppress(OSError):
            process.stdin.close()
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_s)
    finally:
        process.kill()
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        process.wait()

"""Runs shell scripts on a device, through a client such as ssh or adb."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import IO, NamedTuple, TypedDict, Unpack

from layerscope._base.errors import RunError

SHORT_TIMEOUT_S = 60.0  # for a command that should answer at once
_SLOWEST_BYTES_PER_S = 50_000

# A login script may print too, and the clients' own exit statuses can't be told from a command's.
# adb on Windows ends lines with CRLF. The first line shows that, so binary data keeps a last CR.
_BEGIN, _END = "@layerscope-begin", "@layerscope-end"
_FRAME = re.compile(rf"{_BEGIN}(\r*\n)(.*)\1{_END} (\d+)\1".encode(), re.DOTALL)
_FULL = re.compile("No space left|quota exceeded", re.IGNORECASE)


class TimedOut(RunError):
    pass


class DeviceFullError(RunError):
    pass


class Streams(TypedDict, total=False):
    stdin: IO[bytes] | int
    stdout: IO[bytes] | int
    stderr: IO[bytes] | int
    bufsize: int


class Reply(NamedTuple):
    status: int
    output: bytes

    @property
    def text(self) -> str:
        return re.sub(r"\r+\n", "\n", self.output.decode(errors="replace"))


class Device:
    """`client` is the command that hands its next argument to the device's shell."""

    name: str
    client: Sequence[str]
    home: str  # a shell word for the folder that holds all our files
    remedy: str  # for a link that fails
    is_remote = True

    def _command(self, script: str, held: str | None) -> list[str]:
        """Build the client's command. The `held` folder marks the shell as one run's process."""
        if held:
            script = f"trap : HUP; {{ {script}; }} 9<{quote(held)}"
        return [*self.client, f"exec sh -c {quote(script)}"]

    def start(
        self, script: str, held: str | None = None, **streams: Unpack[Streams]
    ) -> "subprocess.Popen[bytes]":
        return _spawn(self._command(script, held), **streams)

    def run(
        self,
        script: str,
        timeout: float = SHORT_TIMEOUT_S,
        *,
        stdin: IO[bytes] | None = None,
        held: str | None = None,
    ) -> Reply:
        """Run a script and return its exit status and output. Only a failed link raises."""
        framed = f"echo {_BEGIN}; ({script}) 2>&1; s=$?; echo; echo {_END} $s"
        reply, stderr = run_client(self._command(framed, held), timeout, stdin)
        if found := _FRAME.search(reply.output):
            return Reply(int(found[3]), found[2])
        raise self.lost(stderr) if held or _BEGIN in reply.text else self.unreachable(stderr)

    def check(
        self,
        script: str,
        action: str,
        timeout: float = SHORT_TIMEOUT_S,
        stdin: IO[bytes] | None = None,
    ) -> Reply:
        """Run a script that must succeed. `action` describes it in the error."""
        reply = self.run(script, timeout, stdin=stdin)
        if reply.status:
            raise self.failed(action, reply.text)
        return reply

    def push(self, file: Path, path: str) -> None:
        with file.open("rb") as data:
            seconds = transfer_seconds(file.stat().st_size)
            self.check(f"cat >{quote(path)}", f"upload {file.name}", seconds, stdin=data)

    def pull(self, path: str, file: Path) -> None:
        reply = self.check(f"cat {quote(path)}", f"read {path}", transfer_seconds(2**25))
        file.write_bytes(reply.output)

    def failed(self, action: str, output: str) -> RunError:
        if _FULL.search(output):
            return DeviceFullError(
                f"Can't {action}: {self.name} is full (no space left). Free some space there, or "
                "set LAYERSCOPE_DEVICE_FOLDER to a folder on a larger disk of the device."
            )
        return RunError(
            f"Can't {action} on {self.name}{quote_output(output)}. "
            "LAYERSCOPE_DEVICE_FOLDER names another folder of the device to work in."
        )

    def unreachable(self, output: str) -> RunError:
        return RunError(f"Can't reach {self.name}{quote_output(output)}. {self.remedy}")

    def lost(self, output: str = "") -> RunError:
        return RunError(f"The link to {self.name} was lost{quote_output(output)}. {self.remedy}")


def run_client(
    command: Sequence[str], timeout: float, stdin: IO[bytes] | None = None
) -> tuple[Reply, str]:
    """Run a command on this machine, and return its reply and its standard error."""
    # Files, since a server that the client leaves running would hold a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = _spawn(command, stdin=stdin or subprocess.DEVNULL, stdout=output, stderr=errors)
        try:
            _wait(process, timeout)
        except subprocess.TimeoutExpired:
            raise TimedOut(
                f"Timed out: {command[0]} gave no answer in {timeout:.0f} s. "
                "Check the device and its link."
            ) from None
        finally:
            kill_client(process)
        output.seek(0)
        errors.seek(0)
        return Reply(process.returncode, output.read()), errors.read().decode(errors="replace")


def _wait(process: "subprocess.Popen[bytes]", timeout: float) -> None:
    """Wait in short steps, since Ctrl-C can't interrupt a wait on Windows."""
    deadline = time.monotonic() + timeout
    while process.poll() is None and deadline - time.monotonic() > 0.5:
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
    process.wait(max(deadline - time.monotonic(), 0))


def _spawn(command: Sequence[str], **streams: Unpack[Streams]) -> "subprocess.Popen[bytes]":
    """Start a client in its own session, so that it can still clean up after Ctrl-C."""
    try:
        group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)  # the same on Windows
        return subprocess.Popen(command, start_new_session=True, creationflags=group, **streams)
    except OSError as error:
        raise RunError(
            f"Can't start {command[0]}: {error.strerror}. Install it and put it on PATH."
        ) from error


def kill_client(client: "subprocess.Popen[bytes]") -> None:
    """Kill a client that is still running, and the rest of its session."""
    if client.poll() is None and sys.platform != "win32":
        with suppress(OSError):
            os.killpg(client.pid, signal.SIGKILL)
    client.kill()
    client.wait()


def transfer_seconds(size: int) -> float:
    return SHORT_TIMEOUT_S + size / _SLOWEST_BYTES_PER_S


def quote_output(output: str, limit: int = 500) -> str:
    """Format a program's output, if it has any, in brackets for use in a message."""
    text = " ".join(output.split()).rstrip(".")
    if len(text) > limit:
        text = f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
    return f" ({text})" if text else ""

"""A shell at the far end of a command such as ssh."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import IO, Any, NamedTuple

from layerscope._base.errors import RunError

SHORT_TIMEOUT_S = 60.0  # for a command that has next to nothing to do
_SLOWEST_BYTES_PER_S = 50_000

# A login script may print too, and the clients' own exit statuses can't be told from a command's.
_BEGIN, _END = "@layerscope-begin", "@layerscope-end"
_FRAME = re.compile(rf"{_BEGIN}\r?\n(.*)\n{_END} (\d+)\r?\n".encode(), re.DOTALL)
_FULL = re.compile("No space left|quota exceeded", re.IGNORECASE)


class TimedOut(RunError):
    pass


class Full(RunError):
    pass


class Reply(NamedTuple):
    status: int
    output: bytes

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace").replace("\r\n", "\n")


class Device:
    """`client` is the command that hands its next argument to the device's shell."""

    name: str
    client: Sequence[str]
    home: str  # a shell word for the folder that holds all our files
    remedy: str  # for a link that fails
    is_remote = True

    def _command(self, script: str, held: str | None) -> list[str]:
        """A shell that holds a folder as descriptor 9 outlasts a hang-up, so it can be found."""
        if held:
            script = f"trap : HUP; {{ {script}; }} 9<{quote(held)}"
        return [*self.client, f"exec sh -c {quote(script)}"]

    def start(
        self, script: str, held: str | None = None, **streams: Any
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
        """The script's exit status and all that it printed. Only a failed link raises."""
        framed = f"echo {_BEGIN}; ({script}) 2>&1; s=$?; echo; echo {_END} $s"
        reply, complaint = run_client(self._command(framed, held), timeout, stdin)
        if found := _FRAME.search(reply.output):
            return Reply(int(found[2]), found[1])
        raise self.lost(complaint) if held or _BEGIN in reply.text else self.unreachable(complaint)

    def check(
        self, script: str, doing: str, timeout: float = SHORT_TIMEOUT_S, **options: Any
    ) -> Reply:
        """`run`, for a script that must succeed."""
        reply = self.run(script, timeout, **options)
        if reply.status:
            raise self.failed(doing, reply.text)
        return reply

    def push(self, file: Path, path: str) -> None:
        with file.open("rb") as data:
            seconds = transfer_seconds(file.stat().st_size)
            self.check(f"cat >{quote(path)}", f"upload {file.name}", seconds, stdin=data)

    def pull(self, path: str, file: Path) -> None:
        reply = self.check(f"cat {quote(path)}", f"read {path}", transfer_seconds(2**25))
        file.write_bytes(reply.output)

    def failed(self, doing: str, said: str) -> RunError:
        if _FULL.search(said):
            return Full(
                f"Can't {doing}: {self.name} is full (no space left). Free some space there, or "
                "set LAYERSCOPE_DEVICE_FOLDER to a folder on a larger disk of the device."
            )
        return RunError(
            f"Can't {doing} on {self.name}{quote_output(said)}. "
            "LAYERSCOPE_DEVICE_FOLDER names another folder of the device to work in."
        )

    def unreachable(self, said: str) -> RunError:
        return RunError(f"Can't reach {self.name}{quote_output(said)}. {self.remedy}")

    def lost(self, said: str = "") -> RunError:
        return RunError(f"The link to {self.name} was lost{quote_output(said)}. {self.remedy}")


def run_client(
    command: Sequence[str], timeout: float, stdin: IO[bytes] | None = None
) -> tuple[Reply, str]:
    """What a command on this machine answered, and what it wrote to standard error."""
    # Files, since a server that the client leaves running would hold a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = _spawn(command, stdin=stdin or subprocess.DEVNULL, stdout=output, stderr=errors)
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimedOut(
                f"Timed out: {command[0]} gave no answer in {timeout:.0f} s. "
                "Check the device and its link."
            ) from None
        finally:
            end(process)
        output.seek(0)
        errors.seek(0)
        return Reply(process.returncode, output.read()), errors.read().decode(errors="replace")


def _spawn(command: Sequence[str], **streams: Any) -> "subprocess.Popen[bytes]":
    """A client has its own session, so that after Ctrl-C it is still there to clean up."""
    try:
        return subprocess.Popen(command, start_new_session=True, **streams)
    except OSError as error:
        raise RunError(
            f"Can't start {command[0]}: {error.strerror}. Install it and put it on PATH."
        ) from error


def end(client: "subprocess.Popen[bytes]") -> None:
    """Kills a client that is still running, and the rest of its session."""
    if client.poll() is None and sys.platform != "win32":
        with suppress(OSError):
            os.killpg(client.pid, signal.SIGKILL)
    client.kill()
    client.wait()


def transfer_seconds(size: int) -> float:
    return SHORT_TIMEOUT_S + size / _SLOWEST_BYTES_PER_S


def quote_output(said: str, limit: int = 500) -> str:
    """Another program's words in brackets, to follow a clause of ours; nothing if it had none."""
    text = " ".join(said.split()).rstrip(".")
    if len(text) > limit:
        text = f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
    return f" ({text})" if text else ""

"""The worker, in a board's own Python."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from shlex import join, quote
from typing import NamedTuple

from layerscope import _worker
from layerscope._base.child import WorkerError
from layerscope._base.errors import RunError
from layerscope._devices.device import Device, quote_output
from layerscope._devices.workspace import Workspace
from layerscope._sessions.device import DeviceSession
from layerscope._sessions.job import Job, RunFields, Runtime

OLDEST = (3, 8)
_PACKAGE = "layerscope_worker"
# Any Python can say its version; only a newer one gets as far as the packages.
_PROBE = (
    "import sys; print('@version %d %d' % sys.version_info[:2]); import importlib.util as u; "
    "print('@found ' + ' '.join(filter(u.find_spec, sys.argv[1:])))"
)
# Unpacked first, since an old Python gives a module in a zip no `__package__`.
_START = f"""import os, sys, zipfile
zipfile.ZipFile(sys.path[0]).extractall()
sys.path[0] = os.getcwd()
import {_PACKAGE}.__main__
"""


class Interpreter(NamedTuple):
    path: str
    packages: frozenset[str] = frozenset()
    error: str | None = None

    def can_run(self, runtime: Runtime) -> bool:
        return {"numpy", runtime.package} <= self.packages

    def install_command(self, distributions: Iterable[str]) -> str:
        return join([self.path, "-m", "pip", "install", *distributions])


def probe(device: Device, named: str | None, runtimes: Iterable[Runtime]) -> Interpreter:
    """Find the interpreter and its runtimes. A relative path starts at home, as for ssh."""
    name = named or "python3"
    word = quote(name.removeprefix("~/"))
    word = f'"$HOME"/{word}' if "/" in name and not name.startswith("/") else word
    packages = ["numpy", *sorted({runtime.package for runtime in runtimes if runtime.package})]
    reply = device.run(
        f'p=$(command -v {word}) && echo "@path $p" && "$p" -c {join([_PROBE, *packages])}'
    )
    found = dict(line.partition(" ")[::2] for line in reply.text.splitlines())
    version = tuple(map(int, found.get("@version", "").split()))
    if version >= OLDEST:
        return Interpreter(found["@path"], frozenset(found.get("@found", "").split()))
    if version:
        cause = f"{name} on {device.name} is Python {version[0]}.{version[1]}, and 3.8 is needed"
    else:
        said = reply.text.partition("\n")[2]
        cause = f"{device.name} has no working {name}{quote_output(said)}"
    remedy = "Install it there (apt install python3 python3-pip), or give --python or --runner."
    return Interpreter(name, error=f"{cause}. {remedy}")


def write_worker(file: Path) -> None:
    """Write the worker as a zip file that Python can run."""
    home = Path(_worker.__file__).parent
    with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
        archive.writestr("__main__.py", _START)
        for source in sorted(home.rglob("*.py")):
            archive.write(source, f"{_PACKAGE}/{source.relative_to(home).as_posix()}")


class BoardPythonSession(DeviceSession):
    def __init__(
        self, job: Job, timeout: float, workspace: Workspace, interpreter: Interpreter
    ) -> None:
        super().__init__(job, timeout, workspace)
        self._interpreter = interpreter

    def open(self) -> RunFields:
        if self._interpreter.error:
            raise RunError(self._interpreter.error)
        write_worker(worker := self.folder / "worker.zip")
        self.start([self._interpreter.path, *self.upload([worker])])
        try:
            return super().open()
        except WorkerError as error:
            if not error.missing:
                raise
            raise self._missing(error.missing.partition(".")[0]) from None

    def _missing(self, module: str) -> RunError:
        """Name all that is missing, though the worker stopped at the first."""
        runtime, python = self.job.runtime, self._interpreter
        wanted = {"numpy": "numpy", runtime.package: runtime.distributions[0]}
        missing = {name: wanted[name] for name in wanted if name and name not in python.packages}
        missing = missing or {module: module}
        return RunError(
            f"{python.path} on {self.workspace.device.name} has no {' or '.join(missing)}. Run "
            f"there: {python.install_command(missing.values())} (or name another interpreter "
            "with --python)."
        )

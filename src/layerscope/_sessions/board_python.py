"""The worker, in a board's own Python."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from shlex import join, quote
from typing import Any, NamedTuple

from layerscope import _worker
from layerscope._base.child import WorkerError
from layerscope._base.errors import RunError
from layerscope._devices.device import Device, quote_output
from layerscope._devices.workspace import Workspace
from layerscope._request import Target
from layerscope._runtimes import RUNTIMES
from layerscope._sessions.device import DeviceSession
from layerscope._sessions.job import Job

OLDEST = (3, 8)
_PACKAGE = "layerscope_worker"
_PIP_NAMES = {
    "ai_edge_litert": "ai-edge-litert",
    "tflite_runtime": "ai-edge-litert",
    "paddle": "paddlepaddle",
}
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
    trouble: str | None = None


def probe(device: Device, named: str | None) -> Interpreter:
    """Finds the interpreter. A relative path starts at the home folder, as it does for ssh."""
    name = named or "python3"
    word = quote(name.removeprefix("~/"))
    word = f'"$HOME"/{word}' if "/" in name and not name.startswith("/") else word
    packages = ["numpy", *sorted({one.package for one in RUNTIMES.values() if one.package})]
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
    return Interpreter(name, trouble=f"{cause}. {remedy}")


def can_run(interpreter: Interpreter, target: Target) -> bool:
    return {"numpy", RUNTIMES[target.runtime].package} <= interpreter.packages


def install_command(interpreter: Interpreter, modules: list[str]) -> str:
    names = (_PIP_NAMES.get(module, module) for module in modules)
    return join([interpreter.path, "-m", "pip", "install", *dict.fromkeys(names)])


def write_worker(file: Path) -> None:
    """A zip that Python runs as it is."""
    home = Path(_worker.__file__).parent
    with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
        archive.writestr("__main__.py", _START)
        for source in sorted(home.rglob("*.py")):
            archive.write(source, f"{_PACKAGE}/{source.relative_to(home).as_posix()}")


class BoardPythonSession(DeviceSession):
    def __init__(
        self, job: Job, workspace: Workspace, timeout: float, interpreter: Interpreter
    ) -> None:
        super().__init__(job, workspace, timeout)
        self._interpreter = interpreter

    def open(self) -> Mapping[str, Any]:
        if self._interpreter.trouble:
            raise RunError(self._interpreter.trouble)
        write_worker(worker := self.folder / "worker.zip")
        self.start([self._interpreter.path, *self.send([worker])])
        try:
            return super().open()
        except WorkerError as error:
            if not error.missing:
                raise
            raise self._missing(error.missing.partition(".")[0]) from None

    def _missing(self, module: str) -> RunError:
        """Names all that is missing, though the worker stopped at the first."""
        wanted = ("numpy", RUNTIMES[self.job.target.runtime].package or module)
        missing = [name for name in wanted if name not in self._interpreter.packages] or [module]
        return RunError(
            f"{self._interpreter.path} on {self.workspace.device.name} has no "
            f"{' or '.join(missing)}. Run there: {install_command(self._interpreter, missing)} "
            "(or name another interpreter with --python)."
        )

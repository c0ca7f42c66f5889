"""Chooses what times a job on a device: the worker in its Python, our runner or a vendor's."""

from contextlib import ExitStack
from pathlib import Path

from layerscope import _devices
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import check_input_file
from layerscope._devices.workspace import Workspace
from layerscope._request import Target
from layerscope._sessions import board_python, runner_build
from layerscope._sessions.job import Job, Session
from layerscope._sessions.ort_runner import OrtRunnerSession
from layerscope._sessions.programs import TOOLS
from layerscope._sessions.vendor import VendorProgram

_OURS = {"onnxruntime": runner_build.NAME}


def remote_session(job: Job, timeout: float) -> Session:
    runner = find_runner(job.target)
    workspace = Workspace(_devices.connect(job.target.device), job.target.core_numbers)
    with ExitStack() as unless_handed_over:
        unless_handed_over.callback(workspace.close)
        subject = _subject(job, workspace, runner, timeout)
        unless_handed_over.pop_all()
    return subject


def find_runner(target: Target) -> Path | None:
    """The file that `--runner` means, if given. Refuses whatever no device could make good."""
    tool, needed = TOOLS.get(target.runtime), _needs_runner(target)
    if tool is None and (target.runner or needed):
        raise LayerscopeError(
            f"{target.runtime} has no runner: on a device it needs Python, as with --device "
            f"ssh:HOST. The runtimes with a runner are {', '.join(TOOLS)}."
        )
    if tool and needed and not target.runner and target.runtime not in _OURS:
        raise LayerscopeError(
            f"{target.runtime} needs its benchmark program on a phone. "
            f"Give --runner PATH/{tool.name}; docs/android.md says how to get it."
        )
    if tool is None or not target.runner:
        return None
    path = Path(target.runner).expanduser().absolute()
    if path.is_dir():
        own = path / _OURS.get(target.runtime, tool.name)
        path = own if own.exists() else path / tool.name
    owners = {other.name: name for name, other in TOOLS.items()} | {
        runner_build.NAME: "onnxruntime"
    }
    if (owner := owners.get(path.name, target.runtime)) != target.runtime:
        raise LayerscopeError(
            f"{path.name} runs {owner}, not {target.runtime}. Use --runtime {owner}, or give "
            f"--runner {tool.name} or a folder that holds the runners."
        )
    return check_input_file(path, "runner")


def _needs_runner(target: Target) -> bool:
    return target.device.startswith("adb") and not target.python


def _subject(job: Job, workspace: Workspace, runner: Path | None, timeout: float) -> Session:
    target = job.target
    if runner is None and not _needs_runner(target):
        found = board_python.probe(workspace.device, target.python)
        if (
            target.runtime in _OURS
            and not target.python
            and not board_python.can_run(found, target)
        ):
            runner = runner_build.built_for(workspace.device, workspace.identity.abis)
        if runner is None:
            return board_python.BoardPythonSession(job, workspace, timeout, found)
    runner = runner or runner_build.built_for(workspace.device, workspace.identity.abis)
    if runner is None:
        raise LayerscopeError(
            f"No runner has been built for {workspace.device.name} "
            f"({', '.join(workspace.identity.abis)}). Run layerscope build-runner or give --runner."
        )
    ours = target.runtime in _OURS and runner_build.is_ours(runner)
    return (OrtRunnerSession if ours else VendorProgram)(job, workspace, timeout, runner)

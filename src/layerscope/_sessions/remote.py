"""Chooses what runs a job on a device: the worker in its Python, our runner or a vendor's."""

from contextlib import ExitStack
from pathlib import Path

from layerscope import _devices
from layerscope._base.errors import LayerscopeError
from layerscope._devices.workspace import Workspace
from layerscope._request import Target
from layerscope._sessions import board_python, runner_build
from layerscope._sessions.job import Job, Program, Runtime
from layerscope._sessions.ort_runner import OrtRunnerSession
from layerscope._sessions.session import Session
from layerscope._sessions.vendor import VendorProgram


def remote_session(job: Job, timeout: float) -> Session | Program:
    runner = find_runner(job.runtime, job.target)
    workspace = Workspace(_devices.connect(job.target.device), job.target.core_numbers)
    with ExitStack() as on_failure:
        on_failure.callback(workspace.close)
        session = _choose_session(job, timeout, workspace, runner)
        on_failure.pop_all()
    return session


def find_runner(runtime: Runtime, target: Target) -> Path | None:
    """Return the file that `--runner` means, if given. Refuse a target that can't work."""
    tool = runtime.tool
    if not (target.runner or _needs_runner(target)):
        return None
    if tool is None:
        raise LayerscopeError(
            f"{runtime.name} has no runner. On a device it needs Python: use --device ssh:HOST."
        )
    if not target.runner:
        if runtime.has_own_runner:
            return None
        raise LayerscopeError(
            f"{runtime.name} needs its benchmark program on a phone. "
            f"Give --runner PATH/{tool.name}; docs/android.md says how to get it."
        )
    path = Path(target.runner).expanduser().absolute()
    if path.is_dir():
        ours = path / runner_build.NAME
        path = ours if runtime.has_own_runner and ours.exists() else path / tool.name
    return path


def _needs_runner(target: Target) -> bool:
    return target.device.startswith("adb") and not target.python


def _choose_session(
    job: Job, timeout: float, workspace: Workspace, runner: Path | None
) -> Session | Program:
    runtime, target = job.runtime, job.target
    if runner is None and not _needs_runner(target):
        python = board_python.probe(workspace.device, target.python, [runtime])
        may_use_runner = runtime.has_own_runner and not (target.python or job.generation)
        if may_use_runner and not python.can_run(runtime):
            runner = runner_build.find_build(workspace.device, workspace.identity.abis)
        if runner is None:
            return board_python.BoardPythonSession(job, timeout, workspace, python)
    runner = runner or runner_build.find_build(workspace.device, workspace.identity.abis)
    if runner is None:
        raise LayerscopeError(
            f"No runner has been built for {workspace.device.name} "
            f"({', '.join(workspace.identity.abis)}). Run layerscope build-runner or give --runner."
        )
    is_ours = runtime.has_own_runner and runner_build.is_ours(runner)
    return (OrtRunnerSession if is_ours else VendorProgram)(job, timeout, workspace, runner)

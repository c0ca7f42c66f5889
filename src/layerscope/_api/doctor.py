"""What can be used here, and how to get the rest. It imports no framework."""

import importlib.metadata
import importlib.util
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from layerscope import _devices
from layerscope._analysis.prediction.catalog import list_boards
from layerscope._analysis.prediction.profile import Profile
from layerscope._base.errors import RunError, install_command
from layerscope._devices import adb, facts, ssh
from layerscope._devices.device import SHORT_TIMEOUT_S, run_client
from layerscope._request import Target
from layerscope._runtimes import RUNTIMES
from layerscope._sessions import board_python, runner_build
from layerscope._sessions.job import Runtime
from layerscope._worker import host


class Item(NamedTuple):
    name: str
    usable: bool
    detail: str | None = None
    remedy: str | None = None


def doctor(devices: Sequence[str] = ()) -> dict[str, list[Item]]:
    """List the runtimes, devices, runners and profiles. Only the named `devices` are contacted."""
    targets = [Target("", name) for name in devices]
    asked = [_examine_device(target.device) for target in targets if target.is_remote]
    known = [Item("cpu", True, host.processor()), *_gpus(), *_phones(), _ssh()]
    return {
        "runtimes": list(map(_examine_runtime, RUNTIMES.values())),
        "devices": list({item.name: item for item in known + asked}.values()),
        "runners": list(_runners()),
        "profiles": list(map(_describe_profile, list_boards())),
    }


def _examine_runtime(runtime: Runtime) -> Item:
    install = runtime.install_hint or install_command(runtime.extra)
    if not importlib.util.find_spec(runtime.package or runtime.name):
        return Item(runtime.name, False, remedy=install)
    versions = []
    for name in runtime.distributions:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    can_convert = not runtime.converter or importlib.util.find_spec(runtime.converter)
    remedy = None if can_convert else f"To convert models: {install}"
    return Item(runtime.name, True, next(iter(versions), None), remedy)


def _describe_profile(profile: Profile) -> Item:
    error = f"median error {profile.errors.median:.0%}"
    return Item(profile.name, True, f"{profile.describe_runtime()}, {error}")


def _gpus() -> list[Item]:
    names: list[str] = []
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        with suppress(RunError):
            reply, _ = run_client(query, SHORT_TIMEOUT_S)
            names = [] if reply.status else reply.text.splitlines()
    remedy = "It takes an NVIDIA driver, and a CUDA build of torch or onnxruntime-gpu."
    found = [Item(f"cuda:{place}", True, name) for place, name in enumerate(names)]
    return found or [Item("cuda", False, remedy=remedy)]


def _phones() -> list[Item]:
    try:
        states = adb.attached()
    except RunError as error:
        return [Item("adb", False, remedy=str(error))]
    troubles = {serial: adb.trouble(serial, state) for serial, state in states.items()}
    found = [Item(f"adb:{serial}", not said, remedy=said) for serial, said in troubles.items()]
    return found or [Item("adb", False, remedy=adb.NO_PHONE)]


def _ssh() -> Item:
    if not shutil.which("ssh"):
        return Item("ssh", False, remedy=ssh.NO_SSH)
    return Item("ssh", True, "layerscope doctor --device ssh:HOST examines a board")


def _examine_device(name: str) -> Item:
    try:
        device = _devices.connect(name)
        identity, interpreter = (
            facts.identify(device),
            board_python.probe(device, None, RUNTIMES.values()),
        )
        runner = runner_build.find_build(device, identity.abis)
    except RunError as error:
        return Item(name, False, remedy=str(error))
    in_python = [runtime.name for runtime in RUNTIMES.values() if interpreter.can_run(runtime)]
    ready = dict.fromkeys(in_python * name.startswith("ssh") + ["onnxruntime"] * bool(runner))
    detail = ", ".join(identity.environment().values())
    if ready:
        return Item(device.name, True, f"{detail}; runs {', '.join(ready)}")
    remedy = "Run layerscope build-runner, or give a vendor's program as --runner."
    if name.startswith("ssh"):
        command = interpreter.install_command(["numpy", "onnxruntime"])
        remedy = interpreter.error or f"Run there: {command}"
    return Item(device.name, True, detail, remedy)


def _runners() -> Iterator[Item]:
    runners = runner_build.list_builds()
    yield from (Item(runner.parent.name, True, str(runner)) for runner in runners)
    if not runners:
        remedy = "For phones, and boards without Python: layerscope build-runner --help"
        yield Item(runner_build.NAME, False, remedy=remedy)

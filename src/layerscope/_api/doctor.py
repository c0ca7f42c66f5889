"""What can be used here, and how to get the rest. It imports no framework."""

import importlib.metadata
import importlib.util
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from layerscope import _devices
from layerscope._base.errors import RunError, install_command
from layerscope._devices import adb, facts, ssh
from layerscope._devices.device import SHORT_TIMEOUT_S, run_client
from layerscope._request import Target
from layerscope._runtimes import RUNTIMES
from layerscope._sessions import board_python, runner_build
from layerscope._worker import host

_DISTRIBUTIONS = {
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
    "paddle": ("paddlepaddle", "paddlepaddle-gpu"),
}
_CONVERTERS = {"ncnn": ("pnnx", install_command("ncnn"))}
_RKNN = "Install Rockchip's rknn-toolkit2 in an environment of its own, and give its --python."


class Item(NamedTuple):
    name: str
    usable: bool
    detail: str | None = None
    remedy: str | None = None


def doctor(devices: Sequence[str] = ()) -> dict[str, list[Item]]:
    """Only the `devices` that are named get contacted."""
    targets = [Target("", name) for name in devices]
    asked = [_examined(target.device) for target in targets if target.is_remote]
    known = [Item("cpu", True, host.processor()), *_gpus(), *_phones(), _ssh()]
    return {
        "runtimes": [_runtime(name) for name in RUNTIMES],
        "devices": list({item.name: item for item in known + asked}.values()),
        "runners": list(_runners()),
    }


def _runtime(name: str) -> Item:
    package, extra = RUNTIMES[name].package or name, RUNTIMES[name].extra
    if not importlib.util.find_spec(package):
        return Item(name, False, remedy=_RKNN if name == "rknn" else install_command(extra))
    converter, command = _CONVERTERS.get(name, (package, ""))
    lacking = None if importlib.util.find_spec(converter) else f"To convert models: {command}"
    return Item(name, True, _version(package), lacking)


def _version(package: str) -> str | None:
    for name in _DISTRIBUTIONS.get(package, (package,)):
        with suppress(importlib.metadata.PackageNotFoundError):
            return f"{name} {importlib.metadata.version(name)}"
    return None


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


def _examined(name: str) -> Item:
    try:
        device = _devices.connect(name)
        identity, interpreter = facts.identify(device), board_python.probe(device, None)
        runner = runner_build.built_for(device, identity.abis)
    except RunError as error:
        return Item(name, False, remedy=str(error))
    in_python = [one for one in RUNTIMES if board_python.can_run(interpreter, Target(one))]
    ready = dict.fromkeys(in_python * name.startswith("ssh") + ["onnxruntime"] * bool(runner))
    detail = ", ".join(identity.environment().values())
    if ready:
        return Item(device.name, True, f"{detail}; runs {', '.join(ready)}")
    remedy = "Run layerscope build-runner, or give a vendor's program as --runner."
    if name.startswith("ssh"):
        command = board_python.install_command(interpreter, ["numpy", "onnxruntime"])
        remedy = interpreter.trouble or f"Run there: {command}"
    return Item(device.name, True, detail, remedy)


def _runners() -> Iterator[Item]:
    runners = runner_build.built()
    yield from (Item(runner.parent.name, True, str(runner)) for runner in runners)
    if not runners:
        remedy = "For phones, and boards without Python: layerscope build-runner --help"
        yield Item(runner_build.NAME, False, remedy=remedy)

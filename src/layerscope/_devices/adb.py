"""An Android device, through the system's adb."""

import os
import shutil
from pathlib import Path

from layerscope._base.errors import RunError
from layerscope._devices.device import (
    SHORT_TIMEOUT_S,
    Device,
    quote_output,
    run_client,
    transfer_seconds,
)

NO_ADB = "adb is not on PATH. Install Android's platform-tools (on Debian: apt install adb)."
NO_PHONE = (
    "adb sees no device. Plug one in with USB debugging on, or run adb connect HOST:PORT; "
    "adb devices should list it."
)
_REMEDIES = {
    "unauthorized": "Unlock it and accept the prompt to allow USB debugging.",
    "offline": "Plug it in again, or run adb reconnect offline.",
    "no permissions": "Add a udev rule for it, and join the group plugdev.",
}


def attached() -> dict[str, str]:
    """Return the state of each serial that adb knows. The state "device" means ready."""
    if not shutil.which("adb"):
        raise RunError(NO_ADB)
    reply, stderr = run_client(["adb", "devices"], SHORT_TIMEOUT_S)
    if reply.status:
        raise RunError(
            f"adb devices failed{quote_output(stderr)}. Run adb kill-server and try again."
        )
    rows = (line.partition("\t") for line in reply.text.splitlines())
    return {serial: state.partition(" (")[0].strip() for serial, _, state in rows if state}


def trouble(serial: str, state: str) -> str | None:
    if state == "device":
        return None
    remedy = next((text for key, text in _REMEDIES.items() if state.startswith(key)), None)
    return f"adb lists {serial} as {state}. {remedy or 'Wait until Android has started.'}"


def _choose_serial(serial: str | None) -> str:
    states = attached()
    if not states:
        raise RunError(NO_PHONE)
    if serial is None and len(states) > 1:
        raise RunError(
            f"adb sees more than one device: {', '.join(states)}. "
            "Choose one with --device adb:SERIAL."
        )
    serial = serial or next(iter(states))
    if serial not in states and f"{serial}:5555" in states:  # adb's default port
        serial += ":5555"
    if serial not in states:
        raise RunError(f"adb sees no device {serial}. Use one of: {', '.join(states)}.")
    if message := trouble(serial, states[serial]):
        raise RunError(message)
    return serial


class Phone(Device):
    home = "/data/local/tmp/layerscope"
    remedy = "Check the cable or the network, and that adb devices lists it."

    def __init__(self, serial: str | None) -> None:
        serial = _choose_serial(serial or os.environ.get("ANDROID_SERIAL") or None)
        self.name = f"adb:{serial}"
        self._adb = ["adb", "-s", serial]
        self.client = [*self._adb, "shell"]

    def push(self, file: Path, path: str) -> None:
        seconds = transfer_seconds(file.stat().st_size)
        self._copy(["push", str(file.resolve()), path], f"upload {file.name}", seconds)

    def pull(self, path: str, file: Path) -> None:
        self._copy(["pull", path, str(file.resolve())], f"read {path}", transfer_seconds(2**25))

    def _copy(self, arguments: list[str], action: str, seconds: float) -> None:
        reply, stderr = run_client([*self._adb, *arguments], seconds)
        if reply.status:
            output = f"{reply.text} {stderr}"
            raise self.failed(action, output) if "remote" in output else self.lost(output)

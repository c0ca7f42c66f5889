"""Pushes files to a device, runs commands there and pulls files. Nothing here knows a runtime.

Scripts are one line of POSIX shell, and use only what both toybox and busybox have.
"""

from layerscope._devices.adb import Phone
from layerscope._devices.device import Device
from layerscope._devices.local import Local
from layerscope._devices.ssh import Board


def connect(name: str) -> Device:
    """Return the device that a valid `--device` names."""
    kind, _, address = name.partition(":")
    if kind == "adb":
        return Phone(address or None)
    return Board(address) if kind == "ssh" else Local()

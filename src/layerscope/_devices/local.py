"""This machine, for a runner with --device cpu."""

import shutil
import tempfile
from shlex import quote

from layerscope._base.errors import RunError
from layerscope._devices.device import Device


class Local(Device):
    name = "this machine"
    client = ("sh", "-c")
    remedy = "Something ended its shell; try again."
    is_remote = False

    def __init__(self) -> None:
        if not shutil.which("sh"):
            raise RunError(
                "A runner on this machine needs the shell sh, which is not on PATH. Leave --runner "
                "out, or add --device adb or --device ssh:HOST. On Windows, WSL has such a shell."
            )
        self.home = quote(tempfile.gettempdir())

"""A board, through the system's ssh and the user's own configuration."""

import shutil

from layerscope._base.errors import RunError
from layerscope._devices.device import Device

NO_SSH = "ssh is not on PATH. Install OpenSSH's client (on Debian: apt install openssh-client)."

# A run makes many connections, so it can't prompt; and a silent link must come to an end.
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=10")


class Board(Device):
    home = '"$HOME"/.cache/layerscope/device'

    def __init__(self, host: str) -> None:
        if not shutil.which("ssh"):
            raise RunError(NO_SSH)
        self.name = f"ssh:{host}"
        options = (word for option in _OPTIONS for word in ("-o", option))
        self.client = ["ssh", "-T", *options, "--", host]
        self.remedy = (
            f"Check that ssh {host} logs in with no question asked: connect once to check its "
            "host key, and use ssh-copy-id in place of a password."
        )

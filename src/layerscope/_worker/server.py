"""Calls an object's methods on command: one message in, and one marked message out."""

from __future__ import annotations

import os
import queue
import signal
import sys
import threading
from typing import IO, Callable

from .messages import decode, encode

MARK = b"@layerscope "  # a login banner may share the channel


def serve(create: Callable[[], object]) -> None:
    """Answer commands until the input closes.

    `create` makes the object on the first command, so that its failure gets an answer too.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent ends this process
    answers = os.fdopen(os.dup(1), "wb")
    commands = os.fdopen(os.dup(0), "rb", 2**16)
    os.dup2(2, 1)  # whatever a runtime prints stays out of the answers
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    pending: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(commands, pending), daemon=True).start()
    target = None
    while True:
        try:
            command, arguments = decode(pending.get())
            target = target or create()
            answer = encode({"result": getattr(target, command)(*arguments)})
        except (Exception, SystemExit) as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            answer = encode({"error": str(error), "type": type(error).__name__, "missing": missing})
        sys.stdout.flush()
        answers.write(b"\n" + MARK + answer)
        answers.flush()


def _listen(commands: IO[bytes], pending: queue.SimpleQueue[bytes]) -> None:
    """Queue the commands. A closed input means that the parent is gone, so the process ends."""
    for line in commands:
        pending.put(line)
    os._exit(0)

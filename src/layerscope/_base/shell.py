"""Splits and writes command lines in the way of the user's own system."""

import os
import shlex
import sys
from collections.abc import Iterable


def split_command(text: str) -> list[str]:
    """Split a command such as CC into words. A path to a file is one word, even with spaces."""
    if os.path.isfile(text):
        return [text]
    if sys.platform == "win32":  # where a backslash is part of a path
        return [word.strip('"') for word in shlex.split(text, posix=False)]
    return shlex.split(text)


def join_command(words: Iterable[str]) -> str:
    """Write words as a command that the user can paste. Windows has only double quotes."""
    if sys.platform != "win32":
        return shlex.join(words)
    plain = ((word, word.replace("\\", "/")) for word in words)
    return " ".join(word if shlex.quote(bare) == bare else f'"{word}"' for word, bare in plain)

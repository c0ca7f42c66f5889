"""Makes the terminal and the arguments behave on Windows as they do elsewhere."""

import codecs
import glob
import io
import os
import re
import sys
from collections.abc import Iterable

_PLAIN = {"µ": "u", "μ": "u", "…": "~", "→": ">", "≥": ">=", "─": "-", "×": "x", "°": "", "±": "+-"}
_STANDARD_OUTPUT, _ESCAPE_CODES = -11, 4  # Windows' numbers for the handle and for the mode


def prepare_streams() -> None:
    """Write UTF-8 on Windows. Where an encoding lacks a sign, write a plain one in its place."""
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115  (it is None when closed)
    codecs.register_error("plain", _replace_with_plain)
    is_ansi = sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if is_ansi else None, errors="plain")


def _replace_with_plain(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return _PLAIN.get(error.object[error.start], "?"), error.start + 1


def enable_color() -> bool:
    """Tell whether standard output shows colours. The classic Windows console must be asked to."""
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    if sys.platform == "win32":
        from ctypes import byref, windll, wintypes

        kernel, mode = windll.kernel32, wintypes.DWORD()
        handle = wintypes.HANDLE(kernel.GetStdHandle(_STANDARD_OUTPUT))
        is_console = kernel.GetConsoleMode(handle, byref(mode))
        return bool(is_console and kernel.SetConsoleMode(handle, mode.value | _ESCAPE_CODES))
    return True


def is_one_screen() -> bool:
    """Tell whether standard output and standard error go to the same place."""
    if sys.platform == "win32":  # where any two pipes count as the same file
        return os.isatty(1) and os.isatty(2)
    return os.path.sameopenfile(1, 2)


def expand_patterns(arguments: Iterable[str]) -> list[str]:
    """Expand patterns such as *.onnx, which a Windows shell leaves to the program.

    The flags that take a pattern of their own keep it.
    """
    expanded: list[str] = []
    for argument in arguments:
        names_files = re.search(r"[*?].*\.\w+$", argument) and not argument.startswith("-")
        takes_patterns = expanded[-1:] in (["--data"], ["--calibration"], ["--keep-float"])
        matches = sorted(glob.glob(argument)) if names_files and not takes_patterns else []
        expanded += matches or [argument]
    return expanded

"""Reads from a program's file what it needs on a device."""

import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from layerscope._devices.device import Device

_MACHINES = {3: "x86", 8: "mips", 40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv"}
_FOREIGN = {b"MZ": "Windows", b"\xcf\xfa\xed\xfe": "macOS", b"\xca\xfe\xba\xbe": "macOS"}
_PROGRAM_MARKS = (b"\x7fELF", b"#!", b"\xef\xbb\xbf#!")
_LOADER = re.compile(rb"\0(/system/bin/linker(?:64)?|/[\w/.-]*/ld[\w.-]*\.so[.\d]*)\0")

# What each of Android's ABIs, or each answer of `uname -m`, may run.
_RUNS = {
    "arm64-v8a": ("aarch64",),
    "aarch64|arm64|armv8l": ("aarch64", "arm"),
    "armeabi.*|armv[5-7].*": ("arm",),
    "x86_64|amd64": ("x86_64", "x86"),
    "x86|i[3-6]86": ("x86",),
    "riscv64": ("riscv",),
}


class Elf(NamedTuple):
    machine: str
    loader: str | None  # None for a static program or a library

    @property
    def platform(self) -> str:
        android = self.loader and self.loader.startswith("/system/")
        return f"{'android' if android else 'linux'}-{self.machine}"


def parse_elf(head: bytes) -> Elf | None:
    """Parse the start of a file, or return None if it is not an ELF binary."""
    if not head.startswith(b"\x7fELF"):
        return None
    code = int.from_bytes(head[18:20], "big" if head[5:6] == b"\2" else "little")
    loader = _LOADER.search(head)
    return Elf(_MACHINES.get(code, f"ELF machine {code}"), loader[1].decode() if loader else None)


def read_head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(4096)


def find_incompatibility(program: Path, device: Device, abis: Iterable[str]) -> str | None:
    """Return the reason why the program can't run on a device with these ABIs, if any."""
    head, abis = read_head(program), list(abis)
    if (elf := parse_elf(head)) is None:
        system = next((name for magic, name in _FOREIGN.items() if head.startswith(magic)), None)
        return f"it is built for {system}" if system and device.is_remote else None
    runs = [m for abi in abis for key in _RUNS if re.fullmatch(key, abi) for m in _RUNS[key]]
    if runs and elf.machine not in runs:
        return f"it is built for {elf.machine}, and the device's ABI is {', '.join(abis)}"
    if elf.loader and device.run(f"[ -e {quote(elf.loader)} ]").status:
        return f"it is built for {elf.platform}, and the device has no {elf.loader}"
    return None


def list_program_files(program: Path) -> list[Path]:
    """List the program and the files beside it that it needs, directly or not.

    A binary brings shared libraries. A script also brings programs, such as the one that it wraps.
    """
    beside = [file for file in sorted(program.parent.iterdir()) if file.is_file()]
    files = [program]
    for file in files:
        binary = parse_elf(read_head(file)) is not None
        for other in beside:
            name = re.escape(other.name.encode(errors="surrogateescape"))
            library = bool(re.search(r"\.so(\.\d+)*$", other.name))
            if other in files or not (library or (not binary and _is_program(other))):
                continue
            if file_contains(file, name + b"\0" if binary else rb"(?<![\w.-])%s(?![\w.-])" % name):
                files.append(other)
    return files


def _is_program(file: Path) -> bool:
    """Go by the content too, since Windows and zip archives keep no execute bit."""
    if not os.access(file, os.R_OK):
        return False
    return bool(file.stat().st_mode & 0o111) or read_head(file).startswith(_PROGRAM_MARKS)


def is_windows_script(file: Path) -> bool:
    """Tell whether a file is a script with CRLF line ends, which a device's shell can't run."""
    return bool(re.match(rb"(?:\xef\xbb\xbf)?#![^\n]*\r\n", read_head(file)))


def file_contains(file: Path, pattern: bytes) -> bool:
    if not file.stat().st_size:
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return re.search(pattern, data) is not None

"""Builds ort_runner.c, and finds the builds again."""

import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._base.files import atomic_file, cache_folder, check_input_file
from layerscope._base.shell import split_command
from layerscope._devices.binaries import (
    Elf,
    file_contains,
    find_incompatibility,
    list_program_files,
    parse_elf,
    read_head,
)
from layerscope._devices.device import Device, quote_output, run_client

NAME = "layerscope-ort-runner"
LIBRARY = "libonnxruntime.so"
SOURCE = Path(__file__).with_name("ort_runner.c")

# The NDK's target for each ABI, at Android 7.
ABIS = {
    "arm64-v8a": "aarch64-linux-android24",
    "armeabi-v7a": "armv7a-linux-androideabi24",
    "x86_64": "x86_64-linux-android24",
    "x86": "i686-linux-android24",
}
_NDK_VARIABLES = ("ANDROID_NDK", "ANDROID_NDK_HOME", "ANDROID_NDK_ROOT")
_HEADER = "onnxruntime_c_api.h"
_LIBRARY_NAME = rf"{re.escape(LIBRARY)}(\.\d+)*"
_COMPILING_S = 300


def list_builds() -> list[Path]:
    """Return the runners in the cache, Android's first."""
    return sorted(cache_folder("runners").glob(f"*/{NAME}"))


def find_build(device: Device, abis: Sequence[str]) -> Path | None:
    """Return a build that suits the device, preferring one for 64 bits."""
    ranked = sorted(list_builds(), key=lambda runner: "64" not in runner.parent.name)
    return next(
        (runner for runner in ranked if not find_incompatibility(runner, device, abis)), None
    )


def is_ours(runner: Path) -> bool:
    """Look for our runner's name in the program, which may be a script, and beside it."""
    return any(file_contains(file, NAME.encode()) for file in list_program_files(runner))


def build(sources: Sequence[Path], abi: str | None, output: Path | None) -> Path:
    """Compile the runner, and put the library for its processor beside it if `sources` have it."""
    android = abi is not None or any(source.suffix == ".aar" for source in sources)
    compiler = _find_compiler(abi or "arm64-v8a", android)
    with tempfile.TemporaryDirectory(prefix="layerscope-") as scratch:
        folders = [_unpack(source, Path(scratch, str(at))) for at, source in enumerate(sources)]
        program = Path(scratch, NAME)
        elf = _compile(compiler, _find_header(folders, sources).parent, program)
        folder = output or cache_folder("runners") / elf.platform
        _install(program, _find_library(folders, elf), folder)
    return folder / NAME


def _find_compiler(abi: str, android: bool) -> list[str]:
    """Return the NDK's compiler for Android, or else the one that CC names."""
    if abi not in ABIS:
        raise LayerscopeError(f"'{abi}' is not an Android ABI. Use one of: {', '.join(ABIS)}.")
    ndk = next(filter(None, map(os.environ.get, _NDK_VARIABLES)), None)
    named = split_command(os.environ.get("CC", ""))
    if ndk and (android or not named):
        clangs = Path(ndk).expanduser().glob("toolchains/llvm/prebuilt/*/bin/clang*")
        if clang := next((file for file in clangs if file.name in ("clang", "clang.exe")), None):
            return [str(clang), f"--target={ABIS[abi]}"]
        raise LayerscopeError(
            f"{ndk} is not an Android NDK: it has no toolchains/llvm. Set ANDROID_NDK to the "
            "folder of NDK r19 or later."
        )
    if android and not named:
        raise LayerscopeError(
            "A runner for Android needs the NDK. Set ANDROID_NDK to its folder, or CC to its clang."
        )
    compiler = named or ["cc"]
    if not (path := shutil.which(compiler[0])):
        raise LayerscopeError(
            f"The compiler {compiler[0]} is not on PATH. Install it, or name another with CC."
        )
    return [path, *compiler[1:]]  # Windows finds a .cmd wrapper only by its full name


def _unpack(source: Path, folder: Path) -> Path:
    if source.is_dir():
        return source
    try:
        with zipfile.ZipFile(check_input_file(source, "ONNX Runtime package")) as archive:
            wanted = rf"\.(h|inc)$|(^|/){_LIBRARY_NAME}$"
            archive.extractall(folder, [n for n in archive.namelist() if re.search(wanted, n)])
    except zipfile.BadZipFile:
        raise LayerscopeError(
            f"{source} is neither an AAR nor a wheel. Unpack it and give the folder."
        ) from None
    return folder


def _find_header(folders: Iterable[Path], sources: Sequence[Path]) -> Path:
    for folder in folders:
        if header := min(folder.rglob(_HEADER), default=None):
            return header
    raise LayerscopeError(
        f"There is no {_HEADER} in {', '.join(map(str, sources))}. Give the onnxruntime-android "
        "AAR, or the folder of a release of ONNX Runtime; a wheel has only the library."
    )


def _find_library(folders: Sequence[Path], program: Elf) -> Path | None:
    """Find the library in the last source that has one for the program's processor."""
    for folder in reversed(folders):
        for file in sorted(folder.rglob(f"{LIBRARY}*")):
            named = re.fullmatch(_LIBRARY_NAME, file.name) and file.is_file()
            if named and (elf := parse_elf(read_head(file))) and elf.machine == program.machine:
                return file
    return None


def _compile(compiler: Sequence[str], headers: Path, program: Path) -> Elf:
    progress.step(f"Compiling {NAME}")
    flags = ["-std=c11", "-O2", "-fPIE", "-pie", f"-I{headers}", "-o", str(program)]
    flags.append("-Wl,-z,max-page-size=16384")  # newer phones have 16 kB pages; NDK r27 assumes 4
    reply, stderr = run_client([*compiler, *flags, str(SOURCE), "-ldl"], _COMPILING_S)
    if reply.status or not program.exists():
        raise RunError(
            f"{compiler[0]} could not build the runner{quote_output(stderr)}. "
            "Check that the compiler has its C library, and that the headers are complete."
        )
    if (elf := parse_elf(read_head(program))) is None:
        raise LayerscopeError(
            f"{compiler[0]} builds for neither Linux nor Android. Set ANDROID_NDK, or set CC to a "
            "cross-compiler such as aarch64-linux-gnu-gcc."
        )
    return elf


def _install(program: Path, library: Path | None, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LayerscopeError(
            f"Can't create the folder {folder}: {error.strerror}. Choose another."
        ) from error
    for file, name in ((library, LIBRARY), (program, NAME)):
        if file:
            with atomic_file(folder / name) as partial:
                shutil.copy(file, partial)

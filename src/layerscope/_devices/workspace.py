"""One run's folder on a device. No file or process of the run is left when it ends.

A guard on the device reads heartbeats from us. When its input ends or falls silent, it kills the
run's processes and removes the folder. So the device cleans up after itself, whether we finish,
time out, are killed or lose the link. The run's processes are those that hold the folder open
as descriptor 9, and their process groups.
"""

import codecs
import os
import posixpath
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from shlex import join, quote
from typing import Any, Unpack

from layerscope._base.errors import LayerscopeError, RunError
from layerscope._devices import facts
from layerscope._devices.binaries import find_incompatibility, is_windows_script, list_program_files
from layerscope._devices.device import Device, Reply, Streams, kill_client, quote_output
from layerscope._devices.uploads import name_uploads, upload

SILENCE_S = 30  # the guard acts after one to two such spans with no heartbeat
_CLEANING_S = 10

_GUARD = (
    "trap '' HUP PIPE; d={folder}; exec 8<&0; "
    '(while read -r line; do true >"$d/beat"; done) <&8 9<"$d" & reader=$!; '
    '(while sleep {silence} && rm "$d/beat"; do :; done; kill -9 $reader) 9<"$d" & '
    "wait $reader; "
    "for pass in 1 2; do for p in /proc/[0-9]*; do "
    '[ $p/fd/9 -ef "$d" ] && kill -9 -${{p#/proc/}} ${{p#/proc/}}; done; done; '
    'kill -9 $!; rm -rf "$d"'
)

# Linux's numbers, which are not every host's.
_SIGNALS = {
    4: "SIGILL: it may be built for a newer processor",
    6: "SIGABRT",
    7: "SIGBUS",
    8: "SIGFPE",
    9: "SIGKILL, perhaps because memory ran out",
    11: "SIGSEGV",
}


class Workspace:
    """Call `close` when done. Commands run in `folder`, on `cores` if any are given."""

    def __init__(self, device: Device, cores: Sequence[int] = ()) -> None:
        self.device, self.cores = device, cores
        self.identity = facts.identify(device)
        self._check_cores()
        self.folder = self._make_folder()
        self._heat: facts.Heat | None = None
        self._closing = threading.Event()
        self._guard = device.start(
            _GUARD.format(folder=quote(self.folder), silence=SILENCE_S),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
        threading.Thread(target=self._beat, daemon=True).start()

    def _check_cores(self) -> None:
        online = self.identity.cores
        if online and (absent := set(self.cores) - online):
            raise LayerscopeError(
                f"{self.device.name} has no core {min(absent)} online. "
                f"Give --cores from {', '.join(map(str, sorted(online)))}."
            )

    def _make_folder(self) -> str:
        chosen = os.environ.get("LAYERSCOPE_DEVICE_FOLDER")
        home = self.device.home
        if chosen and self.device.is_remote:
            home = quote(f"{chosen}/layerscope")
        name = f"layerscope-run-{os.urandom(6).hex()}"
        # A device that lost its power had no chance to remove its folders.
        stale = "find . -maxdepth 1 -name 'layerscope-run-*' -mtime +1 -exec rm -rf {} ';'"
        script = f"mkdir -p {home} && cd {home} && mkdir {name} && {{ {stale}; pwd; }}"
        home = self.device.check(script, "make a folder").text.splitlines()[-1]
        return f"{home}/{name}"

    def _beat(self) -> None:
        assert self._guard.stdin
        with suppress(OSError, ValueError):
            while self._guard.stdin.write(b"\n") and not self._closing.wait(SILENCE_S / 6):
                pass

    @property
    def usable_cores(self) -> int:
        return len(self.cores) or self.identity.usable_cores

    @property
    def fast_cores(self) -> int:
        """Count the pinned cores, or else the physical cores outside the slow cluster."""
        return len(self.cores) or self.identity.fast_cores

    def send(self, named: Mapping[str, Path]) -> list[str]:
        """Upload the files unless they are there already, and return their paths on the device."""
        if self.device.is_remote:
            return upload(self.device, self.folder, named)
        paths = [Path(self.folder, "files", name) for name in named]
        for path, file in zip(paths, named.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            self.device.push(file, str(path))
        return list(map(str, paths))

    def install(self, program: Path) -> str:
        """Upload a program with the files that it needs, and return its path there."""
        if cause := find_incompatibility(program, self.device, self.identity.abis):
            raise RunError(
                f"{program.name} can't run on {self.device.name}: {cause}. "
                "Use a build for the device's ABI."
            )
        if not (self.device.is_remote or is_windows_script(program)) and os.access(
            program, os.X_OK
        ):
            return str(program)
        named = name_uploads(list_program_files(program))
        with tempfile.TemporaryDirectory(prefix="layerscope-") as scratch:
            for name in [name for name, file in named.items() if is_windows_script(file)]:
                script = named[name].read_bytes().removeprefix(codecs.BOM_UTF8)
                named[name] = Path(scratch, name)
                named[name].write_bytes(script.replace(b"\r\n", b"\n"))
            paths = self.send(named)
        for path in () if self.device.is_remote else paths:
            os.chmod(path, 0o755)
        return paths[0]

    def put(self, file: Path) -> str:
        """Copy a file into the run's folder, and return its path there."""
        path = f"{self.folder}/{file.name}"
        self.device.push(file, path)
        return path

    def start(self, words: Sequence[str], **streams: Unpack[Streams]) -> "subprocess.Popen[bytes]":
        """Start a program. The shell stays as its parent, to turn a crash into an exit status."""
        return self.device.start(f"{self._script(words)}; exit $?", held=self.folder, **streams)

    def run(self, words: Sequence[str], timeout: float, threads: int | None = None) -> Reply:
        """Run a program to its end. `threads` limits OpenMP, which has no flag in most programs."""
        limit = f"export OMP_NUM_THREADS={threads}; " if threads else ""
        return self.device.run(f"{limit}{self._script(words)}; exit $?", timeout, held=self.folder)

    def _script(self, words: Sequence[str]) -> str:
        """Build the script that runs a program. Libraries beside the program are found first."""
        if self._heat is None:
            self._heat = facts.read_heat(self.device)
        folder = posixpath.dirname(words[0])
        if not {":", ";", "$"}.isdisjoint(folder):  # the loader has no way to quote these
            folder = posixpath.relpath(folder, self.folder)
        pin = ["taskset", f"{sum(1 << core for core in self.cores):x}"] if self.cores else []
        return (
            f"cd {quote(self.folder)} && ORT_DISABLE_TELEMETRY=1 TMPDIR={quote(self.folder)} "
            f'LD_LIBRARY_PATH={quote(folder)}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}" '
            f"{join([*pin, *words])}"
        )

    def failure(self, program: str, status: int, output: str) -> RunError:
        """Return the error for a program that printed `output` and ended with `status`."""
        with suppress(subprocess.TimeoutExpired):
            self._guard.wait(0.2)
            return self.device.lost()
        if "No space left" in output:
            return self.device.failed(f"run {program}", output)
        how, remedy = f"failed with exit status {status}", "Check that it can run this model"
        if 128 < status < 160:
            how = f"crashed with {_SIGNALS.get(status - 128, f'signal {status - 128}')}"
        if status in (126, 127) or "CANNOT LINK" in output:
            how = "can't be started"
            remedy = "Check that it is built for the device's ABI, with its libraries beside it"
            if "taskset" in output and "not found" in output:
                remedy = "Install taskset on the device, or leave --cores out"
        return RunError(f"{program} on {self.device.name} {how}{quote_output(output)}. {remedy}.")

    def with_conditions(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Add the device's identity, and its temperature before and after, to a Run's fields."""
        environment, warnings = self.identity.environment(), []
        if self.cores:
            environment["cores"] = ",".join(map(str, self.cores))
        with suppress(RunError):  # a measurement that is complete stands without this
            now = facts.read_heat(self.device)
            environment |= facts.format_temperatures(self._heat or now, now)
            warnings = facts.warn_of_throttling(self._heat or now, now)
        environment |= fields.get("environment", {})
        warnings += fields.get("warnings", ())
        return {**fields, "environment": environment, "warnings": warnings}

    def close(self) -> None:
        assert self._guard.stdin
        self._closing.set()
        self._guard.stdin.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._guard.wait(_CLEANING_S)
        finally:
            kill_client(self._guard)

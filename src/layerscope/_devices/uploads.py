"""Keeps files on a device between runs, in folders named after their content."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from shlex import join, quote

from layerscope._base import progress
from layerscope._base.errors import LayerscopeError
from layerscope._devices.device import Device, DeviceFullError

KEPT = 8  # uploads that stay on a device, beside those in use


def upload(device: Device, run_folder: str, named: Mapping[str, Path]) -> list[str]:
    """Upload files into one folder, unless they are there already, and return their paths."""
    root, digest = PurePosixPath(run_folder).parent, _digest(named)
    kept = f"{root}/uploads/{digest}"
    paths = [f"{kept}/{name}" for name in named]
    whole = (
        f"[ $(wc -c <{quote(path)}) -eq {file.stat().st_size} ]"
        for path, file in zip(paths, named.values(), strict=True)
    )
    claim = f"touch {quote(f'{run_folder}/uses-{digest}')} && touch -c {quote(kept)}"
    if device.run(" && ".join((claim, *whole))).status:
        try:
            _push(device, run_folder, named, kept, KEPT - 1)
        except DeviceFullError:
            _push(device, run_folder, named, kept, 0)
    return paths


def name_uploads(files: Sequence[Path]) -> dict[str, Path]:
    """Name each file by its path from the first file's folder."""
    return {_name(file, files[0].parent): file for file in files}


def _name(file: Path, folder: Path) -> str:
    inside = file.is_relative_to(folder)
    name = file.relative_to(folder) if inside else Path(file.name)
    if ".." in name.parts:
        raise LayerscopeError(f"{file} lies outside the model's folder. Save the model again.")
    return name.as_posix()


def _digest(named: Mapping[str, Path]) -> str:
    digest = hashlib.sha256()
    for name, file in named.items():
        with file.open("rb") as data:
            digest.update(os.fsencode(name) + hashlib.file_digest(data, "sha256").digest())
    return digest.hexdigest()[:24]


def _push(device: Device, run_folder: str, named: Mapping[str, Path], kept: str, keep: int) -> None:
    """Push the files to the run's folder and then move them, so no partial upload is kept."""
    partial = f"{run_folder}/partial"
    folders = {str(PurePosixPath(partial, name).parent) for name in named}
    prepare = f"rm -rf {join([partial, kept])}; {_evict(kept, keep)}; mkdir -p {join(folders)}"
    device.check(prepare, "make a folder")
    for name, file in named.items():
        progress.step(f"Uploading {file.name} to {device.name}")
        device.push(file, f"{partial}/{name}")
    finish = f"chmod -R 755 {quote(partial)} && mv {join([partial, kept])}"
    device.check(finish, "keep an upload")


def _evict(kept: str, keep: int) -> str:
    """Return a script that removes all uploads but the `keep` latest and those in use."""
    folder = quote(str(PurePosixPath(kept).parent))
    return (
        f"mkdir -p {folder} && cd {folder} && for old in $(ls -t | tail -n +{keep + 1}); do "
        'ls ../layerscope-run-*/uses-"$old" >/dev/null 2>&1 || rm -rf "./$old"; done'
    )

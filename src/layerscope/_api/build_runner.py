from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from layerscope._base.files import PathLike
from layerscope._devices.binaries import parse_elf, read_head
from layerscope._sessions.runner_build import LIBRARY, build


class Built(NamedTuple):
    """`library` is None where the sources had none for the runner's processor."""

    runner: Path
    platform: str
    library: Path | None


def build_runner(
    sources: Sequence[PathLike], *, abi: str | None = None, output: PathLike | None = None
) -> Built:
    """Compile the runner for ONNX Runtime. Without `output` it goes where `bench` finds it."""
    folder = Path(output).expanduser() if output else None
    runner = build([Path(source).expanduser() for source in sources], abi, folder)
    elf, library = parse_elf(read_head(runner)), runner.with_name(LIBRARY)
    assert elf
    return Built(runner, elf.platform, library if library.exists() else None)

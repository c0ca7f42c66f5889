"""Finds the profile that `--chip` means: a file, or one of the boards that are built in."""

import os
import re
from pathlib import Path

from layerscope._analysis.chips import Chip, chip_key, find_chip, lookup_chip, parse_precision
from layerscope._analysis.prediction.profile import Profile, read_profile
from layerscope._base.files import PathLike

BOARDS = Path(__file__).with_name("boards")


def list_boards() -> list[Profile]:
    return [read_profile(file) for file in sorted(BOARDS.glob("*.json"), key=lambda f: f.stem)]


def parse_chip(chip: PathLike | None, precision: str | None) -> tuple[Chip | None, Profile | None]:
    """Check both flags before any long work. Return the chip's peak rates and its profile."""
    parse_precision(precision)
    if profile := find_profile(chip):
        return lookup_chip(str(chip)) if not _is_profile_file(str(chip)) else None, profile
    return None if chip is None else find_chip(chip), None


def find_profile(chip: PathLike | None) -> Profile | None:
    """Return None for anything else, such as a chip of which only peak rates are known."""
    if chip is None:
        return None
    text = os.fspath(chip)
    if _is_profile_file(text):
        return read_profile(text)
    key = re.sub(r"^r?pi(?=\d|zero)", "raspberrypi", chip_key(text)).replace("rk3588s", "rk3588")
    found = [name for name in os.listdir(BOARDS) if chip_key(name.removesuffix(".json")) == key]
    return read_profile(BOARDS / found[0]) if found else None


def _is_profile_file(text: str) -> bool:
    if text.lower().endswith(".json"):
        return True
    path = os.path.expanduser(text)
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(64).lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"{")

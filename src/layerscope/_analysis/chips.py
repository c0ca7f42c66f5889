"""Chips and their peak rates: the table in chips.toml, and the user's own in the same form."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from layerscope._base.errors import LayerscopeError, describe
from layerscope._base.files import PathLike, check_input_file

USER_TABLE = "LAYERSCOPE_CHIPS"
MAX_TABLE_BYTES = 1_000_000

# fmt: off
_PRECISIONS = {
    "float32": "fp32 f32 float", "float16": "fp16 f16 half", "bfloat16": "bf16", "float8": "fp8",
    "int16": "i16", "int8": "i8 uint8 u8", "int4": "i4 uint4",
}
# fmt: on
_SPELLINGS = {word: name for name, words in _PRECISIONS.items() for word in (name, *words.split())}
_EXAMPLE = 'Write it like:\n[my-chip]\nunit = "NPU"\ntops = { int8 = 4, fp16 = 1 }\ngb_per_s = 12.8'


class Chip(NamedTuple):
    """A chip's peak rates, for all `cores` together. One multiply-accumulate is two operations.

    `align` holds the multiples of input and output channels that a precision computes in.
    `runtime` names the runtime or the vendor's tool that models for the chip are built with.
    `memory_bytes` lists the sizes of memory with which it is sold.
    """

    name: str
    source: str
    unit: str = "NPU"
    flops_per_s: Mapping[str, float] = {}
    bytes_per_s: float | None = None
    align: Mapping[str, tuple[int, int]] = {}
    cores: int = 1
    aliases: tuple[str, ...] = ()
    measured: bool = False
    runtime: str = ""
    memory_bytes: tuple[int, ...] = ()


def as_precision(dtype: str | None) -> str | None:
    """The precision that a dtype computes in: "UINT8" and "i8" are "int8"."""
    return _SPELLINGS.get(str(dtype).strip().lower())


def parse_precision(text: str | None) -> str | None:
    if text is not None and as_precision(text) is None:
        raise LayerscopeError(
            f"'{text}' is not a precision. Use int4, int8, int16, fp8, fp16, bf16 or fp32."
        )
    return as_precision(text)


def lookup_chip(name: str) -> Chip | None:
    """Find a chip in the user's table or ours, ignoring case and punctuation."""
    return next((chip for chip in list_chips() if chip_key(name) in _keys(chip)), None)


def list_chips() -> list[Chip]:
    own = os.environ.get(USER_TABLE)
    return [*(_read_table(own) if own else ()), *_read_table(Path(__file__).with_suffix(".toml"))]


def find_chip(name: PathLike) -> Chip:
    """A listed chip, or the one chip in a file."""
    text = os.fspath(name)
    if chip := lookup_chip(text):
        return chip
    if not (text.endswith(".toml") or os.path.isfile(text)):
        names = ", ".join(dict.fromkeys(chip.name for chip in list_chips()))
        raise LayerscopeError(
            f"No chip is called '{text}'. Use one of {names}; or a profile, of which layerscope "
            "doctor lists those that are built in; or put your chip's rates in a TOML file and "
            f"give its path. {_EXAMPLE}"
        )
    chips = _read_table(text)
    if len(chips) != 1:
        raise LayerscopeError(
            f"{text} holds {len(chips)} chips, and --chip takes a file with one. For a table of "
            f"several, set {USER_TABLE} to its path and give --chip a name."
        )
    return chips[0]


def chip_key(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _keys(chip: Chip) -> set[str]:
    return {chip_key(name) for name in (chip.name, *chip.aliases)}


def _read_table(path: PathLike) -> list[Chip]:
    import tomllib

    file = check_input_file(path, "chip table", max_bytes=MAX_TABLE_BYTES)
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        return [_parse_chip(name, entry, file) for name, entry in table.items()]
    except (ValueError, RecursionError) as error:
        cause = describe(error).partition(": ")[2]
        raise LayerscopeError(f"Can't read the chip table {file}: {cause}. {_EXAMPLE}") from error


def _is_rate(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 1e-9 <= value < 1e9


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value < 10**6


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(map(_is_count, value))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _by_precision(valid: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda table: (
        isinstance(table, dict)
        and all(map(as_precision, table))
        and all(map(valid, table.values()))
    )


_FIELDS: Mapping[str, tuple[Callable[[object], bool], str]] = {
    "unit": (lambda value: value in ("NPU", "GPU", "CPU"), '"NPU", "GPU" or "CPU"'),
    "tops": (_by_precision(_is_rate), "a positive number of TOPS for each precision"),
    "gb_per_s": (_is_rate, "a positive number"),
    "memory_gb": (lambda value: all(map(_is_rate, _as_list(value))), "a number or a list of them"),
    "align": (_by_precision(_is_pair), "two whole numbers for each precision"),
    "cores": (_is_count, "a whole number"),
    "source": (lambda value: isinstance(value, str), "text"),
    "runtime": (lambda value: isinstance(value, str), "text"),
    "aliases": (lambda v: isinstance(v, list) and all(isinstance(a, str) for a in v), "names"),
}


def _parse_chip(name: str, entry: object, file: Path) -> Chip:
    if not isinstance(entry, dict):
        raise ValueError(f"{name} stands outside any [chip]")
    for key, value in entry.items():
        if key not in _FIELDS:
            raise ValueError(f"{name} has the key '{key}', which is none of {', '.join(_FIELDS)}")
        if not _FIELDS[key][0](value):
            raise ValueError(f"{name}.{key} takes {_FIELDS[key][1]}")
    tops, align = entry.get("tops", {}), entry.get("align", {})
    return Chip(
        name,
        entry.get("source", file.name),
        entry.get("unit", "NPU"),
        {_SPELLINGS[key.strip().lower()]: rate * 1e12 for key, rate in tops.items()},
        entry["gb_per_s"] * 1e9 if "gb_per_s" in entry else None,
        {_SPELLINGS[key.strip().lower()]: tuple(pair) for key, pair in align.items()},
        entry.get("cores", 1),
        tuple(entry.get("aliases", ())),
        runtime=entry.get("runtime", ""),
        memory_bytes=tuple(round(size * 2**30) for size in _as_list(entry.get("memory_gb", []))),
    )

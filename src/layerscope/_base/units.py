"""Formats figures as text. Prefixes are decimal throughout (1 MB is 1,000,000 bytes)."""

from collections.abc import Iterable, Sequence

UNKNOWN = "?"


def exact(value: int | None) -> str:
    return UNKNOWN if value is None else f"{value:,}"


def count(value: float | None) -> str:
    """Format 1814073344 as "1.81G"."""
    return _format(value, ("", "K", "M", "G", "T", "P"), gap="")


def size(nbytes: float | None) -> str:
    """Format 3211264 as "3.21 MB"."""
    return _format(nbytes, ("B", "kB", "MB", "GB", "TB", "PB"))


def duration(us: float | None) -> str:
    """Format 1520.0 as "1.52 ms"."""
    return _format(us, ("µs", "ms", "s"))


def rate(value: float | None) -> str:
    """Format a plain figure with three significant digits or more: 0.25, 81.5, 1,520."""
    return _format(value, ("",), gap="")


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def plural(number: int, noun: str) -> str:
    """Format a number and its noun, as in "1 layer" or "1,520 layers"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shape(dims: Sequence[int] | None) -> str:
    if dims is None:
        return UNKNOWN
    return "x".join(map(str, dims)) if dims else "scalar"


def shapes(many: Iterable[Sequence[int] | None], most: int = 2) -> str:
    texts = [shape(dims) for dims in many]
    more = f" +{len(texts) - most}" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def _format(value: float | None, units: Sequence[str], gap: str = " ") -> str:
    """Format three significant digits, in the largest unit that leaves a whole part."""
    if value is None:
        return UNKNOWN
    step = 0
    while abs(value) >= 999.5 and step < len(units) - 1:
        value /= 1000
        step += 1
    whole = abs(value) >= 99.95 or (step == 0 and value == int(value))
    decimals = 0 if whole else 1 if abs(value) >= 9.995 else 2
    return f"{value:,.{decimals}f}{gap}{units[step]}"

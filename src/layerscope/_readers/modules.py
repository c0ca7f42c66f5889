"""Layers for operators that have only a name."""

from collections.abc import Collection, Iterator

from layerscope._records import Module

MAX_LEVELS = 32
"""A name with more slashes than this is left as one row."""


def nested_modules(name: str, known: Collection[str]) -> Iterator[Module]:
    """Make a module for each new level of a name. Slashes separate levels, and dots do not."""
    flat = name.count("/") > MAX_LEVELS
    while name and name not in known:
        parent = "" if flat else name.rpartition("/")[0]
        yield Module(name, "", parent)
        name = parent

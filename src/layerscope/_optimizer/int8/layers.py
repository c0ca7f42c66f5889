"""Gives quantisable layers the names that the user knows, and matches `--keep-float` to them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from layerscope import _readers
from layerscope._base.errors import LayerscopeError
from layerscope._onnx import storage
from layerscope._request import Loaded


def find_paths(loaded: Loaded) -> dict[str, str]:
    """Return the layer path of each node by name. One that can't be read is its own path."""
    assert loaded.path
    nodes = storage.load(loaded.path).graph.all_nodes()
    paths = {node.name: node.name for node in nodes if node.name}
    with suppress(LayerscopeError):
        paths |= {op.name: op.path or op.name for op in _readers.read(loaded).ops}
    return paths


def match_layers(patterns: Sequence[str], paths: Mapping[str, str]) -> set[str]:
    """Return the nodes that a pattern names: by node name, by path, or by a parent's path."""
    return {
        name
        for name, path in paths.items()
        for pattern in patterns
        for text in (name, path)
        if text == pattern or fnmatchcase(text, pattern) or fnmatchcase(text, f"{pattern}[./]*")
    }


def check_patterns(patterns: Sequence[str], loaded: Loaded) -> None:
    """Refuse a pattern that names nothing, because it is probably mistyped."""
    paths = find_paths(loaded) if patterns else {}
    for pattern in patterns:
        if not match_layers([pattern], paths):
            raise LayerscopeError(
                f"--keep-float {pattern} matches no layer of {loaded.name}. Use the names that "
                "`layerscope summary` shows, with * for any text."
            )

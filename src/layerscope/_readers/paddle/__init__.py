"""Paddle layers and saved inference models.

Both become `nodes.Node`s, which `kinds` and `graph` turn into a Graph. A layer's come from one
real run (`layers`); a file's from following its program with shapes alone (`saved`), which
needs no Paddle.
"""

import importlib
from types import ModuleType

from layerscope._records import Graph
from layerscope._request import Array, Loaded, Port, Source


def load(source: Source, format: str, *, run: bool) -> Loaded:
    loaded: Loaded = _reader(format).load(source, run=run)
    return loaded


def read(loaded: Loaded, *, train: bool, values: bool) -> Graph:
    graph: Graph = _reader(loaded.format).read(loaded, train=train, values=values)
    return graph


def feeds(loaded: Loaded) -> dict[str, Array]:
    arrays: dict[str, Array] = _reader(loaded.format).feeds(loaded)
    return arrays


def input_ports(loaded: Loaded) -> list[Port]:
    ports: list[Port] = _reader(loaded.format).input_ports(loaded)
    return ports


def _reader(format: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{'layers' if format == 'paddle' else 'saved'}")

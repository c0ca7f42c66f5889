"""Model to Graph.

`dispatch` finds the reader, and each reader is a package with three functions:

    load(source, format, *, run) -> Loaded
    read(loaded, *, train, values) -> Graph
    feeds(loaded) -> dict of input name to numpy array, in the order of the call

A reader of files also has input_ports(loaded), which lists the inputs that the file declares.
A reader maps native operators to kinds and computes no costs.
"""

from layerscope._readers.dispatch import ZOOS, can_read, declared_ports, feeds, is_code, read
from layerscope._readers.samples import load

__all__ = ["ZOOS", "can_read", "declared_ports", "feeds", "is_code", "load", "read"]

"""The PyTorch reader. It runs one call of a module and records every operator."""

from layerscope._base.errors import require
from layerscope._base.gc import pause_gc

with pause_gc():
    require("torch", "torch")
    from layerscope._readers.pytorch.loading import feeds, load
    from layerscope._readers.pytorch.reading import read

__all__ = ["feeds", "load", "read"]

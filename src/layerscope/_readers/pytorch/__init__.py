"""The PyTorch reader: runs one call of a module and records every operator that it meets."""

from layerscope._base.errors import require
from layerscope._base.gc import collector_paused

with collector_paused():
    require("torch", "torch")
    from layerscope._readers.pytorch.loading import feeds, load
    from layerscope._readers.pytorch.reading import read

__all__ = ["feeds", "load", "read"]

"""What each layer of a neural network costs, where the time goes, and what to change.

The names in `__all__` and the modules in `layerscope.compat` are public. All else may change.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from layerscope._base.errors import LayerscopeError
from layerscope._base.gc import pause_gc

if TYPE_CHECKING:
    from layerscope._analysis.cost import register_cost
    from layerscope._api.bench import bench
    from layerscope._api.characterize import characterize
    from layerscope._api.compare import compare
    from layerscope._api.explain import explain
    from layerscope._api.export import export
    from layerscope._api.optimize import optimize
    from layerscope._api.profile import profile
    from layerscope._api.report import Report, load
    from layerscope._api.summary import summary
    from layerscope._api.sweep import sweep

__version__ = "0.1.0"
__all__ = [
    "LayerscopeError",
    "Report",
    "bench",
    "characterize",
    "compare",
    "explain",
    "export",
    "load",
    "optimize",
    "profile",
    "register_cost",
    "summary",
    "sweep",
]

# ONNX Runtime reads this when it is imported, and child processes inherit it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {
    "Report": "_api.report",
    "load": "_api.report",
    "register_cost": "_analysis.cost",
}


def __getattr__(name: str) -> Any:
    """Import each function on first use, so that a command pays only for what it runs."""
    if name not in __all__:
        raise AttributeError(f"module 'layerscope' has no attribute {name!r}")
    with pause_gc():
        home = importlib.import_module(f"layerscope.{_HOMES.get(name, f'_api.{name}')}")
    return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

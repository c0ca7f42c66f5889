"""What the user asked for: a model, its inputs, and where to run it."""

from layerscope._request.dataset import Dataset, Feeds, Outputs, Sample
from layerscope._request.inputs import Array, InputSpec, make_array, parse_inputs
from layerscope._request.ports import Port
from layerscope._request.source import Loaded, ModelOptions, Source
from layerscope._request.target import Schedule, Target, TargetOptions

__all__ = [
    "Array",
    "Dataset",
    "Feeds",
    "InputSpec",
    "Loaded",
    "ModelOptions",
    "Outputs",
    "Port",
    "Sample",
    "Schedule",
    "Source",
    "Target",
    "TargetOptions",
    "make_array",
    "parse_inputs",
]

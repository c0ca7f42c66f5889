"""Makes the arrays for an ONNX model's inputs, which may be sequences or have ONNX's own types."""

from typing import Any

import numpy as np
import onnx

from layerscope._base.errors import LayerscopeError
from layerscope._request import Array, InputSpec, Port, make_array
from layerscope._request.binding import Binding, fill_values, require_sizes


def make_feeds(binding: Binding) -> dict[str, Any]:
    """Make an array of the model's type for each input; a sequence is a list, a map a dict."""
    require_sizes(binding)
    feeds: dict[str, Any] = {}
    for seed, port in enumerate(binding.ports):
        if port.entries:
            feeds[port.name] = dict(port.entries)
            continue
        if (spec := binding.specs.get(port.name)) is None:
            raise LayerscopeError(
                f"The input {port.name} is a sequence. Give the shapes of its members, "
                f"such as: --input '{port.name}=[3x320x320]'"
            )
        items = [fill_values(binding, port, item) for item in spec.items or (spec,)]
        arrays = [port_array(port, item, seed) for item in items]
        feeds[port.name] = arrays[0] if port.is_tensor else arrays
    return feeds


def port_array(port: Port, spec: InputSpec, seed: int = 0) -> Array:
    if port.dtype == "string":
        return np.full(spec.shape, "a", object) if spec.data is None else make_array(spec)
    array = make_array(spec, port.dtype or "float32", seed)
    if port.dtype is None:
        return array
    return array.astype(onnx.helper.tensor_dtype_to_np_dtype(port.type_code), copy=False)

"""Arrays to run a model on: the user's own, or made up so that an ordinary model accepts them."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from layerscope._base.errors import LayerscopeError
from layerscope._onnx.dtypes import DTYPES, FLOATS
from layerscope._readers.onnx.ports import Binding, Port, batch_axis, require_sizes
from layerscope._request import Array, InputSpec, make_array

_FACTOR = re.compile(r"speed|scale|temperature|penalty", re.IGNORECASE)
_LENGTH = re.compile(r"(^|_)(lengths?|lens)$", re.IGNORECASE)


def make_feeds(binding: Binding) -> dict[str, Any]:
    """An array of the model's own dtype for each input; a list of them for a sequence."""
    require_sizes(binding)
    made: dict[str, Any] = {}
    for seed, port in enumerate(binding.ports):
        if (spec := binding.specs.get(port.name)) is None:
            raise LayerscopeError(
                f"The input {port.name} is not a tensor. If it is a sequence, give its members, "
                f"such as: --input '{port.name}=[3x320x320]'"
            )
        members = [
            port_array(port, _sensible(binding, port, one), seed) for one in spec.items or (spec,)
        ]
        made[port.name] = members[0] if port.is_tensor else members
    return made


def _sensible(binding: Binding, port: Port, spec: InputSpec) -> InputSpec:
    """A speed or a scale is 1, and a length is that of the sequence which the model is given."""
    if spec.data is not None or len(spec.shape) > 2:
        return spec
    if port.dtype in FLOATS:
        return replace(spec, data=np.ones(spec.shape)) if _FACTOR.search(port.name) else spec
    first = binding.ports[0]
    lengths = [
        size
        for axis, (dim, size) in enumerate(zip(first.dims or (), binding.dims(first), strict=False))
        if isinstance(dim, str) and axis != batch_axis(first)
    ]
    if _LENGTH.search(port.name) and len(lengths) == 1 and not re.search("past|max|min", port.name):
        return replace(spec, data=np.full(spec.shape, lengths[0]))
    return spec


def port_array(port: Port, spec: InputSpec, seed: int = 0) -> Array:
    if port.dtype == onnx.TensorProto.STRING:
        return np.full(spec.shape, "a", object) if spec.data is None else make_array(spec)
    array = make_array(spec, DTYPES.get(port.dtype, "float32"), seed)
    if port.dtype not in DTYPES:
        return array
    return array.astype(onnx.helper.tensor_dtype_to_np_dtype(port.dtype), copy=False)

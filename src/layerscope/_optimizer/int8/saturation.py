"""Tests whether a target multiplies 8-bit weights correctly.

An x86 processor without VNNI adds pairs of products in 16 bits, which large values overflow.
Weights of 7 bits avoid that, but double the rounding error.
"""

from pathlib import Path

import numpy as np
import onnx

from layerscope import _readers, _runtimes
from layerscope._base.errors import LayerscopeError
from layerscope._request import Source, Target
from layerscope._sessions.opening import open_session

_CHANNELS = 64
_MODEL = f"""
<ir_version: 8, opset_import: ["" : 13]>
saturation (float[1, {_CHANNELS}, 8, 8] x) => (float[1, {_CHANNELS}, 8, 8] y)
<float one = {{1}}, float step = {{16384}}, uint8 zero = {{0}}, int8 signed_zero = {{0}}> {{
    stored_x = QuantizeLinear(x, one, zero)
    rounded_x = DequantizeLinear(stored_x, one, zero)
    w = DequantizeLinear(stored_w, one, signed_zero)
    sums = Conv(rounded_x, w)
    stored_y = QuantizeLinear(sums, step, zero)
    y = DequantizeLinear(stored_y, step, zero)
}}
"""


def find_weight_bits(target: Target, folder: Path, timeout: float | None) -> int:
    """Return 8 if the target gets the largest products right. Else, or if unknown, return 7."""
    model, path = onnx.parser.parse_model(_MODEL), folder / "saturation.onnx"
    weights = np.full((_CHANNELS, _CHANNELS, 1, 1), 127, np.int8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "stored_w"))
    onnx.save(model, path)
    feeds = {"x": np.full((1, _CHANNELS, 8, 8), 255, np.float32)}
    try:
        job = _runtimes.prepare(_readers.load(Source.of(path, feeds, {}), run=True), target, folder)
        with open_session(job.with_options(untimed=True), timeout) as session:
            (sums,) = session.infer().values()
    except LayerscopeError:
        return 7
    return 8 if np.allclose(sums, _CHANNELS * 255 * 127, rtol=0.02) else 7

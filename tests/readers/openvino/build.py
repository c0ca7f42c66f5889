"""Writes IR files with OpenVINO's own library."""

import numpy as np
import openvino as ov
from openvino import opset13 as ops


def weight(*shape, dtype="float32"):
    return ops.constant(np.arange(np.prod(shape)).reshape(shape).astype(dtype))


def save(folder, results, inputs):
    """Floats are stored in 16 bits, as by default."""
    ov.save_model(ov.Model(results, inputs), folder / "m.xml")
    return folder / "m.xml"


def convolutions(folder, shape=(1, 4, 8, 8)):
    """At 8x8: 4x4x6x18 and 4x4x6x20 MACs. There are 108 + 6 and 120 parameters."""
    x = ops.parameter(list(shape), np.float32, name="x")
    grouped = ops.group_convolution(x, weight(2, 3, 2, 3, 3), [2, 2], [1, 1], [1, 1], [1, 1])
    grouped.friendly_name = "__module.stem.0/aten::_convolution/GroupConvolution"
    active = ops.clamp(ops.add(grouped, weight(1, 6, 1, 1)), 0, 6)
    return save(folder, [ops.convolution_backprop_data(active, weight(6, 5, 2, 2), [2, 2])], [x])

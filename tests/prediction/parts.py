"""A profile whose costs are round numbers, and models whose times follow from them on paper."""

import json

import numpy as np
from onnx import helper

from layerscope._request import Schedule
from tests.models import save_model

NETWORKS = ["plain-4", "basic-4", "perceptron-5"]
PROFILE = {
    "format": "layerscope-profile",
    "version": 1,
    "name": "paper",
    "source": "round numbers",
    "runtime": "onnxruntime",
    "precision": "float32",
    "threads": 1,
    "errors": {"networks": 20, "median": 0.05, "interval": 1.25, "unfamiliar": 4},
    "channel_block": 8,
    "costs": {
        "model call": {},
        "layout change": {},
        "3x3 convolution": {"calls": 10, "macs": 0.001},
        "relu after convolution": {"outputs": 0.01},
        "vector linear": {"macs": 0.01},
    },
    "general_costs": {"calls": 1, "values": 0.1},
    "longest_us": {"3x3 convolution": 1000, "relu after convolution": 100, "vector linear": 1000},
    "fused": ["relu after convolution"],
}
CONV_US = 10 + 0.001 * (16 * 16) * (3 * 3) * 8 * 16  # 12 output channels are computed as 16
RELU_US = 0.01 * 12 * 16 * 16


def save_profile(path, **changes):
    path.write_text(json.dumps(PROFILE | changes))
    return str(path)


def conv_relu(path, last=None, side=16, dtype=np.float32):
    """A 3x3 convolution from 8 to 12 channels and a ReLU, and then any `last` operator."""
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"], name="conv", pads=[1] * 4),
        helper.make_node("Relu", ["c"], ["r" if last else "y"], name="relu"),
        *([helper.make_node(last, ["r"], ["y"], name="last")] if last else []),
    ]
    shapes = {"x": [1, 8, side, side]}, {"y": [1, 12, side, side]}
    return save_model(path, nodes, *shapes, {"w": np.ones((12, 8, 3, 3), dtype)})


def shorten_characterize(monkeypatch):
    """Time only `NETWORKS`, briefly, and however busy the machine is."""
    package = "layerscope._measure.characterization"
    monkeypatch.setattr(f"{package}.networks.list_networks", lambda: NETWORKS)
    monkeypatch.setattr(f"{package}.run.MIN_NETWORKS", len(NETWORKS))
    monkeypatch.setattr(f"{package}.run._drop_slowed", list)
    monkeypatch.setattr(f"{package}.timing._is_busy", lambda *_: False)
    monkeypatch.setattr(f"{package}.timing.SCHEDULE", Schedule(1, 2, 120))

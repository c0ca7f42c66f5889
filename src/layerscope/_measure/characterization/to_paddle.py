"""Writes a network as a Paddle layer."""

from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle.nn import functional

from layerscope._measure.characterization.network import Network, Step
from layerscope._measure.characterization.networks import build_network


def _conv(step: Step, *inputs: Any) -> Any:
    attrs = step.attrs
    conv = functional.conv2d if len(attrs["pads"]) == 2 else functional.conv1d
    return conv(*inputs, attrs["stride"], list(attrs["pads"]), 1, attrs["groups"])


def _attention(step: Step, query: Any, key: Any, value: Any) -> Any:
    scores = paddle.matmul(query * step.inputs[0].shape[-1] ** -0.5, key, transpose_y=True)
    return paddle.matmul(functional.softmax(scores), value)


def _pool(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda s, x: function(x, s.attrs["kernel"], s.attrs["stride"], s.attrs["pad"])


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda step, *inputs: function(*inputs)


_RESIZES = {"nearest": "nearest", "linear": "bilinear"}
_FUNCTIONS = "linear relu relu6 leaky_relu sigmoid tanh hardsigmoid hardswish silu mish gelu"
_ARITHMETIC = {"sub": "subtract", "mul": "multiply", "div": "divide"}
_STEPS: Mapping[str, Callable[..., Any]] = {
    **{name: _plain(getattr(functional, name)) for name in _FUNCTIONS.split()},
    **{name: _plain(getattr(paddle, name)) for name in ("matmul", "add", "square", "sqrt")},
    **{op: _plain(getattr(paddle, name)) for op, name in _ARITHMETIC.items()},
    "conv": _conv,
    "deconv": lambda step, *inputs: functional.conv2d_transpose(*inputs, 2, step.attrs["pad"]),
    "attention": _attention,
    "batch_norm": lambda step, x, *weights: functional.batch_norm(x, *weights[2:], *weights[:2]),
    "layer_norm": lambda step, x, *weights: functional.layer_norm(x, step.shape[-1:], *weights),
    "group_norm": lambda step, x, scale, shift: functional.group_norm(
        x, 1, weight=scale, bias=shift
    ),
    "max_pool": _pool(functional.max_pool2d),
    "average_pool": _pool(functional.avg_pool2d),
    "global_pool": lambda step, x: functional.adaptive_avg_pool2d(x, 1),
    "mean": lambda step, x: x.mean(step.attrs["axes"], keepdim=True),
    "l2_norm": lambda step, x: paddle.linalg.vector_norm(x, 2, list(step.attrs["axes"]), True),
    "softmax": lambda step, x: functional.softmax(x, step.attrs["axis"]),
    "resize": lambda s, x: functional.interpolate(x, s.shape[2:], mode=_RESIZES[s.attrs["mode"]]),
    "pad": lambda step, x: functional.pad(x, [0, 1, 0, 1]),
    "reshape": lambda step, x: x.reshape(step.shape),
    "transpose": lambda step, x: x.transpose(list(step.attrs["order"])),
    "concat": lambda step, *parts: paddle.concat(parts, step.attrs["axis"]),
    "slice": lambda s, x: paddle.slice(x, *([s.attrs[key]] for key in ("axis", "start", "end"))),
    "split": lambda step, x: paddle.split(x, step.attrs["count"], step.attrs["axis"]),
    "part": lambda step, parts: parts[step.attrs["number"]],
}


class _Layer(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, network: Network) -> None:
        super().__init__()
        self._network = network
        for index, step in enumerate(network.steps):
            if step.op == "weight":
                fill = paddle.nn.initializer.Constant(step.attrs["fill"])
                weight = self.create_parameter(step.shape, default_initializer=fill)
                setattr(self, f"step{index}", weight)
            elif step.op == "lstm":
                lstm = paddle.nn.LSTM(step.inputs[0].shape[-1], step.shape[-1], time_major=True)
                setattr(self, f"step{index}", lstm)

    def forward(self, x: Any) -> Any:
        return self._network.run(x, _STEPS, self)


def build_module(name: str) -> tuple[object, object, dict[str, object]]:
    """Return the layer and its arguments, as a factory of a MODEL string does."""
    network = build_network(name)
    return _Layer(network), (paddle.rand(network.input.shape),), {}

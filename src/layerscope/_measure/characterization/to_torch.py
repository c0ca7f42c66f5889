"""Writes a network as a PyTorch module, for the runtimes that take no ONNX."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from layerscope._measure.characterization.network import Network, Step
from layerscope._measure.characterization.networks import build_network


def _conv(step: Step, *inputs: Any) -> Any:
    attrs = step.attrs
    conv = functional.conv2d if len(attrs["pads"]) == 2 else functional.conv1d
    return conv(*inputs, attrs["stride"], attrs["pads"], 1, attrs["groups"])


def _pool(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda s, x: function(x, s.attrs["kernel"], s.attrs["stride"], s.attrs["pad"])


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda step, *inputs: function(*inputs)


def _slice(step: Step, x: Any) -> Any:
    return x.narrow(step.attrs["axis"], step.attrs["start"], step.shape[step.attrs["axis"]])


_RESIZES = {"nearest": "nearest", "linear": "bilinear"}
_ACTIVATIONS = "relu relu6 leaky_relu hardsigmoid hardswish silu mish gelu"
_STEPS: Mapping[str, Callable[..., Any]] = {
    "conv": _conv,
    "deconv": lambda step, *inputs: functional.conv_transpose2d(*inputs, 2, step.attrs["pad"]),
    "linear": _plain(functional.linear),
    "matmul": _plain(operator.matmul),
    "attention": _plain(functional.scaled_dot_product_attention),
    "batch_norm": lambda step, x, *weights: functional.batch_norm(x, *weights[2:], *weights[:2]),
    "layer_norm": lambda step, x, *weights: functional.layer_norm(x, step.shape[-1:], *weights),
    "group_norm": lambda step, x, *weights: functional.group_norm(x, 1, *weights),
    **{name: _plain(getattr(functional, name)) for name in _ACTIVATIONS.split()},
    **{
        n: _plain(getattr(torch, n))
        for n in ("sigmoid", "tanh", "sqrt", "add", "sub", "mul", "div")
    },
    "softmax": lambda step, x: x.softmax(step.attrs["axis"]),
    "square": lambda step, x: x**2,
    "max_pool": _pool(functional.max_pool2d),
    "average_pool": _pool(functional.avg_pool2d),
    "global_pool": lambda step, x: functional.adaptive_avg_pool2d(x, 1),
    "mean": lambda step, x: x.mean(step.attrs["axes"], keepdim=True),
    "l2_norm": lambda step, x: x.norm(dim=step.attrs["axes"], keepdim=True),
    "resize": lambda s, x: functional.interpolate(x, s.shape[2:], mode=_RESIZES[s.attrs["mode"]]),
    "pad": lambda step, x: functional.pad(x, (0, 1, 0, 1)),
    "reshape": lambda step, x: x.reshape(step.shape),
    "transpose": lambda step, x: x.permute(step.attrs["order"]),
    "concat": lambda step, *parts: torch.cat(parts, step.attrs["axis"]),
    "slice": _slice,
    "split": lambda step, x: x.chunk(step.attrs["count"], step.attrs["axis"]),
    "part": lambda step, parts: parts[step.attrs["number"]],
}


class _Module(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: Network) -> None:
        super().__init__()
        self._network = network
        dense = {step.inputs[1].step for step in network.steps if step.op == "linear"}
        for index, step in enumerate(network.steps):
            if step.op == "weight":
                values = torch.full(step.shape[:: -1 if index in dense else 1], step.attrs["fill"])
                setattr(self, f"step{index}", torch.nn.Parameter(values, requires_grad=False))
            elif step.op == "lstm":
                lstm = torch.nn.LSTM(step.inputs[0].shape[-1], step.shape[-1])
                setattr(self, f"step{index}", lstm)

    def forward(self, x: Any) -> Any:
        return self._network.run(x, _STEPS, self)


def build_module(name: str) -> tuple[object, object, dict[str, object]]:
    """Return the module and its arguments, as a factory of a MODEL string does."""
    network = build_network(name)
    return _Module(network).eval(), (torch.rand(network.input.shape),), {}

"""Records torch's most common layers without going through its dispatcher, in a shape-only run.

Each of these layers is one known operator, and the way to it takes longer than recording it. A rule
returns that operator and its arguments, or None to leave an unusual call to the layer itself.
"""

from collections.abc import Callable, Mapping

import torch
from torch import nn

from layerscope._readers.pytorch import internals
from layerscope._readers.pytorch.recorder import Recorder
from layerscope._readers.pytorch.scopes import Forward
from layerscope._readers.pytorch.shape_only import ShapeOnlyTensor

_OperatorCall = tuple[internals.Operator, tuple[object, ...]]
_Rule = Callable[[nn.Module, ShapeOnlyTensor], _OperatorCall | None]

_aten = torch.ops.aten
_ORDINARY = frozenset({nn.Parameter, torch.Tensor, ShapeOnlyTensor})


def _convolution(layer: nn.Conv2d, x: ShapeOnlyTensor) -> _OperatorCall | None:
    parameters = internals.tensor_tables(layer)[0]
    weight, bias = parameters.get("weight"), parameters.get("bias", False)
    settings = layer.stride, layer.padding, layer.dilation
    if type(weight) not in _ORDINARY or not (bias is None or type(bias) in _ORDINARY):
        return None
    if layer.padding_mode != "zeros" or set(map(type, settings)) != {tuple}:
        return None
    if len(x.known_layout.shape) != 4:
        return None
    return _aten.convolution.default, (x, weight, bias, *settings, False, (0, 0), layer.groups)


def _batch_norm(layer: nn.BatchNorm2d, x: ShapeOnlyTensor) -> _OperatorCall | None:
    parameters, buffers = internals.tensor_tables(layer)
    shape = x.known_layout.shape
    weight: torch.Tensor = parameters.get("weight")
    tensors = weight, parameters.get("bias"), *map(buffers.get, ("running_mean", "running_var"))
    if layer.training or not _ORDINARY.issuperset(map(type, tensors)) or not x.is_cpu:
        return None
    if len(shape) != 4 or 0 in shape or not shape[1] == layer.num_features == weight.numel():
        return None
    return _aten.native_batch_norm.default, (x, *tensors, False, 0.1, layer.eps)


def _activation(name: str) -> _Rule:
    plain, in_place = getattr(_aten, name).default, getattr(_aten, f"{name}_").default
    return lambda layer, x: (in_place if layer.inplace else plain, (x,))


_RULES: Mapping[type, _Rule] = {
    nn.Conv2d: _convolution,
    nn.BatchNorm2d: _batch_norm,
    nn.ReLU: _activation("relu"),
    nn.SiLU: _activation("silu"),
    nn.Hardswish: _activation("hardswish"),
    nn.Hardsigmoid: _activation("hardsigmoid"),
}


def shortcut_forward(layer: nn.Module, recorder: Recorder) -> Forward | None:
    """Return a quicker forward for one of torch's own layers, or None for any other."""
    rule = _RULES.get(type(layer))
    if not rule or "forward" in vars(layer) or not layer.forward.__module__.startswith("torch.nn."):
        return None
    forward = layer.forward

    def run(*args: object, **kwargs: object) -> object:
        x = args[0] if len(args) == 1 and not kwargs else None
        if (
            type(x) is ShapeOnlyTensor
            and internals.is_plain_dispatch()
            and (call := rule(layer, x))
        ):
            return recorder.record_directly(*call)
        return forward(*args, **kwargs)

    return run

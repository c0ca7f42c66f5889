"""Turns the inputs that the user described into the arguments of one call."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch
from torch import nn

from layerscope._base import units
from layerscope._base.errors import LayerscopeError
from layerscope._readers.pytorch import internals, nested
from layerscope._readers.pytorch.weights import dtype_name
from layerscope._request import Feeds, InputSpec, make_array, parse_inputs

_MAX_EAGER_VALUES = 2**22
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class ModelCall(NamedTuple):
    """The arguments of a call. A meta tensor stands for random values that are not made yet."""

    args: tuple[object, ...]
    kwargs: Mapping[str, object]


class Signature(NamedTuple):
    positional: tuple[str, ...]
    keywords: tuple[str, ...] | None  # None where any is accepted
    required: tuple[str, ...]


def signature(module: nn.Module) -> Signature:
    module = internals.uncompiled(module)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return signature(module.module)
    if isinstance(module, torch.jit.ScriptModule) and hasattr(module, "forward"):
        schema = internals.script_method(module, "forward").schema
        names = tuple(argument.name for argument in schema.arguments[1:])
        needed = tuple(a.name for a in schema.arguments[1:] if not a.has_default_value())
        return Signature(names, names, needed)
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except (AttributeError, TypeError, ValueError):
        return Signature((), None, ())
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    is_open = any(p.kind == p.VAR_KEYWORD for p in parameters)
    return Signature(
        tuple(p.name for p in named if p.kind in _BY_POSITION),
        None if is_open else tuple(p.name for p in named),
        tuple(p.name for p in named if p.default is p.empty),
    )


def spec_names(module: nn.Module, specs: Sequence[InputSpec]) -> list[str]:
    positional = iter(signature(module).positional)
    return [spec.name or next(positional, "") for spec in specs]


def named_inputs(module: nn.Module, call: ModelCall) -> list[tuple[str, torch.Tensor]]:
    """Return the tensors of a call in order, named after forward's parameters."""
    names = signature(module).positional
    named = {
        names[index] if index < len(names) else f"input_{index}": value
        for index, value in enumerate(call.args)
    }
    return nested.named_tensors({**named, **call.kwargs})


def input_device_and_dtype(module: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Return the device and the floating-point type that the module's inputs should have."""
    device, dtype = torch.device("cpu"), torch.float32
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        if tensor.is_complex() or (tensor.is_floating_point() and tensor.dtype.itemsize > 1):
            return device if tensor.is_meta else tensor.device, tensor.dtype.to_real()
    return device, dtype


def from_specs(
    module: nn.Module, specs: Sequence[InputSpec], extra: Mapping[str, object]
) -> ModelCall:
    """Build a call. Named inputs and `extra` become keywords, in the order of forward."""
    device, dtype = input_device_and_dtype(module)
    values = [
        (spec.name, _make_input(spec, seed, device, dtype)) for seed, spec in enumerate(specs)
    ]
    args = [value for name, value in values if not name]
    kwargs = {name: value for name, value in values if name}
    if not kwargs:
        return ModelCall(tuple(args), dict(extra))
    known = signature(module)
    if known.keywords is not None and (unknown := kwargs.keys() - set(known.keywords)):
        raise LayerscopeError(
            f"The model has no input called {min(unknown)}. Its forward takes "
            f"{', '.join(known.keywords) or 'no named input'}: use these names, or none."
        )
    ordered = {name: kwargs[name] for name in known.positional if name in kwargs}
    return ModelCall(tuple(args), {**ordered, **kwargs, **extra})


def _make_input(
    spec: InputSpec, seed: int, device: torch.device, float_type: torch.dtype
) -> torch.Tensor | list[torch.Tensor]:
    if spec.items:
        return [_make_input(item, seed, device, float_type) for item in spec.items]
    if isinstance(spec.data, torch.Tensor):
        return spec.data if spec.data.is_meta else spec.data.to(device)
    if spec.data is not None:
        return _from_array(spec, device, float_type)
    dtype = getattr(torch, spec.dtype, None) if spec.dtype else float_type
    if not isinstance(dtype, torch.dtype):
        raise LayerscopeError(f"PyTorch has no {spec.dtype} inputs. Give another data type.")
    is_mask = "mask" in (spec.name or "").lower()
    if (dtype.is_floating_point and not is_mask) or prod(spec.shape) > _MAX_EAGER_VALUES:
        return torch.empty(spec.shape, dtype=dtype, device="meta")
    return _random_tensor(spec, dtype, device, seed)


def _from_array(spec: InputSpec, device: torch.device, float_type: torch.dtype) -> torch.Tensor:
    try:
        tensor = torch.from_numpy(make_array(spec).copy())
    except (TypeError, ValueError) as error:
        raise LayerscopeError(
            f"PyTorch can't take an array of {spec.dtype}. Save it as float32 or int64."
        ) from error
    # numpy's floats are 64 bits wide by accident more often than by choice.
    return tensor.to(device, float_type if tensor.is_floating_point() else tensor.dtype)


def _random_tensor(
    spec: InputSpec, dtype: torch.dtype, device: torch.device, seed: int
) -> torch.Tensor:
    made_as = "float32" if dtype.is_floating_point else dtype_name(dtype)
    array = make_array(replace(spec, dtype=made_as), seed=seed)
    if (spec.name or "").endswith("padding_mask"):
        array[...] = 0  # here a set value hides a position
    return torch.from_numpy(array).to(device, dtype)


def fill_meta_inputs(module: nn.Module, call: ModelCall) -> ModelCall:
    """Return the call with seeded random values in place of its meta tensors."""
    device = input_device_and_dtype(module)[0]
    made = {
        id(tensor): _random_tensor(InputSpec(tuple(tensor.shape), name), tensor.dtype, device, seed)
        for seed, (name, tensor) in enumerate(named_inputs(module, call))
        if tensor.is_meta
    }
    return (
        ModelCall(*nested.map_tensors(lambda t: made.get(id(t), t), tuple(call))) if made else call
    )


def with_sample(module: nn.Module, call: ModelCall, sample: Feeds) -> ModelCall:
    """Return the call with a sample's arrays in place of its tensors, or added to them."""
    device, dtype = input_device_and_dtype(module)
    fresh = {str(s.name): _from_array(s, device, dtype) for s in parse_inputs(sample)}
    old = named_inputs(module, call)
    changed = {id(t): fresh.pop(name).to(t.dtype) for name, t in old if name in fresh}
    args, kwargs = nested.map_tensors(lambda t: changed.get(id(t), t), tuple(call))
    names = signature(module).positional
    for name in list(fresh):
        if name == (names[len(args)] if len(args) < len(names) else f"input_{len(args)}"):
            args = (*args, fresh.pop(name))
    return ModelCall(args, {**kwargs, **fresh})


def with_batch(call: ModelCall, batch: int) -> ModelCall:
    """Repeat or cut each tensor along its first dimension. A list of images grows as a list."""

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.dim() or len(tensor) in (0, batch):
            return tensor
        if tensor.is_meta:
            return tensor.new_empty((batch, *tensor.shape[1:]))
        return tensor[torch.arange(batch) % len(tensor)]

    def argument(value: object) -> object:
        if isinstance(value, list) and value and all(_is_image(item) for item in value):
            return [value[index % len(value)].clone() for index in range(batch)]
        return nested.map_tensors(resize, value)

    return ModelCall(
        tuple(map(argument, call.args)), {k: argument(v) for k, v in call.kwargs.items()}
    )


def _is_image(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() == 3 and len(value) == 3


def resize_example(module: nn.Module, example: ModelCall, specs: Sequence[InputSpec]) -> ModelCall:
    """Put tensors of the given shapes into an exported program's example call."""
    named = dict(named_inputs(module, example))
    members = [item for spec in specs for item in spec.items or (spec,)]
    free = (name for name in named if name not in {spec.name for spec in members})
    fresh = {}
    for seed, spec in enumerate(members):
        if (old := named.get(spec.name or next(free, ""))) is None:
            raise LayerscopeError(
                f"The program's inputs are {describe_inputs(module, example)}. Give these, by "
                "name or in this order."
            )
        fresh[id(old)] = _make_input(spec, seed, old.device, old.dtype)
    return ModelCall(
        *nested.map_tensors(lambda tensor: fresh.get(id(tensor), tensor), tuple(example))
    )


def describe_inputs(module: nn.Module, call: ModelCall, *, dtypes: bool = False) -> str:
    """Return a text such as "input_ids=1x128, attention_mask=1x128"."""
    return ", ".join(
        f"{name}={shape_text(internals.shape(tensor))}"
        + (f":{dtype_name(tensor.dtype)}" if dtypes else "")
        for name, tensor in named_inputs(module, call)
    )


def shape_text(shape: Sequence[int] | None) -> str:
    return "ragged" if shape is None else units.shape(shape)

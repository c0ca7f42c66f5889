"""Lists a model's parameters and buffers, packed and frozen ones included."""

import functools
import re
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import nn

from layerscope._readers.pytorch import internals
from layerscope._readers.pytorch.scopes import NamedModule
from layerscope._records import Weight, WeightValues, storage_bytes

_STORED_AS = {"qint8": "int8", "quint8": "uint8", "qint32": "int32", "quint4x2": "uint4"}
_QUANTIZATION = re.compile(r"(?:^|[._])(?:scale|zero_point)(?:_\d+)?$")


class ModuleTensor(NamedTuple):
    name: str
    path: str
    tensor: torch.Tensor
    buffer: bool


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return "float8" if name.startswith("float8") else _STORED_AS.get(name, name)


def module_tensors(layers: Sequence[NamedModule]) -> list[ModuleTensor]:
    """List each parameter and buffer once, under the first layer that has it."""
    found: dict[int, ModuleTensor] = {}
    for path, _, module in layers:
        for buffer, table in enumerate(internals.tensor_tables(module)):
            for name, tensor in table.items():
                if tensor is not None and id(tensor) not in found:
                    label = f"{path}.{name}" if path else name
                    found[id(tensor)] = ModuleTensor(label, path, tensor, buffer == 1)
    return [weight for weight in found.values() if not nn.parameter.is_lazy(weight.tensor)]


def has_lazy_tensors(layers: Sequence[NamedModule]) -> bool:
    tables = [table for layer in layers for table in internals.tensor_tables(layer.module)]
    return any(nn.parameter.is_lazy(tensor) for table in tables for _, tensor in table.items())


def weight_records(
    tensors: Sequence[ModuleTensor], layers: Sequence[NamedModule], *, values: bool
) -> tuple[Weight, ...]:
    """Describe the weights. Tensors that share memory count once, as in a saved tied model."""
    unique: dict[object, ModuleTensor] = {}
    for weight in tensors:
        if not (weight.buffer and _is_quantization_parameter(weight, layers)):
            unique.setdefault(internals.memory_key(weight.tensor), weight)
    return tuple(
        [
            _weight_record(weight, values)
            for weight in (*unique.values(), *_unregistered_tensors(layers))
        ]
    )


def _is_quantization_parameter(weight: ModuleTensor, layers: Sequence[NamedModule]) -> bool:
    """Return whether this is one of a pair of scale and zero point."""
    if not (
        ("scale" in weight.name or "zero_point" in weight.name)
        and _QUANTIZATION.search(weight.name)
    ):
        return False
    module = next(layer.module for layer in layers if layer.path == weight.path)
    name = weight.name.rpartition(".")[2].replace("zero_point", "scale")
    return hasattr(module, name) and hasattr(module, name.replace("scale", "zero_point"))


def _unregistered_tensors(layers: Sequence[NamedModule]) -> Iterator[ModuleTensor]:
    """Yield the weights that `parameters()` leaves out."""
    for path, _, module in layers:
        if type(module).__module__.startswith("torch.nn.modules."):
            continue  # torch's plain layers have none, and looking takes time
        for name, tensor in internals.unregistered_weights(module):
            owner = internals.packed_owner(path)
            yield ModuleTensor(f"{owner}.{name}" if owner else name, owner, tensor, False)


def _weight_record(weight: ModuleTensor, values: bool) -> Weight:
    name, path, tensor, buffer = weight
    shape, dtype = tuple(tensor.shape), dtype_name(tensor.dtype)
    nbytes = storage_bytes(prod(shape), dtype) or prod(shape) * tensor.element_size()
    if parts := internals.inner_tensors(tensor):  # a quantised subclass poses as floats
        dtype = dtype_name(max(parts, key=lambda part: part.nbytes).dtype)
        nbytes = sum(part.nbytes for part in parts)
    if (stored := internals.sparse_bytes(tensor)) is not None:
        nbytes = stored
    if buffer and tensor.is_mkldnn:
        buffer = not _is_mkldnn_parameter(weight)
    statistics = _value_statistics(tensor) if values else None
    trainable = not buffer and tensor.requires_grad
    return Weight(name, path, shape, dtype, nbytes, buffer, trainable, statistics)


def _is_mkldnn_parameter(weight: ModuleTensor) -> bool:
    """Recognise a parameter that `to_mkldnn` made a buffer. It also adds biases of zeros."""
    name = weight.name.rpartition(".")[2]
    return name == "weight" or (name == "bias" and bool(weight.tensor.to_dense().any()))


def _value_statistics(tensor: torch.Tensor) -> WeightValues | None:
    from layerscope._analysis.weights import weight_values

    if tensor.is_meta:
        return None
    tensor = tensor.detach()
    if tensor.is_quantized or internals.inner_tensors(tensor):
        tensor = tensor.dequantize()
    tensor = tensor.to_dense().cpu()
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return weight_values((tensor.float() if is_narrow else tensor).numpy())


def random_values(weight: ModuleTensor) -> torch.Tensor:
    """Make values for a meta tensor that keep a network's activations finite."""
    shape, dtype = weight.tensor.shape, weight.tensor.dtype
    if not dtype.is_floating_point:
        return torch.zeros(shape, dtype=dtype)
    if len(shape) < 2:
        return torch.full(
            shape, 0.0 if weight.name.endswith(("bias", "mean")) else 1.0, dtype=dtype
        )
    return (torch.randn(shape) * max(shape[1:].numel(), 1) ** -0.5).to(dtype)

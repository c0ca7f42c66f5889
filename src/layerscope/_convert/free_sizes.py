"""Finds which input sizes a PyTorch module lets vary, by running it on other sizes.

The exporter can't tell: it leaves even a convolution's channels free.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch

from layerscope._readers.pytorch import nested
from layerscope._readers.pytorch.state import preserve_state

Call = tuple[Sequence[object], Mapping[str, object]]


def exporter_keywords(
    module: torch.nn.Module, call: Call, names: Sequence[str], dynamo: bool
) -> dict[str, object]:
    """The keyword of `torch.onnx.export` that frees every size which the module lets vary."""
    tensors = list(nested.tensors(call))
    sizes = {pair for tensor in tensors for pair in enumerate(tensor.shape)}
    free = {pair for pair in sizes if _may_vary(module, call, *pair)}
    axes = [[pair[0] for pair in enumerate(tensor.shape) if pair in free] for tensor in tensors]
    if not dynamo:
        symbols = iter(range(sum(map(len, axes))))
        named = [{axis: f"s{next(symbols)}" for axis in own} for own in axes]
        return {"dynamic_axes": dict(zip(names, named, strict=False))}
    shapes = torch.export.ShapesCollection()
    for tensor, own in zip(tensors, axes, strict=True):
        shapes[tensor] = dict.fromkeys(own, torch.export.Dim.AUTO)
    return {"dynamic_shapes": shapes.dynamic_shapes(module, *call)}


def _may_vary(module: torch.nn.Module, call: Call, axis: int, size: int) -> bool:
    """Try twice and half the size, in all the inputs that have it along this axis."""
    for other in filter(None, (2 * size, size // 2)):

        def resize(tensor: torch.Tensor, other: int = other) -> torch.Tensor:
            if tensor.shape[axis : axis + 1] != (size,):
                return tensor.clone()
            return tensor.index_select(axis, torch.arange(other, device=tensor.device) % size)

        args, kwargs = nested.map_tensors(resize, call)
        with suppress(Exception), preserve_state(module), torch.no_grad():  # the user's own code
            module(*args, **kwargs)
            return True
    return False

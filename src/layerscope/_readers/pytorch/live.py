"""A loaded PyTorch model as something to run: its call, batch and precision."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch

from layerscope._base.silence import silence
from layerscope._readers.pytorch import nested
from layerscope._readers.pytorch.calls import ModelCall
from layerscope._readers.pytorch.state import preserve_state, reseed
from layerscope._records import main_precision
from layerscope._request import Array, Loaded
from layerscope._worker.model_state import list_names
from layerscope._worker.torch_call import RepeatableCall

_STATE_IS_LOST = (
    "The model keeps state between calls ({}). A converted model may lose it, as an ONNX file "
    "always does, and then only the first call gives the same result. Make the state an input "
    "and an output of forward."
)


@contextmanager
def inference(
    loaded: Loaded, copy_values: bool = True
) -> Iterator[tuple[torch.nn.Module, tuple[object, ...], dict[str, object]]]:
    """Yield the model's call in eval mode. The model, its inputs and torch stay as they were."""
    copies: dict[int, torch.Tensor] = {}  # a tensor given twice stays one, which attention checks

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return copies.setdefault(id(tensor), tensor.detach().clone()) if copy_values else tensor

    args, kwargs = nested.map_tensors(copy, (loaded.args, dict(loaded.kwargs)))
    with silence(), preserve_state(loaded.module, copy_values=copy_values):
        restore_inputs = nested.snapshot_containers([*args, *kwargs.values()])
        reseed()  # as for counting, so that random lengths are the counted ones
        try:
            yield loaded.module, args, kwargs
        finally:
            restore_inputs()


def warn_of_state(loaded: Loaded) -> tuple[str, ...]:
    """Return a warning for a conversion, if the model carries state from one call to the next."""

    def change(tensor: torch.Tensor) -> torch.Tensor:
        """Make new values, in case the state already holds those of this very input."""
        return tensor.roll(1) * 0.5 if tensor.is_floating_point() and tensor.dim() else tensor

    with suppress(Exception), inference(loaded) as (module, *call):  # the converter names errors
        repeated = RepeatableCall(module, *nested.map_tensors(change, call))
        repeated.run()
        repeated.reset()
        if names := [name for name in repeated.state.names if name != "input"]:
            return (_STATE_IS_LOST.format(list_names(names)),)
    return ()


def with_values(call: Sequence[object], arrays: Sequence[Array]) -> ModelCall:
    """Return (args, kwargs) with other values in their tensors, given in the order of `feeds`."""
    given = iter(arrays)
    return ModelCall(
        *nested.map_tensors(lambda like: torch.tensor(next(given)).to(like), tuple(call))
    )


def with_inputs(loaded: Loaded, arrays: Sequence[Array]) -> Loaded:
    args, kwargs = with_values((loaded.args, dict(loaded.kwargs)), arrays)
    return replace(loaded, args=args, kwargs=kwargs)


def find_batch(loaded: Loaded) -> int | None:
    """Return the batch size. A detector's batch is a list of images."""
    first = next(iter((*loaded.args, *loaded.kwargs.values())), None)
    if isinstance(first, list) and all(torch.is_tensor(item) and item.dim() < 4 for item in first):
        return len(first)
    inputs = nested.tensors([loaded.args, dict(loaded.kwargs)])
    return next((len(tensor) for tensor in inputs if tensor.dim()), None)


def find_precision(loaded: Loaded) -> str:
    """Return the precision of most of the weights."""
    modules = loaded.module.modules()
    if any("PackedParams" in getattr(m, "original_name", type(m).__name__) for m in modules):
        return "int8"
    return main_precision(
        ("int8" if value.is_quantized else str(value.dtype).removeprefix("torch."), value.numel())
        for value in loaded.module.state_dict().values()
        if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)
    )

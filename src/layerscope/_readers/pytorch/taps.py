"""Reads and replaces the results of a PyTorch model's modules, with forward hooks."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial

import torch
from torch.overrides import TorchFunctionMode

from layerscope._analysis.layer_errors.taps import Tap, Tensors
from layerscope._readers.pytorch import live, nested
from layerscope._request import Array, Feeds, Loaded

_WEIGHTED = (torch.nn.modules.conv._ConvNd, torch.nn.Linear, torch.nn.RNNBase)


def has_hooks(loaded: Loaded) -> bool:
    """Whether the model runs as Python modules, unlike a script or an exported program."""
    compiled = torch.jit.ScriptModule | torch.fx.GraphModule
    return isinstance(loaded.module, torch.nn.Module) and not isinstance(loaded.module, compiled)


class _Sources(TorchFunctionMode):  # type: ignore[misc]
    """Follows, for the storage of each tensor, the taps that it was computed from."""

    def __init__(self) -> None:
        super().__init__()
        self.taps: dict[int, tuple[str, ...]] = {}

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        read = (self.taps.get(_storage(tensor), ()) for tensor in nested.tensors([args, kwargs]))
        sources = tuple(dict.fromkeys(name for names in read for name in names))
        self.taps.update((_storage(tensor), sources) for tensor in nested.tensors(result))
        return result


def _storage(tensor: torch.Tensor) -> int:
    return id(tensor) if tensor.layout != torch.strided else tensor.untyped_storage().data_ptr()


class HookedModel:
    """A model whose taps are the float results of its modules. The first run lists them."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded
        self.taps: dict[str, Tap] = {}

    def run(self, feeds: Feeds, given: Tensors) -> tuple[list[Array], Tensors]:
        """Return the outputs, and each tap as computed. Its readers get the `given` value."""
        values: dict[str, Array] = {}
        calls: Counter[str] = Counter()
        sources = None if self.taps else _Sources()
        latest: list[tuple[torch.Tensor, int]] = []

        def tap(path: str, module: torch.nn.Module, tensor: torch.Tensor) -> torch.Tensor:
            is_passed_on = any(tensor is last and tensor._version == v for last, v in latest)
            if is_passed_on or not tensor.is_floating_point():
                return tensor
            calls[path] += 1
            name = f"{path}#{calls[path]}"
            wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
            values[name] = wide.detach().cpu().numpy().copy()
            if sources:
                parents = sources.taps.get(_storage(tensor), ())
                self.taps[name] = Tap(
                    path, type(module).__name__, parents, isinstance(module, _WEIGHTED)
                )
                sources.taps[_storage(tensor)] = (name,)
            if name in given:
                tensor = torch.tensor(given[name]).to(tensor)
            latest[:] = [(tensor, tensor._version)]
            return tensor

        def hook(path: str, module: torch.nn.Module, inputs: object, result: object) -> object:
            return nested.map_tensors(partial(tap, path, module), result)

        with live.inference(self._loaded, False) as (model, *call), ExitStack() as stack:
            args, kwargs = live.with_values(call, list(feeds.values()))
            for path, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_hook(partial(hook, path)))
            with torch.no_grad(), sources or nullcontext():
                result = model(*args, **kwargs)
        outputs = (t.float() if t.dtype == torch.bfloat16 else t for t in nested.tensors(result))
        return [tensor.detach().cpu().numpy() for tensor in outputs], values

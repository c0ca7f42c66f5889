"""One call of a PyTorch module, which can be repeated from the same state."""

from __future__ import annotations

from typing import Any

import torch

from .model_state import ModelState, Slot


class RepeatableCall:
    def __init__(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self.module, self.args, self.kwargs = module, args, kwargs
        self.state = ModelState(_Torch(), module, (args, kwargs))
        self._gradients: bool | None = None  # not known before the first run

    def run(self) -> object:
        """Run without autograd, unless the model takes a gradient in its forward pass."""
        if self._gradients is None:
            try:
                self._gradients = False
                return self.run()
            except RuntimeError:
                self._gradients = True
                self.state.undo_failed_run()
        with torch.set_grad_enabled(self._gradients):
            return self.module(*self.args, **self.kwargs)

    def reset(self) -> None:
        self.state.reset(self.run)


class _Torch:
    generator = Slot("torch.random", torch.get_rng_state, torch.set_rng_state)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter) or _is_lazy(tensor)

    def count_parameters(self, module: torch.nn.Module) -> int:
        tensors = [*module.parameters(), *filter(_is_lazy, module.buffers())]
        return sum(-1 if _is_lazy(tensor) else tensor.numel() for tensor in tensors)

    def tensor_slot(self, name: str, tensor: torch.Tensor) -> Slot | None:
        def write(values: torch.Tensor) -> None:
            if tensor.shape != values.shape:
                tensor.data = values.clone()
            with torch.inference_mode():
                tensor.copy_(values)

        return Slot(name, lambda: tensor.detach().clone(), write) if _is_dense(tensor) else None

    def version(self, tensor: torch.Tensor) -> int:
        return 0 if tensor.is_inference() else int(tensor._version)

    def equal(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        if not (_is_dense(first) and _is_dense(second)):
            return True
        if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
            return False
        return bool(((first == second) | ((first != first) & (second != second))).all())

    def native_slot(self, name: str, value: object) -> Slot | None:
        if not isinstance(value, torch.jit.ScriptModule):
            return None

        def write(attributes: dict[str, object]) -> None:
            for key, member in attributes.items():
                value._c.setattr(key, member)

        return Slot(name, lambda: script_attributes(value), write)


def script_attributes(module: torch.nn.Module) -> dict[str, object]:
    """Return the attributes that a TorchScript module keeps in C++, except its children."""
    pairs = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]
    return {name: value for name, value in pairs if not isinstance(value, torch._C.ScriptModule)}


def _is_lazy(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)


def _is_dense(tensor: torch.Tensor) -> bool:
    if _is_lazy(tensor) or hasattr(tensor, "__tensor_flatten__"):
        return False
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout == torch.strided and not is_special

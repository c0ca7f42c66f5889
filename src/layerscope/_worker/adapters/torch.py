"""Runs a live module, or a TorchScript file on a board. The caller has put it in eval mode."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_map

from ..nesting import flatten, name_tensors
from ..torch_call import RepeatableCall
from . import Arrays, Json, Spec

if TYPE_CHECKING:
    from . import Array


class Adapter:
    def __init__(self, spec: Spec) -> None:
        self._device = torch.device(spec.device)
        if spec.gpu is not None and spec.gpu >= torch.cuda.device_count():
            raise RuntimeError(
                f"torch sees {torch.cuda.device_count()} CUDA devices, so {spec.device} can't be "
                "used. Check the driver and that torch is a CUDA build, or use --device cpu."
            )
        if spec.gpu is not None:
            self._device = torch.device("cuda", spec.gpu)
            torch.cuda.init()
        live: Any = spec.live or (
            torch.jit.load(spec.files[0], map_location="cpu").eval(),
            tuple(map(torch.from_numpy, spec.feeds.values())),
            {},
        )
        self.call = call = RepeatableCall(*place_on_device(live, self._device))
        self._timed_call, self._with_values = (call.args, call.kwargs), spec.with_values
        self.reset = call.reset
        self._threads = spec.threads or torch.get_num_threads()
        self._gpu_bytes: int | None = None
        if spec.gpu is not None:
            torch.cuda.reset_peak_memory_stats(self._device)
            self._others_bytes = torch.cuda.memory_allocated(self._device) - self._held_bytes()

    def _held_bytes(self) -> int:
        weights = [*self.call.module.parameters(), *self.call.module.buffers()]
        tensors = weights + flatten(self._timed_call, torch.is_tensor)
        return sum({id(one): one.numel() * one.element_size() for one in tensors}.values())

    def after_first_run(self) -> None:
        """The allocator is the process's, which may also hold other rows and the user's tensors."""
        if self._device.type == "cuda":
            self._gpu_bytes = torch.cuda.max_memory_allocated(self._device) - self._others_bytes

    def run(self) -> object:
        if torch.get_num_threads() != self._threads:  # global, and another row may share it
            torch.set_num_threads(self._threads)
        result = self.call.run()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return result

    def infer(self, feeds: Arrays) -> Arrays:
        call = self.call
        if not feeds:
            call.args, call.kwargs = self._timed_call
        elif self._with_values:
            call.args, call.kwargs = self._with_values(self._timed_call, list(feeds.values()))
        else:
            call.args = tuple(torch.from_numpy(array).to(self._device) for array in feeds.values())
        return to_arrays(self.run())

    def facts(self) -> Json:
        environment = {"torch": str(torch.__version__)}
        facts: Json = {"threads": self._threads, "environment": environment}
        facts["notes"] = self.call.state.notes
        if self._device.type == "cuda":
            environment["gpu"] = torch.cuda.get_device_name(self._device)
            facts["gpu_memory_bytes"] = self._gpu_bytes
            if convolves_in_tf32():
                facts["notes"] += ["cuDNN may run float32 convolutions in TF32, torch's default."]
        return facts


def convolves_in_tf32() -> bool:
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # torch refuses the old flag once a program has used the new ones
        return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")


def deep_copy(module: torch.nn.Module) -> torch.nn.Module:
    """Copy a module. deepcopy alone refuses a computed tensor, such as a pruned weight."""
    computed = {
        id(value): value.detach().clone()
        for inner in module.modules()
        for value in vars(inner).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, computed)


def place_on_device(live: Any, device: torch.device) -> Any:
    """Return the call on `device`. A module that is elsewhere is copied, never moved."""
    module, args, kwargs = live
    if any(tensor.device != device for tensor in (*module.parameters(), *module.buffers())):
        module = deep_copy(module).to(device)
    moved: dict[int, Any] = {}  # one tensor given twice stays one, which attention looks for

    def move(value: Any) -> Any:
        return moved.setdefault(id(value), value.to(device)) if torch.is_tensor(value) else value

    return module, tree_map(move, tuple(args)), tree_map(move, dict(kwargs))


def as_array(tensor: torch.Tensor) -> Array:
    """Convert a tensor for numpy, which has no bfloat16 or quantised types."""
    tensor = (tensor.dequantize() if tensor.is_quantized else tensor).detach().cpu()
    array: Array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return array


def to_arrays(result: object) -> Arrays:
    """Copy a model's result into named arrays. The model may reuse its own tensors."""
    return {name: as_array(t).copy() for name, t in name_tensors(result, torch.is_tensor).items()}

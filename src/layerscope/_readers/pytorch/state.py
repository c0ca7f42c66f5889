"""Restores a user's model, and torch's settings, after the model has run."""

import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import nn

from layerscope._analysis.layers import MAX_DEPTH
from layerscope._base.lock import model_lock
from layerscope._readers.pytorch import internals, nested
from layerscope._worker.torch_call import script_attributes

MAX_COPIED_BYTES = 2**30
"""Parameters beyond this are not copied for safe keeping, as that would double the memory."""
_FRAMES_PER_LAYER = 12
_MODE_NAMES = ("mode", "training", "train", "is_train", "is_training", "train_mode")

_Setting = tuple[Callable[[], object], Callable[[Any], object]]


def _attribute_accessors(owner: object, name: str) -> _Setting:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


_SETTINGS: Sequence[_Setting] = (
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    _attribute_accessors(torch.backends.cudnn, "enabled"),
    _attribute_accessors(torch.backends.cudnn, "benchmark"),
    _attribute_accessors(torch.backends.cudnn, "deterministic"),
    _attribute_accessors(torch.backends.mkldnn, "enabled"),
    (random.getstate, random.setstate),
    (sys.getrecursionlimit, sys.setrecursionlimit),
)


@contextmanager
def preserve_state(
    module: nn.Module, *, train: bool = False, copy_values: bool = True
) -> Iterator[None]:
    """Put `module` in eval or train mode, and afterwards undo whatever the block did to it.

    That covers attributes, hooks, training flags, lazy layers, buffers and parameters, and also
    torch's settings and the random generators. A caller that guards against in-place writes
    itself, or must not use more memory, turns `copy_values` off.
    """
    with ExitStack() as stack:
        stack.enter_context(preserved_globals())
        modules = list(module.modules())
        stack.callback(_snapshot_attributes(modules))
        tensors = _registered_tensors(modules)
        stack.callback(_snapshot_tensors(tensors, _tensors_to_back_up(modules, copy_values)))
        stack.enter_context(preserve_gradients(tensors))
        _replace_lazy_tensors(modules)
        _set_mode(modules, train)
        yield


@contextmanager
def preserved_globals() -> Iterator[None]:
    """Restore torch's settings and the random generators. Other threads wait for the block."""
    with model_lock:
        settings = [(get, put, get()) for get, put in _SETTINGS]
        generators = [(torch.set_rng_state, torch.get_rng_state())]
        if torch.cuda.is_initialized():
            generators.append((torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
        if numpy_random := sys.modules.get("numpy.random"):
            generators.append((numpy_random.set_state, numpy_random.get_state()))
        sys.setrecursionlimit(sys.getrecursionlimit() + _FRAMES_PER_LAYER * MAX_DEPTH)
        try:
            yield
        finally:
            for get, put, value in settings:
                if get() != value:
                    put(value)
            for put, state in generators:
                put(state)


@contextmanager
def preserve_gradients(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Set the tensors' gradients aside, so that a backward pass in the block adds to none."""
    saved = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf]
    for tensor, gradient in saved:
        if gradient is not None:
            tensor.grad = None
    try:
        yield
    finally:
        for tensor, gradient in saved:
            if tensor.grad is not gradient:
                tensor.grad = gradient


def reseed() -> None:
    """Seed the generators in the same way in every process. Use it in `preserved_globals`."""
    torch.default_generator.manual_seed(0)
    random.seed(0)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(0)


def _snapshot_attributes(modules: Sequence[nn.Module]) -> Callable[[], None]:
    saved = [(module, type(module), vars(module).copy()) for module in modules]
    restore_members = nested.snapshot_containers(
        list(chain.from_iterable(state.values() for _, _, state in saved))
    )
    scripted = [
        (module, script_attributes(module))
        for module in modules
        if isinstance(module, torch.jit.ScriptModule)
    ]

    def restore() -> None:
        for module, cls, state in saved:
            if type(module) is not cls:  # a lazy layer changes its class on the first call
                module.__class__ = cls
            attributes = vars(module)  # never emptied, as another thread may be using it
            attributes.update(state)
            if len(attributes) > len(state):
                for name in attributes.keys() - state.keys():
                    del attributes[name]
        restore_members()
        for module, attributes in scripted:
            for name, value in attributes.items():
                internals.set_script_attribute(module, name, value)

    return restore


def _registered_tensors(modules: Sequence[nn.Module]) -> list[torch.Tensor]:
    found = [
        tensor
        for module in modules
        for table in internals.tensor_tables(module)
        for _, tensor in table.items()
    ]
    return [t for t in found if t is not None and not nn.parameter.is_lazy(t)]


def _tensors_to_back_up(modules: Sequence[nn.Module], copy_values: bool) -> list[torch.Tensor]:
    """Choose the tensors to copy, starting with those most likely to be written."""
    # Some layers write to their weights on a change of mode: LoRA merges them in eval().
    switching = [m for m in modules[1:] if type(m).train is not nn.Module.train]
    switching = [m for m in switching if not hasattr(m, "config")]  # a whole Hugging Face model
    tensors = _registered_tensors([inner for module in switching for inner in module.modules()])
    if copy_values:
        plain = [v for m in modules for v in vars(m).values() if type(v) is torch.Tensor]
        owned = _registered_tensors(modules) + plain
        tensors += sorted(owned, key=lambda t: (isinstance(t, nn.Parameter), t.numel()))
    chosen, room = {}, MAX_COPIED_BYTES
    for tensor in tensors:
        if _is_dense(tensor) and id(tensor) not in chosen and tensor.nbytes <= room:
            chosen[id(tensor)] = tensor
            room -= tensor.nbytes
    return list(chosen.values())


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _snapshot_tensors(
    tensors: Sequence[torch.Tensor], copied: Sequence[torch.Tensor]
) -> Callable[[], None]:
    """Return a function that undoes `.data = ...`, `requires_grad_()` and writes to `copied`."""
    saved = [(tensor, tensor.data, tensor.requires_grad) for tensor in tensors]
    values = [(tensor.data, tensor.data.to("cpu", copy=True)) for tensor in copied]

    def restore() -> None:
        for tensor, data, requires_grad in saved:
            if not internals.same_storage(tensor, data):
                tensor.data = data
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
        with torch.inference_mode():
            for data, value in values:
                if data.shape != value.shape or not torch.equal(data.cpu(), value):
                    data.resize_(value.shape).copy_(value)

    return restore


def _replace_lazy_tensors(modules: Sequence[nn.Module]) -> None:
    """Give each lazy layer new tensors, because the first call fills them in place."""
    for module in modules:
        for table in internals.tensor_tables(module):
            for name, tensor in table.items():
                if nn.parameter.is_lazy(tensor):
                    table[name] = type(tensor)(
                        tensor.requires_grad, device=tensor.device, dtype=tensor.dtype
                    )


def _set_mode(modules: Sequence[nn.Module], train: bool) -> None:
    """Switch the mode. A `train` or `eval` that has another job is hidden, from converters too."""
    for module in modules:
        if type(module).train is not nn.Module.train and not _switches_mode(module.train):
            vars(module)["train"] = functools.partial(nn.Module.train, module)
        if type(module).eval is not nn.Module.eval:
            vars(module)["eval"] = functools.partial(nn.Module.eval, module)
    # A frozen script has no flag, and an exported module refuses: their mode is built in.
    if any(getattr(module, "training", train) != train for module in modules):
        with suppress(NotImplementedError):
            modules[0].train(train)


def _switches_mode(train: Callable[..., object]) -> bool:
    """Return whether an overridden `train` takes a mode, as nn.Module's does. Others may train."""
    parameters = inspect.signature(train).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return (
        len(named) == 1 and named[0].name in _MODE_NAMES and not isinstance(named[0].default, str)
    )

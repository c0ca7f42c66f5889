"""Runs a user's model without leaving a trace on it, or on torch."""

import io
import logging
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import Any

import torch

from layerscope._readers.pytorch import internals, nested

MAX_COPIED_BYTES = 2**30
"""Parameters beyond this are not copied for safe keeping, as that would double the memory."""


def _flag(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


_SETTINGS: Sequence[tuple[Callable[[], Any], Callable[[Any], Any]]] = (
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    _flag(torch.backends.cudnn, "enabled"),
    _flag(torch.backends.cudnn, "benchmark"),
    _flag(torch.backends.cudnn, "deterministic"),
    _flag(torch.backends.mkldnn, "enabled"),
    (random.getstate, random.setstate),
)


@contextmanager
def preserve_state(module: Any, *, train: bool = False, copy_values: bool = True) -> Iterator[None]:
    """Put `module` in eval or train mode, and afterwards undo whatever the block did to it.

    That covers attributes, hooks, training flags, lazy layers, buffers and parameters, and also
    torch's settings and the random generators. A caller that guards against in-place writes
    itself, or must not use more memory, turns `copy_values` off.
    """
    modules = list(module.modules())
    with ExitStack() as stack:
        stack.enter_context(preserved_globals())
        stack.callback(_attributes_restorer(modules))
        stack.callback(_tensors_restorer(modules, _at_risk(modules, copy_values)))
        _replace_lazy_tensors(modules)
        _set_mode(modules, train)
        yield


@contextmanager
def preserved_globals() -> Iterator[None]:
    """Restore torch's settings and the random generators of torch, numpy and Python."""
    settings = [(get, put, get()) for get, put in _SETTINGS]
    generators = [(torch.set_rng_state, torch.get_rng_state())]
    if torch.cuda.is_initialized():
        generators.append((torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
    if numpy_random := sys.modules.get("numpy.random"):
        generators.append((numpy_random.set_state, numpy_random.get_state()))
    try:
        yield
    finally:
        for get, put, value in settings:
            if get() != value:
                put(value)
        for put, state in generators:
            put(state)


@contextmanager
def gradients_kept(tensors: Sequence[Any]) -> Iterator[None]:
    """Set the tensors' gradients aside, so that a backward pass in the block adds to none."""
    saved = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf]
    for tensor, _ in saved:
        tensor.grad = None
    try:
        yield
    finally:
        for tensor, gradient in saved:
            tensor.grad = gradient


def reseed() -> None:
    """Give every process the same random numbers from here. Use it under `preserved_globals`."""
    torch.default_generator.manual_seed(0)
    random.seed(0)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(0)


@contextmanager
def quiet() -> Iterator[None]:
    """Drop warnings, log lines and prints, which would get mixed into a report."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def _attributes_restorer(modules: Sequence[Any]) -> Callable[[], None]:
    saved = [(module, type(module), vars(module).copy()) for module in modules]
    restore_members = nested.restorer([value for *_, state in saved for value in state.values()])
    scripted = [
        (module, internals.script_attributes(module))
        for module in modules
        if isinstance(module, torch.jit.ScriptModule)
    ]

    def restore() -> None:
        for module, cls, state in saved:
            if type(module) is not cls:  # a lazy layer changes its class on the first call
                module.__class__ = cls
            vars(module).clear()
            vars(module).update(state)
        restore_members()
        for module, attributes in scripted:
            for name, value in attributes.items():
                internals.set_script_attribute(module, name, value)

    return restore


def _own_tensors(modules: Sequence[Any]) -> list[Any]:
    found = [
        tensor
        for module in modules
        for table in internals.tensor_tables(module)
        for _, tensor in table.items()
    ]
    return [t for t in found if t is not None and not torch.nn.parameter.is_lazy(t)]


def _at_risk(modules: Sequence[Any], copy_values: bool) -> list[Any]:
    """The tensors whose values are to be copied, the likeliest to be written first."""
    # Some layers write to their weights on a change of mode: LoRA merges them in eval().
    switching = [m for m in modules[1:] if type(m).train is not torch.nn.Module.train]
    switching = [m for m in switching if not hasattr(m, "config")]  # a whole Hugging Face model
    tensors = _own_tensors([inner for module in switching for inner in module.modules()])
    if copy_values:
        plain = [v for m in modules for v in vars(m).values() if type(v) is torch.Tensor]
        owned = _own_tensors(modules) + plain
        tensors += sorted(owned, key=lambda t: (isinstance(t, torch.nn.Parameter), t.numel()))
    chosen, room = {}, MAX_COPIED_BYTES
    for tensor in tensors:
        if _is_dense(tensor) and id(tensor) not in chosen and tensor.nbytes <= room:
            chosen[id(tensor)] = tensor
            room -= tensor.nbytes
    return list(chosen.values())


def _is_dense(tensor: Any) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _tensors_restorer(modules: Sequence[Any], copied: Sequence[Any]) -> Callable[[], None]:
    """Undoes `tensor.data = ...` and `requires_grad_()` anywhere, and writes to the `copied`."""
    saved = [(tensor, tensor.data, tensor.requires_grad) for tensor in _own_tensors(modules)]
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


def _replace_lazy_tensors(modules: Sequence[Any]) -> None:
    """A lazy tensor is filled in place on the first call, so the layer gets a spare to fill."""
    for module in modules:
        if internals.is_lazy_module(module):
            for table in internals.tensor_tables(module):
                for name, tensor in table.items():
                    if torch.nn.parameter.is_lazy(tensor):
                        table[name] = type(tensor)(
                            tensor.requires_grad, device=tensor.device, dtype=tensor.dtype
                        )


def _set_mode(modules: Sequence[Any], train: bool) -> None:
    # A frozen script has no flag, and an exported module refuses: their mode is built in.
    if any(getattr(module, "training", train) != train for module in modules):
        with suppress(NotImplementedError):
            modules[0].train(train)

"""Captures a PyTorch model for a converter, as TorchScript or with torch.export."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.nn import Module

from layerscope import _readers
from layerscope._readers.pytorch import nested
from layerscope._readers.pytorch.live import inference
from layerscope._readers.pytorch.state import preserve_state
from layerscope._request import Array, Loaded
from layerscope._worker.adapters.torch import place_on_device
from layerscope._worker.nesting import flatten

_FROZEN_BRANCHES = (
    "The model was traced, and it turns tensors into Python values. What it decided on this "
    "input is fixed in the converted model, which may be wrong on others."
)


class Flat(Module):  # type: ignore[misc]
    """Takes the model's feeds as positional tensors, and gives a tensor or a tuple of them.

    With `half` the model computes in float16, between inputs and outputs that stay float32.
    With `copies` it gets copies of the inputs, since it writes to them.
    """

    def __init__(self, model: Module, call: Any, half: bool = False, copies: bool = False) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).half() if half else model
        self.training = False
        self.call, self._half, self.copies = call, half, copies

    @property
    def is_plain(self) -> bool:
        """Whether the model itself can be called with the feeds."""
        args, kwargs = self.call
        direct = all(torch.is_tensor(item) and item.dtype != torch.bfloat16 for item in args)
        return direct and not (kwargs or self._half or self.copies)

    def forward(self, *inputs: Tensor) -> object:
        given = iter(inputs)
        args, kwargs = nested.map_tensors(lambda like: self._input(next(given), like), self.call)
        results = flatten(self.model(*args, **kwargs), torch.is_tensor)
        narrow = (torch.bfloat16, torch.float16) if self._half else (torch.bfloat16,)
        results = [item.float() if item.dtype in narrow else item for item in results]
        return results[0] if len(results) == 1 else tuple(results)

    def _input(self, tensor: Tensor, like: Tensor) -> Tensor:
        dtype = torch.float16 if self._half and like.is_floating_point() else like.dtype
        if tensor.dtype != dtype:
            return tensor.to(dtype)
        return tensor.clone() if self.copies else tensor


@contextmanager
def flat_call(loaded: Loaded, half: bool = False) -> Iterator[tuple[Flat, tuple[Tensor, ...]]]:
    """Yield the model on the CPU with its inputs, and restore the user's module afterwards."""
    inputs = tensors(_readers.feeds(loaded))
    with inference(loaded) as live, torch.no_grad():
        torch.backends.mha.set_fastpath_enabled(False)  # no converter knows its fused operators
        module, args, kwargs = place_on_device(live, torch.device("cpu"))
        copies = _writes_inputs(Flat(module, (args, kwargs)), inputs)
        yield Flat(module, (args, kwargs), half, copies), inputs


def _writes_inputs(flat: Flat, inputs: Sequence[Tensor]) -> bool:
    """Return whether the model changes its inputs, which a converted file must not do."""
    given = [tensor.clone() for tensor in inputs]
    with preserve_state(flat.model):
        flat(*given)
    return not all(map(torch.equal, given, inputs))


def tensors(feeds: Mapping[str, Array]) -> tuple[Tensor, ...]:
    return tuple(torch.from_numpy(array.copy()) for array in feeds.values())


def trace_module(flat: Flat, inputs: Sequence[Tensor]) -> tuple[Module, tuple[str, ...]]:
    """Return the trace, and a warning if it may be right for this input only."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", torch.jit.TracerWarning)
        module = torch.jit.trace(flat, tuple(inputs), check_trace=False, strict=False)
    if not any("Converting a tensor to a" in str(item.message) for item in caught):
        return module, ()
    return module, frozen_branches(flat, inputs)


def frozen_branches(flat: Flat, inputs: Sequence[Tensor]) -> tuple[str, ...]:
    """Return a warning if the model reads values. The tracer also warns of shapes, too often."""

    class ValueMonitor(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        seen = False

        def __torch_function__(
            self, function: Any, _: object, args: Any = (), kwargs: Any = None
        ) -> object:
            names = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy")
            self.seen |= getattr(function, "__name__", "") in names
            return function(*args, **kwargs or {})

    with ValueMonitor() as monitor:
        flat(*inputs)
    return (_FROZEN_BRANCHES,) if monitor.seen else ()


def script_module(flat: Flat, inputs: Sequence[Tensor]) -> tuple[Module, tuple[str, ...]]:
    """Scripting keeps the model's branches, so tracing is only for what it can't compile.

    A model that takes plain tensors keeps its own signature and the form of its outputs.
    """
    with suppress(Exception):
        inner = torch.jit.script(flat.model).eval()
        wrapped = Flat(inner, flat.call, copies=flat.copies)
        module = inner if flat.is_plain else trace_module(wrapped, inputs)[0]
        module(*(tensor.clone() for tensor in inputs))
        return module, ()
    return trace_module(flat, inputs)


def export_program(flat: Flat, inputs: Sequence[Tensor]) -> ExportedProgram:
    if isinstance(flat.model, torch.jit.ScriptModule):
        from torch._export.converter import TS2EPConverter

        return TS2EPConverter(trace_module(flat, inputs)[0], tuple(inputs), {}).convert()
    # Inside a wrapper, a program that was loaded from a .pt2 file would lose its module paths.
    bare = isinstance(flat.model, torch.fx.GraphModule) and flat.is_plain
    return torch.export.export(flat.model if bare else flat, tuple(inputs), strict=False)


def script_content(module: Module) -> object:
    """Return a script's cache key. Freezing inlines it, so its code and constants are enough."""
    try:
        frozen = torch.jit.freeze(module, optimize_numerics=False)
        code, constants = frozen.code_with_constants
    except Exception:
        return module  # which the cache never matches
    has_state = "self." in code
    return module if has_state else [code, tensor_contents(constants.const_mapping)]


def program_content(program: ExportedProgram) -> object:
    """Return a program's cache key: its graphs, module paths, weights and constants."""
    graphs = [item for item in program.graph_module.modules() if hasattr(item, "graph")]
    stacks = [
        node.meta.get("nn_module_stack") or {} for item in graphs for node in item.graph.nodes
    ]
    return [
        [item.code for item in graphs],
        [[str(path) for path, _ in stack.values()] for stack in stacks],
        [[spec.arg.name, spec.target] for spec in program.graph_signature.input_specs],
        tensor_contents(program.state_dict),
        tensor_contents(program.constants),
    ]


def tensor_contents(values: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: _content(value) for name, value in values.items()}


def _content(value: Tensor) -> object:
    plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    if not plain or value.is_quantized:
        return value
    data = value.detach().contiguous().reshape(-1).clone().view(torch.uint8).numpy()
    return [str(value.dtype), list(value.shape), list(value.stride()), data]


def input_types(inputs: Sequence[Tensor]) -> list[object]:
    return [[str(tensor.dtype), list(tensor.shape)] for tensor in inputs]

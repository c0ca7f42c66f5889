"""Holds every use of torch's private API, so that a new release can break only this file."""

import functools
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from layerscope._base.errors import LayerscopeError, install_command
from layerscope._records import Shape
from layerscope._worker.torch_call import script_attributes

try:
    from torch.utils._python_dispatch import (
        TorchDispatchMode,
        _disable_current_modes,
        _get_current_dispatch_mode_stack,
    )

    _make_wrapper = torch.Tensor._make_wrapper_subclass
    _has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    _no_torch_function = torch._C._disabled_torch_function_impl
    _storage_id = torch._C._storage_address
    _forbid_writing = torch._C._set_throw_on_mutable_data_ptr
    _is_alias = torch._C._is_alias_of
    _count_modes = torch._C._len_torch_dispatch_stack
    _count_function_modes = torch._C._len_torch_function_stack
    _is_autocast_on = torch._C._is_any_autocast_enabled
    pop_mode, push_mode = torch._C._pop_torch_dispatch_stack, torch._C._push_on_torch_dispatch_stack
    _HigherOrderOperator = torch._ops.HigherOrderOperator
except (ImportError, AttributeError) as error:
    raise LayerscopeError(
        f"layerscope can't follow the operators of torch {torch.__version__} ({error}). "
        f"Install a release that it supports with {install_command('torch')} -c constraints.txt"
    ) from error


Operator: TypeAlias = torch._ops.OperatorBase

SCOPE_MARKER = "layerscope.scope"
CALL_WITH_HOOKS = "_call_impl"
NO_MEMORY = "Cannot access data pointer"  # torch's own words, where it takes none of ours
_NO_VALUES = "The tensor has no values"
_forbid_access = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)  # from 2.14
_PLAIN = (nn.Parameter, torch.Tensor)


class OperatorMode(TorchDispatchMode):  # type: ignore[misc]
    """While entered, every operator goes to the subclass's `__torch_dispatch__`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler, which takes seconds

    def is_active(self) -> bool:
        """Return whether this thread's operators come to this mode."""
        return self in _get_current_dispatch_mode_stack()


def is_plain_dispatch() -> bool:
    """Return whether operators reach our mode unchanged: no autograd, autocast or other mode."""
    return _count_modes() == 1 and not (
        torch.is_grad_enabled() or _is_autocast_on() or _count_function_modes()
    )


class Storageless(torch.Tensor):  # type: ignore[misc]
    """A tensor that has a shape, strides, a dtype and a device, and no memory."""

    __torch_function__ = _no_torch_function


def storageless(
    cls: type, shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Make a tensor with no memory. C++ code that reads it gets an error, not a null pointer."""
    tensor = _make_wrapper(cls, shape, strides, 0, None, dtype, torch.strided, device)
    if _forbid_access:
        # torch's own operators read integers so: lengths and split points.
        _forbid_access(_storage_id(tensor), NO_MEMORY if dtype.is_floating_point else _NO_VALUES)
    else:
        _forbid_writing(tensor)
    return tensor


class Schema(NamedTuple):
    name: str  # such as "aten.add_"
    arguments: tuple[str, ...]
    defaults: Mapping[str, object]
    written: tuple[str, ...]  # the arguments that it changes in place
    aliases: tuple[str | None, ...]  # for each result, the argument whose storage it shares
    composite: bool  # defined in terms of other operators
    higher_order: bool
    tags: frozenset[str]


def schema(operator: Operator) -> Schema:
    if isinstance(operator, _HigherOrderOperator):
        return Schema(f"higher_order.{operator.name()}", (), {}, (), (), False, True, frozenset())
    native = operator._schema
    shared = [argument for argument in native.arguments if argument.alias_info]

    def source(result: torch.Argument) -> str | None:
        if not result.alias_info or not shared:
            return None
        same = [a for a in shared if a.alias_info.before_set == result.alias_info.before_set]
        return str((same or shared)[0].name)

    try:
        composite = _has_kernel(operator.name(), "CompositeImplicitAutograd")
    except RuntimeError:  # TorchScript's own operators are not in the dispatcher
        composite = False
    return Schema(
        name=native.name.replace("::", "."),
        arguments=tuple(argument.name for argument in native.arguments),
        defaults={a.name: a.default_value for a in native.arguments if a.has_default_value()},
        written=tuple(argument.name for argument in shared if argument.alias_info.is_write),
        aliases=tuple(map(source, native.returns)),
        composite=composite,
        higher_order=False,
        tags=frozenset(tag.name for tag in operator.tags),
    )


def decompose(operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Run a composite operator by its C++ definition, as it would have been with autograd on."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that is equal for live tensors that share memory."""
    try:
        return int(_storage_id(tensor))
    except RuntimeError:  # sparse and oneDNN tensors have no storage
        return id(tensor)


def same_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(_is_alias(first, second))


def tensor_tables(module: nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """Return a module's own parameters and buffers by name, for reading or changing."""
    return module._parameters, module._buffers


def children(module: nn.Module) -> list[tuple[str, nn.Module | None]]:
    """Return pairs of name and child. A child may be None."""
    return list(module._modules.items())


def forward_hooks(module: nn.Module) -> list[object]:
    state = vars(module)
    before, after = state.get("_forward_pre_hooks"), state.get("_forward_hooks")
    return [*(before or {}).values(), *(after or {}).values()] if before or after else []


def global_forward_hooks() -> list[object]:
    hooks = nn.modules.module
    return [*hooks._global_forward_pre_hooks.values(), *hooks._global_forward_hooks.values()]


def class_name(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", "ScriptModule"))
    return type(uncompiled(module)).__name__


@contextmanager
def allow_subclass_construction() -> Iterator[None]:
    """Let `MyTensor(...)` work under a mode, where torch refuses it, by pausing the mode."""

    def construct(cls: type, *args: object, **kwargs: object) -> object:
        with nullcontext() if cls is torch.Tensor else _disable_current_modes():
            return torch._C.TensorBase.__new__(cls, *args, **kwargs)

    torch.Tensor.__new__ = staticmethod(construct)
    try:
        yield
    finally:
        del torch.Tensor.__new__


def as_parameter(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    tensor._is_param = True  # makes it an instance of Parameter, whatever its class
    return tensor.requires_grad_(requires_grad)


def memory_key(tensor: torch.Tensor) -> object:
    """Return a key that is equal for tensors that hold the same memory."""
    plain = type(tensor) in _PLAIN and tensor.layout is torch.strided
    address = tensor.data_ptr() if plain and not tensor.is_meta else 0
    return (address, tensor.numel()) if address else id(tensor)


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the plain tensors inside a tensor subclass, such as torchao's."""
    if type(tensor) in _PLAIN or not hasattr(tensor, "__tensor_flatten__"):
        return []
    parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [inner for part in parts for inner in inner_tensors(part) or [part]]


@contextmanager
def disable_fusion() -> Iterator[None]:
    """Stop TorchScript and torch.compile from fusing operators, which would hide them."""
    with ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def set_script_attribute(module: nn.Module, name: str, value: object) -> None:
    module._c.setattr(name, value)


def script_method(module: nn.Module, name: str) -> torch.ScriptMethod:
    return module._c._get_method(name)


def run_script_graph(graph: torch.Graph, module: nn.Module, args: Sequence[object]) -> object:
    return torch._C._create_function_from_graph("forward", graph)(module._c, *args)


@functools.cache
def _marker_library() -> torch.library.Library:
    """Define the marker operator. It exists for as long as the returned object does."""
    library = torch.library.Library("layerscope", "FRAGMENT")
    library.define("scope(str? path, Tensor[] tensors) -> ()", alias_analysis="CONSERVATIVE")
    library.impl("scope", lambda path, tensors: None, "CompositeExplicitAutograd")
    return library


def insert_marker(graph: torch.Graph, path: str | None, values: Iterable[torch.Value]) -> None:
    """Add a SCOPE_MARKER to a TorchScript graph, with those of `values` that are tensors."""
    _marker_library()
    tensors = [value for value in values if value.type().kind() == "TensorType"]
    listed = graph.insertNode(graph.create("prim::ListConstruct", tensors)).output()
    listed.setType(torch._C.ListType.ofTensors())
    graph.insertNode(graph.create("layerscope::scope", [graph.insertConstant(path), listed], 0))


def is_frozen(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and not module._c.hasattr("training")


def module_of_program(program: torch.export.ExportedProgram) -> nn.Module:
    """Return an exported program's module, without its guards, which are code from the file."""
    if "check_guards" in inspect.signature(program.module).parameters:
        return program.module(check_guards=False)
    return program.module()


def is_exported(module: nn.Module) -> bool:
    return hasattr(module, "_in_spec") and hasattr(module, "range_constraints")


def is_subgraph(module: nn.Module, child: nn.Module | None) -> bool:
    """Return whether `child` is part of an exported program's code, and not a layer."""
    if "_in_spec" not in vars(module):
        return False
    return isinstance(child, torch.fx.GraphModule) or type(child).__name__ == "GuardsFn"


def has_fixed_mode(module: nn.Module) -> bool:
    return is_exported(module) or is_frozen(module)


def flat_arguments(module: nn.Module, args: object, kwargs: object) -> Any:
    """Flatten a call of an exported module to the placeholders of its graph."""
    return torch.fx._pytree.tree_flatten_spec((args, kwargs), module._in_spec)


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module inside torch.compile's wrapper."""
    while type(module).__name__ == "OptimizedModule":
        module = module._orig_mod
    return module


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def shape(tensor: torch.Tensor) -> Shape | None:
    try:
        return None if tensor.is_nested else tuple(tensor.shape)
    except RuntimeError:  # a lazy parameter has none yet
        return None


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._base


def adopt_layout(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give one storageless tensor the shape and strides of another, in place."""
    with torch._C._DisableTorchDispatch():
        tensor.data = other


def stored_values(tensor: torch.Tensor) -> int | None:
    """Return the number of values that a sparse tensor stores, or None for a dense one."""
    if tensor.layout is torch.strided or tensor.is_mkldnn:
        return None
    return int((tensor._values() if tensor.is_sparse else tensor.values()).numel())


def sparse_bytes(tensor: torch.Tensor) -> int | None:
    """Return the size of a sparse tensor's values and indices, or None for a dense one."""
    if tensor.layout is torch.strided or tensor.is_mkldnn or tensor.is_nested:
        return None
    with _disable_current_modes():
        if tensor.is_sparse:
            parts = tensor._values(), tensor._indices()
            return sum(part.nbytes for part in parts)
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            indices = tensor.crow_indices(), tensor.col_indices()
        else:
            indices = tensor.ccol_indices(), tensor.row_indices()
        return sum(part.nbytes for part in (tensor.values(), *indices))


def is_packed(value: object) -> bool:
    """Return whether this is the opaque object that holds a quantised layer's weights."""
    if not isinstance(value, torch.ScriptObject):
        return False
    return value._type().qualified_name().split(".")[-2:-1] in (["quantized"], ["rnn"])


def unpack_weights(packed: torch.ScriptObject) -> dict[str, torch.Tensor]:
    """Return the weights and biases of a packed object, without scales and zero points."""
    kind = packed._type().name()
    if kind == "EmbeddingPackedParamsBase":
        return {"weight": torch.ops.quantized.embedding_bag_unpack(packed)}
    if kind == "CellParamsBase":
        _, biases, _, _, layers = packed.__getstate__()[0]
        matrices = {
            f"weight_{n}": unpack_weights(layer)["weight"] for n, layer in enumerate(layers)
        }
        biases = biases or [unpack_weights(layer).get("bias") for layer in layers]
        return matrices | {f"bias_{n}": b for n, b in enumerate(biases) if b is not None}
    weight, bias = packed.unpack() if "Conv" in kind else torch.ops.quantized.linear_unpack(packed)
    if not weight.is_quantized:
        weight = weight.half()  # stored in 16 bits, and widened on the way out
    return {"weight": weight.detach()} | ({} if bias is None else {"bias": bias.detach()})


def unregistered_weights(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Return a module's packed weights, and the constants of a frozen script."""
    state: Mapping[str, object] = vars(module)
    if isinstance(module, torch.jit.ScriptModule):
        state = _frozen_constants(module) if is_frozen(module) else script_attributes(module)
    elif torch.ScriptObject not in map(type, state.values()):
        return []
    found = []
    for name, value in state.items():
        if is_packed(value):
            prefix = "" if name in ("_packed_params", "_packed_weight", "param") else f"{name}."
            found += [(prefix + part, tensor) for part, tensor in unpack_weights(value).items()]
        elif isinstance(value, torch.Tensor) and is_frozen(module) and value.dim():
            found.append((name, value))
    return found


def _frozen_constants(module: nn.Module) -> dict[str, object]:
    outputs = [node.output() for node in module.graph.findAllNodes("prim::Constant")]
    kept = [v for v in outputs if v.uses() and v.type().kind() in ("TensorType", "ClassType")]
    constants = {value.debugName().removeprefix("self."): value.toIValue() for value in kept}
    reordered = module.graph.findAllNodes("prim::ConstantMKLDNNTensor")
    return constants | {node.output().debugName(): node.t("value") for node in reordered}


def packed_owner(path: str) -> str:
    """Return the layer that owns `path`, if `path` names a holder of packed weights."""
    if "_packed_params" not in path and "_all_weight_values" not in path:
        return path
    return re.sub(r"(^|\.)(_packed_params|_all_weight_values)\b.*", "", path)

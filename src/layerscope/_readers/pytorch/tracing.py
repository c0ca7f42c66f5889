"""Records one call of a model: the forward pass, then the backward pass or a decoding step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import nn

from layerscope._base.errors import LayerscopeError, describe
from layerscope._base.silence import silence
from layerscope._readers.pytorch import (
    calls,
    decoding,
    internals,
    nested,
    outside,
    programs,
    shape_only,
    weights,
)
from layerscope._readers.pytorch.calls import ModelCall
from layerscope._readers.pytorch.failures import ForwardError, forward_error
from layerscope._readers.pytorch.recorder import UNOWNED_PREFIX, Recorder, drop_unused_outputs
from layerscope._readers.pytorch.scopes import NamedModule, Scopes, list_modules, track_calls
from layerscope._readers.pytorch.shortcuts import shortcut_forward
from layerscope._readers.pytorch.state import preserve_gradients, preserve_state, reseed
from layerscope._records import Backward, Graph, Op, Shape, Tensor, Weight
from layerscope._request import Loaded

_UNREGISTERED = (
    "The model uses {:,} parameters that none of its modules holds, so they are not in its totals. "
    "Make layers in __init__, and keep them in an nn.ModuleList and not in a plain list."
)


def module_of(loaded: Loaded) -> nn.Module:
    if loaded.module is None:
        raise LayerscopeError(
            f"{loaded.name} can't be opened as TorchScript, so it can be timed but not counted. "
            "Use layerscope bench on it, or give the model that it was converted from."
        )
    return loaded.module


def is_on_meta(module: nn.Module) -> bool:
    return any(weight.tensor.is_meta for weight in weights.module_tensors(list_modules(module)))


def has_untraceable_readers(layers: Sequence[NamedModule]) -> bool:
    """Return whether a user's hook or a script could read values without any operator."""
    hooks = internals.global_forward_hooks()
    scripts: set[str | None] = set()
    for path, parent, module in layers:
        hooks += internals.forward_hooks(module)
        if isinstance(module, torch.jit.ScriptModule):
            if parent not in scripts and programs.reads_memory(module):
                return True
            scripts.add(path)
    homes = {str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks}
    return bool(homes - {"torch", "transformers"})


def _count_unregistered_parameters(ops: Sequence[Op]) -> int:
    """Count the parameters that no module holds. Copies only initialise a temporary layer."""
    used = {
        tensor.name: math.prod(tensor.shape or ())
        for op in ops
        for tensor in op.inputs
        if tensor.role == "weight" and tensor.name.startswith(UNOWNED_PREFIX) and op.kind != "copy"
    }
    return sum(used.values())


def _parameter_shapes(records: Sequence[Weight]) -> dict[str, Shape]:
    return {weight.name: weight.shape for weight in records if not weight.buffer}


class Tracer:
    """Records one call. With `shape_only`, it raises NeedsValues if shapes are not enough.

    `gradients` turns autograd on in eval mode, for a forward pass that takes a gradient.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        shape_only: bool,
        train: bool = False,
        gradients: bool = False,
        layers: Sequence[NamedModule] = (),
    ) -> None:
        self.module, self.shape_only, self.train = module, shape_only, train
        self.layers = layers or list_modules(module)
        self._gradients = train or gradients
        self.scopes = Scopes(self.layers)
        self.recorder = Recorder(self.scopes, shape_only=shape_only)

    def graph(self, call: ModelCall, *, values: bool = False, decode: bool = True) -> Graph:
        with self._instrument_model(call):
            if weights.has_lazy_tensors(self.layers):
                self._initialize_lazy_layers(call)
            graph = self._trace(call, values)
            if self._has_new_weights(graph):
                self._start_again()
                graph = self._trace(call, values)
            if decode and not self.train:
                graph = decoding.add_decode_step(
                    graph, self.module, self._copy_inputs(call), self.recorder
                )
        return graph

    def _trace(self, call: ModelCall, values: bool) -> Graph:
        tensors = weights.module_tensors(self.layers)
        listed = weights.weight_records(tensors, self.layers, values=values)
        self._substitute_weights(tensors)
        return replace(self._forward(call), weights=listed)

    @contextmanager
    def _instrument_model(self, call: ModelCall) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(silence())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(
                preserve_state(self.module, train=self.train, copy_values=not self.shape_only)
            )
            stack.callback(nested.snapshot_containers([*call.args, *call.kwargs.values()]))
            stack.enter_context(internals.disable_fusion())
            stack.callback(self.recorder.close)
            torch.set_grad_enabled(self._gradients)
            torch.backends.mha.set_fastpath_enabled(False)  # it would hide the layers inside
            reseed()
            self._track_layers(self.layers)
            yield

    def _track_layers(self, layers: Sequence[NamedModule]) -> None:
        for layer in layers:
            forward = shortcut_forward(layer.module, self.recorder) if self.shape_only else None
            track_calls(
                self.scopes, layer, forward or programs.traceable_forward(layer, self.scopes)
            )

    def _initialize_lazy_layers(self, call: ModelCall) -> None:
        """Call the model once, so that creating lazy weights is not counted as its work."""
        inputs = self._copy_inputs(call)
        with torch.set_grad_enabled(self._gradients and not self.train), self.recorder.recording():
            self._call(inputs)
        self._start_again()

    def _start_again(self) -> None:
        """Forget the last call, and follow the layers that it added to the model."""
        known, self.layers = set(self.scopes.types), list_modules(self.module)
        added = [layer for layer in self.layers if layer.path not in known]
        self.scopes.add_layers(added)
        self._track_layers(added)
        self.scopes.reset()
        self.recorder.forget_tensors()

    def _has_new_weights(self, graph: Graph) -> bool:
        """Return whether the call created parameters, or gave empty ones their size."""
        is_suspect = graph.warnings or self.recorder.unowned_leaves
        if not is_suspect and all(all(weight.shape) for weight in graph.weights):
            return False  # it used no unregistered parameter, and had no empty one
        layers = list_modules(self.module)
        now = weights.weight_records(weights.module_tensors(layers), layers, values=False)
        return _parameter_shapes(now) != _parameter_shapes(graph.weights)

    def _substitute_weights(self, tensors: Sequence[weights.ModuleTensor]) -> None:
        """Replace the meta tensors, and the tensors that would receive a gradient."""
        substitutes = {
            id(weight.tensor): self._make_substitute(weight)
            for weight in tensors
            if weight.tensor.is_meta or (self.train and weight.tensor.requires_grad)
        }
        for layer in self.layers if substitutes else ():
            for table in internals.tensor_tables(layer.module):
                for name, tensor in list(table.items()):
                    if id(tensor) in substitutes:
                        table[name] = substitutes[id(tensor)]
        self.scopes.weight_names = {
            id(substitutes.get(id(weight.tensor), weight.tensor)): weight.name for weight in tensors
        }

    def _make_substitute(self, weight: weights.ModuleTensor) -> torch.Tensor:
        tensor = weight.tensor
        if self.shape_only:
            substitute = shape_only.tensor_like(tensor)
        else:
            substitute = weights.random_values(weight) if tensor.is_meta else tensor.detach()
        return (
            substitute
            if weight.buffer
            else internals.as_parameter(substitute, tensor.requires_grad)
        )

    def _copy_inputs(self, call: ModelCall) -> ModelCall:
        """Copy the call's tensors. Integers and masks keep their values, as models read them."""

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if self.shape_only and (tensor.is_meta or tensor.is_floating_point()):
                fresh = shape_only.tensor_like(tensor, device)
            elif tensor.is_inference():
                fresh = tensor.clone()
            else:
                fresh = tensor.detach()
            return made.setdefault(id(tensor), fresh.requires_grad_(tensor.requires_grad))

        made: dict[int, torch.Tensor] = {}
        device = calls.input_device_and_dtype(self.module)[0]
        return ModelCall(*nested.map_tensors(copy, tuple(call)))

    def _forward(self, given: ModelCall) -> Graph:
        call, recorder = self._copy_inputs(given), self.recorder
        named = {id(t): (name, t) for name, t in reversed(calls.named_inputs(self.module, call))}
        inputs = [recorder.declare(t, name, "activation") for name, t in named.values()][::-1]
        saved: list[Tensor] = []
        monitor = nullcontext() if self.shape_only else outside.ExitMonitor(recorder)
        with recorder.recording() as ops, self._record_saved_tensors(saved), monitor:
            result = self._call(call)
        outputs = tuple(map(recorder.record_of, nested.tensors(result)))
        if not self.shape_only:
            ops += list(outside.find_outside_writes(ops, outputs))
        modules = tuple(self.scopes.modules())  # before a checkpointed layer runs again
        backward = None
        if self.train:
            made = {t.name: t for t in (*inputs, *(t for op in ops for t in op.outputs))}
            kept = {tensor.base or tensor.name for tensor in saved if tensor.role == "activation"}
            backward = Backward(
                self._backward(result), tuple(t for n, t in made.items() if n in kept)
            )
        kept_ops = drop_unused_outputs(ops, outputs)
        graph = Graph("", "pytorch", kept_ops, tuple(inputs), outputs, (), modules, backward)
        unregistered = _count_unregistered_parameters(kept_ops)
        return (
            replace(graph, warnings=(_UNREGISTERED.format(unregistered),))
            if unregistered
            else graph
        )

    @contextmanager
    def _record_saved_tensors(self, saved: list[Tensor]) -> Iterator[None]:
        def pack(tensor: torch.Tensor) -> torch.Tensor:
            saved.append(self.recorder.record_of(tensor))
            return tensor.detach()

        with ExitStack() as stack:
            if self.train:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t))
            yield

    def _backward(self, result: object) -> tuple[Op, ...]:
        """Record the backward pass from the model's loss, or else from all of its outputs."""
        loss = result.get("loss") if isinstance(result, dict) else None
        roots = [t for t in nested.tensors(result if loss is None else loss) if t.requires_grad]
        with (
            preserve_gradients(self.recorder.unowned_leaves),
            self.recorder.recording() as ops,
        ):
            try:
                torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
            except Exception as error:
                raise ForwardError(
                    f"The model's backward pass raised {describe(error)}. Leave out --train."
                ) from error
        return tuple(ops)

    def _call(self, call: ModelCall) -> object:
        try:
            return self.module(*call.args, **call.kwargs)
        except LayerscopeError:
            raise
        except (Exception, SystemExit) as error:
            inputs = calls.describe_inputs(self.module, call, dtypes=True)
            raise forward_error(error, self.recorder, inputs, self.train) from error

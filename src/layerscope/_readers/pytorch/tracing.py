"""One recorded run of a model: its forward pass, and the backward pass or a decoding step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from layerscope._base.errors import LayerscopeError, describe
from layerscope._readers.pytorch import (
    calls,
    decoding,
    internals,
    nested,
    programs,
    shape_only,
    weights,
)
from layerscope._readers.pytorch.calls import Call
from layerscope._readers.pytorch.recorder import UNHELD, Recorder, without_leftovers
from layerscope._readers.pytorch.scopes import Place, Scopes, places, watch
from layerscope._readers.pytorch.state import gradients_kept, preserve_state, quiet, reseed
from layerscope._records import Backward, Graph, Op, Tensor
from layerscope._request import Loaded

_STRAYS = (
    "The model uses {:,} parameters that none of its modules holds, so they are not in its totals. "
    "Make layers in __init__, and keep them in an nn.ModuleList and not in a plain list."
)


class ForwardError(LayerscopeError):
    """The model itself raised."""


def module_of(loaded: Loaded) -> Any:
    if loaded.module is None:
        raise LayerscopeError(
            f"{loaded.name} can't be opened as TorchScript, so it can be timed but not counted. "
            "Use layerscope bench on it, or give the model that it was converted from."
        )
    return loaded.module


def is_on_meta(module: Any) -> bool:
    return any(one.tensor.is_meta for one in weights.held(places(module)))


def is_watched(layers: Sequence[Place]) -> bool:
    """Whether something would look at the values unseen: a user's own hook, or a script."""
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


def progress(module: Any, call: Call) -> float:
    """How many operators run on these inputs before one rejects them; infinity if none does."""
    on_meta = is_on_meta(module)
    if on_meta or not is_watched(places(module)):
        try:
            return _progress(Run(module, shape_only=True), call)
        except shape_only.NeedsValues as error:
            if not error.__cause__:
                return math.inf
            if on_meta:
                return 0
    return _progress(Run(module, shape_only=False), calls.filled(module, call))


def _progress(run: "Run", call: Call) -> float:
    try:
        run.graph(call, decode=False)
    except ForwardError as error:
        if not isinstance(
            error.__cause__, shape_only.UnseenError
        ):  # which is no fault of the inputs
            return len(run.recorder.ops)
    return math.inf


def _stray_parameters(ops: Sequence[Op]) -> int:
    """A layer that forward makes and drops only has its weights filled, which is a copy."""
    used = {
        tensor.name: math.prod(tensor.shape or ())
        for op in ops
        for tensor in op.inputs
        if tensor.role == "weight" and tensor.name.startswith(UNHELD) and op.kind != "copy"
    }
    return sum(used.values())


class Run:
    """Used once. A `shape_only` run raises NeedsValues where shapes are not enough."""

    def __init__(
        self, module: Any, *, shape_only: bool, train: bool = False, layers: Sequence[Place] = ()
    ) -> None:
        self.module, self.shape_only, self.train = module, shape_only, train
        self.layers = layers or places(module)
        self._originals: list[Any] = []
        self.scopes = Scopes(self.layers)
        self.recorder = Recorder(self.scopes, shape_only=shape_only)

    def graph(self, call: Call, *, values: bool = False, decode: bool = True) -> Graph:
        with self._prepared(call):
            if any(map(internals.is_lazy_module, (place.module for place in self.layers))):
                self._initialise(call)
            held = weights.held(self.layers)
            listed = weights.listed(held, self.layers, values=values)
            self._originals = [one.tensor for one in held]
            self._stand_in(held)
            graph = replace(self._forward(call), weights=listed)
            if decode and not self.train:
                graph = decoding.with_step(graph, self.module, self._inputs(call), self.recorder)
        return graph

    @contextmanager
    def _prepared(self, call: Call) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(quiet())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(
                preserve_state(self.module, train=self.train, copy_values=not self.shape_only)
            )
            stack.callback(nested.restorer([*call.args, *call.kwargs.values()]))
            stack.enter_context(internals.interpreted())
            stack.callback(self.recorder.close)
            torch.set_grad_enabled(self.train)
            torch.backends.mha.set_fastpath_enabled(False)  # it would hide the layers inside
            reseed()
            for place in self.layers:
                watch(self.scopes, place, programs.forward_of(place, self.scopes))
            yield

    def _initialise(self, call: Call) -> None:
        """A lazy layer makes its weights on the first call, which is no part of its cost."""
        inputs = self._inputs(call)
        with torch.no_grad(), self.recorder.recording():
            self._call(inputs)
        self.scopes.reset()
        self.recorder.forget_tensors()

    def _stand_in(self, held: Sequence[weights.Held]) -> None:
        """Replace the tensors that are on no device, and those that would receive a gradient."""
        spares = {
            id(one.tensor): self._spare(one)
            for one in held
            if one.tensor.is_meta or (self.train and one.tensor.requires_grad)
        }
        for place in self.layers if spares else ():
            for table in internals.tensor_tables(place.module):
                for name, tensor in list(table.items()):
                    if id(tensor) in spares:
                        table[name] = spares[id(tensor)]
        self.scopes.weight_names = {
            id(spares.get(id(one.tensor), one.tensor)): one.name for one in held
        }

    def _spare(self, one: weights.Held) -> Any:
        tensor = one.tensor
        if self.shape_only:
            spare = shape_only.like(tensor)
        else:
            spare = weights.made_up(one) if tensor.is_meta else tensor.detach()
        return spare if one.buffer else internals.as_parameter(spare, tensor.requires_grad)

    def _inputs(self, call: Call) -> Call:
        """Integers and masks keep their values, since models often look at them."""

        def own(tensor: Any) -> Any:
            if self.shape_only and (tensor.is_meta or tensor.is_floating_point()):
                fresh = shape_only.like(tensor, device)
            elif tensor.is_inference():
                fresh = tensor.clone()
            else:
                fresh = tensor.detach()
            return made.setdefault(id(tensor), fresh.requires_grad_(tensor.requires_grad))

        made: dict[int, Any] = {}
        device = calls.home(self.module)[0]
        return Call(*nested.map_tensors(own, tuple(call)))

    def _forward(self, given: Call) -> Graph:
        call, recorder = self._inputs(given), self.recorder
        named = {id(t): (name, t) for name, t in reversed(calls.named_inputs(self.module, call))}
        inputs = [recorder.declare(t, name, "activation") for name, t in named.values()][::-1]
        saved: list[Tensor] = []
        with recorder.recording() as ops, self._saving(saved):
            result = self._call(call)
        outputs = tuple(map(recorder.record_of, nested.tensors(result)))
        modules = tuple(self.scopes.modules())  # before a checkpointed layer runs again
        backward = None
        if self.train:
            made = {t.name: t for t in (*inputs, *(t for op in ops for t in op.outputs))}
            kept = {tensor.base or tensor.name for tensor in saved if tensor.role == "activation"}
            backward = Backward(
                self._backward(result), tuple(t for n, t in made.items() if n in kept)
            )
        kept_ops = without_leftovers(ops, outputs)
        graph = Graph("", "pytorch", kept_ops, tuple(inputs), outputs, (), modules, backward)
        strays = _stray_parameters(kept_ops)
        return replace(graph, warnings=(_STRAYS.format(strays),)) if strays else graph

    @contextmanager
    def _saving(self, saved: list[Tensor]) -> Iterator[None]:
        def pack(tensor: Any) -> Any:
            saved.append(self.recorder.record_of(tensor))
            return tensor.detach()

        with ExitStack() as stack:
            if self.train:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t))
            yield

    def _backward(self, result: Any) -> tuple[Any, ...]:
        """From the model's own loss if it returns one, and otherwise from all of its outputs."""
        loss = result.get("loss") if isinstance(result, dict) else None
        roots = [t for t in nested.tensors(result if loss is None else loss) if t.requires_grad]
        with (
            gradients_kept(self._originals + self.recorder.strangers),
            self.recorder.recording() as ops,
        ):
            try:
                torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
            except Exception as error:
                raise ForwardError(
                    f"The model's backward pass raised {describe(error)}. Leave out --train."
                ) from error
        return tuple(ops)

    def _call(self, call: Call) -> Any:
        try:
            return self.module(*call.args, **call.kwargs)
        except LayerscopeError:
            raise
        except (Exception, SystemExit) as error:
            raise ForwardError(self._explained(error, call)) from error

    def _explained(self, error: BaseException, call: Call) -> str:
        failure, where = self.scopes.failure, "The model"
        if failure and failure.path:
            shapes = ", ".join(calls.shape_text(s) for s in failure.input_shapes if s is not None)
            where = f"The layer {failure.path} ({failure.type})" + (shapes and f", given {shapes},")
        cause = programs.cause(error, self.recorder.error).rstrip(".")
        given = calls.described(self.module, call, dtypes=True) or "none"
        mode = " in training mode" if self.train else ""
        return (
            f"{where} raised {cause}. The model's inputs were {given}. Give shapes and types that "
            f"it accepts{mode} with --input, the batch included (1x3x224x224, 1x128:int64)."
        )

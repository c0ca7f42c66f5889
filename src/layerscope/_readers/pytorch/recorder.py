"""Sees every operator of a run and writes it down, with the layer that ran it."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from layerscope._base.errors import LayerscopeError
from layerscope._readers.pytorch import contractions, internals, kinds
from layerscope._readers.pytorch.invocation import Described, Invocation, flat_tensors
from layerscope._readers.pytorch.scopes import Scopes
from layerscope._readers.pytorch.shape_only import Hollow, ShapeExecutor
from layerscope._readers.pytorch.weights import dtype_name
from layerscope._records import MAX_OPERATORS, Op, Role, Shape, Tensor

UNHELD = "constant:"
"""Starts the name of a tensor that no layer holds and no operator made."""
_UNKNOWN: Described = ("unknown", {})
_SAME_TENSOR = ("aten.detach", "aten.alias", "aten.lift_fresh")
_UNDECLARED_VIEWS = ("aten._unsafe_view", "aten.unsafe_split", "aten.unsafe_split_with_sizes")
_ADDED_FIRST = ("addmm", "baddbmm", "addmv", "addbmm", "addr")


class _Known(NamedTuple):
    """What holds for every call of an operator."""

    schema: internals.Schema
    rule: contractions.Rule | None
    heavy: bool
    bias_first: bool


_known: dict[Any, _Known] = {}


def _learn(operator: Any) -> _Known:
    schema = internals.schema(operator)
    if schema.name in _UNDECLARED_VIEWS:
        schema = schema._replace(aliases=("self",))
    name = kinds.base_name(schema)
    # A view that may have to copy (reshape, to) is composite, and shows which once decomposed.
    takes_apart = schema.composite and name not in contractions.RULES
    known = _known[operator] = _Known(
        schema._replace(composite=takes_apart),
        None if takes_apart else kinds.rule_for(schema),
        heavy=name in contractions.RULES or "batch_norm" in name,
        bias_first=name.endswith(_ADDED_FIRST),
    )
    return known


class Recorder(internals.OperatorMode):
    """Computes real values unless it is `shape_only`. Close it to undo writes to what was there."""

    def __init__(self, scopes: Scopes, *, shape_only: bool) -> None:
        super().__init__()
        self.scopes = scopes
        scopes.in_other_thread = self._followed
        self.shapes = ShapeExecutor() if shape_only else None
        self.ops: list[Op] = []
        self.error: Exception | None = None  # the last that an operator raised
        self.strangers: list[Any] = []  # tensors that take a gradient and that no layer holds
        self._records: dict[int, tuple[Any, Tensor]] = {}
        self._made: set[str] = set()
        self._overwritten: dict[Any, tuple[Any, Any]] = {}
        self._resizable: dict[int, tuple[Any, Any]] = {}
        self._numbers = itertools.count(1)

    def close(self) -> None:
        self.scopes.in_other_thread = lambda forward: forward  # no cycle, so all is freed at once
        if self.shapes:
            self.shapes.close()
        with torch.inference_mode():
            for data, before in reversed(self._overwritten.values()):
                data.copy_(before)
        for tensor, data in self._resizable.values():
            if tensor.shape != data.shape:  # as an observer's range is, on its first call
                tensor.data = data

    def forget_tensors(self) -> None:
        self._records.clear()

    @contextmanager
    def recording(self) -> Iterator[list[Op]]:
        """Yields the list that receives the operators of the block."""
        self.ops = []
        with self:
            yield self.ops

    def declare(self, tensor: Any, name: str, role: Role, base: str | None = None) -> Tensor:
        shape: Shape | None
        if type(tensor) is Hollow:
            shape, _, dtype = tensor.known_layout
        else:
            shape, dtype = internals.shape(tensor), tensor.dtype
        record = Tensor(name, shape, dtype_name(dtype), role, base)
        self._records[id(tensor)] = weakref.ref(tensor), record
        return record

    def record_of(self, tensor: Any) -> Tensor:
        """A tensor that the run neither made nor was given is a weight or a constant."""
        found = self._records.get(id(tensor))
        if found and found[0]() is tensor:
            return found[1]
        if name := self.scopes.weight_names.get(id(tensor)):
            return self.declare(tensor, name, "weight")
        if tensor.requires_grad and tensor.is_leaf:
            self.strangers.append(tensor)
        role: Role = "weight" if isinstance(tensor, torch.nn.Parameter) else "constant"
        return self.declare(tensor, f"{UNHELD}{next(self._numbers)}", role)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        known = _known.get(operator) or _learn(operator)
        schema, kwargs = known.schema, kwargs or {}
        if schema.composite and not any(t.is_nested for t in flat_tensors(args)):
            # Such as linear, which arrives whole under inference_mode.
            with self:
                return internals.decompose(operator, args, kwargs)
        if schema.higher_order and known.rule is None and any(map(callable, args)):
            return operator(*[self._followed(a) if callable(a) else a for a in args], **kwargs)
        if schema.name == internals.SCOPE_MARKER:
            return self.scopes.mark(*args)
        if schema.name == "aten.empty" and args[0] == [0]:  # a placeholder, one for each BatchNorm
            return operator(*args, **kwargs)
        call = Invocation(schema, args, kwargs)
        operands = flat_tensors((*args, *kwargs.values()) if kwargs else args)
        inputs = [self.record_of(tensor) for tensor in operands]
        try:
            result = self._run(operator, call, operands, known.heavy)
        except Exception as error:
            self.error = error
            raise
        if schema.name in _SAME_TENSOR:
            self._records[id(result)] = weakref.ref(result), inputs[0]
        else:
            self._write_down(known, call, inputs, result)
        return result

    def _followed(self, branch: Callable[..., Any]) -> Callable[..., Any]:
        """A new thread starts outside any mode, and so does the body of a cond or a loop."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with nullcontext() if self.is_active() else self:
                return branch(*args, **kwargs)

        return run

    def _run(self, operator: Any, call: Invocation, operands: Sequence[Any], heavy: bool) -> Any:
        if self.shapes and not self.shapes.should_compute(call, operands, heavy):
            return self.shapes.run(operator, call, operands)
        if call.schema.written or heavy:
            self._keep_copies(call)
        result = operator(*call.args, **call.kwargs)
        if self.shapes:
            self.shapes.note_real(flat_tensors((result,)))
        return result

    def _keep_copies(self, call: Invocation) -> None:
        """Copy what an operator is about to overwrite, if it was there before the run."""
        undeclared = ("running_mean", "running_var") if call["training"] else ()
        for tensor in flat_tensors([call[name] for name in call.schema.written + undeclared]):
            record = self.record_of(tensor)
            if (record.base or record.name) not in self._made and internals.is_strided(tensor):
                self._resizable.setdefault(id(tensor), (tensor, tensor.data))
                place = (tensor.data_ptr(), tensor.shape, tensor.stride())
                if place not in self._overwritten:
                    self._overwritten[place] = tensor.data, tensor.clone()

    def _write_down(
        self, known: _Known, call: Invocation, inputs: list[Tensor], result: Any
    ) -> None:
        if len(self.ops) >= MAX_OPERATORS:
            raise LayerscopeError(
                f"The model ran more than {MAX_OPERATORS:,} operators. Use a shorter input."
            )
        schema = call.schema
        call.results = flat_tensors((result,))
        try:
            kind, attrs = known.rule(call) if known.rule else _UNKNOWN
        except (RuntimeError, TypeError, ValueError, LookupError):  # such as a ragged operand
            kind, attrs = _UNKNOWN
        name = f"{schema.name.partition('.')[2]}:{next(self._numbers)}"
        if known.bias_first:
            inputs = [*inputs[1:], inputs[0]]
        outputs = self._outputs(call, result, name)
        self.ops.append(
            Op(name, schema.name, kind, self.scopes.here.path, tuple(inputs), outputs, attrs)
        )

    def _outputs(self, call: Invocation, result: Any, name: str) -> tuple[Tensor, ...]:
        aliases = call.schema.aliases
        outputs: list[Tensor] = []
        for place, value in enumerate(result if len(aliases) > 1 else (result,)):
            alias = aliases[place] if aliases else None
            source = self.record_of(call[alias]) if alias else None
            for tensor in (value,) if type(value) is Hollow else flat_tensors((value,)):
                label = f"{name}.{len(outputs)}" if outputs else name
                if source:
                    record = self.declare(tensor, label, source.role, source.base or source.name)
                else:
                    record = self.declare(tensor, label, "activation")
                    self._made.add(label)
                outputs.append(record)
        return tuple(outputs)


def without_leftovers(ops: Sequence[Op], outputs: Sequence[Tensor]) -> tuple[Op, ...]:
    """Drop the side results that nothing uses, such as a pool's indices, and views of them."""
    used, kept = {tensor.name for tensor in outputs}, []
    for op in reversed(ops):
        if op.kind == "view":
            if op.outputs and not any(tensor.name in used for tensor in op.outputs):
                continue
        elif len(op.outputs) > 1 and op.kind != "unknown":
            results = (op.outputs[0], *[t for t in op.outputs[1:] if t.name in used])
            op = Op(op.name, op.op, op.kind, op.path, op.inputs, results, op.attrs)
        used.update([tensor.name for tensor in op.inputs])
        kept.append(op)
    return tuple(reversed(kept))

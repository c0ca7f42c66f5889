"""Records every operator of a run, with the layer that called it."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from layerscope._base.errors import LayerscopeError
from layerscope._readers.pytorch import contractions, internals, kinds
from layerscope._readers.pytorch.internals import Operator
from layerscope._readers.pytorch.invocation import Description, Invocation, flat_tensors
from layerscope._readers.pytorch.scopes import Forward, Scopes
from layerscope._readers.pytorch.shape_only import ShapeExecutor, ShapeOnlyTensor
from layerscope._readers.pytorch.weights import dtype_name
from layerscope._records import MAX_OPERATORS, Op, Role, Shape, Tensor

UNOWNED_PREFIX = "constant:"
"""Starts the name of a tensor that no layer holds and no operator made."""
_UNKNOWN: Description = ("unknown", {})
_SAME_TENSOR = ("aten.detach", "aten.alias", "aten.lift_fresh")
_UNDECLARED_VIEWS = ("aten._unsafe_view", "aten.unsafe_split", "aten.unsafe_split_with_sizes")
_ADDED_FIRST = ("addmm", "baddbmm", "addmv", "addbmm", "addr")


class _OperatorInfo(NamedTuple):
    """The facts that are the same for every call of an operator."""

    schema: internals.Schema
    rule: contractions.Rule | None
    heavy: bool
    bias_first: bool


_operator_infos: dict[Operator, _OperatorInfo] = {}
_first_result_infos: dict[Operator, _OperatorInfo] = {}


def _inspect_operator(operator: Operator) -> _OperatorInfo:
    schema = internals.schema(operator)
    if schema.name in _UNDECLARED_VIEWS:
        schema = schema._replace(aliases=("self",))
    name = kinds.base_name(schema)
    # A view that may have to copy (reshape, to) is composite, and shows which once decomposed.
    decomposes = schema.composite and name not in contractions.RULES
    info = _operator_infos[operator] = _OperatorInfo(
        schema._replace(composite=decomposes),
        None if decomposes else kinds.rule_for(schema),
        heavy=name in contractions.RULES or "batch_norm" in name,
        bias_first=name.endswith(_ADDED_FIRST),
    )
    return info


class Recorder(internals.OperatorMode):
    """Computes real values unless `shape_only` is set. `close` undoes writes to older tensors."""

    def __init__(self, scopes: Scopes, *, shape_only: bool) -> None:
        super().__init__()
        self.scopes = scopes
        scopes.recorder = self
        self.shapes = ShapeExecutor() if shape_only else None
        self.ops: list[Op] = []
        self.error: Exception | None = None  # the last that an operator raised
        self.failed_operands: Sequence[Tensor] = ()
        self.unowned_leaves: list[torch.Tensor] = []  # no layer holds them, and they take gradients
        self._records: dict[int, tuple[weakref.ref[torch.Tensor], Tensor]] = {}
        self._made: set[str] = set()
        self._by_storage: dict[int, Tensor] = {}  # in a real run, the last record of each
        self._overwritten: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}
        self._resizable: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._numbers = itertools.count(1)

    def close(self) -> None:
        self.scopes.recorder = None  # no cycle, so all is freed at once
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
        self._by_storage.clear()

    def has_seen(self, tensor: torch.Tensor) -> bool:
        found = self._records.get(id(tensor))
        return bool(found and found[0]() is tensor)

    @contextmanager
    def recording(self) -> Iterator[list[Op]]:
        """Yield the list that receives the operators of the block."""
        self.ops = []
        with self, nullcontext() if self.shapes else internals.allow_subclass_construction():
            yield self.ops

    def declare(
        self, tensor: torch.Tensor, name: str, role: Role, base: str | None = None
    ) -> Tensor:
        shape: Shape | None
        stored_bytes = None
        if type(tensor) is ShapeOnlyTensor:
            shape, _, dtype = tensor.known_layout
        else:
            shape, dtype = internals.shape(tensor), tensor.dtype
            if tensor.layout is not torch.strided:
                stored_bytes = internals.sparse_bytes(tensor)
        record = Tensor(name, shape, dtype_name(dtype), role, base, stored_bytes)
        if not self.shapes and role == "activation":
            self._by_storage[internals.storage_id(tensor)] = record
        self._records[id(tensor)] = weakref.ref(tensor), record
        return record

    def record_of(self, tensor: torch.Tensor) -> Tensor:
        """Return a tensor's record. One that is no input or result is a weight or a constant."""
        found = self._records.get(id(tensor))
        if found and found[0]() is tensor:
            return found[1]
        if name := self.scopes.weight_names.get(id(tensor)):
            return self.declare(tensor, name, "weight")
        if self._by_storage and type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            # Wrapping a tensor in a subclass makes a new object, and calls no operator.
            plain = self._by_storage.get(internals.storage_id(tensor))
            if plain and plain.shape == internals.shape(tensor):
                return plain
        if tensor.requires_grad and tensor.is_leaf:
            self.unowned_leaves.append(tensor)
        role: Role = "weight" if isinstance(tensor, torch.nn.Parameter) else "constant"
        return self.declare(tensor, f"{UNOWNED_PREFIX}{next(self._numbers)}", role)

    def __torch_dispatch__(
        self, operator: Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        info = _operator_infos.get(operator) or _inspect_operator(operator)
        schema, kwargs = info.schema, kwargs or {}
        if schema.composite and not any(t.is_nested for t in flat_tensors(args)):
            # Such as linear, which arrives whole under inference_mode.
            with self:
                return internals.decompose(operator, args, kwargs)
        if schema.higher_order and info.rule is None and any(map(callable, args)):
            return operator(*[self.wrap_in_mode(a) if callable(a) else a for a in args], **kwargs)
        if schema.name == internals.SCOPE_MARKER:
            self.scopes.mark(*args)
            return None
        if schema.name == "aten.empty" and args[0] == [0]:  # a placeholder, one for each BatchNorm
            return operator(*args, **kwargs)
        return self._run_and_record(operator, info, args, kwargs)

    def record_directly(self, operator: Operator, args: Sequence[object]) -> object:
        """Record a call that skips the dispatcher. Only the operator's first result is made."""
        if (info := _first_result_infos.get(operator)) is None:
            info = _inspect_operator(operator)
            info = info._replace(schema=info.schema._replace(aliases=info.schema.aliases[:1]))
            _first_result_infos[operator] = info
        internals.pop_mode(None)
        try:
            return self._run_and_record(operator, info, args, {})
        finally:
            internals.push_mode(self)

    def _run_and_record(
        self,
        operator: Operator,
        info: _OperatorInfo,
        args: Sequence[object],
        kwargs: dict[str, object],
    ) -> object:
        schema = info.schema
        call = Invocation(schema, args, kwargs)
        operands = flat_tensors((*args, *kwargs.values()) if kwargs else args)
        inputs = [self.record_of(tensor) for tensor in operands]
        try:
            result = self._run(operator, call, operands, info.heavy)
        except Exception as error:
            self.error, self.failed_operands = error, inputs
            raise
        if schema.name in _SAME_TENSOR:
            self._records[id(result)] = weakref.ref(result), inputs[0]
        else:
            self._record_op(info, call, inputs, result)
        return result

    def wrap_in_mode(self, branch: Forward) -> Forward:
        """Record `branch` too. New threads and the bodies of loops start outside any mode."""

        def run(*args: object, **kwargs: object) -> object:
            with nullcontext() if self.is_active() else self:
                return branch(*args, **kwargs)

        return run

    def _run(
        self, operator: Operator, call: Invocation, operands: Sequence[torch.Tensor], heavy: bool
    ) -> object:
        if self.shapes and not self.shapes.should_compute(call, operands, heavy):
            return self.shapes.run(operator, call, operands)
        if call.schema.written or heavy:
            self._back_up_written_tensors(call)
        result = operator(*call.args, **call.kwargs)
        if self.shapes:
            self.shapes.track_real_tensors(flat_tensors((result,)))
        return result

    def _back_up_written_tensors(self, call: Invocation) -> None:
        """Copy what an operator is about to overwrite, if it was there before the run."""
        undeclared = ("running_mean", "running_var") if call["training"] else ()
        for tensor in flat_tensors([call[name] for name in call.schema.written + undeclared]):
            record = self.record_of(tensor)
            if (record.base or record.name) not in self._made and internals.is_strided(tensor):
                self._resizable.setdefault(id(tensor), (tensor, tensor.data))
                start = internals.storage_id(tensor), tensor.storage_offset()
                region = (*start, tensor.shape, tensor.stride())
                if region not in self._overwritten:
                    self._overwritten[region] = tensor.data, tensor.clone()

    def _record_op(
        self, info: _OperatorInfo, call: Invocation, inputs: list[Tensor], result: object
    ) -> None:
        if len(self.ops) >= MAX_OPERATORS:
            raise LayerscopeError(
                f"The model ran more than {MAX_OPERATORS:,} operators. Use a shorter input."
            )
        schema = call.schema
        call.results = (result,) if type(result) is ShapeOnlyTensor else flat_tensors((result,))
        try:
            kind, attrs = info.rule(call) if info.rule else _UNKNOWN
        except (RuntimeError, TypeError, ValueError, LookupError):  # such as a ragged operand
            kind, attrs = _UNKNOWN
        name = f"{schema.name.partition('.')[2]}:{next(self._numbers)}"
        if info.bias_first:
            inputs = [*inputs[1:], inputs[0]]
        outputs = self._outputs(call, result, name)
        self.ops.append(
            Op(name, schema.name, kind, self.scopes.current.path, tuple(inputs), outputs, attrs)
        )

    def _outputs(self, call: Invocation, result: Any, name: str) -> tuple[Tensor, ...]:
        aliases = call.schema.aliases
        if aliases == (None,) and type(result) is ShapeOnlyTensor:  # the usual case, kept short
            self._made.add(name)
            return (self.declare(result, name, "activation"),)
        outputs: list[Tensor] = []
        for index, value in enumerate(result if len(aliases) > 1 else (result,)):
            alias = aliases[index] if aliases else None
            source = self.record_of(call[alias]) if alias else None
            for tensor in (value,) if type(value) is ShapeOnlyTensor else flat_tensors((value,)):
                label = f"{name}.{len(outputs)}" if outputs else name
                if source:
                    record = self.declare(tensor, label, source.role, source.base or source.name)
                else:
                    record = self.declare(tensor, label, "activation")
                    self._made.add(label)
                outputs.append(record)
        return tuple(outputs)


def drop_unused_outputs(ops: Sequence[Op], outputs: Sequence[Tensor]) -> tuple[Op, ...]:
    """Drop the extra results that nothing uses, such as a pool's indices, and their views."""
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

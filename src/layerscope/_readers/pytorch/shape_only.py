"""Runs operators on tensors that have a shape and no values.

A shape-only tensor reports a real device, so the model and torch choose the same branches and
kernels as they would with values. Results that depend on no such tensor, such as masks and
positions, are computed, so the model may read them. Reading any other raises `NeedsValues`.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NoReturn

import torch

from layerscope._readers.pytorch import internals, shapes
from layerscope._readers.pytorch.internals import Operator
from layerscope._readers.pytorch.invocation import SCALARS, Invocation, flat_tensors
from layerscope._readers.pytorch.shapes import Layout

_MAX_REAL_VALUES = 2**24
_MAX_REAL_OPERAND = 2**16
_MAX_CACHED_LAYOUTS = 50_000
_CPU = torch.device("cpu")

_layout_cache: dict[object, object] = {}


class NeedsValues(BaseException):
    """Shapes are not enough. This is no Exception, so the model's own handlers don't catch it."""


class ReadsValues(NeedsValues):
    """The model itself reads values. The cause is not an operator that lacks a shape rule."""


class LeavesTorch(ReadsValues):
    """The model passes a tensor's memory to code outside torch."""


class UntracedOperatorError(RuntimeError):
    """An operator got a shape-only tensor in another thread, or after the recording ended."""

    def __init__(self, operator: Operator) -> None:
        super().__init__("this tensor is left over from layerscope's shape-only run")
        self.computes = not any(internals.schema(operator).aliases)


def _refuse_memory(tensor: torch.Tensor, *args: object, **kwargs: object) -> NoReturn:
    raise LeavesTorch if tensor.numel() > 1 else ReadsValues


def _refuse_values(*args: object, **kwargs: object) -> NoReturn:
    raise ReadsValues


class _Unreadable:
    """Blocks the ways to read a tensor that bypass the dispatcher."""

    tolist = item = __bool__ = __int__ = __index__ = __float__ = _refuse_values
    untyped_storage = storage = __reduce_ex__ = _refuse_values
    numpy = data_ptr = __array__ = __dlpack__ = _refuse_memory

    def __repr__(self, **options: object) -> str:
        return "tensor(<shape only>)"


class _Stale(_Unreadable, internals.Storageless):
    """A real tensor whose values are out of date, because shape-only ones were written to it."""


class ShapeOnlyTensor(_Unreadable, internals.Storageless):
    known_layout: Layout

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, operator: Operator, *args: object, **kwargs: object) -> NoReturn:
        raise UntracedOperatorError(operator)


def make_tensor(layout: Layout, device: torch.device) -> torch.Tensor:
    tensor = internals.storageless(ShapeOnlyTensor, *layout, device)
    tensor.known_layout = layout
    return tensor


def tensor_like(tensor: torch.Tensor, device: torch.device = _CPU) -> torch.Tensor:
    """Make a shape-only tensor like this one. `device` is used if it is a meta tensor."""
    return make_tensor(layout_of(tensor), device if tensor.is_meta else tensor.device)


def layout_of(tensor: torch.Tensor) -> Layout:
    if type(tensor) is ShapeOnlyTensor:
        return tensor.known_layout
    if not internals.is_strided(tensor):
        raise NeedsValues
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class ShapeExecutor:
    """Runs operators, and computes values only where that is cheap."""

    def __init__(self) -> None:
        self._real: dict[
            int, list[torch.Tensor]
        ] = {}  # results by storage, kept so that ids stay unique
        self._stale: set[int] = set()
        self._marked: list[torch.Tensor] = []
        self._skipped_random = False

    def close(self) -> None:
        for tensor in self._marked:
            tensor.__class__ = torch.Tensor
        self._real.clear()

    def is_shape_only(self, tensor: torch.Tensor) -> bool:
        if type(tensor) is ShapeOnlyTensor or tensor.is_meta:
            return True
        return bool(self._stale) and internals.storage_id(tensor) in self._stale

    def should_compute(
        self, call: Invocation, operands: Sequence[torch.Tensor], heavy: bool
    ) -> bool:
        """Return whether to compute values."""
        is_cheap = self._is_cheap(call, operands, heavy)
        if not heavy and "nondeterministic_seeded" in call.schema.tags:
            # After a skipped draw, the generator no longer gives the values of a real run.
            self._skipped_random |= not (is_cheap or torch.is_grad_enabled())
            return is_cheap and not self._skipped_random
        return is_cheap

    def _is_cheap(self, call: Invocation, operands: Sequence[torch.Tensor], heavy: bool) -> bool:
        """Return whether the result is small and known. `heavy` work on weights is never cheap."""
        if any(map(self.is_shape_only, operands)):
            return False
        if any(call.schema.aliases) and not call.schema.written:
            return True
        weighted = [t.numel() for t in operands if t.requires_grad or t.dtype.is_floating_point]
        if heavy:
            return sum(weighted) <= _MAX_REAL_OPERAND and not any(t.requires_grad for t in operands)
        if any(t.requires_grad and t.numel() > _MAX_REAL_OPERAND for t in operands):
            return False
        return _likely_size(call, operands) <= _MAX_REAL_VALUES

    def track_real_tensors(self, results: Sequence[torch.Tensor]) -> None:
        for tensor in results:
            self._real.setdefault(internals.storage_id(tensor), []).append(tensor)

    def run(self, operator: Operator, call: Invocation, operands: Sequence[torch.Tensor]) -> object:
        schema = call.schema
        if schema.name == "aten.embedding" and not self.is_shape_only(call[1]):
            _check_indices(call[1], len(call[0]))
        if schema.name == "aten.index":
            call = Invocation(schema, (call[0], self._masks_to_indices(call[0], call[1])), {})
        layouts = self._layouts(operator, call)
        if type(layouts) is tuple and len(schema.aliases) == 1:  # only the first result is wanted
            layouts = layouts[0]
        device = call.kwargs.get("device") or _result_device(operands)
        if not schema.written:
            return _make_tensors(layouts, _CPU if device.type == "meta" else device)
        if schema.aliases == schema.written == ("self",) and type(call.args[0]) is ShapeOnlyTensor:
            return self._update_layout(call.args[0], layouts)  # an in-place activation or sum
        for tensor in flat_tensors([call[name] for name in schema.written]):
            self._mark_stale(tensor)
        results = [
            self._update_layout(call[name], layout) if name else _make_tensors(layout, device)
            for name, layout in zip(
                schema.aliases, layouts if len(schema.aliases) > 1 else [layouts], strict=False
            )
        ]
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    def _masks_to_indices(
        self, data: torch.Tensor, indices: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Turn each mask that has values into indices, so that the result's size is known."""
        found: list[torch.Tensor] = []
        for index in indices:
            is_mask = index is not None and index.dtype == torch.bool and index.dim()
            fits = is_mask and index.shape == data.shape[len(found) :][: index.dim()]
            found += (
                index.nonzero().unbind(1) if fits and not self.is_shape_only(index) else [index]
            )
        return found

    def _layouts(self, operator: Operator, call: Invocation) -> Any:
        key = (
            operator,
            _cache_key(call.args),
            _cache_key(call.kwargs.items()) if call.kwargs else (),
        )
        try:
            return _layout_cache[key]
        except KeyError:
            pass
        except TypeError:  # an argument that can't be hashed
            raise NeedsValues from None
        if len(_layout_cache) > _MAX_CACHED_LAYOUTS:
            _layout_cache.clear()
        layouts = _layout_cache[key] = shapes.infer_layouts(call) or _run_meta_kernel(
            operator, call
        )
        return layouts

    def _update_layout(self, tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
        if isinstance(layout, Layout) and layout != layout_of(tensor):  # unsqueeze_, or out=
            if type(tensor) is not ShapeOnlyTensor:
                raise NeedsValues
            internals.adopt_layout(tensor, make_tensor(layout, tensor.device))
            tensor.known_layout = layout
        return tensor

    def _mark_stale(self, tensor: torch.Tensor) -> None:
        if self.is_shape_only(tensor):
            return
        storage = internals.storage_id(tensor)
        self._stale.add(storage)
        aliases = self._real.setdefault(storage, [])
        aliases += [tensor, internals.view_base(tensor)]
        for alias in aliases:
            if type(alias) is torch.Tensor:
                alias.__class__ = _Stale
                self._marked.append(alias)


def _likely_size(call: Invocation, operands: Sequence[torch.Tensor]) -> int:
    """Estimate a result's size, from a size argument or else by broadcasting the operands."""
    if size := call["size"] or call["output_size"]:
        return int(prod(size)) if isinstance(size, list) else int(size)
    sizes: dict[int, int] = {}
    for tensor in operands:
        for axis, length in enumerate(reversed(tensor.shape)):
            sizes[axis] = max(length, sizes.get(axis, 1))
    return prod(sizes.values())


def _check_indices(indices: torch.Tensor, rows: int) -> None:
    if indices.numel() and not 0 <= indices.min() <= indices.max() < rows:
        raise shapes.RejectedError(
            f"index {int(indices.max())} is outside an embedding of {rows} rows"
        )


def _result_device(operands: Sequence[torch.Tensor]) -> torch.device:
    for tensor in operands:
        if not tensor.is_cpu and not tensor.is_meta:
            return tensor.device
    return _CPU


def _cache_key(values: Any) -> tuple[object, ...]:
    """Return all that a result's layout depends on. Types are included, as 1 equals 1.0."""
    key: list[object] = []
    for value in values:
        kind = type(value)
        if kind is ShapeOnlyTensor:
            key.append(value.known_layout)
        elif kind is list or kind is tuple:
            key.append(tuple(value) if value and type(value[0]) is int else _cache_key(value))
        elif kind in SCALARS or not isinstance(value, torch.Tensor):
            key.append((kind, value))
        elif internals.is_strided(value):
            key.append((value.shape, value.stride(), value.dtype))
        else:
            raise NeedsValues
    return tuple(key)


def _make_tensors(layouts: Any, device: torch.device) -> object:
    if type(layouts) is Layout:
        return make_tensor(layouts, device)
    if type(layouts) in (list, tuple):
        return type(layouts)([_make_tensors(layout, device) for layout in layouts])
    return layouts


def _run_meta_kernel(operator: Operator, call: Invocation) -> object:
    if "data_dependent_output" in call.schema.tags:
        raise ReadsValues
    kwargs: Mapping[str, object] = {name: _to_meta(value) for name, value in call.kwargs.items()}
    if "device" in call.schema.arguments[len(call.args) :]:
        kwargs = {**kwargs, "device": "meta"}
    try:
        return _layouts_of(operator(*map(_to_meta, call.args), **kwargs))
    except Exception as error:
        if "dynamic_output_shape" in call.schema.tags or call.schema.name == "torchvision.nms":
            raise ReadsValues from None
        raise NeedsValues from error


def _to_meta(value: object) -> object:
    if isinstance(value, torch.Tensor):
        shape, strides, dtype = layout_of(value)
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return list(map(_to_meta, value)) if isinstance(value, list | tuple) else value


def _layouts_of(result: object) -> object:
    if isinstance(result, torch.Tensor):
        return layout_of(result)
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(_layouts_of, result))
    return result

"""Shape-only execution: results that have a shape and no values.

A hollow tensor reports a real device, so the model and torch choose the same branches and kernels
as they would with values. What does not depend on a hollow tensor, such as a mask or a position,
is really computed, so the model may read it. Reading a hollow one raises `NeedsValues`.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NoReturn

import torch

from layerscope._readers.pytorch import internals, shapes
from layerscope._readers.pytorch.invocation import SCALARS, Invocation, flat_tensors
from layerscope._readers.pytorch.shapes import Layout

_MAX_REAL_VALUES = 2**24
_MAX_REAL_OPERAND = 2**16
_MAX_REMEMBERED = 50_000
_CPU = torch.device("cpu")

_remembered: dict[Any, Any] = {}


class NeedsValues(BaseException):
    """Shapes are not enough. Not an Exception, so that the model's own handlers let it pass."""


class ReadsValues(NeedsValues):
    """The model itself looks at values, as opposed to an operator that has no shape rule."""


class LeavesTorch(ReadsValues):
    """The model hands a tensor's memory to code whose work no operator shows."""


class UnseenError(RuntimeError):
    """An operator met a hollow tensor outside the recording: in another thread, or afterwards."""

    def __init__(self, operator: Any) -> None:
        super().__init__("this tensor is left over from layerscope's shape-only run")
        self.computes = not any(internals.schema(operator).aliases)


def _refuse_memory(*args: Any, **kwargs: Any) -> NoReturn:
    raise LeavesTorch


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise ReadsValues


class _Unreadable:
    """Closes the ways to a tensor's memory that bypass the dispatcher."""

    tolist = item = __bool__ = __int__ = __index__ = __float__ = _refuse
    untyped_storage = storage = __reduce_ex__ = _refuse
    numpy = data_ptr = __array__ = __dlpack__ = _refuse_memory

    def __repr__(self, **options: Any) -> str:
        return "tensor(<shape only>)"


class _Stale(_Unreadable, internals.Storageless):
    """A real tensor to which hollow values were written, so that what it holds is out of date."""


class Hollow(_Unreadable, internals.Storageless):
    known_layout: Layout

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnseenError(operator)


def make(layout: Layout, device: Any) -> Any:
    tensor = internals.storageless(Hollow, *layout, device)
    tensor.known_layout = layout
    return tensor


def like(tensor: Any, device: Any = _CPU) -> Any:
    """`device` applies where the tensor is on none."""
    return make(layout_of(tensor), device if tensor.is_meta else tensor.device)


def layout_of(tensor: Any) -> Layout:
    if type(tensor) is Hollow:
        return tensor.known_layout
    if not internals.is_strided(tensor):
        raise NeedsValues
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class ShapeExecutor:
    """Runs operators without computing whatever is costly."""

    def __init__(self) -> None:
        self._real: dict[int, list[Any]] = {}  # results by storage, kept so that ids stay unique
        self._stale: set[int] = set()
        self._marked: list[Any] = []

    def close(self) -> None:
        for tensor in self._marked:
            tensor.__class__ = torch.Tensor
        self._real.clear()

    def is_hollow(self, tensor: Any) -> bool:
        if type(tensor) is Hollow or tensor.is_meta:
            return True
        return bool(self._stale) and internals.storage_id(tensor) in self._stale

    def should_compute(self, call: Invocation, operands: Sequence[Any], heavy: bool) -> bool:
        """Whether to run the operator for real. `heavy` ones are never worth it on weights."""
        if any(map(self.is_hollow, operands)):
            return False
        if any(call.schema.aliases) and not call.schema.written:
            return True
        weighted = [t.numel() for t in operands if t.requires_grad or t.dtype.is_floating_point]
        if heavy:
            return sum(weighted) <= _MAX_REAL_OPERAND and not any(t.requires_grad for t in operands)
        if any(t.requires_grad and t.numel() > _MAX_REAL_OPERAND for t in operands):
            return False
        return _likely_size(call, operands) <= _MAX_REAL_VALUES

    def note_real(self, results: Sequence[Any]) -> None:
        for tensor in results:
            self._real.setdefault(internals.storage_id(tensor), []).append(tensor)

    def run(self, operator: Any, call: Invocation, operands: Sequence[Any]) -> Any:
        schema = call.schema
        if schema.name == "aten.embedding" and not self.is_hollow(call[1]):
            _check_indices(call[1], len(call[0]))
        if schema.name == "aten.index":
            call = Invocation(schema, (call[0], self._positions(call[0], call[1])), {})
        layouts = self._layouts(operator, call)
        device = call.kwargs.get("device") or _device(operands)
        if not schema.written:
            return _materialised(layouts, _CPU if device.type == "meta" else device)
        for tensor in flat_tensors([call[name] for name in schema.written]):
            self._mark_stale(tensor)
        results = [
            self._written(call[name], layout) if name else _materialised(layout, device)
            for name, layout in zip(
                schema.aliases, layouts if len(schema.aliases) > 1 else [layouts], strict=False
            )
        ]
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    def _positions(self, data: Any, indices: Sequence[Any]) -> list[Any]:
        """A mask that has values, such as that of the image tokens, settles how much it selects."""
        found: list[Any] = []
        for index in indices:
            is_mask = index is not None and index.dtype == torch.bool and index.dim()
            fits = is_mask and index.shape == data.shape[len(found) :][: index.dim()]
            found += index.nonzero().unbind(1) if fits and not self.is_hollow(index) else [index]
        return found

    def _layouts(self, operator: Any, call: Invocation) -> Any:
        key = (operator, _key(call.args), _key(call.kwargs.items()) if call.kwargs else ())
        try:
            return _remembered[key]
        except KeyError:
            pass
        except TypeError:  # an argument that can't be hashed
            raise NeedsValues from None
        if len(_remembered) > _MAX_REMEMBERED:
            _remembered.clear()
        layouts = _remembered[key] = shapes.by_rule(call) or _by_meta_kernel(operator, call)
        return layouts

    def _written(self, tensor: Any, layout: Layout) -> Any:
        if isinstance(layout, Layout) and layout != layout_of(tensor):  # unsqueeze_, or out=
            if type(tensor) is not Hollow:
                raise NeedsValues
            internals.adopt_layout(tensor, make(layout, tensor.device))
            tensor.known_layout = layout
        return tensor

    def _mark_stale(self, tensor: Any) -> None:
        if self.is_hollow(tensor):
            return
        storage = internals.storage_id(tensor)
        self._stale.add(storage)
        aliases = self._real.setdefault(storage, [])
        aliases += [tensor, internals.view_base(tensor)]
        for alias in aliases:
            if type(alias) is torch.Tensor:
                alias.__class__ = _Stale
                self._marked.append(alias)


def _likely_size(call: Invocation, operands: Sequence[Any]) -> int:
    """The size of a factory's result, or else that of the operands broadcast together."""
    if size := call["size"] or call["output_size"]:
        return int(prod(size)) if isinstance(size, list) else int(size)
    sizes: dict[int, int] = {}
    for tensor in operands:
        for axis, length in enumerate(reversed(tensor.shape)):
            sizes[axis] = max(length, sizes.get(axis, 1))
    return prod(sizes.values())


def _check_indices(indices: Any, rows: int) -> None:
    if indices.numel() and not 0 <= indices.min() <= indices.max() < rows:
        raise shapes.RejectedError(
            f"index {int(indices.max())} is outside an embedding of {rows} rows"
        )


def _device(operands: Sequence[Any]) -> Any:
    for tensor in operands:
        if not tensor.is_cpu and not tensor.is_meta:
            return tensor.device
    return _CPU


def _key(values: Any) -> tuple[Any, ...]:
    """All that a result's layout can depend on. Types are there because 1 equals 1.0."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is Hollow:
            key.append(value.known_layout)
        elif kind is list or kind is tuple:
            key.append(tuple(value) if value and type(value[0]) is int else _key(value))
        elif kind in SCALARS or not isinstance(value, torch.Tensor):
            key.append((kind, value))
        elif internals.is_strided(value):
            key.append((value.shape, value.stride(), value.dtype))
        else:
            raise NeedsValues
    return tuple(key)


def _materialised(layouts: Any, device: Any) -> Any:
    if type(layouts) is Layout:
        return make(layouts, device)
    if type(layouts) in (list, tuple):
        return type(layouts)([_materialised(layout, device) for layout in layouts])
    return layouts


def _by_meta_kernel(operator: Any, call: Invocation) -> Any:
    if "data_dependent_output" in call.schema.tags:
        raise ReadsValues
    kwargs: Mapping[str, Any] = {name: _on_meta(value) for name, value in call.kwargs.items()}
    if "device" in call.schema.arguments[len(call.args) :]:
        kwargs = {**kwargs, "device": "meta"}
    try:
        return _layouts_of(operator(*map(_on_meta, call.args), **kwargs))
    except Exception as error:
        if "dynamic_output_shape" in call.schema.tags or call.schema.name == "torchvision.nms":
            raise ReadsValues from None
        raise NeedsValues from error


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        shape, strides, dtype = layout_of(value)
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return list(map(_on_meta, value)) if isinstance(value, list | tuple) else value


def _layouts_of(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return layout_of(result)
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(_layouts_of, result))
    return result

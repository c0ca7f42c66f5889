"""The table of `paddle.summary`."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any, NamedTuple

from layerscope._request import InputSpec, Source, make_array
from layerscope._request.inputs import dtype_name
from layerscope.compat._paddle_run import (
    ArgumentError,
    Layer,
    count_with_observer,
    fix_free_size,
    is_shape,
    paddle,
)

_HEADS = ("Layer (type)", "Input Shape", "Output Shape", "Param #")
_LEAST_WIDTHS = (15, 20, 20, 15)
_MEGABYTE_OF_FLOATS = 2**20 / 4


class _Row(NamedTuple):
    inputs: object
    outputs: object
    params: int
    trainable: int


def summarise(
    net: Layer, input_size: object, dtypes: object, given: Any, batch: int | None
) -> tuple[str, dict[str, int]]:
    if not isinstance(net, paddle.nn.Layer):
        raise ArgumentError(f"A {type(net).__name__} is not a layer. Give a paddle.nn.Layer.")
    if input_size is None and given is None:
        raise ArgumentError("Give either input_size, such as (1, 3, 224, 224), or input.")
    sizes = _sizes(input_size, batch) if input_size is not None else _sizes_of(given)
    args = (
        [given]
        if given is not None
        else _tensors(sizes if isinstance(sizes, list) else [sizes], dtypes)
    )
    rows: dict[str, _Row] = {}

    def note(path: str, layer: Layer, inputs: tuple[object, ...], output: object) -> None:
        if _has_row(layer, is_root=not path):
            rows[_label(layer, len(rows))] = _row(layer, inputs, output)

    count_with_observer(Source(net, args=args), note)
    totals = {
        "total_params": sum(row.params for row in rows.values()),
        "trainable_params": sum(row.trainable for row in rows.values()),
    }
    return _text(rows, _elements(sizes), **totals), totals


def _sizes(value: object, batch: int | None) -> object:
    """A shape as a tuple, or any nesting of shapes in lists."""
    if isinstance(value, paddle.static.InputSpec):
        return fix_free_size(value.shape)
    if isinstance(value, int):
        value = (value,)
    if is_shape(value):
        return fix_free_size(value if batch is None else (batch, *value))
    if not isinstance(value, list | tuple):
        raise ArgumentError(f"{value!r:.60} is not an input size. Give a tuple or an InputSpec.")
    return [_sizes(member, batch) for member in value]


def _sizes_of(given: Any) -> list[object]:
    members = given.values() if isinstance(given, Mapping) else given
    members = members if isinstance(given, Mapping | list | tuple) else [given]
    if not all(hasattr(member, "shape") for member in members):
        raise ArgumentError(
            "input is not a tensor, or a list or dict of them. Give input_size too."
        )
    return [tuple(member.shape) for member in members]


def _tensors(sizes: Any, dtypes: Any) -> Any:
    several = isinstance(dtypes, list | tuple)
    if isinstance(sizes, list):
        if several and len(dtypes) != len(sizes):
            raise ArgumentError(f"There are {len(sizes)} inputs. Give one dtype, or one for each.")
        return [_tensors(size, dtypes[n] if several else dtypes) for n, size in enumerate(sizes)]
    dtype = dtype_name(str((dtypes[0] if several else dtypes) or "float32").rpartition(".")[2])
    return paddle.to_tensor(make_array(InputSpec(sizes, dtype=dtype))).astype(dtype)


def _has_row(layer: Layer, is_root: bool) -> bool:
    if getattr(layer, "could_use_cudnn", False):  # a fused RNN, whose cells never run
        return True
    is_container = isinstance(layer, paddle.nn.Sequential | paddle.nn.LayerList)
    return not is_container and not (is_root and layer.sublayers())


def _label(layer: Layer, rows: int) -> str:
    """The class, and the layer's number among all of that class in the process."""
    number = layer.full_name().rpartition("_")[2]
    return f"{type(layer).__name__}-{(int(number) if number.isdecimal() else rows) + 1}"


def _row(layer: Layer, inputs: object, output: object) -> _Row:
    own = [p for p in layer._parameters.values() if p is not None]
    trainable = [p for p in own if p.trainable and not p.stop_gradient]
    counts = (sum(prod(p.shape) for p in group) for group in (own, trainable))
    return _Row(_shapes(inputs, None), _shapes(output, []), *counts)


def _shapes(value: object, otherwise: object) -> object:
    if isinstance(value, list | tuple):
        return [_shapes(member, otherwise) for member in value]
    return list(value.shape) if isinstance(value, paddle.Tensor) else otherwise


def _elements(shapes: Any) -> int:
    return prod(shapes) if is_shape(shapes) else sum(map(_elements, shapes))


def _text(rows: Mapping[str, _Row], inputs: int, total_params: int, trainable_params: int) -> str:
    cells = [(name, str(r.inputs), str(r.outputs), f"{r.params:,}") for name, r in rows.items()]
    widths = [
        max([least, *(len(row[n]) for row in cells)]) for n, least in enumerate(_LEAST_WIDTHS)
    ]

    def line(texts: Iterable[str]) -> str:
        return " ".join(f"{text:^{width}}" for text, width in zip(texts, widths, strict=True))

    thin, thick = ("-" * (sum(widths) + 5), "=" * (sum(widths) + 5))
    passes = 2 * sum(_elements(row.outputs) for row in rows.values())
    sizes = {
        "Input size": inputs,
        "Forward/backward pass size": passes,
        "Params size": total_params,
        "Estimated Total Size": inputs + passes + total_params,
    }
    lines = [thin, line(_HEADS), thick, *map(line, cells), thick]
    lines += [
        f"Total params: {total_params:,}",
        f"Trainable params: {trainable_params:,}",
        f"Non-trainable params: {total_params - trainable_params:,}",
        thin,
        *(f"{name} (MB): {floats / _MEGABYTE_OF_FLOATS:.2f}" for name, floats in sizes.items()),
        thin,
    ]
    return "\n".join(lines) + "\n"

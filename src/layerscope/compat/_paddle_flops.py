"""The formulas and the table of `paddle.flops`."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod

import numpy as np

from layerscope._records import Shape
from layerscope._request import InputSpec, Source
from layerscope.compat._paddle_run import (
    ArgumentError,
    Layer,
    count_with_observer,
    fix_free_size,
    is_shape,
    paddle,
)

_HEADS = ("Layer Name", "Input Shape", "Output Shape", "Params", "Flops")
Formula = Callable[[Layer, Shape, Shape], int]
Hook = Callable[..., None]
_Row = tuple[str, list[int], list[int], int, int]


def _bias(layer: Layer, x: Shape, y: Shape) -> int:
    return prod(y) * (layer.bias is not None)


def _transposed(layer: Layer, x: Shape, y: Shape) -> int:
    """Paddle charges the kernel for each output, although it is applied once for each input."""
    channels, _, *kernel = layer.weight.shape
    return int(prod(y) * (channels // layer._groups) * prod(kernel) + _bias(layer, x, y))


def _adaptive_pool(layer: Layer, x: Shape, y: Shape) -> int:
    return prod(y) * (prod(a // b for a, b in zip(x[2:], y[2:], strict=True)) + 1)


def _table(rows: Mapping[str, Formula]) -> Mapping[type, Formula]:
    return {
        getattr(paddle.nn, name): rule for names, rule in rows.items() for name in names.split()
    }


_WITH_MACS = _table({"Conv1D Conv2D Conv3D": _bias, "Linear": lambda layer, x, y: 0})
"""These layers are charged the MACs of the report, and the formula on top."""
_FORMULAS = {
    **_WITH_MACS,
    **_table(
        {
            "Conv1DTranspose Conv2DTranspose Conv3DTranspose": _transposed,
            "BatchNorm BatchNorm2D": lambda layer, x, y: 2 * prod(x),
            "ReLU ReLU6 Dropout": lambda layer, x, y: 0,
            "LeakyReLU AvgPool1D AvgPool2D AvgPool3D": lambda layer, x, y: prod(y),
            "AdaptiveAvgPool1D AdaptiveAvgPool2D AdaptiveAvgPool3D": _adaptive_pool,
        }
    ),
}


def count_flops(
    net: Layer, input_size: object, custom: Mapping[type, Hook], detail: bool
) -> tuple[list[str], int]:
    """The lines to print, and the total."""
    if isinstance(net, paddle.static.Program):
        raise ArgumentError(
            "A static Program is not counted. Save it with paddle.static.save_inference_model, "
            "and give the file to layerscope.summary."
        )
    if not isinstance(net, paddle.nn.Layer):
        warnings.warn("flops takes a paddle.nn.Layer.", stacklevel=3)
        return [], -1
    if not is_shape(input_size):
        raise ArgumentError("input_size is one shape with its batch, such as [1, 3, 224, 224].")
    leaves = {id(sub): sub for sub in net.sublayers(include_self=True) if not sub.sublayers()}
    rows = _rows(net, fix_free_size(input_size), list(leaves.values()), custom)
    params, total = sum(row[3] for row in rows), sum(row[4] for row in rows)
    lines = [_coverage(kind, custom) for kind in dict.fromkeys(map(type, leaves.values()))]
    lines += _grid(rows) if detail else ()
    return [*lines, f"Total Flops: {total}     Total Params: {params}"], total


def _rows(
    net: Layer, shape: Shape, leaves: Sequence[Layer], custom: Mapping[type, Hook]
) -> list[_Row]:
    counts: Counter[int] = Counter()
    last: dict[int, tuple[str, Shape, Shape]] = {}

    def note(path: str, layer: Layer, inputs: tuple[object, ...], output: object) -> None:
        x, y = _first_shape(inputs), _first_shape(output)
        last[id(layer)] = path, x, y
        if type(layer) in custom:
            counts[id(layer)] += _by_hook(custom[type(layer)], layer, inputs, output)
        elif type(layer) in _FORMULAS:
            counts[id(layer)] += _FORMULAS[type(layer)](layer, x, y)

    model = count_with_observer(Source(net, (InputSpec(shape),)), note)
    macs, rows = {layer.path: layer.own_macs for layer in model.layers}, []
    for layer in (leaf for leaf in leaves if id(leaf) in last):
        path, x, y = last[id(layer)]
        has_macs = type(layer) in _WITH_MACS and type(layer) not in custom
        params = sum(prod(parameter.shape) for parameter in layer.parameters())
        count = counts[id(layer)] + macs[path] * has_macs
        rows.append((layer.full_name(), list(x), list(y), params, count))
    return rows


def _first_shape(value: object) -> Shape:
    if isinstance(value, list | tuple) and value:
        return _first_shape(value[0])
    return tuple(getattr(value, "shape", ()))


def _by_hook(hook: Hook, layer: Layer, inputs: object, output: object) -> int:
    """Count a layer with the user's hook. The attribute that it sets is removed after the run."""
    layer.total_ops = paddle.zeros([1], "int64")
    hook(layer, inputs, output)
    return int(np.sum(np.asarray(layer.total_ops)))


def _coverage(kind: type, custom: Mapping[type, Hook]) -> str:
    """Say how a class is counted, in Paddle's words, because scripts may look for them."""
    if kind in custom:
        return f"Customize Function has been applied to {kind}"
    if kind in _FORMULAS:
        return f"{kind}'s flops has been counted"
    return f"Cannot find suitable count function for {kind}. Treat it as zero FLOPs."


def _grid(rows: Sequence[_Row]) -> Iterator[str]:
    cells = [list(map(str, row)) for row in (_HEADS, *rows)]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
    rule = f"+{'+'.join('-' * width for width in widths)}+"
    head, *body = (f"|{'|'.join(map(str.center, row, widths))}|" for row in cells)
    yield from (rule, head, rule, *body, rule)

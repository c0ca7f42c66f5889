"""`paddle.summary` and `paddle.flops`, with their arguments, tables and return values."""

import typing as _typing

__all__ = ["flops", "summary"]


def summary(
    net: object,
    input_size: object = None,
    dtypes: object = None,
    input: object = None,
    *,
    batch_size: int | None = None,
) -> dict[str, int]:
    """Print each layer's shapes and parameters; return `total_params` and `trainable_params`.

    `input_size` is a shape, an InputSpec or a list of them, in which one size may be None or -1.
    With `batch_size`, as in Paddle 2.0 beta, the shapes leave the batch out. `input` is passed to
    the layer as its one argument. As in Paddle, running statistics are non-trainable parameters.
    """
    from layerscope.compat._paddle_summary import summarise

    if isinstance(dtypes, int):  # the beta took batch_size third
        dtypes, batch_size = None, dtypes
    text, totals = summarise(net, input_size, dtypes, input, batch_size)
    print(text)
    return totals


def flops(
    net: object,
    input_size: _typing.Sequence[int],
    custom_ops: _typing.Mapping[type, _typing.Callable[..., None]] | None = None,
    print_detail: bool = False,
) -> int:
    """Print and return the total of Paddle's formulas, which is about the MACs.

    `custom_ops` maps a class of layer to `count(layer, inputs, output)`, which adds to
    `layer.total_ops`. `print_detail` prints a row for each layer.
    """
    from layerscope.compat._paddle_flops import count_flops

    lines, total = count_flops(net, input_size, custom_ops or {}, print_detail)
    if lines:
        print("\n".join(lines))
    return total

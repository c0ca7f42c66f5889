"""Sorts a step into a kind of kernel, and counts the work that the time of that kind follows."""

from collections.abc import Callable, Mapping
from math import prod

from layerscope._analysis.cost import cost
from layerscope._analysis.prediction import shapes
from layerscope._analysis.prediction.contractions import Counts, count_convolution, count_product
from layerscope._analysis.prediction.steps import Step

AFTER = " after "
"""Joins the kind of a kernel that may be fused to that of the kernel before it."""

Parts = list[tuple[str, Counts]]


def count_step(step: Step, block: int) -> Parts:
    """Return the kind and the counts of each kernel of a step. An uncounted operator has none."""
    if step.is_view:
        return _count_view(step)
    if 0 in step.shape or 0 in _input_shape(step):
        return []
    return _COUNTERS.get(step.op.kind, _count_other)(step, block)


def _count_view(step: Step) -> Parts:
    """Count a view that changes the rows. PyTorch puts others around each product."""
    source = step.sources[0]
    counts = step.shape[-1:] != _input_shape(step)[-1:] and not (source and source.is_view)
    return _plain("reshape", step) if counts else []


def _plain(kind: str, step: Step, **more: float) -> Parts:
    return [(kind, {"calls": 1, "outputs": prod(step.shape), **more})]


def _input_shape(step: Step) -> tuple[int, ...]:
    return step.data[0].shape or ()


def _count_attention(step: Step, block: int) -> Parts:
    attrs = step.op.attrs
    heads, queries, keys = attrs["batch"] * attrs["heads"], attrs["queries"], attrs["keys"]
    scores = {"calls": 1, "outputs": heads * queries * keys, "rows": heads * queries}
    parts = [
        count_product(heads, queries, attrs["key_width"], keys, False),
        ("softmax", scores),
        count_product(heads, queries, keys, attrs["value_width"], False),
    ]
    return parts + _count_projections(step, attrs["batch"] * queries)


def _count_projections(step: Step, rows: int) -> Parts:
    products = step.op.attrs.get("products", ())
    return [count_product(1, rows, depth, max(n // rows, 1), True) for n, depth in products]


def _count_matmul(step: Step, block: int) -> Parts:
    op, shape, has_weight = step.op, step.shape or (1,), len(step.data) < 2
    if "depth" not in op.attrs:
        return _count_projections(step, max(prod(shape[:-1]), 1))
    depth = op.attrs["depth"]
    has_weight = has_weight or op.inputs[1] not in step.data
    batch = 1 if has_weight else prod(shape[:-2])
    return [count_product(batch, prod(shape[:-1]) // max(batch, 1), depth, shape[-1], has_weight)]


def _count_recurrent(step: Step, block: int) -> Parts:
    steps, matrices = step.op.attrs["steps"], step.op.attrs["matrices"]
    weights = sum(map(prod, matrices))
    return _plain("recurrent", step, macs=steps * weights, weights=weights, rows=steps)


def _count_normalization(step: Step, block: int) -> Parts:
    if step.op.attrs["statistics"] == "stored":
        return _plain("batch norm", step)
    if "group" in step.name or "instance" in step.name:
        return _plain("group norm", step)
    if step.op.attrs["statistics"] == "rms":
        return _count_rows("rms norm", step)
    is_of_sum = (source := step.sources[0]) and _is_normalised_sum(source)
    return _count_rows(f"layer norm{AFTER}add" if is_of_sum else "layer norm", step)


def _is_normalised_sum(step: Step) -> bool:
    """Whether a sum of tokens is only normalised. Runtimes have one kernel for the two."""
    is_sum = step.name == "add" and len(step.shape) == 3 and len(step.data) == 2
    return is_sum and [user.op.attrs.get("statistics") for user in step.users] == ["computed"]


def _count_rows(kind: str, step: Step) -> Parts:
    return _plain(kind, step, rows=prod(step.shape[:-1]))


def _count_pooling(step: Step, block: int) -> Parts:
    attrs, before = step.op.attrs, _input_shape(step)
    aligned = "unaligned " * bool(before[1:2] and before[1] % block)
    if "kernel" not in attrs:
        return _plain(f"{aligned}global pool", step, inputs=prod(before))
    taps = prod(step.shape) * prod(attrs["kernel"])
    return _plain(f"{aligned}{attrs.get('mode', 'max')} pool", step, inputs=prod(before), taps=taps)


def _count_reduction(step: Step, block: int) -> Parts:
    if step.name == "layer norm":
        return _count_rows(step.name, step)
    before = _input_shape(step)
    name = "mean" if step.name in ("add", "reducesum", "reduction") else step.name
    way = "column" if step.shape[-1:] == before[-1:] else "row"
    return _plain(f"{way} {name}", step, inputs=prod(before) * step.op.attrs.get("steps", 1))


def _count_elementwise(step: Step, block: int) -> Parts:
    name, size = step.name, prod(step.shape)
    if name == "rms norm":
        return _count_rows(name, step)
    if name not in ("add", "sub", "mul", "div", "binaryop", "eltwise", "scale", "bias"):
        return _plain(name, step)
    least = min((tensor.shape or () for tensor in step.op.inputs), key=prod)
    rows = size / shapes.find_broadcast_span(step.shape, least)
    if name == "div":
        return _plain(name, step, rows=rows)
    if len(step.data) == 1 and (prod(least) < size or len(step.op.inputs) == 1):
        if name == "mul" and prod(least) in (1, size) and _is_beside_product(step):
            return _plain("scale of a product", step)
        return _plain("scale" if name in ("mul", "scale") else "shift", step, rows=rows)
    if prod(least) < size:
        return _plain("broadcast", step, rows=rows)
    if _is_normalised_sum(step):
        return _plain("add for a layer norm", step)
    return _plain(name if name in ("mul", "sub") else "add", step)


def _is_beside_product(step: Step) -> bool:
    neighbours = (*step.sources, *step.users)
    return any(n and n.op.kind == "matmul" and len(n.data) > 1 for n in neighbours)


def _count_move(step: Step, block: int) -> Parts:
    if "order" in step.op.attrs:
        return _count_transpose(step)
    if step.name in ("slice", "concat"):
        size = sum([prod(tensor.shape or ()) for tensor in step.op.outputs])
        whole, part = _input_shape(step), step.shape
        rows = size / shapes.find_common_span(whole, part)
        return [(step.name, {"calls": 1, "outputs": size, "rows": rows})]
    if step.name == "pad" and [user.op.kind for user in step.users] == ["convolution"]:
        return _plain("pad for a convolution", step)
    return _plain("slice", step)


def _count_transpose(step: Step) -> Parts:
    order = step.op.attrs["order"]
    sizes, moves = shapes.simplify_transpose(_input_shape(step), order)
    source = step.sources[0]
    if len(moves) < 2:
        return _plain("reshape", step)
    if order == (0, 2, 3, 1) and source and source.op.kind == "convolution":
        return _plain("channel transpose of a convolution", step)
    if feeds_convolution(step):
        return _plain("channel transpose for a convolution", step)
    if moves[-1] == len(moves) - 1:
        return _plain("block transpose", step, rows=prod(sizes[:-1]))
    if shapes.swaps_last_axes(order) and _feeds_product(step):
        return _plain("transpose for a product", step)
    return _plain("matrix transpose" if shapes.moves_one_axis(order) else "transpose", step)


def feeds_convolution(step: Step) -> bool:
    is_channels_first = step.op.attrs.get("order") == (0, 3, 1, 2)
    return is_channels_first and [user.op.kind for user in step.users] == ["convolution"]


def _feeds_product(step: Step) -> bool:
    while len(step.users) == 1:
        step = step.users[0]
        if not (step.is_view or (step.name == "mul" and len(step.data) == 1)):
            return step.op.kind == "matmul" and len(step.data) > 1
    return False


def _count_other(step: Step, block: int) -> Parts:
    found = cost(step.op)
    if found is None:
        return []
    work = {"macs": found.macs / step.op.repeat, "taps": found.flops / step.op.repeat}
    return _plain(step.name, step, **{name: count for name, count in work.items() if count})


_COUNTERS: Mapping[str, Callable[[Step, int], Parts]] = {
    "convolution": lambda step, block: [count_convolution(step, block)],
    "matmul": _count_matmul,
    "attention": _count_attention,
    "recurrent": _count_recurrent,
    "normalization": _count_normalization,
    "activation": lambda step, block: _plain(step.name.replace("clip", "relu6"), step),
    "softmax": lambda step, block: _count_rows(
        "column softmax" if step.op.attrs.get("across_rows") else "softmax", step
    ),
    "pooling": _count_pooling,
    "elementwise": _count_elementwise,
    "reduction": _count_reduction,
    "resize": lambda step, block: _plain(
        "nearest resize" if step.op.attrs.get("taps", 1) == 1 else "linear resize", step
    ),
    "gather": _count_move,
    "copy": _count_move,
    "view": _count_move,
}

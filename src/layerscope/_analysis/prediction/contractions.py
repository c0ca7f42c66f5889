"""Counts the work of convolutions and matrix multiplications."""

from math import prod

from layerscope._analysis.prediction.steps import Step

Counts = dict[str, float]

_ALIGNMENT = 4  # runtimes have their fast kernels only for channels in such multiples
_FILTERS = 4  # blocks of output channels that one pass over the input computes
_COLUMNS = 16  # of a product's result, which are computed together


def count_convolution(step: Step, block: int) -> tuple[str, Counts]:
    attrs, before = step.op.attrs, step.data[0].shape or ()
    kernel, groups = attrs["kernel"], attrs.get("groups", 1)
    inputs, outputs, taps = attrs["in_channels"], attrs["out_channels"], prod(kernel)
    positions = prod(step.shape) / outputs
    counts: Counts = {"calls": 1, "inputs": prod(before), "outputs": prod(step.shape)}
    counts["weights"] = weights = outputs * inputs // groups * taps
    if attrs.get("transposed"):
        counts["macs"] = prod(before) / inputs * weights
        counts["patches"] = prod(before) / inputs * outputs * taps
        return "transposed convolution", counts
    kind = _sort_convolution(step, block)
    if positions == 1 and groups == 1 and kind != "input convolution":  # it only reads weights
        return "unaligned " * kind.startswith("unaligned") + "vector convolution", counts
    if kind.startswith(("unaligned", "1-D", "3-D")):  # done as a product of copied patches
        counts.update(macs=positions * weights, patches=positions * taps * inputs, rows=groups)
        return kind, counts
    blocks = -(-outputs // groups // block)
    if "depthwise" in kind:
        macs = positions * taps * -(-outputs // block) * block
    else:
        depth = (
            inputs // groups if kind.startswith("input") else -(-inputs // groups // block) * block
        )
        macs = positions * taps * depth * groups * blocks * block
        counts["patches"] = positions * taps * depth * groups * -(-blocks // _FILTERS)
    counts["macs"], width = macs, step.shape[-1]
    padded = (width - 1) * max(attrs.get("stride") or (1,)) + kernel[-1] > before[-1]
    # The ends of a row take a slower path: its padding, and what is left over from whole steps.
    counts["edge_macs"] = macs * min((kernel[-1] - 1 if padded else 0) / width, 1)
    counts["row_macs"] = macs / (width if taps > 1 else positions)
    return kind, counts


def _sort_convolution(step: Step, block: int) -> str:
    attrs = step.op.attrs
    kernel, groups = attrs["kernel"], attrs.get("groups", 1)
    inputs, outputs = attrs["in_channels"], attrs["out_channels"]
    is_depthwise = groups == inputs == outputs and groups > 1
    if len(kernel) != 2:
        return f"{len(kernel)}-D {'depthwise ' * is_depthwise}convolution"
    is_strided = max(attrs.get("stride") or (1,)) > 1
    is_small = kernel == (3, 3) and max(attrs.get("dilation") or (1,)) == 1
    if is_depthwise:
        if inputs % min(block, _ALIGNMENT):
            return f"unaligned {'3x3 ' * is_small}depthwise convolution"
        size = "3x3 " if is_small else "5x5 " if kernel == (5, 5) else ""
        return f"{'strided ' * (is_strided and bool(size))}{size}depthwise convolution"
    if groups > 1:
        is_aligned = inputs // groups % block == outputs // groups % block == 0
        return f"{'unaligned ' * (not is_aligned)}grouped convolution"
    if inputs < max(block, _ALIGNMENT):
        return "input convolution"
    kind = "pointwise convolution" if kernel == (1, 1) else "convolution"
    if inputs % min(block, _ALIGNMENT):
        return f"unaligned {kind}"
    return "3x3 convolution" if is_small and not is_strided else kind


def count_product(
    batch: int, rows: int, depth: int, columns: int, has_weight: bool
) -> tuple[str, Counts]:
    """Count `batch` products of rows x depth by depth x columns."""
    macs = batch * rows * depth * -(-columns // _COLUMNS) * _COLUMNS
    counts: Counts = {"calls": 1, "macs": macs, "outputs": batch * rows * columns}
    if not has_weight:
        return "product", counts | {"inputs": batch * depth * (rows + columns), "rows": batch}
    counts.update(inputs=rows * depth, weights=depth * columns)
    return "vector linear" if rows == 1 else "linear", counts

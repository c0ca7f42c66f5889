"""Layers whose sizes suit the hardware badly, or whose time doesn't fit their size."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from layerscope._analysis.findings.context import OWN_RULE, RunContext
from layerscope._analysis.kernels import dense_channels, numeric_detail
from layerscope._base import units as units
from layerscope._base.units import plural
from layerscope._records import CONTRACTIONS, Finding, Kernel, kernel_title

PADDING_SHARE = 0.15  # of the time, or without times of the padded MACs
MIN_PADDING = 0.25
IMAGE_CHANNELS = 4
MEMORY_RATIO = 3
MEMORY_SHARE = 0.4
OUTLIER_RATIO = 3
OUTLIER_SHARE = 0.05
STEADY_SPREAD = 0.15
STEADY_RUNS = 5


def misaligned_channels(context: RunContext) -> Iterator[Finding]:
    table = (context.chip and context.chip.align) or context.traits.channel_multiples
    if not (multiples := table.get(context.precision or "")) or context.partial:
        return
    sizes = {n: found for n, k in enumerate(context.kernels) if (found := _channels(k, context))}
    used = {index: _used_share(pair, multiples) for index, pair in sizes.items()}
    weights = [
        (kernel.time_us or 0) if context.timed else (kernel.macs or 0) / used.get(index, 1)
        for index, kernel in enumerate(context.kernels)
    ]
    wasted = {n: weights[n] * (1 - part) for n, part in used.items() if part <= 1 - MIN_PADDING}
    if not any(wasted.values()) or sum(wasted.values()) < PADDING_SHARE * sum(weights):
        return
    indices, (before, after) = sorted(wasted), sizes[max(wasted, key=wasted.__getitem__)]
    yield context.make_finding(
        "misaligned-channels",
        indices,
        message=f"Channels are padded by a third or more in {plural(len(indices), 'convolution')}, "
        f"such as one from {before} to {after} channels{context.time_suffix(indices)}.",
        advice=f"Make input channels multiples of {multiples[0]} and output channels multiples of "
        f"{multiples[1]}. Rounding up costs next to nothing, and rounding down saves time.",
        effect="retrain",
        source="TensorRT developer guide" if context.unit == "GPU" else "RKNN2 SDK guide 5.2.5.1",
        saving_us=context.time(indices),
    )


def _channels(kernel: Kernel, context: RunContext) -> tuple[int, int] | None:
    """The channels of a dense convolution, unless it reads the image, which fixes them."""
    found, op = dense_channels(kernel), context.operator(kernel)
    if op and op.kind == "convolution" and op.attrs.get("groups", 1) == 1:
        found = op.attrs["in_channels"], op.attrs["out_channels"]
    return found if found and found[0] > IMAGE_CHANNELS and found[1] else None


def _used_share(pair: tuple[int, int], multiples: tuple[int, int]) -> float:
    """The share of the padded multiplications that is not padding."""
    first, second = (n / (n + -n % step) for n, step in zip(pair, multiples, strict=True))
    return first * second


def memory_bound(context: RunContext) -> Iterator[Finding]:
    indices = context.select(
        lambda k: (
            numeric_detail(k, "ddr_cycles") >= MEMORY_RATIO * numeric_detail(k, "npu_cycles") > 0
        )
    )
    if context.timed and not context.partial and context.is_significant(indices, MEMORY_SHARE):
        yield context.make_finding(
            "memory-bound",
            indices,
            message=f"Memory needs at least {MEMORY_RATIO} times the cycles of the arithmetic in "
            f"{plural(len(indices), 'layer')}{context.time_suffix(indices)}.",
            advice="Make their tensors smaller: lower the resolution early"
            + ("." if context.precision == "int8" else ", or quantise."),
            effect="depends",
            source="RKNN2 SDK guide 5.2.2",
            saving_us=context.time(indices),
        )


def slow_outlier(context: RunContext) -> Iterator[Finding]:
    if not context.timed or not _is_steady(context):
        return
    usual: dict[int, tuple[float, float, int]] = {}  # the median, the best, how many others
    for indices in _group_by_cost(context):
        times = [context.time([index]) for index in indices]
        typical = median(times)
        # One pause moves the median of a short trace, but not a layer's best time.
        best = (numeric_detail(context.kernels[n], "min_us") or context.time([n]) for n in indices)
        slow = (n for n, time in zip(indices, best, strict=True) if time >= OUTLIER_RATIO * typical)
        usual |= dict.fromkeys(slow, (typical, min(times), len(indices) - 1))
    excess = {index: context.time([index]) - typical for index, (typical, _, _) in usual.items()}
    indices = [
        index for index in sorted(excess) if context.share_of(excess[index]) >= OUTLIER_SHARE
    ]
    if not indices:
        return
    worst = max(indices, key=excess.__getitem__)
    kernel, (typical, _, others) = context.kernels[worst], usual[worst]
    name = kernel_title(kernel)
    yield context.make_finding(
        "slow-outlier",
        indices,
        message=f"{name} takes {context.describe_time([worst])}, "
        f"where {others} others of about its cost typically take {units.duration(typical)}."
        + (f" {plural(len(indices), 'layer')} stand out so." if len(indices) > 1 else ""),
        advice="Time the model again, warmed up: one pause looks the same. If it stays slow, look "
        "for what sets it apart, such as its stride, dilation, precision or denormal weights.",
        effect="depends",
        source=OWN_RULE,
        saving_us=sum(context.time([index]) - usual[index][1] for index in indices),
    )


def _is_steady(context: RunContext) -> bool:
    """Whether the timing was steady, as a busy machine causes outliers. A log is trusted."""
    run = context.run
    if run.noisy:
        return False
    if not (run.samples_us and run.latency_us.median):
        return True
    latency = run.latency_us.median
    calm = (run.latency_us.spread or 0) < STEADY_SPREAD * latency
    return calm and len(run.samples_us) >= STEADY_RUNS and 0.7 < context.sum_us / latency < 1.4


def _group_by_cost(context: RunContext) -> list[list[int]]:
    """Find groups of three or more contractions of the same cost."""
    groups = defaultdict(list)
    for index, kernel in enumerate(context.kernels):
        if kernel.kind in CONTRACTIONS and kernel.time_us and (key := _cost_key(kernel, context)):
            groups[kernel.kind, kernel.unit, kernel.calls, key].append(index)
    return [indices for indices in groups.values() if len(indices) >= 3]


def _cost_key(kernel: Kernel, context: RunContext) -> object:
    """A key that kernels of equal cost share: their MACs, or else their shapes and window."""
    op = context.operator(kernel)
    results = tuple(tensor.shape for tensor in op.outputs) if op else kernel.output_shapes
    if kernel.macs:
        return kernel.macs, results[:1]
    weight = kernel.input_shapes[1] if len(kernel.input_shapes) > 1 else None
    window = kernel.details.get("kernel") or (weight and len(weight) == 4)
    return results and window and (kernel.op, kernel.input_shapes[:2], results[0], window)

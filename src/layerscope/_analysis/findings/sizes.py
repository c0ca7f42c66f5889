"""Layers whose sizes suit the hardware badly, or whose time doesn't fit their size."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import median

from layerscope._analysis.findings.context import OWN_RULE, RunContext
from layerscope._analysis.kernels import channels, figure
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

_ALIGN: Mapping[str, Mapping[str, tuple[int, int]]] = {
    "rknn2": {"int8": (32, 16)},  # the least that any of its chips asks for
    "trtexec": {"int8": (32, 32), "float16": (8, 8)},
}


def misaligned_channels(case: RunContext) -> Iterator[Finding]:
    table = (case.chip and case.chip.align) or _ALIGN.get(case.run.runtime, {})
    if not (multiples := table.get(case.precision or "")) or case.partial:
        return
    sizes = {n: found for n, k in enumerate(case.kernels) if (found := _channels(k, case))}
    used = {number: _used(pair, multiples) for number, pair in sizes.items()}
    weights = [
        (kernel.time_us or 0) if case.timed else (kernel.macs or 0) / used.get(number, 1)
        for number, kernel in enumerate(case.kernels)
    ]
    wasted = {n: weights[n] * (1 - part) for n, part in used.items() if part <= 1 - MIN_PADDING}
    if not any(wasted.values()) or sum(wasted.values()) < PADDING_SHARE * sum(weights):
        return
    numbers, (before, after) = sorted(wasted), sizes[max(wasted, key=wasted.__getitem__)]
    yield case.finding(
        "misaligned-channels",
        numbers,
        message=f"Channels are padded by a third or more in {plural(len(numbers), 'convolution')}, "
        f"such as one from {before} to {after} channels{case.spent(numbers)}.",
        advice=f"Make input channels multiples of {multiples[0]} and output channels multiples of "
        f"{multiples[1]}. Rounding up costs next to nothing, and rounding down saves time.",
        effect="retrain",
        source="TensorRT developer guide" if case.unit == "GPU" else "RKNN2 SDK guide 5.2.5.1",
        saving_us=case.time(numbers),
    )


def _channels(kernel: Kernel, case: RunContext) -> tuple[int, int] | None:
    """Of a dense convolution, unless it reads the image, whose channels are not a choice."""
    found, op = channels(kernel), case.operator(kernel)
    if op and op.kind == "convolution" and op.attrs.get("groups", 1) == 1:
        found = op.attrs["in_channels"], op.attrs["out_channels"]
    return found if found and found[0] > IMAGE_CHANNELS and found[1] else None


def _used(pair: tuple[int, int], multiples: tuple[int, int]) -> float:
    """The share of the padded products that is not padding."""
    first, second = (n / (n + -n % step) for n, step in zip(pair, multiples, strict=True))
    return first * second


def memory_bound(case: RunContext) -> Iterator[Finding]:
    numbers = case.where(
        lambda k: figure(k, "ddr_cycles") >= MEMORY_RATIO * figure(k, "npu_cycles") > 0
    )
    if case.timed and not case.partial and case.matters(numbers, MEMORY_SHARE):
        yield case.finding(
            "memory-bound",
            numbers,
            message=f"Memory needs at least {MEMORY_RATIO} times the cycles of the arithmetic in "
            f"{plural(len(numbers), 'layer')}{case.spent(numbers)}.",
            advice="Make their tensors smaller: lower the resolution early"
            + ("." if case.precision == "int8" else ", or quantise."),
            effect="depends",
            source="RKNN2 SDK guide 5.2.2",
            saving_us=case.time(numbers),
        )


def slow_outlier(case: RunContext) -> Iterator[Finding]:
    if not case.timed or not _is_steady(case):
        return
    usual: dict[int, tuple[float, float, int]] = {}  # the median, the best, how many others
    for numbers in _equals(case):
        times = [case.time([number]) for number in numbers]
        typical = median(times)
        # One pause moves the median of a short trace, but not a layer's best time.
        best = (figure(case.kernels[n], "min_us") or case.time([n]) for n in numbers)
        slow = (n for n, time in zip(numbers, best, strict=True) if time >= OUTLIER_RATIO * typical)
        usual |= dict.fromkeys(slow, (typical, min(times), len(numbers) - 1))
    excess = {number: case.time([number]) - typical for number, (typical, _, _) in usual.items()}
    numbers = [
        number for number in sorted(excess) if case.share_of(excess[number]) >= OUTLIER_SHARE
    ]
    if not numbers:
        return
    worst = max(numbers, key=excess.__getitem__)
    kernel, (typical, _, others) = case.kernels[worst], usual[worst]
    name = kernel_title(kernel)
    yield case.finding(
        "slow-outlier",
        numbers,
        message=f"{name} takes {case.cost([worst])}, "
        f"where {others} others of about its cost typically take {units.duration(typical)}."
        + (f" {plural(len(numbers), 'layer')} stand out so." if len(numbers) > 1 else ""),
        advice="Time the model again, warmed up: one pause looks the same. If it stays slow, look "
        "for what sets it apart, such as its stride, dilation, precision or denormal weights.",
        effect="depends",
        source=OWN_RULE,
        saving_us=sum(case.time([number]) - usual[number][1] for number in numbers),
    )


def _is_steady(case: RunContext) -> bool:
    """A busy machine makes outliers of its own. A log is taken at its word."""
    run = case.run
    if not (run.samples_us and run.latency_us.median):
        return True
    latency = run.latency_us.median
    calm = (run.latency_us.spread or 0) < STEADY_SPREAD * latency
    return calm and len(run.samples_us) >= STEADY_RUNS and 0.7 < case.sum_us / latency < 1.4


def _equals(case: RunContext) -> list[list[int]]:
    """Groups of three or more products of the same cost."""
    groups = defaultdict(list)
    for number, kernel in enumerate(case.kernels):
        if kernel.kind in CONTRACTIONS and kernel.time_us and (key := _cost_key(kernel, case)):
            groups[kernel.kind, kernel.unit, kernel.calls, key].append(number)
    return [numbers for numbers in groups.values() if len(numbers) >= 3]


def _cost_key(kernel: Kernel, case: RunContext) -> object:
    """Equal MACs and results; else equal shapes, where they include the window's."""
    op = case.operator(kernel)
    results = tuple(tensor.shape for tensor in op.outputs) if op else kernel.output_shapes
    if kernel.macs:
        return kernel.macs, results[:1]
    weight = kernel.input_shapes[1] if len(kernel.input_shapes) > 1 else None
    window = kernel.details.get("kernel") or (weight and len(weight) == 4)
    return results and window and (kernel.op, kernel.input_shapes[:2], results[0], window)

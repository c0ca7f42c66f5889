"""Parts of a graph that have an equal but cheaper form."""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise

from layerscope._analysis import patterns
from layerscope._analysis.findings.context import RunContext, is_boundary
from layerscope._records import CONTRACTIONS, Finding, Kernel

POOL_SHARE = {"NPU": 0.03, "GPU": 0.05, "CPU": 0.10}
FOCUS_SHARE = {"NPU": 0.02, "GPU": 0.02, "CPU": 0.05}
BATCHNORM_SHARE = 0.05

_BATCHNORM = re.compile(r"(?i)batch_?norm|spatialbn|^scale(shift)?$|^bn$")
_FOLDING = {
    "ncnn": "Fold each into the weights of the convolution before it, with ncnnoptimize.",
    "torch": "Fold each into the weights of the layer before it, with "
    "torch.nn.utils.fuse_conv_bn_eval or by exporting the model.",
}


def large_pools(case: RunContext) -> Iterator[Finding]:
    groups = list(_pools_in_graph(case) if case.links else _pools_in_log(case))
    numbers = [number for group, _ in groups for number in group]
    if not case.matters(numbers, POOL_SHARE[case.unit]) or not (case.timed or case.unit == "NPU"):
        return
    windows = [sizes for _, sizes in groups]
    if windows[0]:
        sizes = ", ".join(dict.fromkeys(f"{k}x{k}" for some in windows for k in some))
        message = f"Max-pools of {sizes} run at stride 1{case.spent(numbers)}."
    else:
        message = (
            f"Three pools in a row, each slower than the last, take {case.cost(numbers)}. "
            "That looks like an SPP block of 5x5, 9x9 and 13x13 windows."
        )
    pyramids = [group for group, sizes in groups if not sizes or _is_pyramid(sizes)]
    kept = [group[0] for group in pyramids if group]
    yield case.finding(
        "large-pools",
        numbers,
        message=message,
        advice="Chain small stride-1 max-pools: two of 5x5 make a 9x9, and three a 13x13."
        + (" On a CPU this may gain nothing, so measure it." if case.unit == "CPU" else ""),
        effect="exact",
        source="ultralytics/yolov5, pull request 4420",
        saving_us=case.time(case.with_conversions(numbers)) - case.time(kept),
        flags="--apply spp-cascade" if pyramids else None,
    )


def _is_pyramid(sizes: list[int]) -> bool:
    return len(sizes) > 1 and all(b - a == sizes[0] - 1 for a, b in pairwise(sizes))


def _pools_in_graph(case: RunContext) -> Iterator[tuple[list[int], list[int]]]:
    """The kernels of each group, and their windows."""
    assert case.links
    for places in patterns.large_pool_groups(case.links):
        yield case.running(places), [patterns.window(case.links.ops[place]) for place in places]


def _pools_in_log(case: RunContext) -> Iterator[tuple[list[int], list[int]]]:
    """A log gives no windows. A chain's pools take equal times, and a pyramid's do not."""
    working = case.where(lambda k: not k.inserted and k.kind != "view") if case.ordered else []
    for pooling, group in groupby(working, key=lambda n: _may_be_max_pool(case.kernels[n])):
        numbers = sorted(group, key=lambda number: case.time([number]))
        shapes = {case.kernels[number].output_shapes[:1] for number in numbers}
        if pooling and len(numbers) == 3 and len(shapes) == 1:
            low, middle, high = (case.time([number]) for number in numbers)
            if low and middle >= 1.5 * low and high >= 2.5 * low:
                yield numbers, []


def _may_be_max_pool(kernel: Kernel) -> bool:
    average = re.search(r"(?i)avg|average", f"{kernel.op} {kernel.name}")
    return kernel.kind == "pooling" and not average


def focus_layer(case: RunContext) -> Iterator[Finding]:
    if case.links:
        found = list(patterns.focus_layers(case.links))
        numbers = case.running(place for places, _ in found for place in places)
        after = case.running(convolution for _, convolution in found)
    else:
        numbers, after = _focus_in_log(case)
    if case.matters(numbers, FOCUS_SHARE[case.unit]) and (case.timed or case.unit != "CPU"):
        yield case.finding(
            "focus-layer",
            numbers,
            message="Strided slices and a concat rearrange the pixels for a convolution, as in "
            f"YOLOv5's Focus layer{case.spent(numbers)}.",
            advice="Use one stride-2 convolution with twice the kernel (6x6 for 3x3) instead.",
            effect="exact",
            source="ultralytics/yolov5, issue 4825",
            saving_us=case.time(case.with_conversions([*numbers, *after])),
            flags="--apply focus-conv",
        )


def _focus_in_log(case: RunContext) -> tuple[list[int], list[int]]:
    """The kernels before the first convolution, and that convolution."""
    first = case.where(lambda kernel: kernel.kind in CONTRACTIONS)[:1]
    if not first or not case.ordered or case.kernels[first[0]].kind != "convolution":
        return [], []
    head = [n for n in range(first[0]) if not is_boundary(case.kernels[n])]
    words = {n: f"{case.kernels[n].op} {case.kernels[n].name}".lower() for n in head}
    slices = [n for n in head if "slice" in words[n] or "crop" in words[n]]
    concats = [n for n in head if "concat" in words[n] and n not in slices]
    return (sorted(slices + concats), first) if len(slices) >= 4 and len(concats) == 1 else ([], [])


def unfused_batchnorm(case: RunContext) -> Iterator[Finding]:
    """Only a run shows this: every converter would fold the BatchNorm of a model file."""
    if case.links:
        numbers = case.running(patterns.foldable_batchnorms(case.links))
    else:
        numbers = list(_batchnorms_in_log(case))
    if case.timed and case.matters(numbers, BATCHNORM_SHARE):
        layers = case.within(numbers, "layer")
        yield case.finding(
            "unfused-batchnorm",
            numbers,
            message=f"BatchNorm runs as a step of its own{layers}{case.spent(numbers)}.",
            advice=_FOLDING.get(
                case.run.runtime, "Fold each one that follows a convolution into its weights."
            ),
            effect="rounding",
            source="ncnn's documentation of ncnnoptimize",
            saving_us=case.time(case.with_conversions(numbers)),
            flags="" if case.run.runtime == "torch" else "--apply fold-batchnorm",  # export folds
        )


def _batchnorms_in_log(case: RunContext) -> Iterator[int]:
    """Caffe's BatchNorm has its Scale after it. One after a sum or a ReLU can't be folded."""
    foldable = not case.ordered
    for number, kernel in enumerate(case.kernels):
        if foldable and _BATCHNORM.search(kernel.op or ""):
            yield number
        elif case.ordered and not kernel.inserted:
            fused = re.search(r"(?i)add|relu|sum", kernel.op or "")
            foldable = kernel.kind == "convolution" and not fused

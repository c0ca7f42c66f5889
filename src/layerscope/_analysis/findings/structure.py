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


def large_pools(context: RunContext) -> Iterator[Finding]:
    groups = list(_pools_in_graph(context) if context.adjacency else _pools_in_log(context))
    indices = [index for group, _ in groups for index in group]
    if not context.is_significant(indices, POOL_SHARE[context.unit]) or not (
        context.timed or context.unit == "NPU"
    ):
        return
    windows = [sizes for _, sizes in groups]
    if windows[0]:
        sizes = ", ".join(dict.fromkeys(f"{k}x{k}" for group_sizes in windows for k in group_sizes))
        message = f"Max-pools of {sizes} run at stride 1{context.time_suffix(indices)}."
    else:
        message = (
            f"Three pools in a row take {context.describe_time(indices)}. Their times are "
            "very unequal, as in an SPP block of 5x5, 9x9 and 13x13 windows."
        )
    pyramids = [group for group, sizes in groups if not sizes or _is_pyramid(sizes)]
    kept = [group[0] for group in pyramids if group]
    yield context.make_finding(
        "large-pools",
        indices,
        message=message,
        advice="Chain small stride-1 max-pools: two of 5x5 make a 9x9, and three a 13x13."
        + (" On a CPU this may gain nothing, so measure it." if context.unit == "CPU" else ""),
        effect="exact",
        source="ultralytics/yolov5, pull request 4420",
        saving_us=context.time(indices) - context.time(kept),
        flags=("--apply", "spp-cascade") if pyramids else None,
    )


def _is_pyramid(sizes: list[int]) -> bool:
    return len(sizes) > 1 and all(b - a == sizes[0] - 1 for a, b in pairwise(sizes))


def _pools_in_graph(context: RunContext) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the kernels of each group of pools, and their window sizes."""
    assert context.adjacency
    for operators in patterns.find_large_pools(context.adjacency):
        yield (
            context.kernels_of(operators),
            [patterns.window_size(context.adjacency.ops[op]) for op in operators],
        )


def _pools_in_log(context: RunContext) -> Iterator[tuple[list[int], list[int]]]:
    """Find pyramids by their unequal times, as a log gives no window sizes."""
    working = (
        context.select(lambda k: not k.inserted and k.kind != "view") if context.ordered else []
    )
    for pooling, group in groupby(working, key=lambda n: _may_be_max_pool(context.kernels[n])):
        indices = sorted(group, key=lambda index: context.time([index]))
        shapes = {context.kernels[index].output_shapes[:1] for index in indices}
        if pooling and len(indices) == 3 and len(shapes) == 1:
            low, middle, high = (context.time([index]) for index in indices)
            if low and middle >= 1.5 * low and high >= 2.5 * low:
                yield indices, []


def _may_be_max_pool(kernel: Kernel) -> bool:
    average = re.search(r"(?i)avg|average", f"{kernel.op} {kernel.name}")
    return kernel.kind == "pooling" and not average


def focus_layer(context: RunContext) -> Iterator[Finding]:
    if context.adjacency:
        indices = context.kernels_of(patterns.find_focus_layers(context.adjacency))
    else:
        indices = _focus_in_log(context)
    if context.is_significant(indices, FOCUS_SHARE[context.unit]) and (
        context.timed or context.unit != "CPU"
    ):
        yield context.make_finding(
            "focus-layer",
            indices,
            message="Strided slices and a concat rearrange the pixels for a convolution, as in "
            f"YOLOv5's Focus layer{context.time_suffix(indices)}.",
            advice="Use one stride-2 convolution with twice the kernel (6x6 for 3x3) instead.",
            effect="exact",
            source="ultralytics/yolov5, issue 4825",
            saving_us=context.time(indices),
            flags=("--apply", "focus-conv"),
        )


def _focus_in_log(context: RunContext) -> list[int]:
    """Find the slices and the concat before the first convolution."""
    first = context.select(lambda kernel: kernel.kind in CONTRACTIONS)[:1]
    if not first or not context.ordered or context.kernels[first[0]].kind != "convolution":
        return []
    head = [n for n in range(first[0]) if not is_boundary(context.kernels[n])]
    words = {n: f"{context.kernels[n].op} {context.kernels[n].name}".lower() for n in head}
    slices = [n for n in head if "slice" in words[n] or "crop" in words[n]]
    concats = [n for n in head if "concat" in words[n] and n not in slices]
    return sorted(slices + concats) if len(slices) >= 4 and len(concats) == 1 else []


def unfused_batchnorm(context: RunContext) -> Iterator[Finding]:
    """Report BatchNorm kernels. Only a run shows them, as every converter tries to fold them."""
    if context.adjacency:
        indices = context.kernels_of(patterns.find_foldable_batchnorms(context.adjacency))
    else:
        indices = list(_batchnorms_in_log(context))
    if context.timed and context.is_significant(indices, BATCHNORM_SHARE):
        layers = context.count_suffix(indices, "layer")
        yield context.make_finding(
            "unfused-batchnorm",
            indices,
            message=f"BatchNorm runs as a step of its own{layers}{context.time_suffix(indices)}.",
            advice="Fold each one that follows a convolution into its weights.",
            effect="rounding",
            source="ncnn's documentation of ncnnoptimize",
            saving_us=context.time(indices),
            flags=() if context.traits.eager else ("--apply", "fold-batchnorm"),  # export folds
        )


def _batchnorms_in_log(context: RunContext) -> Iterator[int]:
    """Yield each BatchNorm, and Caffe's Scale after it, that directly follows a convolution."""
    foldable = not context.ordered
    for index, kernel in enumerate(context.kernels):
        if foldable and _BATCHNORM.search(kernel.op or ""):
            yield index
        elif context.ordered and not kernel.inserted:
            fused = re.search(r"(?i)add|relu|sum", kernel.op or "")
            foldable = kernel.kind == "convolution" and not fused

"""The shapes of detectors' operators. Where the data decides a size, it is the largest possible."""

from math import isclose, prod

import numpy as np

from layerscope._readers.paddle.nodes import Node, words
from layerscope._records import Shape

AT_MOST = frozenset(
    words("""multiclass_nms3 matrix_nms nms generate_proposals nonzero masked_select unique
    unique_consecutive""")
)
"""The operators whose results are taken at their largest."""


def count_boxes(node: Node) -> None:
    """Fill in the last result, the number of boxes in each image, which later operators use."""
    if node.key in ("multiclass_nms3", "matrix_nms", "generate_proposals") and node.outputs[2:]:
        boxes, counts = node.outputs[0], node.outputs[2]
        if boxes.shape and counts.shape and counts.shape[0]:
            counts.data = np.full(counts.shape, boxes.shape[0] // counts.shape[0], counts.dtype)


def yolo_box(node: Node) -> list[Shape]:
    batch, _, height, width = node.shape()
    boxes = len(node.ints("anchors")) // 2 * height * width
    return [(batch, boxes, 4), (batch, boxes, node.args["class_num"])]


def prior_box(node: Node) -> list[Shape]:
    ratios = [1.0]
    for ratio in node.numbers("aspect_ratios"):
        if not any(isclose(ratio, known, abs_tol=1e-6) for known in ratios):
            ratios += [ratio, 1 / ratio] if node.get("flip") else [ratio]
    priors = len(ratios) * len(node.numbers("min_sizes")) + len(node.numbers("max_sizes"))
    return [(*node.shape()[2:], priors, 4)] * 2


def anchors(node: Node) -> list[Shape]:
    count = len(node.numbers("aspect_ratios")) * len(node.numbers("anchor_sizes"))
    return [(*node.shape()[2:], count, 4)] * 2


def box_coder(node: Node) -> list[Shape]:
    if node.get("code_type") == "encode_center_size":
        return [(node.shape()[0], node.shape("prior_box")[0], 4)]
    return [node.shape()]


def class_suppression(node: Node) -> list[Shape]:
    """Scores of two dimensions are those of a second stage, with all images' boxes in a row."""
    if len(node.shape("scores")) == 2:
        batch = node.shape("rois_num")[0] if node.get("rois_num") else 1
        boxes, classes = -(-node.shape("scores")[0] // batch), node.shape("scores")[1]
    else:
        batch, classes, boxes = node.shape("scores")
    most = classes * _apply_limit(boxes, node.args["nms_top_k"])
    kept = batch * _apply_limit(most, node.args["keep_top_k"])
    return [(kept, node.shape()[-1] + 2), (kept, 1), (batch,)]


def proposals(node: Node) -> list[Shape]:
    batch, *anchor_grid = node.shape()
    most = _apply_limit(prod(anchor_grid), node.args["pre_nms_top_n"])
    kept = batch * _apply_limit(most, node.args["post_nms_top_n"])
    return [(kept, 4), (kept, 1), (batch,)]


def _apply_limit(count: int, limit: int) -> int:
    return min(count, limit) if limit > 0 else count


def distributed_proposals(node: Node) -> list[Shape]:
    """Whichever way the boxes are shared among the levels, their total cost is the same."""
    boxes, levels = node.shape()[0], node.args["max_level"] - node.args["min_level"] + 1
    shares: list[Shape] = [((boxes + level) // levels, 4) for level in range(levels)]
    counts = [value.dims for value in node.operands[1:]] or [(1,)]
    return [*shares, *counts * (len(node.outputs) - levels - 1), (boxes, 1)]


def regions(node: Node) -> list[Shape]:
    channels = node.get("output_channels", node.shape()[1])
    size = node.args["pooled_height"], node.args["pooled_width"]
    return [(node.shape("boxes")[0], channels, *size)]

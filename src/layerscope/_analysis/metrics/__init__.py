"""Metrics that say whether a model gives the right answers. Each is one line of METRICS.

A metric reduces the outputs for one sample to an answer, and scores it against the label or
against the original model's answer. Only those answers are kept, not the outputs.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from layerscope._analysis.metrics import boxes, classes, cosine, ctc, mask, tokens
from layerscope._analysis.metrics.task import Score, Task, share_equal
from layerscope._request import Array, Feeds, Outputs


class Metric(NamedTuple):
    """`needs` describes the output that `fits`. `named_labels` says that labels may be text."""

    needs: str
    fits: Callable[[Array], bool]
    answer: Callable[[Outputs, Feeds, Task], Array]
    score: Callable[[Array, Array], Score] = share_equal
    read_label: Callable[[object, Task], Array] | None = None
    named_labels: bool = False


# fmt: off
METRICS: Mapping[str, Metric] = {
    "top1": Metric("one score for each class", classes.is_scores, classes.best_class,
                   classes.has_class, classes.read_class, True),
    "top5": Metric("scores for more than 5 classes", classes.is_many_scores,
                   classes.best_five_classes, classes.has_class, classes.read_class, True),
    "cosine": Metric("an embedding", cosine.is_vector, cosine.embed, cosine.score_cosine,
                     cosine.read_vector),
    "ctc": Metric("scores for each time step and character", ctc.is_sequence, ctc.decode,
                  ctc.score_characters, ctc.read_text, True),
    "mask": Metric("a map with a height and a width", mask.is_map, mask.segment,
                   mask.score_overlap, mask.read_mask),
    "boxes": Metric("boxes with scores", boxes.is_detections, boxes.detect, boxes.score_matches,
                    boxes.read_boxes),
    tokens.NEXT_TOKEN: Metric("scores for each position and token", tokens.is_token_scores,
                              tokens.predict_tokens),
}
# fmt: on

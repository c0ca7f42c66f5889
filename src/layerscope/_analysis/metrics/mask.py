"""The metric mask: the overlap of two segmentations, as intersection over union."""

import numpy as np

from layerscope._analysis.metrics.task import LabelError, Score, Task, to_numbers
from layerscope._base import units
from layerscope._request import Array, Feeds, Outputs

_IGNORED = 255  # as in Pascal VOC and Cityscapes


def is_map(output: Array) -> bool:
    """Whether this is a height and width, with or without a score for each class."""
    return output.ndim in (3, 4) and len(output) == 1 and np.squeeze(output).ndim >= 2


def segment(outputs: Outputs, feeds: Feeds, task: Task) -> Array:
    """Return a map of booleans for one channel, or else of class numbers."""
    output = np.squeeze(outputs[task.output])
    if output.ndim == 3:
        image = next((array for array in feeds.values() if array.ndim == 4), None)
        last = image is not None and image.shape[-1] in (1, 3) and image.shape[1] not in (1, 3)
        output = output.argmax(-1 if last else 0)
    elif task.is_float:
        found: Array = output > (0.5 if task.probabilities else 0)
        return found
    return output.astype(np.min_scalar_type(output.max()))


def read_mask(label: object, task: Task) -> Array:
    values = np.squeeze(to_numbers(label))
    is_binary = task.is_float and sum(size > 1 for size in task.shape) == 2
    return values >= 0.5 if is_binary else values.astype(np.int64)


def score_overlap(answer: Array, expected: Array) -> Score:
    """Pool the pixels of a binary mask. With more classes, average over those in the sample."""
    if answer.shape != expected.shape:
        shapes = units.shape(expected.shape), units.shape(answer.shape)
        raise LabelError("is {}, but the model's mask is {}".format(*shapes))
    if expected.dtype == bool:
        union = int(np.count_nonzero(answer | expected))
        return Score(int(np.count_nonzero(answer & expected)) / union if union else 1, union)
    judged = (expected != _IGNORED) & (expected >= 0)
    first, second = answer[judged].astype(np.int64), expected[judged].astype(np.int64)
    if not second.size:
        return Score(1, 0)
    count = int(max(first.max(), second.max())) + 1
    both = np.bincount(first[first == second], minlength=count)
    either = np.bincount(first, minlength=count) + np.bincount(second, minlength=count) - both
    return Score(float(np.mean(both[either > 0] / either[either > 0])))

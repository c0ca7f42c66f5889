"""The metric cosine: the angle between two embeddings."""

import numpy as np

from layerscope._analysis.metrics.task import LabelError, Score, Task, to_numbers
from layerscope._request import Array, Feeds, Outputs


def is_vector(output: Array) -> bool:
    return output.dtype.kind in "fiu" and output.size > 1


def embed(outputs: Outputs, feeds: Feeds, task: Task) -> Array:
    """Average over the tokens that the mask keeps. Without a mask, take the whole output."""
    output = outputs[task.output].astype(np.float32)
    masks = (array for name, array in feeds.items() if "mask" in name.lower())
    mask = next((mask for mask in masks if mask.shape == output.shape[:2]), None)
    if output.ndim == 3 and mask is not None and mask.any():
        output = output[mask != 0].mean(axis=0)
    return output.ravel()


def read_vector(label: object, task: Task) -> Array:
    return to_numbers(label).ravel()


def score_cosine(answer: Array, expected: Array) -> Score:
    if answer.shape != expected.shape:
        raise LabelError(f"has {expected.size:,} values, but the model gives {answer.size:,}")
    first, second = answer.astype(np.float64), expected.astype(np.float64)
    norms = np.sqrt((first @ first) * (second @ second))
    if not norms:
        return Score(float(np.array_equal(first, second)))
    return Score(float(np.clip(first @ second / norms, 0, 1)))

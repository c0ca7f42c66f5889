"""Chooses a metric from a model's first outputs, and the output that it judges."""

import re
from collections.abc import Sequence

import numpy as np

from layerscope._analysis.metrics import METRICS, boxes, tokens
from layerscope._analysis.metrics.task import Task
from layerscope._base import units
from layerscope._base.errors import LayerscopeError
from layerscope._request import Array, Feeds, Outputs

_EMBEDDING = re.compile("embed|hidden|feature|pool", re.IGNORECASE)
_SCORES = re.compile("logit|prob|score", re.IGNORECASE)
_PREFERRED = {
    "boxes": re.compile("box", re.IGNORECASE),
    **dict.fromkeys(("top1", "top5", tokens.NEXT_TOKEN), _SCORES),
}
_MAX_CLASSES = 25_000
_MAX_LOGIT = 64
_ROUNDING = 0.02  # a quantised probability may lie just outside 0 to 1


def check_metric_name(name: str) -> str:
    key = re.sub(r"[-_ ]", "", name.lower())
    known = {re.sub(r"[-_]", "", metric): metric for metric in METRICS}
    if key not in known:
        raise LayerscopeError(
            f"'{name}' is not a metric. Use one of {', '.join(METRICS)}, or FILE.py:FUNCTION."
        )
    return known[key]


def describe_task(name: str, first: Sequence[Outputs], classes: Sequence[str]) -> Task | None:
    """Find the output that the metric can judge. `first` are the outputs for a few samples."""
    fitting = [key for key, array in first[0].items() if METRICS[name].fits(array)]
    if not fitting:
        return None
    preferred = [key for key in fitting if name in _PREFERRED and _PREFERRED[name].search(key)]
    key = (preferred or fitting)[0]
    values = [outputs[key] for outputs in first]
    bounded = not any(
        (array < -_ROUNDING).any() or (array > 1 + _ROUNDING).any() for array in values
    )
    return Task(key, values[0].shape, values[0].dtype.kind == "f", bounded, classes)


def choose_metric(
    first: Sequence[Outputs], feeds: Feeds, label: object, classes: Sequence[str]
) -> str:
    """Return the first metric that the outputs, their values and the label all suit."""
    outputs = first[0]
    tasks = {name: task for name in METRICS if (task := describe_task(name, first, classes))}
    images = (a for a in feeds.values() if a.ndim == 4 or (a.ndim == 3 and len(a) == 3))
    image = next(images, None)
    if "top1" in tasks and isinstance(label, str | int | float):
        return "top1"
    if tokens.NEXT_TOKEN in tasks and tokens.looks_like_decoder(outputs, feeds):
        return tokens.NEXT_TOKEN
    if "ctc" in tasks and _looks_like_characters(outputs, tasks["ctc"]):
        return "ctc"
    if image is not None:
        if "boxes" in tasks and boxes.looks_like_detections(outputs, tasks["boxes"]):
            return "boxes"
        has_map = isinstance(label, np.ndarray) and label.ndim >= 2
        if "mask" in tasks and (has_map or _looks_like_mask(tasks["mask"], image)):
            return "mask"
    if "top1" in tasks and _looks_like_classes(outputs, tasks["top1"]):
        return "top1"
    if "cosine" in tasks:
        return "cosine"
    raise LayerscopeError(
        f"No metric suits the model's outputs ({list_outputs(outputs)}). Write your own, and give "
        "it as --metric FILE.py:FUNCTION."
    )


def list_outputs(outputs: Outputs) -> str:
    shapes = [f"{name} is {units.shape(array.shape)}" for name, array in outputs.items()]
    return ", ".join(shapes[:4] + ["..."] * (len(shapes) > 4))


def _is_distribution(output: Array) -> bool:
    """Whether the last axis holds probabilities or their logarithms."""
    values = output.astype(np.float32)
    values = np.exp(values) if values.max() <= 0 else values
    return bool(values.min() >= 0 and np.allclose(values.sum(axis=-1), 1, atol=0.05))


def _looks_like_characters(outputs: Outputs, task: Task) -> bool:
    if len(task.shape) != 3:
        return False
    has_list = len(task.classes) > 0 and 0 <= task.shape[-1] - len(task.classes) <= 2
    return has_list or _is_distribution(outputs[task.output])


def _looks_like_classes(outputs: Outputs, task: Task) -> bool:
    output = outputs[task.output]
    if output.size == 1:  # any other single number may be a measurement, such as an age
        return task.probabilities or not task.is_float
    if _is_distribution(output.ravel()) or (len(task.shape) == 2 and _SCORES.search(task.output)):
        return True
    is_embedding = abs(np.linalg.norm(output) - 1) < 1e-3 or _EMBEDDING.search(task.output)
    is_wave = output.size > _MAX_CLASSES or (output.ndim > 2 and output.shape[-1] > 1)
    is_position = np.abs(output).max() > _MAX_LOGIT  # such as a landmark in pixels
    return len(outputs) == 1 and not (is_embedding or is_wave or is_position)


def _looks_like_mask(task: Task, image: Array) -> bool:
    """Whether the output is a map of the image, and not itself a picture."""
    sides = sorted(image.shape[-3:])[1:]
    shape = [size for size in task.shape if size > 1]
    if len(shape) == 2:
        is_map = len(task.shape) == 4 or sorted(shape) == sides
        return is_map and (task.probabilities or not task.is_float)
    return min(shape) != 3 and sides in (sorted(shape[1:]), sorted(shape[:2]))

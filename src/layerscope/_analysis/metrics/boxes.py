"""The metric boxes: the F1 score of detections that are matched by class and overlap.

A detection is a row of left, top, right, bottom and class. Rows are sorted by falling score.
"""

import re

import numpy as np

from layerscope._analysis.metrics.task import LabelError, Score, Task, to_numbers
from layerscope._request import Array, Feeds, Outputs

MIN_SCORE = 0.25
SUPPRESS_OVERLAP = 0.45
MATCH_OVERLAP = 0.5
MAX_DETECTIONS = 300
_MAX_CANDIDATES = 3000
_CLASS_NAME = re.compile("label|class", re.IGNORECASE)


def is_detections(output: Array) -> bool:
    """Whether this is a table of boxes, or of boxes with their scores."""
    is_table = output.ndim == 2 or (output.ndim == 3 and len(output) == 1)
    if not is_table or output.dtype.kind != "f":
        return False
    return output.shape[-1] in (4, 6) or (output.ndim == 3 and min(output.shape[1:]) >= 5)


def looks_like_detections(outputs: Outputs, task: Task) -> bool:
    """Whether the values are those of detections, and not only the shapes."""
    if task.shape[-1] == 4:
        return any(array.size == task.shape[-2] for array in outputs.values())
    boxes, scores, _ = _read_columns(outputs, task)
    has_area = (boxes[:, 2:] >= boxes[:, :2]).all()
    return bool(has_area and ((scores >= 0) & (scores <= 1)).all())


def detect(outputs: Outputs, feeds: Feeds, task: Task) -> Array:
    boxes, scores, classes = _read_columns(outputs, task)
    order = np.argsort(-scores, kind="stable")[:_MAX_CANDIDATES]
    rows = np.column_stack([boxes, classes])[order[scores[order] >= MIN_SCORE]]
    return _suppress(rows) if _is_raw(task) else rows


def _is_raw(task: Task) -> bool:
    """Whether the output has a row for every anchor, as from YOLO before suppression."""
    return task.shape[-1] not in (4, 6) or (task.shape[-1] == 6 and task.shape[-2] > 1000)


def _read_columns(outputs: Outputs, task: Task) -> tuple[Array, Array, Array]:
    """Return the corners, the score and the class of each row."""
    output = outputs[task.output]
    table = (output[0] if output.ndim == 3 else output).astype(np.float32)
    if _is_raw(task):
        return _read_yolo(table, len(task.classes))
    if table.shape[1] == 4:
        return table, *_find_scores_and_classes(outputs, task, len(table))
    if (table[:, 5] % 1).any() or (
        output.ndim == 2 and not (table[:, 0] % 1).any() and (table[:, 1] <= 1).all()
    ):
        return table[:, 2:], table[:, 1], table[:, 0]  # as PaddleDetection orders them
    return table[:, :4], table[:, 4], table[:, 5]


def _find_scores_and_classes(outputs: Outputs, task: Task, count: int) -> tuple[Array, Array]:
    others = {n: a.ravel() for n, a in outputs.items() if n != task.output and a.size == count}
    named = [n for n, a in others.items() if a.dtype.kind in "iu" or _CLASS_NAME.search(n)]
    whole = [n for n, a in others.items() if not (a % 1).any()] if len(others) > 1 else []
    classes = others.pop(name) if (name := next(iter(named + whole), None)) else np.zeros(count)
    if not others:
        raise LabelError("can't be matched: the model gives boxes, but not one score for each")
    return next(iter(others.values())), classes


def _read_yolo(table: Array, class_count: int) -> tuple[Array, Array, Array]:
    """From v8 on, anchors are the columns. Before, they are the rows and have an objectness."""
    transposed = table.shape[0] < table.shape[1]
    rows = table.T if transposed else table
    has_objectness = not transposed and rows.shape[1] not in (5, 4 + class_count)
    scores = rows[:, 4 + has_objectness :][:, : class_count or None]
    best = scores.max(axis=1) * (rows[:, 4] if has_objectness else 1)
    centres, halves = rows[:, :2], rows[:, 2:4] / 2
    return np.hstack([centres - halves, centres + halves]), best, scores.argmax(axis=1)


def _overlaps(row: Array, rows: Array) -> Array:
    """Return the intersection over union with each of the rows, or 0 for another class."""
    sides = np.minimum(row[2:4], rows[:, 2:4]) - np.maximum(row[:2], rows[:, :2])
    shared = sides.clip(0).prod(axis=1)
    union = (row[2:4] - row[:2]).prod() + (rows[:, 2:4] - rows[:, :2]).prod(axis=1) - shared
    same = (row[:4] == rows[:, :4]).all(axis=1)  # an empty box still matches itself
    return np.where(row[4] == rows[:, 4], np.maximum(shared / np.maximum(union, 1e-12), same), 0)


def _suppress(rows: Array) -> Array:
    kept: list[Array] = []
    while len(rows) and len(kept) < MAX_DETECTIONS:
        kept.append(rows[0])
        rows = rows[1:][_overlaps(rows[0], rows[1:]) <= SUPPRESS_OVERLAP]
    return np.array(kept).reshape(-1, 5)


def read_boxes(label: object, task: Task) -> Array:
    """Read rows of corners and class, or torchvision's dict. A negative class is padding."""
    if isinstance(label, dict) and {"boxes", "labels"} <= label.keys():
        label = np.column_stack([to_numbers(label["boxes"]).reshape(-1, 4), label["labels"]])
    rows = to_numbers(label)
    if rows.size and rows.shape[-1:] != (5,):
        raise LabelError("does not have rows of left, top, right, bottom and class")
    rows = rows.reshape(-1, 5)
    real: Array = rows[(rows[:, 4] >= 0) & rows[:, :4].any(axis=1)]
    return real


def score_matches(answer: Array, expected: Array) -> Score:
    """Match the surest detection first, and each expected box at most once."""
    free, total = np.ones(len(expected), bool), len(answer) + len(expected)
    for row in answer if len(expected) else ():
        overlaps = _overlaps(row, expected) * free
        if overlaps.max() >= MATCH_OVERLAP:
            free[overlaps.argmax()] = False
    return Score(2 * int((~free).sum()) / total if total else 1, total)

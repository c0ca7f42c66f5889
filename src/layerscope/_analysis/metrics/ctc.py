"""The metric ctc: the share of characters that are right after greedy decoding."""

from collections.abc import Sequence

import numpy as np

from layerscope._analysis.metrics.task import LabelError, Score, Task, to_numbers
from layerscope._base.errors import LayerscopeError
from layerscope._request import Array, Feeds, Outputs

_BLANKS = ("blank", "<blank>", "[blank]", "<blk>", "<pad>", "[pad]")


def is_sequence(output: Array) -> bool:
    """Whether this has a score for each time step and class, with the batch first or second."""
    one_row = output.ndim == 2 or (output.ndim == 3 and 1 in output.shape[:2])
    return (
        output.dtype.kind == "f" and one_row and min(output.shape[-1], max(output.shape[:-1])) > 1
    )


def list_characters(given: Sequence[str], count: int) -> list[str]:
    """Return the text of each class, with "" for the blank.

    As in PaddleOCR, a list may leave out the blank at its start and a space at its end.
    """
    characters = ["" if name.lower() in _BLANKS else name for name in given]
    if not characters or (len(characters) == count and "" in characters):
        return characters
    if not 0 <= count - len(characters) <= 2:
        raise LayerscopeError(
            f"The list has {len(characters):,} characters, but the model has {count:,} classes. "
            "Give --classes FILE with one character on each line, in the order of the classes."
        )
    return ["", *(characters[1:] if len(characters) == count else characters), " "][:count]


def decode(outputs: Outputs, feeds: Feeds, task: Task) -> Array:
    best = outputs[task.output].argmax(-1).ravel()
    return _to_symbols(best[np.diff(best, prepend=-1) != 0], task)


def _to_symbols(numbers: Array, task: Task) -> Array:
    """Drop the blanks. Classes become code points if their characters are known."""
    if not task.classes:
        symbols: Array = numbers[numbers != 0]
        return symbols
    return _code_points("".join(task.classes[number] for number in numbers))


def _code_points(text: str) -> Array:
    return np.array(list(map(ord, text)), np.int64)


def read_text(label: object, task: Task) -> Array:
    """Read text, or class numbers that are padded with blanks or negative numbers."""
    if not isinstance(label, str):
        numbers = to_numbers(label).ravel().astype(np.int64)
        if numbers.max(initial=0) >= task.shape[-1]:
            raise LabelError(f"has class {numbers.max()}, but the model has {task.shape[-1]}")
        return _to_symbols(numbers[numbers >= 0], task)
    if not task.classes:
        raise LabelError("is text, but the model's characters are not known. Give --classes FILE")
    if unknown := set(label) - task.characters:
        raise LabelError(f"has {min(unknown)!r}, which is not one of the model's characters")
    return _code_points(label)


def score_characters(answer: Array, expected: Array) -> Score:
    """One minus the character error rate. A line can't lose more characters than it has."""
    length = len(expected) or len(answer)
    errors = edit_distance(answer.tolist(), expected.tolist())
    return Score(max(1 - errors / length, 0), length) if length else Score(1, 0)


def edit_distance(first: Sequence[int], second: Sequence[int]) -> int:
    """Count the insertions, deletions and substitutions between two sequences."""
    if first == second:
        return 0
    row = list(range(len(second) + 1))
    for index, symbol in enumerate(first, 1):
        above, row = row, [index]
        for column, other in enumerate(second):
            row.append(min(above[column] + (symbol != other), above[column + 1] + 1, row[-1] + 1))
    return row[-1]

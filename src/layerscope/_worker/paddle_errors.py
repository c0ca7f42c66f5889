"""Paddle's exceptions as one line."""

from __future__ import annotations

import re


def describe_paddle_error(error: BaseException, limit: int = 400) -> str:
    """The message without the stacks, hints and source positions that Paddle wraps it in."""
    text = str(error).rpartition("Error Message Summary:")[2].strip("-\n ")
    start = re.search(r"\((InvalidArgument|NotFound|OutOfRange|Unimplemented|Precond\w+)\)", text)
    text = text[start.end() :] if start else f"{type(error).__name__}: {text}"
    text = " ".join(re.split(r"\[Hint:|\(at \S+:\d+\)", text)[0].split()).rstrip(".")
    return text if len(text) <= limit else text[: limit - 3] + "..."

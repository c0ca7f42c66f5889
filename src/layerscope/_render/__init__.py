"""Turns a report into text. Each format is one function from a report to a string."""

import importlib
import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike
from layerscope._base.gc import pause_gc
from layerscope._records import ReportData, codec
from layerscope._render import markdown, model_explorer, perfetto
from layerscope._render.document import document
from layerscope._render.tabular import draw_csv, main_table
from layerscope._render.terminal import Terminal

__all__ = ["format_of", "main_table", "render", "render_inline_html", "screen_width"]

_ENDINGS = {
    ".trace.json": "perfetto",
    ".graph.json": "model-explorer",
    ".json": "json",
    ".csv": "csv",
    ".md": "markdown",
    ".html": "html",
    ".htm": "html",
}


def screen_width() -> int | None:
    """Return COLUMNS or the terminal's width, or None if standard output is not a terminal."""
    if (columns := os.environ.get("COLUMNS", "")).isdecimal() and int(columns):
        return int(columns)
    try:
        return os.get_terminal_size(sys.stdout.fileno()).columns or None
    except (OSError, ValueError, AttributeError):
        return None


def _html(name: str) -> Callable[[ReportData], str]:
    """Load an HTML renderer when it is first used. The template engine is slow to import."""
    return lambda report: getattr(importlib.import_module(f"{__name__}.html"), name)(report)


render_inline_html = _html("draw_inline")

_FORMATS: Mapping[str, Callable[[ReportData], str]] = {
    "json": lambda report: json.dumps(codec.encode_report(report)),
    "csv": draw_csv,
    "markdown": lambda report: markdown.draw(document(report)),
    "html": _html("draw"),
    "perfetto": perfetto.draw,
    "model-explorer": model_explorer.draw,
}


@pause_gc()
def render(report: ReportData, format_name: str, *, color: bool = False) -> str:
    if format_name == "table":
        return Terminal(screen_width(), color).draw(document(report))
    return _FORMATS[format_name](report)


def format_of(path: PathLike) -> str:
    for ending, format_name in _ENDINGS.items():
        if Path(path).name.lower().endswith(ending):
            return format_name
    raise LayerscopeError(
        f"The name {path} does not show a format. End it with .json, .csv, .md or .html, with "
        ".trace.json for Perfetto, or with .graph.json for Model Explorer."
    )

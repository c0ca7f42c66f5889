"""llama.cpp's llama-bench: its Markdown table, and its JSON, JSON Lines and CSV."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from layerscope._logs.arrays import JsonObject, is_figure
from layerscope._logs.sheets import column_mark, read_sheet
from layerscope._logs.tables import NUMBER, add_warnings, doubt_lines, drop_empty, rescale
from layerscope._logs.text import Log
from layerscope._records import Generation, Run

_Row = dict[str, str]  # a test's settings and results, under the keys of the JSON

_HEADER = r"\btest\s(?:\|\s)?t/s"
_TEST = r"(?:pp ?(\d{1,9}))?\+?(?:tg ?(\d{1,9}))?(?: @ d(\d{1,9}))?"
_TITLES = {"model": "model_type", "backend": "backends", "threads": "n_threads", "t/s": "avg_ts"}
# What is shown elsewhere, or is a result. Any other value that varies is added to the name.
_NO_SETTINGS = (
    r"model.*|size|params|backends?|n_(?:threads|prompt|gen|depth)|test.*|.*_[nt]s|build_.*"
)

_PROMPT_RATE = (
    "Where a test has a prompt, llama-bench counts its tokens too in the tokens a second."
)

CLUES = (" t/s", "avg_ts")


def sniff(log: Log) -> bool:
    return "avg_ts" in log.raw or bool(re.search(_HEADER, log.text))


def parse(log: Log) -> list[Run]:
    titles, *lines = read_sheet(log, column_mark("avg_ts")) or [[]]
    rows = [dict(zip(titles, cells, strict=False)) for cells in lines if cells != titles]
    rows = list(_read_json(log.raw)) or rows or list(_read_markdown(log.raw))
    tests = [row for row in rows if _is_complete(row)]
    keys = dict.fromkeys(key for row in tests for key in row if not re.fullmatch(_NO_SETTINGS, key))
    varied = [key for key in keys if len({row.get(key) for row in tests}) > 1]
    runs = [_make_run(row, varied, log.name) for row in tests]
    doubts = doubt_lines(" ".join(row.values()) for row in rows if not _is_complete(row))
    return [add_warnings(runs[0], doubts), *runs[1:]] if runs else []


def _read_json(text: str) -> Iterator[_Row]:
    for piece in re.findall(r"\{[^{}]*+\}", text):
        if '"avg_ts"' in piece:
            found: JsonObject = {"damaged": piece}
            with suppress(ValueError, RecursionError):
                found = json.loads(piece, strict=False)
            yield {key: str(value) for key, value in found.items()}


def _read_markdown(text: str) -> Iterator[_Row]:
    """A page that shows the table has tabs or spaces in place of its bars."""
    titles: list[str] = []
    for line in text.split("\n"):
        cells = [cell.strip() for cell in re.split(r"\|" if "|" in line else r"\t| {2,}", line)]
        if "test" in cells and "t/s" in cells:
            titles = [_TITLES.get(cell, cell) for cell in cells]
        elif titles and ("±" in line or re.search(r"\b(?:pp|tg) ?\d++ {0,40}[|\t]", line)):
            row = dict(zip(titles, cells, strict=False))
            row["avg_ts"] = row.get("avg_ts", "").partition(" ")[0]
            if len(cells) == len(titles) and (test := re.fullmatch(_TEST, row["test"])):
                row |= zip(("n_prompt", "n_gen", "n_depth"), test.groups("0"), strict=True)
            yield row


def _is_complete(row: _Row) -> bool:
    counts = [row.get(key, "") for key in ("n_prompt", "n_gen")]
    return (
        all(re.fullmatch(r"\d{1,9}", count, re.ASCII) for count in counts)
        and any(map(int, counts))
        and bool(re.fullmatch(NUMBER, row.get("avg_ts", "")))
        and is_figure(float(row["avg_ts"]))
    )


def _read_count(row: _Row, key: str) -> int | None:
    return int(row[key]) if re.fullmatch(r"[0-9]{1,9}", row.get(key, "")) else None


def _make_run(row: _Row, varied: list[str], name: str) -> Run:
    """A test of the prompt alone ends where the first token would be chosen."""
    prompt, new, rate = int(row["n_prompt"]), int(row["n_gen"]), float(row["avg_ts"])
    settings = ", ".join(f"{key} {row[key]}" for key in varied if row.get(key))
    return Run(
        (row.get("model_type") or name) + (f" ({settings})" if settings else ""),
        "llama-bench",
        threads=_read_count(row, "n_threads"),
        generation=Generation(
            prompt,
            new,
            rescale(prompt / rate, 1e6) if rate and not new else None,
            rate,
            context=_read_count(row, "n_depth") or None,
        ),
        environment=drop_empty(backend=row.get("backends")),
        notes=(_PROMPT_RATE,) if prompt else (),
    )

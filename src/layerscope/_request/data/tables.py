"""Lists the samples in a file of lines, a CSV file or a JSONL file."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike, read_text
from layerscope._request.data.listing import Entry, Listing, Text
from layerscope._request.inputs import IMAGE_SUFFIXES, SOUND_SUFFIXES

MAX_BYTES = 500_000_000
_LABEL_COLUMNS = ("label", "labels", "class", "target")
_FILE_COLUMNS = ("file", "file_name", "filename", "path", "image", "audio")
_TEXT_COLUMNS = ("text", "sentence", "sentence1", "premise", "question", "content")
_PAIR_COLUMNS = ("text_pair", "sentence2", "hypothesis")

Row = Mapping[str, object]


def read_lines(path: PathLike, what: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", read_text(path, what, max_bytes=MAX_BYTES))


def list_lines(path: Path) -> Listing:
    lines = enumerate(read_lines(path, "data"), 1)
    entries = [Entry(f"{path}, line {n}", Text(line)) for n, line in lines if line.strip()]
    return Listing.of(entries, [path])


def list_csv(path: Path) -> Listing:
    text = read_text(path, "data", max_bytes=MAX_BYTES)
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    rows = {}
    try:
        for row in reader:
            rows[reader.line_num] = row
    except csv.Error as error:
        raise LayerscopeError(
            f"Can't read {path}, line {reader.line_num + 1} ({error}). Check its quotation marks."
        ) from error
    if long := next((number for number, row in rows.items() if None in row), None):
        raise LayerscopeError(
            f"{path}, line {long} has more columns than the first line. Put quotation marks "
            f"around text that contains '{delimiter}'."
        )
    return _list_rows(path, rows)


def list_jsonl(path: Path) -> Listing:
    rows = {}
    for number, line in enumerate(read_lines(path, "data"), 1):
        if line.strip():
            try:
                rows[number] = {**json.loads(line)}
            except (ValueError, TypeError, RecursionError):
                raise LayerscopeError(
                    f"{path}, line {number} is not a JSON object. Write one on each line, such "
                    'as {"text": "Good film", "label": 1}.'
                ) from None
    return _list_rows(path, rows)


def _list_rows(path: Path, rows: Mapping[int, Row]) -> Listing:
    """One column holds text or the names of files, and another may hold the labels."""
    if not rows:
        return Listing.of([], [path])
    first = next(iter(rows.values()))
    label, pair = _find_column(first, _LABEL_COLUMNS), _find_column(first, _PAIR_COLUMNS)
    others = [name for name in first if name != label]
    content = _find_column(first, (*_FILE_COLUMNS, *_TEXT_COLUMNS))
    if content is None and not (label and len(others) == 1):
        raise LayerscopeError(
            f"Can't tell which column of {path} holds the samples: {', '.join(first)}. Name it "
            "text or file, and name the column of the labels label."
        )
    content = content or others[0]
    has_files = str(first[content]).lower().strip().endswith((*IMAGE_SUFFIXES, *SOUND_SUFFIXES))
    if has_files and not label:  # as in a list of recordings with their transcripts
        label = _find_column(first, (*_TEXT_COLUMNS, "transcription"), skip=content)
    entries = []
    for number, row in rows.items():
        origin = f"{path}, line {number}"
        if empty := [name for name in (content, label) if name and row.get(name) in (None, "")]:
            raise LayerscopeError(f"{origin} has no {empty[0]}. Add it, or remove the line.")
        answer = row[label] if label else None
        if has_files:
            file = path.parent / str(row[content]).strip().replace("\\", "/")
            entries.append(Entry(str(file), file, answer))
        else:
            second = str(row.get(pair) or "") if pair else None
            entries.append(Entry(origin, Text(str(row[content]), second), answer))
    files = [entry.content for entry in entries if isinstance(entry.content, Path)]
    return Listing.of(entries, [path, *files])


def _find_column(row: Row, wanted: Sequence[str], skip: str | None = None) -> str | None:
    columns = {name.strip().lower(): name for name in row if name != skip}
    return next((columns[name] for name in wanted if name in columns), None)

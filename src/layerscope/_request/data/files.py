"""Lists the samples in a file or a folder."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike, check_input_file
from layerscope._request.data import tables
from layerscope._request.data.arrays import list_arrays
from layerscope._request.data.layout import InputLayout
from layerscope._request.data.listing import Entry, Listing
from layerscope._request.inputs import ARRAY_SUFFIXES, IMAGE_SUFFIXES, SOUND_SUFFIXES

_TABLES = {
    ".txt": tables.list_lines,
    ".csv": tables.list_csv,
    ".tsv": tables.list_csv,
    ".jsonl": tables.list_jsonl,
}
_KINDS = {"images": IMAGE_SUFFIXES, "sounds": SOUND_SUFFIXES, "arrays": ARRAY_SUFFIXES}
_FORMS = "images, WAV files, .npy or .npz files, or a .txt, .csv or .jsonl file"


def list_path(name: PathLike, layout: InputLayout) -> Listing:
    path = Path(name).expanduser()
    if path.is_dir():
        return _list_folder(path, layout)
    suffix = check_input_file(path, "data").suffix.lower()
    if suffix in _TABLES:
        return _TABLES[suffix](path)
    if suffix in (*IMAGE_SUFFIXES, *SOUND_SUFFIXES):
        return Listing.of([Entry(str(path), path)], [path])
    if suffix == ".py":
        raise LayerscopeError(f"Name the function that gives the samples, as in {path}:samples.")
    with path.open("rb") as file:
        if suffix in ARRAY_SUFFIXES or file.read(6).startswith((b"\x93NUMPY", b"PK")):
            return list_arrays([path], [None], layout)
    raise LayerscopeError(f"Can't tell what kind of data {path} holds. Give {_FORMS}.")


def list_sample_files(name: str) -> list[str]:
    """List the files that data of this name may be read from, without reading them."""
    path = Path(name.rpartition(":")[0] if ".py:" in name else name).expanduser()
    if not (name and os.path.isdir(path)):
        return [str(path)]
    suffixes = tuple(suffix for endings in _KINDS.values() for suffix in endings)
    return [file for file in _walk(str(path), set()) if file.lower().endswith(suffixes)]


def _list_folder(folder: Path, layout: InputLayout) -> Listing:
    """Use the most common kind of file. A file's label is the sub-folder that it is in."""
    found = list(_walk(str(folder), set()))  # as text, since a Path takes several times the memory
    kinds = {k: [f for f in found if f.lower().endswith(endings)] for k, endings in _KINDS.items()}
    kind, files = max(kinds.items(), key=lambda pair: len(pair[1]))
    if not files:
        raise LayerscopeError(f"The folder {folder} holds no samples. Give {_FORMS}.")
    start = len(os.path.join(folder, ""))
    parts = (file[start:].partition(os.sep) for file in files)
    labels = [sys.intern(first) if is_nested else None for first, is_nested, _ in parts]
    notes: list[str] = []
    if None in labels and any(labels):
        raise LayerscopeError(
            f"{files[labels.index(None)]} has no label, while other samples are in sub-folders, "
            "whose names are their labels. Move it into a sub-folder or remove it."
        )
    if skipped := len(found) - len(files):
        example = os.path.basename(min(set(found) - set(files)))
        counted = "1 file was" if skipped == 1 else f"{skipped:,} files were"
        notes.append(
            f"Only the {kind} in {folder} were read. {counted} skipped, such as {example}."
        )
    if kind == "arrays":
        return list_arrays(list(map(Path, files)), labels, layout)._replace(notes=tuple(notes))

    def entry(number: int) -> Entry:
        return Entry(files[number], Path(files[number]), labels[number])

    return Listing(len(files), entry, files, sorted(set(filter(None, labels))), tuple(notes))


def _walk(folder: str, above: set[str]) -> Iterator[str]:
    """Yield the files by name, without hidden ones. Links are followed, but not in a circle."""
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise LayerscopeError(
            f"Can't read the folder {folder}: {error.strerror}. Check its permissions."
        ) from error
    for entry in entries:
        if not entry.name.startswith((".", "__MACOSX")):
            yield from _walk(entry.path, {*above, real}) if entry.is_dir() else [entry.path]

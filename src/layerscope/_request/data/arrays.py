"""Divides arrays into samples, and lists those in .npy and .npz files."""

import bisect
import functools
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import numpy as np

from layerscope._base import units
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import check_input_file
from layerscope._request.binding import CACHE_INPUT
from layerscope._request.data.layout import InputLayout
from layerscope._request.data.listing import Entry, Listing
from layerscope._request.inputs import Array, is_unnamed, read_arrays

_LABEL_KEYS = ("labels", "label")
_MAP_FROM_BYTES = 2**24


class Stack:
    """The samples in some arrays, which may hold one sample, a batch, or a row of calls.

    An input that has no batch axis and no axis to count samples is shared by all of them.
    """

    def __init__(
        self, origin: str, arrays: Mapping[str, object], layout: InputLayout, label: object = None
    ) -> None:
        self._origin, self._layout = origin, layout
        given = dict(arrays)
        if key := next((k for k in _LABEL_KEYS if k in given and k not in layout.ports), None):
            label = given.pop(key)
        named = {name: to_array(value) for name, value in self._name_inputs(given).items()}
        self._rows = {name: self._divide(name, array) for name, array in named.items()}
        self._shared = {name: named[name] for name, rows in self._rows.items() if rows is None}
        counts = {name: len(rows) for name, rows in self._rows.items() if rows is not None}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{count} of {name}" for name, count in counts.items())
            raise LayerscopeError(f"{origin} holds {listed}. Give as many samples of each input.")
        self.size = next(iter(counts.values()), 1)
        self.labels = None if label is None else self._divide_labels(label)

    def entry(self, index: int) -> Entry:
        arrays = {n: np.array(rows[index]) for n, rows in self._rows.items() if rows is not None}
        origin = self._origin if self.size == 1 else f"{self._origin}, sample {index + 1}"
        label = None if self.labels is None else self.labels[index]
        if isinstance(label, np.ndarray | np.generic):
            label = np.array(label) if label.ndim else label.item()
        label = label.decode(errors="replace") if isinstance(label, bytes) else label
        return Entry(origin, arrays | self._shared, label)

    def _name_inputs(self, arrays: Mapping[str, object]) -> Mapping[str, object]:
        """Pair the arrays with the inputs by name, or by order if they have no names."""
        layout = self._layout
        needed = [port.name for port in layout.open_ports]
        named = {n: a for n, a in arrays.items() if n in layout.ports or n in layout.parameters}
        if any(map(CACHE_INPUT.match, needed)):  # a decoder's samples are not padded
            needed = [name for name in needed if name != "attention_mask"]
        if named and all(name in named or _is_optional(name) for name in needed):
            return named
        if arrays and (len(arrays) == 1 or all(map(is_unnamed, arrays))):
            names = needed or layout.parameters[: len(arrays)]
            names = names or [f"input_{index}" for index in range(len(arrays))]
            if len(names) == len(arrays):
                return dict(zip(names, arrays.values(), strict=True))
        wanted = ", ".join(map(str, layout.open_ports or layout.parameters))
        raise LayerscopeError(
            f"{self._origin} holds {', '.join(arrays) or 'nothing'}, which is not one array for "
            f"each input of the model: {wanted}. Use those names, with the samples along the "
            "first axis, and call the labels 'labels'. A fixed value can go in --input."
        )

    def _divide(self, name: str, array: Array) -> "Array | None":
        """Return a view whose first axis counts samples, each with a batch of 1."""
        port = self._layout.ports.get(name)
        if port is None or (port.dims is None and name not in self._layout.binding.specs):
            is_single = array.ndim == 1 or (array.ndim == 3 and len(array) in (1, 3))
            return array[None, None] if is_single else array[:, None] if array.ndim else None
        extra, axis = array.ndim - len(self._layout.dims(port)), self._layout.batch_axes.get(name)
        if axis is None and extra in (0, 1):
            return array if extra else None
        if axis is not None and extra in (-1, 0, 1):
            calls = array if extra == 1 else (np.expand_dims(array, axis) if extra else array)[None]
            rows = np.moveaxis(calls, axis + 1, 1)
            return np.expand_dims(
                rows.reshape(len(rows) * rows.shape[1], *rows.shape[2:]), axis + 1
            )
        raise LayerscopeError(
            f"The data for {name} in {self._origin} is {units.shape(array.shape)}, which does not "
            f"fit the model's input {port}. Save it in that shape, with the samples along the "
            "first axis."
        )

    def _divide_labels(self, label: object) -> "Sequence[object] | Array":
        labels = label if isinstance(label, list | tuple) else to_array(label)
        if isinstance(labels, np.ndarray) and labels.ndim == 0:
            labels = labels[None]
        if len(labels) == self.size:
            return labels
        if self.size == 1:  # such as a mask or a row of characters
            return [labels]
        raise LayerscopeError(
            f"{self._origin} holds {self.size} samples and {len(labels)} labels. Give one label "
            "for each sample."
        )


def _is_optional(name: str) -> bool:
    return name in ("position_ids", "token_type_ids") or bool(CACHE_INPUT.match(name))


def to_array(value: object) -> Array:
    """Convert a framework's tensor, a list or a number. A mapped file stays on disk."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    return np.asarray(value)


def list_arrays(files: Sequence[Path], labels: Sequence[object], layout: InputLayout) -> Listing:
    """List the samples of some files. `labels` has a label for all of a file's samples, or None."""

    @functools.lru_cache(maxsize=1)
    def open_file(index: int) -> Stack:
        return Stack(str(files[index]), _map_arrays(files[index]), layout)

    sizes, names = [], {label for label in labels if isinstance(label, str)}
    for index in range(len(files)):
        sizes.append((stack := open_file(index)).size)
        if isinstance(stack.labels, np.ndarray) and stack.labels.dtype.kind in "US":
            names.update(stack.labels.astype(str).ravel().tolist())
    starts = list(accumulate(sizes, initial=0))

    def entry(number: int) -> Entry:
        index = bisect.bisect_right(starts, number) - 1
        found = open_file(index).entry(number - starts[index])
        return found if found.label is not None else found._replace(label=labels[index])

    return Listing(starts[-1], entry, files, sorted(names))


def _map_arrays(path: Path) -> Mapping[str, Array]:
    """Leave a large file on disk, unless it is compressed."""
    if check_input_file(path, "data").stat().st_size >= _MAP_FROM_BYTES:
        with suppress(ValueError, OSError, zipfile.BadZipFile):  # read_arrays names the cause
            if path.suffix.lower() == ".npy":
                return {"arr_0": np.load(path, mmap_mode="r")}
            with zipfile.ZipFile(path) as archive:
                members = archive.infolist()
            return {info.filename.removesuffix(".npy"): _map_member(path, info) for info in members}
    return read_arrays(path)


def _map_member(path: Path, member: zipfile.ZipInfo) -> Array:
    """Map an array inside an .npz, which numpy itself would read whole."""
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)  # the lengths of the name and of the extra field
        file.seek(int(np.frombuffer(file.read(4), "<u2").sum()), 1)
        if np.lib.format.read_magic(file) != (1, 0):
            raise ValueError("another version of the format")
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype.hasobject or member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("not plain numbers")
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if fortran else "C")

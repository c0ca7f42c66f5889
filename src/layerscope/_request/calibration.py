"""`--calibration`: real samples, cut into batches that the model takes."""

from collections.abc import Collection, Iterator, Mapping
from math import ceil
from pathlib import Path

import numpy as np

from layerscope._base import units as units
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike, check_input_file
from layerscope._request.dataset import Dataset, adapt_feeds
from layerscope._request.inputs import Array, is_unnamed, read_arrays

MAX_BYTES = 10**9

Feeds = dict[str, Array]
Free = Mapping[str, Collection[int]]
"""For some inputs, the axes on which a sample may have any size."""


def read_calibration(
    dataset: Dataset, timed: Mapping[str, Array]
) -> tuple[list[Feeds], tuple[str, ...]]:
    """Read calls like `timed` into memory. Of too many, take a random part and warn of it."""
    call_bytes = sum(array.nbytes for array in timed.values())
    limit, warnings = max(MAX_BYTES // max(call_bytes, 1), 1) * dataset.batch, []
    if (count := dataset.count()) > limit:
        warnings.append(
            f"Calibration used a random {limit:,} of the {count:,} samples in {dataset.name}, as "
            f"it holds at most {MAX_BYTES // 10**9} GB of them."
        )
        dataset = dataset.split(limit)[0]
    return [adapt_feeds(feeds, timed) for feeds in dataset.feeds()], tuple(warnings)


def calibration_feeds(
    path: PathLike, feeds: Mapping[str, Array], free: Free | None = None
) -> list[Feeds]:
    """Batches with the names, shapes and dtypes of `feeds`, from an .npy, an .npz or a folder.

    The first axis of each array counts the samples; a file may also hold one sample alone. An
    .npz names the inputs where there are several. The last batch is filled from the first samples.
    """
    batches = [batch for file in _files(path) for batch in _samples(file, feeds, free or {})]
    sizes = {array.shape[0] if array.ndim else None for array in feeds.values()}
    if len(sizes) > 1 or None in sizes:  # no common batch axis: each sample is a whole call
        return batches
    return _batched(batches, next(iter(feeds.values())).shape[0])


def _files(path: PathLike) -> list[Path]:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        return [check_input_file(folder, "calibration data")]
    files = sorted(file for file in folder.iterdir() if file.suffix.lower() in (".npy", ".npz"))
    if not files:
        raise LayerscopeError(
            f"The folder {folder} holds no .npy or .npz file. Save the calibration samples there "
            "with numpy.save, prepared as the model's input is."
        )
    return [check_input_file(file, "calibration data") for file in files]


def _samples(file: Path, feeds: Mapping[str, Array], free: Free) -> Iterator[Feeds]:
    arrays = _named(file, read_arrays(file), feeds)
    common = len({array.shape[:1] for array in feeds.values()}) == 1
    stacks = {}
    for name, like in feeds.items():
        shape = (1, *like.shape[1:]) if common and like.ndim else like.shape
        stacks[name] = _stacked(file, name, arrays[name], like, shape, free.get(name, ()))
    counts = {name: len(stack) for name, stack in stacks.items()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} of {name}" for name, count in counts.items())
        raise LayerscopeError(f"{file} holds {listed}. Give as many samples of each input.")
    for place in range(min(counts.values(), default=0)):
        yield {name: np.asarray(stack[place]) for name, stack in stacks.items()}


def _named(file: Path, arrays: Feeds, feeds: Mapping[str, Array]) -> Feeds:
    if feeds.keys() <= arrays.keys():
        return arrays
    unnamed = len(arrays) == 1 or all(map(is_unnamed, arrays))
    if unnamed and len(arrays) == len(feeds):
        return dict(zip(feeds, arrays.values(), strict=True))
    wanted = ", ".join(f"{name} ({_expected(like)})" for name, like in feeds.items())
    raise LayerscopeError(
        f"{file} does not hold one array for each input of the model. Save {wanted} under those "
        "names with numpy.savez, where N counts the samples."
    )


def _expected(like: Array) -> str:
    return "x".join(["N", *map(str, like.shape[1:])])


def _stacked(
    file: Path, name: str, array: Array, like: Array, shape: tuple[int, ...], free: Collection[int]
) -> Array:
    """The samples along a new first axis, each of `shape` but for the `free` axes."""
    skipped = int(shape[:1] == (1,))
    wanted = ["?" if axis in free and axis else size for axis, size in enumerate(shape)][skipped:]
    counts = array.shape[: max(array.ndim - len(wanted), 0)]
    row = array.shape[len(counts) :]
    fits = len(row) == len(wanted) and all(w in ("?", n) for w, n in zip(wanted, row, strict=True))
    if not (array.size and fits and counts[1:] in ((), like.shape[:skipped])):
        raise LayerscopeError(
            f"The calibration data for {name} in {file} is {units.shape(array.shape)}, but the "
            f"model expects {'x'.join(['N', *map(str, wanted)])}, where N counts the samples. Save "
            "it in that shape, or set the model's input with --input."
        )
    if not np.can_cast(array.dtype, like.dtype, "same_kind") and array.dtype.kind not in "iu":
        raise LayerscopeError(
            f"The calibration data for {name} in {file} is {array.dtype}, but the model expects "
            f"{like.dtype}. Save it as that."
        )
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise LayerscopeError(
            f"The calibration data for {name} in {file} holds NaN or infinity. Leave out those "
            "samples."
        )
    return array.astype(like.dtype, copy=False).reshape(-1, *shape[:skipped], *row)


def _batched(samples: list[Feeds], size: int) -> list[Feeds]:
    if size == 1:
        return samples
    if len({tuple(array.shape for array in sample.values()) for sample in samples}) > 1:
        raise LayerscopeError(
            f"The model takes batches of {size}, but the calibration samples differ in size. "
            "Bring them to one size."
        )
    groups = (
        [samples[(number * size + place) % len(samples)] for place in range(size)]
        for number in range(ceil(len(samples) / size))
    )
    return [
        {name: np.concatenate([sample[name] for sample in group]) for name in group[0]}
        for group in groups
    ]

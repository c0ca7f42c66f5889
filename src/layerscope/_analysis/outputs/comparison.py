"""Whether two sets of outputs agree. This is a numerical check on some inputs, not a proof."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerscope._base import units as units
from layerscope._records import Check

TOLERANCES: Mapping[str, float] = {
    "float32": 1e-3,
    "float16": 3e-2,
    "bfloat16": 1e-1,
    "int8": 2e-1,
}
"""The relative L2 error that a converted model may have, by the precision that it computes in."""

_PIXELS = 32  # values beyond this may be coordinates
_FEWEST_SCORES = 4  # in a channel


class Difference(NamedTuple):
    """Of the worst output. Where they can't be compared, `mismatch` says why."""

    max_abs: float | None
    relative: float | None
    mismatch: str | None = None


def difference(expected: Sequence[NDArray[Any]], actual: Sequence[NDArray[Any]]) -> Difference:
    """Dimensions of size 1 are ignored, since some runtimes drop the batch."""
    if len(expected) != len(actual):
        return Difference(None, None, f"there are {len(actual)} outputs, not {len(expected)}")
    max_abs = relative = 0.0
    for place, (want, got) in enumerate(zip(expected, actual, strict=True)):
        one = _difference(np.asarray(want), np.asarray(got))
        if one.max_abs is None or one.relative is None:
            return Difference(None, None, f"output {place} {one.mismatch}")
        max_abs, relative = max(max_abs, one.max_abs), max(relative, one.relative)
    return Difference(max_abs, relative)


def _difference(want: NDArray[Any], got: NDArray[Any]) -> Difference:
    if want.squeeze().shape != got.squeeze().shape and (want.size or got.size):
        return Difference(None, None, f"is {units.shape(got.shape)}, not {units.shape(want.shape)}")
    if want.dtype.kind in "OSU" or got.dtype.kind in "OSU":
        same = np.array_equal(want.ravel(), got.ravel())
        return Difference(0.0, 0.0) if same else Difference(None, None, "holds other text")
    wide = np.complex128 if "c" in (want.dtype.kind, got.dtype.kind) else np.float64
    want, got = want.ravel().astype(wide), got.ravel().astype(wide)
    finite = np.isfinite(want) & np.isfinite(got)
    if not np.array_equal(want[~finite], got[~finite], equal_nan=True):
        return Difference(None, None, "has NaN or infinity in other places")
    error = np.abs(want[finite] - got[finite])
    if not error.any():
        return Difference(0.0, 0.0)
    scale = np.linalg.norm(want[finite]) or np.sqrt(error.size)  # absolute, against all zeros
    return Difference(float(error.max()), float(np.linalg.norm(error) / scale))


def _score_error(want: NDArray[Any], got: NDArray[Any]) -> float:
    """In one output with a detector's coordinates, its scores could all be lost unnoticed."""
    if want.dtype.kind != "f" or not (np.abs(want) > _PIXELS).any():
        return 0.0
    got, errors = got.reshape(want.shape), [0.0]
    for axis, size in enumerate(want.shape):
        if want.size >= _FEWEST_SCORES * size:
            others = tuple(other for other in range(want.ndim) if other != axis)
            # A channel that is mostly zero is rather a feature that seldom fires.
            scores = ((want >= 0) & (want <= 1)).all(others) & ((want > 0).mean(others) >= 0.5)
            found = _difference(want.compress(scores, axis), got.compress(scores, axis))
            errors.append(found.relative or 0.0)
    return max(errors)


def is_blank(outputs: Sequence[NDArray[Any]]) -> bool:
    return not any(np.isfinite(a).any() if a.dtype.kind == "f" else a.size for a in outputs)


def is_zero(outputs: Sequence[NDArray[Any]]) -> bool:
    return not any(array.dtype.kind in "OSU" or array.any() for array in outputs)


def outputs_check(
    subject: str,
    expected: Sequence[NDArray[Any]],
    actual: Sequence[NDArray[Any]],
    precision: str | None = None,
) -> Check:
    max_abs, relative, mismatch = difference(expected, actual)
    if is_blank(expected):
        mismatch = mismatch or "the reference gave no finite values on this input to compare"
    if mismatch or relative is None:
        return Check("outputs", subject, False, f"outputs can't be matched: {mismatch}")
    tolerance = TOLERANCES.get(precision or "", TOLERANCES["float32"])
    passed = relative <= tolerance
    message = (
        f"outputs {'agree' if passed else 'differ'} (relative error {relative:.1e}, "
        f"limit {tolerance:.0e}; largest difference {max_abs:.1e})"
    )
    limit = min(10 * tolerance, 0.5)
    if passed and (hidden := max(map(_score_error, expected, actual))) > limit:
        message = (
            f"outputs differ in the values from 0 to 1, such as scores, that lie among far larger "
            f"ones (relative error {hidden:.1e}, limit {limit:.0e})"
        )
        return Check("outputs", subject, False, message, max_abs, hidden)
    if passed and is_zero(expected):
        message += ", but they are all zero, so this says little: use trained weights"
    return Check("outputs", subject, passed, message, max_abs, relative)

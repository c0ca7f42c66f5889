"""Statistics of a weight's values."""

import numpy as np

from layerscope._records import WeightValues
from layerscope._request import Array


def weight_values(array: Array) -> WeightValues:
    """Summarise an array that numpy can cast to float. Complex values give their magnitudes."""
    values = np.abs(array) if array.dtype.kind == "c" else array
    if values.dtype.kind not in "fiu":
        values = values.astype(np.float32)
    nans, infinities = int(np.isnan(values).sum()), int(np.isinf(values).sum())
    finite = values[np.isfinite(values)] if nans or infinities else values
    zeros = 1 - int(np.count_nonzero(values)) / values.size if values.size else None
    if not finite.size:
        return WeightValues(None, None, None, zeros, nans, infinities)
    mean = float(finite.mean(dtype=np.float64))
    extremes = float(finite.min()), float(finite.max())
    return WeightValues(*extremes, mean, zeros, nans, infinities, _count_denormals(finite))


def _count_denormals(values: Array) -> int:
    """Count the values too small for full precision. CPUs widen float16, so its own are fine."""
    if values.dtype.kind != "f" or values.dtype.itemsize < 4:
        return 0
    smallest = np.finfo(values.dtype).smallest_normal
    return int(np.count_nonzero(values[np.abs(values) < smallest]))

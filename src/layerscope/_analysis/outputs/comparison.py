"""Compares two sets of outputs, tensor by tensor. Every command uses this one comparison."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layerscope._base import units as units
from layerscope._records import Check
from layerscope._request import Array, Feeds, Outputs

TOLERANCES = {"float32": 1e-3, "float16": 3e-2, "bfloat16": 1e-1, "int8": 5e-1, "int4": 5e-1}
"""The relative L2 error that a converted model may have, by the precision that it computes in."""
REWRITE_TOLERANCES = {"float64": 1e-6, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
"""The same for a rewritten graph on the same runtime, by its coarsest float type."""

SIGMOID_FLOOR = 1e-6
"""Runtimes compute a sigmoid to a few steps of float32 at 1, even where its result is near 0."""

_SAME_VALUES = 1e-6
_INTEGER_SHARE = 1e-4  # of the values may differ, as after an ArgMax of nearly equal scores
_MIN_COORDINATE = 32
_MIN_SCORES = 4  # in a channel


class Policy(NamedTuple):
    """How much two tensors may differ. `tolerance` is a relative L2 error.

    `strict` only adds conditions: the same shape and type, and no single value or channel that is
    far off. So a file that the optimiser accepts also passes the check of a conversion.
    `sigmoids` names the outputs of a sigmoid, where a difference below SIGMOID_FLOOR is rounding.
    """

    tolerance: float = TOLERANCES["float32"]
    strict: bool = False
    sigmoids: Collection[str] = ()


class Difference(NamedTuple):
    """The result for one tensor. `fault` says why it fails, as the end of "output y ...".

    The errors are None where the two tensors can't be compared.
    """

    max_abs: float | None
    relative: float | None
    fault: str | None = None


@dataclass(frozen=True)
class Differences:
    """The result for each tensor by name, and the worst of them."""

    tensors: Mapping[str, Difference]

    @property
    def fault(self) -> str | None:
        failed = [(name, result) for name, result in self.tensors.items() if result.fault]
        failed.sort(key=lambda pair: pair[1].relative is not None)
        return f"output {failed[0][0]} {failed[0][1].fault}" if failed else None

    @property
    def max_abs(self) -> float | None:
        return _largest([result.max_abs for result in self.tensors.values()])

    @property
    def relative(self) -> float | None:
        return _largest([result.relative for result in self.tensors.values()])


def compare_outputs(expected: Outputs, actual: Outputs, policy: Policy = Policy()) -> Differences:  # noqa: B008
    """Compare each expected tensor with the actual one. This is a numerical check, not a proof."""
    actual = match_names(expected, actual)
    results = dict.fromkeys(expected, Difference(None, None, "is missing"))
    for name, tensor in actual.items():
        if name in expected:
            results[name] = _compare_tensor(name, np.asarray(expected[name]), tensor, policy)
        else:
            results[name] = Difference(None, None, "is not in the reference")
    return Differences(results)


def match_names(expected: Outputs, actual: Outputs) -> Outputs:
    """Give `actual` the names and order of `expected`: by name if they are the same, else by order.

    Converters often rename the outputs, or list the same names in another order.
    """
    if expected.keys() == actual.keys():
        return {name: actual[name] for name in expected}
    if len(expected) == len(actual):
        return dict(zip(expected, actual.values(), strict=True))
    names = [*expected, *(f"number {index + 1}" for index in range(len(expected), len(actual)))]
    return actual if expected.keys() & actual else dict(zip(names, actual.values(), strict=False))


def is_blank(outputs: Outputs) -> bool:
    """Whether there is no finite value to compare, as from a detector that finds nothing."""
    return not any(
        np.isfinite(a).any() if a.dtype.kind == "f" else a.size for a in outputs.values()
    )


def is_zero(outputs: Outputs) -> bool:
    return not any(array.dtype.kind in "OSU" or array.any() for array in outputs.values())


def ignores_input(calls: Sequence[tuple[Feeds, Outputs]]) -> bool:
    """Whether a model gave nearly the same outputs in all calls whose largest input differed.

    That happens in a deep network with random weights, where only the last bias gets through.
    """
    (feeds, outputs), *others = calls
    main = max(feeds, key=lambda name: np.size(feeds[name]), default=None)
    moved = [out for fed, out in others if main and not np.array_equal(fed[main], feeds[main])]
    return bool(moved) and all(_is_unmoved(outputs, other) for other in moved)


def _is_unmoved(first: Outputs, second: Outputs) -> bool:
    """A confident classifier moves only its small scores, which the L2 error does not show."""
    floats = (name for name in first if first[name].dtype.kind == "f" and first[name].size)
    return not compare_outputs(first, second).fault and all(
        np.isclose(first[name], second[name], rtol=0.1, atol=0).mean() > 0.9 for name in floats
    )


def _largest(errors: Sequence[float | None]) -> float | None:
    return None if None in errors else max(filter(None, errors), default=0.0)


def _compare_tensor(name: str, want: Array, got: Array, policy: Policy) -> Difference:
    if policy.strict and (want.shape, want.dtype) != (got.shape, got.dtype):
        forms = [f"{array.dtype} {units.shape(array.shape)}" for array in (got, want)]
        return Difference(None, None, "is {}, not {}".format(*forms))
    found = measure_difference(want, got)
    if not found.max_abs or not found.relative:
        return found
    got, tolerance = got.reshape(want.shape), policy.tolerance
    if name in policy.sigmoids:
        got = np.where(np.abs(got - want) <= SIGMOID_FLOOR, want, got)
        found = found._replace(relative=measure_difference(want, got).relative)
    is_integer = want.dtype.kind in "biu"
    if is_integer and np.mean(want != got) <= _INTEGER_SHARE:
        return found
    if is_integer and policy.strict:
        return found._replace(fault=f"differs in {np.sum(want != got)} of {want.size} integers")
    if found.relative and found.relative > tolerance:
        fault = f"has a relative error of {found.relative:.1e}, and the limit is {tolerance:.0e}"
        return found._replace(fault=fault)
    if policy.strict and _has_outliers(want, got, tolerance):
        return found._replace(fault="is far off in a single value or channel")
    if (error := _score_error(want, got)) > (limit := min(max(10 * tolerance, 0.01), 0.5)):
        fault = (
            f"has a relative error of {error:.1e} in its values from 0 to 1, such as scores among "
            f"far larger coordinates, and the limit is {limit:.0e}"
        )
        return Difference(found.max_abs, error, fault)
    return found


def measure_difference(want: Array, got: Array) -> Difference:
    """Measure the errors without judging them. Some runtimes drop dimensions of size 1."""
    if want.squeeze().shape != got.squeeze().shape and (want.size or got.size):
        return Difference(None, None, f"is {units.shape(got.shape)}, not {units.shape(want.shape)}")
    if want.dtype.kind in "OSU" or got.dtype.kind in "OSU":
        same = np.array_equal(want.ravel(), got.ravel())
        return Difference(0.0, 0.0) if same else Difference(None, None, "holds other text")
    wide = np.complex128 if "c" in (want.dtype.kind, got.dtype.kind) else np.float64
    want, got = want.ravel().astype(wide), got.ravel().astype(wide)
    if not (finite := np.isfinite(want) & np.isfinite(got)).all():
        if not np.array_equal(want[~finite], got[~finite], equal_nan=True):
            return Difference(None, None, "has NaN or infinity in other places")
        want, got = want[finite], got[finite]
    error = np.abs(want - got)
    if not error.any():
        return Difference(0.0, 0.0)
    scale = np.linalg.norm(want) or np.sqrt(error.size)  # absolute, against all zeros
    return Difference(float(error.max()), float(np.linalg.norm(error) / scale))


def _has_outliers(want: Array, got: Array, tolerance: float) -> bool:
    """Whether one value is off by 10 times the tolerance, or one channel by 100 times."""
    wide = np.result_type(want, np.float64)
    want, got = (np.nan_to_num(array.astype(wide), posinf=0, neginf=0) for array in (want, got))
    squares, errors = np.abs(want) ** 2, np.abs(want - got) ** 2
    if np.sqrt(errors.max()) > 10 * tolerance * np.sqrt(squares.max() or 1.0):
        return True
    floor = 0.1 * tolerance * np.sqrt(squares.mean())
    for axis in (axis for axis, size in enumerate(want.shape) if want.size >= 64 * size > 64):
        others = tuple(other for other in range(want.ndim) if other != axis)
        limits = 100 * tolerance * np.sqrt(squares.mean(others)) + floor
        if floor and (np.sqrt(errors.mean(others)) > limits).any():
            return True
    return False


def _score_error(want: Array, got: Array) -> float:
    """Return the error of a detector's scores, which its coordinates in the same tensor hide."""
    if want.dtype.kind != "f" or not (np.abs(want) > _MIN_COORDINATE).any():
        return 0.0
    errors = [0.0]
    for axis, size in enumerate(want.shape):
        if want.size >= _MIN_SCORES * size:
            others = tuple(other for other in range(want.ndim) if other != axis)
            # A channel that is mostly zero is more likely a feature that is seldom active.
            scores = ((want >= 0) & (want <= 1)).all(others) & ((want > 0).mean(others) >= 0.5)
            found = measure_difference(want.compress(scores, axis), got.compress(scores, axis))
            errors.append(found.relative or 0.0)
    return max(errors)


def unchecked_accuracy(subject: str, max_abs: float | None, relative: float | None) -> Check:
    """Return the check of a lossy change whose graph is not broken, where there is no data."""
    message = (
        f"the outputs differ by {100 * (relative or 0):.2g}%, which does not show whether the "
        "answers are still right. Give --data to measure the accuracy"
    )
    return Check("outputs", subject, True, message, max_abs, relative, conclusive=False)


def outputs_check(
    subject: str,
    expected: Outputs,
    actual: Outputs,
    precision: str | None = None,
    sigmoids: Collection[str] = (),
) -> Check:
    """Compare a converted model's outputs at the tolerance of its precision."""
    tolerance = TOLERANCES.get(precision or "", TOLERANCES["float32"])
    found = compare_outputs(expected, actual, Policy(tolerance, sigmoids=sigmoids))
    if found.fault:
        message = f"outputs differ: {found.fault}"
        return Check("outputs", subject, False, message, found.max_abs, found.relative)
    if is_blank(expected):
        return Check("outputs", subject, False, "the reference gave no finite values to compare")
    if tolerance > TOLERANCES["float32"] and (found.relative or 0) > _SAME_VALUES:
        return unchecked_accuracy(subject, found.max_abs, found.relative)
    message = (
        f"outputs agree (relative error {found.relative:.1e}, limit {tolerance:.0e}; "
        f"largest difference {found.max_abs:.1e})"
    )
    if is_zero(expected):
        message += ", but they are all zero, so this says little: use trained weights"
    return Check("outputs", subject, True, message, found.max_abs, found.relative)

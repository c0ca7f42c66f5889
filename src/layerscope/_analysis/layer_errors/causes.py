"""Tells the likely cause of a layer's own error from its values, and what to do about it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layerscope._analysis.layer_errors.taps import MASK_VALUE, Tap
from layerscope._request import Array

_FLOAT16_MAX = 65504
_KEEP_FLOAT = "Keep these layers in float: give their names to optimize --int8 --keep-float."
_KEEP_FLOAT32 = "Keep this layer in float32, or scale its input down."
_CHECK_WEIGHTS = (
    "Check that both models have the same checkpoint, and how this layer was converted."
)


class Segment(NamedTuple):
    """The operators of A and of B between one pair of tensors and the pairs before it."""

    a: Sequence[Tap]
    b: Sequence[Tap]

    @property
    def paths(self) -> tuple[str, ...]:
        """A's layers. The one with the weights comes first, as others are usually fused into it."""
        return tuple(dict.fromkeys(tap.path for tap in (_main_tap(self.a), *self.a)))


class Cause(NamedTuple):
    """`is_rounding` says that a lower precision explains the error, so a small one is normal."""

    text: str
    remedy: str
    is_rounding: bool = False


def find_cause(segment: Segment, want: Array, got: Array, dtype: np.dtype[np.generic]) -> Cause:
    """`want` and `got` are A's and B's results for the same input, and `dtype` is B's own type."""
    half = dtype == np.float16
    ordinary = np.abs(want) < MASK_VALUE
    want, got = want[ordinary].astype(np.float64), got[ordinary].astype(np.float64)
    largest = np.abs(want).max()
    if largest > _FLOAT16_MAX and (half or not (np.abs(got) > _FLOAT16_MAX * 1.001).any()):
        text = f"float16 overflows: the values reach {largest:.3g}, and it holds at most 65,504."
        return Cause(text, _KEEP_FLOAT32)
    if not np.isfinite(got).all():
        if half or np.isinf(got).any():
            return Cause("The likely cause is an overflow, or a division by 0.", _KEEP_FLOAT32)
        remedy = "Check its weights for NaN, and that no epsilon was dropped."
        return Cause("The reference gives numbers for the same input.", remedy)
    if cause := _find_other_attribute(_main_tap(segment.a), _main_tap(segment.b)):
        return cause
    error = np.linalg.norm(got - want) / (np.linalg.norm(want) or 1.0)
    if any(tap.quantized for tap in (*segment.a, *segment.b)):
        return _find_int8_cause(want, got)
    if half and largest < 1e-4:
        text = f"The values are at most {largest:.1e}, which float16 rounds away."
        return Cause(text, "Keep this layer in float32, or scale its input up.", True)
    if error < (0.02 if half else 0.005):
        text = "The likely cause is rounding, in a lower precision or by a faster algorithm."
        return Cause(text, "If the accuracy falls, keep this layer in float32.", half)
    return _find_other_computation(segment, want, got)


def _main_tap(taps: Sequence[Tap]) -> Tap:
    return next((tap for tap in taps if tap.weighted), taps[-1])


def _find_other_attribute(a: Tap, b: Tap) -> Cause | None:
    """Compare two operators of one type. An absent list of 0s or 1s is the default."""
    for name in sorted({*a.attributes, *b.attributes}) if a.op == b.op else ():
        ours, theirs = (tap.attributes.get(name, "the default") for tap in (a, b))
        stated = [np.array(value) for value in (ours, theirs) if value != "the default"]
        usual = {1} if name in ("strides", "dilations", "group") else {0, "NOTSET"}
        is_default = len(stated) == 1 and (name == "kernel_shape" or {*stated[0].flat} <= usual)
        if ours != theirs and not is_default:
            text = (
                f"The attribute {name} of {a.op} differs: {ours} in the reference, {theirs} here."
            )
            return Cause(text, "Give both the same value, and report it if a converter changed it.")
    return None


def _find_int8_cause(want: Array, got: Array) -> Cause:
    levels, squares = np.unique(got), (got - want) ** 2
    step = float(np.diff(levels).min()) if 1 < len(levels) <= 256 else 0.0
    clipped = (want < levels[0] - step) | (want > levels[-1] + step)
    if step and squares[clipped].sum() > 0.5 * squares.sum():
        text = (
            f"int8 clips its values: they span {want.min():.3g} to {want.max():.3g}, but the "
            f"quantised ones only {levels[0]:.3g} to {levels[-1]:.3g}."
        )
        return Cause(text, f"{_KEEP_FLOAT} Or calibrate on more typical samples.", True)
    if (len(levels) == 1 and got.size > 1) or (
        step and np.mean(np.abs(got - want) <= 0.75 * step) > 0.9
    ):
        typical = np.median(np.abs(want[want != 0] if want.any() else want))
        how = "coarsely" if 0 < step < typical else "away"
        text = f"int8 rounds its values {how}: a typical one is {typical:.2g}"
        text += f", and the step is {step:.2g}." if step else f", and all become {levels[0]:.2g}."
        return Cause(text, f"{_KEEP_FLOAT} Or calibrate without the outliers.", True)
    return Cause(
        "The likely cause is the rounding of its weights or values to int8.", _KEEP_FLOAT, True
    )


def _find_other_computation(segment: Segment, want: Array, got: Array) -> Cause:
    ours, theirs = _main_tap(segment.a), _main_tap(segment.b)
    factor = float(got @ want / (want @ want or 1.0))
    if factor and np.linalg.norm(got - factor * want) < 0.01 * np.linalg.norm(got - want):
        text = f"Its result is {factor:.3g} times the reference's: other weights, or a scale."
        return Cause(text, _CHECK_WEIGHTS)
    if ours.weighted:
        same = ours.op == theirs.op and ours.attributes
        text = "The likely cause is other weights" + ("." if same else " or another attribute.")
        return Cause(text, _CHECK_WEIGHTS)
    ops = [" + ".join(tap.op for tap in side[-4:]) for side in segment]
    if ops[0].lower() != ops[1].lower():
        text = f"The reference computes {ops[0]} here, and the other model {ops[1]}."
        return Cause(text, "Check that the two are the same function, with the same settings.")
    return Cause("The likely cause is another constant or attribute.", _CHECK_WEIGHTS)

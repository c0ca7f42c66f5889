"""The arithmetic of int8: ranges, equalisation of channels, and bias correction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layerscope._onnx.quantization.calibration import TensorStats
from layerscope._request import Array

_LEVELS = 255
_EXPONENTS = ((0.5, 0.0), (0.5, 0.5), (0.75, 0.25), (0.75, 0.0))
"""The equalisations to try: powers of a channel's range and of its largest weight."""
_MIN_GAIN = 1.3
"""Equalisation must divide the predicted noise by this much."""
_COVERED_SHARE = 0.8
"""The range holds all values of this share of the samples. Rare outliers would waste levels."""
_MIN_CHANNEL_SHARE = 0.25


class Grid(NamedTuple):
    """A tensor is `(uint8 - zero_point) * scale`, times `factors` by channel if there are any."""

    scale: float
    zero_point: int
    factors: Array | None = None


class QuantizedWeights(NamedTuple):
    """`values` has the shape of `Match.weights`. The others have an entry for each output."""

    values: Array
    scales: Array
    bias: Array


def fit_grid(stats: TensorStats, factors: Array | None = None, least: float = -np.inf) -> Grid:
    """Span the extremes of the samples. Values below `least` all have the same effect."""
    divisor = 1 if factors is None else factors
    lows, highs = (np.maximum(stats.lows, least) / divisor).min(1), (stats.highs / divisor).max(1)
    low = min(float(np.quantile(lows, 1 - _COVERED_SHARE)), 0.0)
    high = max(float(np.quantile(highs, _COVERED_SHARE)), 0.0)
    scale = (high - low) / _LEVELS or 1.0
    return Grid(scale, round(-low / scale), factors)


def equalize(stats: TensorStats, readers: Sequence[Array], bits: int) -> Array | None:
    """Return a divisor for each channel that evens out their ranges, or None if that is no gain.

    One scale serves the whole tensor, so a channel with a small range gets few levels. The weights
    of the int8 layers that read the tensor (`readers`) are multiplied by the same factors, which
    costs them levels in turn. The factors with the least predicted noise are taken.
    """
    ranges = _raise_smallest(np.maximum(stats.highs.max(0), -stats.lows.min(0)))
    if not readers:
        return _normalize(np.sqrt(ranges))
    largest = _raise_smallest(np.max([np.abs(w).max((1, 3)).reshape(-1) for w in readers], axis=0))
    choices = [_normalize(ranges**a / largest**b) for a, b in _EXPONENTS]
    noises = [_predict_noise(stats, readers, factors, bits) for factors in choices]
    plain = _predict_noise(stats, readers, np.ones_like(ranges), bits)
    return choices[int(np.argmin(noises))] if _MIN_GAIN * min(noises) < plain else None


def _raise_smallest(sizes: Array) -> Array:
    """A channel that was almost silent in the samples may be active on other data."""
    active = sizes[sizes > 0]
    return np.maximum(sizes, _MIN_CHANNEL_SHARE * np.median(active) if active.size else 1)


def _normalize(factors: Array) -> Array:
    return np.asarray(factors / factors.max(), np.float32)


def _predict_noise(
    stats: TensorStats, readers: Sequence[Array], factors: Array, bits: int
) -> float:
    """Sum the variance that rounding the tensor and the weights adds to the readers' outputs."""
    step, total = fit_grid(stats, factors).scale, 0.0
    for weights in readers:
        scaled = _scale_inputs(weights, factors)
        weight_steps = np.abs(scaled).max((2, 3)) / (2 ** (bits - 1) - 1)
        power = (stats.power / factors**2).reshape(len(weights), -1).sum(1) * weights.shape[3]
        total += step**2 * float(np.square(scaled).sum()) + float((weight_steps**2).sum(1) @ power)
    return total


def _scale_inputs(weights: Array, factors: Array) -> Array:
    return weights * factors.reshape(len(weights), 1, -1, 1)


def quantize_weights(
    weights: Array,
    bias: Array,
    bits: int,
    factors: Array | None,
    mean: Array | None,
    least: Array | float = 0.0,
) -> QuantizedWeights:
    """Round symmetrically, with a scale for each output. No scale is below `least`.

    `factors` are those that equalise the input. Rounding shifts each output's mean: given the
    input's `mean`, the bias takes that shift back.
    """
    if factors is not None:
        weights, mean = _scale_inputs(weights, factors), None if mean is None else mean / factors
    scales = np.abs(weights).max((2, 3), keepdims=True) / np.float32(2 ** (bits - 1) - 1)
    floor = np.maximum(np.broadcast_to(least, scales.size), 1e-20).reshape(scales.shape)
    scales = np.maximum(scales, floor, dtype=np.float32)
    values = _round_kernels(weights / scales, 2 ** (bits - 1) - 1)
    shift = np.zeros(scales.size, np.float32)
    if mean is not None:
        shift = _scale_inputs(values * scales - weights, mean).sum((2, 3)).reshape(-1)
    return QuantizedWeights(values.astype(np.int8), scales.reshape(-1), bias - shift)


def _round_kernels(weights: Array, limit: int) -> Array:
    """Round so that the errors in each kernel add up to almost zero.

    Neighbouring pixels have similar values, so such errors mostly cancel in the output. The weights
    that are closest to halfway are the ones that are rounded the other way.
    """
    values: Array = np.rint(weights)
    if weights.shape[3] > 1:
        errors = weights - values
        missing = np.rint(errors.sum(3, keepdims=True))
        ranks = np.argsort(np.argsort(-np.sign(missing) * errors, axis=3), axis=3)
        values = np.clip(values + np.sign(missing) * (ranks < np.abs(missing)), -limit, limit)
    return values

"""The precision that `optimize` gave each layer."""

from dataclasses import dataclass
from typing import Literal

FloatReason = Literal["requested", "accuracy", "speed", "uncalibrated"]
"""Why a layer that could be quantised was not."""


@dataclass(frozen=True, slots=True)
class LayerPrecision:
    """A convolution or matrix multiplication with weights. `name` is that of its node.

    `error` is the relative output error with only this layer in int8. `saving_us` is the measured
    time that its kernel saves in int8, before the conversions around it.
    """

    name: str
    path: str
    precision: str
    reason: FloatReason | None = None
    error: float | None = None
    saving_us: float | None = None

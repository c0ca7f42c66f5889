"""A time that was predicted from shapes: the `models[].prediction` of a report."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Prediction:
    """The latency on `chip`, with an interval that comes from the errors on held-out networks.

    `median_error` is the median of those errors, as a fraction. `unfamiliar` lists the layers that
    are unlike anything measured on the chip. Uncounted operators add no time, so a model that has
    any may take longer than `high_us`.
    """

    latency_us: float
    low_us: float
    high_us: float
    source: str
    chip: str = ""
    runtime: str = ""
    threads: int | None = None
    precision: str | None = None
    median_error: float | None = None
    unfamiliar: tuple[str, ...] = ()

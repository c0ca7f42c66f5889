"""Words a change of speed, so that a ratio always agrees with the times beside it."""

from typing import NamedTuple

from layerscope._base import units
from layerscope._records import Comparison, Ratio

_MAX_ROUNDED_FACTOR = 2


class Speed(NamedTuple):
    """Two times, and their ratio from the rounds in which both models were timed in turn."""

    before_us: float | None
    after_us: float | None
    ratio: Ratio | None

    @classmethod
    def of(cls, comparison: Comparison) -> "Speed":
        for change in comparison.totals:
            if change.name == "latency_us":
                return cls(change.before, change.after, comparison.latency)
        return cls(None, None, comparison.latency)

    @property
    def times_agree(self) -> bool:
        """Whether the times fit the ratio. They may not, if the machine changed its speed."""
        if not (self.before_us and self.after_us):
            return False
        return not self.ratio or self.ratio.low <= self.after_us / self.before_us <= self.ratio.high

    @property
    def time_ratio(self) -> float | None:
        if self.times_agree and self.before_us and self.after_us:
            return self.after_us / self.before_us
        return self.ratio.value if self.ratio else None

    @property
    def is_noise(self) -> bool:
        return self.ratio is not None and self.ratio.verdict == "no measurable difference"

    def describe(self) -> str:
        """Return a text such as "2.8 times as fast", or "" if there is no time."""
        if self.is_noise:
            return "no measurable difference"
        if not (ratio := self.time_ratio):
            return ""
        if ratio > 1:
            return f"{format_factor(ratio)} times as slow"
        return f"{format_factor(1 / ratio)} times as fast"

    def describe_times(self) -> str:
        """Return a text such as " (17.0 ms to 6.10 ms)" to follow `describe`."""
        if not self.times_agree:
            return ", when timed in turn"
        before, after = units.duration(self.before_us), units.duration(self.after_us)
        return f" ({before} before, {after} after)" if self.is_noise else f" ({before} to {after})"

    def describe_interval(self) -> str:
        if not (ratio := self.ratio):
            return "the noise is not known"
        is_slower = ratio.verdict == "slower"
        ends = (ratio.low, ratio.high) if is_slower else (1 / ratio.high, 1 / ratio.low)
        low, high = map(format_factor, ends)
        return f"95% interval: {low} to {high} times as {'slow' if is_slower else 'fast'}"


def format_factor(factor: float) -> str:
    return f"{factor:,.2f}" if factor < _MAX_ROUNDED_FACTOR else f"{factor:,.1f}"

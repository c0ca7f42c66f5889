"""How a provider, such as a GPU delegate, shared a model with the CPU."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Fallback:
    """A kernel that the provider left to the CPU."""

    layer: str
    op: str | None
    time_us: float | None


@dataclass(frozen=True, slots=True)
class Placement:
    """The provider's work is split into `parts`. The times are from a run with profiling on."""

    parts: int
    fallbacks: tuple[Fallback, ...] = ()
    kernel_sum_us: float | None = None

    @property
    def fallback_us(self) -> float:
        return sum(fallback.time_us or 0 for fallback in self.fallbacks)

"""The speed and the memory of a model that generates tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["encoder", "prefill", "decode"]
"""The prefill is the decoder's first call, which reads its prompt. "decode" is one later step."""

PartName = Literal[
    "attention", "feed-forward", "output head", "cache copies", "LoRA adapters", "other"
]


@dataclass(frozen=True, slots=True)
class Part:
    """The kernels of one phase that do one job, over all the blocks of the model."""

    name: PartName
    time_us: float | None
    macs: int
    weight_bytes: int


@dataclass(frozen=True, slots=True)
class Generation:
    """The speed of a model that generates text, for one length of prompt.

    `first_token_us` is the time to read the prompt. `tokens_per_s` is the rate of the new tokens
    after the first. For a row of llama-bench it is that row's own rate, of all its tokens.
    `samples_us` has the raw times of each phase. A run of a profile is one `phase`, with its
    `parts`. `context` counts the tokens that the cache holds at the start.
    """

    prompt_tokens: int
    new_tokens: int
    first_token_us: float | None = None
    tokens_per_s: float | None = None
    samples_us: Mapping[Phase, tuple[float, ...]] = field(default_factory=dict)
    phase: Phase | None = None
    context: int | None = None
    parts: tuple[Part, ...] = ()

    @property
    def decoding_rate(self) -> float | None:
        """The tokens a second, unless llama-bench counted a prompt's tokens in them."""
        is_apart = self.new_tokens and (self.first_token_us or not self.prompt_tokens)
        return self.tokens_per_s if is_apart else None


@dataclass(frozen=True, slots=True)
class Fit:
    """What a model needs on a chip with `context` tokens in its cache. These are estimates.

    `memory_bytes` lists the sizes in which the chip's memory is sold, and is empty if they are
    not known. A decoding step reads `step_bytes`, so the bandwidth allows `max_tokens_per_s`.
    """

    chip: str
    precision: str
    context: int
    weight_bytes: int
    cache_bytes: int
    cache_precision: str
    activation_bytes: int | None
    total_bytes: int
    memory_bytes: tuple[int, ...]
    step_bytes: int
    max_tokens_per_s: float | None

    @property
    def sufficient_memory_bytes(self) -> tuple[int, ...]:
        return tuple(size for size in self.memory_bytes if size >= self.total_bytes)

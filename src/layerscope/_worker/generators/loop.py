"""The one generation loop: greedy, of fixed length, on any runtime.

The option `generate` has `new_tokens`, and `timed`, which is "generation" or "step".
"""

from __future__ import annotations

from statistics import median
from time import perf_counter_ns
from typing import TYPE_CHECKING, Iterator, NamedTuple, Protocol, Sequence

import numpy as np

from ..adapters import Arrays, Json, Spec

if TYPE_CHECKING:
    from ..adapters import Array

CHECKED_TOKENS = 4


class Decoder(Protocol):
    """A model with a key-value cache, which stays in the runtime between the calls."""

    def start(self, feeds: Arrays, positions: int) -> None:
        """Empty the cache, which will hold `positions` tokens, and run any encoder."""

    def decode(self, tokens: Array) -> Array:
        """Add tokens (batch, length) to the cache. Return the last logits (batch, vocabulary)."""

    def facts(self) -> Json: ...


class Timing(NamedTuple):
    """Microseconds of one generation. `prefill` is the decoder's first call, after `start`."""

    start: float
    prefill: float
    steps: list[float]


class GreedyLoop:
    """An adapter whose `run` is one whole generation, or one decoding step.

    The decoder's prompt is the feed `decoder_input_ids` if there is one, and else `input_ids`.
    An end token is treated like any other, so that every generation does the same work.
    """

    def __init__(self, decoder: Decoder, spec: Spec) -> None:
        self._decoder, self._feeds = decoder, spec.feeds
        self._new_tokens: int = spec.options["generate"]["new_tokens"]
        self._times_steps = spec.options["generate"]["timed"] == "step"
        self._timings: list[Timing] = []
        self._samples: list[Timing] = []
        self._steps: Iterator[Array] = iter(())
        self._steps_left = 0

    def _decode(self, feeds: Arrays, count: int, forced: Array | None = None) -> Iterator[Array]:
        """Yield the logits of each new token. `forced` tokens are fed in place of the chosen."""
        tokens = feeds["decoder_input_ids" if "decoder_input_ids" in feeds else "input_ids"]
        self._decoder.start(feeds, tokens.shape[1] + count - 1)
        self._started = perf_counter_ns()
        for index in range(count):
            logits = self._decoder.decode(tokens)
            tokens = logits.argmax(-1)[:, None] if forced is None else forced[:, index, None]
            yield logits

    def run(self) -> None:
        if self._times_steps:
            self.reset()
            self._steps_left -= 1
            next(self._steps)
            return
        begin = perf_counter_ns()
        ends = [perf_counter_ns() for _ in self._decode(self._feeds, self._new_tokens)]
        marks = [begin, self._started, *ends]
        start, prefill, *steps = ((end - at) / 1000 for at, end in zip(marks, marks[1:]))
        self._timings.append(Timing(start, prefill, steps))

    def reset(self) -> None:
        """Where single steps are timed, read the prompt again once a generation has ended."""
        if self._times_steps and not self._steps_left:
            self._steps = self._decode(self._feeds, self._new_tokens)
            self._steps_left = self._new_tokens - 1
            next(self._steps)

    def after_timed_runs(self, count: int) -> None:
        self._samples += self._timings[len(self._timings) - count :]
        self._timings.clear()

    def generate(self, feeds: Arrays, count: int, forced: Array | None, logits: bool) -> Arrays:
        """Return the chosen `tokens` (batch, count), and if wanted their `logits`."""
        self._steps_left = 0
        tokens, kept = [], []
        for scores in self._decode(feeds, count, forced):
            tokens.append(scores.argmax(-1))
            kept += [scores.astype(np.float32)] if logits else []
        result = {"tokens": np.stack(tokens, 1)}
        return {**result, "logits": np.stack(kept, 1)} if logits else result

    def infer(self, feeds: Arrays) -> Arrays:
        """Return the logits along fixed tokens, which one close decision can't make diverge."""
        count = min(self._new_tokens, CHECKED_TOKENS)
        forced = np.tile(np.arange(count), (len(next(iter(feeds.values()))), 1))
        return {"logits": self.generate(feeds, count, forced, logits=True)["logits"]}

    def facts(self) -> Json:
        speed = _summarize(self._samples) if self._samples else None
        return {**self._decoder.facts(), "generation": speed}


def _summarize(timings: Sequence[Timing]) -> Json:
    """Return fields of a Generation. The rate is that of one sequence, whatever the batch."""
    rates = [len(one.steps) * 1e6 / sum(one.steps) for one in timings if one.steps]
    return {
        "first_token_us": median(one.start + one.prefill for one in timings),
        "tokens_per_s": median(rates) if rates else None,
        "samples_us": {
            "encoder": [one.start for one in timings],
            "prefill": [one.prefill for one in timings],
            "decode": [step for one in timings for step in one.steps],
        },
    }

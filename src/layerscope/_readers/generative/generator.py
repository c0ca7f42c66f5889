"""What all models that generate have in common: a prompt, a context length and phases."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from layerscope._base.errors import LayerscopeError
from layerscope._records import Graph, Phase
from layerscope._request import Array, Feeds, InputSpec, Loaded, make_array
from layerscope._request.lengths import DEFAULT_PROMPT, Lengths


class Generator(ABC):
    """`loaded` is what takes the user's inputs. `config` has keys of a Hugging Face config.

    The prompt goes to the encoder if that reads text. Otherwise it goes to the decoder.
    """

    loaded: Loaded
    config: Mapping[str, Any]
    has_encoder: bool
    reads_text: bool

    @abstractmethod
    def read_inputs(self) -> dict[str, Array]:
        """Return the model's own inputs, or those that the user gave."""

    @abstractmethod
    def load_phases(self, feeds: Feeds, context: int) -> dict[Phase, Loaded]:
        """Return each phase as one call. The decoding step has `context` tokens in its cache."""

    @abstractmethod
    def count(self, feeds: Feeds, context: int) -> list[Graph]:
        """Count the work up to the first token, by shapes. The first graph has the `decode`."""

    @property
    def context_length(self) -> int | None:
        keys = ["context_length", "max_target_positions", "max_position_embeddings"]
        keys += [] if self.has_encoder else ["n_positions"]  # T5 has one, but is not held to it
        limits = (self.config.get(key) for key in keys)
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)

    def make_feeds(self, lengths: Lengths) -> dict[str, Array]:
        """Return the inputs of one generation, and refuse lengths that the model can't take."""
        source = self.loaded.source
        is_given = bool(source.inputs or source.args or source.kwargs or source.sample)
        feeds = self.read_inputs() if is_given or not self.reads_text else {}
        if self.reads_text:
            feeds = self._text_feeds(feeds, lengths)
        if self.has_encoder:
            batch = len(next(iter(feeds.values())))
            length = 1 if self.reads_text else lengths.prompt or 1
            self._check_context(length, lengths.new_tokens)
            start = self.config.get("decoder_start_token_id")
            feeds["decoder_input_ids"] = _make_tokens(batch, length)
            feeds["decoder_input_ids"][:, 0] = start if isinstance(start, int) else 0
        return feeds

    def _text_feeds(self, given: Feeds, lengths: Lengths) -> dict[str, Array]:
        tokens = given.get("input_ids")
        if tokens is not None and lengths.prompt not in (None, tokens.shape[-1]):
            raise LayerscopeError(
                f"--input gives a prompt of {tokens.shape[-1]:,} tokens, and --prompt asks for "
                f"{lengths.prompt:,}. Leave one of them out."
            )
        new_tokens = 1 if self.has_encoder else lengths.new_tokens
        room = (self.context_length or 2**31) - new_tokens + 1
        usual = lengths.prompt or max(min(DEFAULT_PROMPT, room), 1)
        self._check_context(usual if tokens is None else tokens.shape[-1], new_tokens)
        if tokens is None:
            tokens = _make_tokens(self.loaded.source.batch or 1, usual)
        mask = {"attention_mask": given.get("attention_mask", np.ones_like(tokens))}
        return {"input_ids": tokens, **(mask if self.has_encoder else {})}

    def _check_context(self, prompt: int, new_tokens: int) -> None:
        """The last new token is never read, so it takes no position."""
        limit, needed = self.context_length, prompt + new_tokens - 1
        if limit and needed > limit:
            what = f"A prompt of {prompt:,} tokens"
            if prompt <= limit:
                what = f"Generating {new_tokens:,} tokens after a prompt of {prompt:,}"
            raise LayerscopeError(
                f"{what} goes past the context length of {self.loaded.name}, which is "
                f"{limit:,} tokens. Lower --prompt{' or --generate' * (prompt <= limit)}."
            )

    def count_prompt(self, feeds: Feeds) -> int:
        return int(feeds["input_ids" if self.reads_text else "decoder_input_ids"].shape[1])


def decoder_prompt(feeds: Feeds) -> Array:
    return feeds["decoder_input_ids" if "decoder_input_ids" in feeds else "input_ids"]


def extend_tokens(tokens: Array, length: int) -> Array:
    return tokens.take(np.arange(length), axis=1, mode="wrap")


def _make_tokens(batch: int, length: int) -> Array:
    return make_array(InputSpec((batch, length), "input_ids"), "int64")


def refuse_model(name: str, reason: str, remedy: str = "") -> LayerscopeError:
    remedy = remedy or (
        "They take a Hugging Face decoder or encoder-decoder, or its ONNX file with "
        "past_key_values inputs."
    )
    return LayerscopeError(
        f"--prompt and --generate are for a model that generates tokens, and {name} does not: "
        f"{reason}. {remedy}"
    )

"""Makes real calls of a decoder: one decoding step to time, and one call for each sample."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from layerscope import _readers
from layerscope._measure.output_checks import open_reference
from layerscope._measure.token_agreement import TokenEvaluator
from layerscope._readers.generative.generator import decoder_prompt, extend_tokens
from layerscope._readers.generative.onnx import OnnxGenerator
from layerscope._request import Array, Feeds, InputSpec, Loaded, Outputs, Port, parse_inputs
from layerscope._request.dataset import Dataset, Item, adapt_feeds
from layerscope._sessions.session import Session
from layerscope._worker.generators.onnx_decoder import PAST, PRESENT, make_inputs


class DecoderCalls:
    """Runs the parts that come before a call of the decoder, so that its caches are real ones.

    With random values in them, the outputs would show an error that no real use has.
    """

    def __init__(self, generator: OnnxGenerator, feeds: Feeds, context: int, folder: Path) -> None:
        self._phases = generator.load_phases(feeds, context)
        self._feeds, self._context, self._folder = feeds, context, folder

    @property
    def encoder(self) -> Loaded | None:
        return self._phases.get("encoder")

    def load_step(self) -> Loaded:
        """Return the decoder with the inputs of one step, which follows `context` tokens."""
        state: Outputs = {}
        if self.encoder:
            with open_reference(self.encoder, self._folder) as session:
                state = _encode(session, self._feeds)
        tokens, prefill = (
            extend_tokens(decoder_prompt(self._feeds), self._context),
            self._phases["prefill"],
        )
        with open_reference(prefill, self._folder) as session:
            state = _add_outputs(state, session.infer(_make_call(prefill, tokens, 0, state)))
        step = self._phases["decode"]
        specs = parse_inputs(_make_call(step, tokens[:, :1], self._context, state))
        # The checks vary only the inputs that have no values, and must vary the masks.
        inputs = tuple(InputSpec(s.shape, s.name) if "mask" in str(s.name) else s for s in specs)
        return replace(step, source=replace(step.source, inputs=inputs))

    def follow_encoder(self, dataset: Dataset, evaluator: TokenEvaluator) -> Dataset:
        """Turn the encoder's samples into calls in which the decoder reads the original answer."""
        assert self.encoder
        reader = _AnswerReader(
            dataset, evaluator, self.encoder, self._phases["decode"], self._folder
        )
        return Dataset(dataset.name, reader, numbers=dataset.numbers)


class _AnswerReader:
    def __init__(
        self,
        dataset: Dataset,
        evaluator: TokenEvaluator,
        encoder: Loaded,
        decoder: Loaded,
        folder: Path,
    ) -> None:
        self._dataset, self._evaluator, self._folder = dataset, evaluator, folder
        self._encoder, self._decoder = encoder, decoder

    @property
    def size(self) -> int | None:
        return self._dataset.reader.size

    def read(self, numbers: Sequence[int] | None) -> Iterator[Item]:
        with open_reference(self._encoder, self._folder) as session:
            for number, reading in self._evaluator.read(replace(self._dataset, numbers=numbers)):
                tokens = np.concatenate([decoder_prompt(reading.feeds), reading.read[:, :-1]], 1)
                feeds = _make_call(self._decoder, tokens, 0, _encode(session, reading.feeds))
                yield Item(number, f"sample {number + 1} of {self._dataset.name}", feeds)


def _encode(session: Session, feeds: Feeds) -> Outputs:
    outputs = session.infer(adapt_feeds(feeds, session.job.feeds))
    given = {
        "encoder_hidden_states": outputs.get("last_hidden_state"),
        "encoder_attention_mask": feeds.get("attention_mask"),
    }
    return _add_outputs({n: array for n, array in given.items() if array is not None}, outputs)


def _add_outputs(state: Outputs, outputs: Outputs) -> Outputs:
    caches = (name for name in outputs if name.startswith(PRESENT))
    return {**state, **{PAST + name.removeprefix(PRESENT): outputs[name] for name in caches}}


def _make_call(decoder: Loaded, tokens: Array, past: int, state: Outputs) -> dict[str, Array]:
    known = {**make_inputs(len(tokens), past, tokens.shape[1]), "input_ids": tokens, **state}
    return {
        port.name: known.get(port.name, _empty_cache(port, len(tokens))).astype(port.dtype)
        for port in _readers.declared_ports(decoder) or ()
    }


def _empty_cache(port: Port, batch: int) -> Array:
    return np.zeros([batch, *(dim if isinstance(dim, int) else 0 for dim in (port.dims or ())[1:])])

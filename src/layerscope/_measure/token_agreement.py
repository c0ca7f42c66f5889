"""Scores a model that generates by how often it picks the original's next token.

Both models read the same tokens, so that one different choice does not change all later ones.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import NamedTuple

import numpy as np

from layerscope import _readers
from layerscope._analysis.metrics.scores import Scores
from layerscope._analysis.metrics.task import share_equal
from layerscope._analysis.metrics.tokens import NEXT_TOKEN
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError
from layerscope._measure.output_checks import open_as_reference
from layerscope._readers import samples
from layerscope._readers.generative.files import DecoderFiles
from layerscope._request import Array, Dataset, Feeds, Source
from layerscope._request.data.options import Data, DataOptions
from layerscope._request.dataset import Item
from layerscope._sessions.job import Job
from layerscope._sessions.session import Session

MAX_TOKENS, MAX_ANSWERS = 12_000, 200
"""The most of the data that is used: tokens for a decoder, and samples after an encoder."""


def open_samples(files: DecoderFiles, source: Source, data: Data) -> Dataset:
    """Open the samples of the first file, and keep a random part of very many."""
    if files.prefill:
        raise LayerscopeError(
            f"{files.decoder.name} can't read a prompt, so it takes no samples. "
            "Give the merged decoder, or the Hugging Face model as hf:NAME."
        )
    path = files.encoder or files.decoder
    plain = Source(path, preprocess=source.preprocess, tokenizer=source.tokenizer)
    with progress.details():
        loaded = _readers.load(plain, run=True)
    dataset = samples.open_dataset(loaded, data)
    total, count = dataset.count(), MAX_ANSWERS
    if not files.encoder:
        sizes = accumulate(item.feeds["input_ids"].size for item in dataset.split(total)[0].items())
        count = len(list(takewhile(lambda size: size <= MAX_TOKENS, sizes)))
    if count >= total:
        return dataset
    note = f"{count:,} random samples of the {total:,} in {dataset.name} were used."
    return replace(dataset.split(max(count, 2))[0], notes=(*dataset.notes, note))


class Reading(NamedTuple):
    """The `feeds` that start a generation, the tokens that it then reads, and those it predicts."""

    feeds: Feeds
    read: Array
    predicted: Array


class TokenEvaluator:
    """Scores jobs that generate. `reference` is the original, which runs once for each sample.

    A decoder reads the text of the sample. After an encoder, it reads the original's own answer,
    up to its end token.
    """

    warnings: tuple[str, ...] = ()

    def __init__(
        self,
        dataset: Dataset,
        options: DataOptions,
        reference: Job,
        end_token: object = None,
        timeout: float | None = None,
    ) -> None:
        if options.metric not in (None, NEXT_TOKEN):
            raise LayerscopeError(
                f"{reference.loaded.name} generates tokens, so its metric is {NEXT_TOKEN}. Leave "
                "out --metric."
            )
        self._dataset, self._reference, self._timeout = dataset, reference, timeout
        self._end_token = end_token
        self._readings: dict[int, tuple[Array, Array]] = {}
        self.notes = (*dataset.notes, f"The metric is {NEXT_TOKEN}.")

    def score(self, job: Job, part: Dataset | None = None) -> Scores:
        scores = {}
        with open_as_reference(job.with_options(untimed=True), self._timeout) as session:
            for number, (feeds, read, expected) in self.read(part or self._dataset):
                tokens = session.generate(feeds, read.shape[1], read, False)["tokens"]
                scores[number] = share_equal(tokens, expected)
        return _collect(scores)

    def score_reference(self, part: Dataset | None = None) -> Scores:
        readings = self.read(part or self._dataset)
        return _collect({number: (1, one.predicted.size) for number, one in readings})

    def read(self, part: Dataset) -> Iterator[tuple[int, Reading]]:
        """Yield what the original reads and predicts, with the number of each sample."""
        numbers = range(part.count()) if part.numbers is None else part.numbers
        if not self._readings.keys() >= {*numbers}:
            job = self._reference.with_options(untimed=True)
            with open_as_reference(job, self._timeout) as session:
                for item in (item for item in part.items() if item.number not in self._readings):
                    progress.update(f"Running {job.loaded.name} on {item.origin}")
                    self._readings[item.number] = self._run_reference(session, item)
        for item in part.items():
            yield item.number, Reading(self._start_feeds(item), *self._readings[item.number])

    def _start_feeds(self, item: Item) -> Feeds:
        usual = self._reference.feeds
        if "decoder_input_ids" not in usual:
            return {"input_ids": _read_text(item)[:, :1]}
        feeds = {name: item.feeds[name] for name in usual if name in item.feeds}
        if "attention_mask" in usual:
            feeds.setdefault("attention_mask", np.ones_like(feeds["input_ids"]))
        return {**feeds, "decoder_input_ids": usual["decoder_input_ids"][:1, :1]}

    def _run_reference(self, session: Session, item: Item) -> tuple[Array, Array]:
        feeds, lengths = self._start_feeds(item), self._reference.generation
        assert lengths
        if "decoder_input_ids" not in feeds:
            read = np.roll(_read_text(item), -1, 1)  # the last one is never fed
            return read, session.generate(feeds, read.shape[1], read, False)["tokens"]
        tokens = session.generate(feeds, lengths.new_tokens, None, False)["tokens"]
        ends = np.flatnonzero(tokens[0, 1:] == self._end_token)  # BART also begins with it
        tokens = tokens[:, : ends[0] + 2] if ends.size else tokens
        return tokens, tokens


def _read_text(item: Item) -> Array:
    """Return a sample's tokens without any padding."""
    tokens, mask = item.feeds["input_ids"], item.feeds.get("attention_mask")
    return tokens if mask is None else tokens[mask != 0][None]


def _collect(scores: Mapping[int, tuple[float, float]]) -> Scores:
    values, weights = np.array([scores[number] for number in sorted(scores)], float).T
    return Scores(NEXT_TOKEN, "reference", values, weights)

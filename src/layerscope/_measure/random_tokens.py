"""Draws ordinary tokens. Generated input is all padding, where the errors of int8 are larger."""

import re
from collections.abc import Collection, Iterator

import numpy as np

from layerscope._request import Feeds

SEGMENTS = re.compile("type|segment", re.IGNORECASE)
_TOKENS = re.compile(r"(input|token)_ids$|tokens$", re.IGNORECASE)
_VOCABULARIES = ((1000, 9000), (100, 250), (4, 24))  # the lowest ids are special or unused


def draw_tokens(feeds: Feeds, given: Collection[str] = ()) -> Iterator[Feeds]:
    """Yield the feeds with ordinary tokens, of ever smaller vocabularies. `given` inputs stay."""
    integers = {
        name: array
        for name, array in feeds.items()
        if name not in given and isinstance(array, np.ndarray) and array.dtype.kind in "iu"
    }
    segments = {name: np.zeros_like(a) for name, a in integers.items() if SEGMENTS.search(name)}
    for low, high in _VOCABULARIES:
        tokens = {
            name: np.asarray(np.random.default_rng(0).integers(low, high, a.shape), a.dtype)
            for name, a in integers.items()
            if _TOKENS.search(name) and name not in segments
        }
        if tokens:
            yield {**feeds, **segments, **tokens}

"""Turns text into a model's inputs."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from layerscope._base.errors import LayerscopeError, describe, require
from layerscope._base.files import PathLike, check_input_file
from layerscope._request.data.layout import InputLayout
from layerscope._request.data.listing import Text
from layerscope._request.inputs import Array

MAX_TOKENS = 512
"""Where text is cut, if neither the model nor the tokenizer sets a length."""

_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")


def load_tokenizer(name: PathLike) -> Any:
    """Open a tokenizer.json, a model's folder, or a name on the Hugging Face hub.

    Older models have only a vocabulary, from which transformers builds the tokenizer.
    """
    tokenizer = require("tokenizers", "text").Tokenizer
    path = Path(name).expanduser()
    file = path / "tokenizer.json" if (path / "tokenizer.json").exists() else path
    is_file = file.is_file() or file.suffix == ".json"
    source = str(
        check_input_file(file, "tokenizer") if is_file else path if path.is_dir() else name
    )
    try:
        if is_file:
            return tokenizer.from_file(source)
        if not importlib.util.find_spec("transformers"):
            return tokenizer.from_pretrained(source)
        automatic = require("transformers", "hf").AutoTokenizer
        return automatic.from_pretrained(source, trust_remote_code=False).backend_tokenizer
    except Exception as error:  # the library raises plain Exception
        raise LayerscopeError(
            f"Can't load the tokenizer {name} ({describe(error, 160)}). Give a tokenizer.json, "
            "its folder, or the name of a model on the Hugging Face hub."
        ) from error


def _field_for(name: str) -> str:
    """The part of an encoding that an input of this name takes."""
    lower = name.lower()
    if "mask" in lower:
        return "attention_mask"
    return "type_ids" if "type" in lower or "segment" in lower else "ids"


class TextEncoder:
    """Text is padded or cut to the model's length, or that of --input, or else keeps its own."""

    def __init__(self, layout: InputLayout, tokenizer: PathLike | None) -> None:
        self._name = tokenizer or layout.presets.tokenizer
        if not self._name:
            raise LayerscopeError(
                "The data is text, so it needs the model's tokenizer. Give --tokenizer with a "
                "tokenizer.json, its folder, or a name on the Hugging Face hub."
            )
        port = layout.find_port("text", lambda dims: len(dims) == 2)
        ports = [p for p in layout.open_ports if len(layout.dims(p)) == 2] or [port]
        ports = [p for p in ports if p.name != "position_ids"] or ports  # the layout counts those
        tokens = next((p for p in ports if _field_for(p.name) == "ids"), port)
        optional = [n for n in ("attention_mask", "token_type_ids") if n in layout.parameters]
        names = [p.name for p in ports if _field_for(p.name) != "ids"] + optional
        self._fields = {tokens.name: "ids"} | {name: _field_for(name) for name in names}
        self._axis = layout.batch_axes.get(tokens.name, 0)
        length = (layout.dims(tokens) or ("?", "?"))[1 - self._axis]
        self._length = length if isinstance(length, int) else None
        self._tokenizer = load_tokenizer(self._name)
        self._limit = self._length or (self._tokenizer.truncation or {}).get("max_length")
        self._tokenizer.enable_truncation(self._limit or MAX_TOKENS)
        if self._length:
            known = (
                i for token in _PAD_TOKENS if (i := self._tokenizer.token_to_id(token)) is not None
            )
            pad = (self._tokenizer.padding or {}).get("pad_id", next(known, 0))
            self._tokenizer.enable_padding(length=self._length, pad_id=pad)
        else:
            self._tokenizer.no_padding()

    def describe(self) -> str:
        how = "padded or cut to" if self._length else "cut after"
        return f"Text was tokenized by {self._name}, and {how} {self._limit or MAX_TOKENS} tokens."

    def __call__(self, content: object, origin: str) -> dict[str, Array]:
        assert isinstance(content, Text)
        encoding = self._tokenizer.encode(content.first, content.second)
        return {
            name: np.expand_dims(np.array(getattr(encoding, field), np.int64), self._axis)
            for name, field in self._fields.items()
        }

"""A model that generates tokens, whether it is a Hugging Face module or ONNX files."""

import os
from dataclasses import replace
from pathlib import Path

from layerscope._readers import samples
from layerscope._readers.generative.files import find_decoder_files
from layerscope._readers.generative.generator import Generator, refuse_model
from layerscope._request import Loaded, Source

__all__ = ["Generator", "as_generator", "load_generator"]


def load_generator(source: Source, *, run: bool) -> Generator:
    """Load a model, and refuse one that does not generate. --input goes to its encoder, if any."""
    if isinstance(source.model, str | os.PathLike):
        files = find_decoder_files(Path(source.model).expanduser())
        if files:
            from layerscope._readers.generative.onnx import OnnxGenerator

            loaded = samples.load(replace(source, model=files.encoder or files.decoder), run=run)
            return OnnxGenerator(replace(loaded, name=files.decoder.name), files)
    # The empty sample says that inputs will follow, so a model that lacks them is not refused yet.
    return as_generator(samples.load(replace(source, sample=source.sample or {}), run=run))


def as_generator(loaded: Loaded) -> Generator:
    if loaded.format == "onnx" and loaded.path and (files := find_decoder_files(loaded.path)):
        from layerscope._readers.generative.onnx import OnnxGenerator

        if loaded.path != (files.encoder or files.decoder):
            return load_generator(replace(loaded.source, inputs=()), run=loaded.to_run)
        return OnnxGenerator(loaded, files)
    if loaded.format == "torch":
        from layerscope._readers.generative.pytorch import TorchGenerator

        return TorchGenerator(loaded)
    raise refuse_model(loaded.name, "its format has no key-value cache that layerscope can feed")

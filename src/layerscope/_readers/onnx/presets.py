"""Finds the tokenizer or the processor that belongs to an ONNX file."""

from functools import partial
from pathlib import Path

from layerscope._onnx.file import read_structure
from layerscope._readers.processors import load_processor
from layerscope._request.data.layout import Presets


def find_presets(path: Path) -> Presets:
    """Use those of the model that it came from, or the files that Optimum leaves beside it."""
    model = read_structure(path)
    source = next((e.value for e in model.metadata_props if e.key == "source_model"), None)
    folders = [path.parent, *[path.parent.parent] * (path.parent.name == "onnx")]

    def locate(file: str) -> str | None:
        return source or next((str(f) for f in folders if (f / file).is_file()), None)

    # Without a source, images and waves are prepared by --preprocess as for any other file.
    media = ("input_features", "input_values", "pixel_values")[: None if source else 1]
    name = next((port.name for port in model.graph.input if port.name in media), None)
    location = locate("preprocessor_config.json")
    processor = partial(load_processor, location, name, False) if location and name else None
    return Presets(tokenizer=locate("tokenizer.json"), processor=processor)

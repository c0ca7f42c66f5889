"""Finds the tokenizer or the sound processor that belongs to an ONNX file."""

from functools import partial
from pathlib import Path

from layerscope._onnx.file import read_structure
from layerscope._readers.processors import load_processor
from layerscope._request.data.layout import Presets

_SPECTROGRAM = "input_features"


def find_presets(path: Path) -> Presets:
    """Use those of the model that it came from, or the files that Optimum leaves beside it."""
    model = read_structure(path)
    source = next((e.value for e in model.metadata_props if e.key == "source_model"), None)
    folders = [path.parent, *[path.parent.parent] * (path.parent.name == "onnx")]

    def locate(file: str) -> str | None:
        return source or next((str(f) for f in folders if (f / file).is_file()), None)

    takes_sound = any(port.name == _SPECTROGRAM for port in model.graph.input)
    location = locate("preprocessor_config.json") if takes_sound else None
    processor = partial(load_processor, location, _SPECTROGRAM, False) if location else None
    return Presets(tokenizer=locate("tokenizer.json"), processor=processor)

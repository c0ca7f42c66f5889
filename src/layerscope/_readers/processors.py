"""Loads the processor with which a Hugging Face model turns a sound or an image into inputs."""

from typing import Any

from layerscope._base.errors import LayerscopeError, describe, require
from layerscope._base.silence import silence


def load_processor(location: str, main_input: str, trust: bool) -> Any:
    library = require("transformers", "hf")
    is_sound = main_input in ("input_values", "input_features")
    try:
        with silence():
            kind = library.AutoFeatureExtractor if is_sound else library.AutoImageProcessor
            return kind.from_pretrained(location, trust_remote_code=trust)
    except Exception as error:  # transformers raises errors of many types
        raise LayerscopeError(
            f"Can't load the preprocessing of hf:{location} ({describe(error, 160)}). Give "
            "--preprocess for images, or prepare the arrays yourself."
        ) from error

"""The ONNX files of a model that generates: a decoder with a cache, and perhaps an encoder."""

import re
from pathlib import Path


def encoder_path(decoder: Path) -> Path:
    """Return where the encoder of this decoder lies, if it has one."""
    if "decoder" in decoder.stem:
        stem = re.sub("decoder_(model_merged|with_past_model)", "decoder_model", decoder.stem)
        return decoder.with_stem("encoder".join(stem.rsplit("decoder", 1)))
    return decoder.with_stem(f"{decoder.stem}.encoder")

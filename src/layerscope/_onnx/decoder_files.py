"""The ONNX files of a model that generates: a decoder with a cache, and perhaps an encoder."""

from pathlib import Path


def encoder_path(decoder: Path) -> Path:
    """Return where the encoder of this decoder lies, if it has one."""
    if "decoder" in decoder.stem:
        return decoder.with_stem("encoder".join(decoder.stem.rsplit("decoder", 1)))
    return decoder.with_stem(f"{decoder.stem}.encoder")

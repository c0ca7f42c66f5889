"""Finds the ONNX files of a model that generates, from any one of them or from their folder.

The names are those of `export`, Hugging Face Optimum and onnx-community.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from layerscope._base.errors import LayerscopeError
from layerscope._onnx.decoder_files import encoder_path

_ROLE = re.compile(r"encoder_model|decoder_(with_past_model|model_merged|model)")


class DecoderFiles(NamedTuple):
    """`prefill` takes the decoder's first call, where `decoder` can't start from an empty cache."""

    decoder: Path
    encoder: Path | None = None
    prefill: Path | None = None


def find_decoder_files(path: Path) -> DecoderFiles | None:
    """Return None for a path that is neither an ONNX file nor a folder of only those."""
    if path.is_dir():
        return _find_in_folder(path)
    if path.suffix.lower() != ".onnx" or not path.is_file():
        return None

    def beside(name: str) -> Path | None:
        return other if (other := path.with_name(name)).is_file() else None

    def in_role(role: str) -> Path | None:
        return beside(_ROLE.sub(role, path.name, count=1))

    if _ROLE.search(path.name):
        encoder, plain = in_role("encoder_model"), in_role("decoder_model")
        with_past, merged = in_role("decoder_with_past_model"), in_role("decoder_model_merged")
        if with_past and plain and (path in (with_past, plain) or not merged):
            return DecoderFiles(with_past, encoder, plain)
        return DecoderFiles(merged or plain or path, encoder)
    others = path.parent.glob(f"*{path.suffix}") if "encoder" in path.stem else ()
    decoder = next((other for other in others if encoder_path(other) == path), path)
    return DecoderFiles(decoder, beside(encoder_path(decoder).name))


def _find_in_folder(folder: Path) -> DecoderFiles | None:
    if any(folder.glob("*.safetensors")) or any(folder.glob("*.bin")):
        return None
    paths = sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))
    found = list(dict.fromkeys(filter(None, map(find_decoder_files, paths))))
    if len(found) > 1:
        names = ", ".join(files.decoder.name for files in found[:5])
        raise LayerscopeError(
            f"The folder {folder} holds several ONNX models, such as {names}. Name one file."
        )
    return found[0] if found else None


def read_json_beside(model: Path, name: str) -> dict[str, Any]:
    """Read an optional settings file. A hub repository has it above the folder called onnx."""
    folders = [model.parent, *[model.parent.parent] * (model.parent.name == "onnx")]
    for folder in folders:
        with suppress(OSError, ValueError, TypeError, RecursionError):
            return dict(json.loads((folder / name).read_bytes()))
    return {}

"""The work on model files that the int4 search needs. These functions run in a child process."""

from collections.abc import Sequence
from pathlib import Path

from layerscope._onnx import storage
from layerscope._onnx.quantization.block_rounding import round_weights
from layerscope._onnx.quantization.block_sensitivity import measure_block_errors
from layerscope._onnx.quantization.blocks import Rounded, find_block_layers
from layerscope._onnx.quantization.prepare import prepare_model
from layerscope._request import Feeds


def count_weights(path: Path) -> dict[str, int]:
    """Return the number of weights in each layer that can have 4 bits."""
    layers = find_block_layers(prepare_model(storage.load(path)))
    return {name: match.weights().size for name, match in layers.items()}


def round_file(path: Path, samples: Sequence[Feeds], folder: Path) -> Rounded:
    return round_weights(prepare_model(storage.load(path)), samples, folder)


def rank_weights(
    path: Path, rounded: Rounded, samples: Sequence[Feeds], folder: Path
) -> dict[tuple[str, ...], float]:
    return measure_block_errors(prepare_model(storage.load(path)), rounded, samples, folder)

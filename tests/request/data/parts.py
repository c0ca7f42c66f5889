"""Tiny models and datasets for the tests of --data."""

import numpy as np
from onnx import TensorProto
from PIL import Image

from layerscope._readers.samples import load_with_data
from layerscope._request import Source
from layerscope._request.data import DataOptions
from tests.optimizer.graphs import model, node

TYPES = {"f": TensorProto.FLOAT, "i": TensorProto.INT64, "u": TensorProto.UINT8}


def passthrough(**inputs):
    """A model that returns its inputs. A shape may start with a letter of TYPES."""
    typed = {
        name: (TYPES[dims[0]], dims[1:]) if dims[:1] and dims[0] in TYPES else dims
        for name, dims in inputs.items()
    }
    nodes = [node("Identity", [name], [f"{name}_out"]) for name in inputs]
    return model(nodes, typed, {f"{name}_out": dims for name, dims in typed.items()})


def load(net, data, input=None, **options):
    return load_with_data(Source.of(net, input, options), DataOptions.parse(data))


def read(net, data, input=None, **options):
    return list(load(net, data, input, **options)[1])


def save_image(path, size=(8, 6), colour=None, **options):
    """Write noise, or one colour. `size` is the width and the height."""
    noise = np.random.default_rng(sum(size)).integers(0, 256, (*size[::-1], 3), np.uint8)
    image = Image.fromarray(noise) if colour is None else Image.new("RGB", size, colour)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def colour_classifier(batch="N", weights=None):
    """Its three classes are red, green and blue, whichever is strongest."""
    nodes = [
        node("GlobalAveragePool", ["x"], ["mean"]),
        node("Flatten", ["mean"], ["flat"]),
        node("MatMul", ["flat", "w"], ["logits"]),
    ]
    weights = np.float32(np.eye(3) if weights is None else weights)
    return model(nodes, {"x": [batch, 3, 4, 4]}, {"logits": [batch, 3]}, {"w": weights})


def colour_folder(folder, names=("0", "1", "2")):
    """Ten images, of which the classifier gets nine right: one green image is filed under red."""
    colours = [["red"] * 3 + ["lime"], ["lime"] * 3, ["blue"] * 3]
    for name, images in zip(names, colours, strict=True):
        for index, colour in enumerate(images):
            save_image(folder / name / f"{index}.png", colour=colour)
    return folder

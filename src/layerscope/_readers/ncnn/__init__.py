"""Reads an ncnn .param file. Neither ncnn nor the .bin file is needed."""

from collections.abc import Sequence

from layerscope._readers.deployed import bind_sizes, load_file, refuse_damage
from layerscope._readers.ncnn.graph import build_graph
from layerscope._readers.ncnn.param import Layer, read_layers
from layerscope._records import Graph
from layerscope._request import Array, Loaded, Source
from layerscope._request.binding import make_feeds
from layerscope._request.ports import Port


def load(source: Source, format: str, *, run: bool) -> Loaded:
    with refuse_damage(source.model, format):
        return load_file(source, format, _ports(read_layers(source.model)))


def input_ports(loaded: Loaded) -> list[Port]:
    assert loaded.path
    return _ports(read_layers(loaded.path))


def read(loaded: Loaded, *, train: bool, values: bool) -> Graph:
    assert loaded.path
    layers = read_layers(loaded.path)
    binding = bind_sizes(loaded, _ports(layers))
    shapes = {port.name: binding.specs[port.name].shape for port in binding.ports}
    with refuse_damage(loaded.path, loaded.format):
        return build_graph(layers, loaded.path, shapes, values=values)


def feeds(loaded: Loaded) -> dict[str, Array]:
    return make_feeds(bind_sizes(loaded, input_ports(loaded)))


def _ports(layers: Sequence[Layer]) -> list[Port]:
    """List the inputs. Their type is left open, as ncnn takes both floats and token numbers."""
    inputs = {layer.tops[0]: layer.blob_dims() for layer in layers if layer.type == "Input"}
    return [Port.of(name, (1, *dims) if dims else None) for name, dims in inputs.items()]

"""Reads OpenVINO's IR. OpenVINO itself is needed only for shapes that the file does not state."""

from collections.abc import Sequence

from layerscope._readers.deployed import ask_runtime, bind_sizes, load_file, refuse_damage
from layerscope._readers.openvino.graph import Walk
from layerscope._readers.openvino.network import Layer, dtype_name, read_network
from layerscope._readers.probes import infer_openvino
from layerscope._records import Graph
from layerscope._request import Array, Loaded, Source
from layerscope._request.binding import make_feeds
from layerscope._request.ports import Port


def load(source: Source, format: str, *, run: bool) -> Loaded:
    with refuse_damage(source.model, format):
        return load_file(source, format, _ports(read_network(source.model)))


def input_ports(loaded: Loaded) -> list[Port]:
    assert loaded.path
    return _ports(read_network(loaded.path))


def read(loaded: Loaded, *, train: bool, values: bool) -> Graph:
    assert loaded.path
    layers = read_network(loaded.path)
    binding = bind_sizes(loaded, _ports(layers))
    shapes = {name: spec.shape for name, spec in binding.specs.items()}
    with refuse_damage(loaded.path, loaded.format):
        walk = Walk(layers, loaded.path, shapes, None)
        if not walk.builder.resolved:
            seen, warnings = ask_runtime(loaded, "openvino", infer_openvino, lambda: shapes)
            walk = walk if seen is None else Walk(layers, loaded.path, shapes, seen)
            walk.builder.warnings += warnings
        return walk.finish(values)


def feeds(loaded: Loaded) -> dict[str, Array]:
    return make_feeds(bind_sizes(loaded, input_ports(loaded)))


def _ports(layers: Sequence[Layer]) -> list[Port]:
    return [_port(layer) for layer in layers if layer.type == "Parameter"]


def _port(layer: Layer) -> Port:
    dims = [dim.strip() for dim in layer.data["shape"].split(",") if dim.strip()]
    sizes = None if dims == ["..."] else [int(dim) if dim.isdigit() else None for dim in dims]
    return Port.of(layer.name, sizes, dtype_name(layer.data["element_type"]))

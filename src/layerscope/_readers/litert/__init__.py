"""Reads a .tflite file. LiteRT itself is needed only for shapes that the file does not state."""

from pathlib import Path

from layerscope._analysis.kernels import weights_precision
from layerscope._readers.builder import claim_name
from layerscope._readers.deployed import ask_runtime, bind_sizes, load_file, refuse_damage
from layerscope._readers.litert.graph import Walk
from layerscope._readers.litert.schema import ModelFile, read_model
from layerscope._readers.probes import run_litert
from layerscope._records import Graph
from layerscope._request import Array, Loaded, Source
from layerscope._request.binding import make_feeds
from layerscope._request.ports import Port


def load(source: Source, format: str, *, run: bool) -> Loaded:
    return load_file(source, format, _ports(read_model(source.model)))


def input_ports(loaded: Loaded) -> list[Port]:
    assert loaded.path
    return _ports(read_model(loaded.path))


def read(loaded: Loaded, *, train: bool, values: bool) -> Graph:
    assert loaded.path
    model = read_model(loaded.path)
    binding = bind_sizes(loaded, _ports(model))
    shapes = [binding.specs[port.name].shape for port in binding.ports]
    with refuse_damage(loaded.path, loaded.format):
        walk = Walk(model, shapes, None)
        if not walk.builder.resolved:
            seen, warnings = ask_runtime(
                loaded, "ai_edge_litert", run_litert, lambda: make_feeds(binding)
            )
            walk = walk if seen is None else Walk(model, shapes, seen)
            walk.builder.warnings += warnings
        return walk.finish(values)


def feeds(loaded: Loaded) -> dict[str, Array]:
    return make_feeds(bind_sizes(loaded, input_ports(loaded)))


def find_precision(path: Path) -> str:
    """Return the type that most of the weights have when they are computed with."""
    model = read_model(path)
    shapes = [model.subgraphs[0].tensors[number].shape for number in model.subgraphs[0].inputs]
    with refuse_damage(path, "litert"):
        return weights_precision(Walk(model, shapes, None).finish(values=False))


def _ports(model: ModelFile) -> list[Port]:
    inputs = [model.subgraphs[0].tensors[number] for number in model.subgraphs[0].inputs]
    names: set[str] = set()
    ports = [Port.of(claim_name(t.name, names), t.signature, t.dtype) for t in inputs]
    return [p._replace(quantization=t.quantization) for p, t in zip(ports, inputs, strict=True)]

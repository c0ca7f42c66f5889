"""Parses the .xml file of OpenVINO's IR, versions 10 and 11."""

import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, TreeBuilder, XMLParser

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import check_input_file
from layerscope._readers.deployed import MAX_TEXT_BYTES, DamageError, check_count, refuse_damage

_OLDEST_VERSION = 10
_TYPE_LETTERS = {
    "f": "float",
    "fp": "float",
    "bf": "bfloat",
    "i": "int",
    "u": "uint",
    "nf": "float",
}

Source = tuple[str, str]
"""A layer's id, and the id of one of its output ports."""


class Output(NamedTuple):
    """`sizes` has -1 for a free dimension."""

    port: str
    name: str
    sizes: tuple[int, ...]
    dtype: str | None


class Layer(NamedTuple):
    id: str
    name: str
    type: str
    data: dict[str, str]
    inputs: dict[str, Source]  # by the id of the input port, in order
    outputs: list[Output]
    element: Element

    def integers(self, key: str) -> tuple[int, ...]:
        return tuple(int(text) for text in self.data.get(key, "").split(",") if text.strip())


class _NoDocumentType(TreeBuilder):
    """Entities are declared in a document type, so refusing that refuses them all."""

    def doctype(self, name: str, pubid: str | None, system: str | None) -> None:
        raise DamageError("it declares XML entities or a document type, which OpenVINO never does")


def dtype_name(text: str) -> str | None:
    """Translate OpenVINO's name of a type, such as f16, FP32 or f8e4m3."""
    if found := re.fullmatch(r"(b?f|fp|nf|i|u)(\d\d?)(e\dm\d)?", text.lower()):
        return _TYPE_LETTERS[found[1]] + found[2]
    return "bool" if text.lower().startswith("bool") else None


def read_network(path: Path) -> list[Layer]:
    parser = XMLParser(target=_NoDocumentType())
    with (
        refuse_damage(path, "openvino"),
        check_input_file(path, "model", max_bytes=MAX_TEXT_BYTES).open("rb") as file,
    ):
        try:
            while chunk := file.read(4096):  # in parts, as a parser ends its part after an error
                parser.feed(chunk)
            net = parser.close()
        except ParseError as error:
            raise DamageError(f"its XML is not valid ({error})") from None
        if int(net.attrib["version"]) < _OLDEST_VERSION:
            raise LayerscopeError(
                f"{path} has IR version {net.get('version')}, which OpenVINO stopped reading in "
                "2021. Convert the model again with a current OpenVINO."
            )
        layers = parse_layers(net)
        if not any(layer.type == "Result" for layer in layers):
            raise DamageError("it has no outputs")
        return layers


def parse_layers(graph: Element) -> list[Layer]:
    """Read a network or the body of a loop, in an order that can run."""
    edges = {
        (edge["to-layer"], edge["to-port"]): (edge["from-layer"], edge["from-port"])
        for edge in (element.attrib for element in graph.iterfind("edges/edge"))
    }
    layers = {e.attrib["id"]: _parse_layer(e, edges) for e in graph.iterfind("layers/layer")}
    needs = {key: [source[0] for source in layer.inputs.values()] for key, layer in layers.items()}
    positions = dict(zip(layers, range(check_count(len(layers))), strict=True))
    if all(positions[other] < positions[key] for key in layers for other in needs[key]):
        return list(layers.values())
    try:
        return [layers[key] for key in TopologicalSorter(needs).static_order()]
    except CycleError:
        raise DamageError("its layers form a cycle") from None


def _parse_layer(element: Element, edges: dict[Source, Source]) -> Layer:
    key, name, kind = (element.attrib[field] for field in ("id", "name", "type"))
    ports = [port.attrib["id"] for port in element.iterfind("input/port")]
    outputs = [
        Output(
            port.attrib["id"],
            port.get("names", "").partition(",")[0] or f"{name}:{number}",
            tuple(int(dim.text or "") for dim in port.findall("dim")),
            dtype_name(port.get("precision", "")),
        )
        for number, port in enumerate(element.iterfind("output/port"))
    ]
    data = next((entry.attrib for entry in element.findall("data")), {})
    return Layer(key, name, kind, data, {p: edges[key, p] for p in ports}, outputs, element)

"""Makes the tensors inside an OpenVINO model readable, by adding a Result layer for each."""

import shutil
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from layerscope import _readers
from layerscope._analysis.layer_errors.taps import Tap, Taps
from layerscope._onnx.file import onnx_files
from layerscope._onnx.taps import read_taps, write_exposed_copy
from layerscope._sessions.job import Job

_WEIGHTED = ("Convolution", "MatMul", "LSTM", "GRU")
_NO_DATA = ("Const", "ShapeOf", "Result")


def expose_taps(job: Job, folder: Path) -> tuple[Job, Taps]:
    if job.files[0].suffix == ".xml" or not job.context:
        return _expose_in_xml(job, folder)
    taps = read_taps(job.files[0], _readers.read(job.context))
    write_exposed_copy(job.files[0], taps, folder / "exposed.onnx")
    return replace(job, files=onnx_files(folder / "exposed.onnx")), taps


def _expose_in_xml(job: Job, folder: Path) -> tuple[Job, Taps]:
    tree = ElementTree.parse(job.files[0])
    layers = {layer.attrib["id"]: layer for layer in tree.findall("layers/layer")}
    inputs: dict[str, list[tuple[str, str]]] = {number: [] for number in layers}
    readers: dict[tuple[str, str], set[str]] = {}
    for edge in (edge.attrib for edge in tree.findall("edges/edge")):
        inputs[edge["to-layer"]].append(source := (edge["from-layer"], edge["from-port"]))
        readers.setdefault(source, set()).add(layers[edge["to-layer"]].attrib["type"])
    taps: dict[str, Tap] = {}
    sources: dict[tuple[str, str], tuple[str, ...]] = {}  # the taps behind each port with data
    order = TopologicalSorter({n: [number for number, _ in ports] for n, ports in inputs.items()})
    for number in order.static_order():
        layer, fed = layers[number], [sources[port] for port in inputs[number] if port in sources]
        layer.attrib.pop("output_names", None)  # a Result would keep those, and not the tap's name
        op, parents = layer.attrib["type"], tuple({name: 0 for names in fed for name in names})
        if op == "Parameter" or (fed and op not in _NO_DATA):
            for port in layer.findall("output/port"):
                sources[key := (number, port.attrib["id"])] = parents
                is_edge = readers.get(key, set()) - {"FakeQuantize"}  # as for ONNX's Q and DQ
                if fed and is_edge and port.get("precision") in ("FP32", "FP16"):
                    port.set("names", name := f"tap_{len(taps)}")
                    weighted = any(word in op for word in _WEIGHTED)
                    taps[name] = Tap(
                        layer.attrib["name"], op, parents, weighted, op == "FakeQuantize"
                    )
                    sources[key] = (name,)
                    if "Result" not in readers[key]:
                        _add_result(tree.getroot(), max(map(int, layers)) + len(taps), key)
    tree.write(path := folder / "exposed.xml")
    weights = [Path(shutil.copyfile(file, path.with_suffix(".bin"))) for file in job.files[1:]]
    return replace(job, files=(path, *weights)), taps


def _add_result(root: Element, number: int, source: tuple[str, str]) -> None:
    attributes = {"id": str(number), "name": f"result_{number}", "type": "Result"}
    result = SubElement(root.findall("layers")[0], "layer", attributes, version="opset1")
    SubElement(SubElement(result, "input"), "port", id="0")
    ends = {
        "from-layer": source[0],
        "from-port": source[1],
        "to-layer": str(number),
        "to-port": "0",
    }
    SubElement(root.findall("edges")[0], "edge", ends)

"""From the layers of an IR file, and the bodies of its loops, to one list of operators."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

from layerscope._base.errors import LayerscopeError
from layerscope._readers.builder import Description, GraphBuilder, Stored
from layerscope._readers.deployed import DamageError, Extent, check_shape
from layerscope._readers.openvino.network import Layer, Output, Source, dtype_name, parse_layers
from layerscope._readers.openvino.operators import STATEFUL, Call, describe, select_operands
from layerscope._records import Graph, Shape, Tensor

Shapes = Mapping[str, Sequence[Shape | None]]
"""The shapes of each layer's results as OpenVINO infers them, by the layer's name."""


class Walk:
    """Follows a network. Shapes are OpenVINO's if `seen` is given, and otherwise the file's."""

    def __init__(
        self, layers: Sequence[Layer], path: Path, shapes: Mapping[str, Shape], seen: Shapes | None
    ) -> None:
        self.builder = GraphBuilder()
        self._path, self._weights, self._seen = path, path.with_suffix(".bin"), seen
        self._size = self._weights.stat().st_size if self._weights.is_file() else None
        self._extents: dict[str, Extent | None] = {}
        declared = [layer for layer in layers if layer.type == "Parameter"]
        self._resized = any(
            -1 not in layer.outputs[0].sizes and layer.outputs[0].sizes != shapes[layer.name]
            for layer in declared
        )
        self._inputs = {
            layer.id: self.builder.new_tensor(
                Tensor(layer.name, shapes[layer.name], dtype_name(layer.data["element_type"]))
            )
            for layer in declared
        }
        self._outputs = self._run(layers, self._inputs)

    def finish(self, values: bool) -> Graph:
        if values and self._size is None:
            raise LayerscopeError(f"--weights needs {self._weights.name} beside the model.")
        inputs, outputs = list(self._inputs.values()), list(self._outputs.values())
        return self.builder.finish("openvino", inputs, outputs, values)

    def _run(self, layers: Sequence[Layer], arguments: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the results. Both they and the arguments go by the ids of their layers."""
        known: dict[Source, Tensor] = {}
        results = {}
        for layer in layers:
            inputs = [known[source] for source in layer.inputs.values()]
            if layer.type == "Result":
                results[layer.id] = inputs[0]
                continue
            if layer.type == "Parameter":
                made = [arguments.get(layer.id) or self._declare(layer, layer.outputs[0])]
            elif layer.type == "Const":
                made = [self._store(layer)]
            else:
                made = self._apply(layer, inputs)
            known.update(((layer.id, o.port), t) for o, t in zip(layer.outputs, made, strict=True))
        return results

    def _declare(self, layer: Layer, output: Output) -> Tensor:
        shape = None
        if self._seen is not None and layer.name in self._seen:
            shape = self._seen[layer.name][layer.outputs.index(output)]
        elif not self._resized and -1 not in output.sizes:
            shape = check_shape(output.sizes, layer.name)
        return Tensor(output.name, shape, output.dtype)

    def _store(self, layer: Layer) -> Tensor:
        dtype, shape = dtype_name(layer.data["element_type"]), layer.integers("shape")
        tensor = Tensor(layer.name, check_shape(shape, layer.name), dtype)
        extent = Extent(self._weights, int(layer.data["offset"]), int(layer.data["size"]))
        if extent.offset < 0 or extent.nbytes < (tensor.nbytes or 0):
            raise DamageError(f"the constant {layer.name[:80]} does not fit its shape")
        if self._size is not None and extent.offset + extent.nbytes > self._size:
            raise LayerscopeError(
                f"The weights {self._weights} are truncated or do not belong to "
                f"{self._path.name}. Convert or download both files again."
            )
        is_setting = dtype in ("int32", "int64", "uint64", "bool", None)
        found = None if self._size is None else extent
        stored = Stored(tensor, "setting" if is_setting else "data", found, extent.nbytes)
        tensor = self.builder.store(stored)
        self._extents[tensor.name] = found
        return tensor

    def _apply(self, layer: Layer, inputs: list[Tensor]) -> list[Tensor]:
        outputs = [self._declare(layer, output) for output in layer.outputs]
        if layer.type in ("If", "Loop", "TensorIterator"):
            description, inputs = self._enter(layer, inputs)
        else:
            inputs = select_operands(layer, inputs)
            description = describe(Call(layer, inputs, outputs))
        if layer.type == "BatchNormInference":
            self.builder.mark_buffers(inputs[3:])
        stateful = layer.type in STATEFUL
        return self.builder.add(
            layer.name, layer.type, description, inputs, outputs, stateful=stateful
        )

    def _enter(self, layer: Layer, inputs: list[Tensor]) -> tuple[Description, list[Tensor]]:
        """Add the operators of a branch or a loop's body, and return their results."""
        start = len(self.builder.ops)
        if layer.type != "If":
            results = self._run_body(layer, "", inputs)
            return self.builder.end_loop(layer.name, start, self._trips(layer, inputs)), results
        first = self._run_body(layer, "then_", inputs)
        middle = len(self.builder.ops)
        branches = first, self._run_body(layer, "else_", inputs)
        return ("copy", {}), branches[self.builder.keep_costlier(layer.name, start, middle)]

    def _run_body(self, layer: Layer, prefix: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        (body,) = layer.element.findall(f"{prefix}body")
        changing = {edge.get("to-layer") for edge in layer.element.iterfind("back_edges/edge")}
        arguments = {}
        for entry in layer.element.iterfind(f"{prefix}port_map/input"):
            if (port := int(entry.attrib["external_port_id"])) >= 0:
                tensor, inner = inputs[port], entry.attrib["internal_layer_id"]
                if "axis" in entry.attrib or inner in changing:
                    base = tensor.base or tensor.name
                    part = replace(
                        tensor, shape=_slice(tensor, entry), role="activation", base=base
                    )
                    tensor = self.builder.new_tensor(part)
                arguments[inner] = tensor
        return list(self._run(parse_layers(body), arguments).values())

    def _trips(self, layer: Layer, inputs: Sequence[Tensor]) -> int | None:
        """Count the slices that a loop takes, or read its limit if no condition can end it."""
        if layer.type == "TensorIterator":
            for entry in layer.element.iterfind("port_map/input[@axis]"):
                if shape := inputs[int(entry.attrib["external_port_id"])].shape:
                    return shape[int(entry.attrib["axis"])] // int(entry.get("part_size", 1))
            return None
        body = {inner.id: inner for inner in parse_layers(layer.element.findall("body")[0])}
        conditions = layer.element.iterfind("port_map/output[@purpose='execution_condition']")
        sources = [
            s for e in conditions for s in body[e.attrib["internal_layer_id"]].inputs.values()
        ]
        extent = self._extents.get(inputs[0].name)
        if not extent or any(body[key].type not in ("Const", "Parameter") for key, _ in sources):
            return None
        limit = int(extent.read(inputs[0].dtype or "")[0])
        return limit if 0 <= limit < 2**31 - 1 else None


def _slice(tensor: Tensor, entry: Element) -> Shape | None:
    if tensor.shape is None or "axis" not in entry.attrib:
        return tensor.shape
    sizes = list(tensor.shape)
    sizes[int(entry.attrib["axis"])] = int(entry.get("part_size", 1))
    return check_shape(sizes, tensor.name)

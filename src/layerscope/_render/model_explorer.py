"""Writes a report's graphs as the JSON that Google's Model Explorer opens."""

import json
from collections.abc import Iterator, Mapping

from layerscope._base import units
from layerscope._base.errors import LayerscopeError
from layerscope._records import Model, Port, ReportData, Shape
from layerscope._render.blocks import optional, printable
from layerscope._render.dataflow import Dataflow, has_graph
from layerscope._render.document import matched_run
from layerscope._render.rows import layer_label

Json = dict[str, object]


def draw(report: ReportData) -> str:
    models = [model for model in report.models if has_graph(model)]
    if not models:
        raise LayerscopeError(
            "This report holds no graph, so it can't be saved for Model Explorer. "
            "Run summary or profile on the model, and save that report."
        )
    graphs = []
    for number, model in enumerate(models, 1):
        run = matched_run(report, model)
        name = printable(model.name if len(models) == 1 else f"{number}. {model.name}")
        graphs.append({"id": name, "nodes": [*_nodes(Dataflow(model, run.kernels if run else ()))]})
    return json.dumps({"label": printable(models[0].name), "graphs": graphs})


def _nodes(flow: Dataflow) -> Iterator[Json]:
    model, namespaces = flow.model, _namespaces(flow.model)
    inputs = {port.name: f"input {index}" for index, port in enumerate(model.inputs)}

    def edge(source: int | None, tensor: str, target_input: int) -> Json:
        output = 0 if source is None else model.operators[source].outputs.index(tensor)
        return {
            "sourceNodeId": inputs[tensor] if source is None else f"operator {source}",
            "sourceNodeOutputId": str(output),
            "targetNodeInputId": str(target_input),
        }

    for index, port in enumerate(model.inputs):
        yield _port_node(f"input {index}", port) | {"outputsMetadata": _shapes([port.shape])}
    for index, operator in enumerate(model.operators):
        yield {
            "id": f"operator {index}",
            "label": printable(operator.op),
            "namespace": namespaces[operator.path],
            "attrs": _operator_attributes(flow, index),
            "incomingEdges": [
                edge(source, tensor, operator.inputs.index(tensor))
                for source, tensor, _ in dict.fromkeys(flow.edges[index])
            ],
            "outputsMetadata": _shapes(list(operator.output_shapes)),
        }
    for index, port in enumerate(model.outputs):
        edges = [edge(flow.writers[port.name], port.name, 0)] if port.name in flow.writers else []
        yield _port_node(f"output {index}", port) | {"incomingEdges": edges}


def _namespaces(model: Model) -> dict[str, str]:
    """Map each layer to its namespace. A slash divides levels, so one in a name is escaped."""
    found: dict[str, str] = {}
    for layer in model.layers:
        # A backslash at the end of a name would escape the slash after it.
        label = printable(layer_label(layer)).replace("/", "\\/")
        label += " " * label.endswith("\\")
        found[layer.path] = "" if layer.parent is None else f"{found[layer.parent]}/{label}"
    return {path: namespace.removeprefix("/") for path, namespace in found.items()}


def _port_node(node_id: str, port: Port) -> Json:
    attributes = _attributes({"shape": units.shape(port.shape), "dtype": port.dtype})
    return {"id": node_id, "label": printable(port.name), "namespace": "", "attrs": attributes}


def _operator_attributes(flow: Dataflow, index: int) -> list[Json]:
    operator, kernel = flow.model.operators[index], flow.kernel(index)
    return _attributes(
        {
            "name": operator.name,
            "layer": operator.path,
            "settings": operator.settings,
            "precision": flow.precision(index),
            "MACs": units.exact(operator.macs),
            "FLOPs": units.exact(operator.flops),
            "time": optional(units.duration, flow.time_us.get(index)),
            "kernel": kernel.name if kernel else None,
            "compute unit": kernel.unit if kernel else None,
        }
    )


def _shapes(shapes: list[Shape | None]) -> list[Json]:
    return [
        {"id": str(index), "attrs": _attributes({"shape": units.shape(shape)})}
        for index, shape in enumerate(shapes)
    ]


def _attributes(values: Mapping[str, str | None]) -> list[Json]:
    return [{"key": key, "value": printable(value)} for key, value in values.items() if value]

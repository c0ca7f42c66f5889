"""From the layers of a .param file to a Graph, with each shape worked out as ncnn does."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from layerscope._base import units
from layerscope._base.errors import LayerscopeError
from layerscope._readers.builder import UNKNOWN, Description, GraphBuilder
from layerscope._readers.deployed import DamageError, UnresolvedError, check_shape
from layerscope._readers.ncnn.layers import DETECTORS, RULES
from layerscope._readers.ncnn.node import MismatchError, Node
from layerscope._readers.ncnn.param import Layer
from layerscope._readers.ncnn.weights import WeightReader
from layerscope._records import Graph, Shape, Tensor

_HINTS = 30  # the setting in which ncnnoptimize records the shapes of a layer's results


def build_graph(
    layers: Sequence[Layer], path: Path, shapes: Mapping[str, Shape], *, values: bool
) -> Graph:
    """`shapes` has each input's shape, with its batch unless it is a vector."""
    builder, weights = GraphBuilder(), WeightReader(path)
    inputs = [
        builder.new_tensor(Tensor(name, shape if shape[1:] else (1, *shape), "float32"))
        for name, shape in shapes.items()
    ]
    blobs = {tensor.name: tensor for tensor in inputs}
    as_saved = all(
        shapes[layer.tops[0]][1:] == layer.blob_dims() for layer in layers if layer.type == "Input"
    )
    for layer in (layer for layer in layers if layer.type != "Input"):
        if missing := [name for name in layer.bottoms if name not in blobs]:
            raise DamageError(f"no layer writes the blob {missing[0][:80]}")
        operands = [blobs[name] for name in layer.bottoms]
        batch = max([tensor.shape[0] for tensor in operands if tensor.shape], default=1)
        dtype = operands[0].dtype if operands else "float32"
        node = Node(layer, [tensor.shape for tensor in operands], batch, dtype)
        try:
            results, description = _apply_rule(node, as_saved)
        except MismatchError as error:
            raise _input_error(node, inputs, error) from None
        # ncnn widens 16-bit weights when it loads them.
        stored = [builder.store(entry) for entry in weights.read_layer(node)]
        operands += [t if t.dtype == "int8" else replace(t, dtype="float32") for t in stored]
        outputs = [
            Tensor(name, dims and check_shape((node.batch, *dims), layer.name), node.dtype)
            for name, dims in zip(layer.tops, results, strict=False)
        ]
        made = builder.add(layer.name, layer.type, description, operands, outputs)
        blobs.update(zip(layer.tops, made, strict=True))
        if layer.type in DETECTORS:
            builder.notes.append(
                f"The number of boxes that {layer.name} returns depends on the data. "
                "The largest was counted."
            )
    if weights.assumed:
        builder.notes.append(
            "The weights' type is not known without the .bin file, and was taken as float32."
        )
    builder.warnings += weights.warnings()
    used = {name for layer in layers for name in layer.bottoms}
    return builder.finish("ncnn", inputs, [t for n, t in blobs.items() if n not in used], values)


def _apply_rule(node: Node, as_saved: bool) -> tuple[Sequence[Shape | None], Description]:
    layer = node.layer
    node.lists_all_blocks = layer.type in RULES
    try:
        if layer.type in RULES:
            return RULES[layer.type](node)
    except UnresolvedError:
        pass
    except (IndexError, ValueError) as error:
        if isinstance(error, DamageError):
            raise
        raise MismatchError("can't take them with its settings") from error
    hints, count = layer.integers(_HINTS), len(layer.tops)
    if not as_saved or len(hints) != 4 * count:
        return [None] * count, UNKNOWN
    # Each hint is a rank, a width, a height and the channels.
    return [tuple(hints[n + hints[n] : n : -1]) or None for n in range(0, len(hints), 4)], UNKNOWN


def _input_error(node: Node, inputs: Sequence[Tensor], error: MismatchError) -> LayerscopeError:
    given = ", ".join(f"{tensor.name}={units.shape(tensor.shape)}" for tensor in inputs)
    return LayerscopeError(
        f"The model rejects its input ({given}): the {node.layer.type} layer {node.layer.name} "
        f"gets {units.shapes(node.shapes, 4)}, and {error}. Give the shape that the model was "
        "made for with --input, starting with the batch."
    )

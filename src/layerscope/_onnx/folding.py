"""Folds constants and shape arithmetic in one pass, inferring each node's shape on the way.

A shape with free dimensions is followed element by element, so that its fixed ones fold too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import count, zip_longest
from math import prod

import numpy as np
import onnx
import onnx_ir as ir

from layerscope._onnx import editing as e
from layerscope._onnx.editing import Dims, Editor
from layerscope._request import Array

FREE_BYTES = 256
"""A result this small is always folded: the node that makes it is about as large."""
GROWTH_BYTES = 32_000
"""What all the larger results together may add to the file."""

_SHAPE_LENGTH = 64
_SYMBOLS = (f"?{number}" for number in count())  # never the same twice, as equal ones cancel
_KEPT = ("DequantizeLinear", "QuantizeLinear")  # a runtime needs them to see a quantised model
_SHAPE_TYPES = (ir.DataType.INT64, ir.DataType.INT32)  # TensorFlow and Paddle use int32
_SELECTIONS = ("Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape", "Identity")


def fold_constants(model: ir.Model) -> int:
    """Fold constants, infer shapes for `editing.dims`, and return how many nodes were folded."""
    return Editor(model).rewrite(_Folder(model))


class _Folder:
    def __init__(self, model: ir.Model) -> None:
        self._opset = model.opset_imports.get("", 0)
        self._elements: dict[ir.Value, Array] = {}  # of shapes, as arrays of sizes and symbols
        self._meta = model.meta  # the allowance lasts from one pass to the next
        self._meta.setdefault("spare_bytes", GROWTH_BYTES)
        for value in model.graph.inputs:
            if isinstance(value.type, ir.TensorType):
                self._record_type(value, ir.serde.serialize_value(value).type)
            if sizes := value.meta.get("dims"):
                # Runtimes don't hold an image to a square for having one name on both sides.
                value.meta["dims"] = tuple(
                    next(_SYMBOLS) if isinstance(size, str) and size in sizes[:axis] else size
                    for axis, size in enumerate(sizes)
                )

    def __call__(self, editor: Editor, node: ir.Node) -> ir.Value | None:
        if not e.is_op(node, node.op_type) or any(map(_is_graph, node.attributes.values())):
            return None
        self._infer(node)
        if all(e.is_constant(value) for value in node.inputs if value is not None):
            return self._evaluate(editor, node)
        if e.is_op(node, "Reshape") and (target := self._fixed_target(node)) is not None:
            node.replace_input_with(1, editor.constant(np.array(target, np.int64)))
            node.attributes.pop("allowzero", None)
        if (elements := self._shape_elements(node)) is None:
            return None
        if any(isinstance(size, str) for size in elements.flat):
            self._elements[node.outputs[0]] = elements
            return None
        dtype = e.dtype(node.outputs[0]) or ir.DataType.INT64
        return editor.constant(elements.astype(np.int64).astype(dtype.numpy()))

    def _record_type(self, value: ir.Value, found: onnx.TypeProto) -> None:
        tensor = found.tensor_type
        if tensor.elem_type:
            value.meta["dtype"] = ir.DataType(tensor.elem_type)
        if tensor.HasField("shape"):
            value.meta["dims"] = tuple(map(self._size, tensor.shape.dim))

    def _size(self, dim: onnx.TensorShapeProto.Dimension) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return next(_SYMBOLS) if dim.dim_param in ("", "?", "None", "-1") else str(dim.dim_param)

    def _infer(self, node: ir.Node) -> None:
        inputs = {value.name or "": value for value in node.inputs if value is not None}
        types = {name: _type_of(value) for name, value in inputs.items()}
        data = {
            name: ir.serde.serialize_tensor(value.const_value)
            for name, value in inputs.items()
            if value.const_value is not None
            and e.is_constant(value)
            and value.const_value.size <= _SHAPE_LENGTH
        }
        found = {}
        with suppress(Exception):  # onnx raises several kinds; each means "unknown"
            schema = onnx.defs.get_schema(node.op_type, self._opset)
            imports = [onnx.helper.make_opsetid("", self._opset)]
            found = onnx.shape_inference.infer_node_outputs(
                schema, ir.serde.serialize_node(node), types, data, opset_imports=imports
            )
        for value in node.outputs:
            if value.name in found:
                self._record_type(value, found[value.name])
        record, index = {
            "Reshape": (self._record_reshape, 1),
            "Expand": (self._record_expand, 1),
            "Tile": (self._record_tile, 1),
            "Range": (self._record_range, 1),
            "ConstantOfShape": (self._record_filled, 0),
        }.get(node.op_type, (None, 0))
        if record and (target := self._known_elements(e.operand(node, index))) is not None:
            record(node, tuple(target.flat))

    def _record_filled(self, node: ir.Node, target: Dims) -> None:
        node.outputs[0].meta["dims"] = target

    def _record_range(self, node: ir.Node, limit: Dims) -> None:
        is_count = (e.scalar(node.inputs[0]), e.scalar(node.inputs[2])) == (0, 1)
        if is_count and isinstance(limit[0], str):
            node.outputs[0].meta["dims"] = limit

    def _record_tile(self, node: ir.Node, repeats: Dims) -> None:
        """Infer a Tile's dimensions from repeats with symbols, if each is certain."""
        before = e.dims(node.inputs[0]) if node.inputs[0] is not None else None
        pairs = list(zip(before or (), repeats, strict=False))
        if len(pairs) == len(repeats) and all(1 in pair for pair in pairs):
            node.outputs[0].meta["dims"] = tuple(b if a == 1 else a for a, b in pairs)

    def _record_expand(self, node: ir.Node, target: Dims) -> None:
        """Infer an Expand's dimensions from a target with symbols, if each is certain."""
        if node.inputs[0] is None or (before := e.dims(node.inputs[0])) is None:
            return
        pairs = list(zip_longest(before[::-1], target[::-1], fillvalue=1))[::-1]
        if all(a == b or 1 in (a, b) for a, b in pairs):
            node.outputs[0].meta["dims"] = tuple(b if a == 1 else a for a, b in pairs)

    def _record_reshape(self, node: ir.Node, target: Dims) -> None:
        """Infer a Reshape's dimensions. onnx can't if its target has symbols."""
        before = e.dims(node.inputs[0]) if node.inputs[0] is not None else None
        if 0 in target and (before is None or e.attribute(node, "allowzero")):
            return
        sizes = [before[axis] if size == 0 and before else size for axis, size in enumerate(target)]
        if -1 in sizes:
            rest = _quotient(before, [size for size in sizes if size != -1])
            sizes[sizes.index(-1)] = next(_SYMBOLS) if rest is None else rest
        node.outputs[0].meta["dims"] = tuple(sizes)

    def _known_elements(self, value: ir.Value | None) -> Array | None:
        if value is None or e.dtype(value) not in _SHAPE_TYPES:
            return None
        small = value.const_value is not None and value.const_value.size <= _SHAPE_LENGTH
        array = e.constant(value) if small else None
        return self._elements.get(value) if array is None else array.astype(object)

    def _shape_elements(self, node: ir.Node) -> Array | None:
        """The elements of a result that is a shape, or a selection from shapes."""
        if e.is_op(node, "Shape"):
            sizes = e.dims(node.inputs[0]) if node.inputs[0] is not None else None
            part = slice(e.attribute(node, "start"), e.attribute(node, "end"))
            return None if sizes is None else np.array(sizes[part], object)
        if e.is_op(node, "Cast") and e.attribute(node, "to") in _SHAPE_TYPES:
            return self._known_elements(node.inputs[0])
        if not e.is_op(node, *_SELECTIONS):
            return None
        # Selections move elements without reading them, so they can run on the elements' indices.
        data = len(node.inputs) if node.op_type == "Concat" else 1
        dtype = e.dtype(node.outputs[0]) or ir.DataType.INT64
        pool: list[int | str] = []
        arrays = []
        for value in node.inputs[:data]:
            if (known := self._known_elements(value)) is None:
                return None
            indices = np.arange(len(pool), len(pool) + known.size, dtype=dtype.numpy())
            arrays.append(indices.reshape(known.shape))
            pool += list(known.flat)
        if not all(value is None or e.is_constant(value) for value in node.inputs[data:]):
            return None
        chosen = run_node(node, [*arrays, *map(e.constant, node.inputs[data:])], self._opset)
        return np.array(np.array(pool, object)[chosen[0]], object) if chosen else None

    def _fixed_target(self, node: ir.Node) -> Sequence[int] | None:
        """A Reshape's target with 0 (as before) or -1 (the rest) in place of its symbols."""
        data, shape = node.inputs[0], e.operand(node, 1)
        if data is None or shape not in self._elements or shape is None:
            return None
        target, before = list(self._elements[shape].flat), e.dims(data) or ()
        if 0 in target:
            return None
        fixed = [
            0 if before[a : a + 1] == (s,) and isinstance(s, str) else s
            for a, s in enumerate(target)
        ]
        free = [size for size in fixed if isinstance(size, str)]
        if not free:
            return fixed
        # Beside a 0, a -1 could not be worked out for an empty tensor.
        alone = len(free) == 1 and not {0, -1} & set(fixed)
        return [-1 if size in free else size for size in fixed] if alone else None

    def _evaluate(self, editor: Editor, node: ir.Node) -> ir.Value | None:
        if e.is_random(node) or node.op_type in _KEPT:
            return None
        if node.op_type == "Identity" or any(value.is_graph_output() for value in node.outputs):
            return None
        given = {value for value in node.inputs if value is not None}
        freed = sum(_bytes(value) for value in given if len(value.consumers()) == 1)
        allowed = max(freed + self._meta["spare_bytes"], FREE_BYTES)
        if sum(map(_bytes, node.outputs)) > allowed:
            return None
        results = run_node(node, list(map(e.constant, node.inputs)), self._opset)
        made = sum(array.nbytes for array in results)
        if not results or made > allowed:
            return None
        if made > FREE_BYTES:
            self._meta["spare_bytes"] -= max(made - freed, 0)
        # A folded weight takes the name of its source, which tells its layer.
        name = max(given, key=_bytes).name if given and made > FREE_BYTES else None
        outputs = [value for value in node.outputs if value.name]
        first, *others = (editor.constant(array, name) for array in results)
        for old, new in zip(outputs[1:], others, strict=True):
            editor.replace(old, new)
        return first


def _is_graph(attribute: ir.Attr) -> bool:
    return attribute.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def _type_of(value: ir.Value) -> onnx.TypeProto:
    dtype = e.dtype(value)
    return onnx.helper.make_tensor_type_proto(dtype, e.dims(value)) if dtype else onnx.TypeProto()


def _bytes(value: ir.Value) -> int:
    """The fewest bytes that a value can take."""
    sizes, dtype = e.dims(value), e.dtype(value)
    if sizes is None or dtype is None or dtype.is_string():
        return 0
    return int(prod(size for size in sizes if isinstance(size, int)) * dtype.itemsize)


def _quotient(whole: Dims | None, part: Sequence[int | str]) -> int | str | None:
    """How many times `part` fits `whole`, if that is a number or a single symbol."""
    if whole is None:
        return None
    symbols = [Counter(s for s in sizes if isinstance(s, str)) for sizes in (whole, part)]
    above, below = (prod(s for s in sizes if isinstance(s, int)) for sizes in (whole, part))
    left = list((symbols[0] - symbols[1]).elements())
    if not below or symbols[1] - symbols[0]:
        return None
    return above // below if not left else left[0] if (len(left), above) == (1, below) else None


def run_node(node: ir.Node, arrays: Sequence[Array | None], opset: int) -> list[Array]:
    """Run one node on ONNX Runtime. The result is empty if it gives no plain tensors."""
    import onnxruntime

    proto, helper = ir.serde.serialize_node(node), onnx.helper
    proto.input[:] = ["" if a is None else f"in{index}" for index, a in enumerate(arrays)]
    proto.output[:] = [name and f"out{index}" for index, name in enumerate(proto.output)]
    feeds = {name: a for name, a in zip(proto.input, arrays, strict=True) if a is not None}
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in proto.output if name]
        graph = helper.make_graph([proto], "fold", inputs, outputs)
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8
        )
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        results = session.run(None, feeds)
    except Exception:  # its errors share no base class
        return []
    # An exotic type comes back as plain bytes, which is not what the node's readers expect.
    named = (value for value in node.outputs if value.name)
    for value, array in zip(named, results, strict=True):
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            return []
        if (dtype := e.dtype(value)) and dtype.numpy() != array.dtype:
            return []
    return list(results)

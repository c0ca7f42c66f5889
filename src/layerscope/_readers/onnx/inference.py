"""The results of one node from its operands: by a rule of ours, or else by onnx's inference."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from layerscope._onnx.nodes import Node
from layerscope._readers.onnx.folding import FOLDS
from layerscope._readers.onnx.sequences import SEQUENCE_RULES
from layerscope._readers.onnx.shapes import RULES
from layerscope._readers.onnx.values import (
    MALFORMED,
    SMALL,
    UNKNOWN,
    DisputedError,
    Operands,
    RejectedError,
    Result,
    UnknownShapeError,
    Value,
)

MAX_ELEMENTS = 2**56
"""No machine holds a tensor of more values, and eight bytes for each still fit in 64 bits."""
_STAND_IN = onnx.TensorProto.FLOAT  # for an unknown dtype, on which no shape depends


class Inference:
    """Infers results and caches them, as most nodes of a large model repeat an earlier one."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self.opsets = opsets
        self._answers: dict[object, Sequence[Result]] = {}

    def results(self, node: Node, inputs: Operands) -> Sequence[Result]:
        """Infer each output. Raises RejectedError if the node can't take these operands."""
        if node.op in SEQUENCE_RULES:
            return self._infer(node, inputs)
        operands = [
            v and (v.shape, v.dtype, None if v.data is None else v.data.tobytes()) for v in inputs
        ]
        key = (node.op, node.signature, *map(bool, node.outputs), *operands)
        if (answer := self._answers.get(key)) is None:
            answer = self._answers[key] = self._infer(node, inputs)
        return answer

    def _infer(self, node: Node, inputs: Operands) -> Sequence[Result]:
        results = _by_rule(node, inputs) or _by_onnx(node, inputs, self.opsets)
        results = [*results, *[UNKNOWN] * len(node.outputs)][: len(node.outputs)]
        for result in results:
            if result.shape and (min(result.shape) < 0 or prod(result.shape) > MAX_ELEMENTS):
                raise RejectedError(f"its result would have the impossible shape {result.shape}")
        if node.op in SEQUENCE_RULES or not results:
            return results
        with np.errstate(all="ignore"):
            return _add_values(node, inputs, results)


def _by_rule(node: Node, inputs: Operands) -> Sequence[Result]:
    rule = RULES.get(node.op) or SEQUENCE_RULES.get(node.op)
    try:
        return rule(node, inputs) if rule else ()
    except (UnknownShapeError, *MALFORMED):
        return ()


def _by_onnx(node: Node, inputs: Operands, opsets: Mapping[str, int]) -> Sequence[Result]:
    given = [value for value in inputs if value]
    if node.op in SEQUENCE_RULES:
        return ()
    try:
        schema = onnx.defs.get_schema(node.proto.op_type, opsets[node.domain], node.domain)
        named = {name: value for name, value in zip(node.inputs, inputs, strict=True) if value}
        known = {name: value.data for name, value in named.items() if value.data is not None}
        types = onnx.shape_inference.infer_node_outputs(
            schema,
            node.proto,
            {name: _type(v) for name, v in named.items()},
            {name: numpy_helper.from_array(data) for name, data in known.items() if data.ndim <= 1},
            opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
        )
    except onnx.shape_inference.InferenceError as error:
        about_shapes = "[ShapeInferenceError]" in str(error) and "type mismatch" not in str(error)
        if about_shapes and all(value.shape is not None for value in given):
            raise DisputedError(str(error).rpartition("Error]")[2].strip(" .\n")) from error
        return ()
    except (onnx.defs.SchemaError, onnx.checker.ValidationError, RuntimeError, *MALFORMED):
        return ()
    results = [_result(types[name]) if name in types else UNKNOWN for name in node.outputs]
    if all(value.dtype for value in given) or node.op == "Cast":
        return results
    return [r._replace(dtype=0) if r.dtype == _STAND_IN else r for r in results]


def _type(value: Value) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(value.dtype or _STAND_IN, value.shape)


def _result(inferred: onnx.TypeProto) -> Result:
    tensor = inferred.tensor_type
    sized = tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    shape = tuple(dim.dim_value for dim in tensor.shape.dim) if sized else None
    return Result(shape, tensor.elem_type)


def _add_values(node: Node, inputs: Operands, results: list[Result]) -> list[Result]:
    """The results with their values, where those are few and follow from the operands'."""
    shape, dtype = results[0][:2]
    needed = inputs[:1] if node.op == "CastLike" else inputs
    if shape is None or prod(shape) > SMALL or any(v and v.data is None for v in needed):
        return results
    operands: list[Any] = [value and value.data for value in needed]
    try:
        if node.op == "Split":
            axis = node.attrs.get("axis", 0)
            ends = np.cumsum([result.shape and result.shape[axis] for result in results])
            parts = np.split(operands[0], ends[:-1], axis)
            return [r._replace(data=part) for r, part in zip(results, parts, strict=True)]
        if node.op not in FOLDS or "broadcast" in node.attrs:
            return results
        data = FOLDS[node.op](node.attrs, shape, *operands)
        numeric = helper.tensor_dtype_to_np_dtype(dtype)
        if data is not None and numeric.kind in "biuf":
            return [Result(shape, dtype, np.asarray(data).astype(numeric).reshape(shape))]
    except MALFORMED:
        pass
    return results

"""ONNX's tensor types: element types under layerscope's names, and declared dimensions."""

from collections.abc import Mapping

from onnx import TensorProto, TensorShapeProto, TypeProto

Dim = int | str
"""A size, or the symbol of a free dimension ("?" if it has none)."""


def _name(spelling: str) -> str:
    name = spelling.lower()
    if name.startswith(("float8", "float6", "float4")):
        return name[:6]
    return {"float": "float32", "double": "float64"}.get(name, name)


DTYPES: Mapping[int, str] = {
    number: _name(spelling) for spelling, number in TensorProto.DataType.items() if number
}
FLOATS = frozenset(number for number, name in DTYPES.items() if "float" in name)


def declared_dims(tensor_type: TypeProto.Tensor) -> tuple[Dim, ...] | None:
    """The dimensions that a type declares, or None if its rank is unknown."""
    return tuple(map(_dim, tensor_type.shape.dim)) if tensor_type.HasField("shape") else None


def _dim(dim: TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value != -1:  # some exporters write -1 for "free"
        return int(dim.dim_value)
    return "?" if dim.dim_param in ("", "None", "-1") else str(dim.dim_param)

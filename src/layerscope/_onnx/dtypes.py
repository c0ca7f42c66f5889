"""ONNX's element types under layerscope's names."""

from collections.abc import Mapping

from onnx import TensorProto


def _name(spelling: str) -> str:
    name = spelling.lower()
    if name.startswith(("float8", "float6", "float4")):
        return name[:6]
    return {"float": "float32", "double": "float64"}.get(name, name)


DTYPES: Mapping[int, str] = {
    number: _name(spelling) for spelling, number in TensorProto.DataType.items() if number
}
FLOATS = frozenset(number for number, name in DTYPES.items() if "float" in name)

"""Reads a .tflite file's structure, with the classes that flatc generates from LiteRT's schema."""

import mmap
from math import prod
from pathlib import Path
from typing import NamedTuple

import tflite

from layerscope._readers.deployed import (
    DamageError,
    Extent,
    check_count,
    check_shape,
    refuse_damage,
)
from layerscope._records import DTYPE_BITS, Shape, storage_bytes


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


_OPERATORS, _OPTIONS = _names(tflite.BuiltinOperator), _names(tflite.BuiltinOptions)
_DTYPES = {code: name.lower() for code, name in _names(tflite.TensorType).items()}
_DTYPES |= {19: "int2", 20: "uint4"}  # newer than the generated classes
_INDEX_BYTES = {1: 4, 2: 2, 3: 1}  # for each type of a sparse tensor's index vectors
_OPTION_FIELDS = """FusedActivationFunction StrideH StrideW DilationHFactor DilationWFactor
    FilterHeight FilterWidth AdjX ThenSubgraphIndex ElseSubgraphIndex CondSubgraphIndex
    BodySubgraphIndex DecompositionSubgraphIndex"""


class FileTensor(NamedTuple):
    """`shape` has 1 for each free size, and `signature` has -1. A constant has an `extent`."""

    name: str
    shape: Shape
    signature: tuple[int, ...]
    dtype: str | None
    quantization: tuple[float, int] | None
    extent: Extent | None
    index_bytes: int


class Operator(NamedTuple):
    """Tensors go by their numbers, and -1 is an input that is left out."""

    type: str
    inputs: list[int]
    outputs: list[int]
    options: dict[str, int]
    custom_options: bytes


class Subgraph(NamedTuple):
    tensors: list[FileTensor]
    operators: list[Operator]
    inputs: list[int]
    outputs: list[int]


class ModelFile(NamedTuple):
    subgraphs: list[Subgraph]
    signatures: int


def read_model(path: Path) -> ModelFile:
    """Read all but the weights, and check that each of them lies within the file."""
    with refuse_damage(path, "litert"), path.open("rb") as file:
        if file.read(8)[4:] != b"TFL3":
            raise DamageError("it does not start like one")
        parser = _Parser(path, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        model = parser.model
        subgraphs = [parser.subgraph(n) for n in parser.indices(model.SubgraphsLength())]
        if not subgraphs or not subgraphs[0].outputs:
            raise DamageError("it has no outputs")
        return ModelFile(subgraphs, model.SignatureDefsLength())


class _Parser:
    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self._path, self._size, self._entries = path, len(content), 0
        self.model = model = tflite.Model.GetRootAs(content)
        codes = map(model.OperatorCodes, self.indices(model.OperatorCodesLength()))
        self._types = list(map(_operator_type, codes))
        self._extents = [self._extent(n) for n in self.indices(model.BuffersLength())]

    def indices(self, length: int) -> range:
        """Check a vector's length, so that a damaged one can't make the reading endless."""
        self._entries += length
        if 4 * length > self._size or self._entries > self._size:
            raise DamageError("a list in it is longer than the file")
        return range(check_count(length))

    def _extent(self, number: int) -> Extent | None:
        buffer = self.model.Buffers(number)
        if buffer.Offset() > 1:  # a large model keeps its weights after the flatbuffer
            extent = Extent(self._path, buffer.Offset(), buffer.Size())
        elif buffer.DataLength():
            start = buffer._tab.Vector(buffer._tab.Offset(4))
            extent = Extent(self._path, start, buffer.DataLength())
        else:
            return None
        if extent.offset + extent.nbytes > self._size:
            raise DamageError("some of its weights lie outside the file")
        return extent

    def _integers(self, table: object, field: str) -> list[int]:
        if not self.indices(getattr(table, f"{field}Length")()):
            return []
        return list(getattr(table, f"{field}AsNumpy")().tolist())

    def subgraph(self, number: int) -> Subgraph:
        graph = self.model.Subgraphs(number)
        tensors = [self._tensor(graph.Tensors(n), n) for n in self.indices(graph.TensorsLength())]
        operators = [
            self._operator(graph.Operators(n)) for n in self.indices(graph.OperatorsLength())
        ]
        inputs, outputs = self._integers(graph, "Inputs"), self._integers(graph, "Outputs")
        used = [*inputs, *outputs, *(n for op in operators for n in op.outputs)]
        used += [n for op in operators for n in op.inputs if n != -1]
        if not all(0 <= n < len(tensors) for n in used):
            raise DamageError("it uses a tensor that it does not have")
        return Subgraph(tensors, operators, inputs, outputs)

    def _tensor(self, tensor: tflite.Tensor, number: int) -> FileTensor:
        name = (tensor.Name() or b"")[:8192].decode(errors="replace") or f"tensor_{number}"
        sizes = self._integers(tensor, "Shape")
        shape = check_shape([1 if size == -1 else size for size in sizes], name)
        signature = tuple(self._integers(tensor, "ShapeSignature") or sizes)
        dtype, sparsity = _DTYPES.get(tensor.Type()), tensor.Sparsity()
        extent = self._extents[tensor.Buffer()] if tensor.Buffer() else None
        needed = storage_bytes(prod(shape), dtype) or 0
        if len(signature) != len(shape) or (extent and not sparsity and extent.nbytes < needed):
            raise DamageError(f"the tensor {name[:80]} does not fit its shape")
        if dtype in ("resource", "variant"):  # handles, which hold no data themselves
            shape, signature, dtype = (0,), (0,), "int32"
        scales, quantization = tensor.Quantization(), None
        if scales and scales.ScaleLength():
            quantization = scales.Scale(0), scales.ZeroPoint(0) if scales.ZeroPointLength() else 0
        index_bytes = self._index_bytes(sparsity) if sparsity else 0
        dtype = dtype if dtype in DTYPE_BITS else None
        return FileTensor(name, shape, signature, dtype, quantization, extent, index_bytes)

    def _index_bytes(self, sparsity: tflite.SparsityParameters) -> int:
        total = 0
        for axis in map(sparsity.DimMetadata, self.indices(sparsity.DimMetadataLength())):
            for field in ("ArraySegments", "ArrayIndices"):
                if table := getattr(axis, field)():
                    vector = tflite.Uint8Vector()  # all three types keep their length alike
                    vector.Init(table.Bytes, table.Pos)
                    total += vector.ValuesLength() * _INDEX_BYTES[getattr(axis, f"{field}Type")()]
        return total

    def _operator(self, op: tflite.Operator) -> Operator:
        name, options = self._types[op.OpcodeIndex()], {}
        table, schema = op.BuiltinOptions(), _OPTIONS.get(op.BuiltinOptionsType(), "")
        if name == "STABLEHLO_COMPOSITE":
            table, schema = op.BuiltinOptions2(), "StableHLOCompositeOptions"
        if table and hasattr(tflite, schema):
            fields = getattr(tflite, schema)()
            fields.Init(table.Bytes, table.Pos)
            present = filter(vars(type(fields)).__contains__, _OPTION_FIELDS.split())
            options = {field: getattr(fields, field)() for field in present}
        custom = op.CustomOptionsAsNumpy()[:4096].tobytes() if op.CustomOptionsLength() else b""
        inputs, outputs = self._integers(op, "Inputs"), self._integers(op, "Outputs")
        return Operator(name, inputs, outputs, options, custom)


def _operator_type(code: tflite.OperatorCode) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    if number == tflite.BuiltinOperator.CUSTOM:
        return (code.CustomCode() or b"CUSTOM")[:200].decode(errors="replace")
    return _OPERATORS.get(number, f"BUILTIN_{number}")

"""What a reader makes of a model: operators with resolved shapes. Never saved.

Nothing changes a Tensor, an Op or a Module. They are not frozen only because a frozen dataclass
takes several times as long to make, and a model has thousands.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal

from layerscope._records.model import Kind, Shape, Weight

MAX_OPERATORS = 1_000_000
"""Readers refuse a model with more operators than this."""

Role = Literal["activation", "weight", "constant"]

# fmt: off
DTYPE_BITS: Mapping[str, int] = {
    "float64": 64, "float32": 32, "float16": 16, "bfloat16": 16, "float8": 8, "float4": 4,
    "int64": 64, "int32": 32, "int16": 16, "int8": 8, "int4": 4, "int2": 2,
    "uint64": 64, "uint32": 32, "uint16": 16, "uint8": 8, "uint4": 4, "uint2": 2,
    "complex128": 128, "complex64": 64, "complex32": 32, "bool": 8,
}
# fmt: on


def storage_bytes(elements: int | None, dtype: str | None) -> int | None:
    bits = DTYPE_BITS.get(dtype or "")
    return None if elements is None or bits is None else (elements * bits + 7) // 8


def main_precision(weights: Iterable[tuple[str | None, int]]) -> str:
    """Return the precision of most of the weights, from each one's dtype and element count."""
    elements: Counter[str] = Counter()
    for dtype, count in weights:
        name = (dtype or "").removeprefix("u")
        if "float" in name or name in ("int8", "int4"):  # wider integers are indices and shapes
            elements[name] += count
    return max(+elements, key=elements.__getitem__, default="float32")


@dataclass(slots=True, unsafe_hash=True)
class Tensor:
    """A value in a graph. `name` is unique in it; `shape` and `dtype` are None where unknown.

    Only an "activation" counts towards activation memory. A view or an in-place result names
    in `base` the tensor that owns its storage (never another view) and takes no memory itself.
    """

    name: str
    shape: Shape | None
    dtype: str | None
    role: Role = "activation"
    base: str | None = None
    stored_bytes: int | None = None  # of a sparse tensor

    @property
    def elements(self) -> int | None:
        return None if self.shape is None else prod(self.shape)

    @property
    def nbytes(self) -> int | None:
        return self.stored_bytes or storage_bytes(self.elements, self.dtype)


@dataclass(slots=True, unsafe_hash=True)
class Op:
    """One execution of an operator, or `repeat` equal ones (a loop's trips).

    `op` is the source's own spelling and `path` the module that ran it ("" is the model itself).
    The data comes first in `inputs` and the result first in `outputs`. `attrs` holds what
    `_analysis.cost` lists for the kind, under the same names in every framework.
    """

    name: str
    op: str
    kind: Kind
    path: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    repeat: int = 1


@dataclass(slots=True, unsafe_hash=True)
class Module:
    """What a reader knows of a layer beyond its operators.

    A path with no Module is still a layer: its parent is the path up to the last dot. What is
    None here is worked out from the operators.
    """

    path: str
    type: str
    parent: str | None = None
    calls: int | None = None
    input_shapes: tuple[Shape | None, ...] | None = None
    output_shapes: tuple[Shape | None, ...] | None = None


@dataclass(frozen=True, slots=True)
class Backward:
    """A backward pass: its operators, and each activation storage kept for it, once."""

    ops: tuple[Op, ...]
    saved: tuple[Tensor, ...]


@dataclass(frozen=True, slots=True)
class DecodeStep:
    """Generating one token for each sequence, with `context` tokens in the `cache` tensors."""

    context: int
    ops: tuple[Op, ...]
    cache: tuple[Tensor, ...]


@dataclass(frozen=True, slots=True)
class Graph:
    """A model at fixed input shapes, with `ops` in the order that they run.

    `weights` lists each parameter and buffer once, used or not. `notes` state assumptions (a
    free batch taken as 1, a branch chosen); `warnings` state doubts.
    """

    name: str
    framework: str
    ops: tuple[Op, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    weights: tuple[Weight, ...] = ()
    modules: tuple[Module, ...] = ()
    backward: Backward | None = None
    decode: DecodeStep | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

"""Builds the Graph of a deployed file, so that its counts are those of the source model."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from layerscope._analysis.cost import cost
from layerscope._readers.deployed import DamageError, Extent, check_count
from layerscope._readers.modules import nested_modules
from layerscope._records import (
    CONTRACTIONS,
    Graph,
    Kind,
    Module,
    Op,
    Tensor,
    Weight,
    storage_bytes,
)

Description = tuple[Kind, Mapping[str, object]]
"""An operator's kind, and the attributes that the cost table reads for that kind."""
UNKNOWN: Description = ("unknown", {})

_OPENVINO_MODULE = re.compile(r"__module\.([^/]+)/")
_LITERT_MODULE = re.compile(r"[\w.]+\.([A-Z][A-Za-z\d]*)_([\w.]+)")


def describe_all(names: str, kind: Kind, **attrs: object) -> dict[str, Description]:
    """Make the table entries of several operators that are counted alike."""
    return dict.fromkeys(names.split(), (kind, attrs))


class Stored(NamedTuple):
    """A tensor that the file holds.

    A "setting" is never a parameter. "data" is one if it has several values or is multiplied.
    """

    tensor: Tensor
    use: Literal["setting", "data", "parameter", "buffer"]
    extent: Extent | None = None
    nbytes: int | None = None  # if it is not what the shape and the type imply


class GraphBuilder:
    """Takes operators in running order.

    Operators on constants alone, such as those that widen float16 weights, run when the model is
    loaded. They are left out, and their result stands for the stored tensor that it came from.
    """

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._origins: dict[str, list[Stored]] = {}
        self._weights: dict[str, tuple[Stored, str]] = {}
        self._modules: dict[str, Module] = {}
        self._names: set[str] = set()
        self._op_names: set[str] = set()
        self._visits = 0

    def new_tensor(self, tensor: Tensor) -> Tensor:
        """Give a tensor a name that no other has."""
        return replace(tensor, name=claim_name(tensor.name, self._names))

    def store(self, stored: Stored) -> Tensor:
        tensor = self.new_tensor(replace(stored.tensor, role="constant"))
        self._origins[tensor.name] = [stored._replace(tensor=tensor)]
        return tensor

    def mark_buffers(self, tensors: Iterable[Tensor]) -> None:
        """Count these constants as running statistics, and not as parameters."""
        for name in self._origins.keys() & {tensor.name for tensor in tensors}:
            self._origins[name] = [stored._replace(use="buffer") for stored in self._origins[name]]

    def add(
        self,
        name: str,
        op: str,
        description: Description,
        inputs: Sequence[Tensor],
        outputs: Iterable[Tensor],
        *,
        stateful: bool = False,
    ) -> list[Tensor]:
        """Add an operator, and return its results. A `stateful` one runs even on constants."""
        self._visits = check_count(self._visits + 1)
        (kind, attrs), results = description, list(map(self.new_tensor, outputs))
        active = [tensor for tensor in inputs if tensor.role == "activation"]
        if not (active or stateful or kind in CONTRACTIONS or kind == "unknown"):
            return self._fold(kind, inputs, results)
        if kind == "view" and active:
            owners = active if len(active) == len(results) else active[:1] * len(results)
            results = [
                replace(t, base=o.base or o.name) for t, o in zip(results, owners, strict=True)
            ]
        name = claim_name(name or op, self._op_names)
        path = self._find_layer(name)
        operands = [self._use(tensor, description, path) for tensor in inputs]
        operands = [t for t in operands if t.role != "constant" or "float" in (t.dtype or "")]
        self.ops.append(Op(name, op, kind, path, tuple(operands), tuple(results), attrs))
        return results

    def _fold(self, kind: Kind, inputs: Sequence[Tensor], results: list[Tensor]) -> list[Tensor]:
        """A scale or a zero point is smaller than the weight that it is applied to."""
        origins = [stored for t in inputs for stored in self._origins.get(t.name, ())]
        origins = list(dict.fromkeys(stored for stored in origins if stored.use != "setting"))
        if kind != "copy" and origins:
            origins = [max(origins, key=lambda stored: stored.tensor.elements or 0)]
        self._origins.update((tensor.name, origins) for tensor in results)
        return [replace(tensor, role="constant") for tensor in results]

    def _use(self, tensor: Tensor, description: Description, path: str) -> Tensor:
        kind, attrs = description
        multiplied = kind in CONTRACTIONS or attrs.get("function") == "prelu"
        for stored in self._origins.get(tensor.name, ()):
            large = (stored.tensor.elements or 0) > 1 and kind not in ("quantize", "resize")
            if stored.use != "setting" and (stored.use != "data" or multiplied or large):
                self._weights.setdefault(stored.tensor.name, (stored, path))
                tensor = replace(tensor, role="weight")
        return tensor

    def _find_layer(self, name: str) -> str:
        """Use the module path that a converter from PyTorch kept, or else the name itself."""
        if found := _OPENVINO_MODULE.match(name):
            return found[1]
        # A fused operator has several names. litert-torch ends each with ";", the main one last.
        scopes, path = name.rpartition(";")[0].rpartition(";")[2].split("/")[1:], ""
        scopes = scopes[name.startswith("layerscope.") :]  # an export's wrapper around the model
        name = name.partition(";")[0] or name
        for scope in filter(None, map(_LITERT_MODULE.fullmatch, scopes)):
            path = f"{path}.{scope[2]}" if path else scope[2]
            self._modules.setdefault(path, Module(path, scope[1]))
        if not path:
            self._modules.update((m.path, m) for m in nested_modules(name, self._modules))
        return path or name

    def keep_costlier(self, name: str, start: int, middle: int) -> int:
        """Keep one of two branches, which begin at `start` and `middle`. Return which: 0 or 1."""
        branches = self.ops[start:middle], self.ops[middle:]
        flops = [sum(part.flops for part in map(cost, ops) if part) for ops in branches]
        side = int(flops[1] > flops[0])
        self.ops[start:] = branches[side]
        self.notes.append(f"The branch at {name} depends on the data. The costlier was counted.")
        return side

    def end_loop(self, name: str, start: int, trips: int | None) -> Description:
        """Repeat the operators from `start` on, and describe the loop, which may be uncounted."""
        if trips is None:
            self.warnings.append(
                f"The length of the loop {name} depends on the data. One trip was counted."
            )
            return UNKNOWN
        self.ops[start:] = [replace(op, repeat=op.repeat * trips) for op in self.ops[start:]]
        self.notes.append(f"The loop {name} makes {trips:,} trips.")
        return "copy", {}

    @property
    def resolved(self) -> bool:
        return all(tensor.shape is not None for op in self.ops for tensor in op.outputs)

    def finish(
        self, framework: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], values: bool
    ) -> Graph:
        """`values` reads the weights, to add their statistics."""
        for op in self.ops:
            if min(cost(op) or (0,)) < 0:
                raise DamageError(f"the operator {op.name[:80]} has impossible settings")
        return Graph(
            name="",
            framework=framework,
            ops=tuple(self.ops),
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            weights=tuple(_weight(*entry, values) for entry in self._weights.values()),
            modules=tuple(self._modules.values()),
            notes=tuple(dict.fromkeys(self.notes)),
            warnings=tuple(dict.fromkeys(self.warnings)),
        )


def claim_name(name: str, taken: set[str]) -> str:
    """Add a name to `taken`, with a number if it is there already, and return it."""
    while name in taken:
        name = f"{name}#{len(taken)}"
    taken.add(name)
    return name


def _weight(stored: Stored, path: str, values: bool) -> Weight:
    tensor, buffer = stored.tensor, stored.use == "buffer"
    dtype, elements = tensor.dtype or "unknown", tensor.elements or 0
    nbytes = stored.nbytes or storage_bytes(elements, dtype) or 0
    statistics = stored.extent.statistics(dtype, elements) if values and stored.extent else None
    trainable = "float" in dtype and not buffer
    return Weight(
        tensor.name, path, tensor.shape or (), dtype, nbytes, buffer, trainable, statistics
    )

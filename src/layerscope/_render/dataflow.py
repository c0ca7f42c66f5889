"""Rebuilds a model's graph from a report: its edges, and how each operator ran."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from layerscope._analysis.chips import as_precision
from layerscope._records import DTYPE_BITS, Kernel, Model, Operator, Shape


class Edge(NamedTuple):
    """A tensor that an operator reads. `source` is the operator that wrote it, or None."""

    source: int | None
    tensor: str
    shape: Shape | None


def has_graph(model: Model) -> bool:
    """Return whether the report holds the model's edges. Reports of release 0.1.0 do not."""
    return any(operator.outputs for operator in model.operators)


class Dataflow:
    """Each list has one entry for each operator. Weights and constants make no edges."""

    def __init__(self, model: Model, kernels: Sequence[Kernel]) -> None:
        self.model = model
        self.kernels = kernels
        self.edges: list[list[Edge]] = []
        self.writers: dict[str, int | None] = {port.name: None for port in model.inputs}
        for index, operator in enumerate(model.operators):
            tensors = zip(operator.inputs, operator.input_shapes, strict=False)
            self.edges.append(
                [Edge(self.writers[n], n, shape) for n, shape in tensors if n in self.writers]
            )
            self.writers.update(dict.fromkeys(operator.outputs, index))
        self.kernel_of = {op: index for index, k in enumerate(kernels) for op in k.operators}
        self.time_us: dict[int, float] = defaultdict(float)
        for kernel in kernels:
            if kernel.operators and kernel.time_us:
                self.time_us[kernel.operators[0]] += kernel.time_us

    def kernel(self, index: int) -> Kernel | None:
        return self.kernels[self.kernel_of[index]] if index in self.kernel_of else None

    def precision(self, index: int) -> str | None:
        """Return the type that an operator computes in, as the runtime or else the graph says."""
        kernel, operator = self.kernel(index), self.model.operators[index]
        if kernel and (precision := as_precision(kernel.dtype or "")):
            return precision
        # A quantised product has an integer input, directly or behind a DequantizeLinear.
        source = self._data_source(index) if operator.macs else None
        if source is not None and self.model.operators[source].kind == "quantize":
            quantizer = self._data_source(source)
            for step in (source, source if quantizer is None else quantizer):
                if _is_small_integer(self.model.operators[step]):
                    return as_precision(self.model.operators[step].dtype or "")
        return as_precision(operator.dtype or "") or operator.dtype

    def _data_source(self, index: int) -> int | None:
        return self.edges[index][0].source if self.edges[index] else None


def _is_small_integer(operator: Operator) -> bool:
    dtype = operator.dtype or ""
    return "int" in dtype and DTYPE_BITS.get(dtype, 64) <= 16

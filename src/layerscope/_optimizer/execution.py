"""Finds out what ONNX Runtime executes for a file, after its own graph optimisation.

Many candidates differ only in what the runtime removes by itself. They need no timing.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx

from layerscope._onnx.file import read_structure
from layerscope._request import Target
from layerscope._runtimes import RUNTIMES

# fmt: off
_REMOVABLE = {
    "Cast", "Concat", "ConstantOfShape", "Equal", "Expand", "Flatten", "Gather", "Identity", "If",
    "Range", "Reshape", "Shape", "Size", "Slice", "Squeeze", "Transpose", "Unsqueeze", "Where",
}
# fmt: on


class Execution(NamedTuple):
    """`kernels` is equal for files that run alike. `removable` counts copies and shape kernels."""

    kernels: frozenset[tuple[str, int]]
    removable: int


def can_describe_execution(target: Target) -> bool:
    """Whether the target is ONNX's own runtime on this machine's CPU, as in the checks."""
    is_own = "onnx" in RUNTIMES[target.runtime].native_formats
    return is_own and target == Target(target.runtime, threads=target.threads, cores=target.cores)


def describe_execution(path: Path) -> Execution:
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        options, optimized = onnxruntime.SessionOptions(), Path(folder, "optimized.onnx")
        options.log_severity_level, options.optimized_model_filepath = 4, str(optimized)
        options.add_session_config_entry("session.disable_prepacking", "1")
        key = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(key, "optimized.data")
        onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        kernels = list(_describe_kernels(read_structure(optimized).graph))
    # No clean-up can remove the copies that the runtime adds by itself.
    written = Counter(op_type for op_type, _ in _describe_kernels(read_structure(path).graph))
    shared = written & Counter(op_type for op_type, _ in kernels)
    removable = sum(shared[op_type] for op_type in _REMOVABLE)
    return Execution(frozenset(Counter(map(repr, kernels)).items()), removable)


def _describe_kernels(graph: onnx.GraphProto) -> Iterator[tuple[str, list[str]]]:
    """Yield each kernel's type, with the type of the kernel or weight behind each input."""
    sources = {t.name: f"{t.data_type}{list(t.dims)}" for t in graph.initializer}
    sources |= {name: node.op_type for node in graph.node for name in node.output}
    for node in graph.node:
        yield node.op_type, [sources.get(name, "") for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _describe_kernels(attribute.g)

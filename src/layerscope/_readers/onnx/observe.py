"""The last resort for shapes: one run on ONNX Runtime, with a probe on each unknown value.

The run has a process of its own, since generated inputs can crash a model or make it hang.
"""

import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import onnx
from onnx import helper

from layerscope._base import progress
from layerscope._base.errors import LayerscopeError
from layerscope._onnx.file import extents, write_copy
from layerscope._readers.onnx import ports
from layerscope._readers.onnx.arrays import make_feeds
from layerscope._readers.onnx.operators import OPERATORS
from layerscope._readers.onnx.sequences import SEQUENCE_RULES
from layerscope._readers.onnx.values import Result, Value
from layerscope._readers.onnx.walk import Walk
from layerscope._readers.probes import Observation, run_onnx

MAX_WEIGHT_BYTES = 2 * 10**9
MAX_ELEMENTS = 2**29
TIMEOUT_S = 120
_CONDITION_OPERANDS = {"If": 1, "Loop": 2}
_RUNTIME_DOMAINS = ("", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")


def observe(walk: Walk, binding: ports.Binding) -> dict[str, Result]:
    """Find the main graph's unknown shapes, and the values that decide its branches and loops.

    The result is empty if the model can't be run.
    """
    probes = _choose_probes(walk)
    if not probes or not _may_run(walk):
        return {}
    progress.step("Running the model once, for the shapes that depend on its data")
    try:
        answers = _run(_add_probes(walk.program.model, probes), walk.program.path, binding)
    except (LayerscopeError, OSError, ValueError):
        return {}
    return {
        name: _result(name, answer, by_shape)
        for (name, by_shape), answer in zip(probes.items(), answers, strict=True)
    }


def _may_run(walk: Walk) -> bool:
    if any(step.node.domain not in _RUNTIME_DOMAINS for step in walk.steps):
        return False
    if any((value.elements or 0) > MAX_ELEMENTS for value in walk.scope.values()):
        return False
    stored = extents(walk.program.model, walk.program.path)
    return sum(extent.length for _, extent in stored) <= MAX_WEIGHT_BYTES


def _choose_probes(walk: Walk) -> dict[str, bool]:
    """For each value wanted, whether its shape is enough, which spares keeping it in memory."""
    probes = {}
    for node in walk.program.main.nodes:
        plain = node.op in OPERATORS and node.op not in SEQUENCE_RULES and not node.domain
        for name in filter(None, node.outputs):
            if not walk.scope[name].resolved:
                probes[name] = plain
        for name in filter(None, node.inputs[: _CONDITION_OPERANDS.get(node.op, 0)]):
            if walk.scope[name].data is None and walk.scope[name] not in walk.inputs:
                probes[name] = False
    return probes


def _add_probes(original: onnx.ModelProto, probes: Mapping[str, bool]) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    del graph.output[:], graph.value_info[:]
    for node in graph.node:  # speech models draw random durations, and counts must repeat
        if node.op_type.startswith("Random") and all(a.name != "seed" for a in node.attribute):
            node.attribute.append(helper.make_attribute("seed", 1.0))
    for index, (name, by_shape) in enumerate(probes.items()):
        if by_shape:
            graph.node.append(helper.make_node("Shape", [name], [f"__probe{index}__"]))
        graph.output.add(name=f"__probe{index}__" if by_shape else name)
    return model


def _run(model: onnx.ModelProto, path: Path, binding: ports.Binding) -> list[Observation]:
    from layerscope._base.child import Child

    with (
        tempfile.TemporaryDirectory(prefix="layerscope-") as folder,
        closing(Child(TIMEOUT_S, Path(folder))) as child,
    ):
        write_copy(model, path, copy := Path(folder, "probed.onnx"))
        return child.call(run_onnx, str(copy), make_feeds(binding))


def _result(name: str, seen: Observation, by_shape: bool = False) -> Result:
    if by_shape and seen.values is not None:
        return Result(tuple(seen.values.tolist()), 0)
    if seen.items is not None:
        members = [_result(name, item) for item in seen.items]
        items = [Value(f"{name}[{n}]", m.shape, m.dtype) for n, m in enumerate(members)]
        return Result(None, 0, items=tuple(items))
    dtype = 0 if seen.dtype is None else helper.np_dtype_to_tensor_dtype(seen.dtype)
    return Result(seen.shape, dtype, seen.values)

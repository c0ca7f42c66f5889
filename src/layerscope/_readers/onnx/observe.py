"""The last resort for shapes: one run on ONNX Runtime, with a probe on each unknown value.

The run has a process of its own, since made-up inputs can crash a model or keep it going for ever.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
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

MAX_WEIGHT_BYTES = 2 * 10**9
MAX_ELEMENTS = 2**29
TIMEOUT_S = 120
_STEERING_OPERANDS = {"If": 1, "Loop": 2}
_RUNTIME_DOMAINS = ("", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")


def observe(walk: Walk, binding: ports.Binding) -> dict[str, Result]:
    """The main graph's unknown shapes, and the values that steer its branches and loops.

    Empty if the model can't be run.
    """
    probes = _probes(walk)
    if not probes or not _may_run(walk):
        return {}
    progress.step("Running the model once, for the shapes that depend on its data")
    try:
        answers = _run(_probed(walk.program.model, probes), walk.program.path, binding)
    except (LayerscopeError, OSError, ValueError, subprocess.SubprocessError):
        return {}
    return {
        name: Result(tuple(answer["values"]), 0) if by_shape else _result(name, answer)
        for (name, by_shape), answer in zip(probes.items(), answers, strict=True)
    }


def _may_run(walk: Walk) -> bool:
    if any(step.node.domain not in _RUNTIME_DOMAINS for step in walk.steps):
        return False
    if any((value.elements or 0) > MAX_ELEMENTS for value in walk.scope.values()):
        return False
    stored = extents(walk.program.model, walk.program.path)
    return sum(extent.length for _, extent in stored) <= MAX_WEIGHT_BYTES


def _probes(walk: Walk) -> dict[str, bool]:
    """For each value wanted, whether its shape is enough, which spares keeping it in memory."""
    probes = {}
    for node in walk.program.main.nodes:
        plain = node.op in OPERATORS and node.op not in SEQUENCE_RULES and not node.domain
        for name in filter(None, node.outputs):
            if not walk.scope[name].resolved:
                probes[name] = plain
        for name in filter(None, node.inputs[: _STEERING_OPERANDS.get(node.op, 0)]):
            if walk.scope[name].data is None and walk.scope[name] not in walk.inputs:
                probes[name] = False
    return probes


def _probed(original: onnx.ModelProto, probes: Mapping[str, bool]) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    del graph.output[:], graph.value_info[:]
    for node in graph.node:  # a voice draws its durations, and a count must be repeatable
        if node.op_type.startswith("Random") and all(a.name != "seed" for a in node.attribute):
            node.attribute.append(helper.make_attribute("seed", 1.0))
    for place, (name, by_shape) in enumerate(probes.items()):
        if by_shape:
            graph.node.append(helper.make_node("Shape", [name], [f"__probe{place}__"]))
        graph.output.add(name=f"__probe{place}__" if by_shape else name)
    return model


def _run(model: onnx.ModelProto, path: Path, binding: ports.Binding) -> list[Any]:
    with tempfile.TemporaryDirectory(prefix="layerscope-") as folder:
        copy, feeds = Path(folder, "probed.onnx"), Path(folder, "feeds.npz")
        made = make_feeds(binding).values()
        np.savez(feeds, *[one.astype(str) if _is_text(one) else one for one in made])
        write_copy(model, path, copy)
        # -P keeps this package's own modules from hiding others of the same names.
        command = [sys.executable, "-P", Path(__file__).with_name("probe.py"), copy, feeds]
        done = subprocess.run(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_S,
            check=True,
        )
    return list(json.loads(done.stdout))


def _is_text(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "O"


def _result(name: str, answer: Mapping[str, Any]) -> Result:
    if "items" in answer:
        members = [_result(name, item) for item in answer["items"]]
        items = [Value(f"{name}[{n}]", one.shape, one.dtype) for n, one in enumerate(members)]
        return Result(None, 0, items=tuple(items))
    if "shape" not in answer:
        return Result(None, 0)
    shape, dtype = tuple(answer["shape"]), np.dtype(answer["dtype"])
    data = None if answer["values"] is None else np.array(answer["values"], dtype).reshape(shape)
    return Result(shape, helper.np_dtype_to_tensor_dtype(dtype), data)

"""Runs the float model on samples, and records the values around each int8 operator."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from layerscope._onnx import storage
from layerscope._onnx.quantization.operators import Match, branches_of, find_topology, walk_branches
from layerscope._request import Array
from layerscope._request.dataset import Feeds

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

CONV_AXIS, MATMUL_AXIS = 1, -1
"""Where each kind of layer has its channels."""


@dataclass(frozen=True)
class TensorStats:
    """`lows` and `highs` have a row for each sample. All four arrays have a column a channel."""

    lows: Array
    highs: Array
    mean: Array
    power: Array  # the mean square
    elements: int  # in the first sample that reached the tensor
    rank: int


Calibration: TypeAlias = Mapping[tuple[str, int], TensorStats]
"""By a tensor's name and its channel axis. Tensors that no sample reached are missing."""


def calibrate(
    model: ir.Model, matches: Sequence[Match], samples: Iterable[Feeds], folder: Path
) -> Calibration:
    """Return the statistics of the operators' tensors. This adds outputs to `model`."""
    layers = {match.operator.name for match in matches if match.operator.kind != "link"}
    used = layers | {op.name for op in find_topology(matches).int8_operators(layers)}
    wanted = {
        (value, MATMUL_AXIS if match.operator.kind == "matmul" else CONV_AXIS): value.name or ""
        for match in matches
        if match.operator.name in used
        for value in (*match.inputs, match.result)
    }
    if not wanted:
        return {}
    owners = {branch: node for node in walk_branches(model.graph) for branch in branches_of(node)}
    taps = {
        value: expose_value(value, owners) for value in dict.fromkeys(value for value, _ in wanted)
    }
    session = open_local_session(model, folder / "calibration.onnx")
    seen: dict[tuple[str, int], list[TensorStats]] = defaultdict(list)
    for feeds in samples:
        arrays = dict(zip(taps, session.run([v.name for v in taps.values()], feeds), strict=True))
        for (value, axis), name in wanted.items():
            if stats := _describe(arrays[value], axis):
                seen[name, axis].append(stats)
    return {key: _merge(found) for key, found in seen.items()}


def open_local_session(model: ir.Model, path: Path) -> "InferenceSession":
    """Save the model to `path`, and open it on this machine's CPU."""
    import onnxruntime

    NameFixPass()(model)
    storage.save(model, path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def expose_value(value: ir.Value, owners: Mapping[ir.Graph, ir.Node]) -> ir.Value:
    """Make a value an output of the model. Where its branch is not taken, the output is empty."""
    graph = value.graph
    assert isinstance(graph, ir.Graph)
    _add_output(graph, ir.node("Identity", [value]))
    while (owner := owners.get(graph)) is not None:
        (other,) = (branch for branch in branches_of(owner) if branch is not graph)
        _add_output(other, ir.node("Constant", [], {"value": ir.tensor(np.zeros(0, np.float32))}))
        owner.resize_outputs(len(owner.outputs) + 1)
        graph = owner.graph
        assert isinstance(graph, ir.Graph)
        _add_output(graph, ir.node("Identity", [owner.outputs[-1]]))
    return graph.outputs[-1]


def _add_output(graph: ir.Graph, node: ir.Node) -> None:
    graph.append(node)
    graph.outputs.append(node.outputs[0])


def _describe(array: Array, axis: int) -> TensorStats | None:
    if not array.size:
        return None
    channels = np.moveaxis(array, axis, 0) if array.ndim > 1 else array.reshape(-1, 1)
    rows = channels.reshape(len(channels), -1)
    power = np.einsum("ij,ij->i", rows, rows) / rows.shape[1]
    if not np.isfinite(power).all():
        return None
    return TensorStats(rows.min(1), rows.max(1), rows.mean(1), power, array.size, array.ndim)


def _merge(samples: Sequence[TensorStats]) -> TensorStats:
    alike = [stats for stats in samples if stats.mean.shape == samples[0].mean.shape]
    return TensorStats(
        np.stack([stats.lows for stats in alike]),
        np.stack([stats.highs for stats in alike]),
        np.mean([stats.mean for stats in alike], axis=0),
        np.mean([stats.power for stats in alike], axis=0),
        samples[0].elements,
        samples[0].rank,
    )

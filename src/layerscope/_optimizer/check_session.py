"""Runs a model on ONNX Runtime so that its results can be compared with another model's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from layerscope._onnx import branches, editing, storage
from layerscope._request import Feeds, Outputs
from layerscope._worker.nesting import flatten

_KEEPS_ORDER = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_LOGITS = "logits of "


class Result(NamedTuple):
    """The outputs of one call. For each output of a sigmoid, `logits` has the sigmoid's input."""

    outputs: Outputs
    logits: Outputs


Runner = Callable[[Feeds], Result]


@contextmanager
def open_checked(path: Path, model: ir.Model, switched: bool = False) -> Iterator[Runner]:
    """Open the file with the runtime's optimisation off, which could hide or cause a fault.

    Where random nodes need fixed seeds, logits must be read or the Ifs are to be `switched`,
    `model` is changed for that and run in the file's place.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with TemporaryDirectory() as folder:
        if switched:
            branches.add_switches(model)
        if _fix_seeds(model) | _expose_logits(model) | switched:
            storage.save(model, path := Path(folder, "checked.onnx"))
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

        def run(feeds: Feeds) -> Result:
            outputs, logits = {}, {}
            for port, value in zip(session.get_outputs(), session.run(None, feeds), strict=True):
                if port.name.startswith(_LOGITS):
                    logits[port.name.removeprefix(_LOGITS)] = value.ravel()
                    continue
                leaves = flatten(value, lambda v: not isinstance(v, list | dict))
                for index, leaf in enumerate(leaves):
                    outputs[port.name + f"[{index}]" * (leaf is not value)] = np.asarray(leaf)
            return Result(outputs, logits)

        yield run


def _fix_seeds(model: ir.Model) -> bool:
    nodes = list(filter(editing.is_random, model.graph.all_nodes()))
    for number, node in enumerate(nodes, 1):
        whole = node.op_type == "Dropout"
        seed = ir.AttrInt64("seed", number) if whole else ir.AttrFloat32("seed", float(number))
        node.attributes["seed"] = seed
    return bool(nodes)


def _expose_logits(model: ir.Model) -> bool:
    """Add an output for the input of each sigmoid that gives an output. Say if there are any."""
    outputs = {value.name: value for value in model.graph.outputs}
    for name, output in outputs.items():
        value: ir.Value | None = output
        while (node := editing.producer(value, *_KEEPS_ORDER)) is not None:
            value = node.inputs[0]
        sigmoid = editing.producer(value, "Sigmoid")
        if sigmoid is not None and f"{_LOGITS}{name}" not in outputs:
            copy = ir.node("Identity", sigmoid.inputs, outputs=[ir.val(f"{_LOGITS}{name}")])
            model.graph.append(copy)
            model.graph.outputs.append(copy.outputs[0])
    return any(str(value.name).startswith(_LOGITS) for value in model.graph.outputs)

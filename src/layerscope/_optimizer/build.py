"""Writes candidate files. These functions run in a child process."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from layerscope._onnx import cleanup, interface, storage, structure
from layerscope._onnx.file import onnx_bytes
from layerscope._optimizer.engines import Engine
from layerscope._optimizer.steps import Replace, Rewrite, Step, count_ops
from layerscope._records import Shape


class FileFacts(NamedTuple):
    nodes: int
    file_bytes: int
    fingerprint: str


def apply_steps(source: Path, steps: Sequence[Step], original: Path, target: Path) -> list[Step]:
    """Write `target`, and return the steps that changed the model. Without any, write nothing."""
    before, model = storage.load(original), storage.load(source)
    applied: list[Step] = []
    if any(isinstance(step, Rewrite | Replace) for step in steps):
        cleanup.tidy(model)
    for step in steps:
        if isinstance(step, Engine):
            model = step.run(source)
            folded = count_ops(model, "BatchNormalization") < count_ops(
                before, "BatchNormalization"
            )
            applied += [step, Rewrite("fold-batchnorm")] if folded else [step]
        elif changed := step.apply(model, target.parent):
            model = changed
            cleanup.prune(model)
            applied.append(step)
    if applied:
        interface.restore(model, before)
        storage.save(model, target)
    return applied


def describe_file(path: Path) -> FileFacts:
    model = storage.load(path)
    return FileFacts(structure.count_nodes(model), onnx_bytes(path), structure.fingerprint(model))


def adapt_interface(source: Path, target: Path, shapes: Mapping[str, Shape], freeze: bool) -> None:
    """Copy the original, with only the changes to its inputs that the user asked for."""
    model = storage.load(source)
    if freeze:
        interface.freeze(model)
    if shapes:
        interface.pin(model, shapes)
    storage.save(model, target)
